"""One instance of a problem: the data, the starting model and the graph that one seed gives. All methods share it."""

import copy
import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from thinwire import kernels
from thinwire.compressors import Context
from thinwire.compressors.base import Compressor, codec_of
from thinwire.data.rows import gather_lists
from thinwire.errors import InputError
from thinwire.exchange.network import Network, NetworkPlan
from thinwire.graphs.conditions import Conditions
from thinwire.graphs.graph import Graph
from thinwire.graphs.timetable import Timetable
from thinwire.memory import require_memory
from thinwire.methods.base import Method
from thinwire.methods.roles import name_for, value_for
from thinwire.metrics.optimum import Optimum
from thinwire.metrics.tallies import tally_of
from thinwire.objectives.devices import place
from thinwire.objectives.functions import FunctionObjective
from thinwire.objectives.linear import LinearObjective
from thinwire.objectives.module import ModuleObjective
from thinwire.objectives.objective import Objective
from thinwire.objectives.problem import Functions, Task
from thinwire.objectives.sampled import SampledObjective
from thinwire.objectives.shards import Pool
from thinwire.privacy.clipping.selector import ClipperSelector
from thinwire.privacy.models import require_private_behaviour, require_private_parts
from thinwire.privacy.objective import GradientsOnly
from thinwire.teams.team import Team
from thinwire.training.preparing import prepare_method
from thinwire.training.settings import RunSettings
from thinwire.training.threads import RunThreads
from thinwire.transport.collectives import Collectives

log = logging.getLogger("thinwire")

# For the estimate of a process's memory:
MODULE_ROWS = 3
"""Rows of `d` values for a backward pass through the one module that a process's agents share."""
QUERY_ROWS = 3
"""Further rows for each agent under privacy: the noise, a copy of it, and the old point."""
BUFFER_BYTES = 2**22
"""What the matrix products and the transport hold, whatever the model."""
SPARE_BLOCKS = 8
"""The C allocator keeps about so many freed temporaries."""
LARGEST_SPARE_BLOCK = 2**25
LESS_MEMORY = "Use fewer agents, a smaller model or batch, or more hosts"


