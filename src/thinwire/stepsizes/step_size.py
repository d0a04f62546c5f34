"""A matrix step size: how the server chooses one, and how it is applied."""

import json
import logging
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from thinwire.errors import InputError
from thinwire.exchange.network import Network
from thinwire.objectives.fractional import Caputo
from thinwire.objectives.objective import Objective
from thinwire.stepsizes.curvature import Curvature, ScalarCurvature, serve
from thinwire.stepsizes.matrix import Matrix
from thinwire.stepsizes.optimal import optimal_alone, optimal_among
from thinwire.stepsizes.rules import POWERS, Blocks, Rules, det_root
from thinwire.stepsizes.sketch import Sketch
from thinwire.transport.remote import Service, lead
from thinwire.transport.tensors import Tensors

log = logging.getLogger("thinwire")

GUARANTEE_ENDS = 0.236  # √5 - 2, where the constant c of the paper's theorem 1 reaches zero


class StepSize:
    """A block-diagonal `D` with diagonal (1-D) or dense blocks. `D @ g` applies it to a vector, or to each row."""

    def __init__(self, blocks: list[Tensor], like: Tensor, facts: dict[str, Any]) -> None:
        self.det_root = torch.tensor(det_root([Matrix.of(block.numpy()) for block in blocks]), dtype=torch.float64)
        self.facts = facts
        """What the rule found on the way, for `inspect` and the summary."""
        self.is_diagonal = all(block.dim() == 1 for block in blocks)
        self.blocks = [block.to(like).contiguous() for block in ([torch.cat(blocks)] if self.is_diagonal else blocks)]

    def __matmul__(self, g: Tensor) -> Tensor:
        if self.is_diagonal:
            return g * self.blocks[0]
        parts = g.split([len(block) for block in self.blocks], -1)
        return torch.cat(
            [part * D if D.dim() == 1 else part @ D for part, D in zip(parts, self.blocks, strict=True)], -1
        )

    def inverse_square(self, move: Tensor) -> Tensor:
        """`moveᵀ D⁻¹ move`, which is `gᵀ D g` where `move = D g`."""
        parts = zip(move.split([len(block) for block in self.blocks]), self._inverses, strict=True)
        return torch.stack([part @ (M * part if M.dim() == 1 else M @ part) for part, M in parts]).sum()

    @cached_property
    def _inverses(self) -> list[Tensor]:
        return [1 / D if D.dim() == 1 else torch.linalg.inv(D.double()).to(D) for D in self.blocks]

    def state_dict(self) -> dict[str, Any]:
        """Saved so that a run keeps its `D` when it is resumed with more steps."""
        return {"blocks": [block.view(-1) for block in self.blocks], "det_root": self.det_root}


def given_step_size(values: Any, scale: float, x: Tensor) -> StepSize:
    """A user's own `D`: a number, a diagonal, or a matrix."""
    d = len(x)
    try:
        D = torch.as_tensor(values, dtype=torch.float64).cpu()
    except (TypeError, ValueError) as error:
        raise InputError(f"D must be a number, a diagonal or a matrix: {error}") from error
    if D.shape not in ((), (d,), (d, d)):
        raise InputError(f"D has the shape {tuple(D.shape)}. Give a number, {d} diagonal entries or a {d} x {d} matrix")
    if not D.isfinite().all() or (D.dim() == 2 and (D - D.T).abs().max() > 1e-6 * D.abs().max()):
        raise InputError("D is not positive definite, as it is not finite and symmetric. Use (D + D.T) / 2")
    D = (D + D.T) / 2 if D.dim() == 2 else D.expand(d)
    if (least := Matrix.of(D.numpy()).eigenvalues().min()) <= 0:
        raise InputError(
            f"D is not positive definite: it has the eigenvalue {least:.3g}. Add a multiple of the identity"
        )
    return StepSize([D * scale], x, {})


