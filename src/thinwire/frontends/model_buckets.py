"""The tensors that are as large as the model, as the rounds read, write and measure them."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from thinwire.exchange.buckets import Bucket, make_buckets
from thinwire.frontends import shards
from thinwire.frontends.layout import Layout
from thinwire.frontends.owners import Owners
from thinwire.kernels.measure import sketch_of
from thinwire.teams.groups import Ranks


class ModelBuckets:
    """Lends out the method's "x", and under tracking its "c" and "a", a bucket at a time. Every rank makes each call.

    Args:
        on_write: called when the weights have been written to.
    """

    def __init__(self, weights: list[Tensor], ranks: Ranks, on_write: Callable[[], None]) -> None:
        self.tensors = {"x": weights}
        """Each has a tensor for every trained parameter, which is sharded as that is."""
        self.buckets = make_buckets([tensor.numel() for tensor in weights])
        self.dtype = row_type(weights)
        """That of the rows. Set it again when the method starts, as frameworks cast a model late."""
        self._is_sharded = shards.any_sharded(weights)
        self.owners = Owners(ranks, len(self.buckets), self._is_sharded)
        self._ranks = ranks
        self._on_write = on_write
        self._layout = Layout.of(weights, ranks)
        self._layout_of_whole = Layout.at_head(weights, ranks)
        self._sketch = ranks.shared(self._sketch_at_rank)

    def read(self, name: str, wave: range, device: torch.device) -> Tensor | None:
        """Return this rank's bucket of these tensors as a new block of one row, if it owns one in the wave."""
        return self._layout.gather(self._buckets_in(wave), self.tensors[name], self.dtype, device)

    def write(self, name: str, wave: range, row: Tensor | None) -> None:
        self._layout.scatter(self._buckets_in(wave), self.tensors[name], row, self.dtype)
        if name == "x" and wave.stop == len(self.buckets):
            self._on_write()

    def read_whole(self, whole: Sequence[Tensor], wave: range, device: torch.device) -> Tensor | None:
        """Work as `read` does, on whole tensors that have the shapes of the weights. Only the head gives any."""
        return self._layout_of_whole.gather(self._buckets_in(wave), whole, self.dtype, device)

    def write_whole(self, whole: Sequence[Tensor], wave: range, row: Tensor | None) -> None:
        self._layout_of_whole.scatter(self._buckets_in(wave), whole, row, self.dtype)

    def gauged(self, name: str) -> Iterable[Tensor]:
        """Return what a gauge is to measure in place of these tensors. It shows their values whenever it is read.

        Shards stay where they are. Each rank folds its own into a sketch, which has about their length. Only the head's
        gauge is ever read.
        """
        if name not in self.tensors:
            return ()
        if self._is_sharded:
            return _Live(lambda: self._sketch(name))
        return self.tensors[name] if self._ranks.is_head else ()

    def _buckets_in(self, wave: range) -> list[Bucket]:
        return self.buckets[wave.start : wave.stop]

    def _sketch_at_rank(self, name: str) -> list[Tensor]:
        ours = [shards.local(tensor) for tensor in self.tensors[name] if shards.counts_here(tensor, self._ranks)]
        sketch = sketch_of(ours or [torch.zeros(1)]).tolist()
        return [torch.tensor(each, dtype=torch.float64) for each in self._ranks.together.gather(sketch)]


def row_type(weights: Iterable[Tensor]) -> torch.dtype:
    """Return the type in which a method works on these weights. Half precision is too coarse for its state."""
    return torch.float64 if any(x.dtype == torch.float64 for x in weights) else torch.float32


class _Live:
    def __init__(self, look: Callable[[], list[Tensor]]) -> None:
        self._look = look

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._look())
