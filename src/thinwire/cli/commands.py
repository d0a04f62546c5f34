"""The commands and their options. A command's docstring is its text in `--help`.

Imports that take long stand inside the commands, so that `--help` answers at once.
"""

import os
import re
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from thinwire import startup
from thinwire.cli.painters import start_painters
from thinwire.cli.printing import print_facts, print_table, write_and_print_each_report, write_and_print_report
from thinwire.cli.site_options import SiteOptions
from thinwire.errors import InputError
from thinwire.transport.launch import is_launched, launch

DEMO_FILE = Path(__file__).parents[1] / "experiments" / "demo.toml"
SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}
TUNING_START_LR = 0.03
"""The step size that `tune` gives a built-in method if the file has none for it."""

app = typer.Typer(
    help="Train one model across many agents whose data stays put and whose links are slow.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

# The options that several commands share.
File = Annotated[Path, typer.Argument(help="An experiment file.", show_default=False)]
Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder for the results.")]
Set = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a dotted key.")]
Case = Annotated[list[str] | None, typer.Option("--case", metavar="NAME", help="Take only this [[case]].")]
Processes = Annotated[int, typer.Option(min=1, max=256, metavar="N", help="Spread the agents over local processes.")]
Jobs = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=1024,
        metavar="N",
        envvar="THINWIRE_JOBS",
        help="Train up to N independent runs side by side. By default as many as the free cores and memory allow.",
    ),
]
Resume = Annotated[bool, typer.Option("--resume", help="Continue from the newest whole checkpoint, if there is one.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace results that the folder holds.")]
Sites = Annotated[Path | None, typer.Option(metavar="FILE", help="A sites file, which gives the agents and the graph.")]
SiteName = Annotated[str | None, typer.Option("--site", metavar="NAME", help="Be this site. Else all are simulated.")]
Key = Annotated[Path | None, typer.Option(metavar="FILE", help="The site's key, if it is not beside its certificate.")]
Listen = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Listen here, and not on the site's address.")]
ProxyAddress = Annotated[str | None, typer.Option("--proxy", metavar="HOST:PORT", help="Dial through this HTTP proxy.")]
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
    pass  # Typer takes the options that stand before any command from this signature


@app.command()
def demo(
    context: typer.Context,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="By default a new folder under runs/.")] = None,
    jobs: Jobs = None,
    overwrite: Overwrite = False,
) -> None:
    """Compare DoCoM with three other methods, on digits that need no download."""
    run(context, DEMO_FILE, out or _demo_folder(overwrite), jobs=jobs, overwrite=overwrite)


def _demo_folder(overwrite: bool) -> Path:
    """Return the first of `runs/demo`, `runs/demo-2` and so on that may be written."""
    folder = Path("runs", "demo")
    number = 1
    while folder.exists() and not overwrite:
        number += 1
        folder = Path("runs", f"demo-{number}")
    return folder


@app.command()
def run(
    context: typer.Context,
    file: File,
    out: Out,
    assignments: Set = None,
    case: Case = None,
    processes: Processes = 1,
    jobs: Jobs = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    sites: Sites = None,
    site: SiteName = None,
    key: Key = None,
    listen: Listen = None,
    proxy: ProxyAddress = None,
    no_report: Annotated[bool, typer.Option("--no-report", help="Print the tables, but draw no report.")] = False,
) -> None:
    """Run an experiment file. Under torchrun, join the job. With --site, be one site of a run."""
    is_on_its_own = not site and processes == 1 and "RANK" not in os.environ
    painters = start_painters(context, jobs) if is_on_its_own and not no_report else None
    startup.load("thinwire.cli.training")
    from thinwire.cli.training import clear_other_results, is_sweep, remove_reports, train_cases
    from thinwire.experiments.experiment import load_experiments

    site_options = SiteOptions(sites, site, key, listen, proxy)
    # The file is read before any process starts, so that a bad one is refused once.
    experiments = load_experiments(file, assignments or (), case or (), roster=site_options.read_roster())
    if site and processes > 1:
        raise InputError("a site is one process. Remove --processes")
    if processes > 1 and not is_launched():
        raise typer.Exit(_run_again_in_processes(processes))

    def make_room() -> None:
        clear_other_results(experiments, out, resume=resume, overwrite=overwrite, all_cases=not case)

    def finish() -> None:
        folders = [out / name for name in experiments]
        if no_report:
            remove_reports([out] if is_sweep(experiments) else folders)
        if is_sweep(experiments):
            write_and_print_report(folders, out, draws=not no_report, painters=painters)
        else:
            write_and_print_each_report(folders, draws=not no_report, painters=painters)

    finished = train_cases(
        experiments,
        out,
        site_options,
        resume=resume,
        overwrite=overwrite,
        finish=finish,
        make_room=make_room,
        most_at_once=jobs,
    )
    raise typer.Exit(0 if finished else 1)


