"""The Caputo fractional gradient, by Gauss-Jacobi quadrature."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy  # which loads each of its packages only when that is used
import torch
from torch import Tensor

from thinwire.errors import InputError

Function = Callable[[Tensor], Tensor]

MOST_POINTS_AT_ONCE = 64
MOST_VALUES_AT_ONCE = 2**22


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
    """Return the Caputo fractional gradient of a differentiable scalar `function` at `x`.

    It is a weighted mean of the ordinary derivatives along a short stretch of each axis. With β = `order`, and
    h = `mu` ∂_j f(x) as the length of that stretch, coordinate j is

        (1 - β) ∫₀¹ u^(-β) [ ∂_j f(x + u h e_j) - delta h ∂²_jj f(x + u h e_j) ] du

    Args:
        order: in (0, 1]. At 1 this is the ordinary gradient.
        nodes: the points of the quadrature. Each coordinate moves alone, so each costs this many evaluations.
        coordinates: places in the flattened `x`. The result then has one value for each, and not the shape of `x`.

    Example:
        >>> fractional_gradient(lambda x: (x**2).sum(), torch.tensor([1.0, 2.0]), order=0.5, mu=-0.3)
        tensor([1.6000, 3.2000])
    """
    wanted = torch.arange(x.numel(), device=x.device)
    if coordinates is not None:
        wanted = wanted[torch.as_tensor(coordinates, dtype=torch.long)]
    rule = Caputo(order, mu, delta, nodes)
    at_once = max(1, min(MOST_POINTS_AT_ONCE, MOST_VALUES_AT_ONCE // x.numel()))
    values = rule.of_sum([lambda flat: function(flat.view(x.shape))], x.flatten(), wanted, at_once)
    return values.view(x.shape) if coordinates is None else values


class _Moves(NamedTuple):
    """Moved points `x + u h e_j`, with one entry for each in every tensor."""

    axes: Tensor
    """j"""
    shifts: Tensor
    """u h"""
    h: Tensor

    def split(self, size: int) -> list["_Moves"]:
        return list(map(_Moves, self.axes.split(size), self.shifts.split(size), self.h.split(size)))


@dataclass(frozen=True)
class Caputo:
    """The settings of a fractional gradient, and two ways to compute it. `fractional_gradient` has the formula."""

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
        """The points u, and their weights, which sum to 1."""
        if self.order == 1:
            return np.zeros(1), np.ones(1)
        roots, weights = scipy.special.roots_jacobi(self.nodes, 0, -self.order)
        return (1 + roots) / 2, weights / weights.sum()

    def error_bound(self, smoothness: float) -> float:
        """Return K |mu|: the most that a fractional derivative differs from the ordinary one, as a share of it."""
        return smoothness * ((1 - self.order) / (2 - self.order) + abs(self.delta)) * abs(self.mu)

    def of_sum(self, terms: Sequence[Function], x: Tensor, coordinates: Tensor, at_once: int) -> Tensor:
        """Return the fractional derivatives, along `coordinates`, of a sum of functions of the flat point `x`.

        Args:
            at_once: how many moved points to evaluate together.
        """
        u, weights = (torch.as_tensor(values, dtype=x.dtype, device=x.device) for values in self.quadrature)
        with torch.enable_grad():
            point = x.detach().requires_grad_()
            derivatives = sum(_derivative(term(point), point)[coordinates] for term in terms)
        h = torch.as_tensor(self.mu * derivatives).repeat_interleave(len(u))
        moves = _Moves(axes=coordinates.repeat_interleave(len(u)), shifts=h * u.repeat(len(coordinates)), h=h)
        integrand = sum(self._integrand(term, x.detach(), moves, at_once) for term in terms)
        return torch.as_tensor(integrand).view(len(coordinates), len(u)) @ weights

    def of_gradient(self, gradient: Function, x: Tensor, gradient_at_x: Tensor, coordinates: Sequence[int]) -> Tensor:
        """Return the fractional derivatives from one whole gradient for each moved point. This leaves `delta` out."""
        result = x.new_zeros(len(coordinates))
        for place, j in enumerate(coordinates):
            for u, weight in zip(*self.quadrature, strict=True):
                moved = x.clone()
                moved[j] += u * self.mu * gradient_at_x[j]
                result[place] += weight * gradient(moved)[j]
        return result

    @torch.enable_grad()
    def _integrand(self, term: Function, x: Tensor, moves: _Moves, at_once: int) -> Tensor:
        """Return the formula's square bracket at each moved point."""
        try:
            on_many = torch.vmap(term, randomness="same")
            return torch.cat([self._bracket(on_many, x, part) for part in moves.split(at_once)])
        except RuntimeError:  # such as for a branch on the data. A true fault is raised again below
            return torch.cat([self._bracket(lambda points: term(points[0]), x, move) for move in moves.split(1)])

    def _bracket(self, evaluate: Function, x: Tensor, moves: _Moves) -> Tensor:
        """Differentiate with respect to the shifts, which gives each moved point's derivative along its own axis."""
        shifts = moves.shifts.clone().requires_grad_()
        unit_vectors = torch.arange(len(x), device=x.device) == moves.axes[:, None]
        values = evaluate(x + shifts[:, None] * unit_vectors)
        first = _derivative(values.sum(), shifts, create_graph=bool(self.delta))
        if not self.delta:
            return first.detach()
        second = _derivative(first.sum(), shifts)
        return (first - self.delta * moves.h * second).detach()


def _derivative(value: Tensor, variable: Tensor, create_graph: bool = False) -> Tensor:
    if not value.requires_grad:
        return torch.zeros_like(variable)
    return torch.autograd.grad(value, variable, create_graph=create_graph, materialize_grads=True)[0]
