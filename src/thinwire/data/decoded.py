"""A cache of decoded images, as decoding all of FEMNIST takes minutes."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import BadZipFile

import numpy as np

from thinwire.data import download
from thinwire.data.samples import Samples
from thinwire.memory import require_memory

FORMAT = 1


def decoded(path: Path, read: Callable[[Path], Samples]) -> Samples:
    """`read(path)`, for a file or a folder of images by writer. Any change to its content is a new entry."""
    entry = download.cache_folder() / "decoded" / f"{FORMAT}-{_digest(path)}.npz"
    if os.path.isfile(entry):
        require_memory(2 * entry.stat().st_size, f"the images of {path}", "Use fewer writers")
        with suppress(OSError, ValueError, EOFError, KeyError, BadZipFile):  # damaged
            return _load(entry, str(path))
    samples = read(path)
    with suppress(OSError):  # a full or read-only disk only costs time
        _save(entry, samples)
    return samples


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    for file in filter(Path.is_file, sorted(path.iterdir()) if path.is_dir() else [path]):
        digest.update(f"{file.name!r} {file.stat().st_size}".encode())
        digest.update(file.read_bytes())
    return digest.hexdigest()


def _load(entry: Path, origin: str) -> Samples:
    with entry.open("rb") as file, np.load(file) as saved:
        label, classes, scale = json.loads(saved["facts"].item())
        arrays = saved["inputs"], saved["labels"], saved["users"].astype(object)
    return Samples(origin, *arrays, label=label, classes=classes, pixel_scale=scale and tuple(scale))


def _save(entry: Path, samples: Samples) -> None:
    facts = json.dumps([samples.label, samples.classes, samples.pixel_scale])
    entry.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=entry.parent) as folder:  # other processes must not see half of it
        partial = Path(folder) / entry.name
        np.savez(partial, inputs=samples.inputs, labels=samples.labels, users=np.array(samples.users, str), facts=facts)
        partial.replace(entry)
