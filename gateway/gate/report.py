"""What one process has seen, as plain data that adds up over the workers."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from gateway.gate.peers import PeerStats, merge_peers
from gateway.gate.verdict import Route, Verdict
from gateway.tickets.ticket import Ticket
from kubegate.wire.address import IPAddress

# Operators read this list, and scanners would grow it without end. The longest unseen goes first.
MAX_AUDITED_SOURCES = 5000


@dataclass(frozen=True, slots=True)
class Audited:
    """One source's connections that `enforce` would have refused. The words are the latest's."""

    connections: int
    first_at: float
    last_at: float
    reason: str
    subject: str | None
    address: str | None = None
    """The client's, verified or only claimed."""
    peer: str | None = None

    def __add__(self, other: "Audited") -> "Audited":
        return replace(
            other if other.last_at >= self.last_at else self,
            connections=self.connections + other.connections,
            first_at=min(self.first_at, other.first_at),
        )


@dataclass
class Totals:
    """What only grows, and so is kept when a worker ends."""

    connections: Counter[tuple[Route, Verdict, str]] = field(default_factory=Counter)
    events: Counter[str] = field(default_factory=Counter)
    audit: dict[str, Audited] = field(default_factory=dict)
    peers: dict[IPAddress, PeerStats] = field(default_factory=dict)

    def add(self, other: "Totals") -> None:
        self.connections.update(other.connections)
        self.events.update(other.events)
        self.peers = merge_peers([self.peers, other.peers])
        for source, entry in other.audit.items():
            self.add_audited(source, entry)

    def add_audited(self, source: str, entry: Audited) -> None:
        earlier = self.audit.pop(source, None)
        self.audit[source] = earlier + entry if earlier else entry
        if len(self.audit) > MAX_AUDITED_SOURCES:
            del self.audit[next(iter(self.audit))]


@dataclass
class Report:
    totals: Totals = field(default_factory=Totals)
    pending: int = 0
    open_by_route: Counter[Route] = field(default_factory=Counter)
    open_by_subject: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By the reason for which they were let in, and the ticket's subject if there is one."""
    streams: int = 0
    greenlets: int = 0
    tickets: dict[Ticket, float] = field(default_factory=dict)
    """Those in use, and when each last was."""
    warnings: list[str] = field(default_factory=list)
    dropped_log_lines: int = 0
    connected: set[IPAddress] = field(default_factory=set)
    """The listed peers that have admitted connections open."""
    follows_probers: bool = False
    """Whether this process can be told who probes. One of the first release cannot."""


def combine(reports: Iterable[Report]) -> Report:
    whole = Report()
    for part in reports:
        whole.totals.add(part.totals)
        whole.pending += part.pending
        whole.open_by_route.update(part.open_by_route)
        whole.open_by_subject.update(part.open_by_subject)
        whole.connected |= part.connected
        whole.streams += part.streams
        whole.greenlets += part.greenlets
        whole.dropped_log_lines += part.dropped_log_lines
        for ticket, used_at in part.tickets.items():
            whole.tickets[ticket] = max(used_at, whole.tickets.get(ticket, used_at))
        whole.warnings += [text for text in part.warnings if text not in whole.warnings]
    return whole
