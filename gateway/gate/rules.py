"""Who gets in, and by which route. It does no I/O: each answer follows from its inputs alone."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Protocol

from gateway.gate.balancer import ClientSource, within
from gateway.gate.settings import Mode, Settings
from gateway.oidc.jwks import KeySet
from gateway.tickets.kubeconfig import DOOR_NAME
from gateway.tickets.policy import Policy
from gateway.tickets.ticket import Ticket
from gateway.tickets.verify import Reason, TicketRefusedError, ends_at, recheck, verify
from kubegate.cluster.topology import Topology
from kubegate.link.connection import ALPN
from kubegate.wire.address import parse_ip
from kubegate.wire.client_hello import ClientHello


class GateRoute(StrEnum):
    """The way in which a connection is served. Logs and metrics call it `path`."""

    NONE = "none"  # The connection ended before it had sent its ClientHello.
    RELAY = "relay"  # Its TLS goes to the API server untouched.
    DOOR = "door"  # An HTTPS CONNECT with a ticket comes first.
    LINK = "link"  # A proxy's link, whose streams go to the API server.


class GateVerdict(StrEnum):
    """Whether a connection is let in."""

    ADMITTED = "admitted"
    AUDITED = "audited"  # Let in, though `enforce` would have refused it.
    REFUSED = "refused"


class AdmitReason(StrEnum):
    """Why a connection is admitted."""

    INSIDE = "inside"
    ADMISSION = "admission"  # Inside for a while, by `kubegate admit`.
    NODE = "node"
    TICKET = "ticket"


class RefusalReason(StrEnum):
    """Why a connection is refused, when it is not for its ticket."""

    ABANDONED = "abandoned"
    BAD_PROXY_HEADER = "bad_proxy_header"
    BAD_REQUEST = "bad_request"
    NO_CERTIFICATE = "no_serving_certificate"
    NOT_TLS = "not_tls"
    SOURCE = "source_not_allowed"
    THROTTLED = "throttled"
    TIMEOUT = "timeout"
    TLS_FAILED = "tls_failed"
    UNEXPECTED_PROXY_HEADER = "unexpected_proxy_header"
    UNKNOWN_NODE = "unknown_node"


@dataclass(frozen=True, slots=True)
class GateDecision:
    """The verdict on one connection, and the reason for it."""

    verdict: GateVerdict
    reason: str
    """An AdmitReason, a RefusalReason or a ticket's Reason: a fixed set, fit for a metric."""
    explanation: str = ""
    """Why it is refused, for the client and the log. It holds no secret."""
    ticket: Ticket | None = None
    """The ticket that it showed, if a trusted key signed it."""
    shown_at: float | None = field(default=None, compare=False)
    """When that ticket was accepted. An issuer's session counts from then."""
    first_ticket: Ticket | None = None
    """After a renewal, the ticket with which the connection was opened."""

    @property
    def lets_in(self) -> bool:
        return self.verdict is not GateVerdict.REFUSED


_INSIDE = GateDecision(GateVerdict.ADMITTED, AdmitReason.INSIDE)
_ADMISSION = GateDecision(GateVerdict.ADMITTED, AdmitReason.ADMISSION)
_NODE = GateDecision(GateVerdict.ADMITTED, AdmitReason.NODE)
_OUTSIDE = GateDecision(
    GateVerdict.REFUSED, Reason.MISSING, "its address is not inside the cluster"
)
_LINK_ONLY = GateDecision(
    GateVerdict.REFUSED, RefusalReason.SOURCE, "a proxy outside the cluster must use its link"
)
_LOOPBACK = (parse_ip("127.0.0.1"), parse_ip("::1"))


class NotAdmittedError(Exception):
    """The connection is refused. Any reply that the client should get has been sent."""

    def __init__(self, decision: GateDecision) -> None:
        super().__init__(decision.explanation)
        self.decision = decision


def not_admitted(reason: RefusalReason, explanation: str) -> NotAdmittedError:
    """Make the error that refuses a connection for this reason."""
    return NotAdmittedError(GateDecision(GateVerdict.REFUSED, reason, explanation))


