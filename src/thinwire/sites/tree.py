"""The tree along which sites add things up, for a mean or a pool. No site is in charge of it.

Each site that waits tells all others, in a note, who its neighbours are. Once those lists *close up*, so that both ends
name every connection, all sites have the same notes, and work out the same tree from them.
"""

import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

import networkx as nx

from thinwire.sites.messages import Presence

P = TypeVar("P", bound=Presence)


def reached_from(processes: Collection[str], notes: Mapping[str, P]) -> list[P]:
    """Return the notes of those that are connected to these processes. Others may be from sites that have gone."""
    found: dict[str, P] = {}
    unvisited = list(processes)
    while unvisited:
        process = unvisited.pop()
        if process not in found and process in notes:
            found[process] = notes[process]
            unvisited += notes[process].neighbours
    return [found[process] for process in sorted(found)]


def is_closed(notes: Sequence[Presence]) -> bool:
    lists = {note.process: note.neighbours for note in notes}
    return all(one in lists.get(other, ()) for one, others in lists.items() for other in others)


class Tree:
    """Spans the sites whose notes have closed up."""

    def __init__(self, notes: Sequence[Presence]) -> None:
        self.number = zlib.crc32(b"".join(note.encode() for note in notes)) % 2**31
        """Changes whenever a site comes or goes, so that sums along an earlier tree can be told apart."""
        graph = nx.from_dict_of_lists({note.process: note.neighbours for note in notes})
        self.parents: dict[str, str] = dict(nx.bfs_predecessors(graph, notes[0].process, sort_neighbors=sorted))
        """Each process's parent. The root has none."""

    def children_of(self, process: str) -> list[str]:
        return sorted(child for child, parent in self.parents.items() if parent == process)