class Instance:
    """Puts a task on its device, gives all members one starting model, and builds the objective. All must make it.

    Args:
        names: those of the agents, if they are sites.
    """

    def __init__(
        self,
        task: Task,
        graph: Graph | None,
        settings: RunSettings,
        seed: int,
        team: Team,
        conditions: Conditions | None = None,
        names: Sequence[str] = (),
    ) -> None:
        self.names = names
        self.task = task
        self.graph = graph
        self.settings = settings
        self.privacy = settings.privacy
        self.seed = seed
        self.team = team
        everyone = team.everyone
        conditions = conditions or Conditions()
        kernels.share_threads()
        with everyone.barrier():
            if self.privacy:
                self._require_fit_for_privacy()
            device = choose_device(settings.device)
            place(task, device, seed)
        team.start_alike(task.module)
        with everyone.barrier():
            local = everyone.place(task.agents).local
            self.reported_agents: int = sum(team.reporters.gather(len(local)))
            """How many agents the metrics and the checkpoints are about: all, or at a site its own."""
            if graph and graph.agents != task.agents and self.reports_all:
                raise InputError(f"the graph has {graph.agents} agents, but the data is shared among {task.agents}")
            self.timetable = _timetable(conditions, graph, seed)
            sizes = gather_lists(everyone.gather, task.public_sizes.tolist())
            self.objective = _objective_for(task)(task, local, sizes, seed, device, settings.sampling == "cyclic")
            if self.privacy:
                self._require_small_delta(self.privacy.delta)
                require_private_behaviour(self.objective.replica, task.train)
            self._require_same_buffers()
        context = Context(self.objective.shapes, task.dtype)
        self.plan = NetworkPlan(task.agents, graph, context, device, seed, self.timetable, conditions.forget)

    @property
    def reports_all(self) -> bool:
        """Whether the metrics are about all agents. They are not at a site, which measures only its own."""
        return self.reported_agents == self.task.agents

    @property
    def measures_rows(self) -> bool:
        """Whether the loss and the accuracy are measured.

        Under privacy, several processes do so only with `pool`, as they would have to send each other exact sums.
        """
        return not self.privacy or self.settings.pool or self.team.reporters.size == 1

    @cached_property
    def clippers(self) -> ClipperSelector:
        """What sums the rows' clipped gradients, under privacy."""
        assert isinstance(self.objective, ModuleObjective)
        return ClipperSelector(self.objective)

    @cached_property
    def optimum(self) -> Optimum | None:
        if self.task.optimum is None:
            return None
        if not self.reports_all:
            raise InputError("optimum needs the loss on all sites' data, and a site measures on its own. Remove it")
        return Optimum(self.objective, self.team.reporters)

    def with_task(self, **changes: Any) -> Self:
        """Return an instance with the same data, starting model and graph, whose task differs in these fields."""
        old = self.objective
        old.replica.reset()  # the two share a module, from which the new one takes its start
        changed = copy.copy(self)
        changed.task = replace(self.task, **changes)
        is_cyclic = self.settings.sampling == "cyclic"
        changed.objective = type(old)(changed.task, old.local, old.all_sizes, self.seed, old.device, is_cyclic)
        for cached in ("optimum", "without_others", "clippers"):
            vars(changed).pop(cached, None)
        return changed

    @cached_property
    def without_others(self) -> Self:
        """The instance for agents that train alone. Neither the others' sizes nor the network's events concern them."""
        alone = self.with_task(weighting="equal", optimum=None) if self.task.weighting != "equal" else copy.copy(self)
        alone.timetable = None
        alone.plan = replace(self.plan, timetable=None)
        return alone

    def check_data(self) -> None:
        """Refuse rows that the model cannot take, and metrics that do not suit it. This costs a pass over the data."""
        with self.team.everyone.barrier():
            self.objective.check_data()
            if names := self.task.named_metrics.values():
                replica = self.objective.replica
                tally = tally_of(self.objective, replica.start, replica.start_statistics, False, self.team.everyone)
                tally.require(names)
        _ = self.optimum  # which may be refused too

    def start(self) -> Tensor:
        """Return the starting point, with a new row for each local agent. It is for looking at, and no run reads it."""
        return self.objective.replica.start.repeat(len(self.objective.local), 1)

    def network(self) -> Network:
        """Return a new network, for looking at a method without training it."""
        return self.team.network(self.plan)

    def prepare(self, method: Method) -> Method:
        """Return the method with every setting filled in. Bad ones are refused here, before any training."""
        method = method.model_copy(update={"steps": method.steps or self.settings.steps})
        objective = self.objective
        try:
            with self.team.everyone.barrier():
                _require_fitting(
                    self.memory_needed(method), f"training {len(objective.local):,} agents", objective.device
                )
                if self.privacy:
                    method = _with_one_batch_size(method)
                    _ = self.clippers.clipper  # chosen now, so that the first step's time does not include the probes
                else:
                    objective.plan_batches(method.batch_size)
            objective.restart(method.batch_size)
            x = objective.replica.start.expand(len(objective.local), -1)
            shown: Objective = GradientsOnly(objective, method.batch_size) if self.privacy else objective
            return prepare_method(method, self.team, self.plan, shown, x)
        except InputError as error:
            error.args = (f"method {method.label or method.name!r}: {error}",)
            raise

    def threads_for(self, method: Method) -> RunThreads:
        """Return what chooses the threads for a prepared method."""
        is_compiled = not self.privacy and self.objective.has_compiled_gradients(method.batch_size)
        return RunThreads(self.objective, method.batch_size, is_compiled)

    def least_seconds_of(self, method: Method) -> float:
        """Estimate how long a run of a prepared method takes at least, on one thread."""
        return (method.steps or 0) * self.threads_for(method).least_seconds_of_a_step

    def memory_needed(self, method: Method) -> float:
        """Estimate this process's peak in bytes, above its data."""
        agents = len(self.objective.local)
        rows = (method.copies + (QUERY_ROWS if self.privacy else 0)) * agents + MODULE_ROWS
        if method.family == "gossip" and self.graph:
            codecs = [codec_of(value) for _, value in method if isinstance(value, Compressor)]
            is_sparse = bool(codecs) and all(codec.is_sparse for codec in codecs)
            rows += self.network().links.extra_rows(is_sparse)
        row_bytes = self.objective.size * self.task.dtype.itemsize
        batch_sizes = [method.batch_size, value_for(method, "first_batch")]
        batch_bytes = self.objective.batch_bytes(max(size if isinstance(size, int) else 1 for size in batch_sizes))
        spare_bytes = SPARE_BLOCKS * min(row_bytes * agents, LARGEST_SPARE_BLOCK)
        return rows * row_bytes + batch_bytes + spare_bytes + BUFFER_BYTES

    def _require_fit_for_privacy(self) -> None:
        require_private_parts(self.task)
        if self.measures_rows:
            return
        wanted = {
            "worst_agent": bool(self.settings.worst_agent),
            "average_gradient": self.settings.average_gradient,
            "optimum": self.task.optimum is not None,
        }
        if keys := [key for key, is_wanted in wanted.items() if is_wanted]:
            raise InputError(
                f"under privacy, processes share no metric of their rows, and {keys[0]} is one. Remove it, or set "
                "pool = true for metrics that ε does not cover"
            )

    def _require_small_delta(self, delta: float) -> None:
        """Refuse a δ under which it would count as private to publish some row as it is."""
        most_rows = max(*self.objective.all_sizes, *self.objective.public_sizes.tolist())
        if delta * most_rows >= 1:
            raise InputError(
                f"privacy.delta = {delta:g} is too large for an agent with {most_rows:,} rows. It must be below "
                f"one over that, so take {10.0 ** -len(str(most_rows)):g} or less"
            )

    def _require_same_buffers(self) -> None:
        ours = set(self.objective.buffers.tensors)
        for theirs in self.team.everyone.gather(list(self.objective.buffers.tensors)):
            if unshared := ours.symmetric_difference(theirs):
                name = min(unshared)
                raise InputError(f"only some agents change the buffer {name!r}. Register it with persistent=True")


