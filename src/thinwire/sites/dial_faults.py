"""Why a dial failed, in words that name the remedy. Each has an `{address}` to fill in."""

import asyncio
import ssl

from thinwire.sites.keys import TLS_NAME, Certificate
from thinwire.sites.proxy import Proxy, ProxyError
from thinwire.sites.roster import host_and_port

BROKE = "the connection broke"
NOBODY_LISTENS = "nobody is listening at {address}"
NOBODY_BEHIND = (
    "nobody is listening behind {address}: it took the connection and hung up before TLS began, as a tunnel or a "
    "forwarded port does while its site is down"
)
NOT_ACCEPTED = "we do not accept the certificate shown at {address}, as it is not the one that our sites file names"
OURS_REFUSED = (
    "{address} refused our certificate: it hung up once it had seen it. Its sites file must name this site as a "
    "neighbour, with this certificate"
)
NOT_A_NEIGHBOUR = "this certificate is no neighbour's"
"""What a listener tells a caller that has passed TLS with a certificate that is not exactly a pinned one."""

SIGNS = {
    "Connection refused": NOBODY_LISTENS,
    "Connection timed out": "nobody answered at {address}",
    "certificate has expired": "the certificate shown at {address} has expired",
    "CERTIFICATE_VERIFY_FAILED": NOT_ACCEPTED,
    NOT_A_NEIGHBOUR: OURS_REFUSED,
    "Socket closed": OURS_REFUSED,
    "Connection reset": OURS_REFUSED,
    "Broken pipe": OURS_REFUSED,
    "WRONG_VERSION_NUMBER": "what listens at {address} is no thinwire site",
    "Network is unreachable": "no route leads to {address}",
    "No route to host": "no route leads to {address}",
    "errors resolving": "the host name of {address} is unknown",
}
"""What gRPC's message holds, and what that means. A refusal is only a suspicion, until `other_cause` finds none."""

UNREACHED = ("nobody is listening at", "nobody answered", "the host name of", "no route leads to")
"""How the causes begin that a proxy may have to do with."""


def is_unreached(cause: str) -> bool:
    return cause.startswith(UNREACHED)


def explain(details: str, address: str) -> str:
    """Put gRPC's account of a failed dial into our words."""
    for sign, words in SIGNS.items():
        if sign in details:
            return words.format(address=address)
    return f"{address} cannot be reached: {details.rpartition(': ')[2]}"


async def other_cause(address: str, pinned: Certificate, proxy: Proxy | None) -> str:
    """Look at who is at an address after a failed dial. Returns "" if it is the neighbour, and else what is wrong.

    gRPC gives one error for a site that refuses our certificate and for a tunnel with nobody behind it. Only a site
    shows a certificate of its own. This handshake reads that, trusts nothing, and sends nothing of ours.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    try:
        if proxy:
            writer = await proxy.tunnel_to(address)
        else:
            _, writer = await asyncio.open_connection(*host_and_port(address))
        await writer.start_tls(context, server_hostname=TLS_NAME)
    except ProxyError as error:
        return str(error)
    except ConnectionRefusedError:
        return NOBODY_LISTENS.format(address=address)
    except OSError:
        return NOBODY_BEHIND.format(address=address)
    shown = writer.get_extra_info("ssl_object").getpeercert(binary_form=True)
    writer.transport.abort()
    return "" if shown == pinned.der else NOT_ACCEPTED.format(address=address)
