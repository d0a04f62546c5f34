"""One stream of compressed messages: the local agents' compressor, its state, and the packing."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from thinwire.compressors import Compressor, Context
from thinwire.errors import InputError, RunError
from thinwire.kernels import random
from thinwire.kernels.rows import Entries, zero_faulty

if TYPE_CHECKING:
    from thinwire.exchange.network import Network

LENGTH_BYTES = 4


class Message(NamedTuple):
    """The local agents' rows as a receiver decodes them. The simulator may have skipped the `payloads`."""

    rows: Entries
    payloads: list[bytes]
    step: int
    purpose: int


class Channel:
    """Carries the rows that `context` describes, which by default are the model's."""

    def __init__(self, network: "Network", compressor: Compressor, context: Context | None = None) -> None:
        self.network, self.compressor, self.context = network, compressor, context or network.context
        self.max_bytes = compressor.max_bytes(self.context)
        self._promised: dict[int, int] = {}
        """By step, the purpose whose draws `positions` has shown."""
        keys = self._keys(network.local, 0, random.PROBE)
        self.state: dict[str, Tensor] = {}
        if compressor.initial_state(self.context):
            states = [compressor.initial_state(self._context(key[None], 0)) for key in keys]
            # The extra axis makes even a scalar a row of a matrix, which is what marks state as an agent's own.
            self.state = {name: torch.stack([state[name][None] for state in states]) for name in states[0]}

    def positions(self) -> np.ndarray | None:
        """The only entries that this channel's next message of this step will read, if the compressor knows them."""
        network, step = self.network, self.network.step
        purpose = self._promised.get(step, network.next_purpose)
        positions = self.compressor.positions(self._context(self._keys(network.local, step, purpose), step))
        if positions is not None and step not in self._promised:
            self._promised = {step: network.take_purpose()}
        return positions

    @property
    def has_promised(self) -> bool:
        return self.network.step in self._promised

    def compress(self, rows: Tensor, base: Tensor | None = None) -> Message:
        """Compress `rows - base`. Rows that are not finite go out as zeros, and are recorded as faults."""
        network, step = self.network, self.network.step
        purpose = self._promised.pop(step) if step in self._promised else network.take_purpose()
        keys = self._keys(network.local, step, purpose)
        if network.team.size == 1 and not self.state and self.compressor.fixed_length:
            codec, context = self.compressor, self._context(keys, step)
            compressed = codec.compress(rows, context) if base is None else codec.compress_change(rows, base, context)
            if compressed is not None:
                values, positions = compressed
                return Message(Entries(zero_faulty(values, network.faults, step), positions), [], step, purpose)
        rows = rows if base is None else rows - base
        payloads, decoded = [], torch.empty(rows.shape, dtype=rows.dtype)
        for i, row in enumerate(zero_faulty(rows, network.faults, step).cpu()):
            payload, decoded[i] = self._round_trip(row, keys[i : i + 1], step, i)
            if not _finite(decoded[i]):  # a finite row can still overflow, in its norm for instance
                network.faults[i].clamp_(max=step)
                payload, decoded[i] = self._round_trip(torch.zeros_like(row), keys[i : i + 1], step, i)
            payloads.append(payload)
        return Message(Entries(decoded.to(rows.device)), payloads, step, purpose)

    def cost(self, message: Message, copies: list[int]) -> int:
        """The bytes on the wire when local agent i's row is sent `copies[i]` times."""
        if self.compressor.fixed_length:
            return self.max_bytes * sum(copies)
        return sum(n * (LENGTH_BYTES + len(payload)) for n, payload in zip(copies, message.payloads, strict=True))

    def decode(self, message: Message, payloads: Sequence[tuple[int, bytes]]) -> Entries:
        """The local rows of `message`, followed by the rows that other agents sent at the same point."""
        local = message.rows.dense(self.context.size)
        remote = torch.empty(len(payloads), local.shape[1], dtype=local.dtype)
        for row, (agent, payload) in zip(remote, payloads, strict=True):
            keys = self._keys(range(agent, agent + 1), message.step, message.purpose)
            try:
                row.copy_(self.compressor.decode(payload, self._context(keys, message.step)))
                if not _finite(row):
                    raise ValueError("its values are not finite")
            except ValueError as error:
                raise RunError(f"agent {agent} sent a damaged message at step {message.step}: {error}") from error
        return Entries(torch.cat([local, remote.to(local.device)]))

    def _round_trip(self, row: Tensor, key: np.ndarray, step: int, index: int) -> tuple[bytes, Tensor]:
        context = self._context(key, step)
        own = {name: value[index, 0] for name, value in self.state.items()}
        context.state = dict(own)
        payload = bytes(self.compressor.encode(row, context))
        self._keep_state(own, context.state)
        if len(payload) > self.max_bytes or (self.compressor.fixed_length and len(payload) < self.max_bytes):
            raise InputError(
                f"{self.compressor} packed {len(payload)} bytes, but its max_bytes is {self.max_bytes}. Correct that, "
                "and set fixed_length = False if its length varies"
            )
        return payload, self.compressor.decode(payload, self._context(key, step))

    def _keep_state(self, own: dict[str, Tensor], left: dict[str, Tensor]) -> None:
        """Store what the compressor assigned rather than changed in place."""
        for name in left.keys() ^ own.keys():
            raise InputError(f"{self.compressor} added or removed the state {name!r}. Keep the keys of initial_state")
        # All are copied before any is stored, as one may be a view of another.
        assigned = {
            name: torch.asarray(value, dtype=own[name].dtype, copy=True)
            for name, value in left.items()
            if value is not own[name]
        }
        for name, value in assigned.items():
            own[name][...] = value

    def _keys(self, agents: range, step: int, purpose: int) -> np.ndarray:
        return random.make_keys(self.network.seed, agents.start, len(agents), step, purpose)

    def _context(self, keys: np.ndarray, step: int) -> Context:
        return Context(self.context.shapes, self.context.dtype, step, keys)


def dense_copy(rows: Entries, width: int) -> Tensor:
    return rows.values.clone() if rows.positions is None else rows.dense(width)


def _finite(row: Tensor) -> bool:
    return bool(np.isfinite(row.numpy()).all())
