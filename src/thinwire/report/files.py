"""The names of a report's files."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from thinwire.report.columns import METRICS, ON_REQUEST

KINDS = ("png", "pdf")
TABLES = ("final", "other", "best", "target", "link")


def figure_stems(columns: Sequence[str], built_in: Collection[str]) -> dict[str, str]:
    """A user's column is numbered and reduced to plain letters, so it can neither clash nor leave the folder."""
    stems = {column: column for column in columns if column in METRICS or column in ON_REQUEST.keys() & built_in}
    for number, column in enumerate([column for column in columns if column not in stems], start=1):
        stems[column] = f"metric-{number}-{re.sub(r'[^a-z0-9_]+', '-', column.lower()).strip('-')[:40]}".rstrip("-")
    return stems


def report_files(folder: Path) -> list[str]:
    """All that the report of a run in `folder` might replace."""
    stems = [*METRICS, *ON_REQUEST, "graph", "classes", *(path.stem for path in folder.glob("figures/metric-[0-9]*"))]
    figures = (f"figures/{stem}.{kind}" for stem in stems for kind in KINDS)
    return ["report.html", *figures, *(f"tables/{name}.{kind}" for name in TABLES for kind in ("csv", "tex"))]
