"""Any method as a `torch.optim.Optimizer`, with one agent per process."""

import copy
import json
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from thinwire import kernels
from thinwire.compressors import Context
from thinwire.errors import InputError, RunError
from thinwire.methods.base import Method
from thinwire.methods.schedule import Schedule
from thinwire.network.graph import Graph
from thinwire.network.network import NO_FAULT, Network
from thinwire.network.processes import join
from thinwire.network.team import Team
from thinwire.objectives.closure import ClosureObjective
from thinwire.objectives.flat import Layout, mean_buffers, saved_buffers, start_alike, trained_parameters
from thinwire.training import state
from thinwire.training.run import CHECK_EVERY, periodic_check, remedy
from thinwire.training.settings import require_agreement
from thinwire.training.summary import describe_method

FORMAT = 1
Closure = Callable[[], Any]


class Optimizer(torch.optim.Optimizer):
    """Runs a method inside your own training loop. Every rank must make it, and step it, the same number of times.

    Args:
        model: its weights become rank 0's.
        method: without a `batch_size`, as the closure owns the batches.
        graph: a `Graph` over the ranks, or anything that `Graph` takes. Server methods need none.
        params: PyTorch's parameter groups, with their own `lr` and `weight_decay`. By default, all of the model.
        seed: for the compressors' draws.
        smoothness: this agent's smoothness (a number, a diagonal or a matrix), for a step size that theory sets.
        timeout: the seconds after which a silent peer counts as lost.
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
    ) -> None:
        _require_suited(model, method)
        # A scheduler scales the method's own step size: `lr`, or `step_scale` where theory sets it.
        self._knob = next((key for key in ("lr", "step_scale") if getattr(method, key, None)), None)
        knob: Any = getattr(method, self._knob) if self._knob else 1.0
        lr = knob.value if isinstance(knob, Schedule) else knob
        defaults = {"lr": lr, "weight_decay": getattr(method, "weight_decay", 0.0)}
        super().__init__(model.parameters() if params is None else params, defaults)
        is_alone = getattr(graph, "agents", None) == 1 and not (dist.is_available() and dist.is_initialized())
        self._model, self._team = model, Team() if is_alone else join(timeout)
        kernels.share_threads()
        with self._team.sharing_errors():
            self._layout = self._trained_parameters()
            if not isinstance(graph, Graph) and (graph is not None or self._team.size == 1):
                graph = Graph("ring" if graph is None else graph, self._team.size, seed=seed)
            if graph and graph.agents != self._team.size:
                raise InputError(
                    f"the graph has {graph.agents} agents, but there are {self._team.size} processes. Start one per "
                    "agent with torchrun, or simulate them with thinwire.run"
                )
        self._described: dict[str, Any] = {
            "method": describe_method(method),
            "seed": seed,
            "parameters": list(self._layout.tensors),
        }
        self._described["network"] = {"ranks": self._team.size, "checksum of the graph": graph and graph.checksum}
        require_agreement(self._described, self._team)
        start_alike(model, self._team)
        objective = self._objective = ClosureObjective(self._layout, lambda: saved_buffers(model), smoothness)
        context = Context(objective.shapes, objective.dtype)
        self._network = Network(self._team.size, graph, context, objective.device, seed, self._team)
        try:
            self._method = method.prepare(self._layout.flatten(objective.dtype)[None], objective, self._network)
        except InputError as error:
            raise InputError(f"{method.name}: {error}") from None
        self._state: Any = None
        self._step = 0

    @property
    def bytes_sent(self) -> int:
        """The payload that this agent has sent in training."""
        return self._network.bytes_sent

    @torch.no_grad()
    def start(self, closure: Closure | None) -> None:
        """Take the method's first gradient from `closure`, usually on a large batch. Else the first step's serves."""
        if self._state is not None:
            raise InputError("start comes once, before the first step, and not after load_state_dict")
        method = self._begin(closure)
        self._state = method.init(self._layout.flatten(self._objective.dtype)[None], self._objective, self._network)
        self._objective.restore_buffers()
        self._layout.load(self._x)

    @torch.no_grad()
    def step(self, closure: Closure | None = None) -> Any:
        """One step. The closure may run more than once, and the loss of its last run is returned."""
        if closure is None:
            raise InputError("step needs a closure that computes the loss on this step's batch and calls backward()")
        if self._state is None:
            self.start(closure)
        for parameter, ours in zip(self._layout.tensors.values(), self._layout.views(self._x).values(), strict=True):
            if parameter.dtype == ours.dtype:  # keep what the user did to the weights between steps
                ours.copy_(parameter)
        self._step += 1
        self._network.begin(self._step)
        self._state = self._begin(closure).step(self._state, self._step, self._objective, self._network) or self._state
        self._network.settle()
        self._layout.load(self._x)
        if self._step % CHECK_EVERY == 0:
            self._check()
        return self._objective.loss

    @torch.no_grad()
    def mean_model(self) -> nn.Module:
        """A copy of the model at the agents' mean point, in eval mode. Every rank must call this."""
        self._check()
        team, module, buffers = self._team, copy.deepcopy(self._model), saved_buffers(self._model)
        x = self._layout.flatten(self._objective.dtype) if self._state is None else self._x
        copies = dict(module.named_parameters())
        Layout({name: copies[name] for name in self._layout.tensors}).load(team.reduce(x / team.size))
        saved_buffers(module).load(mean_buffers(buffers, buffers.flatten(torch.float64)[None], team.size, team))
        return module.eval()

    def state_dict(self) -> dict[str, Any]:
        """This rank's own state, beside PyTorch's keys, which would cast it to the parameters' type."""
        ours: dict[str, Any] = {
            "format": FORMAT,
            "step": self._step,
            "bytes_sent": self.bytes_sent,
            "rank": self._team.rank,
        }
        ours |= {"settings": json.dumps(self._described), "state": self._state and state.flatten(self._state)}
        return super().state_dict() | {"thinwire": copy.deepcopy(ours)}

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Every rank must call this, each with the state that it saved. The trained weights are restored too."""
        ours = state_dict.get("thinwire", {})
        with self._team.sharing_errors():
            self._require_ours(ours)
            if len(steps := set(self._team.gather(ours["step"]))) > 1:
                raise InputError(f"the ranks' states are from the steps {sorted(steps)}. All must load the same step")
        super().load_state_dict({key: value for key, value in state_dict.items() if key != "thinwire"})
        self._state, self._step = None, ours["step"]
        self._network.faults.fill_(NO_FAULT)
        if ours["state"]:
            self.start(None)
            state.restore(self._state, ours["state"], self._objective.device)
            self._layout.load(self._x)
        self._network.bytes_sent = ours["bytes_sent"]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_layout"):
            raise InputError("parameters cannot be added later, as neighbours hold copies. Make a new Optimizer")
        super().add_param_group(param_group)

    @property
    def _x(self) -> Tensor:
        return state.fields(self._state)["x"].view(-1)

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

    def _check(self) -> None:
        if self._state is not None and (fault := periodic_check(self._x, self._network)[0]):
            raise RunError(f"{fault}. {remedy(self._method)}")

    def _trained_parameters(self) -> Layout:
        self._group_of = {parameter: i for i, group in enumerate(self.param_groups) for parameter in group["params"]}
        if self._group_of.keys() - set(self._model.parameters()):
            raise InputError("params holds a tensor that is no parameter of the model")
        chosen = {name: p for name, p in trained_parameters(self._model).tensors.items() if p in self._group_of}
        if not chosen:
            raise InputError("no parameter in params requires a gradient, so there is nothing to train")
        return Layout(chosen)

    def _begin(self, closure: Closure | None) -> Method:
        """The method with this step's `lr` and `weight_decay`, which schedulers and users may have changed."""
        changes: dict[str, Any] = {}
        if self._knob:
            knob, scale = getattr(self._method, self._knob), self._per_value("lr") / self.defaults["lr"]
            is_schedule = isinstance(knob, Schedule)
            changes[self._knob] = _Scaled.model_construct(**dict(knob), scale=scale) if is_schedule else knob * scale
        if "weight_decay" in type(self._method).model_fields:
            changes["weight_decay"] = self._per_value("weight_decay")
        self._objective.begin(closure, 0.0 if "weight_decay" in changes else self._per_value("weight_decay"))
        return self._method.model_copy(update=changes)

    def _per_value(self, key: str) -> Tensor | float:
        """The groups' setting, as one number if they agree, and else for each of the `d` values."""
        values = [float(self.param_groups[self._group_of[p]][key]) for p in self._layout.tensors.values()]
        if len(set(values)) == 1:
            return values[0]
        kind: dict[str, Any] = {"dtype": self._objective.dtype, "device": self._objective.device}
        return torch.cat([torch.full((size,), v, **kind) for size, v in zip(self._layout.sizes, values, strict=True)])


class _Scaled(Schedule):
    scale: Any

    def factor(self, t: int) -> float:
        return super().factor(t) * self.scale


def _require_suited(model: nn.Module, method: Method) -> None:
    if not isinstance(model, nn.Module) or not isinstance(method, Method):
        raise InputError(
            "Optimizer takes the model itself (groups go in params=), then a method such as DoCoM(lr=0.01)"
        )
    for key in method.model_fields_set & {"batch_size", "initial_batch_size"}:
        raise InputError(f"remove {key}: the closure owns the batches. For a large first one, call start(closure)")
    if getattr(method, "delta", 0) and method.family == "server":
        raise InputError(f"{method.name} with a delta needs second derivatives, which a closure cannot give")
