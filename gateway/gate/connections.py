"""The record of each connection, and the table of open ones with its counts and access log."""

import heapq
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from enum import StrEnum
from typing import Any

from gateway.gate.balancer import ClientSource
from gateway.gate.refusals import RefusalRow, note_refusal
from gateway.gate.report import (
    MAX_LISTED_CONNECTIONS,
    AuditEntry,
    ConnectionRow,
    ProcessReport,
    Totals,
)
from gateway.gate.rules import (
    AdmissionRules,
    AdmitReason,
    GateDecision,
    GateRoute,
    GateVerdict,
)
from gateway.tickets.ticket import Ticket
from kubegate.link.connection import Link
from kubegate.runtime import log
from kubegate.wire.address import IPAddress
from kubegate.wire.traffic import RelaySet

# A nightly job's ticket counts as in use between its runs.
TICKET_IN_USE_SECONDS = 25 * 3600
# Beyond this the longest unused is forgotten, which changes nothing but the status.
MAX_TICKETS_IN_USE = 2000


class Connection:
    """One connection to port 6443, from accept to close."""

    __slots__ = (
        "client_key",
        "decision",
        "link",
        "node",
        "on_review",
        "route",
        "sent_header",
        "source",
        "source_port",
        "started",
        "traffic",
    )

    decision: GateDecision
    """The decision that let it in. `ConnectionTable.admit` sets it."""

    def __init__(self, source: ClientSource, route: GateRoute = GateRoute.NONE) -> None:
        self.source = source
        self.source_port: int | None = None
        """The client's TCP port. None behind a balancer that does not name it."""
        self.client_key: str | None = None
        """The thumbprint of the key that the client proved, if any."""
        self.started = time.monotonic()
        self.route = route
        self.sent_header: bool | None = None
        """Whether its first bytes were a PROXY header. None until it has sent any."""
        self.link: Link | None = None
        self.node: str | None = None
        """The name in a link's verified certificate."""
        self.on_review: Callable[[], None] | None = None
        """Called when a review lets it stay, but for another reason than before."""
        self.traffic = RelaySet()
        """Its relays and their bytes. Only a link has more than one relay."""

    def set_link(self, link: Link) -> None:
        self.link = link

    def end(self, cause: str) -> None:
        """Reset the connection's relays, and close its link."""
        self.traffic.abort(cause)
        if self.link is not None:
            self.link.close(cause)


class ConnectionEvent(StrEnum):
    """What is counted beside the verdicts."""

    BYTES_IN = "bytes_in"
    BYTES_OUT = "bytes_out"
    CLIENT_IP_LOST = "client_ip_lost"
    CUT = "cut"
    DIAL_FAILED = "dial_failed"
    EMPTY = "empty"
    EVICTED = "evicted"
    RENEWED = "renewed"


