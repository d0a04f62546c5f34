"""`weight=`, `personal=` and `pool` of `Gossip`, at sites in the made-up world."""

import copy

import numpy as np
import pytest
import torch
from sites.setting import LINE, RING, linear, results, shard, write_sites
from sites.world import SCHEDULES, World
from torch import nn
from torch.nn.functional import mse_loss

import thinwire as tw
from thinwire.sites.frames import Kind

SIZES = [1000, 100, 10]


def start(world, folder, neighbours, loop):
    path = write_sites(folder, neighbours)

    def program(name):
        with tw.Site(path, name, patience=2) as site:
            return loop(site)

    def start_one(name, at=0):
        return world.start(name, lambda: program(name), at)

    return {name: start_one(name) for name in neighbours}, start_one


def take_step(model, optimizer, data):
    optimizer.zero_grad()
    mse_loss(model(data[0]), data[1]).backward()
    optimizer.step()


# weight


@pytest.mark.parametrize(("kind", "lr"), [(torch.optim.SGD, 0.03), (torch.optim.AdamW, 0.03)])
@pytest.mark.slow
def test_weights_reach_the_optimum_of_all_rows(world, tmp_path, kind, lr):
    steps = 1200

    def loop(site):
        model, data = linear(), shard(site.agent, SIZES[site.agent])
        optimizer = kind(model.parameters(), lr=lr, weight_decay=0)
        gossip = tw.Gossip(model, optimizer, site, local_steps=4, weight=len(data[0]))
        while site.step < steps:
            optimizer.param_groups[0]["lr"] = lr * min(1, 2 - 2 * site.step / steps)
            take_step(model, optimizer, data)
        gossip.finish()
        return model.weight.detach()

    processes, _ = start(world, tmp_path, LINE, loop)
    world.run()
    inputs, targets = map(torch.cat, zip(*map(shard, range(3), SIZES), strict=True))
    optimum = torch.linalg.lstsq(inputs, targets).solution.T
    distances = [float((found - optimum).norm() / optimum.norm()) for found in results(*processes.values())]
    assert max(distances) < 1e-3, distances


def test_weights_weigh_the_mean_of_weights_and_statistics(world, tmp_path):
    def loop(site):
        model = nn.Sequential(nn.BatchNorm1d(4, momentum=1), linear()).double()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        gossip = tw.Gossip(model, optimizer, site, weight=SIZES[site.agent])
        take_step(model, optimizer, shard(site.agent))
        own = copy.deepcopy(model.state_dict())
        gossip.finish()
        return own, model.state_dict()

    processes, _ = start(world, tmp_path, LINE, loop)
    world.run()
    owns, means = zip(*results(*processes.values()), strict=True)
    for name in ("1.weight", "0.running_mean"):
        expected = sum(size * own[name] for size, own in zip(SIZES, owns, strict=True)) / sum(SIZES)
        torch.testing.assert_close([mean[name] for mean in means], [expected] * 3)


@pytest.mark.parametrize(
    ("make", "is_refused"),
    [
        (lambda weights: torch.optim.SGD(weights, lr=1e-9, momentum=0.9, weight_decay=0.1), False),
        (torch.optim.AdamW, True),
        (torch.optim.RMSprop, True),
        (torch.optim.Adagrad, True),
    ],
)
def test_without_tracking_an_optimizer_that_would_undo_the_weight_is_refused(world, tmp_path, make, is_refused):
    def loop(site):
        model = linear()
        tw.Gossip(model, make(model.parameters()), site, weight=1 + site.agent, tracking=False).finish()

    processes, _ = start(world, tmp_path, {"a": [], "b": ["a"]}, loop)
    world.run()
    assert ["would undo that" in str(process.error) for process in processes.values()] == [is_refused] * 2


def test_all_sites_must_give_a_weight_or_none(world, tmp_path):
    def loop(site):
        model = linear()
        tw.Gossip(model, torch.optim.SGD(model.parameters()), site, weight=site.agent or None)

    processes, _ = start(world, tmp_path, {"a": [], "b": ["a"]}, loop)
    world.run()
    assert all("weight is" in str(process.error) for process in processes.values())


