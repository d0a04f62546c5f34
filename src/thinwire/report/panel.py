"""What a figure of curves shows. Describing one does not load Matplotlib."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from thinwire.report.results import Results, Series, labelled_series

Scale = Literal["auto", "linear", "log"]
Limits = tuple[float | None, float | None]
REFERENCE = "reference"
"""The name of a series that is no method, but a line to compare with."""


@dataclass(frozen=True)
class Panel:
    """One column against another, for every method or for those in `labels`. Several results are overlaid."""

    results: Results | Sequence[Results]
    column: str
    against: str = "step"
    title: str = ""
    labels: Sequence[str] | Mapping[str, str] | None = None
    """A label without its swept settings stands for the whole sweep. A mapping also renames them in the legend."""
    x_scale: Scale = "auto"
    y_scale: Scale = "auto"
    x_label: str | None = None
    y_label: str | None = None
    x_limits: Limits = (None, None)
    """In the column's own unit, such as bytes. `None` follows the curves."""
    y_limits: Limits = (None, None)

    @property
    def sources(self) -> Sequence[Results]:
        return [self.results] if isinstance(self.results, Results) else self.results

    def methods(self) -> dict[str, Series]:
        """By their labels. A best setting is left out of its label, as it differs from panel to panel."""
        found = labelled_series(self.sources)
        if not all(results.choice for results in self.sources):
            return found
        short = {label: label.replace(each.label, each.method, 1) for label, each in found.items()}
        uses = Counter(short.values())
        return {short[label] if uses[short[label]] == 1 else label: each for label, each in found.items()}

    def shown(self) -> dict[str, Series]:
        return {
            label: each
            for label, each in self.methods().items()
            if self.labels is None or each.label in self.labels or each.method in self.labels
        }

    def renamed(self, label: str, series: Series) -> str:
        names = self.labels if isinstance(self.labels, Mapping) else {}
        old = series.label if series.label in names and label.startswith(series.label) else series.method
        return label.replace(old, names.get(series.label, names.get(old, old)), 1)
