import json
import math
import tomllib
from pathlib import Path

import numpy as np
import pytest

from thinwire.experiments.papers import PAPERS, cfgd, unreliable
from thinwire.experiments.papers.findings import cost_to_reach
from thinwire.experiments.papers.reproduction import load_paper
from thinwire.report import Results, read_results, tables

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


def curves(**speeds):
    rows = [
        {"method": label.replace("_", " "), "seed": 0, "step": step, "average_gradient": 1 / (speed * step)}
        for label, speed in speeds.items()
        for step in range(1, 1001)
    ]
    return Results(Path(), {}, rows)


def test_verdicts_follow_the_curves():
    results = curves(DCFGD_1=200, DCGD=1, **{"DCGD-mat": 4, "det-CGD 1": 400, "det-MARINA": 300})
    verdicts = cfgd.distributed({"a1a-40": results}).verdicts
    assert [(v.measured.split(" times")[0].split()[-1], v.holds) for v in verdicts] == [
        ("200", True),
        ("50", False),
        ("0.5", False),
        ("1.5", True),
    ]
    assert cost_to_reach(results, "DCGD", "average_gradient", 0.75, "step") == 1.5
    assert cost_to_reach(results, "DCGD", "average_gradient", 0, "step") == math.inf


def accuracies(**changed):
    """Each case's final accuracies for DoCoM and BEER: 90% and 50%, unless given. None stands for divergence."""

    def results(docom, beer=0.5):
        finals = {"DoCoM": docom, "BEER": beer}
        methods = {label: {"runs": [{"status": "finished" if end else "diverged"}]} for label, end in finals.items()}
        rows = [
            {"method": label, "seed": 0, "step": 9, "bytes_per_agent": 2000, "worst_test_accuracy": end or 0.99}
            for label, end in finals.items()
        ]
        return Results(Path(), {"methods": methods, "data": {"agents": 10}}, rows)

    return {case: results(*changed.get(case, [0.9])) for case in unreliable.TITLES}


@pytest.mark.parametrize(("index", "case"), list(enumerate(unreliable.CHANGES)))
def test_docom_keeps_its_accuracy_within_three_points_and_a_departed_class(index, case):
    def holds(accuracy, fixed=0.9):
        return unreliable.judge(accuracies(fixed=[fixed], **{case: [accuracy]})).verdicts[index].holds

    least = 0.77 if case == "departure" else 0.87
    assert [holds(0.99), holds(least + 0.001), holds(least - 0.001), holds(None)] == [True, True, False, False]
    assert [holds(0.9, fixed=0.51), holds(0.9, fixed=0.49), holds(0.9, fixed=None)] == [True, None, None]


@pytest.mark.parametrize(
    ("docom", "beer", "holds"),
    [(0.9, 0.889, True), (0.9, 0.891, None), (0.9, 0.909, None), (0.9, 0.911, False), (0.9, None, True)],
)
def test_docom_is_the_most_accurate_only_by_a_point_under_every_change(docom, beer, holds):
    assert unreliable.judge(accuracies(fixed=[0.9, 0.99], straggler=[docom, beer])).verdicts[-1].holds is holds


def test_the_comparison_shows_no_accuracy_for_a_diverged_method():
    rows = unreliable.judge(accuracies(loss=[None])).comparison.rows
    assert rows[:2] == [
        ["Fixed graph", *("90.0%", "2 kB", "50.0%", "2 kB")],
        ["Lossy links", "1 of 1 diverged", "", "50.0%", "2 kB"],
    ]


def test_the_comparison_is_printed_once_and_kept_for_reports(cli, tmp_path, no_report):
    output = cli("reproduce", "docom-unreliable", "--quick", "--out", tmp_path, *SHORT)[1]
    assert output.count("final test accuracy") == 1
    for cases in (["loss"], ["loss", "fixed"]):
        _, comparison, _ = tables([read_results(tmp_path / case) for case in cases])
        assert [row[0] for row in comparison.rows] == list(unreliable.TITLES.values())
