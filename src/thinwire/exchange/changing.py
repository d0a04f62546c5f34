"""The streams of a network that changes, and the events that reach all of them."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from thinwire.compressors import Compressor, Context
from thinwire.compressors.identity import Identity
from thinwire.errors import InputError
from thinwire.exchange.channel import Channel
from thinwire.exchange.ends import Ends
from thinwire.exchange.rounds import Rounds
from thinwire.exchange.wire import Wire
from thinwire.graphs.timetable import Timetable

BY_END, BY_AGENT = "links.", "agents."
OWNERS = BY_END + "agent"
"""In a saved state, names that begin with `BY_END` have a row for each end of a link. This one has their agents."""


class ChangingLinks:
    """`links` are the graph's, or none for a method's start at an agent that joins."""

    def __init__(self, wire: Wire, timetable: Timetable, links: np.ndarray) -> None:
        self._wire, self._timetable, self._ends = wire, timetable, Ends(links, wire.placement)
        self._streams: dict[str, Rounds] = {}
        self._saved: dict[str, Tensor] = {}
        """The loaded state of streams that have not been made yet."""
        self.moment = timetable.at(0)

    def begin(self, step: int) -> None:
        self.moment = self._timetable.at(step)
        if events := self.moment.began:
            self._wire.settle()
            placement, joiners = self._wire.placement, events.joins[:, 1]
            for stream in self._streams.values():
                stream.close(events.closed)
                stream.forgive(joiners[placement.holds(joiners)] - placement.local.start)

    def stream(self, compressor: Compressor, context: Context, start: Tensor, tracker: bool | None) -> "LinkStream":
        return LinkStream(self, self._add(self._wire.name_stream("gossip"), compressor, context, start, tracker))

    def mix(self, name: str, x: Tensor, context: Context, tracker: bool | None) -> Callable[[], Tensor]:
        self._require_declared(tracker)
        name = f"{name}-{context.size}"  # rows of another width are another stream
        rounds = self._streams.get(name) or self._add(name, Identity(), context, None, tracker)
        mixed, moment = x.clone(memory_format=torch.contiguous_format), self.moment
        rounds.send(x, moment)
        return once(lambda: rounds.pull(mixed, moment, 1.0), mixed)

    def extra_rows(self, is_sparse: bool) -> int:
        return 2 * self._ends.with_remote + (2 + 2 * (not is_sparse) + self._timetable.can_close) * self._ends.count

    def state_dict(self) -> dict[str, Tensor]:
        saved = self._saved | {OWNERS: torch.from_numpy(self._ends.agents)}
        for name, stream in self._streams.items():
            for scope, tensors in zip((BY_END, BY_AGENT), stream.state_dict(), strict=True):
                saved |= {f"{scope}{name}.{key}": rows for key, rows in tensors.items()}
        return saved

    def load_state_dict(self, saved: dict[str, Any], step: int) -> None:
        self._saved = {name: rows for name, rows in saved.items() if name.startswith((BY_END, BY_AGENT))}
        del self._saved[OWNERS]
        self.moment = self._timetable.at(step)
        for name in self._streams:
            self._load(name)
        self._wake_saved_streams()

    def _wake_saved_streams(self) -> None:
        """A `mix` makes its stream at its first call, but an event may come before that."""
        for key, rows in list(self._saved.items()):
            name = key.removeprefix(BY_END).removesuffix(".copy")
            if key.endswith(".copy") and name.startswith(("mix-", "tracker-")):
                self._add(name, Identity(), Context(((rows.shape[1],),), rows.dtype), None, name.startswith("tracker-"))

    def _add(
        self, name: str, compressor: Compressor, context: Context, start: Tensor | None, tracker: bool | None
    ) -> Rounds:
        self._require_declared(tracker)
        channel = Channel(self._wire, name, compressor, context, self._ends.places)
        self._streams[name] = Rounds(self._wire, self._timetable, self._ends, channel, start, bool(tracker))
        self._load(name)
        return self._streams[name]

    def _load(self, name: str) -> None:
        by_end, by_agent = (
            {key.removeprefix(prefix): self._saved.pop(key) for key in list(self._saved) if key.startswith(prefix)}
            for prefix in (f"{BY_END}{name}.", f"{BY_AGENT}{name}.")
        )
        if by_end:
            self._streams[name].load_state_dict(by_end, by_agent)

    def _require_declared(self, tracker: bool | None) -> None:
        if self._timetable.can_close:
            require_declared(tracker)


def require_declared(tracker: bool | None) -> None:
    if tracker is None:
        raise InputError(
            "links close in this run, and it has not said which of its streams track a sum over the agents. Pass "
            "tracker=True or tracker=False to each CompressedGossip, mix and mix_later"
        )


class PerLink:
    """A stream whose copies live on links. Its state is saved with those, not with the method."""

    def state_dict(self) -> dict[str, object]:
        return {}

    def _refuse(self) -> NoReturn:
        raise InputError(
            "it reads an agent's one public copy, but on a network that changes each link has its own. Use only send "
            "and pull"
        )

    public = property(_refuse)
    mixed = increment = mixed_increment = _refuse


class LinkStream(PerLink):
    """What `CompressedGossip` sees of `Rounds`."""

    def __init__(self, links: ChangingLinks, rounds: Rounds) -> None:
        self._links, self._rounds = links, rounds

    @property
    def is_due(self) -> bool:
        return self._rounds.is_due(self._links.moment)

    def send(self, x: Tensor, rate: float) -> None:
        self._rounds.send(x, self._links.moment, rate)

    def pull(self, x: Tensor, step: float) -> None:
        self._rounds.pull(x, self._links.moment, step)


def once(work: Callable[[], None], result: Tensor) -> Callable[[], Tensor]:
    waiting = [work]

    def finish() -> Tensor:
        while waiting:
            waiting.pop()()
        return result

    return finish
