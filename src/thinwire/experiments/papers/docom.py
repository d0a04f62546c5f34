"""The judges of the DoCoM paper's experiments. Each public function takes the results of the experiment of its name."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from thinwire.experiments.papers.findings import (
    BYTES,
    SAMPLES,
    Cases,
    Findings,
    Verdict,
    alike,
    beats,
    cost_to_reach,
    final,
    format_by_label,
    format_range,
)
from thinwire.memory import format_bytes
from thinwire.report import Panel, Results
from thinwire.report.panel import REFERENCE

GRADIENT = "average_gradient"
EXCESS_LOSS = "f - min f"
SLOPE_TOLERANCE = 0.05
"""How much flatter than the claimed rate a fitted slope may be, on logarithmic axes."""
ROUND_OFF = 1e-13
"""An excess loss below this is rounding error, and tells nothing of the rate."""


def synthetic(cases: Cases) -> Findings:
    """Judge DoCoM against the other gossip methods on a linear model, by their costs to a loss that all reach."""
    results = cases[""]
    level = max(results.curve(label, "worst_loss")[1].min() for label in results.series)
    verdicts = [
        _needs_fewest_bytes(results, level),
        _needs_fewer_samples(results, level),
        _tracking_lowers_the_consensus_gap(results),
        _matches_gt_hsgd(results),
    ]

    uncompressed = _labels_of(results, "gt-hsgd", "gnsd", "detag", "dsgd")
    groups = {
        "Top-k": [label for label in results.series if "top" in label],
        "Quantised": [label for label in results.series if "bit" in label],
        "Uncompressed, and DoCoM": [*uncompressed, _labels_of(results, "docom")[0]],
    }
    axes = [("worst_loss", BYTES), ("consensus_gap", BYTES), ("grad_norm", BYTES), ("worst_loss", SAMPLES)]
    panels = [
        Panel(results, column, against, title=title, labels=labels, x_scale="log")
        for column, against in axes
        for title, labels in groups.items()
    ]
    return Findings(verdicts, panels, columns=len(groups))


def _labels_of(results: Results, *names: str) -> list[str]:
    """Return the labels under which these methods were run. A method has one for each of its compressors."""
    return [label for label, series in results.series.items() if series.name in names]


def _cheapest(results: Results, labels: list[str], level: float, against: str) -> tuple[float, str]:
    """Return the least cost at which any of these methods gets the worst loss down to `level`, and its label."""
    return min((cost_to_reach(results, label, "worst_loss", level, against), label) for label in labels)


def _needs_fewest_bytes(results: Results, level: float) -> Verdict:
    docom = _labels_of(results, "docom")
    rivals = [label for label in results.series if label not in docom]
    ours, _ = _cheapest(results, docom, level, BYTES)
    theirs, rival = _cheapest(results, rivals, level, BYTES)
    measured = f"{format_bytes(ours)} to a worst loss of {level:.3g}, which all reach; {rival}: {format_bytes(theirs)}"
    return Verdict("DoCoM needs the fewest bytes", measured, beats((ours, theirs)))


def _needs_fewer_samples(results: Results, level: float) -> Verdict:
    ours, _ = _cheapest(results, _labels_of(results, "docom"), level, SAMPLES)
    theirs, rival = _cheapest(results, _labels_of(results, "beer", "choco-sgd"), level, SAMPLES)
    measured = f"{ours:,.0f} to that loss; {rival} needs {theirs:,.0f}"
    return Verdict("DoCoM needs fewer samples than the other compressed methods", measured, beats((ours, theirs)))


def _tracking_lowers_the_consensus_gap(results: Results) -> Verdict:
    def gaps_of(name: str) -> np.ndarray:
        return np.array([final(results, label, "consensus_gap") for label in _labels_of(results, name)])

    # The methods list their compressors in the same order, so this compares sparse with sparse, and so on.
    docom_factors = gaps_of("choco-sgd") / gaps_of("docom")
    beer_factors = gaps_of("choco-sgd") / gaps_of("beer")
    return Verdict(
        "DoCoM and BEER end with a consensus gap 10 times below CHOCO-SGD's",
        f"{format_range(docom_factors)} times below for DoCoM, {format_range(beer_factors)} for BEER",
        bool(min(min(docom_factors), min(beer_factors)) >= 10),
    )


def _matches_gt_hsgd(results: Results) -> Verdict:
    theirs = final(results, "GT-HSGD", "grad_norm")
    ratios = [final(results, label, "grad_norm") / theirs for label in _labels_of(results, "docom")]
    measured = f"{format_range(ratios)} times GT-HSGD's"
    return Verdict("DoCoM ends at GT-HSGD's gradient norm", measured, alike([1, *ratios]))


def mnist(cases: Cases) -> Findings:
    """Judge the compressed methods by their worst agent's loss, at the most bytes that all of them have sent."""
    results = cases[""]
    curves = {label: results.curve(label, "worst_loss", BYTES) for label in results.series}
    budget = min(costs[-1] for costs, _ in curves.values())
    losses = {label: np.interp(budget, costs, values) for label, (costs, values) in curves.items()}
    comparisons = [(losses["DoCoM"], loss) for label, loss in losses.items() if label != "DoCoM"]
    measured = f"worst loss after {format_bytes(budget)}: {format_by_label(losses)}"
    verdict = Verdict("DoCoM does best for the bytes sent", measured, beats(*comparisons))
    columns = ("worst_loss", "worst_test_accuracy", "consensus_gap", "grad_norm")
    return Findings([verdict], [Panel(results, column, BYTES) for column in columns], columns=2)


