"""Who talks to whom, and with what weight."""

import zlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np
from scipy.sparse import csr_array, triu
from scipy.sparse.csgraph import connected_components

from thinwire.errors import InputError, unknown
from thinwire.graphs.graph_files import read_graph
from thinwire.graphs.spectrum import extremes
from thinwire.graphs.topologies import is_named, named_graph
from thinwire.graphs.weights import WEIGHTS, mixing_matrix


class Graph:
    """A connected graph with a symmetric, doubly stochastic mixing matrix `W`.

    Args:
        topology: a name such as `"torus"` or `"random:0.3"`, the path of an edge list or a GML or GraphML file, a
            NetworkX graph (its nodes, sorted where they can be, are the agents), or `W` itself.
        agents: how many; a name and a file need it.
        weights: `"metropolis"` or `"fastest"`.
        seed: for a random graph.
        names: for a file that names its nodes: the agents' names, in order. By default the names are sorted.
    """

    def __init__(
        self,
        topology: Any,
        agents: int | None = None,
        *,
        weights: str = "metropolis",
        seed: int = 0,
        names: Sequence[str] | None = None,
    ) -> None:
        if weights.lower() not in WEIGHTS:
            raise unknown("weights", weights, WEIGHTS)
        self.name = "custom"
        is_graph = isinstance(topology, str | Path | nx.Graph)
        if isinstance(topology, str | Path):
            if not isinstance(agents, int | np.integer) or agents < 1:
                raise InputError(f"the topology {str(topology)!r} needs a number of agents, at least 1, not {agents}")
            path = Path(topology)
            if isinstance(topology, str) and (is_named(topology) or not (path.suffix or path.is_file())):
                self.name, topology = topology.lower(), named_graph(topology, int(agents), seed)
            else:
                self.name, topology = path.name, read_graph(path, int(agents), names)
        matrix = _adjacency(topology) if is_graph else _checked_matrix(topology)
        self.agents: int = matrix.shape[0]
        if agents not in (None, self.agents):
            raise InputError(f"the graph has {self.agents} agents, not {agents}")
        _require_connected(matrix)
        upper = triu(matrix, 1).tocoo()
        links, shares = np.column_stack([upper.row, upper.col]), upper.data
        if is_graph and len(links):
            shares = WEIGHTS[weights.lower()](links, self.agents)
        self.links, self.link_weights = links[shares > 0], shares[shares > 0]
        self.matrix = mixing_matrix(self.links, self.link_weights, self.agents)
        self.matrix.sort_indices()
        if self.matrix.diagonal().max() < 1e-12 and self.spectral_gap < 1e-9:
            raise InputError("under these weights agents swap values and never agree. Give each a weight on itself")

    @property
    def spectral_gap(self) -> float:
        """`ρ = 1 - |W - 11ᵀ/n|`; the larger, the faster agents agree."""
        return float(1 - abs(self._extremes).max(initial=0))

    @property
    def spread(self) -> float:
        """`ω = |W - I|`."""
        return float(1 - self._extremes.min(initial=1))

    @property
    def checksum(self) -> int:
        """Of the links and their weights, by which processes and attempts tell that they have the same graph."""
        return zlib.crc32(self.links.astype("<i8").tobytes() + self.matrix.data.astype("<f4").tobytes())

    @cached_property
    def _extremes(self) -> np.ndarray:
        return extremes(self.matrix)[0]

    def __repr__(self) -> str:
        return f"Graph({self.name!r}, agents={self.agents})"


def ring(agents: int) -> Graph:
    """A ring, with the weight 1/3 on each link."""
    return Graph("ring", agents)


def _adjacency(graph: nx.Graph | csr_array) -> csr_array:
    if isinstance(graph, csr_array):
        return graph
    if graph.is_directed() or not len(graph):
        raise InputError("the graph must be undirected, as links carry messages both ways, and must not be empty")
    try:
        nodes = sorted(graph)
    except TypeError:
        nodes = list(graph)
    # Several times quicker than nx.to_scipy_sparse_array, which visits each link's attributes.
    agent = {node: number for number, node in enumerate(nodes)}
    neighbours = [np.sort(np.fromiter(map(agent.__getitem__, graph[node]), np.int64)) for node in nodes]
    bounds = np.cumsum([0, *map(len, neighbours)])
    return csr_array((np.ones(bounds[-1]), np.concatenate(neighbours), bounds), shape=(len(nodes), len(nodes)))


def _checked_matrix(values: Any) -> csr_array:
    try:
        matrix = csr_array(values.numpy() if hasattr(values, "numpy") else values, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"a topology is a name, a file, a NetworkX graph or a square matrix: {error}") from error
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.shape[0]:
        raise InputError(f"the mixing matrix must be square, not of shape {matrix.shape}")
    if not (matrix.data >= 0).all():
        raise InputError("the mixing matrix has an entry that is negative or not a number")
    if abs(matrix - matrix.T).max() > 1e-6:
        i, j = np.unravel_index(abs(matrix - matrix.T).argmax(), matrix.shape)
        raise InputError(f"the mixing matrix is not symmetric: W[{i}, {j}] differs from W[{j}, {i}]")
    sums = matrix.sum(1)
    if abs(sums - 1).max() > 1e-6:
        row = abs(sums - 1).argmax()
        raise InputError(f"the mixing matrix is not doubly stochastic: row {row} sums to {sums[row]:.7g}, not 1")
    matrix.eliminate_zeros()
    return matrix


def _require_connected(matrix: csr_array) -> None:
    parts, part_of = connected_components(matrix, directed=False)
    if parts > 1:
        stranded = np.flatnonzero(part_of != part_of[0])[0]
        raise InputError(
            f"the graph is disconnected: it falls into {parts} parts, and no path leads from agent 0 to agent "
            f"{stranded}. Add links, or raise P for a random graph"
        )
