"""A user's file as bytes or as text, however it was saved or compressed."""

import bz2
import codecs
import gzip
import logging
import lzma
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import chardet

from thinwire.data.formats import require_not_binary
from thinwire.errors import InputError
from thinwire.memory import require_memory

log = logging.getLogger("thinwire")

_OPENERS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_UNICODE = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
# A few accents among numbers cannot tell one Windows code page from another, so only the commonest is on offer.
_ENCODINGS = [*_UNICODE, "cp1252"]
_ENCODING_REMEDY = "Save the file as UTF-8, or set data.encoding if it is a data file"
_MEMORY_PER_BYTE = 6  # the bytes, their text and the parsed values are all held for a moment


def require_file(path: Path) -> None:
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the name; paths in an experiment file are relative to it")


def read_bytes(path: Path) -> bytes:
    """The contents of a file, unpacked if it is gzip, bzip2 or xz."""
    require_file(path)
    remedy = "Use fewer rows, or give each site its own file with {agent}"
    try:
        stored = path.stat().st_size
        require_memory(_MEMORY_PER_BYTE * stored, f"reading {path}", remedy)
        with path.open("rb") as file:
            start = file.read(6)
        opener = next((opener for magic, opener in _OPENERS.items() if start.startswith(magic)), open)
        blocks, size = [], 0
        with opener(path, "rb") as file:
            while block := file.read(max(1 << 24, stored)):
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
    return read_utf8(path, encoding).decode()


def read_utf8(path: Path, encoding: str | None = None) -> bytes:
    """The text of a file, with no byte-order mark and with "\\n" between lines."""
    data = read_bytes(path)
    require_not_binary(path, data)
    codec = encoding or chardet.detect(data, max_bytes=sys.maxsize, include_encodings=_ENCODINGS)["encoding"]
    if codec is None:
        raise InputError(f"{path} is not text in a known encoding. {_ENCODING_REMEDY}")
    try:
        data = data if not encoding and codec == "ascii" else data.decode(codec).encode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        if error.reason in ("unexpected end of data", "truncated data"):
            raise damaged(path, f"it ends inside a letter, in line {line}") from error
        raise InputError(f"{path}, line {line}: this is not {codec} text. {_ENCODING_REMEDY}") from error
    if not encoding and codecs.lookup(codec).name == "cp1252":
        log.warning(f"{path} is not Unicode, and is read as cp1252, which garbles other alphabets. {_ENCODING_REMEDY}")
    data = data.removeprefix(codecs.BOM_UTF8)
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data
