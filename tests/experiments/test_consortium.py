"""What a consortium does on the command line, apart from training at real sites."""

import csv
import re
import shlex
import tomllib

import numpy as np
import pandas as pd
import pytest
from sites.setting import LINE, write_sites
from sklearn.metrics import roc_auc_score
from support import train_file, write_experiment

import thinwire as tw
from thinwire.report import read_results, tables

TOGETHER = {"name": "gnsd", "lr": 0.1, "batch_size": "full"}
ALONE = {"name": "alone", "lr": 0.1, "batch_size": "full"}


@pytest.fixture
def folder(tmp_path):
    write_sites(tmp_path, LINE)
    for number, name in enumerate(LINE):
        draws = np.random.default_rng(number)
        for part, rows in (("train", 12), ("test", 100)):
            table = pd.DataFrame(draws.normal(size=(rows, 6)), columns=list("uvwxyz"))
            table["label"] = (table.sum(axis=1) + draws.normal(size=rows) > 0).astype(int)
            table.to_csv(tmp_path / f"{name}-{part}.csv", index=False)
    return tmp_path


def write(folder, methods, test="{site}-test.csv", **changes):
    data = {"source": "{site}-train.csv", "test": test, "agents": 3, "label": "label"}
    return write_experiment(folder, data=data, method=methods, **{"model": {"metrics": ["auc"]}} | changes)


def simulate(cli, folder, *options):
    arguments = ["run", folder / "experiment.toml", "--sites", folder / "sites.toml", "--out", folder / "out"]
    status, output, errors = cli(*arguments, "--no-report", *options)
    assert status == 0, errors
    return output


def table_named(folder, name):
    return next(table for table in tables([read_results(folder / "out")]) if table.name == name)


@pytest.mark.parametrize("test", ["{site}-test.csv", "a-test.csv"])
def test_each_sites_gain_is_measured_on_its_test_rows(cli, folder, test):
    write(folder, [ALONE, TOGETHER], test)
    output = simulate(cli, folder)
    assert all(title in output for title in ("Results over all sites", "95% interval", "What each site gains"))
    assert [path.name for path in (folder / "out" / "models").iterdir()] == ["2-gnsd-seed-0.safetensors"]
    for name, gains in zip(LINE, table_named(folder, "gains").records, strict=True):
        rows = pd.read_csv(folder / test.format(site=name))
        alone = {"source": f"{name}-train.csv", "agents": 1, "label": "label"}
        train_file(write_experiment(folder, data=alone, method=[TOGETHER]), out=folder / name)
        aucs = [roc_auc_score(rows.label, tw.load(folder / run).predict(rows).probability_1) for run in (name, "out")]
        found = [gains["auc_alone"], gains["auc_together"], gains["auc_gain"]]
        assert (gains["site"], gains["rows"]) == (name, 100)
        assert found == pytest.approx([*aucs, aucs[1] - aucs[0]], abs=1e-3)


def test_agents_alone_have_no_mean_model_and_ignore_the_networks_events(cli, folder):
    write(folder, [ALONE])
    simulate(cli, folder)
    undisturbed = read_results(folder / "out")
    assert {row[column] for row in undisturbed.rows for column in ("loss", "test_auc", "consensus_gap")} == {None}
    assert undisturbed.rows[-1]["bytes_per_agent"] == 0
    write(folder, [ALONE], network={"awake": 0.5})
    simulate(cli, folder, "--overwrite")
    assert read_results(folder / "out").series["alone"].pooled == undisturbed.series["alone"].pooled


def test_no_report_draws_nothing_and_leaves_no_stale_one(cli, folder):
    write(folder, [TOGETHER])
    assert "Report:" not in simulate(cli, folder)
    assert not (folder / "out" / "report.html").exists()
    assert cli("report", folder / "out")[0] == 0
    assert "Results over all sites" in (folder / "out" / "report.html").read_text()
    simulate(cli, folder, "--resume", "--set", "steps=30")
    assert {path.name for path in (folder / "out").iterdir()}.isdisjoint({"report.html", "figures", "tables"})


