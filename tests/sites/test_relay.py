"""Relayed rounds at sites, in the made-up world."""

import copy
import math
from collections import Counter

import pytest
import torch
from sites.setting import LINE, RING, graph_of, linear, problem, results, shard, write_sites
from sites.test_loops import assert_at, start, with_optimizer
from torch.nn.functional import mse_loss

import thinwire as tw
from thinwire.sites.frames import Kind
from thinwire.sites.messages import RelayHeader
from thinwire.sites.relay.stream import SiteRelay

RELAY = {"local_steps": 3, "compressor": "sign-top-k:2", "outer_lr": 1.2}
COMPLETE = {"a": [], "b": ["a"], "c": ["a", "b"], "d": ["a", "b", "c"]}


def with_relay(path, name, steps, lag=0, states=None, after_step=lambda site, model: None, weights=None, **settings):
    with tw.Site(path, name, patience=2, lag=lag) as site:
        model, (inputs, targets) = linear(site.agent), shard(site.agent)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
        relay = tw.Relay(model, optimizer, site, timeout=20, weight=weights and weights[name], **RELAY | settings)
        if states and name in states:
            relay.load_state_dict(states[name])
        while site.step < steps:
            optimizer.zero_grad()
            mse_loss(model(inputs), targets).backward()
            optimizer.step()
            after_step(site, model)
            if states is not None and site.step == 20:
                states[name] = copy.deepcopy(relay.state_dict())
        own = model.weight.detach().clone()
        relay.finish()
        return model.weight.detach(), (relay.bytes_sent, own)


def simulated(neighbours, steps, lag=0, **settings):
    method = tw.LocalRelay(lr=0.02, batch_size="full", **RELAY | settings)
    conditions = tw.Conditions(delay=lag)
    return tw.run(problem(range(len(neighbours))), method, graph_of(neighbours), steps=steps, conditions=conditions)


def count_frames(world):
    """Count the bytes of each kind of frame."""
    sent = Counter()

    def count(sender, receiver, kind, payload):
        sent[kind] += len(payload)
        sent[kind, "weights"] += b"0/weight" in payload
        return payload

    world.tamper = count
    return sent


@pytest.mark.parametrize("neighbours", [LINE, RING, COMPLETE])
def test_a_long_run_gets_the_simulators_weights_and_ends_without_sending_any(world, tmp_path, neighbours):
    sent = count_frames(world)
    processes = start(world, with_relay, write_sites(tmp_path, neighbours), neighbours, 60, error_decay=0.5)
    world.run()
    expected = simulated(neighbours, 60, error_decay=0.5)
    assert_at(processes, expected.state["shared.point"][0], 1e-12)
    bytes_sent, points = zip(*(each.result[1] for each in processes.values()), strict=True)
    torch.testing.assert_close(torch.cat(points), expected.points, rtol=0, atol=1e-12)
    assert 1 <= sum(bytes_sent) / (len(neighbours) * expected.metrics[-1]["bytes_per_agent"]) < 1.05
    assert sent[Kind.MEAN]
    assert sent[Kind.SUM, "weights"] == sent[Kind.MEAN, "weights"] == sent[Kind.POINT] == 0


@pytest.mark.parametrize("lag", [2, 7])
def test_a_lag_gives_the_simulators_weights_too(world, tmp_path, lag):
    processes = start(world, with_relay, write_sites(tmp_path, LINE), LINE, 60, lag)
    world.run()
    points = torch.cat([own for _, (_, own) in results(*processes.values())])
    torch.testing.assert_close(points, simulated(LINE, 60, lag).points, rtol=0, atol=1e-12)
    assert_at(processes, points.mean(0), 0.2)


def test_a_short_run_ends_at_the_simulators_model(world, tmp_path):
    processes = start(world, with_relay, write_sites(tmp_path, LINE), LINE, 61)
    world.run()
    assert_at(processes, simulated(LINE, 61).model.weight, 1e-12)


