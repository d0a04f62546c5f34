"""Finding the files of a named data set: under `$THINWIRE_DATA`, in the user's cache, or by download."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from thinwire.errors import InputError

if TYPE_CHECKING:
    from rich.progress import Progress

RETRIES = 2


def cache_folder() -> Path:
    import pooch

    return Path(pooch.os_cache("thinwire"))


def find(name: str) -> Path | None:
    """The file or folder on this machine, if it is here."""
    home = os.environ.get("THINWIRE_DATA")
    if home and (path := Path(home).expanduser() / name).exists():
        return path
    return path if (path := cache_folder() / name).exists() else None


def fetch(
    folder: str, url: str, hashes: dict[str, str | None], check: Callable[[Path], object] = lambda path: None
) -> list[Path]:
    """The paths of the files that `hashes` names. One that is not here comes from `url` + its name.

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
            pooch.HTTPDownloader(_Bar(progress), chunk_size=1 << 16, timeout=30)(address, temporary, store)
        check(Path(temporary))

    home = cache_folder() / folder
    home.mkdir(parents=True, exist_ok=True)
    store = pooch.Pooch(home, url, registry={name: known_hash}, retry_if_failed=RETRIES)
    with FileLock(home / f"{name}.lock"):  # processes that had to wait find the file there
        return Path(store.fetch(name, downloader=download_and_check))


class _Bar:
    """A Rich bar with the methods that Pooch calls."""

    def __init__(self, progress: "Progress") -> None:
        self._progress, self._task, self.total = progress, progress.add_task(""), 0

    def update(self, size: int) -> None:
        self._progress.update(self._task, total=self.total or None, advance=size)

    def reset(self) -> None:
        self._progress.reset(self._task)

    def close(self) -> None:
        pass
