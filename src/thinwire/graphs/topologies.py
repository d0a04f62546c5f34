"""The shapes of graph that have names."""

import math
import re
from collections.abc import Callable

import networkx as nx
import numpy as np
from scipy.sparse import csr_array

from thinwire.errors import InputError, unknown
from thinwire.memory import require_memory

BYTES_PER_LINK = 400  # NetworkX keeps each in two dictionaries
MOST_LINKS = 5_000_000  # every step sends two messages on each


def torus(agents: int) -> nx.Graph:
    """The squarest grid that wraps around."""
    rows = max(r for r in range(1, math.isqrt(agents) + 1) if agents % r == 0)
    if rows == 1 and agents > 3:
        raise InputError(f"{agents} agents form no torus, as {agents} is prime. Use a ring, or another count")
    return nx.grid_2d_graph(rows, agents // rows, periodic=True)


def exponential(agents: int) -> nx.Graph:
    """Links to the agents 1, 2, 4, ... places away on a ring."""
    distances = [2**power for power in range((agents - 1).bit_length())]
    _require_room(agents * len(distances), agents)
    return nx.circulant_graph(agents, distances)


def complete(agents: int) -> csr_array:
    """As an adjacency matrix, which is many times quicker to make than a NetworkX graph."""
    _require_room(agents * (agents - 1) / 2, agents)
    return csr_array(~np.eye(agents, dtype=bool), dtype=float)


def random(agents: int, probability: float = 1.0, seed: int = 0) -> nx.Graph:
    _require_room(probability * agents * (agents - 1) / 2, agents)
    return nx.fast_gnp_random_graph(agents, probability, seed=seed)


def _require_room(links: float, agents: int) -> None:
    what, remedy = f"this graph of {agents:,} agents", "Use fewer agents or a sparser graph"
    require_memory(BYTES_PER_LINK * links, what, remedy)
    if links > MOST_LINKS:
        raise InputError(f"{what} has about {links:,.0f} links, and the limit is {MOST_LINKS:,}. {remedy}")


TOPOLOGIES: dict[str, tuple[Callable[..., nx.Graph | csr_array], str]] = {
    "ring": (nx.cycle_graph, "Two neighbours each."),
    "path": (nx.path_graph, "A ring with one link cut."),
    "star": (lambda agents: nx.star_graph(agents - 1), "Agent 0 in the middle."),
    "torus": (torus, "The squarest grid that wraps around."),
    "complete": (complete, "Every pair linked."),
    "exponential": (exponential, "Links to the agents 1, 2, 4, ... places away."),
    "random:P": (random, "Each pair linked with probability P."),
}


def is_named(name: str) -> bool:
    return name.strip().lower().partition(":")[0] in (*TOPOLOGIES, "random")


def named_graph(name: str, agents: int, seed: int) -> nx.Graph | csr_array:
    kind, _, argument = name.strip().lower().partition(":")
    if kind == "random":
        if not re.fullmatch(r"\s*(0?\.\d+|1\.?0*)", argument):
            raise InputError(f"{name!r} needs a probability up to 1, as in random:0.3")
        return random(agents, float(argument), seed)
    if argument or kind not in TOPOLOGIES:
        raise unknown("topology or graph file", name, TOPOLOGIES)
    _require_room(agents * (2 if kind == "torus" else 1), agents)
    return TOPOLOGIES[kind][0](agents)
