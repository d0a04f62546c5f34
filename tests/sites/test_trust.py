"""One site's mistake costs the others nothing. Each test is one story, in the made-up world."""

import copy
import logging
import math

import pytest
import torch
from sites.setting import LINE, RING, STAR, events, graph_of, linear, optimum, problem, results, shard, write_sites
from support import ROOT
from torch import nn
from torch.nn.functional import mse_loss

import thinwire as tw

EXACT = tw.DoCoM(lr=0.05, batch_size="full", compressor="top-k:2", consensus_step=0.4)


def at_each(world, folder, neighbours, script, at=0.0, **options):
    """Start `script(site)` at each site."""
    path = folder / "sites.toml"
    if not path.exists():
        write_sites(folder, neighbours)

    def program(name):
        with tw.Site(path, name, patience=2, **options) as site:
            return script(site)

    return {name: world.start(name, lambda name=name: program(name), at) for name in neighbours}


def train(site, model, *optimizers, until, spoil=lambda inputs: inputs):
    inputs, targets = shard(site.agent)
    while site.step < until:
        model.zero_grad()
        mse_loss(model(spoil(inputs)), targets).backward()
        for optimizer in optimizers:
            optimizer.step()


def with_gossip(site, model, optimizer=None, **keys):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.05)
    return optimizer, tw.Gossip(model, optimizer, site, **{"local_steps": 2, "timeout": 20} | keys)


def layered():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 1)).double()


def assert_one_model(processes):
    first, *others = results(*processes)
    torch.testing.assert_close(others, [first] * len(others), rtol=0, atol=0)
    return first


# Broken sites


def test_a_site_with_a_huge_learning_rate_stops_and_all_are_told(world, tmp_path, caplog):
    def script(site):
        model = linear()
        sgd = torch.optim.SGD(model.parameters(), lr=5.0 if site.name == "d" else 0.05)
        optimizer, gossip = with_gossip(site, model, sgd)
        train(site, model, optimizer, until=500)
        return gossip.finish(), model.weight.detach()

    processes = at_each(world, tmp_path, LINE | {"d": ["c"]}, script)
    world.run()
    error = str(processes.pop("d").error)
    assert all(words in error for words in ("3 times", "learning rate", "refuse_wild"))
    assert caplog.text.count("d has stopped, and sites that still have a link go on without its data") == 3
    for sites, weight in results(*processes.values()):
        assert sites == ["a", "b", "c"]
        assert (weight - optimum(range(3))).abs().max() < 1e-3


@pytest.mark.parametrize(("lr", "warming_up", "warnings"), [(0.0005, False, 3), (0.02, False, 0), (0.05, True, 0)])
def test_all_are_told_of_a_learning_rate_that_is_far_from_the_others(world, tmp_path, caplog, lr, warming_up, warnings):
    def script(site):
        model = linear()
        sgd = torch.optim.SGD(model.parameters(), lr=lr if site.name == "c" else 0.05)
        if warming_up and site.name == "c":
            torch.optim.lr_scheduler.LinearLR(sgd, start_factor=0.01)
        optimizer, gossip = with_gossip(site, model, sgd)
        train(site, model, optimizer, until=2)
        return gossip.finish()

    processes = at_each(world, tmp_path, LINE, script)
    world.run()
    assert results(*processes.values()) == [["a", "b", "c"]] * 3
    assert caplog.text.count("the learning rate is") == warnings
    assert caplog.text.count("is 0.05 at a, but 0.0005 at c") == warnings


