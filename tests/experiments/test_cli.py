import json
import logging
import tomllib

import pytest
from support import ROOT, TINY, write_experiment

from thinwire.experiments.search import _signed_log
from thinwire.report import read_results

DOCOM = {"name": "docom", "lr": 0.05}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"step": 5}, "unknown key 'step'. Did you mean 'steps'?"),
        ({"data": {"agnets": 3}}, "unknown key 'data.agnets'. Did you mean 'data.agents'?"),
        ({"model": {"l3": 1}}, "unknown key 'model.l3'"),
        ({"model": {"l2": -1}}, "model.l2 must be greater than or equal to 0, not -1"),
        ({"model": {"name": "lenet"}}, "Did you mean 'lenet5'?"),
        ({"model": {"name": "gone.py:make"}}, "gone.py does not exist"),
        ({"method": [DOCOM | {"lr": -0.1}]}, "method 'docom': lr: must be a number above 0"),
        ({"method": [DOCOM | {"lr": {"value": 0.1, "warm_up": 5}}]}, "Did you mean 'warmup'?"),
        ({"method": [DOCOM | {"name": "docomm"}]}, "Did you mean 'docom'?"),
        (
            {"method": [DOCOM, {"name": "cfgd-1", "compressor": "top-k:1"}]},
            "method 'cfgd-1': compressor top-k:1 is biased",
        ),
        ({"method": [DOCOM | {"batch_size": 10**12}]}, "needs about"),
        ({"method": []}, "there is no method"),
        ({"data": {"agents": 62}}, "62"),
        ({"data": {"source": "gone.csv"}}, "gone.csv"),
        ({"data": {"source": "digits"}}, "logistic is binary, but digits has 10 classes"),
        ({"data": {"source": "huge.libsvm"}}, "2,000,000,000"),
        ({"network": {"topology": "random:0.01"}}, "the graph is disconnected"),
        ({"network": {"topology": "gone.txt"}}, "gone.txt"),
        ({"network": None}, "docom needs a graph"),
        ({"steps": None}, "steps is missing"),
        ({"steps": 1.5}, "steps must be a valid integer"),
        ({"format": 2}, "needs a newer thinwire"),
        ({"report": {"target": "acuracy>=0.9"}}, "Did you mean 'accuracy'?"),
        ({"report": {"target": "worst_loss<=0.1"}}, 'worst_agent = ["loss"]'),
    ],
)
def test_bad_input_is_refused_before_training(cli, tmp_path, changes, message):
    (tmp_path / "huge.libsvm").write_text("1 1:1 2000000000:1\n-1 2:1\n" * 5)
    status, _, errors = cli("run", write_experiment(tmp_path, **changes), "--out", tmp_path / "out")
    assert (status, errors.count("experiment.toml"), (tmp_path / "out").exists()) == (2, 1, False)
    assert message in errors


@pytest.mark.parametrize(("text", "message"), [(None, "gone.toml"), ("steps = \n", "line 1")])
def test_a_missing_or_broken_file(cli, tmp_path, text, message):
    if text:
        (tmp_path / "gone.toml").write_text(text)
    status, _, errors = cli("run", tmp_path / "gone.toml", "--out", tmp_path / "out")
    assert (status, message in errors) == (2, True)


def test_a_divergence_is_reported_and_the_rest_is_kept(cli, tmp_path):
    methods = [{"name": "dsgd", "lr": 1e4, "label": "[red]wild"}, DOCOM]
    status, output, errors = cli("run", write_experiment(tmp_path, method=methods), "--out", tmp_path / "out")
    assert (status, "[red]wild" in output, str(tmp_path / "out" / "report.html") in output) == (1, True, True)
    assert "[red]wild: agent 0 diverged at step 10. Lower lr" in errors
    assert "docom: step 20/20, loss 0." in errors
    assert [row["step"] for row in read_results(tmp_path / "out").rows] == [0, 0, 10, 20]
    status, output, _ = cli("report", tmp_path / "out", "--target", "loss<=0.69", "--bandwidth", "1kbit")
    assert (status, "loss<=0.69" in output) == (0, True)


def test_a_terminal_gets_a_bar(cli, tmp_path, monkeypatch, no_report):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    errors = cli("run", write_experiment(tmp_path), "--out", tmp_path / "out")[2]
    assert ("━" in errors, "20/20" in errors, "loss 0." in errors) == (True, True, True)


@pytest.mark.slow
def test_the_demo(cli, tmp_path, monkeypatch, no_report):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs" / "demo").mkdir(parents=True)
    assert cli("demo")[0] == 0
    final = {row["method"]: row["worst_test_accuracy"] for row in read_results(tmp_path / "runs" / "demo-2").rows}
    assert list(final) == ["DoCoM", "BEER", "CHOCO-SGD", "DSGD"]
    assert final["DoCoM"] > 0.9


