"""Tables as CSV and as LaTeX."""

import re
import unicodedata

from thinwire.report.table import Table
from thinwire.spreadsheets import as_cell, csv_lines

_ESCAPES = {letter: f"\\{letter}" for letter in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}
_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"  # those that LaTeX has commands for


def to_csv(table: Table) -> bytes:
    rows = [table.records[0], *(record.values() for record in table.records)] if table.records else []
    return csv_lines(map(as_cell, row) for row in rows)


def to_latex(table: Table) -> bytes:
    """A `tabular` in the style of booktabs, with the spread over seeds in small type under each median."""
    texts = table.text_columns
    lines = [
        f"% {_printable(table.title)}. Needs \\usepackage{{booktabs}}.",
        r"{\setlength{\tabcolsep}{4pt}%",
        f"\\begin{{tabular}}{{@{{}}{'l' * texts}{'r' * (len(table.header) - texts)}@{{}}}}",
        r"\toprule",
        _line(list(map(_text, table.header))),
        r"\midrule",
    ]
    for place, row in enumerate(table.rows):
        lines.append(_line([*map(_text, row[:texts]), *map(_numbers, row[texts:])]))
        if any(spreads := table.spreads_of(place)):
            lines[-1] += "[-0.4ex]"
            lines.append(_line([spread and f"\\scriptsize {_numbers(spread)}" for spread in spreads]))
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}", ""]).encode("utf-8", "replace")


def _line(cells: list[str]) -> str:
    """The braces keep a first [ or * from being read as part of the line break before it."""
    return " & ".join([f"{{{cells[0]}}}", *cells[1:]]) + r" \\"


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _text(text: str) -> str:
    return "".join(_greek(letter) if letter in _GREEK else _ESCAPES.get(letter, letter) for letter in _printable(text))


def _greek(letter: str) -> str:
    name = unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")
    return f"$\\{name.title() if letter.isupper() else name.lower()}$"


def _numbers(text: str) -> str:
    def typeset(number: re.Match[str]) -> str:
        return f"${number[1]}" + (f"{{\\times}}10^{{{int(number[2])}}}" if number[2] else "") + "$"

    return re.sub(r"(-?\d+\.\d+)(?:e([-+]\d+))?(?=[],]|$)", typeset, _text(text)).replace("inf", r"$\infty$")
