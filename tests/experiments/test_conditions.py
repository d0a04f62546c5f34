"""The commands, with the keys of `[network]` that make it change."""

import re
import tomllib

import pytest
from support import ROOT, write_experiment

from thinwire.report import read_results

CHANGING = {
    "turns": [[[0, 1], [2, 3]], [[1, 2], [3, 4]], [[0, 4]]],
    "link_up": 0.9,
    "awake": [1, 1, 0.5, 1, 1],
    "delay": [[0, 1, 3]],
    "forget": 5,
    "event": [{"step": 6, "leave": [3]}, {"step": 12, "join": [3]}, {"step": 12, "cut": [[0, 1]]}],
}


def inspected(cli, *arguments):
    status, output, errors = cli("inspect", *arguments)
    assert status == 0, errors
    return " ".join(output.split())


def test_inspect_shows_the_conditions(cli, tmp_path):
    text = inspected(cli, write_experiment(tmp_path, network=CHANGING))
    facts = ["turns [[[0, 1], [2, 3]],", "link_up 0.9", "awake [1.0, 1.0, 0.5,", "delay [[0, 1, 3]]", "forget 5"]
    for fact in (
        *facts,
        "At step 6 agent 3 leaves",
        "At step 12 agent 3 joins, link 0-1 cut",
        "is for a network that does not change",
    ):
        assert fact in text
    assert "γ∞" not in text


@pytest.mark.parametrize(("assignment", "share"), [("link_up=0.5", 0.5), ("delay=4", 0.2), ("turns=one-peer", 1 / 3)])
def test_inspect_gives_the_bytes_that_a_run_sends(cli, tmp_path, no_report, assignment, share):
    arguments = write_experiment(tmp_path, steps=50), "--set", f"network.{assignment}"
    shown = float(re.search(r"step ([\d.]+), the mean of steps 1 to 50", inspected(cli, *arguments))[1])
    assert cli("run", *arguments, "--out", tmp_path / "out")[0] == 0
    assert shown == pytest.approx(read_results(tmp_path / "out").rows[-1]["bytes_per_agent"] / 50, abs=0.051)
    assert shown == pytest.approx(56 * share, rel=0.15)


def test_inspect_takes_a_users_method_whose_gossip_step_is_a_number(cli):
    assert "consensus_step 0." in inspected(cli, ROOT / "examples" / "own-parts.toml", "--set", "network.link_up=0.5")


def test_tuning_keeps_the_conditions_and_its_output_runs_under_them(cli, tmp_path, no_report):
    path, out = write_experiment(tmp_path, network=CHANGING), tmp_path / "a" / "b"
    assert cli("tune", path, "--out", out, "--trials", 4, "--set", "network.link_up=0.7")[0] == 0
    assert tomllib.loads((out / "tuned.toml").read_text())["network"] == CHANGING | {"topology": "ring", "link_up": 0.7}
    losses = [line.split(",")[-1] for line in (out / "trials.csv").read_text().splitlines()[1:]]
    assert cli("run", out / "tuned.toml", "--out", tmp_path / "run")[0] == 0
    assert read_results(tmp_path / "run").rows[-1]["loss"] == min(map(float, filter(None, losses)))


def test_cases_and_sweeps(cli, tmp_path, no_report):
    cases = [
        {"name": "leaving"},
        {"name": "fixed", "network": {"event": []}},
        {"name": "slow", "network": {"event": [], "delay": 1}},
    ]
    method = {"name": "dsgd", "lr": {"sweep": [0.05, 0.1]}}
    path = write_experiment(tmp_path, network={"event": [{"step": 11, "leave": [3]}]}, method=[method], case=cases)
    assert cli("run", path, "--out", tmp_path / "out")[0] == 0
    messages = {"leaving": 10 * 10 + 10 * 6, "fixed": 20 * 10, "slow": 10 * 10}
    for name, count in messages.items():
        ends = [row for row in read_results(tmp_path / "out" / name).rows if row["step"] == 20]
        assert [row["bytes_per_agent"] for row in ends] == [count * 48 / 5] * 2
        assert ends[0]["loss"] > ends[1]["loss"]


def test_set_reaches_into_lists(cli, tmp_path):
    path = write_experiment(tmp_path, network=CHANGING)
    text = inspected(cli, path, "--set", "network.event.0.step=2", "--set", "network.awake.4=0.25")
    assert ("At step 2 agent 3 leaves" in text, "0.5, 1.0, 0.25]" in text) == (True, True)


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("event.3.step=1", "'3' is no place in a list of 3"),
        ("event.step=1", "as in network.event.0.step"),
        ("event.0.laeve=[1]", "Did you mean 'leave'?"),
        ("link_up=0", "network.link_up must be greater than 0"),
        ("link_up={sweep=[0.5, 0]}", "network.link_up must be greater than 0"),
    ],
)
def test_a_bad_assignment_is_refused(cli, tmp_path, assignment, message):
    status, _, errors = cli("inspect", write_experiment(tmp_path, network=CHANGING), "--set", f"network.{assignment}")
    assert (status, message in errors) == (2, True)
