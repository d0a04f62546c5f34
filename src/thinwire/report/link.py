"""An estimate of a run's time on a slow link."""

import math
import re
from dataclasses import dataclass
from typing import Self

from thinwire.errors import InputError
from thinwire.report.results import Row
from thinwire.report.target import NUMBER

PREFIXES = {"": 1.0, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}
SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "µs": 1e-6}
# Between sites, as counted at the interface:
PACKET_SHARE = 0.08
"""The headers of full packets, and the acknowledgements of those that come the other way."""
MESSAGE_BYTES = 170
"""Thinwire's, gRPC's and TLS's headers, and those of a message's last packet."""


@dataclass(frozen=True)
class Link:
    """One agent's link: its bandwidth in bits a second, and its one-way latency in seconds."""

    bandwidth: float
    latency: float = 0.0

    @classmethod
    def parse(cls, bandwidth: str, latency: str | None = None) -> Self:
        return cls(_bits_per_second(bandwidth), 0.0 if latency is None else _seconds(latency))

    def seconds(self, row: Row, neighbours: float = 1) -> float:
        """Measured compute, then the bytes in both directions with their framing, then one latency a round.

        Nothing overlaps. In a round, an agent sends a message to each of its `neighbours`.
        """
        compute, up, down, rounds = (
            row.get(column) or 0.0 for column in ("seconds", "bytes_per_agent", "bytes_down_per_agent", "rounds")
        )
        framed = (up + down) * (1 + PACKET_SHARE) + rounds * neighbours * MESSAGE_BYTES
        return compute + 8 * framed / self.bandwidth + rounds * self.latency

    def __str__(self) -> str:
        prefix = next((prefix for prefix in reversed(PREFIXES) if self.bandwidth >= PREFIXES[prefix]), "")
        speed = f"{self.bandwidth / PREFIXES[prefix]:g} {prefix}bit/s"
        return f"{speed} with {self.latency * 1000:g} ms latency" if self.latency else speed


def _bits_per_second(text: str) -> float:
    match = re.fullmatch(rf"({NUMBER})\s*((?i:[kmgt]?))((?i:bits?)|b|B)(?:/s|ps)?", text.strip())
    if not match or not 0 < float(match[1]) < math.inf:
        raise InputError(
            f"cannot read the bandwidth {text!r}. Give a positive number and a unit, as in '2Mbit' or '500 kbit/s'."
        )
    return float(match[1]) * PREFIXES[match[2].upper().replace("K", "k")] * (8 if match[3] == "B" else 1)


def _seconds(text: str) -> float:
    match = re.fullmatch(rf"({NUMBER})\s*({'|'.join(SECONDS)})", text.strip())
    if not match or not math.isfinite(float(match[1])):
        raise InputError(f"cannot read the latency {text!r}. Give a number and a unit, as in '25ms' or '0.3s'.")
    return float(match[1]) * SECONDS[match[2]]
