"""Several methods, seeds and cases at sites, in the made-up world."""

import json
import logging

import numpy as np
import pandas as pd
import pytest
import tomli_w
import torch
from safetensors.torch import load_file
from sites.setting import LINE, RING, STAR, events, graph_of, problem, results, train_cases_at_site, write_sites

import thinwire as tw
from thinwire.experiments.experiment import load_experiments
from thinwire.experiments.jobs import make_job
from thinwire.report import read_results, tables
from thinwire.report.notes import cautions
from thinwire.sites.frames import Kind
from thinwire.sites.messages import Whereabouts
from thinwire.sites.roster import Roster
from thinwire.store.folder import sha256_of
from thinwire.training.run import Run
from thinwire.transport.collectives import Collectives

RATES = [0.003, 0.3, 0.03]
BEST = "gnsd lr=0.3"


class Consortium:
    def __init__(self, world, folder, neighbours=RING, **changes):
        self.world, self.folder, self.names = world, folder, list(neighbours)
        self.sites = write_sites(folder, neighbours)
        self.file = folder / "experiment.toml"
        for number, name in enumerate(neighbours):
            draws = np.random.default_rng(number)
            table = pd.DataFrame(draws.normal(number / 3, 1, (40 + 10 * number, 3)), columns=list("uvw"))
            table["label"] = np.where(table.u - table.v + draws.normal(size=len(table)) > 0, "ill", "well")
            table.to_csv(folder / f"{name}.csv", index=False)
        self.write(**changes)

    def write(self, rates=RATES, more=(), **changes):
        document = {
            "steps": 30,
            "dtype": "float64",
            "timeout": 20,
            "data": {"source": "{site}.csv", "test_share": 0.3, "standardize": True},
            "model": {"name": "logistic", "metrics": ["auc"]},
            "network": {"patience": 2},
            "report": {"best": "loss"},
            "method": [{"name": "gnsd", "batch_size": "full", "lr": {"sweep": rates}}, *more],
        }
        self.file.write_text(tomli_w.dumps(document | changes))

    def start(self, name, at=0.0, **options):
        def program():
            return train_cases_at_site(self.file, self.sites, name, self.folder / name, **options)

        return self.world.start(name, program, at)

    def run_all(self, **options):
        processes = [self.start(name, at=self.world.now, **options) for name in self.names]
        self.world.run()
        return results(*processes)

    def simulate(self):
        for case, experiment in load_experiments(self.file, roster=Roster(self.sites)).items():
            job = make_job(experiment, Collectives(), self.folder / "simulated" / case)
            list(job.train())
            job.close()

    def runs(self, name, case=""):
        summary = json.loads((self.folder / name / case / "summary.json").read_text())
        return {(label, run["seed"]): run for label, method in summary["methods"].items() for run in method["runs"]}

    def pooled(self, name):
        return {key: run.get("pooled") for key, run in self.runs(name).items()}

    def statuses(self, name):
        return [run["status"] for run in self.runs(name).values()]

    def best(self, name):
        return list(read_results(self.folder / name, "loss").series)

    def when(self, name, run, rounds, action):
        """Call the action once, when this site has sent so many rounds in the run with this number, from 1."""
        state = {"run": 0, "rounds": 0}
        tamper_before = self.world.tamper

        def watch(sender, receiver, kind, payload):
            if sender == name and kind is Kind.WHEREABOUTS:
                state["run"] = Whereabouts.decode(payload).run
            if sender == name and kind is Kind.ROUND and state["run"] == run:
                state["rounds"] += 1
                if state["rounds"] == rounds:
                    self.world.at(self.world.now, action)
            return tamper_before(sender, receiver, kind, payload)

        self.world.tamper = watch

    def assert_as_simulated(self, cases=("",)):
        self.simulate()
        for case in cases:
            expected = self.runs("simulated", case)
            for name in self.names:
                assert list(self.runs(name, case)) == list(expected)
                for key, run in self.runs(name, case).items():
                    assert run["pooled"]["sites"] == self.names
                    assert run["pooled"]["test_loss"] == pytest.approx(expected[key]["pooled"]["test_loss"], abs=1e-12)


def new_world(world, monkeypatch, consortium):
    consortium.world = type(world)()
    consortium.world.serve_sites(monkeypatch)


def test_cases_seeds_and_methods_all_give_the_simulators_results(world, tmp_path):
    others = [{"name": "fedavg", "lr": 0.1}, {"name": "alone", "lr": 0.1}, {"name": "docom", "lr": 0.1}]
    model = {"name": "logistic", "l2": {"sweep": [0, 0.1]}}
    sites = Consortium(world, tmp_path, STAR, rates=[0.1], more=others, seeds=[0, 1], model=model, steps=10)
    sites.run_all()
    sites.assert_as_simulated(["l2-0", "l2-0.1"])


