"""Reading any kind of table into a `Table`: text, Parquet, workbooks, Stata and SAS files, and DataFrames.

pandas and Arrow's Parquet reader are imported late, because text tables need neither.
"""

import csv
import io
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from thinwire.data.formats import PARQUET, SAS, STATA, WORKBOOKS
from thinwire.data.rows import Schema
from thinwire.data.samples import column_key, no_rows
from thinwire.data.settings import DataSettings
from thinwire.data.tables.csv_reader import parse_csv
from thinwire.data.tables.table import Table
from thinwire.data.text import damaged, read_bytes, read_utf8
from thinwire.errors import InputError
from thinwire.memory import require_memory

if TYPE_CHECKING:
    import pandas as pd
    from pyarrow.parquet import ParquetFile

log = logging.getLogger("thinwire")

_TRANSPORT_ZERO = 16.0**-65  # what pandas reads for a 0 in a SAS transport file


def read_table(path: Path, suffix: str, settings: DataSettings, schema: Schema | None = None) -> Table:
    """Read the table in a file. `schema` is a trained model's, if the rows are to be predicted for."""
    if suffix in PARQUET:
        return _read_parquet(path)
    if suffix in WORKBOOKS:
        return _read_workbook(path, settings, schema)
    if suffix in STATA:
        return _read_stata(path)
    if suffix in SAS:
        return _read_sas(path, suffix, settings.encoding)
    return parse_csv(read_utf8(path, settings.encoding), path, settings, schema)


def table_from_frame(frame: "pd.DataFrame", origin: str, first_row: int, needed: Sequence[str] | None = None) -> Table:
    """Convert a DataFrame. Two columns may share a name only if it is not `needed`, as by default all are."""
    if needed is None:
        needed = [str(name) for name in frame.columns]
    needed_keys = set(map(column_key, needed))
    seen = set()
    columns = {}
    for name, cells in frame.items():
        key = column_key(str(name))
        if key in seen and key in needed_keys:
            raise InputError(f"{origin} has two columns called {name!r}. Rename one")
        seen.add(key)
        holds_numbers = cells.dtype.kind in "iuf"
        columns[str(name)] = pa.chunked_array(pa.array(cells if holds_numbers else cells.astype("string")))
    return Table(origin, columns, first_row + np.arange(len(frame)), "row")


def parquet_columns(path: Path) -> list[str]:
    """Return the names of a Parquet file's columns, without reading its rows."""
    with _open_parquet(path) as file:
        # pandas stores an unnamed index as a column.
        return [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]


def _read_parquet(path: Path) -> Table:
    names = parquet_columns(path)
    if len(set(map(column_key, names))) < len(names):
        raise InputError(f"{path}: two of the columns {', '.join(names)} have the same name. Rename one")
    with _open_parquet(path) as file:
        rows = file.metadata.num_rows
        what = f"{path}, with {rows:,} rows of {len(names):,} columns,"
        require_memory(24 * rows * len(names), what, "Use fewer rows, or a Dataset from FILE.py:FUNCTION")
        stored = file.read(names)
    columns = {name.strip(): stored[name] for name in names}
    return Table(str(path), columns, np.arange(1, rows + 1), "row")


@contextmanager
def _open_parquet(path: Path) -> Iterator["ParquetFile"]:
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path) as file:
            yield file
    except (OSError, pa.ArrowException) as error:
        raise damaged(path, error) from error


def _read_workbook(path: Path, settings: DataSettings, schema: Schema | None) -> Table:
    """Read the first sheet that has cells. It goes through the text reader, so it may have titles and blank rows."""
    import pandas as pd

    with _open_for_pandas(path, "a workbook") as file:
        sheets = pd.read_excel(file, sheet_name=None, header=None, dtype=object, na_filter=False, engine="calamine")
    names = [name for name, sheet in sheets.items() if not sheet.empty]
    if not names:
        raise no_rows(path)
    if len(names) > 1:
        log.warning(f"{path} has {len(names)} sheets, and only the first is read: {names[0]!r}")

    mark = settings.decimal or "."
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t", lineterminator="\n")
    for row in sheets[names[0]].itertuples(index=False):
        writer.writerow([_as_one_line(cell, mark) for cell in row])
    table = parse_csv(text.getvalue().encode(), path, settings.model_copy(update={"decimal": mark}), schema)
    return replace(table, unit="row", decimal_mark=mark)


def _as_one_line(cell: Any, decimal_mark: str) -> str:
    """Write a workbook's cell as text without line breaks, so that lines are numbered as the sheet's rows are."""
    if isinstance(cell, float):
        return repr(cell).replace(".", decimal_mark)
    return " ".join(str(cell).splitlines())


def _read_stata(path: Path) -> Table:
    """Read a Stata file. Values that have labels are read as those."""
    import pandas as pd

    with _open_for_pandas(path, "a Stata file") as file:
        frame = pd.read_stata(file)
    return table_from_frame(frame, str(path), first_row=1)


def _read_sas(path: Path, suffix: str, encoding: str | None) -> Table:
    """Read a SAS data set, which states its encoding, or a transport file, which does not."""
    import pandas as pd

    with _open_for_pandas(path, "a SAS file") as file:
        if suffix == ".xpt":
            frame = pd.read_sas(file, format="xport", encoding=encoding or "cp1252").replace(_TRANSPORT_ZERO, 0.0)
        else:
            frame = pd.read_sas(file, format="sas7bdat", encoding=encoding or "infer")
    return table_from_frame(frame, str(path), first_row=1)


@contextmanager
def _open_for_pandas(path: Path, kind: str) -> Iterator[io.BytesIO]:
    file = io.BytesIO(read_bytes(path))
    try:
        yield file
    except Exception as error:  # on a damaged file, these readers raise errors of every kind
        raise InputError(f"{path} cannot be read as {kind} ({error}). Copy it again, or save it as CSV") from error
