"""The compiled loop for chains of layers, against autograd."""

import copy
import random
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from objectives.zoo import Custom
from support import make_instance
from torch import nn

import thinwire as tw

CLASSES = 5


def random_chain(draw):
    """A network and the shape of its rows."""
    shape = (draw.randint(1, 3), draw.randint(6, 12), draw.randint(6, 12))
    layers, images = [], torch.zeros(1, *shape)

    def activation():
        return draw.choice([nn.ReLU(), nn.ReLU(inplace=True), nn.Sigmoid(), nn.Tanh(), nn.Identity()])

    for _ in range(draw.randint(0, 4)):
        window = tuple(draw.choice([1, min(2, side), min(3, side), side]) for side in images.shape[2:])
        stride, has_bias = (draw.randint(1, 2), draw.randint(1, 3)), draw.random() < 0.7
        padding = draw.choice([0, 1, (2, 0), "same", "valid"])
        stride = 1 if padding == "same" else stride
        convolution = nn.Conv2d(images.shape[1], draw.randint(1, 14), window, stride, padding, bias=has_bias)
        pools = [pool(window, draw.choice([None, stride])) for pool in (nn.MaxPool2d, nn.AvgPool2d)]
        layer = draw.choice([convolution, convolution, *pools])
        layers += [layer, activation()] if layer is convolution else [layer]
        images = layer(images)
    layers.append(nn.Flatten())
    widths = [images.numel(), *(draw.randint(1, 40) for _ in range(draw.randint(0, 2)))]
    for before, after in pairwise(widths):
        layers += [nn.Linear(before, after, bias=draw.random() < 0.7), activation()]
    return nn.Sequential(*layers, nn.Linear(widths[-1], CLASSES)), shape


def objective_of(model, shape, loss=F.cross_entropy, dtype=torch.float64, labels=range(CLASSES)):
    # Few values, so that the entries of a pool's window tie.
    shards = [
        (torch.randint(-1, 2, (rows, *shape)).to(dtype), torch.tensor(labels)[torch.randint(len(labels), (rows,))])
        for rows in (30, 50, 70)
    ]
    instance = make_instance(tw.Problem(model.to(dtype), loss, shards, l2=0.01, weighting="size"), dtype=dtype)
    return instance.objective, instance.start(), shards


def path_after_checking(model, shape, batch_size=7, loss=F.cross_entropy, **options):
    objective, x, shards = objective_of(model, shape, loss, **options)
    x = x + 0.1 * torch.randn_like(x)
    found = objective.gradient(x, 1, batch_size)
    for i, rows in enumerate(objective.rows_at(1, batch_size)):
        own = copy.deepcopy(model)
        nn.utils.vector_to_parameters(x[i].clone(), own.parameters())
        value = objective.weights[i] * loss(own(shards[i][0][rows]), shards[i][1][rows])
        slopes = torch.autograd.grad(value, list(own.parameters()), materialize_grads=True)
        torch.testing.assert_close(found[i], torch.cat([slope.flatten() for slope in slopes]) + 0.01 * x[i])
    return objective.backends.backend_for(batch_size).name


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(60))
def test_a_random_chain_gives_autograds_gradient(seed):
    torch.manual_seed(seed)
    draw = random.Random(seed)
    model, shape = random_chain(draw)
    dtype, batch_size = torch.float32 if seed % 3 == 0 else torch.float64, draw.choice([1, 5, 16, 17, 40])
    assert path_after_checking(model, shape, batch_size, dtype=dtype) == "chain"


def module(forward):
    return Custom(forward, conv=nn.Conv2d(2, 2, 3), first=nn.Linear(8, 8), last=nn.Linear(8, CLASSES))


def pooled(pool):
    return lambda m, x: m.last(pool(m.conv(x)).flatten(1))


def hidden(layer):
    return lambda m, x: m.last(layer(m, F.max_pool2d(m.conv(x), 2).view(x.size(0), -1)))


def unused_result(m, h):
    torch.tanh(h)
    return h


def changed_in_place(m, h):
    F.relu(h := m.first(h), inplace=True)
    return h


def without_gradient(m, h):
    with torch.no_grad():
        return m.first(h)