@pytest.mark.parametrize("weight", [0, -1, float("nan"), float("inf"), "many"])
def test_a_weight_must_be_a_positive_number(weight):
    model = linear()
    with pytest.raises(tw.InputError, match="weight"):
        tw.Gossip(model, torch.optim.SGD(model.parameters()), weight=weight)


# personal


class WithOwnHead(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        torch.manual_seed(outputs)
        self.body = nn.Linear(4, 3)
        self.bn = nn.BatchNorm1d(3)
        self.head = nn.Linear(3, outputs)
        self.frozen_head = nn.Linear(1, 1).requires_grad_(False)
        self.double()

    def forward(self, inputs):
        return self.head(self.bn(self.body(inputs))).mean(1, keepdim=True)


PERSONAL = ["*head.*", "bn*"]


def own_tensors(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items() if not name.startswith("body")}


def test_personal_tensors_never_travel_and_are_never_replaced(world, tmp_path):
    def loop(site):
        model = WithOwnHead(outputs=1 + site.agent)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
        before = own_tensors(model)
        gossip = tw.Gossip(model, optimizer, site, local_steps=2, personal=PERSONAL)
        torch.testing.assert_close(own_tensors(model), before, rtol=0, atol=0)
        first_step = site.step
        while site.step < 300:
            take_step(model, optimizer, shard(site.agent))
            model.frozen_head.weight += 1
        trained = own_tensors(model)
        assert not trained["head.weight"].equal(before["head.weight"])
        gossip.finish()
        torch.testing.assert_close(own_tensors(model), trained, rtol=0, atol=0)
        return first_step, model.body.weight.detach()

    def look(sender, receiver, kind, payload):
        kinds.add(kind)
        if kind not in (Kind.HELLO, Kind.FACTS):  # which have the patterns
            assert b"head" not in payload
            assert b"bn." not in payload
        return payload

    kinds = set()
    world.tamper = look
    processes, start_one = start(world, tmp_path, RING, loop)
    world.at(2, processes["b"].kill)
    processes["b"] = start_one("b", at=3)
    world.run()
    first_steps, bodies = zip(*results(*processes.values()), strict=True)
    assert first_steps[1] > 0
    assert all(body.equal(bodies[0]) for body in bodies)
    assert {Kind.WEIGHTS, Kind.POINT, Kind.MEAN} <= kinds


def test_a_site_whose_personal_tensors_break_with_its_model_recovers(world, tmp_path):
    def loop(site):
        model = WithOwnHead(outputs=1)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        gossip = tw.Gossip(model, optimizer, site, local_steps=2, personal=PERSONAL)
        is_spoilt = site.name == "b"
        while site.step < 60:
            inputs, targets = shard(site.agent)
            if is_spoilt and site.step == 20:
                inputs[0, 0], is_spoilt = torch.nan, False
            take_step(model, optimizer, (inputs, targets))
        return gossip.finish(), model.state_dict()

    processes, _ = start(world, tmp_path, RING, loop)
    world.run()
    for sites, state in results(*processes.values()):
        assert sites == list(RING)
        assert all(tensor.isfinite().all() for tensor in state.values())


def test_a_models_gossips_must_keep_the_same_tensors(world, tmp_path):
    def loop(site):
        model = WithOwnHead(outputs=1)
        tw.Gossip(model, torch.optim.SGD(model.body.parameters()), site, personal="bn.running*")
        tw.Gossip(model, torch.optim.SGD(model.head.parameters()), site)

    processes, _ = start(world, tmp_path, {"a": [], "b": ["a"]}, loop)
    world.run()
    assert all("the same personal" in str(process.error) for process in processes.values())


def test_a_state_holds_the_personal_tensors():
    model = WithOwnHead(outputs=2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    gossip = tw.Gossip(torch.compile(model), optimizer, personal=PERSONAL)
    saved, before = copy.deepcopy(gossip.state_dict()), own_tensors(model)
    take_step(model, optimizer, shard(0))
    gossip.load_state_dict(saved)
    torch.testing.assert_close(own_tensors(model), before)


@pytest.mark.parametrize(
    ("personal", "words"), [(["tail.*"], "matches no parameter"), ("*", "needs no Gossip"), ([1], "a list of names")]
)
def test_personal_must_name_some_tensors_and_not_all(personal, words):
    model = WithOwnHead(outputs=1)
    with pytest.raises(tw.InputError, match=words):
        tw.Gossip(model, torch.optim.SGD(model.parameters()), personal=personal)


# pool


def gossip_at(site, **options):
    model = linear()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    gossip = tw.Gossip(model, optimizer, site, timeout=20, **options)
    return gossip, lambda: take_step(model, optimizer, shard(site.agent))


def test_pool_adds_up_numbers_and_tensors(world, tmp_path):
    def loop(site):
        gossip, _ = gossip_at(site)
        values = {
            "right": site.agent,
            "loss": 0.5 if site.agent else 0,
            "bytes": torch.full((2,), 200, dtype=torch.uint8),
            "array": np.ones(2, np.float32),
            "flag": True,
            f"only {site.name}": 1,
        }
        return gossip.pool(values), gossip.pool({"second": 1})

    processes, _ = start(world, tmp_path, LINE, loop)
    world.run()
    for first, second in results(*processes.values()):
        assert (first.sites, second) == (list(LINE), {"second": 3})
        assert first.pop("bytes").tolist() == [600, 600]
        np.testing.assert_array_equal(first.pop("array"), np.array([3.0, 3.0]), strict=True)
        assert first == {"right": 3, "loss": 1.0, "flag": 3, "only a": 1, "only b": 1, "only c": 1}
        assert type(first["right"]) is int


def test_unlike_shapes_are_an_error_at_all_sites(world, tmp_path):
    processes, _ = start(
        world, tmp_path, LINE, lambda site: gossip_at(site)[0].pool({"x": torch.ones(1 + site.agent // 2)})
    )
    world.run()
    assert all("gave 'x' in different shapes" in str(process.error) for process in processes.values())


def test_a_site_that_does_not_call_holds_nobody_up(world, tmp_path, caplog):
    def loop(site):
        gossip, step = gossip_at(site)
        sums = []
        while site.step < 30:
            step()
            if site.name != "b" and site.step in (10, 15, 30):
                sums.append(gossip.pool({"sites": 1}))
        gossip.finish()
        return sums

    processes, _ = start(world, tmp_path, LINE, loop)
    world.run()
    assert results(*processes.values()) == [[{"sites": 2}] * 3, [], [{"sites": 2}] * 3]
    assert "the sums are over 2 of the 3 sites, without b" in caplog.text


@pytest.mark.parametrize("first", range(0, SCHEDULES // 2, 25))
@pytest.mark.slow
def test_pools_between_steps_and_means_outlive_seeded_restarts(monkeypatch, tmp_path, first):
    """Whatever a site gets is the sum of exactly the sites that it names, for the very call that it made."""

    def loop(site):
        gossip, step = gossip_at(site, local_steps=local_steps, lag=lag)

        def pool(number):
            call = 10 * site.step + number
            sums = gossip.pool({site.name: call, "sites": 1})
            assert sums == {site.name: 0} | dict.fromkeys(sums.sites, call) | {"sites": len(sums.sites)}
            return sums.sites

        while site.step < 150:
            step()
            if site.step % 7 == 0:
                pool(0)
            if site.step % 21 == 0:
                gossip.finish()
                pool(1)
        gossip.finish()
        return pool(2)

    for seed in range(first, first + 25):
        (world := World(seed)).serve_sites(monkeypatch)
        local_steps, lag = world.random.choice([(1, 0), (3, 0), (3, 2)])
        neighbours = world.random.choice([LINE, RING])
        processes, start_one = start(world, tmp_path, neighbours, loop)
        for name in world.random.sample(list(neighbours), world.random.choice([1, 2])):
            at = world.random.uniform(1.5, 2.5)
            world.at(at, processes[name].kill)
            processes[name] = start_one(name, at + world.random.uniform(0, 0.5))
        world.run()
        assert not (errors := [repr(each.error) for each in processes.values() if each.error]), f"{seed}: {errors}"
        assert results(*processes.values()) == [list(neighbours)] * len(neighbours), seed
