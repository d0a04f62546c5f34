"""The data of the LEAF benchmark (Caldas et al., 2018): its JSON files, FEMNIST as Parquet, and its synthetic tasks.

Every row belongs to a user. FEMNIST's pixels are kept as bytes.
"""

import io
import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from thinwire.data.samples import Samples, Split
from thinwire.data.text import damaged, read_text
from thinwire.errors import InputError
from thinwire.memory import require_memory

FEMNIST_COLUMNS = frozenset({"image", "writer_id", "character"})
_FEMNIST_SHAPE = (1, 28, 28)
_FEMNIST_PIXELS = math.prod(_FEMNIST_SHAPE)
_FEMNIST_CLASSES = 62
_FEMNIST_PIXEL_SCALE = (1 / 255, 0.0)


class _UserRows(NamedTuple):
    inputs: np.ndarray
    labels: np.ndarray


def read_leaf_files(path: Path) -> Samples:
    """Read a LEAF JSON file, or all those in a folder."""
    files = sorted(path.glob("[!.]*.json*"), key=_natural_order) if path.is_dir() else [path]
    names = []
    inputs = []
    labels = []
    size = 0
    for file in files:
        for name, user in _read_users(file):
            names.append(name)
            inputs.append(user.inputs)
            labels.append(user.labels)
            size += user.inputs.nbytes
            if user.inputs.shape[1:] != inputs[0].shape[1:] or user.inputs.dtype != inputs[0].dtype:
                raise InputError(f"{file}, user {name!r}: x differs in length or range from that of user {names[0]!r}")
        require_memory(2 * size, f"{path}, as far as {file.name},", "Use fewer files")
    if not names:
        raise InputError(f"{path} holds no LEAF data. Name a data file, or a folder of LEAF's .json or .json.gz files")
    are_images = inputs[0].dtype == np.uint8
    return Samples(
        str(path),
        np.concatenate(inputs),
        np.concatenate(labels),
        users=np.repeat(np.array(names, object), list(map(len, labels))),
        classes=_FEMNIST_CLASSES if are_images else 0,
        pixel_scale=_FEMNIST_PIXEL_SCALE if are_images else None,
    )


def read_leaf(path: Path, read: Callable[[Path], Samples] = read_leaf_files) -> Split:
    """Read a LEAF file, a folder of them, or a folder with `train/` and `test/`."""
    if not (path / "train").is_dir():
        return read(path), None
    train = read(path / "train")
    test = read(path / "test") if (path / "test").is_dir() else None
    return train, test


def _natural_order(path: Path) -> list[str]:
    """Return a sort key by which `all_data_2` comes before `all_data_10`."""
    return [part.zfill(20) for part in re.split(r"(\d+)", path.name)]


def _read_users(path: Path) -> list[tuple[str, _UserRows]]:
    """Read the name and the rows of each user that has any."""
    text = read_text(path)
    try:
        # The hook packs each user as soon as it is parsed: a whole file of Python floats takes 32 bytes a pixel.
        content = json.loads(text, object_hook=_pack_user)
        claimed_rows = dict(zip(content["users"], content["num_samples"], strict=True))
        users = {name: content["user_data"][str(name)] for name in claimed_rows}
        unlisted = content["user_data"].keys() - set(map(str, claimed_rows))
    except json.JSONDecodeError as error:
        raise damaged(path, f"line {error.lineno}, column {error.colno}: {error.msg}") from error
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is not LEAF JSON ({error!r}). It needs users, num_samples, "
            "and user_data with numeric rows x and labels y for each user"
        ) from error
    if unlisted:
        raise InputError(f"{path}: user {min(unlisted)!r} has data but is not listed. Add it to users")
    for name, user in users.items():
        is_whole = isinstance(user, _UserRows) and claimed_rows[name] == len(user.inputs) == len(user.labels)
        if not is_whole:
            raise damaged(path, f"user {name!r} does not have the {claimed_rows[name]} rows that num_samples claims")
    return [(str(name), user) for name, user in users.items() if claimed_rows[name]]


