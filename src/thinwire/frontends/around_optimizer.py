"""What `Gossip` and `Relay` share: rounds around a user's own optimizer, with one site per process or group."""

import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Annotated, Any, Generic, NamedTuple

import torch
from pydantic import Field, StrictBool
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from thinwire import kernels
from thinwire.compressors.count import Count
from thinwire.differences import first_difference
from thinwire.errors import InputError
from thinwire.exchange import buckets
from thinwire.exchange.network import NetworkPlan
from thinwire.exchange.statistics import finite_names, require_still_finite
from thinwire.exchange.traffic import NOTHING_SENT
from thinwire.frontends import shards
from thinwire.frontends.learning_rates import warn_of_unlike_rates
from thinwire.frontends.loop_faults import refuse_ddp_beyond, refuse_sharding
from thinwire.frontends.meeting import graph_over, meet_for_rounds
from thinwire.frontends.model_rounds import M
from thinwire.frontends.optimizer_part import OptimizerPart, Trained, context_of, naming_uneven_steps
from thinwire.frontends.personal import Personal, read_patterns
from thinwire.frontends.point_copies import Findings, PointCopies
from thinwire.frontends.pooling import Pooled, as_given, as_tensors
from thinwire.frontends.rehearsal import rehearse
from thinwire.frontends.torch_hooks import StepHooks, require_hookable
from thinwire.frontends.wrappers import has_groups, innermost, optimized_by, parameters_of
from thinwire.graphs.conditions import Conditions, Steps
from thinwire.graphs.graph import Graph
from thinwire.graphs.timetable import Timetable
from thinwire.methods.automatic import automatic_values, pinned
from thinwire.parameters import require_usable, trained_parameters
from thinwire.settings import Settings
from thinwire.sites.site import Site
from thinwire.store.states import GOSSIP_FORMAT, GossipState, read_gossip_state
from thinwire.training.driver import Driver
from thinwire.training.preparing import prepare_as_founders
from thinwire.training.settings import Seed, Timeout
from thinwire.transport.tensors import Tensors

log = logging.getLogger("thinwire")


class Options(Settings):
    """The arguments that are none of the method's."""

    lag: Steps
    offload: StrictBool
    seed: Seed
    timeout: Timeout
    refuse_wild: StrictBool
    weight: Annotated[float, Field(ge=1e-12, le=1e12)] | None


class LateOptimizer(NamedTuple):
    """Stands in for a framework's optimizer, which can be made only once the sites have agreed on their steps."""

    own_steps: int
    """How many this site would take by itself."""
    make: Callable[[int], torch.optim.Optimizer]


