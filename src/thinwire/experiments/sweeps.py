"""Expands `{ sweep = [...] }`, which may stand for any value. In a method it makes more methods, elsewhere cases."""

import copy
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from thinwire.documents import TomlTable, tables
from thinwire.errors import InputError
from thinwire.experiments.document import without

MOST_METHODS = 1000
MOST_CASES = 200
LONGEST_FOLDER_NAME = 150
LONGEST_PART_OF_NAME = 60

KeyPath = tuple[str | int, ...]
"""The keys that lead from the top of a table to a value."""
Choice = dict[KeyPath, Any]
"""The value that each sweep has in one combination."""


class Case(NamedTuple):
    document: TomlTable
    origin: str
    """The name of its `[[case]]`, if it has one."""
    sweep: dict[str, Any] | None
    """Its `place`, `name` and `folder` among the cases, if a sweep made it."""


def swept_methods(document: TomlTable) -> list[TomlTable]:
    """Return a table for each method and each combination of its swept values, which are added to its label."""
    variants = []
    for method in tables(document, "method"):
        for table, choice in _combinations(method, MOST_METHODS, "methods. Use fewer values, or `thinwire tune`"):
            if choice:
                label = table.get("label", str(table.get("name")).lower())
                words = [f"{_dotted(path)}={_as_text(value)}" for path, value in choice.items()]
                table["label"] = " ".join([str(label), *words])
            variants.append(table)
    return variants


def swept_cases(cases: Mapping[str, TomlTable]) -> dict[str, Case]:
    """Return a case for each combination of the values that are swept outside the methods, by its folder's name."""
    found: dict[str, Case] = {}
    for origin, document in cases.items():
        methods = {"method": document["method"]} if "method" in document else {}
        room = MOST_CASES - len(found)
        for table, choice in _combinations(without(document, "method"), room, "cases. Use fewer values"):
            words = [f"{_short_key(path, choice)}={_as_text(value)}" for path, value in choice.items()]
            folder = "+".join(filter(None, [origin, *map(_for_folder_name, words)]))[:LONGEST_FOLDER_NAME]
            if folder in found:
                folder += f"+{len(found)}"
            sweep = {"place": len(found), "name": " ".join(filter(None, [origin, *words])), "folder": folder}
            found[folder] = Case(table | methods, origin, sweep if choice else None)
    return found


def _combinations(table: TomlTable, most: int, what: str) -> Iterator[tuple[TomlTable, Choice]]:
    """Yield a copy of the table for each combination of its swept values. Without a sweep there is one."""
    sweeps = dict(_find_sweeps(table, ()))
    count = math.prod(len(values) for values in sweeps.values())
    if sweeps and count > most:
        raise InputError(f"these sweeps make {count:,} combinations, and there is room for {max(most, 0):,} {what}")
    for values in itertools.product(*sweeps.values()):
        variant = copy.deepcopy(table)
        choice = dict(zip(sweeps, values, strict=True))
        for path, value in choice.items():
            parent: Any = variant
            for key in path[:-1]:
                parent = parent[key]
            parent[path[-1]] = value
        yield variant, choice


def _find_sweeps(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, list[Any]]]:
    """Yield the place and the values of each sweep within `value`, which lies at `path`."""
    if path and isinstance(value, dict) and "sweep" in value:
        yield path, _values_of(value, path)
    elif isinstance(value, dict):
        for key, part in value.items():
            yield from _find_sweeps(part, (*path, key))
    elif isinstance(value, list):
        for place, part in enumerate(value):
            yield from _find_sweeps(part, (*path, place))


def _values_of(sweep: TomlTable, path: KeyPath) -> list[Any]:
    values = sweep["sweep"]
    is_one_list = len(sweep) == 1 and isinstance(values, list) and len(values) > 0
    if not is_one_list or any(_find_sweeps(values, path)):
        raise InputError(f"write a sweep as {_dotted(path)} = {{ sweep = [a, b, ...] }}")
    if len(set(map(_as_text, values))) < len(values):
        raise InputError(f"a value comes twice in the sweep of {_dotted(path)}")
    return values


def _short_key(path: KeyPath, choice: Choice) -> str:
    """Name a swept key by its last part where that says enough, as `topology` does and `name` does not."""
    last = path[-1]
    is_unique = [other[-1] for other in choice].count(last) == 1
    says_enough = len(path) <= 2 and isinstance(last, str) and last not in ("name", "seed")
    return str(last) if is_unique and says_enough else _dotted(path)


def _dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _for_folder_name(words: str) -> str:
    return re.sub(r"[^a-z0-9_.]+", "-", words.lower()).strip("-.")[:LONGEST_PART_OF_NAME]
