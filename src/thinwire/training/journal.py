"""The metrics beside a run's checkpoints. They are only added to, so saving costs the same late in a run as early."""

import json
import zlib
from collections.abc import Sequence
from pathlib import Path

from thinwire.folders.writing import append, replacing
from thinwire.training.evaluation import Metrics


class Journal:
    """A line of JSON for each row. A checkpoint says how much of the file is its own."""

    def __init__(self, path: Path) -> None:
        self._path, self._rows, self._length, self._checksum = path, 0, 0, 0

    def extend(self, rows: Sequence[Metrics]) -> dict[str, int]:
        """Write those of `rows` that are new. Returns what `read_journal` needs to get all of them back."""
        data = "".join(json.dumps(row) + "\n" for row in rows[self._rows :]).encode()
        if self._length:
            append(self._path, data)
        else:
            with replacing(self._path) as partial:
                partial.write_bytes(data)
        self._rows, self._length, self._checksum = len(rows), self._length + len(data), zlib.crc32(data, self._checksum)
        return {"length": self._length, "checksum": self._checksum}


def read_journal(path: Path, length: int, checksum: int) -> list[Metrics]:
    data = path.read_bytes()[:length]
    if zlib.crc32(data) != checksum:
        raise ValueError("its checksum is wrong")
    return list(map(json.loads, data.splitlines()))
