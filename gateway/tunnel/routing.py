"""The routing table: which agent may carry a dial, as a function of what the cluster claims."""

from collections.abc import Mapping, Set
from dataclasses import dataclass

from gateway.tunnel import failures
from kubegate.cluster.topology import Node, Topology
from kubegate.link.dials import DialRoute
from kubegate.wire.address import HostPort, IPAddress


@dataclass(frozen=True, slots=True)
class DialPlan:
    """What a target is, and which agents may dial it."""

    route: DialRoute
    target: HostPort
    """What the agent is asked for. A node's name has become its address, if it has one."""
    node: str | None = None
    """The node that the target is on, where that is beyond dispute."""
    excluded: Set[str] = frozenset()
    """Nodes that must not carry the dial, because their claim to the target is in doubt."""

    @property
    def any_agent(self) -> bool:
        """Whether the cluster's network leads to the target from every node."""
        return self.route in (DialRoute.POD, DialRoute.SERVICE)


def plan_dial(target: HostPort, topology: Topology, sources: Mapping[str, IPAddress]) -> DialPlan:
    """Route a target, or raise DialError. `sources` has where each node's link comes from."""
    address = target.ip
    if address is None:
        return _by_name(target, topology)
    claimants = topology.claimants(address)
    proven = [name for name in claimants if sources.get(name) == address]
    if len(proven) == 1:
        return _to_node(target, topology.nodes[proven[0]])
    if plan := _by_range(target, address, topology):
        return plan
    if len(claimants) > 1:
        raise failures.disputed_address(target, claimants)
    if not claimants:
        raise failures.outside(target)
    return _to_node(target, topology.nodes[next(iter(claimants))])


def plan_by_links(target: HostPort, sources: Mapping[str, IPAddress]) -> DialPlan:
    """Route by what links alone prove, for a tunnel that cannot list the Nodes yet."""
    address = target.ip
    if address is None:
        names = [target.host] if target.host in sources else []
    else:
        names = [name for name, source in sources.items() if source == address]
    if len(names) != 1:
        raise failures.cluster_not_listed(target)
    return _to_node(target, Node(names[0]))


def _by_name(target: HostPort, topology: Topology) -> DialPlan:
    claimants = topology.named(target.host)
    if len(claimants) > 1:
        raise failures.disputed_name(target, claimants)
    if not claimants:
        raise failures.unknown_name(target)
    node = topology.nodes[next(iter(claimants))]
    if node.addresses:
        target = HostPort(str(node.addresses[0]), target.port)
    return _to_node(target, node)


def _to_node(target: HostPort, node: Node) -> DialPlan:
    route = DialRoute.KUBELET if target.port == node.kubelet_port else DialRoute.NODE
    return DialPlan(route, target, node.name)


def _by_range(target: HostPort, address: IPAddress, topology: Topology) -> DialPlan | None:
    claimants = frozenset(topology.claimants(address))
    if topology.is_service(address):
        return DialPlan(DialRoute.SERVICE, target, excluded=claimants)
    pods = topology.pod_range(address)
    if pods is None:
        return None
    # One node may have put a range around another's kubelet, or the other may have claimed a
    # pod's address. Nothing tells which, so a third carries the dial and the network decides.
    maybe_a_kubelet = any(topology.nodes[name].kubelet_port == target.port for name in claimants)
    if pods.owner not in topology.nodes or maybe_a_kubelet:
        return DialPlan(DialRoute.POD, target, excluded=claimants | pods.claimants)
    return DialPlan(DialRoute.POD, target, pods.owner, claimants - {pods.owner})
