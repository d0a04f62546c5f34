"""The base classes of the methods that are built on compressed gossip."""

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
    """A gossip method that compresses its messages.

    η is `lr`, Q is `compressor`, and γ is `consensus_step`: how far an agent moves towards its neighbours' public
    copies in one round. If γ is left out, it follows from the compressor and the graph.
    """

    lr: Schedule
    compressor: Compressor = make_compressor("top-k:5%")
    consensus_step: Share = Auto()

    @model_validator(mode="before")
    @classmethod
    def _auto_is_the_default(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Treat a consensus step that is given as "auto" or None as if it had been left out."""
        automatic = {key for key, value in settings.items() if key.endswith("_step") and value in (None, "auto")}
        return {key: value for key, value in settings.items() if key not in automatic}

    def prepare(self, x: Tensor, objective: Objective, network: Network) -> Self:
        super().prepare(x, objective, network)
        if not isinstance(self.consensus_step, Auto):
            return self
        step = self.automatic_step(self.compressor, network)
        return self.model_copy(update={"consensus_step": Schedule(value=step)})

    def automatic_step(self, compressor: Compressor, network: Network) -> float:
        """Return the γ for a stream with this compressor, if the user gives none."""
        return consensus_step(compressor, network.context, network.graph, network.timetable)


class TrackingMethod(CompressedMethod):
    """A method that gossips two compressed streams: the point `X`, and a tracker `Y` of the mean gradient.

    The tracker has the point's Q and γ, unless `tracker_compressor` or `tracker_consensus_step` gives it its own.
    """

    copies = 14

    tracker_compressor: Compressor | None = None
    tracker_consensus_step: Share = Auto()

    def prepare(self, x: Tensor, objective: Objective, network: Network) -> Self:
        prepared = super().prepare(x, objective, network)
        if not isinstance(self.tracker_consensus_step, Auto):
            tracker_step = self.tracker_consensus_step
        elif self.tracker_compressor and isinstance(self.consensus_step, Auto):
            tracker_step = Schedule(value=self.automatic_step(self.tracker_compressor, network))
        else:
            tracker_step = prepared.consensus_step
        return prepared.model_copy(update={"tracker_consensus_step": tracker_step})

    def start(self, x: Tensor, gradient: Tensor, network: Network) -> State:
        """Return the first state: `V = Y = gradient`, `Xh = X` and `Yh = 0`."""
        x_hat = CompressedGossip(network, self.compressor, x, tracker=False)
        zeros = x.new_zeros(()).expand_as(x)  # a view of one number, so it takes no memory
        y_hat = CompressedGossip(network, self.tracker_compressor or self.compressor, zeros, tracker=True)
        return State(x=x, v=gradient, y=gradient.clone(), x_hat=x_hat, y_hat=y_hat)
