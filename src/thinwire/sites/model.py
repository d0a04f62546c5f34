"""A site's model as named tensors: what travels of it, and what it accepts from others."""

import hashlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from thinwire.exchange.soundness import Gauge, is_bounded
from thinwire.sites.frames import BadFrameError
from thinwire.transport.tensors import Tensors, checksum

POINT = "trained weights"
"""The name of the one flat tensor, in a part that keeps its weights so."""


@dataclass
class Part:
    """The share of a model that one method trains. A site has several if it has several optimizers."""

    weights: Callable[[], Tensors]
    buffers: Callable[[], Tensors]
    frozen: Tensors
    adopt: Callable[[Tensors, bool], None]
    """Loads a neighbour's tensors, and starts the method afresh there. It is told whether our own had broken."""
    saved_copies: Callable[[], Mapping[str, str] | None]
    """The checksums of the links' copies in a loaded state, by neighbour. None if the method is yet to start."""
    round_steps: int = 1
    """The steps from one round to the next."""
    step: int = 0
    frozen_checksums: dict[str, int] = field(init=False)

    def __post_init__(self) -> None:
        self.frozen_checksums = {name: checksum(tensor) for name, tensor in self.frozen.items()}

    def changed_frozen(self) -> list[str]:
        """The frozen tensors that something other than a gradient has changed, as a moving average does."""
        return [name for name, tensor in self.frozen.items() if checksum(tensor) != self.frozen_checksums[name]]


class Model:
    """All parts of a site's model. A tensor's name on the wire begins with its part's number.

    *Statistics* are the buffers and the frozen tensors that have changed. They travel with the weights, but bad ones
    are only left out, whereas bad weights make the whole model unsound.
    """

    def __init__(self) -> None:
        self.parts: list[Part] = []

    @property
    def round_steps(self) -> int:
        return max((part.round_steps for part in self.parts), default=1)

    @property
    def step(self) -> int:
        return max((part.step for part in self.parts), default=0)

    def copies(self, neighbours: Collection[str]) -> dict[str, str]:
        """For each neighbour, a checksum of the public copies that we would go on with, if we have them."""
        checksums: dict[str, list[str]] = {name: [] for name in neighbours}
        for part in self.parts:
            known = part.saved_copies()
            if known is None:  # then they will start at the point
                known = dict.fromkeys(neighbours, str([checksum(tensor) for tensor in part.weights().values()]))
            checksums = {
                name: [*found, f"{part.step} {known[name]}"] for name, found in checksums.items() if name in known
            }
        return {name: hashlib.sha256(str(found).encode()).hexdigest()[:16] for name, found in checksums.items()}

    def weights(self) -> Tensors:
        return self._named(lambda part: part.weights())

    def others(self) -> Tensors:
        """Every tensor that is not trained."""
        return self._named(lambda part: part.buffers() | part.frozen)

    def statistics(self) -> Tensors:
        return self._named(lambda part: part.buffers() | {name: part.frozen[name] for name in part.changed_frozen()})

    def measure(self, gauge: Gauge) -> None:
        """Show the gauge how far the weights have moved since their last round."""
        for number, part in enumerate(self.parts):
            gauge.note_point(part.weights().values(), number)

    def require_fitting(self, tensors: Tensors) -> None:
        """Refuse what a neighbour sent, unless it is sound and of this model. It has all weights or none."""
        weights = self.weights()
        ours = weights | self.others()
        for name, tensor in tensors.items():
            if name not in ours or tensor.shape != ours[name].shape or tensor.dtype != travel_type(ours[name]):
                raise BadFrameError("it sent the tensors of another model")
        sent_weights = [tensors[name] for name in weights if name in tensors]
        if len(sent_weights) != (len(weights) if tensors else 0):
            raise BadFrameError("it sent the tensors of another model")
        if not is_bounded(sent_weights):
            raise BadFrameError("it sent weights that are not finite, or so large that they have diverged")

    def _named(self, tensors_of: Callable[[Part], Tensors]) -> Tensors:
        return {
            wire_name(number, name): tensor
            for number, part in enumerate(self.parts)
            for name, tensor in tensors_of(part).items()
        }


def wire_name(part: int, name: str) -> str:
    return f"{part}/{name}"


def of_part(part: int, tensors: Tensors) -> Tensors:
    """One part's tensors, under its own names."""
    prefix = wire_name(part, "")
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def of_first_parts(parts: int, tensors: Tensors) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if int(name.partition("/")[0]) < parts}


def travel_type(tensor: Tensor) -> torch.dtype:
    """Half precision is too coarse to add up."""
    return torch.promote_types(tensor.dtype, torch.float32) if tensor.is_floating_point() else tensor.dtype


def for_travel(tensors: Tensors, names: Collection[str] | None = None) -> Tensors:
    """Copies on the CPU, of the tensors with these names or of all."""
    chosen = {name: tensor for name, tensor in tensors.items() if names is None or name in names}
    return {name: tensor.detach().to("cpu", travel_type(tensor), copy=True) for name, tensor in chosen.items()}
