"""What queries cost in ε, and the least noise that keeps them within a budget. Opacus does the sums."""

import logging
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

import scipy  # which loads each of its packages only when that is used

from thinwire.errors import InputError
from thinwire.privacy.settings import Privacy

LARGEST_TIGHT_EPSILON = 100
"""Beyond this the PRV accountant needs too fine a grid, and the looser bound by Rényi divergences has to do."""
QUICK_ORDERS = [2, 3, 4, 6, 8, 16, 32, 64]
"""Whole Rényi orders cost next to nothing, and are enough to tell whether ε is that large."""
SMALLEST_TIGHT_DELTA = 1e-10
"""Below this the round-off of the PRV accountant's transforms could matter, and the looser bound has to do."""
SMALLEST_EPSILON = 1e-12
LEAST_NOISE = 1e-3
MOST_NOISE = 1e6
NOISE_DIGITS = 4


class Charge(NamedTuple):
    """Some queries of one agent that are all alike."""

    noise_multiplier: float
    sample_rate: float
    queries: int


def epsilon_of(charges: Iterable[Charge], privacy: Privacy) -> float:
    """Return an upper bound on the ε of all these queries together, at the δ of `privacy`."""
    return _epsilon(_merged(charges), privacy.delta, _precision(privacy))


def least_noise(sample_rate: float, queries: int, privacy: Privacy, earlier: Iterable[Charge] = ()) -> float:
    """Return the least noise multiplier at which these queries and the `earlier` ones stay within the budget."""
    return _least_noise(sample_rate, queries, privacy, _merged(earlier))


@lru_cache(maxsize=4096)
def _least_noise(sample_rate: float, queries: int, privacy: Privacy, earlier: tuple[Charge, ...]) -> float:
    def epsilon_at(noise: float) -> float:
        return epsilon_of([*earlier, Charge(noise, sample_rate, queries)], privacy)

    def spare(noise: float) -> float:
        """Return the share of ε to spare. It is nearly linear in the noise, so that its root takes few steps."""
        return privacy.epsilon / max(epsilon_at(noise), SMALLEST_EPSILON) - 1

    too_little, enough = _bracket(spare, first_guess=max(1.0, sample_rate * math.sqrt(queries)))
    if too_little < LEAST_NOISE:
        return _round_up(enough)
    noise = _round_up(scipy.optimize.brentq(spare, too_little, enough, rtol=10**-NOISE_DIGITS))
    while epsilon_at(noise) > privacy.epsilon:  # the root may have been on the wrong side
        noise = _round_up(noise * (1 + 10**-NOISE_DIGITS))
    return noise


def _bracket(spare: Callable[[float], float], first_guess: float) -> tuple[float, float]:
    """Return two noises, a factor of two apart, between which the least lies. The search stops at `LEAST_NOISE`."""
    enough = first_guess
    while spare(enough) < 0:
        enough *= 2
        if enough > MOST_NOISE:
            raise InputError("no noise can be shown to keep within so small a budget. Raise privacy.epsilon or delta")
    while enough / 2 >= LEAST_NOISE and spare(enough / 2) >= 0:
        enough /= 2
    return enough / 2, enough


def _round_up(noise: float) -> float:
    decimals = NOISE_DIGITS - 1 - math.floor(math.log10(noise))
    return round(math.ceil(noise * 10**decimals) / 10**decimals, decimals)


def _merged(charges: Iterable[Charge]) -> tuple[Charge, ...]:
    """Join the charges that are alike, as each kind costs the accountant a transform."""
    counts = Counter[tuple[float, float]]()
    for noise, sample_rate, queries in charges:
        counts[noise, sample_rate] += queries
    return tuple(Charge(*kind, queries) for kind, queries in sorted(counts.items()) if queries)


def _precision(privacy: Privacy) -> float:
    """Return the error in ε that the accountant may make. It adds that to its result, so a small budget needs less."""
    return min(max(privacy.epsilon / 100, 0.001), 0.01)


def _import_accountants() -> ModuleType:
    """Import Opacus, which would give the root logger a handler if it had none, and so show every warning twice."""
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        return import_module("opacus.accountants")
    finally:
        logging.root.removeHandler(placeholder)


@lru_cache(maxsize=4096)
def _epsilon(charges: tuple[Charge, ...], delta: float, precision: float) -> float:
    if not charges:
        return 0.0
    accountants = _import_accountants()
    loose = accountants.RDPAccountant()
    loose.history = list(charges)
    tight = accountants.PRVAccountant()
    tight.history = list(charges)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of Rényi orders that could be better, and of log 0 for a full batch
        is_small = loose.get_epsilon(delta, alphas=QUICK_ORDERS) <= LARGEST_TIGHT_EPSILON
        if is_small and delta >= SMALLEST_TIGHT_DELTA:
            with suppress(ValueError, RuntimeError):  # it declines a grid on which it would be inexact
                return max(float(tight.get_epsilon(delta, eps_error=precision)), 0.0)
        return max(float(loose.get_epsilon(delta)), 0.0)
