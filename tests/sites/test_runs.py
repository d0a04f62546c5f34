"""`thinwire.run` at sites, in the made-up world."""

import json
import math
import struct
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from sites.setting import LINE, RING, STAR, events, graph_of, optimum, problem, results, shard, train_site, write_sites
from support import ROOT
from torch import nn

import thinwire as tw
from thinwire.methods import METHODS
from thinwire.report import read_results
from thinwire.sites.frames import Kind
from thinwire.sites.messages import ROUND, RoundHeader

EXACT = tw.DoCoM(lr=0.05, batch_size="full", compressor="top-k:2", consensus_step=0.4)


class Sites:
    def __init__(self, world, folder, neighbours, method=EXACT, steps=40, **settings):
        self.world, self.folder, self.method, self.names = world, folder, method, list(neighbours)
        self.path, self.settings = write_sites(folder, neighbours), {"steps": steps, "timeout": 20, **settings}

    def start(self, name, at=0.0, problem_=None, method=None, lag=0, **settings):
        def program():
            site = tw.Site(self.path, name, patience=2, lag=lag)
            ours = problem_ or problem([site.agent], seed=site.agent)
            return tw.run(ours, method or self.method, site, out=self.folder / name, **self.settings | settings)

        return self.world.start(name, program, at)

    def start_all(self, **settings):
        return {name: self.start(name, **settings) for name in self.names}


def weights(*processes):
    return torch.stack([result.model.weight.detach() for result in results(*processes)])


def assert_at(processes, expected, tolerance):
    found = weights(*processes)
    assert (found == found[0]).all()
    assert (found[0] - expected).abs().max() < tolerance


def make_method(kind):
    settings = {"lr": 0.02, "batch_size": 4, "compressor": "rand-k:2", "radius": 3.0, "local_steps": 3}
    return kind(**{key: value for key, value in settings.items() if key in kind.model_fields})


WITH_A_MEAN = [kind for kind in METHODS.values() if kind is not tw.Alone]


@pytest.mark.parametrize(
    "method", [*map(make_method, WITH_A_MEAN), tw.CFGD1(compressor="rand-k:2")], ids=lambda method: method.name
)
def test_every_method_gets_the_simulators_weights(world, tmp_path, method):
    neighbours = STAR if method.family == "server" else RING | {"e": ["a"]}
    sites = Sites(world, tmp_path, neighbours, method, steps=25)
    processes = [sites.start(name, at=3.0 - place) for place, name in enumerate(neighbours)]
    world.run()
    simulated = tw.run(problem(range(len(neighbours))), method, graph_of(neighbours), steps=25)
    assert_at(processes, simulated.model.weight, 1e-12)
    sent = [result.metrics[-1]["bytes_per_agent"] for result in results(*processes)]
    excess = sum(sent) / len(sent) / simulated.metrics[-1]["bytes_per_agent"] - 1
    # While links are still opening, a relayed message may be fetched by one way as it comes by another.
    assert -1e-6 < excess < (0.05 if method.name == "local-relay" else 1e-6)


def test_sites_balance_the_classes_of_all_and_measure_on_their_own(world, tmp_path):
    def classifying(agents):
        data = [(shard(agent)[0], (torch.arange(len(shard(agent)[0])) <= 2 * agent).long()) for agent in agents]
        return tw.Problem("logistic", None, data, class_weight="balanced", metrics=["auc"])

    sites = Sites(world, tmp_path, LINE, steps=10, dtype="float64")
    processes = [sites.start(name, problem_=classifying([agent])) for agent, name in enumerate(LINE)]
    world.run()
    simulated = tw.run(classifying(range(len(LINE))), EXACT, graph_of(LINE), steps=10, dtype="float64")
    assert_at(processes, simulated.model.weight, 1e-12)
    by_site = simulated.summary["methods"]["docom"]["runs"][0]["assessment"]["sites"]
    assert [result.metrics[-1]["auc"] for result in results(*processes)] == [site["auc"] for site in by_site]


