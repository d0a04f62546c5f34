"""A user's file as bytes or as text, however it was saved or compressed."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from thinwire.errors import InputError
from thinwire.memory import require_memory

_OPENERS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_UNICODE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_WINDOWS = ["cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp932", "gb18030", "cp949", "cp950"]
_MEMORY_PER_BYTE = 6  # the bytes, their text and the parsed values are all held for a moment


def require_file(path: Path) -> None:
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the name; paths in an experiment file are relative to it")


def read_bytes(path: Path) -> bytes:
    """The contents of a file, unpacked if it is gzip, bzip2 or xz."""
    require_file(path)
    remedy = "Use fewer rows, or give each site its own file with {agent}"
    try:
        require_memory(_MEMORY_PER_BYTE * path.stat().st_size, f"reading {path}", remedy)
        with path.open("rb") as file:
            start = file.read(6)
        opener = next((opener for magic, opener in _OPENERS.items() if start.startswith(magic)), open)
        blocks, size = [], 0
        with opener(path, "rb") as file:
            while block := file.read(1 << 24):
                blocks.append(block)
                size += len(block)
                require_memory(_MEMORY_PER_BYTE * size, f"the part of {path} unpacked so far", remedy)
    except (PermissionError, IsADirectoryError) as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Name a file that you may read") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise damaged(path, error) from error
    return b"".join(blocks)


def damaged(path: Path, cause: object) -> InputError:
    return InputError(f"{path} is damaged or cut off ({cause}). Copy or download it again")


def read_text(path: Path, encoding: str | None = None) -> str:
    """The text of a file, with no byte-order mark and with "\\n" between lines."""
    raw = read_bytes(path)
    try:
        text = raw.decode(encoding or _detect_encoding(raw, path))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not {error.encoding} text. Save the file as UTF-8") from error
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _detect_encoding(raw: bytes, path: Path) -> str:
    if raw.isascii() and b"\0" not in raw:
        return "ascii"
    from charset_normalizer import from_bytes

    matches = from_bytes(raw, cp_isolation=["utf_8", *_UNICODE, *_WINDOWS], threshold=0.5, preemptive_behaviour=False)
    best = matches.best()
    if best is None:
        raise InputError(f"{path} is not text in a known encoding. Save it as UTF-8")
    # A few accents among numbers are too little for the statistics, so the likeliest encodings win ties.
    possible = {name: match.chaos for match in matches for name in match.could_be_from_charset}
    if "utf_8" in possible and b"\0" not in raw:
        return "utf-8"
    return "cp1252" if possible.get("cp1252", 1) <= best.chaos + 0.02 else best.encoding
