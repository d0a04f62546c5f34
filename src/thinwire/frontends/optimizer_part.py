"""What the parts of `Gossip` and `Relay` share: the weights that a user's own optimizer trains, between rounds."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor, nn

from thinwire.compressors import Context
from thinwire.errors import InputError, RunError
from thinwire.exchange import buckets
from thinwire.exchange.network import Network, NetworkPlan
from thinwire.frontends import shards
from thinwire.frontends.layout import collect, hand_out
from thinwire.frontends.model_buckets import ModelBuckets, row_type
from thinwire.frontends.model_rounds import M, ModelRounds, Workbench
from thinwire.frontends.personal import Personal
from thinwire.frontends.point_copies import PointCopies
from thinwire.frontends.unseen_steps import UnseenSteps
from thinwire.frontends.whole_model import WholeModel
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
    personal: Personal
    copies: PointCopies
    """The optimizer's own copies of the weights, which must follow whatever we do to those."""


class OptimizerPart(Part, Generic[M]):
    """Runs a method's rounds on the weights that a user's optimizer trains. The local update is that optimizer's.

    In a site of several ranks, every rank has a part and makes each call. Only the head is given whole
    tensors, such as a mean.

    Args:
        plan: its `device` is where the links' state lives if `offload` is set. Else that follows the model.
    """

    is_in_own_loop = True
    may_share = True

    def __init__(self, trained: Trained, method: M, team: Team, plan: NetworkPlan, lag: int, offload: bool) -> None:
        ranks = team.group.ranks
        foreign = [*trained.foreign, *trained.personal.names]
        self._whole = WholeModel(trained.model, ranks, foreign)
        super().__init__(self._whole.module, list(trained.parameters), method.local_steps, foreign)
        weights = list(trained.parameters.values())
        self.method: M = method
        self.personal = trained.personal.names
        self.unseen = UnseenSteps(trained.optimizer, list(map(shards.local, weights)))
        self._personal = trained.personal
        self._optimizer = trained.optimizer
        self._parameters = trained.parameters
        self._copies = trained.copies
        self._team = team
        self._ranks = ranks
        self._plan = plan
        self._lag = lag
        self._offload = offload
        self._buckets = ModelBuckets(weights, ranks, self._whole.note_change)
        self._rounds: ModelRounds[M] | None = None
        self._rounds_state_at_all_ranks = ranks.shared(self.rounds_state)

    @property
    def is_sharded(self) -> bool:
        return self._whole.is_sharded

    @abstractmethod
    def weigh(self, weight: float, of_all_sites: list[float]) -> None:
        """Let this site count by its weight among those of all sites."""

    def weights(self) -> Tensors:
        return self._whole.parameters(self.trained)

    def buffers(self) -> Tensors:
        self._whole.follow_buffers()
        return super().buffers()

    def gauged_weights(self) -> Iterable[Tensor]:
        return self._buckets.gauged("x")

    def plan(self) -> NetworkPlan:
        """Describe the network for the model as it is now. Frameworks move it to its device, and cast it, late."""
        first, *_ = self._parameters.values()
        device = self._plan.device if self._offload else first.device
        return replace(self._plan, context=context_of(self._parameters), device=device)

    @contextmanager
    def editing_weights(self) -> Iterator[None]:
        with self._copies.carrying():
            self._whole.collect()
            yield
            self._whole.hand_out_all()

    def start(self, network: Network) -> None:
        assert self._team.gauge
        self._buckets.dtype = network.context.dtype
        self._rounds = self._make_rounds(network, Workbench(self._buckets, self._ranks, self._team.gauge, self.number))

    @abstractmethod
    def _make_rounds(self, network: Network, bench: Workbench) -> ModelRounds[M]: ...

    def stop(self) -> None:
        self._buckets.tensors = {"x": self._buckets.tensors["x"]}
        self._rounds = None

    def load(self, tensors: Tensors, had_broken: bool) -> None:
        with self._copies.carrying():
            self._whole.take(tensors)
        for weights in self._parameters.values():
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
        if self._rounds and (sends or is_due):
            with self._copies.carrying_a_round(), naming_uneven_steps():
                _exchange(self._rounds, t, sends, is_due)

    def _is_round_due(self, t: int) -> bool:
        return t > self._lag and (t - self._lag) % self.method.local_steps == 0

    # The mean

    def take_mean(self, mean: Tensors) -> None:
        """Make the model the mean model. A site that has taken it by rejoining has no rounds, and has the weights."""
        with self._copies.carrying():
            if self._rounds:
                self._rounds.pull(self.step + self._lag)  # a round under way would push the models apart again
                self._rounds.move_to([mean[name] for name in self._parameters if self._ranks.is_head])
            self._whole.take({name: tensor for name, tensor in mean.items() if name not in self._parameters})
        self._copies.settle()
        self.unseen.note_weights()

    # Saved states

    def model_state(self) -> Tensors:
        """Return all of the model that a state holds. Like the next two, it needs all ranks if the model is sharded."""
        return {name: self._collected(tensor) for name, tensor in self._saved_tensors().items()}

    def tracker_state(self) -> dict[str, list[Tensor]]:
        trackers = {name: tensors for name, tensors in self._buckets.tensors.items() if name != "x" and self.step}
        return {name: list(map(self._collected, tensors)) for name, tensors in trackers.items()}

    def rounds_state(self) -> dict[str, Any] | None:
        return self._rounds.state_dict() if self._rounds else None

    def links_state(self) -> dict[str, Any]:
        saved = self._rounds_state_at_all_ranks()
        assert saved
        return saved["links"]

    def settle(self) -> None:
        """Wait for the rounds that are under way."""
        if self._rounds:
            self._rounds.settle()

    def load_model(self, saved: GossipState) -> None:
        for name, tensor in self._saved_tensors().items():
            is_this_ranks_own = name in self.personal and not shards.is_shard(tensor)
            if is_this_ranks_own:
                tensor.copy_(saved["model"][name])
            else:
                self._hand_out(saved["model"][name], tensor)
        self._whole.note_change()
        self._copies.take_back_the_start()
        self.unseen.note_weights()

    def load_method(self, saved: GossipState) -> None:
        """Replace the state of the method, which has just been started."""
        for name, tensors in saved["tracker"].items():
            for ours, theirs in zip(self._buckets.tensors[name], tensors, strict=True):
                self._hand_out(theirs, ours)
        assert self._rounds
        self._rounds.load_state_dict(saved["rounds"], self.step)

    def _saved_tensors(self) -> Tensors:
        self._whole.reshard()  # or the personal ones might be those that a forward pass has left whole
        return self._parameters | self.buffers() | self._personal.tensors()

    def _collected(self, tensor: Tensor) -> Tensor:
        return collect(tensor, self._ranks).detach()

    def _hand_out(self, saved: Tensor, tensor: Tensor) -> None:
        hand_out(saved if self._ranks.is_head else None, tensor, self._ranks)

    def _refuse_new_parameters(self) -> None:
        if optimized_by(self._optimizer) - {*self._parameters.values(), *self._personal.tensors().values()}:
            raise InputError(
                "a parameter was unfrozen, or added to the optimizer, after the Gossip or Relay was made, so "
                "neighbours hold no copy of it. Make that with all of them trainable, and freeze some then"
            )


def _exchange(rounds: ModelRounds[M], t: int, sends: bool, is_due: bool) -> None:
    if sends and is_due:
        rounds.send_and_pull(t)
    elif sends:
        rounds.send(t)
    else:
        rounds.pull(t)


def context_of(parameters: Tensors) -> Context:
    """Describe one message to a compressor: the whole model if that fits a bucket, and else the widest bucket."""
    weights = parameters.values()
    dtype = row_type(weights)
    whole = Context(tuple(tuple(x.shape) for x in weights), dtype)
    return whole if whole.size <= buckets.BUCKET else Context(((buckets.BUCKET,),), dtype)


@contextmanager
def naming_uneven_steps() -> Iterator[None]:
    """Add a likely cause to an error that says only that other ranks did not answer."""
    try:
        yield
    except RunError as error:
        if error.known_to_all:
            error.args = (f"{error}. This also happens if agents take different numbers of optimizer steps",)
        raise
