"""Tensors as bytes, for sending, saving and comparing. The format is safetensors, which can hold no code."""

import zlib
from collections.abc import Collection

import safetensors.torch
import torch
from torch import Tensor

from thinwire.errors import RunError
from thinwire.transport import spool

Tensors = dict[str, Tensor]


def pack(tensors: Tensors) -> bytes:
    """Return the tensors, with their names, shapes and types, as bytes."""
    return safetensors.torch.save({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()})


def unpack(data: bytes) -> Tensors:
    """Read what a peer has packed, onto the CPU."""
    try:
        return safetensors.torch.load(data)
    except safetensors.SafetensorError as error:
        raise RunError(f"a peer sent damaged tensors: {error}") from error


def raw_bytes(tensor: Tensor) -> memoryview:
    """Return only the tensor's values as bytes, with no copy if it is contiguous and on the CPU."""
    flat = tensor.detach().cpu().contiguous().reshape(-1)
    return flat.view(torch.uint8).numpy().data


def checksum(tensor: Tensor) -> int:
    """Return a CRC-32 of the tensor's values, by which peers can compare tensors without sending them."""
    return zlib.crc32(raw_bytes(tensor))


def travel_type(tensor: Tensor) -> torch.dtype:
    """Return the type in which a model's tensor is sent and averaged. Half precision is too coarse to add up."""
    return torch.promote_types(tensor.dtype, torch.float32) if tensor.is_floating_point() else tensor.dtype


def for_travel(tensors: Tensors, names: Collection[str] | None = None) -> Tensors:
    """Return spooled copies in their `travel_type`, of the tensors with these names or of all."""
    chosen = {name: tensor for name, tensor in tensors.items() if names is None or name in names}
    return {name: spool.copy_of(tensor, travel_type(tensor)) for name, tensor in chosen.items()}