class AroundOptimizer(ABC, Generic[M]):
    """Hooks a method's rounds into an optimizer's `step`. A subclass chooses the method, and the part that runs it.

    Args:
        method: with the user's settings. Its `lr` and its local optimiser are not used.
        keys: the names of the settings that the user can give.
    """

    _has_rounds_alone = False
    """Whether the rounds change anything if there is only one site."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | LateOptimizer,
        graph: Any,
        method: M,
        keys: Collection[str],
        options: Options,
        personal: Sequence[str] | str,
        group: Any,
    ) -> None:
        self._given: M = method
        patterns = read_patterns(personal)
        if not isinstance(model, nn.Module) or not (isinstance(optimizer, LateOptimizer) or has_groups(optimizer)):
            raise InputError(f"{type(self).__name__} takes the model, then its optimizer, such as torch.optim.AdamW")
        if isinstance(graph, Site) and group is not None and isinstance(model, DistributedDataParallel):
            model = model.module  # so that its tensors have the names that they have at a site of one rank
        shards.reshard(model)
        self._model = model
        self._has_stepped = False
        self._described: dict[str, Any] = self._given.model_dump(mode="json", include=set(keys))
        """The settings that all sites must share, and that a saved state must fit."""
        self._described |= {"lag": options.lag, "seed": options.seed}
        if options.weight:
            self._described["weight"] = "given"
        if patterns:
            self._described["personal"] = patterns
        if isinstance(optimizer, LateOptimizer):
            self._described["steps"] = "agreed"
            claimed: list[torch.Tensor] = list(model.parameters())
        else:
            claimed = parameters_of(innermost(optimizer))
        team = meet_for_rounds(graph, self._described, options.timeout, options.refuse_wild, group, claimed)
        self._team = team
        if isinstance(optimizer, LateOptimizer):
            optimizer = optimizer.make(max(team.everyone.gather(optimizer.own_steps)))
        self._optimizer = innermost(optimizer)
        kernels.share_threads()

        _, sites, ranks = team.group
        self._has_rounds = sites > 1 or self._has_rounds_alone
        with team.everyone.barrier():
            refuse_sharding(model, self._optimizer, allows_fsdp2=group is not None)
            personal_tensors = Personal(model, patterns)
            parameters, foreign = _split_parameters(model, self._optimizer, personal_tensors.names)
            require_hookable(self._optimizer)
            copies = PointCopies(optimizer, rehearse(self._optimizer) if self._has_rounds else Findings())
            if shards.any_sharded(model.parameters()):
                shards.require_sharded_by_rows(dict(model.named_parameters()), ranks)
                _refuse_copies_of_shards(self._optimizer, copies.findings)
            if sites > 1:
                self._require_suited_optimizer(copies.findings, is_weighted=bool(options.weight))
            refuse_ddp_beyond(ranks.numbers, self._optimizer)
            if sum(x.numel() for x in parameters.values()) > buckets.BUCKET:
                _require_share(self._given.compressor)
            chosen_graph = team.graph or graph_over(graph, sites, options.seed, "groups" if group else "processes")
            self._plan = self._make_plan(chosen_graph, parameters, options)
            method = prepare_as_founders(self._given, team, self._prepared)
        if not team.graph:
            self._described |= {"sites": sites, "checksum of the graph": chosen_graph.checksum}
        self._described["shape of"] = {name: list(parameter.shape) for name, parameter in parameters.items()}
        team.require_alike(self._described)
        warn_of_unlike_rates(self._optimizer, team.name, team.everyone)

        trained = Trained(model, self._optimizer, parameters, foreign, personal_tensors, copies)
        self._part: OptimizerPart[M] = self._make_part(trained, method, options)
        if options.weight:
            self._part.weigh(options.weight, self._weights_of_sites(options.weight))
        self._finite_buffers = finite_names(self._part.buffers())
        with copies.carrying_the_start():
            with self._part.editing_weights():
                team.start_alike(self._part.module, self._part.foreign)
            self._driver = Driver(team, self._part)
            team.join()
        self._part.unseen.note_weights()
        if self._has_rounds:
            StepHooks(self._optimizer, self._before_step, self._part.correct_gradients, self._driver.end_step)
        else:
            StepHooks(self._optimizer, _nothing, _nothing, self._count_step)

    @abstractmethod
    def _require_suited_optimizer(self, findings: Findings, is_weighted: bool) -> None:
        """Refuse an optimizer that would not work with the method among several sites."""

    @abstractmethod
    def _make_part(self, trained: Trained, method: M, options: Options) -> OptimizerPart[M]: ...

    @property
    def step(self) -> int:
        """The optimizer's steps that are done. At a `Site` it jumps ahead after an outage."""
        return self._driver.step

    @property
    def bytes_sent(self) -> int:
        """The payload of this site's rounds. Of several ranks, the first counts it all."""
        return self._driver.counts["bytes"]

    @torch.no_grad()
    def finish(self) -> list[str]:
        """Give all sites one model, as a rule their mean, and return the names of the sites in it.

        Without a `Site` those are their numbers. Every rank must call this, at the same step.
        Training may go on after it.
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
        """Return this site's state, with its trained weights and buffers. Like PyTorch's, it refers to live tensors.

        If the model is sharded, every rank must call this, and the first gets the whole state.
        """
        part = self._part
        saved = GossipState(
            format=GOSSIP_FORMAT,
            step=self._driver.step,
            history=self._team.history(),
            settings=json.dumps(self._described),
            automatic=automatic_values(self._given, part.method),
            site=self._team.group.site,
            model=part.model_state(),
            tracker=part.tracker_state(),
            rounds=part.rounds_state(),
        )
        return dict(saved)

    @torch.no_grad()
    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Go on from a state. Every rank must call this, with its own or with that of its site's first rank.

        Load the optimizer's own state too.
        """
        with self._team.in_step.barrier():
            state = read_gossip_state(saved)
            self._require_ours(state)
            self._driver.require_one_step(state["step"], "sites")
        self._part.settle()
        self._driver.stop(NOTHING_SENT)
        self._part.load_model(state)
        self._part.method = self._prepared(pinned(self._given, state["automatic"] or {}))
        self._driver.go_back_to(state["step"], state["history"])
        # A site that saved just after a rejoin had no method running.
        was_running = self._team.group.ranks.lead(lambda: bool(state["rounds"]))
        if state["step"] and was_running:
            self._driver.start()
            self._part.load_method(state)

    @torch.no_grad()
    def catch_up(self) -> None:
        """Take the model and the step of a neighbour that is ahead now, rather than in the next step of the optimizer.

        Every rank must call this, once all states are loaded. It lets a loop see that the others are at the end.
        """
        self._driver.open_links()

    def _before_step(self) -> None:
        self._part.before_step()
        if not self._has_stepped:  # by now a framework has put on its wrappers
            with self._team.in_step.barrier():
                refuse_sharding(self._model, self._optimizer, self._part.is_sharded)
                refuse_ddp_beyond(self._team.group.ranks.numbers, self._optimizer)
            self._has_stepped = True
        self._driver.begin_step()

    def _count_step(self) -> None:
        self._part.step += 1

    def _weights_of_sites(self, ours: float) -> list[float]:
        """Return the weight of each site that starts the run."""
        site, _, ranks = self._team.group
        with self._team.everyone.barrier():
            if len(set(ranks.together.gather(ours))) > 1:
                raise InputError(f"the ranks of site {site} give different weights. Give each the whole site's")
        return self._team.everyone.gather(ours)

    def _make_plan(self, graph: Graph, parameters: Tensors, options: Options) -> NetworkPlan:
        # Even with no lag there is a timetable, for its copies on each link. Where neighbours are few, they take less
        # memory than a fixed graph's running sum.
        timetable = Timetable(Conditions(delay=options.lag), graph, options.seed)
        forget = max(1, Conditions().forget / self._given.local_steps)  # a debt is paid once a round, not every step
        context = context_of(parameters)
        return NetworkPlan(self._team.group.sites, graph, context, torch.device("cpu"), options.seed, timetable, forget)

    def _prepared(self, method: M) -> M:
        """Work out the automatic settings. They follow from the compressor and the graph, and need no data."""
        no_data: Any = None
        return method.prepare(no_data, no_data, self._team.network(self._plan))

    def _refuse_unseen_steps(self) -> None:
        self._part.unseen.refuse_if_counted()
        if not self._driver.step:
            refuse_sharding(self._model, self._optimizer, self._part.is_sharded)
            self._part.unseen.refuse_if_trained()
            log.warning("the optimizer of this %s took no step, so the sites exchanged no round", type(self).__name__)

    def _require_ours(self, saved: GossipState) -> None:
        if difference := first_difference(json.loads(saved["settings"]), self._described):
            key, before, now = difference
            raise InputError(f"cannot load this state: {key} was {before!r} and is now {now!r}")
        group = self._team.group
        if saved["site"] != group.site:
            raise InputError(f"site {group.site} was given site {saved['site']}'s state. Each must load its own")
        lacks_links = self._has_rounds and saved["step"] and saved["rounds"] is None
        if lacks_links and group.ranks.is_head and self._team.is_in_lockstep:
            raise InputError("this state lacks the links. Load the one that the site's first rank saved")


def _nothing() -> None:
    """Stand in for a hook of a site that is alone, and has no rounds."""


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
        log.warning("%r is trainable but not in the optimizer, so the rounds leave it out", foreign[0])
    shared = {name: weights for name, weights in trainable.items() if weights in optimized and name not in personal}
    if not shared:
        raise InputError("personal= matches all that this optimizer trains, so it needs no Gossip or Relay")
    return shared, foreign


def _refuse_copies_of_shards(optimizer: torch.optim.Optimizer, findings: Findings) -> None:
    if findings.copies - findings.passive:
        raise InputError(
            f"{type(optimizer).__name__} keeps a copy of the weights, which cannot follow the rounds if the model is "
            "sharded. Use an optimizer that steps from the present weights, such as AdamW"
        )


def _require_share(compressor: Any) -> None:
    """Refuse a fixed number of entries, which would apply to every bucket."""
    count = getattr(compressor, "k", None)
    if isinstance(count, Count) and "%" not in str(count):
        raise InputError(f"a model this large is compressed in buckets, so give {compressor} a share, such as 1%")
    if hasattr(compressor, "inner"):
        _require_share(compressor.inner)
