"""A folder, with the record of what thinwire wrote into it."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from filelock import BaseFileLock, FileLock

from thinwire.errors import InputError
from thinwire.folders import evidence
from thinwire.folders.layout import PRIVATE, checkpoint_files
from thinwire.folders.writing import append, replacing, writing

FORMAT = 1
Entry = tuple[str, str | None]
"""A name and the checksum of its file. Files that change during a run, and folders of checkpoints, have none."""


class Folder:
    """A file is thinwire's if the record names it and it still holds what was written. Names are relative."""

    def __init__(self, path: Path) -> None:
        require_folder(path)
        self.path, self._record = path, path / PRIVATE / "files.jsonl"
        recorded = list(self._read_record())
        self._unrecorded = [] if recorded else [_entry(name, path / name) for name in evidence.recognise(path)]
        self._checksums = defaultdict[str, set[str | None]](set)
        for name, checksum in recorded + self._unrecorded:
            self._checksums[name].add(checksum)

    def own_files(self, tops: Collection[str]) -> list[str]:
        """Those that are there now, under or below the names in `tops`."""
        names = []
        for name in self._checksums:
            top, _, run = name.partition("/")
            if top in tops:
                names += checkpoint_files(self.path, run) if top == "checkpoints" else [name]
        return [name for name in names if self._owns(name)]

    def require_free(self, names: Iterable[str]) -> None:
        """Refuse if writing these files would replace someone else's."""
        for name in names:
            path = self.path / name
            require_folder(path.parent)
            if os.path.lexists(path) and not self._owns(name):
                raise InputError(
                    f"{path} is in the way: thinwire did not write it, or it has been changed since. Move it, or name "
                    "another folder"
                )

    @contextmanager
    def replacing(self, name: str) -> Iterator[Path]:
        """A path to write to. The file is recorded before it takes its name, so that a crash leaves none unknown."""
        self.require_free([name])
        with replacing(self.path / name) as partial:
            yield partial
            self._add([_entry(name, partial)])

    def write(self, name: str, content: bytes) -> None:
        with self.replacing(name) as partial:
            partial.write_bytes(content)

    def claim_checkpoints(self, runs: Iterable[str]) -> None:
        """Record these runs' checkpoints once and for all, as every process writes some."""
        self._add([(f"checkpoints/{run}", None) for run in runs])

    def clear(self, tops: Collection[str]) -> None:
        """Remove `own_files(tops)`, and the folders that this empties."""
        for name in self.own_files(tops):
            with writing(self.path / name):
                (self.path / name).unlink(missing_ok=True)
            for parent in PurePosixPath(name).parents[:-1]:
                with suppress(OSError):
                    (self.path / parent).rmdir()

    def _owns(self, name: str) -> bool:
        path = self.path / name
        if not path.is_file():
            return False
        if name.startswith("checkpoints/"):
            return name.rpartition("/")[0] in self._checksums
        if name not in self._checksums:
            return False
        return evidence.is_running_file(path) if name in evidence.OPENINGS else _checksum(path) in self._checksums[name]

    def _add(self, entries: list[Entry]) -> None:
        new = [(name, checksum) for name, checksum in entries if checksum not in self._checksums.get(name, ())]
        lines = [json.dumps({"format": FORMAT, "name": name, "sha256": sha}) for name, sha in self._unrecorded + new]
        if lines:
            # The line break comes first, to end a line that a crash has cut short.
            append(self._record, "".join(f"\n{line}" for line in lines).encode())
        self._unrecorded = []
        for name, checksum in new:
            self._checksums[name].add(checksum)

    def _read_record(self) -> Iterator[Entry]:
        for line in self._record.read_bytes().splitlines() if self._record.exists() else ():
            try:
                entry = json.loads(line)
            except ValueError:
                continue
            if entry["format"] > FORMAT:
                raise InputError(f"{self._record} has the format {entry['format']}, which needs a newer thinwire")
            if ".." not in Path(entry["name"]).parts:
                yield entry["name"], entry["sha256"]


def require_folder(path: Path) -> None:
    for place in (path, *path.parents):
        if os.path.lexists(place) and not place.is_dir():
            raise InputError(f"{place} is a file, where thinwire needs a folder. Move it, or name another folder")


def make_lock(folder: Path, job: str) -> BaseFileLock:
    """The operating system holds it, so it ends with its process, however that ends."""
    with writing(folder):
        (folder / PRIVATE).mkdir(parents=True, exist_ok=True)
    return FileLock(folder / PRIVATE / f"{job}.lock")


def _entry(name: str, content: Path) -> Entry:
    changes = name in evidence.OPENINGS or name.startswith("checkpoints/")
    return name, None if changes else _checksum(content)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
