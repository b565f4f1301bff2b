"""The load balancer as the gate sees it: whose PROXY header counts, and what each peer has sent.

A peer is the other end of a TCP connection. The source is the client: the peer itself, or behind a
balancer the address that its header names.
"""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import NamedTuple, TypedDict

from kubegate.wire.address import IPAddress, IPNetwork
from kubegate.wire.proxy_header import ProxyHeader

MAX_PEERS_PER_KIND = 256  # A cloud balancer connects from a few dozen addresses at most.
RECENT_SECONDS = 65.0  # The slowest default among balancers is a probe every 30 s.


class ProxyProtocol(StrEnum):
    """Whether a balancer sends a PROXY header: the values of --proxy-protocol."""

    OFF = "off"
    OPTIONAL = "optional"
    REQUIRED = "required"


@dataclass(frozen=True, slots=True)
class ClientSource:
    """Where a connection comes from, as far as the gate may believe it."""

    peer: IPAddress
    """The other end of the TCP connection."""
    address: IPAddress | None
    """The client. None behind a balancer that does not vouch for it: that matches no range."""
    claimed: IPAddress | None = None
    """What an optional PROXY header said. A client could have written it, so it is only shown."""
    local: bool = False
    """Whether this host is connecting to a floating address from that same address."""

    def __str__(self) -> str:
        if self.address is not None:
            return str(self.address)
        if self.claimed is not None:
            return f"{self.claimed} (unverified)"
        return f"unknown (behind {self.peer})"


def within(address: IPAddress | None, networks: tuple[IPNetwork, ...]) -> bool:
    """Whether the address is known and lies in one of the ranges."""
    if address is not None:
        for network in networks:  # Every connection asks several times, and `any` is slower.
            if address in network:
                return True
    return False


@dataclass(frozen=True, slots=True)
class Balancers:
    """The ranges of --load-balancer, and whether peers in them send a PROXY header."""

    networks: tuple[IPNetwork, ...] = ()
    proxy_protocol: ProxyProtocol = ProxyProtocol.OFF

    def __contains__(self, address: IPAddress) -> bool:
        return within(address, self.networks)

    def __str__(self) -> str:
        named = (net.network_address if net.num_addresses == 1 else net for net in self.networks)
        return ", ".join(map(str, named)) or "none"

    def names_exactly(self, peer: IPAddress) -> bool:
        """Whether the peer is named by its own address, and not only as part of a range."""
        return any(net.num_addresses == 1 and peer in net for net in self.networks)

    def header_from(self, peer: IPAddress) -> ProxyProtocol:
        """Whether this peer must, may or must not open with a PROXY header."""
        return self.proxy_protocol if peer in self else ProxyProtocol.OFF

    def source_of(
        self, peer: IPAddress, header: ProxyHeader | None, *, local: bool = False
    ) -> ClientSource:
        """Work out the source. Only a required header from a balancer is believed."""
        if peer not in self:
            return ClientSource(peer, peer, local=local)
        named = header.source if header else None
        if self.proxy_protocol is not ProxyProtocol.REQUIRED:
            return ClientSource(peer, None, claimed=named)
        # A client on the balancer's own loopback is not this host.
        if named is not None and named.is_loopback and not peer.is_loopback:
            return ClientSource(peer, None, claimed=named)
        return ClientSource(peer, named)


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
    """Why a peer is listed. Each kind has its own quota of rows, and cannot displace another."""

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
    """One process's counts for each peer that may be a balancer.

    A peer is listed if --load-balancer covers it, if it probes the health port, or if it sends a
    PROXY header. A full quota gives up only a row that has been quiet for RECENT_SECONDS, so no
    number of new peers displaces an active peer.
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
        """List these peers too. A worker sees no probes, so the main process names them."""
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
        """Count a connection to port 6443.

        `header` is whether it began with a PROXY header, or None if it sent nothing. `hello` is
        whether its ClientHello was read, and `turned_away` whether it was refused over the header.
        """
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
    """Add up several processes' rows, and keep the most recent of each kind."""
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
    """List the possible balancers that are being turned away.

    Anyone can send a header, directly or through the balancer. So a header proves a fault only
    while nothing shows that the balancer works, such as being in `connected`: the peers that have
    admitted connections open.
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
