"""What the parts of `Gossip` and `Relay` share: the weights that a user's own optimizer trains, between rounds."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor, nn

from thinwire.compressors import Context
from thinwire.errors import InputError, RunError
from thinwire.exchange import buckets
from thinwire.exchange.network import Network, NetworkPlan
from thinwire.frontends.model_rounds import M, ModelRounds
from thinwire.frontends.personal import Personal
from thinwire.frontends.point_copies import PointCopies
from thinwire.frontends.unseen_steps import UnseenSteps
from thinwire.frontends.wrappers import optimized_by
from thinwire.store.states import GossipState
from thinwire.teams.part import Part
from thinwire.teams.team import Team
from thinwire.transport.tensors import Tensors


class Trained(NamedTuple):
    """What a user's optimizer trains."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    parameters: Tensors
    """Those that are exchanged, by name."""
    foreign: list[str]
    """The names of those that something else may train."""
    copies: PointCopies
    """The optimizer's own copies of the weights, which must follow whatever we do to those."""


class OptimizerPart(Part, Generic[M]):
    """Does what the method's `step` does, except for the local update, which is the optimizer's.

    In a site of several ranks only the head runs rounds. It then shares the result with the others.

    Args:
        plan: its `device` is where the links' state lives if `offload` is set. Else that follows the model.
    """

    is_in_own_loop = True
    may_share = True

    def __init__(self, trained: Trained, method: M, team: Team, plan: NetworkPlan, lag: int, offload: bool) -> None:
        super().__init__(trained.model, list(trained.parameters), method.local_steps, trained.foreign)
        self.method: M = method
        self.unseen = UnseenSteps(trained.optimizer, list(trained.parameters.values()))
        self._optimizer = trained.optimizer
        self._parameters = trained.parameters
        self._copies = trained.copies
        self._team = team
        self._plan = plan
        self._lag = lag
        self._offload = offload
        self._tensors: dict[str, list[Tensor]] = {}
        """The method's "x", and what else it needs at every step, on the model's devices, once it has started."""
        self._rounds: ModelRounds[M] | None = None
        self._personal = Personal(trained.model, patterns=())

    def keep_personal(self, personal: Personal) -> None:
        """Leave these tensors out of all that is sent. They are none of `parameters`."""
        self._personal = personal
        self.personal = personal.names
        self.foreign = [*self.foreign, *personal.names]

    @abstractmethod
    def weigh(self, weight: float, of_all_sites: list[float]) -> None:
        """Let this site count by its weight among those of all sites."""

    def weights(self) -> Tensors:
        return self._parameters

    def saved_tensors(self) -> Tensors:
        """Return all of the model that a state holds."""
        return self._parameters | self.buffers() | self._personal.tensors()

    def plan(self) -> NetworkPlan:
        """Describe the network for the model as it is now. Frameworks move it to its device, and cast it, late."""
        first, *_ = self._parameters.values()
        device = self._plan.device if self._offload else first.device
        return replace(self._plan, context=context_of(self._parameters), device=device)

    def editing_weights(self) -> AbstractContextManager[None]:
        return self._copies.carrying()

    def start(self, network: Network) -> None:
        self._tensors = self._first_tensors(network.context.dtype)
        if self._team.group.heads:
            self._rounds = self._make_rounds(network)

    def _first_tensors(self, dtype: torch.dtype) -> dict[str, list[Tensor]]:
        return {"x": list(self._parameters.values())}

    @abstractmethod
    def _make_rounds(self, network: Network) -> ModelRounds[M]: ...

    def stop(self) -> None:
        self._tensors = {}
        self._rounds = None

    def load(self, tensors: Tensors, had_broken: bool) -> None:
        self.load_untrained(self.module, tensors)
        with self._copies.carrying():
            for name, weights in self._parameters.items():
                weights.copy_(tensors[name])
                if weights.grad is not None:  # it belongs to the old weights, and may yet be used
                    weights.grad.zero_()
        if had_broken:
            self._personal.mend()
            for tensor in self._personal.tensors().values():
                if tensor.grad is not None:
                    tensor.grad.zero_()
            self._copies.reset_optimizer()
        self.unseen.note_weights()
        torch.clear_autocast_cache()

    # One step of the optimizer

    def before_step(self) -> None:
        self.unseen.before_step()
        self._copies.before_step()

    def correct_gradients(self) -> None:
        """Change the gradients before the optimizer uses them, if the method does so."""

    def advance(self, t: int) -> None:
        """After the optimizer's step, send a round if one is to go, and apply the one that is due."""
        self.unseen.after_step()
        self._copies.after_step()
        sends = t % self.method.local_steps == 0
        is_due = self._is_round_due(t)
        if sends:
            self._refuse_new_parameters()
            self.unseen.refuse_if_counted()
        if sends or is_due:
            with self._copies.carrying_a_round():
                self._exchange(t, sends, is_due)

    def _is_round_due(self, t: int) -> bool:
        return t > self._lag and (t - self._lag) % self.method.local_steps == 0

    # The mean

    def take_mean(self, mean: Tensors) -> None:
        """Make the model the mean model. A rank that is not its site's head is given no tensors, and waits for it."""
        with self._copies.carrying():
            # There are no rounds at a rank that is not a head, or at a site that has taken the mean by rejoining.
            if self._rounds:
                # A round that is still under way would push the equal models apart again.
                self._rounds.pull(self.step + self._lag)
                self._rounds.move_to([mean[name] for name in self._parameters])
            self.load_untrained(self.module, mean)
            everything = dict(self.module.named_parameters()) | dict(self.module.named_buffers())
            for name in self._team.in_step.gather(list(mean))[0]:  # rank 0 is a head
                self._team.group.share(everything[name])
            for c in self._tensors.get("c", ()):
                self._team.group.share(c)
        self._copies.settle()
        self.unseen.note_weights()

    # Saved states

    def tracker_state(self) -> dict[str, list[Tensor]]:
        return {name: tensors for name, tensors in self._tensors.items() if name != "x" and self.step}

    def rounds_state(self) -> dict[str, Any] | None:
        return self._rounds.state_dict() if self._rounds else None

    def load_model(self, saved: GossipState) -> None:
        for name, tensor in self.saved_tensors().items():
            tensor.copy_(saved["model"][name])
        self._copies.take_back_the_start()
        self.unseen.note_weights()

    def load_method(self, saved: GossipState) -> None:
        """Replace the state of the method, which has just been started."""
        for name, tensors in saved["tracker"].items():
            for ours, theirs in zip(self._tensors[name], tensors, strict=True):
                ours.copy_(theirs)
        if self._rounds and saved["rounds"]:
            self._rounds.load_state_dict(saved["rounds"], self.step)

    def _exchange(self, t: int, sends: bool, is_due: bool) -> None:
        with naming_uneven_steps():
            if self._rounds and sends and is_due:
                self._rounds.send_and_pull(t)
            elif self._rounds and sends:
                self._rounds.send(t)
            elif self._rounds:
                self._rounds.pull(t)
        for tensor in (*self._tensors["x"], *self._tensors.get("c", ())):
            self._team.group.share(tensor)

    def _refuse_new_parameters(self) -> None:
        if optimized_by(self._optimizer) - {*self._parameters.values(), *self._personal.tensors().values()}:
            raise InputError(
                "a parameter was unfrozen, or added to the optimizer, after the Gossip or Relay was made, so "
                "neighbours hold no copy of it. Make that with all of them trainable, and freeze some then"
            )


def context_of(parameters: Tensors) -> Context:
    """Describe one message to a compressor: the whole model if that fits a bucket, and else the widest bucket."""
    weights = parameters.values()
    dtype = torch.float64 if any(x.dtype == torch.float64 for x in weights) else torch.float32
    whole = Context(tuple(tuple(x.shape) for x in weights), dtype)
    return whole if whole.size <= buckets.BUCKET else Context(((buckets.BUCKET,),), dtype)


@contextmanager
def naming_uneven_steps() -> Iterator[None]:
    """Add a likely cause to an error that says only that other ranks did not answer."""
    try:
        yield
    except RunError as error:
        if error.known_to_all:
            error.args = (f"{error}. This also happens if sites take different numbers of optimizer steps",)
        raise
