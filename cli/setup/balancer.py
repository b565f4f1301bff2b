"""Whether new gate settings fit what the balancer is seen to do."""

import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from typing import Any

import gevent

from cli import procfs, status
from cli.setup import live
from cli.setup.findings import Finding, refusal, warning
from cli.setup.gate import AccessSettings
from cli.setup.live import LiveControlPlane
from cli.setup.steps import poll_until_clear
from kubegate.cluster.connect import connect_control_plane
from kubegate.runtime.text import short_list
from kubegate.wire.address import HostPort, IPAddress, parse_ip

# Enough that a round-robin balancer sends several to each control plane.
SAMPLES_PER_CONTROL_PLANE = 6
MAX_ENDPOINT_ADDRESSES = 6
# Fewer of our own connections than this could be mistaken for a passing client's.
MIN_CONNECTIONS = 3
# Long enough for the gate's workers to report, and for the balancer's other addresses to show.
WATCH_SECONDS = 1.5
# AWS checks health every 30 s by default, which is the slowest of the common balancers.
SLOWEST_PROBE_SECONDS = 35.0


@dataclass(frozen=True)
class Observation:
    """What reached this control plane while setup dialled the cluster's endpoint."""

    relayed_by: Collection[IPAddress] = ()
    """The peers that brought setup's connections, unless those arrived as they were sent."""
    with_header: Collection[IPAddress] = ()
    """The peers whose PROXY headers the gate accepted."""
    without_header: Collection[IPAddress] = ()
    """The balancer's addresses whose connections the gate accepted without one."""
    audited: Collection[str] = ()
    """The sources under which `enforce` would have refused setup's own connections."""


@dataclass(frozen=True)
class _Counts:
    """The running gate's counters, by peer or source."""

    with_header: Counter[str] = field(default_factory=Counter)
    without_header: Counter[str] = field(default_factory=Counter)
    turned_away: Counter[str] = field(default_factory=Counter)
    audited: Counter[str] = field(default_factory=Counter)

    @classmethod
    def read(cls) -> "_Counts":
        report = live.daemon_report("gate")
        peers = [row for row in live.table(report, "peers") if row["balancer"]]

        def column(rows: list[dict[str, Any]], key: str, name: str) -> Counter[str]:
            return Counter({row[key]: row[name] for row in rows if row.get(key)})

        return cls(
            column(peers, "address", "with_header"),
            column(peers, "address", "without_header"),
            column(peers, "address", "turned_away"),
            column(live.table(report, "audit"), "address", "connections"),
        )


def observe(node: LiveControlPlane) -> Observation:
    before = _Counts.read()
    arrived = 0
    relayed_by: list[IPAddress] = []
    for address in _endpoint_addresses(node):  # Each zone of a balancer has its own source.
        count, peers = _dial(node, address)
        arrived, relayed_by = arrived + count, list(dict.fromkeys([*relayed_by, *peers]))
    gevent.sleep(WATCH_SECONDS if "gate" in node.pod.uses() else 0)
    after = _Counts.read()
    refused = after.turned_away - before.turned_away

    def accepted(counts: Counter[str]) -> list[IPAddress]:
        return [parse_ip(peer) for peer in counts - refused]

    audited = after.audited - before.audited
    return Observation(
        relayed_by=relayed_by,
        with_header=accepted(after.with_header - before.with_header),
        without_header=accepted(after.without_header - before.without_header),
        audited=[source for source, n in audited.items() if n >= arrived >= MIN_CONNECTIONS],
    )


def _endpoint_addresses(node: LiveControlPlane) -> Iterator[HostPort]:
    for endpoint in node.endpoints[:1]:
        with suppress(OSError):
            found = live.resolve(endpoint.host)[:MAX_ENDPOINT_ADDRESSES]
            yield from (HostPort(str(ip), endpoint.port) for ip in found)


def _dial(node: LiveControlPlane, endpoint: HostPort) -> tuple[int, list[IPAddress]]:
    """Count our connections that came to this host, and find the peer that brought them.

    The kernel's table shows that for a bare API server as it does for a gate.
    """
    port, arrived, own_ports = node.pod.address.port, 0, set()
    earlier = set(procfs.established())
    with ExitStack() as held:
        for _ in range(SAMPLES_PER_CONTROL_PLANE * (1 + len(node.others))):
            try:
                tls = held.enter_context(closing(connect_control_plane(endpoint, node.credentials)))
            except TimeoutError:
                break
            except OSError:
                continue
            arrived += node.is_own(tls.peer_certificate)
            own_ports.add(tls.sock.getsockname()[1])
        new = [each for each in set(procfs.established()) - earlier if each.local.port == port]
    if arrived < MIN_CONNECTIONS:
        return arrived, []
    # Where our ports came through, the peer is this host, or a balancer that keeps source ports.
    if kept := Counter(each.remote.host for each in new if each.remote.port in own_ports):
        peer = parse_ip(kept.most_common(1)[0][0])
        is_own = node.host.holds(peer) or peer == node.reachability.advertised
        if kept.total() >= arrived:
            return arrived, [] if is_own else [peer]
    # A gate's own connections to the API server are on loopback. If there are no others, the
    # balancer is on this host and goes around the gate.
    behind_gate = node.pod.address if "gate" in node.pod.uses() else None
    in_front = [each for each in new if each.local != behind_gate] or new
    peers = Counter(each.remote.host for each in in_front)
    return arrived, [parse_ip(peer) for peer, count in peers.items() if count >= arrived]


