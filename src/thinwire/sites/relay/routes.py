"""Who is connected to whom, and along which links a relayed message goes."""

from collections.abc import Mapping

import networkx as nx

from thinwire.sites.messages import Announcement
from thinwire.sites.tree import is_closed, reached_from


class SiteMap:
    """What one process makes of the sites' `Announcement`s. Sites that have the same ones draw the same routes."""

    def __init__(self, process: str, announcements: Mapping[str, Announcement]) -> None:
        self._process = process
        self.reached = reached_from([process], announcements)
        """The announcements of all sites that we are connected to, with our own."""
        self.are_settled = is_closed(self.reached)
        """Whether both ends name every link. Until they do, news of a change is still under way."""
        self.links = {each.process: each.neighbours for each in self.reached}
        self.senders = {each.sender: each.process for each in self.reached}
        self._children: dict[int, list[str]] = {}

    def children(self, sender: int) -> list[str] | None:
        """Return the processes to which we push a sender's messages, or None if we know no tree for it.

        The tree takes each message to each site by a shortest way.
        """
        if not self.are_settled or sender not in self.senders:
            return None
        if sender not in self._children:
            tree = nx.bfs_successors(nx.from_dict_of_lists(self.links), self.senders[sender], sort_neighbors=sorted)
            self._children[sender] = dict(tree).get(self._process, [])
        return self._children[sender]