def test_list(cli):
    status, output, _ = cli("list")
    assert status == 0
    assert all(
        name in output for name in ("det-marina", "sign-top-k:K", "torus", "lenet5", "fashion-mnist", "dirichlet")
    )


def test_inspect_covers_both_families_and_writes_nothing(cli, tmp_path):
    methods = [DOCOM | {"compressor": "top-k:3"}, {"name": "cfgd-1", "compressor": "rand-k:3"}]
    status, output, _ = cli("inspect", write_experiment(tmp_path, method=methods))
    text = " ".join(output.split())
    assert (status, [path.name for path in tmp_path.iterdir()]) == (0, ["experiment.toml"])
    gap, spread = 0.4607, 1.206  # of a ring of five
    gamma = 0.25 * gap * (1 - 0.25 / (8 * spread**2)) ** 0.5 / (259 * spread**2)
    facts = [
        "Shard sizes 13, 12, 12, 12, 12",
        f"ρ {gap}",
        "14 bytes a message, δ = 0.25",
        "step 56 ",
        f"γ∞ {gamma:.3g}",
    ]
    for fact in (*facts, "ω = 3", "12 up, 48 down", "(this sets the step size)", "Steps that theory asks for"):
        assert fact in text
    root, complexity = (float(part.split()[0]) for part in text.split("det(D)^(1/d) ")[1:])
    assert complexity == pytest.approx(3 / root, rel=1e-3)


@pytest.mark.parametrize("goal", [["--goal", "loss"], ["--target", "loss<=0.45", "--compression"]])
def test_tuning_beats_the_files_settings_and_its_output_runs(cli, tmp_path, no_report, goal):
    (tmp_path / "rows.libsvm").write_bytes(TINY.read_bytes())
    method = {"name": "docom", "lr": {"value": 0.02, "warmup": 2}, "compressor": "top-k:25%"}
    path = write_experiment(tmp_path, steps=300, data={"source": "rows.libsvm"}, method=[method])
    assert cli("tune", path, "--out", tmp_path / "a" / "b", "--trials", 14, *goal)[0] == 0
    first, *others = (line.split(",") for line in (tmp_path / "a" / "b" / "trials.csv").read_text().splitlines()[1:])
    assert "stopped early" in {cells[-3] for cells in others}
    best = min(float(cells[-1]) for cells in others if cells[-1])
    assert best < float(first[-1] or "inf")
    tuned = tmp_path / "a" / "b" / "tuned.toml"
    assert tomllib.loads(tuned.read_text())["method"][0]["lr"]["warmup"] == 2
    assert cli("run", tuned, "--out", tmp_path / "run")[0] == 0
    rows = read_results(tmp_path / "run").rows
    assert best == (
        rows[-1]["loss"] if "loss" in goal else next(r["bytes_per_agent"] for r in rows if r["loss"] <= 0.45)
    )
    assert cli("tune", path, "--out", tmp_path / "a" / "b")[0] == 2


def test_tuning_moves_paths_and_leaves_other_text_alone(cli, tmp_path):
    (tmp_path / "rows.csv").write_text("x,y,z,kind\n" + "1,2,3,test\n-1,0,1,source\n" * 10)
    data = {"source": "rows.csv", "label": "kind", "label_map": {"test": "yes", "source": "no"}}
    assert cli("tune", write_experiment(tmp_path, data=data), "--out", tmp_path / "out", "--trials", 1)[0] == 0
    tuned = tomllib.loads((tmp_path / "out" / "tuned.toml").read_text())["data"]
    assert not logging.getLogger("thinwire").filters  # which would swallow later runs' notes
    assert (tuned["source"], tuned["label_map"]) == ("../rows.csv", data["label_map"])


def test_the_scores_of_tuning_keep_the_order_of_negative_losses():
    scores = [_signed_log(loss) for loss in (-1e9, -2.0, -1.0, 0.0, 1e-20, 1.0, 1e9)]
    assert scores == sorted(set(scores))


def test_tuning_treats_divergence_as_a_result(cli, tmp_path):
    path = write_experiment(tmp_path, model={"l2": 1.0}, method=[{"name": "dsgd", "lr": 1e3}])
    status, _, errors = cli("tune", path, "--out", tmp_path / "out", "--trials", 3)
    assert (status, errors.count("diverged"), "no trial met the goal" in errors) == (1, 3, True)


def test_the_own_parts_example(cli, tmp_path, no_report):
    assert cli("run", ROOT / "examples" / "own-parts.toml", "--out", tmp_path, "--set", "steps=300")[0] == 0
    last = read_results(tmp_path).series["QuasiGlobalMomentum"].seeds[0][-1]
    assert (last["test_accuracy"] > 0.85, last["bytes_per_agent"]) == (True, 300 * 2 * (8 + 650))
    assert json.loads((tmp_path / "summary.json").read_text())["settings"]["method"][0]["compressor"] == "Int8()"
