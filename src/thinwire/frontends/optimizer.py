"""Any method as a `torch.optim.Optimizer`, with one agent per process."""

import copy
import json
from typing import Any

import torch
from torch import Tensor, nn

from thinwire import kernels
from thinwire.compressors import Compressor, Context
from thinwire.errors import InputError, RunError
from thinwire.exchange.changing import BY_AGENT
from thinwire.exchange.network import NetworkPlan
from thinwire.exchange.statistics import finite_names, require_still_finite
from thinwire.exchange.traffic import NOTHING_SENT
from thinwire.frontends.closure_part import ClosurePart
from thinwire.frontends.loop_faults import INSTEAD, SCALED, refuse_ddp, refuse_sharding, watched
from thinwire.frontends.meeting import graph_over, lag_for, meet
from thinwire.frontends.parameter_groups import ParameterGroups, group_defaults
from thinwire.frontends.torch_hooks import refuse_scalers
from thinwire.frontends.wrappers import parameters_of
from thinwire.graphs.conditions import Conditions
from thinwire.graphs.graph import Graph
from thinwire.graphs.timetable import Timetable
from thinwire.methods.automatic import automatic_values, pinned
from thinwire.methods.base import Method
from thinwire.methods.roles import name_for, round_steps, value_for
from thinwire.objectives.closure import Closure, ClosureObjective
from thinwire.objectives.module_copies import copy_module, ready_for_use
from thinwire.parameters import Layout, require_usable, saved_buffers, trained_parameters
from thinwire.store.migrations.automatic import as_first_released
from thinwire.store.states import OPTIMIZER_FORMAT, OptimizerState, read_optimizer_state
from thinwire.teams.part import POINT
from thinwire.training import state
from thinwire.training.driver import Driver
from thinwire.training.preparing import prepare_method
from thinwire.training.stepper import CHECK_EVERY
from thinwire.training.summary import describe_method


