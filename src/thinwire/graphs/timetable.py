"""Which agents and links take part in a step: a pure function of the conditions, the seed and the step.

So every process knows it without being told, and a checkpoint holds nothing of it. These words have fixed meanings:

| Word | An agent or a link that |
|---|---|
| present | has not left, or has joined again |
| active | is present, and awake at this step |
| open | is not cut, and has both ends present |
| live | is open, and has both ends active |
| on | is live, has its turn, and has not failed at this step |

Every array has an entry for each agent, or one for each link in the order of `graph.links`.
"""

import logging
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from thinwire.errors import InputError
from thinwire.graphs.conditions import Conditions, Event
from thinwire.graphs.graph import Graph
from thinwire.graphs.weights import metropolis, sums_by_agent
from thinwire.kernels import random

log = logging.getLogger("thinwire")

_step_of = attrgetter("step")


class Phase(NamedTuple):
    """The network from one step that has events until the next such step."""

    step: int
    present: np.ndarray
    cut: np.ndarray
    closed: np.ndarray
    """The links that stopped being open as the phase began, even if the same step opened them again."""
    joins: np.ndarray
    """A row for each agent that joined as the phase began: the neighbour whose point it takes, and the agent."""


class StepPlan(NamedTuple):
    """The network at one step."""

    present: np.ndarray
    active: np.ndarray
    """The agents that are present and awake."""
    live: np.ndarray
    """The links that are open, with both ends awake. They apply a round that is due."""
    weights: np.ndarray
    """Each link's weight, which is above zero for those that are on. They start a round, unless one is under way."""
    began: Phase | None
    """The phase that begins here, if this step has events."""


class Turn(NamedTuple):
    """The numbers of the links that are used at the same step, and their weights."""

    links: np.ndarray
    weights: np.ndarray


