"""The ranks of one site, which train one model together, by DDP or FSDP2.

The first rank is the site's *head*. It alone deals with the other sites, and what it will need of the model it cannot
tell beforehand: a neighbour may ask for all of it at any time. So while the head *leads*, the other ranks wait for its
calls, such as one to gather the weights:

    gather = ranks.shared(gather_at_rank)     every rank registers it
    ranks.lead(lambda: send(gather()))        the head runs the lambda, and the others run gather_at_rank() with it

Inside a shared function nobody leads, as all ranks are running it. So it may call `lead` in turn. `head_calls.py` has
the other direction, in which the ranks call the head.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from thinwire.errors import InputError, RunError, ThinwireError
from thinwire.teams.head_calls import HeadCalls
from thinwire.transport.collectives import Collectives
from thinwire.transport.gloo import connect, is_grouped

WAIT_FOR_HEAD = 1e6
"""The seconds that a rank waits for its head, which has its own limits. A rank that dies is noticed at once."""
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class Ranks:
    """Lets the head of a site's ranks direct the others. With one rank, its calls just run their functions.

    Args:
        process_group: PyTorch's group of them, if the user has given one.
    """

    def __init__(self, process_group: Any = None) -> None:
        self.process_group = process_group
        self.numbers = numbers_in(process_group)
        """In PyTorch's numbering, with the head first."""
        self.together = Collectives(connect(WAIT_FOR_HEAD, self.numbers) if len(self.numbers) > 1 else None)
        self.is_head = self.together.leads
        self.calls = HeadCalls(self.together, self.lead)
        self.turns = 0
        """How often the head has begun to lead."""
        self._is_leading = False
        self._shared: list[Callable[..., Any]] = []
        self._heads_error: ThinwireError | None = None

    def lead(self, work: Callable[[], T]) -> T:
        """Do some work at the head, and return its result, which must be JSON, at every rank. An error reaches all."""
        if self._is_leading:
            return work()
        self.turns += 1
        if self.together.size == 1:
            return work()
        if not self.is_head:
            return self._follow()
        self._is_leading = True
        try:
            result = work()
        except BaseException as error:
            with suppress(RunError):  # the error may be that a rank is gone
                self._tell(error=str(error) or repr(error), kind=_kind_of(error))
            raise
        finally:
            self._is_leading = False
        self._tell(result=result)
        return result

    def at_head(self, work: Callable[[], T]) -> T | None:
        """Work as `lead` does, but for a result that stays at the head."""
        results: list[T] = []
        self.lead(lambda: results.append(work()))
        return results[0] if results else None

    def shared(self, function: F) -> F:
        """Return the function in a form that runs at every rank, even if the head calls it while it leads.

        All ranks must register the same functions in one order. Positional arguments must be JSON, and reach all of
        them. Keyword arguments stay at the head.
        """
        if self.together.size == 1:
            return function
        number = len(self._shared)
        self._shared.append(function)

        def call(*arguments: Any, **at_head: Any) -> Any:
            was_leading = self._is_leading
            if was_leading:
                self._tell(call=number, arguments=arguments)
            self._is_leading = False
            try:
                return function(*arguments, **at_head)
            finally:
                self._is_leading = was_leading

        return call  # type: ignore[return-value]

    def _tell(self, **order: Any) -> None:
        self.together.broadcast(json.dumps(order).encode())

    def _follow(self) -> Any:
        """Make the head's calls, until it has its result."""
        while "call" in (order := json.loads(self.together.broadcast(b""))):
            try:
                self._shared[order["call"]](*order["arguments"])
            except ThinwireError as error:
                # A `lead` within the call raises the head's error here too. The head will handle it, or send it again.
                if error is not self._heads_error:
                    raise
        if "result" in order:
            return order["result"]
        is_input, is_known_to_all = order["kind"]
        self._heads_error = (InputError if is_input else RunError)(order["error"])
        self._heads_error.known_to_all = is_known_to_all
        raise self._heads_error


class SiteGroup(NamedTuple):
    """A site's place among all sites, and its ranks."""

    site: int
    sites: int
    ranks: Ranks


def numbers_in(process_group: Any) -> list[int]:
    """Return the ranks of the user's `group`, or without one this rank alone."""
    if process_group is None:
        return [dist.get_rank() if is_grouped() else 0]
    if not isinstance(process_group, dist.ProcessGroup):
        raise InputError("group must be this site's own process group, from torch.distributed.new_group")
    return sorted(dist.get_process_group_ranks(process_group))


def find_heads(process_group: Any, everyone: Collectives) -> list[int]:
    """Return each site's head, from the group that each rank names as its own. A rank that names none is a site."""
    with everyone.barrier():
        ranks = [everyone.rank] if process_group is None else numbers_in(process_group)
        groups = everyone.gather(ranks)
        if any(groups[rank] != ranks for rank in ranks):
            raise InputError(f"the ranks {ranks} must all pass the same group")
    return sorted({group[0] for group in groups})


def _kind_of(error: BaseException) -> tuple[bool, bool]:
    return isinstance(error, InputError), getattr(error, "known_to_all", False)
