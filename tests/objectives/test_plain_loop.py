"""Models built at random, each held to a loop that has nothing of thinwire in it."""

import random as draws

import pytest
import torch
from objectives.parts import CLASSES, FRONTS, LAYERS, LOSSES, TOKENS, WIDTH
from support import make_instance
from torch import nn
from torch.nn.utils import parameters_to_vector

import thinwire as tw
from thinwire.kernels import random
from thinwire.objectives.fractional import Caputo

SIZES = (9, 40, 23, 12)
ALONE = [(None, [name], "plain") for name in LAYERS] + [(name, [], "plain") for name in FRONTS]
ALONE += [(None, ["relu"], name) for name in LOSSES]


def mixed(seed):
    draw = draws.Random(seed)
    return draw.choice([None] * 7 + list(FRONTS)), draw.sample(list(LAYERS), 3), draw.choice(list(LOSSES))


RECIPES = ALONE + [mixed(seed) for seed in range(120)]


def build(front, layers, loss):
    """Built anew for each use, so that no copying is shared with the code under test."""
    torch.manual_seed(0)
    first = FRONTS[front]() if front else nn.Linear(WIDTH, WIDTH)
    model = nn.Sequential(first, *(LAYERS[name]() for name in layers), nn.Linear(WIDTH, CLASSES)).double()
    return model, LOSSES[loss](model)


def shards_for(front, sizes=SIZES):
    torch.manual_seed(1)
    inputs = [torch.randint(TOKENS, (n, 3)) if front else torch.randn(n, WIDTH, dtype=torch.float64) for n in sizes]
    return [(x, torch.randint(CLASSES, (len(x),)).sort().values) for x in inputs]


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def plain_gradient(model, loss, point, inputs, targets, key=0):
    for parameter, values in zip(trained(model), point.split([p.numel() for p in trained(model)]), strict=True):
        parameter.data.copy_(values.view_as(parameter))
    model.zero_grad()
    torch.manual_seed(key)
    value = loss(model(inputs.clone()), targets)
    value.backward()
    slopes = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in trained(model)]
    return value.item(), torch.cat([slope.flatten() for slope in slopes])


def name_of(recipe):
    return ", ".join(filter(None, [recipe[0], *recipe[1], recipe[2]]))


@pytest.mark.parametrize("recipe", RECIPES, ids=name_of)
def test_each_agent_gets_a_plain_loops_gradients_and_buffers(recipe, caplog):
    shards = shards_for(recipe[0])
    instance = make_instance(tw.Problem(*build(*recipe), shards))
    objective, agents = instance.objective, [build(*recipe) for _ in shards]
    for t, size in enumerate((8, "full", 8), 1):
        x = instance.start() + 0.2 * torch.randn(len(shards), objective.size, dtype=torch.float64)
        given, rows, keys = x.clone(), objective.draw(t, size), objective.keys(t, random.DROPOUT).tolist()
        gradients = objective.gradient(given, t, size)
        assert torch.equal(given, x)
        for i, ((model, loss), shard) in enumerate(zip(agents, shards, strict=True)):
            batch = shard if rows is None else [part[rows[i]] for part in shard]
            torch.testing.assert_close(gradients[i], plain_gradient(model, loss, x[i], *batch, keys[i])[1])
            buffers = objective.buffers.views(objective.statistics[i])
            torch.testing.assert_close(buffers, {n: b.double() for n, b in model.named_buffers()})
    assert caplog.text.count("runs in a loop") == len(caplog.records) <= 1


@pytest.mark.parametrize("recipe", RECIPES, ids=name_of)
def test_a_shard_in_chunks_has_pytorchs_loss_and_gradient(recipe, monkeypatch):
    monkeypatch.setattr("thinwire.objectives.chunking.CHUNK_BYTES", 1)
    (shard,) = shards_for(recipe[0], [30])
    instance = make_instance(tw.Problem(*build(*recipe), [shard]))
    x, objective = instance.start()[0], instance.objective
    scores = objective.scores(x, objective.statistics, gradient=True)
    model, loss = build(*recipe)
    value, gradient = plain_gradient(model.eval(), loss, x, *shard)
    assert scores.sums["loss"] / 30 == pytest.approx(value)
    torch.testing.assert_close(scores.gradient, gradient)
    if "dropout" not in recipe[1]:  # whose masks are drawn chunk by chunk
        torch.testing.assert_close(objective.gradient(x, 1, "full")[0], plain_gradient(*build(*recipe), x, *shard)[1])


@pytest.mark.parametrize("recipe", [recipe for recipe in ALONE if recipe[1] != ["dropout"]], ids=name_of)
def test_one_agent_ends_at_the_model_of_pytorchs_sgd(recipe):
    ((inputs, targets),) = shards = shards_for(recipe[0], [20])
    given, loss = build(*recipe)
    ours = tw.run(tw.Problem(given, loss, shards), tw.DSGD(lr=0.3, batch_size="full"), "ring", steps=4).model
    torch.testing.assert_close(given.state_dict(), build(*recipe)[0].state_dict(), rtol=0, atol=0)
    optimizer = torch.optim.SGD(given.parameters(), 0.3)
    for _ in range(4):
        optimizer.zero_grad()
        loss(given(inputs), targets).backward()
        optimizer.step()
    torch.testing.assert_close(parameters_to_vector(ours.parameters()), parameters_to_vector(given.parameters()))
    torch.testing.assert_close(ours(inputs), given.eval()(inputs))


@pytest.mark.parametrize(
    "recipe", [r for r in ALONE if r[0] or r[1][0].split()[-1] in ("checkpoint", "hook")], ids=name_of
)
def test_fractional_gradients_rest_on_the_same_gradients(recipe):
    shards, rule = shards_for(recipe[0], [9, 9]), Caputo(0.5, -0.5, nodes=2)
    instance = make_instance(tw.Problem(*build(*recipe), shards))
    x, wanted = instance.start()[0], [0, 1, 50 % instance.objective.size, instance.objective.size - 25]
    found = instance.objective.fractional_gradient(x, 1, rule, torch.tensor([wanted] * 2).numpy())
    for row, shard in zip(found, shards, strict=True):
        slope = plain_gradient(*build(*recipe), x, *shard)[1]
        for j in wanted:
            moved = [x + node * rule.mu * slope[j] * torch.eye(len(x))[j].double() for node in rule.quadrature[0]]
            slopes = [plain_gradient(*build(*recipe), point, *shard)[1][j].item() for point in moved]
            assert row[j].item() == pytest.approx(rule.quadrature[1] @ slopes, abs=1e-10)
