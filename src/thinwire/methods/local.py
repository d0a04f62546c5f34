"""The base class of the methods in which each agent runs SGD, momentum or AdamW by itself."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from thinwire.kernels.combine import combine
from thinwire.methods.base import Decay, Method, State
from thinwire.methods.schedule import Schedule


class LocalMethod(Method):
    """A method in which each agent turns its gradient into an update `u`, as one of PyTorch's optimizers would.

    The optimizer's moments stay with their agent, and are never sent.

    Args:
        local: the optimizer, which is `"sgd"`, `"momentum"` or `"adamw"`.
        momentum: PyTorch's `momentum`, for `"momentum"`.
        decays: PyTorch's `betas`, for `"adamw"`.
        eps: PyTorch's `eps`, for `"adamw"`.
        weight_decay: as in PyTorch, so it is added to the gradient, except that AdamW adds it to the update.
    """

    lr: Schedule
    local: Literal["sgd", "momentum", "adamw"] = "sgd"
    momentum: Decay = 0.9
    decays: tuple[Decay, Decay] = (0.9, 0.999)
    eps: float = Field(default=1e-8, gt=0)
    weight_decay: float = Field(default=0.0, ge=0)

    def moments(self, x: Tensor) -> dict[str, Tensor]:
        """Return the optimizer's moments at the start, for `init` to put into the state."""
        names = {"sgd": [], "momentum": ["first"], "adamw": ["first", "second"]}[self.local]
        return {name: torch.zeros_like(x) for name in names}

    def local_step(self, s: State, g: Tensor, t: int) -> None:
        """Do `X = X - η u(g)`, in place. This overwrites `g`."""
        combine(s.x, -self.lr(t), self.local_update(s, g, t), out=s.x)

    def local_update(self, s: State, g: Tensor, t: int) -> Tensor:
        """Return `u(g)`, for the step `x -= lr * u(g)`. This updates the moments in `s`, and overwrites `g`."""
        if self.local == "adamw":
            return self._adamw_update(s, g, t)
        self._add_decay(g, s.x)
        if self.local == "momentum":
            return s.first.mul_(self.momentum).add_(g)
        return g

    def _adamw_update(self, s: State, g: Tensor, t: int) -> Tensor:
        beta1, beta2 = self.decays
        s.first.lerp_(g, 1 - beta1)
        s.second.lerp_(g.square_(), 1 - beta2)
        unbiased_first = s.first / (1 - beta1**t)
        unbiased_second = torch.div(s.second, 1 - beta2**t, out=g)
        update = unbiased_first.div_(unbiased_second.sqrt_().add_(self.eps))
        self._add_decay(update, s.x)
        return update

    def _add_decay(self, update: Tensor, x: Tensor) -> None:
        has_one_for_each_weight = isinstance(self.weight_decay, Tensor)  # as an `Optimizer` with groups gives it
        if has_one_for_each_weight or self.weight_decay:
            combine(update, self.weight_decay, x, out=update)
