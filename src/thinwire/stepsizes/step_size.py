"""`StepSize`: a finished matrix step size `D`, as a method applies it to tensors."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from thinwire.errors import InputError
from thinwire.stepsizes.matrix import Matrix
from thinwire.stepsizes.rules import det_root


class StepSize:
    """A matrix step size, which gives each direction a step of its own. `D @ g` applies it to a vector, or to each row.

    Args:
        blocks: the blocks on the diagonal of `D`, in float64. A 1-D block is itself diagonal, and a 2-D one is dense.
        like: a tensor with the type and the device of the gradients.
        facts: what the rule found on the way, for `inspect` and the summary. It is empty if the user gave `D`.

    Example:
        >>> blocks = [torch.tensor([0.5]), torch.tensor([[2.0, 1.0], [1.0, 2.0]])]
        >>> D = StepSize([block.double() for block in blocks], like=torch.zeros(3), facts={})
        >>> (D @ torch.tensor([1.0, 1.0, 0.0])).tolist()
        [0.5, 2.0, 1.0]
    """

    def __init__(self, blocks: list[Tensor], like: Tensor, facts: dict[str, Any]) -> None:
        matrices = [Matrix.of(block.numpy()) for block in blocks]
        self.det_root = torch.tensor(det_root(matrices), dtype=torch.float64)
        """`det(D)^(1/d)`. It is a tensor so that a checkpoint restores it along with the blocks."""
        self.facts = facts
        self.is_diagonal = all(block.dim() == 1 for block in blocks)
        if self.is_diagonal:
            blocks = [torch.cat(blocks)]  # so that applying it is a single product
        self.blocks = [block.to(like).contiguous() for block in blocks]

    def __matmul__(self, g: Tensor) -> Tensor:
        if self.is_diagonal:
            return g * self.blocks[0]
        products = []
        for part, block in zip(self._split(g), self.blocks, strict=True):
            products.append(part * block if block.dim() == 1 else part @ block)
        return torch.cat(products, -1)

    def inverse_square(self, move: Tensor) -> Tensor:
        """Return `moveᵀ D⁻¹ move`. Where `move = D g`, that is `gᵀ D g`."""
        squares = []
        for part, inverse in zip(self._split(move), self._inverses, strict=True):
            solved = inverse * part if inverse.dim() == 1 else inverse @ part
            squares.append(part @ solved)
        return torch.stack(squares).sum()

    def state_dict(self) -> dict[str, Any]:
        """Return `D` for a checkpoint. The rule depends on the run's length, and a run that is extended keeps its `D`.

        The blocks are flattened, as a matrix in a method's state is taken to have a row for each agent.
        """
        return {"blocks": [block.view(-1) for block in self.blocks], "det_root": self.det_root}

    def _split(self, g: Tensor) -> tuple[Tensor, ...]:
        return g.split([len(block) for block in self.blocks], -1)

    @cached_property
    def _inverses(self) -> list[Tensor]:
        return [1 / block if block.dim() == 1 else torch.linalg.inv(block.double()).to(block) for block in self.blocks]


def given_step_size(values: Any, scale: float, x: Tensor) -> StepSize:
    """Return `scale` times a user's own `D` for the point `x`. It may be a number, a diagonal or a matrix."""
    d = len(x)
    try:
        D = torch.as_tensor(values, dtype=torch.float64).cpu()
    except (TypeError, ValueError) as error:
        raise InputError(f"D must be a number, a diagonal or a matrix: {error}") from error
    if D.shape not in ((), (d,), (d, d)):
        raise InputError(f"D has the shape {tuple(D.shape)}. Give a number, {d} diagonal entries or a {d} x {d} matrix")

    is_dense = D.dim() == 2
    is_asymmetric = is_dense and (D - D.T).abs().max() > 1e-6 * D.abs().max()
    if is_asymmetric or not D.isfinite().all():
        raise InputError("D is not positive definite, as it is not finite and symmetric. Use (D + D.T) / 2")
    D = (D + D.T) / 2 if is_dense else D.expand(d)

    smallest = Matrix.of(D.numpy()).eigenvalues().min()
    if smallest <= 0:
        raise InputError(
            f"D is not positive definite: it has the eigenvalue {smallest:.3g}. Add a multiple of the identity"
        )
    return StepSize([D * scale], like=x, facts={})
