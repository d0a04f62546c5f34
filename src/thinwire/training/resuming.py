"""What a job that resumes takes over from its earlier attempts, and what it must not have changed since."""

from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python
from torch import Tensor

from thinwire.data import FIRST_RULES, RULES
from thinwire.differences import by_place, differences, short
from thinwire.errors import InputError
from thinwire.methods.automatic import automatic_values, pinned
from thinwire.methods.base import Method
from thinwire.store.checkpoints import Origin
from thinwire.store.layout import method_numbers, run_names
from thinwire.store.migrations.automatic import as_first_released, naming_own_schedules
from thinwire.store.summary import Summary
from thinwire.training import state
from thinwire.training.checkpoints import Checkpoints
from thinwire.training.instance import Instance
from thinwire.training.run import Run
from thinwire.training.state import Flat
from thinwire.training.summary import DATA_RULES

FREE_KEYS = ("steps", "checkpoint_every", "device", "timeout", "title", "report", "stop_at", "sweep", "pool")
"""These may change between attempts."""


class EarlierAttempts:
    """What the checkpoints in a folder say of how its runs were started. `origins` has each run's name and origin."""

    def __init__(self, origins: Iterable[tuple[str, Origin]] = ()) -> None:
        # Checkpoints that were copied under another name belong to no run.
        ours = [(run, origin) for run, origin in origins if run in run_names(origin.settings)]
        self._settings = [origin.settings for _, origin in ours]
        self._automatic = {run: origin.automatic for run, origin in ours}
        self._began_in_format_one = any(origin.automatic is None for _, origin in ours)
        """Checkpoints of format 1 did not record the values that automatic settings took."""

    @property
    def data_rules(self) -> int:
        """The version of the rules by which the data was prepared. A run that records none had `FIRST_RULES`."""
        return min((saved.get("problem", {}).get(DATA_RULES, FIRST_RULES) for saved in self._settings), default=RULES)

    def numbers_of(self, labels: Sequence[str], in_summary: Sequence[str]) -> list[int]:
        """Return the number by which each method's files are named. One that a sweep has gained gets the next free one.

        `in_summary` are the labels that the summary has, by their numbers. If a method has gone, nothing can be
        resumed, and the numbers are the places in the file.
        """
        earlier = {label: number for number, label in enumerate(in_summary)}
        for saved in self._settings:
            earlier |= method_numbers(saved)
        free = [number for number in range(len(labels)) if number not in earlier.values()]
        if len(free) != len([label for label in labels if label not in earlier]) or not earlier.keys() <= set(labels):
            return list(range(len(labels)))
        return [earlier[label] if label in earlier else free.pop(0) for label in labels]

    def continued(self, run: str, method: Method, instance: Instance) -> Method:
        """Return the unprepared method, with the automatic settings that this run had."""
        if (saved := self._automatic.get(run)) is not None:
            return pinned(method, saved)
        return as_first_released(method, instance.network()) if self._began_in_format_one else method

    def require_unchanged(
        self,
        summary: Summary,
        given: dict[str, Any],
        defaults: dict[str, Any],
        methods: Sequence[tuple[Method, Method]],
    ) -> None:
        """Refuse `given` settings that differ from those in the summary or in a checkpoint.

        Args:
            defaults: the `defaults_of` those settings.
            methods: each one as it was given, and prepared.
        """
        kept: dict[str, Any] = {}
        if self._began_in_format_one:  # where some settings that are now automatic had fixed defaults
            for index, pair in enumerate(methods):
                kept |= {f"method.{index}.{key}": value for key, value in automatic_values(*pair).items()}
        for saved in filter(None, [summary.get("given"), *self._settings]):
            if self._began_in_format_one:
                saved = naming_own_schedules(saved, given)
            _require_unchanged(saved, given, defaults, kept)


def defaults_of(settings: Any) -> Any:
    """For settings, alone or in dicts and lists, return the JSON that they would give with every key left out."""
    if isinstance(settings, dict):
        return {key: defaults_of(part) for key, part in settings.items()}
    if isinstance(settings, list):
        return list(map(defaults_of, settings))
    defaults = settings.model_dump(mode="json") if isinstance(settings, BaseModel) else None
    if not isinstance(defaults, dict):
        return None
    for key in settings.model_fields_set & defaults.keys():
        field = type(settings).model_fields[key]
        if field.is_required():
            defaults[key] = defaults_of(getattr(settings, key))
        else:
            defaults[key] = to_jsonable_python(field.get_default(call_default_factory=True), fallback=str)
    return defaults


