"""Tells thinwire's files by their contents, in a folder that has no record of them. The first release kept none."""

import base64
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from safetensors import SafetensorError, safe_open

from thinwire.errors import InputError
from thinwire.store.layout import CHECKPOINTS, EVENTS, METRICS, SUMMARY, model_name, run_names
from thinwire.store.summary import Summary, read_summary

OPENINGS = {
    METRICS: b"method,seed,step,bytes_per_agent,",
    SUMMARY: b'{\n "format": 1,\n "title": ',
    EVENTS: b"time,step,neighbour,event,cause",
}
"""How the files that change during a run begin. A checksum cannot vouch for them, even in a folder with a record."""


def is_running_file(path: Path) -> bool:
    """Whether this is thinwire's file of its name, even one that was cut short."""
    opening = OPENINGS[path.name]
    with suppress(OSError), path.open("rb") as file:
        begins_right = opening.startswith(file.read(len(opening)))
        return begins_right or (path.name == SUMMARY and bool(_own_summary(path.parent)))
    return False


def recognise(folder: Path) -> Iterator[str]:
    """Yield the names of thinwire's files, and of its runs' folders of checkpoints."""
    runs = sorted(_runs(folder))
    if runs:
        yield from (name for name in OPENINGS if is_running_file(folder / name))
    for run in runs:
        yield f"{CHECKPOINTS}/{run}"
        if "thinwire_format" in _header(folder / model_name(run)):
            yield model_name(run)
    yield from _report_files(folder)
    yield from _tuning_files(folder)
    yield from _paper_figures(folder)


def _runs(folder: Path) -> set[str]:
    """Return the runs that the saved settings name, so that a copy under another name is not among them."""
    headers = map(_header, folder.glob(f"{CHECKPOINTS}/*/step-*.safetensors"))
    texts = {header["settings"] for header in headers if "settings" in header}
    texts.add(json.dumps(_own_summary(folder).get("given")))
    runs = set()
    for text in texts:
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            runs |= run_names(json.loads(text))
    return runs


def _report_files(folder: Path) -> Iterator[str]:
    """Yield the page, and the figures and tables that are still as the page has them."""
    page = _read(folder / "report.html")
    if " · thinwire</title>".encode() not in page:
        return
    yield "report.html"
    for stem, kind in re.findall(r"<small>(figures/[\w-]+)\.(pdf|png)</small>", page.decode(errors="replace"), re.A):
        if b'base64,%s"' % base64.b64encode(_read(folder / f"{stem}.png")) in page:
            yield f"{stem}.png"
        if kind == "pdf" and _is_undated_figure(folder / f"{stem}.pdf"):
            yield f"{stem}.pdf"
    for name, checksum in re.findall(rb'<meta name="(tables/\w+\.\w+)" content="sha256:(\w+)">', page):
        if sha256(_read(folder / name.decode())).hexdigest() == checksum.decode():
            yield name.decode()


def _tuning_files(folder: Path) -> Iterator[str]:
    if re.match(rb"method,(\w+,)*outcome,steps,\w+\r\n", _read(folder / "trials.csv")):
        yield "trials.csv"
        if _read(folder / "tuned.toml").startswith(b"format = 1"):
            yield "tuned.toml"


def _paper_figures(folder: Path) -> Iterator[str]:
    """Yield the figures of a reproduction, whose summaries have verdicts."""
    figures = [*folder.glob("docom-*.pdf"), *folder.glob("cfgd-*.pdf")]
    if not figures:
        return
    cases = [folder, *(path.parent for path in folder.glob(f"*/{SUMMARY}"))]
    if not any("verdicts" in _own_summary(case) for case in cases):
        return
    for pdf in filter(_is_undated_figure, figures):
        yield pdf.name
        png = pdf.with_suffix(".png")
        if b"Matplotlib" in _read(png):
            yield png.name


def _is_undated_figure(pdf: Path) -> bool:
    """Whether Matplotlib drew this and left out the date, as thinwire has it do. Editors put one in."""
    content = _read(pdf)
    return b"/Creator (Matplotlib" in content and b"/CreationDate" not in content and b"/ModDate" not in content


def _own_summary(folder: Path) -> Summary:
    """Return the folder's summary if this thinwire could have written it, and else an empty dict."""
    with suppress(InputError):
        summary = read_summary(folder)
        if "given" in summary:
            return summary
    return {}


def _header(path: Path) -> dict[str, str]:
    with suppress(OSError, SafetensorError), safe_open(path, "numpy") as file:
        return file.metadata() or {}
    return {}


def _read(path: Path) -> bytes:
    with suppress(OSError):
        return path.read_bytes()
    return b""