CHAINS = {
    "functions": hidden(lambda m, h: F.tanh(m.first(F.relu(h)).sigmoid())),
    "a layer used twice": hidden(lambda m, h: m.first(m.first(h).relu())),
    "an unused layer": hidden(lambda m, h: h),
    "in place": hidden(changed_in_place),
    "no dropout": hidden(lambda m, h: F.dropout(h, 0.5, training=False)),
    "a pool before the first weights": lambda m, x: m.last(F.avg_pool2d(x, 3).flatten(1)),
    "an activation after a pool": pooled(lambda h: F.max_pool2d(h, (2, 2), 2, 0).sigmoid()),
}
OTHERS = {
    "a residual": hidden(lambda m, h: h + m.first(h)),
    "an unused result": hidden(unused_result),
    "no gradient": hidden(without_gradient),
    "another activation": hidden(lambda m, h: F.gelu(h)),
    "a softmax within": hidden(lambda m, h: F.log_softmax(h, 1)),
    "rows that mix": hidden(lambda m, h: h.reshape(8, -1).relu().T),
    "a padded pool": pooled(lambda h: F.max_pool2d(h, 3, 3, 1)),
    "a pool that rounds up": pooled(lambda h: F.avg_pool2d(h, 3, ceil_mode=True)),
    "a dilated pool": pooled(lambda h: F.max_pool2d(h, 2, 1, dilation=2)),
    "another divisor": pooled(lambda h: F.avg_pool2d(h, 2, divisor_override=3)),
    "dilation": lambda m, x: m.last(F.conv2d(x, m.conv.weight, dilation=2).flatten(1)),
}


@pytest.mark.parametrize("name", CHAINS | OTHERS)
def test_a_users_forward_is_compiled_only_if_it_is_a_chain(name):
    path = path_after_checking(module((CHAINS | OTHERS)[name]), (2, 6, 6))
    assert (path == "chain") == (name in CHAINS)


@pytest.mark.parametrize(
    ("loss", "is_chained"),
    [
        (nn.CrossEntropyLoss(), True),
        (lambda scores, labels: F.nll_loss(F.log_softmax(scores, dim=-1), labels), True),
        (F.nll_loss, False),
        (nn.CrossEntropyLoss(reduction="sum"), False),
        (nn.CrossEntropyLoss(label_smoothing=0.1), False),
        (nn.CrossEntropyLoss(ignore_index=4), False),
        (nn.CrossEntropyLoss(torch.arange(1.0, 6.0).double()), False),
        (lambda scores, labels: 2 * F.cross_entropy(scores, labels), False),
        (lambda scores, labels: F.cross_entropy(scores, labels).tanh(), False),
    ],
)
def test_only_plain_cross_entropy_is_compiled(loss, is_chained):
    assert (path_after_checking(nn.Linear(4, CLASSES), (4,), loss=loss) == "chain") == is_chained


def test_ignored_labels_count_for_nothing():
    assert path_after_checking(nn.Linear(4, CLASSES), (4,), 20, labels=[0, 3, -100]) == "chain"


def test_a_label_out_of_range_is_an_error_and_no_gradient():
    objective, x, _ = objective_of(nn.Linear(4, CLASSES), (4,))
    assert objective.backends.backend_for(7).name == "chain"
    objective.task.train.targets[:] = CLASSES
    with pytest.raises(IndexError, match="out of bounds"):
        objective.gradient(x, 1, 7)


def test_a_forward_that_changes_in_mid_run_is_followed():
    activations = [torch.tanh]
    objective, x, shards = objective_of(module(hidden(lambda m, h: activations[-1](h))), (2, 6, 6))
    for t, activation in enumerate([torch.tanh, torch.relu, F.gelu], 1):
        activations.append(activation)
        rows = objective.rows_at(t, 7)[1]
        _, expected = objective.replica.gradient_on([part[rows] for part in shards[1]], x[1], objective.statistics[1])
        torch.testing.assert_close(objective.gradient(x, t, 7)[1], expected + 0.01 * x[1])


def test_a_nan_passes_through_every_layer_and_stays_with_its_agent():
    objective, x, _ = objective_of(module(CHAINS["functions"]), (2, 6, 6))
    x[1, 0] = np.nan
    assert objective.gradient(x, 1, 7)[:, -1].isnan().tolist() == [False, True, False]


def test_an_agents_gradient_does_not_depend_on_the_others():
    objective, x, _ = objective_of(module(CHAINS["functions"]), (2, 6, 6), dtype=torch.float32)
    alone = objective.gradient(x, 1, 7)[1]
    x[[0, 2]] += 1
    assert torch.equal(objective.gradient(x, 1, 7)[1], alone)
