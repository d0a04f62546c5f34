"""What the readers of stored files share: their errors, and a CSV file that may still be growing."""

import csv
import io
from pathlib import Path
from typing import NamedTuple

from thinwire.errors import InputError


class NewerFormatError(InputError):
    """A later version of thinwire wrote this file."""


class Record(NamedTuple):
    """One row of a CSV file."""

    line: int
    cells: list[str]


def require_known_format(path: Path, found: int, newest: int) -> None:
    if found > newest:
        raise NewerFormatError(f"{path} has format {found}, which needs a newer thinwire. Upgrade it")


def damaged(path: Path, cause: object) -> InputError:
    """Return the error for a results file that cannot be understood."""
    return InputError(f"{path} is damaged: {cause}. Restore the file, or run the experiment again.")


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Name a folder that `thinwire run` wrote.") from None


def whole_lines(content: bytes) -> bytes:
    """Drop a last line that has no end. A crash, or a writer at work, may have left it in the middle of a number."""
    return content[: content.rfind(b"\n") + 1]


def read_csv(path: Path) -> tuple[list[str], list[Record]]:
    """Return a file's header and its records."""
    content = whole_lines(read_bytes(path))
    try:
        reader = csv.reader(io.StringIO(content.decode("utf-8-sig"), newline=""))
        header = next(reader, [])
        return header, [Record(reader.line_num, cells) for cells in reader if cells]
    except (UnicodeDecodeError, csv.Error) as error:
        raise damaged(path, error) from None
