"""Port 6443: reads each connection's first bytes, admits or refuses it, and starts its relay.

Every connection takes the steps in `Frontend._admit`. They are first tried on the event loop, where
an inside client whose bytes have all arrived needs no greenlet. A step that has to wait raises
_MustWaitError before anything is recorded, and a greenlet then takes the same steps from the start.
"""

import socket
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import lru_cache, partial
from typing import Any, TypeAlias

from gateway.gate import door
from gateway.gate.balancer import ClientSource, PeerTable, ProxyProtocol
from gateway.gate.connections import Connection, ConnectionEvent, ConnectionTable
from gateway.gate.limits import PendingLimits
from gateway.gate.links import LinkServer
from gateway.gate.renewals import Renewals
from gateway.gate.rules import (
    AdmissionRules,
    GateDecision,
    GateRoute,
    GateVerdict,
    NotAdmittedError,
    RefusalReason,
    choose_route,
    not_admitted,
)
from gateway.gate.settings import Settings
from gateway.gate.upstream import UNREACHABLE, Upstream
from kubegate.cluster.identity import Credentials
from kubegate.link.messages import RELAY_PREAMBLE
from kubegate.runtime.errors import describe
from kubegate.runtime.tasks import spawn_job
from kubegate.wire.address import IPAddress, parse_ip
from kubegate.wire.client_hello import ClientHello, ClientHelloError, ClientHelloParser
from kubegate.wire.ends import End, Relay, join
from kubegate.wire.http_connect import ESTABLISHED, reply
from kubegate.wire.proxy_header import (
    ProxyHeader,
    ProxyHeaderError,
    parse_optional_proxy_header,
    starts_proxy_header,
)
from kubegate.wire.socket_end import SocketEnd
from kubegate.wire.sockets import Socket
from kubegate.wire.tls import TlsError, TlsSocket

StartCarrying: TypeAlias = Callable[[], None]
"""Starts carrying an admitted connection. Call it after its pending slot is released."""

_READ_BYTES = 16384
_CACHED_PEERS = 1024  # The same few peers come again and again.
_UNREACHABLE_REPLY = reply(503, f"kubegate: {UNREACHABLE}")
_HEADER_REFUSALS = (RefusalReason.BAD_PROXY_HEADER, RefusalReason.UNEXPECTED_PROXY_HEADER)
_NO_LIMIT = nullcontext()


class _MustWaitError(Exception):
    """The next step cannot be taken on the event loop."""


class _NoBytesError(Exception):
    """The peer left without a byte of its own, as a balancer's TCP check does."""


class _ClientSocket:
    """An accepted socket, and the bytes read from it that have still to be passed on."""

    __slots__ = ("buffered", "sock")

    def __init__(self, sock: socket.socket | Socket, buffered: bytes) -> None:
        self.sock, self.buffered = sock, buffered

    @property
    def on_loop(self) -> bool:
        return not isinstance(self.sock, Socket)

    def waitable(self) -> Socket:
        """The socket, for a step that waits. Only a greenlet has one of that kind."""
        if not isinstance(self.sock, Socket):
            raise _MustWaitError
        return self.sock

    def await_bytes(self) -> None:
        if not self.buffered:
            with suppress(ConnectionResetError):
                self.buffered = self.waitable().recv(_READ_BYTES)
            if not self.buffered:
                raise _NoBytesError

    def take_header(self, expected: ProxyProtocol) -> ProxyHeader | None:
        """Read the PROXY header, if there is one, and remove it from `buffered`."""
        try:
            while (parsed := parse_optional_proxy_header(self.buffered)) is None:
                self.buffered += self._recv()
        except ProxyHeaderError as error:
            raise not_admitted(RefusalReason.BAD_PROXY_HEADER, str(error)) from None
        header, size = parsed
        if header is None and expected is ProxyProtocol.REQUIRED:
            explanation = "the balancer sent no PROXY header; see --proxy-protocol"
            raise not_admitted(RefusalReason.BAD_PROXY_HEADER, explanation)
        self.buffered = self.buffered[size:]
        return header

    def take_preamble(self) -> bool:
        """Whether this is a proxy's plain relay. If so, its preamble is removed from `buffered`."""
        while RELAY_PREAMBLE.startswith(self.buffered) and self.buffered != RELAY_PREAMBLE:
            self.buffered += self._recv()
        found = self.buffered.startswith(RELAY_PREAMBLE)
        self.buffered = self.buffered.removeprefix(RELAY_PREAMBLE)
        return found

    def peek_hello(self) -> ClientHello:
        """Read the TLS ClientHello, and leave it in `buffered`."""
        parser, chunks = ClientHelloParser(), [self.buffered]
        try:
            while (hello := parser.feed(chunks[-1])) is None:
                chunks.append(self._recv())
        except ClientHelloError as error:
            if not starts_proxy_header(self.buffered):
                raise not_admitted(RefusalReason.NOT_TLS, str(error)) from None
            explanation = "a PROXY header where none is due; see --load-balancer, --proxy-protocol"
            raise not_admitted(RefusalReason.UNEXPECTED_PROXY_HEADER, explanation) from None
        self.buffered = b"".join(chunks)
        return hello

    def _recv(self) -> bytes:
        if data := self.waitable().recv(_READ_BYTES):
            return data
        raise ConnectionAbortedError("the peer closed the connection")


