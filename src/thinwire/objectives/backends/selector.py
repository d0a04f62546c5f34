"""The one place that chooses a back end for the gradients."""

import logging
from functools import cached_property

import numpy as np
from torch import Tensor

from thinwire import kernels
from thinwire.objectives.backends.base import Backend, Gradients, StackedBackend, Workload
from thinwire.objectives.backends.chain import ChainBackend
from thinwire.objectives.backends.closed_form import ClosedFormBackend
from thinwire.objectives.backends.dense import DenseBackend
from thinwire.objectives.backends.loop import LoopBackend
from thinwire.objectives.backends.probe import probe, probe_closed_form, short_reason
from thinwire.objectives.backends.vmap import VmapBackend
from thinwire.objectives.objective import BatchSize

log = logging.getLogger("thinwire")


class BackendSelector:
    """Picks, for each batch size, the quickest back end that gives the replica's result.

    The choice rests on sizes and not on a clock, so that runs repeat.

    Args:
        closed_form: the candidate to try first, if the model is a built-in linear one.
    """

    def __init__(self, workload: Workload, closed_form: ClosedFormBackend | None = None) -> None:
        self.loop = LoopBackend(workload)
        self._workload = workload
        self._unprobed_closed_form = closed_form
        self._chosen: dict[BatchSize, Backend] = {}
        self._reasons_given: set[str] = set()

    @cached_property
    def closed_form(self) -> ClosedFormBackend | None:
        """The closed form, if there is one that can be used. It then serves every batch size."""
        candidate = self._unprobed_closed_form
        if candidate is None or not kernels.is_compiled(self._workload.replica.start):
            return None
        if fault := probe_closed_form(self._workload, candidate.on_batch):
            log.warning("this model runs as a module rather than in closed form: %s", fault)
            return None
        return candidate

    def backend_for(self, batch_size: BatchSize) -> Backend:
        """Return the back end for such batches. The first call for a size runs the probes."""
        if batch_size not in self._chosen:
            self._chosen[batch_size] = self._choose(batch_size)
        return self._chosen[batch_size]

    def gradients(self, t: int, rows: np.ndarray | None, x: Tensor, statistics: Tensor) -> Gradients:
        """Call the chosen back end. If that can no longer follow the module, change to the loop for good."""
        batch_size: BatchSize = "full" if rows is None else rows.shape[1]
        backend = self.backend_for(batch_size)
        try:
            return backend.gradients(t, rows, x, statistics)
        except Exception as error:
            if not isinstance(backend, StackedBackend):
                raise
            self._chosen[batch_size] = self.loop
            self._warn_of_loop(short_reason(error))
        # If the fault is the model's own, the loop raises it again.
        return self.loop.gradients(t, rows, x, statistics)

    def _choose(self, batch_size: BatchSize) -> Backend:
        workload = self._workload
        if self.closed_form is not None:
            return self.closed_form
        if batch_size == "full" or not workload.task.train.has_even_rows:
            return self.loop

        group_size = workload.group_size(batch_size)
        if group_size > 0:
            for backend in (ChainBackend(workload), DenseBackend(workload)):
                if probe(workload, backend.on_batch, batch_size) is None:
                    return backend

        # `vmap` gains only by running several agents at once.
        if workload.agents == 1:
            return self.loop
        if group_size <= 1:
            self._warn_of_loop(f"a batch of {batch_size} fills the cache")
            return self.loop
        vmap = VmapBackend(workload)
        if fault := probe(workload, vmap.on_batch, batch_size):
            self._warn_of_loop(fault)
            return self.loop
        return vmap

    def _warn_of_loop(self, reason: str) -> None:
        if reason not in self._reasons_given:
            self._reasons_given.add(reason)
            log.warning("this model runs in a loop over the agents rather than batched: %s", reason)
