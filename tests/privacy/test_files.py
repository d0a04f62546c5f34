"""Privacy in experiment files: the data that it takes, `inspect`, the report, and several processes."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from privacy.parts import spent
from privacy.test_sites import DATA, GNSD, table
from sites.setting import LINE, saved_model, write_sites
from support import THINWIRE, TINY, finish, start_rank, train_file, wait_for, write_experiment

import thinwire as tw
from thinwire.data import DataSettings, load_data, preview_facts, private
from thinwire.data.rows import FIRST_RULES
from thinwire.store.ledger import read_account

OWN_FILES = DATA | {"source": "{agent}.csv", "agents": 2}


def write(folder, data=OWN_FILES, **changes):
    for agent in range(2):
        table(agent, 60 + 40 * agent).to_csv(folder / f"{agent}.csv", index=False)
    return write_experiment(folder, **{"data": data, "privacy": {"epsilon": 3}, "method": [GNSD]} | changes)


def without(key):
    return {name: value for name, value in OWN_FILES.items() if name != key}


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (without("classes"), r"State them, as in data\.classes"),
        (without("dictionary"), "which lacks them for 'age', 'ward'"),
        (OWN_FILES | {"dictionary": {"age": {"missing": [0]}, "ward": {"categories": ["east", "west"]}}}, "for 'age'"),
        (without("dictionary") | {"source": "0.csv"}, "which lacks them"),
        (OWN_FILES | {"standardize": True}, r"data\.standardize .* range"),
        (OWN_FILES | {"missing": "drop"}, 'data.missing = "drop" would show'),
        (OWN_FILES | {"missing": "refuse"}, 'data.missing = "refuse" would show'),
        (OWN_FILES | {"dictionary": DATA["dictionary"] | {"ward": {"categories": ["a", "b"]}}}, "none of the categ"),
        (OWN_FILES | {"classes": ["well", "unwell"]}, r"data\.classes lacks the label"),
        ({"source": str(TINY), "classes": [-1, 1]}, r"State data\.features and data\.index_base"),
        ({"source": "rows.py:rows"}, r"State them, as in data\.classes"),
    ],
)
def test_data_that_would_have_to_be_measured_is_refused(tmp_path, data, words):
    with pytest.raises(tw.InputError, match=words):
        train_file(write(tmp_path, data))


def test_odd_rows_are_noted_at_their_own_site(tmp_path, caplog):
    path = write(tmp_path)
    odd = table(0)
    odd.loc[4, "ward"] = "roof"
    odd.loc[6, "ill"] = "unsure"
    odd.to_csv(tmp_path / "0.csv", index=False)
    assert train_file(path).summary["data"]["sizes"] == [45, 75]
    assert "line 6, column 'ward': 'roof' is none of the categories" in caplog.text
    assert re.search(r"1 of 60 rows have a label that data.classes lacks.*line 8", caplog.text)


@pytest.mark.parametrize("suffix", ["libsvm", "npz"])
def test_the_facts_about_other_files_are_the_same_for_any_rows(tmp_path, suffix):
    stated = {"features": 9, "index_base": 0} if suffix == "libsvm" else {}
    settings = DataSettings(source=f"{{site}}.{suffix}", classes=2, **stated)
    facts = []
    for index, label in ((0, 0), (8, 1), (3, 7)):
        (tmp_path / "a.libsvm").write_text(f"{label} {index}:1\n" + "0 2:1\n" * 9)
        np.savez(tmp_path / "a.npz", x=np.full((10, 3), float(index)), y=np.array([label] + [0] * 9))
        facts.append(preview_facts(private.settings_for(settings), tmp_path, 0, ["a"], "a").facts)
    assert facts == [facts[0]] * 3
    assert facts[0][0]["training_rows"] == 10


def test_a_named_set_needs_no_description(tmp_path):
    path = write(tmp_path, {"source": "digits"}, model={"name": "softmax"}, steps=60, privacy={"epsilon": 8})
    assert train_file(path, "method.lr=1").rows[-1]["test_accuracy"] > 0.8


def test_inspect_shows_the_noise_that_a_run_then_has(cli, tmp_path):
    sites = write_sites(tmp_path, LINE)
    for number, name in enumerate(LINE):
        table(number, 80 * (number + 1)).to_csv(tmp_path / f"{name}.csv", index=False)
    path = write(tmp_path, DATA | {"agents": 3}, seeds=[0, 1], method=[{"name": "docom", "lr": 0.1}])
    status, shown, _ = cli("inspect", path, "--sites", sites)
    assert status == 0
    assert cli("run", path, "--sites", sites, "--out", tmp_path / "out", "--no-report")[0] == 0
    entries, _ = spent(json.loads((tmp_path / "out" / "summary.json").read_text()))
    for name, entry in zip(LINE, entries, strict=True):
        assert re.search(rf"Simulated noise, {name} +σ = {entry['noise_multiplier']}, for 21 queries", shown)

    (shared,) = re.findall(r"Noise if 2 runs share ε, b +(σ = [\d.]+)", shown)
    for name in "ac":
        (tmp_path / f"{name}.csv").unlink()
    _, own, _ = cli("inspect", path, "--sites", sites, "--site", "b")
    assert re.search(rf"The noise that b would add.*docom +{shared}, for 21 queries", own, re.DOTALL)


def test_the_report_says_what_was_spent_and_what_that_means(cli, tmp_path):
    path = write(tmp_path, model={"name": "logistic"})
    status, printed, _ = cli("run", path, "--out", tmp_path / "out")
    page = (tmp_path / "out" / "report.html").read_text()
    assert status == 0
    for text in (" ".join(printed.split()), page):
        assert all(words in text for words in ("ε spent", "each run had the whole budget", "ε = 3 and δ = 1e-05"))
        assert "NOT private" not in text
    records = pd.read_csv(tmp_path / "out" / "tables" / "privacy.csv")
    assert records["queries"].tolist() == [21, 21]
    assert records["epsilon"].between(2.99, 3).all()
    assert tw.load(tmp_path / "out").predict(table(5).assign(age=np.nan))["prediction"].notna().all()

    _, printed, _ = cli("run", path, "--out", tmp_path / "other", "--no-report", "--set", "privacy.repeatable=true")
    assert "These results are NOT private" in printed
    assert "is differentially private" not in " ".join(printed.split())


def test_tuning_works_under_privacy_and_says_that_it_spends_more(cli, tmp_path):
    status, _, notes = cli("tune", write(tmp_path), "--out", tmp_path / "out", "--trials", 3)
    assert status == 0
    assert "ε does not cover the search" in notes
    assert "[privacy]" in (tmp_path / "out" / "tuned.toml").read_text()


@pytest.mark.slow
def test_processes_give_the_simulators_repeatable_result(tmp_path, no_report):
    path = write(
        tmp_path, privacy={"epsilon": 3, "repeatable": True}, dtype="float64", method=[{"name": "docom", "lr": 0.1}]
    )
    train_file(path, out=tmp_path / "one")
    finish([*THINWIRE, "run", path, "--out", tmp_path / "two", "--processes", 2])
    torch.testing.assert_close(saved_model(tmp_path / "two"), saved_model(tmp_path / "one"), rtol=0, atol=1e-12)


def run_two_ranks(folder, *options):
    """Return each rank's exit status and errors, and all that rank 1 has sent."""
    (folder / "store").unlink(missing_ok=True)
    command = [sys.executable, Path(__file__).with_name("rank.py"), "run", folder / "experiment.toml", *options]
    command += ["--out", folder / "out"]
    ranks = [start_rank(command, rank, 2, folder / "store", SENT=str(folder / f"sent-{rank}")) for rank in range(2)]
    return wait_for(ranks), (folder / "sent-1").read_text()