def _run_again_in_processes(processes: int) -> int:
    """Run this very command in several processes, and return their exit status."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("--processes starts its own processes. Under torchrun use --nproc-per-node instead")
    return launch([sys.executable, "-m", "thinwire", *sys.argv[1:]], processes)


@app.command()
def predict(
    model: Annotated[Path, typer.Argument(metavar="RUN", help="A folder of results, or a model in it.")],
    file: Annotated[Path, typer.Argument(help="The rows to predict for.", show_default=False)],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="A CSV file. Else the answers are printed.")] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="data.columns, data.decimal, data.encoding or data.missing."),
    ] = None,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Copy this column, such as an id, into the answers.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file.")] = False,
) -> None:
    """Write a trained model's prediction, and each class's probability, for every row of a file."""
    startup.load("thinwire.cli.predicting")
    from thinwire.cli.predicting import write_answers

    write_answers(model, file, out, assignments or (), keep or (), overwrite)


@app.command()
def inspect(
    file: File,
    assignments: Set = None,
    case: Case = None,
    sites: Sites = None,
    site: SiteName = None,
    key: Key = None,
    listen: Listen = None,
    proxy: ProxyAddress = None,
) -> None:
    """Train nothing; show the shards, the graph, bytes, memory, and the step sizes that theory allows.

    With --site, show instead what that site would send about its data, and try each of its links.
    """
    startup.load("thinwire.experiments.inspection")
    from thinwire.documents import naming
    from thinwire.experiments.experiment import load_experiments
    from thinwire.experiments.inspection import count_runs, inspect_experiment, inspect_roster

    site_options = SiteOptions(sites, site, key, listen, proxy)
    roster = site_options.read_roster()
    experiments = load_experiments(file, assignments or (), case or (), roster=roster)
    if roster:
        print_facts("Sites", inspect_roster(roster))
    if site:
        is_readable = site_options.show_disclosure(experiments)
        are_linked = site_options.try_links(experiments)
        raise typer.Exit(0 if is_readable and are_linked else 1)
    if roster:
        print("Reading every site's data. With --site, this reads only that site's, and tries its links.")
    for experiment in experiments.values():
        if experiment.sweep:
            print(f"Case {experiment.sweep['name']}")
        with naming(file):
            for title, facts in inspect_experiment(experiment, count_runs(experiments.values())):
                print_facts(title, facts)


@app.command()
def keygen(
    name: Annotated[str, typer.Argument(help="The site's name.", show_default=False)],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for both files.")] = Path("."),
    days: Annotated[int, typer.Option(min=1, max=36500, metavar="N", help="How long it is valid.")] = 3650,
) -> None:
    """Make a site's private key, and the certificate to hand to its neighbours."""
    from thinwire.sites.keys import Certificate, make_keys

    key, certificate = make_keys(name, out, days)
    print(f"Keep here: {key}")
    print(f"Hand round: {certificate}")
    print(f"SHA-256: {Certificate.read(certificate).fingerprint}")


