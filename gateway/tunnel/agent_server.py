"""Serves the agents' port: authenticates each connection, and runs its link until it ends."""

import logging
import socket
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from gateway.tunnel.agent_registry import AgentLink, AgentRegistry
from gateway.tunnel.metrics import Metrics
from gateway.tunnel.replicas import Replicas
from gateway.tunnel.settings import Settings
from gateway.tunnel.token_rules import NO_RELAYS, LoginError
from gateway.tunnel.wind_down import wind_down
from kubegate.cluster.identity import Credentials, node_name, relay_name
from kubegate.cluster.member_watcher import MemberWatcher
from kubegate.link.connection import ALPN
from kubegate.link.dials import tunnel_keepalive
from kubegate.link.handshake import Peer, PeerLeftError, send_hello, send_refusal
from kubegate.link.messages import (
    MAX_MEMBERS,
    Draining,
    Hello,
    Member,
    MemberList,
    Message,
    Report,
    Role,
)
from kubegate.runtime import log
from kubegate.runtime.errors import describe
from kubegate.runtime.tasks import spawn_job
from kubegate.wire.address import IPAddress, parse_ip
from kubegate.wire.certificates import server_context
from kubegate.wire.pending import PendingLimiter, source_key
from kubegate.wire.sockets import Socket
from kubegate.wire.tls import TlsSocket

if TYPE_CHECKING:
    from gateway.tunnel.token_login import TokenAgent, TokenLogin

# No source has a lower bound: after a restart a whole fleet may come from one balancer's address.
MAX_HANDSHAKES = 2048
HANDSHAKE_SECONDS = 8.0  # For TLS, and for the login of an agent that has a token.
HELLO_SECONDS = 8.0
MAX_AWAITING_HELLO = 64  # Connections with one name that are past TLS and still owe their hello.
_FIRST_READ = 2048  # A ClientHello fits. The buffer is held while the peer is silent.


class _NotAdmittedError(ConnectionError):
    """A connection became no link. `reason` is a metric label, and the message is for people."""

    def __init__(self, reason: str, sentence: str) -> None:
        super().__init__(sentence)
        self.reason = reason


