"""What the gate shows of itself: its /status and its metrics, both made from one snapshot."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gateway.gate.balancer import Balancers, header_problems
from gateway.gate.connections import ConnectionEvent
from gateway.gate.report import MAX_AUDITED_SOURCES, ProcessReport
from gateway.gate.rules import AdmitReason, GateRoute, GateVerdict
from gateway.gate.settings import Mode
from gateway.gate.upstream import ReadinessMethod
from gateway.tickets.fields import show_time
from gateway.tickets.ticket import Ticket
from gateway.tickets.verify import Reason
from kubegate.runtime.problem import Problem, Severity
from kubegate.runtime.status import CertificateInfo, Change, Row, Status

# A ticket for a day or less is meant to run out, and its holder knows how to get the next.
SHORT_TICKET_SECONDS = 86400
EXPIRY_NOTICE_SECONDS = 7 * 86400
EXPIRY_NOTICE_SHARE = 0.2
MAX_NAMED_PEERS = 3  # In the warnings, and in the balancer check. The table has the rest.


_PREFIX = "kubegate_gate_"

# Shown from the start, so that a rate sees the first of each.
_USUAL_VERDICTS = (
    (GateRoute.RELAY, GateVerdict.ADMITTED, AdmitReason.INSIDE),
    (GateRoute.LINK, GateVerdict.ADMITTED, AdmitReason.INSIDE),
    (GateRoute.DOOR, GateVerdict.ADMITTED, AdmitReason.TICKET),
    *((GateRoute.DOOR, GateVerdict.REFUSED, reason) for reason in Reason),
)
_EVENT_COUNTERS = (
    (
        ConnectionEvent.CLIENT_IP_LOST,
        "client_ip_fallbacks",
        "Dials to the API server that came from loopback in spite of --preserve-client-ip.",
    ),
    (
        ConnectionEvent.CUT,
        "cut_connections",
        "Open connections ended because their ticket or Node was gone.",
    ),
    (ConnectionEvent.RENEWED, "renewed_connections", "Open connections moved to a newer ticket."),
    (ConnectionEvent.DIAL_FAILED, "dial_failures", "Failed dials to the local API server."),
    (
        ConnectionEvent.EMPTY,
        "empty_connections",
        "Connections that ended without a byte, such as TCP checks.",
    ),
    (
        ConnectionEvent.EVICTED,
        "evictions",
        "Connections not yet admitted that had to make room for others.",
    ),
)


@dataclass(frozen=True, kw_only=True)
class GateSnapshot:
    """The state of all processes of the gate at one moment."""

    mode: Mode
    report: ProcessReport
    api_server_ready: bool
    method: ReadinessMethod
    probes: Mapping[str, int]
    nodes: int
    ticket_keys: int
    workers: Sequence[Row]
    worker_restarts: int
    certificates: Sequence[CertificateInfo]
    timeline: Sequence[Change]
    balancers: Balancers = field(default_factory=Balancers)
    node: str | None = None


def expires_soon(ticket: Ticket, now: float) -> bool:
    """Whether a long-lived ticket is close enough to its expiry for a warning."""
    notice = min(EXPIRY_NOTICE_SECONDS, ticket.lifetime * EXPIRY_NOTICE_SHARE)
    return ticket.lifetime > SHORT_TICKET_SECONDS and ticket.expires_at - now < notice


def expiring_tickets(report: ProcessReport, now: float) -> list[Ticket]:
    """The tickets in use that expire soon, soonest first."""
    soon = (ticket for ticket in report.tickets if expires_soon(ticket, now))
    return sorted(soon, key=lambda ticket: ticket.expires_at)


def status_of(snapshot: GateSnapshot) -> Status:
    """Make the warnings, figures and tables of the gate's page."""
    report, now = snapshot.report, time.time()
    tables: dict[str, Sequence[Row]] = {
        "admissions": _verdict_rows(report, GateVerdict.ADMITTED, GateVerdict.AUDITED),
        "refusals": _verdict_rows(report, GateVerdict.REFUSED),
        "recent_refusals": _recent_refusal_rows(report),
        "ticket_connections": _ticket_connection_rows(report),
        "subjects": _subject_rows(report),
        "tickets": _ticket_rows(report, now),
        "issuers": report.issuers,
        "audit": _audit_rows(report),
        "peers": _peer_rows(report),
        "workers": snapshot.workers,
    }
    return Status(
        node=snapshot.node,
        warnings=[*report.warnings, *_warnings(snapshot, now)],
        figures={
            "mode": snapshot.mode,
            "proxy_protocol": snapshot.balancers.proxy_protocol,
            "load_balancer": str(snapshot.balancers),
            "open_connections": report.open_by_route.total(),
            "ticket_connections": sum(n for (_, by), n in report.open_by_subject.items() if by),
            "links": report.open_by_route[GateRoute.LINK],
            "admitted": _total(report, GateVerdict.ADMITTED) + _total(report, GateVerdict.AUDITED),
            "refused": _total(report, GateVerdict.REFUSED),
            "nodes": snapshot.nodes,
            "ticket_keys": snapshot.ticket_keys,
            "ticket_issuers": len(report.issuers),
            "readiness_check": snapshot.method,
        },
        tables=tables,
        certificates=snapshot.certificates,
        timeline=snapshot.timeline,
        workers={
            f"worker{row['worker']}": pid
            for row in snapshot.workers[1:]
            if isinstance(pid := row["pid"], int)
        },
        greenlets=report.greenlets,
        dropped_log_lines=report.dropped_log_lines,
    )


