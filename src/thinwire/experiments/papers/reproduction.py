"""Before and after a paper's experiment: how long it will take, and what it found."""

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from thinwire.errors import InputError
from thinwire.experiments.experiment import Experiment, load_experiments
from thinwire.experiments.jobs import make_instance
from thinwire.experiments.papers import Paper, cfgd, docom, unreliable
from thinwire.experiments.papers.findings import Findings
from thinwire.methods.base import Method
from thinwire.methods.roles import name_for
from thinwire.report import Results, read_results
from thinwire.report.figure import render_panels
from thinwire.report.files import KINDS
from thinwire.report.formats import format_seconds
from thinwire.store.folder import Folder
from thinwire.store.layout import SUMMARY
from thinwire.store.summary import encode_summary
from thinwire.training.instance import Instance
from thinwire.training.run import Run

JUDGES: dict[str, Callable[[dict[str, Results]], Findings]] = {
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
    if quick:
        assignments, cases = (*paper.quick, *assignments), cases or paper.quick_cases
    return load_experiments(paper.path, assignments, cases)


def require_room_for_figure(paper: Paper, out: Path) -> None:
    Folder(out).require_free(f"{paper.name}.{kind}" for kind in KINDS)


def estimate_time(experiments: Mapping[str, Experiment]) -> str:
    seconds = 0.0
    for experiment in experiments.values():
        instance = make_instance(experiment, experiment.settings.seeds[0])
        evaluation = None
        for method in experiment.methods:
            run, step = _trial(method, instance)
            evaluation = evaluation or min(_timed(run.evaluate) for _ in range(2))  # the first may compile kernels
            evaluations = run.steps / instance.settings.interval(run.steps)
            seconds += len(instance.settings.seeds) * (run.steps * step + evaluations * evaluation)
    return f"This takes about {format_seconds(seconds)} here. Ctrl-C saves, and --resume continues."


def _trial(method: Method, instance: Instance) -> tuple[Run, float]:
    """A few steps, with the slow parts of the start left out. Returns the run, and the seconds that a step takes."""
    quick_start = {name_for(method, "step_matrix"): 1e-9, name_for(method, "first_batch"): 1}
    method = method.model_copy(update={name: value for name, value in quick_start.items() if name})
    run = Run(instance.prepare(method), instance)
    times = [_timed(lambda: run.advance(pause_every=1)) for _ in range(min(3, run.steps))]
    if times[-1] < 0.01 and run.steps >= 30:  # the pause after a step would outweigh a quick one
        times.append(_timed(lambda: run.advance(pause_every=23)) / (run.step - 3))
    return run, min(times)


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
    verdicts = [
        verdict._replace(holds=None if verdict.holds is None else bool(verdict.holds)) for verdict in findings.verdicts
    ]
    found: dict[str, object] = {"verdicts": [verdict._asdict() for verdict in verdicts]}
    if findings.comparison:
        found["comparison"] = {key: getattr(findings.comparison, key) for key in ("title", "header", "rows")}
    for results in cases.values():
        Folder(results.folder).write(SUMMARY, encode_summary(results.summary | found))
    folder = Folder(out)
    for kind in KINDS:
        folder.write(f"{paper.name}.{kind}", render_panels(findings.panels, kind, findings.columns))
    return out / f"{paper.name}.png"
