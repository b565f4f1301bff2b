"""The Unix socket of the API server's egress selector, which serves both of its modes."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from gateway.tunnel.connect_mode import ConnectServer
from gateway.tunnel.dialer import Dialer
from gateway.tunnel.grpc_mode import GrpcServer
from kubegate.link.frames import PREFACE
from kubegate.runtime import log
from kubegate.runtime.errors import describe
from kubegate.runtime.systemd import Notifier, inherited_sockets
from kubegate.runtime.threads import DISK
from kubegate.wire import http_connect
from kubegate.wire.http_connect import Head, HeadError
from kubegate.wire.sockets import Listener, Reader, Socket, listen_unix, recv_within
from kubegate.wire.traffic import Traffic

T = TypeVar("T")

FIRST_BYTES_SECONDS = 5.0
DISK_SECONDS = 2.0  # For one look at the socket's path.
_HTTP2 = PREFACE[:4]


def parse_first_bytes(data: bytes) -> tuple[Head | None, int] | None:
    """Tell the mode: give a CONNECT's head, or None for HTTP/2, whose preface is left unread."""
    return (None, 0) if data.startswith(_HTTP2) else http_connect.parse_head(data)


class EgressSocket:
    """Listens on the path, and passes each connection to the server of its mode.

    Without a path it does nothing.
    """

    def __init__(self, path: Path | None, dialer: Dialer, traffic: Traffic) -> None:
        self.problem: str | None = "not listening yet" if path else None
        self._path = path or Path()
        self._connect, self._grpc = ConnectServer(dialer, traffic), GrpcServer(dialer, traffic)
        self._listener: Listener | None = None
        self._sock: socket.socket | None = None
        self._inherited: list[Listener] = []
        self._notifier = Notifier(dict(os.environ))
        self._inode: tuple[int, int] | None = None
        self._closed = path is None
        self._bad_requests = log.RateLimited("bad request on the egress socket")

    def take_over(self) -> None:
        """Answer the dials queued on a socket that systemd kept. The path gets a new one."""
        self._inherited = [Listener(sock, self._serve) for sock in inherited_sockets()]
        if self._inherited:
            self._notifier.store_sockets([])  # Or dials would hang on it after a crash.

    def hand_over(self) -> None:
        """Under systemd, leave new dials in the socket's queue for the unit's next start."""
        with suppress(TimeoutError):
            if self._notifier.supervised and self._sock and self._on_disk(self._is_ours):
                self._notifier.store_sockets([self._sock])
                self._inode = None  # So that `close` leaves the path in place.
                self.close()

    def keep_listening(self) -> None:
        """Take the path, and take it again if it is removed, as konnectivity does when it exits."""
        try:
            if self._inode is None or not self._on_disk(self._is_ours):
                self._listen()
        except TimeoutError:
            pass  # The disk hangs. A socket that we have keeps serving.
        except OSError as error:
            problem = f"cannot listen on {self._path}: {describe(error)}"
            if problem != self.problem:
                log.warning("egress socket unavailable", error=problem)
            self.problem = problem

    def sweep(self) -> None:
        """Close what the API server has abandoned or leaves idle. Call it regularly."""
        self._connect.sweep()
        self._grpc.sweep()

    def busy(self) -> bool:
        return self._grpc.busy()

    def close(self) -> None:
        """Stop listening, and remove the path if it is still ours."""
        self._closed = True
        with suppress(OSError):
            if self._inode and self._on_disk(self._is_ours):
                self._on_disk(self._path.unlink)
        for listener in filter(None, (self._listener, *self._inherited)):
            listener.close()

    def _listen(self) -> None:
        if self._closed:  # Perhaps while `keep_listening` waited for the disk.
            return
        self._sock, inode = self._on_disk(self._bind, timeout=None)
        listener = Listener(self._sock, self._serve)
        if self._listener is not None:
            self._listener.close()
        self._listener, self._inode, self.problem = listener, inode, None
        log.info("listening for the API server", socket=str(self._path))

    def _bind(self) -> tuple[socket.socket, tuple[int, int]]:
        if self._inode is not None and self._someone_listens():
            raise FileExistsError("another program has taken it over")
        return listen_unix(self._path), self._inode_at_path()

    def _on_disk(self, work: Callable[[], T], timeout: float | None = DISK_SECONDS) -> T:
        return DISK.call(f"checking {self._path}", work, timeout=timeout)

    def _inode_at_path(self) -> tuple[int, int]:
        found = self._path.stat()
        return found.st_dev, found.st_ino

    def _is_ours(self) -> bool:
        try:
            return self._inode_at_path() == self._inode
        except OSError:
            return False

    def _someone_listens(self) -> bool:
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
            return probe.connect_ex(str(self._path)) == 0

    def _serve(self, sock: Socket, _: object) -> None:
        reader = Reader(recv_within(sock, FIRST_BYTES_SECONDS))
        try:
            head = reader.take(parse_first_bytes)
        except HeadError as error:
            self._bad_requests.add("malformed", error=str(error))
            sock.sendall(http_connect.reply(400, f"kubegate: {error}"))
            return
        if head is None:
            self._grpc.serve(sock, reader.buffered)
        else:
            self._connect.serve(sock, head, reader.buffered)
