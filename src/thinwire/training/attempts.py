"""What a job that resumes must take over from its earlier attempts."""

from collections.abc import Iterable, Sequence
from typing import Any

from thinwire.data import FIRST_RULES, RULES
from thinwire.folders.layout import run_names
from thinwire.methods.base import Method
from thinwire.training.automatic import automatic_values, pinned
from thinwire.training.checkpoints import Origin
from thinwire.training.migrations import as_first_released, naming_own_schedules
from thinwire.training.settings import require_unchanged
from thinwire.training.stage import Stage
from thinwire.training.summary import DATA_RULES


class Attempts:
    def __init__(self, origins: Iterable[tuple[str, Origin]] = ()) -> None:
        # Checkpoints that were copied under another name belong to no run.
        ours = [(run, origin) for run, origin in origins if run in run_names(origin.settings)]
        self._settings = [origin.settings for _, origin in ours]
        self._automatic = {run: origin.automatic for run, origin in ours}
        self._began_in_format_one = any(origin.automatic is None for _, origin in ours)

    @property
    def data_rules(self) -> int:
        """The rules by which the data was first prepared. Version 0.2 had the first, and did not record them."""
        return min((saved.get("problem", {}).get(DATA_RULES, FIRST_RULES) for saved in self._settings), default=RULES)

    def continued(self, run: str, method: Method, stage: Stage) -> Method:
        """The unprepared method, with the automatic settings that this run had."""
        if (saved := self._automatic.get(run)) is not None:
            return pinned(method, saved)
        return as_first_released(method, stage.network()) if self._began_in_format_one else method

    def require_unchanged(
        self,
        summary: dict[str, Any] | None,
        given: dict[str, Any],
        defaults: dict[str, Any],
        methods: Sequence[tuple[Method, Method]],
    ) -> None:
        """`methods` has each one as it was given, and prepared."""
        kept: dict[str, Any] = {}
        if self._began_in_format_one:  # where some settings that are now automatic had fixed defaults
            for index, pair in enumerate(methods):
                kept |= {f"method.{index}.{key}": value for key, value in automatic_values(*pair).items()}
        for saved in filter(None, [(summary or {}).get("given"), *self._settings]):
            saved = naming_own_schedules(saved, given) if self._began_in_format_one else saved
            require_unchanged(saved, given, defaults, kept)
