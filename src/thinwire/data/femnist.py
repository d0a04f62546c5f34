"""FEMNIST in its two forms: LEAF's JSON, and Parquet with one PNG per row. Pixels are kept as bytes."""

import io
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from thinwire.data.samples import Samples, Split
from thinwire.data.text import damaged, read_text
from thinwire.errors import InputError
from thinwire.memory import require_memory

SHAPE, CLASSES, PIXEL_SCALE = (1, 28, 28), 62, (1 / 255, 0.0)
PARQUET_COLUMNS = ("image", "writer_id", "character")


def read_leaf_files(path: Path) -> Samples:
    files = sorted(path.glob("[!.]*.json*"), key=_natural_order) if path.is_dir() else [path]
    names, inputs, labels, size = [], [], [], 0
    for file in files:
        for name, x, y in _read_users(file):
            names.append(name)
            inputs.append(x)
            labels.append(y)
            size += x.nbytes
            if (x.shape[1:], x.dtype) != (inputs[0].shape[1:], inputs[0].dtype):
                raise InputError(f"{file}, user {name!r}: x differs in length or range from that of user {names[0]!r}")
        require_memory(2 * size, f"{path}, as far as {file.name},", "Use fewer files")
    if not names:
        raise InputError(f"{path} holds no LEAF data. Name a data file, or a folder of LEAF's .json or .json.gz files")
    images = inputs[0].dtype == np.uint8
    return Samples(
        str(path),
        np.concatenate(inputs),
        np.concatenate(labels),
        users=np.repeat(np.array(names, object), [len(y) for y in labels]),
        classes=CLASSES if images else 0,
        pixel_scale=PIXEL_SCALE if images else None,
    )


def read_leaf(path: Path, read: Callable[[Path], Samples] = read_leaf_files) -> Split:
    """A LEAF file, a folder of them, or a folder with `train/` and `test/`."""
    if not (path / "train").is_dir():
        return read(path), None
    return read(path / "train"), read(path / "test") if (path / "test").is_dir() else None


def _natural_order(path: Path) -> list[str]:
    return [part.zfill(20) for part in re.split(r"(\d+)", path.name)]


def _read_users(path: Path) -> list[tuple[str, np.ndarray, np.ndarray]]:
    text = read_text(path)
    try:
        # The hook packs each user as soon as it is parsed: a whole file of Python floats takes 32 bytes a pixel.
        content = json.loads(text, object_hook=_pack_user)
        claimed = dict(zip(content["users"], content["num_samples"], strict=True))
        users = {name: content["user_data"][str(name)] for name in claimed}
        strangers = content["user_data"].keys() - set(map(str, claimed))
    except json.JSONDecodeError as error:
        raise damaged(path, f"line {error.lineno}, column {error.colno}: {error.msg}") from error
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is not LEAF JSON ({error!r}). It needs users, num_samples, "
            "and user_data with numeric rows x and labels y for each user"
        ) from error
    if strangers:
        raise InputError(f"{path}: user {min(strangers)!r} has data but is not listed. Add it to users")
    for name, user in users.items():
        if not isinstance(user, tuple) or not claimed[name] == len(user[0]) == len(user[1]):
            raise damaged(path, f"user {name!r} does not have the {claimed[name]} rows that num_samples claims")
    return [(str(name), user[0], user[1]) for name, user in users.items() if claimed[name]]


def _pack_user(entry: dict[str, Any]) -> Any:
    if not isinstance(entry.get("x"), list):
        return entry
    x: np.ndarray = np.array(entry["x"], np.float64)
    if x.shape[1:] == (784,) and x.min() >= 0 and x.max() <= 1:
        x = np.rint(255 * x).astype(np.uint8).reshape(-1, *SHAPE)
    return x, np.array(entry["y"], np.float64).reshape(len(entry["y"]))


def read_image_parquet(path: Path) -> Samples:
    import pyarrow as pa
    from PIL import Image
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path) as file:
            rows = file.metadata.num_rows
            require_memory(2 * rows * np.prod(SHAPE), f"{path}, with {rows:,} images,", "Use fewer writers")
            table = file.read(["writer_id", "character"])
            pixels = np.empty((rows, *SHAPE), np.uint8)
            cells = (cell for batch in file.iter_batches(4096, columns=["image"]) for cell in batch[0].to_pylist())
            for row, cell in zip(range(rows), cells, strict=True):
                try:
                    pixels[row] = np.asarray(Image.open(io.BytesIO(cell["bytes"])).convert("L")).reshape(SHAPE)
                except (OSError, TypeError, ValueError) as error:
                    raise OSError(f"row {row + 1}, column 'image' is not a picture of 28 x 28 pixels") from error
        writers = table["writer_id"].cast(pa.string()).to_numpy()
        labels = table["character"].to_numpy()
    except (OSError, KeyError, pa.ArrowException) as error:
        raise damaged(path, error) from error
    return Samples(str(path), pixels, labels, writers, label="character", classes=CLASSES, pixel_scale=PIXEL_SCALE)
