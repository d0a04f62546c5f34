"""Losses, accuracies and metrics on whole shards."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from objectives.zoo import Custom
from support import make_instance
from torch import nn

import thinwire as tw

torch.manual_seed(0)
X, CLASS, WORDS = torch.randn(60, 4, dtype=torch.float64), torch.randint(3, (60,)), torch.randint(3, (60, 2))
BIT, THREE, ONE, SIX = CLASS % 2, nn.Linear(4, 3).double(), nn.Linear(4, 1).double(), nn.Linear(4, 6).double()
PROBABILITY, TAGGER = nn.Sequential(ONE, nn.Sigmoid()), nn.Sequential(SIX, nn.Unflatten(1, (2, 3)))
BEST, POSITIVE, TAGS = THREE(X).argmax(1), ONE(X)[:, 0] > 0, TAGGER(X).argmax(2)


def first_row(model, loss, targets, **options):
    problem = tw.Problem(model, loss, [(X[:25], targets[:25]), (X[25:], targets[25:])], test=(X, targets), **options)
    return tw.run(problem, tw.DSGD(lr=0.1), "ring", steps=1, worst_agent=True).metrics[0]


def contrastive(embeddings, labels):
    return (torch.cdist(embeddings, embeddings) * torch.where(labels[:, None] == labels, 1, -1)).mean()


ACCURACIES = {
    "ignored": (THREE, F.cross_entropy, CLASS.where(CLASS > 0, -100), (BEST == CLASS)[CLASS > 0]),
    "an ignored class": (THREE, lambda s, y: F.cross_entropy(s, y, ignore_index=0), CLASS, (BEST == CLASS)[CLASS > 0]),
    "ignored as 255": (
        THREE,
        nn.CrossEntropyLoss(ignore_index=255),
        CLASS.where(CLASS > 0, 255).byte(),
        (BEST == CLASS)[CLASS > 0],
    ),
    "labels from one": (THREE, lambda s, y: F.cross_entropy(s, y - 1), CLASS + 1, BEST == CLASS),
    "padded words": (TAGGER, lambda s, y: F.cross_entropy(s.mT, y, ignore_index=2), WORDS, (TAGS == WORDS)[WORDS < 2]),
    "margin": (THREE, F.multi_margin_loss, CLASS, BEST == CLASS),
    "one against the rest": (
        THREE,
        lambda s, y: F.binary_cross_entropy_with_logits(s, F.one_hot(y, 3).double()),
        CLASS,
        BEST == CLASS,
    ),
    "logits": (ONE, nn.BCEWithLogitsLoss(pos_weight=torch.tensor([3.0])), BIT[:, None].double(), POSITIVE == BIT),
    "probabilities": (PROBABILITY, lambda p, y: F.binary_cross_entropy(p[:, 0], y.double()), BIT, POSITIVE == BIT),
    "squared probabilities": (PROBABILITY, lambda p, y: (p[:, 0] - y).square().mean(), BIT, POSITIVE == BIT),
    "hinge": (ONE, lambda s, y: (1 - y * s[:, 0]).relu().mean(), 2 * BIT - 1, POSITIVE == BIT),
    "counts": (ONE, lambda s, y: F.poisson_nll_loss(s[:, 0], y), CLASS, None),
    "embeddings": (THREE, contrastive, CLASS, None),
    "soft labels": (THREE, F.cross_entropy, X[:, :3].softmax(1), None),
    "masked by hand": (TAGGER, lambda s, y: (F.cross_entropy(s.mT, y, reduction="none") * (y < 2)).mean(), WORDS, None),
}


@pytest.mark.parametrize("name", ACCURACIES)
def test_accuracy_means_what_the_loss_does(name):
    *problem, right = ACCURACIES[name]
    row, expected = first_row(*problem), None if right is None else pytest.approx(right.double().mean().item())
    columns = ("accuracy", "test_accuracy", "worst_accuracy", "worst_test_accuracy", "local_test_accuracy")
    assert [row[column] for column in columns] == [expected] * 5


def test_a_metric_gets_a_whole_shard_without_a_gradient(monkeypatch):
    monkeypatch.setattr("thinwire.objectives.chunking.CHUNK_BYTES", 1)
    row = first_row(THREE, F.cross_entropy, CLASS, metrics={"top": lambda output, _: output.numpy().max()})
    assert row["test_top"] == pytest.approx(THREE(X).max().item())


@pytest.mark.parametrize(("given", "run"), [(torch.float32, "float64"), (torch.float64, "float32")])
def test_a_loss_module_is_cast_with_the_model_and_the_callers_is_not(given, run):
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2, 5], dtype=given))
    problem = tw.Problem(nn.Linear(4, 3).to(given), loss, [(X, CLASS)])
    row = tw.run(problem, tw.DSGD(lr=0.1), "ring", steps=1, dtype=run).metrics[0]
    assert row["loss"] == pytest.approx(loss(problem.model(X.to(given)), CLASS).item(), rel=1e-5)


def test_a_long_run_of_ignored_labels_leaves_the_loss_pytorchs(monkeypatch):
    monkeypatch.setattr("thinwire.objectives.chunking.CHUNK_BYTES", 1)
    labels = CLASS.where(torch.arange(60) % 25 < 6, -100)
    assert first_row(THREE, F.cross_entropy, labels)["test_loss"] == pytest.approx(
        F.cross_entropy(THREE(X), labels).item()
    )


@pytest.mark.parametrize("loss", [F.cross_entropy, partial(F.cross_entropy, weight=torch.tensor([1.0, 2, 5]).double())])
def test_where_the_outputs_do_not_fit_the_run_says_what_is_approximated(loss, monkeypatch, caplog):
    instance = make_instance(tw.Problem(THREE, loss, [(X, CLASS.sort().values)]))
    exact = instance.objective.gradient(instance.start(), 1, "full")
    monkeypatch.setattr(
        "thinwire.objectives.chunking.CHUNK_BYTES", instance.objective.workload.profile.whole_pass.bytes_for(20)
    )
    monkeypatch.setattr("thinwire.objectives.chunking.MEMORY_SHARE", 0)
    parts = make_instance(tw.Problem(THREE, loss, [(X, CLASS.sort().values)])).objective.gradient(
        instance.start(), 1, "full"
    )
    assert (parts - exact).norm() < (1e-12 if loss is F.cross_entropy else 0.1 * exact.norm())
    assert caplog.text.count("means over random parts of up to 20 rows") == 1


def test_a_loss_over_pairs_of_rows_is_not_given_a_shard_that_it_cannot_hold():
    profile = make_instance(tw.Problem(THREE, contrastive, [(X, CLASS)])).objective.workload.profile
    assert profile.outputs.bytes_for(10**5) > 8 * 10**10
    assert (
        make_instance(tw.Problem(THREE, F.cross_entropy, [(X, CLASS)])).objective.workload.profile.outputs.per_pair == 0
    )


def test_state_that_no_buffer_holds_is_pointed_out(caplog):
    def count_calls(module, x):
        module.calls += 1
        return module.layer(x) * module.calls

    make_instance(tw.Problem(Custom(count_calls, layer=THREE, calls=0), F.cross_entropy, [(X, CLASS)]))
    assert "keeps something outside its parameters and buffers" in caplog.text


def test_a_buffer_that_begins_to_change_late_is_pointed_out(caplog):
    def note_large(module, x):
        if len(x) == 16:
            module.peak.copy_(x.max())
        return module.layer(x)

    model = Custom(note_large, layer=THREE)
    model.register_buffer("peak", torch.zeros(()), persistent=False)
    first_row(model, F.cross_entropy, CLASS)
    assert caplog.text.count("agents share the buffer 'peak'") == 1


def penalty():
    return THREE.weight.square().sum()


def test_a_loss_that_names_the_model_reads_the_copy_and_one_that_reaches_the_callers_is_refused():
    def norm(loss, **options):
        return first_row(THREE, loss, CLASS, **options)["grad_norm"]

    named = norm(lambda scores, y: F.cross_entropy(scores, y) + sum(p.square().sum() for p in THREE.parameters()))
    assert named == pytest.approx(norm(F.cross_entropy, l2=2))
    with pytest.raises(tw.InputError, match="reaches your own model's parameters"):
        norm(lambda scores, y: F.cross_entropy(scores, y) + penalty())


def test_frozen_layers_count_towards_a_chunks_memory():
    frozen = nn.Sequential(nn.Linear(4, 1000), nn.Tanh(), nn.Linear(1000, 4)).requires_grad_(False).double()
    assert (
        make_instance(
            tw.Problem(nn.Sequential(frozen, THREE), F.cross_entropy, [(X, CLASS)])
        ).objective.workload.profile.whole_pass.per_row
        > 16_000
    )


def test_outputs_may_hold_more_than_tensors_and_still_run_in_chunks():
    model = Custom(lambda m, x: {"scores": m.layer(x), "cache": object()}, layer=THREE)
    problem = tw.Problem(model, lambda output, y: F.cross_entropy(output["scores"], y), [(X, CLASS)])
    assert make_instance(problem).objective.workload.profile.separable_in_training
