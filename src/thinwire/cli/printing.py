"""Prints tables, reports, notes and errors in the terminal. Users' text is never read as markup."""

import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from thinwire.errors import InputError
from thinwire.log_lines import print_line

if TYPE_CHECKING:
    from thinwire.report import Link, Table, Target
    from thinwire.workers import Workers

PIPED_WIDTH = 140
"""The width of tables that go to a file or a pipe."""
MAX_COLUMNS_OF_NARROW_TABLE = 6
STATEMENT_WIDTH = 80


def print_note(text: str) -> None:
    print_line(f"note: {text}")


def print_error(error: Exception) -> None:
    """Print an error. Bad input is refused at once, and so needs no time."""
    if isinstance(error, InputError):
        print(f"error: {error}", file=sys.stderr)
    else:
        print_line(f"error: {error}")


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = rich.table.Table(
        title=Text(title, "bold"), title_justify="left", box=rich.box.SIMPLE_HEAD, show_header=any(header)
    )
    for heading in header:
        table.add_column(Text(heading), overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console()
    if not console.is_terminal:
        console = Console(width=PIPED_WIDTH)
    console.print(table)


def print_facts(title: str, facts: Mapping[str, str]) -> None:
    """Print names and their values, as a table with no header."""
    print_table(title, ["", ""], facts.items())


def write_and_print_report(
    folders: Sequence[Path],
    out: Path,
    target: "Target | None" = None,
    link: "Link | None" = None,
    best: str | None = None,
    with_findings: bool = True,
    draws: bool = True,
    pdf: bool = False,
    painters: "Workers | None" = None,
) -> None:
    """Write one report of these folders into `out` if it `draws`, and then print its tables, its notes and its path."""
    from thinwire.report import tables, write_report
    from thinwire.report.notes import cautions, run_messages
    from thinwire.report.privacy import privacy_statement
    from thinwire.report.reading import read_for_report
    from thinwire.report.result_tables import findings_tables

    page = write_report(folders, out, target, link, best, pdf=pdf, painters=painters) if draws else None
    results = read_for_report(folders, best)
    left_out = [] if with_findings else findings_tables(results)
    for table in tables(results, target, link):
        if table not in left_out:
            print_table(table.title, table.header, _rows_with_spreads(table))
    for message in run_messages(results):
        if message.status == "finished":  # the run ended early, which the tables do not show
            print_note(f"{message.label}: {message.text}")
    for caution in cautions(results):
        print_note(caution)
    for paragraph in privacy_statement(results):
        print(textwrap.fill(paragraph, STATEMENT_WIDTH), end="\n\n")
    if page:
        print(f"Report: {page}")


def write_and_print_each_report(folders: Sequence[Path], draws: bool = True, painters: "Workers | None" = None) -> None:
    """Give each case a report in its own folder. A paper's findings, which the cases share, are printed once."""
    for folder in folders:
        write_and_print_report([folder], folder, with_findings=folder == folders[-1], draws=draws, painters=painters)


def _rows_with_spreads(table: "Table") -> list[list[str]]:
    """Put each cell's spread over the seeds under its median."""
    is_wide = len(table.header) > MAX_COLUMNS_OF_NARROW_TABLE
    rows = []
    for index, row in enumerate(table.rows):
        spreads = table.spreads_of(index)
        if is_wide:  # there is room for only one number on a line
            spreads = [spread.replace(", ", ",\n ") for spread in spreads]
        rows.append([f"{cell}\n{spread}".strip() for cell, spread in zip(row, spreads, strict=True)])
    return rows
