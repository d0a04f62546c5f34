"""Tensors as bytes."""

import zlib

import safetensors.torch
import torch
from torch import Tensor

from thinwire.errors import RunError

Tensors = dict[str, Tensor]


def pack(tensors: Tensors) -> bytes:
    return safetensors.torch.save({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()})


def unpack(data: bytes) -> Tensors:
    try:
        return safetensors.torch.load(data)
    except safetensors.SafetensorError as error:
        raise RunError(f"a peer sent damaged tensors: {error}") from error


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def checksum(tensor: Tensor) -> int:
    return zlib.crc32(raw_bytes(tensor))
