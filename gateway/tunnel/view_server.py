"""The tunnel's own answer to a dial to VIEW_PORT: the cluster view, as read-only HTTP.

    /cluster                  this tunnel's snapshot
    /nodes/NAME/PART/status   one daemon's /status
    /metrics                  this tunnel's share of all nodes' metrics
    /metrics/all              the whole of them, for a Prometheus with a single target

A dial says nothing of why the API server makes it, so each request must show that it came by
`nodes/NAME:0/proxy`, for which Kubernetes has checked the caller's right. See `is_node_proxy`.
"""

import re
import socket
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Generic, TypeVar
from urllib.parse import unquote

import gevent

from gateway.tunnel import view_metrics
from gateway.tunnel.view_reports import Reports
from kubegate.cluster.topology import Topology
from kubegate.runtime import log
from kubegate.runtime.errors import describe
from kubegate.runtime.tasks import Greenlet, spawn_job
from kubegate.view import streams
from kubegate.view.host import MAX_ANSWER_BYTES, Question
from kubegate.view.model import PartName
from kubegate.view.reports import RELEASES_WITHOUT_REPORTS
from kubegate.view.snapshot import VIEW_PORT
from kubegate.wire.ends import End
from kubegate.wire.http_connect import Head, HeadError, parse_head, reply
from kubegate.wire.socket_end import SocketEnd
from kubegate.wire.sockets import Reader, Socket, deadline

T = TypeVar("T")
Body = Iterable[bytes | bytearray]

MAX_REQUESTS = 16  # At a time. A few operators and a pair of Prometheus servers need about ten.
HEAD_SECONDS = 5.0
REPLY_SECONDS = 60.0
SCRAPE_SECONDS = 20.0
SCRAPE_TIMEOUT_SHARE = 0.8  # Of Prometheus's own timeout. The rest is to send the answer.
_CHUNK_BYTES = 256 << 10  # Compressed in one turn of the loop.

_STATUS_PATH = re.compile(rf"/nodes/([^/]+)/({'|'.join(PartName)})/status")
_SHARE, _WHOLE = "/metrics", "/metrics/all"
_JSON, _METRICS = "application/json", "text/plain; version=0.0.4; charset=utf-8"


class _RefusedError(Exception):
    """A request gets this status and sentence in place of a document."""

    def __init__(self, status: int, sentence: str) -> None:
        super().__init__(f"kubegate: {sentence}")
        self.status = status


def is_node_proxy(head: Head) -> bool:
    """Whether the API server sent this request for `nodes/NAME:0/proxy`.

    Its proxy overwrites X-Forwarded-Uri with the path that it authorized, so a pod's or a Service's
    proxy shows as such. Only an upgrade passes a caller's own header on. Webhooks and aggregated
    APIs speak TLS, and a redirect that one of them sends is followed without the header.
    """
    if "upgrade" in head.headers or "upgrade" in head.headers.get("connection", "").lower():
        return False
    path = re.escape(head.target.partition("?")[0])
    wanted = rf"/api/v1/nodes/[a-z0-9.-]+:{VIEW_PORT}/proxy{path}"
    return re.fullmatch(wanted, head.headers.get("x-forwarded-uri", "")) is not None


