"""What each site puts into a mean, and how those shares add up."""

from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from thinwire.exchange.buckets import BUCKET
from thinwire.exchange.soundness import Extremes
from thinwire.exchange.statistics import layer_of, layers_left_out, running_mean_of
from thinwire.sites.messages import Claim, PointFacts, Waiting
from thinwire.sites.model import SiteModel
from thinwire.sites.tree import Tree
from thinwire.transport import spool
from thinwire.transport.tensors import Tensors, for_travel


class Share(NamedTuple):
    """The mean of some sites' tensors."""

    tensors: Tensors
    weights: dict[str, float]
    """For each tensor, the sum of the weights of the sites in it. A site's weight is 1, unless it has given one."""


class View(Tree):
    """All sites in a mean, once each of them waits and both ends agree on every connection.

    Each works out the same tree from it, and the same verdict on which shares are sound.
    """

    def __init__(self, notes: list[Waiting]) -> None:
        super().__init__(notes)
        claims = {note.claim.point.site: note.claim for note in notes if note.claim}
        self.claims = {site: claim for site, claim in claims.items() if not _is_wild(claim, claims.values())}
        """Of the sites whose weights go into the mean."""
        checksums = [claim.checksums for claim in self.claims.values()]
        are_equal = len(checksums) == len(notes) and all(each and each == checksums[0] for each in checksums)
        self.holders = [note.process for note in notes] if are_equal else []
        """All processes, if all have the same weights already. Those then stay where they are."""

    @cached_property
    def left_out(self) -> dict[str, set[str]]:
        """For each of those sites, the layers whose statistics do not."""
        lengths = {site: claim.lengths for site, claim in self.claims.items()}
        refuse_wild = any(claim.point.reading.refuses_wild for claim in self.claims.values())
        return layers_left_out(lengths, refuse_wild)

    def share_of(self, site: str, model: SiteModel) -> Share:
        if site not in self.claims:
            return Share({}, {})
        statistics = {name for claim in self.claims.values() for name in claim.lengths}
        wanted = {name for name in statistics if layer_of(name) not in self.left_out[site]}
        weights = {} if self.holders else model.weights()
        tensors = for_travel(weights) | for_travel(model.others(), wanted)
        return Share(tensors, {name: model.weight_of(name) for name in tensors})

    def mean_point(self) -> PointFacts:
        """Return how far the mean is trained, for a site that takes it as its point."""
        points = [claim.point for claim in self.claims.values()]
        furthest = max(points, key=lambda point: point.step)
        extremes = Extremes(*map(max, zip(*(point.extremes for point in points), strict=True)))
        return furthest.model_copy(update={"extremes": extremes})


def merge(one: Share, other: Share) -> Share:
    """Return the mean over the sites of both. A value that is equal in both keeps every bit."""
    tensors = one.tensors | other.tensors
    weights = {name: one.weights.get(name, 0) + other.weights.get(name, 0) for name in tensors}
    in_both = one.tensors.keys() & other.tensors.keys()
    for name in in_both:
        weight = other.weights[name] / weights[name]
        tensors[name] = _between(one.tensors[name], other.tensors[name], weight)
        # A running variance also takes in the spread of the running means, which makes it that of the pooled data.
        if (means := running_mean_of(name)) in in_both:
            tensors[name] += weight * (1 - weight) * (one.tensors[means] - other.tensors[means]).square()
    return Share(tensors, weights)


def _between(one: Tensor, other: Tensor, weight: float) -> Tensor:
    if not one.is_floating_point():
        return torch.maximum(one, other)  # a counter
    mean = spool.empty_like(one)
    pieces = (tensor.reshape(-1).split(BUCKET) for tensor in (mean, one, other))
    for out, ours, theirs in zip(*pieces, strict=True):
        torch.where(ours == theirs, ours, ours.lerp(theirs, weight), out=out)
    return mean


def _is_wild(claim: Claim, claims: Collection[Claim]) -> bool:
    """Tell whether a share has moved too far to go into the mean.

    Only moves count here, as no tracker goes into a mean. So the calmest site always stays.
    """
    return any(claim.point.reading.move > other.point.reading.move_limit for other in claims)
