"""Legends across the top of a figure."""

from collections.abc import Sequence
from math import ceil

from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.transforms import ScaledTranslation

from thinwire.report.drawing.canvas import DPI, LETTER, fit_text, write


def add_legend(
    figure: Figure,
    entries: Sequence[tuple[Line2D, str]],
    below: float = 0,
    handle_length: float = 2.8,
    math: bool = False,
) -> float:
    """Put a legend `below` inches under the top, in as few rows as fit, and return its height in inches."""
    if not entries:
        return 0
    width = figure.get_figwidth()
    labels = [label if math else fit_text(label, max(int((width - 0.7) / LETTER), 8), lines=2) for _, label in entries]
    for rows in range(ceil(len(labels) / 6), len(labels) + 1):
        widths = [max(map(len, labels[start : start + rows])) for start in range(0, len(labels), rows)]
        if sum(0.58 + 0.92 * LETTER * letters for letters in widths) <= width:
            break
    # Older versions of Matplotlib drop a label that starts with an underscore, so the texts are set afterwards.
    legend = Legend(
        figure,
        [handle for handle, _ in entries],
        ["-"] * len(labels),
        loc="upper center",
        bbox_to_anchor=(0, 0, 1, 1),
        bbox_transform=figure.transFigure + ScaledTranslation(0, -below, figure.dpi_scale_trans),
        ncols=len(widths),
        handlelength=handle_length,
        handletextpad=0.5,
        columnspacing=1.2,
        labelspacing=0.3,
        borderaxespad=0.2,
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        write(text, label, math)
    figure.legends.append(legend)
    return legend.get_window_extent().height / DPI
