"""A site's model as named tensors: what travels of it, and what it accepts from others."""

from collections.abc import Callable

from thinwire.errors import InputError
from thinwire.exchange.soundness import Gauge, is_bounded
from thinwire.parameters import frozen_parameters
from thinwire.sites.frames import BadFrameError
from thinwire.teams.part import Part
from thinwire.teams.team import Rejoin
from thinwire.transport.tensors import Tensors, checksum, travel_type


class SiteModel:
    """All parts of a site's model. A tensor's name on the wire begins with its part's number.

    *Statistics* are the buffers and the frozen tensors that have changed. They travel with the weights, but bad ones
    are only left out, whereas bad weights make the whole model unsound.
    """

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self._rejoins: list[Rejoin] = []
        self._frozen: Tensors = {}
        self._frozen_checksums: dict[str, int] = {}

    @property
    def round_steps(self) -> int:
        return max((part.round_steps for part in self.parts), default=1)

    @property
    def step(self) -> int:
        return max((part.step for part in self.parts), default=0)

    def add(self, part: Part, rejoin: Rejoin) -> None:
        if any(other.module is part.module and set(other.personal) != set(part.personal) for other in self.parts):
            raise InputError("give all Gossips of a model the same personal, or one would send what another keeps")
        if any(other.ends_at_shared_point != part.ends_at_shared_point for other in self.parts):
            raise InputError("a Site serves either Gossips or Relays. Give all of its optimizers the same kind")
        part.number = len(self.parts)
        part.step = self.step
        self.parts.append(part)
        self._rejoins.append(rejoin)
        for name, tensor in frozen_parameters(part.module).items():
            if name in part.personal:
                continue
            self._frozen[wire_name(part.number, name)] = tensor
            self._frozen_checksums[wire_name(part.number, name)] = checksum(tensor)

    def jump_to(self, step: int) -> None:
        """Move all parts by as many steps as it takes to bring the furthest to this one."""
        jump = step - self.step
        for part in self.parts:
            part.step = max(0, part.step + jump)

    def rejoin(self, tensors: Tensors, had_broken: bool) -> None:
        """Hand each part's driver its share of a neighbour's model."""
        for number, rejoin in enumerate(self._rejoins):
            rejoin(of_part(number, tensors), had_broken)

    def weights(self) -> Tensors:
        return self._named(lambda part: part.weights())

    def point_to_give(self) -> Tensors:
        return self._named(lambda part: part.point_to_give())

    @property
    def ends_at_shared_point(self) -> bool:
        return all(part.ends_at_shared_point for part in self.parts)

    def checksums_if_shared(self) -> list[int] | None:
        """Return checksums of the weights, if all sites are likely to bring the same ones to a mean."""
        return [checksum(tensor) for tensor in self.weights().values()] if self.ends_at_shared_point else None

    def others(self) -> Tensors:
        """Return every tensor that is not trained."""
        return self._named(lambda part: part.buffers()) | self._frozen

    def statistics(self) -> Tensors:
        """Return the buffers, and the frozen tensors that something has changed, as a moving average does."""
        at_start = self._frozen_checksums
        changed = {name: tensor for name, tensor in self._frozen.items() if checksum(tensor) != at_start[name]}
        return self._named(lambda part: part.buffers()) | changed

    def weight_of(self, name: str) -> float:
        """Return how much this site's tensor of that name counts in a mean."""
        return self.parts[_part_in(name)].weight

    def measure(self, gauge: Gauge) -> None:
        """Show the gauge how far the weights have moved since their last round."""
        for part in self.parts:
            gauge.note_point(part.gauged_weights(), part.number)

    def require_fitting(self, tensors: Tensors, needs_weights: bool = True) -> None:
        """Refuse what a neighbour sent, unless it is sound and of this model. It has all weights or none."""
        weights = self.weights()
        ours = weights | self.others()
        for name, tensor in tensors.items():
            if name not in ours or tensor.shape != ours[name].shape or tensor.dtype != travel_type(ours[name]):
                raise BadFrameError("it sent the tensors of another model")
        sent_weights = [tensors[name] for name in weights if name in tensors]
        if (sent_weights or needs_weights) and len(sent_weights) != len(weights):
            raise BadFrameError("it sent the tensors of another model")
        if not is_bounded(sent_weights):
            raise BadFrameError("it sent weights that are not finite, or so large that they have diverged")

    def _named(self, tensors_of: Callable[[Part], Tensors]) -> Tensors:
        return {
            wire_name(part.number, name): tensor for part in self.parts for name, tensor in tensors_of(part).items()
        }


def wire_name(part: int, name: str) -> str:
    return f"{part}/{name}"


def of_part(part: int, tensors: Tensors) -> Tensors:
    """Return one part's tensors, under its own names."""
    prefix = wire_name(part, "")
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def of_first_parts(parts: int, tensors: Tensors) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if _part_in(name) < parts}


def _part_in(name: str) -> int:
    return int(name.partition("/")[0])