@pytest.mark.slow
def test_but_for_the_queries_nothing_that_a_process_sends_depends_on_its_rows(tmp_path, no_report):
    write(tmp_path, model={"metrics": ["auc"]}, seeds=[0, 1])
    sent = []
    for rows in (table(1), table(2).assign(ill=["", "?"] + ["yes"] * 58)):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        rows.to_csv(tmp_path / "1.csv", index=False)
        ends, first = run_two_ranks(tmp_path, "--no-report")
        assert [status for status, _ in ends] == [0, 0], ends
        sent.append(first + run_two_ranks(tmp_path, "--resume", "--no-report")[1])
    assert sent[0] == sent[1]
    assert len(sent[0].splitlines()) > 100

    metrics = pd.read_csv(tmp_path / "out" / "metrics.csv")
    assert set(metrics.dropna(axis=1, how="all")) - {"seconds"} == {
        *("method", "seed", "step", "bytes_per_agent", "samples_per_agent", "rounds", "consensus_gap")
    }
    assert [[grant.used for grant in read_account(tmp_path / "out", f"agent-{k}")] for k in range(2)] == [[21, 21]] * 2
    *_, last = spent(json.loads((tmp_path / "out" / "summary.json").read_text()))
    assert [2.99 < entry["epsilon"] <= 3 for entry in last] == [True, True]
    ends, _ = run_two_ranks(tmp_path, "--overwrite")
    assert all(status == 2 and "the privacy budget is spent" in errors for status, errors in ends)
    with pytest.raises(tw.InputError, match="the privacy budget is spent"):  # nor in one process
        train_file(tmp_path / "experiment.toml", out=tmp_path / "out", overwrite=True)


