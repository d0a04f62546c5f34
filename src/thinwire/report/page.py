"""The report as one HTML file that works offline."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from thinwire.errors import InputError
from thinwire.folders import Folder, make_lock, require_folder
from thinwire.folders.writing import writing
from thinwire.report.facts import network_remark, notices, settings_groups, setup_facts
from thinwire.report.link import Link
from thinwire.report.reading import read_results
from thinwire.report.results import Results, folder_names
from thinwire.report.tabulate import Table, link_events_table, other_final_values, tables
from thinwire.report.target import Target


def write_report(folders: Sequence[Path], out: Path, target: Target | None = None, link: Link | None = None) -> Path:
    """Write `out/report.html`, and the figures as PNG and PDF under `out/figures`. Returns the page's path."""
    if not folders:
        raise InputError("a report needs at least one results folder")
    distinct = {Path(folder).resolve(): folder for folder in folders}
    results = [read_results(folder) for folder in distinct.values()]
    content, out = _content(results, tables(results, target, link)), Path(out)
    pictures = [*content["curves"], *(picture for each in content["experiments"] for picture in each["pictures"])]
    files = {f"figures/{picture.stem}.{kind}": data for picture in pictures for kind, data in picture.contents.items()}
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
            "pictures": agent_pictures(result, suffix=f"-{number}" if len(results) > 1 else ""),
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