@pytest.mark.parametrize("keys", [{}, {"lag": 1}, {"outer_momentum": 0.3}, None], ids=str)
def test_rounds_that_grow_wild_by_degrees_do_not_raise_the_neighbours_limits(world, tmp_path, keys):
    """At c the weights are pushed along, thirty times as hard as elsewhere, from a gentle start."""

    def script(site):
        model = linear()
        if keys is None:
            optimizer = tw.Optimizer(model, tw.ChocoSGD(lr=1.0, compressor="none"), site, timeout=20)
        else:
            optimizer, _ = with_gossip(site, model, torch.optim.SGD(model.parameters(), lr=1.0), tracking=False, **keys)

        def closure():
            push = min(1e-4 * 1.5**site.step, 10) * (30 if site.name == "c" else 1)
            model.weight.grad = torch.full_like(model.weight, push * (-1) ** (site.step // 2))

        while site.step < 80:
            optimizer.step(closure)
            world.running.sleep(0.05)

    processes = at_each(world, tmp_path, LINE, script)
    world.run()
    assert "this site diverged" in str(processes["c"].error)


@pytest.mark.parametrize("value", [math.nan, 1e20, 1e5])
@pytest.mark.parametrize("step", [0, 20, 58])
def test_a_site_recovers_from_one_bad_batch_with_its_optimizer(world, tmp_path, value, step):
    """At the first step there is no history yet, and after the last round only the mean is left to tell."""

    def script(site):
        model, values = linear(), [value] if site.name == "b" else []
        sgd = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5)
        optimizer, gossip = with_gossip(site, model, sgd, local_steps=7)
        train(site, model, optimizer, until=60, spoil=lambda x: x * values.pop() if values and site.step == step else x)
        sites = gossip.finish()
        assert sites == (["a", "c"] if step == 58 else ["a", "b", "c"])
        assert all(moment.abs().max() < 10 for moment in sgd.state[model.weight].values())
        return model.weight.detach()

    processes = at_each(world, tmp_path, LINE, script)
    world.run()
    assert (assert_one_model(processes.values()) - optimum(range(3))).abs().max() < 0.6


@pytest.mark.parametrize("method", [EXACT, tw.GNSD(lr=0.05, batch_size="full"), tw.DSGD(lr=0.02, batch_size="full")])
def test_a_run_whose_rows_are_in_other_units_stops_alone(world, tmp_path, method):
    def script(site):
        inputs, targets = shard(site.agent)
        ours = tw.Problem(linear(), mse_loss, [(inputs * (1000 if site.name == "d" else 1), targets)])
        return tw.run(ours, method, site, steps=200, timeout=20, out=tmp_path / site.name).model.weight.detach()

    processes = at_each(world, tmp_path, RING, script)
    world.run()
    assert "other units" in str(processes.pop("d").error)
    assert (assert_one_model(processes.values()) - optimum(range(3))).abs().max() < 0.05
    assert [event["neighbour"] for event in events(tmp_path / "b") if event["event"] == "stopped"] == ["d"]


@pytest.mark.parametrize("method", [tw.EF21(lr=0.05), tw.CEDAS(lr=0.05, compressor="top-k:2")], ids=["ef21", "cedas"])
def test_in_lockstep_all_stop_and_name_the_site(world, tmp_path, method):
    def script(site):
        model, (inputs, targets) = linear(), shard(site.agent)
        optimizer = tw.Optimizer(model, method, site, timeout=20)

        def closure():
            optimizer.zero_grad()
            mse_loss(model(inputs * (1e4 if (site.name, site.step) == ("c", 10) else 1)), targets).backward()

        try:
            while site.step < 50:
                optimizer.step(closure)
        finally:
            weights[site.name] = model.weight.detach()

    weights = {}
    processes = at_each(world, tmp_path, STAR, script)
    world.run()
    assert all("c's weights or gradients" in str(processes[name].error) for name in "ab")
    assert isinstance(processes["c"].error, tw.RunError)
    assert all(weights[name].abs().max() < 2 for name in "ab")


def test_a_neighbour_that_calls_all_others_wild_cannot_stop_them(world, tmp_path):
    """The model starts at zero, and the targets at a are so small that it hardly moves there."""

    def script(site):
        model, (inputs, targets) = linear(), shard(site.agent)
        nn.init.zeros_(model.weight)
        optimizer, gossip = with_gossip(site, model)
        while site.step < 300:
            model.zero_grad()
            mse_loss(model(inputs), targets * (1e-3 if site.name == "a" else 100)).backward()
            optimizer.step()
        return gossip.finish()

    processes = at_each(world, tmp_path, LINE, script)
    world.run()
    assert "refuse_wild" in str(processes.pop("a").error)
    assert results(*processes.values()) == [["b", "c"]] * 2


@pytest.mark.parametrize("method", [EXACT, tw.GNSD(lr=0.05, batch_size="full"), tw.LocalGossip(lr=0.1, local_steps=5)])
def test_a_site_with_twenty_times_the_rows_is_not_wild(world, tmp_path, method):
    """Its loss weighs twenty times as much, and the model has no length yet."""

    def sized(agents):
        nn.init.zeros_((model := linear()).weight)
        shards = [shard(agent, 400 if agent == 0 else 20) for agent in agents]
        return tw.Problem(model, mse_loss, [(inputs, 10 * targets) for inputs, targets in shards], weighting="size")

    def script(site):
        return tw.run(sized([site.agent]), method, site, steps=20).model.weight.detach()

    processes = at_each(world, tmp_path, LINE, script)
    world.run()
    simulated = tw.run(sized(range(3)), method, graph_of(LINE), steps=20).model.weight.detach()
    torch.testing.assert_close(assert_one_model(processes.values()), simulated)


def test_a_site_that_its_first_step_almost_fits_calls_nobody_wild(world, tmp_path, caplog):
    """Site a's first gradient is 20, and the first tracker that it sends only 0.2. Site b's are both about 20."""
    start = torch.zeros(1, dtype=torch.float64)
    given = tw.Problem.from_functions(
        [lambda x: 49.5 * (x - 0.2).square().sum(), lambda x: (x - 20).square().sum() / 2], start
    )
    method = tw.DoCoM(lr=0.01, compressor="none", consensus_step=0.5)
    sites = at_each(world, tmp_path, {"a": [], "b": ["a"]}, lambda site: tw.run(given, method, site, steps=20).points)
    world.run()
    simulated = tw.run(given, method, "ring", steps=20).points
    torch.testing.assert_close(torch.cat(results(*sites.values())), simulated)
    assert "wild" not in caplog.text


def test_a_stale_state_cannot_roll_the_run_back(world, tmp_path, caplog):
    """After a long warm-up from zero, the others' moves are wild by the measure of the stale state."""

    def script(site):
        model, (inputs, targets) = linear(), shard(0)
        nn.init.zeros_(model.weight)
        optimizer, gossip = with_gossip(site, model)
        if site.name in states:
            gossip.load_state_dict(states[site.name])
        while site.step < 300:
            optimizer.param_groups[0]["lr"] = 1e-5 if site.step < 10 else 0.05
            model.zero_grad()
            mse_loss(model(inputs), 100 * targets).backward()
            optimizer.step()
            if site.name == "b":
                steps.append(site.step)
            if (site.name, site.step) == ("c", 4):
                states["c"] = copy.deepcopy(gossip.state_dict())
        return gossip.finish()

    states, steps = {}, []
    processes = at_each(world, tmp_path, LINE, script)
    world.at(4, processes["c"].kill)
    processes |= at_each(world, tmp_path, ["c"], script, at=5)
    world.run()
    assert results(*processes.values()) == [list(LINE)] * 3
    assert states
    assert steps == list(range(1, 301))
    assert "wildly" not in caplog.text


def test_a_site_that_joins_with_far_more_rows_is_not_wild(world, tmp_path, caplog):
    def script(site):
        inputs, targets = shard(site.agent, 1200 if site.name == "d" else 12)
        nn.init.zeros_((model := linear()).weight)
        ours = tw.Problem(model, mse_loss, [(inputs, 10 * targets)], weighting="size")
        return tw.run(ours, tw.GNSD(lr=0.001, batch_size="full"), site, steps=150, timeout=20).model.weight.detach()

    processes = at_each(world, tmp_path, LINE, script)
    world.at(2, write_sites, tmp_path, LINE | {"d": ["c"]})
    processes |= at_each(world, tmp_path, ["d"], script, at=2.1)
    world.run()
    assert_one_model(processes.values())
    assert "wildly" not in caplog.text


@pytest.mark.parametrize("value", [math.nan, 1e9])
def test_a_site_that_takes_a_point_keeps_its_own_statistics_in_place_of_bad_ones(world, tmp_path, value):
    def script(site):
        model = layered()
        optimizer, gossip = with_gossip(site, model)
        train(site, model, optimizer, until=10)
        if site.name == "a":
            model[1].running_var.fill_(value)
        else:
            model.eval()[0].weight.data.fill_(math.nan)
        train(site, model, optimizer, until=20)
        own = model[1].running_var.clone()
        gossip.finish()
        return own

    processes = at_each(world, tmp_path, {"a": [], "b": ["a"]}, script)
    world.run()
    _, at_b = results(*processes.values())
    assert at_b.max() < 10


# The mean


def test_statistics_that_are_bad_everywhere_are_an_error_that_can_be_mended(world, tmp_path):
    def script(site):
        model = layered()
        optimizer, gossip = with_gossip(site, model)
        train(site, model, optimizer, until=5)
        model[1].running_mean.fill_(math.nan)
        with pytest.raises(tw.RunError, match=r"'1\.running_mean' is not finite at any site"):
            gossip.finish()
        model[1].reset_running_stats()
        model(shard(site.agent)[0])
        gossip.finish()
        return model.state_dict()

    processes = at_each(world, tmp_path, LINE, script)
    world.run()
    assert assert_one_model(processes.values())["1.running_mean"].isfinite().all()


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e9, 30])
def test_bad_statistics_are_left_out_of_the_mean(world, tmp_path, caplog, value):
    def script(site):
        model = layered()
        optimizer, gossip = with_gossip(site, model)
        train(site, model, optimizer, until=10)
        if site.name == "b":
            model[1].running_var[0] = value
        own[site.name] = copy.deepcopy(model[1])
        gossip.finish()
        return model.state_dict()

    own = {}
    processes = at_each(world, tmp_path, LINE, script)
    world.run()
    assert caplog.text.count("the buffers of b are not finite, or are wild") == 3
    mean, a, c = assert_one_model(processes.values()), own["a"], own["c"]
    torch.testing.assert_close(mean["1.running_mean"], (a.running_mean + c.running_mean) / 2)
    spread = (a.running_mean - c.running_mean).square() / 4
    torch.testing.assert_close(mean["1.running_var"], (a.running_var + c.running_var) / 2 + spread)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_frozen_tensors_are_averaged_if_they_changed_and_else_keep_every_bit(world, tmp_path, dtype):
    def make():
        model = layered().to(dtype)
        model.teacher = nn.Parameter(torch.zeros(1, dtype=dtype), requires_grad=False)
        model.base = nn.Parameter(torch.tensor([0.1, -0.0, 1 / 3], dtype=dtype), requires_grad=False)
        model.unused = nn.Parameter(torch.linspace(0.1, 0.7, 50, dtype=dtype))
        model.register_buffer("mask", torch.tensor([0.1, -math.inf], dtype=dtype))
        return model

    def script(site):
        model = make()
        optimizer, gossip = with_gossip(site, model)
        model.teacher.data += 3 * (site.name == "c")
        for _ in range(4):
            model[0].weight.grad = torch.full_like(model[0].weight, site.agent)
            optimizer.step()
        gossip.finish()
        return model.state_dict()

    processes = at_each(world, tmp_path, LINE, script)
    world.run()
    mean, start = assert_one_model(processes.values()), make().state_dict()
    assert mean["teacher"] == 1
    for name in ("base", "unused", "mask"):
        assert torch.equal(mean[name].view(torch.uint8), start[name].view(torch.uint8))


