"""Builds the graphs that have names, such as "ring" and "random:0.3", as adjacency matrices.

NetworkX is slow to load, so only a random graph imports it.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, kronsum

from thinwire.errors import InputError, unknown
from thinwire.memory import require_memory

BYTES_PER_LINK = 400  # enough for any graph. A random one takes most, as NetworkX keeps each link in two dictionaries
MOST_LINKS = 5_000_000  # every step sends two messages on each

_PROBABILITY = re.compile(r"\s*(0?\.\d+|1\.?0*)")


class Topology(NamedTuple):
    build: Callable[..., csr_array]
    """Makes the graph for a number of agents."""
    description: str
    """What `thinwire list` shows."""


def ring(agents: int) -> csr_array:
    """Link each agent to the next, and the last to the first."""
    return _circle(agents, distances=[1])


def path(agents: int) -> csr_array:
    """Link each agent to the next."""
    all_but_last = np.arange(agents - 1)
    return _linking(agents, all_but_last, all_but_last + 1)


def star(agents: int) -> csr_array:
    """Link agent 0 to every other."""
    leaves = np.arange(1, agents)
    return _linking(agents, leaves, np.zeros_like(leaves))


def torus(agents: int) -> csr_array:
    """Return the squarest grid that wraps around. Its agents are numbered row by row."""
    rows = max(divisor for divisor in range(1, math.isqrt(agents) + 1) if agents % divisor == 0)
    if rows == 1 and agents > 3:
        raise InputError(f"{agents} agents form no torus, as {agents} is prime. Use a ring, or another count")
    along_a_row = ring(agents // rows)
    along_a_column = ring(rows)
    return csr_array(kronsum(along_a_row, along_a_column, format="csr"))


def exponential(agents: int) -> csr_array:
    """Link each agent to those 1, 2, 4, ... places away on a ring."""
    distances = [2**power for power in range((agents - 1).bit_length())]
    _require_room(agents * len(distances), agents)
    return _circle(agents, distances)


def complete(agents: int) -> csr_array:
    """Link every pair."""
    _require_room(agents * (agents - 1) / 2, agents)
    return csr_array(~np.eye(agents, dtype=bool), dtype=float)


def random(agents: int, probability: float = 1.0, seed: int = 0) -> csr_array:
    """Link each pair with this probability, as Erdős and Rényi do. The result need not be connected."""
    import networkx as nx

    _require_room(probability * agents * (agents - 1) / 2, agents)
    graph = nx.fast_gnp_random_graph(agents, probability, seed=seed)
    links = np.fromiter(graph.edges, dtype=(np.int64, 2))
    return _linking(agents, links[:, 0], links[:, 1])


TOPOLOGIES = {
    "ring": Topology(ring, "Two neighbours each."),
    "path": Topology(path, "A ring with one link cut."),
    "star": Topology(star, "Agent 0 in the middle."),
    "torus": Topology(torus, "The squarest grid that wraps around."),
    "complete": Topology(complete, "Every pair linked."),
    "exponential": Topology(exponential, "Links to the agents 1, 2, 4, ... places away."),
    "random:P": Topology(random, "Each pair linked with probability P."),
}


def is_named(name: str) -> bool:
    """Whether the text begins with the name of a topology, whatever its argument."""
    kind, _ = _kind_and_argument(name)
    return kind == "random" or kind in TOPOLOGIES


def named_graph(name: str, agents: int, seed: int) -> csr_array:
    """Return the adjacency matrix of the graph of this name."""
    kind, argument = _kind_and_argument(name)
    if kind == "random":
        if not _PROBABILITY.fullmatch(argument):
            raise InputError(f"{name!r} needs a probability up to 1, as in random:0.3")
        return random(agents, float(argument), seed)
    if argument or kind not in TOPOLOGIES:
        raise unknown("topology or graph file", name, TOPOLOGIES)
    links_per_agent = 2 if kind == "torus" else 1  # the denser graphs check their own counts
    _require_room(agents * links_per_agent, agents)
    return TOPOLOGIES[kind].build(agents)


def _circle(agents: int, distances: Sequence[int]) -> csr_array:
    """Seat the agents in a circle, and link each to those at these distances."""
    starts = np.repeat(np.arange(agents), len(distances))
    jumps = np.tile(np.array(distances, dtype=int), agents)
    return _linking(agents, starts, (starts + jumps) % agents)


def _linking(agents: int, starts: np.ndarray, ends: np.ndarray) -> csr_array:
    """Return the adjacency matrix that links each start to its end, but no agent to itself."""
    is_link = starts != ends  # as booleans add up to True, a link that is given twice counts once
    one_way = csr_array((is_link, (starts, ends)), shape=(agents, agents))
    return csr_array(one_way + one_way.T, dtype=float)


def _kind_and_argument(name: str) -> tuple[str, str]:
    kind, _, argument = name.strip().lower().partition(":")
    return kind, argument


def _require_room(links: float, agents: int) -> None:
    """Refuse a graph with too many links, before it is built."""
    what = f"this graph of {agents:,} agents"
    remedy = "Use fewer agents or a sparser graph"
    require_memory(BYTES_PER_LINK * links, what, remedy)
    if links > MOST_LINKS:
        raise InputError(f"{what} has about {links:,.0f} links, and the limit is {MOST_LINKS:,}. {remedy}")
