"""Carries one stream's messages, and counts their bytes.

    rows --compress--> a packet --pack--> a payload for each row --carry--> a frame for each peer --unpack--> rows

Within a process the packet is applied as it is. Only rows that another process needs become bytes.
"""

import struct
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from thinwire.compressors import Compressor, Context
from thinwire.compressors.base import Packet, codec_of
from thinwire.errors import RunError
from thinwire.exchange.routes import Routes
from thinwire.exchange.traffic import Traffic
from thinwire.kernels import random
from thinwire.kernels.rows import Entries, finite_rows
from thinwire.transport.base import Arrival, Label

LENGTH = struct.Struct("<I")
"""The length prefix of a row whose length varies. It counts among the bytes sent."""


class Message(NamedTuple):
    """One round of a stream, with a row for each sender in this process."""

    rows: Entries
    """As every receiver decodes them."""
    packet: Packet
    context: Context
    label: Label
    purpose: int
    """Tells its random draws from those of the step's other messages."""
    finite: Tensor | None
    """Which rows were finite, unless all are known to be. The others are sent as zeros."""


class Channel:
    """Compresses a stream's rows, and sends them. It keeps each sender's compressor state.

    Args:
        owners: for each sender, its agent's place in the local block. The senders are the local agents, unless this
            is given, as it is where each end of a link sends by itself.
    """

    def __init__(
        self, traffic: Traffic, name: str, compressor: Compressor, context: Context, owners: np.ndarray | None = None
    ) -> None:
        local_agents = len(traffic.placement.local)
        self.name = name
        self.compressor = compressor
        self.context = context
        self.max_bytes = compressor.max_bytes(context)
        self.round = 0
        self._traffic = traffic
        self._codec = codec_of(compressor)
        self._senders_are_agents = owners is None
        self._owners = np.arange(local_agents) if owners is None else owners
        self._no_keys = np.zeros(local_agents, np.uint64)
        self._promised: dict[int, tuple[int, Context]] = {}
        """By step, the purpose and the context whose draws `positions` has shown. Its next message must use those."""

    @cached_property
    def state(self) -> dict[str, Tensor]:
        """The compressor's state, with a row for each sender. A channel that only receives never makes it."""
        # The extra axis makes even a scalar a row of a matrix, which is what marks state as a sender's own.
        return {name: rows[self._owners, None] for name, rows in self._first_states().items()}

    # Compressing

    def positions(self) -> np.ndarray | None:
        """Return the only entries that this step's next message will read, if the compressor knows them."""
        step = self._traffic.step
        if step in self._promised:
            return self.compressor.positions(self._promised[step][1])
        context = self._context(step, self._traffic.next_purpose)
        positions = self.compressor.positions(context)
        if positions is not None:
            self._promised = {step: (self._traffic.take_purpose(), context)}
        return positions

    @property
    def has_promised(self) -> bool:
        """Whether `positions` has been answered in this step, and the message is yet to come."""
        return self._traffic.step in self._promised

    def compress(
        self,
        rows: Tensor,
        base: Tensor | None = None,
        senders: np.ndarray | None = None,
        purpose: int | None = None,
        may_add: bool = False,
    ) -> Message:
        """Make the next round's message from `rows - base`, which have a row for each of `senders`, or for all.

        Args:
            purpose: for a message that not every process sends, to leave the order of the step's draws alone.
            may_add: whether the codec may add the message to `base`. Its packet says if it has.
        """
        step = self._traffic.step
        if purpose is None and step in self._promised:
            purpose, context = self._promised.pop(step)
        else:
            purpose = self._traffic.take_purpose() if purpose is None else purpose
            context = self._context(step, purpose)
        chosen = slice(None) if senders is None else senders
        if not self._senders_are_agents:
            context.keys = context.keys[self._owners[chosen]]

        for name, values in self.state.items():
            context.state[name] = values[chosen, 0]
        if not rows.shape[0]:
            packet = Packet(Entries(rows), [])
        elif may_add and base is not None:
            packet = self._codec.packet_for_copy(rows, base, context)
        else:
            packet = self._codec.packet(rows, base, context)
        for name, values in self.state.items():
            values[chosen, 0] = context.state[name]

        entries = packet.rows
        finite = finite_rows(entries.values)
        if finite is not None:
            self._traffic.note_faults(self._owners[chosen], finite)
            entries = Entries(torch.where(finite[:, None], entries.values, 0), entries.positions)
        self.round += 1
        return Message(entries, packet, context, Label(self.name, self.round), purpose, finite)

    def restart(self, senders: np.ndarray) -> None:
        """Give these senders the state that a compressor begins with."""
        for name, rows in self._first_states().items():
            self.state[name][senders] = rows[self._owners[senders], None]

    # Sending

    def cost(self, message: Message, copies: list[int] | None = None) -> int:
        """Return the bytes that travel if row i is sent `copies[i]` times, or by default once."""
        rows = message.rows.values.shape[0]
        if self.compressor.fixed_length:
            return self.max_bytes * (sum(copies) if copies else rows)
        copies = copies or [1] * rows
        return sum(times * len(self.pack(message, row)()) for row, times in enumerate(copies))

    def pack(self, message: Message, row: int) -> Callable[[], bytes]:
        """Put one row's payload into the outbox. Calling the result gives its bytes."""
        outbox = self._traffic.outbox
        packed = outbox.stage(self._codec.pieces(message.packet, row, message.context))
        # Whether the row was finite is one more byte on the device, and is fetched with the rest.
        finite_flag = None if message.finite is None else outbox.stage([message.finite[row, None].byte()])
        step = message.context.step
        keys = message.context.keys[row : row + 1]

        def payload() -> bytes:
            is_finite = finite_flag is None or finite_flag()[0]
            data = packed() if is_finite else self._packed_zeros(step, keys)
            return data if self.compressor.fixed_length else LENGTH.pack(len(data)) + data

        return payload

    def _packed_zeros(self, step: int, keys: np.ndarray) -> bytes:
        context = Context(self.context.shapes, self.context.dtype, step, keys)
        context.state = self.compressor.initial_state(context)
        return self.compressor.encode(torch.zeros(context.size, dtype=context.dtype), context)

    def carry(self, message: Message, routes: Routes) -> Callable[[], list[Entries]]:
        """Post one frame for each peer process. Calling the result waits, and gives the rows of `routes.heard`."""
        if not (routes.outgoing or routes.incoming):
            return list
        is_fixed = self.compressor.fixed_length
        needed_rows = set().union(*routes.outgoing.values())
        payloads = {row: self.pack(message, row) for row in needed_rows}
        longest_payload = self.max_bytes if is_fixed else LENGTH.size + self.max_bytes
        lengths = {rank: longest_payload * len(senders) for rank, senders in routes.incoming.items()}
        # Only these are kept, so that the packet can be freed while we wait.
        label = message.label
        step = message.context.step
        purpose = message.purpose
        posted: list[Arrival] = []  # empty while the outbox holds the frames back

        def post() -> None:
            bodies = {row: payloads.pop(row)() for row in needed_rows}
            frames = {rank: b"".join(bodies[row] for row in rows) for rank, rows in routes.outgoing.items()}
            posted.append(self._traffic.transport.post(label, frames, lengths, exact=is_fixed))

        def receive() -> list[Entries]:
            self._traffic.outbox.flush()
            (arrive,) = posted
            heard: list[Entries] = []
            for rank, frame in arrive().items():
                heard += self.unpack(frame, routes.incoming[rank], step, purpose)
            return heard

        self._traffic.outbox.then(post)
        return receive

    # Receiving

    def fits(self, payload: bytes) -> bool:
        """Tell whether one row's payload is just as long as it should be."""
        if self.compressor.fixed_length:
            return len(payload) == self.max_bytes
        return payload[: LENGTH.size] == LENGTH.pack(max(0, len(payload) - LENGTH.size))

    def unpack(self, frame: bytes, senders: list[int], step: int, purpose: int) -> Iterator[Entries]:
        """Yield the row of each agent whose payload is in the frame."""
        start = 0
        for agent in senders:
            try:
                payload, start = self._cut_payload(frame, start)
                row = self._decode(payload, agent, step, purpose)
            except (ValueError, struct.error) as error:
                raise RunError(f"agent {agent} sent a damaged message at step {step}: {error}") from error
            yield row

    def _cut_payload(self, frame: bytes, start: int) -> tuple[bytes, int]:
        """Return the payload that begins at `start`, and where the next one begins."""
        length = self.max_bytes
        if not self.compressor.fixed_length:
            (length,) = LENGTH.unpack_from(frame, start)
            start += LENGTH.size
        payload = frame[start : start + length]
        if len(payload) != length or length > self.max_bytes:
            raise ValueError(f"it has {len(payload)} bytes instead of {min(length, self.max_bytes)}")
        return payload, start + length

    def _decode(self, payload: bytes, agent: int, step: int, purpose: int) -> Entries:
        """Decode a payload with its sender's key, so that random positions need not travel."""
        keys = random.make_keys(self._traffic.seed, agent, 1, step, purpose) if self._codec.draws else self._no_keys[:1]
        context = Context(self.context.shapes, self.context.dtype, step, keys)
        row = self._codec.unpack_on(self._traffic.device, payload, context)
        finite = finite_rows(row.values)
        if finite is not None and not finite.all():
            raise ValueError("its values are not finite")
        return row

    def _first_states(self) -> dict[str, Tensor]:
        """Return the compressor's initial state, with a row for each local agent."""
        if not self.compressor.initial_state(self.context):
            return {}
        keys = self._context(0, random.PROBE).keys
        states = [self.compressor.initial_state(replace(self.context, keys=key[None])) for key in keys]
        return {name: torch.stack([state[name] for state in states]) for name in states[0]}

    def _context(self, step: int, purpose: int) -> Context:
        """Return what the compressor is told of a message, with a random key for each local agent."""
        keys = self._no_keys
        if self._codec.draws:
            local = self._traffic.placement.local
            keys = random.make_keys(self._traffic.seed, local.start, len(local), step, purpose)
        return Context(self.context.shapes, self.context.dtype, step, keys, {})
