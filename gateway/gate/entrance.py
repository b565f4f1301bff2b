"""Port 6443: takes each connection from its first byte to the route that carries it."""

import resource
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any, TypeAlias

from gateway.gate import door
from gateway.gate.ledger import Event, Ledger
from gateway.gate.links import Links
from gateway.gate.peers import PeerTable
from gateway.gate.rules import Rules
from gateway.gate.settings import Settings
from gateway.gate.source import ProxyProtocol
from gateway.gate.throttle import Throttle
from gateway.gate.upstream import UNREACHABLE, Upstream
from gateway.gate.verdict import Decision, Fault, Route, Verdict, choose_route
from gateway.gate.visit import TurnedAwayError, Visit, turned_away
from kubegate.cluster.identity import Credentials
from kubegate.runtime import log
from kubegate.runtime.errors import describe
from kubegate.runtime.tasks import spawn_job
from kubegate.wire.address import IPAddress, parse_ip
from kubegate.wire.certificates import TlsBundle
from kubegate.wire.client_hello import ClientHello, ClientHelloError, ClientHelloParser
from kubegate.wire.ends import End, Relay, join
from kubegate.wire.http_connect import ESTABLISHED, reply
from kubegate.wire.pending import PendingLimiter, source_key
from kubegate.wire.proxy_header import (
    ProxyHeader,
    ProxyHeaderError,
    parse_optional_proxy_header,
    parse_proxy_header,
    starts_proxy_header,
)
from kubegate.wire.socket_end import SocketEnd
from kubegate.wire.sockets import Reader, Socket
from kubegate.wire.tls import TlsError, TlsSocket

# A connection that falls silent at any step is closed within 10 s.
HEADER_SECONDS = 4.0
ADMISSION_SECONDS = 6.0

# Seats for connections not yet admitted, in each process. Each kind of source has its own lobby,
# so that no flood from outside, however wide, can displace the cluster.
MAX_PENDING_INSIDE = 8192  # Every node of the largest cluster at once.
MAX_PENDING_UNKNOWN = 4096  # All that a balancer brings, until it has said whose they are.
MAX_PENDING_OUTSIDE = 2048
MAX_PENDING_PER_OUTSIDER = 256  # An office or a CI farm behind one address.
# Under a low descriptor limit the four lobbies shrink, and together leave half of it free.
DESCRIPTORS_PER_SEAT = 8

Carry: TypeAlias = Callable[[], None]

_READ_BYTES = 16384
_UNREACHABLE_REPLY = reply(503, f"kubegate: {UNREACHABLE}")


class _SaidNothingError(Exception):
    """The peer left without a byte of its own, as a balancer's TCP check does."""


class _Guest:
    """A link takes the socket over before it is admitted, yet can still lose its seat."""

    __slots__ = ("_sock", "visit")

    def __init__(self, visit: Visit, sock: Socket) -> None:
        self.visit, self._sock = visit, sock

    def shutdown(self, how: int) -> None:
        if self.visit.link is None:
            self._sock.shutdown(how)
        else:
            self.visit.link.close("too many connections are waiting to be admitted")


