"""`write_report`, which writes the report as one HTML file that works offline, with its figures and tables beside it.

The page's layout is `templates/report.html`. This file gathers what goes into it, and words the set-up and settings.
"""

import base64
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any

from thinwire.errors import InputError
from thinwire.report.file_names import FIGURE_FORMATS, PAGE
from thinwire.report.latex import to_latex
from thinwire.report.notes import cautions, run_messages
from thinwire.report.options import Link, Target
from thinwire.report.pictures import Picture, agent_pictures, draw_pictures, metric_pictures
from thinwire.report.pooled_tables import assessment_tables
from thinwire.report.privacy import privacy_statement
from thinwire.report.reading import read_for_report
from thinwire.report.result_tables import link_events_table, other_final_values, tables
from thinwire.report.results import Event, Results, folder_names, series_by_label
from thinwire.report.table import Table, to_csv
from thinwire.store.folder import Folder, make_lock, require_folder
from thinwire.writing import writing

if TYPE_CHECKING:
    from thinwire.workers import Workers

MAX_FOLDERS_PICTURED = 12
"""Only so many folders get pictures of their graph and classes."""
MAX_EXCEPTIONS_NAMED = 3


@dataclass(frozen=True)
class _Experiment:
    """What the page shows of one results folder on its own."""

    folder: str
    facts: dict[str, str]
    events: list[Event]
    links: Table | None
    remark: str
    pictures: list[Picture]
    settings: list[tuple[str, dict[str, str]]]


def write_report(
    folders: Sequence[Path],
    out: Path,
    target: Target | None = None,
    link: Link | None = None,
    best: str | None = None,
    *,
    pdf: bool = False,
    painters: "Workers | None" = None,
) -> Path:
    """Write `out/report.html`, with its `figures/` and `tables/`, and return the page's path.

    `best` is as for `read_results`, or "all". Like `target` and `link`, it defaults to the first folder's `[report]`.

    Args:
        pdf: whether to save each figure as a PDF too. That is also done if an earlier report in `out` has some.
        painters: the command line's workers, which draw the figures side by side.
    """
    out = Path(out)
    results = read_for_report(folders, best)
    kinds = FIGURE_FORMATS if pdf or _has_pdfs(out) else ("png",)
    files = _make_files(results, target, link, partial(draw_pictures, kinds=kinds, painters=painters))
    try:
        _write_files(files, out)
    except InputError as error:
        raise InputError(f"cannot write the report: {error}") from None
    return out / PAGE


def _has_pdfs(out: Path) -> bool:
    return out.is_dir() and any(name.endswith(".pdf") for name in Folder(out).own_files(["figures"]))


def _write_files(files: dict[str, bytes], out: Path) -> None:
    require_folder(out)
    with writing(out), make_lock(out, "report"):  # not the run's lock, as a report may be drawn while that goes on
        folder = Folder(out)
        folder.require_free(files)
        for name, content in files.items():
            folder.write(name, content)


def _make_files(
    results: Sequence[Results], target: Target | None, link: Link | None, draw: Callable[[list[Picture]], None]
) -> dict[str, bytes]:
    """Return the content of each of the report's files, by its name."""
    main_tables = tables(results, target, link)  # first, so that a bad target is refused before Matplotlib loads
    other_values = other_final_values(results)
    table_files = _table_files([*main_tables, other_values])

    experiments = _describe_experiments(results)
    curves = metric_pictures(results)
    pictures = curves + [picture for experiment in experiments for picture in experiment.pictures]
    draw(pictures)
    figure_files = _figure_files(pictures)

    page = _fill_template(
        title=_title(results),
        tables=main_tables,
        other_values=other_values,
        checksums={name: sha256(content).hexdigest() for name, content in table_files.items()},
        run_messages=run_messages(results),
        cautions=cautions(results),
        privacy=privacy_statement(results),
        assessments=assessment_tables(results),
        curves=curves,
        several_seeds=any(len(series.seeds) > 1 for series in series_by_label(results).values()),
        experiments=experiments,
    )
    return table_files | figure_files | {PAGE: page.encode("utf-8", "replace")}


def _table_files(shown: Sequence[Table]) -> dict[str, bytes]:
    files = {}
    for table in shown:
        if table.name:
            files[f"tables/{table.name}.csv"] = to_csv(table)
            files[f"tables/{table.name}.tex"] = to_latex(table)
    return files


def _figure_files(pictures: Sequence[Picture]) -> dict[str, bytes]:
    files = {}
    for picture in pictures:
        for kind, content in picture.contents.items():
            files[f"figures/{picture.stem}.{kind}"] = content
    return files


