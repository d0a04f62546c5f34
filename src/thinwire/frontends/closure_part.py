"""The `Part` of `Optimizer`: one agent, whose weights are the user's model and whose gradients come from a closure."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from thinwire.exchange.network import Network, NetworkPlan
from thinwire.exchange.soundness import Gauge
from thinwire.methods.base import Method
from thinwire.objectives.closure import ClosureObjective
from thinwire.teams.part import POINT, Part
from thinwire.training.stepper import Stepper
from thinwire.transport.tensors import Tensors, for_travel


class ClosurePart(Part):
    """Keeps the method's point and the model's weights equal between steps.

    Args:
        method_for_step: hands the objective this step's closure, and returns the method with this step's settings.
    """

    is_in_own_loop = True

    def __init__(
        self,
        model: nn.Module,
        objective: ClosureObjective,
        plan: NetworkPlan,
        gauge: Gauge | None,
        round_steps: int,
        method_for_step: Callable[[], Method],
    ) -> None:
        super().__init__(model, list(objective.parameters.tensors), round_steps)
        self._objective = objective
        self._parameters = objective.parameters
        self._plan = plan
        self._gauge = gauge if plan.agents > 1 else None
        self._method_for_step = method_for_step
        self.stepper: Stepper | None = None
        self.has_failed_midway = False
        """Whether a step raised an error while other agents were counting on it."""

    def point(self) -> Tensor:
        """Return our point, which may have finer digits than the weights."""
        return self.stepper.x.view(-1) if self.stepper else self._parameters.flatten(self._objective.dtype)

    def weights(self) -> Tensors:
        return {POINT: self.point()}

    def point_to_give(self) -> Tensors:
        return for_travel({POINT: self.stepper.point_to_give.view(-1)} if self.stepper else self.weights())

    def plan(self) -> NetworkPlan:
        return self._plan

    def start(self, network: Network) -> None:
        network.gauge = self._gauge
        x = self.point()[None]
        self.stepper = Stepper(self._method_for_step(), self._objective, network, x)
        self._objective.undo()  # the first gradient is to leave no trace in the model's buffers
        self._objective.load(self.point())

    def advance(self, t: int) -> None:
        assert self.stepper
        self.take_edits()
        self.stepper.method = self._method_for_step()
        self.has_failed_midway = self._plan.agents > 1
        self.stepper.advance(t)
        self.stepper.network.traffic.settle()
        self._objective.load(self.point())
        self.has_failed_midway = False

    def stop(self) -> None:
        self.stepper = None
        self.has_failed_midway = False

    def load(self, tensors: Tensors, had_broken: bool) -> None:
        self.load_untrained(self.module, tensors)
        self._parameters.load(tensors[POINT])
        torch.clear_autocast_cache()

    def take_edits(self) -> None:
        """Keep what the user did to the weights between steps, and the point's finer digits where they did nothing."""
        if not self.stepper:
            return
        for name, ours in self._parameters.views(self.point()).items():
            parameter = self._parameters.tensors[name]
            if parameter.dtype == ours.dtype:
                ours.copy_(parameter)
            else:
                is_untouched = parameter == ours.to(parameter.dtype)
                ours.copy_(torch.where(is_untouched, ours, parameter))
