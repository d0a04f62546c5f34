"""Several processes' copies of one model: making them alike, and their mean."""

import logging
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from thinwire.errors import InputError, RunError
from thinwire.exchange.statistics import LEFT_OUT, layers_left_out, lengths_of
from thinwire.objectives.flat import Layout, frozen_parameters, is_plain, saved_buffers
from thinwire.sites.team import SiteTeam
from thinwire.transport.collectives import Collectives
from thinwire.transport.tensors import checksum

log = logging.getLogger("thinwire")


def _varying_buffers(module: nn.Module, team: Collectives) -> Layout:
    """The saved buffers, and those others that have one shape but not the same values at every process."""
    saved = saved_buffers(module).tensors
    unsaved = {name: buffer for name, buffer in module.named_buffers() if name not in saved and is_plain(buffer)}
    everyones = team.gather({name: [list(b.shape), checksum(b)] for name, b in unsaved.items()})
    for name in everyones[0]:
        shapes, checksums = zip(*(theirs.get(name, [None, None]) for theirs in everyones), strict=True)
        if shapes.count(shapes[0]) == len(shapes) and len(set(checksums)) > 1:
            saved[name] = unsaved[name]
    return Layout(saved)


def equal_everywhere(tensors: Mapping[str, Tensor], team: Collectives) -> list[str]:
    """The names of the tensors that have the same bits at every process."""
    everyones = team.gather({name: checksum(tensor) for name, tensor in tensors.items()})
    return [name for name in tensors if len({theirs.get(name) for theirs in everyones}) == 1]


def average_untrained(
    module: nn.Module, team: Collectives, refuse_wild: bool, sparing: Collection[str] = ()
) -> list[str]:
    """Give the module the mean of the buffers and of the frozen tensors that differ, with one agent at each process.

    A process with statistics that are not sound is left out. Returns the names of those frozen tensors.
    """
    frozen_names = team.gather(list(frozen_parameters(module)))
    frozen_at_all = set(frozen_names[0]).intersection(*frozen_names)
    frozen = {name: p for name, p in module.named_parameters() if name in frozen_at_all and name not in sparing}
    equal = equal_everywhere(frozen, team)
    changed = {name: tensor for name, tensor in frozen.items() if name not in equal}
    statistics = Layout(_varying_buffers(module, team).tensors | changed)
    left_out = layers_left_out(dict(enumerate(team.gather(lengths_of(statistics.tensors)))), refuse_wild)
    sound = [rank for rank, layers in left_out.items() if not layers]
    if not sound:
        raise RunError("every rank has buffers that are not finite, or are wild, so they cannot be averaged")
    if unsound := [f"rank {rank}" for rank in left_out if rank not in sound]:
        log.warning(LEFT_OUT, ", ".join(unsound))
    row = statistics.flatten(torch.float64)[None]
    statistics.load(mean_buffers(statistics, row if team.rank in sound else row[:0], len(sound), team))
    return list(changed)


def mean_buffers(buffers: Layout, rows: Tensor, agents: int, team: Collectives) -> Tensor:
    """The buffers of the mean model, from the local agents' float64 `rows`.

    A running variance also takes in the spread of the agents' running means, which makes it that of the pooled data.
    """
    if not rows.shape[1]:
        return rows.new_zeros(0)
    nothing = rows.new_full((1, rows.shape[1]), -torch.inf)  # all of a process's agents may have left
    highest, lowest = team.reduce(torch.stack([torch.cat([side, nothing]).amax(0) for side in (rows, -rows)]), "max")
    mean = torch.where(highest == -lowest, highest, team.reduce(rows.sum(0)) / agents)  # constants stay exact
    spreads = buffers.views(team.reduce((rows - mean).square().sum(0)) / agents)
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
    ours = {name: [f"{tuple(t.shape)} {t.dtype}", name in trained, checksum(t)] for name, t in tensors.items()}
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
