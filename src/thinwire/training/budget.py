"""Deals each agent's privacy budget out to an experiment's runs.

A run gets a *grant* before its first query: a noise multiplier, and a number of queries at that noise. It never gets
more, however often it is resumed. The grants of an agent together stay within its budget.

    Budget        has an Account for each local agent, which is a list of Grants. The ledger is its copy on the disk
      fund()      adds a run's Grants, and returns its Funding: how many Queries it plans, and its Allowance
    Allowance     takes each query from those Grants
    Charge        is some queries, in the form that the accountant takes

In the simulator each run has the whole budget. Where messages really leave a process, the runs get equal shares, and
the grants are kept in a ledger. An attempt that starts anew there has only what the earlier ones have left.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from filelock import Timeout

from thinwire.errors import InputError
from thinwire.exchange.network import Network
from thinwire.graphs.graph import Graph
from thinwire.methods.base import Method
from thinwire.methods.roles import round_steps
from thinwire.privacy.accounting import Charge, epsilon_of, least_noise
from thinwire.privacy.allowance import Account, Allowance, Grant
from thinwire.privacy.objective import GradientsOnly, sample_rates
from thinwire.privacy.settings import Privacy
from thinwire.store.folder import make_lock
from thinwire.store.layout import LEDGER
from thinwire.store.ledger import read_account, write_account
from thinwire.training.instance import Instance
from thinwire.training.stepper import Stepper
from thinwire.transport.collectives import Collectives

MOST_EXTRA_NOISE = 2
"""A run is refused if earlier spending would make its noise over this many times as large."""


class Queries(NamedTuple):
    """How many gradients a run asks each agent for."""

    in_init: int
    in_steps: int


class Funding(NamedTuple):
    """What a private run needs beside its method and its instance."""

    queries: Queries
    allowance: Allowance


def count_queries(method: Method, instance: Instance) -> Queries:
    """Try a prepared method for one round, on one agent that has no data, and count what it asks for.

    This also refuses a method that asks for anything but gradients.
    """
    assert method.steps
    plan = replace(instance.plan, agents=1, graph=instance.graph and Graph("complete", 1), timetable=None)
    counter = GradientsOnly(instance.objective, method.batch_size).for_trial(agents=1)
    stepper = Stepper(method, counter, Network(plan, Collectives()), instance.objective.replica.start[None].clone())
    in_init = counter.queries
    by_step = []
    for t in range(1, min(round_steps(method), method.steps) + 1):
        stepper.advance(t)
        by_step.append(counter.queries - in_init)
    if (declared := method.queries(method.steps)) is not None:
        return Queries(in_init, max(0, declared - in_init))
    rounds, further_steps = divmod(method.steps, len(by_step))
    in_whole_rounds = rounds * by_step[-1]
    in_further_steps = by_step[further_steps - 1] if further_steps else 0
    return Queries(in_init, in_whole_rounds + in_further_steps)


def fund_simulated_run(method: Method, instance: Instance) -> Funding:
    """Give one simulated run the whole budget."""
    assert instance.privacy
    return Budget(instance.privacy, ["run"]).fund("run", method, instance)


class Budget:
    """The accounts of this process's agents. Call `fund` for each run, and `close` at the end.

    Args:
        runs: the names of all runs that share the budget.
        folder: holds the ledger. Without one nothing is written, which is only for the simulator and for `inspect`.
        is_site: whether the only local agent is a site. Its account then holds whatever number it has.
        resumes: whether the runs go on with the grants that the ledger has for them.
    """

    def __init__(
        self,
        privacy: Privacy,
        runs: Sequence[str],
        folder: Path | None = None,
        is_site: bool = False,
        resumes: bool = False,
    ) -> None:
        self._privacy = privacy
        self._runs = runs
        self._folder = folder
        self._is_site = is_site
        self._resumes = resumes
        self._accounts: dict[str, Account] = {}
        self._lock = ExitStack()

    def fund(self, run: str, method: Method, instance: Instance) -> Funding:
        """Return a run's allowance, or refuse the run. Nothing is written until its first query."""
        try:
            queries = count_queries(method, instance)
        except InputError as error:
            raise InputError(f"method {method.label or method.name!r}: {error}") from None
        objective = instance.objective
        owners = ["site"] if self._is_site else [f"agent-{agent}" for agent in objective.local]
        accounts = self._open(owners)
        rates = sample_rates(objective.public_sizes, method.batch_size)
        for account, rate in zip(accounts, rates.tolist(), strict=True):
            self._grant(account, run, rate, planned=sum(queries))
        folder = self._folder

        def write_ledger(paid_ahead: Sequence[Account]) -> None:
            assert folder
            for owner, account in zip(owners, paid_ahead, strict=True):
                write_account(folder, owner, account)

        allowance = Allowance(self._privacy, run, accounts, write_ledger if folder else None)
        if folder and instance.settings.pool:
            allowance.note_pool()
        return Funding(queries, allowance)

    def close(self) -> None:
        self._lock.close()

    def _open(self, owners: list[str]) -> list[Account]:
        """Return these agents' accounts. The first call takes the ledger for this process, and reads it."""
        if self._folder and not self._accounts:
            try:
                self._lock.enter_context(make_lock(self._folder, f"ledger-{owners[0]}").acquire(blocking=False))
            except Timeout:
                raise InputError(f"another thinwire is spending the privacy budget in {self._folder}") from None
        for owner in owners:
            if owner not in self._accounts:
                self._accounts[owner] = self._take_up(owner)
        return [self._accounts[owner] for owner in owners]

    def _take_up(self, owner: str) -> Account:
        """Read an agent's account, and give up the grants of runs that will not go on. What they have used stays."""
        account = read_account(self._folder, owner) if self._folder else []
        # The grants may be from an experiment with a larger budget.
        goes_on = self._resumes and self._is_within_budget([grant.at_most for grant in account])
        if not goes_on:
            for grant in account:
                grant.run = None
        return [grant for grant in account if grant.run or grant.used]

    def _grant(self, account: Account, run: str, rate: float, planned: int) -> None:
        """Add a grant for this run to the account, unless it has one.

        A grant for other steps or another sample rate is given up. The run gets an equal share of what is left: its
        noise would keep the budget if every run that has no grant yet asked for the same.
        """
        for grant in account:
            if grant.run == run:
                if (grant.sample_rate, grant.planned) == (rate, planned):
                    return
                grant.run = None
        granted = {grant.run for grant in account}
        runs_left = len([name for name in self._runs if name not in granted])
        earlier = [grant.at_most for grant in account]
        if earlier:
            usual_noise = least_noise(rate, planned * len(self._runs), self._privacy)
            if not self._is_within_budget(
                [*earlier, Charge(MOST_EXTRA_NOISE * usual_noise, rate, planned * runs_left)]
            ):
                raise self._too_little_left(earlier)
        noise = least_noise(rate, planned * runs_left, self._privacy, earlier)
        account.append(Grant(run, noise, rate, planned))

    def _is_within_budget(self, charges: list[Charge]) -> bool:
        return epsilon_of(charges, self._privacy) <= self._privacy.epsilon

    def _too_little_left(self, earlier: list[Charge]) -> InputError:
        assert self._folder
        remedy = "Go on with the earlier one by --resume"
        if self._resumes:
            remedy = "A private run cannot be given more steps or further runs, so put the experiment back as it was"
        return InputError(
            f"the privacy budget is spent: earlier runs on these rows have taken ε = "
            f"{epsilon_of(earlier, self._privacy):.3g} of {self._privacy.epsilon:g}, by {self._folder / LEDGER}. "
            f"{remedy}, or agree on a larger privacy.epsilon for all attempts together, and use --overwrite"
        )
