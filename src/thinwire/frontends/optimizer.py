"""Any method as a `torch.optim.Optimizer`, with one agent per process."""

import copy
import json
import logging
from typing import Any

import torch
from torch import Tensor, nn

from thinwire import kernels
from thinwire.compressors import Compressor, Context
from thinwire.errors import InputError, RunError
from thinwire.exchange.changing import BY_AGENT
from thinwire.exchange.gauged import GaugedTransport, require_all_sound
from thinwire.exchange.network import Network
from thinwire.exchange.soundness import Extremes, Gauge
from thinwire.exchange.statistics import finite_names, require_still_finite
from thinwire.frontends.at_site import AtSite, load_untrained
from thinwire.frontends.groups import Groups, group_defaults
from thinwire.frontends.loop_faults import INSTEAD, SCALED, refuse_ddp, refuse_sharding, watched
from thinwire.frontends.ranks import graph_over, meet, require_alike, require_one_step
from thinwire.frontends.step_hooks import refuse_scalers
from thinwire.graphs.conditions import Conditions
from thinwire.graphs.graph import Graph
from thinwire.methods.base import Method
from thinwire.methods.roles import name_for, round_steps, value_for
from thinwire.objectives.closure import Closure, ClosureObjective
from thinwire.objectives.copying import copy_module, ready_for_use
from thinwire.objectives.flat import Layout, require_usable, saved_buffers, trained_parameters
from thinwire.sites.model import POINT
from thinwire.sites.site import Site, lag_of
from thinwire.sites.team import SiteTeam
from thinwire.training import state
from thinwire.training.at_site.methods import prepare_at_site
from thinwire.training.automatic import automatic_values, pinned
from thinwire.training.migrations import as_first_released
from thinwire.training.replicas import average_untrained, equal_everywhere, start_alike
from thinwire.training.run import remedy
from thinwire.training.stepper import CHECK_EVERY, Stepper
from thinwire.training.summary import describe_method
from thinwire.transport.tensors import Tensors

log = logging.getLogger("thinwire")

FORMAT = 3
"""Of the saved state. Since format 3 a site saves its links, and not only their debts."""


