"""Tables fit a page. The checks with LaTeX itself run where it is installed."""

import re
import shutil
import subprocess

import pytest

from thinwire.report import Table
from thinwire.report.latex import MOST_LINES, to_latex

HEADER = ["Method", "Steps", "Sent", "Time", "Loss", "Test acc.", "Test AUC", "Grad. norm", "Cons. gap"]
CELLS = ["100,000", "128.8 kB", "10.033 s", "4.29e-03", "78.3%", "0.8670", "2.19e-12", "1.05e-03"]
PAGE = r"\documentclass{article}\usepackage{booktabs}\begin{document}\noindent\input{table}\end{document}"


def wide_table(rows, label, with_spreads):
    spreads = [["", *(f"[{cell}, {cell}]" for cell in CELLS)]] * rows if with_spreads else []
    return Table("Final results", HEADER, [[f"{label} {row}", *CELLS] for row in range(rows)], spreads=spreads)


def sweep_table(*words):
    header = ["Case", "Method", "Setting", *HEADER[1:]]
    spreads = ["", "", "", *(f"[{cell}, {cell}]" for cell in CELLS)]
    return Table("Best settings", header, [[*words, *CELLS]], text_columns=3, spreads=[spreads])


TABLES = [
    sweep_table("topology=exponential", "local-gossip", "consensus_step=0.25"),
    sweep_table("a" * 50, "b" * 50, "c" * 50),
    wide_table(4, "DoCoM", False),
    wide_table(4, "local-gossip lr=0.003 compressor=sign-top-k:7.6%,dct (1 of 3 diverged)", True),
    wide_table(70, "CHOCO-SGD WITH MOMENTUM", True),
]


@pytest.mark.parametrize("table", TABLES)
def test_a_table_that_is_cut_up_loses_no_cell(table):
    latex = to_latex(table).decode()
    assert [latex.count(heading) > 0 for heading in HEADER] == [True] * len(HEADER)
    assert latex.count("& 100,000") == latex.count("& $0.8670$") == len(table.rows)
    pieces = re.findall(r"\\midrule\n(.*?)\\bottomrule", latex, re.DOTALL)
    assert len(pieces) > 1
    assert max(piece.count("\n") for piece in pieces) <= MOST_LINES


def test_a_line_ends_after_a_settings_name_and_not_within_a_word():
    latex = to_latex(sweep_table("topology=exponential", "CHOCO-SGD", "consensus_step=0.25")).decode()
    assert r"{topology=} & CHOCO-SGD & consensus\_step= &" in latex
    assert "{exponential} &  & 0.25 &" in latex


def test_a_small_table_stays_whole():
    assert to_latex(Table("Small", HEADER[:4], [["DoCoM", *CELLS[:3]]])).count(b"\\begin{tabular}") == 1


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
@pytest.mark.parametrize("table", TABLES)
def test_latex_finds_nothing_overfull(tmp_path, table):
    (tmp_path / "table.tex").write_bytes(to_latex(table))
    (tmp_path / "page.tex").write_text(PAGE)
    done = subprocess.run(["pdflatex", "-halt-on-error", "page.tex"], cwd=tmp_path, capture_output=True, check=True)
    assert b"Overfull" not in done.stdout
