"""When two texts are one category or one class, and which texts stand for a missing value."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

from thinwire.errors import InputError

MISSING = "(missing)"  # the category of a text column's missing values
OTHER = "(other)"  # the category of the values that no site has named

# Regular expressions for the texts that stand for a gap. They are matched without regard to letter case.
GAP_ANYWHERE = r"nan|n/a|null|<na>|\?|#[a-z/0]+[!?]|#n/a"  # the last two are spreadsheets' errors
GAP_OR_NA = f"{GAP_ANYWHERE}|(?-i:NA)"  # NA counts only in capitals
GAP_AMONG_NUMBERS = r"na|none|[-–—.]|--"  # among text, these are categories

_GAP = re.compile(f"({GAP_ANYWHERE}|{GAP_AMONG_NUMBERS})?", re.IGNORECASE)
# A whole number with zeros for decimals. Three zeros are left alone, as 1,000 and 1.000 may be a thousand.
_WHOLE_NUMBER = re.compile(r"([-+]?\d+)[.,](?:0|00|0{4,})")


def spelling_key(text: str) -> str:
    """Return what all spellings of a value share. They may differ in letter case, in spaces, and as 4 and 4.0 do."""
    words = unicodedata.normalize("NFKC", text).split()
    visible = "".join(filter(str.isprintable, " ".join(words)))
    if whole := _WHOLE_NUMBER.fullmatch(visible):
        return whole[1]
    return visible.casefold()


def loose_key(text: str) -> str:
    """Return a key that also ignores a final full stop. "Yes" and "yes." may be one value, but training asks."""
    return spelling_key(text).removesuffix(".")


def are_gaps(texts: Iterable[str]) -> bool:
    """Whether each of the texts would be a gap in a column of numbers."""
    return all(text == MISSING or _GAP.fullmatch(text) for text in texts)


class Spellings:
    """Finds which of some known texts a cell means."""

    def __init__(self, known: Iterable[str]) -> None:
        self._by_key = defaultdict[str, list[str]](list)
        for text in dict.fromkeys(known):
            self._by_key[spelling_key(text)].append(text)

    def find(self, text: str) -> str | None:
        """Return the text itself if it is known, or else the only known one of which it is another spelling."""
        alike = self._by_key.get(spelling_key(text), [])
        if text in alike:
            return text
        return alike[0] if len(alike) == 1 else None

    def unknown(self, texts: Iterable[str]) -> list[str]:
        """Return those of the texts that mean no known one."""
        return [text for text in texts if self.find(text) is None]


def join_spellings(texts: Iterable[str]) -> list[str]:
    """Keep one spelling of each value: the shortest, and of equally short ones the first."""
    chosen: dict[str, str] = {}
    for text in sorted(texts, key=len):
        chosen.setdefault(spelling_key(text), text)
    return list(chosen.values())


def require_one_spelling(places: dict[str, str], remedy: str) -> None:
    """Refuse two texts that differ by a full stop at the end. `places` says where each text first occurs."""
    first_spellings: dict[str, str] = {}
    for text, where in places.items():
        first = first_spellings.setdefault(loose_key(text), text)
        if spelling_key(first) != spelling_key(text):
            raise InputError(
                f"{where}: {text!r} is another spelling of {first!r} ({places[first]}). "
                f"{remedy} if they mean the same, or else rename one"
            )


def list_texts(texts: Sequence[str], most: int = 20) -> str:
    """Quote the first few texts for a message."""
    listed = ", ".join(map(repr, texts[:most]))
    return f"{listed}, …" if len(texts) > most else listed
