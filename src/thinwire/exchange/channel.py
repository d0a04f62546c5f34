"""One stream's messages: from rows to a packet, from the packet to frames, and back."""

import struct
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from thinwire.compressors import Compressor, Context
from thinwire.compressors.base import Packet, codec_of
from thinwire.errors import RunError
from thinwire.exchange.routes import Routes
from thinwire.exchange.wire import Wire
from thinwire.kernels import random
from thinwire.kernels.rows import Entries, finite_rows
from thinwire.transport.base import Label

LENGTH = struct.Struct("<I")
"""Comes before each row whose length varies, and counts."""


class Message(NamedTuple):
    rows: Entries
    """As every receiver decodes them."""
    packet: Packet
    context: Context
    label: Label
    purpose: int
    finite: Tensor | None
    """Which rows were finite, unless all are known to be. The others are sent as zeros."""


class Channel:
    """Its *senders* are the local agents, or their ends of links. `owners` has each one's place in the local block."""

    def __init__(
        self, wire: Wire, name: str, compressor: Compressor, context: Context, owners: np.ndarray | None = None
    ) -> None:
        self.name, self.compressor, self.context = name, compressor, context
        self._wire, self._codec, self.max_bytes = wire, codec_of(compressor), compressor.max_bytes(context)
        self._owners = np.arange(len(wire.placement.local)) if owners is None else owners
        self._is_by_agent, self.round = owners is None, 0
        self._no_keys = np.zeros(len(wire.placement.local), np.uint64)
        self._promised: dict[int, int] = {}
        """By step, the purpose whose draws `positions` has shown."""
        # The extra axis makes even a scalar a row of a matrix, which is what marks state as a sender's own.
        self.state = {name: rows[self._owners, None] for name, rows in self._first_states().items()}

    def positions(self) -> np.ndarray | None:
        """The only entries that this channel's next message of this step will read, if the compressor knows them."""
        wire, step = self._wire, self._wire.step
        positions = self.compressor.positions(self._context(step, self._promised.get(step, wire.next_purpose)))
        if positions is not None and step not in self._promised:
            self._promised = {step: wire.take_purpose()}
        return positions

    @property
    def has_promised(self) -> bool:
        return self._wire.step in self._promised

    def compress(
        self, rows: Tensor, base: Tensor | None = None, senders: np.ndarray | None = None, purpose: int | None = None
    ) -> Message:
        """The next round: `rows - base`, with a row for each of `senders`, or for all.

        A message that not every process sends names its `purpose`, to leave the order of the step's draws alone.
        """
        wire, step = self._wire, self._wire.step
        if purpose is None:
            purpose = self._promised.pop(step) if step in self._promised else wire.take_purpose()
        context, chosen = self._context(step, purpose), slice(None) if senders is None else senders
        if not self._is_by_agent:
            context.keys = context.keys[self._owners[chosen]]
        for name, values in self.state.items():
            context.state[name] = values[chosen, 0]
        packet = self._codec.packet(rows, base, context) if rows.shape[0] else Packet(Entries(rows), [])
        for name, values in self.state.items():
            values[chosen, 0] = context.state[name]
        entries, finite = packet.rows, finite_rows(packet.rows.values)
        if finite is not None:
            wire.note_faults(self._owners[chosen], finite)
            entries = Entries(torch.where(finite[:, None], entries.values, 0), entries.positions)
        self.round += 1
        return Message(entries, packet, context, Label(self.name, self.round), purpose, finite)

    def cost(self, message: Message, copies: list[int] | None = None) -> int:
        """The bytes on the wire when row i is sent `copies[i]` times, or once."""
        copies = copies or [1] * message.rows.values.shape[0]
        if self.compressor.fixed_length:
            return self.max_bytes * sum(copies)
        return sum(n * len(self.pack(message, i)) for i, n in enumerate(copies))

    def carry(self, message: Message, routes: Routes) -> Callable[[], list[Entries]]:
        """Post one frame for each peer process. The result waits, and returns the row of each sender that is heard."""
        if not (routes.outgoing or routes.incoming):
            return list
        is_fixed = self.compressor.fixed_length
        payloads = {i: self.pack(message, i) for i in set().union(*routes.outgoing.values())}
        frames = {rank: b"".join(payloads[i] for i in rows) for rank, rows in routes.outgoing.items()}
        longest = self.max_bytes + (0 if is_fixed else LENGTH.size)
        expected = {rank: longest * len(senders) for rank, senders in routes.incoming.items()}
        arrive = self._wire.transport.post(message.label, frames, expected, exact=is_fixed)
        step, purpose = message.context.step, message.purpose
        return lambda: [
            row for rank, f in arrive().items() for row in self.unpack(f, routes.incoming[rank], step, purpose)
        ]

    def unpack(self, frame: bytes, senders: list[int], step: int, purpose: int) -> Iterator[Entries]:
        start, draws = 0, self._codec.draws
        for agent in senders:
            try:
                length = self.max_bytes
                if not self.compressor.fixed_length:
                    (length,), start = LENGTH.unpack_from(frame, start), start + LENGTH.size
                payload, start = frame[start : start + length], start + length
                if not len(payload) == length <= self.max_bytes:
                    raise ValueError(f"it has {len(payload)} bytes instead of {min(length, self.max_bytes)}")
                keys = random.make_keys(self._wire.seed, agent, 1, step, purpose) if draws else self._no_keys[:1]
                row = self._codec.unpack(payload, Context(self.context.shapes, self.context.dtype, step, keys))
                if (finite := finite_rows(row.values)) is not None and not finite.all():
                    raise ValueError("its values are not finite")
            except (ValueError, struct.error) as error:
                raise RunError(f"agent {agent} sent a damaged message at step {step}: {error}") from error
            yield row.to(self._wire.device)

    def fits(self, payload: bytes) -> bool:
        """Whether one row's payload is just as long as it should be."""
        if self.compressor.fixed_length:
            return len(payload) == self.max_bytes
        return payload[: LENGTH.size] == LENGTH.pack(max(0, len(payload) - LENGTH.size))

    def restart(self, senders: np.ndarray) -> None:
        """Give these the state that a compressor begins with."""
        for name, rows in self._first_states().items():
            self.state[name][senders] = rows[self._owners[senders], None]

    def pack(self, message: Message, i: int) -> bytes:
        if message.finite is None or message.finite[i]:
            payload = self._codec.pack(message.packet, i, message.context)
        else:
            context = replace(message.context, keys=message.context.keys[i : i + 1])
            context.state = self.compressor.initial_state(context)
            payload = self.compressor.encode(torch.zeros(context.size, dtype=context.dtype), context)
        return payload if self.compressor.fixed_length else LENGTH.pack(len(payload)) + payload

    def _first_states(self) -> dict[str, Tensor]:
        if not self.compressor.initial_state(self.context):
            return {}
        keys = self._context(0, random.PROBE).keys
        states = [self.compressor.initial_state(replace(self.context, keys=key[None])) for key in keys]
        return {name: torch.stack([state[name] for state in states]) for name in states[0]}

    def _context(self, step: int, purpose: int) -> Context:
        """With a key for each local agent."""
        local, keys = self._wire.placement.local, self._no_keys
        if self._codec.draws:
            keys = random.make_keys(self._wire.seed, local.start, len(local), step, purpose)
        return Context(self.context.shapes, self.context.dtype, step, keys, {})
