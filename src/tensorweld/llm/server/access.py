"""Where the server listens, and whom it answers."""

from __future__ import annotations

import hmac
import ipaddress
import socket
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

from tensorweld.errors import ArgumentError
from tensorweld.llm.server.bodies import ApiError


class Access(NamedTuple):
    key: str | None
    local_name: str | None
    """If it listens on loopback, the name by which it was asked to."""

    def check(self, headers: Mapping[str, str]) -> None:
        # A web page can point its own name at loopback, but cannot hide that name.
        if self.local_name and not self._is_local(headers.get("host", "")):
            raise ApiError(403, "the Host header must name this machine", "invalid_host")
        scheme, _, given = headers.get("authorization", "").partition(" ")
        is_known = hmac.compare_digest(given.encode("latin-1"), (self.key or "").encode())
        if self.key and not (scheme.lower() == "bearer" and is_known):
            raise ApiError(401, "the API key is missing or wrong", "invalid_api_key")

    def _is_local(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            is_named = name in ("localhost", self.local_name)
            return "@" not in host and (is_named or ipaddress.ip_address(name).is_loopback)
        except ValueError:
            return False


def listen(host: str, port: int, key: str | None) -> tuple[socket.socket, Access]:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda x: x[0] != socket.AF_INET)
        is_local = ipaddress.ip_address(address[0]).is_loopback
        if not (is_local or key):
            raise ArgumentError(
                f"other machines could reach {host}, so it needs an API key: "
                "set TENSORWELD_API_KEY, or give --api-key"
            )
        listener = socket.create_server(address, family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        raise ArgumentError(f"cannot listen on {host!r}, port {port}: {error}") from None
    # Connections inherit it. Without it, each small event could wait for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener, Access(key, host.lower() if is_local else None)
