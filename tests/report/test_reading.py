import math
import subprocess
import sys

import pytest

from thinwire.errors import InputError
from thinwire.report import read_results


def losses(*values):
    return [{"loss": value} for value in values]


def test_cells_become_numbers_and_labels_lose_one_quote(write_folder):
    labels = ["=1+1", "'quoted", "-", "007", 'two\nlines, "and" more', "模型"]
    results = read_results(write_folder({label: [losses(0.1, None, math.inf)] for label in labels}))
    assert list(results.series) == labels
    assert [row["loss"] for row in results.rows[:3]] == [0.1, None, math.inf]
    assert (results.rows[1]["step"], results.rows[1]["bytes_per_agent"]) == (100, 1e6)


def test_curve_is_the_median_over_seeds_without_empty_cells(write_folder):
    results = read_results(write_folder({"a": [losses(1, None, 5), losses(2, None, 4), losses(9, None, math.nan)]}))
    x, y = results.curve("a", "loss", "bytes_per_agent")
    assert (x.tolist(), y.tolist()) == ([0, 2e6], [2, 5])
    with pytest.raises(InputError, match="unknown method label 'b'"):
        results.curve("b", "loss")


def test_a_seed_that_diverges_between_evaluations_leaves_no_spike(write_folder):
    diverged = [{"loss": 3}, {"step": 42, "loss": math.inf}]
    band = read_results(write_folder({"a": [losses(1, 1), losses(2, 2), diverged]})).series["a"].band("loss", "step")
    assert [part.tolist() for part in band] == [[0, 100], [2, 1.5], [1, 1], [3, 2]]


@pytest.mark.parametrize("tail", [b"a,0,200,1,1,1,1,0.12", b"a,0,2", "模".encode()[:2], b'"two\n'])
def test_a_cut_off_last_line_is_dropped(write_folder, tail):
    folder = write_folder({"a": [losses(2, 1)]})
    with (folder / "metrics.csv").open("ab") as file:
        file.write(tail)
    assert [row["loss"] for row in read_results(folder).rows] == [2, 1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("summary.json", None, "cannot read .*summary.json"),
        ("summary.json", b'{"format": 2}', "format 2.*Upgrade"),
        ("summary.json", b'{"form', "summary.json is damaged"),
        ("summary.json", b"[]", "states no format"),
        ("summary.json", b'{"format": 1, "methods": {"a": {"runs": 3}}}', "methods.a.runs"),
        ("metrics.csv", None, "cannot read .*metrics.csv"),
        ("metrics.csv", b"", "no column 'method'"),
        ("metrics.csv", b"\xff\xfe\n", "metrics.csv is damaged"),
        ("metrics.csv", b"method,seed,step,loss\na,0,0,high\n", "line 2 has 'high' for loss"),
        ("metrics.csv", b"method,seed,step\na,0\na,0,1\n", "line 2 has 2 cells, not 3"),
    ],
)
def test_bad_folders_are_refused_by_name(write_folder, name, content, message):
    folder = write_folder({"a": [losses(1)]})
    if content is None:
        (folder / name).unlink()
    else:
        (folder / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_results(folder)


def test_importing_loads_neither_matplotlib_nor_torch():
    code = "import sys, thinwire.report; print(sorted({'matplotlib', 'torch'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
