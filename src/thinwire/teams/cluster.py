"""The team of processes that were started together. One process alone is such a team too."""

import logging
from collections.abc import Collection, Mapping
from functools import reduce
from typing import Any

import torch
from torch import nn

from thinwire.differences import first_difference, short
from thinwire.errors import InputError
from thinwire.exchange.buckets import make_buckets
from thinwire.exchange.gauged import GaugedTransport, require_all_sound
from thinwire.exchange.network import Network, NetworkPlan
from thinwire.exchange.soundness import Gauge
from thinwire.teams.buffers import differing, mean_untrained
from thinwire.teams.groups import Ranks, SiteGroup
from thinwire.teams.part import POINT, Part
from thinwire.teams.starting import forms_of, require_same_forms, starting_tensors
from thinwire.teams.sums import Sums, add_over_ranks
from thinwire.teams.team import IsStopped, Mean, Rejoin, never
from thinwire.transport.collectives import Collectives
from thinwire.transport.tensors import Tensors, for_travel

log = logging.getLogger("thinwire")


class Cluster:
    """A `Team` whose ranks all reach each other. None can leave or join, so many of its calls have nothing to do.

    Args:
        ranks: the processes. By default, this one alone.
        gauge: with one, every frame is checked, and an unsound model stops all ranks.
        noun: what messages call a member. Under `Gossip` and `Relay` each is a site, or the head of one.
    """

    graph = None
    links = None
    is_founder = True
    is_in_lockstep = True
    has_point = True

    def __init__(self, ranks: Collectives | None = None, gauge: Gauge | None = None, noun: str = "rank") -> None:
        self._ranks = ranks or Collectives()
        self.everyone = self._ranks
        self.in_step = self._ranks
        self.reporters = self._ranks
        self.gauge = gauge
        self.group = SiteGroup(self._ranks.rank, self._ranks.size, Ranks())
        self._noun = noun
        self.name = self._name_of(self.group.site)

    # Setting up

    def require_alike(self, settings: dict[str, Any]) -> None:
        first, *others = self._ranks.gather(settings)
        for rank, theirs in enumerate(others, 1):
            if difference := first_difference(first, theirs):
                key, at_first, at_other = difference
                raise InputError(
                    f"ranks differ in {key}: {short(at_first)} at rank 0, {short(at_other)} at rank {rank}"
                )

    def start_alike(self, module: nn.Module, foreign: Collection[str] = ()) -> None:
        self._take_rank_zeros(self._unlike_rank_zeros(module, foreign))

    def link_to_server(self, parameters: int) -> None:
        """Do nothing, as every rank reaches rank 0."""

    def lock_step(self, parameters: int) -> None:
        """Do nothing, as ranks always wait for each other."""

    def network(self, plan: NetworkPlan, part: int = 0) -> Network:
        network = Network(plan, self._ranks)
        if self.gauge and self._ranks.size > 1:
            network.traffic.transport = GaugedTransport(self._ranks.transport, self.gauge, self._name_of)
        return network

    def add_part(self, part: Part, rejoin: Rejoin) -> None:
        """Do nothing, as each part has a cluster object of its own."""

    def join(self) -> None:
        """Do nothing, as no rank comes late."""

    # Training

    def open_links(self, is_stopped: IsStopped = never) -> None:
        """Do nothing, as the ranks are connected from the start."""

    def require_equal_start(self, part: Part) -> None:
        """Start all ranks from rank 0's weights again, if they have come to differ."""
        unlike = self._unlike_rank_zeros(part.module, part.foreign)
        if unlike.keys().isdisjoint(dict(part.module.named_parameters())):
            return
        self._take_rank_zeros(unlike)
        log.warning(
            "the %ss' weights have come to differ, as in %r, so all start from rank 0's", self._noun, next(iter(unlike))
        )

    def keep_up(self, part: Part, is_stopped: IsStopped = never) -> None:
        """Do nothing, as no rank falls behind."""

    def mean(self, part: Part, is_stopped: IsStopped = never) -> Mean:
        part.end_rounds()
        if self.gauge and self.group.sites > 1:
            require_all_sound(part.gauged_weights(), self.gauge, self._ranks)
        refuse_wild = self.gauge is not None and self.gauge.refuses_wild
        tensors = _mean_weights(part, self._ranks) | mean_untrained(part, self._ranks, refuse_wild)
        return Mean(tensors, self._site_names())

    def pool(self, tensors: Tensors) -> Sums:
        return add_over_ranks(tensors, self._ranks)._replace(sites=self._site_names())

    # Saving

    def history(self) -> None:
        return None

    def shared_facts(self) -> None:
        return None

    def go_back_to(self, part: Part, history: Mapping[str, Any] | None) -> None:
        """Do nothing, as all ranks load the same step."""

    def _site_names(self) -> list[str]:
        return [str(site) for site in range(self.group.sites)]

    def _name_of(self, number: int) -> str:
        return f"{self._noun} {number}"

    def _unlike_rank_zeros(self, module: nn.Module, foreign: Collection[str]) -> Tensors:
        """Return the module's tensors that differ at some rank from rank 0's. Models of another form are refused."""
        if self._ranks.size == 1:
            return {}
        tensors, trainable = starting_tensors(module, foreign)
        first_forms, *other_forms = self._ranks.gather(forms_of(tensors, trainable))
        for rank, forms in enumerate(other_forms, 1):
            require_same_forms(first_forms, forms, "rank 0", f"rank {rank}")
        return differing({name: tensors[name] for name in first_forms}, self._ranks)

    @torch.no_grad()
    def _take_rank_zeros(self, tensors: Tensors) -> None:
        for tensor in tensors.values():
            for bucket in make_buckets([tensor.numel()]):
                row = bucket.read([tensor], tensor.dtype, torch.device("cpu"))
                bucket.write([tensor], self._ranks.broadcast_tensors({"": row})[""])


def _mean_weights(part: Part, ranks: Collectives) -> Tensors:
    """Return the mean of a part's weights, on the CPU. A parameter that is equal at all ranks keeps every bit."""
    weights = for_travel(part.weights())
    parameters = weights
    if POINT in weights:
        sizes = [part.module.get_parameter(name).numel() for name in part.trained]
        parameters = dict(zip(part.trained, weights[POINT].split(sizes), strict=True))
    unequal = list(differing(parameters, ranks).values())
    dtype = reduce(torch.promote_types, (tensor.dtype for tensor in unequal), torch.float32)
    share_is_one_in = sum(ranks.gather(part.weight)) / part.weight
    for bucket in make_buckets([tensor.numel() for tensor in unequal]):
        row = bucket.read(unequal, dtype, torch.device("cpu"))
        bucket.write(unequal, ranks.reduce(row / share_is_one_in))
    return weights
