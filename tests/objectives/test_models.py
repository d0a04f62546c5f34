import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from objectives.zoo import SIZES, Custom, call, make_zoo, rows_of
from support import make_instance, timeless
from torch import nn
from torch.ao.quantization import PerChannelMinMaxObserver

import thinwire as tw
from thinwire.kernels import random
from thinwire.objectives.backends import vmap_layers
from thinwire.objectives.replica import Caller

ZOO = make_zoo()
DOCOM = tw.DoCoM(lr=0.02, batch_size=4, compressor="top-k:30%")


def problem(name, **options):
    return tw.Problem(*ZOO[name][:3], **options)


def path_of(objective, batch_size):
    return objective.backends.backend_for(batch_size).name


def plain_loop(case, x, rows, keys):
    """Each agent's gradient and buffers, from a copy of the module and `backward`."""
    for point, shard, picked, key in zip(x, case.shards, rows, keys, strict=True):
        model = copy.deepcopy(case.model)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        nn.utils.vector_to_parameters(point.clone(), trained)
        inputs, targets = rows_of(shard, picked)
        torch.manual_seed(key)
        case.loss(call(model, inputs), targets).backward()
        slopes = [torch.zeros_like(p) if p.grad is None else p.grad for p in trained]
        yield nn.utils.parameters_to_vector(slopes) + 0.01 * point, list(model.buffers())


@pytest.mark.parametrize("name", ZOO)
def test_gradients_are_those_of_a_plain_loop(name, caplog):
    instance = make_instance(problem(name, l2=0.01))
    objective = instance.objective
    x = instance.start() + 0.05 * torch.randn(3, objective.size, dtype=torch.float64)
    keys, everything = objective.keys(1, random.DROPOUT).tolist(), [[0, 0], *map(torch.arange, SIZES[1:])]
    for size, rows in ((5, torch.tensor(objective.draw(1, 5))), ("full", everything)):
        objective.restart(size)
        objective.gradient(2 * x, 1)  # a step's first gradient must leave no trace in its second
        gradients = objective.gradient(x, 1)
        for i, (gradient, buffers) in enumerate(plain_loop(ZOO[name], x, rows, keys)):
            torch.testing.assert_close(gradients[i], gradient)
            torch.testing.assert_close(objective.statistics[i], objective.buffers.flatten(torch.float64, buffers))
    assert path_of(objective, 5) == ZOO[name].path
    assert caplog.text.count("runs in a loop") == (ZOO[name].path == "loop")


@pytest.mark.parametrize("name", ZOO)
def test_a_resumed_run_is_the_unbroken_one(name, tmp_path, no_report):
    def train(steps, **options):
        return tw.run(problem(name), DOCOM, "ring", steps=steps, eval_every=3, **options)

    before, generator = copy.deepcopy(ZOO[name].model.state_dict()), torch.get_rng_state()
    unbroken = train(6)
    train(3, out=tmp_path)
    resumed = train(6, out=tmp_path, resume=True)
    assert timeless(resumed.metrics) == timeless(unbroken.metrics)
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(ZOO[name].model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize("name", ["batch norm", "dropout", "lstm", "branch", "dict"])
def test_server_methods_take_any_model(name):
    method = tw.CFGD2(compressor="rand-k:1", layerwise=True, batch_size=4, lr=1.0)
    assert tw.run(problem(name), method, steps=3).status == "finished"


def test_frozen_parameters_stay_and_cost_nothing():
    result = tw.run(problem("frozen"), tw.DSGD(lr=0.1), "ring", steps=5)
    assert torch.equal(result.model[0].weight, ZOO["frozen"].model[0].weight)
    assert result.metrics[-1]["bytes_per_agent"] == 5 * 2 * (6 * 3 + 3) * 8


def test_tied_weights_stay_tied():
    model = tw.run(problem("tied"), DOCOM, "ring", steps=5).model
    assert model[0].weight is model[2].weight
    assert not torch.equal(model[0].weight, ZOO["tied"].model[0].weight)


def test_the_mean_models_statistics_are_those_of_the_pooled_data():
    torch.manual_seed(0)
    shards = [(torch.randn(500, 2) + shift, torch.randint(2, (500,))) for shift in (-3, 0, 6)]
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2))
    model[0].running_mean.fill_(50)  # as if pretrained elsewhere
    model[0].num_batches_tracked.fill_(2**40 + 1)
    norm = tw.run(
        tw.Problem(model, F.cross_entropy, shards), DOCOM.model_copy(update={"batch_size": 64}), "ring", steps=100
    ).model[0]
    pooled = torch.cat([inputs for inputs, _ in shards])
    assert torch.allclose(norm.running_mean, pooled.mean(0), atol=0.1)
    assert torch.allclose(norm.running_var, pooled.var(0), rtol=0.05)
    assert (norm.num_batches_tracked.dtype, norm.num_batches_tracked) == (torch.int64, 2**40 + 101)


