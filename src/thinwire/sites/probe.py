"""Trying a site's links without training. A neighbour that is training answers too, and is not disturbed."""

import logging
from typing import Any

from thinwire.errors import InputError
from thinwire.sites.messages import Hello
from thinwire.sites.site import Site, start_peers

log = logging.getLogger("thinwire")

SECONDS = 10.0
NOT_CALLED = "it has no address, and did not call. Try this from there, or at both sites at once"


def try_links(site: Site, settings: dict[str, Any]) -> dict[str, str]:
    """Why each neighbour cannot be trained with, or "" if it can. One that is not ready gets `SECONDS`."""
    hello = Hello(settings=settings, patience=SECONDS / 2, is_probe=True)
    try:
        peers = start_peers(site, hello)
    except InputError as error:
        log.warning("%s", error)
        peers = start_peers(site, hello, listens=False)
    names, faults, until = list(peers.lines.neighbours), dict[str, str](), peers.now() + SECONDS

    def note(name: str, _: object) -> None:
        if faults.get(name) != "":  # a neighbour that has answered may leave
            faults[name] = peers.faults[name]

    peers.on_fault = note
    try:
        while peers.now() < until and any(faults.get(name) != "" for name in names):
            peers.listen()
    finally:
        peers.lines.close("")
    return {name: faults.get(name, NOT_CALLED) for name in names}
