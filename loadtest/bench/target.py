"""The far end of every measurement, run as a process of its own: it echoes, or it pours.

A client opens with a greeting that is a real ClientHello, so that a gate relays it, and whose
random field names the service. Any other connection, such as a daemon's own /readyz probe, is
passed on to the stand-in API server.
"""

import select
import socket
import ssl
import sys
from contextlib import suppress
from enum import Enum
from functools import cache

from demo.serving import hang_up, in_thread, pump
from kubegate.wire.address import HostPort

# Where the 32 random bytes of a ClientHello lie in its record.
RANDOM = slice(11, 43)
BLOCK = bytes(1 << 20)


class Service(Enum):
    ECHO = b"kubegate bench: echo".ljust(32)
    POUR = b"kubegate bench: pour".ljust(32)


@cache
def greeting(service: Service) -> bytes:
    """The target answers it with one byte, and then echoes or pours."""
    outgoing = ssl.MemoryBIO()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls = context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname="kubernetes")
    with suppress(ssl.SSLWantReadError):
        tls.do_handshake()
    hello = bytearray(outgoing.read())
    hello[RANDOM] = service.value
    return bytes(hello)


class Target:
    def __init__(self, address: HostPort, api_server: HostPort) -> None:
        self._api_server = api_server
        self._listener = socket.create_server(address, backlog=socket.SOMAXCONN)
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._poller = select.epoll()
        self._poller.register(self._listener, select.EPOLLIN)
        self._sockets: dict[int, socket.socket] = {}
        self._greetings: dict[int, bytes] = {}

    def serve(self) -> None:
        sockets, greetings = self._sockets, self._greetings
        while True:
            for descriptor, _ in self._poller.poll():
                sock = sockets.get(descriptor)
                if sock is None:
                    self._accept()
                    continue
                try:
                    data = sock.recv(65536)
                    if not data:
                        self._release(descriptor).close()
                    elif descriptor in greetings:
                        self._greet(descriptor, greetings[descriptor] + data)
                    else:
                        sock.sendall(data)
                except OSError:
                    self._release(descriptor).close()

    def _accept(self) -> None:
        sock, _ = self._listener.accept()
        self._sockets[sock.fileno()] = sock
        self._greetings[sock.fileno()] = b""
        self._poller.register(sock, select.EPOLLIN)

    def _release(self, descriptor: int) -> socket.socket:
        self._poller.unregister(descriptor)
        self._greetings.pop(descriptor, None)
        return self._sockets.pop(descriptor)

    def _greet(self, descriptor: int, data: bytes) -> None:
        if len(data) < 5 + int.from_bytes(data[3:5]):
            self._greetings[descriptor] = data
        elif data[RANDOM] == Service.ECHO.value:
            del self._greetings[descriptor]
            self._sockets[descriptor].sendall(b"!")
        elif data[RANDOM] == Service.POUR.value:
            in_thread(_pour, self._release(descriptor))
        else:
            in_thread(self._pass_on, self._release(descriptor), data)

    def _pass_on(self, client: socket.socket, early: bytes) -> None:
        with suppress(OSError), client, socket.create_connection(self._api_server) as server:
            server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            server.sendall(early)
            replies = in_thread(pump, server, client)
            pump(client, server)
            hang_up(server)
            replies.join()


def _pour(sock: socket.socket) -> None:
    with suppress(OSError), sock:
        while True:
            sock.sendall(BLOCK)


if __name__ == "__main__":
    Target(*map(HostPort.parse, sys.argv[1:])).serve()