class Optimizer(torch.optim.Optimizer):
    """Runs any method inside your own training loop, with one agent at each process.

    Some methods need the gradient at two points on one batch. So each step takes a closure, which computes the loss
    and calls `backward`. Every rank must make the optimizer, and step it the same number of times. With a `Site`,
    loop `while site.step < steps`, as that jumps ahead after an outage. To keep an optimizer of your own, use `Gossip`
    instead.

    Args:
        model: its weights become rank 0's.
        method: without a `batch_size`, as the closure owns the batches.
        graph: a `Graph` over the ranks, or anything that `Graph` takes. Server methods need none. Or a `Site`.
        params: PyTorch's parameter groups, with their own `lr` and so on. By default, all of the model.
        seed: for the compressors' draws.
        smoothness: this agent's smoothness (a number, a diagonal or a matrix), for a step size that theory sets.
        timeout: the seconds after which a silent peer counts as lost.
        refuse_wild: whether to refuse a neighbour whose point moves over ten times as far as ours ever has.

    Example:
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> optimizer = thinwire.Optimizer(model, thinwire.DoCoM(lr=0.2), "ring")
        >>> def closure():
        ...     loss = (model.weight - 3).square().sum()
        ...     loss.backward()
        ...     return loss
        >>> for step in range(50):
        ...     loss = optimizer.step(closure)
        >>> round(optimizer.mean_model().weight.item(), 3)
        3.0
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
        self._model = model
        self._given = method
        self._closure: Closure | None = None
        self._has_stepped = False
        self._described: dict[str, Any] = {"method": describe_method(method), "seed": seed}
        """The settings that all ranks must share, and that a saved state must fit."""
        team = meet(graph, self._described, timeout, refuse_wild)
        self._team = team
        kernels.share_threads()
        with team.everyone.barrier():
            refuse_sharding(model, self)
            for module in model.modules():
                refuse_ddp(module, self)
            self._layout = self._trained_parameters()
            chosen_graph = self._choose_graph(graph, seed)
        self._described["parameters"] = list(self._layout.tensors)
        ranks = {"ranks": team.everyone.size, "checksum of the graph": chosen_graph and chosen_graph.checksum}
        self._described["network"] = "sites" if team.graph else ranks
        team.require_alike(self._described)
        team.start_alike(model)

        self._frozen = self._frozen_in_groups()
        self._finite_buffers = finite_names(saved_buffers(model).tensors)
        objective = ClosureObjective(model, self._layout, smoothness)
        self._objective = objective
        self._groups().settings(method)  # which refuses groups that do not suit it
        lag = lag_for(graph)
        timetable = Timetable(Conditions(delay=lag), chosen_graph, seed) if lag and chosen_graph else None
        context = Context(objective.shapes, objective.dtype)
        plan = NetworkPlan(team.everyone.size, chosen_graph, context, objective.device, seed, timetable)
        self._part = ClosurePart(model, objective, plan, team.gauge, round_steps(method), self._method_for_step)
        try:
            self._method = prepare_method(method, team, plan, objective, self._part.point()[None])
        except InputError as error:
            raise InputError(f"{method.name}: {error}") from None
        self._driver = Driver(team, self._part)
        team.join()

    @property
    def bytes_sent(self) -> int:
        """The payload that this agent has sent in training."""
        return self._driver.counts["bytes"]

    @torch.no_grad()
    def start(self, closure: Closure | None) -> None:
        """Take the method's first gradient from `closure`, usually on a large batch. Else the first step's serves."""
        if self._driver.is_started:
            raise InputError("start comes once, before the first step, and not after load_state_dict")
        refuse_sharding(self._model, self)
        self._closure = closure
        self._driver.begin_step()

    @torch.no_grad()
    def step(self, closure: Closure | None = None) -> Any:
        """Take one step. The closure may run more than once, and the loss of its last run is returned."""
        self._require_steppable(closure)
        self._closure = closure
        self._driver.take_step()
        self._has_stepped = True
        if self._driver.step % CHECK_EVERY == 0:
            self._check()
        return self._objective.returned

    @torch.no_grad()
    def mean_model(self) -> nn.Module:
        """Return a copy of the model at the agents' mean point, in eval mode. Every rank must call this."""
        self._part.take_edits()
        is_untrained_site = not (self._driver.step or self._team.is_in_lockstep)  # which need not open its links yet
        # The mean comes before the check, as only that can name sites that are at different steps.
        mean = self._part.weights() if is_untrained_site else self._driver.mean().tensors
        self._check()
        module = copy_module(self._model)
        Layout({name: module.get_parameter(name) for name in self._layout.tensors}).load(mean[POINT])
        self._part.load_untrained(module, mean)
        require_still_finite(saved_buffers(module).tensors, self._finite_buffers)
        return ready_for_use(module)

    @torch.no_grad()
    def state_dict(self) -> dict[str, Any]:
        """Return this rank's own state. Ours stands beside PyTorch's keys, as those are cast to the model's type."""
        self._part.take_edits()
        running = self._part.stepper.state_dict() if self._part.stepper else {}
        ours = OptimizerState(
            format=OPTIMIZER_FORMAT,
            step=self._driver.step,
            history=self._team.history(),
            settings=json.dumps(self._described),
            automatic=automatic_values(self._given, self._method),
            rank=self._team.everyone.rank,
            bytes_sent=self.bytes_sent,
            state=state.under("state.", running) or None,
            links={name: value for name, value in running.items() if name.startswith(BY_AGENT)},
        )
        return super().state_dict() | {"thinwire": copy.deepcopy(ours)}

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a state, with its trained weights. Every rank must call this, each with the one that it saved."""
        with self._team.in_step.barrier():
            saved = read_optimizer_state(state_dict)
            self._require_ours(saved)
            self._driver.require_one_step(saved["step"], "ranks")
        super().load_state_dict({key: value for key, value in state_dict.items() if key != "thinwire"})
        for group in self.param_groups:  # an older state has fewer keys
            group.update(self.defaults | group)
        counts = NOTHING_SENT | {"bytes": saved["bytes_sent"]}
        self._driver.stop(counts)
        self._method = self._prepared_as(saved)
        self._driver.go_back_to(saved["step"], saved["history"])
        if saved["state"]:
            self._closure = None  # the start needs no gradient, as its state is replaced at once
            self._driver.start()
            assert self._part.stepper
            method_state = {f"state.{name}": value for name, value in saved["state"].items()}
            self._part.stepper.load_state_dict({"step": saved["step"]} | counts | method_state | saved["links"])
            self._layout.load(self._part.point())
            torch.clear_autocast_cache()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_layout"):
            raise InputError("parameters cannot be added later, as neighbours hold copies. Make a new Optimizer")
        super().add_param_group(param_group)

    def _choose_graph(self, given: Any, seed: int) -> Graph | None:
        """Return the graph. Several ranks that were given none have none, which suits a method with a server."""
        ranks = self._team.everyone.size
        if self._team.graph or (given is None and ranks > 1):
            return self._team.graph
        return graph_over(given, ranks, seed)

    def _trained_parameters(self) -> Layout:
        given = set(parameters_of(self))
        if given - set(self._model.parameters()):
            raise InputError("params holds a tensor that is no parameter of the model")
        chosen = {name: p for name, p in trained_parameters(self._model).tensors.items() if p in given}
        if not chosen:
            raise InputError("no parameter in params requires a gradient, so there is nothing to train")
        return Layout(chosen)

    def _frozen_in_groups(self) -> dict[str, Tensor]:
        given = set(parameters_of(self))
        return {name: p for name, p in self._model.named_parameters() if p in given and p not in self._layout}

    def _groups(self) -> ParameterGroups:
        return ParameterGroups(self.param_groups, self.defaults, self._layout, self._objective.dtype)

    def _method_for_step(self) -> Method:
        """Hand the objective this step's closure, and return the method with the groups' present settings."""
        method, sign, weight_decay = self._groups().settings(self._method)
        closure = self._closure
        if closure and not self._has_stepped:
            closure = watched(closure, self)
        self._objective.begin(closure, sign, weight_decay)
        return method

    def _require_steppable(self, closure: Closure | None) -> None:
        if not self._has_stepped:  # by now a framework has put on its wrappers
            refuse_sharding(self._model, self)
        if closure is None:
            raise InputError(f"step needs a closure that computes this step's loss and calls backward(). {INSTEAD}")
        if self._part.has_failed_midway:
            raise RunError("the last step failed halfway, so the ranks are out of step. Load a saved state at each")
        for name, parameter in self._frozen.items():
            if parameter.requires_grad:
                raise InputError(
                    f"{name!r} was frozen when the Optimizer was made, so neighbours hold no copy of it. Make a new "
                    "Optimizer after unfreezing, or make it first and freeze then"
                )

    def _check(self) -> None:
        """Stop all ranks if one has diverged. Sites that are free to rejoin need no check, as `keep_up` mends them."""
        stepper = self._part.stepper
        if not (stepper and self._team.is_in_lockstep):
            return
        fault, _ = stepper.check(self._driver.step)
        if fault:
            raise RunError(fault)
        if stepper.x.dim() == 1 and self._team.in_step.size > 1:
            self._require_one_point(stepper.x)

    def _require_one_point(self, x: Tensor) -> None:
        """Refuse ranks whose copies of a server's point have parted, as far as two sums of it show."""
        sums = torch.stack([x.sum(dtype=torch.float64), x.abs().sum(dtype=torch.float64)])
        highest, negated_lowest = self._team.in_step.reduce(torch.stack([sums, -sums]), "max")
        if (highest + negated_lowest).max() > 1e-4 * highest[1]:
            raise RunError("the ranks' weights differ, which a server never mends. Edit or load them alike at all")

    def _require_ours(self, saved: OptimizerState) -> None:
        settings = json.loads(saved["settings"])
        name = settings["method"]["name"]
        if name != self._method.name or settings["parameters"] != self._described["parameters"]:
            raise InputError(f"this state was saved for {name}, or for other parameters")
        if settings["network"] != self._described["network"]:
            raise InputError("this state was saved on another graph, or with another number of ranks")
        rank = self._team.everyone.rank
        if saved["rank"] != rank:
            raise InputError(f"rank {rank} was given rank {saved['rank']}'s state. Each must load its own")

    def _prepared_as(self, saved: OptimizerState) -> Method:
        """Prepare the method again, with the automatic settings that the saved run had for these compressors."""
        network = self._team.network(self._part.plan())
        method = self._given
        before = json.loads(saved["settings"])["method"]
        if saved["automatic"] is None:
            method = as_first_released(method, network)
        elif all(before.get(key) == str(value) for key, value in method if isinstance(value, Compressor)):
            method = pinned(method, saved["automatic"])
        return method.prepare(self._part.point()[None], self._objective, network)


def _require_suited(model: nn.Module, method: Method) -> None:
    if not isinstance(model, nn.Module) or not isinstance(method, Method):
        raise InputError(
            "Optimizer takes the model itself (groups go in params=), then a method such as DoCoM(lr=0.01)"
        )
    if method.family == "alone":
        raise InputError(f"{method.name} sends nothing, so in your own loop a torch.optim optimizer does the same")
    require_usable(model.parameters(), "the model")
    if batch_keys := method.model_fields_set & {"batch_size", name_for(method, "first_batch")}:
        raise InputError(
            f"remove {min(batch_keys)}: the closure owns the batches. For a large first one, call start(closure)"
        )
    if value_for(method, "curvature_weight"):
        setting = name_for(method, "curvature_weight")
        raise InputError(f"{method.name} with a {setting} needs second derivatives, which a closure cannot give")
