"""The settings that methods with a matrix step size share."""

from functools import cached_property
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, PrivateAttr, field_serializer, model_validator
from torch import Tensor

from thinwire.compressors import Compressor, make_compressor
from thinwire.compressors.per_tensor import PerTensor
from thinwire.exchange.network import Network
from thinwire.methods.base import BatchSize, Facts, Method
from thinwire.methods.schedule import Schedule
from thinwire.methods.theory import matrix_theory
from thinwire.objectives.fractional import Caputo
from thinwire.objectives.objective import Objective
from thinwire.stepsizes.sketch import sketches
from thinwire.stepsizes.step_size import Request, StepSize, choose_step_size, given_step_size


class MatrixMethod(Method):
    """Steps along an unbiased sketch of the gradient, scaled by a matrix `D = ω P`.

    `preconditioner` picks the shape `P`, and `ω` is the largest that theory allows for reaching the squared gradient
    norm `target`. `lr` replaces `ω`, `step_scale` multiplies it, and `D` replaces `P` and the rule. `layerwise` gives
    each parameter tensor its own block, `ω` and sketch. An `order` below 1 makes the gradient fractional.
    """

    family = "server"
    copies = 3
    setting_roles: ClassVar = {"step_matrix": "D", "curvature_weight": "delta"}
    variant: ClassVar[int] = 1

    batch_size: BatchSize = "full"
    compressor: Compressor = make_compressor("rand-k:1")
    preconditioner: Literal["scalar", "identity", "diagonal", "inverse", "inverse-sqrt", "optimal"] = "diagonal"
    layerwise: bool = False
    target: float = Field(default=1e-4, gt=0)
    lr: Schedule | None = None
    step_scale: Schedule = Schedule(value=1.0)
    D: Any = Field(default=None, repr=False)
    order: float = 1.0
    mu: float = -0.0675
    delta: float = 0.0
    nodes: int = 3

    _step_size: StepSize = PrivateAttr()

    @property
    def step_size(self) -> StepSize:
        """`D`, once the method is prepared."""
        return self._step_size

    @cached_property
    def caputo(self) -> Caputo:
        return Caputo(self.order, self.mu, self.delta, self.nodes)

    def rate(self, t: int) -> float:
        """What the schedules multiply `D` by at step `t`."""
        return self.step_scale.factor(t) * (self.lr.factor(t) if self.lr else 1.0)

    def prepare(self, x: Tensor, objective: Objective, network: Network) -> Self:
        wrap = self.layerwise and not isinstance(self.compressor, PerTensor)
        ready = self.model_copy(update={"compressor": PerTensor(self.compressor) if wrap else self.compressor})
        Method.prepare(ready, x, objective, network)
        blocks, lr, scale = (
            sketches(ready.compressor, network.context),
            self.lr.value if self.lr else None,
            self.step_scale.value,
        )
        if self.D is not None:
            ready._step_size = given_step_size(self.D, (lr or 1.0) * scale, x[0])
        else:
            p = ready.whole_chance(network)
            request = Request(
                self.preconditioner, blocks, self.variant, self.steps, self.target, lr, scale, self.caputo, p
            )
            ready._step_size = choose_step_size(request, x[0], objective, network)
        return ready

    def whole_chance(self, network: Network) -> float | None:
        """The chance of sending whole gradients, in a variance-reduced method."""
        return None

    def inspection_facts(self, x: Tensor, objective: Objective, network: Network) -> Facts:
        return matrix_theory(self.step_size, self.compressor, self.order, x, objective, network)

    @model_validator(mode="after")
    def _valid_order(self) -> Self:
        Caputo(self.order, self.mu, self.delta, self.nodes)
        return self

    @field_serializer("D")
    def _as_lists(self, D: Any) -> Any:
        return D.tolist() if hasattr(D, "tolist") else D