class ViewServer:
    """Answers one request on each connection that `connect` makes."""

    def __init__(self, reports: Reports, topology: Topology) -> None:
        self._reports, self._topology = reports, topology
        self._requests = 0
        self._sending: list[Body] = []
        self._snapshot: _Shared[bytes] = _Shared()
        self._scrapes = {path: _Shared[view_metrics.Exposition]() for path in (_SHARE, _WHOLE)}
        self._refusals = log.RateLimited("cluster view refused")

    def connect(self) -> End:
        """The End that takes the place of an agent's stream."""
        near, far = socket.socketpair(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        spawn_job("cluster view", self._serve, Socket(socket.AF_UNIX, fileno=far.detach()))
        return SocketEnd(near)

    def _serve(self, sock: Socket) -> None:
        with closing(sock), suppress(OSError), deadline(REPLY_SECONDS):
            try:
                self._answer(sock, self._admit(sock))
            except _RefusedError as refusal:
                headers = ("Content-Type: text/plain", "X-Content-Type-Options: nosniff")
                sock.sendall(reply(refusal.status, "Refused", f"{refusal}\n".encode(), headers))

    def _admit(self, sock: Socket) -> Head:
        try:
            with deadline(HEAD_SECONDS):
                head = Reader(sock.recv).take(parse_head)
        except HeadError:
            head = None
        if head is None or not is_node_proxy(head):
            self._refusals.add("not_node_proxy")
            sentence = f"port {VIEW_PORT} is served only as nodes/NAME:{VIEW_PORT}/proxy"
            raise _RefusedError(403, sentence)
        if head.method != "GET":
            raise _RefusedError(405, "the cluster view is read-only")
        return head

    def _answer(self, sock: Socket, head: Head) -> None:
        if self._requests >= MAX_REQUESTS:
            raise _RefusedError(429, f"the tunnel is answering {MAX_REQUESTS} requests already")
        self._requests += 1
        try:
            media_type, body = self._document(head)
            with self._holding(body):
                _send(
                    sock, media_type, body, gzip="gzip" in head.headers.get("accept-encoding", "")
                )
        finally:
            self._requests -= 1

    @contextmanager
    def _holding(self, body: Body) -> Iterator[None]:
        self._sending.append(body)
        try:
            yield
        finally:
            self._sending.remove(body)

    def _room(self) -> int:
        """The bytes that a new scrape may take, beside those that slow readers still hold."""
        held = {body for body in self._sending if isinstance(body, view_metrics.Exposition)}
        return view_metrics.MAX_SCRAPE_BYTES - sum(each.size for each in held)

    def _document(self, head: Head) -> tuple[str, Body]:
        path = head.target.partition("?")[0]
        if path == "/cluster":
            return _JSON, [self._snapshot.get(self._reports.snapshot)]
        if path in self._scrapes:
            nodes, seconds = self._topology.nodes, _scrape_seconds(head)
            scrape = partial(
                view_metrics.scrape,
                self._reports,
                nodes,
                seconds,
                self._room(),
                whole=path == _WHOLE,
            )
            return _METRICS, self._scrapes[path].get(scrape)
        if match := _STATUS_PATH.fullmatch(path):
            return _JSON, [self._status(unquote(match[1]), PartName(match[2]))]
        raise _RefusedError(404, "ask for /cluster, /metrics or /nodes/NAME/PART/status")

    def _status(self, node: str, part: PartName) -> bytes:
        agent = self._reports.links().get(node)
        try:
            if node == self._reports.own_name():
                return self._reports.host.ask(part, Question.STATUS)
            if agent is None:
                raise ConnectionError("no agent there has a link to this tunnel")
            if agent.release in RELEASES_WITHOUT_REPORTS:
                raise ConnectionError(f"the agent there is of release {agent.release}")
            return streams.fetch(
                agent.link, f"{part}:1", MAX_ANSWER_BYTES, view_metrics.NODE_SECONDS
            )
        except OSError as error:
            sentence = f"the {part} on {node!r} cannot be asked: {describe(error)}"
            raise _RefusedError(502, sentence) from None


class _Shared(Generic[T]):
    """Work whose result goes to everyone who asks while it runs."""

    def __init__(self) -> None:
        self._running: Greenlet | None = None
        self._results: list[T] = []

    def get(self, work: Callable[[], T]) -> T:
        if self._running is None:
            self._results = []
            self._running = spawn_job("cluster view", self._run, work, self._results)
        results = self._results
        self._running.join()
        if not results:
            raise _RefusedError(500, "internal error; see the tunnel's log")
        return results[0]

    def _run(self, work: Callable[[], T], results: list[T]) -> None:
        try:
            results.append(work())
        finally:
            self._running, self._results = None, []


def _scrape_seconds(head: Head) -> float:
    given = head.headers.get("x-prometheus-scrape-timeout-seconds", "")
    if re.fullmatch(r"[0-9]{1,6}(\.[0-9]+)?", given):
        return min(float(given) * SCRAPE_TIMEOUT_SHARE, SCRAPE_SECONDS)
    return SCRAPE_SECONDS


def _send(sock: Socket, media_type: str, body: Body, *, gzip: bool) -> None:
    """Send a document in chunks, so that one which is cut short shows as such."""
    headers = [
        "HTTP/1.1 200 OK",
        f"Content-Type: {media_type}",
        "X-Content-Type-Options: nosniff",
        *(["Content-Encoding: gzip"] if gzip else []),
        "Transfer-Encoding: chunked",
        "Connection: close",
    ]
    sock.sendall("\r\n".join([*headers, "", ""]).encode())
    for chunk in filter(None, _compressed(_pieces(body)) if gzip else _pieces(body)):
        sock.sendall(b"%x\r\n%b\r\n" % (len(chunk), chunk))
    sock.sendall(b"0\r\n\r\n")


def _pieces(body: Body) -> Iterator[bytes]:
    for part in body:
        for start in range(0, len(part), _CHUNK_BYTES):
            if start:
                gevent.sleep(0.001)
            yield bytes(part[start : start + _CHUNK_BYTES])


def _compressed(pieces: Iterable[bytes]) -> Iterator[bytes]:
    compressor = zlib.compressobj(1, wbits=16 + zlib.MAX_WBITS)
    yield from map(compressor.compress, pieces)
    yield compressor.flush()
