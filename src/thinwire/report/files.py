"""The names of a report's files."""

import re
from collections.abc import Sequence
from pathlib import Path

from thinwire.report.columns import METRICS

KINDS = ("png", "pdf")


def figure_stems(columns: Sequence[str]) -> dict[str, str]:
    """A user's column is numbered and reduced to plain letters, so it can neither clash nor leave the folder."""
    own = [column for column in columns if column not in METRICS]
    stems = {column: column for column in columns if column in METRICS}
    for number, column in enumerate(own, start=1):
        stems[column] = f"metric-{number}-{re.sub(r'[^a-z0-9_]+', '-', column.lower()).strip('-')[:40]}".rstrip("-")
    return stems


def report_files(folder: Path) -> list[str]:
    """All that the report of a run in `folder` might replace, whichever metrics it comes to fill."""
    stems = [*METRICS, "graph", "classes", *(path.stem for path in folder.glob("figures/metric-[0-9]*"))]
    return ["report.html", *(f"figures/{stem}.{kind}" for stem in stems for kind in KINDS)]
