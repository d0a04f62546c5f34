"""Telling thinwire's files by their contents, for folders without a record, such as the first release wrote."""

import base64
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from thinwire.folders.layout import model_name, run_names

OPENINGS = {
    "metrics.csv": b"method,seed,step,bytes_per_agent,",
    "summary.json": b'{\n "format": 1,\n "title": ',
    "events.csv": b"time,step,neighbour,event,cause",
}
"""How the files that change during a run begin."""


def is_running_file(path: Path) -> bool:
    """Whether this is thinwire's file of its name, even one that was cut short."""
    opening = OPENINGS[path.name]
    with suppress(OSError), path.open("rb") as file:
        return opening.startswith(file.read(len(opening))) or bool(_summary(path))
    return False


def recognise(folder: Path) -> Iterator[str]:
    """The names of thinwire's files, and of its runs' folders of checkpoints."""
    runs = sorted(_runs(folder))
    yield from (name for name in OPENINGS if runs and is_running_file(folder / name))
    for run in runs:
        yield f"checkpoints/{run}"
        if "thinwire_format" in _header(folder / model_name(run)):
            yield model_name(run)
    yield from _report(folder)
    yield from _tuning(folder)
    yield from _paper_figures(folder)


def _runs(folder: Path) -> set[str]:
    """Those that the saved settings name, so that a copy under another name is not among them."""
    headers = map(_header, folder.glob("checkpoints/*/step-*.safetensors"))
    settings = {header["settings"] for header in headers if "settings" in header}
    runs = set()
    for text in {json.dumps(_summary(folder / "summary.json").get("given")), *settings}:
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            runs |= run_names(json.loads(text))
    return runs


def _report(folder: Path) -> Iterator[str]:
    page = _read(folder / "report.html")
    if " · thinwire</title>".encode() not in page:
        return
    yield "report.html"
    for stem in map(bytes.decode, re.findall(rb"<small>(figures/[\w-]+)\.pdf</small>", page)):
        if b'base64,%s"' % base64.b64encode(_read(folder / f"{stem}.png")) in page:
            yield f"{stem}.png"
        if _is_undated_figure(folder / f"{stem}.pdf"):
            yield f"{stem}.pdf"
    for name, checksum in re.findall(rb'<meta name="(tables/\w+\.\w+)" content="sha256:(\w+)">', page):
        if sha256(_read(folder / name.decode())).hexdigest() == checksum.decode():
            yield name.decode()


def _tuning(folder: Path) -> Iterator[str]:
    if re.match(rb"method,(\w+,)*outcome,steps,\w+\r\n", _read(folder / "trials.csv")):
        yield "trials.csv"
        if _read(folder / "tuned.toml").startswith(b"format = 1"):
            yield "tuned.toml"


def _paper_figures(folder: Path) -> Iterator[str]:
    for pdf in (*folder.glob("docom-*.pdf"), *folder.glob("cfgd-*.pdf")):
        summaries = map(_summary, (folder / "summary.json", *folder.glob("*/summary.json")))
        if _is_undated_figure(pdf) and any("verdicts" in summary for summary in summaries):
            yield pdf.name
            if b"Matplotlib" in _read(png := pdf.with_suffix(".png")):
                yield png.name


def _is_undated_figure(pdf: Path) -> bool:
    """Matplotlib and editors put a date in a PDF, and thinwire leaves it out."""
    content = _read(pdf)
    return b"/Creator (Matplotlib" in content and b"/CreationDate" not in content and b"/ModDate" not in content


def _summary(path: Path) -> dict[str, Any]:
    with suppress(ValueError):
        summary = json.loads(_read(path) if path.suffix == ".json" else b"")
        if isinstance(summary, dict) and {"format", "methods", "given"} <= summary.keys():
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
