"""`thinwire predict` and `tw.load`."""

import csv
import shutil
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import dump_svmlight_file
from support import ROOT, train_file, write_experiment

import thinwire as tw
from thinwire.data import DataSettings, load_data
from thinwire.report import read_results

NEW = "id,size,colour\na,1.5,red\nb,,blue\nc,7.25,\nd,3,green\n"
NETWORK = """
from torch import nn

def make(shape, classes):
    return nn.Sequential(nn.Dropout(), nn.Linear(shape[0], classes))
"""


def write_table(folder, labels=("no", "yes"), gaps=True):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"size": rng.normal(5, 2, 60).round(2), "colour": rng.choice(["red", "green", "blue"], 60)})
    table["label"] = [labels[int(size) % len(labels)] for size in table["size"]]
    if gaps:
        table.loc[3, "size"] = table.loc[4, "colour"] = None
    table.to_csv(folder / "old.csv", index=False)
    return table


def train(folder, model="softmax", *assignments, **data):
    data = {"source": "old.csv", "agents": 2, "standardize": True, "missing": "fill"} | data
    method = [{"name": "dsgd", "lr": 0.05}]
    path = write_experiment(folder, data=data, model={"name": model, "l2": 0}, method=method)
    return train_file(path, *assignments, out=folder / "run").rows[-1]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    write_table(folder := tmp_path_factory.mktemp("trained"))
    train(folder)
    return folder / "run"


def predict(run, folder, text, **reading):
    (folder / "new.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return tw.load(run).predict(folder / "new.csv", **reading)


@pytest.mark.parametrize(
    ("model", "labels", "dtype"),
    [
        ("logistic", (-1, 1), "float32"),
        ("two-layer-logistic", ("no", "yes"), "float64"),
        ("mlp", ("a", "b", "c"), "float32"),
        ("network.py:make", (0.5, 1, 2), "float64"),
    ],
)
def test_predictions_for_the_training_rows_give_the_runs_own_figures(tmp_path, model, labels, dtype):
    table = write_table(tmp_path, labels)
    (tmp_path / "network.py").write_text(NETWORK)
    last = train(tmp_path, model, f"dtype={dtype}")
    predictor = tw.load(tmp_path / "run")
    answers = predictor.predict(tmp_path / "old.csv")
    assert predictor.classes == labels
    assert list(answers) == ["prediction", *(f"probability_{label}" for label in labels)]
    assert (answers["prediction"] == table["label"]).mean() == pytest.approx(last["accuracy"])
    chances = answers.iloc[:, 1:].to_numpy(float)[np.arange(60), [labels.index(label) for label in table["label"]]]
    assert -np.log(chances).mean() == pytest.approx(last["loss"], rel=1e-5 if dtype == "float32" else 1e-12)
    pd.testing.assert_frame_equal(predictor.predict(table[::-1]), answers[::-1])
    table.to_parquet(tmp_path / "same.parquet")
    pd.testing.assert_frame_equal(predictor.predict(tmp_path / "same.parquet"), answers)


def test_regression(tmp_path):
    table = write_table(tmp_path, (0.5, -2.25, 7))
    last = train(tmp_path, task="regression")
    answers = tw.load(tmp_path / "run").predict(table)
    assert list(answers) == ["prediction"]
    assert ((answers["prediction"] - table["label"]) ** 2).mean() == pytest.approx(last["loss"], rel=1e-5)


@pytest.mark.parametrize(
    "text",
    [
        "colour\tlabel\t Size \nRed\t\t1.5\nblue \tno\tNA\n?\t\t7.25\ngreen\t\t3\n",
        "Patients\n\nid;size;colour\r\n1.2;1,5;red\r\n\r\nb;-;blue\r\nc;7,25;\r\nd;3;green\r\n;;\r\n".encode("utf-16"),
        '\ufeff,"size","colour"\n0,"1.5","red"\n1,,blue\n2,7.25,N/A\n3,3.0,green',
    ],
)
def test_a_file_saved_another_way_gives_the_same_answers(run, tmp_path, text):
    pd.testing.assert_frame_equal(predict(run, tmp_path, text), predict(run, tmp_path, NEW))


def test_every_row_keeps_its_place(run, tmp_path):
    whole = predict(run, tmp_path, NEW)
    spaced = predict(run, tmp_path, NEW.replace("\nb", "\n,,\nb"))
    assert spaced.iloc[1].isna().all()
    pd.testing.assert_frame_equal(spaced.drop(1).reset_index(drop=True), whole)
    dropped = predict(run, tmp_path, NEW, missing="drop")
    assert dropped["prediction"].isna().tolist() == [False, True, True, False]
    pd.testing.assert_frame_equal(dropped.dropna(), whole.loc[[0, 3]])
    assert predict(run, tmp_path, "size,colour\n,red\n", missing="drop").isna().all(axis=None)


def test_an_empty_line_of_a_single_column_is_a_row(tmp_path):
    write_table(tmp_path)
    train(tmp_path, ignore=["colour"])
    assert predict(tmp_path / "run", tmp_path, "size\n1,5\n\n2\n\n")["prediction"].isna().tolist() == [0, 1, 0]


def test_files_without_a_header(tmp_path):
    table = write_table(tmp_path)[["label", "size", "colour"]]
    table.to_csv(tmp_path / "old.csv", index=False, header=False)
    train(tmp_path, columns=list(table))
    expected = tw.load(tmp_path / "run").predict(table)
    for part, header in ((table, False), (table[["size", "colour"]], False), (table[["colour", "size"]], True)):
        answers = predict(tmp_path / "run", tmp_path, part.to_csv(index=False, header=header))
        pd.testing.assert_frame_equal(answers, expected)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,size\na,1\n", "lacks the column 'colour'"),
        ("1,red\n", "none of the model's columns"),
        ("size,colour\n1,red\n2,pink\n", "line 3, column 'colour': no training row had the category 'pink'"),
        ("size,colour\nbig,red\n", "line 2, column 'size': the model takes a number here, not 'big'"),
        ("size,colour\n1,red\nbig,red\n", "line 3, column 'size': 'big' is not a number"),
        ("size,colour\n1,red\n1e300,red\n", "row 2 is not finite"),
        ("size,colour,Size\n1,red,2\n", "is repeated"),
        ("size,colour\n", "has no rows"),
    ],
)
def test_a_file_that_does_not_fit_is_named(run, tmp_path, text, cause):
    with pytest.raises(tw.InputError, match=cause):
        predict(run, tmp_path, text)


