"""The user's cache: the downloaded files of the named sets, and their decoded images.

A file is looked for under `$THINWIRE_DATA`, then in the cache, and is then downloaded.
"""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any
from zipfile import BadZipFile

import numpy as np

from thinwire.data.samples import Samples
from thinwire.errors import InputError
from thinwire.memory import require_memory

if TYPE_CHECKING:
    from rich.progress import Progress

RETRIES = 2
_DECODED_FORMAT = 1


def cache_folder() -> Path:
    import pooch

    return Path(pooch.os_cache("thinwire"))


def find(name: str) -> Path | None:
    """Return the path of a named set's file or folder, if it is on this machine."""
    home = os.environ.get("THINWIRE_DATA")
    if home and (path := Path(home).expanduser() / name).exists():
        return path
    cached = cache_folder() / name
    return cached if cached.exists() else None


def fetch(
    folder: str, url: str, hashes: dict[str, str | None], check: Callable[[Path], object] = lambda path: None
) -> list[Path]:
    """Return the paths of the files that `hashes` names. One that is not here is downloaded from `url` + its name.

    A download enters the cache only when it is whole, has its hash and passes `check`.
    """
    found = {name: find(f"{folder}/{name}") for name in hashes}
    try:
        return [path or _download(folder, url, name, hashes[name], check) for name, path in found.items()]
    except (OSError, ValueError) as error:
        missing = "".join(f"\n  {url}{name}" for name in hashes if not find(f"{folder}/{name}"))
        home = Path(os.environ.get("THINWIRE_DATA") or "$THINWIRE_DATA")
        raise InputError(
            f"the download failed: {error}\n"
            f"Try again, or put these files in {home / folder} or in {cache_folder() / folder}:{missing}"
        ) from error


def _download(folder: str, url: str, name: str, known_hash: str | None, check: Callable[[Path], object]) -> Path:
    import pooch
    from filelock import FileLock
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

    def download_and_check(address: str, temporary: str, store: Any) -> None:
        console = Console(stderr=True)
        with Progress(name, BarColumn(), DownloadColumn(), TimeRemainingColumn(), console=console) as progress:
            pooch.HTTPDownloader(_ProgressBar(progress), chunk_size=1 << 16, timeout=30)(address, temporary, store)
        check(Path(temporary))

    home = cache_folder() / folder
    home.mkdir(parents=True, exist_ok=True)
    store = pooch.Pooch(home, url, registry={name: known_hash}, retry_if_failed=RETRIES)
    with FileLock(home / f"{name}.lock"):  # processes that had to wait find the file there
        return Path(store.fetch(name, downloader=download_and_check))


class _ProgressBar:
    """A Rich bar with the methods that Pooch calls."""

    def __init__(self, progress: "Progress") -> None:
        self._progress = progress
        self._task = progress.add_task("")
        self.total = 0

    def update(self, size: int) -> None:
        self._progress.update(self._task, total=self.total or None, advance=size)

    def reset(self) -> None:
        self._progress.reset(self._task)

    def close(self) -> None:
        pass


def read_cached_images(path: Path, read: Callable[[Path], Samples]) -> Samples:
    """Return `read(path)` for a file or a folder of images by writer, from the cache if it was read before.

    Decoding all of FEMNIST takes minutes. The entry goes by the content, so any change to that makes a new one.
    """
    entry = cache_folder() / "decoded" / f"{_DECODED_FORMAT}-{_digest(path)}.npz"
    if os.path.isfile(entry):
        require_memory(2 * entry.stat().st_size, f"the images of {path}", "Use fewer writers")
        with suppress(OSError, ValueError, EOFError, KeyError, BadZipFile):  # a damaged entry is decoded again
            return _load_images(entry, origin=str(path))
    samples = read(path)
    with suppress(OSError):  # a full or read-only disk only costs time
        _save_images(entry, samples)
    return samples


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    for file in filter(Path.is_file, files):
        digest.update(f"{file.name!r} {file.stat().st_size}".encode())
        digest.update(file.read_bytes())
    return digest.hexdigest()


def _load_images(entry: Path, origin: str) -> Samples:
    with entry.open("rb") as file, np.load(file) as saved:
        label, classes, pixel_scale = json.loads(saved["facts"].item())
        return Samples(
            origin,
            saved["inputs"],
            saved["labels"],
            users=saved["users"].astype(object),
            label=label,
            classes=classes,
            pixel_scale=tuple(pixel_scale) if pixel_scale else None,
        )


def _save_images(entry: Path, samples: Samples) -> None:
    facts = json.dumps([samples.label, samples.classes, samples.pixel_scale])
    entry.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=entry.parent) as folder:  # other processes must not see half of it
        partial = Path(folder) / entry.name
        np.savez(partial, inputs=samples.inputs, labels=samples.labels, users=np.array(samples.users, str), facts=facts)
        partial.replace(entry)
