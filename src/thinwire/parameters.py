"""A module's trained parameters, and its buffers, as flat vectors."""

from collections.abc import Iterable, Mapping
from itertools import accumulate

import torch
from torch import Tensor, nn

from thinwire.errors import InputError


class Layout:
    """Named tensors laid end to end."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = dict(tensors)
        self.shapes = tuple(tuple(tensor.shape) for tensor in tensors.values())
        self.sizes = [tensor.numel() for tensor in tensors.values()]
        starts = zip(tensors.values(), accumulate(self.sizes, initial=0), strict=False)
        self._places = {id(t): (start, torch.empty(t.shape, device="meta").stride()) for t, start in starts}

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._places

    @property
    def precision(self) -> torch.dtype:
        """The coarsest of the tensors' types."""
        return max((tensor.dtype for tensor in self.tensors.values()), key=lambda dtype: torch.finfo(dtype).eps)

    def start_of(self, tensor: Tensor) -> int:
        return self._places[id(tensor)][0]

    def view(self, rows: Tensor, tensor: Tensor) -> Tensor:
        """The part of each row that stands for one of the module's tensors."""
        start, strides = self._places[id(tensor)]
        return rows.as_strided(
            (rows.shape[0], *tensor.shape), (rows.stride(0), *strides), rows.storage_offset() + start
        )

    def flatten(
        self, dtype: torch.dtype, tensors: Iterable[Tensor] | None = None, lead: tuple[int, ...] = ()
    ) -> Tensor:
        """Return a copy of the module's own values, or of `tensors`, whose first axes are `lead`."""
        parts = [t.detach().reshape(*lead, -1).to(dtype) for t in tensors or self.tensors.values()]
        return torch.cat(parts, -1) if parts else torch.zeros(*lead, 0, dtype=dtype)

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """Return the last axis, cut into the tensors."""
        parts = flat.split(self.sizes, -1) if self.sizes else ()
        lead = flat.shape[:-1]
        return {name: p.view(lead + shape) for name, p, shape in zip(self.tensors, parts, self.shapes, strict=True)}

    def cast(self, values: Mapping[str, Tensor], copy: bool = False) -> dict[str, Tensor]:
        """Return each value in the type that the module uses for it."""
        return {name: value.to(self.tensors[name].dtype, copy=copy) for name, value in values.items()}

    @torch.no_grad()
    def load(self, flat: Tensor) -> None:
        for name, value in self.views(flat).items():
            self.tensors[name].copy_(value)

    @torch.no_grad()
    def change_from(self, flat: Tensor) -> Tensor | None:
        """How the tensors have been changed since `load(flat)`, if they have. Rounding to their type is no change."""
        pairs = list(zip(self.tensors.values(), self.views(flat).values(), strict=True))
        if flat.is_cpu and all(torch.equal(now, was.to(now.dtype)) for now, was in pairs):  # a GPU would have to wait
            return None
        return self.flatten(flat.dtype, [torch.where(now == was.to(now.dtype), 0, now - was) for now, was in pairs])

    def mean(self, rows: Tensor) -> Tensor:
        """The mean of several flat copies, in which constants stay exact and counters whole."""
        mean = torch.where((rows == rows[0]).all(0), rows[0], rows.mean(0))
        for name, value in self.views(mean).items():
            if not self.tensors[name].is_floating_point():
                value.round_()
        return mean


def trained_parameters(module: nn.Module) -> Layout:
    """Tied parameters come once, and frozen ones not at all."""
    parameters = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
    if any(isinstance(p, nn.UninitializedParameter) or p.is_complex() for p in parameters.values()):
        raise InputError("the model has lazy or complex parameters. Call it once on a batch first, and keep it real")
    if not parameters:
        raise InputError("the model has no parameter that requires a gradient, so there is nothing to train")
    return Layout(parameters)


def frozen_parameters(module: nn.Module) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in module.named_parameters() if not parameter.requires_grad}


def is_plain(buffer: Tensor) -> bool:
    """Whether a buffer could be state. One that is sparse, complex, expanded or made for inference is a constant."""
    if buffer.layout != torch.strided or buffer.is_complex() or buffer.is_inference():
        return False
    return all(stride or size <= 1 for stride, size in zip(buffer.stride(), buffer.shape, strict=True))


def saved_buffers(module: nn.Module) -> Layout:
    """Buffers such as BatchNorm's statistics, which each agent keeps to itself."""
    saved = module.state_dict().keys()
    return Layout({name: buffer for name, buffer in module.named_buffers() if name in saved and is_plain(buffer)})


def require_usable(tensors: Iterable[Tensor], what: str) -> None:
    if unusable := {tensor.device.type for tensor in tensors} & {"mps", "meta"}:
        kind = min(unusable)
        raise InputError(f'{what} is on "{kind}", and thinwire runs on the CPU and CUDA only. Call .cpu() on it')