def test_all_sites_write_the_same_bytes_and_say_who_they_met(world, tmp_path):
    sites = Consortium(world, tmp_path, LINE, rates=[0.1, 0.2])
    elsewhere = tmp_path / "far" / "away"
    processes = [sites.start("a"), sites.start("b")]
    processes.append(world.start("c", lambda: train_cases_at_site(sites.file, sites.sites, "c", elsewhere)))
    world.run()
    results(*processes)
    for run in sites.runs("a").values():
        found = {sha256_of(folder / run["model"]) for folder in (tmp_path / "a", tmp_path / "b", elsewhere)}
        assert found == {run["model_sha256"]}
    rows = [(row["event"], row["method"]) for row in events(tmp_path / "a") if row["event"] != "closed"]
    assert rows == [("connected", ""), ("opened", "gnsd lr=0.1"), ("opened", "gnsd lr=0.2")]
    assert {(row["fingerprint"], row["address"]) for row in events(tmp_path / "a")} == {
        ("b's fingerprint", "b's address")
    }


@pytest.mark.parametrize("again", ["resume", "overwrite"])
@pytest.mark.parametrize("back_in", [2, 3])
def test_a_site_that_is_killed_in_the_second_run_rejoins_and_all_name_one_best(world, tmp_path, caplog, again, back_in):
    sites = Consortium(world, tmp_path, steps=100)
    processes = {name: sites.start(name) for name in RING}
    sites.when("b", 2, 20, processes["b"].kill)
    sites.when("d", back_in, 60, lambda: processes.update(b=sites.start("b", world.now, **{again: True})))
    world.run()
    results(*processes.values())

    first = "finished" if again == "resume" else "missed"
    assert sites.statuses("b") == [first, "finished" if back_in == 2 else "missed", "finished"]
    assert all(sites.pooled(name) == sites.pooled("a") for name in RING)
    in_second = list(RING) if back_in == 2 else ["a", "c", "d"]
    assert [pooled["sites"] for pooled in sites.pooled("b").values()] == [list(RING), in_second, list(RING)]
    assert [sites.best(name) for name in RING] == [[BEST]] * 4
    assert tables([read_results(tmp_path / "b")])[0] == tables([read_results(tmp_path / "a")])[0]
    if back_in == 3:
        assert f"{BEST}: the other sites have ended this run without this one" in caplog.messages
        assert "the pooled results lack b" in " ".join(cautions([read_results(tmp_path / "a", "loss")]))
        with pytest.raises(tw.InputError, match=f"missed the end of '{BEST}'"):
            tw.load(tmp_path / "b")


@pytest.mark.parametrize("lost", ["a", "c"])
def test_later_runs_start_without_a_site_that_never_comes_back(world, tmp_path, lost):
    sites = Consortium(world, tmp_path, seeds=[0, 1], rates=[0.03, 0.3])
    processes = {name: sites.start(name) for name in RING}
    sites.when(lost, 1, 20, processes.pop(lost).kill)
    world.run()
    results(*processes.values())
    for name in processes:
        assert [pooled["sites"] for pooled in sites.pooled(name).values()] == [list(processes)] * 4
        assert sites.best(name) == [BEST]


def test_unlike_starting_weights_outlive_the_first_site(world, tmp_path):
    path = write_sites(tmp_path, RING)
    methods = [tw.GNSD(lr=0.05, batch_size="full", label="first"), tw.GNSD(lr=1e-9, batch_size="full", label="second")]

    def train(name):
        site = tw.Site(path, name, patience=2)
        return tw.run(problem([site.agent], seed=site.agent), methods, site, steps=100, timeout=20)

    processes = {name: world.start(name, lambda name=name: train(name)) for name in RING}
    world.at(3, processes.pop("a").kill)
    world.run()
    for result in results(*processes.values()):
        assert result.summary["methods"]["first"]["runs"][0]["pooled"]["sites"] == ["b", "c", "d"]
        torch.testing.assert_close(result.models["second", 0].weight, problem([0]).model.weight, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["gnsd", "fedavg"])
