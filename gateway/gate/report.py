"""One process's counts, as plain data that is sent to the main process and added up there."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

from gateway.gate.balancer import PeerStats, merge_peers
from gateway.gate.refusals import RecentRefusals, RefusalRow, merge_refusals, oldest_first
from gateway.gate.rules import GateRoute, GateVerdict
from gateway.tickets.ticket import Ticket
from kubegate.wire.address import IPAddress

# Operators read this list, and scanners would grow it without end. The longest unseen goes first.
MAX_AUDITED_SOURCES = 5000
# Workers send their reports every 2 s. The newest are listed, and all are counted.
MAX_LISTED_CONNECTIONS = 1000


class ConnectionRow(TypedDict):
    """An open connection that holds a ticket. A dict, so any release loads it."""

    source: str
    source_port: int | None
    path: str
    subject: str
    ticket_id: str
    opened_at: float
    ends_at: float
    """When it will be closed, unless its ticket is renewed."""
    bytes_in: int
    bytes_out: int


@dataclass(frozen=True, slots=True)
class AuditEntry:
    """One source's connections that `enforce` would have refused, with the latest's reason."""

    connections: int
    first_at: float
    last_at: float
    reason: str
    subject: str | None
    address: str | None = None
    """The client's address, verified or only claimed."""
    peer: str | None = None

    def __add__(self, other: "AuditEntry") -> "AuditEntry":
        return replace(
            other if other.last_at >= self.last_at else self,
            connections=self.connections + other.connections,
            first_at=min(self.first_at, other.first_at),
        )


@dataclass
class Totals:
    """The counts since the start. They are kept when a worker is replaced."""

    connections: Counter[tuple[GateRoute, GateVerdict, str]] = field(default_factory=Counter)
    events: Counter[str] = field(default_factory=Counter)
    audit: dict[str, AuditEntry] = field(default_factory=dict)
    peers: dict[IPAddress, PeerStats] = field(default_factory=dict)
    refusals: RecentRefusals = field(default_factory=dict)

    def add(self, other: "Totals") -> None:
        self.connections.update(other.connections)
        self.events.update(other.events)
        self.peers = merge_peers([self.peers, other.peers])
        self.refusals = merge_refusals([self.refusals, other.refusals])
        for source, entry in other.audit.items():
            self.add_audited(source, entry)

    def add_audited(self, source: str, entry: AuditEntry) -> None:
        earlier = self.audit.pop(source, None)
        self.audit[source] = earlier + entry if earlier else entry
        if len(self.audit) > MAX_AUDITED_SOURCES:
            del self.audit[next(iter(self.audit))]


@dataclass
class ProcessReport:
    """A process's totals, and what it holds at this moment."""

    totals: Totals = field(default_factory=Totals)
    pending: int = 0
    open_by_route: Counter[GateRoute] = field(default_factory=Counter)
    open_by_subject: Counter[tuple[str, str]] = field(default_factory=Counter)
    """Open connections, by the reason for which they were let in, and the ticket's subject."""
    streams: int = 0
    greenlets: int = 0
    tickets: dict[Ticket, float] = field(default_factory=dict)
    """The tickets in use, and when each was last used."""
    warnings: list[str] = field(default_factory=list)
    dropped_log_lines: int = 0
    connected: set[IPAddress] = field(default_factory=set)
    """The listed peers that have admitted connections open."""
    follows_probers: bool = False
    """Whether this process can be told who probes. One of release 0.1.0 cannot."""
    proxies: tuple[tuple[str, str], ...] = ()
    """The Node and the release of each linked proxy that a certificate names."""
    ticket_connections: list[ConnectionRow] = field(default_factory=list)
    """The newest first."""
    issuers: list[dict[str, Any]] = field(default_factory=list)
    """The state of each trusted issuer's keys."""

    def recent_refusals(self) -> list[RefusalRow]:
        """The newest first."""
        return oldest_first([self.totals.refusals])[::-1]


def combine(reports: Iterable[ProcessReport]) -> ProcessReport:
    """Add up the reports of several processes."""
    whole = ProcessReport()
    issuers: dict[str, dict[str, Any]] = {}
    for part in reports:
        whole.totals.add(part.totals)
        whole.pending += part.pending
        whole.open_by_route.update(part.open_by_route)
        whole.open_by_subject.update(part.open_by_subject)
        whole.connected |= part.connected
        whole.proxies += part.proxies
        whole.streams += part.streams
        whole.greenlets += part.greenlets
        whole.dropped_log_lines += part.dropped_log_lines
        for ticket, used_at in part.tickets.items():
            whole.tickets[ticket] = max(used_at, whole.tickets.get(ticket, used_at))
        whole.warnings += [text for text in part.warnings if text not in whole.warnings]
        whole.ticket_connections += part.ticket_connections
        issuers |= {
            it["name"]: it for it in part.issuers if it["name"] not in issuers or not it["ok"]
        }
    whole.ticket_connections.sort(key=lambda row: -row["opened_at"])
    del whole.ticket_connections[MAX_LISTED_CONNECTIONS:]
    whole.issuers = list(issuers.values())
    # Processes list one token with the ends of their own sessions. The latest stands for all.
    by_end = sorted(whole.tickets.items(), key=lambda item: item[0].expires_at)
    whole.tickets = dict({(it.id, it.subject): (it, used) for it, used in by_end}.values())
    return whole