@app.command()
def tune(
    file: File,
    out: Out,
    budget: Annotated[str, typer.Option(metavar="TIME", help="For all methods together, such as 90s or 1h.")] = "10m",
    trials: Annotated[int | None, typer.Option(min=1, metavar="N", help="Stop each method's search after N.")] = None,
    goal: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN|bytes|seconds", help="Such as test_auc. By default bytes if there is a target, else loss."
        ),
    ] = None,
    target: TargetText = None,
    compression: Annotated[bool, typer.Option("--compression", help="Search the compression level too.")] = False,
    assignments: Set = None,
    case: Case = None,
    sites: Sites = None,
    jobs: Jobs = None,
    overwrite: Overwrite = False,
) -> None:
    """Search step sizes in a simulation, and write DIR/tuned.toml."""
    startup.load("thinwire.experiments.tuning")
    from thinwire.documents import naming
    from thinwire.experiments.experiment import load_experiments
    from thinwire.experiments.tuning import tune_experiment

    seconds = _parse_budget(budget)
    assignments = list(assignments or ())
    if target:
        assignments.append(f"report.target={target}")
    roster = SiteOptions(sites).read_roster()
    experiment, *others = load_experiments(file, assignments, case or (), TUNING_START_LR, roster).values()
    if others:
        raise InputError(f"{file} has several cases. Fix what is swept with --set, and choose a [[case]] with --case")
    with naming(file):
        table = tune_experiment(experiment, out, seconds, trials, goal, compression, overwrite, jobs)
    print_table(table.title, table.header, table.rows)
    with_sites = ["--sites", str(sites)] if sites else []
    print("Next:", shlex.join(["thinwire", "run", str(out / "tuned.toml"), *with_sites, "--out", str(out / "run")]))


def _parse_budget(text: str) -> float:
    """Return the seconds in a time such as "90s" or "1.5h"."""
    match = re.fullmatch(r"(?P<number>\d+\.?\d*)\s*(?P<unit>s|m|min|h|)", text.strip())
    if not match or float(match["number"]) == 0:
        raise InputError(f"--budget takes a time such as 90s, 10m or 1h, not {text!r}")
    return float(match["number"]) * SECONDS_PER_UNIT[match["unit"]]


@app.command()
def reproduce(
    context: typer.Context,
    name: Annotated[str | None, typer.Argument(help="Leave it out to list the experiments.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The folder for the results.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="A smaller run of about two minutes.")] = False,
    show: Annotated[bool, typer.Option("--print", help="Print the experiment file, to copy and edit.")] = False,
    assignments: Set = None,
    case: Case = None,
    jobs: Jobs = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> None:
    """Run one of the papers' experiments, and judge its claims."""
    from thinwire.experiments.papers import PAPERS, find_paper

    if name is None:
        print_table("Experiments", ["Name", "Shows"], [(key, paper.shows) for key, paper in PAPERS.items()])
        return
    paper = find_paper(name)
    if show:
        print(paper.path.read_text("utf-8"), end="")
        return
    if out is None:
        raise InputError("say where the results go, with --out DIR")

    painters = start_painters(context, jobs)
    startup.load("thinwire.cli.training")
    from thinwire.cli.training import train_cases
    from thinwire.experiments.papers.reproduction import conclude, estimate_time, load_paper, require_room_for_figure

    experiments = load_paper(paper, quick, assignments or (), case or ())
    require_room_for_figure(paper, out)
    if not quick:
        print(estimate_time(experiments), file=sys.stderr)

    def finish() -> None:
        figure = conclude(paper, experiments, out)
        write_and_print_each_report([out / name for name in experiments], painters=painters)
        print(f"Figure: {figure}")

    # Here a run that diverges is a finding, so it does not change the exit status.
    train_cases(experiments, out, SiteOptions(), resume=resume, overwrite=overwrite, finish=finish, most_at_once=jobs)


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
    pdf: Annotated[bool, typer.Option("--pdf", help="Save each figure as a PDF too.")] = False,
) -> None:
    """Draw one report from one or more runs."""
    from thinwire.report import Link, Target
    from thinwire.report.reading import results_folders

    if latency and not bandwidth:
        raise InputError("--latency needs --bandwidth too")
    runs = [run_folder for folder in folders for run_folder in results_folders(folder)]
    link = Link.parse(bandwidth, latency) if bandwidth else None
    parsed_target = Target.parse(target) if target else None
    write_and_print_report(runs, out or folders[0], parsed_target, link, best, pdf=pdf)


@app.command("list")
def list_names() -> None:
    """List the methods, compressors, graphs, models, data sets and partitions."""
    from thinwire.experiments.catalogue import catalogue

    for title, entries in catalogue().items():
        print_facts(title, entries)
