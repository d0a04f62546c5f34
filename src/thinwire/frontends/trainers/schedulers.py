"""Moves a framework's scheduler to another step, when its site has taken a neighbour's."""

import copy
import warnings
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau


class MovableScheduler:
    """Steps a scheduler through the steps that a site skips. Many compute each rate from the last, and cannot jump.

    Args:
        step: the optimizer's step that the scheduler is at now.
        period: the optimizer's steps for each of the scheduler's.
    """

    def __init__(self, scheduler: Any, step: int, period: int = 1) -> None:
        self._scheduler = scheduler
        self._period = period
        self._first_step = step
        self._first_state = copy.deepcopy(scheduler.state_dict())
        self._first_rates = [group["lr"] for group in scheduler.optimizer.param_groups]

    def move(self, step: int, target: int) -> None:
        """Go from one step to another. To go back it starts over, but from no earlier than where it was made."""
        if target < step:
            self._scheduler.load_state_dict(copy.deepcopy(self._first_state))
            for group, rate in zip(self._scheduler.optimizer.param_groups, self._first_rates, strict=True):
                group["lr"] = rate
            step = self._first_step
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")  # before the optimizer's first
            for _ in range(step // self._period, target // self._period):
                self._scheduler.step()


def follows_steps(scheduler: Any) -> bool:
    """Whether a scheduler goes by the number of steps, rather than by a metric."""
    return isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau)
