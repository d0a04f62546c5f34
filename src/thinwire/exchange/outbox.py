"""Brings packed messages from the device to the host, many at a time.

Each copy from a GPU makes the CPU wait for it. A large model's round has a message for each of hundreds of buckets, so
those are held on the device, and then fetched together:

    with outbox.holding():
        for bucket in buckets:
            body = outbox.stage(pieces_of(bucket))
            outbox.then(lambda: post(body()))       for now, only noted
    # At the end of the block comes one copy, and then every post.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from thinwire import kernels
from thinwire.compressors.packing import joined

MOST_HELD_BYTES = 2**25
"""Beyond this, a larger copy would gain nothing, and the links might as well begin."""


class Parcel:
    """Stands for a message's bytes. Calling it gives them, and fetches them if they are still on the device."""

    def __init__(self, fetch: Callable[[], None]) -> None:
        self._fetch = fetch
        self.data: bytes | None = None

    def __call__(self) -> bytes:
        if self.data is None:
            self._fetch()
        assert self.data is not None
        return self.data


class Outbox:
    """Holds one network's messages, and whatever is to be done with them. On the CPU it holds nothing back."""

    def __init__(self) -> None:
        self._is_holding = False
        self._staged: list[tuple[Parcel, Tensor]] = []
        self._staged_bytes = 0
        self._actions: list[Callable[[], None]] = []

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Put off all actions that come after a message on the device, until `flush` or the end of the block.

        They are carried out even after an error, as their streams already count the messages as sent.
        """
        self._is_holding = True
        try:
            yield
        finally:
            self._is_holding = False
            self.flush()

    def stage(self, pieces: list[Tensor]) -> Parcel:
        """Take a message, as rows of bytes that are to be laid end to end. They may be changed after this call."""
        parcel = Parcel(self._fetch)
        if kernels.is_compiled(pieces[0]):  # so they are on the CPU already
            parcel.data = joined(pieces)
        else:
            message = torch.cat(pieces)
            self._staged.append((parcel, message))
            self._staged_bytes += len(message)
        return parcel

    def then(self, action: Callable[[], None]) -> None:
        """Do something with staged messages: now, or in its turn once they have been fetched."""
        self._actions.append(action)
        can_wait = self._is_holding and 0 < self._staged_bytes < MOST_HELD_BYTES
        if not can_wait:
            self.flush()

    def flush(self) -> None:
        while self._actions:
            self._actions.pop(0)()

    def _fetch(self) -> None:
        parcels, messages = zip(*self._staged, strict=True)
        on_host = to_host(torch.cat(messages))
        for parcel, data in zip(parcels, on_host.split(list(map(len, messages))), strict=True):
            parcel.data = data.numpy().tobytes()
        self._staged = []
        self._staged_bytes = 0


def to_host(data: Tensor) -> Tensor:
    """Copy bytes to the CPU. From a GPU they go into pinned memory, which it writes to directly."""
    return torch.empty(len(data), dtype=torch.uint8, pin_memory=data.is_cuda).copy_(data)
