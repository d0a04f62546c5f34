"""What a stream is, whatever kind of links it runs on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from thinwire.compressors import Compressor, Context
from thinwire.errors import InputError
from thinwire.exchange.channel import Channel
from thinwire.exchange.relay_stream import RelayStream


class NeedsFixedLinksError(InputError):
    """A method has asked for something that only a network whose links never change can give."""


@dataclass(frozen=True)
class StreamSpec:
    """Describes one exchanged quantity, such as DoCoM's `X`. It is the same on every link."""

    name: str
    compressor: Compressor
    context: Context
    is_tracker: bool
    """Whether the sum of the agents' rows must survive a link that closes."""
    is_whole: bool
    """Whether rows travel whole and replace the public copies, rather than correct them."""


class Stream(Protocol):
    """Keeps the public copies of one quantity, and gossips on them. `CompressedGossip` has the equations."""

    @property
    def is_due(self) -> bool:
        """Whether `pull` has anything to add in this step. Asking waits for no message."""

    @property
    def public(self) -> Tensor:
        """Each local agent's one public copy. It needs a fixed graph, as `mixed` and the increments do."""

    def send(self, x: Tensor, rate: float) -> None:
        """Start a round, without waiting for the neighbours."""

    def pull(self, x: Tensor, step: float) -> None:
        """Apply the rounds that are due to `x`, in place."""

    def state_dict(self) -> dict[str, object]:
        """Return what is saved with the method that holds this stream."""

    def mixed(self) -> Tensor: ...
    def increment(self) -> Tensor: ...
    def mixed_increment(self) -> Tensor: ...


class Links(Protocol):
    """Makes a network's streams: on a fixed graph, on a timetable, or on a site's real links."""

    def stream(self, compressor: Compressor, context: Context, start: Tensor, tracker: bool | None) -> Stream:
        """Make a compressed stream, whose public copies begin at `start`."""

    def relay(self, channel: Channel, start: Tensor, hops: int) -> RelayStream:
        """Make a stream whose messages reach all agents, and move a shared point that begins at `start`."""

    def mix(self, name: str, x: Tensor, context: Context, tracker: bool | None) -> Callable[[], Tensor]:
        """Send `x` whole. Calling the result waits for the neighbours, and gives `W x`."""

    def extra_rows(self, is_sparse: bool) -> int:
        """Estimate the rows of `d` values that links add to a method's peak memory. Most methods have two streams."""
