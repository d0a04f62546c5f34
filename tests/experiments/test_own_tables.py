"""Runs in which each site has its own table, from `inspect` to `predict`."""

import os
import stat
import subprocess

import pandas as pd
import pytest
from data.tables import repeated
from sites.setting import LINE, write_sites
from support import THINWIRE, train_file, write_experiment

import thinwire as tw
from thinwire.cli.site_options import SiteOptions
from thinwire.experiments.experiment import load_experiments
from thinwire.experiments.jobs import make_job
from thinwire.transport.collectives import Collectives

HEADER = "age,pain,ward,smoker,label"
USUAL_NAMES = repeated(HEADER, {"30,1,day care,no,well": 6, "60,4,west,yes,ill": 6})
RARE = repeated(HEADER, {"35,1.0,Day Care,FALSE,well": 7, "70,4.0,isolation,TRUE,ill": 3})
DATA = {
    "source": "{agent}.csv",
    "agents": 2,
    "missing": "fill",
    "standardize": True,
    "classes": ["well", "ill"],
    "dictionary": {
        "Age": {"range": [20, 80], "missing": [999]},
        "pain": {"categories": [1, 2, 3, 4]},
        "smoker": {"categories": ["no", "yes"], "map": {"FALSE": "no", "TRUE": "yes"}},
    },
}


def experiment_in(folder, second=RARE, **data):
    (folder / "0.csv").write_text(USUAL_NAMES)
    (folder / "1.csv").write_text(second)
    return write_experiment(folder, data=DATA | data, model={"name": "logistic"}, method=[{"name": "dsgd", "lr": 0.1}])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    train_file(experiment_in(folder), out=folder / "run")
    return folder / "run"


def answers(run, *rows, **reading):
    frame = pd.DataFrame([row.split(",") for row in rows], columns=HEADER.split(",")[:-1])
    return tw.load(run).predict(frame, **reading)["probability_ill"].tolist()


