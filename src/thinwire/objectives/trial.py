"""What a few rows show of a model before it trains: the memory that it needs, and what it keeps or mixes."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from thinwire.errors import InputError, ThinwireError
from thinwire.kernels.random import seeded
from thinwire.objectives import agreement
from thinwire.objectives.replica import Replica
from thinwire.objectives.shards import Batch, Shards
from thinwire.parameters import is_plain

log = logging.getLogger("thinwire")


class Cost(NamedTuple):
    """Bytes for each row, and for each pair of rows, as a contrastive loss has them."""

    row: int
    pair: int

    @classmethod
    def through(cls, rows: int, once: int, twice: int, thrice: int) -> "Cost":
        """From the bytes for `rows` rows, and for two and three times as many."""
        pair = max(0, (thrice - 2 * twice + once) // (2 * rows**2))
        return cls(max(1, (twice - once) // rows - 3 * rows * pair), pair)

    def of(self, rows: int) -> int:
        return int(rows) * (self.row + int(rows) * self.pair)

    def rows_in(self, size: float) -> int:
        return int(2 * size / (self.row + (self.row**2 + 4 * self.pair * size) ** 0.5))


@dataclass(frozen=True)
class Traits:
    whole: Cost
    """What a pass keeps for `backward`."""
    outputs: Cost
    """The part of that which is outputs, targets and the loss."""
    separable: bool
    """Whether, in eval mode, a batch's outputs and gradient follow from those of its parts."""
    separable_in_training: bool


def try_out(replica: Replica, shards: Shards, originals: Sequence[Tensor]) -> Traits:
    """`originals` are the parameters of the module that the replica was copied from."""
    with seeded(0, replica.device), torch.enable_grad():
        try:
            return _try_with(2, replica, shards, originals)
        except ThinwireError:
            raise
        except Exception:  # a loss may need more rows than that. A true fault comes back
            return _try_with(16, replica, shards, originals)


def _try_with(count: int, replica: Replica, shards: Shards, originals: Sequence[Tensor]) -> Traits:
    """On `count` rows, and a few times as many."""
    rows, others = np.linspace(0, shards.sizes[0] - 1, 2 * count).astype(int).reshape(-1, 2).T

    def batch(*parts: np.ndarray) -> Batch:
        return replica.convert(shards.take(0, np.concatenate(parts)))

    with _finding_unsaved_state(replica):
        whole, outputs = zip(*(_kept(replica, batch(*[rows] * n), originals) for n in (1, 2, 3)), strict=True)
    mixed, doubled = batch(rows, others), batch(rows, rows)
    first, second = (replica.gradient_on(mixed, replica.start, replica.start_statistics) for _ in range(2))
    if not all(agreement.agree(*pair, replica.parameters.precision) for pair in zip(first, second, strict=True)):
        log.warning(
            "the model gives another result each time: it keeps something outside its parameters and buffers, or "
            "draws from NumPy or random. Agents share such state, and a resumed run loses it"
        )
    keeps_statistics = bool(replica.buffers.sizes) and bool((replica.statistics() != replica.start_statistics).any())
    with replica.evaluating():
        separable = shards.has_even_rows and agreement.splits_alike(replica, batch(rows, others, others[::-1]), count)
    in_training = separable and not keeps_statistics and agreement.keeps_rows_apart(replica, mixed, doubled, count)
    replica.install(replica.start, replica.start_statistics)
    return Traits(Cost.through(count, *whole), Cost.through(count, *outputs), separable, in_training)


def _kept(replica: Replica, batch: Batch, originals: Sequence[Tensor]) -> tuple[int, int]:
    sizes = [_size(batch[0])]

    def note(saved: Tensor) -> Tensor:
        sizes.append(_size(saved))
        return saved.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
        output = replica(batch[0])
        in_model = sum(sizes)
        loss = replica.loss(output, batch[1])
    if not isinstance(loss, Tensor) or loss.dim():
        raise InputError("the loss must return one number as a tensor: the mean over the batch")
    if not _leaves(loss).isdisjoint(originals):
        raise InputError(
            "the loss, a hook or `forward` reaches your own model's parameters, but thinwire trains a copy. Make the "
            "term a part of the model's output, or use l2="
        )
    whole = sum(sizes) + _size((output, batch[1]))
    with _Results() as results, torch.no_grad(), suppress(Exception):  # frozen layers keep nothing, yet need room
        replica(batch[0])
    return max(whole, results.size), whole - in_model


class _Results(TorchFunctionMode):
    size = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and not result._is_view() and not (args and result is args[0]):
            self.size += _size(result)
        return result


def _size(values: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.layout == torch.strided)


def _leaves(loss: Tensor) -> set[Tensor]:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return {node.variable for node in seen if type(node).__name__ == "AccumulateGrad"}  # type: ignore[attr-defined]


@contextmanager
def _finding_unsaved_state(replica: Replica) -> Iterator[None]:
    """Most buffers with `persistent=False` are constants or caches. Those that the calls inside change are state."""
    module = replica.module
    unsaved = {
        name: (buffer, buffer._version, buffer.clone())
        for name, buffer in module.named_buffers()
        if name not in replica.buffers.tensors and is_plain(buffer)
    }
    yield
    now, moved = dict(module.named_buffers()), []
    for name, (buffer, version, values) in unsaved.items():
        is_touched = now.get(name) is not buffer or buffer._version != version or not torch.equal(buffer, values)
        if is_touched and name in now and now[name].shape == values.shape:
            owner, _, key = name.rpartition(".")
            module.get_submodule(owner)._buffers[key] = values
            moved.append(name)
    replica.install(replica.start, replica.start_statistics)
    replica.keep_per_agent(moved)
