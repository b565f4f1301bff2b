"""Who gets in. Every answer follows from the settings, the cluster's state and the time given."""

from collections.abc import Callable
from dataclasses import replace

from gateway.gate.settings import Settings
from gateway.gate.source import Source, within
from gateway.gate.verdict import Decision, Fault, Ground, Mode, Route, Verdict
from gateway.gate.visit import Visit
from gateway.tickets.policy import Policy
from gateway.tickets.ticket import Ticket
from gateway.tickets.verify import Reason, TicketRefusedError, recheck, verify
from kubegate.cluster.topology import Topology
from kubegate.wire.address import parse_ip

_INSIDE = Decision(Verdict.ADMITTED, Ground.INSIDE)
_ADMISSION = Decision(Verdict.ADMITTED, Ground.ADMISSION)
_NODE = Decision(Verdict.ADMITTED, Ground.NODE)
_OUTSIDE = Decision(Verdict.REFUSED, Reason.MISSING, "its address is not inside the cluster")
_LOOPBACK = (parse_ip("127.0.0.1"), parse_ip("::1"))


class Rules:
    def __init__(
        self, settings: Settings, topology: Topology, policy: Callable[[], Policy]
    ) -> None:
        self._settings, self._topology, self._policy = settings, topology, policy
        own = (*_LOOPBACK, *settings.node_ips, *settings.bind)
        self._this_host = frozenset(ip for ip in own if not ip.is_unspecified)

    def inside(self, source: Source, now: float) -> Decision | None:
        """The admission of a source that needs no ticket."""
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

    def relay(self, source: Source, now: float) -> Decision:
        """An outsider is relayed in audit mode only. At the door it would have shown no ticket."""
        return self.inside(source, now) or self._in_mode(_OUTSIDE)

    def door(self, source: Source, token: str, now: float) -> Decision:
        return self._in_mode(self._ticket(source, token, now))

    def without_connect(self, source: Source, now: float) -> Decision:
        """For a request that is no CONNECT. Its TLS has ended here, so no mode can let it in."""
        return self._ticket(source, "", now)

    def link(self, source: Source, node: str | None, token: str, now: float) -> Decision:
        """`node` is the name in the proxy's verified certificate."""
        if member := self._member(source, node, now):
            return member
        if token or node is None:
            return self.door(source, token, now)
        return self._in_mode(self._stranger(source, node))

    def review(self, visit: Visit, now: float) -> Decision:
        """What an open connection stands on now.

        A link that came with a ticket outlives that ticket if its node has joined since.
        """
        if visit.route is Route.RELAY:
            return self.relay(visit.source, now)
        if visit.route is Route.LINK and (member := self._member(visit.source, visit.node, now)):
            return member
        if visit.decision.ticket is None:
            return self.link(visit.source, visit.node, "", now)
        lapse = self.lapse(visit.decision.ticket, now)
        return self._in_mode(lapse) if lapse else visit.decision

    def lapse(self, ticket: Ticket, now: float) -> Decision | None:
        """The refusal of a ticket that was good, if it no longer is."""
        try:
            recheck(ticket, self._policy(), now)
        except TicketRefusedError as refusal:
            return _refused(refusal)
        return None

    def _member(self, source: Source, node: str | None, now: float) -> Decision | None:
        if inside := self.inside(source, now):
            return inside
        return _NODE if node in self._topology.nodes and self._allows(source) else None

    def _stranger(self, source: Source, node: str) -> Decision:
        if not self._allows(source):
            return _wrong_source(source)
        explanation = f"there is no Node named {node}; a ticket is needed until it has joined"
        return Decision(Verdict.REFUSED, Fault.UNKNOWN_NODE, explanation)

    def _ticket(self, source: Source, token: str, now: float) -> Decision:
        try:
            ticket = verify(token, self._policy(), self._settings.cluster_name, source.address, now)
        except TicketRefusedError as refusal:
            return _refused(refusal)
        if self._allows(source) or self.inside(source, now):
            return Decision(Verdict.ADMITTED, Ground.TICKET, ticket=ticket)
        return replace(_wrong_source(source), ticket=ticket)

    def _allows(self, source: Source) -> bool:
        ranges = self._settings.source_cidrs
        return not ranges or within(source.address, ranges)

    def _in_mode(self, decision: Decision) -> Decision:
        if decision.lets_in or self._settings.mode is Mode.ENFORCE:
            return decision
        return replace(decision, verdict=Verdict.AUDITED)


def _refused(refusal: TicketRefusedError) -> Decision:
    return Decision(Verdict.REFUSED, refusal.reason, str(refusal), refusal.ticket)


def _wrong_source(source: Source) -> Decision:
    explanation = (
        f"this cluster takes no connections from your address, {source}; ask the cluster's "
        "operator to add it to the gate's --source-cidr"
    )
    return Decision(Verdict.REFUSED, Fault.SOURCE, explanation)
