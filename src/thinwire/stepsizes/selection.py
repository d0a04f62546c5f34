"""Chooses a matrix step size `D = ω P`: first the shape `P`, then the rule that bounds the scale `ω`.

The first process does this alone, as the server, while the others answer its questions about their agents' curvature.
It then sends them the result, so that all have the same bits.
"""

import json
import logging
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from thinwire.errors import InputError
from thinwire.exchange.network import Network
from thinwire.objectives.fractional import Caputo
from thinwire.objectives.objective import Objective
from thinwire.stepsizes.curvature import Curvature, ScalarCurvature, serve
from thinwire.stepsizes.optimal import optimal_distributed, optimal_single_node
from thinwire.stepsizes.rules import POWERS, Blocks, Rules, det_root, scaled
from thinwire.stepsizes.sketch import Sketch
from thinwire.stepsizes.step_size import StepSize, given_step_size
from thinwire.transport.remote import Service, lead
from thinwire.transport.tensors import Tensors

log = logging.getLogger("thinwire")

MAX_FRACTIONAL_ERROR = 0.236
"""The error `K |mu|` at which the guarantee of the CFGD paper's theorem 1 ends. Its constant c is zero at √5 - 2."""


@dataclass(frozen=True)
class StepSizeRequest:
    """The settings of a method that its step size depends on. `MatrixMethod` describes most of them."""

    preconditioner: str
    sketches: list[Sketch]
    """One for each block of `D`."""
    variant: int
    steps: int | None
    target: float
    lr: float | None
    scale: float
    caputo: Caputo
    marina_p: float | None
    """det-MARINA's probability of sending whole gradients, or None for any other method."""


def choose_step_size(request: StepSizeRequest, x: Tensor, objective: Objective, network: Network) -> StepSize:
    """Return the step size for a run that starts at the point `x`. Every process must call this."""
    layerwise = len(request.sketches) > 1
    if request.lr and request.preconditioner in ("scalar", "identity") and not layerwise:
        return given_step_size(request.lr, request.scale, x)  # D = lr I, whatever the curvature
    with network.processes.barrier():
        smoothness = objective.smoothness(x, layerwise)

    def work_at_server(ask: Service) -> Tensors:
        curvature_class = ScalarCurvature if request.preconditioner == "scalar" else Curvature
        needs_dense = request.preconditioner in (*POWERS, "optimal")
        curvature = curvature_class(ask, smoothness, network.agents, x.double().cpu().numpy(), needs_dense)
        blocks, facts = _apply_rules(Rules(curvature, request.sketches, request.variant), request)
        return _to_message(blocks, request.scale, facts)

    with threadpool_limits(1, "blas"):  # its idle threads would spin against those of the kernels
        message = lead(network.processes, work_at_server, partial(serve, smoothness, network.local))
    step_size = _from_message(message, x)

    error = step_size.facts["fractional_error"]
    if error >= MAX_FRACTIONAL_ERROR:
        warning = "K |mu| is %.3g, and the convergence guarantee ends at %s. Lower |mu| to keep it"
        log.warning(warning, error, MAX_FRACTIONAL_ERROR)
    return step_size


def _apply_rules(rules: Rules, request: StepSizeRequest) -> tuple[Blocks, dict[str, Any]]:
    """Return `D` before `request.scale` multiplies it, and the facts that explain it."""
    shape = _choose_shape(rules, request)
    bounds = _bounds_on_scale(rules, shape, request)
    blocks = scaled(shape, min(bounds.values()))

    curvature = rules.curvature
    largest_smoothness = max(L.largest_eigenvalue() for L in curvature.mean)
    facts = {
        "bounds": bounds,
        "largest_smoothness": largest_smoothness,
        "fractional_error": request.caputo.error_bound(largest_smoothness),
    }
    if "steps" in bounds and curvature.gaps:
        facts["heterogeneity"] = curvature.gaps.heterogeneity
        facts["steps_needed"] = 12 * curvature.gaps.initial / (det_root(blocks) * request.scale * request.target)
    return blocks, facts


def _choose_shape(rules: Rules, request: StepSizeRequest) -> Blocks:
    """Return `P`, or refuse a request whose rule needs the length of the run and does not have it."""
    is_single_node = _is_like_single_node(rules)
    is_optimal = request.preconditioner == "optimal"
    has_distributed_rule = not is_single_node and request.marina_p is None
    # lr replaces the rule's bounds, but the optimal shape is itself found under them.
    if has_distributed_rule and (is_optimal or not request.lr) and not request.steps:
        raise InputError("the step size for several agents depends on the length of the run. Give steps=, or lr=")

    if not is_optimal:
        shape = rules.shape(request.preconditioner)
    elif has_distributed_rule:
        shape = optimal_distributed(rules, request.steps or 0, request.target)
    else:
        shape = optimal_single_node(rules)

    # Layer-wise, each block first gets its own ω. An optimal shape for several agents is kept as it was found.
    if len(shape) > 1 and (is_single_node or not is_optimal):
        return rules.single_node_step(shape)
    return shape


def _bounds_on_scale(rules: Rules, shape: Blocks, request: StepSizeRequest) -> dict[str, float]:
    """Return the bounds on `ω`, by the names that `inspect` shows. `ω` is the least of them."""
    if request.lr:
        return {"lr": request.lr}
    if request.marina_p is not None:
        return {"variance reduction": rules.marina_bound(shape, request.marina_p)}
    if _is_like_single_node(rules):
        return {"smoothness": det_root(rules.single_node_step(shape)) / det_root(shape)}
    return rules.distributed_bounds(shape, request.steps or 0, request.target)


def _is_like_single_node(rules: Rules) -> bool:
    """Whether the rule for one agent applies. It does for several too if nothing is compressed."""
    return rules.curvature.agents == 1 or not any(sketch.omega for sketch in rules.sketches)


def _to_message(blocks: Blocks, scale: float, facts: dict[str, Any]) -> Tensors:
    """Return the result as named tensors, which is what processes can send: the facts as JSON, and numbered blocks."""
    message = {"facts": torch.tensor(list(json.dumps(facts).encode()), dtype=torch.uint8)}
    for index, block in enumerate(blocks):
        message[str(index)] = torch.tensor(block.values * scale)
    return message


def _from_message(message: Tensors, like: Tensor) -> StepSize:
    facts = json.loads(message["facts"].numpy().tobytes())
    blocks = [message[str(index)] for index in range(len(message) - 1)]
    return StepSize(blocks, like, facts)
