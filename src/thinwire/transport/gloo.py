"""Frames between the processes of a cluster, over `torch.distributed`'s Gloo."""

import hashlib
import os
import re
import secrets
import struct
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from thinwire.errors import InputError, RunError, ThinwireError
from thinwire.transport.base import PROTOCOL, Arrival, Label, Transport
from thinwire.transport.launch import STORE_FILE

ROLL_CALL_SECONDS = 3.0
UNUSED_TAG = 2**30
HEADER = struct.Struct("<IQ")
"""A frame begins with the checksum of its stream's name, and its round."""
INTERFACE = "GLOO_SOCKET_IFNAME"
STORE_LOST = "rank 0, or the host that keeps the job's store, has died or cannot be reached"
RESUME = "Start every rank again from what was saved (--resume, or resume=True in thinwire.run), or raise `timeout`"
T = TypeVar("T")


class Gloo(Transport):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        with self._naming_the_store():
            name = _within(timeout + ROLL_CALL_SECONDS, lambda: self._meet(dist.PrefixStore("thinwire", store)))
            self._store = dist.PrefixStore(name, store)
            _within(timeout, self._require_interfaces)
        with self._naming_the_lost(f"Check that {INTERFACE} names, on each host, an interface that the others reach"):
            self._group: Any = _within(timeout + ROLL_CALL_SECONDS, self._open_group)

    def post(
        self, label: Label, outgoing: Mapping[int, bytes], expected: Mapping[int, int], exact: bool = True
    ) -> Arrival:
        if not exact:  # Gloo needs to know a length before the bytes come
            expected = self._announce(label, outgoing, expected)
        header = HEADER.pack(zlib.crc32(label.stream.encode()), label.round)
        tag, group = zlib.crc32(header) % UNUSED_TAG, self._group
        inbox = {rank: bytearray(HEADER.size + length) for rank, length in expected.items()}
        self.traffic += sum(map(len, outgoing.values()))
        with self._naming_the_lost():
            # A frame leaves only once its receiver has posted, so receives go first.
            works = [group.recv([_as_tensor(box)], rank, tag) for rank, box in inbox.items()]
            works += [
                group.send([_as_tensor(bytearray().join([header, data]))], rank, tag) for rank, data in outgoing.items()
            ]

        def wait() -> dict[int, bytes]:
            with self._naming_the_lost():
                for work in works:  # Gloo shows no progress, so the timeout must cover a whole frame
                    work.wait(timedelta(seconds=self.timeout))
            for rank in (rank for rank, box in inbox.items() if not box.startswith(header)):
                raise _lost(f"rank {rank} sent another frame where round {label.round} of {label.stream} was due")
            return {rank: bytes(memoryview(box)[HEADER.size :]) for rank, box in inbox.items()}

        return wait

    def all_reduce(self, tensor: Tensor, operation: str) -> Tensor:
        staged, options = tensor.to("cpu", copy=True).contiguous(), dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp(getattr(dist.ReduceOp, operation.upper()))
        options.timeout = timedelta(seconds=self.timeout)
        self.traffic += 2 * staged.nbytes * (self.size - 1) // self.size  # a ring all-reduce
        with self._naming_the_lost():
            self._group.allreduce([staged], options).wait()
        return staged.to(tensor.device)

    def _open_group(self) -> Any:
        """Call it on a thread of its own, whose scheduling Gloo's threads inherit."""
        # If they may interrupt us while we hold one of their locks, they spin on it for a whole time slice.
        with suppress(AttributeError, OSError):  # not on Linux, or not allowed
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        return dist.ProcessGroupGloo(self._store, self.rank, self.size, timedelta(seconds=self.timeout))

    def _announce(self, label: Label, outgoing: Mapping[int, bytes], bounds: Mapping[int, int]) -> dict[int, int]:
        ours = {rank: len(data).to_bytes(8, "little") for rank, data in outgoing.items()}
        theirs = self.post(label._replace(stream=f"{label.stream}/length"), ours, dict.fromkeys(bounds, 8))()
        lengths = {rank: int.from_bytes(data, "little") for rank, data in theirs.items()}
        for rank, length in lengths.items():
            if length > bounds[rank]:
                raise RunError(f"rank {rank} announced a frame of {length} bytes, above the limit of {bounds[rank]}")
        return lengths

    def _meet(self, store: dist.Store) -> str:
        """Wait for every rank, and agree on a fresh name: after a restart the store holds the old run's keys."""
        store.set(f"token/{self.rank}", f"{PROTOCOL} {secrets.token_hex(8)}")
        deadline = time.monotonic() + self.timeout
        while True:
            name = hashlib.sha256(b"".join(self._read(store, "token"))).hexdigest()
            store.set(f"agreed/{self.rank}", name)
            absent = [rank for rank, seen in enumerate(self._read(store, "agreed")) if seen != name.encode()]
            if not absent:
                self._require_one_protocol(store)
                return name
            if time.monotonic() > deadline:
                raise _lost(f"{_ranks(absent)} did not start within {self.timeout:g} s")
            time.sleep(0.05)

    def _require_one_protocol(self, store: dist.Store) -> None:
        for rank, token in enumerate(self._read(store, "token")):
            if token.partition(b" ")[0] != b"%d" % PROTOCOL:
                raise _known_to_all(InputError(f"rank {rank} runs another version of thinwire. Install one at all"))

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
            for rank in set(range(self.size)) - {self.rank}:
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
            return (
                f"all ranks are alive, but a link between them failed or took over {self.timeout:g} s for one message"
            )
        return f"{_ranks(silent)} died, or did not answer within {self.timeout:g} s"


def is_grouped() -> bool:
    """Whether the script has made a process group of its own."""
    return dist.is_available() and dist.is_initialized()


def connect(timeout: float, among: Sequence[int] | None = None) -> Transport:
    """To the processes that this one was started with, by `--processes`, `torchrun` or a script's own group.

    In a script's group, some ranks may connect `among` themselves, and are then numbered from 0.
    """
    grouped = is_grouped()
    size = dist.get_world_size() if grouped else int(os.environ.get("WORLD_SIZE", 1))
    ranks = among or range(size)
    if len(ranks) == 1:
        return Transport()
    if grouped:
        store = dist.distributed_c10d._get_default_store()
        store = dist.PrefixStore(f"among {among}", store) if among else store
        return Gloo(store, ranks.index(dist.get_rank()), len(ranks), timeout)
    return Gloo(*_store_from_environment(size, timeout), size, timeout)


def _store_from_environment(size: int, timeout: float) -> tuple[dist.Store, int]:
    try:
        rank = int(os.environ["RANK"])
        if STORE_FILE in os.environ:
            return dist.FileStore(os.environ[STORE_FILE], -1), rank
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    except KeyError as error:
        raise InputError(f"WORLD_SIZE is set but {error.args[0]} is not. Start the job with torchrun") from error
    serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        return _within(timeout, lambda: _tcp_store(host, port, size, serves, timeout)), rank
    except (RuntimeError, TimeoutError) as error:
        if serves:
            raise _lost(f"rank 0 could not listen on port {port} ({_words(error)})", "Choose another port") from error
        raise _lost(f"rank 0 did not start at {host}:{port} ({_words(error)})") from error


@cache  # a script may connect again, and rank 0 must go on serving the store between the two
def _tcp_store(host: str, port: int, size: int, serves: bool, timeout: float) -> dist.Store:
    return dist.TCPStore(
        host, port, size, serves, timedelta(seconds=timeout), wait_for_workers=False, multi_tenant=True
    )


def _as_tensor(buffer: bytearray) -> Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)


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