class ConnectionTable:
    """One process's open connections. It counts and logs them, and ends those no longer allowed."""

    def __init__(self, rules: AdmissionRules) -> None:
        self._rules = rules
        self.open: set[Connection] = set()
        # Those that can lose their right to stay, each with its latest decision.
        self._conditional: dict[Connection, GateDecision] = {}
        self._tickets: dict[Ticket, float] = {}  # When each was last used, the oldest first.
        self._totals = Totals()
        self._refusals = log.RateLimited("connection refused", level=logging.INFO)
        self._refused_renewals = log.RateLimited("renewal refused", level=logging.INFO)

    def count(self, event: ConnectionEvent) -> None:
        self._totals.events[event] += 1

    def refuse(self, connection: Connection, decision: GateDecision) -> None:
        """Count and log a refusal."""
        self._totals.connections[connection.route, GateVerdict.REFUSED, decision.reason] += 1
        fields = _log_fields(connection, decision, decision.explanation)
        self._refusals.add(decision.reason, **fields)
        note_refusal(self._totals.refusals, _refusal_row(connection, decision))

    def admit(self, connection: Connection, decision: GateDecision) -> None:
        """Record an admitted connection. The caller must `close` it, whatever becomes of it."""
        connection.decision = decision
        self.open.add(connection)
        self._totals.connections[connection.route, decision.verdict, decision.reason] += 1
        if decision.verdict is GateVerdict.AUDITED:
            self._audit(connection, decision)
        elif _is_conditional(connection, decision):
            self._conditional[connection] = decision
            self._note_use(decision.ticket, time.time())
        if decision.ticket is not None:  # A gate that is killed writes no line at the close.
            fields = {**_who(connection, decision), "source_port": connection.source_port}
            log.info("connection opened", reason=decision.reason, **fields)

    def proved(self, client_key: str, address: IPAddress | None) -> list[Connection]:
        """The open door connections that proved this key, and come from this address."""
        return [
            connection
            for connection in self._conditional
            if connection.client_key == client_key
            and connection.source.address == address
            and connection.route is GateRoute.DOOR
        ]

    def renew(self, connection: Connection, shown: GateDecision) -> None:
        """Move an open connection onto a newer ticket, if the rules allow it."""
        if connection not in self._conditional:
            return
        held, found = connection.decision, self._rules.renewal(connection, shown)
        if not found.lets_in:
            fields = _who(connection, found)
            self._refused_renewals.add(found.reason, **fields, cause=found.explanation)
            return
        connection.decision = found
        if self._conditional[connection] is held:
            self._conditional[connection] = found
        if held.ticket and found.ticket != held.ticket:
            self.count(ConnectionEvent.RENEWED)
            self._note_use(found.ticket, time.time())
            fields = {**_who(connection, found), "source_port": connection.source_port}
            log.info("connection renewed", **fields, earlier_ticket_id=held.ticket.id)

    def close(self, connection: Connection, cause: str | None) -> None:
        """Remove a connection that has ended, and write its line of the access log."""
        self.open.remove(connection)
        if held := self._conditional.pop(connection, None):
            self._note_use(held.ticket, time.time())
        fields, events = _log_fields(connection, connection.decision, cause), self._totals.events
        events[ConnectionEvent.BYTES_IN] += fields["bytes_in"]
        events[ConnectionEvent.BYTES_OUT] += fields["bytes_out"]
        log.info("connection", reason=connection.decision.reason, **fields)

    def review(self) -> None:
        """End each connection whose ticket, admission or Node is gone."""
        now = time.time()
        for connection, held in list(self._conditional.items()):
            found = self._rules.review(connection, now)
            if found is not held and connection in self._conditional:
                self._apply_review(connection, found)

    def report(self) -> ProcessReport:
        """Sum up the counts so far and the open connections."""
        report = ProcessReport(tickets=self._tickets_in_use())
        report.totals.add(self._totals)
        report.ticket_connections = self._ticket_connections()
        for connection in self.open:
            decision = connection.decision
            subject = decision.ticket.subject if decision.ticket else ""
            report.open_by_route[connection.route] += 1
            report.open_by_subject[decision.reason, subject] += 1
            if connection.route is GateRoute.LINK:
                report.streams += len(connection.traffic)
        events = report.totals.events
        events[ConnectionEvent.BYTES_IN] += sum(each.traffic.bytes_up for each in self.open)
        events[ConnectionEvent.BYTES_OUT] += sum(each.traffic.bytes_down for each in self.open)
        return report

    def flush(self) -> None:
        """Log the refusals that are still waiting to be summarised."""
        self._refusals.flush()
        self._refused_renewals.flush()

    def _apply_review(self, connection: Connection, found: GateDecision) -> None:
        if found.lets_in and connection.on_review is not None:
            connection.on_review()
        if found.verdict is GateVerdict.ADMITTED and _is_conditional(connection, found):
            self._conditional[connection] = found
            return
        del self._conditional[connection]
        if found.verdict is GateVerdict.AUDITED:
            self._audit(connection, found)
        elif found.verdict is GateVerdict.REFUSED:
            self.count(ConnectionEvent.CUT)
            connection.end(found.explanation)

    def _audit(self, connection: Connection, decision: GateDecision) -> None:
        """List a source that enforce mode would have refused."""
        now = time.time()
        source, subject = connection.source, _subject(connection, decision)
        client = source.address or source.claimed
        address = None if client is None else str(client)
        entry = AuditEntry(1, now, now, decision.reason, subject, address, str(source.peer))
        self._totals.add_audited(str(connection.source), entry)

    def _note_use(self, ticket: Ticket | None, now: float) -> None:
        if ticket is not None:
            self._tickets.pop(ticket, None)
            self._tickets[ticket] = now
            if len(self._tickets) > MAX_TICKETS_IN_USE:
                del self._tickets[next(iter(self._tickets))]

    def _tickets_in_use(self) -> dict[Ticket, float]:
        now = time.time()
        ends: dict[Ticket, float] = {}
        for held in self._conditional.values():
            if held.ticket:
                ends[held.ticket] = max(self._rules.ends_at(held), ends.get(held.ticket, 0))
        # An issuer's token is listed with the end of its session, which outlasts it.
        in_use = {replace(ticket, expires_at=end): now for ticket, end in ends.items()}
        return in_use | {
            ticket: used_at
            for ticket, used_at in self._tickets.items()
            if ticket not in ends
            and now - used_at < TICKET_IN_USE_SECONDS
            and not self._rules.recheck_ticket(ticket, now)
        }

    def _ticket_connections(self) -> list[ConnectionRow]:
        holders = (each for each, held in self._conditional.items() if held.ticket)
        clock_offset = time.time() - time.monotonic()
        return [
            ConnectionRow(
                source=str(connection.source),
                source_port=connection.source_port,
                path=str(connection.route),
                subject=ticket.subject,
                ticket_id=ticket.id,
                opened_at=connection.started + clock_offset,
                ends_at=self._rules.ends_at(connection.decision),
                bytes_in=connection.traffic.bytes_up,
                bytes_out=connection.traffic.bytes_down,
            )
            for connection in heapq.nlargest(MAX_LISTED_CONNECTIONS, holders, lambda it: it.started)
            if (ticket := connection.decision.ticket)
        ]


