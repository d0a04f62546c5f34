import errno
import os
import shutil
import signal

import pytest
from methods.cases import CONTRACT
from support import timeless, train_file, write_experiment

import thinwire as tw
from thinwire.report import read_results
from thinwire.store import tensor_files
from thinwire.testing.problem import shards

PROBLEM = tw.Problem("logistic", None, shards(5), l2=0.1)


@pytest.fixture
def experiment(tmp_path):
    return write_experiment(tmp_path, steps=40, checkpoint_every=10, average_gradient=True)


def saved(out):
    return sorted(out.glob("checkpoints/*/*step-*"))


def assert_unbroken(out, experiment):
    assert timeless(read_results(out).rows) == timeless(train_file(experiment).rows)


def test_every_method_resumes_with_more_steps(tmp_path, no_report):
    methods = [method.model_copy(update={"D": 0.1} if hasattr(method, "D") else {}) for method, _ in CONTRACT.values()]
    options = {"graph": "ring", "eval_every": 10, "average_gradient": True}
    tw.run(PROBLEM, methods, steps=15, out=tmp_path, **options)
    resumed = tw.run(PROBLEM, methods, steps=30, out=tmp_path, resume=True, **options)
    assert timeless(resumed.metrics) == timeless(tw.run(PROBLEM, methods, steps=30, **options).metrics)
    assert read_results(tmp_path).rows == resumed.metrics


def test_a_step_size_from_theory_is_kept_when_the_run_is_extended(tmp_path, no_report):
    def root(**options):
        return tw.run(PROBLEM, tw.CFGD1(target=1e3), **options).summary["methods"]["cfgd-1"]["runs"][0]["step_det_root"]

    assert (
        root(steps=50, out=tmp_path) == root(steps=200, out=tmp_path, resume=True) == pytest.approx(2 * root(steps=200))
    )


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:-1] + b"\x55", lambda data: b"\xff" * 99]
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(experiment, tmp_path, caplog, damage):
    train_file(experiment, "steps=30", out=tmp_path / "out")
    older, newest = saved(tmp_path / "out")
    assert "000000020" in older.name
    newest.write_bytes(damage(newest.read_bytes()))
    train_file(experiment, out=tmp_path / "out", resume=True)
    assert "passing over the checkpoint of step 30" in caplog.text
    assert_unbroken(tmp_path / "out", experiment)


def test_with_no_whole_checkpoint_nothing_is_overwritten(experiment, tmp_path):
    train_file(experiment, out=tmp_path / "out")
    rows = (tmp_path / "out" / "metrics.csv").read_bytes()
    for path in saved(tmp_path / "out"):
        path.write_bytes(b"")
    with pytest.raises(tw.InputError, match=r"no checkpoint in .* is whole"):
        train_file(experiment, out=tmp_path / "out", resume=True)
    assert (tmp_path / "out" / "metrics.csv").read_bytes() == rows


@pytest.mark.parametrize("with_summary", [True, False])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("method.lr=0.1", "method.0.lr was 0.05 and is now 0.1"),
        ("model.l2=0", "model.l2 was 0.01"),
        ("seed=1", "seeds was"),
        ("network.topology=star", "network.topology was 'ring'"),
        ("steps=5", "steps is 5, and docom has done 40"),
    ],
)
def test_changed_settings_are_refused(experiment, tmp_path, change, message, with_summary):
    train_file(experiment, out=tmp_path / "out")
    if not with_summary:
        (tmp_path / "out" / "summary.json").unlink()
    with pytest.raises(tw.InputError, match=f"cannot resume: {message}"):
        train_file(experiment, change, out=tmp_path / "out", resume=True)


def test_a_full_disk_leaves_the_last_checkpoint_whole(experiment, tmp_path, monkeypatch):
    def save_until_full(tensors, path, metadata, save=tensor_files.save_file):
        if "000000030" in path.name:
            path.write_bytes(b"half a file")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        save(tensors, path, metadata)

    with monkeypatch.context() as patch:
        patch.setattr(tensor_files, "save_file", save_until_full)
        with pytest.raises(tw.RunError, match=r"No space left on device.*--resume"):
            train_file(experiment, out=tmp_path / "out")
    assert [path.name[5:14] for path in saved(tmp_path / "out")] == ["000000010", "000000020"]
    train_file(experiment, out=tmp_path / "out", resume=True)
    assert_unbroken(tmp_path / "out", experiment)


@pytest.mark.parametrize("first_seeds", [[0], [0, 1]])
def test_a_checkpoint_that_was_copied_to_another_seeds_name_is_refused(tmp_path, first_seeds):
    out = tmp_path / "out"
    train_file(write_experiment(tmp_path, steps=10, seeds=first_seeds), out=out)
    checkpoints = out / "checkpoints"
    shutil.copytree(checkpoints / "1-docom-seed-0", checkpoints / "1-docom-seed-1", dirs_exist_ok=True)
    with pytest.raises(tw.InputError, match=r"docom \(seed 1\) are another run's, that of docom with seed 0"):
        train_file(write_experiment(tmp_path, steps=10, seeds=[0, 1]), out=out, resume=True)


