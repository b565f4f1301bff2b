"""The agents' port: from a TCP connection to a link in the fleet, and that link's life."""

import logging
import socket
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from gateway.tunnel.fleet import Agent, Fleet
from gateway.tunnel.metrics import Metrics
from gateway.tunnel.settings import Settings
from kubegate.cluster.identity import Credentials, node_name, relay_name
from kubegate.cluster.member_watcher import MemberWatcher
from kubegate.link.connection import ALPN, Link
from kubegate.link.control import ControlStream
from kubegate.link.dials import tunnel_keepalive
from kubegate.link.messages import MAX_MEMBERS, Draining, Hello, Member, MemberList, Refusal, Role
from kubegate.runtime import log
from kubegate.runtime.errors import describe
from kubegate.wire.address import IPAddress, parse_ip
from kubegate.wire.certificates import server_context
from kubegate.wire.lobby import Lobby, party_of
from kubegate.wire.sockets import Socket, deadline
from kubegate.wire.tls import TlsSocket

# No source has a lower bound: after a restart a whole fleet may come from one balancer's address.
MAX_HANDSHAKES = 2048
HANDSHAKE_SECONDS = 8.0
HELLO_SECONDS = 8.0
MAX_GREETINGS = 64  # Links with one name that are past the handshake and owe their hello.


class _TurnedAwayError(ConnectionError):
    """`reason` is a metric label, and the message a sentence for the agent's operator."""

    def __init__(self, reason: str, sentence: str) -> None:
        super().__init__(sentence)
        self.reason = reason


class Reception:
    def __init__(
        self,
        settings: Settings,
        credentials: Credentials,
        fleet: Fleet,
        roster: MemberWatcher,
        metrics: Metrics,
    ) -> None:
        self._settings, self._credentials = settings, credentials
        self._fleet, self._roster, self._metrics = fleet, roster, metrics
        self._lobby = Lobby(MAX_HANDSHAKES, HANDSHAKE_SECONDS)
        self._greetings: Counter[str] = Counter()
        self._draining = False
        self._refusals = log.Summary("link refused")
        self._arrivals = log.Summary("agent linked", level=logging.INFO, burst=100)
        self._departures = log.Summary("agent lost", burst=100)

    def members(self) -> Sequence[Member]:
        announced = {address: Member(address) for address in self._settings.also_announce}
        listed = {member.address: member for member in self._roster.members}
        return list((announced | listed).values())[:MAX_MEMBERS]

    def push_members(self) -> None:
        message = MemberList(tuple(self.members()))
        for agent in self._fleet:
            agent.control.send(message)

    def drain(self) -> None:
        self._draining = True
        for agent in self._fleet:
            agent.control.send(Draining())

    def serve(self, sock: Socket, peer: Any) -> None:
        source = parse_ip(peer[0])
        try:
            agent = self._admit(sock, source)
        except _TurnedAwayError as refusal:
            self._metrics.links_refused.labels(refusal.reason).inc()
            self._refusals.add(refusal.reason, source=source, error=str(refusal))
            return
        if agent is not None:
            self._attend(agent)

    def _admit(self, sock: Socket, source: IPAddress) -> Agent | None:
        """None if the agent leaves unannounced: it does when it already holds this tunnel."""
        tls = self._handshake(sock, source)
        certificate = tls.peer_certificate
        node, relay = node_name(certificate), relay_name(certificate)
        with self._greeting_of(node or relay or ""):
            link = Link(
                tls.into_end(), opens=True, keepalive=tunnel_keepalive(self._settings.silence)
            )
            try:
                control, hello = self._greet(link, self._objection(node, relay))
            except OSError as error:
                left = link.closed and link.round_trip is not None
                link.close("it was not admitted")
                if isinstance(error, _TurnedAwayError):
                    raise
                if left:
                    return None
                raise _TurnedAwayError("hello", describe(error)) from None
        return Agent(node or relay or "", node is None, source, link, control, hello.release)

    @contextmanager
    def _greeting_of(self, name: str) -> Iterator[None]:
        if self._greetings[name] >= MAX_GREETINGS:
            raise _TurnedAwayError("too_many", f"{name} is opening {MAX_GREETINGS} links already")
        self._greetings[name] += 1
        try:
            yield
        finally:
            self._greetings[name] -= 1
            if not self._greetings[name]:
                del self._greetings[name]

    def _greet(self, link: Link, objection: _TurnedAwayError | None) -> tuple[ControlStream, Hello]:
        with deadline(HELLO_SECONDS, "the agent's hello"):
            control = ControlStream.open(link, HELLO_SECONDS)
            if objection is not None:
                control.send(Refusal(str(objection)))
                raise objection
            return control, control.greet(self._hello(), HELLO_SECONDS)

    def _handshake(self, sock: Socket, source: IPAddress) -> TlsSocket:
        material = self._credentials.material()
        if material is None or not (material.chain and material.authorities):
            raise _TurnedAwayError("no_certificate", self._credentials.problem or "no CA")
        context = server_context(material, (ALPN,), client_certificate="required")
        tls = TlsSocket(sock, context, server_side=True)
        try:
            with self._lobby.seat(party_of(source), sock):
                tls.handshake()
        except OSError as error:
            raise _TurnedAwayError("handshake", describe(error)) from None
        if tls.alpn != ALPN:
            raise _TurnedAwayError("protocol", f"the peer does not speak {ALPN}")
        return tls

    def _objection(self, node: str | None, relay: str | None) -> _TurnedAwayError | None:
        if relay and not self._settings.accept_relays:
            sentence = "this tunnel takes no relays; start kubegate tunnel with --accept-relays"
            return _TurnedAwayError("relay", sentence)
        if not (node or relay):
            sentence = "the certificate is neither a kubelet's (O=system:nodes) nor a relay's"
            return _TurnedAwayError("identity", sentence)
        return None

    def _hello(self) -> Hello:
        return Hello(
            socket.gethostname(),
            Role.TUNNEL,
            self._settings.address,
            addresses=self._roster.own_addresses(),
            links=len(self._fleet),
        )

    def _attend(self, agent: Agent) -> None:
        kind = "relay" if agent.is_relay else "node"
        self._fleet.add(agent)
        cause = "internal error"
        try:
            self._metrics.links_opened.inc()
            self._arrivals.add(kind, name=agent.name, source=agent.source)
            agent.control.send(MemberList(tuple(self.members())))
            if self._draining:
                agent.control.send(Draining())
            while True:
                if isinstance(agent.control.receive(), Draining):
                    self._fleet.withdraw(agent, "the agent was stopped")
        except OSError as error:
            cause = agent.link.cause or describe(error)
        finally:
            agent.link.close(cause)
            if not self._draining:
                self._departures.add(kind, name=agent.name, cause=cause, stopped=agent.draining)
            self._fleet.remove(agent, f"its link ended: {cause}")
