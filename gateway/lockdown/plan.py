"""Decides which ports a node opens to whom. `ruleset` turns that into nftables rules."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from ipaddress import ip_network
from typing import Self

from gateway.tickets.policy import Admission
from kubegate.cluster.topology import PRIVATE_RANGES
from kubegate.wire.address import HostPort, IPAddress, IPNetwork

IP_PROTOCOLS = {"ah": 51, "esp": 50, "gre": 47, "ipip": 4, "ospf": 89, "vrrp": 112}
"""The IP protocols that `--allow` knows by name. Any other goes by its number."""


class NodeRole(StrEnum):
    """What a host is, which decides the ports that it guards."""

    CONTROL_PLANE = "control-plane"
    WORKER = "worker"


class Group(StrEnum):
    """A named set of source addresses. The last three are learnt from the cluster."""

    BALANCER = "balancer"
    HEALTH_CHECKS = "health-checks"
    LINK_SOURCES = "link-sources"
    CONTROL_PLANES = "control-planes"
    NODES = "nodes"
    INSIDE = "inside"


@dataclass(frozen=True)
class PortRange:
    """A range of TCP or UDP ports, or with no numbers a whole IP protocol, by name or number."""

    protocol: str
    numbers: tuple[int, int] | None = None

    @classmethod
    def tcp(cls, number: int) -> Self:
        return cls("tcp", (number, number))

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `443`, `53/udp`, `30000-32767/tcp`, or an IP protocol: `vrrp`, `112/ip`."""
        if text in IP_PROTOCOLS:
            return cls(text)
        span, slash, protocol = text.partition("/")
        if protocol == "ip" and re.fullmatch("[0-9]{1,3}", span) and int(span) < 256:
            return cls(str(int(span)))
        ends = span.split("-")
        if (
            (not slash or protocol in ("tcp", "udp"))
            and len(ends) <= 2
            and all(end.isascii() and end.isdecimal() and len(end) <= 5 for end in ends)
            and 0 < int(ends[0]) <= int(ends[-1]) < 65536
        ):
            return cls(protocol or "tcp", (int(ends[0]), int(ends[-1])))
        raise ValueError(
            f"{text!r} is not a port such as 443, 53/udp or 30000-32767/tcp, or an IP protocol "
            f"such as 112/ip or one of {', '.join(IP_PROTOCOLS)}"
        )


AllowedSource = Group | IPNetwork | None
"""Who may send a packet. None is anyone."""


@dataclass(frozen=True)
class AllowRule:
    """Lets `source` reach `port`, at one address of this host or with None at any."""

    port: PortRange
    source: AllowedSource
    destination: IPAddress | None = None


def _ports(text: str) -> tuple[PortRange, ...]:
    return tuple(map(PortRange.parse, text.split()))


# What each CNI sends between nodes with its default settings: overlays, encryption, BGP, health.
CNI_PORTS: Mapping[str, tuple[PortRange, ...]] = {
    "calico": (*_ports("179 5473 4789/udp 51820-51821/udp"), PortRange("ipip")),
    "cilium": (*_ports("4240 6081/udp 8472/udp 51871/udp"), PortRange("esp")),
    "flannel": _ports("8285/udp 8472/udp 51820-51821/udp"),
    "none": (),
}

# Azure's balancers check health from this address, whatever their own is.
AZURE_HEALTH_CHECKS = ip_network("168.63.129.16/32")
# Where the health checks of a balancer that keeps its clients' addresses come from: its own
# private address (an AWS NLB, LVS), or the ranges that Google Cloud publishes.
_UNNAMED_BALANCERS = (
    *PRIVATE_RANGES,
    *map(ip_network, ("35.191.0.0/16", "130.211.0.0/22", "209.85.152.0/22", "209.85.204.0/22")),
)

# What a cluster's usual add-ons send to a node's own network stack. Default deny leaves it open.
_ADD_ON_RULES = (
    # keepalived, with and without AH authentication; then MetalLB's speakers.
    *(AllowRule(port, Group.NODES) for port in _ports("vrrp ah 7946 7946/udp")),
    # keepalived may share an address between a node and a dedicated balancer.
    *(AllowRule(port, Group.BALANCER) for port in _ports("vrrp ah")),
    # VRRP for IPv6 is sent from a link-local address, which no Node lists and no router forwards.
    AllowRule(PortRange("vrrp"), ip_network("fe80::/10")),
    # NodeLocal DNSCache.
    *(AllowRule(port, Group.INSIDE) for port in _ports("53 53/udp")),
    # kube-proxy answers the health checks of a Service's balancer itself: on its own port, or
    # on the Service's healthCheckNodePort.
    *(
        AllowRule(port, group)
        for port in _ports("10256 30000-32767")
        for group in (Group.BALANCER, Group.HEALTH_CHECKS)
    ),
)


@dataclass(frozen=True)
class DefaultDeny:
    """The settings of `--default-deny`: what stays open when every other port is closed."""

    ssh_ports: tuple[int, ...]
    ssh_sources: tuple[IPNetwork, ...]
    cnis: tuple[str, ...]


