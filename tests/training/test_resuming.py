"""What a resume compares, what it keeps, and what saving costs."""

import json
import shutil
from pathlib import Path

import pytest
from support import timeless, train_file, write_experiment

import thinwire as tw
from thinwire.report import read_results
from thinwire.store.checkpoints import Origin
from thinwire.store.folder import Folder
from thinwire.testing.problem import shards
from thinwire.training import job, resuming
from thinwire.training.summary import describe_method

pytestmark = pytest.mark.usefixtures("no_report")

PROBLEM = tw.Problem("logistic", None, shards(5), l2=0.1)
RELEASED = Path(__file__).with_name("format-1-processes")


def run(method, steps, **options):
    return tw.run(PROBLEM, method, "ring", steps=steps, eval_every=5, **options)


class Later(tw.DSGD):
    """As a later release might have it."""

    name = "dsgd"
    damping: float = 0.0


@pytest.mark.parametrize("with_summary", [True, False])
def test_a_new_setting_of_a_method_must_have_its_default(tmp_path, with_summary):
    run(tw.DSGD(lr=0.1), 5, out=tmp_path)
    if not with_summary:
        (tmp_path / "summary.json").unlink()
    with pytest.raises(tw.InputError, match=r"method\.0\.damping was 0\.0 and is now 0\.5"):
        run(Later(lr=0.1, damping=0.5), 10, out=tmp_path, resume=True)
    run(Later(lr=0.1), 10, out=tmp_path, resume=True)
    run(Later(lr=0.1, damping=0), 15, out=tmp_path, resume=True)


@pytest.mark.parametrize(
    ("key", "default", "other"),
    [("sampling", "random", "cyclic"), ("data.partition", "iid", "contiguous"), ("model.weighting", "equal", "size")],
)
def test_any_key_that_the_saved_run_lacks_must_have_its_default(tmp_path, key, default, other):
    experiment, out = write_experiment(tmp_path), tmp_path / "out"
    train_file(experiment, out=out)
    summary = json.loads((out / "summary.json").read_text())
    table, _, name = key.rpartition(".")
    del summary["given"].get(table, summary["given"])[name], summary["given"]["problem"]["checksum of the data"]
    summary["methods"]["docom"]["runs"] = []
    (out / "summary.json").write_text(json.dumps(summary))
    shutil.rmtree(out / "checkpoints")
    with pytest.raises(tw.InputError, match=f"{key} was '{default}' and is now '{other}'"):
        train_file(experiment, f"{key}={other}", out=out, resume=True)
    train_file(experiment, f"{key}={default}", out=out, resume=True)


class Falling(tw.Schedule):
    power: float = 1.0

    def factor(self, t):
        return (1 + t) ** -self.power


class Rising(Falling):
    def factor(self, t):
        return 1 - super().factor(t)


def write_sweep(folder, rates, **changes):
    methods = [{"name": "dsgd", "lr": {"sweep": rates}}, {"name": "gnsd", "lr": 0.1}]
    return write_experiment(folder, method=methods, **changes)


@pytest.mark.parametrize(
    ("rates", "words"), [([0.1], "with each swept value, were 3 and are now 2"), ([0.1, 0.3, 0.4], "method.1.l")]
)
def test_a_sweep_that_loses_a_value_is_refused(tmp_path, rates, words):
    train_file(write_sweep(tmp_path, [0.1, 0.2]), out=tmp_path / "out")
    with pytest.raises(tw.InputError, match=words):
        train_file(write_sweep(tmp_path, rates), out=tmp_path / "out", resume=True)


@pytest.mark.parametrize("keeps_summary", [True, False])
@pytest.mark.parametrize("rates", [[0.1, 0.2, 0.3], [0.05, 0.1, 0.15, 0.2]])
def test_a_sweep_may_gain_values_and_seeds_and_trains_only_those(tmp_path, rates, keeps_summary):
    out = tmp_path / "out"
    first = train_file(write_sweep(tmp_path, [0.1, 0.2]), out=out)
    models = {path.name: path.read_bytes() for path in (out / "models").iterdir()}
    if not keeps_summary:
        (out / "summary.json").unlink()
    wider = write_sweep(tmp_path, rates, seeds=[0, 1])
    for _ in range(2):
        resumed = train_file(wider, out=out, resume=True)
        assert all(row in resumed.rows for row in first.rows)  # with the very same seconds
    assert timeless(resumed.rows) == timeless(train_file(wider).rows)
    assert list(resumed.summary["methods"]) == [*(f"dsgd lr={rate}" for rate in rates), "gnsd"]
    assert {name: (out / "models" / name).read_bytes() for name in models} == models
    assert len(list((out / "models").iterdir())) == 2 * (len(rates) + 1)


