"""Which proxy HTTPS_PROXY and NO_PROXY name for a server, by the rules of Go's clients.

Python's own rules differ: they know no address ranges, and prefer the lower-case variables.
"""

import os
from contextlib import suppress
from ipaddress import ip_network

from kubegate.wire.address import HostPort


def proxy_from_environment(server: HostPort) -> str | None:
    """The URL of the proxy that kubectl would use for a cluster with no `proxy-url`."""
    url = _variable("HTTPS_PROXY")
    is_local = server.ip.is_loopback if server.ip else server.host == "localhost"
    exceptions = (entry.strip().lower() for entry in _variable("NO_PROXY").split(","))
    if not url or is_local or any(_matches(entry, server) for entry in exceptions if entry):
        return None
    return url if "://" in url else f"http://{url}"


def _variable(name: str) -> str:
    return os.environ.get(name) or os.environ.get(name.lower()) or ""


def _matches(entry: str, server: HostPort) -> bool:
    if entry == "*":
        return True
    with suppress(ValueError):
        if "/" in entry:
            return server.ip is not None and server.ip in ip_network(entry, strict=False)
        exception = HostPort.parse(entry[1:] if entry.startswith("*.") else entry, server.port)
        if exception.port != server.port:
            return False
        if exception.ip or server.ip:
            return exception.ip == server.ip
        host = server.host.lower()
        return host == exception.host or host.endswith("." + exception.host.removeprefix("."))
    return False
