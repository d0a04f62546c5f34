"""Which agents and links take part in a step: a pure function of the conditions, the seed and the step.

So every process knows it without being told, and a checkpoint holds nothing of it.
"""

import logging
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from thinwire.errors import InputError
from thinwire.graphs.conditions import Conditions, Event
from thinwire.graphs.graph import Graph
from thinwire.graphs.weights import metropolis
from thinwire.kernels import random

log = logging.getLogger("thinwire")


class Phase(NamedTuple):
    """From one step with events to the next. Links are counted as in `graph.links`."""

    step: int
    present: np.ndarray
    cut: np.ndarray
    closed: np.ndarray
    """The links that closed as it began."""
    joins: np.ndarray
    """A row for each agent that joined as it began: the neighbour whose point it takes, and the agent."""


class Moment(NamedTuple):
    present: np.ndarray
    active: np.ndarray
    """The agents that are present and awake."""
    live: np.ndarray
    """The links that are open, with both ends awake. They apply a round that is due."""
    weights: np.ndarray
    """Above zero for those of them that are on. They start a round, unless one is under way."""
    began: Phase | None
    """Set if this step has events."""


class Timetable:
    def __init__(self, conditions: Conditions, graph: Graph, seed: int) -> None:
        self.conditions, self.graph, self._seed = conditions, graph, seed
        self._low, self._high = graph.links.T.astype(np.int64)
        self._codes = self._low * graph.agents + self._high
        self._order = self._codes.argsort()
        self._turns = list(self._make_turns())
        self._used = np.zeros(len(graph.links), bool)
        for links, _ in self._turns:
            self._used[links] = True
        if apart := self._apart(np.ones(graph.agents, bool), self._used):
            raise InputError(f"turns never connect agent {apart[0]} with agent {apart[1]}. Add links to them")
        self.delays, self._awake = self._make_delays(), np.asarray(conditions.awake)
        if self._awake.shape not in ((), (graph.agents,)):
            raise InputError(f"awake has {len(self._awake)} chances for {graph.agents} agents. Give one, or one each")
        none = np.zeros(len(graph.links), bool)
        self._phases = [Phase(-1, np.ones(graph.agents, bool), none, none, np.zeros((0, 2), int))]
        for step, events in groupby(sorted(conditions.event, key=attrgetter("step")), attrgetter("step")):
            self._phases.append(self._after(self._phases[-1], step, list(events)))

    @property
    def can_close(self) -> bool:
        return any(phase.closed.any() for phase in self._phases)

    @property
    def largest_weight(self) -> float:
        """The most that an agent gives its neighbours in one round on each of its links."""
        weights = np.zeros(len(self._used))
        for links, shares in self._turns:
            weights[links] = np.maximum(weights[links], shares)
        return float(np.bincount(self.graph.links.ravel(), weights.repeat(2), self.graph.agents).max())

    def at(self, t: int) -> Moment:
        phase = self._phases[bisect_right(self._phases, t, key=attrgetter("step")) - 1]
        active = phase.present
        if t > 0 and self._awake.min() < 1:
            active = active & (self._draws(t, random.AWAKE, len(active)) < self._awake)
        live, weights = active[self._low] & active[self._high] & ~phase.cut, np.zeros(len(self._used))
        links, shares = self._turns[(t - 1) % len(self._turns)]
        weights[links] = shares
        if self.conditions.link_up < 1:
            weights *= self._draws(t, random.LINK, len(weights)) < self.conditions.link_up
        return Moment(phase.present, active, live, weights * live, phase if phase.step == t else None)

    def _draws(self, t: int, purpose: int, count: int) -> np.ndarray:
        return random.uniform(random.make_keys(self._seed, 0, 1, t, purpose), count)[0]

    def _make_turns(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        turns, graph = self.conditions.turns, self.graph
        if turns is None or (turns == "one-peer" and graph.agents == 1):
            yield np.arange(len(graph.links)), graph.link_weights
            return
        for links in matchings(graph) if turns == "one-peer" else (self._find(turn, "turns") for turn in turns):
            yield (links := np.unique(links)), metropolis(graph.links[links], graph.agents)

    def _make_delays(self) -> np.ndarray:
        delay = self.conditions.delay
        if isinstance(delay, int):
            return np.full(len(self._used), delay)
        delays, links = np.zeros(len(self._used), np.int64), self._find([entry[:2] for entry in delay], "delay")
        if len(set(links)) < len(links):
            raise InputError("delay names a link twice. Remove one")
        delays[links] = [steps for *_, steps in delay]
        return delays

    def _after(self, before: Phase, step: int, events: list[Event]) -> Phase:
        """Agents leave and links are cut first. So one that also joins, or is mended, starts afresh."""
        where, present, cut = f"the event at step {step}", before.present.copy(), before.cut.copy()
        named = {verb: [item for e in events for item in getattr(e, verb)] for verb in ("leave", "join", "cut", "mend")}
        for agent in (*named["leave"], *named["join"]):
            if not 0 <= agent < len(present):
                raise InputError(f"{where} names agent {agent}, but the agents are 0 to {len(present) - 1}")
        _switch(present, named["leave"], False, [f"{where}: agent {a} has left already" for a in named["leave"]])
        _switch(cut, self._find(named["cut"], where), True, [f"{where}: {[*p]} is cut already" for p in named["cut"]])
        closed = self._open(before.present, before.cut) & ~self._open(present, cut)
        _switch(cut, self._find(named["mend"], where), False, [f"{where}: {[*p]} is not cut" for p in named["mend"]])
        stayed, remedy = present.copy(), "If it is to come late, let it leave at step 1"
        _switch(present, named["join"], True, [f"{where}: agent {a} is present. {remedy}" for a in named["join"]])
        joins = [(self._donor(agent, stayed, cut, where), agent) for agent in sorted(named["join"])]
        if not present.any():
            raise InputError(f"{where} leaves no agent. Keep at least one")
        if apart := self._apart(present, self._open(present, cut) & self._used):
            log.warning("%s splits the graph: agents %d and %d cannot agree until a path joins them", where, *apart)
        return Phase(step, present, cut, closed, np.array(joins, int).reshape(-1, 2))

    def _donor(self, agent: int, present: np.ndarray, cut: np.ndarray, where: str) -> int:
        ours = ((self._low == agent) | (self._high == agent)) & ~cut
        neighbours = self._low[ours] + self._high[ours] - agent
        if not present[neighbours].any():
            raise InputError(f"{where}: agent {agent} joins, but reaches no neighbour that is present to start from")
        return int(neighbours[present[neighbours]].min())

    def _open(self, present: np.ndarray, cut: np.ndarray) -> np.ndarray:
        return present[self._low] & present[self._high] & ~cut

    def _apart(self, present: np.ndarray, links: np.ndarray) -> tuple[int, int] | None:
        """Two present agents that no path over `links` joins."""
        adjacency = coo_array((np.ones(links.sum()), (self._low[links], self._high[links])), (len(present),) * 2)
        part, first = connected_components(adjacency, directed=False)[1], int(present.argmax())
        others = np.flatnonzero(present & (part != part[first]))
        return (first, int(others[0])) if len(others) else None

    def _find(self, pairs: Iterable[Sequence[int]], where: str) -> np.ndarray:
        found, agents = [], self.graph.agents
        for pair in pairs:
            low, high = sorted(pair)
            code = low * agents + high if 0 <= low <= high < agents else -1
            place = np.searchsorted(self._codes, code, sorter=self._order)
            if place == len(self._codes) or self._codes[self._order[place]] != code:
                raise InputError(f"{where} names {[*pair]}, which is no link of the graph")
            found.append(self._order[place])
        return np.array(found, np.int64)


def matchings(graph: Graph) -> list[np.ndarray]:
    """The links in groups, within each of which no two share an agent. Each takes the first group that it can."""
    taken, groups = [0] * graph.agents, dict[int, list[int]]()
    for link, (i, j) in enumerate(graph.links.tolist()):
        busy = taken[i] | taken[j]  # a bit for each group
        free = ~busy & (busy + 1)
        taken[i], taken[j] = taken[i] | free, taken[j] | free
        groups.setdefault(free, []).append(link)
    return [np.array(links) for links in groups.values()]


def _switch(flags: np.ndarray, places: Iterable[int], value: bool, refusals: list[str]) -> None:
    for place, refusal in zip(places, refusals, strict=True):
        if flags[place] == value:
            raise InputError(refusal)
        flags[place] = value
