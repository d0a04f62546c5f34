"""The sites file: who the sites are, where they listen, and which are neighbours."""

import os
import re
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import networkx as nx
from pydantic import Field, field_validator

from thinwire.documents import naming, read_document, tables
from thinwire.errors import InputError, unknown
from thinwire.graphs.graph import Graph
from thinwire.settings import Settings
from thinwire.sites.keys import Certificate, require_name

FORMAT = 1
MOST_SITES = 1000
ADDRESS = re.compile(r"(\[[0-9a-f:.]+\]|[a-z0-9_.-]+):(\d{1,5})", re.IGNORECASE | re.ASCII)


class _Table(Settings):
    name: str
    certificate: str = Field(min_length=1)
    address: str | None = None
    neighbours: tuple[str, ...] = ()

    @field_validator("name")
    @classmethod
    def _plain_name(cls, name: str) -> str:
        return require_name(name)

    @field_validator("address")
    @classmethod
    def _host_and_port(cls, address: str | None) -> str | None:
        return address if address is None else require_address(address)


@dataclass(frozen=True)
class Neighbour:
    certificate: Certificate
    address: str | None


class Roster:
    """Reads a sites file: the sites, their addresses, and the graph.

    Certificates are read only when asked for, so a site needs none but its own and its neighbours'.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        document = read_document(path)
        with naming(path):
            self._sites = _read_sites(document)
            self.names = list(self._sites)
            """In the order of the agents."""
            self._links = self._read_links()

    @property
    def linked(self) -> list[str]:
        """The sites that take part. One without a link has been taken out, and only keeps its place in the file."""
        return [name for name in self.names if self._links[name]]

    @cached_property
    def graph(self) -> Graph:
        """Over the linked sites."""
        places = {name: place for place, name in enumerate(self.linked)}
        graph = Graph(nx.relabel_nodes(self._links.subgraph(places), places))
        graph.name = "sites"
        return graph

    @property
    def critical(self) -> list[str]:
        """The sites whose loss would split the graph."""
        return sorted(nx.articulation_points(self._links), key=self.names.index)

    def require_connected(self, needed: Sequence[str] = ()) -> None:
        """Refuse a file whose links do not join all linked sites, and the `needed` ones."""
        linked = self.linked or self.names
        first = linked[0]
        reached = nx.node_connected_component(self._links, first)
        if apart := [name for name in (*linked, *needed) if name not in reached]:
            raise InputError(f"{self.path}: no path of links leads from {first} to {apart[0]}. Add to `neighbours`")

    def renumbering(self, name: str, number: int) -> str:
        """Say why a site that has trained with this `number` cannot start again, if so."""
        if (now := self.names.index(name)) == number:
            return ""
        return (
            f"{self.path} makes {name} agent {now}, though it began as agent {number}, which decides its rows and "
            "draws. Add a site at the end of the file, and take one out by removing its links"
        )

    def describe_sites(self) -> dict[str, dict[str, str]]:
        """Return all that the file says of each site, so that changes can be named. A certificate may not be here."""
        described = {}
        for name in self.names:
            described[name] = {"address": self.address(name) or "", "neighbours": " ".join(self.neighbour_names(name))}
            with suppress(InputError):
                described[name]["certificate"] = self.certificate(name).fingerprint
        return described

    def neighbour_names(self, name: str) -> list[str]:
        return sorted(self._links[name], key=self.names.index)

    def neighbours(self, name: str) -> dict[str, Neighbour]:
        certificates = {site: self.certificate(site) for site in (name, *self.neighbour_names(name))}
        owners: dict[Certificate, str] = {}
        for site, certificate in certificates.items():
            if (first := owners.setdefault(certificate, site)) != site:
                raise InputError(f"{self.path}: {first} and {site} have the same certificate. Each needs its own")
        return {site: Neighbour(certificates[site], self.address(site)) for site in self.neighbour_names(name)}

    def address(self, name: str) -> str | None:
        return self._sites[name].address

    def certificate_path(self, name: str) -> Path:
        return self.path.parent / self._sites[name].certificate

    def certificate(self, name: str) -> Certificate:
        if not (path := self.certificate_path(name)).is_file():
            raise InputError(f"{self.path}: {name}'s certificate is not at {path}. Paths are relative to this file")
        return Certificate.read(path)

    def _read_links(self) -> nx.Graph:
        links = nx.empty_graph(self.names)
        for site in self._sites.values():
            with naming(f"site {site.name!r}"):
                for other in site.neighbours:
                    if other not in self._sites:
                        raise unknown("neighbour", other, self.names)
                    if other == site.name:
                        raise InputError("it names itself as a neighbour")
                    if not (site.address or self.address(other)):
                        raise InputError(f"neither it nor its neighbour {other} has an address. One must listen")
                    links.add_edge(site.name, other)
        return links


def require_address(address: str) -> str:
    match = ADDRESS.fullmatch(address.strip())
    if not match or not 0 < int(match[2]) < 2**16:
        raise InputError(f'an address is a host and a port, as in "10.0.0.1:7400" or "[::1]:7400", not {address!r}')
    return match[0]


def host_and_port(address: str) -> tuple[str, int]:
    """Split an address as the `socket` module wants it, with no brackets round an IPv6 host."""
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def in_words(error: OSError) -> str:
    """Say why an address could not be dialled or listened on."""
    return os.strerror(error.errno) if error.errno and error.errno > 0 else "its host name is unknown"


def require_reachable(address: str) -> None:
    """Refuse to listen on a host name that means loopback here, where no other machine could call.

    Many systems map their own name to 127.0.1.1. An address that plainly says loopback is taken at its word.
    """
    host, port = host_and_port(address)
    try:
        found = {str(entry[4][0]) for entry in socket.getaddrinfo(host, port)}
    except (socket.gaierror, UnicodeError):
        raise InputError(
            f"cannot listen on {address}: its host name is unknown. Give this machine's own address with --listen"
        ) from None
    is_plain = ":" in host or host in found or host.lower().rpartition(".")[2] == "localhost"
    if not is_plain and all(ip_address(each).is_loopback for each in found):
        raise InputError(
            f"cannot listen on {address}: on this machine {host} means {min(found)}, which no other machine can reach. "
            f"Give the address that the neighbours reach with --listen (listen= in Python), or 0.0.0.0:{port} for all"
        )


def _read_sites(document: dict[str, Any]) -> dict[str, _Table]:
    if strange := document.keys() - {"format", "site"}:
        raise unknown("key", min(strange), ["format", "site"])
    if document.get("format", FORMAT) not in range(1, FORMAT + 1):
        raise InputError(f"format = {document['format']!r} needs a newer thinwire. This one reads up to {FORMAT}")
    found = tables(document, "site")
    sites: dict[str, _Table] = {}
    if not 2 <= len(found) <= MOST_SITES:
        raise InputError(f"there must be 2 to {MOST_SITES:,} [[site]] tables, not {len(found):,}")
    for number, table in enumerate(found, 1):
        with naming(f"[[site]] number {number}"):
            site = _Table(**table)
            if site.name.lower() in map(str.lower, sites):
                raise InputError(f"the name {site.name!r} is taken. Give each site its own")
        sites[site.name] = site
    return sites
