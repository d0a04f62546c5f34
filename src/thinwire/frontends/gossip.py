"""`LocalGossip` around a user's own optimizer, with one site per process or per group of them."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pydantic import StrictBool
from torch import Tensor, nn

from thinwire import kernels
from thinwire.compressors import Compressor, Context
from thinwire.compressors.count import Count
from thinwire.differences import differences
from thinwire.errors import InputError, RunError
from thinwire.exchange.gauged import GaugedTransport, require_all_sound
from thinwire.exchange.network import Network
from thinwire.exchange.soundness import Extremes, Gauge
from thinwire.exchange.statistics import finite_names, require_still_finite
from thinwire.frontends.at_site import AtSite, load_untrained, team_to_share
from thinwire.frontends.buckets import BUCKET
from thinwire.frontends.learning_rates import warn_of_unlike_rates
from thinwire.frontends.loop_faults import refuse_ddp_beyond, refuse_sharding
from thinwire.frontends.model_rounds import ModelRounds
from thinwire.frontends.point_copies import Findings, PointCopies
from thinwire.frontends.ranks import Crew, graph_over, meet, require_alike, require_one_step
from thinwire.frontends.rehearsal import refuse_self_tuning, rehearse
from thinwire.frontends.step_hooks import StepHooks, require_hookable
from thinwire.frontends.unseen_steps import UnseenSteps
from thinwire.frontends.wrappers import has_groups, innermost, parameters_of
from thinwire.graphs.conditions import Conditions, Steps
from thinwire.graphs.timetable import Timetable
from thinwire.methods.gossip.local_gossip import LocalGossip
from thinwire.methods.schedule import Schedule
from thinwire.objectives.flat import require_usable, saved_buffers, trained_parameters
from thinwire.settings import Settings
from thinwire.sites.site import Site, lag_of
from thinwire.sites.team import SiteTeam
from thinwire.training.automatic import automatic_values, pinned
from thinwire.training.replicas import average_untrained, equal_everywhere, start_alike
from thinwire.training.settings import Seed, Timeout
from thinwire.transport.collectives import Collectives
from thinwire.transport.tensors import Tensors

log = logging.getLogger("thinwire")

FORMAT = 2
"""Of the saved state. The widths of the buckets are part of it. Since format 2 a `Site` saves its links too."""


class _Options(Settings):
    lag: Steps
    offload: StrictBool
    seed: Seed
    timeout: Timeout
    refuse_wild: StrictBool


class Gossip:
    """Lets sites train one model, each with its own loop and optimizer. Every few steps, neighbours exchange a round.

    Every rank must make it, and take the same number of optimizer steps. With a `Site`, loop on its `step`.

    Args:
        model: its weights become rank 0's.
        optimizer: any `torch.optim.Optimizer`, or a wrapper of one. The parameters that it trains are exchanged.
        graph: a `Graph` over the sites, or anything that `Graph` takes. By default a ring. Or a `Site`.
        local_steps, compressor, consensus_step, tracking, outer_momentum: as in `LocalGossip`.
        lag: the steps that training runs on while a round travels.
        group: this site's process group, if it is a DDP job of its own.
        offload: keep the links' state in host memory, though the model is on a GPU.
        seed: for the compressor's draws.
        timeout: the seconds after which a silent peer counts as lost.
        refuse_wild: whether to refuse a round that moves over ten times as far as ours ever have.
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
        lag: int = 0,
        group: Any = None,
        offload: bool = False,
        seed: int = 0,
        timeout: float = 300.0,
        refuse_wild: bool = True,
    ) -> None:
        keys: dict[str, Any] = {"local_steps": local_steps, "compressor": compressor, "tracking": tracking}
        keys |= {"consensus_step": consensus_step, "outer_momentum": outer_momentum}
        self._given = LocalGossip(**keys, lr=Schedule(value=1.0))  # the optimizer has its own
        if isinstance(graph, Site):
            lag = _lag_at(graph, lag, group)
        self._options = _Options(lag=lag, offload=offload, seed=seed, timeout=timeout, refuse_wild=refuse_wild)
        if not isinstance(model, nn.Module) or not has_groups(optimizer):
            raise InputError("Gossip takes the model, then its optimizer, such as torch.optim.AdamW")
        if lag >= local_steps:
            log.warning("a link carries one round at a time, so with lag = %d some are left out. Lower it", lag)
        self._model, self._optimizer = model, innermost(optimizer)
        self._described = self._given.model_dump(mode="json", include=set(keys)) | {"lag": lag, "seed": seed}
        # A debt is paid once a round, and not at every step.
        self._conditions = Conditions(delay=lag, forget=max(1, Conditions().forget / local_steps))
        shared = team_to_share(graph, parameters_of(self._optimizer), lag, refuse_wild)
        self._everyone = shared or meet(graph, timeout, self._described, self._conditions, refuse_wild)
        self._gauge = self._everyone.gauge if isinstance(self._everyone, SiteTeam) else Gauge(refuse_wild)
        self._crew = Crew(group, self._everyone, timeout)
        kernels.share_threads()
        has_rounds = self._crew.sites > 1 or outer_momentum > 0
        with self._everyone.barrier():
            refuse_sharding(model, self._optimizer)
            self._trained, self._others = _split_parameters(model, self._optimizer)
            require_hookable(self._optimizer)
            self._copies = PointCopies(optimizer, rehearse(self._optimizer) if has_rounds else Findings())
            if self._crew.sites > 1:
                refuse_self_tuning(self._optimizer, self._copies.findings, tracking)
            refuse_ddp_beyond(self._crew.ranks, self._optimizer)
            if isinstance(self._everyone, SiteTeam):
                self._graph = self._everyone.graph
            else:
                self._graph = graph_over(graph, self._crew.sites, seed, "processes" if group is None else "groups")
                self._described |= {"sites": self._crew.sites, "checksum of the graph": self._graph.checksum}
            self._method = self._prepared(self._given)
        self._described["shape of"] = {name: list(parameter.shape) for name, parameter in self._trained.items()}
        require_alike(self._everyone, self._described)
        name = self._everyone.name if isinstance(self._everyone, SiteTeam) else f"site {self._crew.site}"
        warn_of_unlike_rates(self._optimizer, name, self._everyone)
        self._unseen = UnseenSteps(self._optimizer, list(self._trained.values()))
        self._finite_buffers = finite_names(saved_buffers(model).tensors)
        self._own_step = 0
        """Without a `Site`. With one, that owns the step."""
        self._bytes_before = 0
        self._has_stepped = self._is_corrected = False
        self._tensors: dict[str, list[Tensor]] = {}
        """The method's X, C and A, once training has begun. They are on the model's devices."""
        self._rounds: ModelRounds | None = None
        self._site: AtSite | None = None
        if self._everyone.size > 1:
            with self._copies.carrying_the_start():
                start_alike(model, self._everyone, sparing=self._others)
                if isinstance(self._everyone, SiteTeam):
                    self._site = self._at_site(self._everyone)
                    self._everyone.join()
        self._unseen.note_weights()
        if has_rounds:
            StepHooks(self._optimizer, self._before_step, self._correct, self._after_step)

    @property
    def bytes_sent(self) -> int:
        """The payload of this rank's rounds."""
        return self._rounds.bytes_sent if self._rounds else self._bytes_before

    @property
    def _step(self) -> int:
        """The steps that are done. At a `Site` it may jump."""
        return self._site.step if self._site else self._own_step

    @torch.no_grad()
    def finish(self) -> list[str]:
        """Make every model the mean model, and return the names of the sites in it. Without a `Site`, their numbers.

        Every rank must call this, at the same step. Training may go on after it.
        """
        sites = [str(site) for site in range(self._crew.sites)]
        if self._crew.sites == 1:
            return sites
        with _naming_uneven_steps(), self._everyone.barrier():
            self._unseen.refuse_if_counted()
            if not self._step:
                refuse_sharding(self._model, self._optimizer)
                self._unseen.refuse_if_trained()
                log.warning("the optimizer of this Gossip took no step, so the sites exchanged no round")
        if self._site:
            sites = self._take_mean_of_sites(self._site)
        else:
            with _naming_uneven_steps(), self._copies.carrying():
                self._take_mean_of_ranks()
        self._copies.settle()
        self._unseen.note_weights()
        require_still_finite(saved_buffers(self._model).tensors, self._finite_buffers)
        return sites

    def _take_mean_of_sites(self, site: AtSite) -> list[str]:
        site.begin()
        if not self._tensors:
            self._start()
        mean = site.mean()
        if self._rounds:  # else this site had no share, and has taken the mean as a neighbour's point
            with self._copies.carrying():
                self._pull_last_round()
                self._rounds.move_to([mean.tensors[name] for name in self._trained])
        load_untrained(self._model, mean.tensors, site.part)
        return mean.sites

    def _take_mean_of_ranks(self) -> None:
        if not self._tensors:
            self._start()
        require_all_sound(self._trained.values(), self._gauge, self._everyone)
        frozen: list[str] = []
        if self._rounds and (team := self._crew.team):
            self._pull_last_round()
            equal = equal_everywhere(self._trained, team)
            self._rounds.move_to_mean(keeping=[name in equal for name in self._trained])
            frozen = average_untrained(self._model, team, self._gauge.refuses_wild, sparing=self._others)
        changed = [self._model.get_parameter(name) for name in self._everyone.gather(frozen)[0]]
        for tensor in (*self._own_model().values(), *changed, *self._tensors.get("c", ())):
            self._crew.share(tensor)

    @torch.no_grad()
    def state_dict(self) -> dict[str, Any]:
        """This site's state, with its trained weights and buffers. Like PyTorch's, it refers to live tensors."""
        return {
            "format": FORMAT,
            "step": self._step,
            "site": self._crew.site,
            "settings": json.dumps(self._described),
            "automatic": automatic_values(self._given, self._method),
            "model": {name: tensor.detach() for name, tensor in self._own_model().items()},
            "tracker": {name: tensors for name, tensors in self._tensors.items() if name != "x" and self._step},
            "rounds": self._rounds and self._rounds.state_dict(),
            "history": self._everyone.history() if isinstance(self._everyone, SiteTeam) else None,
        }

    @torch.no_grad()
    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Every rank must call this, with what its site's first rank saved. Load the optimizer's own state too."""
        with self._everyone.barrier():
            self._require_ours(saved)
            require_one_step(self._everyone, saved["step"], "sites")
        if self._rounds:
            self._rounds.settle()
        for name, tensor in self._own_model().items():
            tensor.copy_(saved["model"][name])
        self._copies.take_back_the_start()
        self._unseen.note_weights()
        self._method = self._prepared(pinned(self._given, saved["automatic"]))
        self._own_step = saved["step"]
        self._tensors = {}
        self._rounds = None
        self._bytes_before = 0
        self._gauge.restart(Extremes())
        if self._site:
            self._site.go_back_to(saved["step"], saved.get("history"))
        if self._step and (saved["rounds"] or not self._site):
            self._start()
        for name, tensors in saved["tracker"].items():
            for ours, theirs in zip(self._tensors[name], tensors, strict=True):
                ours.copy_(theirs)
        if self._rounds:
            self._rounds.load_state_dict(saved["rounds"], self._step)

    def _before_step(self) -> None:
        self._is_corrected = False
        self._unseen.before_step()
        self._copies.before_step()
        if not self._has_stepped:  # by now a framework has put on its wrappers
            with self._everyone.barrier():
                refuse_sharding(self._model, self._optimizer)
                refuse_ddp_beyond(self._crew.ranks, self._optimizer)
            self._has_stepped = True
        if self._site:
            self._site.begin()
        if self._tensors:
            return
        ranks = Collectives() if self._site else self._everyone
        with self._copies.carrying():
            changed = start_alike(self._model, ranks, only_if_weights_differ=True, sparing=self._others)
        if changed:
            log.warning("the sites' weights have come to differ, as in %r, so all start from rank 0's", changed[0])
        self._start()

    def _correct(self) -> None:
        if not self._method.tracking:
            return
        if self._is_corrected:
            raise InputError("tracking needs one gradient a step, and this optimizer takes more. Set tracking=False")
        self._is_corrected = True
        for x, c, a in zip(*(self._tensors[name] for name in "xca"), strict=True):
            if x.grad is not None and x.grad.is_sparse:
                raise InputError("tracking would make sparse gradients dense. Set tracking=False, or sparse=False")
            self._method.correct(torch.zeros_like(c) if x.grad is None else x.grad, c, a)

    def _after_step(self) -> None:
        t = self._own_step = self._step + 1
        self._unseen.after_step()
        self._copies.after_step()
        every, lag = self._method.local_steps, self._options.lag
        sends, is_due = t % every == 0, t > lag and (t - lag) % every == 0
        if sends:
            self._refuse_new_parameters()
            self._unseen.refuse_if_counted()
        if sends or is_due:
            with self._copies.carrying_a_round():
                self._exchange(t, sends, is_due)
        if self._site:
            self._site.keep_up(t)

    def _exchange(self, t: int, sends: bool, is_due: bool) -> None:
        """Send this step's round, apply the one that is due, and hand the result to the site's other ranks."""
        with _naming_uneven_steps():
            if self._rounds and sends and is_due:
                self._rounds.send_and_pull(t)
            elif self._rounds and sends:
                self._rounds.send(t)
            elif self._rounds:
                self._rounds.pull(t)
        for tensor in (*self._tensors["x"], *self._tensors.get("c", ())):
            self._crew.share(tensor)

    def _pull_last_round(self) -> None:
        """Apply a round that is still under way. After the mean, it would push the equal models apart."""
        if self._rounds:
            self._rounds.pull(self._step + self._options.lag)

    def _at_site(self, team: SiteTeam) -> AtSite:
        return AtSite(
            team,
            self._model,
            weights=lambda: self._trained,
            network=lambda: self._rounds.network if self._rounds else None,
            restart=self._restart_at,
            round_steps=self._method.local_steps,
            may_share=True,
        )

    @torch.no_grad()
    def _restart_at(self, tensors: Tensors, had_broken: bool) -> None:
        """Take a neighbour's weights. The method starts afresh there at the next step."""
        with self._copies.carrying():
            for name, weights in self._trained.items():
                weights.copy_(tensors[name])
                if weights.grad is not None:  # it belongs to the old weights, and may yet be used
                    weights.grad.zero_()
        if had_broken:
            self._copies.reset_optimizer()
        self._unseen.note_weights()
        self._bytes_before = self.bytes_sent
        self._tensors = {}
        self._rounds = None

    def _start(self) -> None:
        """Not before the first step, as frameworks move a model to its device late."""
        weights, dtype = list(self._trained.values()), self._context().dtype
        self._tensors = {"x": weights}
        for name in "ca" if self._method.tracking else ():
            self._tensors[name] = [torch.zeros_like(x, dtype=dtype) for x in weights]
        if team := self._crew.team:
            device = torch.device("cpu") if self._options.offload else weights[0].device
            network = self._network(team, device)
            network.wire.bytes_sent = self._bytes_before
            part = self._site.number if self._site else 0
            self._rounds = ModelRounds(self._method, network, self._tensors, self._gauge, part)

    def _prepared(self, method: LocalGossip) -> LocalGossip:
        unused: Any = None
        method = method.model_copy(update={"tracking": method.tracking and self._crew.sites > 1})
        if sum(x.numel() for x in self._trained.values()) > BUCKET:
            _require_share(method.compressor)
        prepared = method.prepare(unused, unused, self._network(Collectives(), torch.device("cpu")))
        if isinstance(self._everyone, SiteTeam):  # the graph may have grown since the founders chose
            return pinned(method, self._everyone.gather(automatic_values(method, prepared))[0])
        return prepared

    def _network(self, team: Collectives, device: torch.device) -> Network:
        """With copies on each link, which take less memory than a running sum where neighbours are few."""
        if isinstance(team, SiteTeam):
            part = self._site.number if self._site else 0
            return team.network(self._context(), device, self._options.seed, self._conditions, part)
        timetable = Timetable(Conditions(delay=self._options.lag), self._graph, self._options.seed)
        network = Network(self._graph.agents, self._graph, self._context(), device, self._options.seed, team, timetable)
        if team.size > 1:
            network.wire.transport = GaugedTransport(team.transport, self._gauge, "site {}".format)
        return network

    def _context(self) -> Context:
        weights = self._trained.values()
        dtype = torch.float64 if any(x.dtype == torch.float64 for x in weights) else torch.float32
        whole = Context(tuple(tuple(x.shape) for x in weights), dtype)
        return whole if whole.size <= BUCKET else Context(((BUCKET,),), dtype)

    def _own_model(self) -> dict[str, Tensor]:
        return self._trained | saved_buffers(self._model).tensors

    def _require_ours(self, saved: dict[str, Any]) -> None:
        if not 1 <= saved.get("format", 0) <= FORMAT or "site" not in saved:
            raise InputError("this state was not saved by a Gossip, or by one of a newer thinwire")
        for key, before, now in differences(json.loads(saved["settings"]), self._described):
            raise InputError(f"cannot load this state: {key} was {before!r} and is now {now!r}")
        if saved["site"] != self._crew.site:
            raise InputError(f"site {self._crew.site} was given site {saved['site']}'s state. Each must load its own")
        if saved["step"] and self._crew.team and not self._site and saved["rounds"] is None:
            raise InputError("this state lacks the links. Load the one that the site's first rank saved")

    def _refuse_new_parameters(self) -> None:
        if _optimized(self._optimizer) - set(self._trained.values()):
            raise InputError(
                "a parameter was unfrozen, or added to the optimizer, after the Gossip was made, so neighbours hold "
                "no copy of it. Make the Gossip with all of them trainable, and freeze some then"
            )


