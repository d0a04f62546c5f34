"""A run that has blown up is diverged, and one that only looks odd is not."""

import pytest
import torch
import torch.nn.functional as F
from support import write_experiment
from torch import nn

import thinwire as tw
from thinwire.metrics.divergence import explosion


def fitting(*targets, loss=F.mse_loss):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    return tw.Problem(model, loss, [(torch.ones(2, 1), torch.tensor(target).expand(2)[:, None]) for target in targets])


@pytest.mark.parametrize(
    ("target", "settings"), [(3.0, {}), (3.0, {"mean_model": False}), (3.0, {"eval_every": 60}), (3e-6, {})]
)
def test_an_exploded_loss_leaves_no_model(target, settings):
    result = tw.run(fitting(target, target), tw.DSGD(lr=1.1), "ring", steps=60, **settings)
    assert result.status == "diverged"
    with pytest.raises(tw.RunError, match=r"the loss grew from 9\S* to \S+ by step 60\. Lower lr"):
        _ = result.model


def test_the_verdict_is_the_same_after_resuming(tmp_path, no_report):
    statuses = [
        tw.run(fitting(3.0, 3.0), tw.DSGD(lr=1.1), "ring", steps=steps, eval_every=5, out=tmp_path, resume=True).status
        for steps in (10, 15, 15)  # the loss grows 38-fold, and then only 6-fold
    ]
    assert statuses == ["finished", "diverged", "diverged"]


class Repelling(tw.DSGD):
    def step(self, s, t, objective, network):
        s.x += 0.2 * (s.x - network.mix(s.x)) - objective.gradient(s.x, t)


def test_an_exploded_gap_counts_though_the_loss_is_bounded():
    problem = fitting(1.0, -1.0, loss=lambda outputs, targets: torch.sigmoid(-outputs * targets).mean())
    with pytest.raises(tw.RunError, match="the consensus gap grew to"):
        _ = tw.run(problem, Repelling(lr=1.0), "ring", steps=80).model


@pytest.mark.parametrize(
    ("problem", "lr"),
    [
        (fitting(3.0, 3.0), tw.Schedule(value=1.1, decay_at=[40], decay=0.4)),
        (fitting(1e6, -1e6), 0.1),
        (fitting(3.0, 3.0, loss=lambda outputs, targets: F.mse_loss(outputs, targets) - 9), 0.1),
        (fitting(0.0, 0.0), 0.1),
    ],
    ids=["a spike that passes", "sites far apart", "a loss from zero down", "nothing to learn"],
)
def test_sound_runs_finish(problem, lr):
    assert tw.run(problem, tw.DSGD(lr=lr), "ring", steps=60).status == "finished"


@pytest.mark.parametrize(
    ("losses", "gaps", "mean_norm", "exploded"),
    [
        ([1e-30, 1e-3, 2e-3, 3e-3, 4e-3], [0] * 5, 1, False),
        ([0, 0, 0, 1e-9, 1e-3], [0] * 5, 1, False),
        ([1e-12, 0.5], [0, 0], 1, False),
        ([-500, -900, 400], [0] * 3, 1, False),
        ([-5, 1e3], [0, 0], 1, True),
        ([0, 1e9, 1e9], [0] * 3, 1, True),
        ([1] * 3, [0, 1e-15, 1e-3], 0, False),
        ([1] * 2, [0, 1e5], 1e6, False),
        ([1] * 2, [0, 1e5], 1, True),
    ],
)
def test_the_rule(losses, gaps, mean_norm, exploded):
    rows = [{"step": t, "loss": loss, "consensus_gap": gaps[t]} for t, loss in enumerate(losses)]
    assert bool(explosion(rows, 4, lambda: mean_norm)) == exploded


def test_tuning_does_not_choose_an_exploded_trial(cli, tmp_path):
    path = write_experiment(tmp_path, model={"l2": 1.0}, method=[{"name": "dsgd", "lr": 2.3}])
    status, _, errors = cli("tune", path, "--out", tmp_path / "out", "--trials", 1)
    assert (status, "diverged at step 20" in errors, (tmp_path / "out" / "tuned.toml").exists()) == (1, True, False)
