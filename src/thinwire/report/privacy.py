"""What a report says of differential privacy: a table of what was spent, and a statement that can be filed."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from thinwire.report.results import Results, folder_names
from thinwire.report.table import Table

NAME = "privacy"
HEADER = ["Method", "ε spent", "δ", "Noise σ", "Sample rate", "Queries"]
NOT_PRIVATE = (
    "These results are NOT private. privacy.repeatable drew the samples and the noise from the seed, so anyone who "
    "knows it can take the noise away. The ε shown is what the same runs would spend without that setting."
)
LIMITS = (
    "The promise is for one row, so a person with several rows has less protection. Each agent's number of rows, their "
    "order, the column names and any starting model count as public. Runs without privacy on the same rows are not "
    "covered, even if they used this folder. Other private experiments spend more, and so does a choice of settings "
    "that was made on these rows. The proof assumes exact arithmetic, an honest model and method, and that nobody "
    "learns from how long a step takes."
)

Spent = dict[str, Any]
"""One agent's entry under a run's `privacy`."""


def privacy_tables(results: Sequence[Results]) -> list[Table]:
    """Return the table of what was spent, if any run was private. It has every method, also those not the best."""
    rows = []
    records = []
    for result, folder in zip(results, folder_names(results), strict=True):
        for label, runs in _private_runs(result):
            title = f"{folder}: {label}" if len(results) > 1 else label
            rows.append([title, *_cells([spent for run in runs for spent in run["privacy"]])])
            records += [{"method": title, "seed": run["seed"], **spent} for run in runs for spent in run["privacy"]]
    if not rows:
        return []
    is_private = all(record["is_private"] for record in records)
    title = "Privacy" if is_private else "Privacy (repeatable, and so NOT private)"
    header = list(HEADER)
    if any(result.summary.get("has_ledger") for result in results):
        header[1] = "ε spent so far, by all runs"
    return [Table(title, header, rows, NAME, records=records)]


def privacy_statement(results: Sequence[Results]) -> list[str]:
    """Return paragraphs that say what is promised, to whom, and what is not. Without privacy there are none."""
    private = [result for result in results if result.settings.get("privacy") and any(_private_runs(result))]
    if not private:
        return []
    if any(result.settings["privacy"]["repeatable"] for result in private):
        return [NOT_PRIVATE]
    paragraphs = [_promise(private), _not_covered(private), LIMITS]
    if len(private) < len(results):
        paragraphs.insert(0, "Only the runs in this table were private. The others had no such protection.")
    return paragraphs


def _private_runs(result: Results) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    for label, method in result.methods.items():
        if runs := [run for run in method.get("runs") or () if run.get("privacy")]:
            yield label, runs


def _cells(entries: list[Spent]) -> list[str]:
    return [
        _rounded_up(max(spent["epsilon"] for spent in entries)),
        _span(entries, "delta", ".3g"),
        _span(entries, "noise_multiplier", ".4g"),
        _span(entries, "sample_rate", ".3g"),
        _span(entries, "queries", ","),
    ]


def _span(entries: list[Spent], key: str, style: str) -> str:
    low = format(min(spent[key] for spent in entries), style)
    high = format(max(spent[key] for spent in entries), style)
    return low if low == high else f"{low} to {high}"


def _rounded_up(epsilon: float) -> str:
    """Write an ε with three decimals, and never below its value."""
    return f"{math.ceil(1000 * epsilon) / 1000:.3f}"


def _promise(results: list[Results]) -> str:
    budgets = [result.settings["privacy"] for result in results]
    epsilon = max(budget["epsilon"] for budget in budgets)
    delta = max(budget["delta"] for budget in budgets)
    guarantee = f"is differentially private with ε = {epsilon:g} and δ = {delta:g}"
    factor = f"{math.exp(epsilon):,.1f}" if epsilon <= 10 else f"e^{epsilon:g}"
    meaning = (
        f"Whether any one of its rows was used changes the chance of anything that they can observe by at most a "
        f"factor of about {factor}, apart from a chance of 1 in {1 / delta:,.0f}."
    )
    if not all(result.summary.get("has_ledger") for result in results):
        return (
            f"This was a simulation, in which each run had the whole budget. What an agent would send in any one run "
            f"{guarantee}, against all other agents together, and so is that run's model. {meaning} Several runs "
            "together reveal more: at real sites they would share the budget, and each would have more noise."
        )
    sites = sorted({result.site for result in results if result.site})
    sender = "each agent" if len(sites) != 1 else f"the site {sites[0]}"
    return (
        f"All that {sender} has sent in the private runs of this folder, with all their restarts, {guarantee}. That "
        f"holds against all others together, and for the models that came of it. {meaning} The ε spent is a running "
        "total, so the largest figure counts. A run that has not ended is charged in full."
    )


def _not_covered(results: list[Results]) -> str:
    sentences = [
        "ε does not cover the losses, accuracies and counts in this report and its folder, which are exact. Of its "
        "files, hand on only the models."
    ]
    runs = [run for result in results for _, runs in _private_runs(result) for run in runs]
    if any(spent["with_pool"] for run in runs for spent in run["privacy"]):
        sentences.append("With pool = true such exact results were also sent to the others, outside of ε.")
    if not all(result.site for result in results):
        sentences.append("If one table was shared out among the agents, ε does not cover who got which rows.")
    return " ".join(sentences)
