"""A GPU against the CPU."""

import pytest
import torch
from methods.cases import CONTRACT, ON_CHANGING_LINKS
from objectives.test_plain_loop import ALONE, build, name_of, shards_for
from support import THINWIRE, finish, make_instance, start_run, timeless, write_experiment
from torch import nn
from torch.nn.functional import cross_entropy

import thinwire as tw
from thinwire.report import read_results
from thinwire.testing.methods import UNRELIABLE
from thinwire.testing.problem import shards
from thinwire.testing.processes import require_same_metrics

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

COMPRESSORS = ("none", "top-k:3", "top-k:3,16-bit", "sign-top-k:3,per-tensor", "sign", "qsgd:2", "rand-k:2,dct")
METHODS = [method for method, _ in CONTRACT.values()]
METHODS += [tw.DoCoM(lr=0.05, compressor=name, label=name) for name in COMPRESSORS]
LOGISTIC = tw.Problem("logistic", None, shards(5), l2=0.1)


def label_of(method):
    return method.label or method.name


def require_same_run(problem, method, graph, dtype="float64", steps=6, **settings):
    settings |= {"steps": steps, "eval_every": steps, "dtype": dtype, "worst_agent": True}
    runs = [tw.run(problem, method, graph, device=device, **settings).metrics for device in ("cpu", "cuda")]
    for row in (*runs[0], *runs[1]):
        del row["samples_per_agent"]  # through autograd, each moved point costs a gradient
    require_same_metrics(*runs, "on the GPU", dtype)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("method", METHODS, ids=label_of)
def test_methods(method, dtype):
    require_same_run(LOGISTIC, method, "star", dtype)


@pytest.mark.parametrize("name", ON_CHANGING_LINKS)
def test_changing_links(name):
    method, expectations = ON_CHANGING_LINKS[name]
    require_same_run(LOGISTIC, method, "ring", steps=30, conditions=expectations.get("conditions", UNRELIABLE))


@pytest.mark.parametrize("recipe", [recipe for recipe in ALONE if recipe[1] != ["dropout"]], ids=name_of)
def test_modules(recipe):
    method = tw.DoCoM(lr=0.05, compressor="none", batch_size=8)
    require_same_run(tw.Problem(*build(*recipe), shards_for(recipe[0])), method, "ring", steps=3)


@pytest.mark.parametrize("model", ["mlp", "lenet5"])
def test_built_in_networks(model):
    torch.manual_seed(0)
    images = [(torch.randn(20, 1, 28, 28), torch.arange(20) % 4) for _ in range(4)]
    require_same_run(tw.Problem(model, None, images, test=images[0]), tw.DoCoM(lr=0.05, batch_size=4), "ring")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.head = nn.LSTM(4, 6, 2, dropout=0.5, batch_first=True), nn.Linear(6, 2)

    def forward(self, inputs):
        return self.head(self.layers(inputs)[0][:, -1])


def test_a_recurrent_layer_with_dropout_has_the_same_masks_for_both_gradients_of_a_step():
    torch.manual_seed(0)
    problem = tw.Problem(Recurrent(), cross_entropy, [(torch.randn(20, 5, 4), torch.arange(20) % 2)] * 2)
    instance = make_instance(problem, device="cuda")
    first, again, later = (instance.objective.gradient(instance.start(), t, "full") for t in (1, 1, 2))
    torch.testing.assert_close(first, again)
    assert not torch.allclose(first, later)
    runs = [tw.run(problem, tw.DSGD(lr=0.1), "ring", steps=1, dtype="float64", device=d) for d in ("cpu", "cuda")]
    require_same_metrics(runs[0].metrics[:1], runs[1].metrics[:1], "on the GPU")


@pytest.mark.parametrize("conditions", [None, UNRELIABLE], ids=["fixed", "changing"])
@pytest.mark.parametrize("devices", [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")], ids="-".join)
def test_a_run_resumes_on_either_device(devices, conditions, tmp_path, no_report):
    method, settings = ON_CHANGING_LINKS["docom"][0], {"dtype": "float64", "eval_every": 15, "conditions": conditions}
    tw.run(LOGISTIC, method, "ring", steps=15, device=devices[0], out=tmp_path, **settings)
    resumed = tw.run(LOGISTIC, method, "ring", steps=30, device=devices[1], out=tmp_path, resume=True, **settings)
    require_same_metrics(tw.run(LOGISTIC, method, "ring", steps=30, **settings).metrics, resumed.metrics, "resumed")


def test_a_run_repeats():
    problem, method = tw.Problem("mlp", None, shards(6)), tw.DoCoM(lr=0.1, compressor="top-k:20%")
    first, second = (tw.run(problem, method, "complete", steps=50, device="cuda").metrics for _ in range(2))
    assert timeless(first) == timeless(second)


@pytest.mark.parametrize("method", [method for method in METHODS if "dct" not in label_of(method)], ids=label_of)
def test_a_step_never_waits_for_the_gpu(method):
    instance = make_instance(tw.Problem("mlp", None, shards(6)), "complete", torch.float32, device="cuda")
    run = start_run(method.model_copy(update={"D": 0.1, "batch_size": 4} if hasattr(method, "D") else {}), instance)
    run.driver.take_step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        run.driver.take_step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert run.x.is_cuda


def test_two_processes_share_a_gpu(tmp_path):
    methods = [{"name": "docom", "lr": 0.05, "compressor": "top-k:3"}, {"name": "ef21", "lr": 0.05}]
    path = write_experiment(tmp_path, dtype="float64", method=methods)
    finish([*THINWIRE, "run", path, "--out", tmp_path / "cpu"])
    finish([*THINWIRE, "run", path, "--out", tmp_path / "gpu", "--processes", 2, "--set", "device='cuda'"])
    require_same_metrics(*(read_results(tmp_path / name).rows for name in ("cpu", "gpu")), "on the GPU")


@pytest.mark.parametrize("method", [tw.DoCoM(lr=0.1), tw.ChocoSGD(lr=0.01, local="adamw")], ids=label_of)
def test_the_optimizer(method):
    def train(device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2)).double().to(device)
        inputs, labels = (torch.from_numpy(part).to(device) for part in shards(1)[0])
        saved = None
        for _ in range(2):
            optimizer = tw.Optimizer(model, method)
            if saved:
                optimizer.load_state_dict(saved)
            for _ in range(3):
                optimizer.zero_grad()
                optimizer.step(lambda: cross_entropy(model(inputs), labels).backward())
            saved = optimizer.state_dict()
        return optimizer.mean_model().cpu().state_dict()

    torch.testing.assert_close(train("cuda"), train("cpu"))