def test_a_schedule_of_ones_own_is_recorded_and_compared(tmp_path):
    first = run(tw.DSGD(lr=Falling(value=0.1)), 5, out=tmp_path)
    assert first.summary["methods"]["dsgd"]["settings"]["lr"].items() >= {"class": "Falling", "power": 1.0}.items()
    for other in (0.1, Falling(value=0.1, power=2), Rising(value=0.1)):
        with pytest.raises(tw.InputError, match=r"cannot resume: method\.0\.lr"):
            run(tw.DSGD(lr=other), 10, out=tmp_path, resume=True)
    resumed = run(tw.DSGD(lr=Falling(value=0.1)), 10, out=tmp_path, resume=True)
    assert timeless(resumed.metrics) == timeless(run(tw.DSGD(lr=Falling(value=0.1)), 10).metrics)


@pytest.mark.parametrize(
    ("method", "key", "later"),
    [
        (tw.DoCoM(lr=0.1, compressor="top-k:2"), "consensus_step", tw.Schedule(value=0.01)),
        (tw.DeTAG(lr=0.1), "kappa", 0.01),
        (tw.DetMARINA(D=0.1), "p", 0.99),
    ],
)
def test_automatic_settings_keep_their_values_when_the_rule_changes(tmp_path, monkeypatch, method, key, later):
    def by_a_later_rule(self, *arguments):
        is_open = self.model_dump()[key] in (None, "auto")
        return prepare(self.model_copy(update={key: later} if is_open else {}), *arguments)

    prepare, unbroken = type(method).prepare, run(method, 15)
    value = unbroken.summary["methods"][method.name]["settings"][key]
    run(method, 5, out=tmp_path)
    monkeypatch.setattr(type(method), "prepare", by_a_later_rule)
    assert timeless(run(method, 15).metrics) != timeless(unbroken.metrics)
    for steps in (10, 15):
        (tmp_path / "summary.json").unlink()
        resumed = run(method, steps, out=tmp_path, resume=True)
    assert timeless(resumed.metrics) == timeless(unbroken.metrics)
    entry = read_results(tmp_path).summary["methods"][method.name]
    assert entry["settings"][key] == entry["runs"][0]["automatic"][key] == value


def test_format_one_is_migrated_once(tmp_path, monkeypatch):
    def migrate(method, network):
        return method.model_copy(update={"kappa": 0.125, "rounds": 1} if method.name == "detag" else {})

    shutil.copytree(RELEASED / "out", tmp_path / "out")
    for steps, migration in ((15, migrate), (20, None)):
        monkeypatch.setattr(resuming, "as_first_released", migration)
        resumed = train_file(RELEASED / "experiment.toml", f"steps={steps}", out=tmp_path / "out", resume=True)
        assert resumed.summary["methods"]["detag"]["settings"]["kappa"] == 0.125


class Fixed(tw.DSGD):
    name = "dsgd"
    rounds: int = 1


class Opened(Fixed):
    name = "dsgd"
    rounds: int | None = None

    def prepare(self, x, objective, network):
        return self.model_copy(update={"rounds": self.rounds or 3})


def test_a_fixed_default_of_format_one_may_have_become_automatic(tmp_path, monkeypatch):
    def in_format_one(folder, team, read=job.saved_origins):
        return [(name, origin._replace(automatic=None)) for name, origin in read(folder, team)]

    run(Fixed(lr=0.1), 5, out=tmp_path)
    monkeypatch.setattr(job, "saved_origins", in_format_one)
    with pytest.raises(tw.InputError, match="rounds was 1 and is now not set"):
        run(Opened(lr=0.1), 10, out=tmp_path, resume=True)
    monkeypatch.setattr(resuming, "as_first_released", lambda method, _: method.model_copy(update={"rounds": 1}))
    resumed = run(Opened(lr=0.1), 10, out=tmp_path, resume=True)
    assert resumed.summary["methods"]["dsgd"]["runs"][0]["automatic"] == {"rounds": 1}


