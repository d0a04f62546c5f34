"""Tables in the terminal. Users' text is never read as markup."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from thinwire.report import Link, Target
    from thinwire.report import Table as ReportTable


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(title=Text(title, "bold"), title_justify="left", box=box.SIMPLE_HEAD, show_header=any(header))
    for name in header:
        table.add_column(Text(name), overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console()
    (console if console.is_terminal else Console(width=140)).print(table)


def report_each(folders: Sequence[Path]) -> None:
    """A report for each case. The findings, which they share, are printed once."""
    for folder in folders:
        report([folder], folder, findings=folder == folders[-1])


def report(
    folders: Sequence[Path],
    out: Path,
    target: "Target | None" = None,
    link: "Link | None" = None,
    best: str | None = None,
    findings: bool = True,
) -> None:
    """Write the report, then print its tables and its path."""
    from thinwire.report import tables, write_report
    from thinwire.report.cautions import cautions
    from thinwire.report.facts import notices
    from thinwire.report.reading import read_for_report
    from thinwire.report.tabulate import findings_tables

    page = write_report(folders, out, target, link, best)
    results = read_for_report(folders, best)
    for table in tables(results, target, link):
        if findings or table not in findings_tables(results):
            print_table(table.title, table.header, _with_spreads(table))
    ended_early = [f"{each.label}: {each.text}" for each in notices(results) if each.status == "finished"]
    for caution in (*ended_early, *cautions(results)):
        print(f"note: {caution}", file=sys.stderr)
    print(f"Report: {page}")


def _with_spreads(table: "ReportTable") -> Iterable[list[str]]:
    """Under each median. A wide table has room for only one number on a line."""
    comma = ",\n " if len(table.header) > 6 else ", "
    for place, row in enumerate(table.rows):
        spreads = (spread.replace(", ", comma) for spread in table.spreads_of(place))
        yield [f"{cell}\n{spread}".strip() for cell, spread in zip(row, spreads, strict=True)]
