"""Changes an experiment file while it is still nested tables: lays its cases over it, and applies `--set`."""

import copy
import re
import tomllib
from collections.abc import Sequence
from typing import Any

from thinwire.documents import TomlTable, key_of, lower_keys, tables
from thinwire.errors import InputError, unknown

CASE_NAME = re.compile(r"[a-z0-9][a-z0-9_-]*")
"""It becomes a folder's name."""
RESERVED_NAME = "figures"
"""The report keeps a folder of this name beside those of the cases."""
EXCLUDED_BY = {"seed": "seeds", "seeds": "seed"}


def cases(document: TomlTable, wanted: Sequence[str] = ()) -> dict[str, TomlTable]:
    """Return the document with each wanted `[[case]]` laid over it, by name. Without cases, its name is ""."""
    base = without(document, "case")
    found: dict[str, TomlTable] = {}
    for case in tables(document, "case"):
        name = case.get("name")
        if not isinstance(name, str) or not CASE_NAME.fullmatch(name) or name in (*found, RESERVED_NAME):
            raise InputError(f"each [[case]] needs its own name, of small letters, digits and dashes, not {name!r}")
        found[name] = _merged(base, without(case, "name"))
    if not found:
        if wanted:
            raise InputError("this experiment has no [[case]] to choose")
        return {"": base}
    for name in wanted:
        if name not in found:
            raise unknown("case", name, found)
    return {name: case for name, case in found.items() if name in wanted or not wanted}


def without(table: TomlTable, *keys: str) -> TomlTable:
    return {key: value for key, value in table.items() if key not in keys}


def _merged(base: TomlTable, changes: TomlTable) -> TomlTable:
    """Return `base` with the changes. A table is merged key by key, and anything else is replaced whole."""
    merged = copy.deepcopy(base)
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(merged.get(key), dict):
            merged[key] = _merged(merged[key], value)
        else:
            merged[key] = value
    return merged


def overridden(document: TomlTable, assignments: Sequence[str]) -> TomlTable:
    """Return a copy of the document in which each `KEY=VALUE` holds.

    `method.KEY` sets a key of all methods, and `method.0.KEY` or `method.LABEL.KEY` that of one. In any other list, a
    number picks an entry.
    """
    document = copy.deepcopy(document)
    for assignment in assignments:
        key, value = _parse_assignment(assignment)
        first, _, rest = key.partition(".")
        targets = [document]
        if first.lower() == "method" and rest:
            targets, key = _chosen_methods(document, rest)
        path = [key_of(part) for part in key.split(".")]
        for table in targets:
            _assign(table, path, copy.deepcopy(value))
        if excluded := EXCLUDED_BY.get(key.lower()):
            document.pop(excluded, None)
    return document


def _parse_assignment(assignment: str) -> tuple[str, Any]:
    """Split `KEY=VALUE`. A value that is not TOML is taken as text, so that users need no quotes in a shell."""
    key, equals, text = (part.strip() for part in assignment.partition("="))
    if not equals or not key:
        raise InputError(f"--set takes KEY=VALUE, such as steps=100 or data.agents=4, not {assignment!r}")
    try:
        return key, lower_keys(tomllib.loads(f"value = {text}")["value"])
    except tomllib.TOMLDecodeError:
        return key, text


def _chosen_methods(document: TomlTable, key: str) -> tuple[list[TomlTable], str]:
    """Return the methods that the start of `key` names by number or label, or else all, and the rest of the key."""
    methods = tables(document, "method")
    named = [(str(place), method) for place, method in enumerate(methods)]
    named += [(str(method.get("label", method.get("name"))), method) for method in methods]
    matches = [name for name, _ in named if key.lower().startswith(f"{name.lower()}.")]
    if matches:
        longest = max(matches, key=len)  # as a label may itself hold a dot
        return [method for name, method in named if name == longest], key[len(longest) + 1 :]
    if key.partition(".")[0].isdecimal():
        raise InputError(f"--set method.{key}: methods are counted from 0, and there are {len(methods)}")
    return methods, key


def _assign(parent: TomlTable | list[Any], path: list[str], value: Any) -> None:
    """Set the value at the end of a path of keys, and make the tables on the way."""
    place: Any = _index(path[0], len(parent)) if isinstance(parent, list) else path[0]
    if len(path) == 1:
        parent[place] = value
        return
    if isinstance(parent, dict):
        parent.setdefault(place, {})
    if not isinstance(parent[place], dict | list):
        parent[place] = {"value": parent[place]}  # a number that becomes a schedule
    _assign(parent[place], path[1:], value)


def _index(key: str, length: int) -> int:
    if not key.isdecimal() or int(key) >= length:
        raise InputError(f"--set: {key!r} is no place in a list of {length}. Count from 0, as in network.event.0.step")
    return int(key)
