"""An audit from outside: can someone who sees the model tell whether a planted row was there, better than ε allows?

Each weight of a wide linear model is one trial. Half of them have a planted row with that one feature, and no other row
touches them. The attacker guesses by a threshold, and Clopper and Pearson's bounds turn its hits into an ε that the
truth exceeds with 99.9% confidence.
"""

import math

import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.stats import beta

import thinwire as tw
from thinwire.privacy import objective
from thinwire.privacy.clipping.selector import ClipperSelector
from thinwire.privacy.draws import repeatable_key

pytestmark = pytest.mark.usefixtures("seeded_secrets")

EPSILON = 2.0
DELTA = 1e-6
PLANTED = 200_000
FALSE_ALARMS = (1e-1, 1e-2, 1e-3, 3e-4)
"""The attacker sets a threshold for each of these rates, on a run that it makes itself."""
RISK = 0.001 / (4 * len(FALSE_ALARMS))
DSGD = tw.DSGD(lr=1e-9, batch_size=PLANTED // 2)


def weights(method, planted_value):
    places = np.arange(PLANTED)
    inputs = csr_array((np.full(PLANTED, planted_value), (places, places)), shape=(PLANTED, 2 * PLANTED))
    problem = tw.Problem("logistic", None, [(inputs, np.ones(PLANTED, int))])
    privacy = tw.Privacy(epsilon=EPSILON, delta=DELTA)
    return tw.run(problem, method, "ring", steps=6, eval_every=6, privacy=privacy, dtype="float64").points[0].numpy()


def shown_epsilon(scores, thresholds):
    shown = 0.0
    for threshold in thresholds:
        hits = int((scores[:PLANTED] > threshold).sum())
        false_alarms = int((scores[PLANTED:] > threshold).sum())
        least_hit_rate = beta.ppf(RISK, hits, PLANTED - hits + 1) if hits else 0.0
        most_false_rate = beta.ppf(1 - RISK, false_alarms + 1, PLANTED - false_alarms)
        shown = max(shown, math.log(max(least_hit_rate - DELTA, 1e-12) / most_false_rate))
    return shown


def audit(method):
    """The attacker has the seed, so it also tries to take the noise away, by the same run on blank rows."""
    seen = weights(method, 50.0)
    redrawn = weights(method, 0.0)
    thresholds = np.quantile(redrawn, [1 - rate for rate in FALSE_ALARMS])
    return max(shown_epsilon(seen, thresholds), shown_epsilon(seen - redrawn, [0.0, *thresholds]))


@pytest.mark.parametrize("method", [DSGD, tw.GTHSGD(lr=1e-9, beta=0.9, batch_size="full")], ids=lambda each: each.name)
def test_an_audit_shows_some_of_the_stated_epsilon_and_no_more(method):
    assert 0.4 * EPSILON < audit(method) <= EPSILON


def test_the_audit_catches_rows_that_are_not_clipped(monkeypatch):
    add = ClipperSelector.add_clipped_gradients

    def without_clipping(self, query, samples, total):
        add(self, query._replace(clip=1e30), samples, total)

    monkeypatch.setattr(ClipperSelector, "add_clipped_gradients", without_clipping)
    assert audit(DSGD) > EPSILON


def test_the_audit_catches_half_the_noise(monkeypatch):
    normal = objective.normal
    monkeypatch.setattr(objective, "normal", lambda draws, deviations, count: normal(draws, deviations / 2, count))
    assert audit(DSGD) > EPSILON


def test_the_audit_catches_noise_from_the_shared_seed(monkeypatch):
    def from_seed(self, place):
        return repeatable_key(0, place, self.allowance.grants[place].used)

    monkeypatch.setattr(objective.PrivateObjective, "_key", from_seed)
    assert audit(DSGD) > EPSILON
