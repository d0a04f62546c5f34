"""Lets all of a site's ranks work at once, though only its head can reach the other sites.

A rank gets a *stand-in* for an object that lives at the head, and calls it as if it were that object:

    mailbox = calls.stand_in(Mailbox, the_real_one)      at the other ranks, the real one is None
    calls.run(lambda: apply(mailbox.take(my_bucket)))    each rank runs work of its own

The ranks meet whenever each has come to a call whose result it needs, or to the end of its work. The head then makes
their calls for them. So they compute side by side, and their calls reach the object in an order that never varies.
"""

import json
from collections.abc import Callable
from functools import cache, partial
from itertools import count
from typing import Any, NamedTuple, TypeVar, cast, get_type_hints
from weakref import WeakValueDictionary

from pydantic import TypeAdapter

from thinwire.errors import InputError, RunError
from thinwire.transport.collectives import Collectives

T = TypeVar("T")


class Call(NamedTuple):
    target: int
    """The number of the stand-in."""
    method: str
    arguments: list[Any]


class Requests(NamedTuple):
    """What one rank brings to a meeting."""

    put_off: list[Call]
    """The calls that return nothing, and so could wait until now."""
    question: Call | None
    """The call whose result the rank waits for. Without one, its work is over."""
    error: str
    """The words of the error that has ended its work, if one has."""
    is_input_error: bool


class HeadCalls:
    """Carries the calls of a site's ranks to its head, and the results back. Every rank has one, in its `Ranks`.

    Args:
        lead: is `Ranks.lead`.
    """

    def __init__(self, ranks: Collectives, lead: Callable[[Callable[[], bool]], bool]) -> None:
        self._ranks = ranks
        self._lead = lead
        self._numbers = count()
        self._targets = WeakValueDictionary[int, Any]()
        self._put_off: list[Call] = []
        self._is_running = False
        self._has_meeting_failed = False

    def stand_in(self, kind: type[T], real: T | None) -> T:
        """Return a stand-in for the head's object of this class. All ranks must ask for the same ones, in one order.

        Its methods must have type hints, and take and return only JSON, bytes and named tuples of those. They take no
        keywords. Outside `run` only the head may call them. Within it, **a method that returns None is put off** until
        the next meeting. It is still made before any later call of that rank.
        """
        number = next(self._numbers)
        if real is not None:
            self._targets[number] = real
        return cast(T, _StandIn(partial(self._call, kind, number, real)))

    def run(self, work: Callable[[], object]) -> None:
        """Do this rank's work, while the others do theirs. An error at any of them is raised at all."""
        self._is_running = True
        self._has_meeting_failed = False
        error = None
        try:
            work()
        except BaseException as caught:
            if self._has_meeting_failed:  # then all ranks have this error
                raise
            error = caught
        finally:
            self._is_running = False
        while self._meet(question=None, error=error) is not None:  # until the others' work is over too
            pass

    def _call(self, kind: type, target: int, real: Any, method: str, *arguments: Any) -> Any:
        if not self._is_running:
            return getattr(real, method)(*arguments)
        call = Call(target, method, list(arguments))
        _, result_type = _types_of(kind, method)
        if result_type is None:
            self._put_off.append(call)
            return None
        try:
            answer = self._meet(call)
        except BaseException:
            self._has_meeting_failed = True
            raise
        assert answer
        return result_type.validate_python(_decode(answer))

    def _meet(self, question: Call | None, error: BaseException | None = None) -> bytes | None:
        """Have the head make all ranks' calls. Return the answer to ours, or None if no rank had a question."""
        words = str(error) or repr(error) if error else ""
        ours = Requests(self._put_off, question, words, isinstance(error, InputError))
        self._put_off = []
        everyones = self._ranks.collect(_encode(ours))
        answers: list[bytes] = []

        def serve() -> bool:
            if error:
                raise error
            answers.extend(self._answer([_types_of_requests().validate_python(_decode(each)) for each in everyones]))
            return any(answers)

        had_questions = self._lead(serve)
        return self._ranks.scatter(answers) if had_questions else None

    def _answer(self, everyones: list[Requests]) -> list[bytes]:
        """Make the calls. Those that were put off go first: they may report work, and a question may wait for long."""
        for rank, requests in enumerate(everyones):
            if requests.error:
                kind = InputError if requests.is_input_error else RunError
                raise kind(f"rank {rank} of this site: {requests.error}")
        for requests in everyones:
            for call in requests.put_off:
                self._make(call)
        return [_encode(self._make(each.question)) if each.question else b"" for each in everyones]

    def _make(self, call: Call) -> Any:
        real = self._targets[call.target]
        argument_types, _ = _types_of(real.__class__, call.method)
        arguments = [kind.validate_python(value) for kind, value in zip(argument_types, call.arguments, strict=True)]
        return getattr(real, call.method)(*arguments)


class _StandIn:
    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)


@cache
def _types_of(kind: Any, method: str) -> tuple[list[TypeAdapter[Any]], TypeAdapter[Any] | None]:
    """Return what turns JSON back into a method's arguments, and into its result if it has one."""
    hints = get_type_hints(getattr(kind, method))
    result = hints.pop("return")
    return [TypeAdapter(hint) for hint in hints.values()], None if result is type(None) else TypeAdapter(result)


@cache
def _types_of_requests() -> TypeAdapter[Requests]:
    return TypeAdapter(Requests)


def _encode(value: Any) -> bytes:
    """Return a line of JSON, followed by the bytes that the value holds. In the JSON, their lengths stand for them."""
    attached: list[bytes] = []

    def attach(data: bytes) -> dict[str, int]:
        attached.append(data)
        return {"bytes": len(data)}

    line = json.dumps(value, default=attach).encode()
    return b"".join([line, b"\n", *attached])


def _decode(data: bytes) -> Any:
    line_end = data.index(b"\n")
    start = line_end + 1

    def detach(fields: dict[str, Any]) -> Any:
        nonlocal start
        if "bytes" not in fields:
            return fields
        start += fields["bytes"]
        return data[start - fields["bytes"] : start]

    return json.loads(data[:line_end], object_hook=detach)
