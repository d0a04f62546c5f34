"""Checkpoints by agent, so that a run can resume on other processes, and on hosts that share no disk.

Each process writes one safetensors file with its agents' rows. The header holds JSON: the settings, and whatever in the
state is no tensor. The metrics are in a journal beside it; format 1 had them in the header. Since format 3
a site saves its links too.
"""

import json
import logging
import math
import re
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from thinwire.errors import InputError
from thinwire.exchange.changing import OWNERS
from thinwire.folders.writing import replacing
from thinwire.training.files import save_tensors
from thinwire.training.journal import Journal, read_journal
from thinwire.training.state import Flat, scope
from thinwire.transport.base import Label
from thinwire.transport.collectives import Collectives, deliver
from thinwire.transport.placement import Placement
from thinwire.transport.tensors import pack, raw_bytes, unpack

log = logging.getLogger("thinwire")

FORMAT = 3
PART = re.compile(r"step-(\d+)\.part-(\d+)-of-(\d+)\.safetensors")
JOURNAL = re.compile(r"metrics-(\d+)\.part-(\d+)-of-(\d+)\.jsonl")


class Part(NamedTuple):
    """The file that process `rank` of `processes` wrote at `step`."""

    step: int
    rank: int
    processes: int

    @property
    def name(self) -> str:
        return f"step-{self.step:09}.part-{self.rank}-of-{self.processes}.safetensors"

    def agents(self, total: int) -> range:
        return Placement(total, self.rank, self.processes).local

    @property
    def journal(self) -> str:
        """Each resume begins a journal of its own, named by its step, so that the earlier checkpoints stay whole."""
        return f"metrics-{self.step:09}.part-{self.rank}-of-{self.processes}.jsonl"


class Origin(NamedTuple):
    """What a run was started with: its settings as given, and the values that the automatic ones took."""

    settings: dict[str, Any]
    automatic: dict[str, Any] | None
    """None in format 1."""


class Checkpoints:
    """Those of one run. The two newest are kept."""

    def __init__(self, folder: Path, agents: int, origin: Origin, team: Collectives) -> None:
        self._folder, self._agents, self._origin, self._team = folder, agents, origin, team
        self._newest, self._newest_journal = -1, 0
        self._begin_journal(0)

    def save(self, snapshot: Flat, keep_all: bool = False) -> None:
        team, step = self._team, snapshot["step"]
        tensors = {name: value for name, value in snapshot.items() if isinstance(value, Tensor)}
        values = {name: value for name, value in snapshot.items() if name not in tensors and name != "rows"}
        with team.barrier():
            for name, tensor in tensors.items():
                if scope(name, tensor) == "agent" and len(tensor) != len(team.place(self._agents).local):
                    raise InputError(f"{name} is a matrix without a row per agent, so it cannot be saved. Flatten it")
            values["journal"] = {"step": self._resumed_at, **self._journal.extend(snapshot["rows"])}
            contents = {"format": FORMAT, "values": values, **self._origin._asdict()}
            header = {key: json.dumps(value) for key, value in contents.items()}
            with replacing(self._folder / Part(step, team.rank, team.size).name) as partial:
                save_tensors(partial, tensors, header | {"checksum": _checksum(tensors, header)})
        # Every process has written its part by now.
        old = [part.name for part in _parts(self._folder) if part.step < self._newest]
        old += [part.journal for part in _parts(self._folder, JOURNAL) if part.step < self._newest_journal]
        for name in () if keep_all else old:
            (self._folder / name).unlink(missing_ok=True)
        self._newest, self._newest_journal = step, self._resumed_at

    def load(self, last_step: float = math.inf) -> Flat | None:
        """The local agents' share of the newest checkpoint that is complete and undamaged."""
        seen = [{Part(*part) for part in parts} for parts in self._team.gather(_parts(self._folder))]
        found = {(part.step, part.processes) for parts in seen for part in parts if part.step <= last_step}
        candidates = sorted(found, reverse=True)
        for step, processes in candidates:
            snapshot, fault = self._assemble([Part(step, rank, processes) for rank in range(processes)], seen)
            if not fault:
                self._newest, self._newest_journal = step, snapshot.pop("journal", {"step": 0})["step"]
                self._begin_journal(step)
                return snapshot
            log.warning("passing over the checkpoint of step %d in %s: %s", step, self._folder, fault)
        if len({step for step, _ in candidates}) > 1:
            raise InputError(
                f"no checkpoint in {self._folder} is whole. Bring in every host's files, or remove it to start over"
            )
        return None

    def _begin_journal(self, step: int) -> None:
        self._resumed_at = step
        self._journal = Journal(self._folder / Part(step, self._team.rank, self._team.size).journal)

    def _assemble(self, parts: list[Part], seen: list[set[Part]]) -> tuple[Flat, str | None]:
        team = self._team
        for part in parts:
            if not any(part in visible for visible in seen):
                return {}, f"{part.name} is missing"
        # Each entry is a piece of a file: who needs it, who reads it, and its agents.
        plan = []
        for rank in range(team.size):
            for part in parts:
                needed, held = team.place(self._agents).block(rank), part.agents(self._agents)
                if agents := range(max(needed.start, held.start), min(needed.stop, held.stop)):
                    reader = rank if part in seen[rank] else next(r for r in range(team.size) if part in seen[r])
                    plan.append((rank, reader, part, agents))
        files, fault = {}, None
        with team.barrier():
            try:
                files = {part: _contents(self._folder, part) for part in {p for _, r, p, _ in plan if r == team.rank}}
            except DamagedError as error:
                fault = str(error)
        if fault := next(filter(None, team.gather(fault)), None):
            return {}, fault
        pieces = []
        for number, (rank, reader, part, agents) in enumerate(plan):
            label = Label("checkpoint", number)
            if reader == team.rank:
                piece = _share_of(files[part], part.agents(self._agents), agents)
                if rank == reader:
                    pieces.append(piece)
                else:
                    deliver(team.transport, label, {rank: pack(piece)}, [])
            elif rank == team.rank:
                pieces.append(unpack(deliver(team.transport, label, {}, [reader])[reader]))
        values = json.loads(raw_bytes(pieces[0].pop("")).tobytes())
        joined = {
            name: t if scope(name, t) == "shared" else torch.cat([p[name] for p in pieces])
            for name, t in pieces[0].items()
        }
        return values | joined, None


