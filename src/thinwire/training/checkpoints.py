"""Checkpoints by agent, so that a run can resume on other processes, and on hosts that share no disk.

Each process writes one safetensors file with its agents' rows. The header holds JSON: the settings, the metrics so
far, and whatever in the state is no tensor.
"""

import json
import logging
import re
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from thinwire.errors import InputError
from thinwire.network.team import Team, pack, raw_bytes, unpack
from thinwire.training.files import save_tensors
from thinwire.training.state import Flat

log = logging.getLogger("thinwire")

FORMAT = 1
NAME = re.compile(r"step-(\d+)\.part-(\d+)-of-(\d+)\.safetensors")


class Part(NamedTuple):
    """The file that process `rank` of `processes` wrote at `step`."""

    step: int
    rank: int
    processes: int

    @property
    def name(self) -> str:
        return f"step-{self.step:09}.part-{self.rank}-of-{self.processes}.safetensors"


class Checkpoints:
    """Those of one run. The two newest are kept."""

    def __init__(self, folder: Path, agents: int, settings: dict[str, Any], team: Team) -> None:
        self._folder, self._agents, self._settings, self._team = folder, agents, settings, team
        self.newest = -1

    def save(self, snapshot: Flat) -> None:
        team, step = self._team, snapshot["step"]
        tensors = {name: value for name, value in snapshot.items() if isinstance(value, Tensor)}
        values = json.dumps({name: value for name, value in snapshot.items() if name not in tensors})
        header = {"format": str(FORMAT), "settings": json.dumps(self._settings), "values": values}
        header["checksum"] = _checksum(tensors, header)
        with team.sharing_errors():
            for name, tensor in tensors.items():
                if tensor.dim() > 1 and len(tensor) != len(team.block(self._agents)):
                    raise InputError(f"{name} is a matrix without a row per agent, so it cannot be saved. Flatten it")
            save_tensors(self._folder / Part(step, team.rank, team.size).name, tensors, header)
        for part in self._visible():  # every process has written its part by now
            if part.step < self.newest:
                (self._folder / part.name).unlink(missing_ok=True)
        self.newest = step

    def load(self) -> Flat | None:
        """The local agents' share of the newest checkpoint that is complete and undamaged."""
        seen = [{Part(*part) for part in parts} for parts in self._team.gather(self._visible())]
        candidates = sorted({(part.step, part.processes) for parts in seen for part in parts}, reverse=True)
        for step, processes in candidates:
            snapshot, fault = self._assemble([Part(step, rank, processes) for rank in range(processes)], seen)
            if not fault:
                self.newest = step
                return snapshot
            log.warning("passing over the checkpoint of step %d in %s: %s", step, self._folder, fault)
        if len({step for step, _ in candidates}) > 1:
            raise InputError(
                f"no checkpoint in {self._folder} is whole. Bring in every host's files, or remove it to start over"
            )
        return None

    def _assemble(self, parts: list[Part], seen: list[set[Part]]) -> tuple[Flat, str | None]:
        team = self._team
        for part in parts:
            if not any(part in visible for visible in seen):
                return {}, f"{part.name} is missing"
        # Each entry is a piece of a file: who needs it, who reads it, and its rows.
        plan = []
        for rank in range(team.size):
            for part in parts:
                needed, held = team.block(self._agents, rank), team.block(self._agents, part.rank, part.processes)
                rows = slice(max(needed.start, held.start) - held.start, min(needed.stop, held.stop) - held.start)
                if rows.start < rows.stop:
                    reader = rank if part in seen[rank] else next(r for r in range(team.size) if part in seen[r])
                    plan.append((rank, reader, part, rows))
        files, fault = {}, None
        with team.sharing_errors():
            try:
                files = {part: _read(self._folder / part.name) for part in {p for _, r, p, _ in plan if r == team.rank}}
            except DamagedError as error:
                fault = str(error)
        if fault := next(filter(None, team.gather(fault)), None):
            return {}, fault
        pieces = []
        for rank, reader, part, rows in plan:
            if reader == team.rank:
                piece = {name: tensor[rows] if tensor.dim() > 1 else tensor for name, tensor in files[part].items()}
                if rank == reader:
                    pieces.append(piece)
                else:
                    team.deliver({rank: pack(piece)}, [])
            elif rank == team.rank:
                pieces.append(unpack(team.deliver({}, [reader])[reader]))
        values = json.loads(raw_bytes(pieces[0].pop("")).tobytes())
        joined = {name: torch.cat([p[name] for p in pieces]) if t.dim() > 1 else t for name, t in pieces[0].items()}
        return values | joined, None

    def _visible(self) -> list[Part]:
        matches = (NAME.fullmatch(path.name) for path in self._folder.glob("step-*"))
        return [Part(*map(int, match.groups())) for match in matches if match]


class DamagedError(Exception):
    pass


def saved_settings(folder: Path) -> dict[str, Any] | None:
    """The settings in a checkpoint below `folder`, if one can be read."""
    for path in sorted(folder.glob("*/step-*.safetensors")):
        with suppress(DamagedError):
            _read(path)
            with safe_open(path, "pt") as file:
                return json.loads(file.metadata()["settings"])
    return None


def _read(path: Path) -> dict[str, Tensor]:
    """A file's tensors, with the bytes of its JSON values under the empty name."""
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
    return tensors | {"": torch.frombuffer(bytearray(header["values"].encode()), dtype=torch.uint8)}


def _checksum(tensors: dict[str, Tensor], header: dict[str, str]) -> str:
    layout = {name: [str(tensor.dtype), *tensor.shape] for name, tensor in tensors.items()}
    checksum = zlib.crc32(json.dumps([header, layout], sort_keys=True).encode())
    for name in sorted(tensors):
        if tensors[name].numel():
            checksum = zlib.crc32(raw_bytes(tensors[name]), checksum)
    return f"{checksum:08x}"
