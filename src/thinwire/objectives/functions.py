"""The objective of `Problem.from_functions`, in which each agent's loss is a plain function of the point."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from thinwire.errors import InputError
from thinwire.kernels import random
from thinwire.objectives.fractional import Caputo
from thinwire.objectives.objective import BatchSize
from thinwire.objectives.problem import Functions
from thinwire.objectives.sampled import SampledObjective, Scores

MOVED_POINTS_AT_ONCE = 256


class FunctionObjective(SampledObjective):
    """Differentiates the user's functions, and imitates sampling by noise.

    A sample adds `noise · ⟨ξ, x⟩` to an agent's function, with a standard normal ξ. A full batch adds nothing.
    """

    def _set_up(self) -> None:
        loss = self.task.loss
        assert isinstance(loss, Functions)
        self._noise = loss.noise
        self._functions = []
        for i in range(len(self.local)):
            _, place = self.task.train.take(i, slice(0, 1))
            self._functions.append(loss.functions[int(place)])
            self._check_function(i)

    def _check_function(self, i: int) -> None:
        name = f"agent {self.local[i]}'s function"
        try:
            value = self._functions[i](self.replica.start.view(self.shapes[0]).clone().requires_grad_())
        except Exception as error:
            raise InputError(f"{name} failed at the start. {type(error).__name__}: {error}") from error
        if not isinstance(value, Tensor) or value.numel() != 1 or not value.requires_grad:
            raise InputError(f"{name} must return one number, made from its argument by PyTorch")
        if not value.isfinite():
            raise InputError(f"{name} is {value.item()} at the start")

    def check_data(self) -> None:
        """Do nothing, as there are no rows and the functions have been checked."""

    def batch_bytes(self, batch_size: int) -> float:
        return 16.0 * self.size * len(self.local)

    def gradient(self, x: Tensor, t: int, batch_size: BatchSize | None = None) -> Tensor:
        self.draw(t, batch_size)  # for the count of samples
        _, gradients = self._values_and_gradients(x)
        return gradients + self._batch_noise(t, batch_size or self.batch_size)

    @torch.no_grad()
    def loss(self, x: Tensor, t: int) -> Tensor:
        return self._values(x) + (self._batch_noise(t, self.batch_size) * x).sum(-1)

    def fractional_gradient(self, x: Tensor, t: int, rule: Caputo, only: np.ndarray | None = None) -> Tensor:
        self.draw(t, None)  # for the count of samples
        points = x.expand(len(self.local), -1)
        wanted = random.to_device(self._coordinates(only), self.device)
        result = torch.zeros_like(points)
        for i, noise in enumerate(self._batch_noise(t, self.batch_size)):
            terms = [partial(self._value, i), noise.dot]
            result[i].scatter_(0, wanted[i], rule.of_sum(terms, points[i], wanted[i], MOVED_POINTS_AT_ONCE))
        return result

    @torch.no_grad()
    def scores(self, x: Tensor, statistics: Tensor, *, test: bool = False, gradient: bool = False) -> Scores:
        if gradient:
            values, gradients = self._values_and_gradients(x)
            gradient_sum = gradients[torch.from_numpy(self.present)].sum(0)
        else:
            values = self._values(x)
            gradient_sum = None
        return Scores({"loss": values.double().cpu().numpy()}, np.zeros(len(values)), gradient_sum)

    def _value(self, i: int, point: Tensor) -> Tensor:
        return self._functions[i](point.view(self.shapes[0])).reshape(())

    def _values(self, x: Tensor) -> Tensor:
        points = x.expand(len(self.local), -1)
        return torch.stack([self._value(i, point.clone()) for i, point in enumerate(points)])

    @torch.enable_grad()
    def _values_and_gradients(self, x: Tensor) -> tuple[Tensor, Tensor]:
        points = x.detach().expand(len(self.local), -1).clone().requires_grad_()
        values = self._values(points)
        (gradients,) = torch.autograd.grad(values.sum(), points)
        return values.detach(), gradients

    def _batch_noise(self, t: int, batch_size: BatchSize) -> Tensor:
        """Return what each agent's batch adds to its gradient: the mean of its ξ, times the noise."""
        if batch_size == "full" or not self._noise:
            return torch.zeros(len(self.local), self.size, dtype=self.dtype, device=self.device)
        uniform = random.uniform(self.keys(t, random.BATCH), self.size)
        normal = random.as_normal(random.to_device(uniform, self.device))
        return (normal * self._noise / batch_size**0.5).to(self.dtype)
