"""What a front end shows of its model, so that the driver can train it and a team can average or replace it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from thinwire.exchange.network import Network, NetworkPlan
from thinwire.parameters import saved_buffers
from thinwire.transport.tensors import Tensors, for_travel

POINT = "trained weights"
"""The name of the one flat tensor, in a part that keeps its weights so."""


class Part(ABC):
    """The share of a model that one method trains. That is all of it, unless it has several optimizers.

    Each front end has a subclass, and hands it to a `Driver`. The methods here are for the driver and the team.

    Args:
        module: the model. Its buffers and frozen tensors travel along with the weights.
        trained: the names of the parameters that this part trains, in the order of the flat point.
        round_steps: the steps from one round to the next.
        foreign: the names of parameters that something else may train. This part leaves them alone.
    """

    is_in_own_loop = False
    """Whether the user drives the steps. They may then edit the weights, and it is up to them to call for the mean."""
    may_share = False
    """Whether other parts may be trained at the same site."""
    trains_alone = False
    """Whether its method sends nothing, so that it needs no neighbour and takes no neighbour's model."""
    ends_at_shared_point = False
    """Whether it has a relayed point that a mean replaces. `end_rounds` may put its weights at that point."""
    weight = 1.0
    """How much it counts in a mean, beside the other members' parts."""
    personal: Collection[str] = ()
    """The names of the parameters and buffers that never leave this member."""

    def __init__(
        self, module: nn.Module, trained: Collection[str], round_steps: int, foreign: Collection[str] = ()
    ) -> None:
        self.module = module
        self.trained = trained
        self.round_steps = round_steps
        self.foreign = foreign
        self.number = 0
        """Its place among the site's parts."""
        self.step = 0
        """The steps that are done. The driver counts them, and at a site the team may move this ahead."""
        self.network: Network | None = None
        """The method's network. It is None until the driver starts the method, and again after a rejoin."""

    @abstractmethod
    def weights(self) -> Tensors:
        """Return the trained weights themselves: by their names, or as the one tensor `POINT`."""

    def gauged_weights(self) -> Iterable[Tensor]:
        """Return what a gauge is to measure for the weights."""
        return self.weights().values()

    def point_to_give(self) -> Tensors:
        """Return a copy of the weights, for a site that rejoins. If the method has a shared point, they are that."""
        return for_travel(self.weights())

    def buffers(self) -> Tensors:
        """Return the buffers that the model saves, except for the personal ones."""
        saved = saved_buffers(self.module).tensors
        return {name: buffer for name, buffer in saved.items() if name not in self.personal}

    def links_state(self) -> dict[str, Any]:
        """Return all that the method's network would save. The method must be running."""
        assert self.network
        return self.network.state_dict()

    @abstractmethod
    def plan(self) -> NetworkPlan:
        """Describe the network that the method needs."""

    @abstractmethod
    def start(self, network: Network) -> None:
        """Start the method at the present weights."""

    @abstractmethod
    def advance(self, t: int) -> None:
        """Do the method's work for step `t`, counted from 1."""

    def end_rounds(self) -> None:  # noqa: B027
        """Get the weights ready for a mean. Most parts have nothing to do."""

    @abstractmethod
    def stop(self) -> None:
        """Drop the method's state."""

    @abstractmethod
    def load(self, tensors: Tensors, had_broken: bool) -> None:
        """Take a neighbour's weights, and any buffers and frozen tensors among them. The method has been stopped.

        `had_broken` says that our own model was unsound, so an optimizer's state is spoilt too.
        """

    def editing_weights(self) -> AbstractContextManager[object]:
        """Return a context in which the team may write to the module's weights."""
        return nullcontext()

    @torch.no_grad()
    def load_untrained(self, module: nn.Module, tensors: Tensors) -> None:
        """Give the module, or a copy of it, the buffers and the frozen tensors that are among `tensors`."""
        for name, tensor in (*module.named_buffers(), *module.named_parameters()):
            if name in tensors and name not in self.trained:
                tensor.copy_(tensors[name])
