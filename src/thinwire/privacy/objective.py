"""The objectives that a method gets under privacy. They give gradients, and nothing else."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thinwire.errors import InputError, RunError
from thinwire.objectives.fractional import Caputo
from thinwire.objectives.module import ModuleObjective
from thinwire.objectives.objective import BatchSize, Carry, Objective
from thinwire.objectives.smoothness import Smoothness
from thinwire.privacy.allowance import Allowance
from thinwire.privacy.clipping.base import Query, Sample
from thinwire.privacy.clipping.selector import ClipperSelector
from thinwire.privacy.draws import Draws, normal, repeatable_key, secret_key
from thinwire.privacy.settings import Privacy

log = logging.getLogger("thinwire")

ONLY_GRADIENTS = "and under privacy a method gets only noisy gradients"
BUDGET_SPENT = (
    "the privacy budget is spent at step %d, as some steps were taken more than once. Training on these rows stops "
    "here, and the remaining steps only exchange models"
)


def sample_rates(rows: np.ndarray, batch_size: BatchSize) -> np.ndarray:
    """Return each agent's chance `q` that a query takes a given row."""
    if batch_size == "full":
        return np.ones(len(rows))
    return np.minimum(batch_size / rows, 1.0)


class GradientsOnly(Objective):
    """Refuses every question that no query can answer. Subclasses answer the rest.

    This class itself answers nothing. It is what a method is prepared with, before there is a budget to spend.
    """

    def __init__(self, like: Objective, batch_size: BatchSize) -> None:
        self.shapes = like.shapes
        self.dtype = like.dtype
        self.device = like.device
        self._batch_size = batch_size

    def gradient(self, x: Tensor, t: int, batch_size: BatchSize | None = None) -> Tensor:
        if batch_size not in (None, self._batch_size):
            raise InputError(
                f"it asks for a batch of {batch_size}, and under privacy all batches have the method's batch_size"
            )
        return self._answer(t, x)

    def carry_from(self, x_old: Tensor, t: int) -> Carry:
        """Return the function that gives `V'` by one query, where two would need far more noise:

        V' = (1 - β) V + β query((g_row(X) - (1 - β) g_row(X_old)) / β)
        """
        x_old = x_old.clone()  # the method may change it in the meantime

        def carry(v: Tensor, to: Tensor, beta: float) -> Tensor:
            return self._answer(t, to, x_old, beta).add_(v, alpha=1 - beta)

        return carry

    def loss(self, x: Tensor, t: int) -> Tensor:
        raise InputError(f"it needs the loss, {ONLY_GRADIENTS}")

    def fractional_gradient(self, x: Tensor, t: int, rule: Caputo, only: np.ndarray | None = None) -> Tensor:
        if rule.order != 1:
            raise InputError(f"it needs a fractional gradient, {ONLY_GRADIENTS}. Set order = 1")
        return self.gradient(x, t)

    def smoothness(self, x: Tensor, layerwise: bool) -> Smoothness:
        raise InputError(
            f"its step size needs a smoothness matrix, {ONLY_GRADIENTS}. Give it D, or lr with preconditioner = "
            '"identity"'
        )

    def for_trial(self, agents: int) -> "QueryCounter":
        return QueryCounter(self, self._batch_size, agents)

    def _answer(self, t: int, x: Tensor, x_old: Tensor | None = None, beta: float = 1.0) -> Tensor:
        """Return an estimate of `g(x) - (1 - beta) g(x_old)`, as a new tensor."""
        raise InputError("it asks for a gradient in prepare, which no privacy budget covers. Ask in init instead")


class QueryCounter(GradientsOnly):
    """Counts a method's queries in steps that are thrown away. It has no data, and answers with zeros."""

    def __init__(self, like: Objective, batch_size: BatchSize, agents: int) -> None:
        super().__init__(like, batch_size)
        self._agents = agents
        self.queries = 0

    def _answer(self, t: int, x: Tensor, x_old: Tensor | None = None, beta: float = 1.0) -> Tensor:
        self.queries += 1
        return x.new_zeros(self._agents, self.size)


