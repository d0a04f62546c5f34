"""The 95% intervals of accuracy and AUC."""

import numpy as np
import pytest
from scipy.stats import binomtest, norm

from thinwire.metrics.intervals import accuracy_interval, auc_interval


@pytest.mark.parametrize(("right", "rows"), [(0, 5), (16, 16), (41, 50), (205, 254), (1, 1)])
def test_the_accuracys_interval_is_wilsons(right, rows):
    expected = binomtest(right, rows).proportion_ci(method="wilson")
    assert accuracy_interval(right / rows, rows) == pytest.approx(list(expected), abs=1e-9)


@pytest.mark.parametrize(("negatives", "positives"), [(1, 15), (10, 10), (15, 60), (120, 134)])
@pytest.mark.parametrize("auc", [0.5, 0.75, 0.95])
def test_the_aucs_interval_holds_the_truth_about_as_often_as_it_says(negatives, positives, auc):
    draws = np.random.default_rng(0)
    shift = norm.ppf(auc) * 2**0.5
    held = []
    for _ in range(400):
        in_order = draws.normal(shift, size=positives)[:, None] > draws.normal(size=negatives)
        low, high = auc_interval(in_order.mean(), np.array([negatives, positives]))
        held.append(low <= auc <= high)
    assert np.mean(held) >= 0.92
    assert negatives == 1 or np.mean(held) <= 0.995


def test_a_perfect_auc_on_a_single_negative_claims_little():
    low, high = auc_interval(1.0, np.array([1, 15]))
    assert low < 0.6
    assert high == 1


def test_a_class_without_rows_does_not_count():
    assert auc_interval(0.8, np.array([20, 0, 30, 10])) == auc_interval(0.8, np.array([20, 30, 10]))
