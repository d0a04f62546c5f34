"""Each method's colour, dashes and marker, which follow from its name and so hold across experiments."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from matplotlib.colors import to_hex, to_rgb
from matplotlib.lines import Line2D

from thinwire.report.panel import REFERENCE
from thinwire.report.results import split_label

# From the colour-blind-safe palettes of Okabe and Ito, and of Paul Tol.
COLOURS = {
    "docom": "#D55E00",
    "choco-sgd": "#0072B2",
    "beer": "#009E73",
    "dsgd": "#333333",
    "gnsd": "#E69F00",
    "gt-hsgd": "#CC79A7",
    "detag": "#56B4E9",
    "cedas": "#332288",
    "motef": "#999933",
    "dag-gt": "#882255",
    "dmfw": "#888888",
    "cfgd-1": "#CC3311",
    "cfgd-2": "#DDAA33",
    "det-cgd-1": "#004488",
    "det-cgd-2": "#33BBEE",
    "det-marina": "#117733",
    "ef21": "#AA4499",
    "alone": "#777777",
}
OTHER_COLOURS = ("#EE3377", "#44AA99", "#663333", "#6699CC", "#997700", "#225555", "#666633")
"""For methods that `COLOURS` lacks, such as a user's own."""
SPARE_COLOURS = ("#56B4E9", "#AA4499", "#332288", "#009E73", "#888888", "#0072B2", "#999933", "#882255")
"""For variants of one method that shades would not tell apart."""
REFERENCE_COLOUR = "#888888"

DASHES = ((), (4, 1.5), (5, 1.2, 1, 1.2), (1, 1.2), (8, 2), (4, 1.2, 1, 1.2, 1, 1.2), (2.2, 2.2))
MARKERS = "os^DvPX<>*h"
SHADES = (0.0, -0.34, 0.36, -0.55, 0.18)
"""The shade of each variant of a method: towards black below zero, and towards white above."""
SWEEP_SHADES = (0.45, -0.5)
"""The shades of a sweep's first and last setting."""


class CurveKey(NamedTuple):
    """Identifies a curve across the panels of a figure. Curves with one name are variants of one method."""

    label: str
    name: str


@dataclass(frozen=True)
class LineStyle:
    colour: str
    dashes: tuple[float, ...]
    marker: str

    def make_line(self) -> Line2D:
        """Return a line in this style that has no points yet."""
        return Line2D(
            [],
            [],
            color=self.colour,
            linestyle=(0, self.dashes) if self.dashes else "-",
            linewidth=1.25,
            marker=self.marker,
            markersize=5.5 if self.marker == "*" else 4,
            markerfacecolor="white",
            markeredgewidth=0.9,
            zorder=3 if self.dashes else 2,  # a solid line shows through the dashes that coincide with it
        )


def line_style(name: str, variant: int = 0) -> LineStyle:
    """Return the style of a method's variant.

    The numbers of shades, dashes and markers share no factor, so the first 385 variants of a name all differ.
    """
    if name == REFERENCE:
        never_solid = DASHES[1:]
        return LineStyle(REFERENCE_COLOUR, never_solid[variant % len(never_solid)], marker="")
    if name in COLOURS:
        index = list(COLOURS).index(name)
        colour = COLOURS[name]
    else:
        index = zlib.crc32(name.encode(errors="replace"))
        colour = OTHER_COLOURS[index % len(OTHER_COLOURS)]
    return LineStyle(
        colour=_shaded(colour, SHADES[variant % len(SHADES)]),
        dashes=DASHES[(index + variant) % len(DASHES)],
        # Markers advance out of step with the dashes, so that a variant does not mimic another method.
        marker=MARKERS[(index + 4 * variant) % len(MARKERS)],
    )


def assign_line_styles(curves: Iterable[tuple[str, str]]) -> dict[CurveKey, LineStyle]:
    """Return a style for each pair of a label and a method's name. The settings of a sweep go from light to dark.

    A method's variants usually differ in shade. But other shades would be hard to tell from a sweep's, or from two
    more, so then the variants after the first take spare colours.
    """
    keys = [CurveKey(label, name) for label, name in dict.fromkeys(curves)]
    taken_colours = {line_style(key.name).colour for key in keys}
    spare_colours = (colour for colour in map(to_hex, SPARE_COLOURS) if colour not in taken_colours)
    styles = {}
    for name, groups in _group_sweeps(keys).items():
        has_sweep = any(len(group) > 1 for group in groups)
        needs_spare_colours = name != REFERENCE and (has_sweep or len(groups) > 2)
        variant = 0
        for group_index, group in enumerate(groups):
            colour = line_style(name, group_index).colour
            if needs_spare_colours and group_index > 0:
                colour = next(spare_colours, colour)
            shades = np.linspace(*SWEEP_SHADES, len(group)) if len(group) > 1 else [0]
            for key, shade in zip(group, shades, strict=True):
                styles[key] = replace(line_style(name, variant), colour=_shaded(colour, shade))
                variant += 1
    return {key: styles[key] for key in keys}


def _group_sweeps(keys: Iterable[CurveKey]) -> dict[str, list[list[CurveKey]]]:
    """Return each name's curves in groups. The settings of one sweep are a group, and any other curve is alone."""
    groups: dict[str, dict[tuple[str, bool], list[CurveKey]]] = {}
    for key in keys:
        method, settings = (key.label, "") if key.name == REFERENCE else split_label(key.label)
        is_swept = bool(settings)
        groups_of_name = groups.setdefault(key.name, {})
        groups_of_name.setdefault((method, is_swept), []).append(key)
    return {name: list(groups_of_name.values()) for name, groups_of_name in groups.items()}


def _shaded(colour: str, shade: float) -> str:
    """Mix a colour with this share of white, or of black if `shade` is negative."""
    red, green, blue = (channel * (1 - abs(shade)) + max(shade, 0) for channel in to_rgb(colour))
    return to_hex((red, green, blue))
