"""The open connections, the access log and the counts. It also ends what has lost its right."""

import logging
import time
from enum import StrEnum

from gateway.gate.report import Audited, Report, Totals
from gateway.gate.rules import Rules
from gateway.gate.verdict import Decision, Ground, Route, Verdict
from gateway.gate.visit import Visit
from gateway.tickets.ticket import Ticket
from kubegate.runtime import log

# A nightly job's ticket counts as in use between its runs.
TICKET_IN_USE_SECONDS = 25 * 3600
# Beyond this the longest unused is forgotten, which changes nothing but the status.
MAX_TICKETS_IN_USE = 2000


class Event(StrEnum):
    """Counted beside the verdicts."""

    BYTES_IN = "bytes_in"
    BYTES_OUT = "bytes_out"
    CUT = "cut"
    DIAL_FAILED = "dial_failed"
    EMPTY = "empty"
    EVICTED = "evicted"


class Ledger:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self.open: set[Visit] = set()
        self._conditional: dict[Visit, Decision] = {}  # With the grounds on which each now stands.
        self._tickets: dict[Ticket, float] = {}
        self._totals = Totals()
        self._refusals = log.RateLimited("connection refused", level=logging.INFO)

    def count(self, event: Event) -> None:
        self._totals.events[event] += 1

    def refuse(self, visit: Visit, decision: Decision) -> None:
        self._totals.connections[visit.route, Verdict.REFUSED, decision.reason] += 1
        self._refusals.add(decision.reason, **_fields(visit, decision), cause=decision.explanation)

    def admit(self, visit: Visit, decision: Decision) -> None:
        """The caller must `close` the visit, whatever becomes of it."""
        visit.decision = decision
        self.open.add(visit)
        self._totals.connections[visit.route, decision.verdict, decision.reason] += 1
        if decision.verdict is Verdict.AUDITED:
            self._audit(visit, decision)
        elif _can_lapse(visit, decision):
            self._conditional[visit] = decision
            self._note_use(decision.ticket, time.time())

    def close(self, visit: Visit, cause: str | None) -> None:
        self.open.remove(visit)
        if held := self._conditional.pop(visit, None):
            self._note_use(held.ticket, time.time())
        fields, events = _fields(visit, visit.decision), self._totals.events
        events[Event.BYTES_IN] += visit.bytes_in
        events[Event.BYTES_OUT] += visit.bytes_out
        log.info("connection", reason=visit.decision.reason, **fields, cause=cause)

    def review(self) -> None:
        """End each connection whose ticket, admission or Node is gone."""
        now = time.time()
        for visit, held in list(self._conditional.items()):
            found = self._rules.review(visit, now)
            if found is not held and visit in self._conditional:
                self._act_on(visit, found)

    def report(self) -> Report:
        report = Report(tickets=self._tickets_in_use())
        report.totals.add(self._totals)
        for visit in self.open:
            decision = visit.decision
            subject = decision.ticket.subject if decision.ticket else ""
            report.open_by_route[visit.route] += 1
            report.open_by_subject[decision.reason, subject] += 1
            if visit.route is Route.LINK:
                report.streams += len(visit.relays)
        report.totals.events[Event.BYTES_IN] += sum(visit.bytes_in for visit in self.open)
        report.totals.events[Event.BYTES_OUT] += sum(visit.bytes_out for visit in self.open)
        return report

    def flush(self) -> None:
        self._refusals.flush()

    def _act_on(self, visit: Visit, found: Decision) -> None:
        if found.verdict is Verdict.ADMITTED and _can_lapse(visit, found):
            self._conditional[visit] = found
            return
        del self._conditional[visit]
        if found.verdict is Verdict.AUDITED:
            self._audit(visit, found)
        elif found.verdict is Verdict.REFUSED:
            self.count(Event.CUT)
            visit.end(found.explanation)

    def _audit(self, visit: Visit, decision: Decision) -> None:
        now = time.time()
        source, subject = visit.source, _subject(visit, decision)
        client = source.address or source.claimed
        address = None if client is None else str(client)
        entry = Audited(1, now, now, decision.reason, subject, address, str(source.peer))
        self._totals.add_audited(str(visit.source), entry)

    def _note_use(self, ticket: Ticket | None, now: float) -> None:
        if ticket is not None:
            self._tickets.pop(ticket, None)
            self._tickets[ticket] = now
            if len(self._tickets) > MAX_TICKETS_IN_USE:
                del self._tickets[next(iter(self._tickets))]

    def _tickets_in_use(self) -> dict[Ticket, float]:
        now = time.time()
        held = {held.ticket: now for held in self._conditional.values() if held.ticket}
        return held | {
            ticket: used_at
            for ticket, used_at in self._tickets.items()
            if ticket not in held
            and now - used_at < TICKET_IN_USE_SECONDS
            and not self._rules.lapse(ticket, now)
        }


def _can_lapse(visit: Visit, decision: Decision) -> bool:
    """A link always can, since it would go on opening new connections."""
    return visit.route is Route.LINK or decision.reason is not Ground.INSIDE


def _subject(visit: Visit, decision: Decision) -> str | None:
    return decision.ticket.subject if decision.ticket else visit.node


def _fields(visit: Visit, decision: Decision) -> dict[str, object]:
    return {
        "verdict": decision.verdict,
        "source": visit.source,
        "path": visit.route,
        "subject": _subject(visit, decision),
        "ticket_id": decision.ticket.id if decision.ticket else None,
        "bytes_in": visit.bytes_in,
        "bytes_out": visit.bytes_out,
        "duration_seconds": round(time.monotonic() - visit.started, 3),
    }
