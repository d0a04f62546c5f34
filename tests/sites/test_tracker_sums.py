"""The trackers' sum, under seeded schedules of delays, cuts, freezes, restarts and simultaneous dialling."""

import logging
import math
from functools import partial

import networkx as nx
import pytest
import torch
from sites.parts import Point
from sites.world import SCHEDULES, World

import thinwire as tw
from thinwire.errors import RunError
from thinwire.exchange.soundness import Gauge
from thinwire.link_events import FINISHED
from thinwire.objectives.objective import Objective
from thinwire.sites.membership import Rules
from thinwire.sites.messages import Hello
from thinwire.sites.team import Sites, SiteTeam
from thinwire.training.driver import Driver

PATIENCE, CALM, LAST_STEPS = 1.0, 5.0, 8
CONTEXT = tw.Context(((3,),), torch.float64)
GRAPHS = [
    nx.path_graph(2),
    nx.path_graph(3),
    nx.cycle_graph(3),
    nx.cycle_graph(4),
    nx.star_graph(3),
    nx.diamond_graph(),
]
STEPS = {"consensus_step": 0.3, "compressor": "top-k:2"}
METHODS = [
    tw.DoCoM(lr=0.05, tracker_consensus_step=0.3, **STEPS),
    tw.BEER(lr=0.05, tracker_consensus_step=0.3, **STEPS),
    tw.GNSD(lr=0.05),
    tw.LocalGossip(lr=0.05, local_steps=2, **STEPS),
]


class Bowl(Objective):
    shapes, dtype, device, fractional_gradient, smoothness = CONTEXT.shapes, CONTEXT.dtype, "cpu", None, None

    def __init__(self, agent):
        self.lowest = torch.tensor([agent, -(agent**2), 1.0], dtype=torch.float64)

    def gradient(self, x, t, batch_size=None):
        return x - self.lowest


class Schedule:
    def __init__(self, seed):
        self.world = world = World(seed, latency=[0.002, 0.02, 0.08][seed % 3])
        pick = world.random
        self.links, self.method = pick.choice(GRAPHS).copy(), pick.choice(METHODS)
        self.graph, self.names = tw.Graph(self.links), [f"s{agent}" for agent in self.links]
        self.conditions = tw.Conditions(delay=pick.choice([0, 0, 1, 3]), forget=1)
        self.deaf = pick.choice([None, *self.links])  # all other links are dialled from both ends
        self.original, self.steps, self.last_step, self.began = set(self.links), {}, math.inf, 0
        self.neighbours = {a: {f"s{b}": b != self.deaf for b in self.links[a]} for a in self.links}
        self.processes = {agent: self.start(agent, pick.choice([0, pick.random()])) for agent in self.links}

    def start(self, agent, at):
        return self.world.start(f"s{agent}", partial(self.train, agent), at, self.world.random.uniform(0.05, 0.15))

    def plan_faults(self):
        world = self.world
        for _ in range(world.random.randint(1, 4)):
            fault = world.random.choice([self.cut, self.cut, self.freeze, self.restart, self.restart, self.lose])
            world.at(world.now + world.random.uniform(0, 2), fault, world.random.uniform(0, 2 * PATIENCE))
        world.at(world.now + 4 + CALM, self.set_last_step)

    def set_last_step(self):
        self.last_step = max(self.steps.values(), default=0) + LAST_STEPS  # the faults may have let nobody start

    def cut(self, seconds):
        if self.links.edges:
            one, other = self.world.random.choice(list(self.links.edges))
            self.world.cut(f"s{one}", f"s{other}", seconds)
            if seconds > 100:
                self.links.remove_edge(one, other)

    def freeze(self, seconds):
        self.processes[self.world.random.choice(list(self.links))].freeze(seconds)

    def restart(self, seconds):
        agent = self.world.random.choice(list(self.links))
        self.processes[agent].thaws = 0
        self.processes[agent].kill()
        self.original.discard(agent)
        if seconds is None:
            self.links.remove_node(agent)
        else:
            self.processes[agent] = self.start(agent, self.world.now + seconds)

    def lose(self, seconds):
        self.restart(None) if seconds > PATIENCE and len(self.links) > 2 else self.cut(1e6)

    def train(self, agent):
        dispatcher = self.world.dispatcher(
            lambda: (self.names, self.neighbours[agent]), Hello(settings={}, patience=PATIENCE)
        )
        rules = Rules(f"s{agent}", agent, self.conditions.delay, 30, PATIENCE)
        team = SiteTeam(dispatcher, Sites(self.names, self.names, self.graph), rules, Gauge())
        start = torch.full((3,), float(agent), dtype=torch.float64)
        part = Point(start, self.method, Bowl(agent), self.graph, CONTEXT, self.conditions.forget, team.gauge)
        team.start_alike(part.module)
        driver = Driver(team, part)
        self.began += 1
        if self.began == len(self.names):
            self.plan_faults()
        while True:
            driver.begin_step()
            self.steps[agent] = driver.step
            if driver.step >= self.last_step:
                break
            driver.end_step()
        stepper = part.stepper
        mean = driver.mean().tensors["w"]
        team.close(FINISHED)
        return part.weights()["w"], mean, self.surplus(stepper)

    def surplus(self, stepper):
        """By how much the tracker exceeds the gradient. A round that the other end has applied counts here too."""
        s = stepper.state
        surplus = s.c if self.method.name == "local-gossip" else s.y - s.v
        (stream,) = (stream for stream in stepper.network.links._streams.values() if stream._spec.is_tracker)
        for link, end in stream._ends.items():
            if end.sent:
                stream._apply(link, end, end.sent, surplus, stream._last_step_size)
        return surplus


@pytest.mark.parametrize("first", range(0, 2 * SCHEDULES, 100))
@pytest.mark.slow
def test_no_schedule_deadlocks_or_spoils_a_trackers_sum(first, caplog):
    caplog.set_level(logging.ERROR)
    parts_checked = 0
    for seed in range(first, first + 100):
        schedule = Schedule(seed)
        schedule.world.run(limit=120)
        for part in nx.connected_components(schedule.links):
            processes = [schedule.processes[agent] for agent in part]
            errors = [process.error for process in processes]
            if any(errors):  # which only a part may have that cannot train
                assert all(isinstance(error, RunError) for error in errors), (seed, errors)
                assert len(part) == 1 or not part & schedule.original, (seed, errors)
                continue
            points, means, surpluses = map(torch.stack, zip(*(process.result for process in processes), strict=True))
            assert (means == means[0]).all(), seed
            assert torch.allclose(means[0], points.mean(0), rtol=0, atol=1e-12), seed
            assert surpluses.sum(0).abs().max() < 1e-11, seed
            parts_checked += bool(surpluses.abs().max() > 1e-3)
    assert parts_checked > 60