class Frontend:
    """Takes one process's connections on port 6443 from accept to relay."""

    def __init__(
        self,
        settings: Settings,
        serving: Credentials,
        rules: AdmissionRules,
        table: ConnectionTable,
        upstream: Upstream,
        links: LinkServer,
        peers: PeerTable | None = None,
        await_key: Callable[[str], None] = lambda _: None,
        renewals: Renewals | None = None,
    ) -> None:
        self._await_key, self._renewals = await_key, renewals
        self._settings, self._serving, self._rules = settings, serving, rules
        self._table, self._upstream, self._links = table, upstream, links
        self._peers = peers or PeerTable(settings.balancers)
        self._limits = PendingLimits(on_evict=partial(table.count, ConnectionEvent.EVICTED))
        self._look_up_peer = lru_cache(_CACHED_PEERS)(self._classify_peer)

    @property
    def pending(self) -> int:
        """How many connections wait to be admitted or refused."""
        return self._limits.pending

    def accept(self, sock: socket.socket, peer: Any) -> None:
        """Take a new socket over, without blocking. This is an Acceptor's callback."""
        try:
            received = sock.recv(_READ_BYTES, socket.MSG_DONTWAIT)
        except OSError:
            received = b""
        try:
            self._handle(_ClientSocket(sock, received), peer)
        except _MustWaitError:
            waitable = Socket(sock.family, socket.SOCK_STREAM, 0, sock.detach())
            spawn_job("connection", self._handle_in_greenlet, waitable, received, peer)
        finally:
            sock.close()  # This does nothing once a relay or a greenlet has taken it over.

    def _handle_in_greenlet(self, sock: Socket, received: bytes, peer: Any) -> None:
        with sock:
            self._handle(_ClientSocket(sock, received), peer)

    def _handle(self, client: _ClientSocket, peer: Any) -> None:
        """Admit or refuse a connection, and record which."""
        source, expected = self._look_up_peer(peer[0])
        # A floating address may be a balancer's or a NAT's, unless it is at both ends.
        if source.peer in self._settings.floating_ips and source.peer == _local_ip(client.sock):
            source = self._settings.balancers.source_of(source.peer, None, local=True)
        connection = Connection(source)
        connection.source_port = None if source.address is None else peer[1]
        try:
            start_carrying = self._admit(connection, client, expected)
        except _NoBytesError:
            self._count_peer(connection)
            self._table.count(ConnectionEvent.EMPTY)
        except door.AnsweredError:
            self._count_peer(connection)
        except NotAdmittedError as error:
            self._refuse(connection, error.decision)
        except OSError as error:
            self._refuse(connection, _failure(error))
        else:
            self._count_peer(connection)
            start_carrying()

    def _classify_peer(self, address: str) -> tuple[ClientSource, ProxyProtocol]:
        """The source before any PROXY header is read, and whether this peer should send one."""
        balancers, peer = self._settings.balancers, parse_ip(address)
        return balancers.source_of(peer, None), balancers.header_from(peer)

    def _admit(
        self, connection: Connection, client: _ClientSocket, expected: ProxyProtocol
    ) -> StartCarrying:
        """Find the source, read the ClientHello, and decide. Raises NotAdmittedError or OSError."""
        if expected is not ProxyProtocol.OFF:
            self._read_header(connection, client, expected)
        inside = self._rules.inside(connection.source, time.time())
        with self._pending_slot(connection, client, inside=bool(inside)):
            client.await_bytes()
            if connection.sent_header is None:
                connection.sent_header = bool(starts_proxy_header(client.buffered))
            with _NO_LIMIT if inside else self._limits.throttled(connection.source):
                if client.take_preamble():
                    decision = self._rules.in_place_of_link(connection.source, time.time())
                    return self._admit_relay(connection, client, decision)
                hello, mode = client.peek_hello(), self._settings.mode
                connection.route = choose_route(hello, inside=bool(inside), mode=mode)
                if connection.route is GateRoute.RELAY:
                    # While a greenlet waited, the source may have ceased to be inside.
                    return self._admit_relay(connection, client, inside if client.on_loop else None)
                return self._admit_over_tls(connection, client)

    def _read_header(
        self, connection: Connection, client: _ClientSocket, expected: ProxyProtocol
    ) -> None:
        """Take a balancer's PROXY header, and set the connection's source from it."""
        balancers, peer = self._settings.balancers, connection.source.peer
        with _NO_LIMIT if client.on_loop else self._limits.header_slot(peer, client.waitable()):
            client.await_bytes()
            connection.sent_header = starts_proxy_header(client.buffered) is not False
            header = client.take_header(expected)
            connection.source = balancers.source_of(peer, header)
            connection.source_port = header.source_port if header else None

    def _pending_slot(
        self, connection: Connection, client: _ClientSocket, *, inside: bool
    ) -> AbstractContextManager[None]:
        """Hold a pending slot. An inside client needs none for as long as it does not wait."""
        if inside and client.on_loop:
            return _NO_LIMIT
        return self._limits.admission_slot(connection, client.waitable(), inside=inside)

    def _admit_relay(
        self, connection: Connection, client: _ClientSocket, decision: GateDecision | None = None
    ) -> StartCarrying:
        """Decide on a connection whose TLS goes to the API server untouched.

        Pass a `decision` only if nothing has waited since the rules made it.
        """
        connection.route = GateRoute.RELAY
        decision = decision or self._rules.relay(connection.source, time.time())
        if not decision.lets_in:
            raise NotAdmittedError(decision)
        return partial(self._start_relay, connection, decision, client)

    def _admit_over_tls(self, connection: Connection, client: _ClientSocket) -> StartCarrying:
        """Decide on a link or a door connection, whose TLS ends in the gate."""
        sock, bundle = client.waitable(), self._serving.bundle()
        is_link = connection.route is GateRoute.LINK
        if bundle is None or not bundle.chain:
            if is_link and self._rules.relay(connection.source, time.time()).lets_in:
                return self._admit_relay(connection, client)  # The proxy finds a bare API server.
            problem = self._serving.problem or "there is no --cert"
            raise not_admitted(RefusalReason.NO_CERTIFICATE, problem)
        if is_link:
            return self._links.admit(connection, sock, client.buffered, bundle)
        admitted = door.handle_connect(
            connection, sock, client.buffered, bundle, self._rules, self._await_key, self._renewals
        )
        return partial(self._start_door_relay, connection, *admitted)

    def _start_relay(
        self, connection: Connection, decision: GateDecision, client: _ClientSocket
    ) -> None:
        end = SocketEnd(client.sock, client.buffered)
        if server := self._upstream.connect_at_once(connection.source):
            self._join(connection, decision, end, server)
        else:
            spawn_job("connection", self._dial_and_join, connection, decision, end)

    def _dial_and_join(self, connection: Connection, decision: GateDecision, client: End) -> None:
        if server := self._upstream.connect(connection.source):
            self._join(connection, decision, client, server)
        else:
            self._record_unreachable(connection, decision)
            client.abort(UNREACHABLE)

    def _start_door_relay(
        self, connection: Connection, decision: GateDecision, tls: TlsSocket, early: bytes
    ) -> None:
        if server := self._upstream.connect(connection.source):
            self._join(connection, decision, tls.into_end(early), server, ESTABLISHED)
        else:
            self._record_unreachable(connection, decision)
            door.send_and_linger(tls, _UNREACHABLE_REPLY)

    def _join(
        self,
        connection: Connection,
        decision: GateDecision,
        client: End,
        server: End,
        first_reply: bytes = b"",
    ) -> None:
        self._table.admit(connection, decision)
        on_close = partial(self._on_relay_closed, connection)
        connection.traffic.add(join(client, server, on_close, reply=first_reply))

    def _on_relay_closed(self, connection: Connection, relay: Relay) -> None:
        connection.traffic.remove(relay)
        self._table.close(connection, relay.cause)

    def _record_unreachable(self, connection: Connection, decision: GateDecision) -> None:
        self._table.admit(connection, decision)
        self._table.close(connection, UNREACHABLE)

    def _refuse(self, connection: Connection, decision: GateDecision) -> None:
        self._count_peer(connection, turned_away=decision.reason in _HEADER_REFUSALS)
        self._table.refuse(connection, decision)

    def _count_peer(self, connection: Connection, *, turned_away: bool = False) -> None:
        self._peers.count_connection(
            connection.source.peer,
            time.time(),
            header=connection.sent_header,
            hello=connection.route is not GateRoute.NONE,
            turned_away=turned_away,
        )


def _local_ip(sock: socket.socket | Socket) -> IPAddress:
    return parse_ip(sock.getsockname()[0])


def _failure(error: OSError) -> GateDecision:
    """The refusal to record for a connection that broke before it was admitted."""
    if isinstance(error, TimeoutError):
        reason = RefusalReason.TIMEOUT
    elif isinstance(error, TlsError):
        reason = RefusalReason.TLS_FAILED
    else:
        reason = RefusalReason.ABANDONED
    return GateDecision(GateVerdict.REFUSED, reason, describe(error))
