"""The settings of a run, and their comparison between ranks and between attempts."""

from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, Field, StrictInt, field_validator, model_validator
from pydantic_core import to_jsonable_python

from thinwire.differences import by_place, differences, short
from thinwire.errors import InputError, unknown
from thinwire.methods.base import Count
from thinwire.report import Target
from thinwire.settings import Settings
from thinwire.transport.collectives import Collectives

WORST = ("loss", "grad_norm", "accuracy", "test_accuracy")
Seed = Annotated[StrictInt, Field(ge=0, lt=2**63)]
Timeout = Annotated[float, Field(gt=0, le=1e6)]


class RunSettings(Settings):
    """The top-level keys of an experiment file, and the keyword arguments of `thinwire.run`."""

    steps: Count
    seed: Seed | None = Field(default=None, exclude=True)
    seeds: tuple[Seed, ...] = Field(default=(0,), min_length=1)
    eval_every: Count | None = None
    checkpoint_every: Annotated[StrictInt, Field(ge=0)] | None = None
    dtype: Literal["float32", "float64"] | None = None
    device: str = "cpu"
    sampling: Literal["random", "cyclic"] = "random"
    worst_agent: tuple[str, ...] = ()
    mean_model: bool = True
    average_gradient: bool = False
    stop_at: str | None = None
    output: Literal["last", "random"] = "last"
    timeout: Timeout = 300.0

    def interval(self, steps: int) -> int:
        """The steps between evaluations."""
        return self.eval_every or max(1, steps // 20)

    @model_validator(mode="before")
    @classmethod
    def _one_seed_or_several(cls, settings: dict[str, Any]) -> dict[str, Any]:
        if settings.get("seed") is None:
            return settings
        if "seeds" in settings:
            raise InputError("seed and seeds are both given. Remove one")
        return {**settings, "seeds": [settings["seed"]]}

    @field_validator("seeds")
    @classmethod
    def _distinct(cls, seeds: tuple[int, ...]) -> tuple[int, ...]:
        if len(set(seeds)) < len(seeds):
            raise InputError(f"a seed comes twice in {list(seeds)}")
        return seeds

    @field_validator("stop_at")
    @classmethod
    def _readable_target(cls, text: str | None) -> str | None:
        return text and str(Target.parse(text))

    @field_validator("dtype", mode="before")
    @classmethod
    def _dtype_by_name(cls, dtype: Any) -> Any:
        return str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else dtype

    @field_validator("device", mode="before")
    @classmethod
    def _known_device(cls, device: Any) -> str:
        kind, _, index = str(device).lower().partition(":")
        if kind not in ("cpu", "cuda") or (index and not index.isdecimal()):
            raise unknown("device", str(device), ["cpu", "cuda", "cuda:N"])
        return str(device).lower()

    @field_validator("worst_agent", mode="before")
    @classmethod
    def _worst_columns(cls, given: Any) -> tuple[str, ...]:
        if isinstance(given, bool):
            return WORST if given else ()
        names = [
            str(name).lower().removeprefix("worst_") for name in (given if isinstance(given, list | tuple) else [given])
        ]
        for name in names:
            if name not in WORST:
                raise unknown("metric", name, WORST)
        return tuple(name for name in WORST if name in names)


def require_agreement(settings: dict[str, Any], team: Collectives) -> None:
    first, *others = team.gather(settings)
    for rank, theirs in enumerate(others, 1):
        for key, ours, other in differences(first, theirs):
            if key not in ("device", "timeout", "title"):
                raise InputError(f"ranks differ in {key}: {short(ours)} at rank 0, {short(other)} at rank {rank}")


def require_unchanged(
    saved: dict[str, Any], given: dict[str, Any], defaults: dict[str, Any], kept: dict[str, Any]
) -> None:
    """A key that `saved` lacks is newer than the saved run, which therefore had its default.

    `kept` has, by dotted key, the values of settings that `given` leaves open. To have had those is no change.
    """
    free = ("steps", "checkpoint_every", "device", "timeout", "title", "report", "stop_at", "sweep")
    given = given | {"method": by_place(given["method"])}
    if isinstance(saved["method"], dict):  # a checkpoint has only its own method, under its place
        given["method"] = {place: given["method"].get(place) for place in saved["method"]}
    elif len(saved["method"]) != len(given["method"]):
        raise InputError(
            f"cannot resume: the methods, with each swept value, were {len(saved['method'])} and are now "
            f"{len(given['method'])}. Undo that, and run new ones in another folder. `thinwire report` compares several"
        )
    else:
        saved = saved | {"method": by_place(saved["method"])}
    # A fingerprint has no default: one that was not taken cannot be compared.
    defaults = defaults | {"method": by_place(defaults["method"]), "problem": given["problem"]}
    for key, before, now in differences(_filled(saved, given, defaults), given):
        is_free = key.partition(".")[0] in free or key.endswith(".steps")
        if not is_free and not (key in kept and kept[key] == before):
            raise InputError(
                f"cannot resume: {key} was {short(before)} and is now {short(now)}. Undo that, or start anew in "
                "another folder or with --overwrite"
            )


def defaults_of(settings: Any) -> Any:
    """For settings, alone or in dicts and lists, the JSON that they would give with every key left out."""
    if isinstance(settings, dict):
        return {key: defaults_of(part) for key, part in settings.items()}
    if isinstance(settings, list):
        return list(map(defaults_of, settings))
    if not isinstance(settings, BaseModel) or not isinstance(defaults := settings.model_dump(mode="json"), dict):
        return None
    for key in settings.model_fields_set & defaults.keys():
        field = type(settings).model_fields[key]
        if field.is_required():
            defaults[key] = defaults_of(getattr(settings, key))
        else:
            defaults[key] = to_jsonable_python(field.get_default(call_default_factory=True), fallback=str)
    return defaults


def _filled(saved: Any, given: Any, defaults: Any) -> Any:
    if not all(isinstance(part, dict) for part in (saved, given, defaults)):
        return saved
    missing = {key: defaults.get(key) for key in given.keys() - saved.keys()}
    return missing | {key: _filled(value, given.get(key), defaults.get(key)) for key, value in saved.items()}
