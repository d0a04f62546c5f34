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
    from thinwire.network.network import Network

LENGTH_BYTES = 4


class Message(NamedTuple):
    """The local agents' rows as a receiver decodes them. The simulator may have skipped the `payloads`."""

    rows: Entries
    payloads: list[bytes]
    step: int
    purpose: int


class Channel:
    def __init__(self, network: "Network", compressor: Compressor) -> None:
        self.network, self.compressor = network, compressor
        self.max_bytes = compressor.max_bytes(network.context)
        keys = self._keys(network.local, 0, random.PROBE)
        self.state: dict[str, Tensor] = {}
        if compressor.initial_state(network.context):
            states = [compressor.initial_state(self._context(key[None], 0)) for key in keys]
            # The extra axis makes even a scalar a row of a matrix, which is what marks state as an agent's own.
            self.state = {name: torch.stack([state[name][None] for state in states]) for name in states[0]}

    def positions(self) -> np.ndarray | None:
        """The only entries that the network's next message will read, if the compressor knows them."""
        network = self.network
        keys = self._keys(network.local, network.step, network.next_purpose)
        return self.compressor.positions(self._context(keys, network.step))

    def compress(self, rows: Tensor, base: Tensor | None = None) -> Message:
        """Compress `rows - base`. Rows that are not finite go out as zeros, and are recorded as faults."""
        network = self.network
        step, purpose = network.step, network.next_purpose
        network.next_purpose += 1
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
        local = message.rows.dense(self.network.context.size)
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
        context.state = {name: value[index, 0] for name, value in self.state.items()}
        payload = bytes(self.compressor.encode(row, context))
        for name, value in self.state.items():  # in case the compressor assigned rather than changed in place
            value[index, 0] = context.state[name]
        if len(payload) > self.max_bytes or (self.compressor.fixed_length and len(payload) < self.max_bytes):
            raise InputError(
                f"{self.compressor} packed {len(payload)} bytes, but its max_bytes is {self.max_bytes}. Correct that, "
                "and set fixed_length = False if its length varies"
            )
        return payload, self.compressor.decode(payload, self._context(key, step))

    def _keys(self, agents: range, step: int, purpose: int) -> np.ndarray:
        return random.make_keys(self.network.seed, agents.start, len(agents), step, purpose)

    def _context(self, keys: np.ndarray, step: int) -> Context:
        return Context(self.network.context.shapes, self.network.context.dtype, step, keys)


def _finite(row: Tensor) -> bool:
    return bool(np.isfinite(row.numpy()).all())
