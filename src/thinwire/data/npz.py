"""Reading NumPy's .npz archives. Nothing in them is unpickled."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from thinwire.data.samples import Samples, Split
from thinwire.data.settings import DataSettings
from thinwire.data.text import damaged
from thinwire.errors import InputError, unknown
from thinwire.memory import require_memory

_INPUT_NAMES = ("x", "inputs", "features", "data", "images", "arr_0")
_LABEL_NAMES = ("y", "targets", "target", "labels", "label", "arr_1")


def read_npz(path: Path, settings: DataSettings, for_test: bool) -> Split:
    """Read the arrays `x` and `y`, or `x_train`, `y_train`, `x_test` and `y_test`."""
    with _open_archive(path) as archive:
        suffix = "_train" if archive.has(_INPUT_NAMES, "_train") else ""
        train = _read_part(archive, suffix, settings, needs_users=not for_test)
        if not archive.has(_INPUT_NAMES, "_test"):
            return train, None
        return train, _read_part(archive, "_test", settings, needs_users=False)


def read_npz_inputs(path: Path) -> np.ndarray:
    """Read the array `x`, or else `x_test`."""
    test_names = [name + "_test" for name in _INPUT_NAMES]
    with _open_archive(path) as archive:
        return archive.read([*_INPUT_NAMES, *test_names])


class _Archive:
    """An open .npz file. Its arrays are found by any of several names, in any letter case."""

    def __init__(self, file: zipfile.ZipFile, path: Path) -> None:
        self.path = path
        self._file = file
        self._members = {Path(member.filename).stem.casefold(): member for member in file.infolist()}

    def has(self, names: Sequence[str], suffix: str) -> bool:
        return any(name.casefold() + suffix in self._members for name in names)

    def read(self, names: Sequence[str], suffix: str = "") -> np.ndarray:
        """Read the first array that has one of the names, followed by the suffix."""
        for name in names:
            if member := self._members.get(name.casefold() + suffix):
                return self._read_member(member)
        raise unknown(f"array in {self.path}:", names[0] + suffix, self._members)

    def _read_member(self, member: zipfile.ZipInfo) -> np.ndarray:
        """Read one array, once its header shows that it is no pickle and that it fits its file and the memory."""
        path = self.path
        name = Path(member.filename).stem
        with self._file.open(member) as file:
            version = npy.read_magic(file)
            read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
            shape, _, dtype = read_header(file)
            if dtype.kind not in "biufUS":
                raise InputError(f"{path}: array {name!r} is of type {dtype}. Save numbers, or text with astype(str)")
            size = math.prod(shape) * dtype.itemsize
            if size > member.file_size:
                raise damaged(path, f"the header of {name!r} claims {size:,} bytes, and it holds {member.file_size:,}")
            require_memory(2 * size, f"array {name!r} of {path}", "Use fewer rows, or a Dataset from FILE.py:FUNCTION")
            file.seek(0)
            return npy.read_array(file, allow_pickle=False)


@contextmanager
def _open_archive(path: Path) -> Iterator[_Archive]:
    try:
        with zipfile.ZipFile(path) as file:
            yield _Archive(file, path)
    except InputError:  # it is a ValueError too, and names its own cause
        raise
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise damaged(path, error) from error


def _read_part(archive: _Archive, suffix: str, settings: DataSettings, needs_users: bool) -> Samples:
    """Read the inputs, labels and users whose names end in the suffix."""
    path = archive.path
    labels = archive.read([settings.label] if settings.label else _LABEL_NAMES, suffix)
    users = None
    if settings.site and (needs_users or archive.has([settings.site], suffix)):
        users = archive.read([settings.site], suffix).astype(str).ravel()
    inputs = archive.read(_INPUT_NAMES, suffix)

    if labels.shape[1:] == (1,):
        labels = labels[:, 0]
    has_label_for_each_row = labels.ndim == 1 and inputs.shape[:1] == labels.shape
    if not has_label_for_each_row or (users is not None and len(users) != len(labels)):
        raise InputError(
            f"{path}: the inputs have shape {inputs.shape} and the labels {labels.shape}. "
            "Give one label, and one site if any, for each row"
        )
    if inputs.dtype.kind in "US":
        raise InputError(f"{path}: the inputs are text. Save numbers, or use a table for text columns")
    if labels.dtype.kind in "US":
        labels = labels.astype(str)

    are_images = inputs.dtype == np.uint8 and inputs.ndim > 2
    if are_images:
        if inputs.ndim == 3:
            inputs = inputs[:, None]  # one channel
        return Samples(str(path), inputs, labels, users, pixel_scale=(1.0, 0.0))
    if inputs.dtype != np.float32:
        require_memory(16 * inputs.size, f"{path} in float64", "Use fewer rows, or save it as float32")
        inputs = inputs.astype(np.float64, copy=False)
    if inputs.ndim == 1:
        inputs = inputs[:, None]  # one feature
    return Samples(str(path), inputs, labels, users)
