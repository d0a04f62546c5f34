"""What the papers' theorems say of a method on a problem, in words."""

from torch import Tensor

from thinwire.compressors import Compressor
from thinwire.exchange.network import Network
from thinwire.methods.base import Facts
from thinwire.objectives.logistic import LogisticSmoothness
from thinwire.objectives.objective import Objective
from thinwire.stepsizes.gossip_theory import docom_limits
from thinwire.stepsizes.sketch import sketches
from thinwire.stepsizes.step_size import GUARANTEE_ENDS, StepSize, largest_smoothness


def matrix_theory(
    D: StepSize, compressor: Compressor, order: float, x: Tensor, objective: Objective, network: Network
) -> Facts:
    rule, root = D.facts, float(D.det_root)
    sent = sum(sketch.k or sketch.d for sketch in sketches(compressor, network.context))
    facts = {"Step size det(D)^(1/d)": f"{root:.5g}", "Communication complexity k / det(D)^(1/d)": f"{sent / root:.5g}"}
    if not rule:
        return facts
    bounds, error = rule["bounds"], rule["fractional_error"]
    facts["λmax(L)"] = f"{rule['largest_smoothness']:.4g}" + _if_estimated(x, objective)
    for name, bound in bounds.items():
        facts[f"Bound on ω from {name}"] = f"{bound:.4g}" + " (this sets the step size)" * (
            bound == min(bounds.values())
        )
    if "steps_needed" in rule:
        facts["Heterogeneity Δ"] = f"{rule['heterogeneity']:.4g}"
        facts["Steps that theory asks for"] = f"{rule['steps_needed']:.3g}"
    if order < 1:
        facts["Fractional error K |mu|"] = f"{error:.3g} (the guarantee ends at {GUARANTEE_ENDS})"
        facts["Theorem's constant c"] = f"{1 - error - (1 + error) ** 2 / 2:.3g}"
    return facts


def docom_theory(
    compressor: Compressor, beta: float, steps: int, x: Tensor, objective: Objective, network: Network
) -> Facts:
    if network.agents == 1:
        return {}
    if network.timetable:
        return {"Theory": "the theorem is for a network that does not change"}
    delta = compressor.as_contraction(network.context).delta(network.context) or 1.0
    L, graph = largest_smoothness(x[0], objective, network), network.graph
    limits = docom_limits(graph.agents, graph.spectral_gap, graph.spread, delta, L, beta, steps)
    facts = {"Smoothness max_i λmax(L_i)": f"{L:.4g}" + _if_estimated(x, objective)}
    if not limits:
        return facts | {"Theory": "the theorem allows no step size on this graph"}
    schedule = "lr = {scheduled_eta:.3g}, beta = {scheduled_beta:.3g}, initial batch {scheduled_batch:.3g}"
    return facts | {
        "Theory's γ∞": f"{limits['gamma']:.3g} (far too small to train with)",
        "Theory's η∞": f"{limits['eta']:.3g}, and lr at most {limits['eta_limit']:.3g}",
        f"Theory's schedule for {steps:,} steps": schedule.format(**limits),
        "Order of the transient time": f"{limits['transient']:.2g} (G₀ / σ²)³ steps",
    }


def _if_estimated(x: Tensor, objective: Objective) -> str:
    is_exact = isinstance(objective.smoothness(x[0], False), LogisticSmoothness)
    return "" if is_exact else " (an estimate)"
