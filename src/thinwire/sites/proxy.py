"""An HTTP proxy through which a site dials. It is asked for a tunnel with `CONNECT`, and so carries only ciphertext."""

import asyncio
import base64
import os
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import quote, unquote

from thinwire.errors import InputError
from thinwire.sites.messages import printable
from thinwire.sites.roster import host_and_port, in_words, require_address

USUAL_VARIABLES = ("HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy")
ADVICE = {
    "403": "It must allow CONNECT to that host and port",
    "401": "Check the user and the password, as in --proxy USER:PASSWORD@HOST:PORT",
    "407": "Check the user and the password, as in --proxy USER:PASSWORD@HOST:PORT",
}
"""By the status of a proxy's refusal."""


class ProxyError(Exception):
    """The proxy gave no tunnel. The message says why."""


@dataclass(frozen=True)
class Proxy:
    address: str
    credentials: str = field(default="", repr=False)
    """`USER:PASSWORD`, if the proxy asks for those. No message shows them."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `HOST:PORT`, perhaps with `http://` or `USER:PASSWORD@` before it, as the usual variables have it."""
        scheme, _, rest = text.strip().rpartition("://")
        credentials, _, address = rest.removesuffix("/").rpartition("@")
        if scheme.lower() not in ("", "http"):
            raise InputError(f"the proxy must be a plain HTTP proxy, and not {scheme}. Give it as HOST:PORT")
        try:
            return cls(require_address(address), unquote(credentials))
        except InputError as error:
            raise InputError(f"the proxy: {error}") from None

    @property
    def url(self) -> str:
        """The proxy as gRPC takes it."""
        user = f"{quote(self.credentials, safe=':')}@" if self.credentials else ""
        return f"http://{user}{self.address}"

    async def tunnel_to(self, address: str) -> asyncio.StreamWriter:
        """Open a tunnel by ourselves. gRPC opens those for the links, but does not say clearly why one has failed."""
        try:
            reader, writer = await asyncio.open_connection(*host_and_port(self.address))
        except OSError as error:
            raise ProxyError(f"the proxy {self.address} cannot be reached: {in_words(error)}") from None
        try:
            writer.write(self._request(address))
            answer = await reader.readuntil(b"\r\n\r\n")
        except (OSError, EOFError, asyncio.LimitOverrunError):
            answer = b""
        except asyncio.CancelledError:
            writer.transport.abort()
            raise
        first_line = answer.partition(b"\r\n")[0].decode(errors="replace")
        version, _, status = first_line.partition(" ")
        if version.startswith("HTTP/") and status.startswith("2"):
            return writer
        writer.transport.abort()
        if not version.startswith("HTTP/"):
            raise ProxyError(f"what listens at {self.address} is no HTTP proxy")
        advice = ADVICE.get(status[:3], "The neighbour may not be running, or the proxy may not reach it")
        raise ProxyError(
            f'the proxy {self.address} gave no tunnel to {address}, saying "{printable(status)}". {advice}'
        )

    def _request(self, address: str) -> bytes:
        lines = [f"CONNECT {address} HTTP/1.1", f"Host: {address}"]
        if self.credentials:
            lines.append(f"Proxy-Authorization: Basic {base64.b64encode(self.credentials.encode()).decode()}")
        return "\r\n".join([*lines, "", ""]).encode()


def hint_at_proxy(proxy: Proxy | None) -> str:
    """Return what to add to the cause of a dial that reached nobody: the proxy, or that one seems to be needed."""
    if proxy:
        return f", by way of the proxy {proxy.address}"
    variable = next(filter(os.environ.get, USUAL_VARIABLES), None)
    if variable is None:
        return ""
    return f". {variable} is set here, but a site uses a proxy only if it is given with --proxy (proxy= in Python)"
