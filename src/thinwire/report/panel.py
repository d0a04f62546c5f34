"""What a figure of curves shows. Describing one does not load Matplotlib."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from thinwire.report.results import Results, Series, labelled_series

Scale = Literal["auto", "linear", "log"]
REFERENCE = "reference"
"""The name of a series that is no method, but a line to compare with."""


@dataclass(frozen=True)
class Panel:
    """One column against another, for every method or for those in `labels`. Several results are overlaid."""

    results: Results | Sequence[Results]
    column: str
    against: str = "step"
    title: str = ""
    labels: Sequence[str] | None = None
    x_scale: Scale = "auto"
    y_scale: Scale = "auto"

    @property
    def sources(self) -> Sequence[Results]:
        return [self.results] if isinstance(self.results, Results) else self.results

    def shown(self) -> dict[str, Series]:
        methods = labelled_series(self.sources)
        return {label: each for label, each in methods.items() if self.labels is None or each.label in self.labels}
