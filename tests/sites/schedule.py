"""A seeded story of faults at a few sites, told through the public API alone. `rules.py` judges what was seen.

The model is a witness. Its buffers count the steps that its weights have had, and travel wherever those do. One of its
weights is a clock that every step moves on, and one never moves.
"""

import copy
import logging
import math
from dataclasses import dataclass, field
from functools import partial

import networkx as nx
import torch
from sites.setting import write_sites
from sites.world import World
from torch import nn

import thinwire as tw

PATIENCE, TIMEOUT, CALM = 1.0, 20, 6.0
LR, STILL = 0.05, 0.1
GRAPHS = [
    nx.path_graph(2),
    nx.path_graph(3),
    nx.path_graph(4),
    nx.cycle_graph(3),
    nx.cycle_graph(4),
    nx.star_graph(3),
    nx.diamond_graph(),
]
COMPRESSED = {"compressor": "top-k:3", "consensus_step": 0.5}
RELAYED = {"compressor": "top-k:3", "outer_lr": 2.0}
METHODS = [tw.DoCoM(lr=LR, **COMPRESSED), tw.GNSD(lr=LR), tw.DSGD(lr=LR), "gossip", "gossip", "gossip"]
STORIES = ["outages"] * 4 + ["numbers"] * 3 + ["both", "both", "start", "end", "end", "restart", "uneven", "twin"]


def write_graphs(folder):
    """One sites file for each of the graphs."""
    tables = [{f"s{a}": [f"s{b}" for b in graph[a]] for a in graph} for graph in GRAPHS]
    return [write_sites(folder, table, file=f"sites-{number}.toml") for number, table in enumerate(tables)]


class Witness(nn.Module):
    def __init__(self):
        super().__init__()
        self.x = nn.Parameter(torch.tensor([1.0, 1.0, 0.0, STILL], dtype=torch.float64))
        self.teacher = nn.Parameter(torch.zeros(1, dtype=torch.float64), requires_grad=False)
        self.register_buffer("had", torch.zeros((), dtype=torch.int64))
        self.register_buffer("statistic", torch.ones(1, dtype=torch.float64))

    def gradient(self, agent):
        first, second, _, _ = self.x.tolist()
        return torch.tensor([first - agent, second + agent**2, -1.0, 0.0], dtype=torch.float64)

    def look(self):
        return Look(self.x.tolist(), int(self.had), float(self.teacher), float(self.statistic))


@dataclass(frozen=True)
class Look:
    x: list
    had: int
    teacher: float
    statistic: float


@dataclass
class Finish:
    """One call of `finish()` or `mean_model()`."""

    name: str
    step: int
    before: Look
    after: Look | None = None
    sites: list | None = None


@dataclass
class Seen:
    steps: list = field(default_factory=list)
    """After every step at every site: its name, its step, and a look at its model."""
    finishes: list = field(default_factory=list)
    logs: list = field(default_factory=list)


