"""What the agent will dial, whatever a tunnel asks: a function of its flags and its host."""

from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass
from functools import lru_cache
from ipaddress import ip_network

from kubegate.cluster.topology import DEFAULT_KUBELET_PORT
from kubegate.link.dials import Denial, DeniedError, DialRoute
from kubegate.wire.address import HostPort, IPAddress, IPNetwork

_RESERVED = tuple(
    (ip_network(block), kind)
    for kind, blocks in {
        "a loopback": ("127.0.0.0/8", "::1/128"),
        "a link-local": ("169.254.0.0/16", "fe80::/10"),
        "a multicast": ("224.0.0.0/4", "ff00::/8"),
        "a broadcast": ("255.255.255.255/32",),
        "an unspecified": ("0.0.0.0/8", "::/128"),
        # The metadata services of AWS and Alibaba Cloud, which lie inside private ranges.
        "a cloud metadata": ("fd00:ec2::254/128", "100.100.100.200/32"),
    }.items()
    for block in blocks
)


@dataclass(frozen=True, kw_only=True)
class DialRules:
    """The agent's flags that say what it may dial."""

    node_ip: IPAddress | None = None
    kubelet: HostPort | None = None
    node_ports: Set[int] = frozenset()
    pod_cidrs: tuple[IPNetwork, ...] = ()
    service_cidrs: tuple[IPNetwork, ...] = ()
    node_cidrs: tuple[IPNetwork, ...] = ()


@dataclass(frozen=True, slots=True)
class HostFacts:
    """What the guard knows about the place where it runs."""

    is_relay_agent: bool
    link_address: IPAddress
    """The host's own end of the link that the dial came by."""
    is_local: Callable[[IPAddress], bool]
    declares_port: Callable[[int], bool]
    """Whether a hostNetwork pod here declares the port. Called only when that decides."""


def permit(route: DialRoute, target: HostPort, rules: DialRules, host: HostFacts) -> HostPort:
    """The address to connect to for this dial. Raises DeniedError."""
    if route is DialRoute.SERVICE:
        return _service(target, rules, host)
    if route is DialRoute.POD:
        return _pod(target, rules, host)
    if host.is_relay_agent:
        return _other_node(target, rules)
    if rules.kubelet and (route is DialRoute.KUBELET or target.port == rules.kubelet.port):
        return rules.kubelet
    own = HostPort(str(_own_address(target, rules, host)), target.port)
    if route is DialRoute.NODE:
        _check_node_port(target.port, rules, host)
    return own


def _service(target: HostPort, rules: DialRules, host: HostFacts) -> HostPort:
    address = _check_range(target, rules.service_cidrs, "--service-cidr")
    # kube-proxy's IPVS mode puts every ClusterIP on the host, so being local says nothing.
    if address in (host.link_address, rules.node_ip):
        _check_node_port(target.port, rules, host)
    return target


def _pod(target: HostPort, rules: DialRules, host: HostFacts) -> HostPort:
    address = _check_range(target, rules.pod_cidrs, "--pod-cidr")
    # The CNI's gateway lies in the pod range, yet leads to every port of the host.
    if not address.is_loopback and host.is_local(address):
        _check_node_port(target.port, rules, host)
    return target


def _other_node(target: HostPort, rules: DialRules) -> HostPort:
    """Check a relay agent's dial to a node, whose Node may list any address and kubelet port."""
    _check_range(target, rules.node_cidrs, "--node-cidr")
    if target.port != DEFAULT_KUBELET_PORT and target.port not in rules.node_ports:
        raise _forbidden(
            f"port {target.port} is refused: a relay reaches nodes only on {DEFAULT_KUBELET_PORT};"
            f" allow it with kubegate agent --node-port {target.port}"
        )
    return target


def _own_address(target: HostPort, rules: DialRules, host: HostFacts) -> IPAddress:
    """Where to dial this node: always on this host, even if the Node lists a NAT's address."""
    asked = target.ip
    if asked is not None and _reserved(asked) is None and host.is_local(asked):
        return asked
    if rules.node_ip is not None:
        return rules.node_ip
    _check_not_reserved(host.link_address, (), "--node-ip")
    return host.link_address


def _check_node_port(port: int, rules: DialRules, host: HostFacts) -> None:
    if port not in rules.node_ports and (host.is_relay_agent or not host.declares_port(port)):
        raise _forbidden(
            f"port {port} is refused: no hostNetwork pod on the node declares it; add it to the"
            f" pod's ports, or allow it with kubegate agent --node-port {port}"
        )


def _check_range(target: HostPort, ranges: tuple[IPNetwork, ...], flag: str) -> IPAddress:
    address = target.ip
    if address is None:
        raise _forbidden(f"{target} is refused: the agent dials addresses, and resolves no names")
    _check_not_reserved(address, ranges, flag)
    if ranges and not any(address in network for network in ranges):
        raise _forbidden(f"{target} is refused: it is outside the {flag} of kubegate agent")
    return address


def _check_not_reserved(address: IPAddress, ranges: Iterable[IPNetwork], flag: str) -> None:
    """Refuse a reserved address, unless a range inside its block allows it. 0.0.0.0/0 does not."""
    if reserved := _reserved(address):
        block, kind = reserved
        if not any(address in named and named.prefixlen >= block.prefixlen for named in ranges):
            raise _forbidden(
                f"{address} is refused: it is {kind} address, and no {flag} of kubegate agent"
                " names it"
            )


@lru_cache(maxsize=1024)
def _reserved(address: IPAddress) -> tuple[IPNetwork, str] | None:
    return next((entry for entry in _RESERVED if address in entry[0]), None)


def _forbidden(reason: str) -> DeniedError:
    return DeniedError(Denial.FORBIDDEN, reason)
