"""The DoCoM paper's claims, judged from a run."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from thinwire.experiments.papers.findings import Findings, Verdict, alike, beats, cost_to_reach, final, span
from thinwire.memory import format_bytes
from thinwire.report import Panel, Results
from thinwire.report.panel import REFERENCE

BYTES, SAMPLES = "bytes_per_agent", "samples_per_agent"
SLOPE_TOLERANCE = 0.05


def synthetic(cases: dict[str, Results]) -> Findings:
    results = cases[""]

    def named(*names: str) -> list[str]:
        return [label for label, series in results.series.items() if series.name in names]

    level = max(results.curve(label, "worst_loss")[1].min() for label in results.series)

    def least(labels: list[str], against: str) -> tuple[float, str]:
        return min((cost_to_reach(results, label, "worst_loss", level, against), label) for label in labels)

    rivals = [label for label in results.series if label not in named("docom")]
    ours, (theirs, rival) = least(named("docom"), BYTES)[0], least(rivals, BYTES)
    samples, (others, other) = least(named("docom"), SAMPLES)[0], least(named("beer", "choco-sgd"), SAMPLES)
    gaps = {name: [final(results, label, "consensus_gap") for label in named(name)] for name in ("docom", "beer")}
    choco = np.array([final(results, label, "consensus_gap") for label in named("choco-sgd")])
    lower = {name: choco / gap for name, gap in gaps.items()}  # sparse against sparse, quantised against quantised
    norms = [final(results, label, "grad_norm") / final(results, "GT-HSGD", "grad_norm") for label in named("docom")]
    verdicts = [
        Verdict(
            "DoCoM needs the fewest bytes",
            f"{format_bytes(ours)} to a worst loss of {level:.3g}, which all reach; {rival}: {format_bytes(theirs)}",
            beats((ours, theirs)),
        ),
        Verdict(
            "DoCoM needs fewer samples than the other compressed methods",
            f"{samples:,.0f} to that loss; {other} needs {others:,.0f}",
            beats((samples, others)),
        ),
        Verdict(
            "DoCoM and BEER end with a consensus gap 10 times below CHOCO-SGD's",
            f"{span(lower['docom'])} times below for DoCoM, {span(lower['beer'])} for BEER",
            bool(min(map(min, lower.values())) >= 10),
        ),
        Verdict("DoCoM ends at GT-HSGD's gradient norm", f"{span(norms)} times GT-HSGD's", alike([1, *norms])),
    ]
    groups = {
        "Top-k": [label for label in results.series if "top" in label],
        "Quantised": [label for label in results.series if "bit" in label],
        "Uncompressed, and DoCoM": [*named("gt-hsgd", "gnsd", "detag", "dsgd"), named("docom")[0]],
    }
    rows = [("worst_loss", BYTES), ("consensus_gap", BYTES), ("grad_norm", BYTES), ("worst_loss", SAMPLES)]
    panels = [Panel(results, *row, title, labels, "log") for row in rows for title, labels in groups.items()]
    return Findings(verdicts, panels, len(groups))


def mnist(cases: dict[str, Results]) -> Findings:
    results = cases[""]
    budget = min(results.curve(label, "worst_loss", BYTES)[0][-1] for label in results.series)
    losses = {label: np.interp(budget, *results.curve(label, "worst_loss", BYTES)) for label in results.series}
    measured = f"worst loss after {format_bytes(budget)}: " + ", ".join(f"{k} {v:.3g}" for k, v in losses.items())
    holds = beats(*((losses["DoCoM"], loss) for label, loss in losses.items() if label != "DoCoM"))
    columns = ("worst_loss", "worst_test_accuracy", "consensus_gap", "grad_norm")
    verdict = Verdict("DoCoM does best for the bytes sent", measured, holds)
    return Findings([verdict], [Panel(results, column, BYTES) for column in columns], 2)


def femnist(cases: dict[str, Results]) -> Findings:
    results, compressed = cases[""], ("DoCoM", "CHOCO-SGD", "BEER")
    losses, gaps = (
        {label: final(results, label, column) for label in compressed} for column in ("loss", "consensus_gap")
    )
    # A network sits on a plateau at first, where all methods look alike and none is unstable.
    has_learnt = min(losses.values()) < 0.75 * results.curve("DoCoM", "loss")[1][0]
    risky = results.curve("DoCoM beta=0.1", "loss")[1]
    ended = final(results, "DoCoM beta=0.1", "loss")
    rise = max(ended / risky.min(), float((risky / np.minimum.accumulate(risky)).max()))
    verdicts = [
        Verdict(
            "DoCoM, CHOCO-SGD and BEER do about as well",
            "final loss: " + ", ".join(f"{label} {loss:.3g}" for label, loss in losses.items()),
            alike(list(losses.values())) if has_learnt else None,
        ),
        Verdict(
            "DoCoM's consensus gap is a little lower",
            "final gap: " + ", ".join(f"{label} {gap:.3g}" for label, gap in gaps.items()),
            beats((gaps["DoCoM"], min(gaps["CHOCO-SGD"], gaps["BEER"]))) if has_learnt else None,
        ),
        Verdict(
            "beta = 0.1 is unstable",
            f"its loss ends at {ended:.3g}, and its largest rise from an earlier low is {rise - 1:.0%}",
            rise > 1.5 or (False if has_learnt else None),
        ),
    ]
    columns = ("loss", "test_accuracy", "consensus_gap", "grad_norm")
    return Findings(verdicts, [Panel(results, column, BYTES) for column in columns], 2)


def rates(cases: dict[str, Results]) -> Findings:
    exact = cases["exact"]
    minimum, gap = min(row["loss"] for row in exact.rows), "f - min f"

    def gathered(kind: str, last_only: bool = True) -> Results:
        """The last rows of several cases as one curve, whose steps are the runs' lengths."""
        chosen = [results for name, results in cases.items() if name.startswith(kind)]
        rows = [row for results in chosen for row in results.rows if not last_only or row["step"] == _length(results)]
        with_gap = [row | {gap: row["loss"] - minimum} for row in rows]
        return Results(Path(kind), chosen[0].summary, [row for row in with_gap if last_only or row[gap] > 1e-13])

    def slope(results: Results, label: str, column: str, claimed: float, claim: str, log: bool = False) -> Verdict:
        T, values = results.curve(label, column)
        fitted = np.polyfit(np.log(T), np.log(values / np.log(T) ** log), 1)[0]
        measured = f"slope {fitted:.2f} for T from {T[0]:,.0f} to {T[-1]:,.0f}" + ", after dividing by log T" * log
        return Verdict(claim, measured, bool(fitted <= claimed + SLOPE_TOLERANCE))

    nonconvex, convex, linear = gathered("nonconvex"), gathered("convex"), gathered("exact", last_only=False)
    steps, gaps = linear.curve("DoCoM", gap)
    halves = zip(np.array_split(steps[1:], 2), np.array_split(np.log10(gaps[1:]), 2), strict=True)
    early, late = (-1000 * np.polyfit(*half, 1)[0] for half in halves)
    verdicts = [
        slope(nonconvex, "DoCoM", "average_gradient", -2 / 3, "The mean squared gradient norm falls as T^(-2/3)"),
        slope(nonconvex, "DoCoM beta=1", "average_gradient", -1 / 2, "With beta = 1 it falls as T^(-1/2)"),
        slope(convex, "DoCoM", gap, -1, "With an l2 penalty, f - min f falls as log T / T", log=True),
        Verdict(
            "With exact gradients it falls linearly",
            f"{early:.2f} powers of ten per 1,000 steps at first, {late:.2f} later, down to {gaps[-1]:.0e}",
            bool(late >= 0.75 * early > 0),
        ),
    ]
    nonconvex = _with_reference(nonconvex, "DoCoM", "average_gradient", "T^(-2/3)", lambda T: T ** (-2 / 3), 1 / 2)
    nonconvex = _with_reference(nonconvex, "DoCoM beta=1", "average_gradient", "T^(-1/2)", lambda T: T ** (-1 / 2), 2)
    convex = _with_reference(convex, "DoCoM", gap, "log T / T", lambda T: np.log(T) / T, 2)
    panels = [
        Panel(nonconvex, "average_gradient", title="Non-convex, by length of run", x_scale="log", y_scale="log"),
        Panel(convex, gap, title="Convex, by length of run", x_scale="log", y_scale="log"),
        Panel(linear, gap, title="Convex, exact gradients", x_scale="linear", y_scale="log"),
    ]
    return Findings(verdicts, panels, 3)


def _with_reference(
    results: Results, beside: str, column: str, label: str, rate: Callable[[np.ndarray], np.ndarray], apart: float
) -> Results:
    """With a curve that falls at the claimed `rate`, and starts at `apart` times a method's."""
    T, values = results.curve(beside, column)
    line = zip(T, apart * values[0] * rate(T) / rate(T[0]), strict=True)
    rows = [{"method": label, "seed": 0, "step": step, column: value} for step, value in line]
    methods = results.summary["methods"] | {label: {"name": REFERENCE}}
    return Results(results.folder, results.summary | {"methods": methods}, results.rows + rows)


def _length(results: Results) -> int:
    return results.summary["settings"]["steps"]