def test_pretrained_statistics_serve_from_the_start_and_can_stay_frozen():
    case = ZOO["batch norm"]
    model = copy.deepcopy(case.model)
    model[1].running_mean.normal_()
    model[1].running_var.uniform_(2, 3)
    model[1].eval()
    result = tw.run(tw.Problem(model, case.loss, case.shards), DOCOM, "ring", steps=5)
    losses = [case.loss(model(inputs), targets).item() for inputs, targets in case.shards]
    assert result.metrics[0]["loss"] == pytest.approx(sum(losses) / 3)
    assert torch.equal(result.model[1].running_var, model[1].running_var)


@pytest.mark.parametrize("name", ["plain", "regression"])
def test_bfloat16_weights_have_float32_state(name):
    case = ZOO[name]
    model = copy.deepcopy(case.model).bfloat16()
    instance = make_instance(tw.Problem(model, case.loss, case.shards), dtype=None)
    gradient = instance.objective.gradient(instance.start(), 1, "full")[2]
    inputs, targets = case.shards[2]
    case.loss(model(inputs.bfloat16()), targets.float() if name == "regression" else targets).backward()
    assert torch.equal(gradient, nn.utils.parameters_to_vector(p.grad for p in model.parameters()).float())
    # Each step is far below bfloat16's resolution, and they still add up.
    trained = tw.run(tw.Problem(model, case.loss, case.shards), tw.DSGD(lr=2e-4), "ring", steps=200).model
    assert trained[0].weight.dtype == torch.bfloat16
    assert (trained[0].weight != model[0].weight).float().mean() > 0.5


class Endless(torch.utils.data.Dataset):
    reads = 0

    def __len__(self):
        return 10**12

    def __getitem__(self, row):
        self.reads += 1
        return torch.rand(6) + row % 3, row % 3


def test_a_dataset_is_read_a_batch_at_a_time_and_augmented_alike():
    shards = [Endless(), Endless()]
    instance = make_instance(tw.Problem(ZOO["plain"].model, F.cross_entropy, shards))
    first, second = (instance.objective.gradient(instance.start(), 1, 8) for _ in range(2))
    assert torch.equal(first, second)
    assert sum(shard.reads for shard in shards) < 100


def test_a_whole_shard_runs_in_chunks(monkeypatch):
    instance = make_instance(problem("dataset"))
    whole = instance.objective.gradient(instance.start(), 1, "full")
    monkeypatch.setattr(
        "thinwire.objectives.chunking.CHUNK_BYTES", instance.objective.workload.profile.whole_pass.bytes_for(16)
    )
    objective, sizes = make_instance(problem("dataset")).objective, []
    objective.replica.module.head.register_forward_hook(lambda module, inputs, output: sizes.append(len(output)))
    assert torch.allclose(objective.gradient(instance.start(), 1, "full"), whole)
    assert max(sizes) == 15


def test_a_model_that_does_not_fit_its_data_is_refused():
    with pytest.raises(tw.InputError, match=r"the model or its loss failed.*shapes cannot be multiplied"):
        tw.run(tw.Problem(nn.Linear(5, 3), F.cross_entropy, ZOO["plain"].shards), DOCOM, "ring", steps=1)


def test_one_large_batch_leaves_the_others_batched(caplog):
    instance = make_instance(problem("batch norm"))
    for size in (10**5, 5, 10**5):
        instance.objective.gradient(instance.start(), 1, size)
    assert [path_of(instance.objective, size) for size in (10**5, 5)] == ["loop", "vmap"]
    assert caplog.text.count("a batch of 100000 fills the cache") == 1


def test_a_batched_path_that_is_wrong_is_found_out(monkeypatch, caplog):
    monkeypatch.setitem(vmap_layers._FASTER, F.linear, lambda x, weight, bias: F.linear(x, weight, bias.detach()))
    assert path_of(make_instance(problem("batch norm")).objective, 5) == "loop"
    assert "batching would change its result" in caplog.text


def test_a_padded_embedding_stays_batched():
    model = nn.Sequential(nn.Embedding(9, 2, padding_idx=0), nn.Flatten(), nn.Linear(8, 3))
    shards = [(torch.randint(9, (20, 4)), torch.randint(3, (20,)))] * 3
    assert path_of(make_instance(tw.Problem(model, F.cross_entropy, shards)).objective, 5) == "vmap"