@pytest.mark.slow
def test_an_error_that_quotes_a_row_stays_in_its_process(tmp_path):
    (tmp_path / "rows.py").write_text(
        "import torch\n"
        "def rows(agent):\n"
        "    return torch.ones(9, 2), torch.tensor([0] * 4 + [4711 * agent] + [1] * 4)\n"
    )
    write(tmp_path, {"source": "rows.py:rows", "agents": 2, "classes": 2}, model={"name": "mlp"})
    ((_, first), (_, second)), sent = run_two_ranks(tmp_path)
    assert "4711" in second
    assert "4711" not in first + sent
    assert "rank 1: it has stopped" in first


@pytest.mark.slow
def test_processes_pool_metrics_on_request(tmp_path):
    path = write(tmp_path, worst_agent=["loss"])
    ends, _ = run_two_ranks(tmp_path, "--no-report")
    assert "worst_agent is one. Remove it, or set pool = true" in ends[0][1]
    printed = finish([*THINWIRE, "run", path, "--out", tmp_path / "out", "--processes", 2, "--set", "pool=true"])
    assert "Test acc." in printed
    assert "outside of ε" in " ".join(printed.split())


def test_a_label_map_does_not_say_which_labels_a_site_has(tmp_path):
    keys = {"dictionary": {"age": {"range": [0, 9]}}, "task": "regression", "label_map": {"low": 1, "high": 9}}
    settings = private.settings_for(DataSettings(source="{site}.csv", label="dose", **keys))
    facts = []
    for rare in ("low", "high"):
        (tmp_path / "a.csv").write_text(f"age,dose\n1,{rare}\n" + "2,low\n" * 9)
        facts.append(preview_facts(settings, tmp_path, 0, ["a"], "a").facts)
    assert facts[0] == facts[1]


def test_the_length_of_one_row_is_not_sent_as_the_shape(tmp_path):
    (tmp_path / "rows.py").write_text("import torch\ndef rows(agent): return [(torch.ones(k), 0) for k in (7, 3, 3)]")
    settings = private.settings_for(DataSettings(source="rows.py:rows", classes=2))
    with pytest.raises(tw.InputError, match="need one shape"):
        preview_facts(settings, tmp_path, 0, ["a"], "a")


@pytest.mark.parametrize("first_message", [[], {"rules": FIRST_RULES, "files": []}])
def test_no_neighbour_can_ask_for_the_sums_of_an_earlier_version(tmp_path, first_message):
    write(tmp_path)
    sent = []

    def gather(value):
        sent.append(value)
        return [first_message, first_message]

    settings = private.settings_for(DataSettings(**OWN_FILES))
    with pytest.raises(tw.InputError, match="not private"):
        load_data(settings, tmp_path, 0, local=lambda agents: range(1, 2), gather=gather)
    assert len(sent) == 1


@pytest.mark.slow
def test_the_accountant_leaves_the_logging_of_the_program_alone(new_interpreters):
    script = "import logging, thinwire as tw; from thinwire.privacy.accounting import least_noise; "
    script += "least_noise(1, 9, tw.Privacy(epsilon=1)); print('handlers:', logging.root.handlers)"
    assert "handlers: []" in finish([sys.executable, "-c", script])
