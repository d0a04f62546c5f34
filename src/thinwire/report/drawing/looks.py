"""Each method's colour, dashes and marker, which follow from its name and so hold across experiments."""

import zlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from matplotlib.colors import to_hex, to_rgb

from thinwire.report.panel import REFERENCE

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
    shade = SHADES[variant % len(SHADES)]
    return Look(
        to_hex(tuple(part * (1 - abs(shade)) + max(shade, 0) for part in to_rgb(colour))),  # type: ignore[arg-type]
        DASHES[(index + variant) % len(DASHES)],
        MARKERS[(index + 4 * variant) % len(MARKERS)],  # out of step with the dashes, so as not to mimic another name
    )


def assign_looks(methods: Iterable[tuple[str, str]]) -> dict[tuple[str, str], Look]:
    """A look for each (label, name). Labels that share a name become its variants, in order.

    Many shades are hard to tell apart, so unless they are a sweep, three or more variants take spare colours.
    """
    methods, seen, looks = list(dict.fromkeys(methods)), Counter[str](), {}
    unswept = Counter(name for label, name in methods if "=" not in label and name != REFERENCE)
    taken = {look_of(name).colour for _, name in methods}
    spare = (colour for colour in map(to_hex, SPARE_COLOURS) if colour not in taken)
    for label, name in methods:
        look = look_of(name, seen[name])
        if seen[name] and unswept[name] > 2:
            look = replace(look, colour=next(spare, look.colour))
        looks[label, name] = look
        seen[name] += 1
    return looks
