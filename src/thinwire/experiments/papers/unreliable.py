"""The judge of DoCoM on networks that change. Its paper leaves those to future work, so the claims are ours."""

from thinwire.experiments.papers.findings import BYTES, Cases, Findings, Verdict
from thinwire.memory import format_bytes
from thinwire.report import Panel, Table
from thinwire.report.results import Series

ACCURACY = "worst_test_accuracy"
TITLES = {
    "fixed": "Fixed graph",
    "loss": "Lossy links",
    "one-peer": "One-peer turns",
    "straggler": "A straggler",
    "slow-link": "A slow link",
    "departure": "A departure",
}
CHANGES = [case for case in TITLES if case != "fixed"]

LEARNT = 0.5
"""The accuracy that DoCoM must reach on the fixed graph, for a comparison with that to mean anything."""
TOLERATED_DROP = 0.03
"""The accuracy that a change of the network may cost."""
CLEAR_LEAD = 0.01
"""A difference in accuracy below this is too close to call."""


def judge(cases: Cases) -> Findings:
    """Judge each change of the network against the fixed graph, and DoCoM against the other methods."""
    verdicts = [_keeps_accuracy(cases, case) for case in CHANGES]
    verdicts.append(_is_most_accurate(cases))
    panels = [Panel(cases[case], ACCURACY, title=title) for case, title in TITLES.items()]
    return Findings(verdicts, panels, columns=3, comparison=_comparison(cases))


def _accuracy(series: Series) -> float:
    """Return the worst agent's final accuracy, as the median over the seeds, or 0 if any seed diverged."""
    return 0.0 if series.diverged else float(series.band(ACCURACY, "step").y[-1])


def _keeps_accuracy(cases: Cases, case: str) -> Verdict:
    fixed = _accuracy(cases["fixed"].series["DoCoM"])
    changed = _accuracy(cases[case].series["DoCoM"])
    claim = f"DoCoM keeps its accuracy with {TITLES[case].lower()}"
    allowed_drop = TOLERATED_DROP
    if case == "departure":  # the class that left is still tested, and nobody trains on it
        claim += ", but for one class"
        allowed_drop += 1 / cases[case].summary["data"]["agents"]
    measured = f"{changed:.1%}, against {fixed:.1%} on the fixed graph"
    holds = fixed - changed <= allowed_drop
    return Verdict(claim, measured, holds if fixed >= LEARNT else None)


def _is_most_accurate(cases: Cases) -> Verdict:
    leads = {}
    for case in CHANGES:
        accuracies = {label: _accuracy(series) for label, series in cases[case].series.items()}
        docom = accuracies.pop("DoCoM")
        leads[TITLES[case].lower()] = docom - max(accuracies.values())
    measured = "its lead in points: " + ", ".join(f"{title} {100 * lead:+z.1f}" for title, lead in leads.items())
    least_lead = min(leads.values())
    holds = least_lead > 0 if abs(least_lead) >= CLEAR_LEAD else None
    return Verdict("DoCoM is the most accurate under every change", measured, holds)


def _comparison(cases: Cases) -> Table:
    """Return a table with a row for each network, and each method's accuracy and bytes in it."""
    labels = list(cases["fixed"].series)
    header = ["Network"]
    for label in labels:
        header += [label, "Sent"]
    rows = []
    for case, title in TITLES.items():
        row = [title]
        for label in labels:
            row += _accuracy_and_bytes(cases[case].series[label])
        rows.append(row)
    seeds = len(cases["fixed"].series["DoCoM"].seeds)
    over_seeds = f"; median (range) of {seeds} seeds" if seeds > 1 else ""
    return Table(f"The worst agent's final test accuracy, and bytes sent per agent{over_seeds}", header, rows)


def _accuracy_and_bytes(series: Series) -> tuple[str, str]:
    if series.diverged:
        diverged = sum(run["status"] == "diverged" for run in series.runs)
        return f"{diverged} of {len(series.runs)} diverged", ""
    band = series.band(ACCURACY, BYTES)
    over_seeds = f" ({100 * band.low[-1]:.1f}-{100 * band.high[-1]:.1f})" if len(series.seeds) > 1 else ""
    return f"{band.y[-1]:.1%}{over_seeds}", format_bytes(band.x[-1])
