"""A part of a model without a front end."""

from torch import nn

from thinwire.exchange.network import NetworkPlan
from thinwire.methods.roles import round_steps
from thinwire.teams.part import Part
from thinwire.training.stepper import Stepper


class Point(Part):
    """The weights "w", which a prepared method trains on an objective, and a buffer "b"."""

    def __init__(self, start, method=None, objective=None, graph=None, context=None, forget=1, gauge=None):
        module = nn.Module()
        module.w = nn.Parameter(start)
        module.register_buffer("b", start.new_ones(1))
        super().__init__(module, ["w"], round_steps(method) if method else 1)
        self.method = method
        self.objective = objective
        self.gauge = gauge
        self._plan = graph and NetworkPlan(graph.agents, graph, context, start.device, 0, forget=forget)
        self.stepper = None

    def weights(self):
        return {"w": self.stepper.x[0] if self.stepper else self.module.w.data}

    def plan(self):
        return self._plan

    def start(self, network):
        network.gauge = self.gauge
        self.stepper = Stepper(self.method, self.objective, network, self.module.w.data[None].clone())

    def advance(self, t):
        self.stepper.advance(t)

    def stop(self):
        self.stepper = None

    def load(self, tensors, had_broken):
        self.module.w.data = tensors["w"]
