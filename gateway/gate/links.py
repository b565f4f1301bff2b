"""Links from proxies: admits each, relays its streams to the API server, and keeps it informed."""

import socket
import time
from collections.abc import Callable
from functools import partial

import gevent

from gateway.gate.balancer import ClientSource
from gateway.gate.connections import Connection, ConnectionTable
from gateway.gate.rules import AdmissionRules, GateDecision, NotAdmittedError
from gateway.gate.upstream import UNREACHABLE, ReadinessMonitor, Upstream
from gateway.tickets.link_proof import proven_key
from kubegate.cluster.identity import node_name
from kubegate.cluster.member_watcher import MemberWatcher
from kubegate.link.connection import ALPN, Link
from kubegate.link.control import ControlStream
from kubegate.link.handshake import WaitingPeer, await_hello
from kubegate.link.keepalive import KeepaliveConfig
from kubegate.link.messages import Draining, Hello, MemberList, Message, RelayOffer, Renewal, Role
from kubegate.link.proof import proof_claims
from kubegate.link.stream import Stream
from kubegate.runtime.tasks import spawn_job
from kubegate.wire.address import HostPort
from kubegate.wire.certificates import TlsBundle, server_context
from kubegate.wire.ends import join
from kubegate.wire.sockets import Socket
from kubegate.wire.tls import TlsSocket

# The proxy watches for silence far more closely. This only clears up after a node that is gone.
KEEPALIVE = KeepaliveConfig(busy=10, idle=30, timeout=15)
# A draining link is closed once it is idle, but not so soon that it crosses a new stream.
IDLE_SECONDS = 0.5
HELLO_SECONDS = 5.0
_BROADCAST_BATCH = 200  # Other work gets a turn between batches.


