"""What the callbacks of both frameworks share."""

from collections.abc import Callable
from typing import Any

from torch import nn

from thinwire.frontends.around_optimizer import AroundOptimizer, LateOptimizer

MakeRounds = Callable[[nn.Module, LateOptimizer], AroundOptimizer]


class RoundsCallback:
    """Makes a `Gossip` or a `Relay` each time that a trainer starts, and finishes it once."""

    def __init__(self, trainer: Any, make_rounds: MakeRounds) -> None:
        self.rounds: AroundOptimizer | None = None
        """The `Gossip` or the `Relay`, once training has begun."""
        self._trainer = trainer
        self._make_rounds = make_rounds
        self._has_finished = False

    def _start(self, model: nn.Module, optimizer: LateOptimizer) -> None:
        self._has_finished = False
        self.rounds = self._make_rounds(model, optimizer)

    def _finish(self) -> None:
        assert self.rounds
        if not self._has_finished:
            self._has_finished = True
            self.rounds.finish()
