"""A team of processes on `torch.distributed`, over Gloo."""

import hashlib
import os
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from thinwire.errors import InputError, RunError, ThinwireError
from thinwire.transport.collectives import Collectives
from thinwire.transport.launch import STORE_FILE

ROLL_CALL_SECONDS = 3.0
UNUSED_TAG = 2**30
INTERFACE = "GLOO_SOCKET_IFNAME"
STORE_LOST = "rank 0, or the host that keeps the job's store, has died or cannot be reached"
RESUME = "Start every rank again with --resume (resume=True in Python), or raise `timeout`"
T = TypeVar("T")


class Processes(Collectives):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        self._tags: dict[tuple[str, int], int] = {}
        with self._naming_the_store():
            name = _within(timeout + ROLL_CALL_SECONDS, lambda: self._meet(dist.PrefixStore("thinwire", store)))
            self._store = dist.PrefixStore(name, store)
            _within(timeout, self._require_interfaces)
        with self._naming_the_lost(f"Check that {INTERFACE} names, on each host, an interface that the others reach"):
            self._group: Any = _within(
                timeout + ROLL_CALL_SECONDS,
                lambda: dist.ProcessGroupGloo(self._store, rank, size, timedelta(seconds=timeout)),
            )

    def post(self, outgoing: dict[int, bytes], expected: dict[int, int]) -> Callable[[], dict[int, bytes]]:
        inbox = {rank: torch.zeros(length, dtype=torch.uint8) for rank, length in expected.items()}
        outbox = {rank: torch.frombuffer(bytearray(data), dtype=torch.uint8) for rank, data in outgoing.items() if data}
        self.traffic += sum(map(len, outgoing.values()))
        with self._naming_the_lost():
            # A message leaves only once its receiver has posted, so receives go first.
            works = [self._group.recv([box], rank, self._tag("in", rank)) for rank, box in inbox.items() if len(box)]
            works += [self._group.send([box], rank, self._tag("out", rank)) for rank, box in outbox.items()]

        def wait() -> dict[int, bytes]:
            with self._naming_the_lost():
                for work in works:
                    work.wait(timedelta(seconds=self.timeout))
            return {rank: box.numpy().tobytes() for rank, box in inbox.items()}

        return wait

    def reduce(self, tensor: Tensor, operation: str = "sum") -> Tensor:
        staged, options = tensor.to("cpu", copy=True).contiguous(), dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp(getattr(dist.ReduceOp, operation.upper()))
        options.timeout = timedelta(seconds=self.timeout)
        self.traffic += 2 * staged.nbytes * (self.size - 1) // self.size  # a ring all-reduce
        with self._naming_the_lost():
            self._group.allreduce([staged], options).wait()
        return staged.to(tensor.device)

    def _tag(self, direction: str, rank: int) -> int:
        """Messages between two processes are numbered, as several can be under way at once."""
        tag = self._tags[direction, rank] = (self._tags.get((direction, rank), 0) + 1) % UNUSED_TAG
        return tag

    def _meet(self, store: dist.Store) -> str:
        """Wait for every rank, and agree on a fresh name: after a restart the store holds the old run's keys."""
        store.set(f"token/{self.rank}", secrets.token_hex(8))
        deadline = time.monotonic() + self.timeout
        while True:
            name = hashlib.sha256(b"".join(self._read(store, "token"))).hexdigest()
            store.set(f"agreed/{self.rank}", name)
            absent = [rank for rank, seen in enumerate(self._read(store, "agreed")) if seen != name.encode()]
            if not absent:
                return name
            if time.monotonic() > deadline:
                raise _lost(f"{_ranks(absent)} did not start within {self.timeout:g} s")
            time.sleep(0.05)

    def _require_interfaces(self) -> None:
        """A rank that cannot open its interface tells the others, who would else wait for it in vain."""
        fault = ""
        try:
            dist.ProcessGroupGloo(
                dist.PrefixStore(f"alone/{self.rank}", self._store), 0, 1, timedelta(seconds=self.timeout)
            )
        except RuntimeError as error:
            fault = f"{_words(error)}. Set {INTERFACE} there to one of: {', '.join(psutil.net_if_addrs())}"
        self._store.set(f"interface/{self.rank}", fault or "open")
        for rank in range(self.size):
            if (answer := self._store.get(f"interface/{rank}").decode()) != "open":
                time.sleep(ROLL_CALL_SECONDS / 3)  # the store may live in this process, and others are still reading
                raise _known_to_all(InputError(f"rank {rank} cannot open its network interface: {answer}"))

    def _read(self, store: dist.Store, topic: str) -> list[bytes]:
        keys = (f"{topic}/{rank}" for rank in range(self.size))
        return [store.get(key) if store.check([key]) else b"" for key in keys]

    @contextmanager
    def _naming_the_store(self) -> Iterator[None]:
        try:
            yield
        except ThinwireError:
            raise
        except (RuntimeError, TimeoutError) as error:
            raise _lost(f"{STORE_LOST} ({_words(error)})") from error

    @contextmanager
    def _naming_the_lost(self, remedy: str = RESUME) -> Iterator[None]:
        """Gloo's errors name an address, or a peer that was itself only waiting. A roll call finds the silent rank."""
        try:
            yield
        except (RuntimeError, TimeoutError) as error:
            for rank in self.others:
                with suppress(RuntimeError, AttributeError):
                    # A timeout closes all our connections, which brings every waiting peer to the roll call too.
                    self._group.recv([torch.zeros(1)], rank, UNUSED_TAG).wait(timedelta(milliseconds=1))
            try:
                cause = _within(3 * ROLL_CALL_SECONDS, self._roll_call)
            except (RuntimeError, TimeoutError):
                cause = STORE_LOST
            raise _lost(f"{cause} (Gloo: {_words(error)})", remedy) from error

    def _roll_call(self) -> str:
        self._store.set(f"alive/{self.rank}", "yes")
        time.sleep(ROLL_CALL_SECONDS)
        silent = [rank for rank, answer in enumerate(self._read(self._store, "alive")) if not answer]
        time.sleep(ROLL_CALL_SECONDS / 3)  # the store may live in this process, and others are still reading
        if not silent:
            return f"all ranks are alive, but a link between them failed or took over {self.timeout:g} s"
        return f"{_ranks(silent)} died, or did not answer within {self.timeout:g} s"


