"""Each verdict's rule, on made-up results from both sides of its threshold."""

import math
from pathlib import Path

import numpy as np
import pytest

from thinwire.experiments.papers import cfgd, docom, unreliable
from thinwire.experiments.papers.findings import cost_to_reach
from thinwire.report import Results

G, BYTES, SAMPLES = "average_gradient", "bytes_per_agent", "samples_per_agent"
STEPS = np.arange(1.0, 1001)


def made_up(methods, steps=STEPS):
    """Each label has its columns, as numbers or arrays, and may have a `name`, `settings` and a `status`."""
    rows, about = [], {}
    for label, given in methods.items():
        columns = {BYTES: steps, SAMPLES: steps} | given
        about[label] = {key: columns.pop(key, None) for key in ("name", "settings")}
        about[label]["runs"] = [{"status": columns.pop("status", "finished")}]
        table = np.broadcast_arrays(steps, *columns.values())
        rows += [
            dict(zip(["step", *columns], row, strict=True), method=label, seed=0) for row in zip(*table, strict=True)
        ]
    return Results(Path(), {"methods": about, "settings": {"steps": steps[-1]}}, rows)


def assert_only(judge, index, holds):
    """The made-up results meet every other claim."""
    found = [verdict.holds for verdict in judge.verdicts]
    assert found == [holds if place == index else True for place in range(len(found))]


def test_a_cost_lies_between_evaluations():
    results = made_up({"a": {G: 1 / STEPS}})
    assert cost_to_reach(results, "a", G, 0.75, "step") == 1.5
    assert cost_to_reach(results, "a", G, 0, "step") == math.inf


def falling(slowness, **more):
    return {G: slowness / STEPS, **more}


@pytest.mark.parametrize(
    ("index", "label", "curve", "holds"),
    [
        (0, "DCGD", falling(101), True),
        (0, "DCGD", falling(99), False),
        (1, "DCGD-mat", falling(101), True),
        (1, "DCGD-mat", falling(99), False),
        (2, "det-CGD 1", falling(10.1), True),
        (2, "det-CGD 1", falling(9.9), False),
        (3, "det-MARINA", falling(0.51, bytes_per_agent=10 * STEPS), True),
        (3, "det-MARINA", falling(0.49, bytes_per_agent=10 * STEPS), False),
        (4, "det-MARINA", {G: np.where(STEPS < 200, 5.1e-4, 1), BYTES: 10 * STEPS}, True),
        (4, "det-MARINA", {G: np.where(STEPS < 200, 4.9e-4, 1), BYTES: 10 * STEPS}, False),
        (5, cfgd.ADAPTIVE, falling(1.19), True),
        (5, cfgd.ADAPTIVE, falling(1.21), False),
        (5, cfgd.ADAPTIVE, falling(0.1, status="diverged"), False),
    ],
)
def test_cfgd_distributed_needs_every_case(index, label, curve, holds):
    good = {name: falling(200) for name in ("DCGD", "DCGD-mat", "det-CGD 1")}
    good |= {name: falling(1) for name in ("DCFGD 1", "det-MARINA", cfgd.ADAPTIVE)}
    assert_only(cfgd.distributed({"a-1": made_up(good), "a-2": made_up(good | {label: curve})}), index, holds)


@pytest.mark.parametrize(
    ("index", "label", "values"),
    [
        (0, "CFGD 1 identity", {1.06: True, 1.05: None, 0.99: False, 3.79: True, 3.81: None, 4.01: False}),
        (1, "CFGD 1 inverse", {1.06: True, 1.05: None, 0.99: False}),
        (2, "CFGD 2 optimal", {1.09: True, 1.11: False, 0.91: True, 0.9: False}),
    ],
)
def test_cfgd_single(index, label, values):
    good = {"CFGD 1 scalar": 4, "CFGD 1 identity": 2, "CFGD 1 diagonal": 1, "CFGD 1 inverse": 3, "CFGD 2 optimal": 1}
    for value, holds in values.items():
        results = made_up({name: {G: end} for name, end in (good | {label: value}).items()})
        assert_only(cfgd.single({"": results}), index, holds)


