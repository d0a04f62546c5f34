"""Who talks to whom, and with what weight."""

import zlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.sparse import csr_array, triu
from scipy.sparse.csgraph import connected_components, shortest_path

from thinwire.errors import InputError, unknown
from thinwire.graphs.topologies import is_named, named_graph
from thinwire.graphs.weights import WEIGHTS, extreme_eigenpairs, mixing_matrix

if TYPE_CHECKING:
    import networkx as nx


class Graph:
    """A connected graph of agents, with a symmetric, doubly stochastic mixing matrix `W`.

    `W[i, j]` is the weight that agent i gives to agent j, and is above zero only between neighbours and on the
    diagonal. `W` is `matrix`, and ρ is `spectral_gap`.

    Args:
        topology: a name such as `"torus"` or `"random:0.3"`, the path of an edge list or a GML or GraphML file, a
            NetworkX graph (its nodes, sorted where they can be, are the agents), or `W` itself.
        agents: how many there are. A name and a file need it.
        weights: the rule that makes `W`, if that is not given: `"metropolis"` or `"fastest"`.
        seed: for a random graph.
        names: for a file that names its nodes: the agents' names, in order. By default the names are sorted.

    With a row of X for each agent, one round of exact gossip keeps the mean and shrinks the distance from it:

        X' = W X;   |X' - mean(X)| <= (1 - ρ) |X - mean(X)|

    >>> graph = Graph("ring", agents=4)
    >>> graph.links.tolist()
    [[0, 1], [0, 3], [1, 2], [2, 3]]
    >>> (graph.matrix @ [3.0, 0.0, 0.0, 0.0]).round(3).tolist()
    [1.0, 1.0, 0.0, 1.0]
    >>> round(graph.spectral_gap, 3)
    0.667

    Boyd, Diaconis and Xiao, 2004, for the fastest weights.
    """

    name: str
    """The topology's name, the file's name, or "custom"."""
    agents: int
    links: np.ndarray
    """A row (i, j) with i < j for each link. A link's *number* is the number of its row."""
    link_weights: np.ndarray
    matrix: csr_array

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
        has_own_weights = False
        if isinstance(topology, str | Path):
            self.name, matrix = _from_name_or_file(topology, agents, seed, names)
        elif _is_networkx_graph(topology):
            matrix = _adjacency(topology)
        else:
            matrix = _checked_matrix(topology)
            has_own_weights = True
        self.agents = matrix.shape[0]
        if agents not in (None, self.agents):
            raise InputError(f"the graph has {self.agents} agents, not {agents}")
        _require_connected(matrix)

        upper = triu(matrix, 1).tocoo()
        links = np.column_stack([upper.row, upper.col])
        link_weights = upper.data
        if not has_own_weights and len(links):
            link_weights = WEIGHTS[weights.lower()](links, self.agents)
        is_used = link_weights > 0  # the fastest weights may do without a link
        self.links = links[is_used]
        self.link_weights = link_weights[is_used]
        self.matrix = mixing_matrix(self.links, self.link_weights, self.agents)
        self.matrix.sort_indices()

        # Any weight on the diagonal gives a connected graph a gap, so the eigenvalues are seldom needed here.
        if self.matrix.diagonal().max() < 1e-12 and self.spectral_gap < 1e-9:
            raise InputError("under these weights agents swap values and never agree. Give each a weight on itself")

    @property
    def spectral_gap(self) -> float:
        """`ρ = 1 - |W - 11ᵀ/n|`. The larger it is, the faster agents agree."""
        return float(1 - abs(self._extreme_eigenvalues).max(initial=0))

    @property
    def spread(self) -> float:
        """`|W - I|`: the most that a round of gossip moves the agents, relative to their distance from the mean."""
        return float(1 - self._extreme_eigenvalues.min(initial=1))

    @property
    def checksum(self) -> int:
        """A checksum of the links and weights, by which processes and resumed runs tell that they have one graph."""
        return zlib.crc32(self.links.astype("<i8").tobytes() + self.matrix.data.astype("<f4").tobytes())

    @cached_property
    def hops(self) -> int:
        """The links between an agent and the one furthest from it, for an agent that is as far as any from agent 0.

        That is the diameter of a tree or of a symmetric graph, and at least half of any other's.
        """
        furthest = shortest_path(self.matrix, unweighted=True, indices=0).argmax()
        return int(shortest_path(self.matrix, unweighted=True, indices=furthest).max())

    @cached_property
    def _extreme_eigenvalues(self) -> np.ndarray:
        values, _ = extreme_eigenpairs(self.matrix)
        return values

    def __repr__(self) -> str:
        return f"Graph({self.name!r}, agents={self.agents})"


def ring(agents: int) -> Graph:
    """Return a ring, in which each agent has two neighbours, with the weight 1/3 on each link.

    >>> ring(8)
    Graph('ring', agents=8)
    """
    return Graph("ring", agents)


def _from_name_or_file(
    topology: str | Path, agents: int | None, seed: int, names: Sequence[str] | None
) -> tuple[str, csr_array]:
    """Return the name to show for this topology, and its adjacency matrix."""
    if not isinstance(agents, int | np.integer) or agents < 1:
        raise InputError(f"the topology {str(topology)!r} needs a number of agents, at least 1, not {agents}")
    path = Path(topology)
    # A word that is neither a name nor like a file counts as a misspelt name, so that the error lists the right ones.
    if isinstance(topology, str) and (is_named(topology) or not _looks_like_file(path)):
        return topology.lower(), named_graph(topology, int(agents), seed)

    from thinwire.graphs.graph_files import read_graph  # which loads NetworkX, and that is slow

    return path.name, _adjacency(read_graph(path, int(agents), names))


def _looks_like_file(path: Path) -> bool:
    return bool(path.suffix) or path.is_file()


def _is_networkx_graph(topology: Any) -> bool:
    import networkx as nx

    return isinstance(topology, nx.Graph)


def _adjacency(graph: "nx.Graph") -> csr_array:
    """Return the graph's adjacency matrix, with its nodes in sorted order if they can be compared."""
    if graph.is_directed() or not len(graph):
        raise InputError("the graph must be undirected, as links carry messages both ways, and must not be empty")
    try:
        nodes = sorted(graph)
    except TypeError:
        nodes = list(graph)
    # Several times quicker than nx.to_scipy_sparse_array, which visits each link's attributes.
    agent_of = {node: agent for agent, node in enumerate(nodes)}
    neighbours = []
    for node in nodes:
        unsorted = np.fromiter(map(agent_of.__getitem__, graph[node]), np.int64)
        neighbours.append(np.sort(unsorted))
    starts = np.cumsum([0, *map(len, neighbours)])
    return csr_array((np.ones(starts[-1]), np.concatenate(neighbours), starts), shape=(len(nodes), len(nodes)))


def _checked_matrix(values: Any) -> csr_array:
    """Return a user's own mixing matrix as a sparse one, and refuse it unless it is symmetric and doubly stochastic."""
    try:
        matrix = csr_array(values.numpy() if hasattr(values, "numpy") else values, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"a topology is a name, a file, a NetworkX graph or a square matrix: {error}") from error
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.shape[0]:
        raise InputError(f"the mixing matrix must be square, not of shape {matrix.shape}")
    if not (matrix.data >= 0).all():
        raise InputError("the mixing matrix has an entry that is negative or not a number")
    asymmetry = abs(matrix - matrix.T)
    if asymmetry.max() > 1e-6:
        i, j = np.unravel_index(asymmetry.argmax(), matrix.shape)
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