def judge(
    wanted: AccessSettings,
    running: AccessSettings | None,
    seen: Observation,
    nodes: Mapping[IPAddress, str],
) -> Iterator[Finding]:
    """Check what `wanted` would break. `running` is None where there is no gate yet."""
    yield from _covered_nodes(wanted, seen, nodes)
    for peer in seen.with_header:
        if wanted.proxy_protocol == "off":
            yield refusal(
                f"the balancer at {peer} sends PROXY headers, which the gate would no longer read: "
                "turn them off there first"
            )
        elif not wanted.is_balancer(peer):
            yield _unnamed(peer)
    plain = [peer for peer in seen.without_header if wanted.is_balancer(peer)]
    if wanted.proxy_protocol == "required" and plain:
        yield refusal(
            f"the balancer at {short_list(plain)} sends no PROXY header yet: "
            "turn the PROXY protocol on there first"
        )
    begins_to_enforce = wanted.enforces and not (running and running.enforces)
    for peer in seen.relayed_by:
        if wanted.is_balancer(peer):
            continue
        if wanted.enforces and (peer in nodes or peer.is_loopback):
            yield Finding(
                f"the endpoint's connections arrive from the node address {peer}, so `enforce` "
                "takes every outsider for the cluster's own: give that balancer a source address "
                "of its own, as docs/install.md shows",
                refuses=begins_to_enforce,
            )
        elif begins_to_enforce or (running and running.balancers) != wanted.balancers != ():
            yield _unnamed(peer)
        else:
            yield warning(_unnamed(peer).text)
    same_sources = running and running.sources == wanted.sources
    outside = [source for source in seen.audited if not wanted.is_inside(parse_ip(source))]
    if begins_to_enforce and same_sources and outside:
        yield refusal(
            f"this node's own connections through the endpoint arrive from "
            f"{short_list(outside)}, which `enforce` would refuse: add that address to the gate's "
            "`inside` setting"
        )


def _unnamed(peer: IPAddress) -> Finding:
    return refusal(
        f"the balancer connects from {peer}, which --load-balancer does not cover: "
        f"pass --load-balancer {peer}"
    )


def _covered_nodes(
    wanted: AccessSettings, seen: Observation, nodes: Mapping[IPAddress, str]
) -> Iterator[Finding]:
    covered = [f"{name} ({ip})" for ip, name in nodes.items() if wanted.is_balancer(ip)]
    if not covered:
        return
    real = [peer for peer in (*seen.relayed_by, *seen.with_header) if peer not in nodes]
    cure = (
        f"pass only the balancer's own addresses, such as {real[0]}"
        if real
        else "name the balancer's own addresses only, and give one that runs on a node a source "
        "address of its own, as docs/install.md shows"
    )
    text = (
        f"--load-balancer covers {short_list(covered)}, whose kubelet and scheduler send no "
        f"PROXY header and are cut off by `required` or `enforce`: {cure}"
    )
    yield Finding(text, refuses=wanted.proxy_protocol == "required" or wanted.enforces)


def before_removal(seen: Observation) -> Iterator[Finding]:
    """Check that the balancer needs nothing of the gate that a bare API server lacks."""
    if seen.with_header:
        yield refusal(
            f"the balancer at {short_list(seen.with_header)} sends PROXY headers, which a bare API "
            "server cannot read: switch the balancer back first"
        )
    elif probing := _still_probing():
        yield refusal(
            f"the balancer at {probing} checks health on the gate's probe port, which would close: "
            "switch the balancer back first"
        )


def _still_probing() -> str | None:
    """Wait until the balancer probes again, or until it is clear that it has stopped."""

    def probes(report: status.Report | None) -> list[dict[str, Any]]:
        return [row for row in live.table(report, "peers") if row["balancer"] and row["probes"]]

    def again() -> list[str]:
        rows = probes(live.daemon_report("gate"))
        return [row["address"] for row in rows if row["last_probe_at"] > started]

    started, report = time.time(), live.daemon_report("gate")
    uptime = started - report["started_at"] if report else 0
    due = [
        row["last_probe_at"] + min(3 * uptime / row["probes"], SLOWEST_PROBE_SECONDS)
        for row in probes(report)
    ]
    poll_until_clear(lambda: None if again() else "silent", max(due, default=0) - started)
    return short_list(again()) or None
