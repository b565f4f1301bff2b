"""The whole gate at one moment, and the status that an operator reads from it."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gateway.gate.peers import header_problems
from gateway.gate.readiness import Method
from gateway.gate.report import MAX_AUDITED_SOURCES, Report
from gateway.gate.source import Balancers
from gateway.gate.verdict import Mode, Route, Verdict
from gateway.tickets.fields import show_time
from gateway.tickets.ticket import Ticket
from kubegate.runtime.status import CertificateInfo, Change, Row, Status

# A ticket for a day or less is meant to run out, and its holder knows how to get the next.
SHORT_TICKET_SECONDS = 86400
EXPIRY_NOTICE_SECONDS = 7 * 86400
EXPIRY_NOTICE_SHARE = 0.2
MAX_NAMED_PEERS = 3  # In the warnings, and in the balancer check. The table has the rest.


@dataclass(frozen=True, kw_only=True)
class Overview:
    mode: Mode
    report: Report
    api_server_ready: bool
    method: Method
    probes: Mapping[str, int]
    nodes: int
    ticket_keys: int
    workers: Sequence[Row]
    worker_restarts: int
    certificates: Sequence[CertificateInfo]
    timeline: Sequence[Change]
    balancers: Balancers = field(default_factory=Balancers)


def expires_soon(ticket: Ticket, now: float) -> bool:
    notice = min(EXPIRY_NOTICE_SECONDS, ticket.lifetime * EXPIRY_NOTICE_SHARE)
    return ticket.lifetime > SHORT_TICKET_SECONDS and ticket.expires_at - now < notice


def expiring_tickets(report: Report, now: float) -> list[Ticket]:
    """Soonest first."""
    soon = (ticket for ticket in report.tickets if expires_soon(ticket, now))
    return sorted(soon, key=lambda ticket: ticket.expires_at)


def status_of(overview: Overview) -> Status:
    report, now = overview.report, time.time()
    tables = {
        "admissions": _counts(report, Verdict.ADMITTED, Verdict.AUDITED),
        "refusals": _counts(report, Verdict.REFUSED),
        "subjects": _subjects(report),
        "tickets": _tickets(report, now),
        "audit": _audit(report),
        "peers": _peers(report),
        "workers": overview.workers,
    }
    return Status(
        warnings=[*report.warnings, *_warnings(overview, now)],
        figures={
            "mode": overview.mode,
            "proxy_protocol": overview.balancers.proxy_protocol,
            "load_balancer": str(overview.balancers),
            "open_connections": report.open_by_route.total(),
            "links": report.open_by_route[Route.LINK],
            "admitted": _total(report, Verdict.ADMITTED) + _total(report, Verdict.AUDITED),
            "refused": _total(report, Verdict.REFUSED),
            "nodes": overview.nodes,
            "ticket_keys": overview.ticket_keys,
            "readiness_check": overview.method,
        },
        tables=tables,
        certificates=overview.certificates,
        timeline=overview.timeline,
        workers={
            f"worker{row['worker']}": pid
            for row in overview.workers[1:]
            if isinstance(pid := row["pid"], int)
        },
        greenlets=report.greenlets,
        dropped_log_lines=report.dropped_log_lines,
    )


def _warnings(overview: Overview, now: float) -> list[str]:
    report = overview.report
    problems = header_problems(report.totals.peers, report.connected, overview.balancers, now)
    found = [problem.explanation for problem in problems if not problem.certain][:MAX_NAMED_PEERS]
    if overview.mode is Mode.ENFORCE and not overview.ticket_keys:
        found.append(
            "no ticket key is trusted, so no outsider gets in; see `kubegate ticket trust`"
        )
    if expiring := expiring_tickets(overview.report, now):
        first, more = expiring[0], f", and {len(expiring) - 1} more soon" * (len(expiring) > 1)
        found.append(
            f"the ticket of {first.subject} expires on {show_time(first.expires_at)}{more}"
        )
    if len(overview.report.totals.audit) >= MAX_AUDITED_SOURCES:
        found.append(f"the audit list holds only the latest {MAX_AUDITED_SOURCES} sources")
    if missing := sum(not row["ok"] for row in overview.workers):
        found.append(f"{missing} of {len(overview.workers)} workers are not serving")
    return found


def _total(report: Report, wanted: Verdict) -> int:
    counts = report.totals.connections
    return sum(count for (_, verdict, _), count in counts.items() if verdict is wanted)


def _counts(report: Report, *wanted: Verdict) -> list[Row]:
    return [
        {"reason": reason, "path": route, "verdict": verdict, "connections": count}
        for (route, verdict, reason), count in report.totals.connections.most_common()
        if verdict in wanted
    ]


def _subjects(report: Report) -> list[Row]:
    return [
        {"subject": subject or f"({reason})", "reason": reason, "open_connections": count}
        for (reason, subject), count in report.open_by_subject.most_common()
    ]


def _tickets(report: Report, now: float) -> list[Row]:
    return [
        {
            "subject": ticket.subject,
            "ok": not expires_soon(ticket, now),
            "state": "expiring" if expires_soon(ticket, now) else "valid",
            "id": ticket.id,
            "last_used_at": used_at,
            "expires_at": ticket.expires_at,
        }
        for ticket, used_at in sorted(report.tickets.items(), key=lambda item: item[0].expires_at)
    ]


def _peers(report: Report) -> list[Row]:
    return [
        {
            "address": str(peer),
            "balancer": stats["balancer"],
            "with_header": stats["with_header"],
            "without_header": stats["without_header"],
            "last_header_at": stats["last_header_at"] or None,
            "last_plain_at": stats["last_plain_at"] or None,
            "turned_away": stats["turned_away"],
            "last_turned_away_at": stats["last_turned_away_at"] or None,
            "probes": stats["probes"],
            "last_probe_at": stats["last_probe_at"] or None,
        }
        for peer, stats in report.totals.peers.items()
    ]


def _audit(report: Report) -> list[Row]:
    return [
        {
            "source": source,
            "address": entry.address,
            "peer": entry.peer,
            "connections": entry.connections,
            "reason": entry.reason,
            "subject": entry.subject,
            "first_at": entry.first_at,
            "last_at": entry.last_at,
        }
        for source, entry in sorted(report.totals.audit.items(), key=lambda i: -i[1].connections)
    ]
