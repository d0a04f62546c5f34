"""Reads users' TOML files as nested tables, whose keys may be written in any letter case."""

import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from thinwire.data import read_text
from thinwire.errors import InputError

TomlTable = dict[str, Any]


def read_document(path: Path) -> TomlTable:
    try:
        return lower_keys(tomllib.loads(read_text(path)))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def lower_keys(value: Any) -> Any:
    """Return a TOML value with `key_of` applied to the keys of all tables in it."""
    if isinstance(value, list):
        return list(map(lower_keys, value))
    if not isinstance(value, dict):
        return value
    lowered = {key_of(key): lower_keys(part) for key, part in value.items()}
    if len(lowered) < len(value):
        raise InputError(f"two of the keys {', '.join(value)} differ in letter case only. Remove one")
    return lowered


def key_of(key: str) -> str:
    """Return a key in lower case. The matrix step size `D` is the one setting with a capital."""
    return "D" if key in ("d", "D") else key.lower()


def tables(document: TomlTable, key: str) -> list[TomlTable]:
    """Return the array of tables `[[key]]`. A lone `[key]` counts as one."""
    found = document.get(key, [])
    if isinstance(found, dict):
        return [found]
    if not isinstance(found, list) or not all(isinstance(table, dict) for table in found):
        raise InputError(f"{key} must be one or more [[{key}]] tables")
    return found


@contextmanager
def naming(where: object) -> Iterator[None]:
    """Put the name of a file or a method in front of any refusal, unless it stands there already."""
    try:
        yield
    except InputError as error:
        if str(where) not in str(error).partition(": ")[0]:
            error.args = (f"{where}: {error}",)
        raise
