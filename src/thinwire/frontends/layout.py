"""Moves a model's values between a site's ranks, a few buckets at a time.

Buckets move in *waves*. The first bucket of a wave goes to the head, its second to the next rank, and so on. Every rank
must make each call.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from thinwire.exchange.buckets import Bucket, make_buckets
from thinwire.frontends import shards
from thinwire.teams.groups import Ranks
from thinwire.transport import spool

CPU = torch.device("cpu")
NOTHING = Bucket([])
Spans = list[range]
"""For each of some tensors, the stretch of its flat values that a rank holds."""


class Layout:
    """Knows how some tensors are spread over the ranks, and so can put their buckets together and take them apart.

    Args:
        held: what each rank holds.
        counted: the same, but of ranks that hold the same values, only the first has them here.
    """

    def __init__(self, ranks: Ranks, held: list[Spans], counted: list[Spans]) -> None:
        self._ranks = ranks
        self._rank = ranks.together.rank
        self._held = held
        self._counted = counted
        self._is_all_at_head = not any(span for spans in counted[1:] for span in spans)
        self._is_replicated = all(spans == held[0] for spans in held)

    @classmethod
    def of(cls, tensors: Sequence[Tensor], ranks: Ranks) -> "Layout":
        """Return the layout of a model's tensors, which may be sharded."""
        if not shards.any_sharded(tensors):
            counted = _whole_at_head(tensors, ranks)
            return cls(ranks, [counted[0]] * len(counted), counted)
        spans = map(shards.span_of, tensors)
        ours = [(span.start, span.stop, shards.counts_here(x, ranks)) for x, span in zip(tensors, spans, strict=True)]
        everyones = ranks.together.gather(ours)
        held = [[range(start, stop) for start, stop, _ in theirs] for theirs in everyones]
        counted = [[range(start, stop) if counts else range(0) for start, stop, counts in each] for each in everyones]
        return cls(ranks, held, counted)

    @classmethod
    def at_head(cls, like: Sequence[Tensor], ranks: Ranks) -> "Layout":
        """Return the layout of whole tensors with these shapes, which only the head has."""
        spans = _whole_at_head(like, ranks)
        return cls(ranks, spans, spans)

    def gather(
        self, wave: Sequence[Bucket], tensors: Sequence[Tensor], dtype: torch.dtype, device: torch.device
    ) -> Tensor | None:
        """Return this rank's bucket of the wave as a new block of one row, or None if the wave has none for it."""
        local = shards.LocalValues(tensors)
        if len(wave) == 1 and self._is_all_at_head:
            return wave[0].read(local, dtype, device) if self._ranks.is_head else None
        buckets = self._by_rank(wave)
        ours = buckets[self._rank]
        row = torch.empty(1, ours.width, dtype=dtype, device=device)
        outgoing = [bucket.share_of(self._counted[self._rank]).in_shards for bucket in buckets]
        incoming = [ours.share_of(spans).in_whole_row for spans in self._counted]
        self._swap(outgoing, local, incoming, [row], dtype)
        return None if ours is NOTHING else row

    def scatter(
        self, wave: Sequence[Bucket], tensors: Sequence[Tensor], row: Tensor | None, dtype: torch.dtype
    ) -> None:
        """Put each rank's row into the tensors of all ranks that hold some of its bucket. This undoes `gather`."""
        local = shards.LocalValues(tensors)
        if len(wave) == 1 and self._is_replicated:
            wave[0].write(local, self._broadcast(row, wave[0].width, dtype))
            return
        buckets = self._by_rank(wave)
        outgoing = [buckets[self._rank].share_of(spans).in_whole_row for spans in self._held]
        incoming = [bucket.share_of(self._held[self._rank]).in_shards for bucket in buckets]
        self._swap(outgoing, [] if row is None else [row], incoming, local, dtype)

    def _by_rank(self, wave: Sequence[Bucket]) -> list[Bucket]:
        return [*wave, *[NOTHING] * (len(self._held) - len(wave))]

    def _swap(
        self,
        outgoing: list[Bucket],
        sources: Sequence[Tensor],
        incoming: list[Bucket],
        targets: Sequence[Tensor],
        dtype: torch.dtype,
    ) -> None:
        """Send each rank its bucket of the sources, and write the one that it sends into the targets."""
        group = self._ranks.process_group
        # PyTorch lays the parts out in the group's own order of ranks, which need not be ascending as ours is.
        order = [self._ranks.numbers.index(number) for number in dist.get_process_group_ranks(group)]
        sent_widths = [outgoing[rank].width for rank in order]
        received_widths = [incoming[rank].width for rank in order]
        sent = torch.empty(sum(sent_widths), dtype=dtype, device=self._wire_device)
        received = sent.new_empty(sum(received_widths))
        for rank, room in zip(order, sent.split(sent_widths), strict=True):
            outgoing[rank].read_into(room[None], sources)
        dist.all_to_all_single(  # as bytes, since a back end may lack the type
            received.view(torch.uint8),
            sent.view(torch.uint8),
            [width * dtype.itemsize for width in received_widths],
            [width * dtype.itemsize for width in sent_widths],
            group,
        )
        for rank, values in zip(order, received.split(received_widths), strict=True):
            incoming[rank].write(targets, values[None])

    def _broadcast(self, row: Tensor | None, width: int, dtype: torch.dtype) -> Tensor:
        """Return the head's row at every rank."""
        if len(self._held) > 1:
            device = self._wire_device
            row = torch.empty(1, width, dtype=dtype, device=device) if row is None else row.to(device, dtype)
            dist.broadcast(row.view(torch.uint8), self._ranks.numbers[0], self._ranks.process_group)
        assert row is not None
        return row

    @property
    def _wire_device(self) -> torch.device:
        if "nccl" in dist.get_backend(self._ranks.process_group):
            return torch.device("cuda", torch.cuda.current_device())
        return CPU


def collect(tensor: Tensor, ranks: Ranks, into: Tensor | None = None) -> Tensor:
    """Return the whole tensor at the head, where one that was sharded is spooled. Other ranks get their own."""
    if not shards.is_shard(tensor):
        return tensor
    whole = (spool.empty_like(tensor) if into is None else into) if ranks.is_head else None
    layout = Layout.of([tensor], ranks)
    for bucket in make_buckets([tensor.numel()]):
        row = layout.gather([bucket], [tensor], tensor.dtype, CPU)
        if whole is not None and row is not None:
            bucket.write([whole], row)
    return shards.local(tensor) if whole is None else whole


def hand_out(whole: Tensor | None, tensor: Tensor, ranks: Ranks) -> None:
    """Give every rank's tensor the values of a whole one, which only the head has."""
    if len(ranks.numbers) == 1:
        assert whole is not None
        shards.local(tensor).copy_(whole)
        return
    layout = Layout.of([tensor], ranks)
    for bucket in make_buckets([tensor.numel()]):
        row = None if whole is None else bucket.read([whole], tensor.dtype, whole.device)
        layout.scatter([bucket], [tensor], row, tensor.dtype)


def _whole_at_head(like: Sequence[Tensor], ranks: Ranks) -> list[Spans]:
    everything = [range(tensor.numel()) for tensor in like]
    nothing = [range(0)] * len(like)
    return [everything, *[nothing] * (len(ranks.numbers) - 1)]