@pytest.mark.parametrize(("late_by", "is_refused"), [(5, False), (6, True)])
def test_a_site_may_train_on_for_a_round_and_its_lag(world, tmp_path, late_by, is_refused):
    def script(site):
        model = linear()
        optimizer, gossip = with_gossip(site, model, local_steps=4)
        train(site, model, optimizer, until=20 + late_by * (site.name != "a"))
        before = model.weight.detach().clone()
        try:
            return gossip.finish()
        except tw.RunError:
            assert torch.equal(model.weight, before)
            raise

    processes = at_each(world, tmp_path, LINE, script, lag=1)
    world.run()
    if is_refused:
        assert all("a came to the mean at step 20, but" in str(process.error) for process in processes.values())
    else:
        assert results(*processes.values()) == [["a", "b", "c"]] * 3


def test_in_lockstep_one_step_more_is_refused(world, tmp_path):
    def script(site):
        model = linear()
        optimizer = tw.Optimizer(model, tw.EF21(lr=0.05), site, timeout=20)
        while site.step < (5 if site.name == "a" else 50):
            optimizer.step(lambda: model.weight.square().sum().backward())
        optimizer.mean_model()

    processes = at_each(world, tmp_path, STAR, script)
    world.run()
    assert all("a came to the mean at step 5" in str(processes[name].error) for name in "ab")


