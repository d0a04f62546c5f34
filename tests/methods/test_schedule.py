"""Schedules, and the draws and batches that a method takes for itself."""

import math

import pytest
import torch
from scipy import stats
from support import ROOT, make_instance, start_run, timeless

import thinwire as tw
from thinwire.testing import check_processes


def test_a_cosine_is_pytorchs():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    theirs = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40, eta_min=0.03)
    ours = tw.Schedule(value=0.3, warmup=10, cosine_until=50, cosine_to=0.1)
    for t in range(10, 51):
        assert ours(t) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()
    assert (ours(5), ours(500)) == pytest.approx((0.15, 0.03))


def test_a_power_starts_where_the_warmup_ends():
    assert [tw.Schedule(value=2.0, decay_power=0.5)(t) for t in (0, 1, 4, 9)] == pytest.approx([2, 2, 1, 2 / 3])
    warm = tw.Schedule(value=2.0, warmup=10, decay_power=1, decay_at=[40])
    assert [warm(t) for t in (5, 10, 20, 40)] == pytest.approx([1, 2, 1, 0.05])


@pytest.mark.parametrize(
    "keys", [{"cosine_until": 5, "warmup": 5}, {"cosine_until": 0}, {"cosine_to": 0.1}, {"decay_power": -1}]
)
def test_a_schedule_without_meaning_is_refused(keys):
    with pytest.raises(tw.InputError, match=next(iter(keys))):
        tw.DSGD(lr={"value": 0.1, **keys})


@pytest.mark.parametrize("keys", [{"decay_power": 0.5}, {"cosine_until": 9, "cosine_to": 0.5}, {"warmup": 3}])
def test_a_schedule_is_saved_whole_and_without_newer_keys_that_it_does_not_use(keys):
    method = tw.DSGD(lr={"value": 0.1, **keys})
    saved = method.model_dump(mode="json")["lr"]
    assert saved == {"value": 0.1, "warmup": 0, "decay_at": [], "decay": 0.1} | keys
    assert tw.DSGD(lr=saved) == method


class Noisy(tw.Method):
    """Three fresh batches a step, with noise that differs by agent."""

    lr: tw.Schedule = 0.01

    def init(self, x, objective, network):
        return tw.State(x=x)

    def step(self, s, t, objective, network):
        for h in range(3):
            s.x -= self.lr(t) * (objective.gradient(s.x, (t - 1) * 3 + h + 1) + network.normal(s.x.shape[1]))
        s.x = network.mix(s.x + 1e-3 * network.uniform(1) * s.x.new_tensor(network.local)[:, None])


def problem():
    rows = torch.randn(3, 30, 2, generator=torch.Generator().manual_seed(0))
    return tw.Problem("logistic", None, [(x, (x[:, 0] > 0).long()) for x in rows])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_draws_have_their_distribution_and_differ_by_agent_call_step_and_seed(dtype):
    rows = []
    for seed in (0, 1):
        network = make_instance(problem(), dtype=dtype, seed=seed).network()
        for step in (1, 2):
            network.begin(step)
            rows += [*network.uniform(5000), *torch.special.ndtr(network.normal(5000)), *network.uniform(5000)]
    assert {row.dtype for row in rows} == {dtype}
    assert min(stats.kstest(row, "uniform").pvalue for row in rows) > 1e-4
    assert torch.corrcoef(torch.stack(rows)).fill_diagonal_(0).abs().max() < 5 / math.sqrt(5000)


def test_draws_survive_a_resume(tmp_path, no_report):
    tw.run(problem(), Noisy(), "ring", steps=4, eval_every=4, out=tmp_path)
    resumed = tw.run(problem(), Noisy(), "ring", steps=8, eval_every=4, out=tmp_path, resume=True)
    assert timeless(resumed.metrics) == timeless(tw.run(problem(), Noisy(), "ring", steps=8, eval_every=4).metrics)


@pytest.mark.slow
def test_draws_survive_another_number_of_processes(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))  # the processes import this file
    check_processes(Noisy())


def test_numbered_batches_are_those_of_so_many_steps():
    class Thrice(tw.DSGD):
        def step(self, s, t, objective, network):
            for h in range(3):
                super().step(s, (t - 1) * 3 + h + 1, objective, network)

    runs = [
        start_run(kind(lr=0.1, steps=steps), make_instance(problem())) for kind, steps in ((tw.DSGD, 6), (Thrice, 2))
    ]
    for run in runs:
        while not run.is_over:
            run.advance()
    assert torch.equal(runs[0].x, runs[1].x)
    assert runs[0].objective.samples == runs[1].objective.samples


@pytest.mark.parametrize(("method", "warnings"), [(Noisy(), 1), (tw.DoCoM(lr=0.1), 0), (tw.CEDAS(lr=0.1), 0)])
def test_an_optimizer_says_once_that_it_has_one_batch_a_step(caplog, method, warnings):
    model = torch.nn.Linear(2, 1)
    optimizer = tw.Optimizer(model, method, tw.ring(1))
    for _ in range(2):
        optimizer.step(lambda: model(torch.ones(2)).sum().backward())
    assert caplog.text.count("several batches") == warnings
