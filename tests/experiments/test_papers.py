import json
import tomllib

import numpy as np
import pytest

from thinwire.experiments.papers import PAPERS, unreliable
from thinwire.experiments.papers.reproduction import load_paper
from thinwire.report import read_results, tables

SHORT = ["--set", "method.steps=4", "--set", "eval_every=2"]
OFFLINE = {
    "docom-synthetic": SHORT,
    "docom-rates": [
        f"--case={name}" for name in ("nonconvex-1000", "nonconvex-3000", "convex-1000", "convex-3000", "exact")
    ],
}
OFFLINE["docom-mnist"] = [*SHORT, "--set", "data.source=digits"]
OFFLINE["docom-femnist"] = [*SHORT, "--set", "data.agents=2"]
OFFLINE["docom-unreliable"] = SHORT
REAL = {name: SHORT for name in PAPERS if name not in OFFLINE}


def write_writers(folder):
    """Two writers in LEAF's form, whose images are noise."""
    generator = np.random.default_rng(0)
    for part in ("train", "test"):
        users = {user: {"x": generator.integers(2, size=(6, 784)).tolist(), "y": [0, 1, 2] * 2} for user in "ab"}
        (folder / part).mkdir(parents=True)
        leaf = {"users": list(users), "num_samples": [6, 6], "user_data": users}
        (folder / part / "all_data_0.json").write_text(json.dumps(leaf))
    return folder


@pytest.mark.parametrize("name", PAPERS)
def test_each_experiment_ends_with_verdicts_and_a_figure(cli, tmp_path, no_report, request, name):
    if name in REAL:
        request.getfixturevalue("real_data")
    options = (OFFLINE | REAL)[name]
    if name == "docom-femnist":
        options = [*options, "--set", f"data.source={write_writers(tmp_path / 'writers')}"]
    status, output, errors = cli("reproduce", name, "--quick", "--out", tmp_path, "--set", "seed=0", *options)
    assert status == 0, errors
    verdicts = read_results(next(tmp_path.rglob("summary.json")).parent).summary["verdicts"]
    assert output.count("Verdicts") == 1
    assert all(any(map(str.isdigit, verdict["measured"])) for verdict in verdicts)
    assert (tmp_path / f"{name}.png").stat().st_size > 10_000


@pytest.mark.parametrize("name", PAPERS)
def test_each_experiment_prints_as_an_ordinary_file(cli, name):
    assert tomllib.loads(cli("reproduce", name, "--print")[1])["title"]
    assert name in cli("reproduce")[1]
    assert load_paper(PAPERS[name], False, (), ())


def test_a_full_run_says_how_long_it_will_take(cli, tmp_path, no_report):
    errors = cli("reproduce", "docom-synthetic", "--out", tmp_path, *SHORT)[2]
    assert errors.startswith("This takes about ")


def test_the_comparison_is_printed_once_and_kept_for_reports(cli, tmp_path, no_report):
    output = cli("reproduce", "docom-unreliable", "--quick", "--out", tmp_path, *SHORT)[1]
    assert output.count("final test accuracy") == 1
    for cases in (["loss"], ["loss", "fixed"]):
        _, comparison, _ = tables([read_results(tmp_path / case) for case in cases])
        assert [row[0] for row in comparison.rows] == list(unreliable.TITLES.values())
