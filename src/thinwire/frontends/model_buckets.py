"""The tensors that are as large as the model, as the head's rounds read, write and measure them."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from thinwire.exchange.buckets import make_buckets
from thinwire.frontends import shards
from thinwire.kernels.measure import sketch_of
from thinwire.teams.groups import Ranks


class ModelBuckets:
    """Lends out the method's "x", and under tracking its "c" and "a", a bucket at a time. Every rank makes one.

    Args:
        on_write: called at every rank when the weights have been written to.
    """

    def __init__(self, weights: list[Tensor], ranks: Ranks, on_write: Callable[[], None]) -> None:
        self.tensors = {"x": weights}
        """Each has a tensor for every trained parameter, which is sharded as that is."""
        self.buckets = make_buckets([tensor.numel() for tensor in weights])
        self._ranks = ranks
        self._on_write = on_write
        self._is_sharded = shards.any_sharded(weights)
        self._read = ranks.shared(self._read_at_rank) if self._is_sharded else self._read_at_rank
        self._write = ranks.shared(self._write_at_rank)
        self._sketch = ranks.shared(self._sketch_at_rank)

    @property
    def dtype(self) -> torch.dtype:
        return row_type(self.tensors["x"])

    def read(self, name: str, number: int, device: torch.device) -> Tensor:
        """Return a bucket of these tensors, as a new block of one row."""
        return self._read(name, number, device=device)

    def write(self, name: str, number: int, row: Tensor) -> None:
        self._write(name, number, row=row)

    def gauged(self, name: str) -> Iterable[Tensor]:
        """Return what a gauge is to measure in place of these tensors. It shows their values whenever it is read.

        Shards stay where they are. Each rank folds its own into a sketch, which has about their length.
        """
        if not self._is_sharded or name not in self.tensors:
            return self.tensors.get(name, ())
        return _Live(lambda: self._sketch(name))

    def _read_at_rank(self, name: str, number: int, device: torch.device = shards.CPU) -> Tensor:
        return shards.read(self.buckets[number], self.tensors[name], self.dtype, device, self._ranks)

    def _write_at_rank(self, name: str, number: int, row: Tensor | None = None) -> None:
        shards.write(self.buckets[number], self.tensors[name], row, self.dtype, self._ranks)
        if name == "x" and number == len(self.buckets) - 1:
            self._on_write()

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
