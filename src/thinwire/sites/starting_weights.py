"""Handing the first site's weights along the links, to the sites whose own differ."""

from collections.abc import Callable

from thinwire.errors import LostError
from thinwire.sites.dispatcher import Dispatcher, Peer
from thinwire.sites.frames import BadFrameError, Kind
from thinwire.sites.messages import AskWeights, Note, note_and_tensors, require_like, with_tensors
from thinwire.transport.tensors import Tensors


class StartingWeights:
    """Fetches and serves them. A tensor's name includes the checksum of the first site's, as each run has its own.

    Args:
        fetched: keeps what is fetched, for later runs in which the first site may be gone.
    """

    def __init__(self, dispatcher: Dispatcher, timeout: float, fetched: Tensors | None = None) -> None:
        self._fetched = fetched
        self._dispatcher = dispatcher
        self._timeout = timeout
        self.ours: Tensors = {}
        """The tensors that we can give. A request for others waits until we have them."""
        self._requests: dict[Peer, list[str]] = {}
        self._source: Peer | None = None
        self._wanted: Tensors = {}
        self._answer: Tensors | None = None
        dispatcher.handlers[Kind.ASK_WEIGHTS] = self._hear_request
        dispatcher.handlers[Kind.WEIGHTS] = self._hear_answer
        dispatcher.on_tick.append(lambda waiting_since: self._serve())

    def fetch(self, wanted: Tensors, choose_source: Callable[[], Peer | None]) -> Tensors:
        """Return the first site's values for these tensors."""
        known = {} if self._fetched is None else self._fetched
        if lacking := {name: tensor for name, tensor in wanted.items() if name not in known}:
            known |= self._ask_for(lacking, choose_source)
        return {name: known[name] for name in wanted}

    def _ask_for(self, wanted: Tensors, choose_source: Callable[[], Peer | None]) -> Tensors:
        dispatcher = self._dispatcher
        began = dispatcher.now()
        self._wanted = wanted
        self._answer = None

        def has_come() -> bool:
            if self._answer is not None:
                return True
            if self._source is None or self._source.cause:
                self._source = choose_source()
                if self._source:
                    dispatcher.send(self._source, Kind.ASK_WEIGHTS, AskWeights(names=list(wanted)).encode())
            last_sign = max(began, self._source.heard_at) if self._source else began
            if dispatcher.now() - last_sign > self._timeout:
                raise LostError(f"no neighbour gave us the first site's weights. {dispatcher.missing()}")
            return False

        dispatcher.wait(has_come)
        assert self._answer is not None
        answer = self._answer
        self._answer = None
        return answer

    def _serve(self) -> None:
        for peer, names in list(self._requests.items()):
            if peer.cause:
                del self._requests[peer]
            elif self.ours.keys() >= set(names):
                del self._requests[peer]
                self._dispatcher.send(
                    peer, Kind.WEIGHTS, with_tensors(Note(), {name: self.ours[name] for name in names})
                )

    def _hear_request(self, peer: Peer, payload: bytes) -> None:
        self._requests[peer] = AskWeights.decode(payload).names

    def _hear_answer(self, peer: Peer, payload: bytes) -> None:
        if peer is not self._source:
            raise BadFrameError("it sent a model that was not asked for")
        _, tensors = note_and_tensors(Note, payload)
        require_like(self._wanted, tensors)
        self._answer = tensors
        self._source = None