@pytest.mark.parametrize(("missing", "row"), [("refuse", ",red"), ("fill", "1,")])
def test_a_gap_that_training_never_met_is_not_made_up(tmp_path, missing, row):
    write_table(tmp_path, gaps=False)
    train(tmp_path, missing=missing)
    with pytest.raises(tw.InputError, match=r"line 2, column .*the value is missing"):
        predict(tmp_path / "run", tmp_path, f"size,colour\n{row}\n")


@pytest.mark.parametrize("kind", ["pixels", "numbers", "libsvm"])
def test_arrays_and_libsvm_files(tmp_path, kind):
    rng, labels = np.random.default_rng(0), np.arange(40) % 2
    inputs = rng.integers(0, 256, (40, 3, 3), np.uint8) if kind == "pixels" else rng.normal(3, 2, (40, 4))
    path = tmp_path / ("rows.svm" if kind == "libsvm" else "rows.npz")
    dump_svmlight_file(inputs, labels, str(path)) if kind == "libsvm" else np.savez(path, x=inputs, y=labels)
    last, predictor = train(tmp_path, source=path.name, missing="refuse"), tw.load(tmp_path / "run")
    for rows in (path, inputs, torch.from_numpy(inputs)):
        chances = predictor.predict(rows).to_numpy(float)[np.arange(40), 1 + labels]
        assert -np.log(chances).mean() == pytest.approx(last["loss"], rel=1e-5)
    with pytest.raises(tw.InputError, match="shape"):
        predictor.predict(inputs[:, :2])
    with pytest.raises(tw.InputError, match="uint8" if kind == "pixels" else "row 1: a value is not finite"):
        predictor.predict(inputs * np.nan)


def test_a_model_of_format_1():
    folder = ROOT / "tests" / "training" / "format-1" / "out"
    results = read_results(folder)
    rows = load_data(DataSettings(**results.summary["settings"]["data"]), folder.parent, 0).train
    for label, entry in results.summary["methods"].items():
        answers = tw.load(folder / entry["runs"][0]["model"]).predict(rows.inputs)
        right = answers.iloc[:, 1:].to_numpy().argmax(1) == rows.targets
        assert right.mean() == pytest.approx(results.series[label].final("accuracy"))


