"""The files of a run's checkpoints. `training/checkpoints.py` decides which to write, keep and load.

A checkpoint has a *piece* for each process: a safetensors file with the rows of that process's agents. Its header
holds the rest as JSON, and a checksum. The run's metrics are in a *journal* beside it, which is only added to. So
saving costs the same late in a run as early.
"""

import json
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from safetensors import SafetensorError
from torch import Tensor

from thinwire.store.migrations.headers import upgrade_checkpoint_values
from thinwire.store.reading import require_known_format
from thinwire.store.tensor_files import load_tensors, save_tensors
from thinwire.transport.tensors import raw_bytes
from thinwire.writing import append, replacing

FORMAT = 3
PIECE_NAME = re.compile(r"step-(\d+)\.part-(\d+)-of-(\d+)\.safetensors")
JOURNAL_NAME = re.compile(r"metrics-(\d+)\.part-(\d+)-of-(\d+)\.jsonl")


class DamagedError(Exception):
    """A checkpoint's file cannot be trusted. An earlier checkpoint may still serve."""


class Piece(NamedTuple):
    """Names the file that process `rank` of `processes` wrote at `step`."""

    step: int
    rank: int
    processes: int

    @property
    def name(self) -> str:
        return f"step-{self.step:09}.part-{self.rank}-of-{self.processes}.safetensors"

    @property
    def journal_name(self) -> str:
        """The journal that this process begins if it resumes at this step. Earlier checkpoints keep their own."""
        return f"metrics-{self.step:09}.part-{self.rank}-of-{self.processes}.jsonl"


class Origin(NamedTuple):
    """What a run was started with."""

    settings: dict[str, Any]
    """As they were given."""
    automatic: dict[str, Any] | None
    """The values that the automatic ones took. Format 1 did not record them."""


class JournalMark(TypedDict):
    """Says which journal belongs to a piece, and how much of it."""

    step: int
    length: int
    checksum: int


class Contents(NamedTuple):
    """What a piece holds."""

    origin: Origin
    values: dict[str, Any]
    """Those entries of `Run.snapshot` that are no tensors, with a `JournalMark` as "journal" in place of the rows."""
    tensors: dict[str, Tensor]


class Journal:
    """Writes a line of JSON for each row of metrics. `start` is the step at which the run began or resumed."""

    def __init__(self, folder: Path, start: Piece) -> None:
        self.step = start.step
        self._path = folder / start.journal_name
        self._rows = 0
        self._length = 0
        self._checksum = 0

    def extend(self, rows: Sequence[dict[str, Any]]) -> JournalMark:
        """Write those of `rows` that are new, and return the mark by which all of them can be read back."""
        data = "".join(json.dumps(row) + "\n" for row in rows[self._rows :]).encode()
        if self._length:
            append(self._path, data)
        else:
            with replacing(self._path) as partial:
                partial.write_bytes(data)
        self._rows = len(rows)
        self._length += len(data)
        self._checksum = zlib.crc32(data, self._checksum)
        return JournalMark(step=self.step, length=self._length, checksum=self._checksum)


def pieces_in(folder: Path, pattern: re.Pattern[str] = PIECE_NAME) -> list[Piece]:
    """Return the pieces whose files, or with `JOURNAL_NAME` whose journals, are in a run's folder. Newest first."""
    matches = (pattern.fullmatch(path.name) for path in folder.glob("*"))
    return sorted((Piece(*map(int, match.groups())) for match in matches if match), reverse=True)


def write_piece(folder: Path, piece: Piece, contents: Contents) -> None:
    entries = {"format": FORMAT, "values": contents.values, **contents.origin._asdict()}
    header = {key: json.dumps(value) for key, value in entries.items()}
    header["checksum"] = _checksum(contents.tensors, header)
    with replacing(folder / piece.name) as partial:
        save_tensors(partial, contents.tensors, header)


def read_piece(folder: Path, piece: Piece) -> Contents:
    path = folder / piece.name
    try:
        tensors, header = load_tensors(path)
    except (OSError, SafetensorError) as error:
        raise DamagedError(f"{path.name} is damaged ({error})") from error
    if header.pop("checksum", None) != _checksum(tensors, header):
        raise DamagedError(f"{path.name} is damaged (its checksum is wrong)")
    require_known_format(path, int(header["format"]), FORMAT)
    origin = Origin(json.loads(header["settings"]), json.loads(header.get("automatic", "null")))
    return Contents(origin, upgrade_checkpoint_values(json.loads(header["values"])), tensors)


def read_newest_piece(folder: Path) -> Contents | None:
    """Return the contents of the newest undamaged piece in a run's folder, if there is one."""
    for piece in pieces_in(folder):
        try:
            return read_piece(folder, piece)
        except DamagedError:
            continue
    return None


def read_rows(folder: Path, piece: Piece, values: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the rows of metrics that belong to a piece with these `values`."""
    mark: JournalMark | None = values["journal"]
    if mark is None:  # format 1 has them in the header
        return values["rows"]
    name = piece._replace(step=mark["step"]).journal_name
    try:
        data = (folder / name).read_bytes()[: mark["length"]]
    except OSError as error:
        raise DamagedError(f"{name} is damaged ({error})") from error
    if zlib.crc32(data) != mark["checksum"]:
        raise DamagedError(f"{name} is damaged (its checksum is wrong)")
    return [json.loads(line) for line in data.splitlines()]


def _checksum(tensors: dict[str, Tensor], header: dict[str, str]) -> str:
    layout = {name: [str(tensor.dtype), *tensor.shape] for name, tensor in tensors.items()}
    checksum = zlib.crc32(json.dumps([header, layout], sort_keys=True).encode())
    for name in sorted(tensors):
        if tensors[name].numel():
            checksum = zlib.crc32(raw_bytes(tensors[name]), checksum)
    return f"{checksum:08x}"
