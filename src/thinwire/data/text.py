"""Reading a user's file as bytes or as text, however it was saved or compressed."""

import bz2
import codecs
import gzip
import logging
import lzma
import sys
import zlib
from pathlib import Path
from typing import IO, Any

import chardet

from thinwire.data.formats import require_file, require_not_binary
from thinwire.errors import InputError
from thinwire.memory import require_memory

log = logging.getLogger("thinwire")

_UNICODE = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
# A few accents among numbers cannot tell one Windows code page from another, so only the commonest is on offer.
_ENCODINGS = [*_UNICODE, "cp1252"]
_ENCODING_REMEDY = "Save the file as UTF-8, or set data.encoding if it is a data file"
_MEMORY_PER_BYTE = 6  # the bytes, their text and the parsed values are all held for a moment
_MEMORY_REMEDY = "Use fewer rows, or give each site its own file with {agent}"
_SMALLEST_READ = 1 << 24


def read_text(path: Path, encoding: str | None = None) -> str:
    """Read a file's text, with no byte-order mark and with "\\n" between lines."""
    return read_utf8(path, encoding).decode()


def read_utf8(path: Path, encoding: str | None = None) -> bytes:
    """Read the same text as `read_text`, in UTF-8. Arrow parses that as it is."""
    data = read_bytes(path)
    require_not_binary(path, data)
    codec = encoding or chardet.detect(data, max_bytes=sys.maxsize, include_encodings=_ENCODINGS)["encoding"]
    if codec is None:
        raise InputError(f"{path} is not text in a known encoding. {_ENCODING_REMEDY}")
    if encoding or codec != "ascii":  # ASCII is UTF-8 already, and two copies of a large table take time
        data = _recode(data, codec, path)
    if not encoding and codecs.lookup(codec).name == "cp1252":
        log.warning(f"{path} is not Unicode, and is read as cp1252, which garbles other alphabets. {_ENCODING_REMEDY}")
    data = data.removeprefix(codecs.BOM_UTF8)
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return data


def _recode(data: bytes, codec: str, path: Path) -> bytes:
    try:
        return data.decode(codec).encode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        if error.reason in ("unexpected end of data", "truncated data"):
            raise damaged(path, f"it ends inside a letter, in line {line}") from error
        raise InputError(f"{path}, line {line}: this is not {codec} text. {_ENCODING_REMEDY}") from error


def read_bytes(path: Path) -> bytes:
    """Read a file, and unpack it if it is gzip, bzip2 or xz. Refuse it as soon as it proves too large for memory."""
    require_file(path)
    blocks = []
    size = 0
    try:
        stored_size = path.stat().st_size
        require_memory(_MEMORY_PER_BYTE * stored_size, f"reading {path}", _MEMORY_REMEDY)
        with _open_unpacked(path) as file:
            while block := file.read(max(_SMALLEST_READ, stored_size)):  # a plain file is one block, and not copied
                blocks.append(block)
                size += len(block)
                require_memory(_MEMORY_PER_BYTE * size, f"the part of {path} unpacked so far", _MEMORY_REMEDY)
    except (PermissionError, IsADirectoryError) as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Name a file that you may read") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise damaged(path, error) from error
    return b"".join(blocks)


def _open_unpacked(path: Path) -> IO[Any] | gzip.GzipFile:
    """Open a file by its first bytes, as a compressed one need not say so in its name."""
    with path.open("rb") as file:
        start = file.read(6)
    if start.startswith(b"\x1f\x8b"):
        return gzip.open(path)
    if start.startswith(b"BZh"):
        return bz2.open(path)
    if start.startswith(b"\xfd7zXZ"):
        return lzma.open(path)
    return path.open("rb")


def damaged(path: Path, cause: object) -> InputError:
    """Make the error for a file whose content is broken."""
    return InputError(f"{path} is damaged or cut off ({cause}). Copy or download it again")
