"""Real sites under privacy, in the made-up world: what they send, and what they spend."""

import itertools
import json
import math
import random
import shutil
import tomllib
from collections import Counter, defaultdict

import numpy as np
import pandas as pd
import pytest
import tomli_w
import torch
from privacy.parts import blobs, gaussian_epsilon, spent
from sites.setting import LINE, STAR, results, saved_model, train_cases_at_site, write_sites
from sites.world import World

import thinwire as tw
from thinwire.privacy import objective
from thinwire.privacy.clipping.selector import ClipperSelector
from thinwire.report import read_results, tables
from thinwire.report.privacy import privacy_statement
from thinwire.sites.frames import Kind
from thinwire.store.ledger import read_account

pytestmark = pytest.mark.usefixtures("seeded_secrets")

ROWS = 60
GNSD = {"name": "gnsd", "lr": 0.3, "batch_size": "full"}
DATA = {
    "source": "{site}.csv",
    "label": "ill",
    "classes": ["no", "yes"],
    "test_share": 0.25,
    "dictionary": {"age": {"range": [20, 80]}, "ward": {"categories": ["east", "west", "isolation"]}},
}


def table(seed, rows=ROWS):
    draws = np.random.default_rng(seed)
    age = draws.integers(20, 80, rows)
    ill = np.where(age + draws.normal(0, 5, rows) > 50, "yes", "no")
    return pd.DataFrame({"age": age, "ward": draws.choice(["east", "west"], rows), "ill": ill}).astype(object)


class Hospitals:
    def __init__(self, monkeypatch, folder, neighbours=LINE, **changes):
        folder.mkdir(exist_ok=True)
        self.monkeypatch, self.folder, self.names = monkeypatch, folder, list(neighbours)
        self.sites = write_sites(
            folder, neighbours, {name: "127.0.0.1:1" + str(k) for k, name in enumerate(neighbours)}
        )
        for number, name in enumerate(neighbours):
            table(number).to_csv(folder / f"{name}.csv", index=False)
        self.write(**changes)
        self.new_world()

        # Every answer as an outsider would have to count it: its site, and its noise over its clip.
        self.answers = defaultdict(list)
        self.on_answer = lambda site: None
        normal = objective.normal

        def counted(draws, deviations, count):
            site = self.world.running.name
            self.answers[site].append(float(deviations[0]))
            self.on_answer(site)
            return normal(draws, deviations, count)

        monkeypatch.setattr(objective, "normal", counted)

    def new_world(self):
        self.world = World()
        self.world.serve_sites(self.monkeypatch)

    def write(self, **changes):
        document = {
            "steps": 30,
            "dtype": "float64",
            "timeout": 20,
            "data": DATA,
            "model": {"name": "logistic", "metrics": ["auc"]},
            "network": {"patience": 2},
            "privacy": {"epsilon": 3},
            "method": [GNSD],
        }
        (self.folder / "experiment.toml").write_text(tomli_w.dumps(document | changes))

    def start(self, name, at=0.0, before=lambda: None, **options):
        def program():
            before()
            return train_cases_at_site(self.folder / "experiment.toml", self.sites, name, self.folder / name, **options)

        return self.world.start(name, program, at)

    def run_all(self, **options):
        self.new_world()
        processes = [self.start(name, **options) for name in self.names]
        self.world.run()
        return results(*processes)

    def true_epsilon(self, site):
        """Of all answers that the site has ever computed, on full batches and with a clip of 1."""
        return gaussian_epsilon(math.sqrt(sum(1 / deviation**2 for deviation in self.answers[site])), 1e-5)

    def summary(self, site, case=""):
        return json.loads((self.folder / site / case / "summary.json").read_text())


@pytest.fixture
def hospitals(monkeypatch, tmp_path, no_report):
    return Hospitals(monkeypatch, tmp_path)


def frames_sent(tmp_path, own_table, has_gradients=True, **changes):
    """Return what site a sends before its first query and in all, with the same secrets at every call."""
    with pytest.MonkeyPatch.context() as patch:
        tokens, keys = itertools.count(), random.Random(0)
        patch.setattr("secrets.token_hex", lambda size: f"{next(tokens):0{2 * size}x}")
        patch.setattr(objective, "secret_key", lambda: keys.randbytes(32))
        if not has_gradients:
            patch.setattr(ClipperSelector, "add_clipped_gradients", lambda *_: None)
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        sites = Hospitals(patch, tmp_path / "run", STAR, **{"steps": 6} | changes)
        own_table.to_csv(sites.folder / "a.csv", index=False)
        tokens = itertools.count()
        before, in_all = [], []

        def listen(sender, receiver, kind, payload):
            if sender == "a":
                in_all.append((kind, payload))
                if not sites.answers["a"]:
                    before.append((kind, payload))
            return payload

        sites.world.tamper = listen
        processes = [sites.start(name) for name in STAR]
        sites.world.run()
        results(*processes)
        return before, in_all


