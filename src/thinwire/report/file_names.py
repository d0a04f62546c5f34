"""The names of a report's files. A run needs them too, to check before it trains that it may write its report."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from thinwire.report.columns import METRICS, ON_REQUEST

PAGE = "report.html"
FIGURE_FORMATS = ("png", "pdf")
"""The file formats in which a figure may be saved."""
TABLE_NAMES = ("final", "other", "best", "target", "link", "pooled", "gains", "privacy")


def figure_stems(columns: Sequence[str], built_in_columns: Collection[str]) -> dict[str, str]:
    """Return the name of each column's figure file, without its suffix. The built-in columns come first.

    A user's column is numbered and reduced to plain letters, so its file can neither clash nor leave the folder.
    """
    built_in = METRICS.keys() | (ON_REQUEST.keys() & built_in_columns)
    stems = {column: column for column in columns if column in built_in}
    users_columns = [column for column in columns if column not in built_in]
    for number, column in enumerate(users_columns, start=1):
        plain = re.sub(r"[^a-z0-9_]+", "-", column.lower()).strip("-")[:40]
        stems[column] = f"metric-{number}-{plain}".rstrip("-")
    return stems


def report_files(folder: Path) -> list[str]:
    """List every file that the report of a run in `folder` might replace."""
    users_stems = [path.stem for path in folder.glob("figures/metric-[0-9]*")]
    stems = [*METRICS, *ON_REQUEST, "graph", "classes", *users_stems]
    figures = [f"figures/{stem}.{kind}" for stem in stems for kind in FIGURE_FORMATS]
    tables = [f"tables/{name}.{kind}" for name in TABLE_NAMES for kind in ("csv", "tex")]
    return [PAGE, *figures, *tables]
