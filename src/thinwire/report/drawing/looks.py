"""Each method's colour, dashes and marker, which follow from its name and so hold across experiments."""

import zlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from matplotlib.colors import to_hex, to_rgb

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

DASHES = ((), (4, 1.5), (5, 1.2, 1, 1.2), (1, 1.2), (8, 2), (4, 1.2, 1, 1.2, 1, 1.2), (2.2, 2.2))
MARKERS = "os^DvPX<>*h"
SHADES = (0.0, -0.34, 0.36, -0.55, 0.18)  # towards black below zero, towards white above


@dataclass(frozen=True)
class Look:
    colour: str
    dashes: tuple[float, ...]
    marker: str


def look_of(name: str, variant: int = 0) -> Look:
    """The lists' lengths share no factor, so the first 385 variants of a name all differ."""
    index = list(COLOURS).index(name) if name in COLOURS else zlib.crc32(name.encode(errors="replace"))
    colour = COLOURS.get(name, OTHER_COLOURS[index % len(OTHER_COLOURS)])
    shade = SHADES[variant % len(SHADES)]
    return Look(
        to_hex(tuple(part * (1 - abs(shade)) + max(shade, 0) for part in to_rgb(colour))),  # type: ignore[arg-type]
        DASHES[(index + variant) % len(DASHES)],
        MARKERS[(index + 4 * variant) % len(MARKERS)],  # out of step with the dashes, so as not to mimic another name
    )


def assign_looks(methods: Iterable[tuple[str, str]]) -> dict[tuple[str, str], Look]:
    """A look for each (label, name). Labels that share a name become its variants, in order."""
    seen: Counter[str] = Counter()
    looks = {}
    for label, name in dict.fromkeys(methods):
        looks[label, name] = look_of(name, seen[name])
        seen[name] += 1
    return looks
