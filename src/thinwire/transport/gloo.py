"""Frames between the processes of a cluster, over `torch.distributed`'s Gloo.

The ranks first meet in a *store*, a small key-value table that all of them reach: a file, or a TCP server at rank 0 or
at `torchrun`. There they agree on a fresh name for this connection, and check their versions and network interfaces.
Gloo then links them directly, and frames travel over those links.

Much of this file serves to say which rank is at fault, as Gloo's own errors do not. After a failure, every rank that
is alive signs a *roll call* in the store, and the error names those that did not.
"""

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

HEADER = struct.Struct("<IQ")
"""A frame begins with the checksum of its stream's name, and its round."""
LENGTH_BYTES = 8
"""The size of the frame that announces another's length."""
UNUSED_TAG = 2**30
"""Gloo matches a send to a receive by a tag. Those of all frames are below this one."""
ROLL_CALL_SECONDS = 3.0
INTERFACE = "GLOO_SOCKET_IFNAME"
STORE_LOST = "rank 0, or the host that keeps the job's store, has died or cannot be reached"
RESUME = "Start every rank again from what was saved (--resume, or resume=True in thinwire.run), or raise `timeout`"
T = TypeVar("T")


def connect(timeout: float, among: Sequence[int] | None = None) -> Transport:
    """Connect to the processes that this one was started with, by `--processes`, `torchrun` or a script's own group.

    In a script's group, some ranks may connect `among` themselves, and are then numbered from 0. A process that is
    alone gets a transport without peers.
    """
    grouped = is_grouped()
    size = dist.get_world_size() if grouped else int(os.environ.get("WORLD_SIZE", 1))
    ranks = among or range(size)
    if len(ranks) == 1:
        return Transport()
    if grouped:
        store = dist.distributed_c10d._get_default_store()
        if among:
            store = dist.PrefixStore(f"among {among}", store)
        return Gloo(store, ranks.index(dist.get_rank()), len(ranks), timeout)
    store, rank = _store_from_environment(size, timeout)
    return Gloo(store, rank, size, timeout)


def is_grouped() -> bool:
    """Whether the script has made a process group of its own."""
    return dist.is_available() and dist.is_initialized()


