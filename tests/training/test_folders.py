"""thinwire replaces and removes only what it wrote."""

import errno
import os
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from support import timeless, train_file, write_experiment

import thinwire as tw
from thinwire.experiments.experiment import load_experiments
from thinwire.experiments.jobs import make_job
from thinwire.report import Target, read_results, write_report
from thinwire.transport.collectives import Collectives

RELEASED = Path(__file__).with_name("format-1")
MODEL = "models/1-docom-seed-0.safetensors"
CHECKPOINTS = "checkpoints/1-docom-seed-0"


@pytest.fixture
def experiment(tmp_path):
    return write_experiment(tmp_path)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def results(tmp_path):
    """The least that gives a figure, as drawing takes seconds."""
    (folder := tmp_path / "results").mkdir()
    (folder / "summary.json").write_text('{"format": 1, "methods": {}}')
    (folder / "metrics.csv").write_text("method,seed,step,loss\na,0,0,2\na,0,1,1\n")
    return folder


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and ".thinwire" not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


@pytest.mark.parametrize("option", [[], ["--resume"], ["--overwrite"]])
@pytest.mark.parametrize(
    "name",
    [
        *("metrics.csv", "summary.json", "report.html", "figures/loss.pdf", "figures/metric-1-f1.png", MODEL),
        *("figures", "models", "checkpoints", CHECKPOINTS),
    ],
)
def test_a_file_in_the_way_is_refused_before_training(cli, experiment, out, name, option):
    put(out, name)
    status, _, errors = cli("run", experiment, "--out", out, *option)
    assert (status, f"{out / name} is" in errors, "step" in errors.replace(str(out), "")) == (2, True, False)
    assert contents(out) == {name: b"mine"}


@pytest.mark.parametrize("name", ["metrics.csv", "summary.json", MODEL])
def test_a_file_put_in_the_place_of_ours_is_not_ours(experiment, out, name):
    train_file(experiment, out=out)
    put(out, name)
    before = contents(out)
    for option in ("resume", "overwrite"):
        with pytest.raises(tw.InputError, match=f"{name} is in the way"):
            train_file(experiment, out=out, **{option: True})
    assert contents(out) == before


@pytest.mark.parametrize("has_record", [True, False])
def test_overwriting_removes_all_of_ours_and_nothing_else(experiment, out, has_record):
    put(out, "checkpoints/resnet-seed-1/epoch90.pt", "models/bert-seed-42.safetensors", "figures/mine.png", "notes.txt")
    mine = contents(out)
    train_file(experiment, out=out)
    write_report([out], out)
    ours = contents(out).keys() - mine.keys()
    put(out, f"{CHECKPOINTS}/notes.txt")
    shutil.copytree(out / CHECKPOINTS, out / "checkpoints" / "2-best-seed-0")
    shutil.copy(out / MODEL, out / "models" / "2-best-seed-0.safetensors")
    mine = {name: content for name, content in contents(out).items() if name not in ours}
    if not has_record:
        shutil.rmtree(out / ".thinwire")
    train_file(experiment, "method.label=other", out=out, overwrite=True)
    left = {name: content for name, content in contents(out).items() if "1-other-seed-0" not in name}
    assert left == mine | {name: left[name] for name in ("metrics.csv", "summary.json")}
    train_file(experiment, "method.label=other", out=out, resume=True)  # the copied checkpoints do not confuse it


def test_a_table_like_ours_is_not_ours_without_a_run(experiment, out):
    out.mkdir()
    shutil.copy(RELEASED / "out" / "metrics.csv", out)
    with pytest.raises(tw.InputError, match=r"metrics\.csv is in the way"):
        train_file(experiment, out=out, overwrite=True)


def test_a_released_folder_is_reported_and_then_overwritten(experiment, out):
    shutil.copytree(RELEASED / "out", out)
    write_report([out], out)
    train_file(experiment, "method.label=other", out=out, overwrite=True)
    assert {name for name in contents(out) if "1-other-seed-0" not in name} == {"metrics.csv", "summary.json"}


