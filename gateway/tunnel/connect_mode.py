"""The HTTPConnect egress mode: one connection for each dial, opened by a CONNECT request."""

import select
import socket
from collections.abc import Callable
from time import monotonic
from typing import Any

import gevent

from gateway.tunnel.dialer import Dialer
from gateway.tunnel.failures import DialError
from kubegate.wire import http_connect
from kubegate.wire.ends import Bytes
from kubegate.wire.http_connect import Head
from kubegate.wire.socket_end import SocketEnd
from kubegate.wire.sockets import Socket, has_event
from kubegate.wire.traffic import Traffic

MODE = "httpconnect"
# After the API server has closed a connection, the target has this long to take what is left.
TARGET_LINGER_SECONDS = 5.0


class ConnectServer:
    """Dials the target of each CONNECT request, and joins the connection to that stream."""

    def __init__(self, dialer: Dialer, traffic: Traffic) -> None:
        self._dialer, self._traffic = dialer, traffic
        self._dialling: dict[int, Any] = {}  # Greenlets, by their client's descriptor.
        self._clients: set[ApiServerEnd] = set()

    def serve(self, sock: Socket, head: Head, early: bytes) -> None:
        if head.method != "CONNECT":
            sock.sendall(
                http_connect.reply(405, "kubegate: the tunnel takes only CONNECT and gRPC")
            )
            return
        self._dialling[sock.fileno()] = gevent.getcurrent()
        try:
            stream = self._dialer.dial(head.target, MODE)
        except DialError as error:
            sock.sendall(http_connect.reply(error.status, str(error)))
            return
        finally:
            del self._dialling[sock.fileno()]
        client = ApiServerEnd(sock, early, self._clients.discard)
        self._clients.add(client)
        client.confirm()
        self._traffic.carry(client, stream)

    def sweep(self) -> None:
        """End the dials and streams whose client has closed, which POLLHUP tells from an EOF."""
        for descriptor, job in self._dialling.items():
            if has_event(descriptor, select.POLLHUP):
                job.kill(block=False)
        for client in [each for each in self._clients if has_event(each.fileno(), select.POLLHUP)]:
            client.note_hung_up(monotonic())


class ApiServerEnd(SocketEnd):
    """The API server's socket. It holds the target's first bytes until the API server has sent any.

    The API server fails a dial if it reads anything along with the reply to its CONNECT.
    """

    __slots__ = ("_held", "_holding", "_on_release", "_progress")

    def __init__(
        self, sock: Socket, early: bytes, on_release: Callable[["ApiServerEnd"], None]
    ) -> None:
        super().__init__(sock, early)
        self._on_release = on_release
        self._holding = True
        self._held: Bytes = b""
        self._progress = (-1, 0.0)  # How much had been read, and since when.

    def fileno(self) -> int:
        return self._fd

    def confirm(self) -> None:
        """Send the reply to the CONNECT, which alone is not held back."""
        super().write(http_connect.ESTABLISHED)

    def write(self, data: Bytes) -> None:
        if self._holding:
            self._held = data
            self.peer.pause()
        else:
            super().write(data)

    def refuse_input(self) -> None:
        """Make the API server's further writes fail, which it answers by dialling again."""
        self._sock.shutdown(socket.SHUT_RD)

    def note_hung_up(self, now: float) -> None:
        """Abort once the target has taken nothing for TARGET_LINGER_SECONDS."""
        received, since = self._progress
        if self.received > received:
            self._progress = (self.received, now)
        elif now - since >= TARGET_LINGER_SECONDS:
            self.abort("the API server closed the connection")

    def _deliver(self, data: bytes) -> None:
        super()._deliver(data)
        if self._holding:
            self._stop_holding()

    def _on_eof(self) -> None:
        self._stop_holding()
        if not self.closed:
            super()._on_eof()

    def _stop_holding(self) -> None:
        held, self._held, self._holding = self._held, b"", False
        if held and not self.closed:
            self.write(held)
            if not self._backlog:
                self.peer.resume()

    def _release(self, cause: str | None) -> None:
        super()._release(cause)
        self._on_release(self)
