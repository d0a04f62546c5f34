"""Two options of a report, and how they are read from text: the `Target` to reach, and the `Link` to time a run on."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from thinwire.errors import InputError
from thinwire.report.columns import describe
from thinwire.store.metrics import Row

NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
"""The pattern of a number with no sign."""
PREFIXES = {"": 1.0, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}
SECONDS_PER_UNIT = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "µs": 1e-6}

# What framing adds to the bytes that sites send, as counted at the network interface.
PACKET_OVERHEAD = 0.08
"""As a share of the bytes: the headers of full packets, and the acknowledgements of those that come the other way."""
MESSAGE_OVERHEAD_BYTES = 170
"""For each message: thinwire's, gRPC's and TLS's headers, and those of its last packet."""


@dataclass(frozen=True)
class Target:
    """A level of a metric. Methods are compared by what they spend until they first reach it.

    A row meets the target if `column >= value` when `at_least` is true, and otherwise if `column <= value`.

    >>> from thinwire.report import Target
    >>> target = Target.parse("test_accuracy>=90%")
    >>> target
    Target(column='test_accuracy', value=0.9, at_least=True)
    >>> target.first([{"step": 0, "test_accuracy": 0.1}, {"step": 50, "test_accuracy": 0.93}])
    {'step': 50, 'test_accuracy': 0.93}
    """

    column: str
    value: float
    at_least: bool

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a text such as "grad_norm<=1e-4" or "test_accuracy>=90%"."""
        pattern = rf"(?P<column>[^<>=]+?)\s*(?P<relation>[<>]=)\s*(?P<number>[-+]?{NUMBER})\s*(?P<percent>%?)"
        match = re.fullmatch(pattern, text.strip())
        if not match or not math.isfinite(float(match["number"])):
            raise InputError(
                f"cannot read the target {text!r}. Give a metric, >= or <=, and a number, "
                "as in 'test_accuracy>=0.9' or 'grad_norm<=1e-4'."
            )
        column = match["column"]
        value = float(match["number"])
        if match["percent"]:
            value /= 100
        if describe(column).unit == "fraction" and not 0 <= value <= 1:
            raise InputError(f"the target {text!r} is out of range. {column} is a fraction: write 0.9 or 90%.")
        return cls(column, value, at_least=match["relation"] == ">=")

    def met_by(self, row: Row) -> bool:
        """Return whether the row meets the target. An empty, infinite or NaN value never does."""
        measured = row.get(self.column)
        if measured is None or not math.isfinite(measured):
            return False
        return bool(measured >= self.value if self.at_least else measured <= self.value)

    def first(self, rows: Iterable[Row]) -> Row | None:
        """Return the first of one run's rows that meets the target, or None if none does."""
        return next(filter(self.met_by, rows), None)

    def __str__(self) -> str:
        relation = ">=" if self.at_least else "<="
        return f"{self.column}{relation}{self.value:.12g}"


@dataclass(frozen=True)
class Link:
    """One agent's link to the others, which gives an estimate of how long a run would take on it.

    `bandwidth` is in bits a second, and `latency` is one way and in seconds. The estimate assumes that computing and
    sending do not overlap:

        framed = 1.08 * (bytes sent + bytes received) + 170 * rounds * neighbours
        time = measured seconds + 8 * framed / bandwidth + rounds * latency

    >>> from thinwire.report import Link
    >>> link = Link.parse("2Mbit", "25ms")
    >>> print(link)
    2 Mbit/s with 25 ms latency
    >>> round(link.seconds({"seconds": 3, "bytes_per_agent": 1e6, "rounds": 40}), 2)
    8.35
    """

    bandwidth: float
    latency: float = 0.0

    @classmethod
    def parse(cls, bandwidth: str, latency: str | None = None) -> Self:
        """Read texts such as "500 kbit/s" and "25ms". A capital B in the bandwidth means bytes."""
        return cls(_parse_bandwidth(bandwidth), 0.0 if latency is None else _parse_latency(latency))

    def seconds(self, row: Row, neighbours: float = 1) -> float:
        """Estimate a run's time up to this row. In a round, an agent sends a message to each of its `neighbours`."""
        compute_seconds = row.get("seconds") or 0.0
        sent = row.get("bytes_per_agent") or 0.0
        received = row.get("bytes_down_per_agent") or 0.0
        rounds = row.get("rounds") or 0.0
        framed_bytes = (sent + received) * (1 + PACKET_OVERHEAD) + rounds * neighbours * MESSAGE_OVERHEAD_BYTES
        return compute_seconds + 8 * framed_bytes / self.bandwidth + rounds * self.latency

    def __str__(self) -> str:
        fitting = [prefix for prefix, size in PREFIXES.items() if size <= self.bandwidth]
        prefix = fitting[-1] if fitting else ""
        speed = f"{self.bandwidth / PREFIXES[prefix]:g} {prefix}bit/s"
        if not self.latency:
            return speed
        return f"{speed} with {self.latency * 1000:g} ms latency"


def _parse_bandwidth(text: str) -> float:
    """Return bits a second."""
    pattern = rf"(?P<number>{NUMBER})\s*(?P<prefix>(?i:[kmgt]?))(?P<unit>(?i:bits?)|b|B)(?:/s|ps)?"
    match = re.fullmatch(pattern, text.strip())
    if not match or not 0 < float(match["number"]) < math.inf:
        raise InputError(
            f"cannot read the bandwidth {text!r}. Give a positive number and a unit, as in '2Mbit' or '500 kbit/s'."
        )
    prefix = match["prefix"].upper().replace("K", "k")
    bits_per_unit = 8 if match["unit"] == "B" else 1
    return float(match["number"]) * PREFIXES[prefix] * bits_per_unit


def _parse_latency(text: str) -> float:
    """Return seconds."""
    units = "|".join(SECONDS_PER_UNIT)
    match = re.fullmatch(rf"(?P<number>{NUMBER})\s*(?P<unit>{units})", text.strip())
    if not match or not math.isfinite(float(match["number"])):
        raise InputError(f"cannot read the latency {text!r}. Give a number and a unit, as in '25ms' or '0.3s'.")
    return float(match["number"]) * SECONDS_PER_UNIT[match["unit"]]
