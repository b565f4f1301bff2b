"""The TCP peers that may be a balancer: what each has sent, and whether the gate turns it away.

A peer is listed if --load-balancer covers it, if it probes the health port, or if it sends a PROXY
header. The peer is the other end of the TCP connection, never the client that a header names.
"""

from collections.abc import Container, Iterable, Mapping
from enum import Enum, auto
from typing import NamedTuple, TypedDict

from gateway.gate.source import Balancers, ProxyProtocol
from kubegate.wire.address import IPAddress

MAX_PEERS_PER_KIND = 256  # A cloud balancer connects from a few dozen addresses at most.
RECENT_SECONDS = 65.0  # The slowest default among balancers is a probe every 30 s.


class PeerStats(TypedDict):
    """One peer's counts, and Unix times that are 0 for never. A dict, so any release loads it."""

    balancer: bool
    with_header: int
    without_header: int
    turned_away: int
    probes: int
    last_header_at: float
    last_plain_at: float
    last_turned_away_at: float
    last_probe_at: float
    last_hello_at: float
    """When a connection last got as far as its ClientHello, and so had the right header or none."""


class _Kind(Enum):
    """Each kind has its own quota of rows, so that one cannot displace another."""

    BALANCER = auto()
    PROBER = auto()
    OTHER = auto()


def _empty(*, balancer: bool) -> PeerStats:
    return PeerStats(
        balancer=balancer,
        with_header=0,
        without_header=0,
        turned_away=0,
        probes=0,
        last_header_at=0,
        last_plain_at=0,
        last_turned_away_at=0,
        last_probe_at=0,
        last_hello_at=0,
    )


def _kind(stats: PeerStats) -> _Kind:
    if stats["balancer"]:
        return _Kind.BALANCER
    return _Kind.PROBER if stats["probes"] else _Kind.OTHER


def _last_seen(stats: PeerStats) -> float:
    return max(stats["last_header_at"], stats["last_plain_at"], stats["last_probe_at"])


class PeerTable:
    """One process's rows.

    A full quota gives up only a row that has been quiet for RECENT_SECONDS. Until it has one,
    further peers of that kind go unlisted, so no number of strangers displaces an active peer.
    """

    def __init__(self, balancers: Balancers) -> None:
        self._balancers = balancers
        self.rows: dict[IPAddress, PeerStats] = {}
        self._quotas: dict[_Kind, dict[IPAddress, PeerStats]] = {kind: {} for kind in _Kind}

    @property
    def probers(self) -> frozenset[IPAddress]:
        """The peers that probe although --load-balancer does not cover them."""
        return frozenset(self._quotas[_Kind.PROBER])

    def follow_probers(self, probers: frozenset[IPAddress], now: float) -> None:
        """List these too. A worker sees no probes, so the main process tells it."""
        for peer in self.probers - probers:
            del self._quotas[_Kind.PROBER][peer], self.rows[peer]
        for peer in probers:
            self._list_prober(peer, now)

    def count_probe(self, peer: IPAddress, now: float) -> None:
        if stats := self._list_prober(peer, now):
            stats["probes"] += 1
            stats["last_probe_at"] = now

    def count_connection(
        self, peer: IPAddress, now: float, *, header: bool | None, hello: bool, turned_away: bool
    ) -> None:
        """`header` is whether it began with a PROXY header, or None if it sent nothing."""
        stats = self.rows.get(peer)
        if stats is None and peer in self._balancers:
            stats = self._list(peer, _Kind.BALANCER, now)
        elif stats is None and header:
            stats = self._list(peer, _Kind.OTHER, now)
        if stats is None or header is None:
            return
        if header:
            stats["with_header"] += 1
            stats["last_header_at"] = now
        else:
            stats["without_header"] += 1
            stats["last_plain_at"] = now
        if hello:
            stats["last_hello_at"] = now
        if turned_away:
            stats["turned_away"] += 1
            stats["last_turned_away_at"] = now

    def _list_prober(self, peer: IPAddress, now: float) -> PeerStats | None:
        kind = _Kind.BALANCER if peer in self._balancers else _Kind.PROBER
        return self._quotas[kind].get(peer) or self._list(peer, kind, now)

    def _list(self, peer: IPAddress, kind: _Kind, now: float) -> PeerStats | None:
        """Give the peer a row of this kind, or move its row there, if there is room."""
        quota = self._quotas[kind]
        if len(quota) >= MAX_PEERS_PER_KIND:
            # One row is looked at for each newcomer, in turn, so a flood costs no search.
            candidate = next(iter(quota))
            held = quota.pop(candidate)
            if now - _last_seen(held) < RECENT_SECONDS:
                quota[candidate] = held
                return None
            del self.rows[candidate]
        stats = self._quotas[_Kind.OTHER].pop(peer, None) or _empty(balancer=kind is _Kind.BALANCER)
        quota[peer] = self.rows[peer] = stats
        return stats


