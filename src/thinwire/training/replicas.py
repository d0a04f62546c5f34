"""Several processes' copies of one model: making them alike, and their mean."""

import zlib
from collections.abc import Collection

import torch
from torch import Tensor, nn

from thinwire.errors import InputError
from thinwire.objectives.flat import Layout, is_plain, saved_buffers
from thinwire.sites.team import SiteTeam
from thinwire.transport.collectives import Collectives
from thinwire.transport.tensors import raw_bytes


def _varying_buffers(module: nn.Module, team: Collectives) -> Layout:
    """The saved buffers, and those others that have one shape but not the same values at every process."""
    saved = saved_buffers(module).tensors
    unsaved = {name: buffer for name, buffer in module.named_buffers() if name not in saved and is_plain(buffer)}
    everyones = team.gather({name: [list(b.shape), zlib.crc32(raw_bytes(b))] for name, b in unsaved.items()})
    for name in everyones[0]:
        shapes, checksums = zip(*(theirs.get(name, [None, None]) for theirs in everyones), strict=True)
        if shapes.count(shapes[0]) == len(shapes) and len(set(checksums)) > 1:
            saved[name] = unsaved[name]
    return Layout(saved)


def average_buffers(module: nn.Module, team: Collectives) -> None:
    """Give the module the buffers of the mean model, with one agent at each process."""
    buffers = _varying_buffers(module, team)
    buffers.load(mean_buffers(buffers, buffers.flatten(torch.float64)[None], team.size, team))


def mean_buffers(buffers: Layout, rows: Tensor, agents: int, team: Collectives) -> Tensor:
    """The buffers of the mean model, from the local agents' float64 `rows`."""
    if not rows.shape[1]:
        return rows.new_zeros(0)
    nothing = rows.new_full((1, rows.shape[1]), -torch.inf)  # all of a process's agents may have left
    highest, lowest = team.reduce(torch.stack([torch.cat([side, nothing]).amax(0) for side in (rows, -rows)]), "max")
    mean = torch.where(highest == -lowest, highest, team.reduce(rows.sum(0)) / agents)  # constants stay exact
    return pooled_buffers(buffers, mean, team.reduce((rows - mean).square().sum(0)) / agents, highest)


def pooled_buffers(buffers: Layout, mean: Tensor, spread: Tensor, highest: Tensor) -> Tensor:
    """From the mean, variance and maximum of the agents' buffers. It changes `mean`.

    A running variance also takes in the spread of the agents' running means, which makes it that of the pooled data.
    """
    spreads = buffers.views(spread)
    for (name, value), top in zip(buffers.views(mean).items(), buffers.views(highest).values(), strict=True):
        partner = name.removesuffix("running_var") + "running_mean"
        if not buffers.tensors[name].is_floating_point():
            value.copy_(top)
        elif name.endswith("running_var") and partner in spreads:
            value += spreads[partner]
    return mean


@torch.no_grad()
def start_alike(
    module: nn.Module, team: Collectives, only_if_weights_differ: bool = False, sparing: Collection[str] = ()
) -> list[str]:
    """Give every process rank 0's weights and buffers. Sends only the tensors that differ, and returns their names."""
    if team.size == 1:
        return []
    tensors = {name: t for name, t in module.state_dict().items() if isinstance(t, Tensor) and name not in sparing}
    trained = {name for name, parameter in module.named_parameters() if parameter.requires_grad}
    if isinstance(team, SiteTeam):
        team.start_alike(tensors, trained)
        return []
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
