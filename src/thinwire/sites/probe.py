"""Trying a site's links without training. A neighbour that is training answers too, and is not disturbed."""

import logging
from typing import Any

from thinwire.errors import InputError
from thinwire.sites.connections import Tried
from thinwire.sites.messages import Hello
from thinwire.sites.site import Site, start_dispatcher

log = logging.getLogger("thinwire")

SECONDS = 10.0
NOT_CALLED = "it has no address, and did not call. Try this from there, or at both sites at once"


def try_links(site: Site, settings: dict[str, Any]) -> dict[str, str]:
    """Say why each neighbour cannot be trained with, or "" if it can. One that is not ready gets `SECONDS`."""
    hello = Hello(settings=settings, patience=SECONDS / 2, is_probe=True)
    try:
        endpoint = start_dispatcher(site, hello).endpoint
    except InputError as error:  # the site may be running, and so have the port
        log.warning("%s", error)
        endpoint = start_dispatcher(site, hello, listens=False).endpoint
    faults = dict.fromkeys(endpoint.neighbours, NOT_CALLED)
    until = endpoint.now() + SECONDS
    try:
        while any(faults.values()) and (seconds_left := until - endpoint.now()) > 0:
            event = endpoint.poll(seconds_left)
            if isinstance(event, Tried) and faults.get(event.neighbour):  # one that has answered may leave
                faults[event.neighbour] = event.cause
    finally:
        endpoint.close("")
    return faults
