"""A model in its user's own loop, at a site."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from thinwire.errors import InputError
from thinwire.exchange.network import Network
from thinwire.objectives.flat import frozen_parameters, saved_buffers
from thinwire.sites.model import Part
from thinwire.sites.network import saved_copies
from thinwire.sites.site import Site, team_of
from thinwire.sites.team import MeanModel, SiteTeam
from thinwire.transport.tensors import Tensors, checksum


class AtSite:
    """What `Gossip` and `Optimizer` share at a site. Make it once their set-up is over.

    Args:
        weights: gives the trained weights.
        network: gives the method's network, or None while it has not started.
        restart: loads a neighbour's trained weights, and drops the method's state. It is told if ours had broken.
        round_steps: the steps from one round to the next.
        may_share: whether other optimizers may use the same `Site`.
    """

    def __init__(
        self,
        team: SiteTeam,
        model: nn.Module,
        weights: Callable[[], Tensors],
        network: Callable[[], Network | None],
        restart: Callable[[Tensors, bool], None],
        round_steps: int,
        may_share: bool = False,
    ) -> None:
        self._team = team
        self._model = model
        self._restart = restart
        self.part = Part(
            weights=weights,
            buffers=lambda: saved_buffers(model).tensors,
            frozen=frozen_parameters(model),
            adopt=self._adopt,
            saved_copies=lambda: saved_copies(network()),
            round_steps=round_steps,
        )
        self.number = team.add_part(self.part, is_in_own_loop=True, may_share=may_share)

    @property
    def step(self) -> int:
        return self.part.step

    def begin(self) -> None:
        """Open the links, unless that is done. Until then the user may load other weights, or a state."""
        self._team.begin()

    def require_equal_weights(self) -> None:
        """Sites in lockstep have no way to mend a difference."""
        if self._team.is_in_lockstep and not self.step:
            checksums = self._team.gather([checksum(weights) for weights in self.part.weights().values()])
            if any(theirs != checksums[0] for theirs in checksums):
                raise InputError("the sites' weights have come to differ. Load them before you make the optimizer")

    def go_back_to(self, step: int, history: Mapping[str, Any] | None) -> None:
        self._team.go_back_to(self.part, step, history)

    def keep_up(self, step: int) -> None:
        """Call this after each step. `step` may then have jumped."""
        self._team.keep_up(self.part, step)

    def mean(self) -> MeanModel:
        self.begin()
        return self._team.mean(self.number)

    def _adopt(self, tensors: Tensors, had_broken: bool) -> None:
        load_untrained(self._model, tensors, self.part)
        self._restart(tensors, had_broken)
        torch.clear_autocast_cache()


def team_to_share(graph: object, parameters: Iterable[Tensor], lag: int, refuse_wild: bool) -> SiteTeam | None:
    """The team of a `Site` whose Gossips so far train other parameters than these, and have not begun."""
    team = team_of(graph) if isinstance(graph, Site) else None
    if not (team and team.takes_more_parts):
        return None
    if not {weights for part in team.parts for weights in part.weights().values()}.isdisjoint(parameters):
        return None
    if lag != team.conditions.delay:
        raise InputError(
            f"lag is {lag} here and {team.conditions.delay} in this Site's other Gossip. Give both the same"
        )
    team.set_up_another_part(refuse_wild)
    return team


@torch.no_grad()
def load_untrained(model: nn.Module, tensors: Tensors, part: Part) -> None:
    """Give the model the buffers and the frozen tensors that are among `tensors`."""
    frozen = {name: parameter for name, parameter in model.named_parameters() if name in part.frozen}
    for name, tensor in (saved_buffers(model).tensors | frozen).items():
        if name in tensors:
            tensor.copy_(tensors[name])
