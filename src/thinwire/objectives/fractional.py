"""The Caputo fractional gradient, by Gauss-Jacobi quadrature."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.special import roots_jacobi
from torch import Tensor

from thinwire.errors import InputError

Function = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Caputo:
    """For coordinate j, with β = `order` and h = `mu` ∂_j f(x):

    (1 - β) ∫₀¹ u^(-β) [ ∂_j f(x + u h e_j) - delta h ∂²_jj f(x + u h e_j) ] du
    """

    order: float = 0.2
    mu: float = -0.0675
    delta: float = 0.0
    nodes: int = 3

    def __post_init__(self) -> None:
        if not 0 < self.order <= 1:
            raise InputError(f"order must lie in (0, 1], not {self.order}. Use 1 for the ordinary gradient")
        if self.order == 1 and self.delta:
            raise InputError("order = 1 is the ordinary gradient, which needs delta = 0. Lower order, or remove delta")
        if not 1 <= self.nodes <= 200:
            raise InputError(f"nodes must be from 1 to 200, not {self.nodes}. The default, 3, is usually enough")

    @cached_property
    def quadrature(self) -> tuple[np.ndarray, np.ndarray]:
        """Points u, and weights that sum to 1."""
        if self.order == 1:
            return np.zeros(1), np.ones(1)
        roots, weights = roots_jacobi(self.nodes, 0, -self.order)
        return (1 + roots) / 2, weights / weights.sum()

    def error_bound(self, smoothness: float) -> float:
        """K |mu|: the most that a fractional derivative differs from the ordinary one, as a share of it."""
        return smoothness * ((1 - self.order) / (2 - self.order) + abs(self.delta)) * abs(self.mu)

    def of_sum(self, terms: Sequence[Function], x: Tensor, coordinates: Tensor, at_once: int) -> Tensor:
        """The fractional derivatives, along `coordinates`, of a sum of functions of the flat point `x`."""
        u, weights = (torch.as_tensor(values, dtype=x.dtype, device=x.device) for values in self.quadrature)
        with torch.enable_grad():
            leaf = x.detach().requires_grad_()
            h = self.mu * sum(_derivative(term(leaf), leaf)[coordinates] for term in terms)
        moved, reach = coordinates.repeat_interleave(len(u)), torch.as_tensor(h).repeat_interleave(len(u))
        shifts = reach * u.repeat(len(coordinates))
        integrand = sum(self._integrand(term, x.detach(), moved, shifts, reach, at_once) for term in terms)
        return torch.as_tensor(integrand).view(len(coordinates), len(u)) @ weights

    def of_gradient(self, gradient: Function, x: Tensor, slope: Tensor, coordinates: Sequence[int]) -> Tensor:
        """The same from whole gradients, of which `slope` is the one at `x`. It leaves `delta` out."""
        result = x.new_zeros(len(coordinates))
        for place, j in enumerate(coordinates):
            for node, weight in zip(*self.quadrature, strict=True):
                moved = x.clone()
                moved[j] += node * self.mu * slope[j]
                result[place] += weight * gradient(moved)[j]
        return result

    def _integrand(self, term: Function, x: Tensor, moved: Tensor, shifts: Tensor, h: Tensor, at_once: int) -> Tensor:
        axes = torch.arange(len(x), device=x.device)

        def batch(moved: Tensor, shifts: Tensor, h: Tensor, evaluate: Function) -> Tensor:
            shifts = shifts.clone().requires_grad_()
            values = evaluate(x + shifts[:, None] * (axes == moved[:, None]))
            first = _derivative(values.sum(), shifts, again=bool(self.delta))
            return (first - self.delta * h * _derivative(first.sum(), shifts) if self.delta else first).detach()

        def all_batches(size: int, evaluate: Function) -> Tensor:
            batches = zip(moved.split(size), shifts.split(size), h.split(size), strict=True)
            return torch.cat([batch(*parts, evaluate) for parts in batches])

        with torch.enable_grad():
            try:
                return all_batches(at_once, torch.vmap(term, randomness="same"))
            except RuntimeError:  # such as a branch on the data; a true fault comes back in the loop
                return all_batches(1, lambda points: term(points[0]))


def _derivative(value: Tensor, wrt: Tensor, again: bool = False) -> Tensor:
    if not value.requires_grad:
        return torch.zeros_like(wrt)
    return torch.autograd.grad(value, wrt, create_graph=again, materialize_grads=True)[0]


def fractional_gradient(
    function: Function,
    x: Tensor,
    *,
    order: float = 0.2,
    mu: float = -0.0675,
    delta: float = 0.0,
    nodes: int = 3,
    coordinates: Tensor | Sequence[int] | None = None,
) -> Tensor:
    """The Caputo fractional gradient of a differentiable scalar `function` at `x`.

    Each coordinate moves alone, towards its terminal `x_j + mu ∂_j f(x)`, so each costs `nodes` evaluations. The result
    has the shape of `x`, or holds one value for each of `coordinates`, which index the flattened `x`.

    >>> fractional_gradient(lambda x: (x**2).sum(), torch.tensor([1.0, 2.0]), order=0.5, mu=-0.3)
    tensor([1.6000, 3.2000])
    """
    every = torch.arange(x.numel(), device=x.device)
    wanted = every if coordinates is None else every[torch.as_tensor(coordinates, dtype=torch.long)]
    terms = [lambda flat: function(flat.view(x.shape))]
    values = Caputo(order, mu, delta, nodes).of_sum(
        terms, x.flatten(), wanted, at_once=max(1, min(64, 2**22 // len(every)))
    )
    return values.view(x.shape) if coordinates is None else values
