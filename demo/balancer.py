"""A stand-in for a cloud load balancer: round robin, PROXY protocol v2 and a /readyz probe."""

from __future__ import annotations

import ipaddress
import socket
import struct
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Self

from demo.client import dial
from demo.serving import Server, in_thread, pump
from kubegate.wire.address import HostPort

PROBE_INTERVAL_SECONDS = 0.25
# Long enough that a busy machine does not take a healthy backend out.
PROBE_TIMEOUT_SECONDS = 5.0
SIGNATURE = b"\r\n\r\n\x00\r\nQUIT\n"


@dataclass
class Backend:
    """A server behind the balancer. Without a `probe` address, an open port counts as healthy."""

    address: HostPort
    probe: HostPort | None = None
    healthy: bool = False


def proxy_header(source: HostPort, destination: HostPort) -> bytes:
    """A version 2 header. If either end is IPv6, the other is mapped into it."""
    ends = [ipaddress.ip_address(end.host).packed for end in (source, destination)]
    ipv6 = max(map(len, ends)) == 16
    if ipv6:
        ends = [end if len(end) == 16 else bytes(10) + b"\xff\xff" + end for end in ends]
    body = b"".join(ends) + struct.pack("!HH", source.port, destination.port)
    return SIGNATURE + struct.pack("!BBH", 0x21, 0x21 if ipv6 else 0x11, len(body)) + body


class Balancer(Server):
    """The balancer. It dials from its own address, and while frozen forwards nothing."""

    def __init__(self, address: HostPort, *, proxy_protocol: bool = True) -> None:
        super().__init__(address, partial(self._carry, None))
        self.backends: list[Backend] = []
        self._proxy_protocol = proxy_protocol
        self._per_source: dict[str, Server] = {}
        self._turn = count()
        self._stopped = threading.Event()
        self._stopped.set()

    def add(self, backend: Backend) -> None:
        self.backends.append(backend)
        if not self._stopped.is_set():
            in_thread(self._keep_probing, backend, self._stopped)

    def address_for(self, source: str) -> HostPort:
        """A port whose clients are announced as coming from `source`.

        On one machine every client is on loopback, which a gate takes for its own host. This is
        how one gets to be an outsider. The address only ever appears in a PROXY header.
        """
        if source not in self._per_source:
            server = Server(HostPort(self.address.host, 0), partial(self._carry, source))
            self._per_source[source] = server.start()
        return self._per_source[source].address

    def start(self) -> Self:
        self._stopped = threading.Event()
        for backend in self.backends:
            in_thread(self._keep_probing, backend, self._stopped)
        for server in self._per_source.values():
            server.start()
        return super().start()

    def stop(self) -> None:
        self._stopped.set()
        for server in self._per_source.values():
            server.stop()
        super().stop()

    def _keep_probing(self, backend: Backend, stopped: threading.Event) -> None:
        while not stopped.is_set():
            backend.healthy = self._probe(backend)
            stopped.wait(PROBE_INTERVAL_SECONDS)

    def _probe(self, backend: Backend) -> bool:
        target = backend.probe or backend.address
        with suppress(OSError), dial(target, PROBE_TIMEOUT_SECONDS, self.address.host) as sock:
            if not backend.probe:
                return True
            sock.sendall(b"GET /readyz HTTP/1.0\r\n\r\n")
            with sock.makefile("rb") as reply:
                return reply.readline(128).split()[1:2] == [b"200"]
        return False

    def _carry(self, source: str | None, client: socket.socket) -> None:
        self.wait_awake()
        host, port = client.getpeername()[:2]
        with self._dial_backend() as server:
            server.settimeout(None)
            if self._proxy_protocol:
                server.sendall(proxy_header(HostPort(source or host, port), self.address))
            replies = in_thread(pump, server, client, self.wait_awake)
            pump(client, server, self.wait_awake)
            replies.join()

    def _dial_backend(self) -> socket.socket:
        # With no healthy backend it tries them all, as an AWS Network Load Balancer does.
        choices = [backend for backend in self.backends if backend.healthy] or list(self.backends)
        first = next(self._turn) % len(choices)
        for backend in choices[first:] + choices[:first]:
            with suppress(OSError):
                return dial(backend.address, PROBE_TIMEOUT_SECONDS, self.address.host)
        raise ConnectionError("no backend takes connections")
