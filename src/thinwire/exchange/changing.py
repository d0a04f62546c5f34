"""What simulated and real links that can change have in common. Each kind adds its own scheduler."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache
from typing import Any, Generic, NoReturn, TypeVar

import torch
from torch import Tensor

from thinwire.compressors import Compressor, Context
from thinwire.compressors.identity import Identity
from thinwire.exchange.channel import Channel
from thinwire.exchange.relay_stream import RelayStream
from thinwire.exchange.streams import NeedsFixedLinksError, StreamSpec
from thinwire.exchange.traffic import Traffic
from thinwire.graphs.timetable import StepPlan

BY_END = "links."
"""In a saved state, a name that begins so has a row for each local end of a link."""
BY_AGENT = "agents."
"""A name that begins so has a row for each local agent."""
OWNERS = BY_END + "agent"
"""The saved entry that says which agent each end belongs to."""


class LinkStream(ABC):
    """A `Stream` whose public copies live on its links. It decides when each link sends and applies a round."""

    @property
    @abstractmethod
    def is_due(self) -> bool: ...

    @abstractmethod
    def send(self, x: Tensor, rate: float) -> None: ...

    @abstractmethod
    def pull(self, x: Tensor, step: float) -> None: ...

    def state_dict(self) -> dict[str, object]:
        """Return nothing, as this stream is saved with the links and not with the method."""
        return {}

    def _refuse(self) -> NoReturn:
        raise NeedsFixedLinksError(
            "it reads an agent's one public copy, but on a network that changes each link has its own. Use only send "
            "and pull"
        )

    @property
    def public(self) -> Tensor:
        self._refuse()

    mixed = _refuse
    increment = _refuse
    mixed_increment = _refuse


S = TypeVar("S", bound=LinkStream)


class ChangingLinks(ABC, Generic[S]):
    """Makes a network's streams on links that can change, and saves what lives on those links."""

    step_plan: StepPlan | None = None
    """Who takes part in this step, if a timetable says so."""

    def __init__(self, traffic: Traffic, can_close: bool) -> None:
        self._traffic = traffic
        self._can_close = can_close
        self._streams: dict[str, S] = {}
        self._saved: dict[str, Tensor] = {}
        """The loaded state of the streams that have not been made yet."""

    def stream(self, compressor: Compressor, context: Context, start: Tensor, tracker: bool | None) -> S:
        self._require_declared(tracker)
        name = self._traffic.name_stream("gossip")
        return self._add(StreamSpec(name, compressor, context, bool(tracker), is_whole=False), start)

    def mix(self, name: str, x: Tensor, context: Context, tracker: bool | None) -> Callable[[], Tensor]:
        self._require_declared(tracker)
        name = f"{name}-{context.size}"  # rows of another width are another stream
        stream = self._streams.get(name) or self._add_whole(name, context, bool(tracker))
        mixed = x.clone(memory_format=torch.contiguous_format)
        stream.send(x, 1.0)

        @cache
        def finish() -> Tensor:
            stream.pull(mixed, 1.0)
            return mixed

        return finish

    @abstractmethod
    def relay(self, channel: Channel, start: Tensor, hops: int) -> RelayStream: ...

    def add_relay_channel(self, channel: Channel) -> None:
        """Note how to decode a relayed stream. Real links need that, to check each message before they pass it on."""

    @abstractmethod
    def begin(self, step: int) -> None:
        """Get ready for this step, before the method takes it."""

    @abstractmethod
    def refuse_method(self, reason: str) -> NoReturn:
        """Raise `NeedsFixedLinksError` for a method that cannot run on these links."""

    @abstractmethod
    def extra_rows(self, is_sparse: bool) -> int: ...

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, saved: dict[str, Any]) -> None: ...

    @abstractmethod
    def _make(self, spec: StreamSpec, start: Tensor | None) -> S: ...

    @abstractmethod
    def _load(self, name: str) -> None:
        """Give the stream of this name its part of the loaded state, if there is one."""

    def _add(self, spec: StreamSpec, start: Tensor | None) -> S:
        self._streams[spec.name] = self._make(spec, start)
        if self._saved:
            self._load(spec.name)
        return self._streams[spec.name]

    def _add_whole(self, name: str, context: Context, is_tracker: bool) -> S:
        return self._add(StreamSpec(name, Identity(), context, is_tracker, is_whole=True), None)

    def _take_saved(self, prefix: str) -> dict[str, Tensor]:
        """Remove the loaded entries whose names have this prefix, and return them without it."""
        names = [name for name in self._saved if name.startswith(prefix)]
        return {name.removeprefix(prefix): self._saved.pop(name) for name in names}

    def _require_declared(self, tracker: bool | None) -> None:
        if tracker is None and self._can_close:
            raise NeedsFixedLinksError(
                "links close in this run, and it has not said which of its streams track a sum over the agents. Pass "
                "tracker=True or tracker=False to each CompressedGossip, mix and mix_later"
            )
