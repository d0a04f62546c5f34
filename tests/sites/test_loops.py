"""`Gossip` and `Optimizer` at sites, in the made-up world."""

import copy

import pytest
import torch
from sites.setting import LINE, RING, STAR, graph_of, linear, optimum, problem, results, shard, write_sites
from torch.nn.functional import mse_loss

import thinwire as tw

GOSSIP = {"local_steps": 3, "compressor": "bits:2", "outer_momentum": 0.2}
DOCOM = {"lr": 0.05, "compressor": "top-k:2", "consensus_step": 0.4}


def with_gossip(path, name, steps, lag=0, states=None, **settings):
    with tw.Site(path, name, patience=2, lag=lag) as site:
        model, (inputs, targets) = linear(site.agent), shard(site.agent)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
        gossip = tw.Gossip(model, optimizer, site, timeout=20, **GOSSIP | settings)
        if states and name in states:
            gossip.load_state_dict(states[name])
        while site.step < steps:
            optimizer.zero_grad()
            mse_loss(model(inputs), targets).backward()
            optimizer.step()
            if states is not None and site.step % (50 + site.agent) == 0:
                states[name] = copy.deepcopy(gossip.state_dict())
        gossip.finish()
        return model.weight.detach(), gossip.bytes_sent


def with_optimizer(path, name, steps, lag=0, states=None, method=None):
    with tw.Site(path, name, patience=2, lag=lag) as site:
        model, (inputs, targets) = linear(site.agent), shard(site.agent)
        optimizer = tw.Optimizer(model, method or tw.DoCoM(**DOCOM), site, timeout=20)
        if states and name in states:
            optimizer.load_state_dict(states[name])

        def closure():
            optimizer.zero_grad()
            (loss := mse_loss(model(inputs), targets)).backward()
            return loss

        while site.step < steps:
            optimizer.step(closure)
            if states is not None and site.step % (50 + site.agent) == 0:
                states[name] = optimizer.state_dict()
        return optimizer.mean_model().weight.detach(), optimizer.bytes_sent


def start(world, loop, path, names, *arguments, at=0, **options):
    return {name: world.start(name, lambda name=name: loop(path, name, *arguments, **options), at) for name in names}


def assert_at(processes, expected, tolerance):
    found = torch.stack([weight for weight, _ in results(*processes.values())])
    assert (found == found[0]).all()
    assert (found[0] - expected).abs().max() < tolerance


def test_gossip_gets_the_simulators_weights(world, tmp_path, caplog):
    processes = start(world, with_gossip, write_sites(tmp_path, LINE), LINE, 31)
    world.run()
    simulated = tw.run(
        problem(range(3)), tw.LocalGossip(lr=0.02, batch_size="full", **GOSSIP), graph_of(LINE), steps=31
    )
    assert_at(processes, simulated.model.weight, 1e-12)
    assert sum(each.result[1] for each in processes.values()) == 3 * simulated.metrics[-1]["bytes_per_agent"]
    assert "its own model" not in caplog.text


@pytest.mark.parametrize(
    "method", [tw.DoCoM(**DOCOM), tw.EF21(lr=0.05, compressor="top-k:2"), tw.CEDAS(lr=0.05, compressor="top-k:2")]
)
def test_the_optimizer_gets_the_simulators_weights(world, tmp_path, method):
    processes = start(world, with_optimizer, write_sites(tmp_path, STAR), STAR, 60, method=method)
    world.run()
    simulated = tw.run(problem(range(3)), method.model_copy(update={"batch_size": "full"}), graph_of(STAR), steps=60)
    assert_at(processes, simulated.model.weight, 1e-12)


@pytest.mark.parametrize("loop", [with_gossip, with_optimizer])
@pytest.mark.parametrize(("lag", "states"), [(0, None), (0, {}), (1, None)])
@pytest.mark.slow
def test_a_loop_outlives_a_restart_and_a_cut(world, tmp_path, loop, lag, states):
    path, states = write_sites(tmp_path, RING | {"e": ["c"]}), copy.copy(states)
    processes = start(world, loop, path, "abcde", 1600, lag, states)
    world.at(5, processes["a"].kill)
    processes |= start(world, loop, path, "a", 1600, lag, states, at=7)
    world.at(6, world.cut, "e", "c", 4)
    world.run()
    assert_at(processes, optimum(range(5)), 1e-7)


@pytest.mark.parametrize("loop", [with_gossip, with_optimizer])
@pytest.mark.slow
def test_all_go_on_from_states_of_different_steps(world, tmp_path, loop):
    path, states = write_sites(tmp_path, LINE), {}
    for process in start(world, loop, path, LINE, 1600, 0, states).values():
        world.at(9, process.kill)
    again = start(world, loop, path, LINE, 1600, 0, states, at=10)
    world.at(9.5, lambda: saved.update(states))
    saved = {}
    world.run()
    assert len({state.get("thinwire", state)["step"] for state in saved.values()}) == 3
    assert_at(again, optimum(range(3)), 1e-7)


def test_a_model_of_many_buckets_and_chunks(world, tmp_path):
    def train(name):
        with tw.Site(path, name) as site:
            torch.manual_seed(site.agent)
            model = torch.nn.Linear(1500, 1000)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            gossip = tw.Gossip(model, optimizer, site, local_steps=1, tracking=False, refuse_wild=False)
            start = model.weight.clone()
            model.weight.grad = torch.full_like(start, float(site.agent))
            optimizer.step()
            gossip.finish()
            return start.detach(), model.weight.detach()

    path = write_sites(tmp_path, LINE)
    processes = [world.start(name, lambda name=name: train(name)) for name in LINE]
    world.run()
    starts, ends = zip(*results(*processes), strict=True)
    assert all(
        torch.equal(start, starts[0]) and torch.equal(end, ends[0]) for start, end in zip(starts, ends, strict=True)
    )
    torch.testing.assert_close(ends[0], starts[0] - 0.1)


def test_another_model_is_refused_by_its_tensor(world, tmp_path):
    def make(name, width):
        with tw.Site(path, name) as site:
            tw.Gossip(model := torch.nn.Linear(width, 1), torch.optim.SGD(model.parameters()), site)

    path = write_sites(tmp_path, {"a": [], "b": ["a"]})
    a, b = world.start("a", lambda: make("a", 3)), world.start("b", lambda: make("b", 4))
    world.run()
    assert str(b.error) == "the sites differ in shape of.weight: [1, 3] at a, [1, 4] here"
    assert "b stopped" in str(a.error)


def test_a_loop_that_takes_no_mean_is_warned_and_cannot_take_it_later(world, tmp_path, caplog):
    def train(name):
        with tw.Site(path, name) as site:
            gossip = tw.Gossip(model := linear(), optimizer := torch.optim.SGD(model.parameters()), site)
            optimizer.step()
        for late in (gossip.finish, optimizer.step):
            with pytest.raises(tw.InputError, match="has hung up"):
                late()
        return world.now

    path = write_sites(tmp_path, LINE)
    processes = [world.start(name, lambda name=name: train(name)) for name in LINE]
    world.run()
    assert max(results(*processes)) < 5
    assert caplog.text.count("ends with its own model") == 3