def test_a_setting_that_diverges_costs_only_its_run(world, tmp_path, name):
    path = write_sites(tmp_path, STAR)
    kind = {"gnsd": tw.GNSD, "fedavg": tw.FedAvg}[name]
    methods = [kind(lr=30, batch_size="full", label="wild"), kind(lr=0.05, batch_size="full", label="tame")]

    def train(name):
        site = tw.Site(path, name, patience=2)
        return tw.run(problem([site.agent]), methods, site, steps=40, timeout=20)

    processes = [world.start(name, lambda name=name: train(name)) for name in STAR]
    world.run()
    simulated = tw.run(problem(range(3)), methods[1], graph_of(STAR), steps=40)
    for result in results(*processes):
        assert [method["runs"][0]["status"] for method in result.summary["methods"].values()] == [
            "diverged",
            "finished",
        ]
        assert (result.status, list(result.models)) == ("diverged", [("tame", 0)])
        torch.testing.assert_close(result.models["tame", 0].weight, simulated.model.weight, rtol=0, atol=1e-12)


def test_a_site_that_breaks_in_every_run_takes_none_from_the_others(world, tmp_path):
    path = write_sites(tmp_path, RING)
    methods = [tw.DSGD(lr=0.05, batch_size="full", label=label) for label in ("first", "second")]

    def train(name):
        site = tw.Site(path, name, patience=2)
        ours = problem([site.agent])
        if name == "b":
            ours.shards[0][0].mul_(1000)
        return tw.run(ours, methods, site, steps=200, timeout=20)

    processes = {name: world.start(name, lambda name=name: train(name)) for name in RING}
    world.run()
    for name, result in zip(RING, results(*processes.values()), strict=True):
        for method in result.summary["methods"].values():
            (run,) = method["runs"]
            assert (run["status"], run["pooled"]["sites"]) == ("diverged" if name == "b" else "finished", list("acd"))


def test_all_stop_in_the_second_run_and_go_on_with_a_further_value(world, monkeypatch, tmp_path):
    sites = Consortium(world, tmp_path, LINE, rates=[0.003, 0.3], checkpoint_every=10)
    processes = [sites.start(name) for name in LINE]
    sites.when("a", 2, 32, lambda: [process.kill() for process in processes])
    world.run()
    first_model = (tmp_path / "a" / "models" / "1-gnsd-lr-0-003-seed-0.safetensors").read_bytes()

    new_world(world, monkeypatch, sites)
    sites.write(rates=[0.003, 0.03, 0.3], checkpoint_every=10)
    sites.run_all(resume=True)
    sites.assert_as_simulated()
    models = sorted(path.name[:13] for path in (tmp_path / "a" / "models").iterdir())
    assert models == ["1-gnsd-lr-0-0", "2-gnsd-lr-0-3", "3-gnsd-lr-0-0"]
    assert (tmp_path / "a" / "models" / "1-gnsd-lr-0-003-seed-0.safetensors").read_bytes() == first_model


def test_the_rest_go_on_from_their_files_without_a_site_that_is_taken_out(world, monkeypatch, tmp_path):
    sites = Consortium(world, tmp_path, checkpoint_every=10)
    processes = [sites.start(name) for name in RING]
    sites.when("a", 2, 64, lambda: [process.kill() for process in processes])
    world.run()

    new_world(world, monkeypatch, sites)
    write_sites(tmp_path, {"a": [], "b": ["a"], "c": ["b"], "d": []})
    sites.names.remove("d")
    sites.run_all(resume=True)
    assert [pooled["sites"] for pooled in sites.pooled("a").values()] == [list(RING), list(LINE), list(LINE)]
    first, *others = (load_file(tmp_path / name / sites.runs(name)[BEST, 0]["model"]) for name in LINE)
    torch.testing.assert_close(others, [first, first], rtol=0, atol=0)


def test_a_lost_site_stops_a_run_in_lockstep_and_it_is_not_given_up(world, monkeypatch, tmp_path):
    sites = Consortium(
        world, tmp_path, STAR, rates=[0.1], more=[{"name": "fedavg", "lr": 0.1, "steps": 400}], checkpoint_every=10
    )
    processes = {name: sites.start(name) for name in STAR}
    sites.when("a", 1, 60, lambda: world.at(world.now + 2.5, processes["c"].kill))
    world.run()
    assert "needs every site" in str(processes["a"].error)

    new_world(world, monkeypatch, sites)
    sites.run_all(resume=True)
    sites.assert_as_simulated()


@pytest.mark.parametrize("seeds", [[0], [0, 1]])
@pytest.mark.parametrize("method", ["gnsd", "fedavg", "alone"])
def test_resuming_a_finished_job_changes_nothing(world, monkeypatch, tmp_path, method, seeds):
    sites = Consortium(world, tmp_path, STAR, method=[{"name": method, "lr": 0.1}], seeds=seeds, steps=10)
    sites.run_all()
    before = sites.runs("a")
    new_world(world, monkeypatch, sites)
    assert all(ended.model for all_ended in sites.run_all(resume=True) for ended in all_ended)
    assert sites.runs("a") == before


