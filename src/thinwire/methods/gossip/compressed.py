"""The settings that methods built on compressed gossip share."""

from typing import Any, Self

from pydantic import model_validator
from torch import Tensor

from thinwire.compressors import Compressor, make_compressor
from thinwire.exchange.gossip import CompressedGossip
from thinwire.exchange.network import Network
from thinwire.methods.base import Method, State
from thinwire.methods.schedule import Auto, Schedule, Share
from thinwire.objectives.objective import Objective
from thinwire.stepsizes.consensus import consensus_step


class CompressedMethod(Method):
    """η is `lr`, γ is `consensus_step` and Q is `compressor`. Left out, γ follows from the compressor and the graph."""

    lr: Schedule
    compressor: Compressor = make_compressor("top-k:5%")
    consensus_step: Share = Auto()

    @model_validator(mode="before")
    @classmethod
    def _auto_is_the_default(cls, settings: dict[str, Any]) -> dict[str, Any]:
        return {
            key: value for key, value in settings.items() if not (key.endswith("_step") and value in (None, "auto"))
        }

    def prepare(self, x: Tensor, objective: Objective, network: Network) -> Self:
        super().prepare(x, objective, network)
        if not isinstance(self.consensus_step, Auto):
            return self
        return self.model_copy(update={"consensus_step": Schedule(value=self.automatic_step(self.compressor, network))})

    def automatic_step(self, compressor: Compressor, network: Network) -> float:
        return consensus_step(compressor, network.context, network.graph, network.timetable)


class TrackingMethod(CompressedMethod):
    """Gossips the point `X` and a tracker `Y` of the mean gradient, which may have its own compressor and step."""

    copies = 14

    tracker_compressor: Compressor | None = None
    tracker_consensus_step: Share = Auto()

    def prepare(self, x: Tensor, objective: Objective, network: Network) -> Self:
        ready, step = super().prepare(x, objective, network), self.tracker_consensus_step
        if isinstance(step, Auto) and self.tracker_compressor and isinstance(self.consensus_step, Auto):
            step = Schedule(value=self.automatic_step(self.tracker_compressor, network))
        return ready.model_copy(
            update={"tracker_consensus_step": ready.consensus_step if isinstance(step, Auto) else step}
        )

    def start(self, x: Tensor, gradient: Tensor, network: Network) -> State:
        """`V = Y = gradient`, `Xh = X`, `Yh = 0`."""
        x_hat = CompressedGossip(network, self.compressor, x, tracker=False)
        zeros = x.new_zeros(()).expand_as(x)
        y_hat = CompressedGossip(network, self.tracker_compressor or self.compressor, zeros, tracker=True)
        return State(x=x, v=gradient, y=gradient.clone(), x_hat=x_hat, y_hat=y_hat)
