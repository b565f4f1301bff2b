"""Which ports a node opens to whom: the decision, with no word of nftables."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Self

from gateway.tickets.policy import Admission
from kubegate.wire.address import IPAddress, IPNetwork


class Role(StrEnum):
    CONTROL_PLANE = "control-plane"
    WORKER = "worker"


class Group(StrEnum):
    """Sources that have a name. The last three follow the cluster."""

    BALANCER = "balancer"
    LINK_SOURCES = "link-sources"
    CONTROL_PLANES = "control-planes"
    NODES = "nodes"
    INSIDE = "inside"


@dataclass(frozen=True)
class Port:
    """A range of TCP or UDP ports, or with no numbers a whole IP protocol."""

    protocol: str
    numbers: tuple[int, int] | None = None

    @classmethod
    def tcp(cls, number: int) -> Self:
        return cls("tcp", (number, number))

    @classmethod
    def parse(cls, text: str) -> Self:
        """`443`, `53/udp` or `30000-32767/tcp`."""
        span, slash, protocol = text.partition("/")
        ends = span.split("-")
        if (
            (not slash or protocol in ("tcp", "udp"))
            and len(ends) <= 2
            and all(end.isascii() and end.isdecimal() and len(end) <= 5 for end in ends)
            and 0 < int(ends[0]) <= int(ends[-1]) < 65536
        ):
            return cls(protocol or "tcp", (int(ends[0]), int(ends[-1])))
        raise ValueError(f"{text!r} is not a port such as 443, 53/udp or 30000-32767/tcp")


Source = Group | IPNetwork | None
"""None is anyone."""


@dataclass(frozen=True)
class Opening:
    port: Port
    source: Source


def _ports(text: str) -> tuple[Port, ...]:
    return tuple(map(Port.parse, text.split()))


# What each CNI sends between nodes with its default settings: overlays, encryption, BGP, health.
CNI_PORTS: Mapping[str, tuple[Port, ...]] = {
    "calico": (*_ports("179 5473 4789/udp 51820-51821/udp"), Port("ipip")),
    "cilium": (*_ports("4240 6081/udp 8472/udp 51871/udp"), Port("esp")),
    "flannel": _ports("8285/udp 8472/udp 51820-51821/udp"),
    "none": (),
}


@dataclass(frozen=True)
class HostPolicy:
    """What stays open when every other port is closed."""

    ssh_ports: tuple[int, ...]
    ssh_sources: tuple[IPNetwork, ...]
    cnis: tuple[str, ...]


@dataclass(frozen=True)
class Settings:
    role: Role
    balancers: tuple[IPNetwork, ...] = ()
    link_sources: tuple[IPNetwork, ...] = ()
    inside: tuple[IPNetwork, ...] = ()
    node_ranges: tuple[IPNetwork, ...] = ()
    control_plane_ranges: tuple[IPNetwork, ...] = ()
    allowed: tuple[Opening, ...] = ()
    default_deny: HostPolicy | None = None
    gate_port: int = 6443
    probe_port: int = 9443
    tunnel_port: int = 8180
    kubelet_port: int = 10250
    etcd_ports: tuple[int, ...] = (2379, 2380)


@dataclass(frozen=True)
class Peers:
    """What the cluster says of itself."""

    control_planes: frozenset[IPAddress] = frozenset()
    nodes: frozenset[IPAddress] = frozenset()
    pod_ranges: frozenset[IPNetwork] = frozenset()
    admitted: Mapping[IPAddress, Admission] = field(default_factory=dict)


@dataclass(frozen=True)
class Membership:
    lasting: frozenset[IPAddress | IPNetwork]
    until: Mapping[IPAddress, float] = field(default_factory=dict)


def guarded(settings: Settings) -> dict[Port, tuple[Group, ...]]:
    """The role's own ports, each with all who may reach it."""
    ports: dict[int, tuple[Group, ...]] = {settings.kubelet_port: (Group.NODES, Group.INSIDE)}
    if settings.role is Role.CONTROL_PLANE:
        ports[settings.gate_port] = (Group.BALANCER, Group.NODES, Group.INSIDE, Group.LINK_SOURCES)
        ports[settings.probe_port] = (Group.BALANCER,)
        ports[settings.tunnel_port] = (Group.NODES, Group.LINK_SOURCES)
        ports |= dict.fromkeys(settings.etcd_ports, (Group.CONTROL_PLANES,))
    return {Port.tcp(number): groups for number, groups in ports.items()}


def openings(settings: Settings) -> list[Opening]:
    return list(dict.fromkeys(_openings(settings)))


def _openings(settings: Settings) -> Iterator[Opening]:
    for port, groups in guarded(settings).items():
        yield from (Opening(port, group) for group in groups)
    yield from settings.allowed
    if host := settings.default_deny:
        sources: tuple[Source, ...] = host.ssh_sources or (None,)
        for number in host.ssh_ports:
            yield from (Opening(Port.tcp(number), source) for source in sources)
        for cni in host.cnis:
            yield from (Opening(port, Group.NODES) for port in CNI_PORTS[cni])


def memberships(settings: Settings, peers: Peers) -> dict[Group, Membership]:
    control_planes = peers.control_planes | set(settings.control_plane_ranges)
    nodes = peers.nodes | control_planes | set(settings.node_ranges)
    joining = {address: entry.until for address, entry in peers.admitted.items()}
    joining_etcd = {ip: end for ip, end in joining.items() if peers.admitted[ip].control_plane}
    return {
        Group.BALANCER: Membership(frozenset(settings.balancers)),
        Group.LINK_SOURCES: Membership(frozenset(settings.link_sources)),
        Group.CONTROL_PLANES: Membership(control_planes, joining_etcd),
        Group.NODES: Membership(nodes, joining),
        Group.INSIDE: Membership(nodes | peers.pod_ranges | set(settings.inside), joining),
    }
