"""The graphs that have names, such as "ring" and "random:0.3"."""

import math
import re
from collections.abc import Callable
from typing import NamedTuple

import networkx as nx
import numpy as np
from scipy.sparse import csr_array

from thinwire.errors import InputError, unknown
from thinwire.memory import require_memory

BYTES_PER_LINK = 400  # NetworkX keeps each in two dictionaries
MOST_LINKS = 5_000_000  # every step sends two messages on each

_PROBABILITY = re.compile(r"\s*(0?\.\d+|1\.?0*)")


class Topology(NamedTuple):
    build: Callable[..., nx.Graph | csr_array]
    """Makes the graph, or its adjacency matrix, for a number of agents."""
    description: str
    """What `thinwire list` shows."""


def star(agents: int) -> nx.Graph:
    return nx.star_graph(agents - 1)  # NetworkX counts only the leaves


def torus(agents: int) -> nx.Graph:
    """Return the squarest grid that wraps around."""
    rows = max(divisor for divisor in range(1, math.isqrt(agents) + 1) if agents % divisor == 0)
    if rows == 1 and agents > 3:
        raise InputError(f"{agents} agents form no torus, as {agents} is prime. Use a ring, or another count")
    return nx.grid_2d_graph(rows, agents // rows, periodic=True)


def exponential(agents: int) -> nx.Graph:
    """Link each agent to those 1, 2, 4, ... places away on a ring."""
    distances = [2**power for power in range((agents - 1).bit_length())]
    _require_room(agents * len(distances), agents)
    return nx.circulant_graph(agents, distances)


def complete(agents: int) -> csr_array:
    """Link every pair, in an adjacency matrix, which is many times quicker to make than a NetworkX graph."""
    _require_room(agents * (agents - 1) / 2, agents)
    return csr_array(~np.eye(agents, dtype=bool), dtype=float)


def random(agents: int, probability: float = 1.0, seed: int = 0) -> nx.Graph:
    """Link each pair with this probability, as Erdős and Rényi do. The result need not be connected."""
    _require_room(probability * agents * (agents - 1) / 2, agents)
    return nx.fast_gnp_random_graph(agents, probability, seed=seed)


TOPOLOGIES = {
    "ring": Topology(nx.cycle_graph, "Two neighbours each."),
    "path": Topology(nx.path_graph, "A ring with one link cut."),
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


def named_graph(name: str, agents: int, seed: int) -> nx.Graph | csr_array:
    """Return the graph of this name, or its adjacency matrix."""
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