def femnist(cases: Cases) -> Findings:
    """Judge the compressed methods on a convolutional network, unless the run was too short for it to learn."""
    results = cases[""]
    labels = ("DoCoM", "CHOCO-SGD", "BEER")
    losses = {label: final(results, label, "loss") for label in labels}
    gaps = {label: final(results, label, "consensus_gap") for label in labels}
    # A network sits on a plateau at first, where all methods look alike and none is unstable.
    _, docom_losses = results.curve("DoCoM", "loss")
    has_learnt = min(losses.values()) < 0.75 * docom_losses[0]
    verdicts = [
        Verdict(
            "DoCoM, CHOCO-SGD and BEER do about as well",
            f"final loss: {format_by_label(losses)}",
            alike(list(losses.values())) if has_learnt else None,
        ),
        Verdict(
            "DoCoM's consensus gap is a little lower",
            f"final gap: {format_by_label(gaps)}",
            beats((gaps["DoCoM"], min(gaps["CHOCO-SGD"], gaps["BEER"]))) if has_learnt else None,
        ),
        _large_beta_is_unstable(results, has_learnt),
    ]
    columns = ("loss", "test_accuracy", "consensus_gap", "grad_norm")
    return Findings(verdicts, [Panel(results, column, BYTES) for column in columns], columns=2)


def _large_beta_is_unstable(results: Results, has_learnt: bool) -> Verdict:
    label = "DoCoM beta=0.1"
    _, losses = results.curve(label, "loss")
    last_loss = final(results, label, "loss")  # infinite if it diverged, which the curve does not show
    lowest_so_far = np.minimum.accumulate(losses)
    rise = max(last_loss / losses.min(), float((losses / lowest_so_far).max()))
    is_unstable = bool(rise > 1.5)
    return Verdict(
        "beta = 0.1 is unstable",
        f"its loss ends at {last_loss:.3g}, and its largest rise from an earlier low is {rise - 1:.0%}",
        is_unstable if is_unstable or has_learnt else None,
    )