@pytest.mark.parametrize("keys", [{}, {"warmup": 3}])
def test_format_one_resumes_with_a_schedule_of_ones_own(tmp_path, monkeypatch, keys):
    def in_format_one(folder, team, read=job.saved_origins):
        return [(name, Origin(origin.settings | {"method": [plain]}, None)) for name, origin in read(folder, team)]

    method, plain = tw.DSGD(lr=Falling(value=0.1, **keys)), describe_method(tw.DSGD(lr={"value": 0.1, **keys}))
    run(method, 5, out=tmp_path)
    (tmp_path / "summary.json").unlink()
    monkeypatch.setattr(job, "saved_origins", in_format_one)
    with pytest.raises(tw.InputError, match=r"cannot resume: method\.0\.lr"):
        run(tw.DSGD(lr=Falling(value=0.2, **keys)), 10, out=tmp_path, resume=True)
    assert timeless(run(method, 10, out=tmp_path, resume=True).metrics) == timeless(run(method, 10).metrics)


def test_a_checkpoint_does_not_grow_with_the_metrics_or_the_other_methods(tmp_path):
    def size(steps, methods):
        out = tmp_path / f"{steps}-{methods}"
        tw.run(
            PROBLEM, [tw.DSGD(lr=0.1, label=str(i)) for i in range(methods)], "ring", steps=steps, eval_every=1, out=out
        )
        return next(out.glob("checkpoints/1-*/step-*")).stat().st_size

    assert max(size(200, 1), size(2, 10)) < size(2, 1) + 100


def test_each_row_is_saved_once_and_old_journals_go(tmp_path):
    for steps in (7, 13, 22, 27):  # each ends with a row that the next has not
        rows = run(tw.DSGD(lr=0.1), steps, out=tmp_path, resume=True, checkpoint_every=25).metrics
    (journal,) = tmp_path.glob("checkpoints/*/metrics-*")
    assert [json.loads(line)["step"] for line in journal.read_text().splitlines()] == [0, 5, 10, 15, 20, 25, 27]
    assert timeless(rows) == timeless(run(tw.DSGD(lr=0.1), 27).metrics)


@pytest.mark.parametrize("resumed", [False, True])
def test_a_damaged_journal_falls_back_to_the_checkpoint_before(tmp_path, caplog, resumed):
    if resumed:
        run(tw.DSGD(lr=0.1), 12, out=tmp_path)
    run(tw.DSGD(lr=0.1), 20, out=tmp_path, resume=True, checkpoint_every=10)
    journal = max(tmp_path.glob("checkpoints/*/metrics-*"))
    journal.write_bytes(journal.read_bytes().replace(b'"step": 20', b'"step": 21'))
    rows = run(tw.DSGD(lr=0.1), 30, out=tmp_path, resume=True).metrics
    assert "passing over the checkpoint of step 20" in caplog.text
    assert timeless(rows) == timeless(run(tw.DSGD(lr=0.1), 30).metrics)


def test_many_runs_do_not_each_rewrite_the_summary_and_the_metrics(tmp_path, monkeypatch):
    def write(folder, name, content, write=Folder.write):
        written.append(name)
        write(folder, name, content)

    monkeypatch.setattr(Folder, "write", write)
    monkeypatch.setattr("thinwire.training.outputs.PROMPT_RUNS", 2)
    monkeypatch.setattr("thinwire.training.outputs.SECONDS_BEHIND", 1e9)
    methods = [tw.DSGD(lr=0.1, label=f"={i}") for i in range(20)]
    for steps, most in ((3, 1), (6, 5)):
        written = []
        result = run(methods, steps, out=tmp_path, resume=True)
        assert (written.count("summary.json"), written.count("metrics.csv")) == (5, most)
        assert read_results(tmp_path).rows == result.metrics
        assert read_results(tmp_path).summary == json.loads(json.dumps(result.summary))
