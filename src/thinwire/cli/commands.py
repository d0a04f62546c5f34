"""The commands and their options."""

import re
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from thinwire.cli import printing
from thinwire.cli.place import Place
from thinwire.cli.training import spread, train
from thinwire.errors import InputError

app = typer.Typer(
    help="Train one model across many agents whose data stays put and whose links are slow.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

File = Annotated[Path, typer.Argument(help="An experiment file.", show_default=False)]
Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder for the results.")]
Set = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a dotted key.")]
Case = Annotated[list[str] | None, typer.Option("--case", metavar="NAME", help="Take only this [[case]].")]
Processes = Annotated[int, typer.Option(min=1, max=256, metavar="N", help="Spread the agents over local processes.")]
Resume = Annotated[bool, typer.Option("--resume", help="Continue from the newest whole checkpoint, if there is one.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace results that the folder holds.")]
Sites = Annotated[Path | None, typer.Option(metavar="FILE", help="A sites file, which gives the agents and the graph.")]
SiteName = Annotated[str | None, typer.Option("--site", metavar="NAME", help="Be this site. Else all are simulated.")]
Key = Annotated[Path | None, typer.Option(metavar="FILE", help="The site's key, if it is not beside its certificate.")]
Listen = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Listen here, and not on the site's address.")]
TargetText = Annotated[str | None, typer.Option("--target", metavar="TEST", help="Such as 'test_accuracy>=0.9'.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        import thinwire

        print(thinwire.__version__)
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


@app.command()
def demo(
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="By default a new folder under runs/.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Compare DoCoM with three other methods, on digits that need no download."""
    folders = (Path("runs", f"demo-{number}".removesuffix("-1")) for number in range(1, sys.maxsize))
    file = Path(__file__).parents[1] / "experiments" / "demo.toml"
    run(file, out or next(folder for folder in folders if overwrite or not folder.exists()), overwrite=overwrite)


@app.command()
def run(
    file: File,
    out: Out,
    assignments: Set = None,
    case: Case = None,
    processes: Processes = 1,
    resume: Resume = False,
    overwrite: Overwrite = False,
    sites: Sites = None,
    site: SiteName = None,
    key: Key = None,
    listen: Listen = None,
) -> None:
    """Run an experiment file. Under torchrun, join the job. With --site, be one site of a run."""
    from thinwire.cli.other_runs import make_room
    from thinwire.experiments.experiment import load_experiments

    place = Place(sites, site, key, listen)
    # First, so that a bad file is refused once.
    experiments = load_experiments(file, assignments or (), case or (), roster=place.roster())
    if site and processes > 1:
        raise InputError("a site is one process. Remove --processes")
    spread(processes)
    folders, is_sweep = [out / name for name in experiments], any(each.sweep for each in experiments.values())
    finish = partial(printing.report, folders, out) if is_sweep else partial(printing.report_each, folders)
    room = partial(make_room, out, experiments, resume, overwrite, is_whole=not case)
    finished = train(experiments, out, resume, overwrite, finish, place, room)
    raise typer.Exit(0 if finished else 1)


@app.command()
def predict(
    model: Annotated[Path, typer.Argument(metavar="RUN", help="A folder of results, or a model in it.")],
    file: Annotated[Path, typer.Argument(help="The rows to predict for.", show_default=False)],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="A CSV file. Else the answers are printed.")] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="data.columns, data.decimal, data.encoding or data.missing."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file.")] = False,
) -> None:
    """Write a trained model's prediction, and each class's probability, for every row of a file."""
    from thinwire.cli.predicting import write_answers

    write_answers(model, file, out, assignments or (), overwrite)


@app.command()
def inspect(
    file: File,
    assignments: Set = None,
    case: Case = None,
    sites: Sites = None,
    site: SiteName = None,
    key: Key = None,
    listen: Listen = None,
) -> None:
    """Train nothing; show the shards, the graph, bytes, memory, and the step sizes that theory allows.

    With --site, show instead what that site would send about its data, and try each of its links.
    """
    from thinwire.documents import naming
    from thinwire.experiments.experiment import load_experiments
    from thinwire.experiments.inspection import inspect_experiment, inspect_roster

    place = Place(sites, site, key, listen)
    experiments = load_experiments(file, assignments or (), case or (), roster=(roster := place.roster()))
    if roster:
        printing.print_table("Sites", ["", ""], inspect_roster(roster).items())
    if site:
        is_readable = place.show_facts(experiments)
        are_linked = place.try_links(experiments)
        raise typer.Exit(0 if is_readable and are_linked else 1)
    if roster:
        print("Reading every site's data. With --site, this reads only that site's, and tries its links.")
    for experiment in experiments.values():
        if experiment.sweep:
            print(f"Case {experiment.sweep['name']}")
        with naming(file):
            for title, facts in inspect_experiment(experiment):
                printing.print_table(title, ["", ""], facts.items())


@app.command()
def keygen(
    name: Annotated[str, typer.Argument(help="The site's name.", show_default=False)],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for both files.")] = Path("."),
    days: Annotated[int, typer.Option(min=1, max=36500, metavar="N", help="How long it is valid.")] = 3650,
) -> None:
    """Make a site's private key, and the certificate to hand to its neighbours."""
    from thinwire.sites.keys import Certificate, make_keys

    key, certificate = make_keys(name, out, days)
    print(f"Keep here: {key}\nHand round: {certificate}\nSHA-256: {Certificate.read(certificate).fingerprint}")


@app.command()
def tune(
    file: File,
    out: Out,
    budget: Annotated[str, typer.Option(metavar="TIME", help="For all methods together, such as 90s or 1h.")] = "10m",
    trials: Annotated[int | None, typer.Option(min=1, metavar="N", help="Stop each method's search after N.")] = None,
    goal: Annotated[
        str | None, typer.Option(metavar="loss|bytes|seconds", help="By default bytes if there is a target, else loss.")
    ] = None,
    target: TargetText = None,
    compression: Annotated[bool, typer.Option("--compression", help="Search the compression level too.")] = False,
    assignments: Set = None,
    case: Case = None,
    overwrite: Overwrite = False,
) -> None:
    """Search step sizes, and write DIR/tuned.toml."""
    from thinwire.documents import naming
    from thinwire.experiments.experiment import load_experiments
    from thinwire.experiments.tuning import tune_experiment

    time = re.fullmatch(r"(\d+\.?\d*)\s*(s|m|min|h|)", budget.strip())
    if not time or not float(time[1]):
        raise InputError(f"--budget takes a time such as 90s, 10m or 1h, not {budget!r}")
    seconds = float(time[1]) * {"m": 60, "min": 60, "h": 3600}.get(time[2], 1)
    assignments = [*(assignments or ()), *([f"report.target={target}"] if target else ())]
    experiment, *others = load_experiments(file, assignments, case or (), lr=0.03).values()
    if others:
        raise InputError(f"{file} has several cases. Choose one with --case, or fix what is swept with --set")
    with naming(file):
        table = tune_experiment(experiment, out, seconds, trials, goal, compression, overwrite)
    printing.print_table(table.title, table.header, table.rows)
    print(f"Next: thinwire run {out / 'tuned.toml'} --out {out / 'run'}")


@app.command()
def reproduce(
    name: Annotated[str | None, typer.Argument(help="Leave it out to list the experiments.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The folder for the results.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="A smaller run of about two minutes.")] = False,
    show: Annotated[bool, typer.Option("--print", help="Print the experiment file, to copy and edit.")] = False,
    assignments: Set = None,
    case: Case = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> None:
    """Run one of the papers' experiments, and judge its claims."""
    from thinwire.experiments.papers import PAPERS, find_paper

    if name is None:
        printing.print_table("Experiments", ["Name", "Shows"], [(key, paper.shows) for key, paper in PAPERS.items()])
        return
    paper = find_paper(name)
    if show:
        print(paper.path.read_text("utf-8"), end="")
        return
    if out is None:
        raise InputError("say where the results go, with --out DIR")
    from thinwire.experiments.papers.reproduction import conclude, estimate_time, load_paper, require_room_for_figure

    experiments = load_paper(paper, quick, assignments or (), case or ())
    require_room_for_figure(paper, out)
    if not quick:
        print(estimate_time(experiments), file=sys.stderr)

    def finish() -> None:
        figure = conclude(paper, experiments, out)
        printing.report_each([out / name for name in experiments])
        print(f"Figure: {figure}")

    train(experiments, out, resume, overwrite, finish)  # here a divergence is a finding, and no failure


@app.command()
def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Folders of results.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="By default the first folder.")] = None,
    target: TargetText = None,
    bandwidth: Annotated[str | None, typer.Option(metavar="RATE", help="Of one agent's link, such as 2Mbit.")] = None,
    latency: Annotated[str | None, typer.Option(metavar="TIME", help="One way, such as 25ms.")] = None,
    best: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Keep each method's best setting by this column, or 'all'.")
    ] = None,
) -> None:
    """Draw one report from one or more runs."""
    from thinwire.report import Link, Target

    if latency and not bandwidth:
        raise InputError("--latency needs --bandwidth too")
    cases = {folder: sorted(path.parent for path in folder.glob("*/metrics.csv")) for folder in folders}
    runs = [
        run
        for folder in folders
        for run in ([folder] if (folder / "metrics.csv").exists() else cases[folder] or [folder])
    ]
    link = Link.parse(bandwidth, latency) if bandwidth else None
    printing.report(runs, out or folders[0], Target.parse(target) if target else None, link, best)


@app.command("list")
def list_names() -> None:
    """List the methods, compressors, graphs, models, data sets and partitions."""
    from thinwire.experiments.catalogue import catalogue

    for title, entries in catalogue().items():
        printing.print_table(title, ["", ""], entries.items())
