"""Stand-ins for the clients of the three paths: kubectl, a kubelet, and the egress selector."""

from __future__ import annotations

import base64
import io
import json
import socket
import ssl
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPResponse
from pathlib import Path
from typing import Any, Self, TypeVar

from kubegate.wire.address import HostPort

# Generous: a wait this long ends only a run that has already gone wrong.
TIMEOUT = 30.0
MAX_HEAD = 16 * 1024
DOOR_NAME = "KUBERNETES"

_T = TypeVar("_T")


class ConnectRefusedError(ConnectionError):
    """A CONNECT was answered with something other than 200."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(f"{status} {reason}")
        self.status = status
        self.reason = reason


def dial(address: HostPort, timeout: float = TIMEOUT, source: str = "") -> socket.socket:
    sock = socket.create_connection(address, timeout, (source, 0) if source else None)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def dial_egress(path: Path, target: HostPort | str, timeout: float = TIMEOUT) -> socket.socket:
    """Reach a target as kube-apiserver does in HTTPConnect mode, byte for byte."""
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.settimeout(timeout)
        sock.connect(str(path))
        _connect(sock, f"CONNECT {target} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")
    except BaseException:
        sock.close()
        raise
    return sock


def dial_door(
    address: HostPort, context: ssl.SSLContext, ticket: str | None, timeout: float = TIMEOUT
) -> socket.socket:
    """Pass the ticket door as kubectl does with `proxy-url`. The inner TLS is the caller's."""
    head = f"CONNECT {address} HTTP/1.1\r\nHost: {address}\r\n"
    if ticket is not None:
        credentials = base64.b64encode(f"ticket:{ticket}".encode()).decode()
        head += f"Proxy-Authorization: Basic {credentials}\r\n"
    sock = context.wrap_socket(dial(address, timeout), server_hostname=DOOR_NAME)
    try:
        _connect(sock, head + "\r\n")
    except BaseException:
        sock.close()
        raise
    return sock


def _connect(sock: socket.socket, head: str) -> None:
    sock.sendall(head.encode())
    reply = b""
    # A byte at a time, so that nothing behind the head is taken from the caller.
    while not reply.endswith(b"\r\n\r\n"):
        byte = sock.recv(1)
        if not byte or len(reply) > MAX_HEAD:
            raise ConnectionError(f"no answer to CONNECT, only {reply[:80]!r}")
        reply += byte
    _, status, reason = reply.split(b"\r\n")[0].decode().split(" ", 2)
    if status != "200":
        raise ConnectRefusedError(int(status), reason)


class NestedTls:
    """A TLS client over any socket, even a TLS one, which `SSLContext.wrap_socket` cannot do."""

    def __init__(self, sock: socket.socket, context: ssl.SSLContext, server_name: str) -> None:
        self.sock = sock
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=server_name)
        try:
            self._drive(self._tls.do_handshake)
        except BaseException:
            sock.close()
            raise

    def sendall(self, data: bytes) -> None:
        self._drive(lambda: self._tls.write(data))

    def recv(self, size: int) -> bytes:
        try:
            return self._drive(lambda: self._tls.read(size))
        except (ssl.SSLZeroReturnError, ssl.SSLEOFError):
            return b""

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(_Reader(self))

    def fileno(self) -> int:
        return self.sock.fileno()

    def close(self) -> None:
        self.sock.close()

    def _drive(self, step: Callable[[], _T]) -> _T:
        while True:
            try:
                result = step()
            except ssl.SSLWantReadError:
                self._flush()
                if data := self.sock.recv(64 * 1024):
                    self._incoming.write(data)
                else:
                    self._incoming.write_eof()
            else:
                self._flush()
                return result

    def _flush(self) -> None:
        if self._outgoing.pending:
            self.sock.sendall(self._outgoing.read())


class _Reader(io.RawIOBase):
    """The reading side of a NestedTls. Closing it leaves the connection open for the next reply."""

    def __init__(self, tls: NestedTls) -> None:
        self._tls = tls

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._tls.recv(len(buffer))
        buffer[: len(data)] = data
        return len(data)


@dataclass(frozen=True)
class Reply:
    status: int
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body)


class Client:
    """HTTPS on one kept connection, made by `connect`. A failure drops it, and is not retried."""

    def __init__(
        self,
        connect: Callable[[], socket.socket],
        context: ssl.SSLContext,
        server_name: str = "kubernetes",
    ) -> None:
        self.connections = 0
        self.headers = {"Content-Type": "application/json"}
        self._connect = connect
        self._context = context
        self._server_name = server_name
        self._http = HTTPConnection(server_name)
        self._http.auto_open = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def get(self, path: str) -> Reply:
        return self.request("GET", path)

    def request(self, method: str, path: str, body: Mapping[str, Any] | None = None) -> Reply:
        try:
            response = self.open(method, path, body)
            return Reply(response.status, response.read())
        except (OSError, HTTPException):
            self.close()
            raise

    def open(self, method: str, path: str, body: Mapping[str, Any] | None = None) -> HTTPResponse:
        """Send a request and leave the reply's body unread, as a watch needs."""
        if self._http.sock is None:
            self._http.sock = self._secure(self._connect())
            self.connections += 1
        data = None if body is None else json.dumps(body).encode()
        self._http.request(method, path, data, self.headers)
        return self._http.getresponse()

    def fileno(self) -> int:
        return self._http.sock.fileno()

    def close(self) -> None:
        self._http.close()

    def _secure(self, sock: socket.socket) -> Any:
        if isinstance(sock, ssl.SSLSocket):
            return NestedTls(sock, self._context, self._server_name)
        return self._context.wrap_socket(sock, server_hostname=self._server_name)
