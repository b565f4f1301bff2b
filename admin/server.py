"""The admin port: one bounded request on each connection, answered by gevent.pywsgi."""

import errno
import io
import logging
import re
from collections.abc import Callable, Sequence
from typing import Any

import gevent
from gevent import pywsgi

from kubegate.runtime import log
from kubegate.runtime.errors import SettingError, describe
from kubegate.runtime.tasks import Tasks
from kubegate.wire.address import HostPort, parse_ip
from kubegate.wire.pending import PendingLimiter, source_key
from kubegate.wire.sockets import Listener, Reader, Socket, listen_tcp

MAX_WAITING = 128  # A few scrapers, probes and browsers need about ten connections.
MAX_REPLYING = 32
MAX_HEAD_BYTES = 32 * 1024  # Browsers send every cookie that any program on localhost has set.
HEAD_SECONDS = 5.0
REPLY_SECONDS = 30.0  # The status of 5,000 nodes is about a megabyte, perhaps through SSH.
BIND_RETRY_SECONDS = 0.1

_END_OF_HEAD = re.compile(rb"\n\r?\n")
_BAD_REQUEST = b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"
_noise = log.RateLimited("admin request dropped", level=logging.INFO, burst=3)


class AdminServer:
    """Serves a WSGI app on each address, from `start` until `close`."""

    def __init__(self, addresses: Sequence[HostPort]) -> None:
        self.addresses = list(dict.fromkeys(addresses))
        self._listeners: list[Listener] = []
        self._closed = False
        self._waiting = PendingLimiter(MAX_WAITING, HEAD_SECONDS, on_evict=_pushed_out)
        self._replying = PendingLimiter(MAX_REPLYING, REPLY_SECONDS, on_evict=_pushed_out)

    def start(self, app: Callable[..., Any], tasks: Tasks) -> None:
        """An address that is in use is waited for, since a draining daemon may still hold it."""
        for address in self.addresses:
            # Never started: the Listener accepts, and this only holds the app and its environment.
            wsgi = pywsgi.WSGIServer(address, app, log=None)
            wsgi.environ.update(SERVER_NAME=address.host, SERVER_PORT=str(address.port))
            if not self._listen(address, wsgi):
                log.warning("waiting for the admin address, which is in use", address=address)
                tasks.spawn("admin address", self._listen_when_free, address, wsgi)

    def close(self) -> None:
        """Give the addresses up, as to a successor. Requests already accepted are answered."""
        self._closed = True
        while self._listeners:
            self._listeners.pop().close()

    def _listen(self, address: HostPort, wsgi: pywsgi.WSGIServer) -> bool:
        try:
            sock = listen_tcp(address)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return False
            raise SettingError(f"--admin: cannot listen on {address}: {describe(error)}") from None
        self._listeners.append(Listener(sock, lambda client, peer: self._serve(client, peer, wsgi)))
        log.info("admin listening", address=HostPort(*sock.getsockname()[:2]))
        return True

    def _listen_when_free(self, address: HostPort, wsgi: pywsgi.WSGIServer) -> None:
        while not self._closed and not self._listen(address, wsgi):
            gevent.sleep(BIND_RETRY_SECONDS)

    def _serve(self, sock: Socket, peer: Any, wsgi: pywsgi.WSGIServer) -> None:
        party = source_key(parse_ip(peer[0]))
        try:
            with self._waiting.slot(party, sock):
                head = Reader(sock.recv).take(split_head)
            with self._replying.slot(party, sock):
                _Handler(sock, peer, wsgi, io.BytesIO(head)).handle()  # type: ignore[call-arg]
        except TimeoutError:
            _noise.add("timed out")
        except ValueError:
            _noise.add("malformed")
            sock.sendall(_BAD_REQUEST)


def split_head(received: bytes) -> tuple[bytes, int] | None:
    """A request up to its blank line, once that has come. No route takes a body."""
    if end := _END_OF_HEAD.search(received, 0, MAX_HEAD_BYTES):
        return received[: end.end()], end.end()
    if len(received) >= MAX_HEAD_BYTES:
        raise ValueError("the request head is too long")
    return None


def _pushed_out() -> None:
    _noise.add("pushed out")


class _Handler(pywsgi.WSGIHandler):
    """pywsgi would print a line or a traceback for each bad request and each vanished client."""

    def start_response(self, status: str, headers: Any, exc_info: Any = None) -> Any:
        return super().start_response(status, [*headers, ("Connection", "close")], exc_info)

    def _handle_client_error(self, error: Exception) -> tuple[str, bytes]:
        _noise.add("malformed")
        return "400", _BAD_REQUEST

    def handle_error(self, kind: Any, error: Any, trace: Any) -> None:
        raise error