def test_a_loop_that_counts_its_own_steps_after_a_restart_is_refused(world, tmp_path):
    """As a framework's does, which resumes at its checkpoint's step while the site catches up."""

    def script(site):
        model = linear()
        optimizer, gossip = with_gossip(site, model)
        for _ in range(300):
            train(site, model, optimizer, until=site.step + 1)
        gossip.finish()

    processes = at_each(world, tmp_path, LINE, script)
    world.at(3, processes["c"].kill)
    processes |= at_each(world, tmp_path, ["c"], script, at=4)
    world.run()
    assert all("c trained on to step 303" in str(process.error) for process in processes.values())


def test_a_site_that_closes_has_left(world, tmp_path):
    def script(site):
        model = linear()
        optimizer, gossip = with_gossip(site, model)
        train(site, model, optimizer, until=10 if site.name == "a" else 50)
        return None if site.name == "a" else gossip.finish()

    processes = at_each(world, tmp_path, LINE, script)
    world.run()
    assert results(*processes.values()) == [None, ["b", "c"], ["b", "c"]]


def test_a_hub_that_restarts_during_a_mean_in_mid_run_stops_nobody(world, tmp_path):
    def script(site):
        model = linear()
        optimizer, gossip = with_gossip(site, model)
        while site.step < 40:
            train(site, model, optimizer, until=site.step + 1)
            if site.step == 20 and site.name == "b" and not crashes:
                crashes.append(world.now)
                processes.update(at_each(world, tmp_path, ["b"], script, at=world.now + 3))
                raise MemoryError
            if site.step % 20 == 0:
                gossip.finish()
        return model.weight.detach()

    crashes = []
    processes = at_each(world, tmp_path, LINE, script)
    world.run()
    assert crashes
    assert_one_model(processes.values())


