"""NumPy's .npz archives. Nothing in them is unpickled."""

import math
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from thinwire.data.samples import Samples, Split
from thinwire.data.settings import DataSettings
from thinwire.data.text import damaged
from thinwire.errors import InputError, unknown
from thinwire.memory import require_memory

INPUT_NAMES = ("x", "inputs", "features", "data", "images", "arr_0")
LABEL_NAMES = ("y", "targets", "target", "labels", "label", "arr_1")


def read_npz(path: Path, settings: DataSettings, for_test: bool) -> Split:
    """Arrays `x` and `y`, or `x_train`, `y_train`, `x_test` and `y_test`."""
    with _opened(path) as (members, read):
        train = "_train" if any(name + "_train" in members for name in INPUT_NAMES) else ""
        has_test = any(name + "_test" in members for name in INPUT_NAMES)

        def part(suffix: str) -> Samples:
            labels = read((settings.label,) if settings.label else LABEL_NAMES, suffix)
            site, optional = settings.site, for_test or suffix == "_test"
            users = None
            if site and (site.casefold() + suffix in members or not optional):
                users = read((site,), suffix).astype(str).ravel()
            return _samples(path, read(INPUT_NAMES, suffix), labels, users)

        return part(train), part("_test") if has_test else None


def read_npz_inputs(path: Path) -> np.ndarray:
    """The array `x`, or else `x_test`."""
    with _opened(path) as (_, read):
        return read((*INPUT_NAMES, *(name + "_test" for name in INPUT_NAMES)), "")


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Collection[str], Callable[[tuple[str, ...], str], np.ndarray]]]:
    """The arrays' names, and a function that reads the first of some names, each with a suffix."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {Path(member.filename).stem.casefold(): member for member in archive.infolist()}

            def read(names: tuple[str, ...], suffix: str) -> np.ndarray:
                for name in names:
                    if member := members.get(name.casefold() + suffix):
                        return _read_array(archive, member, path)
                raise unknown(f"array in {path}:", names[0] + suffix, members)

            yield members, read
    except InputError:
        raise
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise damaged(path, error) from error


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path) -> np.ndarray:
    npy, name = np.lib.format, Path(member.filename).stem
    with archive.open(member) as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        if dtype.kind not in "biufUS":
            raise InputError(f"{path}: array {name!r} is of type {dtype}. Save numbers, or text with astype(str)")
        if (size := math.prod(shape) * dtype.itemsize) > member.file_size:
            raise damaged(path, f"the header of {name!r} claims {size:,} bytes, and it holds {member.file_size:,}")
        require_memory(2 * size, f"array {name!r} of {path}", "Use fewer rows, or a Dataset from FILE.py:FUNCTION")
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


def _samples(path: Path, inputs: np.ndarray, labels: np.ndarray, users: np.ndarray | None) -> Samples:
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.ndim != 1 or inputs.shape[:1] != labels.shape or (users is not None and len(users) != len(labels)):
        raise InputError(
            f"{path}: the inputs have shape {inputs.shape} and the labels {labels.shape}. "
            "Give one label, and one site if any, for each row"
        )
    if inputs.dtype.kind in "US":
        raise InputError(f"{path}: the inputs are text. Save numbers, or use a table for text columns")
    labels = labels.astype(str) if labels.dtype.kind in "US" else labels
    if inputs.dtype == np.uint8 and inputs.ndim > 2:
        return Samples(
            str(path), inputs[:, None] if inputs.ndim == 3 else inputs, labels, users, pixel_scale=(1.0, 0.0)
        )
    if inputs.dtype != np.float32:
        require_memory(16 * inputs.size, f"{path} in float64", "Use fewer rows, or save it as float32")
        inputs = inputs.astype(np.float64, copy=False)
    return Samples(str(path), inputs[:, None] if inputs.ndim == 1 else inputs, labels, users)
