"""The report as one HTML file that works offline."""

import base64
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any

from thinwire.errors import InputError
from thinwire.report.assessments import assessment_tables
from thinwire.report.cautions import cautions
from thinwire.report.export import to_csv, to_latex
from thinwire.report.facts import network_remark, notices, settings_groups, setup_facts
from thinwire.report.link import Link
from thinwire.report.reading import read_for_report
from thinwire.report.results import Results, folder_names
from thinwire.report.table import Table
from thinwire.report.tabulate import link_events_table, other_final_values, tables
from thinwire.report.target import Target
from thinwire.store.folder import Folder, make_lock, require_folder
from thinwire.writing import writing

MOST_PICTURED = 12


def write_report(
    folders: Sequence[Path], out: Path, target: Target | None = None, link: Link | None = None, best: str | None = None
) -> Path:
    """Write `out/report.html`, with its `figures/` and `tables/`. Returns the page's path.

    `best` is as for `read_results`, or "all". Like `target` and `link`, it defaults to the first folder's `[report]`.
    """
    results = read_for_report(folders, best)
    content, out = _content(results, tables(results, target, link)), Path(out)
    pictures = [*content["curves"], *(picture for each in content["experiments"] for picture in each["pictures"])]
    files: dict[str, bytes] = {}
    for table in (table for table in (*content["tables"], content["other_values"]) if table.name):
        files |= {f"tables/{table.name}.csv": to_csv(table), f"tables/{table.name}.tex": to_latex(table)}
    content["checksums"] = {name: sha256(data).hexdigest() for name, data in files.items()}
    files |= {f"figures/{each.stem}.{kind}": data for each in pictures for kind, data in each.contents.items()}
    files["report.html"] = _render(content).encode("utf-8", "replace")
    try:
        _write(files, out)
    except InputError as error:
        raise InputError(f"cannot write the report: {error}") from None
    return out / "report.html"


def _write(files: dict[str, bytes], out: Path) -> None:
    require_folder(out)
    with writing(out), make_lock(out, "report"):  # not the run's lock, as a report may be drawn while that goes on
        folder = Folder(out)
        folder.require_free(files)
        for name, content in files.items():
            folder.write(name, content)


def _content(results: Sequence[Results], shown: list[Table]) -> dict[str, Any]:
    from thinwire.report.drawing.gallery import agent_pictures, metric_pictures

    experiments = [
        {
            "folder": name,
            "facts": setup_facts(result),
            "events": result.events,
            "links": link_events_table(result),
            "remark": network_remark(result),
            "pictures": agent_pictures(result, f"-{number}" * (len(results) > 1)) if number <= MOST_PICTURED else [],
            "settings": settings_groups(result),
        }
        for number, (result, name) in enumerate(zip(results, folder_names(results), strict=True), start=1)
    ]
    titles = dict.fromkeys(str(result.summary.get("title") or result.folder.resolve().name) for result in results)
    return {
        "title": " · ".join(titles),
        "tables": shown,
        "other_values": other_final_values(results),
        "notices": notices(results),
        "cautions": cautions(results),
        "assessments": assessment_tables(results),
        "curves": metric_pictures(results),
        "several_seeds": any(len(series.seeds) > 1 for result in results for series in result.series.values()),
        "experiments": experiments,
    }


def _render(content: dict[str, Any]) -> str:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("thinwire.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    return environment.get_template("report.html").render(content)
