"""Rows to predict for, from a file or from memory, prepared as a saved model's training rows were."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from thinwire.data.delimited import parse_delimited
from thinwire.data.encoding import encode_inputs
from thinwire.data.frames import frame_table
from thinwire.data.libsvm import parse_libsvm
from thinwire.data.new_table import encode_table
from thinwire.data.npz import read_npz_inputs
from thinwire.data.parquet import read_parquet_table
from thinwire.data.rows import Rows, Schema
from thinwire.data.scaling import apply_scaling
from thinwire.data.settings import DataSettings
from thinwire.data.sources import PANDAS_TABLES, PARQUET, read_with_pandas, suffix_of
from thinwire.data.table import Table
from thinwire.data.text import read_utf8
from thinwire.errors import InputError


def prepare_rows(given: Any, schema: Schema, settings: DataSettings) -> tuple[Any, np.ndarray]:
    """The inputs of the rows that can be answered, and for every row whether it is one of them."""
    if schema.columns:
        table = _read_table(given, schema, settings) if isinstance(given, Path) else _as_table(given, schema)
        inputs, answered = encode_table(table, schema, settings)
    else:
        array, origin = (_read_array(given, schema, settings), given) if isinstance(given, Path) else (given, "rows")
        inputs = _fitted(array, schema, str(origin))
        answered = np.ones(inputs.shape[0], bool)
    return apply_scaling(Rows(inputs, answered, answered), schema).inputs, answered


def _read_table(path: Path, schema: Schema, settings: DataSettings) -> Table:
    if (suffix := suffix_of(path)) in PARQUET:
        return read_parquet_table(path)
    if suffix in (".npz", ".json", ".libsvm", ".svm"):
        raise InputError(f"the model was trained on a table, and {path} is none. Give a CSV or Parquet file")
    as_text = {*schema.categories, *schema.dictionary}
    settings = settings.model_copy(update={"text_columns": tuple(as_text), "label": schema.label})
    if suffix in PANDAS_TABLES:
        return read_with_pandas(path, suffix, settings, schema.columns or ())
    return parse_delimited(read_utf8(path, settings.encoding), path, settings, schema.columns or ())


def _as_table(given: Any, schema: Schema) -> Table:
    if not isinstance(given, pd.DataFrame):
        raise InputError(
            "the model was trained on a table. Give a file's path, or a DataFrame with the columns "
            + ", ".join(schema.columns or ())
        )
    return frame_table(given, "the DataFrame", first_row=0, needed=schema.columns)


def _read_array(path: Path, schema: Schema, settings: DataSettings) -> Any:
    if (suffix := suffix_of(path)) == ".npz":
        return read_npz_inputs(path)
    if schema.index_base is None or suffix in (*PARQUET, *PANDAS_TABLES, ".csv", ".tsv"):
        kinds = "a LIBSVM file, or " * (schema.index_base is not None) + "an .npz file with the array x"
        raise InputError(f"the model was not trained on a table, and so cannot read {path}. Give {kinds}")
    return encode_inputs(parse_libsvm(read_utf8(path, settings.encoding).decode(), path), schema)


def _fitted(given: Any, schema: Schema, origin: str) -> Any:
    is_sparse, shape = sparse.issparse(given), schema.input_shape
    array: Any = sparse.csr_array(given) if is_sparse else np.asarray(given)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{origin} must hold numbers, not {array.dtype}")
    if not array.ndim or [n for n in array.shape[1:] if n != 1] != [n for n in shape if n != 1]:
        raise InputError(f"the model takes rows of the shape {shape}, and {origin} has the shape {array.shape}")
    if schema.pixel_scale and array.dtype != np.uint8:
        raise InputError(f"the model takes pixels from 0 to 255 as uint8, and {origin} holds {array.dtype}")
    if not np.isfinite(array.data if is_sparse else array).all():
        row = np.flatnonzero(~np.isfinite(array.reshape((-1, math.prod(shape))).sum(1)))[0]
        raise InputError(f"{origin}, row {row + 1}: a value is not finite. Correct it or remove the row")
    array = array.toarray() if is_sparse and schema.index_base is None else array  # centring would fill it
    array = array if sparse.issparse(array) else array.reshape(-1, *shape)
    return array.astype(np.float64) if schema.scale and array.dtype.kind != "f" else array