@pytest.mark.parametrize(("second", "holds"), [(0.94, True), (0.96, None), (1.01, False)])
def test_cfgd_two_layer_holds_the_worse_variant_to_the_best_rival(second, holds):
    ends = {"CGD": 5, "det-CGD 1": 1, "CFGD 1": 0.5, "CFGD 2": second}
    assert_only(cfgd.two_layer({"": made_up({label: {G: end} for label, end in ends.items()})}), 0, holds)


@pytest.mark.parametrize(
    ("index", "order", "values"),
    [
        (0, 0.1, {0.94: True, 0.96: None, 1.01: False}),
        (1, 0.9, {0.96: True, 0.95: False}),
        (2, 0.5, {1.03: True, 1.04: False}),
    ],
)
def test_cfgd_order(index, order, values):
    for value, holds in values.items():
        ends = {0.1: 0.94, 0.5: 0.98, 0.9: 1, 1.0: 1} | {order: value}
        results = made_up({str(order): {G: end, "settings": {"order": order}} for order, end in ends.items()})
        assert_only(cfgd.order({"1-agent": results}), index, holds)


@pytest.mark.parametrize(
    ("index", "label", "column", "values"),
    [
        (0, "GT-HSGD", BYTES, {1.06: True, 1.05: None, 0.99: False}),
        (1, "BEER", SAMPLES, {1.06: True, 1.05: None, 0.99: False}),
        (1, "GT-HSGD", SAMPLES, {0.5: True}),  # which is not compressed
        (2, "DoCoM", "consensus_gap", {1.99: True, 2.01: False}),
        (2, "BEER", "consensus_gap", {1.99: True, 2.01: False}),
        (3, "DoCoM", "grad_norm", {1.09: True, 1.11: False, 0.91: True, 0.9: False}),
    ],
)
def test_docom_synthetic(index, label, column, values):
    for value, holds in values.items():
        common = {"worst_loss": 1 / STEPS, "consensus_gap": 1, "grad_norm": 1, BYTES: 2 * STEPS, SAMPLES: 2 * STEPS}
        methods = {name: common | {"name": name.lower()} for name in ("DoCoM", "BEER", "CHOCO-SGD", "GT-HSGD")}
        methods["DoCoM"] |= {BYTES: STEPS, SAMPLES: STEPS}
        methods["CHOCO-SGD"]["consensus_gap"] = 20
        methods[label][column] = value * (STEPS if column in (BYTES, SAMPLES) else 1)
        assert_only(docom.synthetic({"": made_up(methods)}), index, holds)


@pytest.mark.parametrize(("cost", "holds"), [(1.06, True), (1.05, None), (0.99, False)])
def test_docom_mnist_compares_at_equal_bytes(cost, holds):
    costs = {"DoCoM": 1, "BEER": cost, "CHOCO-SGD": 3}
    results = made_up({label: {"worst_loss": 1 / STEPS, BYTES: cost * STEPS} for label, cost in costs.items()})
    assert_only(docom.mnist({"": results}), 0, holds)


def handwriting(start=4, **changes):
    ends = {"loss": np.linspace(start, 1, len(STEPS)), "consensus_gap": 2}
    methods = {"DoCoM": ends | {"consensus_gap": 1}, "CHOCO-SGD": ends, "BEER": ends}
    methods["DoCoM beta=0.1"] = ends | {"status": "diverged"}
    label = changes.pop("label", "BEER")
    return docom.femnist({"": made_up(methods | {label: ends | changes})})


@pytest.mark.parametrize(
    ("index", "changes", "holds"),
    [
        (0, {"loss": 1.09}, True),
        (0, {"loss": 1.11}, False),
        (1, {"consensus_gap": 1.06}, True),
        (1, {"consensus_gap": 1.05}, None),
        (1, {"consensus_gap": 0.99}, False),
        (2, {"label": "DoCoM beta=0.1", "loss": np.where(STEPS == 500, 1.51, 1)}, True),
        (2, {"label": "DoCoM beta=0.1", "loss": np.where(STEPS == 500, 1.49, 1)}, False),
    ],
)
def test_docom_femnist(index, changes, holds):
    assert_only(handwriting(**changes), index, holds)


