"""DoCoM on networks that change. Its paper leaves them to future work, so the claims are ours."""

from thinwire.experiments.papers.findings import Findings, Verdict
from thinwire.memory import format_bytes
from thinwire.report import Panel, Results, Table
from thinwire.report.results import Series

ACCURACY, BYTES = "worst_test_accuracy", "bytes_per_agent"
TITLES = {
    "fixed": "Fixed graph",
    "loss": "Lossy links",
    "one-peer": "One-peer turns",
    "straggler": "A straggler",
    "slow-link": "A slow link",
    "departure": "A departure",
}
CHANGES = [case for case in TITLES if case != "fixed"]
LEARNT, TOLERATED_DROP, CLEAR_LEAD = 0.5, 0.03, 0.01


def judge(cases: dict[str, Results]) -> Findings:
    verdicts = [*(_keeps_accuracy(cases, case) for case in CHANGES), _is_most_accurate(cases)]
    panels = [Panel(cases[case], ACCURACY, title=title) for case, title in TITLES.items()]
    return Findings(verdicts, panels, 3, _comparison(cases))


def _accuracy(series: Series) -> float:
    """A method that diverged on any seed has none."""
    return 0.0 if series.diverged else float(series.band(ACCURACY, "step").y[-1])


def _keeps_accuracy(cases: dict[str, Results], case: str) -> Verdict:
    fixed, changed = (_accuracy(cases[name].series["DoCoM"]) for name in ("fixed", case))
    claim, allowed = f"DoCoM keeps its accuracy with {TITLES[case].lower()}", TOLERATED_DROP
    if case == "departure":  # the class that left is still tested, and nobody trains on it
        claim, allowed = f"{claim}, but for one class", allowed + 1 / cases[case].summary["data"]["agents"]
    measured = f"{changed:.1%}, against {fixed:.1%} on the fixed graph"
    return Verdict(claim, measured, fixed - changed <= allowed if fixed >= LEARNT else None)


def _is_most_accurate(cases: dict[str, Results]) -> Verdict:
    leads = {}
    for case in CHANGES:
        accuracies = {label: _accuracy(series) for label, series in cases[case].series.items()}
        leads[TITLES[case].lower()] = accuracies.pop("DoCoM") - max(accuracies.values())
    measured = "its lead in points: " + ", ".join(f"{title} {100 * lead:+z.1f}" for title, lead in leads.items())
    least = min(leads.values())
    return Verdict(
        "DoCoM is the most accurate under every change", measured, least > 0 if abs(least) >= CLEAR_LEAD else None
    )


def _comparison(cases: dict[str, Results]) -> Table:
    labels = list(cases["fixed"].series)
    header = ["Network", *(heading for label in labels for heading in (label, "Sent"))]
    rows = [
        [title, *(cell for label in labels for cell in _cells(cases[case].series[label]))]
        for case, title in TITLES.items()
    ]
    seeds = len(cases["fixed"].series["DoCoM"].seeds)
    over_seeds = f"; median (range) of {seeds} seeds" if seeds > 1 else ""
    return Table(f"The worst agent's final test accuracy, and bytes sent per agent{over_seeds}", header, rows)


def _cells(series: Series) -> tuple[str, str]:
    if series.diverged:
        return f"{sum(run['status'] == 'diverged' for run in series.runs)} of {len(series.runs)} diverged", ""
    band = series.band(ACCURACY, BYTES)
    over_seeds = f" ({100 * band.low[-1]:.1f}-{100 * band.high[-1]:.1f})" if len(series.seeds) > 1 else ""
    return f"{band.y[-1]:.1%}{over_seeds}", format_bytes(band.x[-1])
