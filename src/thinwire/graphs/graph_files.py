"""Reading a graph from a file, and telling which agent each of its nodes is. `docs/graphs.md` has the rules."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import ParseError

import networkx as nx

from thinwire.data import read_text
from thinwire.errors import InputError, unknown
from thinwire.graphs.edge_lists import Node, as_node, parse_edge_list

log = logging.getLogger("thinwire")

_MARKUP_SUFFIXES = {"gml", "graphml", "xml"}
_NODES_LISTED = 8  # in a message


def read_graph(path: Path, agents: int, names: Sequence[str] | None = None) -> nx.Graph:
    """Return the file's graph, with the agents' numbers for nodes.

    `names` are the agents' own names, in order. With None, named nodes become agents in sorted order. An empty
    sequence says that the agents can have no names, so that a file which names its nodes is refused.
    """
    text = read_text(path)
    suffixes = path.name.lower().split(".")[1:]  # all of them, as in links.gml.gz
    if _MARKUP_SUFFIXES.intersection(suffixes):
        graph = _parse_markup(text, path)
    else:
        graph = parse_edge_list(text, path, agents)
    _check_weights(graph, path)
    agent_of = _agent_numbers(graph, path, agents, names)
    numbered = nx.empty_graph(agents)
    numbered.add_edges_from((agent_of[one], agent_of[other]) for one, other in graph.edges())
    return numbered


def _parse_markup(text: str, path: Path) -> nx.Graph:
    """Parse GML or GraphML. Nodes go by their labels or names if each has its own, or else by their ids."""
    try:
        graph = nx.parse_graphml(text) if text.lstrip().startswith("<") else nx.parse_gml(text, label=None)
    except (nx.NetworkXError, ParseError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not valid GML or GraphML: {error}. Correct it, or save an edge list") from error
    if graph.is_directed():
        _require_both_ways(graph, path)
    ids = {node: node for node in graph}
    for labels in (nx.get_node_attributes(graph, "label"), nx.get_node_attributes(graph, "name"), ids):
        renamed = {node: as_node(str(label).strip()) for node, label in labels.items()}
        if len(set(renamed.values())) == len(graph):
            return nx.relabel_nodes(graph, renamed)
    raise InputError(f"{path}: two nodes have the same number for an id. Rename one")


def _require_both_ways(graph: nx.DiGraph, path: Path) -> None:
    for source, target in graph.edges():
        if not graph.has_edge(target, source):
            raise InputError(
                f"{path}: the graph is directed, and nothing leads back from {target!r} to {source!r}. "
                "Links carry messages both ways, so save it as undirected"
            )


def _check_weights(graph: nx.Graph, path: Path) -> None:
    """Warn that the file's weights are not used, and refuse any that is not positive.

    They may be lengths, speeds or counts, so they are no mixing weights. But 0 may mean that there is no link.
    """
    has_weights = False
    for one, other, attributes in graph.edges(data=True):
        weight = attributes.get("weight", 1)
        if isinstance(weight, int | float) and not weight > 0 and one != other:
            raise InputError(
                f"{_where(path, attributes)}: the link from {one!r} to {other!r} has the weight {weight:g}, which may "
                "mean that there is none. Remove the link, or give it a positive weight"
            )
        if str(weight) not in ("1", "1.0"):
            has_weights = True
    if has_weights:
        log.warning(
            f"{path}: the links' weights are not used. To set the mixing weights, give a matrix as the topology"
        )


def _agent_numbers(graph: nx.Graph, path: Path, agents: int, names: Sequence[str] | None) -> dict[Node, int]:
    """Return the agent that each node stands for, by the first of three rules that fits."""
    name_nodes = [as_node(name) for name in names or ()]
    are_numbers = all(isinstance(node, int) for node in graph)

    # The nodes are the agents' numbers.
    if are_numbers and all(0 <= node < agents for node in graph):
        numbers = sorted(graph)
        names_are_those_numbers = sorted(name_nodes, key=_in_natural_order) == numbers
        if names_are_those_numbers and name_nodes != numbers:
            log.warning(f"{path}: the nodes are taken as agents' numbers, not as the sites that have those names")
        return {node: node for node in graph}

    # The nodes are the agents' names.
    agent_of_name = {_caseless(name): agent for agent, name in enumerate(name_nodes)}
    if name_nodes and len(graph) == agents and set(map(_caseless, graph)) == agent_of_name.keys():
        return {node: agent_of_name[_caseless(node)] for node in graph}

    # The nodes are taken in sorted order. Where names were given, that is safe only for the numbers from 1.
    nodes = sorted(graph, key=_in_natural_order)
    if len(nodes) != agents and (are_numbers or names is None):
        raise _wrong_count(graph, path, nodes, agents)
    if names is not None and nodes != list(range(1, agents + 1)):
        raise _wrong_names(graph, path, names)
    log.warning(f"{path}: agents 0 to {agents - 1} are the nodes {_listed(nodes)}, in that order")
    return {node: agent for agent, node in enumerate(nodes)}


def _wrong_names(graph: nx.Graph, path: Path, names: Sequence[str]) -> InputError:
    """Return the error for nodes that are not the agents' names. It points at the first unknown one."""
    if not names:
        return InputError(f"{path} names its nodes, but the agents do not hold one named site each. Number them from 0")
    known = {_caseless(as_node(name)) for name in names}
    for node, attributes in graph.nodes(data=True):
        if _caseless(node) not in known:
            return InputError(f"{_where(path, attributes)}: {unknown('site', str(node), names)}")
    return InputError(f"{path} has the nodes {_listed(list(graph))}. Link all of these: {_listed(names)}")


def _wrong_count(graph: nx.Graph, path: Path, nodes: list[Node], agents: int) -> InputError:
    """Return the error for more or fewer nodes than agents. It points at the first number that is out of range."""
    counts = f"The file has {len(nodes):,} nodes ({_listed(nodes)}) for {agents:,} agents. Correct either"
    if all(isinstance(node, int) for node in nodes):
        first = 1 if nodes[0] == 1 else 0
        for node, attributes in graph.nodes(data=True):
            if not first <= node < first + agents:
                expected = f"expected two agent numbers from {first} to {first + agents - 1}"
                return InputError(f"{_where(path, attributes)}: {expected}, not {node}. {counts}")
    return InputError(f"{path}: every agent must be one node. {counts}")


def _caseless(node: Node) -> str:
    return str(node).casefold()


def _in_natural_order(node: Node) -> tuple[bool, list[str | int]]:
    """Return a key that sorts numbers before names, and n2 before n10."""
    if isinstance(node, int):
        return False, [node]
    pieces = re.split(r"(\d+)", node.casefold())
    return True, [int(piece) if piece.isdecimal() else piece for piece in pieces]


def _listed(nodes: Sequence[Node]) -> str:
    shown = list(map(repr, nodes))
    if len(shown) > _NODES_LISTED:
        shown = [*shown[: _NODES_LISTED - 1], "...", shown[-1]]
    return ", ".join(shown)


def _where(path: Path, attributes: dict[str, object]) -> str:
    """Name the file, and the line of a node or a link if that is known."""
    return f"{path}, line {attributes['line']}" if "line" in attributes else str(path)
