"""Checks that the lockdown table on this host lets the rest of the cluster reach the kubelet."""

from collections.abc import Collection, Iterator
from ipaddress import ip_network

from cli.doctor.host import LocalHost
from cli.doctor.results import Result, note, ok, problem, skipped
from gateway.lockdown import nft, peers, ruleset
from gateway.lockdown.plan import Peers
from kubegate.cluster import identity
from kubegate.cluster.topology import PRIVATE_RANGES, Bounds, Node
from kubegate.cluster.topology_sync import NODES_PATH, project_node
from kubegate.runtime.text import short_list
from kubegate.wire.address import IPNetwork, NetworkMap

_RESTART = "and restart `kubegate lockdown watch`"
_NAME_THE_NODES = f"give lockdown the nodes' range as `node-range`, {_RESTART}"
_NAME_THE_PODS = f"give lockdown the pod network as `pod-cidr`, {_RESTART}"


def check(host: LocalHost) -> Iterator[Result]:
    """Compare the table that the kernel holds with what this credential can read of the cluster."""
    try:
        if not nft.is_installed() or not nft.exists():
            return
        allowed = ruleset.merged(nft.kubelet_sources())
    except nft.FirewallError as error:
        yield skipped(str(error))
        return
    if name := identity.node_name(host.credentials.certificate()):
        known = peers.read_as_node(host.api, peers.with_pod_subnet(host.api, Bounds()), name)
        yield _other_workers(known, allowed)
    else:
        nodes = [project_node(node) for node in host.api.list(NODES_PATH)]
        known = peers.gather(Bounds(), nodes, [], [], {})
        yield _check_nodes_reach_kubelet(nodes, allowed)
    if shut_out := _outside(known.pod_ranges, allowed):
        yield problem(
            f"the pods in {short_list(shut_out)} cannot reach this kubelet, as metrics-server must",
            _NAME_THE_PODS,
        )


def _check_nodes_reach_kubelet(nodes: Collection[Node], allowed: Collection[IPNetwork]) -> Result:
    # A node sends from its first address of each IP version. A later one may be a cloud's NAT.
    first = ({ip.version: ip for ip in reversed(node.addresses)} for node in nodes)
    addresses = [ip_network(ip) for by_version in first for ip in by_version.values()]
    if shut_out := _outside(addresses, allowed):
        return problem(
            f"the nodes at {short_list(shut_out)} cannot reach this kubelet",
            "keep `kubegate lockdown watch` running, with a `node-cidr` that covers them if any; "
            f"on a worker, {_NAME_THE_NODES}",
        )
    return ok(f"all {len(nodes)} Nodes may reach this kubelet")


def _other_workers(known: Peers, allowed: Collection[IPNetwork]) -> Result:
    """The other workers cannot be listed, so look for any allowed range that could hold them."""
    listed = [*known.nodes, *known.control_planes, *known.pod_ranges]
    beyond = _outside(allowed, ruleset.merged(listed))
    guessed = not _outside(PRIVATE_RANGES, allowed)
    if guessed and any(address in net for address in known.nodes for net in PRIVATE_RANGES):
        return note("every private address may reach this kubelet", _NAME_THE_NODES)
    if named := _outside(beyond, PRIVATE_RANGES) if guessed else beyond:
        return ok(f"other workers may reach this kubelet from {short_list(named)}")
    return problem("no other worker can reach this kubelet", _NAME_THE_NODES)


def _outside(networks: Collection[IPNetwork], allowed: Collection[IPNetwork]) -> list[IPNetwork]:
    """The networks that no allowed one covers."""
    covering: NetworkMap[bool] = NetworkMap()
    for network in allowed:
        covering[network] = True
    return [
        network
        for network in sorted(networks, key=str)
        if all(
            found.prefixlen > network.prefixlen
            for found, _ in covering.matches(network.network_address)
        )
    ]