def _pack_user(entry: dict[str, Any]) -> dict[str, Any] | _UserRows:
    """Turn a JSON object into arrays if it holds a user's rows. Rows that look like FEMNIST images become bytes."""
    if not isinstance(entry.get("x"), list):
        return entry
    inputs: np.ndarray = np.array(entry["x"], np.float64)
    if inputs.shape[1:] == (_FEMNIST_PIXELS,) and inputs.min() >= 0 and inputs.max() <= 1:
        inputs = np.rint(255 * inputs).astype(np.uint8).reshape(-1, *_FEMNIST_SHAPE)
    labels = np.array(entry["y"], np.float64).reshape(len(entry["y"]))
    return _UserRows(inputs, labels)


def read_femnist_parquet(path: Path) -> Samples:
    """Read FEMNIST from a Parquet file that has `FEMNIST_COLUMNS`, with one PNG in each row."""
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path) as file:
            rows = file.metadata.num_rows
            require_memory(2 * rows * _FEMNIST_PIXELS, f"{path}, with {rows:,} images,", "Use fewer writers")
            table = file.read(["writer_id", "character"])
            batches = file.iter_batches(4096, columns=["image"])
            pixels = _decode_images((cell for batch in batches for cell in batch[0].to_pylist()), rows)
        writers = table["writer_id"].cast(pa.string()).to_numpy()
        labels = table["character"].to_numpy()
    except (OSError, KeyError, pa.ArrowException) as error:
        raise damaged(path, error) from error
    return Samples(
        str(path),
        pixels,
        labels,
        writers,
        label="character",
        classes=_FEMNIST_CLASSES,
        pixel_scale=_FEMNIST_PIXEL_SCALE,
    )


def _decode_images(cells: Iterator[Any], rows: int) -> np.ndarray:
    from PIL import Image

    pixels = np.empty((rows, *_FEMNIST_SHAPE), np.uint8)
    for row, cell in zip(range(rows), cells, strict=True):
        try:
            in_grey = Image.open(io.BytesIO(cell["bytes"])).convert("L")
            pixels[row] = np.asarray(in_grey).reshape(_FEMNIST_SHAPE)
        except (OSError, TypeError, ValueError) as error:
            raise OSError(f"row {row + 1}, column 'image' is not a picture of 28 x 28 pixels") from error
    return pixels


def generate_synthetic() -> Split:
    """Generate LEAF's synthetic tasks, at the size of the DoCoM paper.

    Each user has a task of its own: inputs around its own mean, which its own multiple of one linear model labels. The
    first three fifths of its rows are for training.
    """
    seed = 931231
    tasks = 25
    features = 1000
    classes = 5
    drawn_sizes = np.random.RandomState(seed).lognormal(3, 2, tasks).astype(int)
    sizes = np.minimum(drawn_sizes + 5, 1000)

    rng = np.random.RandomState(seed)
    weights = rng.normal(size=(features + 1, classes))  # the first row is the bias
    mean_factor = rng.normal(rng.normal())
    deviations = np.arange(1, features + 1) ** -0.6
    inputs = []
    labels = []
    for size in sizes:
        rng.random_sample()  # LEAF draws the task's cluster here, though there is only one
        task_mean = rng.normal(rng.normal(), 1, features)
        rows = rng.normal(task_mean, deviations, (size, features))
        task_factor = rng.normal(mean_factor, 0.1)
        scores = (weights[0] + rows @ weights[1:]) * task_factor
        noise = rng.normal(0, 0.1, scores.shape)
        inputs.append(rows)
        labels.append(np.argmax(scores + noise, axis=1))

    users = np.repeat(np.arange(tasks), sizes).astype(str)
    samples = Samples("leaf-synthetic", np.concatenate(inputs), np.concatenate(labels), users, classes=classes)
    is_training = np.concatenate([np.arange(size) < size * 3 // 5 for size in sizes])
    return samples.take(is_training), samples.take(~is_training)
