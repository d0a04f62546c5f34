import re

import pytest

from thinwire.errors import InputError
from thinwire.report import write_report

pytestmark = pytest.mark.filterwarnings("error")


def test_the_page_is_self_contained_and_users_words_stay_text(write_folder, tmp_path):
    label = "<b>$x^$"
    run = {"seed": 0, "status": "diverged", "message": "at step 100; lower lr", "notes": ["a <i>note"]}
    folder = write_folder(
        {label: [[{"loss": 2, "../F1 score": 0.1}, {"loss": 1e300, "../F1 score": 0.2}]]},
        about={label: {"runs": [run], "settings": {"lr": {"start": 0.5}}}},
        title="<u>title",
        versions={"torch": "2.13.0"},
        data={"agents": 3, "sizes": [4, 4, 9], "classes": None, "class_counts": [[4, 0], [0, 4], [4, 5]]},
        network={"topology": "ring", "links": [[0, 1], [1, 2], [2, 0]], "spectral_gap": 1.0},
    )
    page = write_report([folder], tmp_path / "out", pdf=True)
    html = page.read_text("utf-8")
    assert page == tmp_path / "out" / "report.html"
    assert {path.name for path in (tmp_path / "out" / "figures").iterdir()} == {
        f"{stem}.{kind}" for stem in ("loss", "metric-1-f1-score", "graph", "classes") for kind in ("png", "pdf")
    }
    assert re.findall(r'(?:src|href)="(\w+)', html) == ["data"] * 5
    for text in ("&lt;b&gt;$x^$ (diverged)", "&lt;u&gt;title", "a &lt;i&gt;note", "lower lr", "4 to 9", "lr.start"):
        assert text in html
    assert label not in html


def test_several_folders_share_one_page(write_folder, tmp_path):
    served = write_folder({"a": [[{"local_loss": 1}]]}, "served", about={"a": {"family": "server"}}, network=None)
    dense = write_folder({"a": []}, "dense", network={"topology": "complete", "links": None})
    html = write_report([served, dense, served], tmp_path).read_text("utf-8")
    for text in ("a (served)", "a (dense)", "talks to one server", "too many links", "figures/local_loss.png"):
        assert text in html
    assert html.count("<h2>Settings") == 2


def test_a_run_with_no_rows_yet_gets_a_page(write_folder, tmp_path):
    folder = write_folder({"a": []}, about={"a": {"runs": [{"status": "running"}]}})
    assert "a (running)" in write_report([folder], tmp_path).read_text("utf-8")


def test_an_output_path_that_is_a_file_is_refused(write_folder):
    folder = write_folder({"a": []})
    with pytest.raises(InputError, match="cannot write the report"):
        write_report([folder], folder / "summary.json")


def test_pdfs_are_drawn_on_request_and_then_kept_up_to_date(cli, write_folder):
    folder = write_folder({"a": [[{"loss": 2}, {"loss": 1}]]})
    pdf = folder / "figures" / "loss.pdf"
    assert (cli("report", folder)[0], pdf.exists()) == (0, False)
    assert cli("report", folder, "--pdf")[0] == 0
    first = pdf.read_bytes()
    write_report([write_folder({"a": [[{"loss": 9}, {"loss": 3}]]}, "other")], folder)
    assert first.startswith(b"%PDF")
    assert pdf.read_bytes() != first
