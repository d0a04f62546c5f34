"""A table of text, and building one from each seed's numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from thinwire.report.columns import Column
from thinwire.report.formats import format_for
from thinwire.report.results import median


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    name: str = ""
    """That of its files, if a report writes any."""
    spreads: list[list[str]] = field(default_factory=list)
    """For each cell, the lowest and highest seed's value, or nothing where they agree."""
    records: list[dict[str, Any]] = field(default_factory=list)
    """The rows with their numbers unrounded."""
    text_columns: int = 1

    def spreads_of(self, row: int) -> list[str]:
        return self.spreads[row] if self.spreads else [""] * len(self.header)


class Entry(NamedTuple):
    """What one row is made from."""

    texts: Mapping[str, str]
    """By heading."""
    numbers: Mapping[str, Sequence[float]]
    """Each seed's, by column."""
    is_sound: bool = True


def numeric_table(name: str, title: str, columns: Mapping[str, Column], entries: Sequence[Entry]) -> Table:
    texts = list(entries[0].texts) if entries else ["Method"]
    table = Table(title, [*texts, *(column.heading for column in columns.values())], [], name, text_columns=len(texts))
    table.rows = [list(entry.texts.values()) for entry in entries]
    table.spreads = [[""] * len(texts) for _ in entries]
    table.records = [{heading.lower(): text for heading, text in entry.texts.items()} for entry in entries]
    for key, column in columns.items():
        ranges = [_range(entry.numbers.get(key, ())) for entry in entries]
        sound = [abs(v) for each, entry in zip(ranges, entries, strict=True) for v in each if v and entry.is_sound]
        largest = max(filter(np.isfinite, sound), default=np.inf)  # what has blown up has no say in the format
        write = format_for(column.unit, (v for each in ranges for v in each if v and abs(v) <= largest))
        for row, spreads, record, values in zip(table.rows, table.spreads, table.records, ranges, strict=True):
            middle, low, high = map(write, values)
            row.append(middle)
            spreads.append(f"[{low}, {high}]" * (low != high))
            record |= zip((key, f"{key}_min", f"{key}_max"), values, strict=True)
    return table


def _range(values: Sequence[float]) -> tuple[float | None, ...]:
    """The median, the lowest and the highest. NaN ranks highest."""
    return tuple(map(float, (median(values), *np.sort(values)[[0, -1]]))) if len(values) else (None,) * 3
