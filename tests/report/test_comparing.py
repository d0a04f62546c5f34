"""Spreads, best settings, exported tables and the notes under them."""

import csv
import io
import math
import shutil
import subprocess

import pytest

from thinwire.errors import InputError
from thinwire.report import read_results, tables
from thinwire.report.latex import to_latex
from thinwire.report.notes import cautions
from thinwire.report.pooled_tables import assessment_tables
from thinwire.report.table import to_csv

ODD_LABELS = ["=1+1", r"\input{x} 5% & $a_b^c$ #~", "[β] *<|>"]


def ending(*values, column="loss"):
    """A seed for each value."""
    return [[{column: 9}, {column: value}] for value in values]


def final_table(folder):
    return tables([read_results(folder)])[0]


@pytest.mark.parametrize(
    ("values", "cells"),
    [
        ((0.5, 12.25), ["0.500", "12.250"]),
        ((0.5, 2e-5), ["5.00e-01", "2.00e-05"]),
        ((0.25, 0), ["0.2500", "0.0000"]),
    ],
)
def test_a_column_has_one_format(write_folder, values, cells):
    table = final_table(write_folder({"a": ending(values[0]), "b": ending(values[1])}))
    assert [row[-1] for row in table.rows] == cells


@pytest.mark.parametrize(("value", "cells"), [(1e30, ["0.5000", "1.00e+30"]), (1e-7, ["5.00e-01", "1.00e-07"])])
def test_a_diverged_run_changes_the_format_only_to_keep_its_digits(write_folder, value, cells):
    folder = write_folder({"a": ending(0.5), "b": ending(value)}, about={"b": {"runs": [{"status": "diverged"}]}})
    assert [row[-1] for row in final_table(folder).rows] == cells


def test_the_spread_runs_from_the_lowest_seed_to_the_highest(write_folder):
    table = final_table(write_folder({"a": ending(3e-5, 1e-5, 2e-5)}))
    assert (table.rows[0][-1], table.spreads[0]) == ("2.00e-05", ["", "", "", "", "[1.00e-05, 3.00e-05]"])
    (record,) = csv.DictReader(io.StringIO(to_csv(table).decode()))
    assert [float(record[key]) for key in ("loss_min", "loss", "loss_max")] == [1e-5, 2e-5, 3e-5]
    assert r"[$1.00{\times}10^{-5}$, $3.00{\times}10^{-5}$]" in to_latex(table).decode()


def test_labels_stay_text_in_exported_tables(write_folder):
    table = final_table(write_folder({label: ending(1) for label in ODD_LABELS}))
    assert [row[0] for row in csv.reader(io.StringIO(to_csv(table).decode()))][1:] == ["'=1+1", *ODD_LABELS[1:]]
    assert r"\textbackslash{}input\{x\} 5\% \& \$a\_b\textasciicircum{}c\$ \#" in to_latex(table).decode()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_latex_takes_odd_labels_and_values(write_folder, tmp_path):
    table = final_table(write_folder({label: ending(-1e-9, math.inf, math.nan) for label in ODD_LABELS}))
    page = rb"\documentclass{article}\usepackage{booktabs}\begin{document}%s\end{document}" % to_latex(table)
    (tmp_path / "page.tex").write_bytes(page)
    done = subprocess.run(["pdflatex", "-halt-on-error", "page"], cwd=tmp_path, input=b"", capture_output=True)
    assert done.returncode == 0, done.stdout


def test_the_best_setting_is_by_the_median_and_a_diverged_seed_ranks_last(write_folder):
    runs = [{"seed": seed, "status": status} for seed, status in enumerate(("diverged", "diverged", "finished"))]
    methods = {"a lr=1": ending(0, 5, 5), "a lr=2": ending(4, 4, 8), "a lr=3": ending(1, 1, 1), "b": ending(7)}
    best = read_results(write_folder(methods, about={"a lr=3": {"runs": runs}}), best="loss")
    assert list(best.series) == ["a lr=2", "b"]
    assert [row[:3] for row in tables([best])[-1].rows] == [["a", "lr=2", "4.000"], ["b", "", "7.000"]]
    assert cautions([best]) == ["a lr=3 diverged"]
    assert best.curve("a", "loss")[1].tolist() == [9, 4]


def test_choosing_by_an_empty_column_is_noted(write_folder):
    results = read_results(write_folder({f"a lr={lr}": [[{"loss": None}]] for lr in (1, 2)}), best="loss")
    assert cautions([results]) == ["a lr=1, a lr=2: loss is empty, so no best setting could be chosen"]


@pytest.mark.parametrize(
    ("column", "best", "kept"),
    [
        ("test_accuracy", "test_accuracy", 3),
        ("test_auc", "test_auc", 3),
        ("mine", "max:mine", 3),
        ("mine", "min:mine", 1),
    ],
)
def test_the_column_says_which_way_is_better(write_folder, column, best, kept):
    folder = write_folder({f"a lr={lr}": ending(lr / 10, column=column) for lr in (1, 2, 3)})
    results = read_results(folder, best=best)
    assert list(results.series) == [f"a lr={kept}"]
    assert "at an end of its sweep" in cautions([results])[0]


@pytest.mark.parametrize(
    ("best", "cause"), [("mine", "Write max:mine or min:mine"), ("min:mien", "Did you mean 'mine'")]
)
def test_an_unclear_choice_is_refused(write_folder, best, cause):
    with pytest.raises(InputError, match=cause):
        read_results(write_folder({"a": ending(1, column="mine")}), best=best)


@pytest.mark.parametrize(
    ("seeds", "data", "is_noted"),
    [
        ([0, 1], {"partition": "dirichlet:0.1"}, True),
        ([0, 1], {"partition": "by-class", "test_share": 0.2}, True),
        ([0, 1], {"partition": "dirichlet:0.1", "seed": 0}, False),
        ([0, 1], {"partition": "by-class"}, False),
        ([0], {"partition": "iid"}, False),
    ],
)
def test_seeds_that_redraw_the_data_are_noted(write_folder, seeds, data, is_noted):
    folder = write_folder({"a": ending(1)}, settings={"seeds": seeds, "data": {"source": "digits", **data}})
    assert ["Set data.seed" in note for note in cautions([read_results(folder)])] == [True] * is_noted


@pytest.mark.parametrize(("right", "notes"), [(95, 1), (96, 0)])
def test_a_model_no_better_than_the_commonest_class_is_noted(write_folder, right, notes):
    assessment = {"rows": "test", "labels": 100, "right": right, "commonest": 0, "commonest_labels": 95}
    assessment |= {"confusion": [[95, 0], [100 - right, right - 95]], "site_rows": "test"}
    assessment |= {"sites": [{"agent": 1, "rows": 40, "accuracy": 0.5}]}
    about, data = {"a": {"runs": [{"assessment": assessment}]}}, {"classes": ["no", "yes"], "sites": ["N", "S"]}
    results = [read_results(write_folder({"a": ending(1)}, about=about, data=data))]
    assert ["always naming 'no', which gets 95.0%" in note for note in cautions(results)] == [True] * notes
    confusion, sites = assessment_tables(results)
    assert confusion.rows == [["no", "95", "0"], ["yes", str(100 - right), str(right - 95)]]
    assert (sites.header, sites.rows) == (["Site", "Rows", "Accuracy"], [["S", "40", "50.0%"]])
