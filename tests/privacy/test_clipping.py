"""Every clipper against a plain loop that is written here, and the bound on what one row can change."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from objectives.zoo import Case, Custom, call, make_zoo, rows_of
from scipy.sparse import csr_array
from support import make_instance
from torch import nn

import thinwire as tw
from thinwire.objectives.shards import map_tensors
from thinwire.privacy.clipping import dense, explicit
from thinwire.privacy.clipping.base import Query, Sample

PRIVACY = tw.Privacy(epsilon=1)
ZOO = make_zoo()
ROWS = [np.array([0]), np.zeros(0, int), np.arange(3, 60, 5)]


def net(*middle):
    return nn.Sequential(nn.Linear(6, 6), *middle, nn.Linear(6, 3)).double()


def like(name, model):
    return Case(model.double(), F.cross_entropy, ZOO[name].shards, "")


def hooked():
    model = net()
    model[0].register_forward_hook(lambda module, inputs, output: output.clamp(-1, 1))
    return model


def frozen_batch_norm():
    model = net(nn.BatchNorm1d(6))
    model[1].running_mean += 0.5
    model[1].eval()
    return model


ZOO |= {
    "sequence": like("lstm", nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Flatten(), nn.Linear(20, 3))),
    "long sequence": like("long attention", nn.Sequential(nn.Linear(6, 2), nn.Flatten(), nn.Linear(130, 3))),
    "changes its input": like("plain", nn.Sequential(nn.ELU(inplace=True), net())),
    "layer norm": like("plain", net(nn.LayerNorm(6))),
    "frozen batch norm": like("plain", frozen_batch_norm()),
    "hooks": like("plain", hooked()),
}
CLIPPERS = {
    "dense": ["plain", "residual", "unused", "tied", "regression", "sequence", "changes its input"],
    "vmap": [
        *("frozen", "attention", "long attention", "causal attention", "tuple", "dict", "dataset", "lenet5"),
        *("long sequence", "layer norm", "frozen batch norm"),
    ],
    "loop": ["lstm", "hooks"],
}


def gradient_of_row(model, loss, shard, row, x):
    model = copy.deepcopy(model)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    nn.utils.vector_to_parameters(x.clone(), trained)
    inputs, targets = map_tensors(torch.clone, rows_of(shard, [row]))
    gradients = torch.autograd.grad(loss(call(model, inputs), targets), trained, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients])


def plain_sums(model, loss, shards, query):
    sums = torch.zeros_like(query.x)
    for agent, rows in enumerate(ROWS):
        for row in rows:
            u = gradient_of_row(model, loss, shards[agent], row, query.x[agent])
            if query.x_old is not None:
                u -= query.old_weight * gradient_of_row(model, loss, shards[agent], row, query.x_old[agent])
            sums[agent] += u * min(1, query.clip / u.norm())
    return sums


def sums_of(instance, query, rows=ROWS, seed=0):
    total = torch.zeros_like(query.x)
    with torch.no_grad():
        instance.clippers.add_clipped_gradients(query, [Sample(np.asarray(each), seed) for each in rows], total)
    return total


def queries(instance):
    generator = torch.Generator().manual_seed(1)
    x, x_old = instance.start() + 0.1 * torch.randn(2, *instance.start().shape, generator=generator)
    return [Query(x, 1.5), Query(x, 0.2, x_old, 0.9)]


@pytest.mark.parametrize(("clipper", "name"), [(clipper, name) for clipper in CLIPPERS for name in CLIPPERS[clipper]])
def test_a_module_gets_its_quickest_clipper_and_the_plain_result(clipper, name):
    model, loss, shards, _ = ZOO[name]
    instance = make_instance(tw.Problem(model, loss, shards), privacy=PRIVACY)
    for query in queries(instance):
        torch.testing.assert_close(sums_of(instance, query), plain_sums(model, loss, shards, query))
    assert instance.clippers.clipper.name == clipper


@pytest.mark.parametrize("name", ["plain", "layer norm"])
def test_samples_that_are_too_large_for_one_batch_run_in_parts(monkeypatch, name):
    for module in (dense, explicit):
        monkeypatch.setattr(module, "CPU_GROUP_BYTES", 3000)
    model, loss, shards, _ = ZOO[name]
    instance = make_instance(tw.Problem(model, loss, shards), privacy=PRIVACY)
    assert 1 < instance.objective.workload.profile.whole_pass.rows_within(3000) < len(ROWS[2])
    for query in queries(instance):
        torch.testing.assert_close(sums_of(instance, query), plain_sums(model, loss, shards, query))


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("name", ["logistic", "two-layer-logistic", "sigmoid-linear", "softmax"])
def test_the_closed_forms_give_the_plain_result(name, is_sparse, is_weighted):
    classes = 2 if "logistic" in name else 3
    shards = [(inputs * (inputs > 0), labels % classes) for inputs, labels in ZOO["plain"].shards]
    given = [(csr_array(inputs.numpy()), labels.numpy()) for inputs, labels in shards] if is_sparse else shards
    class_weight = [0.1, 5.0, 1.0][:classes] if is_weighted else None
    instance = make_instance(tw.Problem(name, None, given, class_weight=class_weight), privacy=PRIVACY)
    for query in queries(instance):
        expected = plain_sums(instance.task.module, instance.task.loss, shards, query)
        torch.testing.assert_close(sums_of(instance, query), expected)
    assert instance.clippers.clipper.name == "closed form"


def test_class_weights_scale_a_rows_gradient_before_it_is_clipped():
    model, _, shards, _ = ZOO["plain"]
    weights = torch.tensor([0.1, 1.0, 5.0], dtype=torch.float64)
    instance = make_instance(tw.Problem(model, F.cross_entropy, shards, class_weight=weights.tolist()), privacy=PRIVACY)
    query, _ = queries(instance)
    expected = plain_sums(model, lambda output, label: weights[label] * F.cross_entropy(output, label), shards, query)
    torch.testing.assert_close(sums_of(instance, query), expected)


@pytest.mark.parametrize(("name", "clipper"), [("dropout", "vmap"), ("transformer", "loop")])
def test_dropout_follows_the_secret_seed_and_is_the_same_at_both_points(name, clipper):
    instance = make_instance(tw.Problem(*ZOO[name][:3]), privacy=PRIVACY)
    query, _ = queries(instance)
    assert torch.equal(sums_of(instance, query), sums_of(instance, query))
    assert not torch.allclose(sums_of(instance, query), sums_of(instance, query, seed=1))
    assert not sums_of(instance, query._replace(x_old=query.x, old_weight=1.0)).any()
    assert instance.clippers.clipper.name == clipper


def test_rows_of_uneven_length_are_collated_one_by_one():
    def collate(items):
        tokens, labels = zip(*items, strict=True)
        return nn.utils.rnn.pad_sequence(tokens, batch_first=True), torch.tensor(labels)

    model = Custom(lambda m, x: m.words(x).sum(1), words=nn.Embedding(9, 3, padding_idx=0)).double()
    items = [(torch.arange(1, 2 + row % 7), row % 3) for row in range(20)]
    instance = make_instance(tw.Problem(model, F.cross_entropy, [items], collate=collate), privacy=PRIVACY)
    query = Query(instance.start(), 1e9)
    F.cross_entropy(model(collate(items)[0]), collate(items)[1], reduction="sum").backward()
    torch.testing.assert_close(sums_of(instance, query, [np.arange(20)])[0], model.words.weight.grad.flatten())


def test_a_model_that_changes_its_ways_goes_on_in_the_loop_and_counts_no_row_twice(monkeypatch, caplog):
    monkeypatch.setattr(dense, "CPU_GROUP_BYTES", 3000)
    calls_left = [10**9]

    def forward(module, inputs):
        calls_left[0] -= 1
        return module.net(inputs if calls_left[0] > 0 else inputs + 0 * float(inputs.sum()))

    model, (_, loss, shards, _) = Custom(forward, net=net()), ZOO["plain"]
    instance = make_instance(tw.Problem(model, loss, shards), privacy=PRIVACY)
    assert instance.clippers.clipper.name == "dense"
    calls_left[0] = 2
    query, _ = queries(instance)
    torch.testing.assert_close(sums_of(instance, query), plain_sums(model, loss, shards, query))
    assert instance.clippers.clipper.name == "loop"
    assert "row by row" in caplog.text


SINGLE_PRECISION = {"closed form": "softmax", "dense": net(nn.ReLU()), "vmap": net(nn.LayerNorm(6)), "loop": hooked()}
ODD_VALUES = st.sampled_from([0.0, 1e-30, 30.0, 1e6, 1e19, 3e38, -3e38, float("inf"), float("nan")])


@pytest.mark.parametrize("clipper", SINGLE_PRECISION)
def test_no_row_changes_the_sum_by_more_than_the_clip(clipper):
    model = SINGLE_PRECISION[clipper]
    inputs, labels = ZOO["plain"].shards[2]
    problem = tw.Problem(model, None if isinstance(model, str) else F.cross_entropy, [(inputs.float(), labels)])
    instance = make_instance(problem, dtype=torch.float32, privacy=PRIVACY)
    assert instance.clippers.clipper.name == clipper
    formulas = instance.objective.backends.closed_form
    first_row = formulas.train.design.values[:6] if formulas else instance.task.train.inputs[0]

    @settings(max_examples=80)
    @given(st.lists(ODD_VALUES, min_size=6, max_size=6), st.sampled_from([1, 0.1, 1e-3]), st.sampled_from([0, 1e-4, 1]))
    def holds(values, beta, distance):
        first_row[:] = values
        x = instance.start()
        query = Query(x, 0.01 * beta) if beta == 1 else Query(x, 0.01 * beta, x + distance * x.flip(1), 1 - beta)
        change = sums_of(instance, query, [[0, 1, 2]]) - sums_of(instance, query, [[1, 2]])
        assert sums_of(instance, query, [[0]]).double().norm() <= query.clip * (1 + 1e-5)
        assert change.double().norm() <= query.clip * (1 + 1e-3)  # the others' round-off may differ

    holds()


def test_a_row_on_which_the_loss_raises_counts_as_zero(caplog):
    def loss(output, targets):
        if (output * (targets == 9)).sum() > 1:  # only once training has moved the weight
            raise ValueError("out of the support")
        return (output - 2).square().mean()

    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    targets = torch.zeros(500, 1)
    targets[100] = 9
    instance = make_instance(tw.Problem(model, loss, [(torch.ones(500, 1), targets)]), privacy=PRIVACY)
    total = torch.zeros(1, 1, dtype=instance.task.dtype)
    for _ in range(2):
        instance.clippers.add_clipped_gradients(Query(total * 0 + 5, 1.0), [Sample(np.arange(98, 103), 0)], total)
    assert total.item() == pytest.approx(8)
    assert caplog.text.count("such rows count as zero") == 1


def test_a_frozen_parameter_that_is_edited_through_its_data_is_refused():
    class Remembering(torch.nn.Linear):
        def forward(self, inputs):
            self.seen.data.copy_(inputs.mean())
            return super().forward(inputs)

    model = Remembering(1, 1)
    model.seen = torch.nn.Parameter(torch.zeros(()), requires_grad=False)
    problem = tw.Problem(model, torch.nn.functional.mse_loss, [(torch.rand(20, 1), torch.rand(20, 1))])
    with pytest.raises(tw.InputError, match="frozen parameter 'seen'"):
        tw.run(problem, tw.DSGD(lr=0.1), "ring", steps=2, privacy=tw.Privacy(epsilon=1))
