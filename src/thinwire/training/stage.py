"""What all methods of one seed share: the objective, the graph and the starting point."""

import os
from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from thinwire import kernels
from thinwire.compressors import Context
from thinwire.compressors.base import Compressor, codec_of
from thinwire.data.rows import gather_lists
from thinwire.errors import InputError
from thinwire.exchange.network import Network
from thinwire.graphs.conditions import Conditions
from thinwire.graphs.graph import Graph
from thinwire.graphs.timetable import Timetable
from thinwire.memory import require_memory
from thinwire.methods.base import Method
from thinwire.methods.roles import value_for
from thinwire.objectives.functions import FunctionObjective
from thinwire.objectives.linear import LinearObjective
from thinwire.objectives.module import ModuleObjective
from thinwire.objectives.placing import place
from thinwire.objectives.problem import Functions, Task
from thinwire.objectives.sampled import SampledObjective
from thinwire.objectives.shards import Pool
from thinwire.training.assessment import tally_of
from thinwire.training.optimum import Optimum
from thinwire.training.replicas import start_alike
from thinwire.training.settings import RunSettings
from thinwire.training.stepper import Stepper
from thinwire.transport.collectives import Collectives

MODULE_ROWS = 3  # for a backward pass through the one module that a process's agents share
BUFFER_BYTES = 2**22  # what the matrix products and the transport hold, whatever the model
SPARE_BLOCKS, LARGEST_SPARE_BLOCK = 8, 2**25  # the C allocator keeps some freed temporaries, unless they are this large


class Stage:
    def __init__(
        self,
        task: Task,
        graph: Graph | None,
        settings: RunSettings,
        seed: int,
        team: Collectives,
        conditions: Conditions | None = None,
    ) -> None:
        self.task, self.graph, self.settings, self.seed, self.team = task, graph, settings, seed, team
        kernels.share_threads()
        with team.barrier():
            device = choose_device(settings.device)
            place(task, device, seed)
        start_alike(task.module, team)
        with team.barrier():
            if graph and graph.agents != task.agents and self.reports_all:
                raise InputError(f"the graph has {graph.agents} agents, but the data is shared among {task.agents}")
            self.timetable = _timetable(conditions, graph, seed)
            local, sizes = team.place(task.agents).local, gather_lists(team.gather, task.train.sizes.tolist())
            self.objective = _objective_for(task)(task, local, sizes, seed, device, settings.sampling == "cyclic")
            ours = self.objective.buffers.tensors.keys()
            for name in (name for theirs in team.gather(list(ours)) for name in ours ^ theirs):
                raise InputError(f"only some agents change the buffer {name!r}. Register it with persistent=True")

    def check_data(self) -> None:
        """Refuse rows that the model cannot take. It costs a pass over the data."""
        with self.team.barrier():
            self.objective.check_data()
            if names := self.task.named_metrics.values():
                start = self.objective.replica.start, self.objective.replica.start_statistics
                tally_of(self.objective, *start, test=False, team=self.team).require(names)
        _ = self.optimum

    @cached_property
    def optimum(self) -> Optimum | None:
        if self.task.optimum is not None and not self.reports_all:
            raise InputError("optimum needs the loss on all sites' data, and a site measures on its own. Remove it")
        return None if self.task.optimum is None else Optimum(self.objective, self.reporters)

    def start(self) -> Tensor:
        """The starting point, once for each local agent."""
        return self.objective.replica.start.repeat(len(self.objective.local), 1)

    @property
    def context(self) -> Context:
        return Context(self.objective.shapes, self.task.dtype)

    @property
    def reporters(self) -> Collectives:
        """The processes that share metrics and checkpoints."""
        return self.team

    @property
    def reported_agents(self) -> int:
        return self.task.agents

    @property
    def reports_all(self) -> bool:
        return self.reported_agents == self.task.agents

    def network(self) -> Network:
        device = self.objective.device
        return Network(self.task.agents, self.graph, self.context, device, self.seed, self.team, self.timetable)

    def prepare(self, method: Method) -> Method:
        """The method with every setting filled in. Bad ones are refused here, before any training."""
        method = method.model_copy(update={"steps": method.steps or self.settings.steps})
        try:
            with self.team.barrier():
                require_memory(self.memory_needed(method), f"training {len(self.objective.local):,} agents", _REMEDY)
                self._require_network(method)
                self.objective.plan_batches(method.batch_size)
            self.objective.restart(method.batch_size)
            with torch.no_grad():
                return self._filled_in(method)
        except InputError as error:
            error.args = (f"method {method.label or method.name!r}: {error}",)
            raise

    def memory_needed(self, method: Method) -> float:
        """An estimate of this process's peak, above its data."""
        sizes = [method.batch_size, value_for(method, "first_batch")]
        batch = self.objective.batch_bytes(max(size if isinstance(size, int) else 1 for size in sizes))
        rows = method.copies * len(self.objective.local) + MODULE_ROWS
        if method.family == "gossip" and self.graph:
            codecs = [codec_of(value) for _, value in method if isinstance(value, Compressor)]
            rows += self.network().links.extra_rows(bool(codecs) and all(codec.is_sparse for codec in codecs))
        row = self.objective.size * self.task.dtype.itemsize
        spare = SPARE_BLOCKS * min(row * len(self.objective.local), LARGEST_SPARE_BLOCK)
        return rows * row + batch + spare + BUFFER_BYTES

    def _require_network(self, method: Method) -> None:
        _ = self.network().graph if method.family == "gossip" else self.network().server

    def _filled_in(self, method: Method) -> Method:
        method = self._prepare_on(method, network := self.network())
        if self.timetable:
            self._try_step(method, network)
        return method

    def _prepare_on(self, method: Method, network: Network) -> Method:
        return method.prepare(self.objective.replica.start.expand(len(network.local), -1), self.objective, network)

    def _try_step(self, method: Method, network: Network) -> None:
        """A method shows what it asks of the network only by taking a step."""
        Stepper(method, self.objective, network, self.start()).advance()
        network.wire.settle()


_REMEDY = "Use fewer agents, a smaller model or batch, or more hosts"


def _objective_for(task: Task) -> type[SampledObjective]:
    if isinstance(task.loss, Functions):
        return FunctionObjective
    # Pixels stay bytes, which the closed forms cannot read.
    is_closed = task.link is not None and isinstance(task.train, Pool) and not task.train.pixel_scale
    return LinearObjective if is_closed else ModuleObjective


def _timetable(conditions: Conditions | None, graph: Graph | None, seed: int) -> Timetable | None:
    if conditions is None or not conditions.changes:
        return None
    if graph is None:
        raise InputError(f"{conditions.changes[0]} is about the links of a graph, and this run has none")
    return Timetable(conditions, graph, seed)


def require_room(module: torch.nn.Module, agents: int, methods: Iterable[Method], team: Collectives) -> None:
    """A first estimate, which can be made before the agents' data and their graph exist."""
    size = sum(p.numel() for p in module.parameters() if p.requires_grad and not is_lazy(p))
    here = len(team.place(agents).local) * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    needed = max(method.copies for method in methods) * here * size * 4
    require_memory(needed, f"training {here:,} agents with {size:,} parameters each", _REMEDY)


def choose_device(name: str) -> torch.device:
    device, count = torch.device(name), torch.cuda.device_count()
    if device.type == "cpu":
        return device
    if (device.index or 0) >= count:
        raise InputError(f'device = "{name}", but PyTorch sees {count} CUDA devices here. Use device = "cpu"')
    return device if device.index is not None else torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % count)
