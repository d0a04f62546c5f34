"""Graphs from files, and which agent each of their nodes is."""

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

_NODES_LISTED = 8


def read_graph(path: Path, agents: int, names: Sequence[str] | None = None) -> nx.Graph:
    """The file's graph over the agents' numbers. `names` are the agents' own, and empty if they can have none."""
    text, suffixes = read_text(path), path.name.lower().split(".")[1:]
    if {"gml", "graphml", "xml"} & set(suffixes):
        graph = _parse_markup(text, path)
    else:
        graph = parse_edge_list(text, path, agents)
    _check_weights(graph, path)
    agent_of = _agent_numbers(graph, path, agents, names)
    numbered = nx.empty_graph(agents)
    numbered.add_edges_from((agent_of[one], agent_of[other]) for one, other in graph.edges())
    return numbered


def _parse_markup(text: str, path: Path) -> nx.Graph:
    """GML or GraphML. Nodes go by their labels or names if all have their own, or else by their ids."""
    try:
        graph = nx.parse_graphml(text) if text.lstrip().startswith("<") else nx.parse_gml(text, label=None)
    except (nx.NetworkXError, ParseError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not valid GML or GraphML: {error}. Correct it, or save an edge list") from error
    if graph.is_directed() and (one_way := [link for link in graph.edges() if not graph.has_edge(*link[::-1])]):
        raise InputError(
            f"{path}: the graph is directed, and nothing leads back from {one_way[0][1]!r} to {one_way[0][0]!r}. "
            "Links carry messages both ways, so save it as undirected"
        )
    for labels in (
        nx.get_node_attributes(graph, "label"),
        nx.get_node_attributes(graph, "name"),
        {n: n for n in graph},
    ):
        nodes = {node: as_node(str(label).strip()) for node, label in labels.items()}
        if len(set(nodes.values())) == len(graph):
            return nx.relabel_nodes(graph, nodes)
    raise InputError(f"{path}: two nodes have the same number for an id. Rename one")


def _check_weights(graph: nx.Graph, path: Path) -> None:
    """A file's weights may be lengths, speeds or counts, so they are no mixing weights. But 0 may mean no link."""
    weights = set()
    for one, other, link in graph.edges(data=True):
        weight = link.get("weight", 1)
        if isinstance(weight, int | float) and not weight > 0 and one != other:
            raise InputError(
                f"{_where(path, link)}: the link from {one!r} to {other!r} has the weight {weight:g}, which may mean "
                "that there is none. Remove the link, or give it a positive weight"
            )
        weights.add(str(weight))
    if weights - {"1", "1.0"}:
        log.warning(
            f"{path}: the links' weights are not used. To set the mixing weights, give a matrix as the topology"
        )


def _agent_numbers(graph: nx.Graph, path: Path, agents: int, names: Sequence[str] | None) -> dict[Node, int]:
    own = [as_node(name) for name in names or ()]
    numbers = all(isinstance(node, int) for node in graph)
    if numbers and all(0 <= node < agents for node in graph):
        if own != sorted(graph) == sorted(own, key=_in_natural_order):
            log.warning(f"{path}: the nodes are taken as agents' numbers, not as the sites that have those names")
        return {node: node for node in graph}
    if own and {_key(node) for node in graph} == set(map(_key, own)) and len(graph) == agents:
        agent_of = {_key(name): agent for agent, name in enumerate(own)}
        return {node: agent_of[_key(node)] for node in graph}
    nodes = sorted(graph, key=_in_natural_order)
    if len(nodes) != agents and (numbers or names is None):
        raise _miscounted(graph, path, nodes, agents)
    if names is not None and nodes != list(range(1, agents + 1)):
        raise _unmatched(graph, path, names)
    log.warning(f"{path}: agents 0 to {agents - 1} are the nodes {_listed(nodes)}, in that order")
    return {node: agent for agent, node in enumerate(nodes)}


def _unmatched(graph: nx.Graph, path: Path, names: Sequence[str]) -> InputError:
    if not names:
        return InputError(f"{path} names its nodes, but the agents do not hold one named site each. Number them from 0")
    keys = {_key(as_node(name)) for name in names}
    for node, facts in graph.nodes(data=True):
        if _key(node) not in keys:
            return InputError(f"{_where(path, facts)}: {unknown('site', str(node), names)}")
    return InputError(f"{path} has the nodes {_listed(list(graph))}. Link all of these: {_listed(names)}")


def _miscounted(graph: nx.Graph, path: Path, nodes: list[Node], agents: int) -> InputError:
    count = f"The file has {len(nodes):,} nodes ({_listed(nodes)}) for {agents:,} agents. Correct either"
    if all(isinstance(node, int) for node in nodes):
        first = 1 if nodes[0] == 1 else 0
        for node, facts in graph.nodes(data=True):
            if not first <= node < first + agents:
                expected = f"expected two agent numbers from {first} to {first + agents - 1}"
                return InputError(f"{_where(path, facts)}: {expected}, not {node}. {count}")
    return InputError(f"{path}: every agent must be one node. {count}")


def _key(node: Node) -> str:
    return str(node).casefold()


def _in_natural_order(node: Node) -> tuple[bool, list[str | int]]:
    """Numbers first, and n2 before n10."""
    if isinstance(node, int):
        return False, [node]
    return True, [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", node.casefold())]


def _listed(nodes: Sequence[Node]) -> str:
    shown = list(map(repr, nodes))
    return ", ".join(shown if len(shown) <= _NODES_LISTED else [*shown[: _NODES_LISTED - 1], "...", shown[-1]])


def _where(path: Path, facts: dict[str, object]) -> str:
    return f"{path}, line {facts['line']}" if "line" in facts else str(path)