class AdmittedConnection(Protocol):
    """What `AdmissionRules.review` needs to know of an open connection."""

    source: ClientSource
    route: GateRoute
    node: str | None
    decision: GateDecision


def choose_route(hello: ClientHello, *, inside: bool, mode: Mode) -> GateRoute:
    """Pick the route from the ClientHello, and from whether the source is inside."""
    if ALPN.encode() in hello.protocols:
        return GateRoute.LINK
    if hello.server_name == DOOR_NAME.encode():
        return GateRoute.DOOR
    return GateRoute.RELAY if inside or mode is Mode.AUDIT else GateRoute.DOOR


class AdmissionRules:
    """The decisions for each route, from the settings, the Nodes and the ticket policy."""

    def __init__(
        self,
        settings: Settings,
        topology: Topology,
        policy: Callable[[], Policy],
        issuer_keys: Mapping[str, KeySet] | None = None,
    ) -> None:
        self._settings, self._topology, self._policy = settings, topology, policy
        self._issuer_keys = issuer_keys
        own = (*_LOOPBACK, *settings.node_ips, *settings.bind)
        self._this_host = frozenset(ip for ip in own if not ip.is_unspecified)

    def inside(self, source: ClientSource, now: float) -> GateDecision | None:
        """Admit a source that needs no ticket, or return None for any other."""
        address = source.address
        if address is None or address in self._settings.balancers:
            return None
        if (
            source.local
            or address in self._this_host
            or self._topology.is_inside(address)
            or within(address, self._settings.inside)
        ):
            return _INSIDE
        return _ADMISSION if self._policy().admits(address, now) else None

    def relay(self, source: ClientSource, now: float) -> GateDecision:
        """Decide on a plain TLS connection.

        An outside source counts as `no_ticket`, so only audit mode lets it in.
        """
        return self.inside(source, now) or self._apply_mode(_OUTSIDE)

    def in_place_of_link(self, source: ClientSource, now: float) -> GateDecision:
        """Decide on a proxy's plain relay, whatever the mode: a refused one still has its link.

        An admission does not count, since a link can outlive it and a relay cannot.
        """
        return _INSIDE if self.inside(source, now) is _INSIDE else _LINK_ONLY

    def door(
        self, source: ClientSource, token: str, now: float, client_key: str | None = None
    ) -> GateDecision:
        """Decide on a CONNECT at the door.

        `token` is its ticket, or empty. `client_key` is the thumbprint of the key that it proved.
        """
        return self._apply_mode(self.check_ticket(source, token, now, client_key))

    def without_connect(self, source: ClientSource, now: float) -> GateDecision:
        """Refuse another request at the door: its TLS ended here, so no mode can relay it."""
        return self.check_ticket(source, "", now)

    def link(
        self,
        source: ClientSource,
        node: str | None,
        token: str,
        now: float,
        client_key: str | None = None,
    ) -> GateDecision:
        """Decide on a proxy's link. `node` is the name in its verified certificate, if any."""
        if member := self._member(source, node, now):
            return member
        if token or node is None:
            return self.door(source, token, now, client_key)
        return self._apply_mode(self._unknown_node(source, node))

    def review(self, connection: AdmittedConnection, now: float) -> GateDecision:
        """Decide again on an open connection.

        A link that came with a ticket outlives that ticket if its node has joined since.
        """
        source, node = connection.source, connection.node
        if connection.route is GateRoute.RELAY:
            return self.relay(source, now)
        if connection.route is GateRoute.LINK and (member := self._member(source, node, now)):
            return member
        held = connection.decision
        if held.ticket is None:
            return self.link(source, node, "", now)
        refusal = self.recheck_ticket(held.ticket, now, held.shown_at)
        if refusal is None and held.first_ticket and self._policy().revokes(held.first_ticket):
            explanation = "the ticket that opened this connection was revoked"
            refusal = GateDecision(
                GateVerdict.REFUSED, Reason.REVOKED, explanation, held.first_ticket
            )
        return self._apply_mode(refusal) if refusal else held

    def renewal(self, connection: AdmittedConnection, shown: GateDecision) -> GateDecision:
        """Decide whether an open connection moves onto a ticket that `check_ticket` has judged.

        Returns its new decision, its present one if that lasts as long, or a refusal. A link's
        renewal comes on the link itself. At the door it comes from aside, so the subject must stay.
        """
        held = connection.decision
        if not shown.lets_in:
            return shown
        if held.ticket is None or shown.ticket is None:
            return held
        if connection.route is GateRoute.DOOR and shown.ticket.subject != held.ticket.subject:
            explanation = f"the connection is {held.ticket.subject}'s"
            return GateDecision(GateVerdict.REFUSED, Reason.NOT_ALLOWED, explanation, shown.ticket)
        if self.ends_at(shown) <= self.ends_at(held):
            return held
        return replace(shown, first_ticket=held.first_ticket or held.ticket)

    def ends_at(self, decision: GateDecision) -> float:
        """When a connection with this decision ends for its ticket, unless it is renewed."""
        if decision.ticket is None:
            return math.inf
        if decision.shown_at is None:
            return decision.ticket.expires_at
        return ends_at(decision.ticket, self._policy(), decision.shown_at)

    def check_ticket(
        self, source: ClientSource, token: str, now: float, client_key: str | None = None
    ) -> GateDecision:
        """Judge a ticket as `enforce` does, whatever the mode."""
        try:
            ticket = verify(
                token,
                self._policy(),
                self._settings.cluster_name,
                source.address,
                now,
                client_key=client_key,
                issuer_keys=self._issuer_keys,
            )
        except TicketRefusedError as refusal:
            return _refused(refusal)
        if self._allows(source) or self.inside(source, now):
            return GateDecision(GateVerdict.ADMITTED, AdmitReason.TICKET, "", ticket, shown_at=now)
        return replace(_wrong_source(source), ticket=ticket)

    def recheck_ticket(
        self, ticket: Ticket, now: float, shown_at: float | None = None
    ) -> GateDecision | None:
        """Refuse a ticket that was valid and no longer is, or return None if it still is."""
        try:
            recheck(ticket, self._policy(), now, shown_at)
        except TicketRefusedError as refusal:
            return _refused(refusal)
        return None

    def _member(self, source: ClientSource, node: str | None, now: float) -> GateDecision | None:
        """Admit a link from inside, or from a Node that exists. Otherwise return None."""
        if inside := self.inside(source, now):
            return inside
        return _NODE if node in self._topology.nodes and self._allows(source) else None

    def _unknown_node(self, source: ClientSource, node: str) -> GateDecision:
        if not self._allows(source):
            return _wrong_source(source)
        explanation = f"there is no Node named {node}; a ticket is needed until it has joined"
        return GateDecision(GateVerdict.REFUSED, RefusalReason.UNKNOWN_NODE, explanation)

    def _allows(self, source: ClientSource) -> bool:
        """Whether --source-cidr lets this outsider connect."""
        ranges = self._settings.source_cidrs
        return not ranges or within(source.address, ranges)

    def _apply_mode(self, decision: GateDecision) -> GateDecision:
        """In audit mode, turn a refusal into the verdict `audited`."""
        if decision.lets_in or self._settings.mode is Mode.ENFORCE:
            return decision
        return replace(decision, verdict=GateVerdict.AUDITED)


def _refused(refusal: TicketRefusedError) -> GateDecision:
    return GateDecision(GateVerdict.REFUSED, refusal.reason, str(refusal), refusal.ticket)


def _wrong_source(source: ClientSource) -> GateDecision:
    explanation = (
        f"this cluster takes no connections from your address, {source}; ask the cluster's "
        "operator to add it to the gate's --source-cidr"
    )
    return GateDecision(GateVerdict.REFUSED, RefusalReason.SOURCE, explanation)
