import math

import pytest

from thinwire.errors import InputError
from thinwire.report import Link, Target, read_results, tables


def losses(*values):
    return [{"loss": value} for value in values]


def test_targets():
    target = Target.parse(" grad_norm <= 1e-4 ")
    assert (target.column, target.value, str(target)) == ("grad_norm", 1e-4, "grad_norm<=0.0001")
    rows = [{"grad_norm": value} for value in (None, math.nan, -math.inf, 1.0, 1e-4, 0.0)]
    assert target.first(rows) is rows[4]
    assert target.first(rows[:4]) is None
    assert Target.parse("test_accuracy>=90%") == Target("test_accuracy", 0.9, at_least=True)


@pytest.mark.parametrize("text", ["", "loss", "loss=1", "loss<=", "<=1", "loss<=nan", "loss<=1e999", "accuracy>=90"])
def test_malformed_targets(text):
    with pytest.raises(InputError, match="target"):
        Target.parse(text)


@pytest.mark.parametrize(("text", "bits"), [("2Mbit", 2e6), ("500 kbit/s", 5e5), ("1Gbps", 1e9), ("1.5MB/s", 12e6)])
def test_bandwidths(text, bits):
    assert Link.parse(text, None) == Link(bits, 0)


@pytest.mark.parametrize(("bandwidth", "latency"), [("2", None), ("0Mbit", None), ("2Mbit", "25"), ("2Mbit", "-1ms")])
def test_malformed_links(bandwidth, latency):
    with pytest.raises(InputError, match="latency" if latency else "bandwidth"):
        Link.parse(bandwidth, latency)


def test_link_time_adds_compute_transfer_framing_and_latency():
    row = {"seconds": 3, "bytes_per_agent": 1e6, "bytes_down_per_agent": 5e5, "rounds": 40}
    link = Link.parse("2Mbit", "25ms")
    framing = 8 * 40 * 170 / 2e6
    assert link.seconds(row) == pytest.approx(3 + 6 * 1.08 + framing + 1)
    assert link.seconds({**row, "bytes_down_per_agent": None}, 2) == pytest.approx(3 + 4 * 1.08 + 2 * framing + 1)


def test_final_results_are_medians_and_name_unfinished_runs(write_folder):
    runs = [{"status": "finished"}, {"status": "finished"}, {"status": "diverged"}]
    folder = write_folder(
        {"a": [losses(2, 0.25), losses(2, 0.5), losses(2, math.nan)], "b": []},
        about={"a": {"runs": runs}, "b": {"runs": [{"status": "running"}]}},
    )
    (table,) = tables([read_results(folder)])
    assert table.title == "Final results, median of 3 seeds"
    assert table.header == ["Method", "Steps", "Sent", "Time", "Loss"]
    assert table.rows == [["a (1 of 3 diverged)", "100", "1 MB", "1 s", "0.5000"], ["b (running)", "", "", "", ""]]


def test_seeds_that_miss_the_target_count_against_the_method(write_folder):
    early, late, never = losses(1, 0, 0), losses(1, 1, 0), losses(1, 1, 1)
    folder = write_folder(
        {"most": [early, late, never], "half": [early, never], "blank": [losses(None)]},
        settings={"report": {"target": "loss<=0.3", "bandwidth": "2Mbit", "latency": "25ms"}},
    )
    results = [read_results(folder)]
    assert tables(results)[1].rows == [
        ["most", "2 of 3", "200", "2 MB", "3,200", "2 s", "20.9 s"],  # 2 + 8 (2.16e6 + 400 * 170) / 2e6 + 400 * 0.025
        ["half", "1 of 2", "not reached", "", "", "", ""],
        ["blank", "not measured", "", "", "", "", ""],
    ]
    assert tables(results, Target.parse("loss<=1"))[1].rows[1][:3] == ["half", "2 of 2", "0"]
    with pytest.raises(InputError, match="Did you mean 'loss'"):
        tables(results, Target.parse("los<=1"))


def test_a_link_alone_times_the_whole_run(write_folder):
    table = tables([read_results(write_folder({"a": [losses(2, 1)]}))], link=Link.parse("1Mbit"))[1]
    assert table.rows == [["a", "100", "1 MB", "200", "1 s", "9.91 s"]]  # 1 + 8 (1.08e6 + 200 * 170) / 1e6


def test_folders_of_one_name_are_told_apart(write_folder):
    verdicts = [{"claim": "fewest bytes", "measured": "2 times", "holds": False}]
    folders = [write_folder({"a": [losses(1)]}, "old/run", verdicts=verdicts), write_folder({"a": []}, "new/run")]
    final, judged = tables([read_results(folder) for folder in folders])
    assert [row[0] for row in final.rows] == ["a (old/run)", "a (new/run)"]
    assert judged.rows == [["fewest bytes (old/run)", "2 times", "does not hold"]]
