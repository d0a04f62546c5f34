"""What a site reports is of its own rows, whatever their share of all."""

import pytest
import torch
from sites.setting import linear, results, shard, write_sites
from torch.nn.functional import mse_loss

import thinwire as tw

SHARDS = {"large": shard(0, rows=90), "small": shard(1, rows=10)}
L2 = 0.3
NONCONVEX = 0.2


def loss_and_slope(weight, name):
    weight = weight.detach().requires_grad_()
    inputs, targets = SHARDS[name]
    penalty = L2 / 2 * weight.square() + NONCONVEX * weight.square() / (1 + weight.square())
    loss = mse_loss(inputs @ weight.view(4, 1), targets) + penalty.sum()
    loss.backward()
    return loss.item(), weight.grad.norm().item()


@pytest.mark.parametrize("method", [tw.DSGD(lr=0.05), tw.EF21(lr=0.05, compressor="top-k:2")])
def test_weighting_by_size_scales_the_steps_and_not_a_sites_metrics(world, tmp_path, method):
    method = method.model_copy(update={"batch_size": "full"})

    def train(shards, graph):
        problem = tw.Problem(linear(), mse_loss, shards, l2=L2, nonconvex=NONCONVEX, weighting="size")
        return tw.run(problem, method, graph, steps=6, eval_every=3)

    path = write_sites(tmp_path, {"large": [], "small": ["large"]})
    processes = [world.start(name, lambda name=name: train([SHARDS[name]], tw.Site(path, name))) for name in SHARDS]
    world.run()
    simulated = train(list(SHARDS.values()), "path")
    for name, result in zip(SHARDS, results(*processes), strict=True):
        torch.testing.assert_close(result.model.weight, simulated.model.weight)
        assert result.metrics[0]["local_loss"] == pytest.approx(loss_and_slope(linear().weight, name)[0])
        last = result.metrics[-1]
        assert (last["loss"], last["grad_norm"]) == pytest.approx(loss_and_slope(result.model.weight, name))
    large, small = (loss_and_slope(simulated.model.weight, name)[0] for name in SHARDS)
    assert simulated.metrics[-1]["loss"] == pytest.approx(0.9 * large + 0.1 * small)