class Schedule(logging.Handler):
    def __init__(self, seed, files, method=None):
        super().__init__()
        self.world = world = World(seed, latency=[0.002, 0.02, 0.08][seed % 3])
        self.pick = pick = world.random
        self.story = pick.choice(STORIES)
        number = pick.randrange(len(GRAPHS))
        self.file = files[number]
        self.graph = nx.relabel_nodes(GRAPHS[number], "s{}".format)
        self.names = list(self.graph)
        self.method = pick.choice(METHODS)
        self.method = method or self.method
        self.round_steps = pick.choice([1, 2, 4]) if self.method in ("gossip", "relay") else 1
        self.lag = pick.choice([0, 0, 0, 1])
        self.first_step = pick.choice([0, 300])
        """Late in a run a site may skip ahead, and early in one it may not."""
        self.mean_every = pick.choice([None, None, 12])

        self.seen = Seen()
        self.last_step = math.inf
        self.early_steps = {}
        """For a site that comes to the mean too early: by how many steps."""
        self.states = {name: [] for name in self.names}
        self.poisons = {name: [] for name in self.names}
        self.poisoned, self.doomed, self.restarted, self.struck_late = set(), set(), set(), set()
        self.leavers, self.twin = set(), None
        self._begun, self._has_planned, self._has_ended = set(), False, False

        self.processes = {name: self.start(name, pick.choice([0, pick.random()])) for name in self.names}
        if self.story == "start":
            world.at(pick.uniform(0, 3), self.restart, pick.choice(self.names), pick.random())

    def run(self, monkeypatch):
        self.world.serve_sites(monkeypatch)
        logger = logging.getLogger("thinwire")
        monkeypatch.setattr(logger, "handlers", [self])
        monkeypatch.setattr(logger, "propagate", False)
        self.world.run(limit=300)
        return self

    def emit(self, record):
        if self.world.running:
            self.seen.logs.append((self.world.running.name, record.getMessage()))

    def start(self, name, at, state=None):
        return self.world.start(name, partial(self.train, name, state), at, self.pick.uniform(0.02, 0.08))

    # The user's script

    def train(self, name, state):
        with tw.Site(self.file, name, patience=PATIENCE, lag=self.lag) as site:
            model, loop = self.make_loop(site)
            if state:
                loop.load(state)
            elif self.first_step and not self._has_planned and not site.step:
                loop.pretend_to_resume(self.first_step)
            while site.step < self.last_step - self.early_steps.get(name, 0):
                if name in self.leavers:
                    return None
                self.step(name, site, model, loop)
                if self.mean_every and site.step % self.mean_every == 0 and site.step < self.last_step:
                    self.finish(name, site, model, loop)
            self.come_to_the_end()
            return self.finish(name, site, model, loop)

    def make_loop(self, site):
        model = Witness()
        kind = GossipLoop if self.method in ("gossip", "relay") else OptimizerLoop
        return model, kind(self, model, site)

    def step(self, name, site, model, loop):
        model.had += 1
        model.teacher.data.lerp_(model.x.detach()[:1], 0.5)
        factor = 1e5 if name in self.doomed else 1.0
        if self.poisons[name]:
            factor = self.poisons[name].pop()
        if factor == "statistic":
            model.statistic.fill_(self.pick.choice([math.nan, 1e9]))
            factor = 1.0
        loop.step(lambda: factor * model.gradient(site.agent))
        self.seen.steps.append((name, site.step, model.look()))
        if site.step % 5 == 0:
            self.states[name].append(copy.deepcopy(loop.state()))
        self._begun.add(name)
        if len(self._begun) == len(self.names) and not self._has_planned:
            self._has_planned = True
            self.plan()

    def finish(self, name, site, model, loop):
        self.seen.finishes.append(finish := Finish(name, site.step, model.look()))
        try:
            finish.after, finish.sites = loop.mean()
        except tw.RunError:
            finish.after = model.look()
            raise
        return finish

    # The faults

    def plan(self):
        world, pick = self.world, self.pick
        faults = []
        if self.story in ("outages", "both"):
            outages = [self.cut, self.cut, self.freeze, self.restart_one, self.restart_several, self.lose]
            faults += pick.choices(outages, k=pick.randint(1, 4))
        if self.story in ("numbers", "both"):
            faults += pick.choices([self.poison, self.poison, self.poison, self.doom], k=pick.randint(1, 2))
        faults += {"restart": [self.restart_all], "twin": [self.start_twin]}.get(self.story, [])
        for fault in faults:
            world.at(world.now + pick.uniform(0, 3), fault)
        if self.story == "uneven":
            self.mean_every = None
            self.early_steps[pick.choice(self.names)] = 2 * (self.round_steps + self.lag) + 12
        world.at(world.now + (7 + CALM if faults or self.story == "start" else 1), self.set_last_step)

    def set_last_step(self):
        steps = max(step for _, step, _ in self.seen.steps) + 10 + sum(self.early_steps.values())
        self.last_step = steps
        if self.story == "numbers" and self.pick.random() < 0.3:
            self.world.at(self.world.now + self.pick.uniform(0.5, 2), self.poison)

    def come_to_the_end(self):
        if self.story == "end" and not self._has_ended:
            self._has_ended = True
            self.world.at(self.world.now + self.pick.uniform(0, 1), self.strike_late)

    def strike_late(self):
        name = self.pick.choice(self.names)
        self.struck_late.add(name)
        if self.processes[name].has_ended:
            return
        if self.pick.random() < 0.6:
            self.restart(name, self.pick.uniform(0, 2))
        else:
            for other in self.graph[name]:
                self.world.cut(name, other, 2 * PATIENCE)

    def any_site(self):
        return self.pick.choice(list(self.graph))

    def cut(self):
        if self.graph.edges:
            self.world.cut(*self.pick.choice(list(self.graph.edges)), self.pick.uniform(0, 3 * PATIENCE))

    def freeze(self):
        self.processes[self.any_site()].freeze(self.pick.uniform(0, 2 * PATIENCE))

    def restart_one(self):
        self.restart(self.any_site(), self.pick.uniform(0, 2))

    def restart_several(self):
        seconds = self.pick.uniform(0, 2)
        for name in self.pick.sample(list(self.graph), 2):
            self.restart(name, seconds)

    def restart_all(self):
        for name in self.names:
            self.restart(name, 0.5 + self.pick.random())

    def restart(self, name, seconds):
        """With its newest state, a stale one, or none."""
        self.kill(name)
        self.restarted.add(name)
        states = self.states[name]
        state = self.pick.choice([None, states[-1], self.pick.choice(states)]) if states else None
        self.processes[name] = self.start(name, self.world.now + seconds, state)

    def kill(self, name):
        self.processes[name].thaws = 0
        self.processes[name].kill()

    def lose(self):
        """For good: a link, a site that is killed, or one that closes its `Site`."""
        how = self.pick.choice(["link", "killed", "leaves"])
        if how == "link" or len(self.graph) == 2:
            for link in self.pick.sample(list(self.graph.edges), min(1, len(self.graph.edges))):
                self.world.cut(*link, 1e6)
                self.graph.remove_edge(*link)
            return
        self.graph.remove_node(name := self.any_site())
        self.leavers.add(name)
        if how == "killed":
            self.kill(name)

    def poison(self):
        name = self.any_site()
        self.poisoned.add(name)
        self.poisons[name].append(self.pick.choice([math.nan, 1e20, 1e6, "statistic"]))

    def doom(self):
        """Its every gradient is far too large from now on."""
        if not self.doomed:
            self.doomed.add(name := self.any_site())
            self.poisoned.add(name)

    def start_twin(self):
        self.twin = self.start(self.any_site(), self.world.now)