def test_a_site_waits_for_a_slow_one_however_short_its_own_timeout_is(world, tmp_path):
    """No round of b's is due for 20 seconds, so only its keep-alives can come, and they must follow a's timeout."""

    def script(site):
        model = linear()
        optimizer, gossip = with_gossip(site, model, local_steps=40, timeout=3 if site.name == "a" else 1000)
        while site.step < 50:
            train(site, model, optimizer, until=site.step + 1)
            world.running.sleep(0.5 * (site.name == "b"))
        assert site.links
        return gossip.finish()

    processes = at_each(world, tmp_path, {"a": [], "b": ["a"]}, script)
    world.run()
    assert results(*processes.values()) == [["a", "b"]] * 2


# Several optimizers


def with_two_optimizers(site, model):
    first = torch.optim.SGD(model[0].parameters(), lr=0.05)
    second = torch.optim.SGD(model[1:].parameters(), lr=0.05)
    return (first, second), [with_gossip(site, model, each, compressor="none")[1] for each in (first, second)]


def test_two_optimizers_train_as_one_does(world, tmp_path):
    def with_two(site):
        optimizers, gossips = with_two_optimizers(site, model := layered())
        train(site, model, *optimizers, until=21)
        assert [gossip.finish() for gossip in gossips] == [list(LINE)] * 2
        return model.state_dict()

    def with_one(site):
        optimizer, gossip = with_gossip(site, model := layered(), compressor="none")
        train(site, model, optimizer, until=21)
        gossip.finish()
        return model.state_dict()

    two, one = at_each(world, tmp_path, LINE, with_two), at_each(world, tmp_path, LINE, with_one, at=60)
    world.run()
    torch.testing.assert_close(assert_one_model(two.values()), assert_one_model(one.values()))


