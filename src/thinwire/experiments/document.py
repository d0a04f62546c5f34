"""An experiment file as nested tables: its cases, and overriding keys."""

import copy
import re
import tomllib
from collections.abc import Sequence
from typing import Any

from thinwire.documents import Table, key_of, lower_keys, tables
from thinwire.errors import InputError, unknown


def cases(document: Table, wanted: Sequence[str] = ()) -> dict[str, Table]:
    """The document with each `[[case]]` laid over it, by name. Without cases, the document under the name ""."""
    base = {key: value for key, value in document.items() if key != "case"}
    found: dict[str, Table] = {}
    for case in tables(document, "case"):
        name = case.get("name")
        if not isinstance(name, str) or not re.fullmatch(r"[a-z0-9][a-z0-9_-]*", name) or name in (*found, "figures"):
            raise InputError(f"each [[case]] needs its own name, of small letters, digits and dashes, not {name!r}")
        found[name] = _merged(base, {key: value for key, value in case.items() if key != "name"})
    for name in wanted:
        if name not in found:
            raise unknown("case", name, found) if found else InputError("this experiment has no [[case]] to choose")
    return {name: case for name, case in found.items() if name in wanted or not wanted} or {"": base}


def _merged(base: Table, changes: Table) -> Table:
    merged = copy.deepcopy(base)
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merged(merged[key], value) if both_tables else value
    return merged


def overridden(document: Table, assignments: Sequence[str]) -> Table:
    """After each `KEY=VALUE`. `method.KEY` sets all methods; `method.0.KEY` or `method.LABEL.KEY` sets one.

    In any other list, a number picks an entry.
    """
    document = copy.deepcopy(document)
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals or not key:
            raise InputError(f"--set takes KEY=VALUE, such as steps=100 or data.agents=4, not {assignment!r}")
        try:
            value = lower_keys(tomllib.loads(f"value = {text}")["value"])
        except tomllib.TOMLDecodeError:
            value = text
        first, _, rest = key.partition(".")
        targets, key = _chosen_methods(document, rest) if first.lower() == "method" and rest else ([document], key)
        for table in targets:
            _assign(table, list(map(key_of, key.split("."))), copy.deepcopy(value))
        if other := {"seed": "seeds", "seeds": "seed"}.get(key.lower()):
            document.pop(other, None)
    return document


def _chosen_methods(document: Table, key: str) -> tuple[list[Table], str]:
    methods = tables(document, "method")
    names = [(str(i), method) for i, method in enumerate(methods)]
    names += [(str(method.get("label", method.get("name"))), method) for method in methods]
    for name, _ in sorted(names, key=lambda pair: -len(pair[0])):
        if key.lower().startswith(name.lower() + "."):
            return [method for other, method in names if other == name], key[len(name) + 1 :]
    if key.partition(".")[0].isdecimal():
        raise InputError(f"--set method.{key}: methods are counted from 0, and there are {len(methods)}")
    return methods, key


def _assign(parent: Table | list[Any], path: list[str], value: Any) -> None:
    place: Any = _index(path[0], len(parent)) if isinstance(parent, list) else path[0]
    if len(path) == 1:
        parent[place] = value
        return
    part = parent[place] if isinstance(parent, list) else parent.setdefault(place, {})
    if not isinstance(part, dict | list):
        part = parent[place] = {"value": part}  # a number that becomes a schedule
    _assign(part, path[1:], value)


def _index(key: str, length: int) -> int:
    if not key.isdecimal() or int(key) >= length:
        raise InputError(f"--set: {key!r} is no place in a list of {length}. Count from 0, as in network.event.0.step")
    return int(key)