def merge_peers(tables: Iterable[Mapping[IPAddress, PeerStats]]) -> dict[IPAddress, PeerStats]:
    """The sum of several processes' rows: of each kind, those seen last."""
    whole: dict[IPAddress, PeerStats] = {}
    for table in tables:
        for peer, stats in table.items():
            whole[peer] = _sum(whole[peer], stats) if peer in whole else stats.copy()
    latest = sorted(whole.items(), key=lambda item: -_last_seen(item[1]))
    by_kind = ([item for item in latest if _kind(item[1]) is kind] for kind in _Kind)
    return {peer: stats for items in by_kind for peer, stats in items[:MAX_PEERS_PER_KIND]}


def _sum(one: PeerStats, other: PeerStats) -> PeerStats:
    total = one.copy()
    for count in ("with_header", "without_header", "turned_away", "probes"):
        total[count] += other[count]
    for time in (
        "last_header_at",
        "last_plain_at",
        "last_turned_away_at",
        "last_probe_at",
        "last_hello_at",
    ):
        total[time] = max(one[time], other[time])
    return total


class HeaderProblem(NamedTuple):
    """A peer whose recent connections were all turned away over the PROXY header."""

    explanation: str
    """Names the peer, and the flag that cures it."""
    certain: bool
    """The peer is the balancer, and this is not the doing of one of its clients."""


def is_turned_away(stats: PeerStats, now: float) -> bool:
    """Whether it connected recently, and every such connection was refused over the header."""
    return _recent(stats["last_turned_away_at"], now) and not _recent(stats["last_hello_at"], now)


def header_problems(
    peers: Mapping[IPAddress, PeerStats],
    connected: Container[IPAddress],
    balancers: Balancers,
    now: float,
) -> list[HeaderProblem]:
    """The problems of peers that may be the balancer. `connected` have admitted connections open.

    Anyone can send a header, directly or through the balancer. So a header proves a fault only
    while nothing shows that the balancer works.
    """
    failing = {peer: stats for peer, stats in peers.items() if is_turned_away(stats, now)}
    balancer_works = any(
        peer in connected or _recent(max(stats["last_hello_at"], stats["last_probe_at"]), now)
        for peer, stats in peers.items()
        if stats["balancer"] and (peer not in failing or peer in connected)
    )
    problems = []
    for peer, stats in failing.items():
        probes = _recent(stats["last_probe_at"], now)
        lacks_header = stats["last_plain_at"] > stats["last_header_at"]
        if stats["balancer"]:
            evident = probes or balancers.names_exactly(peer) or not balancer_works
            certain = evident and (lacks_header or peer not in connected)
        elif balancers.networks:
            certain = not balancer_works and peer not in connected
        else:
            certain = probes and not peer.is_global and peer not in connected
        if certain or probes or stats["balancer"]:
            explanation = _explain(peer, balancers, lacks_header=lacks_header)
            problems.append(HeaderProblem(explanation, certain))
    return problems


def _recent(at: float, now: float) -> bool:
    return now - at < RECENT_SECONDS


def _explain(peer: IPAddress, balancers: Balancers, *, lacks_header: bool) -> str:
    protocol_is_off = balancers.proxy_protocol is ProxyProtocol.OFF
    if peer not in balancers:
        also = " and --proxy-protocol required" if protocol_is_off else ""
        cause = (
            "it sends a PROXY header and --load-balancer does not name it; if it is the "
            f"balancer, add --load-balancer {peer}{also}"
        )
    elif protocol_is_off:
        cause = "it sends a PROXY header; set --proxy-protocol required"
    elif lacks_header:
        cause = (
            "it sends no PROXY header; have it send one, with --proxy-protocol optional until "
            "then, or take it out of --load-balancer if it is no balancer"
        )
    else:
        cause = (
            "its PROXY header is malformed or comes twice; have it send exactly one, as "
            f"--proxy-protocol {balancers.proxy_protocol} expects"
        )
    return f"every recent connection from {peer} was turned away, because {cause}"
