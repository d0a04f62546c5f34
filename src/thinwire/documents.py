"""Users' TOML files, as nested tables."""

import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from thinwire.data import read_text
from thinwire.errors import InputError

Table = dict[str, Any]


def read_document(path: Path) -> Table:
    try:
        return lower_keys(tomllib.loads(read_text(path)))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def lower_keys(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(lower_keys, value))
    if not isinstance(value, dict):
        return value
    lowered = {key_of(key): lower_keys(part) for key, part in value.items()}
    if len(lowered) < len(value):
        raise InputError(f"two of the keys {', '.join(value)} differ in letter case only. Remove one")
    return lowered


def key_of(key: str) -> str:
    return "D" if key in "dD" and key else key.lower()


def tables(document: Table, key: str) -> list[Table]:
    """The array of tables `[[key]]`; a lone `[key]` counts as one."""
    found = document.get(key, [])
    found = [found] if isinstance(found, dict) else found
    if not isinstance(found, list) or not all(isinstance(table, dict) for table in found):
        raise InputError(f"{key} must be one or more [[{key}]] tables")
    return found


@contextmanager
def naming(where: object) -> Iterator[None]:
    """Put the file, or the method, in front of a refusal."""
    try:
        yield
    except InputError as error:
        if str(where) not in str(error).partition(": ")[0]:
            error.args = (f"{where}: {error}",)
        raise
