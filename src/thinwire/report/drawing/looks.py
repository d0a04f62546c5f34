"""Each method's colour, dashes and marker, which follow from its name and so hold across experiments."""

import itertools
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from matplotlib.colors import to_hex, to_rgb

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
}
OTHER_COLOURS = ("#EE3377", "#44AA99", "#663333", "#6699CC", "#997700", "#225555", "#666633")
SPARE_COLOURS = ("#56B4E9", "#AA4499", "#332288", "#009E73", "#888888", "#0072B2", "#999933", "#882255")

DASHES = ((), (4, 1.5), (5, 1.2, 1, 1.2), (1, 1.2), (8, 2), (4, 1.2, 1, 1.2, 1, 1.2), (2.2, 2.2))
MARKERS = "os^DvPX<>*h"
SHADES = (0.0, -0.34, 0.36, -0.55, 0.18)  # towards black below zero, towards white above
SWEEP_SHADES = (0.45, -0.5)


@dataclass(frozen=True)
class Look:
    colour: str
    dashes: tuple[float, ...]
    marker: str


def look_of(name: str, variant: int = 0) -> Look:
    """The lists' lengths share no factor, so the first 385 variants of a name all differ."""
    if name == REFERENCE:
        return Look("#888888", DASHES[1 + variant % (len(DASHES) - 1)], "")
    index = list(COLOURS).index(name) if name in COLOURS else zlib.crc32(name.encode(errors="replace"))
    colour = COLOURS.get(name, OTHER_COLOURS[index % len(OTHER_COLOURS)])
    return Look(
        _shaded(colour, SHADES[variant % len(SHADES)]),
        DASHES[(index + variant) % len(DASHES)],
        MARKERS[(index + 4 * variant) % len(MARKERS)],  # out of step with the dashes, so as not to mimic another name
    )


def assign_looks(methods: Iterable[tuple[str, str]]) -> dict[tuple[str, str], Look]:
    """A look for each (label, name). Labels that share a name are its variants, and a sweep goes from light to dark.

    Other shades would be hard to tell from a sweep's, or from two more, so those variants take spare colours.
    """
    methods = list(dict.fromkeys(methods))
    taken = {look_of(name).colour for _, name in methods}
    spare = (colour for colour in map(to_hex, SPARE_COLOURS) if colour not in taken)
    looks = {}
    for name, groups in _grouped(methods).items():
        variants = itertools.count()
        is_crowded = name != REFERENCE and (len(groups) > 2 or any(len(group) > 1 for group in groups))
        for place, group in enumerate(groups):
            colour = look_of(name, place).colour
            colour = next(spare, colour) if place and is_crowded else colour
            shades = np.linspace(*SWEEP_SHADES, len(group)) if len(group) > 1 else [0]
            for label, shade in zip(group, shades, strict=True):
                looks[label, name] = replace(look_of(name, next(variants)), colour=_shaded(colour, shade))
    return {key: looks[key] for key in methods}


def _grouped(methods: Iterable[tuple[str, str]]) -> dict[str, list[list[str]]]:
    """Each name's labels, with those of one sweep together."""
    groups: dict[str, dict[tuple[str, bool], list[str]]] = {}
    for label, name in methods:
        method, settings = (label, "") if name == REFERENCE else split_label(label)
        groups.setdefault(name, {}).setdefault((method, bool(settings)), []).append(label)
    return {name: list(sweeps.values()) for name, sweeps in groups.items()}


def _shaded(colour: str, shade: float) -> str:
    red, green, blue = (part * (1 - abs(shade)) + max(shade, 0) for part in to_rgb(colour))
    return to_hex((red, green, blue))
