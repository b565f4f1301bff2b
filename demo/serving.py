"""The base of every stand-in: a small TCP server that can be stopped, frozen and restarted.

The stand-ins use threads and the standard library's TLS on purpose. They share no code with the
daemons they are there to exercise, and they keep serving while their caller blocks.
"""

from __future__ import annotations

import atexit
import json
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from typing import Any, Self

from kubegate.wire.address import HostPort

# As long as kube-apiserver lets a connection sit idle.
IDLE_SECONDS = 90.0
EXIT_SECONDS = 5.0
THREAD_NAME = "stand-in"
CHUNK = 256 * 1024
ANONYMOUS = "system:anonymous"


class Server:
    """Runs `handler(connection)` in a thread for each connection, and closes it afterwards.

    Port 0 picks a free port, which `address` then holds and a restart keeps.
    """

    def __init__(
        self,
        address: HostPort,
        handler: Callable[[socket.socket], object],
        context: ssl.SSLContext | None = None,
    ) -> None:
        self.address = address
        self.context = context
        self.accepted = 0
        self._handler = handler
        self._listener: socket.socket | None = None
        self._acceptor: threading.Thread | None = None
        self._connections: set[socket.socket] = set()
        # Held to close a connection, so that no other thread shuts down a reused descriptor.
        self._lock = threading.Lock()
        self._awake = threading.Event()
        self._awake.set()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def open_connections(self) -> int:
        return len(self._connections)

    def start(self) -> Self:
        host = self.address.host
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server(self.address, family=family, backlog=socket.SOMAXCONN)
        self.address = HostPort(host, self._listener.getsockname()[1])
        self._acceptor = in_thread(self._accept, self._listener)
        return self

    def stop(self) -> None:
        """Stop listening and cut every connection, as the death of a process would."""
        listener, self._listener = self._listener, None
        if listener and self._acceptor:
            hang_up(listener)
            self._acceptor.join()
            listener.close()
        self.cut_connections()
        self.thaw()

    def cut_connections(self) -> None:
        with self._lock:
            for connection in self._connections:
                hang_up(connection)

    def freeze(self) -> None:
        """Answer nothing, as after SIGSTOP: connections still open, and none is closed."""
        self._awake.clear()

    def thaw(self) -> None:
        self._awake.set()

    def wait_awake(self) -> None:
        """Block while the server is frozen. Handlers call this before they answer."""
        self._awake.wait()

    def _accept(self, listener: socket.socket) -> None:
        while self._listener is listener:
            with suppress(OSError):
                connection, _ = listener.accept()
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.accepted += 1
                if self.context:
                    connection = self.context.wrap_socket(
                        connection, server_side=True, do_handshake_on_connect=False
                    )
                with self._lock:
                    self._connections.add(connection)
                in_thread(self._serve, connection)

    def _serve(self, connection: socket.socket) -> None:
        try:
            self.wait_awake()
            with suppress(OSError):
                if isinstance(connection, ssl.SSLSocket):
                    connection.settimeout(IDLE_SECONDS)
                    connection.do_handshake()
                self._handler(connection)
        finally:
            with self._lock:
                self._connections.discard(connection)
                connection.close()


class RequestHandler(BaseHTTPRequestHandler):
    """One HTTP/1.1 request, handed to `respond`. Constructing it serves the whole connection."""

    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def __init__(
        self, connection: socket.socket, respond: Callable[[RequestHandler], None]
    ) -> None:
        self._respond = respond
        self.body = b""
        super().__init__(connection, connection.getpeername(), None)  # type: ignore[arg-type]

    def _dispatch(self) -> None:
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self._respond(self)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = _dispatch  # noqa: N815

    def log_message(self, format: str, *args: Any) -> None:
        """Stay quiet: the terminal belongs to the demo or the test."""

    @property
    def user(self) -> str:
        """The common name of the client's certificate."""
        certificate = self.connection.getpeercert() or {}
        subject = dict(pair for part in certificate.get("subject", ()) for pair in part)
        return str(subject.get("commonName", ANONYMOUS))

    def reply(self, status: int, body: bytes | Mapping[str, Any]) -> None:
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/plain" if data is body else "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def stream(self, chunks: Iterable[bytes], content_type: str = "text/plain") -> None:
        """Answer 200 and send each chunk as it comes."""
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.wfile.flush()
        for chunk in chunks:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            self.wfile.flush()
        self.wfile.write(b"0\r\n\r\n")


def in_thread(function: Callable[..., object], *args: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, name=THREAD_NAME, daemon=True)
    thread.start()
    return thread


@atexit.register
def _wait_for_threads() -> None:
    """OpenSSL frees its state as the process exits, which crashes a thread that is still in it."""
    deadline = time.monotonic() + EXIT_SECONDS
    for thread in threading.enumerate():
        if thread.name == THREAD_NAME and thread.is_alive():
            thread.join(deadline - time.monotonic())


def hang_up(sock: socket.socket) -> None:
    """End a socket under whichever thread is using it, without touching its TLS state."""
    with suppress(OSError):
        socket.socket.shutdown(sock, socket.SHUT_RDWR)


def pump(
    source: socket.socket, sink: socket.socket, wait: Callable[[], None] = lambda: None
) -> None:
    """Copy one direction of a relay and pass its end on. `wait` may hold each step up."""
    try:
        while data := source.recv(CHUNK):
            wait()
            sink.sendall(data)
        wait()
        sink.shutdown(socket.SHUT_WR)
    except OSError:
        hang_up(source)
        hang_up(sink)


def echo(connection: socket.socket) -> None:
    """A handler that sends back what it reads, until the end of input."""
    while data := connection.recv(CHUNK):
        connection.sendall(data)