def rates(cases: Cases) -> Findings:
    """Judge the convergence rates of DoCoM's theorem and corollary.

    The theorem sets the step sizes from the length `T` of the run. So each `T` is a case of its own, and a rate is the
    slope through the ends of those runs. The case "exact" has exact gradients, and its least loss stands for `min f`.
    """
    minimum = min(row["loss"] for row in cases["exact"].rows)
    nonconvex = _ends_of_runs(cases, "nonconvex", minimum)
    convex = _ends_of_runs(cases, "convex", minimum)
    exact_rows = [row for row in _with_excess_loss(cases["exact"].rows, minimum) if row[EXCESS_LOSS] > ROUND_OFF]
    exact = Results(Path("exact"), cases["exact"].summary, exact_rows)
    verdicts = [
        _has_slope(nonconvex, "DoCoM", GRADIENT, -2 / 3, "The mean squared gradient norm falls as T^(-2/3)"),
        _has_slope(nonconvex, "DoCoM beta=1", GRADIENT, -1 / 2, "With beta = 1 it falls as T^(-1/2)"),
        _has_slope(convex, "DoCoM", EXCESS_LOSS, -1, "With an l2 penalty, f - min f falls as log T / T", has_log=True),
        _falls_linearly(exact),
    ]

    nonconvex = _with_reference(nonconvex, "DoCoM", GRADIENT, "T^(-2/3)", lambda T: T ** (-2 / 3), offset=1 / 2)
    nonconvex = _with_reference(nonconvex, "DoCoM beta=1", GRADIENT, "T^(-1/2)", lambda T: T ** (-1 / 2), offset=2)
    convex = _with_reference(convex, "DoCoM", EXCESS_LOSS, "log T / T", lambda T: np.log(T) / T, offset=2)
    panels = [
        Panel(nonconvex, GRADIENT, title="Non-convex, by length of run", x_scale="log", y_scale="log"),
        Panel(convex, EXCESS_LOSS, title="Convex, by length of run", x_scale="log", y_scale="log"),
        Panel(exact, EXCESS_LOSS, title="Convex, exact gradients", x_scale="linear", y_scale="log"),
    ]
    return Findings(verdicts, panels, columns=3)


def _ends_of_runs(cases: Cases, prefix: str, minimum: float) -> Results:
    """Return the last rows of the cases whose names start with `prefix`, as curves against the length of the run."""
    chosen = [results for name, results in cases.items() if name.startswith(prefix)]
    last_rows = []
    for results in chosen:
        length = results.summary["settings"]["steps"]
        last_rows += [row for row in results.rows if row["step"] == length]
    return Results(Path(prefix), chosen[0].summary, _with_excess_loss(last_rows, minimum))


def _with_excess_loss(rows: list[dict[str, Any]], minimum: float) -> list[dict[str, Any]]:
    return [row | {EXCESS_LOSS: row["loss"] - minimum} for row in rows]


def _has_slope(results: Results, label: str, column: str, slope: float, claim: str, has_log: bool = False) -> Verdict:
    """Judge whether a column falls at least as fast as `T ** slope`, or with `has_log`, as `log T` times that."""
    T, values = results.curve(label, column)
    remark = ""
    if has_log:
        values = values / np.log(T)
        remark = ", after dividing by log T"
    fitted = _fitted_slope(np.log(T), np.log(values))
    measured = f"slope {fitted:.2f} for T from {T[0]:,.0f} to {T[-1]:,.0f}{remark}"
    return Verdict(claim, measured, bool(fitted <= slope + SLOPE_TOLERANCE))


def _falls_linearly(results: Results) -> Verdict:
    """Judge whether the excess loss falls by nearly as many powers of ten in the run's second half as in its first."""
    steps, excess = results.curve("DoCoM", EXCESS_LOSS)
    early_steps, late_steps = np.array_split(steps[1:], 2)
    early_logs, late_logs = np.array_split(np.log10(excess[1:]), 2)
    early = -1000 * _fitted_slope(early_steps, early_logs)
    late = -1000 * _fitted_slope(late_steps, late_logs)
    return Verdict(
        "With exact gradients it falls linearly",
        f"{early:.2f} powers of ten per 1,000 steps at first, {late:.2f} later, down to {excess[-1]:.0e}",
        bool(late >= 0.75 * early > 0),
    )


def _fitted_slope(x: np.ndarray, y: np.ndarray) -> float:
    return np.polyfit(x, y, 1)[0]


def _with_reference(
    results: Results, beside: str, column: str, label: str, rate: Callable[[np.ndarray], np.ndarray], offset: float
) -> Results:
    """Return the results with a line that falls at the claimed `rate`, from `offset` times the start of `beside`."""
    T, values = results.curve(beside, column)
    line = offset * values[0] * rate(T) / rate(T[0])
    rows = [{"method": label, "seed": 0, "step": step, column: value} for step, value in zip(T, line, strict=True)]
    methods = results.summary["methods"] | {label: {"name": REFERENCE}}
    return Results(results.folder, results.summary | {"methods": methods}, results.rows + rows)
