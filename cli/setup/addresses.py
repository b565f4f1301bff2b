"""The addresses on which a bare API server answered, and so on which its gate must.

kubeadm's API server listens on the wildcard address. A gate cannot, because the API server keeps
the same port on loopback, so it needs each address named.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from ipaddress import ip_network
from typing import Any, Self

from cli import options
from cli.setup import gate
from cli.setup.api_server import LOOPBACK, WILDCARDS, Pod
from kubegate.wire.address import IPAddress, IPNetwork, parse_ip

# Devices of kube-proxy, CNIs and container engines. Nobody is told to reach the API server there.
_VIRTUAL_DEVICE = re.compile(
    r"kube-|cni|flannel|cilium|cali|vxlan|tunl|wireguard\.cali|weave|antrea|ovn|docker|nodelocal"
)


@dataclass(frozen=True)
class HostAddresses:
    """This host's addresses, as the kernel has them now."""

    local: tuple[IPNetwork, ...]
    """All that it accepts packets for. A passthrough balancer's address is only a route."""
    assigned: tuple[IPAddress, ...]
    """The lasting, global addresses of its real devices."""

    @classmethod
    def read(cls) -> Self:
        routes = (
            route
            for family in ("-4", "-6")
            for route in options.ip_json(family, "route", "show", "table", "local")
            if route.get("type") == "local" and route["dst"] != "default"
        )
        assigned = (
            parse_ip(address["local"])
            for device in options.ip_json("address", "show", "scope", "global")
            if not _VIRTUAL_DEVICE.match(device.get("ifname", ""))
            for address in device.get("addr_info", ())
            if address and not address.get("temporary")
        )
        return cls(tuple(ip_network(route["dst"]) for route in routes), tuple(assigned))

    def holds(self, address: IPAddress) -> bool:
        return any(address in network for network in self.local)


@dataclass(frozen=True)
class Reachability:
    """How clients reach this control plane's API server, or did before it had a gate."""

    host: HostAddresses
    pod: Pod
    bind_address: str | None
    """The API server's own, before any gate."""
    endpoint: Collection[IPAddress]
    """What the cluster's endpoint resolves to, if it has the API server's port."""
    named: Collection[IPAddress]
    """What the serving certificate and the Node name."""

    @property
    def advertised(self) -> IPAddress:
        return parse_ip(self.pod.advertise_address)

    def bind(self, part: str) -> IPAddress | None:
        """Where a daemon must listen in place of the advertised address, if anywhere."""
        bound = None if self.bind_address in WILDCARDS else parse_ip(str(self.bind_address))
        if bound and bound.is_loopback:
            bound = None
        if self.host.holds(self.advertised):
            return bound if part == "gate" and bound != self.advertised else None
        return bound or options.default_node_ip()  # A cloud maps the public address onto it.

    def further(self, balancers: Sequence[IPNetwork], loopback: str = LOOPBACK) -> list[IPAddress]:
        """Every other address on which the API server answered, or would if this host held it."""
        if self.bind_address not in WILDCARDS:
            return []
        # With no balancer, an endpoint that this host does not hold is one that it may take over.
        found = [ip for ip in self.endpoint if self.host.holds(ip) or not balancers]
        found += filter(self.host.holds, (self.advertised, *self.named))
        if "gate" not in self.pod.uses():  # A later address was never served.
            found += self.host.assigned
        return [
            ip for ip in found if str(ip) != loopback and not any(ip in net for net in balancers)
        ]


def settings(
    part: str,
    current: Mapping[str, Any],
    node_ips: Sequence[IPAddress],
    floating_ips: Sequence[IPAddress],
    found: Reachability | None,
    loopback: str = LOOPBACK,
) -> dict[str, object]:
    """A daemon's address keys, from the flags, the config file and what was found on the host."""
    values: dict[str, object] = {}
    if node_ips:
        # Pods and agents dial the advertised address, so no flag may take it away.
        if found and found.host.holds(found.advertised):
            node_ips = list(dict.fromkeys([found.advertised, *node_ips]))
        texts = _texts(node_ips)
        values["node-ip"] = texts if part == "gate" and len(texts) > 1 else texts[0]
    own = list(node_ips) or gate.addresses(current.get("node-ip"))
    bind = gate.addresses(current.get("bind"))
    if found and own in ([], [found.advertised]):
        own = [found.advertised]
        if not bind and (address := found.bind(part)):
            bind, values["bind"] = [address], str(address)
    if part == "gate":
        balancers = gate.networks(current.get("load-balancer"))
        further = found.further(balancers, loopback) if found else []
        known = gate.addresses(current.get("floating-ip"))
        new = [ip for ip in (*floating_ips, *further) if ip not in (*known, *(bind or own))]
        if new:
            values["floating-ip"] = _texts(dict.fromkeys([*known, *new]))
    return values


def _texts(addresses: Iterable[IPAddress]) -> list[str]:
    return [str(address) for address in addresses]
