"""What the papers' theorems say of a method on a problem, as lines for `thinwire inspect`.

Nothing here affects training. DoCoM's limits in particular are far too small to train with, and are never defaults.
"""

import math
from typing import NamedTuple

from torch import Tensor

from thinwire.compressors import Compressor
from thinwire.exchange.network import Network
from thinwire.graphs.graph import Graph
from thinwire.methods.base import Facts
from thinwire.objectives.objective import Objective
from thinwire.objectives.smoothness import LogisticSmoothness
from thinwire.stepsizes.curvature import largest_smoothness
from thinwire.stepsizes.selection import MAX_FRACTIONAL_ERROR
from thinwire.stepsizes.sketch import sketches
from thinwire.stepsizes.step_size import StepSize


def matrix_theory(
    D: StepSize, compressor: Compressor, order: float, x: Tensor, objective: Objective, network: Network
) -> Facts:
    """Describe a matrix step size, and the bounds of the CFGD paper that led to it."""
    det_root = float(D.det_root)
    values_sent = sum(sketch.k or sketch.d for sketch in sketches(compressor, network.context))
    facts = {
        "Step size det(D)^(1/d)": f"{det_root:.5g}",
        "Communication complexity k / det(D)^(1/d)": f"{values_sent / det_root:.5g}",
    }
    rule = D.facts
    if not rule:  # the user gave D
        return facts

    facts["λmax(L)"] = _format_smoothness(rule["largest_smoothness"], x, objective)
    tightest = min(rule["bounds"].values())
    for name, bound in rule["bounds"].items():
        remark = " (this sets the step size)" if bound == tightest else ""
        facts[f"Bound on ω from {name}"] = f"{bound:.4g}{remark}"
    if "steps_needed" in rule:
        facts["Heterogeneity Δ"] = f"{rule['heterogeneity']:.4g}"
        facts["Steps that theory asks for"] = f"{rule['steps_needed']:.3g}"
    if order < 1:
        error = rule["fractional_error"]
        facts["Fractional error K |mu|"] = f"{error:.3g} (the guarantee ends at {MAX_FRACTIONAL_ERROR})"
        facts["Theorem's constant c"] = f"{1 - error - (1 + error) ** 2 / 2:.3g}"
    return facts


def docom_theory(
    compressor: Compressor, beta: float, steps: int, x: Tensor, objective: Objective, network: Network
) -> Facts:
    """Describe the step sizes that theorem 3.1 of the DoCoM paper allows."""
    if network.agents == 1:
        return {}
    if network.timetable:
        return {"Theory": "the theorem is for a network that does not change"}
    graph = network.graph
    delta = compressor.as_contraction(network.context).delta(network.context) or 1.0
    L = largest_smoothness(x[0], objective, network)
    facts = {"Smoothness max_i λmax(L_i)": _format_smoothness(L, x, objective)}
    limits = _docom_limits(graph, delta, L, beta)
    if limits is None:
        return facts | {"Theory": "the theorem allows no step size on this graph"}

    # The schedule is the one above the paper's equation 12.
    n = graph.agents
    scheduled_lr = n ** (2 / 3) / (L * steps ** (1 / 3))
    scheduled_beta = n ** (1 / 3) / steps ** (2 / 3)
    scheduled_batch = steps ** (1 / 3) / n ** (2 / 3)
    schedule = f"lr = {scheduled_lr:.3g}, beta = {scheduled_beta:.3g}, initial batch {scheduled_batch:.3g}"
    transient = n**3 / (delta**6 * graph.spectral_gap**12)
    return facts | {
        "Theory's γ∞": f"{limits.gamma:.3g}, the largest consensus_step that theory allows",
        "Theory's η∞": f"{limits.eta:.3g}, and lr at most {limits.lr:.3g}",
        f"Theory's schedule for {steps:,} steps": f"{schedule}, ignoring those limits",
        "Order of the transient time": f"{transient:.2g} (G₀ / σ²)³ steps",
        "In practice": "theory's limits are far too small to train with. Use `thinwire tune`",
    }


class _DoCoMLimits(NamedTuple):
    gamma: float
    """γ∞, the largest consensus step."""
    eta: float
    """η∞, one of the two limits on the step size."""
    lr: float
    """The largest step size: the lower of those two."""


def _docom_limits(graph: Graph, delta: float, L: float, beta: float) -> _DoCoMLimits | None:
    """Return the limits of the paper's equations 10, 11 and 23, or None if they allow no step at all."""
    n = graph.agents
    rho = graph.spectral_gap
    omega = graph.spread
    gamma = min(
        1 / (4 * rho),
        rho * n / (64 * omega**2),
        delta / (10 * omega),
        delta * rho * math.sqrt(max(0, 1 - delta / (8 * omega**2))) / (259 * omega**2),
    )
    if not gamma:
        return None
    eta = gamma / L * min(math.sqrt((1 - beta) / (beta * n) * gamma * rho**3) / 45, rho**2 / (240 * omega))
    c = 8 * ((1 - beta) * L * (1 - rho * gamma)) ** 2 + L**2 * n / (rho * gamma) * (96 + 141 / 400 * (rho / omega) ** 2)
    return _DoCoMLimits(gamma, eta, lr=min(eta, math.sqrt(beta * n / (8 * c))))


def _format_smoothness(value: float, x: Tensor, objective: Objective) -> str:
    """Format a smoothness constant, and say so if it is an estimate. Only logistic models have an exact one."""
    is_exact = isinstance(objective.smoothness(x[0], layerwise=False), LogisticSmoothness)
    return f"{value:.4g}" if is_exact else f"{value:.4g} (an estimate)"