def _warnings(snapshot: GateSnapshot, now: float) -> Iterator[Problem]:
    report = snapshot.report
    if snapshot.mode is Mode.AUDIT:
        yield Problem(
            "the gate is in audit mode, so anyone gets in without a ticket",
            "Give tickets to the sources on its audit list, then run "
            "`kubegate setup control-plane --mode enforce --apply`.",
            Severity.NOTICE,
        )
    problems = header_problems(report.totals.peers, report.connected, snapshot.balancers, now)
    for problem in [problem for problem in problems if not problem.certain][:MAX_NAMED_PEERS]:
        yield Problem(problem.explanation, "The gate's table of peers shows what each one sends.")
    if snapshot.mode is Mode.ENFORCE and not snapshot.ticket_keys and not report.issuers:
        text = "no ticket key is trusted, so no outsider gets in; see `kubegate ticket trust`"
        yield Problem(text, "Make a key with `kubegate ticket keygen`, and trust its public half.")
    if expiring := expiring_tickets(report, now):
        first, more = expiring[0], f", and {len(expiring) - 1} more soon" * (len(expiring) > 1)
        text = f"the ticket of {first.subject} expires on {show_time(first.expires_at)}{more}"
        yield Problem(text, "Give its holder a new one from `kubegate ticket issue`.")
    if len(report.totals.audit) >= MAX_AUDITED_SOURCES:
        text = f"the audit list holds only the latest {MAX_AUDITED_SOURCES} sources"
        yield Problem(text, "`journalctl -u kubegate-gate` has earlier ones.")
    if missing := sum(not row["ok"] for row in snapshot.workers):
        text = f"{missing} of {len(snapshot.workers)} workers are not serving"
        yield Problem(text, "The gate replaces them. `journalctl -u kubegate-gate` says why.")


def _total(report: ProcessReport, wanted: GateVerdict) -> int:
    counts = report.totals.connections
    return sum(count for (_, verdict, _), count in counts.items() if verdict is wanted)


def _verdict_rows(report: ProcessReport, *wanted: GateVerdict) -> list[Row]:
    return [
        {"reason": reason, "path": route, "verdict": verdict, "connections": count}
        for (route, verdict, reason), count in report.totals.connections.most_common()
        if verdict in wanted
    ]


def _recent_refusal_rows(report: ProcessReport) -> list[Row]:
    return [
        {
            "source": row["source"],
            "last_at": row["at"],
            "reason": row["reason"],
            "subject": row["subject"],
            "ticket_id": row["ticket_id"],
            "connections": row["count"],
            "first_at": row["first_at"],
            "explanation": row["explanation"],
        }
        for row in report.recent_refusals()
    ]


def _ticket_connection_rows(report: ProcessReport) -> list[Row]:
    return [
        {
            "subject": row["subject"],
            "ticket_id": row["ticket_id"],
            "source": row["source"],
            "source_port": row["source_port"],
            "path": row["path"],
            "opened_at": row["opened_at"],
            "ends_at": row["ends_at"],
            "received_bytes": row["bytes_in"],
            "sent_bytes": row["bytes_out"],
        }
        for row in report.ticket_connections
    ]


def _subject_rows(report: ProcessReport) -> list[Row]:
    return [
        {"subject": subject or f"({reason})", "reason": reason, "open_connections": count}
        for (reason, subject), count in report.open_by_subject.most_common()
    ]