@pytest.mark.parametrize("kind", ["png", "pdf"])
@pytest.mark.parametrize("has_record", [True, False])
def test_a_report_replaces_its_own_figures_only(cli, results, out, kind, has_record):
    write_report([results], out, pdf=True)
    if not has_record:
        shutil.rmtree(out / ".thinwire")
    ours = (out / "figures" / f"loss.{kind}").read_bytes()
    Figure().savefig(out / "figures" / f"loss.{kind}")
    before = contents(out)
    status, _, errors = cli("report", results, "--out", out, "--target", "loss<=0.5", "--pdf")
    assert (status, f"loss.{kind} is in the way" in errors, contents(out)) == (2, True, before)
    (out / "figures" / f"loss.{kind}").write_bytes(ours)
    assert "loss&lt;=0.5" in write_report([results], out, Target.parse("loss<=0.5")).read_text()


@pytest.mark.parametrize("has_record", [True, False])
def test_a_table_that_was_edited_is_not_replaced(results, out, has_record):
    write_report([results], out, pdf=True)
    if not has_record:
        shutil.rmtree(out / ".thinwire")
    (out / "tables" / "final.tex").write_text("mine")
    with pytest.raises(tw.InputError, match=r"final\.tex is in the way"):
        write_report([results], out)


def test_a_disk_that_fills_during_the_report_leaves_the_old_one(cli, results, out, monkeypatch):
    def fill_up(path, content, write=Path.write_bytes):
        write(path, content[:9])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write_report([results], out)
    before = contents(out)
    monkeypatch.setattr(Path, "write_bytes", fill_up)
    status, _, errors = cli("report", results, "--out", out)
    assert (status, "No space left on device" in errors, contents(out)) == (1, True, before)


@pytest.mark.parametrize("has_record", [True, False])
def test_tuning_and_running_keep_each_others_files(cli, experiment, out, has_record):
    tune = ["tune", experiment, "--out", out, "--trials", 1, "--overwrite"]
    put(out, "tuned.toml")
    status, _, errors = cli(*tune)
    assert (status, "tuned.toml is in the way" in errors, "trial 1" in errors) == (2, True, False)
    (out / "tuned.toml").unlink()
    assert cli(*tune)[0] == 0
    if not has_record:
        shutil.rmtree(out / ".thinwire")
    train_file(out / "tuned.toml", out=out, overwrite=True)
    before = contents(out)
    assert (cli(*tune)[0], "tuned.toml" in before, contents(out)) == (0, True, before)


def test_a_papers_figure_replaces_only_itself(cli, out, no_report):
    command = ["reproduce", "docom-synthetic", "--quick", "--out", out, "--overwrite", "--set", "steps=2"]
    put(out, "docom-synthetic.png")
    status, _, errors = cli(*command)
    assert (status, "synthetic.png is in the way" in errors, list(contents(out))) == (2, True, ["docom-synthetic.png"])
    (out / "docom-synthetic.png").unlink()
    assert cli(*command, "--set", "seed=0")[0] == 0
    shutil.rmtree(out / ".thinwire")
    assert cli(*command, "--set", "seed=0")[0] == 0


def test_a_file_in_the_way_of_a_later_case_is_refused_before_the_first(cli, tmp_path, out):
    put(out, "b/report.html")
    status, _, errors = cli("run", write_experiment(tmp_path, case=[{"name": "a"}, {"name": "b"}]), "--out", out)
    assert (status, "report.html is in the way" in errors, list(contents(out))) == (2, True, ["b/report.html"])


def test_of_two_jobs_started_together_one_gets_the_folder(experiment, results, out):
    first, second, third = (make_job(load_experiments(experiment)[""], Collectives(), out) for _ in range(3))
    for job in (first, second, third):
        job.check_start()
    with closing(first):
        list(first.train())
        with closing(second), pytest.raises(tw.InputError, match="another thinwire is writing to"):
            list(second.train())
        write_report([results], out)
    with closing(third), pytest.raises(tw.InputError, match="already holds results"):
        list(third.train())
    assert timeless(read_results(out).rows) == timeless(first.rows)


def test_files_that_a_crash_cut_short_are_still_ours(experiment, out):
    rows = train_file(experiment, out=out).rows
    with (out / ".thinwire" / "files.jsonl").open("a") as record:
        record.write('\n{"format": 1, "na')
    os.truncate(out / "summary.json", 200)
    os.truncate(out / "metrics.csv", 10)
    train_file(experiment, out=out, resume=True)
    assert read_results(out).rows == rows
