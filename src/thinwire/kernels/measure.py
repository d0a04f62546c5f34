"""The length of a tensor, and a short sketch of one. A site takes both of all that it sends and receives."""

import math
from collections.abc import Iterable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from thinwire import kernels
from thinwire.kernels.compiling import compiled

SKETCH_WIDTH = 1021
"""A prime, so that a column of a weight matrix does not fold into one place."""
SKETCH_PIECE = 2**18


def length_of(tensor: Tensor) -> float:
    """Return the 2-norm, which is infinite if a value is NaN."""
    if _suits_the_loops(tensor):
        length = _length(_flat(tensor))
    else:
        wide_enough = torch.promote_types(tensor.dtype, torch.float32)
        length = float(torch.linalg.vector_norm(tensor.detach(), dtype=wide_enough))
    return math.inf if math.isnan(length) else length


def sketch_of(tensors: Iterable[Tensor]) -> Tensor:
    """Fold a point into a short vector, with random signs (a count sketch).

    The distance between two points' sketches is theirs, to a few percent. So a move can be measured without a second
    copy of the model. Each tensor is cut into pieces, and each piece gets a shift of its own. Pieces that move alike
    then get other places, and other signs in each place.
    """
    sketch = np.zeros(SKETCH_WIDTH)
    folded: list[Tensor] = []
    pieces = 0
    for tensor in tensors:
        if _suits_the_loops(tensor):
            pieces = _fold(_flat(tensor), _sign_array(), pieces, sketch)
            continue
        for piece in tensor.detach().reshape(-1).split(SKETCH_PIECE):
            folded.append(_folded(piece, pieces % SKETCH_WIDTH))
            pieces += 1
    if not folded:
        return torch.from_numpy(sketch)
    device = folded[0].device  # a model may lie on several
    return torch.from_numpy(sketch) + torch.stack([each.to(device) for each in folded]).sum(0).cpu()


def _folded(piece: Tensor, shift: int) -> Tensor:
    signed = piece * _signs(piece.device)[2 * shift : 2 * shift + len(piece)]
    padded = torch.nn.functional.pad(signed, (shift, -(shift + len(piece)) % SKETCH_WIDTH))
    return padded.view(-1, SKETCH_WIDTH).sum(0)


def _suits_the_loops(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and kernels.is_flat_floats(tensor)


def _flat(tensor: Tensor) -> np.ndarray:
    return (tensor.detach() if tensor.requires_grad else tensor).numpy().ravel()


@cache
def _signs(device: torch.device) -> Tensor:
    bits = torch.randint(2, (2 * SKETCH_PIECE,), generator=torch.Generator().manual_seed(0), device="cpu")
    return (2 * bits - 1).to(device, torch.float32)


@cache
def _sign_array() -> np.ndarray:
    return _signs(torch.device("cpu")).numpy()


@compiled(allocates=False, fastmath={"reassoc", "contract"})
def _length(values: np.ndarray) -> float:
    total = 0.0
    for j in range(len(values)):
        total += np.float64(values[j]) * np.float64(values[j])
    return np.sqrt(total)


@compiled(allocates=False)
def _fold(values: np.ndarray, signs: np.ndarray, pieces: int, sketch: np.ndarray) -> int:
    """Add what `_folded` gives for each piece of `values` to the sketch, and return the new number of pieces."""
    for start in range(0, max(len(values), 1), SKETCH_PIECE):
        piece = values[start : start + SKETCH_PIECE]
        shift = pieces % SKETCH_WIDTH
        done = 0
        while done < len(piece):  # one pass along the sketch at a time
            place = (shift + done) % SKETCH_WIDTH
            count = min(SKETCH_WIDTH - place, len(piece) - done)
            for j in range(count):
                sketch[np.uint64(place + j)] += piece[np.uint64(done + j)] * signs[np.uint64(2 * shift + done + j)]
            done += count
        pieces += 1
    return pieces