@pytest.mark.parametrize("characters_after", [10, 200_000])
def test_a_stray_quote_in_the_metrics_does_not_stop_a_resumed_run(experiment, tmp_path, characters_after):
    out = tmp_path / "out"
    train_file(experiment, out=out)
    with (out / "metrics.csv").open("a") as metrics:
        print('"' + "x" * characters_after, file=metrics)
    train_file(experiment, out=out, resume=True)
    assert_unbroken(out, experiment)


def test_a_stopped_job_names_the_seed_and_the_case(cli, tmp_path, monkeypatch):
    def begin(network, step, begin=tw.Network.begin):
        begin(network, step)
        if step == 7:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(tw.Network, "begin", begin)
    path = write_experiment(tmp_path, steps=10, seeds=[4, 5], case=[{"name": "first"}, {"name": "second"}])
    errors = cli("run", path, "--out", tmp_path / "out", "--jobs", 1)[2]
    assert "stopped and saved at step 7 of docom (seed 4) in case 'first'." in " ".join(errors.split())


def test_a_run_that_cannot_resume_is_named_with_its_seed_and_its_case(cli, tmp_path):
    path = write_experiment(tmp_path, steps=10, seeds=[4, 5], case=[{"name": "first"}, {"name": "second"}])
    command = ("run", path, "--out", tmp_path / "out", "--jobs", 1)
    cli(*command)

    errors = cli(*command, "--resume", "--set", "steps=5")[2]
    assert "steps is 5, and docom (seed 4) in case 'first' has done 10" in " ".join(errors.split())

    shutil.rmtree(tmp_path / "out" / "second" / "checkpoints" / "1-docom-seed-5")
    errors = cli(*command, "--resume")[2]
    assert "docom (seed 5) in case 'second' has finished, but no whole checkpoint" in " ".join(errors.split())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_stops(experiment, tmp_path, monkeypatch, number):
    def begin(network, step, begin=tw.Network.begin):
        begin(network, step)
        if step == 17:
            signal.raise_signal(number)

    with monkeypatch.context() as patch:
        patch.setattr(tw.Network, "begin", begin)
        with pytest.raises(tw.RunError, match="stopped and saved at step 17"):
            train_file(experiment, out=tmp_path / "out")
    assert read_results(tmp_path / "out").summary["methods"]["docom"]["runs"][0]["status"] == "stopped"
    train_file(experiment, out=tmp_path / "out", resume=True)
    assert_unbroken(tmp_path / "out", experiment)


def test_results_are_replaced_only_when_asked_and_other_files_stay(experiment, tmp_path):
    train_file(experiment, out=tmp_path / "out")
    (tmp_path / "out" / "figures").mkdir()
    mine = [tmp_path / "out" / name for name in ("models/mine.safetensors", "figures/mine.png")]
    for path in mine:
        path.write_text("mine")
    with pytest.raises(tw.InputError, match="already holds results"):
        train_file(experiment, out=tmp_path / "out")
    with pytest.raises(tw.InputError, match="k = 99"):
        train_file(experiment, "method.compressor=top-k:99", out=tmp_path / "out", overwrite=True)
    assert len(saved(tmp_path / "out")) == 2
    train_file(experiment, "steps=10", out=tmp_path / "out", overwrite=True)
    assert (len(saved(tmp_path / "out")), len(read_results(tmp_path / "out").rows)) == (1, 2)
    assert [path.read_text() for path in mine] == ["mine", "mine"]


def test_a_finished_run_without_checkpoints_is_not_started_over(experiment, tmp_path):
    train_file(experiment, out=tmp_path / "out")
    shutil.rmtree(tmp_path / "out" / "checkpoints")
    with pytest.raises(tw.InputError, match="has finished, but no whole checkpoint"):
        train_file(experiment, out=tmp_path / "out", resume=True)
    assert_unbroken(tmp_path / "out", experiment)


def test_a_restart_by_torchrun_resumes_only_its_own_launch(experiment, tmp_path, monkeypatch):
    train_file(experiment, out=tmp_path / "earlier")
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "0")
    first = train_file(experiment, out=tmp_path / "ours").rows
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    assert train_file(experiment, out=tmp_path / "ours").rows == first
    with pytest.raises(tw.InputError, match="already holds results"):
        train_file(experiment, out=tmp_path / "earlier")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"problem": tw.Problem("logistic", None, [(2 * x, y) for x, y in shards(5)], l2=0.1)}, "checksum of the data"),
        ({"graph": tw.Graph("path", 5, weights="fastest")}, "checksum of the graph"),
        ({"steps": 200}, 'with output = "random", steps cannot change'),
    ],
)
def test_changes_that_no_setting_names_are_refused(tmp_path, no_report, changes, message):
    arguments = {"problem": PROBLEM, "method": tw.DSGD(lr=0.1), "graph": "path", "steps": 20, "output": "random"}
    tw.run(**arguments, out=tmp_path)
    with pytest.raises(tw.InputError, match=message):
        tw.run(**arguments | changes, out=tmp_path, resume=True)