class GossipLoop:
    def __init__(self, schedule, model, site):
        self.model = model
        self.optimizer = torch.optim.SGD([model.x], lr=LR)
        keys = {"local_steps": schedule.round_steps, "timeout": TIMEOUT}
        if schedule.method == "relay":
            self.gossip = tw.Relay(model, self.optimizer, site, **keys, **RELAYED, error_decay=0.5)
        else:
            self.gossip = tw.Gossip(model, self.optimizer, site, **keys, **COMPRESSED)

    def step(self, gradient):
        self.model.x.grad = gradient()
        self.optimizer.step()

    def mean(self):
        sites = self.gossip.finish()
        return self.model.look(), sites

    def state(self):
        return {"model": self.model.state_dict(), "ours": self.gossip.state_dict()}

    def load(self, state):
        self.model.load_state_dict(state["model"])
        self.gossip.load_state_dict(state["ours"])

    def pretend_to_resume(self, step):
        age(self.model, step)
        self.gossip.load_state_dict(self.gossip.state_dict() | {"step": step, "history": None})


class OptimizerLoop:
    def __init__(self, schedule, model, site):
        self.model = model
        self.optimizer = tw.Optimizer(model, schedule.method, site, timeout=TIMEOUT)

    def step(self, gradient):
        def closure():
            self.model.x.grad = gradient()

        self.optimizer.step(closure)

    def mean(self):
        return self.optimizer.mean_model().look(), None

    def state(self):
        return {"model": self.model.state_dict(), "ours": self.optimizer.state_dict()}

    def load(self, state):
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["ours"])

    def pretend_to_resume(self, step):
        age(self.model, step)
        state = self.optimizer.state_dict()
        self.optimizer.load_state_dict(state | {"thinwire": state["thinwire"] | {"step": step, "history": None}})


def age(model, step):
    model.had.fill_(step)
    model.x.data[2] = LR * step
