"""Preparing rows for `predict`, from a file or from memory, with the encoder that a saved model was trained with."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from thinwire.data.encoder import Encoder
from thinwire.data.formats import LEAF, LIBSVM, NPZ, TABLES, checked_suffix
from thinwire.data.libsvm import parse_libsvm
from thinwire.data.npz import read_npz_inputs
from thinwire.data.rows import Schema
from thinwire.data.settings import DataSettings
from thinwire.data.tables.prediction import cells_of, prediction_samples
from thinwire.data.tables.readers import read_table, table_from_frame
from thinwire.data.tables.table import Table
from thinwire.data.text import read_text
from thinwire.errors import InputError


class NewRows(NamedTuple):
    inputs: Any
    """Of the rows that can be answered."""
    is_answered: np.ndarray
    """For every row, whether it is one of those."""
    kept: dict[str, Any]
    """Every row's cell in each of the columns to keep."""


def prepare_rows(given: Any, schema: Schema, settings: DataSettings, keep: Sequence[str] = ()) -> NewRows:
    """Encode a file's path, a DataFrame, or a dense or sparse array. Of a table, the columns in `keep` come along."""
    encoder = Encoder(schema, settings)
    if schema.columns:
        # A column that counts as text is not converted as it is read, so an id such as 007 keeps its spelling.
        table = _as_table(given, schema, settings.model_copy(update={"text_columns": tuple(keep)}))
        kept = cells_of(table, keep)
        if isinstance(given, pd.DataFrame):
            by_name = {str(name): cells.array for name, cells in given.items()}
            kept = {name: by_name[name] for name in kept}
        samples, is_answered = prediction_samples(table, schema, settings)
        return NewRows(encoder.fill_and_scale(encoder.encode_inputs(samples)), is_answered, kept)
    if keep:
        raise InputError(f"the model was not trained on a table, so its rows have no column {keep[0]!r} to keep")
    if isinstance(given, Path):
        inputs = _checked_array(_read_array(given, encoder), schema, origin=str(given))
    else:
        inputs = _checked_array(given, schema, origin="rows")
    return NewRows(encoder.fill_and_scale(inputs), np.ones(inputs.shape[0], bool), {})


def _as_table(given: Any, schema: Schema, settings: DataSettings) -> Table:
    if isinstance(given, pd.DataFrame):
        return table_from_frame(given, "the DataFrame", first_row=0, needed=schema.columns)
    if not isinstance(given, Path):
        raise InputError(
            "the model was trained on a table. Give a file's path, or a DataFrame with the columns "
            + ", ".join(schema.columns or ())
        )
    suffix = checked_suffix(given)
    if suffix in NPZ + LEAF + LIBSVM:
        raise InputError(f"the model was trained on a table, and {given} is none. Give a CSV or Parquet file")
    return read_table(given, suffix, settings, schema)


def _read_array(path: Path, encoder: Encoder) -> Any:
    suffix = checked_suffix(path)
    if suffix in NPZ:
        return read_npz_inputs(path)
    takes_libsvm = encoder.schema.index_base is not None
    if takes_libsvm and suffix not in TABLES:
        return encoder.encode_inputs(parse_libsvm(read_text(path, encoder.settings.encoding), path))
    kinds = "a LIBSVM file, or an .npz file" if takes_libsvm else "an .npz file"
    raise InputError(f"the model was not trained on a table, and so cannot read {path}. Give {kinds} with the array x")


def _checked_array(given: Any, schema: Schema, origin: str) -> Any:
    """Refuse an array that does not suit the model. Return any other in the shape and type that the model takes."""
    shape = schema.input_shape
    is_sparse = sparse.issparse(given)
    array: Any = sparse.csr_array(given) if is_sparse else np.asarray(given)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{origin} must hold numbers, not {array.dtype}")
    if not array.ndim or _squeezed(array.shape[1:]) != _squeezed(shape):
        raise InputError(f"the model takes rows of the shape {shape}, and {origin} has the shape {array.shape}")
    if schema.pixel_scale and array.dtype != np.uint8:
        raise InputError(f"the model takes pixels from 0 to 255 as uint8, and {origin} holds {array.dtype}")
    if not np.isfinite(array.data if is_sparse else array).all():
        row_sums = array.reshape((-1, math.prod(shape))).sum(1)
        row = np.flatnonzero(~np.isfinite(row_sums))[0]
        raise InputError(f"{origin}, row {row + 1}: a value is not finite. Correct it or remove the row")

    if is_sparse and schema.index_base is None:  # the model was trained on dense rows, which are centred
        array = array.toarray()
    if not sparse.issparse(array):
        array = array.reshape(-1, *shape)
    if schema.scale and array.dtype.kind != "f":
        array = array.astype(np.float64)
    return array


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]