class Gloo(Transport):
    """The transport of one rank among `size`. It has a Gloo group of its own, and so leaves a script's group alone."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        self.rank = rank
        self.size = size
        self.timeout = timeout
        with self._blaming_the_store():
            name = _within(timeout + ROLL_CALL_SECONDS, lambda: self._meet(dist.PrefixStore("thinwire", store)))
            self._store = dist.PrefixStore(name, store)
            _within(timeout, self._require_interfaces)
        with self._naming_lost_ranks(f"Check that {INTERFACE} names, on each host, an interface that the others reach"):
            self._group: Any = _within(timeout + ROLL_CALL_SECONDS, self._open_group)

    # Sending

    def post(
        self, label: Label, outgoing: Mapping[int, bytes], expected: Mapping[int, int], exact: bool = True
    ) -> Arrival:
        if not exact:  # Gloo needs to know a length before the bytes come
            expected = self._exchange_lengths(label, outgoing, expected)
        header = HEADER.pack(zlib.crc32(label.stream.encode()), label.round)
        tag = zlib.crc32(header) % UNUSED_TAG
        inbox = {rank: bytearray(HEADER.size + length) for rank, length in expected.items()}
        self.traffic += sum(map(len, outgoing.values()))
        transfers = []
        with self._naming_lost_ranks():
            # A frame leaves only once its receiver has posted, so receives go first.
            for rank, frame in inbox.items():
                transfers.append(self._group.recv([_as_tensor(frame)], rank, tag))
            for rank, payload in outgoing.items():
                frame = bytearray().join([header, payload])
                transfers.append(self._group.send([_as_tensor(frame)], rank, tag))

        def wait() -> dict[int, bytes]:
            with self._naming_lost_ranks():
                for transfer in transfers:  # Gloo shows no progress, so the timeout must cover a whole frame
                    transfer.wait(timedelta(seconds=self.timeout))
            payloads = {}
            for rank, frame in inbox.items():
                if not frame.startswith(header):  # two labels may have the same tag
                    raise _lost(f"rank {rank} sent another frame where round {label.round} of {label.stream} was due")
                payloads[rank] = bytes(memoryview(frame)[HEADER.size :])
            return payloads

        return wait

    def all_reduce(self, tensor: Tensor, operation: str) -> Tensor:
        on_cpu = tensor.to("cpu", copy=True).contiguous()
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp(getattr(dist.ReduceOp, operation.upper()))
        options.timeout = timedelta(seconds=self.timeout)
        self.traffic += 2 * on_cpu.nbytes * (self.size - 1) // self.size  # what a ring all-reduce sends
        with self._naming_lost_ranks():
            self._group.allreduce([on_cpu], options).wait()
        return on_cpu.to(tensor.device)

    def _exchange_lengths(
        self, label: Label, outgoing: Mapping[int, bytes], bounds: Mapping[int, int]
    ) -> dict[int, int]:
        """Announce the lengths of our frames, and return those of the frames to come, which must keep their bounds."""
        ours = {rank: len(payload).to_bytes(LENGTH_BYTES, "little") for rank, payload in outgoing.items()}
        wait = self.post(Label(f"{label.stream}/length", label.round), ours, dict.fromkeys(bounds, LENGTH_BYTES))
        lengths = {rank: int.from_bytes(data, "little") for rank, data in wait().items()}
        for rank, length in lengths.items():
            if length > bounds[rank]:
                raise RunError(f"rank {rank} announced a frame of {length} bytes, above the limit of {bounds[rank]}")
        return lengths

    # Meeting

    def _meet(self, store: dist.Store) -> str:
        """Wait for every rank, and agree on a fresh name, as after a restart the store holds the old run's keys.

        Each rank writes a new random token, and then keeps writing the hash of all tokens. The hashes can all be equal
        only once every rank has replaced its old token, and that hash is the name.
        """
        store.set(f"token/{self.rank}", f"{PROTOCOL} {secrets.token_hex(8)}")
        deadline = time.monotonic() + self.timeout
        while True:
            name = hashlib.sha256(b"".join(self._read_all(store, "token"))).hexdigest()
            store.set(f"agreed/{self.rank}", name)
            absent = [rank for rank, seen in enumerate(self._read_all(store, "agreed")) if seen != name.encode()]
            if not absent:
                self._require_one_protocol(store)
                return name
            if time.monotonic() > deadline:
                raise _lost(f"{_name_ranks(absent)} did not start within {self.timeout:g} s")
            time.sleep(0.05)

    def _require_one_protocol(self, store: dist.Store) -> None:
        for rank, token in enumerate(self._read_all(store, "token")):
            protocol, _, _ = token.partition(b" ")
            if protocol != str(PROTOCOL).encode():
                raise _known_to_all(InputError(f"rank {rank} runs another version of thinwire. Install one at all"))

    def _require_interfaces(self) -> None:
        """Raise at every rank if one cannot open its network interface, as the others would wait for it in vain."""
        self._store.set(f"interface/{self.rank}", self._try_interface())
        for rank in range(self.size):
            answer = self._store.get(f"interface/{rank}").decode()
            if answer != "open":
                _let_others_read()
                raise _known_to_all(InputError(f"rank {rank} cannot open its network interface: {answer}"))

    def _try_interface(self) -> str:
        """Make a group of this rank alone. Return "open" if that works, and otherwise the fault and its remedy."""
        try:
            own_store = dist.PrefixStore(f"alone/{self.rank}", self._store)
            dist.ProcessGroupGloo(own_store, 0, 1, timedelta(seconds=self.timeout))
        except RuntimeError as error:
            return f"{_gist(error)}. Set {INTERFACE} there to one of: {', '.join(psutil.net_if_addrs())}"
        return "open"

    def _open_group(self) -> Any:
        """Link the ranks. Call it on a thread of its own, as it changes that thread's scheduling."""
        # Gloo's threads inherit the scheduling. If they may interrupt us while we hold one of their locks, they spin
        # on it for a whole time slice.
        with suppress(AttributeError, OSError):  # not on Linux, or not allowed
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        return dist.ProcessGroupGloo(self._store, self.rank, self.size, timedelta(seconds=self.timeout))

    def _read_all(self, store: dist.Store, topic: str) -> list[bytes]:
        """Return what each rank has written on a topic, without waiting: empty bytes for one that has not."""
        keys = [f"{topic}/{rank}" for rank in range(self.size)]
        return [store.get(key) if store.check([key]) else b"" for key in keys]

    # Explaining a failure

    @contextmanager
    def _blaming_the_store(self) -> Iterator[None]:
        """Turn PyTorch's errors within the block into one that says that the store is lost."""
        try:
            yield
        except ThinwireError:
            raise
        except (RuntimeError, TimeoutError) as error:
            raise _lost(f"{STORE_LOST} ({_gist(error)})") from error

    @contextmanager
    def _naming_lost_ranks(self, remedy: str = RESUME) -> Iterator[None]:
        """Turn Gloo's errors within the block into one that names the silent ranks.

        Gloo's own name an address, or a peer that was itself only waiting.
        """
        try:
            yield
        except (RuntimeError, TimeoutError) as error:
            self._close_connections()
            try:
                cause = _within(3 * ROLL_CALL_SECONDS, self._roll_call)
            except (RuntimeError, TimeoutError):
                cause = STORE_LOST
            raise _lost(f"{cause} (Gloo: {_gist(error)})", remedy) from error

    def _close_connections(self) -> None:
        """Bring every peer that waits for us to the roll call too. Gloo closes its connections upon a timeout."""
        for rank in range(self.size):
            if rank != self.rank:
                with suppress(RuntimeError, AttributeError):  # the latter if the group never opened
                    self._group.recv([torch.zeros(1)], rank, UNUSED_TAG).wait(timedelta(milliseconds=1))

    def _roll_call(self) -> str:
        """Sign the roll call, give the others time to do so, and return the cause of the failure in words."""
        self._store.set(f"alive/{self.rank}", "yes")
        time.sleep(ROLL_CALL_SECONDS)
        silent = [rank for rank, answer in enumerate(self._read_all(self._store, "alive")) if not answer]
        _let_others_read()
        if silent:
            return f"{_name_ranks(silent)} died, or did not answer within {self.timeout:g} s"
        return f"all ranks are alive, but a link between them failed or took over {self.timeout:g} s for one message"