def _is_conditional(connection: Connection, decision: GateDecision) -> bool:
    """Whether it must be reviewed while open. A link must, since it keeps opening streams."""
    return connection.route is GateRoute.LINK or decision.reason is not AdmitReason.INSIDE


def _subject(connection: Connection, decision: GateDecision) -> str | None:
    return decision.ticket.subject if decision.ticket else connection.node


def _refusal_row(connection: Connection, decision: GateDecision) -> RefusalRow:
    now = time.time()
    return RefusalRow(
        at=now,
        first_at=now,
        count=1,
        source=str(connection.source),
        source_port=connection.source_port,
        path=str(connection.route),
        reason=str(decision.reason),
        explanation=decision.explanation,
        subject=_subject(connection, decision),
        ticket_id=decision.ticket.id if decision.ticket else None,
    )


def _who(connection: Connection, decision: GateDecision) -> dict[str, Any]:
    return {
        "verdict": decision.verdict,
        "source": connection.source,
        "path": connection.route,
        "subject": _subject(connection, decision),
        "ticket_id": decision.ticket.id if decision.ticket else None,
    }


def _log_fields(
    connection: Connection, decision: GateDecision, cause: str | None
) -> dict[str, Any]:
    return {
        **_who(connection, decision),
        "bytes_in": connection.traffic.bytes_up,
        "bytes_out": connection.traffic.bytes_down,
        "duration_seconds": round(time.monotonic() - connection.started, 3),
        "cause": cause,
        "source_port": connection.source_port,
    }
