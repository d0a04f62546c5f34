"""Saves the rounds of a sharded site as one state, and deals such a state out to the ranks again.

So any number of ranks can load a saved state. It has two sections of flat names, such as these:

    buckets     "3.e"                           begins with the number of its bucket
    links       "agents.gossip-7.debt"          has its stream's name as the first or second word
                "bytes"                         belongs to no stream

Tensors travel one at a time and are spooled, as together they are several times the model's size.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from thinwire.sites.streams import KEPT_LINKS
from thinwire.transport import spool
from thinwire.transport.collectives import Collectives
from thinwire.transport.tensors import pack, unpack

Saved = dict[str, dict[str, Any]]
Entry = tuple[str, str, Tensor]
"""A section, a name in it, and its tensor."""


class SpreadState:
    """Knows which rank each entry of a state belongs to. Every rank makes each call.

    Args:
        owner_of: gives the rank that owns the bucket with a number.
    """

    def __init__(self, ranks: Collectives, owner_of: Callable[[int], int], bucket_of_stream: dict[str, int]) -> None:
        self._ranks = ranks
        self._owner_of = owner_of
        self._bucket_of_stream = bucket_of_stream

    def collect(self, ours: Saved) -> Saved | None:
        """Return the whole state at the head, from each rank's own. A rank that owns no bucket gives an empty one."""
        whole = {section: dict(entries) for section, entries in ours.items()}
        outgoing = [] if self._ranks.leads else list(self._entries_of(self._ranks.rank, ours))
        for place in range(max(self._ranks.gather(len(outgoing)))):
            for data in self._ranks.collect(_packed(outgoing, place)):
                _unpack_into(whole, data)
        kept_by_ranks = self._ranks.gather(ours["links"].get(KEPT_LINKS) if ours else None)
        if not self._ranks.leads:
            return None
        if KEPT_LINKS in whole["links"]:  # a link can be taken up again only if it is at rest in every stream
            kept = set.intersection(*(set(names) for names in kept_by_ranks if names is not None))
            whole["links"][KEPT_LINKS] = sorted(kept)
        return whole

    def deal_out(self, whole: Saved | None) -> Saved:
        """Return this rank's part of the head's whole state: its own entries, and those that belong to no stream."""
        ours: Saved = {"links": {}, "buckets": {}}
        outgoing: list[list[Entry]] = [[] for _ in range(self._ranks.size)]
        plain = {}
        if self._ranks.leads:
            assert whole
            plain = {name: value for name, value in whole["links"].items() if not isinstance(value, Tensor)}
            for section, name, tensor in self._entries_of(0, whole):
                ours[section][name] = tensor
            outgoing[1:] = [list(self._entries_of(rank, whole)) for rank in range(1, self._ranks.size)]
        ours["links"] |= json.loads(self._ranks.broadcast(json.dumps(plain).encode()))
        if not self._ranks.leads:
            ours["links"]["bytes"] = 0  # the head counts them all
        for place in range(max(self._ranks.gather(max(map(len, outgoing))))):
            _unpack_into(ours, self._ranks.scatter([_packed(entries, place) for entries in outgoing]))
        return ours

    def _entries_of(self, rank: int, saved: Saved) -> Iterator[Entry]:
        for section, entries in saved.items():
            for name, value in entries.items():
                if isinstance(value, Tensor) and self._owner(section, name) in (rank, None):
                    yield section, name, value

    def _owner(self, section: str, name: str) -> int | None:
        first_words = name.split(".")[:2]
        if section == "buckets":
            return self._owner_of(int(first_words[0]))
        # Later words may be a neighbour's name, which can be anything.
        streams = [word for word in first_words if word in self._bucket_of_stream]
        return self._owner_of(self._bucket_of_stream[streams[0]]) if streams else None


def _packed(entries: list[Entry], place: int) -> bytes:
    """Return the entry at this place as bytes. Past the end of the list, they hold none."""
    return pack({f"{section}/{name}": tensor for section, name, tensor in entries[place : place + 1]})


def _unpack_into(saved: Saved, data: bytes) -> None:
    for key, tensor in unpack(data).items():
        section, _, name = key.partition("/")
        saved[section][name] = spool.copy_of(tensor)
