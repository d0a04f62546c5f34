"""What one run may still ask of each agent's rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from thinwire.errors import InputError
from thinwire.privacy.accounting import Charge, epsilon_of
from thinwire.privacy.settings import Privacy

WRITES_IN_A_RUN = 200
"""The ledger is written about this often. So a kill wastes up to one such share of a run's queries."""


@dataclass
class Grant:
    """The part of one agent's budget that is set aside for one run."""

    run: str | None
    """None once the run has been given up. Then only its used queries count."""
    noise_multiplier: float
    sample_rate: float
    planned: int
    used: int = 0
    with_pool: bool = False
    """Whether the run was set to send exact results too, which no ε covers."""

    @property
    def spent(self) -> Charge:
        return Charge(self.noise_multiplier, self.sample_rate, self.used)

    @property
    def at_most(self) -> Charge:
        """The charge if the run uses all that was planned."""
        return Charge(self.noise_multiplier, self.sample_rate, self.planned if self.run else self.used)


Account = list[Grant]
"""All grants of one agent. Together they stay within its budget, even if each is used up."""
WriteLedger = Callable[[Sequence[Account]], None]
"""Puts the local agents' accounts on the disk, and returns only once they are there."""


class Allowance:
    """Counts one run's queries, and refuses those that its grants do not cover.

    With a ledger, the count on the disk is never below the true one. It is written some queries ahead.

    Args:
        accounts: one for each local agent, with a grant for this `run` in it.
        write_ledger: None in the simulator, which needs no ledger.
    """

    def __init__(
        self, privacy: Privacy, run: str, accounts: Sequence[Account], write_ledger: WriteLedger | None = None
    ) -> None:
        self._privacy = privacy
        self._accounts = accounts
        self._write_ledger = write_ledger
        self.grants = [next(grant for grant in account if grant.run == run) for account in accounts]
        self._paid_ahead = 0
        """How many more queries the ledger already holds."""

    def spend(self, is_asked: np.ndarray) -> np.ndarray:
        """Take one query from each agent that is asked and has one left, and return which agents those are."""
        may_answer = is_asked & np.array([grant.used < grant.planned for grant in self.grants])
        if not may_answer.any():
            return may_answer
        if not self._paid_ahead:
            self._write(ahead=max(1, self.grants[0].planned // WRITES_IN_A_RUN))
        self._paid_ahead -= 1
        for place in np.flatnonzero(may_answer):
            self.grants[place].used += 1
        return may_answer

    def settle(self) -> None:
        """Give back the queries that were written down and not asked."""
        if self._paid_ahead:
            self._write(ahead=0)

    def note_pool(self) -> None:
        """Record that this run sends exact results. A run that has begun may do so without another query."""
        for grant in self.grants:
            grant.with_pool = True
        if any(grant.used for grant in self.grants):
            self._write(ahead=0)

    def go_on_from(self, counts: Sequence[int]) -> None:
        """Take note of the queries that a checkpoint has had. A ledger must know of them already."""
        for grant, count in zip(self.grants, counts, strict=True):
            if not self._write_ledger:
                grant.used = count
            elif grant.used < count:
                raise InputError(
                    f"cannot resume: the checkpoint has had {count:,} private queries, and the ledger knows of "
                    f"{grant.used:,}. The folder .thinwire/ledger has to move along with the checkpoints. An older "
                    "copy of it will not do"
                )

    def describe(self, is_running: bool) -> list[dict[str, Any]]:
        """Return what the summary says of each local agent. Its ε is that of its whole account.

        A run that is under way may be killed before it can say more, and so counts with all its planned queries.
        """
        entries = []
        for account, grant in zip(self._accounts, self.grants, strict=True):
            ours = grant.at_most if is_running else grant.spent
            others = [other.spent for other in account if other is not grant]
            epsilon = epsilon_of([ours, *others], self._privacy)
            with_pool = any(each.with_pool for each in account)
            entries.append({"epsilon": epsilon, "delta": self._privacy.delta, **ours._asdict(), "with_pool": with_pool})
        return entries

    def _write(self, ahead: int) -> None:
        if self._write_ledger:
            accounts = []
            for account, grant in zip(self._accounts, self.grants, strict=True):
                paid = replace(grant, used=min(grant.used + ahead, grant.planned))
                accounts.append([paid if other is grant else other for other in account])
            self._write_ledger(accounts)
        self._paid_ahead = ahead
