"""`LocalGossip` around a user's own optimizer, with one site per process or per group of them."""

import json
import logging
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import torch
from pydantic import Field, StrictBool
from torch import nn

from thinwire import kernels
from thinwire.compressors import Compressor
from thinwire.compressors.count import Count
from thinwire.differences import first_difference
from thinwire.errors import InputError
from thinwire.exchange import buckets
from thinwire.exchange.network import NetworkPlan
from thinwire.exchange.statistics import finite_names, require_still_finite
from thinwire.exchange.traffic import NOTHING_SENT
from thinwire.frontends.gossip_part import GossipPart, context_of, naming_uneven_steps
from thinwire.frontends.learning_rates import warn_of_unlike_rates
from thinwire.frontends.loop_faults import refuse_ddp_beyond, refuse_sharding
from thinwire.frontends.meeting import graph_over, lag_for, meet_for_gossip
from thinwire.frontends.personal import Personal, read_patterns
from thinwire.frontends.point_copies import Findings, PointCopies
from thinwire.frontends.pooling import Pooled, as_given, as_tensors
from thinwire.frontends.rehearsal import refuse_self_tuning, refuse_undoing_weights, rehearse
from thinwire.frontends.torch_hooks import StepHooks, require_hookable
from thinwire.frontends.wrappers import has_groups, innermost, optimized_by, parameters_of
from thinwire.graphs.conditions import Conditions, Steps
from thinwire.graphs.graph import Graph
from thinwire.graphs.timetable import Timetable
from thinwire.methods.automatic import automatic_values, pinned
from thinwire.methods.gossip.local_gossip import LocalGossip
from thinwire.methods.schedule import Schedule
from thinwire.parameters import require_usable, trained_parameters
from thinwire.settings import Settings
from thinwire.store.states import GOSSIP_FORMAT, GossipState, read_gossip_state
from thinwire.training.driver import Driver
from thinwire.training.preparing import prepare_as_founders
from thinwire.training.settings import Seed, Timeout
from thinwire.transport.tensors import Tensors

log = logging.getLogger("thinwire")


class _Options(Settings):
    lag: Steps
    offload: StrictBool
    seed: Seed
    timeout: Timeout
    refuse_wild: StrictBool
    weight: Annotated[float, Field(ge=1e-12, le=1e12)] | None


