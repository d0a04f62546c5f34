"""The shapes of graph that have names, and edge-list files."""

import math
import re
from collections.abc import Callable
from pathlib import Path

import networkx as nx

from thinwire.data import read_text
from thinwire.errors import InputError, unknown
from thinwire.memory import require_memory

BYTES_PER_LINK = 400  # NetworkX keeps each in two dictionaries


def torus(agents: int) -> nx.Graph:
    """The squarest grid that wraps around."""
    rows = max(r for r in range(1, math.isqrt(agents) + 1) if agents % r == 0)
    if rows == 1 and agents > 3:
        raise InputError(f"{agents} agents form no torus, as {agents} is prime. Use a ring, or another count")
    return nx.grid_2d_graph(rows, agents // rows, periodic=True)


def exponential(agents: int) -> nx.Graph:
    """Links to the agents 1, 2, 4, ... places away on a ring."""
    return nx.circulant_graph(agents, [2**power for power in range((agents - 1).bit_length())])


def random(agents: int, probability: float = 1.0, seed: int = 0) -> nx.Graph:
    size = BYTES_PER_LINK * probability * agents * (agents - 1) / 2
    require_memory(size, f"a graph that links {agents:,} agents this densely", "Use a sparser graph or fewer agents")
    return nx.fast_gnp_random_graph(agents, probability, seed=seed)


TOPOLOGIES: dict[str, tuple[Callable[..., nx.Graph], str]] = {
    "ring": (nx.cycle_graph, "Two neighbours each."),
    "path": (nx.path_graph, "A ring with one link cut."),
    "star": (lambda agents: nx.star_graph(agents - 1), "Agent 0 in the middle."),
    "torus": (torus, "The squarest grid that wraps around."),
    "complete": (random, "Every pair linked."),
    "exponential": (exponential, "Links to the agents 1, 2, 4, ... places away."),
    "random:P": (random, "Each pair linked with probability P."),
}


def named_graph(name: str, agents: int, seed: int) -> nx.Graph:
    kind, _, argument = name.strip().lower().partition(":")
    if kind == "random":
        if not re.fullmatch(r"\s*(0?\.\d+|1\.?0*)", argument):
            raise InputError(f"{name!r} needs a probability up to 1, as in random:0.3")
        return random(agents, float(argument), seed)
    if argument or kind not in TOPOLOGIES:
        raise unknown("topology or edge-list file", name, TOPOLOGIES)
    return TOPOLOGIES[kind][0](agents)


def read_edge_list(path: Path, agents: int) -> nx.Graph:
    """One link a line, as two agent numbers counted from 0. `#` starts a comment."""
    graph = nx.empty_graph(agents)
    for number, line in enumerate(read_text(path).split("\n"), 1):
        ends = re.findall(r"[^\s,;\"]+", line.partition("#")[0])
        if len(ends) == 2 and all(end.isdecimal() and int(end) < agents for end in ends):
            graph.add_edge(int(ends[0]), int(ends[1]))
        elif ends:
            raise InputError(f"{path}, line {number}: expected two agent numbers from 0 to {agents - 1}, not {line!r}")
    return graph