def _fill_template(**values: Any) -> str:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("thinwire.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    return environment.get_template("report.html").render(values)


def _title(results: Sequence[Results]) -> str:
    titles = [str(result.summary.get("title") or result.folder.resolve().name) for result in results]
    return " · ".join(dict.fromkeys(titles))


def _describe_experiments(results: Sequence[Results]) -> list[_Experiment]:
    experiments = []
    for number, (result, folder) in enumerate(zip(results, folder_names(results), strict=True), start=1):
        stem_suffix = f"-{number}" if len(results) > 1 else ""
        experiment = _Experiment(
            folder=folder,
            facts=setup_facts(result),
            events=result.events,
            links=link_events_table(result),
            remark=_why_no_graph(result),
            pictures=agent_pictures(result, stem_suffix) if number <= MAX_FOLDERS_PICTURED else [],
            settings=_settings_groups(result),
        )
        experiments.append(experiment)
    return experiments


# The set-up in words.


def setup_facts(results: Results) -> dict[str, str]:
    """Return the facts at the head of the page, by their names: the agents, their data, the graph and the network."""
    facts = {}
    if results.site:
        facts["Site"] = results.site
    if agents := results.data.get("agents"):
        facts["Agents"] = f"{agents:,}"
    if parameters := results.data.get("parameters"):
        facts["Parameters"] = f"{parameters:,}"
    if sizes := results.data.get("sizes"):
        facts["Rows per agent"] = _span(f"{min(sizes):,}", f"{max(sizes):,}")
    if topology := results.network.get("topology"):
        facts["Graph"] = str(topology)
    if (spectral_gap := results.network.get("spectral_gap")) is not None:
        facts["Spectral gap"] = f"{spectral_gap:.3g}"
    # `run` stores the conditions under the first key, and an experiment file under the second.
    conditions = results.settings.get("conditions") or results.settings.get("network") or {}
    return facts | _condition_facts(conditions)


def _condition_facts(conditions: Mapping[str, Any]) -> dict[str, str]:
    """Word only the conditions that differ from a fixed, reliable network."""
    link_up = conditions.get("link_up", 1)
    facts = {
        "Turns": _word_turns(conditions.get("turns")),
        "Links up": _percent(link_up) if link_up < 1 else "",
        "Awake": _word_awake(conditions.get("awake", 1)),
        "Delay": _word_delay(conditions.get("lag") or conditions.get("delay", 0)),
    }
    return {name: text for name, text in facts.items() if text}


def _word_turns(turns: str | list[Any] | None) -> str:
    """`turns` is the name of a schedule, or the sets of links that take turns."""
    if not turns:
        return ""
    if isinstance(turns, str):
        return turns
    return f"{_count(len(turns), 'set')} of links"


def _word_awake(awake: float | list[float]) -> str:
    """`awake` is the chance that an agent takes part in a step, for all agents or for each."""
    if isinstance(awake, list):
        sleepers = {f"agent {agent}": chance for agent, chance in enumerate(awake) if chance < 1}
        return _word_exceptions(sleepers, _percent, "agents")
    return _percent(awake) if awake < 1 else ""


def _word_delay(delay: int | list[list[int]]) -> str:
    """`delay` is in steps, for all links or as a list of `[agent, neighbour, steps]`."""
    if isinstance(delay, list):
        slow_links = {f"link {agent}-{neighbour}": steps for agent, neighbour, steps in delay if steps}
        return _word_exceptions(slow_links, _steps, "links")
    return _steps(delay) if delay else ""


def _word_exceptions(values: Mapping[str, float], write: Callable[[float], str], plural: str) -> str:
    """Name a few agents or links, each with its value. Of many, give the range of the values and their number."""
    if len(values) <= MAX_EXCEPTIONS_NAMED:
        return ", ".join(f"{write(value)} for {name}" for name, value in values.items())
    span = _span(write(min(values.values())), write(max(values.values())))
    return f"{span} for {len(values):,} {plural}"


def _span(low: str, high: str) -> str:
    return low if low == high else f"{low} to {high}"


def _percent(chance: float) -> str:
    return f"{100 * chance:g}%"


def _steps(count: float) -> str:
    return _count(count, "step")


def _count(count: float, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def _why_no_graph(results: Results) -> str:
    """Say why the page has no drawing of the graph, if there is a reason to give."""
    if results.network:
        return "The graph has too many links to draw." if results.network.get("links") is None else ""
    if any(method.get("family") == "server" for method in results.methods.values()):
        return "Every agent talks to one server, and to no other agent."
    return ""


# The settings.


def _settings_groups(results: Results) -> list[tuple[str, dict[str, str]]]:
    """Return the experiment's settings, each method's, and the versions. Each group has a title and dotted keys."""
    shared = {key: value for key, value in results.settings.items() if key not in ("method", "methods")}
    versions = results.summary.get("versions") or {}
    groups = [("Experiment", _flatten(shared))]
    for label, series in results.series.items():
        groups.append((label, _flatten({"name": series.name, **series.settings})))
    groups.append(("Versions and hardware", _flatten({**versions, "hardware": results.summary.get("hardware")})))
    return [(title, settings) for title, settings in groups if settings]


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """Turn nested settings into texts under dotted keys. Those that are None are left out."""
    flat = {}
    for key, value in settings.items():
        dotted_key = f"{prefix}{key}"
        if isinstance(value, Mapping):
            flat.update(_flatten(value, f"{dotted_key}."))
        elif isinstance(value, str):
            flat[dotted_key] = value
        elif value is not None:
            flat[dotted_key] = json.dumps(value, ensure_ascii=False)
    return flat