def test_frozen_weights_are_the_first_sites_and_statistics_are_pooled(world, tmp_path):
    def normalised(agents, seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(4, 3).requires_grad_(False), nn.BatchNorm1d(3), nn.Linear(3, 1)).double()
        return tw.Problem(model, nn.functional.mse_loss, list(map(shard, agents)))

    sites = Sites(world, tmp_path, LINE)
    processes = [sites.start(name, problem_=normalised([agent], agent)) for agent, name in enumerate(LINE)]
    world.run()
    simulated = tw.run(normalised(range(3), 0), EXACT, graph_of(LINE), steps=40).model.state_dict()
    for result in results(*processes):
        torch.testing.assert_close(result.model.state_dict(), simulated, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    "method", [EXACT, tw.GNSD(lr=0.05, batch_size="full"), tw.LocalGossip(lr=0.03, batch_size="full", local_steps=2)]
)
@pytest.mark.slow
def test_survivors_reach_their_own_optimum(world, tmp_path, method, caplog):
    processes = Sites(world, tmp_path, RING, method, steps=1300).start_all()
    world.at(5, processes.pop("b").kill)
    world.run()
    assert_at(processes.values(), optimum([0, 2, 3]), 1e-8)
    closed = [event for event in events(tmp_path / "a") if (event["neighbour"], event["event"]) == ("b", "closed")]
    assert [event["cause"] for event in closed] == ["the connection broke"]
    assert 0 < int(closed[0]["step"]) < 300
    assert "the mean of 3 of the 4 sites" in caplog.text


@pytest.mark.parametrize("again", ["resume", "overwrite"])
@pytest.mark.slow
def test_a_site_comes_back_at_its_neighbours_step(world, tmp_path, again):
    sites = Sites(world, tmp_path, RING, steps=1400, checkpoint_every=20, eval_every=20)
    processes = sites.start_all()
    world.at(5, processes["a"].kill)
    processes["a"] = sites.start("a", at=9, **{again: True})
    world.run()
    assert_at(processes.values(), optimum(range(4)), 1e-8)
    steps = [row["step"] for row in processes["a"].result.metrics]
    assert steps == sorted(set(steps))
    assert len(steps) < len(processes["c"].result.metrics)


@pytest.mark.parametrize("lag", [0, 2])
@pytest.mark.slow
def test_a_site_that_is_cut_off_waits_and_then_takes_a_point(world, tmp_path, lag):
    processes = Sites(world, tmp_path, LINE, EXACT.model_copy(update={"lr": tw.Schedule(value=0.02)}), 2000)
    processes = processes.start_all(lag=lag)
    world.at(4, world.cut, "a", "b", 6)
    world.run()
    assert_at(processes.values(), optimum(range(3)), 1e-7)
    closed, opened = [event for event in events(tmp_path / "a") if event["event"] in ("opened", "closed")][1:3]
    assert closed["cause"] == "nothing arrived for 2 seconds"
    assert int(opened["step"]) > int(closed["step"]) + 20
    samples = [process.result.metrics[-1]["samples_per_agent"] for process in processes.values()]
    assert samples[0] < samples[1] == samples[2]


@pytest.mark.slow
def test_a_site_is_added_in_mid_run(world, tmp_path):
    sites = Sites(
        world, tmp_path, LINE, EXACT.model_copy(update={"consensus_step": tw.DoCoM(lr=1).consensus_step}), 1500
    )
    processes = sites.start_all()
    world.at(4, write_sites, tmp_path, LINE | {"d": ["b", "c"]})
    processes["d"] = sites.start("d", at=4.5)
    last_degrees = {}

    def note_degree(sender, receiver, kind, payload):
        if kind is Kind.ROUND:
            last_degrees[sender] = RoundHeader.decode(payload)[0].degree
        return payload

    world.tamper = note_degree
    world.run()
    assert last_degrees == {"a": 1, "b": 3, "c": 2, "d": 2}  # from which the links' weights follow
    assert_at(processes.values(), optimum(range(4)), 1e-8)
    automatic = [result.summary["methods"]["docom"]["runs"][0]["automatic"] for result in results(*processes.values())]
    assert automatic == automatic[:1] * 4


def test_the_mean_is_counted_against_the_sites_that_were_added(world, tmp_path, caplog):
    sites = Sites(world, tmp_path, LINE, steps=400)
    processes = sites.start_all()
    world.at(3, write_sites, tmp_path, LINE | {"d": ["c"]})
    world.run()
    results(*processes.values())
    assert "the mean of 3 of the 4 sites" in caplog.text