def _store_from_environment(size: int, timeout: float) -> tuple[dist.Store, int]:
    """Return the store and our rank, from the variables that `launch` or `torchrun` has set."""
    try:
        rank = int(os.environ["RANK"])
        if STORE_FILE in os.environ:
            return dist.FileStore(os.environ[STORE_FILE], -1), rank
        host = os.environ["MASTER_ADDR"]
        port = int(os.environ["MASTER_PORT"])
    except KeyError as error:
        raise InputError(f"WORLD_SIZE is set but {error.args[0]} is not. Start the job with torchrun") from error
    torchrun_serves = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    serves = rank == 0 and not torchrun_serves
    try:
        store = _within(timeout, lambda: _tcp_store(host, port, size, serves, timeout))
    except (RuntimeError, TimeoutError) as error:
        if serves:
            raise _lost(f"rank 0 could not listen on port {port} ({_gist(error)})", "Choose another port") from error
        raise _lost(f"rank 0 did not start at {host}:{port} ({_gist(error)})") from error
    return store, rank


@cache  # a script may connect again, and rank 0 must go on serving the store between the two
def _tcp_store(host: str, port: int, size: int, serves: bool, timeout: float) -> dist.Store:
    return dist.TCPStore(
        host, port, size, serves, timedelta(seconds=timeout), wait_for_workers=False, multi_tenant=True
    )


def _let_others_read() -> None:
    """Pause before an error ends this process, as the store may live in it."""
    time.sleep(ROLL_CALL_SECONDS / 3)


def _as_tensor(buffer: bytearray) -> Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)


def _within(seconds: float, work: Callable[[], T]) -> T:
    """Run `work` on a new thread, and return its result or raise `TimeoutError`.

    Behind a cut link, PyTorch's store ignores its own timeout.
    """
    result = Future[T]()

    def attempt() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()  # an executor would wait for it at the exit
    return result.result(seconds)


def _gist(error: Exception) -> str:
    """Return PyTorch's message, without the place in its source and the advice that follows."""
    first_line = str(error).strip().partition("\n")[0]
    return re.sub(r"^\[.*?:\d+\]\s*|\. This is typically.*", "", first_line).rstrip(". ") or "no answer"


def _name_ranks(ranks: list[int]) -> str:
    noun = "ranks" if len(ranks) > 1 else "rank"
    return f"{noun} {', '.join(map(str, ranks))}"


def _lost(cause: str, remedy: str = RESUME) -> ThinwireError:
    """Return the error for a broken cluster, in which nobody can be told any more."""
    return _known_to_all(RunError(f"{cause}. {remedy}"))


def _known_to_all(error: ThinwireError) -> ThinwireError:
    """Mark the error, so that `Collectives.barrier` does not try to tell the other ranks of it."""
    error.known_to_all = True
    return error
