"""The notes under a report's tables: the messages that runs left, and cautions about what could mislead a reader."""

from collections.abc import Sequence
from dataclasses import dataclass

from thinwire.plugins import is_plugin
from thinwire.report.best_settings import has_verdict
from thinwire.report.results import Results, Series, all_series, assessment_of, series_by_label, split_label

MAX_LABELS_NAMED = 3


@dataclass(frozen=True)
class RunMessage:
    label: str
    status: str
    """How the run ended, such as "diverged", or "note" for a method's note."""
    text: str


def run_messages(results: Sequence[Results]) -> list[RunMessage]:
    """List each run that did not finish or that left a message, and each method's notes once."""
    found = []
    for label, series in series_by_label(results).items():
        for run in series.runs:
            status = run.get("status") or "finished"
            message = run.get("message") or ""
            if status != "finished" or message:
                found.append(RunMessage(series.label_of_run(run, label), status, message))
        notes = dict.fromkeys(note for run in series.runs for note in run.get("notes") or [])
        found += [RunMessage(label, "note", note) for note in notes]
    return found


def cautions(results: Sequence[Results]) -> list[str]:
    """List what could mislead a reader of the tables. A caution that holds for several methods is given once."""
    labels_by_caution: dict[str, list[str]] = {}
    for label, series, result in all_series(results):
        for check in (
            _no_better_than_commonest_class,
            _best_column_is_empty,
            _best_at_end_of_sweep,
            _sites_are_missing,
        ):
            if caution := check(series, result):
                labels_by_caution.setdefault(caution, []).append(label)
    found = [f"{_list_labels(labels)}: {caution}" for caution, labels in labels_by_caution.items()]

    for result in results:
        for caution in (_passed_over_as_diverged(result), _seeds_redraw_data(result), _positive_class(result)):
            if caution and caution not in found:
                found.append(caution)
    return found


def _list_labels(labels: list[str]) -> str:
    named = ", ".join(labels[:MAX_LABELS_NAMED])
    left_out = len(labels) - MAX_LABELS_NAMED
    return f"{named} and {left_out:,} more" if left_out > 0 else named


# Each check below returns its caution, or None if that does not apply.


def _no_better_than_commonest_class(series: Series, results: Results) -> str | None:
    assessments = [assessment_of(run) for run in series.runs]
    classified = [assessment for assessment in assessments if assessment.get("labels")]
    weak = [assessment for assessment in classified if assessment["right"] <= assessment["commonest_labels"]]
    if not weak:
        return None

    first = weak[0]
    commonest = results.class_name(first["commonest"])
    share = first["commonest_labels"] / first["labels"]
    which_seeds = f"for {len(weak)} of {len(classified)} seeds, " if len(weak) < len(classified) else ""
    model_settings = results.settings.get("model") or {}
    if model_settings.get("class_weight"):
        advice = "With class_weight that is to be expected, so judge by auc or recall"
    else:
        advice = "If a class is rare, judge by the metrics auc or recall, and see class_weight"
    return (
        f"{which_seeds}accuracy on the {first['rows']} rows is no better than always naming {commonest!r}, which gets "
        f"{share:.1%}. {advice}"
    )


def _best_column_is_empty(series: Series, results: Results) -> str | None:
    if not (results.choice and series.seeds) or has_verdict(series, results.choice.column):
        return None
    lack = "has no pooled result" if series.is_judged_pooled else "is empty"
    return f"{results.choice.column} {lack}, so no best setting could be chosen"


def _sites_are_missing(series: Series, results: Results) -> str | None:
    """Name the sites that a pooled result lacks. A result that was passed over for the best counts too."""
    if not series.is_at_site:
        return None
    tried = results.choice.sites_of.get(series.label, []) if results.choice else []
    present = [pooled.get("sites", ()) for pooled in series.pooled]
    everyone = dict.fromkeys(site for sites in (results.data.get("sites") or (), *tried, *present) for site in sites)
    if absent := [site for site in everyone if any(site not in sites for sites in present)]:
        return f"the pooled results lack {', '.join(absent)}, and may not compare with those over all sites"
    if absent := [site for site in everyone if any(site not in sites for sites in tried)]:
        return f"it was chosen over a setting whose pooled results lack {', '.join(absent)}"
    return None


def _best_at_end_of_sweep(series: Series, results: Results) -> str | None:
    if not results.choice:
        return None
    tried = results.choice.candidates.get(series.label, [])
    _, swept_settings = split_label(series.label)
    has_middle = len(tried) > 2
    sweeps_one_key = swept_settings.count("=") == 1
    if has_middle and sweeps_one_key and series.label in (tried[0], tried[-1]):
        return "the best setting is at an end of its sweep, so a wider sweep may find a better one"
    return None


def _passed_over_as_diverged(results: Results) -> str | None:
    """Name the settings that have diverged and that no table shows, as only the best are kept."""
    hidden = [label for label in results.choice.diverged if label not in results.series] if results.choice else []
    return f"{_list_labels(hidden)} diverged" if hidden else None


def _seeds_redraw_data(results: Results) -> str | None:
    data_settings = results.settings.get("data") or {}
    source = str(data_settings.get("source") or "")
    has_several_seeds = len(results.settings.get("seeds") or ()) > 1
    if not has_several_seeds or not source or data_settings.get("seed") is not None:
        return None

    redrawn = []
    comes_divided = is_plugin(source) or "{agent}" in source or "{site}" in source
    if not comes_divided and str(data_settings.get("partition")).startswith(("iid", "dirichlet")):
        redrawn.append("the partition")
    if data_settings.get("test_share"):
        redrawn.append("the test rows")
    if not redrawn:
        return None
    return (
        f"Each seed draws {' and '.join(redrawn)} anew, which can widen the spread over seeds far beyond the "
        "gaps between methods. Set data.seed to hold the data fixed"
    )


def _positive_class(results: Results) -> str | None:
    if not {"precision", "recall", "f1"} & set(results.built_in_columns):
        return None
    assessments = [assessment_of(run) for series in results.series.values() for run in series.runs]
    positives = {assessment["positive"] for assessment in assessments if "positive" in assessment}
    if not positives:
        return None
    return f"The positive class is {results.class_name(positives.pop())!r}"