def test_a_founders_number_is_not_given_to_another(world, tmp_path):
    sites = Sites(world, tmp_path, RING, steps=600, checkpoint_every=20)
    processes = sites.start_all()
    world.at(3, write_sites, tmp_path, {"a": ["d"], "b": ["a"], "new": ["b"], "c": ["b"], "d": ["c"]})
    world.at(4, processes.pop("d").kill)
    new, moved = sites.start("new", at=5), sites.start("d", at=5, resume=True)
    world.run()
    assert "makes c agent 3, though it began as agent 2" in str(new.error)
    assert "makes d agent 4, though it began as agent 3" in str(moved.error)
    assert results(*processes.values())


def test_a_site_that_missed_the_end_is_told_where_the_model_is(world, tmp_path):
    sites = Sites(world, tmp_path, LINE, steps=300, checkpoint_every=20)
    world.at(6, sites.start_all()["c"].kill)
    late = sites.start("c", at=60, resume=True)
    world.run()
    assert "if the others have finished, copy the model" in str(late.error)


@pytest.mark.slow
def test_sites_left_alone_stop_with_their_models_and_all_resume(world, tmp_path):
    sites = Sites(world, tmp_path, LINE, steps=1400, checkpoint_every=50)
    first = sites.start_all()
    world.at(8, first["b"].kill)
    again = sites.start_all(at=40, resume=True)
    world.at(39, lambda: stopped.update(json.loads((tmp_path / "a" / "summary.json").read_text())))
    world.at(39, lambda: stopped.update(load_file(tmp_path / "a" / "models" / "1-docom-seed-0.safetensors")))
    stopped = {}
    world.run()
    assert "no link for 20 seconds. b: nobody is listening" in str(first["a"].error)
    (run,) = stopped["methods"]["docom"]["runs"]
    assert run["status"] == "stopped"
    assert 50 < run["steps"] < 400
    assert (stopped["weight"] - optimum(range(3))).abs().max() < 0.3
    assert_at(again.values(), optimum(range(3)), 1e-8)


def test_a_finished_site_resumes_to_the_mean_model_with_nobody_there(world, tmp_path):
    sites = Sites(world, tmp_path, LINE, steps=10)
    first, again = sites.start_all(), sites.start("c", at=30, resume=True, problem_=problem([2]))
    world.run()
    assert torch.equal(*weights(first["a"], again))


@pytest.mark.parametrize(
    "method",
    [tw.CFGD2(lr=0.01, batch_size=4, compressor="rand-k:2"), make_method(tw.EF21), make_method(tw.CEDAS)],
    ids=lambda method: method.name,
)
def test_methods_in_lockstep_stop_on_a_loss_and_resume_exactly(world, tmp_path, method):
    sites = Sites(world, tmp_path, STAR, method, steps=400, checkpoint_every=60, eval_every=20)
    first = sites.start_all()
    world.at(8, first["c"].kill)
    again = sites.start_all(at=30, resume=True)
    world.run()
    assert "needs every site, and the link to c closed" in str(first["b"].error)
    assert all("is saved" in str(first[name].error) for name in "ab")
    assert_at(again.values(), tw.run(problem(range(3)), method, graph_of(STAR), steps=400).model.weight, 1e-12)


@pytest.mark.parametrize(
    ("neighbours", "settings", "words"),
    [
        (LINE, {"method": tw.EF21(lr=0.1)}, "first site, a, which c does not have as a neighbour"),
        (STAR, {"method": tw.EF21(lr=0.1), "lag": 1}, "cannot run with a lag"),
        (LINE, {"conditions": tw.Conditions(link_up=0.5)}, "link_up is for simulated links"),
        (LINE, {"output": "random"}, "may miss the step"),
        (LINE, {"problem_": problem(range(2))}, "2 agents, and the sites file 3"),
    ],
)
def test_what_sites_cannot_do_is_refused_by_name(world, tmp_path, neighbours, settings, words):
    processes = Sites(world, tmp_path, neighbours).start_all(**settings)
    world.run()
    assert any(isinstance(each.error, tw.InputError) and words in str(each.error) for each in processes.values())
    assert all(each.error for each in processes.values())


def test_other_settings_are_named_by_key(world, tmp_path):
    sites = Sites(world, tmp_path, LINE)
    a, b, c = sites.start("a"), sites.start("b"), sites.start("c", steps=41)
    world.run()
    assert "c: it has other settings: steps is 41 there and 40 here" in str(b.error)
    assert "steps is 40 there and 41 here" in str(c.error)
    assert "b stopped" in str(a.error)


