"""The relayed messages that a site holds, and the record of those that are in its point. It does no I/O."""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from thinwire.exchange.relay_stream import KEPT_ROUNDS
from thinwire.sites.messages import MessageName, RelayHeader, RelayRecord, Seal

KEPT_SEALS = 64
"""A neighbour may be some rounds ahead or behind, and seals can be compared only for the same step."""
DIGESTS = 2**63


class Relayed(NamedTuple):
    header: RelayHeader
    body: bytes


class MessageLog:
    """Keeps each message for a few rounds, so that it can be applied when it is due, and given to those who lack it."""

    def __init__(self, process: str) -> None:
        self.is_used = False
        """Whether the method relays at all."""
        self._sender_ids = (digest_of(f"{process} {number}") for number in itertools.count())
        self.reset(None)

    def reset(self, record: RelayRecord | None) -> None:
        """Go on with another point's record. All held messages are discarded, as they may be of one that broke.

        Without a record, `begin_anew` is yet to say what the point is.
        """
        self.sender = next(self._sender_ids)
        """The id that our messages carry. It changes with the point, as we may then take a step a second time."""
        self.has_record = record is not None
        self.messages: dict[MessageName, Relayed] = {}
        self.newest: dict[int, MessageName] = {}
        """For each sender, the last message that has come from it."""
        self.seal = record.seal if record else Seal(step=0, digest=0, count=0)
        self.seals = {self.seal.step: self.seal}
        self._applied = set(record.applied) if record else set()
        self._pending: dict[int, list[Relayed]] = defaultdict(list)
        """By stream, the messages that may be yet to apply. A large model has thousands of streams."""
        self._own_rounds: list[int] = []
        """The steps after the seal at which we have sent."""
        self._kept_for: dict[str, int] = {}
        """For each neighbour that is taking our point, the step of its seal. It will need all messages after that."""

    def begin_anew(self, step: int, name_of_point: str, count: int = 0) -> None:
        """Start a record for a point that others know by the same name. No message up to this step can enter it."""
        self.has_record = True
        self.seal = Seal(step=step, digest=digest_of(name_of_point), count=count)
        self.seals = {step: self.seal}
        self._applied = set()
        self._own_rounds = []

    @property
    def count(self) -> int:
        """How many messages are in our point."""
        return self.seal.count + len(self._applied)

    @property
    def record(self) -> RelayRecord | None:
        if not (self.is_used and self.has_record):
            return None
        return RelayRecord(seal=self.seal, applied=sorted(self._applied))

    # Holding messages

    def add(self, message: Relayed) -> None:
        name = message.header.name
        self.messages[name] = message
        self._pending[message.header.stream].append(message)
        self.newest[name.sender] = max(name, self.newest.get(name.sender, name))
        if name.sender == self.sender and name.step not in self._own_rounds:
            self._own_rounds.append(name.step)

    def wants(self, name: MessageName) -> bool:
        """Whether to ask for a message. One that is too late for us may still be awaited beyond us."""
        return name not in self.messages and (name.step > self.seal.step or self._is_of_newest_round(name))

    def keep_for(self, neighbour: str) -> None:
        """Keep all messages that our point lacks now, for a neighbour to which it may take long to travel."""
        self._kept_for[neighbour] = self.seal.step

    def release(self, neighbour: str, sealed_step: float) -> None:
        """Stop keeping messages for a neighbour, once it has sealed a later step than it was given."""
        if sealed_step > self._kept_for.get(neighbour, sealed_step):
            del self._kept_for[neighbour]

    # Applying them

    def unapplied(self, stream: int, last_step: float) -> list[Relayed]:
        """Return a stream's messages up to a step that our point lacks, in an order that is the same at all sites."""
        pending = [message for message in self._pending[stream] if self._can_enter(message.header.name)]
        self._pending[stream] = pending
        found = [message for message in pending if message.header.name.step <= last_step]
        return sorted(found, key=lambda each: (each.header.name.step, each.header.agent, each.header.name))

    def note_applied(self, name: MessageName) -> None:
        self._applied.add(name)

    # Forgetting them

    def seal_up_to(self, last_step: int) -> bool:
        """Seal our rounds up to a step, except for the last few, and return whether there were any.

        Rounds are counted as we take them. So a site that skips ahead still has time to get what it has missed.
        """
        before = self.seal
        while len(self._own_rounds) > KEPT_ROUNDS and self._own_rounds[0] <= last_step:
            step = self._own_rounds.pop(0)
            if step > self.seal.step:
                self._seal(step)
        return self.seal is not before

    def trim(self, senders: Collection[int], room: int) -> None:
        """Drop the messages that nobody can use any more.

        Args:
            senders: those that are connected. Somebody may be waiting for the last round of each.
            room: the most bytes to keep for neighbours that take our point. Beyond that, a new point is cheaper.
        """
        sealed = [name for name in self.messages if name.step <= self.seal.step]
        if sum(len(self.messages[name].body) for name in sealed) > room:
            self._kept_for.clear()
        needed_after = min(self._kept_for.values(), default=self.seal.step)
        for name in sealed:
            if name.step <= needed_after and not (name.sender in senders and self._is_of_newest_round(name)):
                del self.messages[name]
        self.newest = {sender: name for sender, name in self.newest.items() if name in self.messages}

    def _seal(self, step: int) -> None:
        names = {name for name in self._applied if name.step <= step}
        self._applied -= names
        digest = self.seal.digest + sum(digest_of(str(tuple(name))) for name in names)
        self.seal = Seal(step=step, digest=digest % DIGESTS, count=self.seal.count + len(names))
        self.seals = last_seals(self.seals, self.seal)

    def _can_enter(self, name: MessageName) -> bool:
        return name.step > self.seal.step and name not in self._applied

    def _is_of_newest_round(self, name: MessageName) -> bool:
        return name.step >= self.newest.get(name.sender, name).step


def last_seals(seals: dict[int, Seal], newest: Seal) -> dict[int, Seal]:
    """Return the seals by their steps, with a new one and without the oldest."""
    return {seal.step: seal for seal in [*seals.values(), newest][-KEPT_SEALS:]}


def digest_of(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) % DIGESTS
