"""A module's trained parameters, and its buffers, as flat vectors."""

import zlib
from collections.abc import Iterable, Mapping
from itertools import accumulate

import torch
from torch import Tensor, nn

from thinwire.errors import InputError
from thinwire.network.team import Team, raw_bytes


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

    def view(self, rows: Tensor, tensor: Tensor) -> Tensor:
        """The part of each row that stands for one of the module's tensors."""
        start, strides = self._places[id(tensor)]
        return rows.as_strided(
            (rows.shape[0], *tensor.shape), (rows.stride(0), *strides), rows.storage_offset() + start
        )

    def flatten(
        self, dtype: torch.dtype, tensors: Iterable[Tensor] | None = None, lead: tuple[int, ...] = ()
    ) -> Tensor:
        """A copy of the module's own values, or of `tensors`, whose first axes are `lead`."""
        parts = [t.detach().reshape(*lead, -1).to(dtype) for t in tensors or self.tensors.values()]
        return torch.cat(parts, -1) if parts else torch.zeros(*lead, 0, dtype=dtype)

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """The last axis, cut into the tensors."""
        parts, lead = flat.split(self.sizes, -1) if self.sizes else (), flat.shape[:-1]
        return {name: p.view(lead + shape) for name, p, shape in zip(self.tensors, parts, self.shapes, strict=True)}

    def cast(self, values: Mapping[str, Tensor], copy: bool = False) -> dict[str, Tensor]:
        """Each value in the type that the module uses for it."""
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


def is_plain(buffer: Tensor) -> bool:
    """Whether a buffer could be state. One that is sparse, complex, expanded or made for inference is a constant."""
    if buffer.layout != torch.strided or buffer.is_complex() or buffer.is_inference():
        return False
    return all(stride or size <= 1 for stride, size in zip(buffer.stride(), buffer.shape, strict=True))


def saved_buffers(module: nn.Module) -> Layout:
    """Buffers such as BatchNorm's statistics, which each agent keeps to itself."""
    saved = module.state_dict().keys()
    return Layout({name: buffer for name, buffer in module.named_buffers() if name in saved and is_plain(buffer)})


def varying_buffers(module: nn.Module, team: Team) -> Layout:
    """The saved buffers, and those others that have one shape but not the same values at every process."""
    saved = saved_buffers(module).tensors
    unsaved = {name: buffer for name, buffer in module.named_buffers() if name not in saved and is_plain(buffer)}
    everyones = team.gather({name: [list(b.shape), zlib.crc32(raw_bytes(b))] for name, b in unsaved.items()})
    for name in everyones[0]:
        shapes, checksums = zip(*(theirs.get(name, [None, None]) for theirs in everyones), strict=True)
        if shapes.count(shapes[0]) == len(shapes) and len(set(checksums)) > 1:
            saved[name] = unsaved[name]
    return Layout(saved)


def mean_buffers(buffers: Layout, rows: Tensor, agents: int, team: Team) -> Tensor:
    """The buffers of the mean model, from the local agents' float64 `rows`.

    A running variance also takes in the spread of the agents' running means, which makes it that of the pooled data.
    """
    if not rows.numel():
        return rows[0]
    highest, lowest = team.reduce(torch.stack([rows.amax(0), -rows.amin(0)]), "max")
    mean = torch.where(highest == -lowest, highest, team.reduce(rows.sum(0)) / agents)  # constants stay exact
    spread = buffers.views(team.reduce((rows - mean).square().sum(0)) / agents)
    for (name, value), top in zip(buffers.views(mean).items(), buffers.views(highest).values(), strict=True):
        partner = name.removesuffix("running_var") + "running_mean"
        if not buffers.tensors[name].is_floating_point():
            value.copy_(top)
        elif name.endswith("running_var") and partner in spread:
            value += spread[partner]
    return mean


@torch.no_grad()
def start_alike(module: nn.Module, team: Team, only_if_weights_differ: bool = False) -> list[str]:
    """Give every process rank 0's weights and buffers. Sends only the tensors that differ, and returns their names."""
    if team.size == 1:
        return []
    tensors = {name: value for name, value in module.state_dict().items() if isinstance(value, Tensor)}
    trained = {name for name, parameter in module.named_parameters() if parameter.requires_grad}
    ours = {
        name: [f"{tuple(t.shape)} {t.dtype}", name in trained, zlib.crc32(raw_bytes(t))] for name, t in tensors.items()
    }
    first, *others = team.gather(ours)
    for rank, theirs in enumerate(others, 1):
        for name in first | theirs:
            if first.get(name, [])[:2] != theirs.get(name, [])[:2]:
                raise InputError(
                    f"the models of rank 0 and rank {rank} differ in the shape, type or freezing of {name!r}"
                )
    differing = {name: tensors[name].clone() for name in first if any(theirs[name] != first[name] for theirs in others)}
    if only_if_weights_differ and differing.keys().isdisjoint(dict(module.named_parameters())):
        return []
    for name, value in team.broadcast_tensors(differing).items():
        tensors[name].copy_(value)
    return list(differing)


def require_usable(tensors: Iterable[Tensor], what: str) -> None:
    for kind in {tensor.device.type for tensor in tensors} & {"mps", "meta"}:
        raise InputError(f'{what} is on "{kind}", and thinwire runs on the CPU and CUDA only. Call .cpu() on it')