def test_a_long_run_ends_with_a_round_for_its_last_steps(world, tmp_path):
    keys = {"compressor": "none", "outer_lr": 1.0, "error_decay": 0.0}
    processes = start(world, with_relay, write_sites(tmp_path, LINE), LINE, 32, **keys)
    world.run()
    assert_at(processes, torch.cat([each.result[1][1] for each in processes.values()]).mean(0), 1e-12)


def test_the_optimizer_gets_the_simulators_mean(world, tmp_path):
    method = tw.LocalRelay(lr=0.02, **RELAY)
    processes = start(world, with_optimizer, write_sites(tmp_path, LINE), LINE, 61, method=method)
    world.run()
    assert_at(processes, simulated(LINE, 61).model.weight, 1e-12)


def test_a_job_gets_the_simulators_model(world, tmp_path):
    path = write_sites(tmp_path, LINE)

    def train(path, name):
        with tw.Site(path, name) as site:
            method = tw.LocalRelay(lr=0.02, batch_size="full", **RELAY)
            return tw.run(problem([site.agent]), method, site, steps=61).model.weight.detach(), None

    processes = start(world, train, path, LINE)
    world.run()
    assert_at(processes, simulated(LINE, 61).model.weight, 1e-12)


def test_weights_give_the_weighted_optimum(world, tmp_path):
    weights = {"a": 100, "b": 10, "c": 1}
    keys = {"weights": weights, "compressor": "none", "local_steps": 1, "outer_lr": 2.0}
    processes = start(world, with_relay, write_sites(tmp_path, LINE), LINE, 400, **keys)
    world.run()
    scaled = [[math.sqrt(weight) * rows for rows in shard(agent)] for agent, weight in enumerate(weights.values())]
    inputs, targets = map(torch.cat, zip(*scaled, strict=True))
    assert_at(processes, torch.linalg.lstsq(inputs, targets).solution.T, 1e-3)


def test_sites_resume_bit_for_bit(world, tmp_path):
    path = write_sites(tmp_path, LINE)
    states = {}
    unbroken = start(world, with_relay, path, LINE, 60, states=states)
    resumed = start(world, with_relay, path, LINE, 60, states=states, at=100)
    world.run()
    assert_at(resumed, unbroken["a"].result[0], 1e-300)


@pytest.mark.parametrize("saves_it", [True, False])
def test_sites_that_all_resume_with_a_round_under_way_lose_none_of_it(world, tmp_path, monkeypatch, saves_it):
    """If any of it were lost, their seals would differ, and two of them would take the third's point."""
    if not saves_it:
        monkeypatch.setattr(SiteRelay, "messages_under_way", lambda stream: [])
    path = write_sites(tmp_path, LINE)
    sent = count_frames(world)
    states = {}
    start(world, with_relay, path, LINE, 20, 3, states=states, local_steps=4)
    resumed = start(world, with_relay, path, LINE, 120, 3, states=states, local_steps=4, at=100)
    world.run()
    results(*resumed.values())
    assert bool(sent[Kind.POINT]) != saves_it


def test_a_site_that_restarts_takes_the_shared_point_and_then_holds_the_same_bits(world, tmp_path):
    path = write_sites(tmp_path, RING)
    sent = count_frames(world)

    def kill_c(site, model):
        if site.name == "c" and site.step == 30 and not sent["kills"]:
            sent["kills"] += 1
            processes["c"].kill()
            processes.update(start(world, with_relay, path, ["c"], 300, at=world.now + 1))

    processes = start(world, with_relay, path, RING, 300, after_step=kill_c)
    world.run()
    assert_at(processes, simulated(RING, 300).state["shared.point"][0], 0.1)
    assert sent[Kind.POINT, "weights"] == 1


