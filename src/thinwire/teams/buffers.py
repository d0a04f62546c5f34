"""The mean of what no gradient trains, over a cluster: buffers, and frozen tensors that something else has changed."""

import logging
from collections.abc import Mapping

import torch
from torch import Tensor

from thinwire.errors import RunError
from thinwire.exchange.statistics import LEFT_OUT, layers_left_out, lengths_of, running_mean_of
from thinwire.parameters import Layout, frozen_parameters, is_plain
from thinwire.teams.part import Part
from thinwire.transport.collectives import Collectives
from thinwire.transport.tensors import Tensors, checksum

log = logging.getLogger("thinwire")


def mean_buffers(buffers: Layout, rows: Tensor, agents: float, ranks: Collectives, weight: float = 1) -> Tensor:
    """Return the mean of all `agents`' buffers as one row, given the local agents' `rows` in float64.

    A constant stays exact, and a counter becomes the highest. A running variance also takes in the spread of the
    agents' running means, which makes it that of the pooled data.

    Each local agent counts `weight` times, and `agents` is the sum of all agents' weights.
    """
    if not rows.shape[1]:
        return rows.new_zeros(0)
    nothing = rows.new_full((1, rows.shape[1]), -torch.inf)  # all of a process's agents may have left
    local_extremes = torch.stack([torch.cat([side, nothing]).amax(0) for side in (rows, -rows)])
    highest, negated_lowest = ranks.reduce(local_extremes, "max")
    is_constant = highest == -negated_lowest
    mean = torch.where(is_constant, highest, ranks.reduce(weight * rows.sum(0)) / agents)
    spreads = buffers.views(ranks.reduce(weight * (rows - mean).square().sum(0)) / agents)
    highest_of = buffers.views(highest)
    for name, value in buffers.views(mean).items():
        if not buffers.tensors[name].is_floating_point():
            value.copy_(highest_of[name])
        elif (running_mean := running_mean_of(name)) in spreads:
            value += spreads[running_mean]
    return mean


def mean_untrained(part: Part, ranks: Collectives, refuse_wild: bool) -> Tensors:
    """Return the mean of a part's buffers and of its frozen tensors that differ, with one agent at each rank.

    A rank whose values are not sound is left out.
    """
    statistics = Layout(_varying_buffers(part, ranks) | _varying_frozen(part, ranks))
    lengths = dict(enumerate(ranks.gather(lengths_of(statistics.tensors))))
    left_out = layers_left_out(lengths, refuse_wild)
    unsound = [rank for rank, layers in left_out.items() if layers]
    if len(unsound) == ranks.size:
        raise RunError("every rank has buffers that are not finite, or are wild, so they cannot be averaged")
    if unsound:
        log.warning(LEFT_OUT, ", ".join(f"rank {rank}" for rank in unsound))
    row = statistics.flatten(torch.float64)[None]
    share = row[:0] if ranks.rank in unsound else row
    total_weight = sum(weight for rank, weight in enumerate(ranks.gather(part.weight)) if rank not in unsound)
    return statistics.views(mean_buffers(statistics, share, total_weight, ranks, part.weight))


def differing(tensors: Mapping[str, Tensor], ranks: Collectives) -> Tensors:
    """Return those of the tensors that do not have the same bits at every rank."""
    checksums = ranks.gather({name: checksum(tensor) for name, tensor in tensors.items()})
    return {name: tensor for name, tensor in tensors.items() if len({theirs.get(name) for theirs in checksums}) > 1}


def _varying_buffers(part: Part, ranks: Collectives) -> Tensors:
    """Return the saved buffers, and those others that have one shape but not the same values at every rank."""
    saved = part.buffers()
    shared = {name: buffer for name, buffer in part.module.named_buffers() if name not in part.personal}
    unsaved = {name: buffer for name, buffer in shared.items() if name not in saved and is_plain(buffer)}
    first, *others = ranks.gather({name: list(buffer.shape) for name, buffer in unsaved.items()})
    alike = {name: unsaved[name] for name in first if all(theirs.get(name) == first[name] for theirs in others)}
    return saved | differing(alike, ranks)


def _varying_frozen(part: Part, ranks: Collectives) -> Tensors:
    """Return the parameters that are frozen at every rank and yet differ, as a moving average does."""
    frozen = frozen_parameters(part.module)
    names = set(frozen).intersection(*ranks.gather(list(frozen)))
    names.difference_update(part.trained, part.foreign, part.personal)
    return differing({name: tensor for name, tensor in frozen.items() if name in names}, ranks)