class AgentServer:
    """Turns connections into entries of the registry, and sends the agents control messages."""

    def __init__(
        self,
        settings: Settings,
        credentials: Credentials,
        registry: AgentRegistry,
        member_watcher: MemberWatcher | Replicas,
        metrics: Metrics,
        tokens: "TokenLogin | None" = None,
    ) -> None:
        self._settings, self._credentials = settings, credentials
        self._registry, self._member_watcher, self._metrics = registry, member_watcher, metrics
        self._tokens = tokens
        self._by_token: dict[AgentLink, TokenAgent] = {}
        self._pending = PendingLimiter(MAX_HANDSHAKES, HANDSHAKE_SECONDS)
        self._awaiting_hello: Counter[str] = Counter()
        self._draining = False
        self.on_report: Callable[[AgentLink, Report], object] = lambda agent, report: None
        self._refusals = log.RateLimited("link refused")
        self._arrivals = log.RateLimited("agent linked", level=logging.INFO, burst=100)
        self._departures = log.RateLimited("agent lost", burst=100)

    def members(self) -> Sequence[Member]:
        """The tunnels that agents are told of: those of --announce, and the cluster's."""
        announced = {address: Member(address) for address in self._settings.also_announce}
        listed = {member.address: member for member in self._member_watcher.members}
        return list((announced | listed).values())[:MAX_MEMBERS]

    def push_members(self) -> None:
        self._broadcast(self._member_list())

    def close_revoked(self) -> None:
        """Close the links whose token's pod or account has gone. Call it regularly."""
        assert self._tokens is not None
        for agent, cause in self._tokens.revoked(self._by_token):
            agent.link.close(cause)

    def drain(self) -> None:
        self._draining = True
        self._broadcast(Draining())

    def serve(self, sock: Socket, address: Any) -> None:
        """Handle one accepted connection, for as long as its link lasts."""
        source = parse_ip(address[0])
        try:
            agent, peer = self._admit(sock, source)
        except PeerLeftError:
            pass  # An agent leaves when it finds that it has a link to this tunnel already.
        except _NotAdmittedError as refusal:
            self._metrics.links_refused.labels(refusal.reason).inc()
            self._refusals.add(refusal.reason, source=source, error=str(refusal))
        else:
            self._run(agent, peer)

    def _member_list(self) -> MemberList:
        return MemberList(tuple(self.members()), self._settings.lease_namespace is not None)

    def _broadcast(self, message: Message) -> None:
        for agent in self._registry:
            agent.control.send(message)

    def _admit(self, sock: Socket, source: IPAddress) -> tuple[AgentLink, Peer]:
        tls, proved = self._authenticate(sock, source)
        if proved is None:
            return self._admit_by_certificate(tls, source)
        with self._hello_slot(proved.name):
            peer = self._exchange_hellos(tls)
        agent = _agent_link(proved.name, proved.is_relay_agent, source, peer, proved.created_at)
        self._by_token[agent] = proved
        return agent, peer

    def _admit_by_certificate(self, tls: TlsSocket, source: IPAddress) -> tuple[AgentLink, Peer]:
        certificate = tls.peer_certificate
        node, relay = node_name(certificate), relay_name(certificate)
        name = node or relay or ""
        with self._hello_slot(name):
            if refusal := self._refusal_of(node, relay):
                with suppress(OSError):
                    send_refusal(tls.into_end(), str(refusal), timeout=HELLO_SECONDS)
                raise refusal
            peer = self._exchange_hellos(tls)
        assert certificate is not None
        issued_at = certificate.not_valid_before_utc.timestamp()
        return _agent_link(name, node is None, source, peer, issued_at), peer

    def _authenticate(
        self, sock: Socket, source: IPAddress
    ) -> "tuple[TlsSocket, TokenAgent | None]":
        """Do the handshake, and the login of a peer that shows no certificate."""
        bundle, tokens = self._credentials.bundle(), self._tokens
        if bundle is None or not (bundle.chain and bundle.authorities):
            raise _NotAdmittedError("no_certificate", self._credentials.problem or "no CA")
        context = server_context(
            bundle, (ALPN,), client_certificate="optional" if tokens else "required"
        )
        try:
            with self._pending.slot(source_key(source), sock):
                # A peer that sends nothing gets no TLS state, which is most of what it would cost.
                tls = TlsSocket(sock, context, server_side=True, early=sock.recv(_FIRST_READ))
                tls.handshake()
                if tokens and tls.alpn == ALPN and tls.peer_certificate is None:
                    return tls, tokens.serve(tls, accept_relays=self._settings.accept_relays)
        except LoginError as error:
            raise _NotAdmittedError("token", str(error)) from None
        except OSError as error:
            raise _NotAdmittedError("handshake", describe(error)) from None
        if tls.alpn != ALPN:
            raise _NotAdmittedError("protocol", f"the peer does not speak {ALPN}")
        return tls, None

    @contextmanager
    def _hello_slot(self, name: str) -> Iterator[None]:
        """Count the block against the MAX_AWAITING_HELLO of this name."""
        if self._awaiting_hello[name] >= MAX_AWAITING_HELLO:
            sentence = f"{name} is opening {MAX_AWAITING_HELLO} links already"
            raise _NotAdmittedError("too_many", sentence)
        self._awaiting_hello[name] += 1
        try:
            yield
        finally:
            self._awaiting_hello[name] -= 1
            if not self._awaiting_hello[name]:
                del self._awaiting_hello[name]

    def _refusal_of(self, node: str | None, relay: str | None) -> _NotAdmittedError | None:
        """Why a certificate with these names gets no link, or None if it does."""
        if relay and not self._settings.accept_relays:
            return _NotAdmittedError("relay", NO_RELAYS)
        if not (node or relay):
            sentence = "the certificate is neither a kubelet's (O=system:nodes) nor a relay's"
            return _NotAdmittedError("identity", sentence)
        return None

    def _exchange_hellos(self, tls: TlsSocket) -> Peer:
        hello = Hello(
            socket.gethostname(),
            Role.TUNNEL,
            self._settings.address,
            addresses=self._member_watcher.own_addresses(),
            links=len(self._registry),
        )
        keepalive = tunnel_keepalive(self._settings.silence_timeout)
        try:
            return send_hello(
                tls.into_end(), hello, expect=Role.AGENT, keepalive=keepalive, timeout=HELLO_SECONDS
            )
        except PeerLeftError:
            raise
        except OSError as error:
            raise _NotAdmittedError("hello", describe(error)) from None

    def _run(self, agent: AgentLink, peer: Peer) -> None:
        kind = "relay" if agent.is_relay_agent else "node"
        self._registry.add(agent)
        try:
            self._metrics.links_opened.inc()
            self._arrivals.add(kind, name=agent.name, source=agent.source)
            peer.control.send(self._member_list())
            if self._draining:
                peer.control.send(Draining())
            peer.receive_until_closed(partial(self._on_message, agent))
        finally:
            peer.link.close("internal error")
            self._by_token.pop(agent, None)
            cause = peer.link.cause
            if not self._draining:
                self._departures.add(kind, name=agent.name, cause=cause, stopped=agent.draining)
            self._registry.remove(agent, f"its link ended: {cause}")

    def _on_message(self, agent: AgentLink, message: Message) -> None:
        if isinstance(message, Draining):
            if message.within and not agent.draining:
                spawn_job("wind down", wind_down, agent.link, message.within)
            self._registry.withdraw(agent, "the agent was stopped")
        elif isinstance(message, Report):
            self.on_report(agent, message)


def _agent_link(
    name: str, is_relay_agent: bool, source: IPAddress, peer: Peer, issued_at: float
) -> AgentLink:
    release = peer.hello.release
    return AgentLink(
        name, is_relay_agent, source, peer.link, peer.control, release, issued_at=issued_at
    )
