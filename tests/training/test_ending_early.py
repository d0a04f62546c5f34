"""Targets, callbacks, and starting from a saved model."""

import numpy as np
import pytest
import torch
from support import timeless, train_file, write_experiment

import thinwire as tw

ROWS = torch.randn(3, 30, 2, generator=torch.Generator().manual_seed(0))
PROBLEM = tw.Problem("logistic", None, [(x, (x[:, 0] > 0).long()) for x in ROWS])


def train(method=None, **options):
    return tw.run(PROBLEM, method or tw.DSGD(lr=0.1), "ring", **{"steps": 40, "eval_every": 5} | options)


def test_a_target_ends_the_run_where_a_shorter_one_would_end_and_it_can_go_on(tmp_path, no_report):
    whole = train()
    step = next(row["step"] for row in whole.metrics if row["loss"] <= 0.55)
    assert 0 < step < 40
    for resume in (False, True):
        ended = train(stop_at="loss<=0.55", out=tmp_path, resume=resume)
        assert timeless(ended.metrics) == timeless(train(steps=step).metrics)
        assert torch.equal(ended.model.weight, train(steps=step).model.weight)
        record = ended.summary["methods"]["dsgd"]["runs"][0]
        assert (record["status"], record["message"]) == ("finished", f"reached loss<=0.55 at step {step}")
    assert timeless(train(out=tmp_path, resume=True).metrics) == timeless(whole.metrics)


def test_a_target_that_is_met_at_the_start_can_be_resumed(tmp_path, no_report):
    assert len(train(stop_at="loss<=5", out=tmp_path).metrics) == 1
    assert train(out=tmp_path, resume=True).metrics[-1]["step"] == 40


def test_the_last_row_has_the_mean_model_and_the_model_is_not_a_step_yet_to_be_drawn():
    result = train(stop_at="step>=5", mean_model=False, output="random", steps=10**6)
    assert [row["loss"] is None for row in result.metrics] == [True, False]
    assert torch.equal(result.model.weight, train(steps=5).model.weight)


@pytest.mark.parametrize(
    ("target", "options", "cause"),
    [
        ("los<=1", {}, "Did you mean 'loss'"),
        ("f1>=0.9", {}, "f1 among the metrics"),
        ("loss<1", {}, "cannot read"),
        ("test_accuracy>=0.9", {}, "test data"),
        ("worst_loss<=1", {}, "worst_agent"),
        ("loss<=1", {"mean_model": False}, "mean_model"),
    ],
)
def test_a_target_that_could_never_be_met_is_refused(target, options, cause):
    with pytest.raises(tw.InputError, match=cause):
        train(stop_at=target, **options)


@pytest.mark.parametrize(
    ("answer", "steps"), [(True, 10), (np.True_, 10), (torch.tensor(True), 10), (None, 40), (17, 40), ("logged", 40)]
)
def test_a_callback_sees_every_row_and_ends_a_run_with_true_alone(answer, steps):
    seen = []

    def callback(row):
        seen.append(row)
        return answer if row["step"] == 10 else None

    result = train([tw.DSGD(lr=0.1), tw.GNSD(lr=0.1)], callback=callback)
    assert seen == result.metrics
    assert [row["step"] for row in seen] == [*range(0, steps + 1, 5)] * 2
    assert (result.status, len(result.models)) == ("finished", 2)


def write_table(path, rows, header="size,colour,label"):
    path.write_text("\n".join([header, *rows]) + "\n")
    return str(path)


@pytest.fixture
def trained(tmp_path):
    rng = np.random.default_rng(0)
    rows = [f"{rng.normal(5, 2):.3f},{rng.choice(['red', 'green', 'blue'])},{'abc'[i % 3]}" for i in range(30)]
    data = {"source": write_table(tmp_path / "old.csv", [*rows, ",red,a"]), "standardize": True, "missing": "fill"}
    path = write_experiment(tmp_path, data=data | {"agents": 2}, model={"name": "softmax"})
    return path, train_file(path, out=tmp_path / "first")


def test_a_warm_start_begins_where_the_saved_model_ended_even_in_its_own_folder(trained, tmp_path):
    path, first = trained
    again = train_file(path, "model.init=first", "seeds=[0, 1]", out=tmp_path / "first", overwrite=True)
    assert again.rows[0]["loss"] == pytest.approx(first.rows[-1]["loss"])
    assert again.rows[0]["accuracy"] == again.rows[3]["accuracy"] == first.rows[-1]["accuracy"]


@pytest.mark.parametrize(
    ("settings", "is_noted"), [((), False), (("seed=1",), True), (("seed=1", "data.seed=0"), False)]
)
def test_a_warm_start_that_holds_out_other_rows_is_noted(tmp_path, caplog, settings, is_noted):
    path = write_experiment(tmp_path, data={"test_share": 0.3})
    train_file(path, out=tmp_path / "first")
    train_file(path, "model.init=first", *settings)
    assert ("now held out" in caplog.text) == is_noted


def test_a_folder_stands_for_its_best_setting(tmp_path):
    path = write_experiment(tmp_path, report={"best": "loss"})
    job = train_file(path, "method.lr={sweep=[1e-6, 0.05]}", out=tmp_path / "swept")
    assert torch.equal(tw.load(tmp_path / "swept").model.weight, job.models[1].weight)


def test_a_warm_start_keeps_the_meaning_of_inputs_and_classes(trained, tmp_path):
    rows = ["red,40,c", "green,,b", "red,30,b", "green,35,c"]
    new = write_table(tmp_path / "new.csv", rows, "Colour,size,label")
    job = train_file(trained[0], "model.init=first", f"data.source={new}", "model.l2=0")
    answers = tw.load(tmp_path / "first").predict(new)
    chances = [answers[f"probability_{row[-1]}"][place] for place, row in enumerate(rows)]
    assert job.rows[0]["loss"] == pytest.approx(-np.log(chances).mean(), rel=1e-5)


@pytest.mark.parametrize(
    ("rows", "header", "setting", "cause"),
    [
        (["1,pink,a", "2,red,b"], "size,colour,label", "", "no input for 'pink'"),
        (["1,red,a", "2,red,z"], "size,colour,label", "", "no class 'z'"),
        (["1,a", "2,b"], "size,label", "", "lacks the column 'colour'"),
        (["1,1,red,a", "1,2,red,b"], "age,size,colour,label", "", "no input for the column 'age'"),
        (["1,1,a", "2,2,b"], "size,colour,label", "", "takes text"),
        (["1,red,a", "2,red,b"], "size,colour,label", "model.name=mlp", "has the tensor"),
        (["1,red,a", "2,red,b"], "size,colour,label", "model.init=unti", "does not exist"),
        (["1,red,a", "2,red,b"], "size,colour,label", "model.init=new.csv", "is damaged"),
    ],
)
def test_a_warm_start_that_does_not_fit_is_refused(trained, tmp_path, rows, header, setting, cause):
    new = write_table(tmp_path / "new.csv", rows, header)
    with pytest.raises(tw.InputError, match=cause):
        train_file(trained[0], "model.init=first", f"data.source={new}", setting or "steps=1")
