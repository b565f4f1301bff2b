"""Which Nodes exist, and who claims which address and range.

A Node writes its own addresses and ranges, so everything here but its name and its control-plane
label is a claim. Answers say who claims a thing; the caller decides what a contested one means.
A change costs the same at any cluster size, and so does a question.
"""

import ipaddress
from collections.abc import Callable, Hashable, Iterable, Iterator, Set
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from kubegate.wire.address import IPAddress, IPNetwork, NetworkMap

DEFAULT_KUBELET_PORT = 10250

# RFC 1918, RFC 6598 and RFC 4193. `is_private` would add loopback and link-local.
PRIVATE_RANGES = tuple(
    ipaddress.ip_network(text)
    for text in ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7")
)

Claimed = TypeVar("Claimed", bound=Hashable)


@dataclass(frozen=True, slots=True)
class Node:
    """A Node, reduced to what routing and admission need."""

    name: str
    addresses: tuple[IPAddress, ...] = ()  # InternalIP first
    hostnames: tuple[str, ...] = ()  # in lower case
    kubelet_port: int = DEFAULT_KUBELET_PORT
    control_plane: bool = False
    pod_ranges: tuple[IPNetwork, ...] = ()


@dataclass(frozen=True, slots=True)
class PodRange:
    """The pod range around an address, and the nodes that claim it."""

    network: IPNetwork
    owner: str | None  # None when no node claims the address, or more than one does
    claimants: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Bounds:
    """The operator's limits on what may be claimed: --pod-cidr, --node-cidr, --service-cidr."""

    pod_cidrs: tuple[IPNetwork, ...] = ()
    node_cidrs: tuple[IPNetwork, ...] = ()
    service_cidrs: tuple[IPNetwork, ...] = ()

    def allows_address(self, address: IPAddress) -> bool:
        if address.is_unspecified or address.is_multicast:
            return False
        return not self.node_cidrs or any(address in bound for bound in self.node_cidrs)

    def allows_pod_range(self, network: IPNetwork) -> bool:
        return _is_subnet(network, self.pod_cidrs or PRIVATE_RANGES)

    def allows_service_range(self, network: IPNetwork) -> bool:
        """Whether a Service range counts. No node can write one, so it need not be private."""
        return not self.service_cidrs or _is_subnet(network, self.service_cidrs)


