"""The rows of a text table: cutting them into blocks for Arrow, and repairing those that it would misread.

Arrow cannot tell on which line a row was. It lets a stray quote swallow rows, takes a quote after a space for text, and
cannot drop empty cells at the end of a row. So the rows are found here, and Arrow only splits them into cells.
"""

import codecs
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thinwire.data.tables.threads import in_threads
from thinwire.errors import InputError

FIRST_BLOCK_BYTES = 1 << 16  # it is parsed twice, as it shows which columns hold numbers
BLOCK_BYTES = 1 << 20

_NEWLINE = ord("\n")
_QUOTE = ord('"')
_SPACES = "".join(filter(str.isspace, map(chr, range(0x3001))))  # no later character is a space

NumberedRows = dict[int, str]
"""The text of each row, by the line on which it starts."""


@dataclass(frozen=True)
class Block:
    """Some whole rows of a text table, which one thread parses."""

    text: memoryview  # as the file has them, in UTF-8
    first_line: int
    requoted_rows: NumberedRows | None = None  # the same rows, if their quotes had to be repaired

    def rows(self) -> NumberedRows:
        """Split the block into rows whose quotes Arrow reads rightly."""
        if self.requoted_rows is not None:
            return self.requoted_rows
        return dict(enumerate(_split_lines(self.text), self.first_line))


def compose_accents(text: str) -> str:
    """Join each accent to its letter. A file may also store it as a character of its own, after the letter."""
    return unicodedata.normalize("NFC", text)


def decode_line(line: bytes) -> str:
    """Turn a line of UTF-8 into text, without its line break."""
    return compose_accents(line.decode().removesuffix("\n"))


def cut_into_blocks(text: bytes, lines_to_skip: int, delimiter: str, path: Path) -> list[Block]:
    """Cut the text below the first `lines_to_skip` lines into blocks. No quoted cell is cut in two."""
    start = _start_of_rows(text, lines_to_skip)
    line = lines_to_skip + 1
    spans = list(_spans_of_lines(text, start))

    def scan(span: slice) -> tuple[int, bool]:
        line_breaks = np.count_nonzero(np.frombuffer(memoryview(text)[span], np.uint8) == _NEWLINE)
        return int(line_breaks), _has_tidy_quotes(text, span, delimiter)

    blocks = []
    for span, (line_breaks, is_tidy) in zip(spans, in_threads(scan, spans), strict=True):
        if start >= span.stop:  # the last block ended with a quoted cell that covers all of this span
            continue
        if is_tidy and start == span.start:
            rows = None
            stop = span.stop
        else:
            rows, stop = _requote_rows(text, slice(start, span.stop), line, delimiter, path)
            line_breaks = text.count(b"\n", start, stop)
        blocks.append(Block(memoryview(text)[start:stop], line, rows))
        start = stop
        line += line_breaks
    return blocks


def _start_of_rows(text: bytes, lines_to_skip: int) -> int:
    file = io.BytesIO(text)
    for _ in range(lines_to_skip):
        file.readline()
    start = file.tell()
    if text.startswith(codecs.BOM_UTF8, start):  # a header was put in front of a file that began with this mark
        start += len(codecs.BOM_UTF8)
    return start


def _spans_of_lines(text: bytes, start: int) -> Iterator[slice]:
    """Cut the text into runs of whole lines. Empty lines at its end are left out."""
    end = len(text)
    while text.endswith(b"\n", 0, end):
        end -= 1
    size = FIRST_BLOCK_BYTES
    while start < end:
        line_break = text.find(b"\n", start + size, end)
        if line_break < 0:
            line_break = end
        stop = min(line_break + 1, len(text))
        yield slice(start, stop)
        start = stop
        size = BLOCK_BYTES


def _split_lines(text: bytes | memoryview) -> list[str]:
    return decode_line(bytes(text)).split("\n")


# Quotes. They are tidy if each quoted cell starts with its quote, ends with it, and lies on one line.


def _has_tidy_quotes(text: bytes, span: slice, delimiter: str) -> bool:
    if text.find(b'"', span.start, span.stop) < 0:
        return True
    lines = text[span]
    return _quotes_fill_their_cells(lines, delimiter) or _are_tidy(pa.array([lines]), delimiter)[0]


