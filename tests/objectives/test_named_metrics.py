"""Metrics by name, and class weights, against scikit-learn."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.sparse import csr_array
from sklearn import metrics as theirs
from sklearn.linear_model import LogisticRegression
from torch import nn

import thinwire as tw
from thinwire.metrics.auc import TOLERANCE, areas

NAMES = ["auc", "precision", "recall", "f1", "balanced_accuracy"]


def draw(rows, classes, seed=0):
    rng = np.random.default_rng(seed)
    shares = 3.0 ** -np.arange(classes)
    labels = rng.choice(classes, rows, p=shares / shares.sum())
    return rng.normal(size=(rows, 4)) + np.eye(4)[labels] - 0.3, labels


def one_class_each(inputs, labels):
    """The first site has a single row."""
    sites = [np.arange(1), *(np.flatnonzero(labels[1:] == label) + 1 for label in np.unique(labels))]
    return [(inputs[rows], labels[rows]) for rows in sites]


def expected(model, inputs, labels):
    scores = model(torch.tensor(inputs)).detach().reshape(len(labels), -1)
    scores = torch.hstack([0 * scores, scores]) if scores.shape[1] == 1 else scores
    chances, predicted, is_binary = scores.softmax(1).numpy(), scores.argmax(1).numpy(), scores.shape[1] == 2
    options = {"average": "binary" if is_binary else "macro", "zero_division": 0}
    values = theirs.precision_recall_fscore_support(labels, predicted, **options)[:3]
    auc = theirs.roc_auc_score(labels, chances[:, 1] if is_binary else chances, multi_class="ovr")
    return dict(zip(NAMES, [auc, *values, theirs.balanced_accuracy_score(labels, predicted)], strict=True)), predicted


def with_logits(output, labels):
    return F.binary_cross_entropy_with_logits(output[:, 0], labels.double())


@pytest.mark.parametrize(
    ("model", "loss", "classes", "form"),
    [
        ("logistic", None, 2, np.asarray),
        ("logistic", None, 2, csr_array),
        ("two-layer-logistic", None, 2, np.asarray),
        ("softmax", None, 2, np.asarray),
        ("softmax", None, 4, csr_array),
        ("sigmoid-linear", None, 3, np.asarray),
        (nn.Linear(4, 3), F.cross_entropy, 3, np.asarray),
        (nn.Linear(4, 1), with_logits, 2, np.asarray),
    ],
)
@pytest.mark.parametrize("own_tests", [False, True])
def test_metrics_are_scikit_learns_with_one_class_at_each_site(model, loss, classes, form, own_tests):
    train, test = draw(600, classes), draw(300, classes, seed=1)
    shards, tests = ([(form(x), y) for x, y in one_class_each(*rows)] for rows in (train, test))
    problem = tw.Problem(model, loss, shards, test=tests if own_tests else (form(test[0]), test[1]), metrics=NAMES)
    result = tw.run(problem, tw.DSGD(lr=0.2), "complete", steps=20, eval_every=20, dtype="float64")
    for prefix, rows in (("", train), ("test_", test)):
        values, predicted = expected(result.model, *rows)
        assert {name: result.metrics[-1][prefix + name] for name in NAMES} == pytest.approx(values, abs=1e-9)
    assessment = result.summary["methods"]["dsgd"]["runs"][0]["assessment"]
    assert assessment["confusion"] == theirs.confusion_matrix(test[1], predicted).tolist()
    assert assessment["site_rows"] == ("test" if own_tests else "training")
    sites = one_class_each(*(test if own_tests else train))
    right = np.concatenate([expected(result.model, *rows)[1] == rows[1] for rows in [test if own_tests else train]])
    assert sum(site["accuracy"] * site["rows"] for site in assessment["sites"]) == pytest.approx(right.sum())
    assert [site["rows"] for site in assessment["sites"]] == [len(labels) for _, labels in sites]
    assert not any("auc" in site for site in assessment["sites"])


SPREADS = {
    "plain": lambda scores: scores,
    "ties": np.round,
    "all alike": lambda scores: 0 * scores,
    "crowded": lambda scores: 1e6 + 1e-7 * scores,
    "one far out": lambda scores: np.append(scores[1:] * 1e-30, np.inf),
    "heavy tails": lambda scores: np.sinh(100 * scores),
}


@pytest.mark.parametrize("spread", SPREADS)
@pytest.mark.parametrize("share", [0.5, 0.001])
def test_the_area_keeps_its_bound_however_the_scores_lie(spread, share):
    rng = np.random.default_rng(0)
    labels = rng.random(50_000) < share
    scores = SPREADS[spread](rng.normal(size=len(labels)) + labels)
    exact = theirs.roc_auc_score(labels, np.nan_to_num(scores))
    assert areas(scores[:, None], labels[:, None], lambda ours: ours)[0] == pytest.approx(exact, abs=TOLERANCE)


def test_scores_that_are_no_numbers_have_no_area():
    assert np.isnan(areas(np.array([[np.nan], [0.0], [1.0]]), np.array([[True], [False], [True]]), np.asarray)[0])


def test_errors_of_a_regression_are_over_all_rows():
    inputs = draw(50, 2)[0]
    targets = inputs @ [1, 2, 3, 4] + 0.5
    shards = [(inputs[rows], targets[rows]) for rows in (slice(1), slice(1, 40), slice(40, 50))]
    problem = tw.Problem("softmax", None, shards, metrics={"RMSE": "rmse", "mae": "MAE", "one": lambda *_: 1.0})
    result = tw.run(problem, tw.DSGD(lr=0.01), "ring", steps=5, dtype="float64")
    predicted, last = result.model(torch.tensor(inputs)).detach()[:, 0], result.metrics[-1]
    assert last["RMSE"] == pytest.approx(theirs.root_mean_squared_error(targets, predicted))
    assert (last["mae"], last["one"]) == pytest.approx((theirs.mean_absolute_error(targets, predicted), 1))


@pytest.mark.parametrize(
    ("metrics", "is_regression", "cause"),
    [(["auc"], True, "is for a classifier"), (["rmse"], False, "is for regression"), (["aucc"], False, "mean 'auc'")],
)
def test_a_metric_that_does_not_fit_is_refused(metrics, is_regression, cause):
    inputs, labels = draw(20, 2)
    shards = [(inputs, labels + 0.5 * is_regression)]
    with pytest.raises(tw.InputError, match=cause):
        tw.run(tw.Problem("softmax", None, shards, metrics=metrics), tw.DSGD(lr=0.1), "ring", steps=1)


@pytest.mark.parametrize("weights", ["balanced", {1: 5.0}, [0.5, 2.0]])
def test_class_weights_give_scikit_learns_model_with_one_class_at_each_site(weights):
    inputs, labels = draw(200, 2)
    shards = one_class_each(inputs, labels)
    problem = tw.Problem("logistic", None, shards, l2=0.1, weighting="size", class_weight=weights)
    result = tw.run(problem, tw.GNSD(lr=0.3, batch_size="full"), "complete", steps=300, eval_every=300, dtype="float64")
    theirs_weights = dict(enumerate(weights)) if isinstance(weights, list) else weights
    fitted = LogisticRegression(C=1 / (0.1 * 200), fit_intercept=False, class_weight=theirs_weights, tol=1e-10)
    assert result.model.weight.detach().numpy() == pytest.approx(fitted.fit(inputs, labels).coef_, abs=1e-5)
    assert result.metrics[-1]["accuracy"] == pytest.approx(fitted.score(inputs, labels))


def test_weighted_batches_are_the_same_from_a_dataset_and_from_arrays():
    inputs, labels = map(torch.tensor, draw(60, 3))
    pairs, model = list(zip(inputs.chunk(3), labels.chunk(3), strict=True)), nn.Linear(4, 3).double()
    losses = [
        tw.run(tw.Problem(model, F.cross_entropy, shards, class_weight=weights), tw.DSGD(lr=0.1), "ring", steps=3)
        for shards, weights in (
            (pairs, "balanced"),
            ([torch.utils.data.TensorDataset(*pair) for pair in pairs], "balanced"),
            (pairs, (20 / labels.bincount().double()).numpy()),
        )
    ]
    assert [result.metrics[-1]["loss"] for result in losses] == pytest.approx([losses[0].metrics[-1]["loss"]] * 3)


@pytest.mark.parametrize(
    ("weights", "loss", "cause"),
    [
        ("even", None, "must be"),
        ([1.0], None, "1 weights"),
        ({2: 1.0}, None, "unknown class"),
        ([-1, 1], None, "not negative"),
        ("balanced", with_logits, "its own weighing"),
    ],
)
def test_bad_class_weights_are_refused(weights, loss, cause):
    problem = tw.Problem(nn.Linear(4, 1) if loss else "logistic", loss, [draw(20, 2)], class_weight=weights)
    with pytest.raises(tw.InputError, match=cause):
        tw.run(problem, tw.DSGD(lr=0.1), "ring", steps=1)


def test_either_of_two_classes_may_be_the_positive_one():
    inputs, labels = draw(300, 2)
    shards = one_class_each(inputs, labels)
    result = tw.run(tw.Problem("logistic", None, shards, metrics=["f1"], positive=0), tw.DSGD(lr=0.2), "ring", steps=20)
    predicted = expected(result.model.double(), inputs, labels)[1]
    assert result.metrics[-1]["f1"] == pytest.approx(theirs.f1_score(labels, predicted, pos_label=0))
    assert result.metrics[-1]["f1"] != pytest.approx(theirs.f1_score(labels, predicted))
    with pytest.raises(tw.InputError, match="positive must be 0 or 1"):
        tw.Problem("logistic", None, shards, positive=2)


def test_a_metric_that_has_no_value_at_one_agent_is_not_a_number():
    def share_of_ones(output, labels):
        return labels.double().mean() if labels.any() else None

    shards = one_class_each(*draw(60, 2))
    problem = tw.Problem(nn.Linear(4, 2).double(), F.cross_entropy, shards, metrics={"ones": share_of_ones})
    assert np.isnan(tw.run(problem, tw.DSGD(lr=0.1), "ring", steps=1).metrics[-1]["ones"])