def require_room(
    module: torch.nn.Module, agents: int, methods: Iterable[Method], everyone: Collectives, device: str
) -> None:
    """Refuse a job that is far too large, by an estimate that needs neither the agents' data nor their graph."""
    size = sum(p.numel() for p in module.parameters() if p.requires_grad and not is_lazy(p))
    chosen = choose_device(device)
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if chosen.type == "cuda" and torch.device(device).index is None:  # they are dealt out to the cards
        processes = max(1, processes // torch.cuda.device_count())
    together = len(everyone.place(agents).local) * processes
    needed = max(method.copies for method in methods) * together * size * torch.float32.itemsize
    _require_fitting(needed, f"training {together:,} agents with {size:,} parameters each", chosen)


def _require_fitting(size: float, what: str, device: torch.device) -> None:
    """Refuse a state that is larger than the memory that is to hold it: a GPU's own, or else the machine's."""
    if device.type == "cuda":
        require_memory(size, what, LESS_MEMORY, torch.cuda.get_device_properties(device).total_memory, f"on {device}")
    else:
        require_memory(size, what, LESS_MEMORY)


def choose_device(name: str) -> torch.device:
    """Return the device of this name. Plain "cuda" deals the cards out to a host's processes."""
    device = torch.device(name)
    if device.type == "cpu":
        return device
    cards = torch.cuda.device_count()
    if (device.index or 0) >= cards:
        raise InputError(f'device = "{name}", but PyTorch sees {cards} CUDA devices here. Use device = "cpu"')
    if device.index is None:
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % cards)
    return device


def _with_one_batch_size(method: Method) -> Method:
    """Give a method's first gradient the usual batch. Under privacy a larger one would take much of the budget."""
    key = name_for(method, "first_batch")
    if not key:
        return method
    if key in method.model_fields_set and getattr(method, key) != method.batch_size:
        log.warning("under privacy the first gradient takes batch_size too, and %s has no effect", key)
    return method.model_copy(update={key: method.batch_size})


def _objective_for(task: Task) -> type[SampledObjective]:
    if isinstance(task.loss, Functions):
        return FunctionObjective
    # Pixels stay bytes, which the closed forms cannot read.
    has_closed_form = task.link is not None and isinstance(task.train, Pool) and not task.train.pixel_scale
    return LinearObjective if has_closed_form else ModuleObjective


def _timetable(conditions: Conditions, graph: Graph | None, seed: int) -> Timetable | None:
    if not conditions.changes:
        return None
    if graph is None:
        raise InputError(f"{conditions.changes[0]} is about the links of a graph, and this run has none")
    return Timetable(conditions, graph, seed)
