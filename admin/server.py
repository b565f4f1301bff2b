"""The admin port: one bounded request on each connection, answered by gevent.pywsgi."""

import io
import logging
import re
import socket
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gevent
from gevent import pywsgi

from kubegate.runtime import log
from kubegate.runtime.errors import SettingError
from kubegate.runtime.tasks import Greenlet, Tasks
from kubegate.wire.address import HostPort, parse_ip
from kubegate.wire.binding import IN_USE, Binder
from kubegate.wire.pending import PendingLimiter, source_key
from kubegate.wire.sockets import Listener, Reader, Socket

MAX_WAITING = 128  # A few scrapers, probes and browsers need about ten connections.
MAX_REPLYING = 32
MAX_HEAD_BYTES = 32 * 1024  # Browsers send every cookie that any program on localhost has set.
HEAD_SECONDS = 5.0
REPLY_SECONDS = 30.0  # The status of 5,000 nodes is about a megabyte, perhaps through SSH.

_END_OF_HEAD = re.compile(rb"\n\r?\n")
_BAD_REQUEST = b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"
_dropped = log.RateLimited("admin request dropped", level=logging.INFO, burst=3)


class AdminServer:
    """Serves a WSGI app on each address, from `start` until `close`."""

    def __init__(self, addresses: Sequence[HostPort], flag: str = "--admin") -> None:
        self._flag = flag
        self.addresses = list(dict.fromkeys(addresses))
        self._listeners: list[Listener] = []
        self._binding: list[Greenlet] = []
        self._waiting = PendingLimiter(MAX_WAITING, HEAD_SECONDS, on_evict=_log_evicted)
        self._replying = PendingLimiter(MAX_REPLYING, REPLY_SECONDS, on_evict=_log_evicted)

    def start(self, app: Callable[..., Any], tasks: Tasks) -> None:
        """Serve `app`. An address in use is waited for, since a draining daemon may hold it."""
        for address in self.addresses:
            binder = Binder(address, partial(_log_waiting, address), wait_for=IN_USE)
            try:
                sock = binder.attempt()
            except SettingError as error:
                raise SettingError(f"{self._flag}: {error}") from None
            if sock is not None:
                self._listen(sock, app)
            else:
                self._binding.append(tasks.spawn("admin address", self._listen_later, binder, app))

    def serve_on(self, sock: socket.socket, app: Callable[..., Any]) -> None:
        """Serve `app` on a socket that already listens, and own that socket."""
        wsgi = _wsgi(HostPort(*sock.getsockname()[:2]), app)
        self._listeners.append(Listener(sock, lambda client, peer: self._serve(client, peer, wsgi)))

    def close(self) -> None:
        """Give the addresses up, as to a successor. Requests already accepted are answered."""
        gevent.killall(self._binding, block=False)
        while self._listeners:
            self._listeners.pop().close()

    def _listen(self, sock: socket.socket, app: Callable[..., Any]) -> None:
        self.serve_on(sock, app)
        log.info("admin listening", address=HostPort(*sock.getsockname()[:2]))

    def _listen_later(self, binder: Binder, app: Callable[..., Any]) -> None:
        self._listen(binder.wait(), app)

    def _serve(self, sock: Socket, peer: Any, wsgi: pywsgi.WSGIServer) -> None:
        source = source_key(parse_ip(peer[0]))
        try:
            with self._waiting.slot(source, sock):
                head = Reader(sock.recv).take(split_head)
            with self._replying.slot(source, sock):
                _Handler(sock, peer, wsgi, io.BytesIO(head)).handle()  # type: ignore[call-arg]
        except TimeoutError:
            _dropped.add("timed out")
        except ValueError:
            _dropped.add("malformed")
            sock.sendall(_BAD_REQUEST)


def split_head(received: bytes) -> tuple[bytes, int] | None:
    """The request up to its blank line, and its length, or None if more is needed."""
    if end := _END_OF_HEAD.search(received, 0, MAX_HEAD_BYTES):
        return received[: end.end()], end.end()
    if len(received) >= MAX_HEAD_BYTES:
        raise ValueError("the request head is too long")
    return None


def _wsgi(address: HostPort, app: Callable[..., Any]) -> pywsgi.WSGIServer:
    """A server that is never started, and only holds the app and its environment."""
    wsgi = pywsgi.WSGIServer(address, app, log=None)
    wsgi.environ.update(SERVER_NAME=address.host, SERVER_PORT=str(address.port))
    return wsgi


def _log_waiting(address: HostPort, cause: str) -> None:
    log.warning("waiting for the admin address, which is in use", address=address)


def _log_evicted() -> None:
    _dropped.add("pushed out")


class _Handler(pywsgi.WSGIHandler):
    """A pywsgi handler that closes each connection and prints nothing for a bad request."""

    def start_response(self, status: str, headers: Any, exc_info: Any = None) -> Any:
        return super().start_response(status, [*headers, ("Connection", "close")], exc_info)

    def _handle_client_error(self, error: Exception) -> tuple[str, bytes]:
        _dropped.add("malformed")
        return "400", _BAD_REQUEST

    def handle_error(self, kind: Any, error: Any, trace: Any) -> None:
        raise error
