"""The accountant, the draws, and the noise as someone sees it who has only the results."""

import math

import numpy as np
import pytest
import torch
from privacy.parts import blobs, gaussian_epsilon, inputs_as_gradients, spent
from scipy.stats import kstest

import thinwire as tw
from thinwire import kernels
from thinwire.kernels.normal import fill_normal
from thinwire.privacy.accounting import Charge, epsilon_of, least_noise
from thinwire.privacy.draws import Draws, normal, repeatable_key

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.mark.parametrize(("noise", "steps", "epsilon"), [(1.3, 3750, 0.84), (1.1, 15000, 2.31), (0.7, 11250, 5.44)])
def test_the_accountant_agrees_with_published_ones(noise, steps, epsilon):
    assert epsilon_of([Charge(noise, 0.004, steps)], tw.Privacy(epsilon=10)) == pytest.approx(epsilon, abs=0.01)


@pytest.mark.parametrize("epsilon", [0.05, 1, 3, 30])
def test_the_noise_is_the_least_that_keeps_the_budget(epsilon):
    noise = least_noise(1.0, 40, tw.Privacy(epsilon=epsilon, delta=1e-4))
    assert 0.97 * epsilon < gaussian_epsilon(math.sqrt(40) / noise, 1e-4) <= epsilon


def test_earlier_queries_with_other_noise_count():
    noise = least_noise(1.0, 10, tw.Privacy(epsilon=2), earlier=[Charge(9.0, 1.0, 7)])
    assert 1.98 < gaussian_epsilon(math.sqrt(10 / noise**2 + 7 / 81), 1e-5) <= 2


@pytest.mark.parametrize("privacy", [tw.Privacy(epsilon=1e5), tw.Privacy(epsilon=1, delta=1e-15)])
def test_extreme_budgets_get_a_bound_too(privacy):
    noise = least_noise(0.1, 100, privacy)
    assert 0.9 * privacy.epsilon < epsilon_of([Charge(noise, 0.1, 100)], privacy) <= privacy.epsilon