@pytest.mark.parametrize(("start", "holds"), [(1.34, [True, True, False]), (1.33, [None] * 3)])
def test_nothing_is_decided_on_the_first_plateau(start, holds):
    findings = handwriting(start, label="DoCoM beta=0.1")
    assert [verdict.holds for verdict in findings.verdicts] == holds


@pytest.mark.parametrize(
    ("index", "values"),
    [
        (0, {-0.62: True, -0.61: False}),
        (1, {-0.46: True, -0.44: False}),
        (2, {-0.96: True, -0.94: False}),
        (3, {0.76: True, 0.74: False}),
    ],
)
def test_docom_rates(index, values):
    for value, holds in values.items():
        momentum, plain, convex, late = (value if i == index else good for i, good in enumerate((-1, -1, -2, 1)))
        decades = np.minimum(STEPS, 501) / 100 + late * np.maximum(STEPS - 501, 0) / 100
        cases = {"exact": made_up({"DoCoM": {"loss": np.where(STEPS < 1000, 10**-decades, 0)}})}
        for T in (1e3, 1e4, 1e5):
            methods = {"DoCoM": {G: T**momentum, "loss": 1}, "DoCoM beta=1": {G: T**plain, "loss": 1}}
            cases[f"nonconvex-{T}"] = made_up(methods, np.array([1, T]))
            cases[f"convex-{T}"] = made_up({"DoCoM": {"loss": np.log(T) * T**convex}}, np.array([1, T]))
        assert_only(docom.rates(cases), index, holds)


def accuracies(**changed):
    """Each case's final accuracies for DoCoM and BEER: 90% and 50%, unless given. None stands for divergence."""

    def results(docom, beer=0.5):
        finals = {"DoCoM": docom, "BEER": beer}
        methods = {label: {"runs": [{"status": "finished" if end else "diverged"}]} for label, end in finals.items()}
        rows = [
            {"method": label, "seed": 0, "step": 9, "bytes_per_agent": 2000, "worst_test_accuracy": end or 0.99}
            for label, end in finals.items()
        ]
        return Results(Path(), {"methods": methods, "data": {"agents": 10}}, rows)

    return {case: results(*changed.get(case, [0.9])) for case in unreliable.TITLES}


@pytest.mark.parametrize(("index", "case"), list(enumerate(unreliable.CHANGES)))
def test_docom_keeps_its_accuracy_within_three_points_and_a_departed_class(index, case):
    def holds(accuracy, fixed=0.9):
        return unreliable.judge(accuracies(fixed=[fixed], **{case: [accuracy]})).verdicts[index].holds

    least = 0.77 if case == "departure" else 0.87
    assert [holds(0.99), holds(least + 0.001), holds(least - 0.001), holds(None)] == [True, True, False, False]
    assert [holds(0.9, fixed=0.51), holds(0.9, fixed=0.49), holds(0.9, fixed=None)] == [True, None, None]


@pytest.mark.parametrize(
    ("docom", "beer", "holds"),
    [(0.9, 0.889, True), (0.9, 0.891, None), (0.9, 0.909, None), (0.9, 0.911, False), (0.9, None, True)],
)
def test_docom_is_the_most_accurate_only_by_a_point_under_every_change(docom, beer, holds):
    assert unreliable.judge(accuracies(fixed=[0.9, 0.99], straggler=[docom, beer])).verdicts[-1].holds is holds


def test_the_comparison_shows_no_accuracy_for_a_diverged_method():
    rows = unreliable.judge(accuracies(loss=[None])).comparison.rows
    assert rows[:2] == [
        ["Fixed graph", *("90.0%", "2 kB", "50.0%", "2 kB")],
        ["Lossy links", "1 of 1 diverged", "", "50.0%", "2 kB"],
    ]
