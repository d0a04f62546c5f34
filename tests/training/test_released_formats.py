"""The `format-*` folders were written by releases, and must never be written again."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from support import THINWIRE, finish, start_rank, train_file, wait_for

from thinwire.report import read_results
from thinwire.testing.processes import require_same_metrics

ALONE, SPREAD, CHANGING = (Path(__file__).with_name(name) for name in ("format-1", "format-1-processes", "format-2"))


def test_results_and_checkpoints_of_format_one_still_resume(tmp_path):
    shutil.copytree(ALONE / "out", tmp_path / "out")
    before = read_results(tmp_path / "out").rows
    resumed = train_file(ALONE / "experiment.toml", "steps=20", out=tmp_path / "out", resume=True).rows
    assert [row for row in resumed if row["step"] <= 10] == before
    unbroken = train_file(ALONE / "experiment.toml", "steps=20").rows
    assert [row["loss"] for row in resumed] == pytest.approx([row["loss"] for row in unbroken], rel=1e-9)


def unpack(folder, tmp_path):
    """Leaves the stopped run in `out`, and returns the rows of the unbroken one."""
    shutil.copytree(folder / "out", tmp_path / "out")
    shutil.copytree(folder / "out", tmp_path / "unbroken")
    shutil.copy(folder / "unbroken.csv", tmp_path / "unbroken" / "metrics.csv")
    return read_results(tmp_path / "unbroken").rows


def test_links_with_rounds_under_way_resume_to_the_released_numbers(tmp_path):
    released_rows = unpack(CHANGING, tmp_path)
    train_file(CHANGING / "experiment.toml", "steps=20", out=tmp_path / "out", resume=True)
    require_same_metrics(released_rows, read_results(tmp_path / "out").rows, "after resuming")


def test_two_processes_resume_to_the_released_numbers(no_report, tmp_path):
    released_rows = unpack(SPREAD, tmp_path)
    options = ["--out", tmp_path / "out", "--resume", "--set", "steps=20", "--processes", 2]
    finish([*THINWIRE, "run", SPREAD / "experiment.toml", *options])
    require_same_metrics(released_rows, read_results(tmp_path / "out").rows, "after resuming")


def test_automatic_steps_stay_as_released_over_two_resumes_without_the_summary(tmp_path):
    released_rows = unpack(SPREAD, tmp_path)
    for steps in (15, 20):
        (tmp_path / "out" / "summary.json").unlink()
        train_file(SPREAD / "experiment.toml", f"steps={steps}", out=tmp_path / "out", resume=True)
    require_same_metrics(released_rows, read_results(tmp_path / "out").rows, "after resuming")


@pytest.mark.parametrize("states", [SPREAD / "optimizer", CHANGING / "states"], ids=lambda path: path.parent.name)
def test_states_of_an_own_loop_continue_to_the_released_weights(tmp_path, states):
    command = [sys.executable, states.with_name("own_loop.py")]
    ranks = [start_rank(command, rank, 2, tmp_path / "store") for rank in range(2)]
    printed = [rank.stdout.read() for rank in ranks]
    for status, errors in wait_for(ranks):
        assert status == 0, errors
    released = json.loads((states / "unbroken.json").read_text())
    for found, expected in zip(map(json.loads, printed), released, strict=True):
        assert found == {name: pytest.approx(weights, rel=1e-9, abs=1e-12) for name, weights in expected.items()}