class DamagedError(Exception):
    pass


def saved_origins(folder: Path, team: Collectives) -> list[tuple[str, Origin]]:
    """For each run below `folder` and each process that sees it, what its newest undamaged file says. Oldest first."""
    found = []
    with team.barrier():
        for run in sorted(path for path in folder.glob("*") if path.is_dir()):
            for part in sorted(_parts(run), reverse=True):
                with suppress(DamagedError):
                    header = _read(run / part.name)[0]
                    found.append((part.step, run.name, [json.loads(header.get(key, "null")) for key in Origin._fields]))
                    break
    everyones = sorted((entry for entries in team.gather(found) for entry in entries), key=lambda entry: entry[0])
    return [(name, Origin(*origin)) for _, name, origin in everyones]


def newest_value(folder: Path, name: str) -> Any:
    """From a run's newest undamaged file, before there is a run to load it into."""
    for part in sorted(_parts(folder), reverse=True):
        with suppress(DamagedError):
            return json.loads(_read(folder / part.name)[0]["values"]).get(name)
    return None


def _parts(folder: Path, pattern: re.Pattern[str] = PART) -> list[Part]:
    matches = (pattern.fullmatch(path.name) for path in folder.glob("*"))
    return [Part(*map(int, match.groups())) for match in matches if match]


def _share_of(tensors: dict[str, Tensor], held: range, wanted: range) -> dict[str, Tensor]:
    """What the `wanted` agents need of a file that has the agents `held`."""
    owners = tensors.get(OWNERS, torch.zeros(0))
    rows = {
        "agent": slice(wanted.start - held.start, wanted.stop - held.start),
        "link": (owners >= wanted.start) & (owners < wanted.stop),
        "shared": ...,
    }
    return {name: tensor[rows[scope(name, tensor)]] for name, tensor in tensors.items()}  # type: ignore[index]


def _contents(folder: Path, part: Part) -> dict[str, Tensor]:
    """A part's tensors, with the bytes of its JSON values and metrics under the empty name."""
    header, tensors = _read(folder / part.name)
    values = json.loads(header["values"])
    if journal := values.get("journal"):
        name = part._replace(step=journal["step"]).journal
        try:
            values["rows"] = read_journal(folder / name, journal["length"], journal["checksum"])
        except (OSError, ValueError) as error:
            raise DamagedError(f"{name} is damaged ({error})") from error
    return tensors | {"": torch.frombuffer(bytearray(json.dumps(values).encode()), dtype=torch.uint8)}


def _read(path: Path) -> tuple[dict[str, str], dict[str, Tensor]]:
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise DamagedError(f"{path.name} is damaged ({error})") from error
    if header.pop("checksum", None) != _checksum(tensors, header):
        raise DamagedError(f"{path.name} is damaged (its checksum is wrong)")
    if int(header["format"]) > FORMAT:
        raise InputError(f"{path} has the checkpoint format {header['format']}, which needs a newer thinwire")
    return header, tensors


def _checksum(tensors: dict[str, Tensor], header: dict[str, str]) -> str:
    layout = {name: [str(tensor.dtype), *tensor.shape] for name, tensor in tensors.items()}
    checksum = zlib.crc32(json.dumps([header, layout], sort_keys=True).encode())
    for name in sorted(tensors):
        if tensors[name].numel():
            checksum = zlib.crc32(raw_bytes(tensors[name]), checksum)
    return f"{checksum:08x}"
