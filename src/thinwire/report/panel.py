"""`Panel`, which describes one panel of a figure. Making one does not load Matplotlib."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from thinwire.report.results import Results, Series, series_by_label

Scale = Literal["auto", "linear", "log"]
Limits = tuple[float | None, float | None]
REFERENCE = "reference"
"""The name of a series that is no method, but a line to compare with."""


@dataclass(frozen=True)
class Panel:
    """One panel of a figure: a column against another, with a curve for each method. `draw_panels` draws it.

    A curve is the median over the seeds, in a band from the lowest seed to the highest.

    Attributes:
        results: What `read_results` returned, or a list of those to overlay.
        column: The column on the y axis.
        against: The column on the x axis.
        title: The text above the panel.
        labels: The methods to show, by default all. A label without its swept settings stands for the whole sweep. A
            mapping also renames them in the legend.
        x_scale, y_scale: "linear" or "log". With "auto", the range of the values decides.
        x_label, y_label: The axes' titles, by default those of the columns.
        x_limits, y_limits: `(low, high)` in the column's own unit, such as bytes. `None` at an end follows the curves.

    >>> from pathlib import Path
    >>> from thinwire.report import Panel, Results, draw_panels
    >>> rows = [{"method": "DoCoM", "seed": 0, "step": step, "loss": 1 / (1 + step)} for step in range(5)]
    >>> results = Results(Path("runs/example"), summary={}, rows=rows)
    >>> figure = draw_panels(Panel(results, "loss", labels={"DoCoM": "Ours"}, y_scale="log"))
    >>> figure.axes[0].get_ylabel()
    'Loss'
    """

    results: Results | Sequence[Results]
    column: str
    against: str = "step"
    title: str = ""
    labels: Sequence[str] | Mapping[str, str] | None = None
    x_scale: Scale = "auto"
    y_scale: Scale = "auto"
    x_label: str | None = None
    y_label: str | None = None
    x_limits: Limits = (None, None)
    y_limits: Limits = (None, None)

    @property
    def results_list(self) -> Sequence[Results]:
        """`results` as a list, even if only one was given."""
        return [self.results] if isinstance(self.results, Results) else self.results

    def all_methods(self) -> dict[str, Series]:
        """Return every series by its label, also those that `labels` leaves out.

        A best setting is dropped from its label, as it differs from panel to panel, unless two labels would then clash.
        """
        methods = series_by_label(self.results_list)
        if not all(results.choice for results in self.results_list):
            return methods
        short_labels = {label: label.replace(series.label, series.method, 1) for label, series in methods.items()}
        uses = Counter(short_labels.values())
        relabelled = {}
        for label, series in methods.items():
            short_label = short_labels[label]
            relabelled[short_label if uses[short_label] == 1 else label] = series
        return relabelled

    def shown_methods(self) -> dict[str, Series]:
        """Return those of `all_methods` that `labels` selects."""
        methods = self.all_methods()
        wanted = self.labels
        if wanted is None:
            return methods
        return {label: series for label, series in methods.items() if series.label in wanted or series.method in wanted}

    def legend_label(self, label: str, series: Series) -> str:
        """Rename one of the labels of `all_methods` as `labels` asks. A folder's name at its end stays."""
        if not isinstance(self.labels, Mapping):
            return label
        if series.label in self.labels:
            has_settings = label.startswith(series.label)
            old_name = series.label if has_settings else series.method
            return label.replace(old_name, self.labels[series.label], 1)
        if series.method in self.labels:
            return label.replace(series.method, self.labels[series.method], 1)
        return label
