"""What could mislead a reader of the tables."""

from collections.abc import Iterator, Sequence

from thinwire.plugins import is_plugin
from thinwire.report.assessments import class_name
from thinwire.report.results import Results, Series, owned_series, split_label

MOST_NAMED = 3
_IF_RARE = "If a class is rare, judge by the metrics auc or recall, and see class_weight"


def cautions(results: Sequence[Results]) -> list[str]:
    about: dict[str, list[str]] = {}
    for label, series, result in owned_series(results):
        for text in (*_no_better(series, result), *_poorly_chosen(series, result)):
            about.setdefault(text, []).append(label)
    general = dict.fromkeys(text for result in results for text in (*_redrawn(result), *_positive(result)))
    return [*(f"{_listed(labels)}: {text}" for text, labels in about.items()), *general]


def _listed(labels: list[str]) -> str:
    return ", ".join(labels[:MOST_NAMED]) + f" and {len(labels) - MOST_NAMED:,} more" * (len(labels) > MOST_NAMED)


def _no_better(series: Series, results: Results) -> Iterator[str]:
    assessed = [found for run in series.runs if (found := run.get("assessment") or {}).get("labels")]
    if weak := [found for found in assessed if found["right"] <= found["commonest_labels"]]:
        name, share = class_name(results, weak[0]["commonest"]), weak[0]["commonest_labels"] / weak[0]["labels"]
        seeds = f"for {len(weak)} of {len(assessed)} seeds, " * (len(weak) < len(assessed))
        is_weighted = ((results.summary.get("settings") or {}).get("model") or {}).get("class_weight")
        advice = "With class_weight that is to be expected, so judge by auc or recall" if is_weighted else _IF_RARE
        yield (
            f"{seeds}accuracy on the {weak[0]['rows']} rows is no better than always naming {name!r}, which gets "
            f"{share:.1%}. {advice}"
        )


def _poorly_chosen(series: Series, results: Results) -> Iterator[str]:
    if results.choice and series.seeds and not series.has(results.choice.column):
        yield f"{results.choice.column} is empty, so no best setting could be chosen"
    tried = results.choice.among.get(series.label, []) if results.choice else []
    if len(tried) > 2 and series.label in (tried[0], tried[-1]) and split_label(series.label)[1].count("=") == 1:
        yield "the best setting is at an end of its sweep, so a wider sweep may find a better one"


def _redrawn(results: Results) -> Iterator[str]:
    settings = results.summary.get("settings") or {}
    data = settings.get("data") or {}
    source = str(data.get("source") or "")
    if len(settings.get("seeds") or ()) > 1 and source and data.get("seed") is None:
        is_shared_out = not (is_plugin(source) or "{agent}" in source or "{site}" in source)
        is_drawn = is_shared_out and str(data.get("partition")).startswith(("iid", "dirichlet"))
        if drawn := ["the partition"] * is_drawn + ["the test rows"] * bool(data.get("test_share")):
            yield (
                f"Each seed draws {' and '.join(drawn)} anew, which can widen the spread over seeds far beyond the "
                "gaps between methods. Set data.seed to hold the data fixed"
            )


def _positive(results: Results) -> Iterator[str]:
    runs = (run for series in results.series.values() for run in series.runs)
    places = {(run.get("assessment") or {}).get("positive") for run in runs} - {None}
    if places and {"precision", "recall", "f1"} & set(results.built_in):
        yield f"The positive class is {class_name(results, places.pop() or 0)!r}"
