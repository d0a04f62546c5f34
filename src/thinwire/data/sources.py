"""From a name or a path to its rows, by way of the right reader."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from thinwire.data.femnist import read_leaf
from thinwire.data.formats import require_no_images, require_read_suffix
from thinwire.data.libsvm import looks_like_libsvm, parse_libsvm
from thinwire.data.named import NAMED_SETS, is_named, load_named
from thinwire.data.npz import read_npz
from thinwire.data.samples import Samples, Split
from thinwire.data.settings import DataSettings
from thinwire.data.text import read_utf8, require_file
from thinwire.errors import InputError, unknown

if TYPE_CHECKING:
    from thinwire.data.table import Table

PARQUET = (".parquet", ".pq")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PANDAS_TABLES = (*WORKBOOKS, ".dta", ".sas7bdat", ".xpt")


def read_source(name: str, settings: DataSettings, folder: Path, for_test: bool = False) -> Split:
    """The rows that `name` stands for. A file in `folder` goes before a named set."""
    path = folder / Path(name).expanduser()
    if is_named(name) and not path.is_file():
        train, test = load_named(name, own_test=for_test or not (settings.test or settings.test_share))
    elif not path.exists() and name == Path(name).stem:
        raise InputError(f"{path} does not exist, and it is an {unknown('data set', name, NAMED_SETS)}")
    else:
        train, test = _read_file(path, settings, for_test)
    if not len(train):
        raise InputError(f"{train.origin} has no rows. Every data file needs at least one")
    test = test if test is not None and len(test) else None
    for samples in filter(None, (train, test)):
        _require_finite(samples)
    return train, test


def suffix_of(path: Path) -> str:
    """Before any compression. A file that is absent, or of a kind that is not read, is refused."""
    require_file(path)
    packed = path.suffix.lower() in (".gz", ".bz2", ".xz")
    suffix = Path(path.stem if packed else path.name).suffix.lower()
    if path.is_dir():
        require_no_images(path)
    else:
        require_read_suffix(path, suffix)
    return suffix


def read_with_pandas(path: Path, suffix: str, settings: DataSettings, inputs: Sequence[str] = ()) -> "Table":
    """A table whose suffix is in `PANDAS_TABLES`. `inputs` are a trained model's, if the rows are to be answered."""
    from thinwire.data.frames import read_sas, read_stata, read_workbook

    if suffix in WORKBOOKS:
        return read_workbook(path, settings, inputs)
    if suffix == ".dta":
        return read_stata(path)
    return read_sas(path, is_transport=suffix == ".xpt", encoding=settings.encoding)


def _read_file(path: Path, settings: DataSettings, for_test: bool) -> Split:
    suffix = suffix_of(path)
    if path.is_dir() or suffix == ".json":
        return read_leaf(path)
    if suffix == ".npz":
        return read_npz(path, settings, for_test)
    # The table readers are imported here because they load PyArrow.
    if suffix in PARQUET:
        from thinwire.data.parquet import read_parquet

        return read_parquet(path, settings, for_test), None
    if suffix in PANDAS_TABLES:
        from thinwire.data.table import table_samples

        return table_samples(read_with_pandas(path, suffix, settings), settings, for_test), None
    text = read_utf8(path, settings.encoding)
    if suffix in (".libsvm", ".svm") or (suffix not in (".csv", ".tsv") and looks_like_libsvm(text)):
        return parse_libsvm(text.decode(), path), None
    from thinwire.data.delimited import parse_delimited
    from thinwire.data.table import table_samples

    return table_samples(parse_delimited(text, path, settings), settings, for_test), None


def _require_finite(samples: Samples) -> None:
    for values, kind in ((samples.inputs, "input"), (samples.labels, "label")):
        if isinstance(values, np.ndarray) and values.dtype.kind == "f" and not np.isfinite(values).all():
            row, column = np.argwhere(~np.isfinite(values.reshape(len(values), -1)))[0]
            cell = f"column {column + 1}" if kind == "input" else "label"
            raise InputError(f"{samples.where(row)}, {cell}: the value is not finite. Correct it or remove the row")
