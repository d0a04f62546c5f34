"""Gather, reduce and broadcast, for set-up and evaluation.

Every process must make the same calls in the same order, as a frame is labelled only by the number of its call.
"""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

from torch import Tensor

from thinwire.errors import InputError, RunError, ThinwireError
from thinwire.memory import memory_limit
from thinwire.transport.base import Label, Transport
from thinwire.transport.placement import Placement
from thinwire.transport.tensors import Tensors, pack, unpack

log = logging.getLogger("thinwire")

_LONGEST_FRAME = memory_limit()
CAUSE_IS_WITHHELD = "it has stopped. Its own output says why"


class Collectives:
    """The operations in which all processes of a transport take part. Without one, this process is alone.

    Everything travels as raw bytes, JSON or safetensors, so that nothing is ever unpickled.
    """

    def __init__(self, transport: Transport | None = None) -> None:
        self.transport = transport or Transport()
        self.rank = self.transport.rank
        self.size = self.transport.size
        self.leads = self.rank == 0
        """Whether this is rank 0, which is the server and writes the results."""
        self.withholds_causes = False
        """Whether the words of an error stay in their process. Under privacy they must, as they may quote a row."""
        self._calls = count()

    def place(self, agents: int) -> Placement:
        """Deal this many agents out to the processes."""
        return Placement(agents, self.rank, self.size)

    def reduce(self, tensor: Tensor, operation: str = "sum") -> Tensor:
        """Return the "sum" or the "max" of the processes' tensors, at every process."""
        return self.transport.all_reduce(tensor, operation)

    def collect(self, data: bytes) -> list[bytes]:
        """Return every process's bytes at rank 0, in rank order, and an empty list at the others."""
        label = Label("collect", next(self._calls))
        if self.leads:
            received = deliver(self.transport, label, outgoing={}, sources=range(1, self.size))
            return [data, *received.values()]
        deliver(self.transport, label, outgoing={0: data}, sources=[])
        return []

    def scatter(self, pieces: Sequence[bytes]) -> bytes:
        """Return, at each process, its own of rank 0's pieces. What the others pass is ignored."""
        label = Label("scatter", next(self._calls))
        if not self.leads:
            return deliver(self.transport, label, outgoing={}, sources=[0])[0]
        to_others = {rank: pieces[rank] for rank in range(1, self.size)}
        deliver(self.transport, label, outgoing=to_others, sources=[])
        return pieces[0]

    def broadcast(self, data: bytes, source: int = 0) -> bytes:
        """Return the bytes of the rank `source` at every process. What the others pass is ignored."""
        label = Label("broadcast", next(self._calls))
        if self.rank != source:
            return deliver(self.transport, label, outgoing={}, sources=[source])[source]
        to_others = {rank: data for rank in range(self.size) if rank != source}
        deliver(self.transport, label, outgoing=to_others, sources=[])
        return data

    def broadcast_tensors(self, tensors: Tensors, source: int = 0) -> Tensors:
        """Return the tensors of the rank `source` at every process. With several processes they come on the CPU."""
        if self.size == 1:
            return tensors
        data = pack(tensors) if self.rank == source else b""
        return unpack(self.broadcast(data, source))

    def gather(self, value: Any, error: Exception | None = None) -> list[Any]:
        """Return every process's JSON value, in rank order, at every process.

        A process that has failed passes its `error`, and goes on to raise that itself. The others raise it from here.
        """
        if self.size == 1:
            return [value]
        own_report = {"value": value, "error": error and self._words_of(error), "input": isinstance(error, InputError)}
        collected = self.collect(json.dumps(own_report).encode())
        as_json_list = b"[" + b",".join(collected) + b"]"
        reports = json.loads(self.broadcast(as_json_list))
        if error is None:
            _raise_first_error(reports)
        return [report["value"] for report in reports]

    @contextmanager
    def barrier(self) -> Iterator[None]:
        """Make all processes meet at the end of the block, where one's error becomes everyone's.

        Inside the block, use no collective but `gather`. A process that fails leaves early and reports it in a
        `gather`, which must be matched by whichever call the others make next.
        """
        try:
            yield
        except ThinwireError as error:
            if not error.known_to_all:
                error.known_to_all = True
                self.gather(None, error)
            raise
        self.gather(None)

    def _words_of(self, error: Exception) -> str:
        if not self.withholds_causes:
            return str(error)
        if not self.leads:  # the command line leaves it to rank 0 to print an error that all have heard of
            log.error("rank %d: %s", self.rank, error)
        return CAUSE_IS_WITHHELD


class OneAgent(Collectives):
    """The collectives of a process that holds one of the agents, and asks nothing of those that hold the others."""

    def __init__(self, agent: int) -> None:
        super().__init__()
        self._agent = agent

    def place(self, agents: int) -> Placement:
        return Placement(agents, rank=self._agent, processes=agents)


def deliver(
    transport: Transport, label: Label, outgoing: Mapping[int, bytes], sources: Iterable[int]
) -> dict[int, bytes]:
    """Send the outgoing frames, and wait for one from each source, which may be as long as memory allows."""
    bounds = dict.fromkeys(sources, _LONGEST_FRAME)
    wait = transport.post(label, outgoing, bounds, exact=False)
    return wait()


def _raise_first_error(reports: list[dict[str, Any]]) -> None:
    """Raise the error of the lowest rank that reported one, if any did."""
    for rank, report in enumerate(reports):
        if report["error"] is not None:
            kind = InputError if report["input"] else RunError
            error = kind(f"rank {rank}: {report['error']}")
            error.known_to_all = True
            raise error
