"""`--jobs`: runs side by side give the files of runs in turn, and stop and resume as those do."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support import THINWIRE, finish, make_instance, timeless, write_experiment

import thinwire as tw
from thinwire.report import read_results
from thinwire.store.metrics import read_metrics
from thinwire.testing.problem import shards
from thinwire.training import sharing

OWN_METHOD = """
import os, pathlib, time
import thinwire as tw

HERE = pathlib.Path(__file__).parent

class Slow(tw.DSGD):
    name = "slow"

    def step(self, s, t, objective, network):
        if t == 15 and (HERE / "fail").exists() and self.lr.value == 0.02:
            raise tw.RunError("this method has failed")
        if t >= 15 and (HERE / "linger").exists():
            (HERE / f"lingering-{os.getpid()}").touch()
            time.sleep(0.1)
        super().step(s, t, objective, network)
"""


def write_sweep(folder, **changes):
    (folder / "own.py").write_text(OWN_METHOD)
    methods = [{"name": "own.py:Slow", "lr": {"sweep": [0.01, 0.02, 0.03]}}]
    return write_experiment(folder, **{"steps": 300, "checkpoint_every": 10, "method": methods, **changes})


def results_in(out):
    """All that each case's folder says, except for the times."""
    found = {}
    for file in sorted(out.rglob("summary.json")):
        summary = json.loads(file.read_text())
        models = {model.name: model.read_bytes() for model in file.parent.glob("models/*")}
        found[file.parent.relative_to(out)] = (timeless(read_metrics(file.parent)), summary["methods"], models)
    return found


@pytest.mark.slow
def test_runs_side_by_side_give_the_results_of_runs_in_turn(cli, tmp_path):
    methods = [{"name": "own.py:Slow", "lr": 0.01}, {"name": "docom", "lr": {"sweep": [0.05, 1e15]}}]
    network = {"topology": {"sweep": ["ring", "star"]}}
    path = write_sweep(tmp_path, steps=40, seeds=[3, 1], method=methods, network=network)
    said = {}
    for jobs in (1, 3):
        status, _, said[jobs] = cli("run", path, "--out", tmp_path / str(jobs), "--jobs", jobs, "--no-report")
        assert status == 1  # one method diverges
    assert len(results_in(tmp_path / "1")) == 2
    assert results_in(tmp_path / "3") == results_in(tmp_path / "1")
    assert said[3].count("diverged at") == said[1].count("diverged at") > 0


@pytest.mark.parametrize("runs_left", [[1, 0], [1], [5, 2]])
def test_resuming_restores_the_order_of_runs_that_a_kill_left_mixed(cli, tmp_path, runs_left):
    path, out = write_sweep(tmp_path, steps=10, seeds=[3, 1]), tmp_path / "out"
    assert cli("run", path, "--out", out, "--no-report")[0] == 0
    unbroken = results_in(out)

    header, *lines = (out / "metrics.csv").read_bytes().splitlines(keepends=True)
    per_run = len(lines) // 6
    left = [line for run in runs_left for line in lines[run * per_run : (run + 1) * per_run]]
    (out / "metrics.csv").write_bytes(b"".join([header, *left]))
    summary = json.loads((out / "summary.json").read_text())
    del summary["methods"]["own.py:slow lr=0.01"]["runs"][0]
    (out / "summary.json").write_text(json.dumps(summary))

    assert cli("run", path, "--out", out, "--resume", "--no-report")[0] == 0
    assert results_in(out) == unbroken


def start_lingering(path, out, command=("run", "--no-report")):
    """Start a sweep, and return it with its two workers once both are in mid-run."""
    (path.parent / "linger").touch()
    command = [*THINWIRE, *command, path, "--out", out, "--jobs", 2]
    job = subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True, process_group=0)
    while len(marks := list(path.parent.glob("lingering-*"))) < 2:
        assert job.poll() is None, job.stderr.read()
        time.sleep(0.05)
    return job, [psutil.Process(int(mark.name.partition("-")[2])) for mark in marks]


def press_ctrl_c(job, workers):
    for process in (job, *workers):
        process.send_signal(signal.SIGINT)


ENDS = {
    "Ctrl-C": (press_ctrl_c, 1, "stopped and saved"),
    "SIGTERM": (lambda job, workers: job.terminate(), 143, "on SIGTERM, stopped and saved"),
    "kill": (lambda job, workers: job.kill(), -9, ""),
    "a worker's kill": (lambda job, workers: workers[0].kill(), 1, "a worker was killed"),
}


