"""What all figures share: Matplotlib's settings, placing axes by the inch, setting users' text, and saving."""

import io
import logging
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.mathtext import MathTextParser
from matplotlib.text import Text

from thinwire.errors import InputError, unknown
from thinwire.report.table import printable

DPI = 200
FONT_SIZE = 9
LETTER_WIDTH = 0.62 * FONT_SIZE / 72
"""The width of an average letter, in inches."""
FALLBACK_FONTS = ("Noto Sans CJK JP", "WenQuanYi Zen Hei", "Microsoft YaHei", "Arial Unicode MS")
"""Fonts for the scripts that DejaVu Sans lacks, used if they are installed."""

STYLE = {
    "axes.formatter.useoffset": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "font.size": FONT_SIZE,
    "axes.titlesize": FONT_SIZE + 0.5,
    "axes.linewidth": 0.6,
    "axes.edgecolor": "#555555",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "xtick.labelsize": FONT_SIZE - 0.5,
    "ytick.labelsize": FONT_SIZE - 0.5,
    "xtick.major.size": 2.5,
    "ytick.major.size": 2.5,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "xtick.minor.size": 1.2,
    "ytick.minor.size": 1.2,
    "xtick.minor.width": 0.4,
    "ytick.minor.width": 0.4,
    "grid.color": "#e4e4e4",
    "grid.linewidth": 0.5,
    "legend.frameon": False,
}
SAVING: dict[str, dict[str, Any]] = {
    "pdf": {"metadata": {"CreationDate": None}},  # without a date, the same results give the same file
    "png": {"pil_kwargs": {"compress_level": 3}},  # quicker than the default, for files an eighth larger
}


@contextmanager
def paper_style() -> Iterator[None]:
    """Apply the style, and silence warnings about fonts.

    Figures are built and saved inside this, so they look the same whatever the user's `matplotlibrc` says.
    """
    installed = {font.name for font in fontManager.ttflist}
    fonts = ["DejaVu Sans", *(name for name in FALLBACK_FONTS if name in installed)]
    font_log = logging.getLogger("fontTools")
    earlier_level = font_log.level
    font_log.setLevel(logging.ERROR)
    try:
        with matplotlib.style.context(["default", {**STYLE, "font.family": fonts}]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=r"Glyph \d+|Matplotlib currently does not support")
            yield
    finally:
        font_log.setLevel(earlier_level)


def add_axes(figure: Figure, left: float, bottom: float, width: float, height: float) -> Axes:
    """Add axes at a position that is given in inches."""
    axes = figure.add_axes((0, 0, 1, 1))
    move_axes(axes, left, bottom, width, height)
    return axes


def move_axes(axes: Axes, left: float, bottom: float, width: float, height: float) -> None:
    """Set the position of axes in inches. Matplotlib's layout engines would draw every figure several times over."""
    figure_width = axes.figure.bbox.width / axes.figure.dpi
    figure_height = axes.figure.bbox.height / axes.figure.dpi
    axes.set_position((left / figure_width, bottom / figure_height, width / figure_width, height / figure_height))


def fit_text(text: str, letters: int, lines: int = 1) -> str:
    """Wrap a user's text at so many letters. What does not fit is cut from the middle, as sweeps differ at the end."""
    text = printable(text)
    room = letters * lines
    if len(text) > room:
        half = room // 2
        text = f"{text[: half - 1]}…{text[-half:]}"
    return textwrap.fill(text, letters)


def set_text(artist: Text, text: str, math: bool) -> None:
    """Show a user's text. Dollar signs stay text, unless `math` asks for formulas."""
    if math and "$" in text:
        try:
            MathTextParser("path").parse(text)
        except ValueError as error:
            cause = str(error).strip().splitlines()[-1]
            raise InputError(f"cannot set the formula in {text!r}: {cause}") from None
    artist.set(text=text, parse_math=math)


def render(figure: Figure, kind: str) -> bytes:
    """Return the figure as the content of a file. It is made in memory, as Matplotlib does not survive a full disk."""
    supported = figure.canvas.get_supported_filetypes()
    if kind not in supported:
        raise unknown("kind of figure file", kind, supported)
    file = io.BytesIO()
    figure.savefig(file, format=kind, dpi=DPI, **SAVING.get(kind, {}))
    return file.getvalue()
