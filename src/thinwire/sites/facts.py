"""What the sites agree on at the start: a log of gathers, relayed along the links.

The sites of the first start are the *founders*. Each passes on every value that it hears, so all come to hold all. A
site that comes later is handed the finished log. Its gathers then return the founders' values, from which it works out
the same classes, columns and scaling.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from thinwire.errors import InputError, RunError
from thinwire.sites.connections import OTHER_SETTINGS
from thinwire.sites.dispatcher import Dispatcher, Peer
from thinwire.sites.frames import BadFrameError, Kind
from thinwire.sites.messages import Entry, printable

Values = dict[str, str | None]
GRACE = 3.0
"""The seconds for which a site that has met other settings waits for a neighbour that is training with its own."""


class Facts:
    """`names` are the sites that start the run, and `log` is that of a run that is resumed."""

    def __init__(
        self, dispatcher: Dispatcher, name: str, names: Sequence[str], timeout: float, log: Sequence[Values]
    ) -> None:
        self._dispatcher = dispatcher
        self._name = name
        self._names = names
        self._timeout = timeout
        self.log = list(log)
        self._calls = 0
        self._taken = 0
        self._partial = defaultdict[int, Values](dict)
        dispatcher.handlers[Kind.FACTS] = self._hear
        dispatcher.on_connect.append(self._greet)

    @property
    def has_unread_entries(self) -> bool:
        return self._calls < len(self.log)

    @property
    def founders(self) -> list[str]:
        return list(self.log[0])

    def gather(self, value: Any, check: Callable[[], None]) -> list[Any]:
        """Return the founders' values, in their order. `check` may end the wait with an error."""
        number = self._calls
        self._calls += 1
        self._dispatcher.listen(0)
        self._learn(Entry(number=number, values={self._name: json.dumps(value)}, is_whole=False))
        began = self._dispatcher.now()
        last_without_clash = began

        def is_whole() -> bool:
            nonlocal last_without_clash
            if number < len(self.log):
                return True
            self._require_none_failed()
            check()
            now = self._dispatcher.now()
            if not any(cause.startswith(OTHER_SETTINGS) for cause in self._dispatcher.faults.values()):
                last_without_clash = now
            if now - last_without_clash > GRACE:
                raise InputError(f"{self._dispatcher.missing()}. Give all sites the same experiment")
            if now - began > self._timeout:
                absent = ", ".join(name for name in self._names if name not in self._partial[number])
                waited = f"the sites could not start, as nothing came from {absent} in {self._timeout:g} seconds"
                raise RunError(". ".join(filter(None, [waited, self._dispatcher.missing()])))
            return False

        if not is_whole():
            self._dispatcher.wait(is_whole)
        return [json.loads(text or "null") for text in self.log[number].values()]

    def take_read(self) -> list[Values]:
        """Return the entries that `gather` has come to since the last call of this."""
        entries = self.log[self._taken : self._calls]
        self._taken = self._calls
        return entries

    def fail(self) -> None:
        """Tell the other founders, if all had begun. The cause may quote rows, so it stays here.

        A second process of a site says nothing, as the first goes on.
        """
        if self._calls and not self._dispatcher.is_name_taken:
            self._learn(Entry(number=len(self.log), values={self._name: None}, is_whole=False))

    def digest(self) -> str:
        """Return a hash of the agreed facts, which tells this run from any other."""
        return hashlib.sha256(json.dumps(self.log[: self._calls]).encode()).hexdigest()[:16]

    def _greet(self, peer: Peer) -> None:
        entries = [Entry(number=number, values=values, is_whole=True) for number, values in enumerate(self.log)]
        entries += [Entry(number=number, values=values, is_whole=False) for number, values in self._partial.items()]
        for entry in entries:
            self._dispatcher.send(peer, Kind.FACTS, entry.encode())

    def _hear(self, peer: Peer, payload: bytes) -> None:
        entry = Entry.decode(payload)
        try:
            if entry.number > len(self.log) or (entry.is_whole and not (entry.values and all(entry.values.values()))):
                raise ValueError
            for text in filter(None, entry.values.values()):
                json.loads(text)
        except (ValueError, RecursionError):
            raise BadFrameError("it sent damaged facts") from None
        self._learn(entry, peer)

    def _learn(self, entry: Entry, source: Peer | None = None) -> None:
        """Entries are passed on whole as soon as they are, so none arrives before the one that it follows."""
        if entry.number < len(self.log):
            return
        if not entry.is_whole:
            known = self._partial[entry.number]
            news = {
                name: text for name, text in entry.values.items() if name not in known or (known[name] and not text)
            }
            if not news:
                return
            known |= news
            entry = Entry(number=entry.number, values=news, is_whole=False)
            if all(map(known.get, self._names)):
                values = {name: known[name] for name in self._names}
                entry = Entry(number=entry.number, values=values, is_whole=True)
                source = None
        if entry.is_whole:
            self.log.append(entry.values)
            self._partial.pop(entry.number, None)
        for peer in self._dispatcher.connected.values():
            if peer is not source:
                self._dispatcher.send(peer, Kind.FACTS, entry.encode())

    def _require_none_failed(self) -> None:
        for name, text in self._partial[len(self.log)].items():
            if text is None and name in self._names:
                raise RunError(f"the sites could not start, as {printable(name)} stopped. Its own output says why")
