"""What queries cost in ε, and the least noise that keeps them within a budget. Opacus does the sums."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from scipy.optimize import brentq

from thinwire.errors import InputError
from thinwire.privacy.settings import Privacy

LARGEST_TIGHT_EPSILON = 100
"""Beyond this the PRV accountant needs too fine a grid, and the looser bound by Rényi divergences has to do."""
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
    def overspending(noise: float) -> float:
        return epsilon_of([*earlier, Charge(noise, sample_rate, queries)], privacy) - privacy.epsilon

    if overspending(LEAST_NOISE) <= 0:
        return LEAST_NOISE
    too_little, enough = _bracket(overspending, first_guess=max(1.0, sample_rate * math.sqrt(queries)))
    noise = _round_up(brentq(overspending, too_little, enough, rtol=10**-NOISE_DIGITS))
    while overspending(noise) > 0:  # the root may have been on the wrong side
        noise = _round_up(noise * (1 + 10**-NOISE_DIGITS))
    return noise


def _bracket(overspending: Callable[[float], float], first_guess: float) -> tuple[float, float]:
    """Return a noise that is too little, and twice that, which is enough."""
    enough = first_guess
    while overspending(enough) > 0:
        enough *= 2
        if enough > MOST_NOISE:
            raise InputError("privacy.epsilon is so small that no noise can be shown to keep within it. Raise it")
    while overspending(enough / 2) <= 0:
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


@lru_cache(maxsize=4096)
def _epsilon(charges: tuple[Charge, ...], delta: float, precision: float) -> float:
    from opacus.accountants import PRVAccountant, RDPAccountant

    if not charges:
        return 0.0
    loose = RDPAccountant()
    loose.history = list(charges)
    tight = PRVAccountant()
    tight.history = list(charges)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of Rényi orders that could be better, and of log 0 for a full batch
        bound = float(loose.get_epsilon(delta))
        if bound <= LARGEST_TIGHT_EPSILON:
            with suppress(ValueError, RuntimeError):  # it declines a δ that round-off would swamp
                bound = min(bound, float(tight.get_epsilon(delta, eps_error=precision)))
    return max(bound, 0.0)
