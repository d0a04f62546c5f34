"""`{ sweep = [...] }` in place of a value: in a method it makes more methods, and elsewhere more cases."""

import copy
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from thinwire.documents import Table
from thinwire.errors import InputError

MOST_METHODS = 1000
MOST_CASES = 200

Place = tuple[str | int, ...]
"""The keys that lead to a value."""


class Case(NamedTuple):
    document: Table
    origin: str
    """The name of its `[[case]]`, if it has one."""
    sweep: dict[str, Any] | None


def swept(method: Table) -> list[Table]:
    """One table for each combination of the swept values, which are added to its label."""
    variants = []
    for table, chosen in _combinations(method, MOST_METHODS, "methods. Use fewer values, or `thinwire tune`"):
        words = [f"{_dotted(place)}={_written(value)}" for place, value in chosen.items()]
        label = table.get("label", str(table.get("name")).lower())
        variants.append(table | ({"label": " ".join([str(label), *words])} if words else {}))
    return variants


def swept_cases(cases: Mapping[str, Table]) -> dict[str, Case]:
    """One for each combination of the values that are swept outside the methods, by the name of its folder."""
    found: dict[str, Case] = {}
    for origin, document in cases.items():
        methods = {key: value for key, value in document.items() if key == "method"}
        others = {key: value for key, value in document.items() if key != "method"}
        for table, chosen in _combinations(others, MOST_CASES - len(found), "cases. Use fewer values"):
            ends = [place[-1] for place in chosen]
            keys = [
                _dotted(place[-1:] if ends.count(place[-1]) == 1 and _is_telling(place) else place) for place in chosen
            ]
            words = [f"{key}={_written(value)}" for key, value in zip(keys, chosen.values(), strict=True)]
            folder = "+".join(filter(None, [origin, *map(_plain, words)]))[:150]
            folder += f"+{len(found)}" * (folder in found)
            sweep = {"place": len(found), "name": " ".join(filter(None, [origin, *words])), "folder": folder}
            found[folder] = Case(table | methods, origin, sweep if words else None)
    return found


def _combinations(table: Table, most: int, what: str) -> Iterator[tuple[Table, dict[Place, Any]]]:
    sweeps = dict(_sweeps(table, ()))
    if sweeps and (count := math.prod(map(len, sweeps.values()))) > most:
        raise InputError(f"these sweeps make {count:,} combinations, and there is room for {max(most, 0):,} {what}")
    for values in itertools.product(*sweeps.values()):
        variant, chosen = copy.deepcopy(table), dict(zip(sweeps, values, strict=True))
        for place, value in chosen.items():
            parent: Any = variant
            for key in place[:-1]:
                parent = parent[key]
            parent[place[-1]] = value
        yield variant, chosen


def _sweeps(value: Any, place: Place) -> Iterator[tuple[Place, list[Any]]]:
    if place and isinstance(value, dict) and "sweep" in value:
        values = value["sweep"]
        if not isinstance(values, list) or not values or len(value) > 1 or any(_sweeps(values, place)):
            raise InputError(f"write a sweep as {_dotted(place)} = {{ sweep = [a, b, ...] }}")
        if len(set(map(_written, values))) < len(values):
            raise InputError(f"a value comes twice in the sweep of {_dotted(place)}")
        yield place, values
    elif isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _sweeps(part, (*place, key))


def _is_telling(place: Place) -> bool:
    """Whether the last key says enough, as `topology` does and `name` does not."""
    return len(place) <= 2 and isinstance(place[-1], str) and place[-1] not in ("name", "seed")


def _dotted(place: Place) -> str:
    return ".".join(map(str, place))


def _written(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _plain(words: str) -> str:
    return re.sub(r"[^a-z0-9_.]+", "-", words.lower()).strip("-.")[:60]