ODD_CELLS = [("ward", "isolation"), ("ward", "Mrs Rare's own room"), ("ward", ""), ("age", 1e300), ("age", "")]
ODD_CELLS += [("age", "?"), ("ill", ""), ("ill", "unsure"), ("ill", "yes"), ("ill", "no")]


@pytest.mark.usefixtures("no_report")
def test_one_row_changes_no_byte_that_is_sent_before_the_first_query(tmp_path):
    model = {"name": "logistic", "weighting": "size", "class_weight": [1, 2]}
    usual, _ = frames_sent(tmp_path, table(1), model=model)
    assert {Kind.HELLO, Kind.FACTS, Kind.STATUS} <= {kind for kind, _ in usual}
    for column, value in ODD_CELLS:
        changed = table(1)
        changed.loc[3, column] = value
        assert frames_sent(tmp_path, changed, model=model)[0] == usual, (column, value)


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize(
    "methods", [["docom"], ["fedavg"], ["local-gossip", "alone", "ef21"], ["local-relay"]], ids=" ".join
)
def test_but_for_the_queries_no_frame_of_a_whole_job_depends_on_the_rows(tmp_path, methods):
    other = table(2)
    other.loc[:9, "ill"] = ""
    other.loc[20:, "ill"] = "yes"
    other.loc[30, ["age", "ward"]] = 1e30, "roof"
    options = {"method": [{"name": name, "lr": 0.1} for name in methods], "steps": 12, "has_gradients": False}
    (_, usual), (_, changed) = (frames_sent(tmp_path, rows, **options) for rows in (table(1), other))
    assert usual == changed
    assert len({kind for kind, _ in usual}) > 8
    _, pooling = frames_sent(tmp_path, table(1), pool=True, **options)
    assert pooling != frames_sent(tmp_path, other, pool=True, **options)[1]


@pytest.mark.usefixtures("no_report")
def test_a_row_without_a_label_moves_no_other_row_into_training(tmp_path):
    """Else a change to a held-out row would reach the answers."""
    held_out = np.flatnonzero(np.random.default_rng([0, 1, 1]).permutation(ROWS) < 15)[0]
    changed = table(1)
    changed.loc[held_out, "ill"] = ""
    assert frames_sent(tmp_path, changed)[1] == frames_sent(tmp_path, table(1))[1]


def test_sites_end_with_one_model_and_each_knows_what_it_has_spent(hospitals):
    hospitals.run_all()
    first, *others = (saved_model(hospitals.folder / name) for name in LINE)
    torch.testing.assert_close(others, [first, first], rtol=0, atol=0)
    for name in LINE:
        (run,) = hospitals.summary(name)["methods"]["gnsd"]["runs"]
        (entry,) = run["privacy"]
        assert "pooled" not in run
        assert (entry["site"], entry["queries"], entry["is_private"]) == (name, 31, True)
        assert 2.97 < hospitals.true_epsilon(name) <= entry["epsilon"] <= 3
    statement = " ".join(privacy_statement([read_results(hospitals.folder / "a")]))
    assert "All that the site a has sent" in statement
    assert "pool" not in statement
    assert tw.load(hospitals.folder / "a").predict(table(9))["prediction"].eq(table(9)["ill"]).mean() > 0.7


def test_pooled_results_come_only_on_request_and_with_a_caution(hospitals):
    hospitals.write(pool=True)
    hospitals.run_all()
    found = [read_results(hospitals.folder / "a")]
    assert [table.name for table in tables(found)] == ["pooled", "final", "privacy"]
    assert "With pool = true such exact results were also sent" in " ".join(privacy_statement(found))