class Entrance:
    def __init__(
        self,
        settings: Settings,
        serving: Credentials,
        rules: Rules,
        ledger: Ledger,
        upstream: Upstream,
        links: Links,
        peers: PeerTable | None = None,
    ) -> None:
        self._peers = peers or PeerTable(settings.balancers)
        self._settings, self._serving, self._rules = settings, serving, rules
        self._ledger, self._upstream, self._links = ledger, upstream, links
        lobby = partial(_lobby, partial(ledger.count, Event.EVICTED))
        self._awaiting_header = lobby(MAX_PENDING_UNKNOWN, HEADER_SECONDS)
        self._unknown = lobby(MAX_PENDING_UNKNOWN, ADMISSION_SECONDS)
        self._inside = lobby(MAX_PENDING_INSIDE, ADMISSION_SECONDS)
        self._outside = lobby(MAX_PENDING_OUTSIDE, ADMISSION_SECONDS, MAX_PENDING_PER_OUTSIDER)
        self._throttle = Throttle()

    @property
    def pending(self) -> int:
        return sum(map(len, (self._awaiting_header, self._unknown, self._inside, self._outside)))

    def take(self, sock: socket.socket, peer: Any) -> None:
        """For an Acceptor. Most connections are the cluster's own, and need no greenlet."""
        address, early = parse_ip(peer[0]), b""
        try:
            with suppress(OSError, ProxyHeaderError, ClientHelloError):
                early = sock.recv(_READ_BYTES, socket.MSG_DONTWAIT)
                if self._relay_at_once(address, sock, early):
                    return
            local = self._is_local(address, sock)
            visit = Visit(self._settings.balancers.source_of(address, None, local=local))
            client = Socket(sock.family, socket.SOCK_STREAM, 0, sock.detach())
            spawn_job("connection", self._hear_out, visit, client, early)
        except Exception as failure:  # On the loop it would end the process.
            log.defect("connection", failure)
            sock.close()

    def _relay_at_once(self, peer: IPAddress, sock: socket.socket, early: bytes) -> bool:
        """Relay an inside connection if there is nothing to wait for. Otherwise change nothing."""
        balancers, header = self._settings.balancers, None
        if balancers.header_from(peer) is ProxyProtocol.REQUIRED:
            if (header := parse_proxy_header(early)) is None:
                return False
            early = early[header.size :]
        source = balancers.source_of(peer, header, local=self._is_local(peer, sock))
        decision = self._rules.inside(source, now := time.time())
        if decision is None or (hello := ClientHelloParser().feed(early)) is None:
            return False
        route = choose_route(hello, inside=True, mode=self._settings.mode)
        if route is not Route.RELAY or (server := self._upstream.connect_at_once()) is None:
            return False
        self._peers.count_connection(peer, now, header=bool(header), hello=True, turned_away=False)
        self._carry(Visit(source, route), decision, SocketEnd(sock, early), server)
        return True

    def _is_local(self, peer: IPAddress, sock: socket.socket) -> bool:
        """A floating address may be a balancer's or a NAT's, unless it is at both ends."""
        return peer in self._settings.floating_ips and peer == parse_ip(sock.getsockname()[0])

    def _count_peer(self, visit: Visit, refusal: str | None = None) -> None:
        self._peers.count_connection(
            visit.source.peer,
            time.time(),
            header=visit.sent_header,
            hello=visit.route is not Route.NONE,
            turned_away=refusal in (Fault.BAD_PROXY_HEADER, Fault.UNEXPECTED_PROXY_HEADER),
        )

    def _hear_out(self, visit: Visit, sock: Socket, early: bytes) -> None:
        with sock:
            try:
                early = self._read_source(visit, sock, early)
                inside = self._rules.inside(visit.source, time.time()) is not None
                with self._seat(_Guest(visit, sock), inside):
                    carry = self._admit(visit, sock, early, inside)
            except _SaidNothingError:
                self._count_peer(visit)
                self._ledger.count(Event.EMPTY)
            except TurnedAwayError as refusal:
                self._count_peer(visit, refusal.decision.reason)
                self._ledger.refuse(visit, refusal.decision)
            except OSError as error:
                self._count_peer(visit)
                self._ledger.refuse(
                    visit, Decision(Verdict.REFUSED, _fault(error), describe(error))
                )
            else:
                self._count_peer(visit)
                carry()

    def _read_source(self, visit: Visit, sock: Socket, early: bytes) -> bytes:
        """Take the PROXY header if one is due, and return the client's bytes that came with it."""
        balancers, peer = self._settings.balancers, visit.source.peer
        expected = balancers.header_from(peer)
        if expected is ProxyProtocol.OFF:
            return early
        with self._awaiting_header.slot(peer, sock):
            reader = Reader(sock.recv, early or _first_bytes(sock))
            visit.sent_header = starts_proxy_header(reader.buffered) is not False
            header = _take_header(reader, expected)
        visit.source = balancers.source_of(peer, header)
        return reader.buffered

    def _seat(self, guest: _Guest, inside: bool) -> AbstractContextManager[None]:
        source = guest.visit.source
        if source.address is None:
            return self._unknown.slot(source_key(source.claimed or source.peer), guest)
        if inside:
            return self._inside.slot(source.address, guest)
        return self._outside.slot(source_key(source.address), guest)

    def _admit(self, visit: Visit, sock: Socket, early: bytes, inside: bool) -> Carry:
        """Hear the client out, and return what carries it on once it has left the lobby."""
        early = early or _first_bytes(sock)
        if visit.sent_header is None:
            visit.sent_header = bool(starts_proxy_header(early))
        with self._rationed(None if inside else visit.source.address):
            return self._route(visit, sock, early, inside)

    def _route(self, visit: Visit, sock: Socket, early: bytes, inside: bool) -> Carry:
        hello, early = _read_hello(sock, early)
        visit.route = choose_route(hello, inside=inside, mode=self._settings.mode)
        if visit.route is Route.RELAY:
            return self._let_pass(visit, sock, early)
        material = self._serving.bundle()
        if material is not None and material.chain:
            return self._end_tls(visit, sock, early, material)
        if visit.route is Route.LINK and self._rules.relay(visit.source, time.time()).lets_in:
            return self._let_pass(visit, sock, early)  # The proxy will find a bare API server.
        raise turned_away(Fault.NO_CERTIFICATE, self._serving.problem or "there is no --cert")

    @contextmanager
    def _rationed(self, outsider: IPAddress | None) -> Iterator[None]:
        """An unknown source is spared, because it stands for everyone behind a balancer."""
        if outsider is not None and not self._throttle.charge(
            source_key(outsider), time.monotonic()
        ):
            raise turned_away(Fault.THROTTLED, "too many of this source's connections were refused")
        yield
        if outsider is not None:
            self._throttle.refund(source_key(outsider), time.monotonic())

    def _let_pass(self, visit: Visit, sock: Socket, early: bytes) -> Carry:
        visit.route = Route.RELAY
        decision = self._rules.relay(visit.source, time.time())
        if not decision.lets_in:
            raise TurnedAwayError(decision)
        return partial(self._relay, visit, decision, sock, early)

    def _end_tls(self, visit: Visit, sock: Socket, early: bytes, material: TlsBundle) -> Carry:
        if visit.route is Route.LINK:
            return self._links.greet(visit, sock, early, material)
        admitted = door.knock(visit, sock, early, material, self._rules)
        return partial(self._through_door, visit, *admitted)

    def _relay(self, visit: Visit, decision: Decision, sock: Socket, early: bytes) -> None:
        server = self._upstream.connect()
        self._carry(visit, decision, SocketEnd(sock, early), server)

    def _through_door(self, visit: Visit, decision: Decision, tls: TlsSocket, early: bytes) -> None:
        if server := self._upstream.connect():
            self._carry(visit, decision, tls.into_end(early), server, ESTABLISHED)
            return
        self._ledger.admit(visit, decision)
        self._ledger.close(visit, UNREACHABLE)
        door.say_last(tls, _UNREACHABLE_REPLY)

    def _carry(
        self, visit: Visit, decision: Decision, client: End, server: End | None, first: bytes = b""
    ) -> None:
        self._ledger.admit(visit, decision)
        if server is None:
            client.abort(UNREACHABLE)
            self._ledger.close(visit, UNREACHABLE)
            return
        visit.keep(join(client, server, partial(self._ended, visit), reply=first))

    def _ended(self, visit: Visit, relay: Relay) -> None:
        visit.settle(relay)
        self._ledger.close(visit, relay.cause)