class Optimizer(torch.optim.Optimizer):
    """Runs a method inside your own training loop. Every rank must make it, and step it, the same number of times.

    Args:
        model: its weights become rank 0's.
        method: without a `batch_size`, as the closure owns the batches.
        graph: a `Graph` over the ranks, or anything that `Graph` takes. Server methods need none. Or a `Site`.
        params: PyTorch's parameter groups, with their own `lr` and so on. By default, all of the model.
        seed: for the compressors' draws.
        smoothness: this agent's smoothness (a number, a diagonal or a matrix), for a step size that theory sets.
        timeout: the seconds after which a silent peer counts as lost.
        refuse_wild: whether to refuse a neighbour whose point moves over ten times as far as ours ever has.
    """

    def __init__(
        self,
        model: nn.Module,
        method: Method,
        graph: Any = None,
        *,
        params: Any = None,
        seed: int = 0,
        smoothness: Any = None,
        timeout: float = 300.0,
        refuse_wild: bool = True,
    ) -> None:
        _require_suited(model, method)
        super().__init__(model.parameters() if params is None else params, group_defaults(method))
        refuse_scalers(self, SCALED)
        self._described: dict[str, Any] = {"method": describe_method(method), "seed": seed}
        conditions = Conditions(delay=lag_of(graph) if isinstance(graph, Site) else 0)
        self._model = model
        self._seed = seed
        self._team = meet(graph, timeout, self._described, conditions, refuse_wild)
        self._gauge = self._team.gauge if isinstance(self._team, SiteTeam) else Gauge(refuse_wild)
        kernels.share_threads()
        with self._team.barrier():
            refuse_sharding(model, self)
            for module in model.modules():
                refuse_ddp(module, self)
            self._layout = self._trained_parameters()
            if not isinstance(graph, Site) and (graph is not None or self._team.size == 1):
                graph = graph_over(graph, self._team.size, seed)
        self._graph: Graph | None = None if isinstance(graph, Site) else graph
        ranks = {"ranks": self._team.size, "checksum of the graph": self._graph and self._graph.checksum}
        self._described["parameters"] = list(self._layout.tensors)
        self._described["network"] = "sites" if isinstance(graph, Site) else ranks
        require_alike(self._team, self._described)
        start_alike(model, self._team)
        objective = self._objective = ClosureObjective(model, self._layout, smoothness)
        self._groups().settings(method)
        self._context = Context(objective.shapes, objective.dtype)
        self._given, self._method = method, self._prepared(method)
        self._finite_buffers = finite_names(saved_buffers(model).tensors)
        self._stepper: Stepper | None = None
        self._is_watching, self._is_midway, self._bytes_before = True, False, 0
        self._site: AtSite | None = None
        if isinstance(self._team, SiteTeam):
            self._site = AtSite(
                self._team,
                model,
                weights=lambda: {POINT: self._point()},
                network=lambda: self._stepper.network if self._stepper else None,
                restart=self._restart_at,
                round_steps=round_steps(method),
            )
            self._team.join()

    @property
    def bytes_sent(self) -> int:
        """The payload that this agent has sent in training."""
        return self._stepper.network.wire.bytes_sent if self._stepper else self._bytes_before

    @torch.no_grad()
    def start(self, closure: Closure | None) -> None:
        """Take the method's first gradient from `closure`, usually on a large batch. Else the first step's serves."""
        if self._stepper:
            raise InputError("start comes once, before the first step, and not after load_state_dict")
        refuse_sharding(self._model, self)
        if not self._site and (changed := start_alike(self._model, self._team, only_if_weights_differ=True)):
            log.warning("the ranks' weights have come to differ, as in %r, so all start from rank 0's", changed[0])
        if self._site:
            self._site.begin()
            self._site.require_equal_weights()
        self._start(closure)

    @torch.no_grad()
    def step(self, closure: Closure | None = None) -> Any:
        """One step. The closure may run more than once, and the loss of its last run is returned."""
        self._require_steppable(closure)
        if self._site:
            self._site.begin()
        if not self._stepper:
            self.start(closure)
        stepper = self._stepper
        assert stepper
        if self._site:
            stepper.step = self._site.step
        self._take_edits(stepper.x)
        stepper.method, self._is_midway = self._begin(closure), stepper.network.agents > 1
        stepper.advance()
        stepper.network.wire.settle()
        self._objective.load(stepper.x.view(-1))
        self._is_watching = self._is_midway = False
        if stepper.step % CHECK_EVERY == 0:
            self._check(stepper)
        if self._site:
            self._site.keep_up(stepper.step)
            stepper.step = self._site.step
        return self._objective.returned

    @torch.no_grad()
    def mean_model(self) -> nn.Module:
        """A copy of the model at the agents' mean point, in eval mode. Every rank must call this."""
        if stepper := self._stepper:
            self._take_edits(stepper.x)
        # At a site the mean comes first, as only that can name sites that are at different steps.
        mean = self._site.mean().tensors if self._site and self._site.step else None
        if stepper:
            self._check(stepper)
        module = copy_module(self._model)
        copies = dict(module.named_parameters())
        weights = Layout({name: copies[name] for name in self._layout.tensors})
        weights.load(self._point())
        if not self._site:
            self._average_over_ranks(module, weights)
        elif mean:
            weights.load(mean[POINT])
            load_untrained(module, mean, self._site.part)
        require_still_finite(saved_buffers(module).tensors, self._finite_buffers)
        return ready_for_use(module)

    @torch.no_grad()
    def state_dict(self) -> dict[str, Any]:
        """This rank's own state, beside PyTorch's keys, which would cast it to the parameters' type."""
        if self._stepper:
            self._take_edits(self._stepper.x)
        saved = self._stepper.state_dict() if self._stepper else {"step": self._site.step if self._site else 0}
        ours = {
            "format": FORMAT,
            "step": saved["step"],
            "bytes_sent": self.bytes_sent,
            "rank": self._team.rank,
            "settings": json.dumps(self._described),
            "automatic": automatic_values(self._given, self._method),
            "state": state.under("state.", saved) or None,
            "links": {name: value for name, value in saved.items() if name.startswith(BY_AGENT)},
            "history": self._team.history() if isinstance(self._team, SiteTeam) else None,
        }
        return super().state_dict() | {"thinwire": copy.deepcopy(ours)}

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Every rank must call this, each with the state that it saved. The trained weights are restored too."""
        ours = state_dict.get("thinwire", {})
        with self._team.barrier():
            self._require_ours(ours)
            require_one_step(self._team, ours["step"], "ranks")
        super().load_state_dict({key: value for key, value in state_dict.items() if key != "thinwire"})
        for group in self.param_groups:  # an older state has fewer keys
            group.update(self.defaults | group)
        self._is_midway, self._method = False, self._prepared(self._continued(ours))
        self._stepper, self._bytes_before = None, ours["bytes_sent"]
        self._gauge.restart(Extremes())
        if self._site:
            self._site.go_back_to(ours["step"], ours.get("history"))
        if ours["state"]:
            counts = {"step": ours["step"], "bytes": ours["bytes_sent"], "bytes_down": 0, "rounds": 0}
            rows = {f"state.{name}": value for name, value in ours["state"].items()}
            links = ours["links"] if ours["format"] >= 3 else ours.get("debts", {})
            stepper = self._start(None)
            stepper.load_state_dict(counts | rows | links)
            self._layout.load(stepper.x.view(-1))
            torch.clear_autocast_cache()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_layout"):
            raise InputError("parameters cannot be added later, as neighbours hold copies. Make a new Optimizer")
        super().add_param_group(param_group)

    def _require_ours(self, saved: dict[str, Any]) -> None:
        if not 1 <= saved.get("format", 0) <= FORMAT:
            raise InputError("this state was saved by another optimizer, or by a newer thinwire")
        settings = json.loads(saved["settings"])
        if (settings["method"]["name"], settings["parameters"]) != (self._method.name, list(self._layout.tensors)):
            raise InputError(f"this state was saved for {settings['method']['name']}, or for other parameters")
        if settings["network"] != self._described["network"]:
            raise InputError("this state was saved on another graph, or with another number of ranks")
        if saved["rank"] != self._team.rank:
            raise InputError(f"rank {self._team.rank} was given rank {saved['rank']}'s state. Each must load its own")

    def _continued(self, saved: dict[str, Any]) -> Method:
        """The unprepared method, with the automatic settings that the saved run had for these compressors."""
        if saved["format"] == 1:
            return as_first_released(self._given, self._network())
        before = json.loads(saved["settings"])["method"]
        is_alike = all(before.get(key) == str(value) for key, value in self._given if isinstance(value, Compressor))
        return pinned(self._given, saved["automatic"]) if is_alike else self._given

    def _prepared(self, method: Method) -> Method:
        def prepare(method: Method, network: Network) -> Method:
            return method.prepare(self._layout.flatten(self._objective.dtype)[None], self._objective, network)

        try:
            if isinstance(self._team, SiteTeam):
                place = self._context, self._objective.device, self._seed
                return prepare_at_site(method, prepare, self._team, *place, self._try_step)
            return prepare(method, self._network())
        except InputError as error:
            raise InputError(f"{method.name}: {error}") from None

    @torch.no_grad()
    def _try_step(self, method: Method, network: Network) -> None:
        """A method shows what it asks of the network only by taking a step. This one has no closure, so no gradient."""
        self._objective.begin(None)
        Stepper(method, self._objective, network, self._layout.flatten(self._objective.dtype)[None]).advance()

    def _network(self) -> Network:
        team, place = self._team, (self._context, self._objective.device, self._seed)
        if isinstance(team, SiteTeam):
            return team.network(*place)
        network = Network(team.size, self._graph, *place, team)
        if team.size > 1:
            network.wire.transport = GaugedTransport(team.transport, self._gauge, "rank {}".format)
        return network

    def _point(self) -> Tensor:
        """Our point, which may have finer digits than the weights."""
        return self._stepper.x.view(-1) if self._stepper else self._layout.flatten(self._objective.dtype)

    def _restart_at(self, tensors: Tensors, had_broken: bool) -> None:
        self._layout.load(tensors[POINT])
        self._bytes_before = self.bytes_sent
        self._stepper = None

    def _average_over_ranks(self, module: nn.Module, weights: Layout) -> None:
        require_all_sound([self._point()], self._gauge, self._team)
        equal = {name: weights.tensors[name].clone() for name in equal_everywhere(weights.tensors, self._team)}
        weights.load(self._team.reduce(self._point() / self._team.size))
        for name, values in equal.items():
            weights.tensors[name].copy_(values)
        average_untrained(module, self._team, self._gauge.refuses_wild)

    def _require_steppable(self, closure: Closure | None) -> None:
        if self._is_watching:  # by now a framework has put on its wrappers
            refuse_sharding(self._model, self)
        if closure is None:
            raise InputError(f"step needs a closure that computes this step's loss and calls backward(). {INSTEAD}")
        if self._is_midway:
            raise RunError("the last step failed halfway, so the ranks are out of step. Load a saved state at each")
        for name, parameter in self._frozen.items():
            if parameter.requires_grad:
                raise InputError(
                    f"{name!r} was frozen when the Optimizer was made, so neighbours hold no copy of it. Make a new "
                    "Optimizer after unfreezing, or make it first and freeze then"
                )

    def _start(self, closure: Closure | None) -> Stepper:
        x, network = self._layout.flatten(self._objective.dtype)[None], self._network()
        network.gauge = self._gauge if self._team.size > 1 else None
        network.wire.bytes_sent = self._bytes_before
        self._stepper = Stepper(self._begin(closure), self._objective, network, x)
        self._stepper.step = self._site.step if self._site else 0
        self._objective.undo()
        self._objective.load(self._stepper.x.view(-1))
        return self._stepper

    def _begin(self, closure: Closure | None) -> Method:
        """The method with this step's settings."""
        method, sign, weight_decay = self._groups().settings(self._method)
        self._objective.begin(watched(closure, self) if closure and self._is_watching else closure, sign, weight_decay)
        return method

    def _groups(self) -> Groups:
        return Groups(self.param_groups, self.defaults, self._layout, self._objective.dtype)

    def _take_edits(self, x: Tensor) -> None:
        """Keep what the user did to the weights between steps, and the state's finer digits where they did nothing."""
        for parameter, ours in zip(self._layout.tensors.values(), self._layout.views(x.view(-1)).values(), strict=True):
            is_finer = parameter.dtype != ours.dtype
            ours.copy_(torch.where(parameter == ours.to(parameter.dtype), ours, parameter) if is_finer else parameter)

    def _check(self, stepper: Stepper) -> None:
        if isinstance(self._team, SiteTeam) and not self._team.is_in_lockstep:
            return  # a site whose model has broken takes a neighbour's
        if fault := stepper.check()[0]:
            raise RunError(f"{fault}. {remedy(self._method)}")
        if (x := stepper.x).dim() == 1 and self._team.size > 1:
            ours = torch.stack([x.sum(dtype=torch.float64), x.abs().sum(dtype=torch.float64)])
            highest, lowest = self._team.reduce(torch.stack([ours, -ours]), "max")
            if (highest + lowest).max() > 1e-4 * highest[1]:
                raise RunError("the ranks' weights differ, which a server never mends. Edit or load them alike at all")

    def _trained_parameters(self) -> Layout:
        given = {parameter for group in self.param_groups for parameter in group["params"]}
        if given - set(self._model.parameters()):
            raise InputError("params holds a tensor that is no parameter of the model")
        chosen = {name: p for name, p in trained_parameters(self._model).tensors.items() if p in given}
        if not chosen:
            raise InputError("no parameter in params requires a gradient, so there is nothing to train")
        self._frozen = {name: p for name, p in self._model.named_parameters() if p in given and name not in chosen}
        return Layout(chosen)


def _require_suited(model: nn.Module, method: Method) -> None:
    if not isinstance(model, nn.Module) or not isinstance(method, Method):
        raise InputError(
            "Optimizer takes the model itself (groups go in params=), then a method such as DoCoM(lr=0.01)"
        )
    require_usable(model.parameters(), "the model")
    for key in method.model_fields_set & {"batch_size", name_for(method, "first_batch")}:
        raise InputError(f"remove {key}: the closure owns the batches. For a large first one, call start(closure)")
    if value_for(method, "curvature_weight"):
        setting = name_for(method, "curvature_weight")
        raise InputError(f"{method.name} with a {setting} needs second derivatives, which a closure cannot give")