def test_lines_that_go_to_no_terminal_carry_the_time(cli, folder):
    write(folder, [TOGETHER | {"lr": 1e9}], model={"l2": 1})
    _, _, errors = cli(
        "run", folder / "experiment.toml", "--sites", folder / "sites.toml", "--out", folder / "o", "--no-report"
    )
    assert "note: " in errors
    assert all(re.match(r"\d{4}-\d\d-\d\dT[\d:.]{12}\+00:00 ", line) for line in errors.splitlines())


def tune(cli, folder, goal):
    options = ["--sites", folder / "sites.toml", "--out", folder / "tuning", "--trials", 10, "--goal", goal]
    status, output, errors = cli("tune", folder / "experiment.toml", *options)
    assert status == 0, errors
    with (folder / "tuning" / "trials.csv").open() as file:
        trials = [trial for trial in csv.DictReader(file) if trial["outcome"] == "finished"]
    return trials, shlex.split(output.splitlines()[-1])[2:]


@pytest.mark.parametrize("methods", [[TOGETHER], [TOGETHER, ALONE]])
@pytest.mark.parametrize(("goal", "pick"), [("test_auc", max), ("test_loss", min)])
def test_tune_aims_at_any_column_and_its_next_command_repeats_the_best_trial(cli, folder, methods, goal, pick):
    write(folder, methods)
    trials, next_command = tune(cli, folder, goal)
    assert len({trial["l2"] for trial in trials}) > 3
    assert cli(*next_command, "--no-report")[0] == 0
    found = {}
    for summary in (folder / "tuning" / "run").glob("**/summary.json"):
        found |= {label: each.pooled[0][goal] for label, each in read_results(summary.parent).series.items()}
    names = [method["name"] for method in methods]
    best = {name: pick(float(trial[goal]) for trial in trials if trial["method"] == name) for name in names}
    assert found == pytest.approx(best, rel=1e-5)
    cases = [read_results(path.parent) for path in (folder / "tuning" / "run").glob("**/summary.json")]
    assert ("gains" in [table.name for table in tables(cases)]) == (ALONE in methods)


def test_a_sweep_over_what_is_searched_becomes_one_search(cli, folder):
    write(folder, [TOGETHER | {"lr": {"sweep": [0.01, 0.1, 1]}, "batch_size": {"sweep": [4, 8]}}])
    trials, _ = tune(cli, folder, "loss")
    tuned = tomllib.loads((folder / "tuning" / "tuned.toml").read_text())["method"]
    assert [method["label"] for method in tuned] == ["gnsd batch_size=4", "gnsd batch_size=8"]
    assert trials[0]["lr"] == "0.1"


def test_a_setting_that_diverged_is_named_though_only_the_best_is_shown(cli, folder):
    path = write(folder, [TOGETHER | {"lr": {"sweep": [0.1, 1e9]}}], model={"l2": 1}, report={"best": "loss"})
    status, _, errors = cli("run", path, "--sites", folder / "sites.toml", "--out", folder / "o", "--no-report")
    assert status == 1
    assert errors.splitlines()[-1].endswith("note: gnsd lr=1000000000.0 diverged")


def test_the_penalty_is_not_searched_for_a_goal_that_includes_it(cli, folder):
    write(folder, [TOGETHER])
    trials, _ = tune(cli, folder, "loss")
    assert "l2" not in trials[0]
    assert tomllib.loads((folder / "tuning" / "tuned.toml").read_text())["model"]["l2"] == 0.01


@pytest.mark.parametrize(("goal", "words"), [("test_f1", "f1 among the metrics"), ("test_acc", "unknown goal")])
def test_a_goal_that_is_not_measured_is_refused(cli, folder, goal, words):
    path = write(folder, [TOGETHER])
    status, _, errors = cli("tune", path, "--sites", folder / "sites.toml", "--out", folder / "o", "--goal", goal)
    assert status == 2
    assert words in errors