def _quotes_fill_their_cells(text: bytes, delimiter: str) -> bool:
    """Check the usual way to be tidy, which is quick: each line's quotes come in pairs, with no text beside a pair."""
    codes = np.frombuffer(text, np.uint8)
    quotes = np.flatnonzero(codes == _QUOTE)
    quotes_before_each_break = np.searchsorted(quotes, np.flatnonzero(codes == _NEWLINE))
    if len(quotes) % 2 or (quotes_before_each_break % 2).any():
        return False
    before_opening = codes.take(quotes[::2] - 1, mode="clip").tobytes()
    after_closing = codes.take(quotes[1::2] + 1, mode="clip").tobytes()
    text_beside = (before_opening + after_closing).translate(None, delete=f'\n"{delimiter}'.encode())
    return not text_beside


def _are_tidy(texts: pa.Array, delimiter: str) -> list[bool]:
    quoted_cell = '"([^"\n]|"")*" *'
    plain_cell = f' *([^" \n{delimiter}][^\n{delimiter}]*)?'
    cell = f"({quoted_cell}|{plain_cell})"
    return pc.match_substring_regex(texts, f"^{cell}([\n{delimiter}]{cell})*$").to_pylist()


def _requote_rows(text: bytes, span: slice, first_line: int, delimiter: str, path: Path) -> tuple[NumberedRows, int]:
    """Return the rows that start within a span, and the offset where the last ends. That may lie beyond the span."""
    lines = _split_lines(text[span])
    quoted = [line for line in lines if '"' in line]
    are_tidy = _are_tidy(pa.array(quoted, pa.large_string()), delimiter)
    untidy = {line for line, is_tidy in zip(quoted, are_tidy, strict=True) if not is_tidy}

    rest_of_span = iter(lines)
    rest_of_file = io.BytesIO(text)
    rest_of_file.seek(span.stop)
    following_lines = chain(rest_of_span, map(decode_line, rest_of_file))
    rows = {}
    number = first_line
    for row in rest_of_span:
        if row in untidy:
            row = requote_row(row, following_lines, delimiter, f"{path}, line {number}")
        rows[number] = row
        number += row.count("\n") + 1
    return rows, rest_of_file.tell()


def requote_row(line: str, following_lines: Iterable[str], delimiter: str, where: str) -> str:
    """Return the row that starts on a line, without spaces before its quotes. Refuse a quote that is out of place.

    While a quoted cell is open, the row takes one more of the `following_lines`.
    """
    open_cell = '"(?:[^"]++|"")*+'
    cell = f'(?:{open_cell}" *+|(?!")[^{delimiter}]*+)'
    separator = f"[{delimiter}] *+"
    complete_row = re.compile(f"(?:{separator}{cell})*+")
    open_row = re.compile(f"{complete_row.pattern}{separator}{open_cell}")

    # Each line is checked alone, with a delimiter in front. One that continues a cell is read as if that opened there.
    lines = [line]
    checked = delimiter + line
    following_lines = iter(following_lines)
    while open_row.fullmatch(checked):
        next_line = next(following_lines, None)
        if next_line is None:
            break
        lines.append(next_line)
        checked = f'{delimiter}"{next_line}'
    if not complete_row.fullmatch(checked):
        raise InputError(
            f"{where}: a quoted cell does not end at a delimiter. "
            "Close the quote that opens here, and double any quote inside a cell"
        )
    cells = re.findall(f"{separator}({cell})", delimiter + "\n".join(lines))
    return delimiter.join(cells)


# Blank rows, and rows of the wrong length


def drop_blank_rows(rows: NumberedRows, delimiter: str, width: int) -> tuple[NumberedRows, list[int]]:
    """Return the rows that hold something, and the lines of the blank rows.

    A blank row is one as a spreadsheet saves it, with its delimiters. A line without any is merely space between rows,
    unless the table has a single column.
    """
    nothing = f'{_SPACES}"{delimiter}'
    filled = {}
    blank_lines = []
    for line, row in rows.items():
        if row.lstrip(nothing):
            filled[line] = row
        elif delimiter in row or width == 1:
            blank_lines.append(line)
    return filled, blank_lines


def trim_row(row: str, length: int, names: list[str], delimiter: str, where: str) -> str:
    """Drop the empty cells beyond the last column from a row of `length` cells. Refuse any other wrong length."""
    if length < len(names):
        raise InputError(
            f"{where}, column {names[length]!r}: the row ends after {length} of {len(names)} cells. "
            "Complete or remove it, or copy the file again if it is cut off"
        )
    trimmed, *extra_cells = row.rsplit(delimiter, length - len(names))
    for cell in extra_cells:
        without_spaces = "".join(cell.split())
        if without_spaces not in ("", '""'):
            raise InputError(
                f"{where}, column {len(names) + 1}: the row has {length} cells, and the header {len(names)}. "
                f"Name every column, and put quotes around cells that hold {delimiter!r}"
            )
    return trimmed
