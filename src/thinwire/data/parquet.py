"""Parquet files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow.parquet import ParquetFile

from thinwire.data.femnist import PARQUET_COLUMNS, read_image_parquet
from thinwire.data.samples import Samples, column_key
from thinwire.data.settings import DataSettings
from thinwire.data.table import Table, table_samples
from thinwire.data.text import damaged
from thinwire.errors import InputError
from thinwire.memory import require_memory


def read_parquet(path: Path, settings: DataSettings, for_test: bool) -> Samples:
    with _opened(path) as file:
        if set(PARQUET_COLUMNS) <= set(file.schema_arrow.names):
            return read_image_parquet(path)
    return table_samples(read_parquet_table(path), settings, for_test)


def read_parquet_table(path: Path) -> Table:
    with _opened(path) as file:
        # pandas stores an unnamed index as a column.
        names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        if len(set(map(column_key, names))) < len(names):
            raise InputError(f"{path}: two of the columns {', '.join(names)} have the same name. Rename one")
        rows = file.metadata.num_rows
        what = f"{path}, with {rows:,} rows of {len(names):,} columns,"
        require_memory(24 * rows * len(names), what, "Use fewer rows, or a Dataset from FILE.py:FUNCTION")
        table = file.read(names)
    return Table(str(path), {name.strip(): table[name] for name in names}, np.arange(1, rows + 1), "row")


@contextmanager
def _opened(path: Path) -> Iterator[ParquetFile]:
    try:
        with ParquetFile(path) as file:
            yield file
    except (OSError, pa.ArrowException) as error:
        raise damaged(path, error) from error