@dataclass(frozen=True)
class Request:
    """What a method asks of the rules."""

    preconditioner: str
    sketches: list[Sketch]
    variant: int
    steps: int | None
    target: float
    lr: float | None
    scale: float
    caputo: Caputo = field(default_factory=lambda: Caputo(order=1))
    marina_p: float | None = None


def choose_step_size(request: Request, x: Tensor, objective: Objective, network: Network) -> StepSize:
    """The server works `D` out from what the agents tell it, and every process gets the same bits."""
    layerwise = len(request.sketches) > 1
    if request.lr and request.preconditioner in ("scalar", "identity") and not layerwise:
        return given_step_size(request.lr, request.scale, x)
    with network.processes.barrier():
        smoothness = objective.smoothness(x, layerwise)
    kind = ScalarCurvature if request.preconditioner == "scalar" else Curvature
    dense = request.preconditioner in (*POWERS, "optimal")

    def work(ask: Service) -> Tensors:
        curvature = kind(ask, smoothness, network.agents, x.double().cpu().numpy(), dense)
        blocks, facts = _apply_rules(Rules(curvature, request.sketches, request.variant), request)
        described = torch.tensor(list(json.dumps(facts).encode()), dtype=torch.uint8)
        return {"facts": described} | {str(i): torch.tensor(D.values * request.scale) for i, D in enumerate(blocks)}

    with threadpool_limits(1, "blas"):  # its idle threads would spin against those of the kernels
        found = lead(network.processes, work, partial(serve, smoothness, network.local))
    facts = json.loads(found.pop("facts").numpy().tobytes())
    if facts["fractional_error"] >= GUARANTEE_ENDS:
        log.warning(
            "K |mu| is %.3g, and the convergence guarantee ends at %s. Lower |mu| to keep it",
            *(facts["fractional_error"], GUARANTEE_ENDS),
        )
    return StepSize([found[str(i)] for i in range(len(found))], x, facts)


def largest_smoothness(x: Tensor, objective: Objective, network: Network) -> float:
    """`max_i λmax(L_i)`, in a single process."""
    smoothness = objective.smoothness(x, layerwise=False)
    curvature = Curvature(partial(serve, smoothness, network.local), smoothness, network.agents, x.cpu().numpy(), False)
    return max(curvature.of(agent)[0].top() for agent in network.local)


def _apply_rules(rules: Rules, request: Request) -> tuple[Blocks, dict[str, Any]]:
    curvature, is_marina = rules.curvature, request.marina_p is not None
    alone = curvature.agents == 1 or not any(sketch.omega for sketch in rules.sketches)
    steps = request.steps or 0
    if not (steps or alone or is_marina or (request.lr and request.preconditioner != "optimal")):
        raise InputError("the step size for several agents depends on the length of the run. Give steps=, or lr=")
    if request.preconditioner != "optimal":
        shape = rules.shape(request.preconditioner)
    else:
        shape = optimal_alone(rules) if alone or is_marina else optimal_among(rules, steps, request.target)
    if len(shape) > 1 and (alone or request.preconditioner != "optimal"):
        shape = rules.alone(shape)
    if request.lr:
        bounds = {"lr": request.lr}
    elif request.marina_p is not None:
        bounds = {"variance reduction": rules.marina(shape, request.marina_p)}
    elif alone:
        bounds = {"smoothness": det_root(rules.alone(shape)) / det_root(shape)}
    else:
        bounds = rules.bounds(shape, steps, request.target)
    blocks = [P * min(bounds.values()) for P in shape]
    top = max(L.top() for L in curvature.mean)
    facts = {"bounds": bounds, "largest_smoothness": top, "fractional_error": request.caputo.error_bound(top)}
    if "steps" in bounds and curvature.gaps:
        facts["heterogeneity"] = curvature.gaps[0]
        facts["steps_needed"] = 12 * curvature.gaps[1] / (det_root(blocks) * request.scale * request.target)
    return blocks, facts
