"""Sums of named tensors over a team: how they add up, and what comes back."""

from collections.abc import Iterable
from typing import NamedTuple

from thinwire.transport.collectives import Collectives
from thinwire.transport.tensors import Tensors, pack, unpack


class Sums(NamedTuple):
    """The sums over some members. A name that a member does not give counts as zero there."""

    tensors: Tensors
    sites: list[str]
    """The names of those whose tensors are in it."""
    clashes: list[str]
    """The names that members gave in different shapes. They are not among the `tensors`."""


def add(parts: Iterable[Sums]) -> Sums:
    tensors: Tensors = {}
    sites: list[str] = []
    clashes: set[str] = set()
    for part in parts:
        sites += part.sites
        clashes.update(part.clashes)
        for name, tensor in part.tensors.items():
            if name not in tensors:
                tensors[name] = tensor
            elif tensors[name].shape == tensor.shape:
                tensors[name] = tensors[name] + tensor
            else:
                clashes.add(name)
    sound = {name: tensor for name, tensor in tensors.items() if name not in clashes}
    return Sums(sound, sites, sorted(clashes))


def add_over_ranks(tensors: Tensors, ranks: Collectives) -> Sums:
    """Return the sums over all ranks, at every rank. It names no sites."""
    total = add(Sums(unpack(data), [], []) for data in ranks.collect(pack(tensors)))
    return Sums(ranks.broadcast_tensors(total.tensors), [], ranks.gather(total.clashes)[0])