def test_a_lazy_module_takes_its_weights_from_the_seed():
    model = nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d(), nn.LazyLinear(3))
    lazy = tw.Problem(model, F.cross_entropy, ZOO["plain"].shards)
    first, again, other = (tw.run(lazy, DOCOM, "ring", steps=2, seed=seed).model for seed in (0, 0, 1))
    assert (torch.equal(first[0].weight, again[0].weight), torch.equal(first[0].weight, other[0].weight)) == (
        True,
        False,
    )
    assert (first[1].num_batches_tracked, model[0].has_uninitialized_params()) == (2, True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", ["batch norm", "tuple", "dict"])
def test_a_scripted_module_trains_as_its_source(name):
    model, *rest = ZOO[name][:3]
    ours, plain = (tw.run(tw.Problem(m, *rest), DOCOM, "ring", steps=3).model for m in (torch.jit.script(model), model))
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())


def test_on_cuda_a_recurrent_layer_is_evaluated_without_cudnn_and_without_dropout():
    layer = nn.LSTM(2, 2, 2, dropout=0.5)
    with Caller(layer, torch.float32, torch.device("cuda")).evaluating():
        assert (layer.training, torch.backends.cudnn.enabled) == (False, False)
    assert (layer.training, torch.backends.cudnn.enabled) == (True, True)


def test_several_inputs_with_several_targets_are_no_dataset_of_two_items():
    torch.manual_seed(0)
    a, b, c, d = torch.randn(4, 12, 5, dtype=torch.float64)
    model, shard = nn.Bilinear(5, 5, 5).double(), ((a, b), (c, d))

    def loss(output, targets):
        return F.mse_loss(output, targets[0] + targets[1])

    row = tw.run(tw.Problem(model, loss, [shard, shard], test=shard), DOCOM, "ring", steps=1).metrics[0]
    assert row["loss"] == row["test_loss"] == pytest.approx(loss(model(a, b), (c, d)).item())


def with_constants():
    model = Custom(
        lambda m, x: m.layer(x * m.expanded[0] * m.complex.imag + m.sparse.to_dense()), layer=nn.Linear(6, 3)
    )
    model.register_buffer("expanded", torch.linspace(1, 2, 6).expand(2, 6))
    model.register_buffer("complex", torch.tensor(1 + 2j))
    model.register_buffer("sparse", torch.ones(6).to_sparse())
    return model


def test_buffers_that_cannot_be_written_as_floats_stay_what_they_are():
    model, (inputs, labels) = with_constants(), ZOO["plain"].shards[2]
    trained = tw.run(tw.Problem(model, F.cross_entropy, ZOO["plain"].shards), DOCOM, "ring", steps=2).model
    optimizer = tw.Optimizer(model, tw.DoCoM(lr=0.1))
    optimizer.step(lambda: F.cross_entropy(model(inputs.float()), labels).backward())
    for module in (trained, optimizer.mean_model()):
        torch.testing.assert_close(dict(module.named_buffers()), dict(with_constants().named_buffers()))


def test_a_dataset_that_augments_is_not_taken_for_hidden_state(caplog):
    make_instance(tw.Problem(ZOO["plain"].model, F.cross_entropy, [Endless()]))
    assert not caplog.text


@pytest.mark.parametrize(
    ("model", "batch_size", "message"),
    [
        (ZOO["batch norm"].model, 1, "failed on a batch of 1: Expected more than 1 value"),
        (Custom(lambda m, x: m.layer(x), layer=nn.Linear(6, 3), lock=threading.Lock()), 4, "cannot be copied"),
        (nn.Sequential(nn.Linear(6, 3), PerChannelMinMaxObserver(1)), 4, "'1.min_val' changes its shape"),
    ],
)
def test_models_that_cannot_run_are_refused_in_words(model, batch_size, message):
    with pytest.raises(tw.InputError, match=message):
        tw.run(
            tw.Problem(model, F.cross_entropy, ZOO["plain"].shards),
            tw.DSGD(lr=0.1, batch_size=batch_size),
            "ring",
            steps=1,
        )


def test_a_server_says_that_it_cannot_keep_what_a_model_does_to_its_weights(caplog):
    model = nn.Sequential(nn.Embedding(9, 2, max_norm=0.1), nn.Flatten(), nn.Linear(8, 3))
    shards = [(torch.randint(9, (20, 4)), torch.randint(3, (20,)))] * 2
    tw.run(tw.Problem(model, F.cross_entropy, shards), tw.EF21(lr=0.1), steps=3)
    assert caplog.text.count("counts for the gradient only") == 1
