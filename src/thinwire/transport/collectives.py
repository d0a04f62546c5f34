"""Gather, reduce and broadcast, for set-up and evaluation. Every process must make each call, so each is a barrier."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from typing import Any

from torch import Tensor

from thinwire.errors import InputError, RunError, ThinwireError
from thinwire.memory import memory_limit
from thinwire.transport.base import Label, Transport
from thinwire.transport.placement import Placement
from thinwire.transport.tensors import Tensors, pack, unpack


class Collectives:
    """Everything travels as raw bytes, JSON or safetensors, so that nothing is ever unpickled."""

    def __init__(self, transport: Transport | None = None) -> None:
        self.transport = transport or Transport()
        self.rank, self.size = self.transport.rank, self.transport.size
        self.leads = self.rank == 0
        """Rank 0 is the server, and writes the results."""
        self._calls = count()

    def place(self, agents: int) -> Placement:
        return Placement(agents, self.rank, self.size)

    def reduce(self, tensor: Tensor, operation: str = "sum") -> Tensor:
        return self.transport.all_reduce(tensor, operation)

    def collect(self, data: bytes) -> list[bytes]:
        """Every process's bytes at rank 0, and nothing elsewhere."""
        label = Label("collect", next(self._calls))
        if self.leads:
            return [data, *deliver(self.transport, label, {}, range(1, self.size)).values()]
        deliver(self.transport, label, {0: data}, [])
        return []

    def broadcast(self, data: bytes, source: int = 0) -> bytes:
        label = Label("broadcast", next(self._calls))
        if self.rank != source:
            return deliver(self.transport, label, {}, [source])[source]
        deliver(self.transport, label, {rank: data for rank in range(self.size) if rank != source}, [])
        return data

    def broadcast_tensors(self, tensors: Tensors, source: int = 0) -> Tensors:
        if self.size == 1:
            return tensors
        return unpack(self.broadcast(pack(tensors) if self.rank == source else b"", source))

    def gather(self, value: Any, error: Exception | None = None) -> list[Any]:
        """Every process's JSON value, in rank order. If one reports an error instead, all raise it."""
        if self.size == 1:
            return [value]
        report = {"value": value, "error": error and str(error), "input": isinstance(error, InputError)}
        reports = json.loads(self.broadcast(b"[" + b",".join(self.collect(json.dumps(report).encode())) + b"]"))
        for rank, report in enumerate(reports):
            if report["error"] is not None and error is None:
                shared = (InputError if report["input"] else RunError)(f"rank {rank}: {report['error']}")
                shared.known_to_all = True
                raise shared
        return [report["value"] for report in reports]

    @contextmanager
    def barrier(self) -> Iterator[None]:
        """All meet at the end of the block, where one's error becomes everyone's. Inside, they may only `gather`."""
        try:
            yield
        except ThinwireError as error:
            if not error.known_to_all:
                error.known_to_all = True
                self.gather(None, error)
            raise
        self.gather(None)


class OneAgent(Collectives):
    """A process that holds one of the agents, and asks nothing of those that hold the others."""

    def __init__(self, agent: int) -> None:
        super().__init__()
        self._agent = agent

    def place(self, agents: int) -> Placement:
        return Placement(agents, self._agent, agents)


def deliver(
    transport: Transport, label: Label, outgoing: Mapping[int, bytes], sources: Iterable[int]
) -> dict[int, bytes]:
    """Exchange frames whose only bound is the memory."""
    return transport.post(label, outgoing, dict.fromkeys(sources, _LONGEST), exact=False)()


_LONGEST = memory_limit()