@pytest.mark.parametrize(
    ("text", "words"), [('{"format": 2}', "needs a newer thinwire"), ('{"for', "is damaged. Remove")]
)
def test_saved_records_that_cannot_be_read_are_named(world, tmp_path, text, words):
    sites = Consortium(world, tmp_path, LINE)
    (tmp_path / "a" / ".thinwire").mkdir(parents=True)
    (tmp_path / "a" / ".thinwire" / "agenda.json").write_text(text)
    with pytest.raises(tw.InputError, match=f"agenda.json .*{words}"):
        train_cases_at_site(sites.file, sites.sites, "a", tmp_path / "a", resume=True)


def test_sites_in_lockstep_need_not_all_write_results(world, tmp_path):
    def train(name):
        site = tw.Site(path, name, patience=2)
        out = tmp_path / name if name == "a" else None
        return tw.run(problem([site.agent]), tw.FedAvg(lr=0.05), site, steps=5, timeout=20, out=out).status

    path = write_sites(tmp_path, STAR)
    processes = [world.start(name, lambda name=name: train(name)) for name in STAR]
    world.run()
    assert results(*processes) == ["finished"] * 3


def test_a_site_restarts_after_runs_in_lockstep(world, tmp_path):
    methods = [{"name": "fedavg", "lr": 0.1, "steps": 5}, {"name": "gnsd", "lr": 0.1}]
    sites = Consortium(world, tmp_path, {"b": [], "a": ["b"], "c": ["a", "b"]}, method=methods, seeds=[0, 1], steps=100)
    processes = {name: sites.start(name) for name in sites.names}
    sites.when("c", 4, 20, processes["c"].kill)
    sites.when("a", 4, 60, lambda: processes.update(c=sites.start("c", world.now, resume=True)))
    world.run()
    results(*processes.values())
    assert sites.statuses("c") == ["finished"] * 4
    assert sites.pooled("c") == sites.pooled("a")


def test_a_run_that_two_cases_share_is_trained_in_both(world, tmp_path):
    cases = [{"name": name, "method": [{"name": "dsgd", "lr": 0.1}]} for name in ("one", "other")]
    sites = Consortium(world, tmp_path, LINE, case=cases, steps=10)
    sites.run_all()
    assert [run["status"] for case in ("one", "other") for run in sites.runs("a", case).values()] == ["finished"] * 2


def test_a_part_that_was_cut_off_says_that_the_results_are_of_another_model(world, tmp_path):
    line = {"a": [], "b": ["a"], "c": ["b"], "d": ["c"], "e": ["d"]}
    methods = [{"name": "dsgd", "lr": 0.1, "steps": 20}, {"name": "gnsd", "lr": 0.1, "steps": 400}]
    sites = Consortium(world, tmp_path, line, method=methods)
    sites.when("d", 1, 10, lambda: world.cut("c", "d", 8))
    sites.run_all()
    assert all(sites.pooled(name) == sites.pooled("a") for name in line)
    assert "message" not in sites.runs("a")["dsgd", 0]
    assert sites.runs("e")["dsgd", 0]["message"].endswith("of d, e, whereas the pooled results are of that of a, b, c")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"report": {"best": "grad_norm"}}, "by a pooled result, and grad_norm is none"),
        ({"pool": False}, "each site would choose its own report.best"),
        ({"network": {"lag": {"sweep": [0, 1]}}}, "all cases need the same network.lag"),
    ],
)
def test_what_sites_could_not_agree_on_is_refused_at_once(world, tmp_path, changes, words):
    sites = Consortium(world, tmp_path, **changes)
    with pytest.raises(tw.InputError, match=words):
        train_cases_at_site(sites.file, sites.sites, "a", tmp_path / "a")


def test_a_runs_notes_are_not_carried_into_the_next(world, tmp_path, monkeypatch):
    def noting_model(run):
        logging.getLogger("thinwire").warning("a note of seed %d", run.instance.seed)
        return plain_model(run)

    plain_model = Run.model
    monkeypatch.setattr(Run, "model", noting_model)
    sites = Consortium(world, tmp_path, LINE, rates=[0.1], seeds=[0, 1], steps=5)
    sites.run_all()
    own_notes = [{note for note in run["notes"] if note.startswith("a note")} for run in sites.runs("a").values()]
    assert own_notes == [{"a note of seed 0"}, {"a note of seed 1"}]
