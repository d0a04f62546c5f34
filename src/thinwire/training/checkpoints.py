"""Saves a run's snapshots and finds the one to resume from. `store/checkpoints.py` has the files themselves.

A checkpoint is kept by agent. So a run can resume on another number of processes, and on hosts that share no disk.
"""

import json
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from thinwire.errors import InputError
from thinwire.exchange.changing import OWNERS
from thinwire.store.checkpoints import (
    JOURNAL_NAME,
    Contents,
    DamagedError,
    Journal,
    Origin,
    Piece,
    pieces_in,
    read_newest_piece,
    read_piece,
    read_rows,
    write_piece,
)
from thinwire.training.state import Flat, scope
from thinwire.transport.base import Label
from thinwire.transport.collectives import Collectives, deliver
from thinwire.transport.placement import Placement
from thinwire.transport.tensors import Tensors, pack, raw_bytes, unpack

log = logging.getLogger("thinwire")

VALUES = ""
"""Among tensors on their way to another process, the name of the bytes of the JSON values."""


class Delivery(NamedTuple):
    """Some agents' share of one piece, which one process reads and another, or the same, needs."""

    piece: Piece
    agents: range
    reader: int
    receiver: int


class Checkpoints:
    """The checkpoints of one run, of which the two newest are kept. Every process makes each call."""

    def __init__(self, folder: Path, agents: int, origin: Origin, ranks: Collectives) -> None:
        self.folder = folder
        self._agents = agents
        self._origin = origin
        self._ranks = ranks
        self._newest_step = -1
        self._newest_journal_step = 0
        """Names the journal that the newest checkpoint needs."""
        self._journal = Journal(folder, self._our_piece(0))

    def save(self, snapshot: Flat, keep_all: bool = False) -> None:
        """Write a checkpoint. Then remove those before the last one, unless told to `keep_all`."""
        step = snapshot["step"]
        tensors = {name: value for name, value in snapshot.items() if isinstance(value, Tensor)}
        values = {name: value for name, value in snapshot.items() if name not in tensors and name != "rows"}
        with self._ranks.barrier():
            self._require_rows_by_agent(tensors)
            values["journal"] = self._journal.extend(snapshot["rows"])
            write_piece(self.folder, self._our_piece(step), Contents(self._origin, values, tensors))
        if not keep_all:  # every process has written its piece by now
            self._remove_old_files()
        self._newest_step = step
        self._newest_journal_step = self._journal.step

    def load(self, last_step: float = math.inf) -> Flat | None:
        """Return the local agents' share of the newest checkpoint up to `last_step` that is complete and undamaged."""
        seen_by_rank = [{Piece(*piece) for piece in seen} for seen in self._ranks.gather(pieces_in(self.folder))]
        found = {(piece.step, piece.processes) for seen in seen_by_rank for piece in seen if piece.step <= last_step}
        for step, processes in sorted(found, reverse=True):
            try:
                snapshot = self._assemble([Piece(step, rank, processes) for rank in range(processes)], seen_by_rank)
            except DamagedError as error:
                log.warning("passing over the checkpoint of step %d in %s: %s", step, self.folder, error)
                continue
            mark = snapshot.pop("journal")
            self._newest_step = step
            self._newest_journal_step = mark["step"] if mark else 0
            self._journal = Journal(self.folder, self._our_piece(step))
            return snapshot
        if len({step for step, _ in found}) > 1:  # a single one may be the first, cut short by a crash
            raise InputError(
                f"no checkpoint in {self.folder} is whole. Bring in every host's files, or remove it to start over"
            )
        return None

    def _our_piece(self, step: int) -> Piece:
        return Piece(step, self._ranks.rank, self._ranks.size)

    def _agents_in(self, piece: Piece) -> range:
        return Placement(self._agents, piece.rank, piece.processes).local

    def _require_rows_by_agent(self, tensors: Tensors) -> None:
        local = self._ranks.place(self._agents).local
        for name, tensor in tensors.items():
            if scope(name, tensor) == "agent" and len(tensor) != len(local):
                raise InputError(f"{name} is a matrix without a row per agent, so it cannot be saved. Flatten it")

    def _remove_old_files(self) -> None:
        old = [piece.name for piece in pieces_in(self.folder) if piece.step < self._newest_step]
        journals = pieces_in(self.folder, JOURNAL_NAME)
        old += [piece.journal_name for piece in journals if piece.step < self._newest_journal_step]
        for name in old:
            (self.folder / name).unlink(missing_ok=True)

    def _assemble(self, pieces: list[Piece], seen_by_rank: list[set[Piece]]) -> Flat:
        """Give each process its agents' share of one checkpoint. If that is damaged, all raise the error."""
        for piece in pieces:
            if not any(piece in seen for seen in seen_by_rank):
                raise DamagedError(f"{piece.name} is missing")
        deliveries = list(self._plan_deliveries(pieces, seen_by_rank))
        files = self._read_ours({each.piece for each in deliveries if each.reader == self._ranks.rank})
        shares = list(self._exchange(deliveries, files))
        snapshot = json.loads(raw_bytes(shares[0].pop(VALUES)).tobytes())
        for name, tensor in shares[0].items():
            snapshot[name] = tensor if scope(name, tensor) == "shared" else torch.cat([each[name] for each in shares])
        return snapshot

    def _plan_deliveries(self, pieces: list[Piece], seen_by_rank: list[set[Piece]]) -> Iterator[Delivery]:
        """Yield who reads what for whom. A process reads for itself wherever it can see the file."""
        placement = self._ranks.place(self._agents)
        for receiver in range(self._ranks.size):
            needed = placement.block(receiver)
            for piece in pieces:
                held = self._agents_in(piece)
                if agents := range(max(needed.start, held.start), min(needed.stop, held.stop)):
                    readers = [rank for rank, seen in enumerate(seen_by_rank) if piece in seen]
                    yield Delivery(piece, agents, receiver if receiver in readers else readers[0], receiver)

    def _read_ours(self, pieces: set[Piece]) -> dict[Piece, Tensors]:
        """Read these pieces, and tell the other processes whether they were whole."""
        files = {}
        fault = None
        with self._ranks.barrier():
            try:
                files = {piece: self._read(piece) for piece in pieces}
            except DamagedError as error:
                fault = str(error)
        if faults := list(filter(None, self._ranks.gather(fault))):
            raise DamagedError(faults[0])
        return files

    def _read(self, piece: Piece) -> Tensors:
        _, values, tensors = read_piece(self.folder, piece)
        values["rows"] = read_rows(self.folder, piece, values)
        return tensors | {VALUES: torch.frombuffer(bytearray(json.dumps(values).encode()), dtype=torch.uint8)}

    def _exchange(self, deliveries: list[Delivery], files: dict[Piece, Tensors]) -> Iterator[Tensors]:
        """Send what we have read to those who need it, and yield our own shares in the order of their agents."""
        rank = self._ranks.rank
        transport = self._ranks.transport
        for number, (piece, agents, reader, receiver) in enumerate(deliveries):
            label = Label("checkpoint", number)
            if reader == rank:
                share = _share_of(files[piece], self._agents_in(piece), agents)
                if receiver == rank:
                    yield share
                else:
                    deliver(transport, label, {receiver: pack(share)}, [])
            elif receiver == rank:
                yield unpack(deliver(transport, label, {}, [reader])[reader])


def saved_origins(folder: Path, ranks: Collectives) -> list[tuple[str, Origin]]:
    """Return each run below `folder` with its origin, once for every process that sees it. The oldest comes first."""
    found = []
    with ranks.barrier():
        for run in sorted(path for path in folder.glob("*") if path.is_dir()):
            if contents := read_newest_piece(run):
                found.append((contents.values["step"], run.name, contents.origin))
    everyones = sorted((entry for entries in ranks.gather(found) for entry in entries), key=lambda entry: entry[0])
    return [(name, Origin(*origin)) for _, name, origin in everyones]


def _share_of(tensors: Tensors, held: range, wanted: range) -> Tensors:
    """Return what the `wanted` agents need of a piece that has the agents `held`."""
    owners = tensors.get(OWNERS, torch.zeros(0))
    rows = {
        "agent": slice(wanted.start - held.start, wanted.stop - held.start),
        "link": (owners >= wanted.start) & (owners < wanted.stop),
        "shared": ...,
    }
    return {name: tensor[rows[scope(name, tensor)]] for name, tensor in tensors.items()}  # type: ignore[index]
