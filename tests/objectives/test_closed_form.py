"""The probe of the linear models' closed form."""

import numpy as np
import pytest
import scipy.sparse
import torch
from support import make_instance

import thinwire as tw
from thinwire.kernels import linear
from thinwire.objectives.fractional import Caputo
from thinwire.testing.problem import shards

KINDS_OF_ROWS = {
    "plain": lambda inputs: inputs,
    "huge": lambda inputs: 1e12 * inputs,
    "zero": lambda inputs: 0 * inputs,
    "missing": lambda inputs: np.where(inputs > 0, inputs, np.nan),
    "wide and sparse": lambda inputs: scipy.sparse.hstack(
        [inputs, scipy.sparse.csr_array((len(inputs), 10**5))], "csr"
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("rows", KINDS_OF_ROWS)
@pytest.mark.parametrize("model", ["logistic", "two-layer-logistic", "sigmoid-linear", "softmax"])
def test_the_closed_form_is_taken_whatever_the_rows(model, rows, dtype, caplog):
    data = [(KINDS_OF_ROWS[rows](inputs), labels) for inputs, labels in shards(2)]
    objective = make_instance(tw.Problem(model, None, data, l2=0.01, nonconvex=0.1), dtype=dtype).objective
    assert [objective.backends.backend_for(size).name for size in (4, "full")] == ["closed form"] * 2
    assert not caplog.text


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_closed_form_is_taken_in_any_mode_of_the_callers(mode):
    with mode():
        objective = make_instance(tw.Problem("softmax", None, shards(2)), dtype=torch.float32).objective
        assert objective.backends.backend_for(4).name == "closed form"


def test_a_closed_form_that_is_wrong_is_found_out(monkeypatch, caplog):
    problem = tw.Problem("logistic", None, shards(2))
    x = torch.ones(2, 8, dtype=torch.float64)
    expected = make_instance(problem).objective.gradient(x, 1, 4)
    right = linear.gradients
    monkeypatch.setattr(linear, "gradients", lambda *arguments: 1.01 * right(*arguments))
    torch.testing.assert_close(make_instance(problem).objective.gradient(x, 1, 4), expected)
    assert caplog.text.count("runs as a module rather than in closed form") == 1


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("batch_size", [5, "full"])
@pytest.mark.parametrize("model", ["logistic", "sigmoid-linear", "softmax"])
def test_class_weights_in_closed_form_give_what_the_module_does(model, batch_size, is_sparse, monkeypatch):
    data = [(inputs * (inputs > 0.3), labels) for inputs, labels in shards(3)]
    data = [(scipy.sparse.csr_array(inputs) if is_sparse else inputs, labels) for inputs, labels in data]

    def answers():
        instance = make_instance(tw.Problem(model, None, data, l2=0.01, class_weight=[0.5, 4.0]))
        objective = instance.objective
        objective.restart(batch_size)
        x = torch.randn(instance.start().shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
        found = [objective.gradient(x, 1), objective.loss(x, 1), objective.fractional_gradient(x, 1, Caputo(delta=0.3))]
        found.append(torch.tensor(objective.scores(x, objective.statistics).sums["loss"]))
        return objective.backends.backend_for(batch_size).name, found

    name, closed = answers()
    monkeypatch.setattr("thinwire.kernels.is_compiled", lambda tensor: False)
    other_name, plain = answers()
    assert name == "closed form" != other_name
    torch.testing.assert_close(closed, plain, rtol=1e-10, atol=1e-12)
