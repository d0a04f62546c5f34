"""An output folder, in which thinwire replaces and removes only what it wrote itself."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from filelock import BaseFileLock, FileLock

from thinwire.errors import InputError
from thinwire.store.layout import CHECKPOINTS, PRIVATE, checkpoint_files
from thinwire.store.migrations.folders import OPENINGS, is_running_file, recognise
from thinwire.store.reading import require_known_format
from thinwire.writing import append, replacing, writing

FORMAT = 1


class Entry(NamedTuple):
    """One line of the record."""

    name: str
    sha256: str | None
    """Files that change during a run, and folders of checkpoints, have none."""


class Folder:
    """Keeps a record of what thinwire wrote. A file is thinwire's if the record names it and it is still as written.

    All names are relative to the folder.
    """

    def __init__(self, path: Path) -> None:
        require_folder(path)
        self.path = path
        self._record = path / PRIVATE / "files.jsonl"
        recorded = list(self._read_record())
        self._unrecorded = [] if recorded else [_entry(name, path / name) for name in recognise(path)]
        """Files from before there was a record. They enter it with the first new one."""
        self._checksums = defaultdict[str, set[str | None]](set)
        self._remember(recorded + self._unrecorded)

    def own_files(self, tops: Collection[str]) -> list[str]:
        """Return thinwire's files that are there now, under or below the names in `tops`."""
        names = []
        for name in self._checksums:
            top, _, run = name.partition("/")
            if top in tops:
                names += checkpoint_files(self.path, run) if top == CHECKPOINTS else [name]
        return [name for name in names if self._owns(name)]

    def require_unused(self, tops: Collection[str]) -> None:
        """Refuse a folder that already has `own_files(tops)`."""
        if found := self.own_files(tops):
            resuming = "continue them with --resume, " if CHECKPOINTS in tops else ""
            raise InputError(
                f"{self.path} already holds results ({found[0]}). Name another folder, {resuming}or replace them with "
                "--overwrite (in Python these are arguments of run)"
            )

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
        """Yield a path to write to. The file is recorded before it takes its name, so a crash leaves none unknown."""
        self.require_free([name])
        with replacing(self.path / name) as partial:
            yield partial
            self._add([_entry(name, partial)])

    def write(self, name: str, content: bytes) -> None:
        with self.replacing(name) as partial:
            partial.write_bytes(content)

    def claim_checkpoints(self, runs: Iterable[str]) -> None:
        """Record these runs' checkpoints once and for all, as every process writes some."""
        self._add([Entry(f"{CHECKPOINTS}/{run}", None) for run in runs])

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
        if name.startswith(f"{CHECKPOINTS}/"):
            return name.rpartition("/")[0] in self._checksums
        if name not in self._checksums:
            return False
        return is_running_file(path) if name in OPENINGS else sha256_of(path) in self._checksums[name]

    def _add(self, entries: list[Entry]) -> None:
        new = [entry for entry in entries if entry.sha256 not in self._checksums.get(entry.name, ())]
        lines = [json.dumps({"format": FORMAT, **entry._asdict()}) for entry in self._unrecorded + new]
        if lines:
            # The line break comes first, to end a line that a crash has cut short.
            append(self._record, "".join(f"\n{line}" for line in lines).encode())
        self._unrecorded = []
        self._remember(new)

    def _remember(self, entries: list[Entry]) -> None:
        for entry in entries:
            self._checksums[entry.name].add(entry.sha256)

    def _read_record(self) -> Iterator[Entry]:
        if not self._record.exists():
            return
        for line in self._record.read_bytes().splitlines():
            try:
                entry = json.loads(line)
            except ValueError:
                continue
            require_known_format(self._record, entry["format"], FORMAT)
            if ".." not in Path(entry["name"]).parts:
                yield Entry(entry["name"], entry["sha256"])


def require_folder(path: Path) -> None:
    """Refuse a path at which no folder can be made, because it or one of its parents is a file."""
    for place in (path, *path.parents):
        if os.path.lexists(place) and not place.is_dir():
            raise InputError(f"{place} is a file, where thinwire needs a folder. Move it, or name another folder")


def make_lock(folder: Path, job: str) -> BaseFileLock:
    """Return a lock for one kind of job. The operating system holds it, so it ends with its process."""
    with writing(folder):
        (folder / PRIVATE).mkdir(parents=True, exist_ok=True)
    return FileLock(folder / PRIVATE / f"{job}.lock")


def _entry(name: str, content: Path) -> Entry:
    changes = name in OPENINGS or name.startswith(f"{CHECKPOINTS}/")
    return Entry(name, None if changes else sha256_of(content))


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