def test_a_model_that_travels_for_many_rounds_is_asked_for_once(world, tmp_path):
    """The others go on meanwhile, so its giver must keep their messages."""
    path = write_sites(tmp_path, LINE)
    sent = count_frames(world)
    count = world.tamper

    def slow_point(sender, receiver, kind, payload):
        if kind is Kind.POINT:
            world.cut(sender, receiver, 1.8)
        return count(sender, receiver, kind, payload)

    def kill_c(site, model):
        if site.name == "c" and site.step == 450 and not sent["kills"]:
            sent["kills"] += 1
            processes["c"].kill()
            processes.update(start(world, with_relay, path, ["c"], 900, at=world.now + 0.1))

    world.latency = 0.002
    world.tamper = slow_point
    processes = start(world, with_relay, path, LINE, 900, after_step=kill_c)
    world.run()
    assert_at(processes, simulated(LINE, 900).state["shared.point"][0], 0.1)
    assert sent[Kind.POINT, "weights"] == 1


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda header, body: (header, body[:-1]), "of the wrong length"),
        (lambda header, body: (header._replace(rate=1e20), body), "so large that it has diverged"),
        (lambda header, body: (header._replace(reading=header.reading._replace(move=1e4)), body), "moved wildly"),
    ],
)
def test_a_message_is_checked_again_at_its_second_hop(world, tmp_path, caplog, spoil, words):
    spoilt = []

    def tamper(sender, receiver, kind, payload):
        if (sender, receiver, kind) == ("b", "c", Kind.RELAYED) and not spoilt:
            header, body = RelayHeader.decode(payload)
            if (header.agent, header.name.step) == (0, 30):
                spoilt.append(header)
                header, body = spoil(header, body)
                return header.encode() + body
        return payload

    world.tamper = tamper
    processes = start(world, with_relay, write_sites(tmp_path, LINE), LINE, 300)
    world.run()
    assert words in caplog.text
    assert_at(processes, simulated(LINE, 300).state["shared.point"][0], 0.1)


def test_the_record_and_the_messages_that_are_kept_stay_small(world, tmp_path):
    sizes = []

    def measure(site, model):
        log = site._team.runner.membership.relayed
        sizes.append(max(len(log.messages), len(log.record.applied)))

    start(world, with_relay, write_sites(tmp_path, RING), RING, 600, after_step=measure)
    world.run()
    assert len(sizes) == 4 * 600
    assert max(sizes) <= 4 * 6


def test_two_optimizers_end_as_one_does(world, tmp_path):
    path = write_sites(tmp_path, LINE)

    def train(path, name, groups):
        with tw.Site(path, name) as site:
            model, (inputs, targets) = torch.nn.Sequential(linear(0), torch.nn.Linear(1, 1)).double(), shard(site.agent)
            for tensor in model[1].parameters():
                torch.nn.init.ones_(tensor)
            optimizers = [torch.optim.SGD(model[group].parameters(), lr=0.01) for group in groups]
            relays = [tw.Relay(model, each, site, compressor="none", error_decay=0.0) for each in optimizers]
            while site.step < 62:
                model.zero_grad()
                mse_loss(model(inputs), targets).backward()
                for optimizer in optimizers:
                    optimizer.step()
            for relay in relays:
                relay.finish()
            return torch.nn.utils.parameters_to_vector(model.parameters()).detach(), None

    together = start(world, train, path, LINE, [slice(None)])
    apart = start(world, train, path, LINE, [0, 1], at=100)
    world.run()
    assert_at(apart, results(*together.values())[0][0], 1e-12)


def test_a_site_serves_one_kind_of_rounds(world, tmp_path):
    path = write_sites(tmp_path, {"a": [], "b": ["a"]})

    def train(path, name):
        with tw.Site(path, name) as site:
            model = torch.nn.Linear(2, 1)
            tw.Relay(model, torch.optim.SGD([model.weight], lr=0.1), site)
            tw.Gossip(model, torch.optim.SGD([model.bias], lr=0.1), site)

    processes = start(world, train, path, "ab")
    world.run()
    with pytest.raises(tw.InputError, match="either Gossips or Relays"):
        results(*processes.values())
