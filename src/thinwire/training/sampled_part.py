"""The `Part` of `run` and `tune`: a block of agents, each of which samples batches from its own rows."""

from torch import Tensor

from thinwire.exchange.network import Network, NetworkPlan
from thinwire.methods.base import Method
from thinwire.methods.roles import round_steps
from thinwire.objectives.objective import Objective
from thinwire.teams.part import POINT, Part
from thinwire.training.instance import Instance
from thinwire.training.stepper import Stepper
from thinwire.transport.tensors import Tensors, for_travel


class SampledPart(Part):
    """A prepared method on an instance. The agents' weights are rows of the method's state, and not in the module.

    Only a site asks for `weights` and `buffers`, or calls `load`, and there the block is one agent.

    Args:
        for_method: the objective that the method gets. Under privacy that is not the instance's own.
    """

    def __init__(self, method: Method, instance: Instance, for_method: Objective) -> None:
        objective = instance.objective
        super().__init__(objective.replica.module, list(objective.replica.parameters.tensors), round_steps(method))
        self.trains_alone = method.family == "alone"
        self._method = method
        self._instance = instance
        self._objective = objective
        self._for_method = for_method
        self._start_point = objective.replica.start
        """Where the method starts next."""
        self.stepper: Stepper | None = None

    def weights(self) -> Tensors:
        return {POINT: self.stepper.x.view(-1) if self.stepper else self._start_point}

    def point_to_give(self) -> Tensors:
        return for_travel({POINT: self.stepper.point_to_give.view(-1)} if self.stepper else self.weights())

    def buffers(self) -> Tensors:
        layout = self._objective.buffers
        return layout.cast(layout.views(self._objective.statistics[0]))

    def plan(self) -> NetworkPlan:
        return self._instance.plan

    def start(self, network: Network) -> None:
        network.gauge = self._instance.team.gauge
        x = self._start_point.repeat(len(network.local), 1)
        self.stepper = Stepper(self._method, self._for_method, network, x)
        self._start_point = self._objective.replica.start  # which lets go of a neighbour's

    def advance(self, t: int) -> None:
        assert self.stepper
        self.stepper.advance(t)

    def stop(self) -> None:
        self.stepper = None

    def load(self, tensors: Tensors, had_broken: bool) -> None:
        self._start_point = tensors[POINT].to(self._start_point)
        self._objective.statistics = self.take_untrained(tensors)[None]

    def take_untrained(self, tensors: Tensors) -> Tensor:
        """Load the frozen tensors among these. Return our buffers as one row, with those among them in their place."""
        layout = self._objective.buffers
        self.load_untrained(self.module, {name: value for name, value in tensors.items() if name not in layout.tensors})
        statistics = self._objective.statistics[0].clone()
        for name, values in layout.views(statistics).items():
            if name in tensors:
                values.copy_(tensors[name])
        return statistics
