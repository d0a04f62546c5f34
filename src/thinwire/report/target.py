"""A level of a metric that methods race to."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from thinwire.errors import InputError
from thinwire.report.columns import describe
from thinwire.report.results import Row

NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"


@dataclass(frozen=True)
class Target:
    """`column >= value` when `at_least`, else `column <= value`."""

    column: str
    value: float
    at_least: bool

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(rf"([^<>=]+?)\s*([<>]=)\s*([-+]?{NUMBER})\s*(%?)", text.strip())
        if not match or not math.isfinite(float(match[3])):
            raise InputError(
                f"cannot read the target {text!r}. Give a metric, >= or <=, and a number, "
                "as in 'test_accuracy>=0.9' or 'grad_norm<=1e-4'."
            )
        column, value = match[1], float(match[3]) / (100 if match[4] else 1)
        if describe(column).unit == "fraction" and not 0 <= value <= 1:
            raise InputError(f"the target {text!r} is out of range. {column} is a fraction: write 0.9 or 90%.")
        return cls(column, value, at_least=match[2] == ">=")

    def met_by(self, row: Row) -> bool:
        measured = row.get(self.column)
        if measured is None or not math.isfinite(measured):
            return False
        return bool(measured >= self.value if self.at_least else measured <= self.value)

    def first(self, rows: Iterable[Row]) -> Row | None:
        """The first of one run's rows that meets the target."""
        return next(filter(self.met_by, rows), None)

    def __str__(self) -> str:
        return f"{self.column}{'>=' if self.at_least else '<='}{self.value:.12g}"
