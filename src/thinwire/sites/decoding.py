"""Turns the body of another site's round into numbers, and refuses one that no sound site can have sent."""

import math

from thinwire.errors import RunError
from thinwire.exchange.channel import Channel
from thinwire.exchange.soundness import RUNAWAY_VALUES, is_bounded
from thinwire.kernels.rows import Entries
from thinwire.sites.frames import BadFrameError
from thinwire.sites.relay.log import Relayed

DAMAGED_ROUND = "it sent a damaged round, or one of the wrong length"


def decode_round(channel: Channel, body: bytes, agent: int, step: int, purpose: int, rate: float) -> Entries:
    """Return `rate` times the row that an agent has compressed, or raise a `BadFrameError`."""
    if not math.isfinite(rate) or not channel.fits(body):
        raise BadFrameError(DAMAGED_ROUND)
    try:
        (row,) = channel.unpack(body, [agent], step, purpose)
    except RunError as error:
        raise BadFrameError(f"it sent a damaged round: {error.__cause__}") from None
    change = row.scaled(rate)
    if not is_bounded([change.values]):
        raise BadFrameError(RUNAWAY_VALUES)
    return change


def decode_relayed(channel: Channel, message: Relayed) -> Entries:
    """Return what a relayed message adds to the shared point, or raise a `BadFrameError`.

    A message is decoded twice, to check it and to apply it, because it takes far less memory while it is packed.
    """
    header = message.header
    return decode_round(channel, message.body, header.agent, header.method_step, header.purpose, header.rate)
