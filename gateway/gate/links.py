"""Links from proxies. Their streams reach the local API server, and they are told how it is."""

import socket
import time
from collections.abc import Callable
from functools import partial

import gevent
from gevent.event import Event

from gateway.gate.ledger import Ledger
from gateway.gate.readiness import ReadinessMonitor
from gateway.gate.rules import Rules
from gateway.gate.upstream import UNREACHABLE, Upstream
from gateway.gate.verdict import Decision
from gateway.gate.visit import TurnedAwayError, Visit
from kubegate.cluster.identity import node_name
from kubegate.cluster.member_watcher import MemberWatcher
from kubegate.link.connection import ALPN, CONTROL_AUTHORITY, Link, LinkClosedError
from kubegate.link.control import ControlStream
from kubegate.link.keepalive import KeepaliveConfig
from kubegate.link.messages import Draining, Hello, MemberList, Message, Refusal, Role
from kubegate.link.stream import Stream
from kubegate.runtime.errors import describe
from kubegate.runtime.tasks import spawn_job
from kubegate.wire.address import HostPort
from kubegate.wire.certificates import TlsBundle, server_context
from kubegate.wire.ends import join
from kubegate.wire.sockets import Socket
from kubegate.wire.tls import TlsSocket

# The proxy watches for silence far more closely. This only clears up after a node that is gone.
PACE = KeepaliveConfig(busy=10, idle=30, timeout=15)
# A draining link is closed once it is idle, but not so soon that it crosses a new stream.
IDLE_SECONDS = 0.5
HELLO_SECONDS = 5.0
_PUSHES_PER_TURN = 200


class _Proxy:
    """One link. It carries nothing until `admitted`."""

    __slots__ = ("_control", "_settled", "admitted", "link", "visit")

    def __init__(
        self, visit: Visit, tls: TlsSocket, carry: Callable[[Visit, Stream], None]
    ) -> None:
        self.visit, self.admitted = visit, False
        self._control: ControlStream | None = None
        self._settled = Event()
        self.link = visit.link = Link(
            tls.into_end(),
            opens=False,
            keepalive=PACE,
            on_stream=partial(self._on_stream, carry),
            on_close=lambda _: self._settled.set(),
            preauth=True,
        )

    def _on_stream(self, carry: Callable[[Visit, Stream], None], stream: Stream) -> None:
        if stream.authority == CONTROL_AUTHORITY and self._control is None:
            self._control = ControlStream.accept(stream)
            self._settled.set()
        elif self.admitted:
            carry(self.visit, stream)
        else:
            stream.refuse(403, "the link has not been admitted")

    def await_control(self) -> ControlStream:
        self._settled.wait()
        if self._control is None:
            raise LinkClosedError(self.link.cause)
        return self._control


class Links:
    def __init__(
        self,
        own: HostPort,
        roster: MemberWatcher,
        monitor: ReadinessMonitor,
        rules: Rules,
        ledger: Ledger,
        upstream: Upstream,
    ) -> None:
        self._own, self._roster, self._monitor = own, roster, monitor
        self._rules, self._ledger, self._upstream = rules, ledger, upstream
        self._controls: dict[Link, ControlStream] = {}
        self._draining: Draining | None = None

    def greet(
        self, visit: Visit, sock: Socket, early: bytes, material: TlsBundle
    ) -> Callable[[], None]:
        """Hear a proxy's hello, and return what serves its link to the end.

        Raises TurnedAwayError, or an OSError. The caller sets the deadline.
        """
        context = server_context(
            material, (ALPN,), client_certificate="optional" if material.authorities else "none"
        )
        tls = TlsSocket(sock, context, server_side=True, early=early)
        tls.handshake()
        visit.node = node_name(tls.peer_certificate)
        proxy = _Proxy(visit, tls, self._carry)
        try:
            control = proxy.await_control()
            ticket = control.receive_hello(HELLO_SECONDS).ticket or ""
            decision = self._rules.link(visit.source, visit.node, ticket, time.time())
            if not decision.lets_in:
                control.send(Refusal(decision.explanation))
                raise TurnedAwayError(decision)
        except BaseException:
            proxy.link.close("the link was not admitted")
            raise
        return partial(self._attend, proxy, control, decision)

    def push_members(self) -> None:
        self._push(lambda: MemberList(self._roster.members))

    def push_readiness(self) -> None:
        self._push(lambda: self._monitor.state)

    def drain(self, *, replaced: bool = False) -> None:
        """Tell the proxies to open new streams elsewhere, and unless `replaced` to move the rest.

        A replaced gate calls this again, without `replaced`, shortly before it exits.
        """
        if self._draining is None:
            spawn_job("close idle links", self._close_idle_links)
        self._draining = message = Draining(replaced)
        self._push(lambda: self._draining or message)

    def _attend(self, proxy: _Proxy, control: ControlStream, decision: Decision) -> None:
        link, cause = proxy.link, "internal error"
        self._ledger.admit(proxy.visit, decision)
        try:
            proxy.admitted, self._controls[link] = True, control
            link.lift_preauth_limit()
            self._introduce(control)
            while True:
                control.receive()  # A proxy has no more to say, but the link's end shows here.
        except OSError as error:
            cause = link.cause or describe(error)
        finally:
            del self._controls[link]
            proxy.visit.end(cause)
            self._ledger.close(proxy.visit, cause)

    def _introduce(self, control: ControlStream) -> None:
        addresses = self._roster.own_addresses()
        links = len(self._controls)
        control.send(Hello(socket.gethostname(), Role.GATE, self._own, None, addresses, links))
        control.send(MemberList(self._roster.members))
        if self._draining is not None:
            control.send(self._draining)
        control.send(self._monitor.state)

    def _carry(self, visit: Visit, stream: Stream) -> None:
        server = self._upstream.connect()
        if server is None:
            stream.refuse(503, UNREACHABLE)
        else:
            stream.accept()
            visit.keep(join(stream, server, visit.settle))

    def _push(self, current: Callable[[], Message]) -> None:
        """In batches, which each ask afresh, so that an older push never overwrites a newer one."""

        def send_to_all() -> None:
            controls = list(self._controls.values())
            for first in range(0, len(controls), _PUSHES_PER_TURN):
                message = current()
                for control in controls[first : first + _PUSHES_PER_TURN]:
                    control.send(message)
                gevent.sleep(0.001)

        spawn_job("push to proxies", send_to_all)

    def _close_idle_links(self) -> None:
        while True:
            idle = [link for link in self._controls if not link.stream_count]
            gevent.sleep(IDLE_SECONDS)
            for link in idle:
                if not link.stream_count:
                    link.close("the gate is stopping")
