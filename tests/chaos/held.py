"""Connections that stay open across a round, to see whether it cuts them."""

import secrets
import socket
from contextlib import ExitStack, suppress
from functools import partial
from http.client import HTTPException

from demo.client import DOOR_NAME, Client, dial, dial_door, dial_egress
from kubegate.wire.address import HostPort
from tests.chaos.traffic import DOCUMENT, ECHO_PORT, LENGTH_BYTES
from tests.lab.control_plane import EGRESS_SOCKET

# The proxies and the balancer spread their clients, so this many reach every control plane.
WATCHES_PER_PATH = 6
TIMEOUT_SECONDS = 60
# A stream for the echo target begins with its length. All but the last byte is sent at the start.
_STREAM = (LENGTH_BYTES + 1).to_bytes(LENGTH_BYTES)
_CONFIG_MAPS = DOCUMENT.rpartition("/")[0]


class HeldConnections:
    """Watches through each proxy and through the door, and a stream through each tunnel."""

    def __init__(self, lab):
        self._lab, self._name = lab, f"held-{secrets.token_hex(4)}"
        self._checks = []

    def __enter__(self):
        cluster = self._lab.cluster
        context = cluster.client_context()
        balancer = HostPort(cluster.host("lb").ip, 6443)
        door = partial(dial_door, balancer, context, self._lab.keyring.ticket, TIMEOUT_SECONDS)
        proxy = partial(dial, HostPort("127.0.0.1", 7443), TIMEOUT_SECONDS)
        paths = [("ticket", "client", door, DOOR_NAME)]
        paths += [(f"proxy {name}", name, proxy, "kubernetes") for name in cluster.worker_names]
        watch = f"{_CONFIG_MAPS}?watch=1&resourceVersion=0&fieldSelector=metadata.name={self._name}"
        with ExitStack() as stack:
            for name, on, connect, server_name in paths * WATCHES_PER_PATH:
                client = stack.enter_context(Client(connect, context, server_name))
                with cluster.host(on).network():
                    events = stack.enter_context(client.open("GET", watch))
                self._checks.append((name, partial(delivers_event, events)))
            for cp in cluster.cp_names:
                for worker in cluster.worker_names:
                    target = HostPort(cluster.host(worker).ip, ECHO_PORT)
                    sock = dial_egress(
                        cluster.host(cp).path(EGRESS_SOCKET), target, TIMEOUT_SECONDS
                    )
                    stack.enter_context(sock).sendall(_STREAM)
                    self._checks.append((f"tunnel {cp}>{worker}", partial(echoes_stream, sock)))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def cut(self):
        """The path of each connection that no longer carries anything. Ask only once."""
        self._lab.cluster.api(_CONFIG_MAPS, {"metadata": {"name": self._name}})
        found = [name for name, check in self._checks if not check()]
        self._lab.cluster.api(f"{_CONFIG_MAPS}/{self._name}", method="DELETE")
        return found


def delivers_event(events):
    with suppress(OSError, HTTPException):
        return b'"ADDED"' in events.readline()
    return False


def echoes_stream(sock):
    """Whether the stream is still open after its first echo, and carries its last byte."""
    with suppress(OSError):
        if sock.recv(len(_STREAM), socket.MSG_WAITALL) == _STREAM:
            sock.sendall(b"!")
            return sock.recv(1) == b"!"
    return False