class Gossip:
    """Lets sites train one model, each with its own loop and optimizer. Every few steps, neighbours exchange a round.

    It hooks into the optimizer's `step`, so the loop needs no change. `LocalGossip` has the equations. Every rank must
    make it, and take the same number of steps. With a `Site`, loop `while site.step < steps`, as that jumps ahead after
    an outage. At the end, all call `finish`.

    Args:
        model: its weights become rank 0's.
        optimizer: any `torch.optim.Optimizer`, or a wrapper of one. The parameters that it trains are exchanged.
        graph: a `Graph` over the sites, or anything that `Graph` takes. By default a ring. Or a `Site`.
        local_steps, compressor, consensus_step, tracking, outer_momentum: as in `LocalGossip`.
        weight: how much this site's data counts, such as its number of rows. By default all count alike.
        personal: the names of parameters and buffers that stay with this site, in which `*` stands for anything.
        lag: the steps that training runs on while a round travels.
        group: this site's process group, if it is a DDP job of its own.
        offload: keep the links' state in host memory, though the model is on a GPU.
        seed: for the compressor's draws.
        timeout: the seconds after which a silent peer counts as lost.
        refuse_wild: whether to refuse a round that moves over ten times as far as ours ever have.

    Example:
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
        >>> gossip = thinwire.Gossip(model, optimizer)
        >>> for step in range(50):
        ...     optimizer.zero_grad()
        ...     (model.weight - 3).square().sum().backward()
        ...     optimizer.step()
        >>> gossip.finish()  # under torchrun there would be a site for each process
        ['0']
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        graph: Any = None,
        *,
        local_steps: int = 10,
        compressor: Compressor | str = "bits:2",
        consensus_step: Schedule | float | str = "auto",
        tracking: bool = True,
        outer_momentum: float = 0.0,
        weight: float | None = None,
        personal: Sequence[str] | str = (),
        lag: int = 0,
        group: Any = None,
        offload: bool = False,
        seed: int = 0,
        timeout: float = 300.0,
        refuse_wild: bool = True,
    ) -> None:
        keys: dict[str, Any] = {
            "local_steps": local_steps,
            "compressor": compressor,
            "tracking": tracking,
            "consensus_step": consensus_step,
            "outer_momentum": outer_momentum,
        }
        self._given = LocalGossip(**keys, lr=Schedule(value=1.0))  # the optimizer has its own
        lag = lag_for(graph, lag)
        options = _Options(lag=lag, offload=offload, seed=seed, timeout=timeout, refuse_wild=refuse_wild, weight=weight)
        patterns = read_patterns(personal)
        if not isinstance(model, nn.Module) or not has_groups(optimizer):
            raise InputError("Gossip takes the model, then its optimizer, such as torch.optim.AdamW")
        if lag >= local_steps:
            log.warning("a link carries one round at a time, so with lag = %d some are left out. Lower it", lag)
        self._model = model
        self._optimizer = innermost(optimizer)
        self._has_stepped = False
        self._described = self._given.model_dump(mode="json", include=set(keys))
        """The settings that all sites must share, and that a saved state must fit."""
        self._described |= {"lag": options.lag, "seed": options.seed}
        if options.weight:
            self._described["weight"] = "given"
        if patterns:
            self._described["personal"] = patterns
        team = meet_for_gossip(graph, self._described, timeout, refuse_wild, group, parameters_of(self._optimizer))
        self._team = team
        kernels.share_threads()

        sites = team.group.sites
        has_rounds = sites > 1 or outer_momentum > 0
        with team.everyone.barrier():
            refuse_sharding(model, self._optimizer)
            self._personal = Personal(model, patterns)
            parameters, foreign = _split_parameters(model, self._optimizer, self._personal.names)
            require_hookable(self._optimizer)
            copies = PointCopies(optimizer, rehearse(self._optimizer) if has_rounds else Findings())
            if sites > 1:
                refuse_self_tuning(self._optimizer, copies.findings, tracking)
            if sites > 1 and options.weight and not tracking:
                refuse_undoing_weights(self._optimizer)
            refuse_ddp_beyond(team.group.ranks, self._optimizer)
            if sum(x.numel() for x in parameters.values()) > buckets.BUCKET:
                _require_share(self._given.compressor)
            chosen_graph = team.graph or graph_over(graph, sites, seed, "processes" if group is None else "groups")
            self._plan = self._make_plan(chosen_graph, parameters, options)
            method = prepare_as_founders(self._given, team, self._prepared)
        if not team.graph:
            self._described |= {"sites": sites, "checksum of the graph": chosen_graph.checksum}
        self._described["shape of"] = {name: list(parameter.shape) for name, parameter in parameters.items()}
        team.require_alike(self._described)
        warn_of_unlike_rates(self._optimizer, team.name, team.everyone)

        self._part = GossipPart(
            model, self._optimizer, parameters, foreign, copies, method, team, self._plan, options.lag, offload
        )
        self._part.keep_personal(self._personal)
        if options.weight:
            self._part.weigh(options.weight, self._weights_of_sites(options.weight))
        self._finite_buffers = finite_names(self._part.buffers())
        with copies.carrying_the_start():
            team.start_alike(model, self._part.foreign)
            self._driver = Driver(team, self._part)
            team.join()
        self._part.unseen.note_weights()
        if has_rounds:
            StepHooks(self._optimizer, self._before_step, self._part.correct_gradients, self._driver.end_step)

    @property
    def bytes_sent(self) -> int:
        """The payload of this rank's rounds."""
        return self._driver.counts["bytes"]

    @torch.no_grad()
    def finish(self) -> list[str]:
        """Make every model the mean model, and return the names of the sites in it. Without a `Site`, their numbers.

        Every rank must call this, at the same step. Training may go on after it.
        """
        if self._team.group.sites == 1:
            return ["0"]
        with naming_uneven_steps():
            with self._team.in_step.barrier():
                self._refuse_unseen_steps()
            # The links' public copies must begin at the weights from before the mean, as a neighbour's may have.
            self._driver.open_links()
            self._driver.start()
            mean = self._driver.mean()
            self._part.take_mean(mean.tensors)
        require_still_finite(self._part.buffers(), self._finite_buffers)
        return mean.sites

    @torch.no_grad()
    def pool(self, values: Mapping[str, Any]) -> Pooled:
        """Return the sums of some numbers and tensors over all sites, as a dict whose `sites` names those in it.

        Every rank must call this, at the same step. A name that a site does not give counts as zero there.
        """
        with naming_uneven_steps():
            with self._team.in_step.barrier():
                tensors = as_tensors(values)
            return as_given(self._driver.pool(tensors), values)

    @torch.no_grad()
    def state_dict(self) -> dict[str, Any]:
        """Return this site's state, with its trained weights and buffers. Like PyTorch's, it refers to live tensors."""
        part = self._part
        saved = GossipState(
            format=GOSSIP_FORMAT,
            step=self._driver.step,
            history=self._team.history(),
            settings=json.dumps(self._described),
            automatic=automatic_values(self._given, part.method),
            site=self._team.group.site,
            model={name: tensor.detach() for name, tensor in part.saved_tensors().items()},
            tracker=part.tracker_state(),
            rounds=part.rounds_state(),
        )
        return dict(saved)

    @torch.no_grad()
    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Go on from a state. Every rank must call this, with what its site's first rank saved.

        Load the optimizer's own state too.
        """
        with self._team.in_step.barrier():
            state = read_gossip_state(saved)
            self._require_ours(state)
            self._driver.require_one_step(state["step"], "sites")
        if self._part.network:
            self._part.network.traffic.settle()
        self._driver.stop(NOTHING_SENT)
        self._part.load_model(state)
        self._part.method = self._prepared(pinned(self._given, state["automatic"] or {}))
        self._driver.go_back_to(state["step"], state["history"])
        # A site that saved just after a rejoin had no method running. In lockstep nobody rejoins.
        if state["step"] and (state["rounds"] or self._team.is_in_lockstep):
            self._driver.start()
            self._part.load_method(state)

    def _before_step(self) -> None:
        self._part.before_step()
        if not self._has_stepped:  # by now a framework has put on its wrappers
            with self._team.in_step.barrier():
                refuse_sharding(self._model, self._optimizer)
                refuse_ddp_beyond(self._team.group.ranks, self._optimizer)
            self._has_stepped = True
        self._driver.begin_step()

    def _weights_of_sites(self, ours: float) -> list[float]:
        """Return the weight of each site that starts the run."""
        by_site: dict[int, float] = {}
        for site, weight in self._team.everyone.gather([self._team.group.site, ours]):
            if by_site.setdefault(site, weight) != weight:
                raise InputError(f"the ranks of site {site} give different weights. Give each the whole site's")
        return list(by_site.values())

    def _make_plan(self, graph: Graph, parameters: Tensors, options: _Options) -> NetworkPlan:
        # Even with no lag there is a timetable, for its copies on each link. Where neighbours are few, they take less
        # memory than a fixed graph's running sum.
        timetable = Timetable(Conditions(delay=options.lag), graph, options.seed)
        forget = max(1, Conditions().forget / self._given.local_steps)  # a debt is paid once a round, not every step
        context = context_of(parameters)
        return NetworkPlan(self._team.group.sites, graph, context, torch.device("cpu"), options.seed, timetable, forget)

    def _prepared(self, method: LocalGossip) -> LocalGossip:
        """Work out the automatic settings. They follow from the compressor and the graph, and need no data."""
        no_data: Any = None
        method = method.model_copy(update={"tracking": method.tracking and self._team.group.sites > 1})
        return method.prepare(no_data, no_data, self._team.network(self._plan))

    def _refuse_unseen_steps(self) -> None:
        self._part.unseen.refuse_if_counted()
        if not self._driver.step:
            refuse_sharding(self._model, self._optimizer)
            self._part.unseen.refuse_if_trained()
            log.warning("the optimizer of this Gossip took no step, so the sites exchanged no round")

    def _require_ours(self, saved: GossipState) -> None:
        if difference := first_difference(json.loads(saved["settings"]), self._described):
            key, before, now = difference
            raise InputError(f"cannot load this state: {key} was {before!r} and is now {now!r}")
        group = self._team.group
        if saved["site"] != group.site:
            raise InputError(f"site {group.site} was given site {saved['site']}'s state. Each must load its own")
        if saved["step"] and saved["rounds"] is None and group.heads and self._team.is_in_lockstep:
            raise InputError("this state lacks the links. Load the one that the site's first rank saved")


def _split_parameters(
    model: nn.Module, optimizer: torch.optim.Optimizer, personal: Sequence[str]
) -> tuple[Tensors, list[str]]:
    """Return the parameters to exchange, and the names of those that something else may train."""
    require_usable(model.parameters(), "the model")
    optimized = optimized_by(optimizer)
    trainable = trained_parameters(model).tensors
    if not optimized or optimized - set(trainable.values()):
        raise InputError("the optimizer must train parameters of this model, and no others")
    named = [pair for pair in model.named_parameters(remove_duplicate=False) if pair[0] not in personal]
    if foreign := [name for name, parameter in named if parameter.requires_grad and parameter not in optimized]:
        log.warning("%r is trainable but not in the optimizer, so this Gossip leaves it out", foreign[0])
    shared = {name: weights for name, weights in trainable.items() if weights in optimized and name not in personal}
    if not shared:
        raise InputError("personal covers all that this optimizer trains, so it needs no Gossip")
    return shared, foreign


def _require_share(compressor: Any) -> None:
    """Refuse a fixed number of entries, which would apply to every bucket."""
    count = getattr(compressor, "k", None)
    if isinstance(count, Count) and "%" not in str(count):
        raise InputError(f"a model this large is compressed in buckets, so give {compressor} a share, such as 1%")
    if hasattr(compressor, "inner"):
        _require_share(compressor.inner)