class PrivateObjective(GradientsOnly):
    """Answers each call with one query of the rows, as `Privacy` defines it. Each has a new sample and new noise.

    An agent that sleeps, or whose budget is spent, answers with zeros and does not look at its rows.

    Args:
        plain: the objective without privacy, which has the rows and counts the samples.
        queries_in_steps: how many the method has planned, beside those of its `init`.
    """

    def __init__(
        self,
        plain: ModuleObjective,
        clippers: ClipperSelector,
        privacy: Privacy,
        allowance: Allowance,
        queries_in_steps: int,
    ) -> None:
        super().__init__(plain, plain.batch_size)
        self._plain = plain
        self._clippers = clippers
        self._privacy = privacy
        self.allowance = allowance
        self._queries_in_steps = queries_in_steps
        self._asked_in_steps = 0
        self._is_active = np.ones(len(plain.local), bool)
        self._has_said_spent = False

        rates = np.array([grant.sample_rate for grant in allowance.grants])
        self._expected_rows = rates * plain.public_sizes
        self._noise_multipliers = self._as_tensor([grant.noise_multiplier for grant in allowance.grants])
        self._mean_factors = self._as_tensor(plain.weights / self._expected_rows)
        """Turns each agent's sum over a sample into its weighted mean."""

    def _answer(self, t: int, x: Tensor, x_old: Tensor | None = None, beta: float = 1.0) -> Tensor:
        is_answering = self._spend(t)
        agents = len(is_answering)
        if not is_answering.any():
            return x.new_zeros(agents, self.size)

        # β query(u / β) is a query of u whose clip and noise are β times as large.
        query = Query(x.expand(agents, -1), beta * self._privacy.clip)
        if x_old is not None and beta < 1:
            query = query._replace(x_old=x_old.expand(agents, -1), old_weight=1 - beta)

        draws = [Draws(self._key(place)) for place in range(agents)]
        total = normal(draws, query.clip * self._noise_multipliers, self.size)
        samples = [self._sample(place, draws[place], is_answering[place]) for place in range(agents)]
        self._clippers.add_clipped_gradients(query, samples, total)
        total *= self._mean_factors[:, None]

        self._add_penalties(total, query)
        if not is_answering.all():
            total[torch.from_numpy(~is_answering)] = 0
        return total

    def _spend(self, t: int) -> np.ndarray:
        """Pay for one query, and return which agents answer it."""
        if t != 0:  # batch 0 is that of `init`
            self._asked_in_steps += 1
        if self._asked_in_steps > self._queries_in_steps:
            raise RunError(
                f"the method asks for more than the {self._queries_in_steps:,} gradients for which its privacy budget "
                "was planned, and gets no answer. Let its `queries` return the most that it may need"
            )
        is_answering = self.allowance.spend(self._is_active)
        if not self._has_said_spent and (self._is_active & ~is_answering).any():
            self._has_said_spent = True
            log.warning(BUDGET_SPENT, t)
        # The true size of a sample is a secret too.
        self._plain.samples += round(self._expected_rows[is_answering].sum())
        return is_answering

    def _key(self, place: int) -> bytes:
        if not self._privacy.repeatable:
            return secret_key()
        return repeatable_key(self._plain.seed, self._plain.local[place], self.allowance.grants[place].used)

    def _sample(self, place: int, draws: Draws, is_answering: bool) -> Sample:
        rows = self._plain.sizes[place] if is_answering else 0
        return Sample(draws.sample(rows, self.allowance.grants[place].sample_rate), draws.seed())

    def _add_penalties(self, total: Tensor, query: Query) -> None:
        """Add the penalties' part of the answer. It owes nothing to the rows, and so needs no noise."""
        task = self._plain.task
        for x, weight in query.terms:
            if task.l2:
                total.add_(x, alpha=weight * task.l2)
            self._plain.workload.add_nonconvex(total, x, weight)

    def _as_tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=self.dtype, device=self.device)

    # What training calls

    def note_start(self) -> None:
        self._asked_in_steps = 0  # a site that rejoins may take some steps a second time

    @contextmanager
    def answering_nothing(self) -> Iterator[None]:
        """Answer with zeros, at no cost, while a method makes a first state that a checkpoint will replace."""
        was_active = self._is_active
        self._is_active = np.zeros_like(was_active)
        try:
            yield
        finally:
            self._is_active = was_active

    def take_part(self, present: np.ndarray, active: np.ndarray) -> None:
        self._plain.take_part(present, active)
        self._is_active = active

    def state_dict(self) -> dict[str, Any]:
        queries = torch.tensor([[grant.used] for grant in self.allowance.grants])
        return self._plain.state_dict() | {"queries": queries, "asked_in_steps": self._asked_in_steps}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._plain.load_state_dict(saved)
        self.allowance.go_on_from(saved["queries"][:, 0].tolist())
        self._asked_in_steps = saved["asked_in_steps"]
