"""Tables that pandas reads or holds: workbooks, Stata and SAS files, and DataFrames."""

import csv
import io
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from thinwire.data.delimited import parse_delimited
from thinwire.data.samples import column_key
from thinwire.data.settings import DataSettings
from thinwire.data.table import Table
from thinwire.data.text import read_bytes
from thinwire.errors import InputError

log = logging.getLogger("thinwire")

_TRANSPORT_ZERO = 16.0**-65  # what pandas reads for a 0 in a SAS transport file


def read_workbook(path: Path, settings: DataSettings, inputs: Sequence[str]) -> Table:
    """The first sheet that has cells. It is read as its CSV export would be, so it may have titles and blank rows."""
    with _opened(path, "a workbook") as file:
        sheets = pd.read_excel(file, sheet_name=None, header=None, dtype=object, na_filter=False, engine="calamine")
    names = [name for name, sheet in sheets.items() if not sheet.empty]
    if not names:
        raise InputError(f"{path} has no rows. Every data file needs at least one")
    if len(names) > 1:
        log.warning(f"{path} has {len(names)} sheets, and only the first is read: {names[0]!r}")
    mark = settings.decimal or "."
    text = io.StringIO()
    rows = sheets[names[0]].itertuples(index=False)
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(
        [_spelt(cell, mark) for cell in row] for row in rows
    )
    table = parse_delimited(text.getvalue().encode(), path, settings.model_copy(update={"decimal": mark}), inputs)
    return replace(table, unit="row", mark=mark)


def _spelt(cell: Any, mark: str) -> str:
    """A cell as text on one line, so that lines count as the sheet's rows do."""
    if isinstance(cell, float):
        return repr(cell).replace(".", mark)
    return " ".join(str(cell).splitlines())


def read_stata(path: Path) -> Table:
    """A Stata file. Values that have labels are read as those."""
    with _opened(path, "a Stata file") as file:
        frame = pd.read_stata(file)
    return frame_table(frame, str(path), first_row=1)


def read_sas(path: Path, is_transport: bool, encoding: str | None) -> Table:
    """A SAS data set, which states its encoding, or a transport file, which does not."""
    with _opened(path, "a SAS file") as file:
        if is_transport:
            frame = pd.read_sas(file, format="xport", encoding=encoding or "cp1252").replace(_TRANSPORT_ZERO, 0.0)
        else:
            frame = pd.read_sas(file, format="sas7bdat", encoding=encoding or "infer")
    return frame_table(frame, str(path), first_row=1)


def frame_table(frame: pd.DataFrame, origin: str, first_row: int, needed: Sequence[str] | None = None) -> Table:
    """A DataFrame as a table. Two columns may have one name only if that is not among the `needed` ones."""
    needed_keys = set(map(column_key, map(str, frame.columns if needed is None else needed)))
    seen = set()
    columns = {}
    for name, cells in frame.items():
        key = column_key(str(name))
        if key in seen and key in needed_keys:
            raise InputError(f"{origin} has two columns called {name!r}. Rename one")
        seen.add(key)
        columns[str(name)] = pa.chunked_array(pa.array(cells if cells.dtype.kind in "iuf" else cells.astype("string")))
    return Table(origin, columns, first_row + np.arange(len(frame)), "row")


@contextmanager
def _opened(path: Path, kind: str) -> Iterator[io.BytesIO]:
    file = io.BytesIO(read_bytes(path))
    try:
        yield file
    except Exception as error:  # on a damaged file, these readers raise errors of every kind
        raise InputError(f"{path} cannot be read as {kind} ({error}). Copy it again, or save it as CSV") from error