def test_a_site_that_never_starts_is_named(world, tmp_path):
    sites = Sites(world, tmp_path, LINE)
    a, b = sites.start("a"), sites.start("b", at=1)
    world.run()
    assert "nothing came from c in 20 seconds" in str(a.error)
    assert isinstance(b.error, tw.RunError)


def test_one_sites_bad_row_stops_all_but_stays_with_it(world, tmp_path):
    sites, (inputs, targets) = Sites(world, tmp_path, LINE), shard(2)
    inputs[7, 0] = math.nan
    bad = tw.Problem(problem([2]).model, nn.functional.mse_loss, [(inputs, targets)])
    a, _, c = sites.start("a"), sites.start("b"), sites.start("c", problem_=bad)
    world.run()
    assert "row 7" in str(c.error)
    assert str(a.error) == "the sites could not start, as c stopped. Its own output says why"


def spoil_value(value):
    return lambda payload: payload[: ROUND.size] + struct.pack("<d", value) + payload[ROUND.size + 8 :]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (spoil_value(math.nan), "not finite"),
        (spoil_value(1e200), "so large that it has diverged"),
        (lambda payload: payload[:-1], "wrong length"),
        (lambda payload: payload + b"0", "wrong length"),
        (lambda payload: payload[:5], "too short"),
        (lambda payload: payload + bytes(2**21), "oversized"),
        (lambda payload: payload[:4] + b"\xff" + payload[5:], "damaged round"),
    ],
)
@pytest.mark.slow
def test_a_bad_frame_costs_only_its_link(world, tmp_path, damage, cause):
    def tamper(sender, receiver, kind, payload):
        is_hit = (sender, receiver, kind) == ("a", "b", Kind.ROUND) and 3 < world.now < 5
        return damage(payload) if is_hit else payload

    world.tamper = tamper
    processes = Sites(world, tmp_path, RING, tw.GNSD(lr=0.05, batch_size="full"), steps=1300).start_all()
    world.run()
    assert_at(processes.values(), optimum(range(4)), 1e-8)
    closed = [event for event in events(tmp_path / "b") if event["event"] == "closed" and int(event["step"]) < 1300]
    assert {event["neighbour"] for event in closed} == {"a"}
    assert cause in closed[0]["cause"]


@pytest.mark.parametrize("seed", range(6))  # in some schedules the middle site stops before the ends do
def test_sites_that_diverge_say_so(world, tmp_path, seed):
    world.random.seed(seed)
    processes = Sites(world, tmp_path, LINE, tw.DSGD(lr=50), steps=400).start_all()
    world.run()
    for name, process in processes.items():
        assert "this site diverged" in str(process.error)
        assert read_results(tmp_path / name).summary["methods"]["dsgd"]["runs"][0]["status"] == "diverged"
        assert not (tmp_path / name / "models").exists()


@pytest.mark.slow
def test_a_ring_of_six_learns_digits_through_seeded_faults(world, cli, tmp_path):
    """The short form of `benchmarks/chaos.py`."""
    names, file, steps = "abcdef", ROOT / "benchmarks" / "chaos.toml", 1500
    sites = write_sites(tmp_path, {name: [names[place - 1]] for place, name in enumerate(names)})

    def start(name, at=0):
        program = partial(train_site, file, sites, name, tmp_path / name, f"steps={steps}", resume=True)
        processes[name] = world.start(name, program, at)

    def strike(fault):
        place = world.random.randrange(6)
        victim = processes[names[place]]
        if fault == "kill":
            victim.kill()
            start(victim.name, world.now + 2)
        elif fault == "freeze":
            victim.freeze(5)
        else:
            world.cut(victim.name, names[place - 1], 5)
            world.cut(victim.name, names[place - 5], 5)

    processes = {}
    for name in names:
        start(name)
    for number, fault in enumerate(["kill", "freeze", "cut"] * 2):
        world.at(5 + 10 * number, strike, fault)
    world.run()
    first, *others = results(*processes.values())
    torch.testing.assert_close(others, [first] * 5, rtol=0, atol=0)
    closed = [e for name in names for e in events(tmp_path / name) if e["event"] == "closed" and int(e["step"]) < steps]
    assert len(closed) >= 12
    assert cli("run", file, "--sites", sites, "--out", tmp_path / "unbroken", "--set", f"steps={steps}")[0] == 0
    broken, unbroken = (read_results(tmp_path / name).rows[-1]["test_accuracy"] for name in ("a", "unbroken"))
    assert broken > unbroken - 0.01 > 0.9
