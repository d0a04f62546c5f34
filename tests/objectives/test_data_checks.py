"""Agents' data as people hand it over: taken as it is, or refused by agent and row."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
import torch.nn.functional as F
from objectives.zoo import Custom
from support import timeless
from torch import nn

import thinwire as tw

GENERATOR = np.random.default_rng(0)
X, Y = GENERATOR.integers(9, size=(3, 150, 4)).astype(float), GENERATOR.integers(3, size=(3, 150))


def train(shards, model="own", steps=3, **options):
    torch.manual_seed(0)
    model, loss = (
        (nn.Linear(4, 3), F.cross_entropy) if model == "own" else (model, None) if isinstance(model, str) else model
    )
    return timeless(tw.run(tw.Problem(model, loss, shards, **options), tw.DSGD(lr=0.01), "ring", steps=steps).metrics)


def changed(values, place, value):
    values = values.astype(type(value))
    values[place] = value
    return values


def pairs(inputs=X, targets=Y):
    return list(zip(inputs, targets, strict=True))


def as_items(shards):
    return [list(zip(*shard, strict=True)) for shard in shards]


def read_only(values):
    return np.broadcast_to(values, values.shape)


FORMS = {
    "data frames": lambda x, y: (pd.DataFrame(x).astype({0: int, 1: "Float32"}), pd.Series(y, dtype="Int32")),
    "int32 labels": lambda x, y: (x, y.astype(np.int32)),
    "byte labels": lambda x, y: (torch.tensor(x), torch.tensor(y).byte()),
    "backward views": lambda x, y: (x[::-1].copy()[::-1], y[::-1].copy()[::-1]),
    "read-only views": lambda x, y: (read_only(x), read_only(y)),
    "another byte order": lambda x, y: (x.astype(">f8"), y.astype(">i4")),
    "sparse": lambda x, y: (scipy.sparse.csr_array(x), pd.Series(y)),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("model", ["own", "mlp"])
@pytest.mark.parametrize("form", FORMS)
def test_other_forms_give_the_plain_arrays_result(form, model):
    assert train([FORMS[form](*shard) for shard in pairs()], model) == train(pairs(), model)


def test_a_dataset_may_give_views_and_numpy_integers():
    assert train(as_items(pairs(X[..., ::-1].copy()[..., ::-1], Y.astype(np.int16)))) == train(pairs())


def test_a_built_in_model_takes_whole_inputs():
    assert train(pairs(X.astype(int)), "mlp") == train(pairs(), "mlp")


def test_numpy_integers_serve_as_settings(tmp_path, no_report):
    three = np.int64(3)
    problem = tw.Problem("softmax", None, pairs().__getitem__, agents=three, l2=np.float32(0.5))
    method = tw.DoCoM(lr={"value": np.float32(0.5), "decay_at": np.arange(2)}, batch_size=three)
    result = tw.run(problem, method, tw.ring(three), steps=three, seeds=np.arange(2), out=tmp_path)
    assert [(row["seed"], row["step"]) for row in result.metrics[3::4]] == [(0, 3), (1, 3)]


NOT_FINITE = "row 70 of agent 1's data has NaN or an infinite value in its"


@pytest.mark.parametrize("model", ["own", "softmax", "mlp"])
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
def test_an_input_that_is_not_finite_is_named(model, value):
    with pytest.raises(tw.InputError, match=f"{NOT_FINITE} inputs"):
        train(pairs(changed(X, (1, 70, 2), value)), model)


@pytest.mark.parametrize(
    ("shards", "options", "message"),
    [
        (as_items(pairs(changed(X, (1, 70, 2), np.nan))), {}, f"{NOT_FINITE} inputs"),
        (pairs(X, changed(X, (1, 70, 0), np.nan)), {"model": (nn.Linear(4, 4), F.mse_loss)}, f"{NOT_FINITE} targets"),
        (pairs(X, changed(Y, (1, 70), np.nan)), {"model": "mlp"}, "row 70 of agent 1's data has the target nan"),
        (pairs(), {"test": (changed(X[0], (5, 0), np.nan), Y[0])}, "row 5 of the test data has NaN"),
        (pairs(), {"test": pairs(X, changed(Y, (2, 9), 3))}, "row 9 of agent 2's test data.*the label 3 is not among"),
        (pairs(X, changed(Y, (0, 1), 7)), {}, "row 1 of agent 0's data.*the label 7 is not among the model's classes"),
        (pairs(X, changed(Y, (2, 149), -1)), {}, "row 149 of agent 2's data.*the label -1"),
        (pairs(X, changed(Y, 2, -100)), {}, "agent 2's loss is not finite before any step"),
        (pairs([X[0], X[1], X[2, :, :3]]), {}, r"row 0 of agent 2's data, whose .* shapes \[\(3,\), \(\)\]"),
        (pairs([X[0], X[1], X[2, :, :3]]), {"model": "mlp"}, r"agent 2's data has rows of the shape \(3,\)"),
        (as_items(pairs([X[0], [*X[1, :99], *X[1, 99:, :3]], X[2]])), {}, r"row 99 of agent 1's data has .*\(3,\)"),
        (
            pairs([X[0], np.array([*X[1, :149], X[1, 0, :3]], object), X[2]]),
            {},
            "row 149 of agent 1's data has another",
        ),
        ([*as_items(pairs()[:2]), [(X[0, 0], 1), (X[0, 0], 1), (None, 1)]], {}, "row 2 of agent 2's data holds"),
        ([(pd.DataFrame(X[0]).assign(town="Ely"), Y[0])], {}, "the column 'town' of agent 0's data"),
        (
            pairs([pd.DataFrame(x, columns=[*c]) for x, c in zip(X, ["abcd", "abcd", "abdc"], strict=True)]),
            {},
            "agent 2's data has the columns",
        ),
        ([(torch.ones(3, 4, device="meta"), Y[0, :3])], {}, 'agent 0\'s data is on "meta"'),
    ],
)
def test_bad_data_is_named(shards, options, message):
    with pytest.raises(tw.InputError, match=message) as refused:
        train(shards, **options)
    assert "lr" not in str(refused.value).split()


def test_bad_data_costs_no_earlier_results(tmp_path, no_report):
    def run(inputs):
        tw.run(
            tw.Problem("softmax", None, pairs(inputs)), tw.DSGD(lr=0.1), "ring", steps=2, out=tmp_path, overwrite=True
        )

    run(X)
    before = (tmp_path / "metrics.csv").read_bytes()
    with pytest.raises(tw.InputError, match="has NaN"):
        run(changed(X, (0, 0, 0), np.nan))
    assert (tmp_path / "metrics.csv").read_bytes() == before


def test_what_a_model_expects_is_not_refused():
    torch.manual_seed(0)
    model = Custom(lambda m, x: m.layer(x.nan_to_num().mean(1, keepdim=True)), layer=nn.Linear(1, 3))
    rows = train(pairs([changed(X[0], (0, 0), np.nan), X[1, :, :2], X[2]]), (model, F.cross_entropy))
    assert rows[-1]["loss"] < rows[0]["loss"]