def _ticket_rows(report: ProcessReport, now: float) -> list[Row]:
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


def _peer_rows(report: ProcessReport) -> list[Row]:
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


def _audit_rows(report: ProcessReport) -> list[Row]:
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


class GateCollector(Collector):
    """The gate's Prometheus metrics. It takes a new snapshot at each scrape."""

    def __init__(self, snapshot: Callable[[], GateSnapshot]) -> None:
        self._snapshot = snapshot

    def collect(self) -> Iterator[Metric]:
        snapshot = self._snapshot()
        yield from _traffic_metrics(snapshot.report)
        yield from _ticket_metrics(snapshot)
        yield from _health_metrics(snapshot)


def _traffic_metrics(report: ProcessReport) -> Iterator[Metric]:
    events = report.totals.events
    verdicts: dict[tuple[str, ...], int] = dict.fromkeys(_USUAL_VERDICTS, 0)
    verdicts.update(report.totals.connections.items())
    labels = ("path", "verdict", "reason")
    yield _counters("connections", "Connections, by what the gate decided.", labels, verdicts)
    carried = {
        ("in",): events[ConnectionEvent.BYTES_IN],
        ("out",): events[ConnectionEvent.BYTES_OUT],
    }
    yield _counters("bytes", "Bytes carried from and to clients.", ("direction",), carried)
    for event, name, help_text in _EVENT_COUNTERS:
        yield CounterMetricFamily(_PREFIX + name, help_text, events[event])
    routes = {
        route: report.open_by_route[route] for route in GateRoute if route is not GateRoute.NONE
    }
    yield _gauges("open_connections", "Admitted connections that are open.", "path", routes)
    yield _gauge("pending_connections", "Connections not yet admitted or refused.", report.pending)
    yield _gauge("links", "Open links from proxies.", report.open_by_route[GateRoute.LINK])
    yield _gauge("link_streams", "Connections that those links carry.", report.streams)
    sources = len(report.totals.audit)
    yield _gauge("audited_sources", "Sources that enforce mode would have refused.", sources)


def _ticket_metrics(snapshot: GateSnapshot) -> Iterator[Metric]:
    yield _gauge("ticket_keys", "Trusted ticket keys.", snapshot.ticket_keys)
    failing = sum(not issuer["ok"] for issuer in snapshot.report.issuers)
    yield _gauge("issuers_failing", "Trusted issuers whose keys cannot be fetched.", failing)
    expiring = len(expiring_tickets(snapshot.report, time.time()))
    yield _gauge("tickets_expiring", "Long-lived tickets in use that expire soon.", expiring)
    if tickets := snapshot.report.tickets:
        soonest = min(ticket.expires_at for ticket in tickets)
        help_text = "When the first of the tickets in use expires."
        yield _gauge("ticket_expiry_timestamp_seconds", help_text, soonest)


def _health_metrics(snapshot: GateSnapshot) -> Iterator[Metric]:
    yield _gauge("enforcing", "1 in enforce mode, 0 in audit.", snapshot.mode is Mode.ENFORCE)
    ready = snapshot.api_server_ready
    yield _gauge("api_server_ready", "Whether the local API server is ready.", ready)
    methods = {method: method is snapshot.method for method in ReadinessMethod}
    yield _gauges("probe_method", "1 for the way in which it is asked.", "method", methods)
    probes = {(result,): count for result, count in snapshot.probes.items()}
    yield _counters("probes", "Balancers' probes, by their answer.", ("result",), probes)
    yield _gauge("nodes", "Nodes that the gate knows.", snapshot.nodes)
    yield _gauge(
        "workers", "Processes that serve.", sum(bool(row["ok"]) for row in snapshot.workers)
    )
    help_text = "Worker processes that had to be replaced."
    yield CounterMetricFamily(_PREFIX + "worker_restarts", help_text, snapshot.worker_restarts)


def _gauge(name: str, help_text: str, value: float) -> Metric:
    return GaugeMetricFamily(_PREFIX + name, help_text, value)


def _gauges(name: str, help_text: str, label: str, values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(_PREFIX + name, help_text, labels=[label])
    for key, value in values.items():
        family.add_metric([str(key)], value)
    return family


def _counters(
    name: str, help_text: str, labels: Sequence[str], values: Mapping[Any, int]
) -> Metric:
    family = CounterMetricFamily(_PREFIX + name, help_text, labels=labels)
    for keys, value in values.items():
        family.add_metric([str(key) for key in keys], value)
    return family
