"""Agents whose losses are plain functions of the point."""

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


class FunctionObjective(SampledObjective):
    """A sample adds `noise · ⟨ξ, x⟩` to an agent's function, with a standard normal ξ. A full batch adds nothing."""

    def rehearse(self) -> None:
        assert isinstance(self.task.loss, Functions)
        self._noise, functions = self.task.loss.noise, self.task.loss.functions
        self._functions = [functions[int(self.task.train.take(i, slice(0, 1))[1])] for i in range(len(self.local))]
        for i, agent in enumerate(self.local):
            try:
                value = self._functions[i](self.replica.start.view(self.shapes[0]).clone().requires_grad_())
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                raise InputError(f"agent {agent}'s function failed at the start. {cause}") from error
            if not isinstance(value, Tensor) or value.numel() != 1 or not value.requires_grad:
                raise InputError(f"agent {agent}'s function must return one number, made from its argument by PyTorch")
            if not value.isfinite():
                raise InputError(f"agent {agent}'s function is {value.item()} at the start")

    def check_data(self) -> None:
        pass

    def gradient(self, x: Tensor, t: int, batch_size: BatchSize | None = None) -> Tensor:
        self.draw(t, batch_size)
        return self._with_gradients(x)[1] + self._sampled(t, batch_size or self.batch_size)

    @torch.no_grad()
    def loss(self, x: Tensor, t: int) -> Tensor:
        return self._values(x) + (self._sampled(t, self.batch_size) * x).sum(-1)

    def fractional_gradient(self, x: Tensor, t: int, rule: Caputo, only: np.ndarray | None = None) -> Tensor:
        self.draw(t, None)
        points, everywhere = x.expand(len(self.local), -1), np.tile(np.arange(self.size), (len(self.local), 1))
        wanted, result = random.to_device(everywhere if only is None else only, self.device), torch.zeros_like(points)
        for i, noise in enumerate(self._sampled(t, self.batch_size)):
            terms = [partial(self._value, i), noise.dot]
            result[i].scatter_(0, wanted[i], rule.of_sum(terms, points[i], wanted[i], at_once=256))
        return result

    @torch.no_grad()
    def scores(self, x: Tensor, statistics: Tensor, *, test: bool = False, gradient: bool = False) -> Scores:
        values, slopes = self._with_gradients(x) if gradient else (self._values(x), None)
        total = None if slopes is None else slopes[torch.from_numpy(self.present)].sum(0)
        return Scores({"loss": values.double().cpu().numpy()}, np.zeros(len(values)), total)

    def batch_bytes(self, batch_size: int) -> float:
        return 16.0 * self.size * len(self.local)

    def _value(self, i: int, point: Tensor) -> Tensor:
        return self._functions[i](point.view(self.shapes[0])).reshape(())

    def _values(self, x: Tensor) -> Tensor:
        return torch.stack([self._value(i, point.clone()) for i, point in enumerate(x.expand(len(self.local), -1))])

    @torch.enable_grad()
    def _with_gradients(self, x: Tensor) -> tuple[Tensor, Tensor]:
        points = x.detach().expand(len(self.local), -1).clone().requires_grad_()
        values = self._values(points)
        return values.detach(), torch.autograd.grad(values.sum(), points)[0]

    def _sampled(self, t: int, batch_size: BatchSize) -> Tensor:
        """The mean of the batch's ξ, times the noise."""
        if batch_size == "full" or not self._noise:
            return torch.zeros(len(self.local), self.size, dtype=self.dtype, device=self.device)
        draws = random.as_normal(random.to_device(random.uniform(self.keys(t, random.BATCH), self.size), self.device))
        return (draws * self._noise / batch_size**0.5).to(self.dtype)