def test_all_cases_methods_and_seeds_share_one_budget(hospitals):
    model = {"name": "logistic", "l2": {"sweep": [0, 0.1]}}
    hospitals.write(seeds=[0, 1], model=model, method=[GNSD | {"steps": 9}, GNSD | {"name": "dsgd", "steps": 40}])
    hospitals.run_all()
    for name in LINE:
        assert len(hospitals.answers[name]) == 4 * 10 + 4 * 40
        assert 2.97 < hospitals.true_epsilon(name) <= 3
    first, *_ = spent(hospitals.summary("a", "l2-0"))
    *_, last = spent(hospitals.summary("a", "l2-0.1"))
    assert first[0]["epsilon"] < 1
    assert hospitals.true_epsilon("a") <= last[0]["epsilon"] <= 3
    assert first[0]["noise_multiplier"] == pytest.approx(last[0]["noise_multiplier"] / 2, rel=0.01)  # equal shares

    hospitals.run_all(resume=True)
    assert len(hospitals.answers["a"]) == 200
    hospitals.write(seeds=[0, 1, 2], model=model, method=[GNSD | {"steps": 9}, GNSD | {"name": "dsgd", "steps": 40}])
    with pytest.raises(tw.InputError, match="the privacy budget is spent"):
        hospitals.run_all(resume=True)
    assert len(hospitals.answers["a"]) == 200


def kill_all_at(hospitals, answers, **options):
    """Start all sites, and cut their power within site a's query with this number. No handler gets to write."""
    hospitals.new_world()
    processes = [hospitals.start(name, **options) for name in hospitals.names]
    last = len(hospitals.answers["a"]) + answers

    with pytest.MonkeyPatch.context() as patch:

        def kill(site):
            if site == "a" and len(hospitals.answers["a"]) == last:
                patch.setattr("thinwire.privacy.allowance.Allowance.settle", lambda self: None)
                for process in processes:
                    process.lose_power()

        hospitals.on_answer = kill
        hospitals.world.run()
    hospitals.on_answer = lambda site: None


@pytest.mark.parametrize(("method", "neighbours"), [("gnsd", LINE), ("ef21", STAR)])
def test_sites_that_go_back_to_an_old_checkpoint_again_and_again_keep_their_budget(
    monkeypatch, tmp_path, caplog, method, neighbours
):
    hospitals = Hospitals(monkeypatch, tmp_path, neighbours)
    hospitals.write(steps=420, checkpoint_every=20, method=[GNSD | {"name": method, "lr": 0.02}])
    kill_all_at(hospitals, 30)
    for name in LINE:
        shutil.copytree(hospitals.folder / name / "checkpoints", hospitals.folder / f"old-{name}")

    def go_back():
        for name in LINE:
            shutil.rmtree(hospitals.folder / name / "checkpoints")
            shutil.copytree(hospitals.folder / f"old-{name}", hospitals.folder / name / "checkpoints")

    for _ in range(3):
        go_back()
        kill_all_at(hospitals, 101, resume=True)
        for name in LINE:
            (grant,) = read_account(hospitals.folder / name, "site")
            assert grant.used >= len(hospitals.answers[name])
    for _ in range(2):
        go_back()
        hospitals.run_all(resume=True)
    for name in LINE:
        assert 415 <= len(hospitals.answers[name]) <= 421
        assert hospitals.true_epsilon(name) <= 3
        (run,) = hospitals.summary(name)["methods"][method]["runs"]
        assert (run["status"], run["privacy"][0]["queries"]) == ("finished", 421)
        assert any("the privacy budget is spent at step 21" in note for note in run["notes"])
    assert "Training on these rows stops here" in caplog.text


def test_a_site_that_is_killed_again_and_again_rejoins_and_keeps_its_budget(hospitals):
    hospitals.write(steps=300, checkpoint_every=50, method=[GNSD | {"lr": 0.03}])
    others = [hospitals.start(name) for name in "ab"]
    lives = [hospitals.start("c")]

    def kill_and_restart(site):
        if site == "c" and len(hospitals.answers["c"]) in (60, 70, 75, 110):
            lives[-1].kill()
            lives.append(hospitals.start("c", hospitals.world.now + 0.3, resume=True))

    hospitals.on_answer = kill_and_restart
    hospitals.world.run()
    results(*others, lives[-1])
    assert len(lives) == 5
    assert all(hospitals.true_epsilon(name) <= 3 for name in LINE)
    torch.testing.assert_close(saved_model(hospitals.folder / "c"), saved_model(hospitals.folder / "a"))


