"""Which of a model's values each of a site's ranks holds, and whether they can be exchanged.

Under FSDP2 a rank holds some rows of each parameter, which are one stretch of its flat values. Under DDP, and with one
rank, each holds them all.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from thinwire.errors import InputError
from thinwire.teams.groups import Ranks
from thinwire.transport.tensors import Tensors


def is_shard(tensor: Tensor) -> bool:
    """Whether this is a `DTensor`, as FSDP2 makes them. Its class is slow to import."""
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """Return the values that this rank holds, in the same memory."""
    return tensor.detach().to_local() if is_shard(tensor) else tensor


class LocalValues(Sequence[Tensor]):
    """Gives `local` of each tensor when it is asked for. That is slow for a shard, and a bucket needs only a few."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors

    def __getitem__(self, place: Any) -> Any:
        return local(self._tensors[place])

    def __len__(self) -> int:
        return len(self._tensors)


def counts_here(tensor: Any, ranks: Ranks) -> bool:
    """Whether this rank's values stand for the site's. Of ranks that hold the same ones, the first's do."""
    if not is_shard(tensor):
        return ranks.is_head
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
    return all(placement.is_shard() or place == 0 for placement, place in places)


def reshard(model: nn.Module) -> None:
    """Make FSDP2 drop the whole parameters that a forward pass has left, which would not follow their shards."""
    for module in model.modules():
        if hasattr(module, "reshard") and hasattr(module, "unshard"):
            module.reshard()  # type: ignore[operator]


def require_sharded_by_rows(parameters: Tensors, ranks: Ranks) -> None:
    """Refuse shards that are not FSDP2's usual ones, over just this site's ranks."""
    for name, tensor in parameters.items():
        shard: Any = tensor
        if not is_shard(shard):
            continue
        holders = sorted(shard.device_mesh.mesh.flatten().tolist())
        if holders != ranks.numbers:
            raise InputError(
                f"the model is sharded over the ranks {holders}, but this site is {ranks.numbers}. Give fully_shard a "
                "mesh of this site's ranks alone, and their process group as group="
            )
        cuts = [str(placement) for placement in shard.placements if not placement.is_replicate()]
        if cuts not in ([], ["S(0)"]):
            raise InputError(f"{name!r} is sharded as {shard.placements}. Only shards of whole rows can be exchanged")


def any_sharded(tensors: Iterable[Tensor]) -> bool:
    return any(map(is_shard, tensors))


def span_of(tensor: Any) -> range:
    """Return the stretch of a tensor's flat values that this rank holds."""
    if not is_shard(tensor):
        return range(tensor.numel())
    start = 0
    mesh = tensor.device_mesh
    for axis, placement in enumerate(tensor.placements):
        if placement.is_shard():
            rows_of_a_rank = -(-len(tensor) // mesh.size(axis))  # as `torch.chunk` cuts
            start = mesh.get_coordinate()[axis] * rows_of_a_rank * tensor.shape[1:].numel()
    return range(start, start + local(tensor).numel())
