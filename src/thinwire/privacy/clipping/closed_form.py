"""The clipper for the built-in linear models. `kernels/linear.py` does its arithmetic."""

from collections.abc import Sequence

from torch import Tensor

from thinwire.objectives.backends.base import Workload
from thinwire.objectives.backends.closed_form import ClosedFormBackend
from thinwire.privacy.clipping.base import Clipper, Query, Sample


class ClosedFormClipper(Clipper):
    name = "closed form"

    def __init__(self, workload: Workload, formulas: ClosedFormBackend) -> None:
        super().__init__(workload)
        self._formulas = formulas

    def add_clipped_gradients(self, query: Query, samples: Sequence[Sample], total: Tensor) -> None:
        rows = [sample.rows for sample in samples]
        total += self._formulas.clipped_sums(rows, query.x, query.x_old, query.old_weight, query.clip)