_joined: Processes | None = None


def join(timeout: float) -> Collectives:
    """The team that this process was started in, by `--processes`, `torchrun` or a script's own process group."""
    global _joined
    grouped = dist.is_available() and dist.is_initialized()
    size = dist.get_world_size() if grouped else int(os.environ.get("WORLD_SIZE", 1))
    if size == 1:
        return Collectives()
    if _joined is None:
        if grouped:
            store, rank = dist.distributed_c10d._get_default_store(), dist.get_rank()
        else:
            store, rank = _store_from_environment(size, timeout)
        _joined = Processes(store, rank, size, timeout)
    _joined.timeout = timeout
    return _joined


def _store_from_environment(size: int, timeout: float) -> tuple[dist.Store, int]:
    try:
        rank = int(os.environ["RANK"])
        if STORE_FILE in os.environ:
            return dist.FileStore(os.environ[STORE_FILE], -1), rank
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    except KeyError as error:
        raise InputError(f"WORLD_SIZE is set but {error.args[0]} is not. Start the job with torchrun") from error
    serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    patience = timedelta(seconds=timeout)
    try:
        return _within(timeout, lambda: dist.TCPStore(host, port, size, serves, patience, wait_for_workers=False)), rank
    except (RuntimeError, TimeoutError) as error:
        if serves:
            raise _lost(f"rank 0 could not listen on port {port} ({_words(error)})", "Choose another port") from error
        raise _lost(f"rank 0 did not start at {host}:{port} ({_words(error)})") from error


def _within(seconds: float, work: Callable[[], T]) -> T:
    """The result of `work`, or a `TimeoutError`. Behind a cut link, PyTorch's store ignores its own timeout."""
    result = Future[T]()

    def attempt() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()  # an executor would wait for it at the exit
    return result.result(seconds)


def _words(error: Exception) -> str:
    """PyTorch's message, without the place in its source and the advice that follows."""
    first_line = str(error).strip().partition("\n")[0]
    return re.sub(r"^\[.*?:\d+\]\s*|\. This is typically.*", "", first_line).rstrip(". ") or "no answer"


def _ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def _lost(cause: str, remedy: str = RESUME) -> ThinwireError:
    return _known_to_all(RunError(f"{cause}. {remedy}"))  # nobody can be told any more


def _known_to_all(error: ThinwireError) -> ThinwireError:
    error.known_to_all = True
    return error
