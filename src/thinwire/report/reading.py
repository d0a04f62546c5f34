"""Reading and checking a results folder."""

import csv
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, NonNegativeFloat, NonNegativeInt, StrictFloat, StrictInt, ValidationError

from thinwire.errors import InputError
from thinwire.link_events import EVENTS, LinkEvent
from thinwire.report.best import ALL, keep_best
from thinwire.report.results import Results, Row

FORMAT = 1
KEY_COLUMNS = ("method", "seed", "step")


class _Site(BaseModel, extra="allow"):
    __pydantic_extra__: dict[str, StrictFloat]
    agent: StrictInt


class _Assessment(BaseModel):
    rows: str = ""
    labels: StrictInt = 0
    right: StrictInt = 0
    commonest: NonNegativeInt = 0
    commonest_labels: StrictInt = 0
    positive: NonNegativeInt = 1
    confusion: list[list[StrictInt]] = []
    sites: list[_Site] = []


class _Run(BaseModel):
    status: str | None = None
    assessment: _Assessment | None = None
    notes: list[str] | None = None


class _Method(BaseModel):
    name: str | None = None
    settings: dict[str, Any] | None = None
    runs: list[_Run] | None = None


class _Data(BaseModel):
    agents: NonNegativeInt | None = None
    parameters: NonNegativeInt | None = None
    sizes: list[NonNegativeInt] | None = None
    classes: list[Any] | None = None
    sites: list[str] | None = None
    class_counts: list[list[NonNegativeFloat]] | None = None


class _Event(BaseModel):
    step: StrictInt
    what: str


class _Network(BaseModel):
    links: list[tuple[NonNegativeInt, NonNegativeInt]] | None = None
    spectral_gap: float | None = None
    events: list[_Event] | None = None


class _Verdict(BaseModel):
    claim: str
    measured: str
    holds: bool | None


class _Table(BaseModel):
    title: str
    header: list[str]
    rows: list[list[str]]


class _Conditions(BaseModel):
    turns: str | list[Any] | None = None
    link_up: StrictFloat = 1
    awake: StrictFloat | list[StrictFloat] = 1
    lag: StrictInt | None = None
    delay: StrictInt | list[tuple[int, int, StrictInt]] = 0


class _Sweep(BaseModel):
    place: StrictInt
    name: str


class _Settings(BaseModel):
    sweep: _Sweep | None = None
    seeds: list[int] | None = None
    data: dict[str, Any] | None = None
    report: dict[str, str | None] | None = None
    network: _Conditions | None = None
    conditions: _Conditions | None = None


class _Summary(BaseModel):
    """The parts of `summary.json` whose shape the report relies on. Other keys may hold anything."""

    methods: dict[str, _Method]
    settings: _Settings | None = None
    built_in_columns: list[str] | None = None
    versions: dict[str, Any] | None = None
    data: _Data | None = None
    network: _Network | None = None
    verdicts: list[_Verdict] | None = None
    comparison: _Table | None = None


def read_results(folder: Path, best: str | None = None) -> Results:
    """Read a folder that `thinwire run` wrote, or is still writing.

    `best` keeps only each method's best setting, by that column. Before a column of your own, put `max:` or `min:`.
    """
    folder = Path(folder)
    if not (folder / "summary.json").exists() and (cases := sorted(folder.glob("*/summary.json"))):
        raise InputError(f"{folder} holds several runs. Name one: {', '.join(path.parent.name for path in cases[:20])}")
    summary, rows = _read_summary(folder / "summary.json"), _read_rows(folder / "metrics.csv")
    is_site = (summary.get("settings") or {}).get("site") and (folder / EVENTS).exists()
    results = Results(folder, summary, rows, _read_link_events(folder / EVENTS) if is_site else ())
    return results if best in (None, "", ALL) else keep_best(results, str(best))


def read_for_report(folders: Sequence[Path], best: str | None) -> list[Results]:
    """Each folder once, and a sweep's cases in its order. `best` defaults to the first one's `[report]` setting."""
    if not folders:
        raise InputError("a report needs at least one results folder")
    results = list(map(read_results, {Path(folder).resolve(): folder for folder in folders}.values()))
    if all(result.sweep for result in results) and len({result.folder.resolve().parent for result in results}) == 1:
        results.sort(key=lambda result: result.sweep["place"])
    best = best or results[0].report_settings.get("best")
    return [keep_best(result, best) for result in results] if best and best != ALL else results


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Name a folder that `thinwire run` wrote.") from None


def _damaged(path: Path, cause: object) -> InputError:
    return InputError(f"{path} is damaged: {cause}. Restore the file, or run the experiment again.")


def _read_summary(path: Path) -> dict[str, Any]:
    content = _read(path)
    try:
        summary = json.loads(content)
    except ValueError as error:
        raise _damaged(path, error) from None
    if not isinstance(summary, dict) or not isinstance(summary.get("format"), int):
        raise _damaged(path, "it states no format")
    if summary["format"] > FORMAT:
        raise InputError(f"{path} has format {summary['format']}, and this version reads {FORMAT}. Upgrade thinwire.")
    try:
        _Summary.model_validate(summary)
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise _damaged(path, f"{key} is missing or has the wrong type") from None
    return summary


def _read_table(path: Path) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The header, and each record with its line."""
    content = _read(path)
    # A line with no end may stop in the middle of a number or of a character.
    whole_lines = content[: content.rfind(b"\n") + 1]
    try:
        reader = csv.reader(io.StringIO(whole_lines.decode("utf-8-sig"), newline=""))
        header = next(reader, [])
        records = [(reader.line_num, cells) for cells in reader if cells]
    except (UnicodeDecodeError, csv.Error) as error:
        raise _damaged(path, error) from None
    return header, records


def _read_link_events(path: Path) -> list[LinkEvent]:
    events = []
    for line, cells in _read_table(path)[1]:
        if len(cells) != len(LinkEvent._fields) or not cells[1].isdecimal():
            raise _damaged(path, f"line {line} is no event")
        time, step, neighbour, event, cause = cells
        events.append(LinkEvent(time, int(step), neighbour, event, cause.removeprefix("'")))
    return events


def _read_rows(path: Path) -> list[Row]:
    header, records = _read_table(path)
    if missing := [column for column in KEY_COLUMNS if column not in header]:
        raise _damaged(path, f"its first line names no column {missing[0]!r}")
    if records and len(records[-1][1]) < len(header):
        records.pop()
    rows = []
    for line, cells in records:
        try:
            rows.append(_parse_row(header, cells))
        except ValueError as error:
            raise _damaged(path, f"line {line} {error}") from None
    return rows


def _parse_row(header: list[str], cells: list[str]) -> Row:
    if len(cells) != len(header):
        raise ValueError(f"has {len(cells)} cells, not {len(header)}")
    row: Row = {}
    for column, cell in zip(header, cells, strict=True):
        try:
            if column == "method":
                row[column] = cell.removeprefix("'")  # the quote that keeps a label text in spreadsheets
            elif column in KEY_COLUMNS:
                row[column] = int(cell)
            else:
                row[column] = float(cell) if cell else None
        except ValueError:
            raise ValueError(f"has {cell!r} for {column}, which should be a number") from None
    return row
