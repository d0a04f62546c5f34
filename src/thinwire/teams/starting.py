"""What the models of a team's members must have in common before training."""

from collections.abc import Collection, Mapping

from torch import Tensor, nn

from thinwire.errors import InputError
from thinwire.transport.tensors import Tensors


def starting_tensors(module: nn.Module, foreign: Collection[str]) -> tuple[Tensors, set[str]]:
    """Return the tensors that all members must start with alike, and the names of the trainable ones."""
    saved = module.state_dict().items()
    tensors = {name: value for name, value in saved if isinstance(value, Tensor) and name not in foreign}
    trainable = {name for name, parameter in module.named_parameters() if parameter.requires_grad}
    return tensors, trainable


def forms_of(tensors: Tensors, trainable: Collection[str]) -> dict[str, str]:
    """Describe each tensor's shape and type, and whether it is trainable. Sites' checkpoints hold these words."""
    return {name: f"{tuple(tensor.shape)} {tensor.dtype} {name in trainable}" for name, tensor in tensors.items()}


def require_same_forms(first: Mapping[str, str], other: Mapping[str, str], first_name: str, other_name: str) -> None:
    for name in {**first, **other}:
        if first.get(name) != other.get(name):
            raise InputError(
                f"the models of {first_name} and {other_name} differ in the shape, type or freezing of {name!r}"
            )