def test_predictions_for_the_training_rows_give_the_runs_own_loss(tmp_path):
    experiment = experiment_in(tmp_path)
    last = train_file(experiment, "model.weighting=size", "model.l2=0", out=tmp_path / "run").rows[-1]
    table = pd.concat([pd.read_csv(tmp_path / name, dtype=str) for name in ("0.csv", "1.csv")], ignore_index=True)
    table.to_excel(tmp_path / "new.xlsx", index=False)
    table.to_stata(tmp_path / "new.dta", write_index=False)
    for rows in (table, tmp_path / "new.xlsx", tmp_path / "new.dta"):
        ill = tw.load(tmp_path / "run").predict(rows)["probability_ill"]
        chances = ill.where(table["label"] == "ill", 1 - ill)
        assert -chances.transform("log").mean() == pytest.approx(last["loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("row", "same"),
    [
        ("50,4,day care,yes", "50,4.0,DAY\xa0CARE,True"),
        ("50,4,isolation,no", "50,4,never seen,no"),
        ("50,4,isolation,no", "50,4,,no"),
        ("50,4,west,no", "999,4,west,no"),
        ("80,4,west,no", "130,4,west,no"),
        ("50,,west,no", "50,?,west,no"),
    ],
)
def test_predict_reads_cells_as_training_did(run, row, same):
    first, second, different = answers(run, row, same, "21,1,day care,no")
    assert first == pytest.approx(second, rel=1e-6)
    assert first != pytest.approx(different, rel=1e-3)


def test_predict_refuses_a_value_that_the_dictionary_lacks(run):
    with pytest.raises(tw.InputError, match="row 1, column 'pain': '5' is none of the categories"):
        answers(run, "50,4,west,no", "50,5,west,no")


def test_training_on_with_one_file_keeps_the_inputs(run, tmp_path):
    data = {"source": "1.csv", "agents": 2, "missing": "fill"}
    (tmp_path / "1.csv").write_text(RARE)
    model = {"name": "logistic", "init": str(run)}
    path = write_experiment(tmp_path, data=data, model=model, method=[{"name": "dsgd", "lr": 1e-12}])
    train_file(path, out=tmp_path / "run")
    rows = "50,4,isolation,TRUE", "999,2,west,no"
    assert answers(tmp_path / "run", *rows) == pytest.approx(answers(run, *rows), rel=1e-5)


def test_a_run_resumes_with_its_dictionary_and_no_other(tmp_path):
    experiment = experiment_in(tmp_path)
    train_file(experiment, "steps=2", out=tmp_path / "run")
    assert train_file(experiment, "steps=4", out=tmp_path / "run", resume=True).rows[-1]["step"] == 4
    with pytest.raises(tw.InputError, match=r"cannot resume: data\.dictionary\.age\.range was"):
        train_file(experiment, "data.dictionary.age.range=[0, 99]", out=tmp_path / "run", resume=True)


def test_inspect_shows_a_sites_facts_before_it_tries_a_link(cli, tmp_path, monkeypatch):
    experiment = experiment_in(tmp_path, source="{site}.csv", agents=3, dictionary={})
    (tmp_path / "b.csv").write_text(RARE)
    monkeypatch.setattr(SiteOptions, "try_links", lambda *_: print("trying the links") or True)
    arguments = "inspect", experiment, "--sites", write_sites(tmp_path, LINE), "--site"
    status, output, _ = cli(*arguments, "b", "--set", "model.class_weight=balanced")
    shown = " ".join(output.partition("trying the links")[0].split())
    assert status == 0
    assert "column 'age' count 10; mean 45.5; variance 257.25; size 45.5" in shown
    assert """column 'ward' categories ["Day Care"]; counts {"Day Care": 10}""" in shown
    assert 'rows of each class {"ill": 3, "well": 7}' in shown
    assert "isolation" not in output
    status, output, errors = cli(*arguments, "a")
    assert (status, "a.csv does not exist" in errors, "trying the links" in output) == (1, True, True)


class Listener(Collectives):
    """The first of two processes, which keeps what it would tell the other."""

    def __init__(self):
        super().__init__()
        self.size = 2
        self.told = []

    def gather(self, value, error=None):
        self.told.append(f"{value} {error}")
        return [value]


def test_the_cause_of_a_refusal_is_not_sent_to_other_processes(tmp_path, caplog):
    experiment = experiment_in(tmp_path)
    (tmp_path / "0.csv").write_text(USUAL_NAMES + "\nJane Doe,1,west,no,ill")
    job = make_job(load_experiments(experiment)[""], team := Listener(), None)
    with pytest.raises(tw.InputError, match="a data file was refused"):
        job.rehearse()
    assert "0.csv, line 14, column 'age': 'Jane Doe' is not a number" in caplog.text
    assert team.told == ["None a data file was refused. The output of the process that reads it says why"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "status", "words"),
    [("35,1,west,no,ill", 0, "3 of 11 rows have a value that no site named"), ("old,1,west,no,ill", 2, "'old' is not")],
)
def test_another_process_than_the_first_shows_its_own_notes_and_faults(tmp_path, no_report, row, status, words):
    command = [*THINWIRE, "run", experiment_in(tmp_path, f"{RARE}\n{row}"), "--out", tmp_path / "run", "--processes", 2]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr.count(words)) == (status, 1), done.stderr


@pytest.mark.parametrize("umask", [0o022, 0o007, 0o077], ids=oct)
def test_models_and_checkpoints_follow_the_umask(tmp_path, umask):
    before = os.umask(umask)
    try:
        train_file(experiment_in(tmp_path), out=tmp_path / "run")
    finally:
        os.umask(before)
    modes = {path.parts[-2]: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*.safetensors")}
    assert modes == {"models": 0o666 & ~umask, "1-dsgd-seed-0": 0o666 & ~umask}