def test_a_site_with_two_optimizers_catches_up_in_both(world, tmp_path):
    def script(site):
        optimizers, gossips = with_two_optimizers(site, model := layered())
        came_with.append((site.step, copy.deepcopy(model)))
        train(site, model, *optimizers, until=200)
        assert [gossip.state_dict()["step"] for gossip in gossips] == [200, 200]
        assert [gossip.finish() for gossip in reversed(gossips)] == [list(LINE)] * 2
        return model.state_dict()

    came_with = []
    processes = at_each(world, tmp_path, LINE, script)
    world.at(4, processes["c"].kill)
    processes |= at_each(world, tmp_path, ["c"], script, at=5)
    world.run()
    assert_one_model(processes.values())
    step, model = came_with[-1]
    assert step > 20
    assert all(not torch.equal(model[layer].weight, layered()[layer].weight) for layer in range(3))


# The sites file, and methods


@pytest.mark.parametrize("resume", [True, False])
def test_the_others_restart_after_a_site_is_taken_out(world, tmp_path, resume):
    def script(steps, **options):
        def run(site):
            out = tmp_path / site.name
            return tw.run(problem([site.agent]), EXACT, site, steps=steps, timeout=20, out=out, **options).model.weight

        return run

    at_each(world, tmp_path, RING, script(20))
    world.at(30, write_sites, tmp_path, {"a": ["d"], "b": [], "c": [], "d": ["c"]})
    again = at_each(world, tmp_path, RING, script(700, resume=resume, overwrite=not resume), at=31)
    world.run()
    assert "no path of links leads from a to b" in str(again.pop("b").error)
    assert (assert_one_model(again.values()) - optimum([0, 2, 3])).abs().max() < 1e-4


class Undeclared(tw.Method):
    def init(self, x, objective, network):
        return tw.State(x=x)

    def step(self, s, t, objective, network):
        s.x = network.mix(s.x) - 0.05 * objective.gradient(s.x, t)


def test_a_method_that_names_no_trackers_runs_in_lockstep_in_an_own_loop(world, tmp_path, caplog):
    def script(site):
        model, (inputs, targets) = linear(), shard(site.agent)
        optimizer = tw.Optimizer(model, Undeclared(), site, timeout=20)
        while site.step < 20:
            optimizer.step(lambda: (optimizer.zero_grad(), mse_loss(model(inputs), targets).backward()))
        return optimizer.mean_model().weight.detach()

    processes = at_each(world, tmp_path, LINE, script)
    world.run()
    simulated = tw.run(problem(range(3)), Undeclared(batch_size="full"), graph_of(LINE), steps=20)
    torch.testing.assert_close(assert_one_model(processes.values()), simulated.model.weight.detach())
    assert "needs every site" in caplog.text


def test_the_benchmark_of_long_transfers_makes_no_wild_move(world, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr(logging.getLogger("thinwire"), "handlers", [])  # the benchmark adds its own
    import long_transfer

    pair = {"a": [], "b": ["a"]}
    processes = at_each(world, tmp_path, pair, lambda site: long_transfer.train(site, millions=0.01))
    world.run()
    has_failed = results(*processes.values())
    assert has_failed == [False, False]