def _lobby(
    on_evict: Callable[[], None], seats: int, seconds: float, per_party: int | None = None
) -> PendingLimiter:
    _, descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    seats = min(seats, descriptors // DESCRIPTORS_PER_SEAT)
    return PendingLimiter(seats, seconds, per_source=per_party, on_evict=on_evict)


def _first_bytes(sock: Socket) -> bytes:
    with suppress(ConnectionResetError):
        if data := sock.recv(_READ_BYTES):
            return data
    raise _SaidNothingError


def _take_header(reader: Reader, expected: ProxyProtocol) -> ProxyHeader | None:
    try:
        header = reader.take(parse_optional_proxy_header)
    except ProxyHeaderError as error:
        raise turned_away(Fault.BAD_PROXY_HEADER, str(error)) from None
    if header is None and expected is ProxyProtocol.REQUIRED:
        raise turned_away(
            Fault.BAD_PROXY_HEADER, "the balancer sent no PROXY header; see --proxy-protocol"
        )
    return header


def _read_hello(sock: Socket, data: bytes) -> tuple[ClientHello, bytes]:
    """The hello, and every byte read so far."""
    parser, received = ClientHelloParser(), [data]
    try:
        while (hello := parser.feed(received[-1])) is None:
            received.append(sock.recv(_READ_BYTES))
            if not received[-1]:
                raise ConnectionAbortedError("the peer closed the connection")
    except ClientHelloError as error:
        if starts_proxy_header(data):
            explanation = "a PROXY header where none is due; see --load-balancer, --proxy-protocol"
            raise turned_away(Fault.UNEXPECTED_PROXY_HEADER, explanation) from None
        raise turned_away(Fault.NOT_TLS, str(error)) from None
    return hello, b"".join(received)


def _fault(error: OSError) -> Fault:
    if isinstance(error, TimeoutError):
        return Fault.TIMEOUT
    return Fault.TLS_FAILED if isinstance(error, TlsError) else Fault.ABANDONED
