"""Work that rank 0 does for all, while the other ranks answer its requests or wait."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import torch
from torch import Tensor

from thinwire.transport.collectives import Collectives
from thinwire.transport.tensors import Tensors, pack, unpack

SECONDS_BETWEEN_SIGNS_OF_LIFE = 0.25

Service = Callable[[Any, Tensor], Tensor]
"""Answers a request, which is a JSON value other than None, and the tensor that comes with it."""


def lead(team: Collectives, work: Callable[[Service], Tensors], serve: Service) -> Tensors:
    """Run `work(ask)` at rank 0 alone, and give everyone its result.

    `ask(request, tensor)` is the sum of every process's `serve(request, tensor)`. Iterative solvers run this way, as
    copies of one on different hardware might disagree on when to stop.
    """
    if team.size == 1:
        return work(serve)

    def answer(request: Any, tensor: Tensor) -> Tensor:
        """Serve the request on rank 0's tensor. Rank 0 gets the sum of all answers, and the others zero."""
        shared = team.broadcast_tensors({"": tensor})[""]
        own = serve(request, shared)
        total = torch.zeros((), dtype=own.dtype)
        for data in team.collect(pack({"": own})):
            total = total + unpack(data)[""]
        return total

    def ask(request: Any, tensor: Tensor) -> Tensor:
        as_others_read_it = team.gather(request)[0]
        return answer(as_others_read_it, tensor)

    result: Tensors = {}
    if team.leads:
        with team.barrier():  # its closing `gather` sends None, or an error, and so ends the others' loop
            result = work(ask)
    else:
        while (request := team.gather(None)[0]) is not None:
            answer(request, torch.zeros(0))
    return team.broadcast_tensors(result)


def wait_for_lead(team: Collectives, work: Callable[[], object]) -> None:
    """Run `work` at rank 0 alone, however long it takes. The others wait, and share its error.

    Rank 0 keeps telling them that it is busy, as they would take a long silence for its death.
    """
    if team.size == 1:
        work()
    elif team.leads:
        with team.barrier(), ThreadPoolExecutor(1) as worker:
            task = worker.submit(work)
            while not wait([task], SECONDS_BETWEEN_SIGNS_OF_LIFE).done:
                team.gather("busy")
            task.result()
    else:
        while team.gather(None)[0] == "busy":
            pass