@dataclass(frozen=True)
class LockdownSettings:
    """The operator's choices for one host."""

    role: NodeRole
    balancers: tuple[IPNetwork, ...] = ()
    link_sources: tuple[IPNetwork, ...] = ()
    inside: tuple[IPNetwork, ...] = ()
    node_ranges: tuple[IPNetwork, ...] = ()
    control_plane_ranges: tuple[IPNetwork, ...] = ()
    allowed: tuple[AllowRule, ...] = ()
    default_deny: DefaultDeny | None = None
    gate_port: int = 6443
    probe_port: int = 9443
    tunnel_port: int = 8180
    kubelet_port: int = 10250
    etcd_ports: tuple[int, ...] = (2379, 2380)
    health_check_sources: tuple[IPNetwork, ...] = ()
    floating_ips: tuple[IPAddress, ...] = ()
    """The addresses of the cluster's endpoint that move between the control planes."""
    endpoint: HostPort | None = None
    """The cluster's endpoint, which a balancer on this very host may serve."""
    assumed_nodes: tuple[IPNetwork, ...] = ()
    """Where the other workers may be, when they cannot be listed. These reach only the kubelet."""


@dataclass(frozen=True)
class Peers:
    """The cluster's machines and pod ranges, and the addresses under `kubegate admit`."""

    control_planes: frozenset[IPAddress] = frozenset()
    nodes: frozenset[IPAddress] = frozenset()
    pod_ranges: frozenset[IPNetwork] = frozenset()
    admitted: Mapping[IPAddress, Admission] = field(default_factory=dict)


@dataclass(frozen=True)
class Membership:
    """A group's members: those that stay, and those that end at a Unix time."""

    lasting: frozenset[IPAddress | IPNetwork]
    until: Mapping[IPAddress, float] = field(default_factory=dict)


def guarded_ports(settings: LockdownSettings) -> dict[PortRange, tuple[Group, ...]]:
    """The ports that this role closes, each with the groups that may still reach it."""
    # The kubelet's comes first, which is how `doctor` finds it in a loaded table.
    ports: dict[int, tuple[Group, ...]] = {settings.kubelet_port: (Group.NODES, Group.INSIDE)}
    if settings.role is NodeRole.CONTROL_PLANE:
        balancer = (Group.BALANCER, Group.HEALTH_CHECKS)
        ports[settings.gate_port] = (*balancer, Group.NODES, Group.INSIDE, Group.LINK_SOURCES)
        # A balancer that runs on the control planes checks health from their addresses.
        ports[settings.probe_port] = (*balancer, Group.CONTROL_PLANES)
        ports[settings.tunnel_port] = (Group.NODES, Group.LINK_SOURCES)
        ports |= dict.fromkeys(settings.etcd_ports, (Group.CONTROL_PLANES,))
    return {PortRange.tcp(number): groups for number, groups in ports.items()}


def allow_rules(settings: LockdownSettings) -> list[AllowRule]:
    """Every rule that lets something in, once each."""
    return list(dict.fromkeys(_allow_rules(settings)))


def _allow_rules(settings: LockdownSettings) -> Iterator[AllowRule]:
    for port, groups in guarded_ports(settings).items():
        yield from (AllowRule(port, group) for group in groups)
    yield from settings.allowed
    yield from (
        AllowRule(PortRange.tcp(settings.kubelet_port), net) for net in settings.assumed_nodes
    )
    if settings.role is NodeRole.CONTROL_PLANE:
        yield from _endpoint_rules(settings)
    if host := settings.default_deny:
        sources: tuple[AllowedSource, ...] = host.ssh_sources or (None,)
        for number in host.ssh_ports:
            yield from (AllowRule(PortRange.tcp(number), source) for source in sources)
        for cni in host.cnis:
            yield from (AllowRule(port, Group.NODES) for port in CNI_PORTS[cni])
        yield from _ADD_ON_RULES


def _endpoint_rules(settings: LockdownSettings) -> Iterator[AllowRule]:
    """Keep the endpoint working where clients' packets reach this host with their own source."""
    if not (settings.balancers or settings.health_check_sources):
        yield from (
            AllowRule(PortRange.tcp(settings.probe_port), net) for net in _UNNAMED_BALANCERS
        )
    yield from (
        AllowRule(PortRange.tcp(settings.gate_port), None, ip) for ip in settings.floating_ips
    )
    endpoint = settings.endpoint
    if (
        settings.default_deny
        and endpoint
        and PortRange.tcp(endpoint.port) not in guarded_ports(settings)
    ):
        # A balancer on the control planes has a port of its own. If the balancer is elsewhere,
        # no packet for its address arrives here.
        for ip in filter(None, (endpoint.ip, *settings.floating_ips)):
            yield AllowRule(PortRange.tcp(endpoint.port), None, ip)


def memberships(settings: LockdownSettings, peers: Peers) -> dict[Group, Membership]:
    """Who is in each group."""
    # The holder of a floating address may send from it, to etcd too. If a balancer sends from
    # it, though, it stands for every outsider.
    floating = {ip for ip in settings.floating_ips if all(ip not in b for b in settings.balancers)}
    control_planes = peers.control_planes | floating | set(settings.control_plane_ranges)
    health_checks = settings.health_check_sources or (AZURE_HEALTH_CHECKS,)
    nodes = peers.nodes | control_planes | set(settings.node_ranges)
    joining = {address: entry.until for address, entry in peers.admitted.items()}
    joining_etcd = {ip: end for ip, end in joining.items() if peers.admitted[ip].control_plane}
    return {
        Group.BALANCER: Membership(frozenset(settings.balancers)),
        Group.HEALTH_CHECKS: Membership(frozenset(health_checks)),
        Group.LINK_SOURCES: Membership(frozenset(settings.link_sources)),
        Group.CONTROL_PLANES: Membership(control_planes, joining_etcd),
        Group.NODES: Membership(nodes, joining),
        Group.INSIDE: Membership(nodes | peers.pod_ranges | set(settings.inside), joining),
    }
