"""The base class of the methods that have a matrix step size."""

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
from thinwire.stepsizes.selection import StepSizeRequest, choose_step_size
from thinwire.stepsizes.sketch import sketches
from thinwire.stepsizes.step_size import StepSize, given_step_size


class MatrixMethod(Method):
    """A method that steps along an unbiased sketch of the gradient, scaled by a matrix `D = ω P`.

    `prepare` works `D` out from the smoothness of the agents' losses, and a subclass finds it in `step_size`.

    Args:
        preconditioner: picks the shape `P`.
        layerwise: gives each parameter tensor its own block of `D`, its own `ω` and its own sketch.
        target: the squared gradient norm to reach. `ω` is the largest that theory allows for it.
        lr: replaces `ω`.
        step_scale: multiplies `ω`.
        D: a number, a diagonal or a matrix, which replaces both `P` and the rule for `ω`.
        order: below 1, it makes the gradient fractional. `mu`, `delta` and `nodes` then shape it, as in `Caputo`.
    """

    family = "server"
    copies = 3
    setting_roles: ClassVar = {"step_matrix": "D", "curvature_weight": "delta"}
    variant: ClassVar[int] = 1
    """1 if the gradient is compressed before `D` is applied, and 2 if after."""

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
        """The matrix `D`, which exists once the method is prepared."""
        return self._step_size

    @cached_property
    def caputo(self) -> Caputo:
        """The settings of the fractional gradient, as the objective takes them."""
        return Caputo(self.order, self.mu, self.delta, self.nodes)

    def rate(self, t: int) -> float:
        """Return what the schedules multiply `D` by at step `t`. Their base values are already in `D`."""
        lr_factor = self.lr.factor(t) if self.lr else 1.0
        return self.step_scale.factor(t) * lr_factor

    def prepare(self, x: Tensor, objective: Objective, network: Network) -> Self:
        compressor = self.compressor
        if self.layerwise and not isinstance(compressor, PerTensor):
            compressor = PerTensor(compressor)
        prepared = self.model_copy(update={"compressor": compressor})
        Method.prepare(prepared, x, objective, network)
        prepared._step_size = prepared._find_step_size(x[0], objective, network)
        return prepared

    def _find_step_size(self, point: Tensor, objective: Objective, network: Network) -> StepSize:
        block_sketches = sketches(self.compressor, network.context)  # refuses a biased compressor, even if D is given
        lr = self.lr.value if self.lr else None
        if self.D is not None:
            return given_step_size(self.D, (lr or 1.0) * self.step_scale.value, point)
        request = StepSizeRequest(
            preconditioner=self.preconditioner,
            sketches=block_sketches,
            variant=self.variant,
            steps=self.steps,
            target=self.target,
            lr=lr,
            scale=self.step_scale.value,
            caputo=self.caputo,
            marina_p=self.refresh_probability(network),
        )
        return choose_step_size(request, point, objective, network)

    def refresh_probability(self, network: Network) -> float | None:
        """Return the probability that a step sends whole gradients, or None if the method never does."""
        return None

    def inspection_facts(self, x: Tensor, objective: Objective, network: Network) -> Facts:
        return matrix_theory(self.step_size, self.compressor, self.order, x, objective, network)

    @model_validator(mode="after")
    def _valid_order(self) -> Self:
        Caputo(self.order, self.mu, self.delta, self.nodes)  # raises if they do not go together
        return self

    @field_serializer("D")
    def _as_lists(self, D: Any) -> Any:
        return D.tolist() if hasattr(D, "tolist") else D