def test_a_budget_too_small_to_account_for_is_refused():
    with pytest.raises(tw.InputError, match=r"so small a budget\. Raise privacy\.epsilon"):
        least_noise(1.0, 2, tw.Privacy(epsilon=1e-4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_noise_is_normal_and_independent(dtype):
    draws = [Draws(repeatable_key(0, agent, 0)) for agent in range(2)]
    deviations = torch.tensor([0.5, 3.0], dtype=dtype)
    noise = (normal(draws, deviations, 400_001) / deviations[:, None]).double().numpy()
    assert all(kstest(row, "norm").pvalue > 0.01 for row in noise)
    assert abs(np.corrcoef(noise)[0, 1]) < 0.005
    for powers in (noise[0], noise[0] ** 2 - 1):  # at every distance, so also between the two halves of a pair
        correlations = np.fft.irfft(np.abs(np.fft.rfft(powers)) ** 2)
        assert np.abs(correlations[1:]).max() < 0.01 * correlations[0]


def test_the_compiled_normal_numbers_equal_the_plain_ones_out_to_the_tails(monkeypatch):
    generator = np.random.default_rng(0)
    radius_bits = generator.integers(-(2**63), 2**63, (2, 50_000)) >> generator.integers(64, size=(2, 50_000))
    radius_bits[0, :3] = 0, -(2**63), 2**63 - 1
    angle_bits = generator.integers(-(2**31), 2**31, (2, 50_000), np.int32)
    angle_bits[0, 0] = 0
    compiled, plain = torch.empty(2, 2, 99_999)
    fill_normal(compiled, radius_bits, angle_bits, torch.tensor([1.0, 2.0]))
    monkeypatch.setattr(kernels, "is_compiled", lambda tensor: False)
    fill_normal(plain, radius_bits, angle_bits, torch.tensor([1.0, 2.0]))
    torch.testing.assert_close(compiled, plain, rtol=0, atol=2e-5)
    assert compiled[0, 0] > 9


def test_each_row_is_sampled_by_itself():
    samples = [Draws(repeatable_key(0, 0, query)).sample(200, 0.1) for query in range(3000)]
    sizes = [len(sample) for sample in samples]
    assert np.mean(sizes) == pytest.approx(20, abs=0.3)
    assert np.var(sizes) == pytest.approx(18, rel=0.1)
    assert np.abs(np.bincount(np.concatenate(samples)) - 300).max() < 70


@pytest.mark.usefixtures("seeded_secrets")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_noise_measured_from_outside_gives_the_stated_epsilon(dtype):
    rows, steps, clip = 20, 16, 0.25
    data = torch.zeros(rows, 100_000, dtype=dtype)
    data[:, :50_000] = 1.0
    privacy = tw.Privacy(epsilon=2, clip=clip)
    result = tw.run(inputs_as_gradients([data]), tw.DSGD(lr=1, batch_size="full"), "ring", steps=steps, privacy=privacy)
    sums = -rows * result.points[0].double()
    assert sums[:50_000].mean() == pytest.approx(steps * rows * clip / math.sqrt(50_000), rel=0.3)
    measured = gaussian_epsilon(steps * clip / sums[50_000:].std().item(), 1e-5)
    ((stated,),) = spent(result.summary)
    assert measured == pytest.approx(stated["epsilon"], abs=0.035)
    assert (stated["queries"], stated["sample_rate"], stated["delta"]) == (steps, 1.0, 1e-5)
    assert stated["epsilon"] <= 2


@pytest.mark.usefixtures("seeded_secrets")
def test_a_sample_is_divided_by_its_expected_size_and_has_the_stated_noise():
    data = torch.zeros(400, 20_000, dtype=torch.float64)
    data[:, 0] = 0.5
    privacy = tw.Privacy(epsilon=8)
    result = tw.run(inputs_as_gradients([data]), tw.DSGD(lr=1, batch_size=40), "ring", steps=100, privacy=privacy)
    ((stated,),) = spent(result.summary)
    assert stated["sample_rate"] == 0.1
    assert result.points[0, 0] == pytest.approx(-50, rel=0.05)
    assert result.points[0, 1:].std() == pytest.approx(10 * stated["noise_multiplier"] / 40, rel=0.02)
    assert result.metrics[-1]["samples_per_agent"] == 4000  # and not the samples' true sizes


@pytest.mark.usefixtures("seeded_secrets")
def test_variance_reduction_takes_one_query_whose_noise_shrinks_with_beta():
    class Carrying(tw.Method):
        def init(self, x, objective, network):
            return tw.State(x=x)

        def step(self, s, t, objective, network):
            s.x = objective.carry_from(s.x, t)(torch.ones_like(s.x), to=s.x, beta=0.25)

    problem = inputs_as_gradients([torch.zeros(10, 50_000, dtype=torch.float64)])
    result = tw.run(problem, Carrying(batch_size="full"), "ring", steps=1, privacy=tw.Privacy(epsilon=1, clip=2.0))
    ((stated,),) = spent(result.summary)
    assert stated["queries"] == 1
    assert result.points.mean() == pytest.approx(0.75, abs=0.005)
    assert result.points.std() == pytest.approx(0.25 * stated["noise_multiplier"] * 2 / 10, rel=0.02)


def test_only_a_repeatable_run_repeats_and_it_says_that_it_is_not_private():
    def run(repeatable):
        return tw.run(blobs(), tw.DSGD(lr=0.1), "ring", steps=3, privacy=tw.Privacy(epsilon=1, repeatable=repeatable))

    assert not torch.equal(run(False).points, run(False).points)
    first, second = run(True), run(True)
    assert torch.equal(first.points, second.points)
    assert [entry["is_private"] for entry in spent(first.summary)[0]] == [False] * 3