def test_a_models_file_is_enough_and_its_code_is_found_again(tmp_path, monkeypatch):
    table = write_table(tmp_path)
    (tmp_path / "network.py").write_text(NETWORK)
    train(tmp_path, "network.py:make")
    expected, elsewhere = tw.load(tmp_path / "run").predict(table), tmp_path / "far" / "away" / "still"
    elsewhere.mkdir(parents=True)
    moved = shutil.copy(next(tmp_path.glob("run/models/*")), elsewhere)
    with pytest.raises(tw.InputError, match=r"built by network\.py"):
        tw.load(moved)
    monkeypatch.chdir(tmp_path)
    pd.testing.assert_frame_equal(tw.load(moved).predict(table), expected)


def test_the_command_writes_no_formula_and_replaces_nothing_unasked(cli, tmp_path):
    write_table(tmp_path, ("=1+1", "@home", "-5 or less"))
    train(tmp_path)
    arguments = "predict", tmp_path / "run", tmp_path / "old.csv"
    assert cli(*arguments, "--out", tmp_path / "answers.csv")[0] == 0
    header, *rows = csv.reader((text := (tmp_path / "answers.csv").read_text()).splitlines())
    assert header == ["prediction", "probability_-5 or less", "probability_=1+1", "probability_@home"]
    assert len(rows) == 60
    assert {row[0] for row in rows} <= {"'=1+1", "'@home", "'-5 or less"}
    assert cli(*arguments)[1] == text
    assert "add --overwrite" in cli(*arguments, "--out", tmp_path / "answers.csv")[2]
    assert "take the place" in cli(*arguments, "--out", tmp_path / "old.csv", "--overwrite")[2]
    assert cli(*arguments, "--set", "data.missing=drop")[1].count("\n,,,") == 2
    assert "data.decimal" in cli(*arguments, "--set", "steps=3")[2]
    assert "Name a .csv file" in cli(*arguments, "--out", tmp_path / "answers.xlsx")[2]


def test_kept_columns_come_first_and_as_they_were_written(cli, run, tmp_path):
    (tmp_path / "new.csv").write_text(
        'ID,size,colour\n007,1.50,red\n,,\n=1+1,2,red\n,3,red\n"9007199254740993",4,red\n'
    )
    status, output, _ = cli("predict", run, tmp_path / "new.csv", "--keep", "id", "--keep", "size")
    header, *rows = csv.reader(output.splitlines())
    assert (status, header[:3]) == (0, ["ID", "size", "prediction"])
    assert [row[:2] for row in rows] == [
        ["007", "1.50"],
        ["", ""],
        ["'=1+1", "2"],
        ["", "3"],
        ["9007199254740993", "4"],
    ]
    assert [row[2:] for row in rows] == list(csv.reader(cli("predict", run, tmp_path / "new.csv")[1].splitlines()))[1:]


def test_kept_numbers_stay_whole_beside_a_gap(cli, run, tmp_path):
    ids = pd.array([2**53 + 1, None], "Int64")
    rows = pd.DataFrame({"id": ids, "size": [1.0, 2.0], "colour": "red"}, index=[7, 3])
    pd.testing.assert_series_equal(tw.load(run).predict(rows, keep="id")["id"], rows["id"])
    rows.to_parquet(tmp_path / "new.parquet", index=False)
    output = cli("predict", run, tmp_path / "new.parquet", "--keep", "id")[1]
    assert [row[0] for row in csv.reader(output.splitlines())] == ["id", str(2**53 + 1), ""]


@pytest.mark.parametrize(("keep", "words"), [("di", "unknown column 'di'"), ("prediction", "have one of that name")])
def test_a_column_that_cannot_be_kept_is_named(run, keep, words):
    with pytest.raises(tw.InputError, match=words):
        tw.load(run).predict(pd.DataFrame({"prediction": [0], "size": [1], "colour": ["red"]}), keep=[keep])


@pytest.mark.parametrize(
    ("sizes", "is_refused"),
    [([440], True), ([0.05, 0.04, 0.05, 0.06, 0.05], True), ([0.05], False), ([4, 5, 440], False), ([40], False)],
)
def test_a_column_in_other_units_is_refused(run, sizes, is_refused):
    rows = pd.DataFrame({"size": sizes, "colour": "red"})
    with pytest.raises(tw.InputError, match="'size': it seems to be in other units") if is_refused else nullcontext():
        assert len(tw.load(run).predict(rows)) == len(sizes)