def load_checkpoint(run: Run, checkpoints: Checkpoints) -> Flat | None:
    """Return the snapshot that a run is to resume from, if it has one.

    That is its newest. But sites in lockstep keep their own checkpoints, and must all resume from one step.
    """
    saved = checkpoints.load()
    if run.instance.reports_all or not run.team.is_in_lockstep:
        return saved
    has_own_rows = any(state.scope(name, value) == "agent" for name, value in state.flatten(run.state).items())
    if run.method.family == "server" and not has_own_rows:
        return _with_servers_state(run, saved)
    while True:
        steps = set(run.team.in_step.gather(saved["step"] if saved else 0))
        if len(steps) == 1:
            return saved
        if not min(steps):
            raise InputError(
                "the sites share no checkpoint, as one has none that is early enough. To start this run again, remove "
                f"{checkpoints.folder} at every site. To start all runs again, use --overwrite"
            )
        saved = checkpoints.load(min(steps))


def require_resumable(run: Run, saved: Flat, title: str) -> None:
    """Refuse a snapshot from which a run cannot go on. `title` is what the error calls the run."""
    # A checkpoint's settings list all seeds of its job. So only its rows of metrics show which seed it belongs to.
    for row in saved["rows"]:
        if (row["method"], row["seed"]) != (run.label, run.instance.seed):
            raise InputError(
                f"cannot resume: the checkpoints of {title} are another run's, that of {row['method']} with "
                f"seed {row['seed']}. Move their folder away"
            )
    if saved["step"] > run.steps:
        raise InputError(f"cannot resume: steps is {run.steps}, and {title} has done {saved['step']}")
    if saved.get("output_step") != run.output_step:
        raise InputError(
            f'cannot resume: with output = "random", steps cannot change, as the draw of {title} was for the old count'
        )


def _with_servers_state(run: Run, saved: Flat | None) -> Flat | None:
    """Take the step and the method's state from the server, which holds all of it.

    A site that was killed had no time to save, and keeps only its own rows and counts from before.
    """
    sites = run.team.in_step
    shared = {name: value for name, value in (saved or {}).items() if name == "step" or name.startswith("state.")}
    tensors = {name: value for name, value in shared.items() if isinstance(value, Tensor)}
    servers_values = sites.gather({name: value for name, value in shared.items() if name not in tensors})[0]
    if not servers_values:
        return None
    ours = (saved or run.snapshot()) | servers_values | sites.broadcast_tensors(tensors)
    return ours | {"rows": [row for row in ours["rows"] if row["step"] <= ours["step"]]}


def _require_unchanged(
    saved: dict[str, Any], given: dict[str, Any], defaults: dict[str, Any], kept: dict[str, Any]
) -> None:
    """Compare one set of saved settings. A key that they lack was added later, so their run had its default.

    `kept` has, by dotted key, the values of settings that `given` leaves open. To have had those is no change.
    """
    given = given | {"method": by_place(given["method"])}
    if isinstance(saved["method"], dict):  # a checkpoint has only its own method, under its place
        given["method"] = {place: given["method"].get(place) for place in saved["method"]}
    elif len(saved["method"]) > len(given["method"]):
        raise InputError(
            f"cannot resume: the methods, with each swept value, were {len(saved['method'])} and are now "
            f"{len(given['method'])}. Some may be added, but none removed. Put it back, or start in another folder"
        )
    else:
        saved = saved | {"method": by_place(saved["method"])}
        given["method"] = {place: given["method"][place] for place in saved["method"]}
    if set(saved.get("seeds", ())) <= set(given["seeds"]):
        saved = saved | {"seeds": given["seeds"]}
    # A fingerprint has no default: one that was not taken cannot be compared.
    defaults = defaults | {"method": by_place(defaults["method"]), "problem": given["problem"]}
    for key, before, now in differences(_with_defaults(saved, given, defaults), given):
        is_free = key.partition(".")[0] in FREE_KEYS or key.endswith(".steps")
        if given.get("privacy") and key.rpartition(".")[2] == "steps":
            raise InputError(
                f"cannot resume: {key} was {short(before)} and is now {short(now)}. Under privacy the noise was chosen "
                "for that number, so undo that"
            )
        is_kept = key in kept and kept[key] == before
        if not (is_free or is_kept):
            raise InputError(
                f"cannot resume: {key} was {short(before)} and is now {short(now)}. Undo that, or start anew in "
                "another folder or with --overwrite"
            )


def _with_defaults(saved: Any, given: Any, defaults: Any) -> Any:
    """Return the saved settings, with its default for each key that only `given` has."""
    if not all(isinstance(part, dict) for part in (saved, given, defaults)):
        return saved
    missing = {key: defaults.get(key) for key in given.keys() - saved.keys()}
    return missing | {key: _with_defaults(value, given.get(key), defaults.get(key)) for key, value in saved.items()}