@pytest.mark.slow
@pytest.mark.usefixtures("new_interpreters")
@pytest.mark.parametrize("end", ENDS)
def test_a_sweep_that_is_ended_leaves_no_worker_and_resumes_exactly(cli, tmp_path, end):
    path = write_sweep(tmp_path)
    stop, status, words = ENDS[end]
    job, workers = start_lingering(path, tmp_path / "out")
    stop(job, workers)
    errors = job.communicate(timeout=200)[1]  # which returns only once the workers have closed the pipe too
    assert (job.returncode, words in errors, "Traceback" in errors) == (status, True, False), errors
    if "saved" in words:
        assert [run["status"] for series in read_results(tmp_path / "out").series.values() for run in series.runs] == [
            "stopped"
        ] * 2

    (tmp_path / "linger").unlink()
    jobs = 2 if end == "kill" else 1
    assert cli("run", path, "--out", tmp_path / "out", "--resume", "--jobs", jobs, "--no-report")[0] == 0
    assert cli("run", path, "--out", tmp_path / "unbroken", "--no-report")[0] == 0
    assert results_in(tmp_path / "out") == results_in(tmp_path / "unbroken")


@pytest.mark.slow
def test_an_error_in_one_run_ends_the_sweep_with_its_words(cli, tmp_path):
    (tmp_path / "fail").touch()
    status, _, errors = cli("run", write_sweep(tmp_path), "--out", tmp_path / "out", "--jobs", 2, "--no-report")
    assert status == 1
    assert "error: this method has failed" in errors


@pytest.mark.slow
def test_searches_side_by_side_make_the_trials_of_searches_in_turn(cli, tmp_path):
    path = write_sweep(tmp_path, steps=20, method=[{"name": "own.py:Slow", "lr": 0.01}, {"name": "docom", "lr": 0.05}])
    for jobs in (1, 2):
        assert cli("tune", path, "--out", tmp_path / str(jobs), "--trials", 10, "--jobs", jobs)[0] == 0
    for name in ("trials.csv", "tuned.toml"):
        assert (tmp_path / "2" / name).read_text() == (tmp_path / "1" / name).read_text()


@pytest.mark.slow
@pytest.mark.usefixtures("new_interpreters")
def test_painters_draw_the_report_that_one_process_does(cli, tmp_path):
    out = tmp_path / "out"
    (tmp_path / "random.py").write_text("open('was imported', 'w')")
    command = [Path(sys.executable).with_name("thinwire")]  # which, unlike `python -m`, does not look in that folder
    finish([*command, "run", write_experiment(tmp_path), "--out", out, "--jobs", 2], cwd=tmp_path)
    assert not (tmp_path / "was imported").exists()
    assert cli("report", out, "--out", tmp_path / "alone")[0] == 0
    assert (out / "report.html").read_bytes() == (tmp_path / "alone" / "report.html").read_bytes()


@pytest.mark.parametrize(
    ("asked", "runs", "seconds", "free_cores", "fitting", "expected"),
    [
        (None, 8, 60, 4, 9, 4),
        (None, 3, 60, 4, 9, 3),
        (None, 8, 60, 2, 9, 2),
        (None, 8, 60, 4, 0, 1),
        (None, 8, 0.5, 4, 9, 1),
        (6, 8, 0.5, 1, 0, 6),
    ],
)
def test_how_many_runs_go_at_once(monkeypatch, asked, runs, seconds, free_cores, fitting, expected):
    monkeypatch.setattr(sharing, "core_count", lambda: 4)
    monkeypatch.setattr(sharing, "memory_limit", lambda: 2**40)
    monkeypatch.setattr(sharing.CoreWatch, "free", lambda watch: free_cores)
    monkeypatch.setattr(sharing, "processes_that_fit", lambda each_needs: fitting)
    instance = make_instance(tw.Problem("logistic", None, shards(4)))
    method = instance.prepare(tw.DSGD(lr=0.1))
    assert sharing.Sharing(runs, asked).at_once(instance, method, runs, seconds) == expected


@pytest.mark.slow
@pytest.mark.usefixtures("new_interpreters")
def test_a_search_whose_worker_is_killed_fails_and_keeps_its_trials(tmp_path):
    methods = [{"name": "own.py:Slow", "label": label, "batch_size": size} for label, size in (("a", 2), ("b", 3))]
    path = write_sweep(tmp_path, steps=16, method=[method | {"lr": 0.01} for method in methods])
    job, workers = start_lingering(path, tmp_path / "out", ("tune", "--budget", "10m"))
    time.sleep(2)  # in which both finish a few trials
    workers[0].kill()
    errors = job.communicate(timeout=200)[1]
    assert (job.returncode, "a worker was killed" in errors, "Traceback" in errors) == (1, True, False), errors
    assert len((tmp_path / "out" / "trials.csv").read_text().splitlines()) > 1
    assert not (tmp_path / "out" / "tuned.toml").exists()
