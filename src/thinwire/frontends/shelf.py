"""Spreads the rounds' state over the ranks of a sharded site, so that each holds a share of it, as of the model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from thinwire.teams.groups import Ranks
from thinwire.transport import spool
from thinwire.transport.base import Label
from thinwire.transport.collectives import deliver
from thinwire.transport.tensors import raw_bytes


class Shelf:
    """Keeps each bucket's tensors at one of the ranks, and lends them to the head while it works on that bucket.

    In between, the head's tensors are the same objects, but empty. They must be on the CPU. Every rank makes a shelf.

    Args:
        is_used: if False, all stays at the head.
    """

    def __init__(self, ranks: Ranks, is_used: bool) -> None:
        self._ranks = ranks
        self._keepers = ranks.together.size if is_used else 1
        self._kept: dict[int, list[bytes]] = {}
        """At the other ranks, the values of their buckets."""
        self._away: dict[int, list[tuple[Tensor, torch.Size]]] = {}
        """At the head, the tensors that are empty, with their true shapes."""
        self._transfers = 0
        self._put = ranks.shared(self._put_at_rank)
        self._get = ranks.shared(self._get_at_rank)

    @property
    def is_used(self) -> bool:
        return self._keepers > 1

    def clear(self) -> None:
        """Drop all. Every rank calls this."""
        self._kept.clear()
        self._away.clear()

    def put_away(self, bucket: int, tensors: list[Tensor]) -> None:
        if bucket % self._keepers:
            self._put(bucket, len(tensors), tensors=tensors)

    @contextmanager
    def lending(self, bucket: int, tensors_of: Callable[[], list[Tensor]], spooled: bool = False) -> Iterator[None]:
        """Fill a bucket's tensors for the length of the block. It may have others by the end, as links come and go.

        Args:
            spooled: whether many buckets are lent at once, and so must stay out of the working memory.
        """
        if bucket not in self._away:  # it is the head's own, or has been lent already
            yield
            return
        self._get(bucket, len(self._away[bucket]), spooled=spooled)
        yield
        self.put_away(bucket, tensors_of())

    def _put_at_rank(self, bucket: int, count: int, tensors: list[Tensor] | None = None) -> None:
        keeper = bucket % self._keepers
        labels = self._labels(count)
        transport = self._ranks.together.transport
        if transport.rank == keeper:
            self._kept[bucket] = [deliver(transport, label, {}, [0])[0] for label in labels]
        elif tensors is not None:
            self._away[bucket] = [(tensor, tensor.shape) for tensor in tensors]
            for label, tensor in zip(labels, tensors, strict=True):
                deliver(transport, label, {keeper: bytes(raw_bytes(tensor))}, [])
                tensor.data = tensor.new_empty(0)

    def _get_at_rank(self, bucket: int, count: int, spooled: bool = False) -> None:
        keeper = bucket % self._keepers
        labels = self._labels(count)
        transport = self._ranks.together.transport
        if transport.rank == keeper:
            for label, values in zip(labels, self._kept.pop(bucket), strict=True):
                deliver(transport, label, {0: values}, [])
        elif self._ranks.is_head:
            for label, (tensor, shape) in zip(labels, self._away.pop(bucket), strict=True):
                values = deliver(transport, label, {}, [keeper])[keeper]
                room = spool.empty_bytes(len(values)) if spooled else torch.empty(len(values), dtype=torch.uint8)
                room.numpy().data[:] = values
                tensor.data = room.view(tensor.dtype).view(shape)

    def _labels(self, count: int) -> list[Label]:
        self._transfers += count
        return [Label("shelf", self._transfers - place) for place in range(count)]
