"""Port 9443: answers a balancer's health probes, over HTTP or HTTPS."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from gateway.gate.balancer import Balancers, PeerTable
from gateway.gate.limits import Throttle
from kubegate.cluster.identity import Credentials
from kubegate.runtime import log
from kubegate.runtime.errors import describe
from kubegate.wire.address import IPAddress, parse_ip
from kubegate.wire.certificates import server_context
from kubegate.wire.http_connect import Head, parse_head, reply
from kubegate.wire.pending import PendingLimiter, source_key
from kubegate.wire.proxy_header import parse_optional_proxy_header
from kubegate.wire.sockets import Reader, Socket
from kubegate.wire.tls import TlsError, TlsSocket

MAX_PENDING_PROBES = 512  # An NLB probes from many nodes at once, but from a few dozen at most.
PROBE_SECONDS = 5.0
# The slowest default among balancers is a probe every 30 s.
PROBED_LATELY_SECONDS = 65.0

_METHODS = ("GET", "HEAD", "OPTIONS")
_PATHS = ("/readyz", "/healthz", "/", "*")
_TLS_HANDSHAKE = b"\x16"


def answer(head: Head, *, ready: bool) -> tuple[str, bytes]:
    """Return the result to count and the response, which holds none of the API server's text."""
    if head.method not in _METHODS:
        return "invalid", reply(405, "Method Not Allowed", headers=("Allow: GET, HEAD, OPTIONS",))
    if head.target.partition("?")[0] not in _PATHS:
        return "invalid", reply(404, "Not Found")
    status, reason, body = (
        (200, "OK", b"ok") if ready else (503, "Service Unavailable", b"not ready")
    )
    response = reply(status, reason, body, ("Content-Type: text/plain", "Cache-Control: no-store"))
    sent = response.removesuffix(body) if head.method == "HEAD" else response
    return "ready" if ready else "unready", sent


class ProbePort:
    """Serves the health probes. It skips anybody's PROXY header, since all get one answer."""

    def __init__(
        self,
        serving: Credentials,
        balancers: Balancers,
        is_ready: Callable[[], bool],
        peers: PeerTable | None = None,
    ) -> None:
        self._peers = peers or PeerTable(balancers)
        self._serving, self._balancers, self._is_ready = serving, balancers, is_ready
        self._throttle = Throttle()
        self._pending = PendingLimiter(MAX_PENDING_PROBES, PROBE_SECONDS)
        self._dropped = log.RateLimited("probe dropped", level=logging.INFO, burst=3)
        self._probed_at: float | None = None
        self.results = Counter(dict.fromkeys(("ready", "unready", "invalid"), 0))

    @property
    def probed_lately(self) -> bool:
        """Whether a balancer seems to be watching this port."""
        at = self._probed_at
        return at is not None and time.monotonic() - at < PROBED_LATELY_SECONDS

    def serve(self, sock: Socket, peer: Any) -> None:
        """Answer one probe. This is a Listener's handler."""
        source = parse_ip(peer[0])
        try:
            with self._pending.slot(source_key(source), sock):
                self._serve_request(sock, source)
        except (ValueError, TimeoutError, TlsError) as error:
            self.results["invalid"] += 1
            self._dropped.add(type(error).__name__, source=source, cause=describe(error))

    def _serve_request(self, sock: Socket, source: IPAddress) -> None:
        reader = Reader(sock.recv)
        reader.take(parse_optional_proxy_header)
        if not reader.take(lambda data: (data.startswith(_TLS_HANDSHAKE), 0)):
            sock.sendall(self._answer(reader, source))
            return
        # Every handshake counts against the limit, since anyone can complete a probe.
        if not (
            source in self._balancers or self._throttle.charge(source_key(source), time.monotonic())
        ):
            raise TlsError("too many handshakes from a source that is no --load-balancer")
        bundle = self._serving.bundle()
        if bundle is None or not bundle.chain:
            raise TlsError("the gate has no serving certificate yet")
        context = server_context(bundle, ("http/1.1",), allow_tls12=True)
        with TlsSocket(sock, context, server_side=True, early=reader.buffered) as tls:
            tls.handshake()
            tls.sendall(self._answer(Reader(tls.recv), source))

    def _answer(self, reader: Reader, source: IPAddress) -> bytes:
        result, response = answer(reader.take(parse_head), ready=self._is_ready())
        self.results[result] += 1
        self._probed_at = time.monotonic()
        if result != "invalid":
            self._peers.count_probe(source, time.time())
        return response
