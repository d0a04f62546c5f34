"""How many entries a sparse compressor keeps."""

import re
from fractions import Fraction

from thinwire.errors import InputError

_PERCENTAGE = re.compile(r"(\d+\.?\d*|\.\d+)%")


class Count:
    """The `K` in a name such as "top-k:K": a number such as `250`, or a share of the row such as `5%`."""

    def __init__(self, text: str | int) -> None:
        self._text = str(text).replace(" ", "")
        self._share: Fraction | None = None
        if _PERCENTAGE.fullmatch(self._text):
            self._share = Fraction(self._text[:-1]) / 100  # exact, as 0.29 * 100 < 29 in floating point
            is_valid = 0 < self._share <= 1
        else:
            is_valid = self._text.isdecimal() and int(self._text) > 0
        if not is_valid:
            raise InputError(f"k must be a count such as 250, or a share up to 100% such as 5%, not {str(text)!r}")

    def of(self, d: int) -> int:
        """Return how many of `d` values to keep. A share rounds down to at least 1; a number above `d` is refused."""
        if self._share is not None:
            return max(1, d * self._share.numerator // self._share.denominator)
        if self.exceeds(d):
            raise InputError(f"k = {self} is above the {d} values to choose from. Use at most {d}, or a share like 5%")
        return int(self._text)

    def exceeds(self, d: int) -> bool:
        """Whether this asks for more than `d` values, which a share never does."""
        return self._share is None and int(self._text) > d

    def __str__(self) -> str:
        return self._text
