"""Trying a site's links without training. A neighbour that is training answers too, and is not disturbed."""

import logging
from typing import Any

from thinwire.errors import InputError
from thinwire.sites.life import Tried
from thinwire.sites.messages import Hello
from thinwire.sites.site import Site, start_peers

log = logging.getLogger("thinwire")

SECONDS = 10.0
NOT_CALLED = "it has no address, and did not call. Try this from there, or at both sites at once"


def try_links(site: Site, settings: dict[str, Any]) -> dict[str, str]:
    """Why each neighbour cannot be trained with, or "" if it can. One that is not ready gets `SECONDS`."""
    hello = Hello(settings=settings, patience=SECONDS / 2, is_probe=True)
    try:
        lines = start_peers(site, hello).lines
    except InputError as error:  # the site may be running, and so have the port
        log.warning("%s", error)
        lines = start_peers(site, hello, listens=False).lines
    faults = dict.fromkeys(lines.neighbours, NOT_CALLED)
    until = lines.now() + SECONDS
    try:
        while any(faults.values()) and (seconds_left := until - lines.now()) > 0:
            event = lines.poll(seconds_left)
            if isinstance(event, Tried) and faults.get(event.neighbour):  # one that has answered may leave
                faults[event.neighbour] = event.cause
    finally:
        lines.close("")
    return faults
