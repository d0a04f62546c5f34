"""Chooses the quickest clipper that gives the loop's result."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from thinwire.kernels.random import seeded
from thinwire.objectives import equivalence
from thinwire.objectives.backends.base import UnsupportedModelError
from thinwire.objectives.backends.probe import PROBED_AGENTS, points_near_start, short_reason
from thinwire.objectives.module import ModuleObjective
from thinwire.objectives.module_copies import has_hooks
from thinwire.privacy.clipping.base import Clipper, Query, Sample
from thinwire.privacy.clipping.closed_form import ClosedFormClipper
from thinwire.privacy.clipping.dense import DenseClipper
from thinwire.privacy.clipping.explicit import LoopClipper, VmapClipper
from thinwire.privacy.models import FrozenTensors, without_dropout

log = logging.getLogger("thinwire")

PROBED_ROWS = 4
HUGE_CLIP = 1e30
"""It cuts no row, and so a probe with it tests the rows' gradients."""
TINY_CLIP = 1e-6
"""It cuts every row, and so a probe with it tests their norms."""


class ClipperSelector:
    """Sums clipped gradients with the best clipper for an objective's model."""

    def __init__(self, objective: ModuleObjective) -> None:
        self._objective = objective
        self._workload = objective.workload
        self._replica = objective.replica
        self._loop = LoopClipper(self._workload)
        self._frozen = FrozenTensors(self._replica.module)

    @cached_property
    def clipper(self) -> Clipper:
        """The one in use. The first look at it runs the probes."""
        modules = [part for part in (self._replica.module, self._replica.loss) if isinstance(part, nn.Module)]
        if any(map(has_hooks, modules)):  # one that clips, say, may do nothing on the probe's rows
            return self._fall_back("it has hooks")
        fault: str | None = "its rows differ in size"
        for candidate in self._candidates():
            fault = self.probe(candidate)
            if fault is None:
                return candidate
        return self._fall_back(fault or "")

    def add_clipped_gradients(self, query: Query, samples: Sequence[Sample], total: Tensor) -> None:
        """Call the clipper. If that can no longer follow the module, change to the loop for good."""
        if isinstance(self.clipper, ClosedFormClipper | LoopClipper):
            self.clipper.add_clipped_gradients(query, samples, total)
        else:
            before = total.clone()  # no row may be added twice
            try:
                self.clipper.add_clipped_gradients(query, samples, total)
            except Exception as error:
                self.clipper = self._fall_back(short_reason(error))
                self.clipper.add_clipped_gradients(query, samples, total.copy_(before))
        self.require_model_unchanged()

    def require_model_unchanged(self) -> None:
        self._frozen.require_unchanged()

    def probe(self, candidate: Clipper) -> str | None:
        """Return why a clipper cannot stand in for the loop, or None if it can."""
        replica = self._replica
        # The loop and `vmap` draw other masks, so they are compared without any.
        modules_with_dropout = [replica.module] if isinstance(candidate, VmapClipper) else []
        try:
            with seeded(0, replica.device), without_dropout(*modules_with_dropout), warnings.catch_warnings():
                warnings.filterwarnings("error", "There is a performance drop")  # `vmap` would loop, and more slowly
                samples = self._probed_samples()
                x = points_near_start(replica, len(samples))
                x_old = points_near_start(replica, len(samples))
                self._require_same_sums(candidate, Query(x, HUGE_CLIP), samples)
                self._require_same_sums(candidate, Query(x, TINY_CLIP, x_old, old_weight=0.5), samples)
        except Exception as error:
            return short_reason(error)
        finally:
            replica.reset()
        return None

    def _candidates(self) -> Iterator[Clipper]:
        if formulas := self._objective.backends.closed_form:
            yield ClosedFormClipper(self._workload, formulas)
        if self._workload.task.train.has_even_rows:
            yield DenseClipper(self._workload)
            yield VmapClipper(self._workload)

    def _probed_samples(self) -> list[Sample]:
        """Return a few rows of the first agents. Each gets fewer than the last, so that some are padded."""
        sizes = self._workload.task.train.sizes[:PROBED_AGENTS]
        spread = [np.linspace(0, size - 1, PROBED_ROWS - place).astype(int) for place, size in enumerate(sizes)]
        return [Sample(rows, seed=place) for place, rows in enumerate(spread)]

    def _require_same_sums(self, candidate: Clipper, query: Query, samples: list[Sample]) -> None:
        replica = self._replica
        expected = torch.zeros_like(query.x)
        self._loop.add_clipped_gradients(query, samples, expected)
        # Whatever reads the module's own weights, and not the agent's, now spoils the result.
        replica.install(torch.full_like(replica.start, torch.nan), replica.start_statistics)
        found = torch.zeros_like(query.x)
        candidate.add_clipped_gradients(query, samples, found)
        for ours, theirs in zip(found, expected, strict=True):
            if not equivalence.gradients_agree(ours, theirs, replica.parameters):
                raise UnsupportedModelError("batching would change its result")

    def _fall_back(self, reason: str) -> Clipper:
        log.warning("under privacy this model runs row by row rather than batched: %s", reason)
        return self._loop
