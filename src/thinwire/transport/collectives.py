"""The processes of a run. This class is a team of one; `processes.py` connects several."""

import json
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from thinwire.errors import InputError, RunError, ThinwireError
from thinwire.memory import memory_limit

SECONDS_BETWEEN_SIGNS_OF_LIFE = 0.25

Tensors = dict[str, Tensor]
Service = Callable[[Any, Tensor], Tensor]


class Collectives:
    """Everything between processes travels as raw bytes, JSON or safetensors, so that nothing is ever unpickled."""

    rank = 0
    size = 1
    traffic = 0
    """The payload bytes that this process has sent to others."""

    def post(self, outgoing: dict[int, bytes], expected: dict[int, int]) -> Callable[[], dict[int, bytes]]:
        """Start sending to some ranks and receiving known lengths from others. The result waits, and returns those."""
        return dict

    def reduce(self, tensor: Tensor, operation: str = "sum") -> Tensor:
        """The "sum" or "max" over the processes."""
        return tensor

    @property
    def leads(self) -> bool:
        """Rank 0 is the server, and writes the results."""
        return self.rank == 0

    @property
    def others(self) -> list[int]:
        return [rank for rank in range(self.size) if rank != self.rank]

    def block(self, agents: int, rank: int | None = None, size: int | None = None) -> range:
        """The agents that a process holds. Blocks differ in size by at most one."""
        if agents < self.size:
            raise InputError(f"{self.size} processes cannot share {agents} agents. Use at most one process per agent")
        rank = self.rank if rank is None else rank
        each, spare = divmod(agents, size or self.size)
        return range(rank * each + min(rank, spare), (rank + 1) * each + min(rank + 1, spare))

    def deliver(self, outgoing: dict[int, bytes], sources: Iterable[int]) -> dict[int, bytes]:
        """Exchange messages whose lengths the receivers do not know."""
        announced = {rank: len(data).to_bytes(8, "little") for rank, data in outgoing.items()}
        heard = self.post(announced, dict.fromkeys(sources, 8))()
        lengths = {rank: int.from_bytes(data, "little") for rank, data in heard.items()}
        for rank, length in lengths.items():
            if length > 2**20 and length > memory_limit():
                raise RunError(f"rank {rank} announced a message of {length} bytes, which cannot be right")
        return self.post(outgoing, lengths)()

    def collect(self, data: bytes) -> list[bytes]:
        """Every process's bytes at rank 0, and nothing elsewhere."""
        if self.leads:
            return [data, *self.deliver({}, self.others).values()]
        self.deliver({0: data}, [])
        return []

    def broadcast(self, data: bytes, source: int = 0) -> bytes:
        if self.rank != source:
            return self.deliver({}, [source])[source]
        self.deliver(dict.fromkeys(self.others, data), [])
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
    def sharing_errors(self) -> Iterator[None]:
        """Make one process's error everyone's. Inside, processes may talk through `gather` only."""
        try:
            yield
        except ThinwireError as error:
            if not error.known_to_all:
                error.known_to_all = True
                self.gather(None, error)
            raise
        self.gather(None)

    def lead(self, work: Callable[[Service], Tensors], serve: Service) -> Tensors:
        """Run `work(ask)` at rank 0 alone and give everyone its result.

        `ask(request, tensor)` is the sum of every process's `serve(request, tensor)`. Iterative solvers run this way,
        as copies of one on different hardware might disagree on when to stop.
        """
        if self.size == 1:
            return work(serve)

        def answer(request: Any, tensor: Tensor) -> Tensor:
            part = serve(request, self.broadcast_tensors({"": tensor})[""])
            return sum((unpack(data)[""] for data in self.collect(pack({"": part}))), torch.zeros((), dtype=part.dtype))

        result: Tensors = {}
        if self.leads:
            with self.barrier():
                result = work(lambda request, tensor: answer(self.gather(request)[0], tensor))
        else:
            while (request := self.gather(None)[0]) is not None:
                answer(request, torch.zeros(0))
        return self.broadcast_tensors(result)

    def wait_for_lead(self, work: Callable[[], object]) -> None:
        """Run `work` at rank 0 alone, however long it takes. The others wait, and share its error."""
        if self.size == 1:
            work()
        elif self.leads:
            with self.barrier(), ThreadPoolExecutor(1) as worker:
                task = worker.submit(work)
                while not wait([task], SECONDS_BETWEEN_SIGNS_OF_LIFE).done:
                    self.gather("busy")
                task.result()
        else:
            while self.gather(None)[0]:
                pass


def pack(tensors: Tensors) -> bytes:
    return safetensors.torch.save({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()})


def unpack(data: bytes) -> Tensors:
    try:
        return safetensors.torch.load(data)
    except safetensors.SafetensorError as error:
        raise RunError(f"a peer sent damaged tensors: {error}") from error


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