def test_overwrite_has_only_what_is_left(hospitals):
    kill_all_at(hospitals, 12)
    hospitals.run_all(overwrite=True)
    assert len(hospitals.answers["a"]) == 12 + 31
    assert hospitals.answers["a"][-1] > 1.2 * hospitals.answers["a"][0]
    assert 2.97 < hospitals.true_epsilon("a") <= 3

    model = saved_model(hospitals.folder / "a")
    with pytest.raises(tw.InputError, match=r"the privacy budget is spent: .* ε = 3 of 3"):
        hospitals.run_all(overwrite=True)
    torch.testing.assert_close(saved_model(hospitals.folder / "a"), model)

    hospitals.write(privacy={"epsilon": 5})
    hospitals.run_all(overwrite=True)
    assert 4.95 < hospitals.true_epsilon("a") <= spent(hospitals.summary("a"))[0][0]["epsilon"] <= 5


@pytest.mark.parametrize(("content", "words"), [(None, "the ledger knows of 0"), ("{", "damaged, so nobody can tell")])
def test_a_checkpoint_does_not_go_on_without_its_ledger(hospitals, content, words):
    hospitals.write(checkpoint_every=5)
    kill_all_at(hospitals, 12)
    ledger = hospitals.folder / "a" / ".thinwire" / "ledger" / "site.json"
    ledger.unlink()
    if content:
        ledger.write_text(content)
    with pytest.raises(tw.InputError, match=words):
        hospitals.run_all(resume=True)
    assert len(hospitals.answers["a"]) == 12


def test_a_small_sites_larger_noise_is_not_taken_for_a_wild_round(hospitals):
    table(0, rows=20).to_csv(hospitals.folder / "a.csv", index=False)
    for name in "bc":
        table(1, rows=2000).to_csv(hospitals.folder / f"{name}.csv", index=False)
    hospitals.write(model={"name": "mlp"}, method=[GNSD | {"lr": 0.1}])
    hospitals.run_all()
    assert Counter(map(len, hospitals.answers.values())) == {31: 3}
    assert hospitals.summary("b")["methods"]["gnsd"]["runs"][0]["mean_of"] == list(LINE)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"privacy": {"epsilon": 3, "repeatable": True}}, "a neighbour could redraw the noise"),
        ({"privacy": {"epsilon": {"sweep": [1, 3]}}}, "all cases share one privacy budget"),
        ({"data": DATA | {"source": "a.csv"}}, "each site needs its own file"),
        ({"report": {"best": "loss"}}, "pool = false"),
    ],
)
def test_what_sites_refuse(hospitals, changes, words):
    hospitals.write(**changes)
    with pytest.raises(tw.InputError, match=words):
        hospitals.run_all()
    assert not hospitals.answers


def test_a_script_at_a_site_needs_a_folder_and_stated_classes(world, tmp_path):
    sites = write_sites(tmp_path, {"a": [], "b": ["a"]})

    def train(name, folder, **options):
        site = tw.Site(sites, name, patience=1)
        privacy = tw.Privacy(epsilon=4)
        return tw.run(blobs(1, **options), tw.DoCoM(lr=0.1), site, steps=50, privacy=privacy, out=folder, timeout=5)

    without_folder = world.start("a", lambda: train("a", None, classes=2))
    without_classes = [world.start(name, lambda name=name: train(name, tmp_path / name), at=20) for name in "ab"]
    sound = [world.start(name, lambda name=name: train(name, tmp_path / name, classes=2), at=40) for name in "ab"]
    world.run()
    assert "needs out=" in str(without_folder.error)
    assert all("classes=" in str(process.error) for process in without_classes)
    assert all(result.metrics[-1]["accuracy"] > 0.9 for result in results(*sound))


def test_overwrite_does_not_forget_that_exact_results_were_sent(hospitals):
    hospitals.write(pool=True)
    hospitals.run_all()
    hospitals.write(privacy={"epsilon": 6})
    hospitals.run_all(overwrite=True)
    assert "With pool = true such exact" in " ".join(privacy_statement([read_results(hospitals.folder / "a")]))


def test_privacy_cannot_be_dropped_in_a_folder_that_had_it(hospitals):
    hospitals.run_all()
    path = hospitals.folder / "experiment.toml"
    document = tomllib.loads(path.read_text())
    del document["privacy"]
    path.write_text(tomli_w.dumps(document))
    with pytest.raises(tw.InputError, match="would send exact gradients"):
        hospitals.run_all(overwrite=True)
