"""Writes a `Table` as LaTeX that fits a page, with no other package than booktabs."""

import re
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import product, zip_longest

from thinwire.report.table import Table, printable

WIDEST = 72
"""The characters that fit across the text of LaTeX's own `article`, in small type."""
GAP = 2
"""Between two columns, in characters."""
WIDEST_WORDS = 28
"""For all columns of words together. Longer cells are broken into lines."""
WIDEST_WHOLE_WORDS = 36
"""Those columns may grow to this, so that no line ends within a word."""
MAY_BREAK = "\v"
"""Marks where a line may end. It is a space to `textwrap`, and no printable text has it."""
MOST_LINES = 40
"""That fit a page."""

_LATEX_ESCAPES = {letter: f"\\{letter}" for letter in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}
_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"
"""The Greek letters that LaTeX has commands for."""
_BARE_NUMBER = re.compile(r"(?P<mantissa>-?\d+\.\d+)(?:e(?P<exponent>[-+]\d+))?(?=[],]|$)")
"""A decimal number with no unit after it, alone in its cell or inside a spread's brackets."""

Lines = list[list[str]]
"""A row's cells of words, line by line."""


def to_latex(table: Table) -> bytes:
    """Write a `tabular` in the style of booktabs, with the spread over seeds in small type under each median.

    A table that is too wide or too long for a page becomes several, one below the other.
    """
    wrapped = _wrap_words(table)
    groups = product(_column_groups(table, wrapped), _row_groups(table, wrapped))
    pieces = [_tabular(table, wrapped, columns, rows) for columns, rows in groups]
    lines = [
        f"% {printable(table.title)}. Needs \\usepackage{{booktabs}}.",
        r"{\small\setlength{\tabcolsep}{4pt}%",
        "\n\\par\\medskip\\noindent\n".join(pieces) + "}",
        "",
    ]
    if len(pieces) > 1:
        lines[1] += "\n\\noindent"
    return "\n".join(lines).encode("utf-8", "replace")


def _tabular(table: Table, wrapped: Sequence[Lines], number_columns: Sequence[int], rows: Sequence[int]) -> str:
    text_columns = range(table.text_columns)
    alignment = "l" * len(text_columns) + "r" * len(number_columns)
    lines = [
        r"\begin{tabular}{@{}" + alignment + "@{}}",
        r"\toprule",
        _latex_row([_latex_text(table.header[column]) for column in (*text_columns, *number_columns)]),
        r"\midrule",
    ]
    for index in rows:
        words = wrapped[index]
        spreads = [table.spreads_of(index)[column] for column in number_columns]
        numbers = [[_latex_numbers(table.rows[index][column]) for column in number_columns]]
        if any(spreads):
            numbers.append([rf"\scriptsize {_latex_numbers(spread)}" if spread else "" for spread in spreads])
        for line in range(max(len(words), len(numbers))):
            left = words[line] if line < len(words) else [""] * len(text_columns)
            right = numbers[line] if line < len(numbers) else [""] * len(number_columns)
            lines.append(_latex_row([*map(_latex_text, left), *right]))
            if line == 0 and any(spreads):
                lines[-1] += "[-0.4ex]"  # draws the spreads up to their medians
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])


def _wrap_words(table: Table) -> list[Lines]:
    """Break each row's cells of words into lines."""
    lengths = _line_lengths(table)
    wrapped = []
    for row in table.rows:
        cells = map(_wrap, row[: table.text_columns], lengths)
        wrapped.append([list(line) for line in zip_longest(*cells, fillvalue="")])
    return wrapped


def _line_lengths(table: Table) -> list[int]:
    """Return the longest line that each column of words may have: an equal share, or else its longest word."""
    share = WIDEST_WORDS // table.text_columns
    lengths = []
    for column in range(table.text_columns):
        words = [word for row in table.rows for word in _with_breaks(row[column]).split()]
        lengths.append(max([share, *map(len, words)]))
    while sum(lengths) > WIDEST_WHOLE_WORDS:
        lengths[lengths.index(max(lengths))] -= 1
    return lengths


def _wrap(cell: str, length: int) -> list[str]:
    lines = textwrap.wrap(_with_breaks(cell), length, replace_whitespace=False)
    return [line.replace(MAY_BREAK, "") for line in lines]


def _with_breaks(cell: str) -> str:
    """Let a line end between a setting's name and its value."""
    return printable(cell).replace("=", "=" + MAY_BREAK)


def _column_groups(table: Table, wrapped: Sequence[Lines]) -> Iterator[list[int]]:
    """Yield as many columns of numbers at a time as fit beside the words."""
    lines = [line for row in wrapped for line in row]
    words = sum(max(_width(line[column]) for line in (table.header, *lines)) for column in range(table.text_columns))
    room = WIDEST - words - GAP * (table.text_columns - 1)
    group: list[int] = []
    for column in range(table.text_columns, len(table.header)):
        if group and sum(_width_of(table, each) for each in (*group, column)) > room:
            stays_with_its_metric = table.header[column].endswith("interval") and len(group) > 1
            next_group = [group.pop()] if stays_with_its_metric else []
            yield group
            group = next_group
        group.append(column)
    yield group


def _width_of(table: Table, column: int) -> float:
    spreads = [0.85 * _width(table.spreads_of(row)[column]) for row in range(len(table.rows))]  # in smaller type
    return GAP + max([_width(table.header[column]), *(_width(row[column]) for row in table.rows), *spreads])


def _width(text: str) -> float:
    """Estimate a cell's width in characters. Capitals are wide, and so is a power of ten."""
    return len(text) + 0.6 * sum(map(str.isupper, text)) + 2 * len(re.findall(r"e[-+]\d", text))


def _row_groups(table: Table, wrapped: Sequence[Lines]) -> Iterator[list[int]]:
    group: list[int] = []
    lines = 0
    for row in range(len(table.rows)):
        height = max(len(wrapped[row]), 1 + any(table.spreads_of(row)))
        if group and lines + height > MOST_LINES:
            yield group
            group = []
            lines = 0
        group.append(row)
        lines += height
    yield group


def _latex_row(cells: list[str]) -> str:
    first = "{" + cells[0] + "}"  # keeps a leading [ or * from being read as part of the line break before it
    return " & ".join([first, *cells[1:]]) + r" \\"


def _latex_text(text: str) -> str:
    return "".join(map(_latex_letter, printable(text)))


def _latex_letter(letter: str) -> str:
    if letter not in _GREEK:
        return _LATEX_ESCAPES.get(letter, letter)
    name = unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")  # Unicode spells it without the B
    command = name.title() if letter.isupper() else name.lower()
    return f"$\\{command}$"


def _latex_numbers(text: str) -> str:
    """Escape a cell, and set its numbers as formulas, with powers of ten for exponents."""

    def as_formula(number: re.Match[str]) -> str:
        formula = number["mantissa"]
        if number["exponent"]:
            formula += r"{\times}10^{" + str(int(number["exponent"])) + "}"
        return f"${formula}$"

    return _BARE_NUMBER.sub(as_formula, _latex_text(text)).replace("inf", r"$\infty$")
