import os
import re
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sites.setting import events, free_address, saved_model
from support import ROOT, finish

from thinwire.report import read_results


def follow(page, folder):
    """Save a page's files in the folder and run its commands there, as a reader would. Return their output."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    output = ""
    for language, text in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if language == "sh":
            output += finish(["bash", "-ec", text], cwd=folder, env=environment)
        elif text.startswith("# "):
            (folder / text.splitlines()[0].removeprefix("# ")).write_text(text)
    return output


def prose_of(page):
    """Return a page's text without its blocks of code."""
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    """Return the anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for link in re.findall(r'(?:\]\(|src=")([^)":]+)[)"]', prose_of(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_guides_commands(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    output = follow((ROOT / "docs" / "guide.md").read_text(), tmp_path)
    assert "Test AUC" in output
    for name in ("patients", "network", "python"):
        page = (tmp_path / "runs" / name / "report.html").read_text()
        assert all(part in page for part in ("<img", "Confusion matrix", "no better than always naming"))
        last = read_results(tmp_path / "runs" / name).rows[-1]
        assert last["auc" if name == "python" else "test_auc"] > 0.7
    answers = pd.read_csv(tmp_path / "answers.csv")
    assert (list(answers), len(answers)) == (["patient", "prediction", "probability_no", "probability_yes"], 8)
    assert answers["prediction"].tolist() == ["yes" if p > 0.5 else "no" for p in answers["probability_yes"]]
    assert answers["prediction"][[1, 6]].tolist() == ["yes", "no"]  # a frail emergency of 81, and a fit patient of 28


def test_the_quadratic_example(capsys):
    runpy.run_path(ROOT / "examples" / "quadratic.py")
    dsgd, docom = map(float, re.findall(r"gap (\S+),", capsys.readouterr().out))
    assert 0 < docom < dsgd / 100


def test_the_tensorboard_example(tmp_path, monkeypatch):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    monkeypatch.chdir(tmp_path)
    rows = runpy.run_path(ROOT / "examples" / "log_to_tensorboard.py")["result"].metrics
    logged = reader.EventAccumulator("runs/tensorboard").Reload().Scalars("docom/test_accuracy")
    assert {each.step: each.value for each in logged} == pytest.approx({r["step"]: r["test_accuracy"] for r in rows})
    assert rows[-2]["test_accuracy"] < 0.93 <= rows[-1]["test_accuracy"]


@pytest.mark.slow
def test_from_nothing_to_three_sites(tmp_path):
    page = (ROOT / "docs" / "sites.md").read_text().replace("127.0.0.1:7400", free_address())
    assert re.search(r"middle\s+works", follow(page, tmp_path))
    runs = tmp_path / "runs"
    trial, north, *others = (saved_model(runs / name) for name in ("trial", "north", "middle", "south"))
    torch.testing.assert_close(others, [north, north], rtol=0, atol=0)
    torch.testing.assert_close(north, trial, rtol=0, atol=0.01)  # top-k amplifies float32's round-off
    assert read_results(runs / "trial").rows[-1]["accuracy"] > 0.9
    assert events(runs / "north")[-1]["time"][:10] in (runs / "north" / "report.html").read_text()


HOSPITALS = ["cleveland", "hungarian", "switzerland", "va"]


def make_up_hearts(folder):
    """Tables in the form of the real ones, in which age, `exang` and `oldpeak` bring disease."""
    draws = np.random.default_rng(0)
    lowest = [30, 0, 1, 100, 100, 0, 0, 80, 0, 0, 1, 0, 3]
    highest = [75, 1, 4, 180, 400, 1, 2, 190, 1, 4, 3, 3, 7]
    for hospital in HOSPITALS:
        table = pd.DataFrame(draws.integers(lowest, highest, (100, 13), endpoint=True))
        risk = (table[0] - 52) / 10 + 2 * table[8] + table[9] - 3 + draws.normal(size=100)
        table = table.astype(object).mask(draws.random(table.shape) < 0.05, "?")
        table[13] = risk.clip(0, 4).apply(np.ceil).astype(int)
        table.to_csv(folder / f"processed.{hospital}.data", header=False, index=False)


@pytest.mark.slow
@pytest.mark.parametrize("tables", ["made up", "real"])
def test_from_four_raw_files_to_a_consortiums_results(tmp_path, request, tables):
    page = (ROOT / "docs" / "consortium.md").read_text()
    if tables == "real":
        request.getfixturevalue("real_data")
        raw = Path(os.environ["THINWIRE_DATA"], "heart")
        if not raw.exists():
            pytest.skip("THINWIRE_DATA has no heart/")
        for hospital in HOSPITALS:
            shutil.copy(raw / f"processed.{hospital}.data", tmp_path)
    else:
        make_up_hearts(tmp_path)
    output = follow(re.sub(r"127\.0\.0\.1:740\d", lambda _: free_address(), page), tmp_path)

    best = [read_results(tmp_path / "runs" / hospital, "loss").series for hospital in HOSPITALS]
    first, *others = ({label: series.pooled for label, series in each.items()} for each in best)
    assert others == [first] * 3
    (together,), (alone,) = first.values()
    assert together["sites"] == alone["sites"] == HOSPITALS
    assert together["test_auc"] > 0.85
    assert all(hospital in output for hospital in HOSPITALS)
    assert "What each site gains" in (tmp_path / "runs" / "va" / "report.html").read_text()
    answers = pd.read_csv(tmp_path / "answers.csv", dtype=str)
    assert answers[["id", "prediction"]].to_numpy().tolist() == [["0017", "yes"], ["0342", "no"]]
    if tables == "real":
        (shown,) = re.findall(r"```text\n(.*?)```", page, re.DOTALL)
        assert numbers_in(output)[: len(numbers_in(shown))] == pytest.approx(numbers_in(shown), abs=0.002)


def numbers_in(text):
    return [float(number) for number in re.findall(r"[-+]?\d+\.\d+", text[text.index("Results over all sites") :])]
