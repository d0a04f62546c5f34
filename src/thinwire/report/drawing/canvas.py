"""The look that all figures share, and rendering them."""

import io
import logging
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.mathtext import MathTextParser
from matplotlib.text import Text

from thinwire.errors import InputError, unknown

DPI = 200
FONT_SIZE = 9
LETTER = 0.62 * FONT_SIZE / 72  # a letter's width, in inches
FALLBACK_FONTS = ("Noto Sans CJK JP", "WenQuanYi Zen Hei", "Microsoft YaHei", "Arial Unicode MS")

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


@contextmanager
def paper_style() -> Iterator[None]:
    """Figures are built and saved inside this, so they look the same whatever the user's `matplotlibrc` says."""
    installed = {font.name for font in fontManager.ttflist}
    fonts = ["DejaVu Sans", *(name for name in FALLBACK_FONTS if name in installed)]
    font_log = logging.getLogger("fontTools")
    level = font_log.level
    font_log.setLevel(logging.ERROR)
    try:
        with matplotlib.style.context(["default", {**STYLE, "font.family": fonts}]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=r"Glyph \d+|Matplotlib currently does not support")
            yield
    finally:
        font_log.setLevel(level)


def add_axes(figure: Figure, left: float, bottom: float, width: float, height: float) -> Axes:
    axes = figure.add_axes((0, 0, 1, 1))
    place(axes, left, bottom, width, height)
    return axes


def place(axes: Axes, left: float, bottom: float, width: float, height: float) -> None:
    """In inches. Matplotlib's layout engines would draw every figure several times over."""
    across, up = (pixels / axes.figure.dpi for pixels in axes.figure.bbox.size)
    axes.set_position((left / across, bottom / up, width / across, height / up))


def fit_text(text: str, width: int, lines: int = 1) -> str:
    """A user's text, wrapped. What does not fit is cut from the middle, as sweeps differ at the end."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    room = width * lines
    if len(text) > room:
        text = f"{text[: room // 2 - 1]}…{text[-(room // 2) :]}"
    return textwrap.fill(text, width)


def write(artist: Text, text: str, math: bool) -> None:
    """Dollar signs in a user's text stay text, unless they asked for formulas."""
    if math and "$" in text:
        try:
            MathTextParser("path").parse(text)
        except ValueError as error:
            raise InputError(f"cannot set the formula in {text!r}: {str(error).strip().splitlines()[-1]}") from None
    artist.set(text=text, parse_math=math)


def render(figure: Figure, kind: str) -> bytes:
    """In memory, as Matplotlib's writers do not survive a full disk."""
    if kind not in (kinds := figure.canvas.get_supported_filetypes()):
        raise unknown("kind of figure file", kind, kinds)
    file = io.BytesIO()
    # Without a date, the same results give the same file.
    figure.savefig(file, format=kind, dpi=DPI, metadata={"CreationDate": None} if kind == "pdf" else None)
    return file.getvalue()