class Topology:
    """An index of the Nodes, their addresses, and the pod and Service ranges."""

    def __init__(self, bounds: Bounds | None = None) -> None:
        self.bounds = bounds or Bounds()
        self.nodes: dict[str, Node] = {}
        self.control_planes: set[str] = set()
        # What the bounds kept out, by node, so that an operator can be told which flag is missing.
        self.ignored: dict[str, tuple[str, ...]] = {}
        self._claims: dict[str, Node] = {}
        self._cni_ranges: dict[str, tuple[IPNetwork, ...]] = {}
        self._addresses: _Claims[IPAddress] = _Claims()
        self._hostnames: _Claims[str] = _Claims()
        self._pods = _RangeClaims()
        self._services = _RangeClaims()
        self._subscribers: list[Callable[[str | None], None]] = []

    def claimants(self, address: IPAddress) -> Set[str]:
        """The nodes that list this address as their own."""
        return self._addresses.of(address)

    def named(self, host: str) -> Set[str]:
        """The nodes that go by this name. A Node's own name beats any claim to it."""
        host = host.lower().removesuffix(".")
        return {host} if host in self.nodes else self._hostnames.of(host)

    def pod_range(self, address: IPAddress) -> PodRange | None:
        """The pod range around an address, if any.

        Every covering range counts, so a node cannot take another's addresses by a narrower claim.
        """
        covering = list(self._pods.covering(address))
        if not covering:
            given = next((cidr for cidr in self.bounds.pod_cidrs if address in cidr), None)
            return None if given is None else PodRange(given, None)
        claimants = frozenset(name for _, names in covering for name in names)
        claimants = frozenset(n for n in claimants if self._allocates(n, address)) or claimants
        owned = len(claimants) == 1 and not self.is_service(address)
        return PodRange(covering[0][0], next(iter(claimants)) if owned else None, claimants)

    def is_service(self, address: IPAddress) -> bool:
        given = any(address in cidr for cidr in self.bounds.service_cidrs)
        return given or any(self._services.covering(address))

    def is_inside(self, address: IPAddress) -> bool:
        """Whether the address is a Node's or a pod's."""
        claimed = bool(self.claimants(address)) or any(self._pods.covering(address))
        return claimed or any(address in cidr for cidr in self.bounds.pod_cidrs)

    def addresses(self) -> list[IPAddress]:
        return self._addresses.claimed()

    def pod_ranges(self) -> list[IPNetwork]:
        return list(dict.fromkeys((*self.bounds.pod_cidrs, *self._pods.networks())))

    def service_ranges(self) -> list[IPNetwork]:
        return list(dict.fromkeys((*self.bounds.service_cidrs, *self._services.networks())))

    def subscribe(self, changed: Callable[[str | None], None]) -> None:
        """Call `changed` after each change, with the node's name, or None for a Service range."""
        self._subscribers.append(changed)

    def set_node(self, name: str, node: Node | None) -> None:
        """Add, replace or (with None) remove a Node."""
        _store(self._claims, name, node)
        self._reindex(name)

    def set_cni_ranges(self, name: str, ranges: tuple[IPNetwork, ...] | None) -> None:
        """Record the pod ranges that the CNI, rather than the Node object, gives a node."""
        _store(self._cni_ranges, name, ranges)
        self._reindex(name)

    def set_service_ranges(self, source: str, ranges: tuple[IPNetwork, ...] | None) -> None:
        """Record the ranges of one ServiceCIDR, or the addresses of one Service."""
        self._services.set(source, filter(self.bounds.allows_service_range, ranges or ()))
        self._announce(None)

    def _allocates(self, name: str, address: IPAddress) -> bool:
        """Whether this node can really hand the address to a pod.

        A CNI with ranges of its own ignores the Node's, and may give them to another node.
        """
        ranges = self._cni_ranges.get(name)
        return not ranges or any(address in network for network in ranges)

    def _reindex(self, name: str) -> None:
        claim = self._claims.get(name, Node(name))
        ranges = tuple(dict.fromkeys(claim.pod_ranges + self._cni_ranges.get(name, ())))
        node = replace(
            claim,
            addresses=tuple(filter(self.bounds.allows_address, claim.addresses)),
            pod_ranges=tuple(filter(self.bounds.allows_pod_range, ranges)),
        )
        kept = {*node.addresses, *node.pod_ranges}
        ignored = tuple(str(item) for item in (*claim.addresses, *ranges) if item not in kept)
        _store(self.ignored, name, ignored or None)
        _store(self.nodes, name, node if name in self._claims else None)
        self._addresses.set(name, node.addresses)
        self._hostnames.set(name, node.hostnames)
        self._pods.set(name, node.pod_ranges)
        if node.control_plane:
            self.control_planes.add(name)
        else:
            self.control_planes.discard(name)
        self._announce(name)

    def _announce(self, name: str | None) -> None:
        for changed in self._subscribers:
            changed(name)


class _Claims(Generic[Claimed]):
    """An index from each address or name to the nodes that claim it."""

    def __init__(self) -> None:
        self._claimants: dict[Claimed, set[str]] = {}
        self._held: dict[str, tuple[Claimed, ...]] = {}

    def of(self, thing: Claimed) -> Set[str]:
        return self._claimants.get(thing, frozenset())

    def claimed(self) -> list[Claimed]:
        return list(self._claimants)

    def set(self, claimant: str, things: Iterable[Claimed]) -> None:
        for thing in self._held.pop(claimant, ()):
            self._claimants[thing].remove(claimant)
            if not self._claimants[thing]:
                del self._claimants[thing]
        held = tuple(dict.fromkeys(things))
        for thing in held:
            self._claimants.setdefault(thing, set()).add(claimant)
        _store(self._held, claimant, held or None)


class _RangeClaims:
    """Claims to ranges, found by an address within them."""

    def __init__(self) -> None:
        self._claimants: NetworkMap[set[str]] = NetworkMap()
        self._held: dict[str, tuple[IPNetwork, ...]] = {}

    def covering(self, address: IPAddress) -> Iterator[tuple[IPNetwork, Set[str]]]:
        """The ranges around an address with their claimants, narrowest first."""
        return self._claimants.matches(address)

    def networks(self) -> list[IPNetwork]:
        return [network for network, _ in self._claimants.items()]

    def set(self, claimant: str, networks: Iterable[IPNetwork]) -> None:
        for network in self._held.pop(claimant, ()):
            names = self._claimants.get(network) or set()
            names.discard(claimant)
            if not names:
                self._claimants.discard(network)
        held = tuple(networks)
        for network in held:
            names = self._claimants[network] = self._claimants.get(network) or set()
            names.add(claimant)
        _store(self._held, claimant, held or None)


def _is_subnet(network: IPNetwork, bounds: Iterable[IPNetwork]) -> bool:
    first = network.network_address
    return any(first in bound and network.prefixlen >= bound.prefixlen for bound in bounds)


def _store(mapping: dict[str, Claimed], name: str, value: Claimed | None) -> None:
    if value is None:
        mapping.pop(name, None)
    else:
        mapping[name] = value