def _lag_at(site: Site, lag: int, group: Any) -> int:
    if group is not None:
        raise InputError("a Site is one process, so it cannot be a group. Remove group")
    if lag and lag_of(site) not in (0, lag):
        raise InputError(f"lag is {lag} here and {lag_of(site)} in the Site. Give it once")
    return lag or lag_of(site)


def _optimized(optimizer: torch.optim.Optimizer) -> set[Tensor]:
    return {parameter for group in optimizer.param_groups for parameter in group["params"] if parameter.requires_grad}


def _split_parameters(model: nn.Module, optimizer: torch.optim.Optimizer) -> tuple[dict[str, Tensor], list[str]]:
    """Those that the optimizer trains, and the names of those that something else may."""
    require_usable(model.parameters(), "the model")
    optimized, trainable = _optimized(optimizer), trained_parameters(model).tensors
    if not optimized or optimized - set(trainable.values()):
        raise InputError("the optimizer must train parameters of this model, and no others")
    named = model.named_parameters(remove_duplicate=False)
    if others := [name for name, parameter in named if parameter.requires_grad and parameter not in optimized]:
        log.warning("%r is trainable but not in the optimizer, so this Gossip leaves it out", others[0])
    return {name: parameter for name, parameter in trainable.items() if parameter in optimized}, others


def _require_share(compressor: Any) -> None:
    if isinstance(count := getattr(compressor, "k", None), Count) and "%" not in str(count):
        raise InputError(f"a model this large is compressed in buckets, so give {compressor} a share, such as 1%")
    if hasattr(compressor, "inner"):
        _require_share(compressor.inner)


@contextmanager
def _naming_uneven_steps() -> Iterator[None]:
    try:
        yield
    except RunError as error:
        if error.known_to_all:
            error.args = (f"{error}. This also happens if sites take different numbers of optimizer steps",)
        raise