class LinkServer:
    """The gate's end of every proxy's link.

    `own` is the address that it gives in its hello. `await_key` waits for an issuer's new key, if
    a ticket needs one. `offers_relays` is for a gate of one process, for which a link speaks.
    """

    def __init__(
        self,
        own: HostPort,
        members: MemberWatcher,
        monitor: ReadinessMonitor,
        rules: AdmissionRules,
        table: ConnectionTable,
        upstream: Upstream,
        await_key: Callable[[str], None] = lambda _: None,
        offers_relays: bool = False,
    ) -> None:
        self._offers_relays = offers_relays
        self._await_key = await_key
        self._own, self._members, self._monitor = own, members, monitor
        self._rules, self._table, self._upstream = rules, table, upstream
        self._controls: dict[Link, ControlStream] = {}
        self._offers: dict[Link, RelayOffer | None] = {}  # The last, to each proxy that takes them.
        self._draining: Draining | None = None
        self.proxies: dict[Link, tuple[str, str]] = {}
        """The Node and the release of each proxy that a certificate names."""

    def admit(
        self, connection: Connection, sock: Socket, early: bytes, bundle: TlsBundle
    ) -> Callable[[], None]:
        """Terminate TLS, read the proxy's hello and decide. Returns a call that serves the link.

        Raises NotAdmittedError, or an OSError. The caller sets the deadline.
        """
        context = server_context(
            bundle, (ALPN,), client_certificate="optional" if bundle.authorities else "none"
        )
        tls = TlsSocket(sock, context, server_side=True, early=early)
        tls.handshake()
        connection.node = node_name(tls.peer_certificate)
        to_prove = proof_claims(tls)
        proxy = await_hello(
            tls.into_end(),
            expect=Role.PROXY,
            keepalive=KEEPALIVE,
            timeout=HELLO_SECONDS,
            on_link=connection.set_link,
        )
        try:
            self._await_key(ticket := proxy.hello.ticket or "")
            key = connection.client_key = proven_key(proxy.hello.proof, to_prove)
            decision = self._rules.link(
                connection.source, connection.node, ticket, time.time(), key
            )
        except BaseException:
            proxy.link.close("internal error")
            raise
        if not decision.lets_in:
            proxy.refuse(decision.explanation)
            raise NotAdmittedError(decision)
        return partial(self._serve, connection, proxy, decision)

    def push_members(self) -> None:
        """Send every proxy the list of control planes."""
        self._broadcast(lambda: MemberList(self._members.members))

    def push_readiness(self) -> None:
        """Send every proxy the API server's readiness."""
        self._broadcast(lambda: self._monitor.state)

    def drain(self, *, replaced: bool = False) -> None:
        """Tell the proxies to open new streams elsewhere, and unless `replaced` to move the rest.

        A replaced gate calls this again, without `replaced`, shortly before it exits.
        """
        if self._draining is None:
            spawn_job("close idle links", self._close_idle_links)
        self._draining = message = Draining(replaced)
        self._broadcast(lambda: self._draining or message)

    def _serve(self, connection: Connection, proxy: WaitingPeer, decision: GateDecision) -> None:
        """Answer an admitted proxy's hello, and return when its link has closed."""
        link, control = proxy.link, proxy.control
        self._table.admit(connection, decision)
        self._controls[link] = control
        if connection.node:
            self.proxies[link] = connection.node, proxy.hello.release
        try:
            addresses, links = self._members.own_addresses(), len(self._controls)
            hello = Hello(socket.gethostname(), Role.GATE, self._own, None, addresses, links)
            proxy.admit(hello, partial(self._relay_stream, connection))
            control.send(MemberList(self._members.members))
            if proxy.hello.plain_relay and self._offers_relays:
                self._offers[link] = None
                connection.on_review = partial(self._offer_relay, link, connection.source)
                connection.on_review()
            if self._draining is not None:
                control.send(self._draining)
            control.send(self._monitor.state)
            proxy.receive_until_closed(partial(self._on_message, connection))
        finally:
            cause = link.cause or "internal error"
            del self._controls[link]
            self.proxies.pop(link, None)
            self._offers.pop(link, None)
            connection.end(cause)
            self._table.close(connection, cause)

    def _offer_relay(self, link: Link, source: ClientSource) -> None:
        """Tell a proxy whether its clients may use plain relays, unless it knows."""
        offer = RelayOffer(self._rules.in_place_of_link(source, time.time()).lets_in)
        if offer != self._offers[link]:
            self._offers[link] = offer
            self._controls[link].send(offer)

    def _on_message(self, connection: Connection, message: Message) -> None:
        if isinstance(message, Renewal) and connection.decision.ticket is not None:
            self._await_key(message.ticket)
            source, key = connection.source, connection.client_key
            shown = self._rules.check_ticket(source, message.ticket, time.time(), key)
            self._table.renew(connection, shown)

    def _relay_stream(self, connection: Connection, stream: Stream) -> None:
        server = self._upstream.connect(connection.source)
        if server is None:
            stream.refuse(503, UNREACHABLE)
        else:
            stream.accept()
            connection.traffic.add(join(stream, server, connection.traffic.remove))

    def _broadcast(self, current: Callable[[], Message]) -> None:
        """Send a message to every proxy, in the background.

        Each batch calls `current` afresh, so a slow broadcast never undoes a newer one.
        """

        def send_to_all() -> None:
            controls = list(self._controls.values())
            for first in range(0, len(controls), _BROADCAST_BATCH):
                message = current()
                for control in controls[first : first + _BROADCAST_BATCH]:
                    control.send(message)
                gevent.sleep(0.001)

        spawn_job("push to proxies", send_to_all)

    def _close_idle_links(self) -> None:
        """A proxy that takes offers closes its own link: only it knows if it has plain relays."""
        while True:
            ours = self._controls.keys() - self._offers.keys()
            idle = [link for link in ours if not link.stream_count]
            gevent.sleep(IDLE_SECONDS)
            for link in idle:
                if not link.stream_count:
                    link.close("the gate is stopping")
