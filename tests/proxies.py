"""A SOCKS5 proxy and a web proxy on loopback, which reach only the targets that they are given."""

import base64
import socket
import struct
import threading
from contextlib import suppress

from demo.serving import Server
from kubegate.wire.address import HostPort
from tests.support import read_exactly


class _Proxy(Server):
    """`routes` maps "HOST:PORT" to where that leads. `asked` lists every target."""

    def __init__(self, routes, login=None):
        super().__init__(HostPort("127.0.0.1", 0), self._serve_client)
        self.routes, self.login, self.asked = routes, login, []

    def _relay(self, client, target, granted, refused):
        self.asked.append(target)
        if target not in self.routes:
            client.sendall(refused)
            return
        with socket.create_connection(self.routes[target]) as server:
            client.sendall(granted)
            back = threading.Thread(target=_copy, args=(server, client), daemon=True)
            back.start()
            _copy(client, server)
            back.join()


def _copy(source, sink):
    with suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


class SocksProxy(_Proxy):
    def _serve_client(self, client):
        def counted():
            return read_exactly(client, read_exactly(client, 1)[0])

        assert read_exactly(client, 1) == b"\5"
        method = 2 if self.login else 0
        if method not in counted():
            client.sendall(b"\5\xff")
            return
        client.sendall(bytes([5, method]))
        if self.login:
            read_exactly(client, 1)
            known = (counted().decode(), counted().decode()) == self.login
            client.sendall(b"\1\0" if known else b"\1\1")
            if not known:
                return
        kind = read_exactly(client, 4)[3]
        host = counted().decode() if kind == 3 else socket.inet_ntoa(read_exactly(client, 4))
        (port,) = struct.unpack("!H", read_exactly(client, 2))
        self._relay(client, f"{host}:{port}", b"\5\0\0\1" + bytes(6), b"\5\4\0\1" + bytes(6))


class WebProxy(_Proxy):
    def _serve_client(self, client):
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            head += read_exactly(client, 1)
        if self.login and base64.b64encode(":".join(self.login).encode()) not in head:
            client.sendall(b"HTTP/1.1 407 Who are you\r\nContent-Length: 0\r\n\r\n")
            return
        refused = b"HTTP/1.1 403 Not allowed\r\nContent-Length: 0\r\n\r\n"
        self._relay(client, head.split()[1].decode(), b"HTTP/1.1 200 OK\r\n\r\n", refused)
