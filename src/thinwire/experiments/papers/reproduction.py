"""What `thinwire reproduce` does around the training: load the experiment, estimate its time, and judge its results."""

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from thinwire.errors import InputError
from thinwire.experiments.experiment import Experiment, load_experiments
from thinwire.experiments.jobs import make_instance
from thinwire.experiments.papers import Paper, cfgd, docom, unreliable
from thinwire.experiments.papers.findings import Cases, Findings
from thinwire.methods.base import Method
from thinwire.methods.roles import name_for
from thinwire.report import read_results
from thinwire.report.figure import render_panels
from thinwire.report.file_names import FIGURE_FORMATS
from thinwire.report.number_formats import format_seconds
from thinwire.store.folder import Folder
from thinwire.store.layout import SUMMARY
from thinwire.store.summary import encode_summary
from thinwire.training.instance import Instance
from thinwire.training.run import Run

JUDGES: dict[str, Callable[[Cases], Findings]] = {
    "docom-synthetic": docom.synthetic,
    "docom-mnist": docom.mnist,
    "docom-femnist": docom.femnist,
    "docom-rates": docom.rates,
    "docom-unreliable": unreliable.judge,
    "cfgd-distributed": cfgd.distributed,
    "cfgd-single": cfgd.single,
    "cfgd-two-layer": cfgd.two_layer,
    "cfgd-order": cfgd.order,
}


def load_paper(paper: Paper, quick: bool, assignments: Sequence[str], cases: Sequence[str]) -> dict[str, Experiment]:
    """Return the paper's experiment for each case. The user's own assignments and cases override those of `quick`."""
    if quick:
        assignments = (*paper.quick, *assignments)
        cases = cases or paper.quick_cases
    return load_experiments(paper.path, assignments, cases)


def require_room_for_figure(paper: Paper, out: Path) -> None:
    """Refuse, before any training, a folder in which the figure's names are taken by something else."""
    Folder(out).require_free(f"{paper.name}.{kind}" for kind in FIGURE_FORMATS)


def estimate_time(experiments: Mapping[str, Experiment]) -> str:
    """Return a sentence on how long the experiments will take, from a few timed steps of each method."""
    seconds = sum(_estimate_seconds(experiment) for experiment in experiments.values())
    return f"This takes about {format_seconds(seconds)} here. Ctrl-C saves, and --resume continues."


def _estimate_seconds(experiment: Experiment) -> float:
    instance = make_instance(experiment, experiment.settings.seeds[0])
    seconds_per_seed = 0.0
    evaluation_seconds = None
    for method in experiment.methods:
        run = _start_trial(method, instance)
        step_seconds = _time_a_step(run)
        if evaluation_seconds is None:  # it is the same for all methods
            evaluation_seconds = min(_timed(run.evaluate) for _ in range(2))  # the first may compile kernels
        evaluations = run.steps / instance.settings.interval(run.steps)
        seconds_per_seed += run.steps * step_seconds + evaluations * evaluation_seconds
    return len(instance.settings.seeds) * seconds_per_seed


def _start_trial(method: Method, instance: Instance) -> Run:
    """Start a run without the slow parts of a start: the search for a step size, and a large first batch."""
    shortcuts: dict[str, float] = {}
    if name := name_for(method, "step_matrix"):
        shortcuts[name] = 1e-9
    if name := name_for(method, "first_batch"):
        shortcuts[name] = 1
    return Run(instance.prepare(method.model_copy(update=shortcuts)), instance)


def _time_a_step(run: Run) -> float:
    """Return the seconds that a step takes, as the least of a few tries."""
    single_steps = min(3, run.steps)
    times = [_timed(lambda: run.advance(pause_every=1)) for _ in range(single_steps)]
    if times[-1] < 0.01 and run.steps >= 30:
        # The pause after a step would outweigh so quick a step, so time up to 20 more without one.
        seconds = _timed(lambda: run.advance(pause_every=single_steps + 20))
        times.append(seconds / (run.step - single_steps))
    return min(times)


def _timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def conclude(paper: Paper, experiments: Mapping[str, Experiment], out: Path) -> Path:
    """Add the findings to each case's summary, and draw the paper's figure. Returns the figure's path."""
    cases = {name: read_results(out / name) for name in experiments}
    try:
        findings = JUDGES[paper.name](cases)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise InputError(
            f"the results are in {out}, but they lack a case, a method or a metric that the verdicts need ({error}). "
            "Run without --set and --case for verdicts"
        ) from error
    additions = _for_summary(findings)
    for results in cases.values():
        Folder(results.folder).write(SUMMARY, encode_summary(results.summary | additions))
    folder = Folder(out)
    for kind in FIGURE_FORMATS:
        folder.write(f"{paper.name}.{kind}", render_panels(findings.panels, kind, findings.columns))
    return out / f"{paper.name}.png"


def _for_summary(findings: Findings) -> dict[str, object]:
    """Return the verdicts and the table, as the keys that `summary.json` has for them."""
    verdicts = []
    for claim, measured, holds in findings.verdicts:
        plain_holds = None if holds is None else bool(holds)  # JSON does not take NumPy's booleans
        verdicts.append({"claim": claim, "measured": measured, "holds": plain_holds})
    additions: dict[str, object] = {"verdicts": verdicts}
    if table := findings.comparison:
        additions["comparison"] = {"title": table.title, "header": table.header, "rows": table.rows}
    return additions
