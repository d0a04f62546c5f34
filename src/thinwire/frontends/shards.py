"""Moves a model's values between a site's ranks and its head, never more than a bucket at a time.

Under FSDP2 a rank holds some rows of each parameter. Those are one stretch of its flat values, so a bucket is put
together from the ranks' stretches. Under DDP, and with one rank, the head's own tensors are whole already. Every rank
must make each call.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from thinwire.errors import InputError
from thinwire.exchange.buckets import Bucket, make_buckets
from thinwire.teams.groups import Ranks
from thinwire.transport import spool
from thinwire.transport.tensors import Tensors

CPU = torch.device("cpu")


def is_shard(tensor: Tensor) -> bool:
    """Whether this is a `DTensor`, as FSDP2 makes them. Its class is slow to import."""
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """Return the values that this rank holds, in the same memory."""
    return tensor.detach().to_local() if is_shard(tensor) else tensor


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


def read(bucket: Bucket, tensors: Sequence[Tensor], dtype: torch.dtype, device: torch.device, ranks: Ranks) -> Tensor:
    """Return a bucket's values as one row. It is complete only at the head."""
    if not any(map(is_shard, tensors)):
        return bucket.read(tensors, dtype, device)
    spans = [_span(tensor) if counts_here(tensor, ranks) else range(0) for tensor in tensors]
    row = bucket.within(spans).read(list(map(local, tensors)), dtype, _wire_device(ranks))
    if len(ranks.numbers) > 1:  # each byte is zero at all ranks but one, so their sum keeps every bit, in any type
        dist.reduce(row.view(torch.uint8), ranks.numbers[0], group=ranks.process_group)
    return row.to(device)


def write(bucket: Bucket, tensors: Sequence[Tensor], row: Tensor | None, dtype: torch.dtype, ranks: Ranks) -> None:
    """Put the head's row into every rank's tensors."""
    if len(ranks.numbers) > 1:
        device = _wire_device(ranks)
        row = torch.empty(1, bucket.width, dtype=dtype, device=device) if row is None else row.to(device, dtype)
        dist.broadcast(row.view(torch.uint8), ranks.numbers[0], ranks.process_group)
    assert row is not None
    if any(map(is_shard, tensors)):
        bucket = bucket.within([_span(tensor) for tensor in tensors])
    bucket.write(list(map(local, tensors)), row)


def collect(tensor: Tensor, ranks: Ranks, into: Tensor | None = None) -> Tensor:
    """Return the whole tensor at the head, where one that was sharded is spooled. Other ranks get their own."""
    if not is_shard(tensor):
        return tensor
    whole = (spool.empty_like(tensor) if into is None else into) if ranks.is_head else None
    for bucket in make_buckets([tensor.numel()]):
        row = read(bucket, [tensor], tensor.dtype, CPU, ranks)
        if whole is not None:
            bucket.write([whole], row)
    return local(tensor) if whole is None else whole


def hand_out(whole: Tensor | None, tensor: Tensor, ranks: Ranks) -> None:
    """Give every rank's tensor the values of a whole one, which only the head has."""
    if len(ranks.numbers) == 1 and not is_shard(tensor):
        assert whole is not None
        tensor.copy_(whole)
        return
    for bucket in make_buckets([tensor.numel()]):
        row = None if whole is None else bucket.read([whole], tensor.dtype, whole.device)
        write(bucket, [tensor], row, tensor.dtype, ranks)


def any_sharded(tensors: Iterable[Tensor]) -> bool:
    return any(map(is_shard, tensors))


def _span(tensor: Any) -> range:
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


def _wire_device(ranks: Ranks) -> torch.device:
    if "nccl" in dist.get_backend(ranks.process_group):
        return torch.device("cuda", torch.cuda.current_device())
    return CPU