class Timetable:
    """Answers `at(t)` for any step. Making it checks the conditions against the graph, and plays through all events."""

    def __init__(self, conditions: Conditions, graph: Graph, seed: int) -> None:
        self.conditions = conditions
        self.graph = graph
        self._seed = seed
        self._link_count = len(graph.links)
        self._low_ends, self._high_ends = graph.links.T.astype(np.int64)
        # One integer for each link, by which `_link_numbers` finds it in a binary search.
        self._codes = self._low_ends * graph.agents + self._high_ends
        self._code_order = self._codes.argsort()

        self._turns = self._make_turns()
        self._has_turn = np.zeros(self._link_count, bool)
        for turn in self._turns:
            self._has_turn[turn.links] = True
        if pair := self._unconnected_pair(np.ones(graph.agents, bool), self._has_turn):
            raise InputError(f"turns never connect agent {pair[0]} with agent {pair[1]}. Add links to them")

        self.delays = self._make_delays()
        """The steps that a round takes on each link."""
        self._awake = np.asarray(conditions.awake)
        if self._awake.shape not in ((), (graph.agents,)):
            raise InputError(f"awake has {len(self._awake)} chances for {graph.agents} agents. Give one, or one each")
        self._phases = self._make_phases()
        self._last_groups: tuple[int, list[np.ndarray]] = (-1, [])

    @property
    def can_close(self) -> bool:
        """Whether any event closes a link."""
        return any(phase.closed.any() for phase in self._phases)

    @property
    def largest_weight(self) -> float:
        """The most weight that any agent gives away if all of its links apply a round at once."""
        weights = np.zeros(self._link_count)
        for turn in self._turns:
            weights[turn.links] = np.maximum(weights[turn.links], turn.weights)
        return float(sums_by_agent(self.graph.links, weights, self.graph.agents).max())

    def at(self, t: int) -> StepPlan:
        """Return the network at step `t`. Step 0 is the start, at which no agent sleeps."""
        phase = self._phases[bisect_right(self._phases, t, key=_step_of) - 1]
        active = phase.present
        if t > 0 and self._awake.min() < 1:
            active = active & (self._draws(t, random.AWAKE, len(active)) < self._awake)
        live = self._uncut_among(active, phase.cut)

        turn = self._turns[(t - 1) % len(self._turns)]
        weights = np.zeros(self._link_count)
        weights[turn.links] = turn.weights
        if self.conditions.link_up < 1:
            weights *= self._draws(t, random.LINK, len(weights)) < self.conditions.link_up
        began = phase if phase.step == t else None
        return StepPlan(phase.present, active, live, weights * live, began)

    def groups_at(self, t: int) -> list[np.ndarray]:
        """Return the groups of two or more agents that the links that are on at step `t` connect."""
        if self._last_groups[0] != t:  # each bucket of a large model asks
            part_of = self._parts(self.at(t).weights > 0)
            parts = np.flatnonzero(np.bincount(part_of) > 1)
            self._last_groups = (t, [np.flatnonzero(part_of == part) for part in parts])
        return self._last_groups[1]

    def _parts(self, links: np.ndarray) -> np.ndarray:
        """Return for each agent the number of its connected part, over the links of this mask."""
        ends = (self._low_ends[links], self._high_ends[links])
        adjacency = coo_array((np.ones(links.sum()), ends), shape=(self.graph.agents, self.graph.agents))
        _, part_of = connected_components(adjacency, directed=False)
        return part_of

    def _draws(self, t: int, purpose: int, count: int) -> np.ndarray:
        """Return uniform numbers that are the same in every process."""
        return random.uniform(random.make_keys(self._seed, 0, 1, t, purpose), count)[0]

    def _make_turns(self) -> list[Turn]:
        graph = self.graph
        setting = self.conditions.turns
        if setting is None or (setting == "one-peer" and graph.agents == 1):
            return [Turn(np.arange(self._link_count), graph.link_weights)]
        if setting == "one-peer":
            groups = matchings(graph)
        else:
            groups = [self._link_numbers(pairs, "turns") for pairs in setting]
        turns = []
        for group in groups:
            links = np.unique(group)
            turns.append(Turn(links, metropolis(graph.links[links], graph.agents)))
        return turns

    def _make_delays(self) -> np.ndarray:
        setting = self.conditions.delay
        if isinstance(setting, int):
            return np.full(self._link_count, setting)
        links = self._link_numbers([(i, j) for i, j, _ in setting], "delay")
        if len(set(links)) < len(links):
            raise InputError("delay names a link twice. Remove one")
        delays = np.zeros(self._link_count, np.int64)
        delays[links] = [steps for _, _, steps in setting]
        return delays

    def _make_phases(self) -> list[Phase]:
        everyone = np.ones(self.graph.agents, bool)
        no_links = np.zeros(self._link_count, bool)
        phases = [Phase(step=-1, present=everyone, cut=no_links, closed=no_links, joins=np.zeros((0, 2), int))]
        for step, events in groupby(sorted(self.conditions.event, key=_step_of), _step_of):
            phases.append(self._next_phase(phases[-1], step, list(events)))
        return phases

    def _next_phase(self, before: Phase, step: int, events: list[Event]) -> Phase:
        """Apply one step's events. Leaving and cutting come first, so what also joins or is mended starts afresh."""
        where = f"the event at step {step}"
        leaving = [agent for event in events for agent in event.leave]
        joining = [agent for event in events for agent in event.join]
        to_cut = [pair for event in events for pair in event.cut]
        to_mend = [pair for event in events for pair in event.mend]
        for agent in leaving + joining:
            if not 0 <= agent < self.graph.agents:
                raise InputError(f"{where} names agent {agent}, but the agents are 0 to {self.graph.agents - 1}")

        present = before.present.copy()
        cut = before.cut.copy()
        for agent in leaving:
            if not present[agent]:
                raise InputError(f"{where}: agent {agent} has left already")
            present[agent] = False
        for link, pair in zip(self._link_numbers(to_cut, where), to_cut, strict=True):
            if cut[link]:
                raise InputError(f"{where}: {list(pair)} is cut already")
            cut[link] = True
        closed = self._uncut_among(before.present, before.cut) & ~self._uncut_among(present, cut)

        for link, pair in zip(self._link_numbers(to_mend, where), to_mend, strict=True):
            if not cut[link]:
                raise InputError(f"{where}: {list(pair)} is not cut")
            cut[link] = False
        stayed = present.copy()
        for agent in joining:
            if present[agent]:
                raise InputError(f"{where}: agent {agent} is present. If it is to come late, let it leave at step 1")
            present[agent] = True
        joins = [(self._donor(agent, stayed, cut, where), agent) for agent in sorted(joining)]

        if not present.any():
            raise InputError(f"{where} leaves no agent. Keep at least one")
        if apart := self._unconnected_pair(present, self._uncut_among(present, cut) & self._has_turn):
            log.warning("%s splits the graph: agents %d and %d cannot agree until a path joins them", where, *apart)
        return Phase(step, present, cut, closed, np.array(joins, int).reshape(-1, 2))

    def _donor(self, agent: int, stayed: np.ndarray, cut: np.ndarray, where: str) -> int:
        """Return the neighbour whose point a joining agent takes: the lowest that stayed, over a link that is uncut."""
        own_links = ((self._low_ends == agent) | (self._high_ends == agent)) & ~cut
        neighbours = self._low_ends[own_links] + self._high_ends[own_links] - agent  # the other end of each
        donors = neighbours[stayed[neighbours]]
        if not len(donors):
            raise InputError(f"{where}: agent {agent} joins, but reaches no neighbour that is present to start from")
        return int(donors.min())

    def _uncut_among(self, agents: np.ndarray, cut: np.ndarray) -> np.ndarray:
        """Return a mask of the links that are not cut and have both ends in the mask `agents`."""
        return agents[self._low_ends] & agents[self._high_ends] & ~cut

    def _unconnected_pair(self, present: np.ndarray, links: np.ndarray) -> tuple[int, int] | None:
        """Return two present agents that no path joins over the links of this mask, if there are any."""
        part_of = self._parts(links)
        first = int(present.argmax())
        unreached = np.flatnonzero(present & (part_of != part_of[first]))
        return (first, int(unreached[0])) if len(unreached) else None

    def _link_numbers(self, pairs: Iterable[Sequence[int]], where: str) -> np.ndarray:
        """Return the number of the link between each pair of agents. `where` names the setting in an error."""
        agents = self.graph.agents
        numbers = []
        for pair in pairs:
            low, high = sorted(pair)
            code = low * agents + high if 0 <= low <= high < agents else -1
            place = np.searchsorted(self._codes, code, sorter=self._code_order)
            if place == len(self._codes) or self._codes[self._code_order[place]] != code:
                raise InputError(f"{where} names {list(pair)}, which is no link of the graph")
            numbers.append(self._code_order[place])
        return np.array(numbers, np.int64)


def matchings(graph: Graph) -> list[np.ndarray]:
    """Split the links into groups within which no two share an agent. Each link joins the first group that it can."""
    groups_of_agent = [0] * graph.agents  # as a bit for each group in which the agent has a link
    groups: dict[int, list[int]] = {}
    for link, (i, j) in enumerate(graph.links.tolist()):
        taken = groups_of_agent[i] | groups_of_agent[j]
        first_free = ~taken & (taken + 1)  # the lowest bit that is not set
        groups_of_agent[i] |= first_free
        groups_of_agent[j] |= first_free
        groups.setdefault(first_free, []).append(link)
    return [np.array(links) for links in groups.values()]
