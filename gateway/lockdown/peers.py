"""Reads the cluster's machines and pod ranges from the API server, once or continuously."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from http import HTTPStatus
from typing import Any

from gateway.lockdown.plan import Peers
from gateway.tickets import configmap
from gateway.tickets.policy import Admission, Policy
from gateway.tickets.store import PolicyStore
from kubegate.cluster import objects
from kubegate.cluster.api import Api, ApiError
from kubegate.cluster.informer import Informer
from kubegate.cluster.members import members_of_endpoints
from kubegate.cluster.objects import Object
from kubegate.cluster.topology import Bounds, Node
from kubegate.cluster.topology_sync import (
    CILIUM_NODES_PATH,
    NODES_PATH,
    project_cilium_node,
    project_node,
)
from kubegate.runtime import log
from kubegate.runtime.documents import parse_document
from kubegate.runtime.errors import SettingError
from kubegate.runtime.tasks import Tasks
from kubegate.wire.address import IPAddress, IPNetwork

STATE_VERSION = 1

# A kubelet may not watch what it needs, so it polls. From 5,000 nodes this is 333 reads a second.
POLL_SECONDS = 30

# How long a control plane keeps its access after it has left the Endpoints. An API server leaves
# them whenever it restarts, and needs etcd to come back.
LINGER_SECONDS = 3600

_ENDPOINTS = "/api/v1/namespaces/default/endpoints"
_KUBEADM_CONFIG = "/api/v1/namespaces/kube-system/configmaps/kubeadm-config"


def read_cluster(api: Api, bounds: Bounds) -> Peers:
    """Read the whole cluster, with a credential that may list Nodes."""
    try:
        cni_ranges = [project_cilium_node(obj) or () for obj in api.list(CILIUM_NODES_PATH)]
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        cni_ranges = []
    nodes = map(project_node, api.list(NODES_PATH))
    return gather(bounds, nodes, _read_advertised(api), cni_ranges, configmap.read(api).admitted)


def read_as_node(api: Api, bounds: Bounds, name: str) -> Peers:
    """Read what a kubelet may: its own Node, and where the API servers are."""
    node = project_node(api.get_object(f"{NODES_PATH}/{name}"))
    return gather(bounds, [node], _read_advertised(api), [], {})


def with_pod_subnet(api: Api, bounds: Bounds) -> Bounds:
    """Fill in a missing --pod-cidr with kubeadm's `podSubnet`, which every kubelet may read."""
    if bounds.pod_cidrs:
        return bounds
    try:
        text = objects.text(api.get_object(_KUBEADM_CONFIG), "data", "ClusterConfiguration")
        subnets = objects.text(parse_document(text.encode(), "it"), "networking", "podSubnet")
    except SettingError:
        return bounds
    except ApiError as error:
        if error.status not in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
            raise
        return bounds
    return replace(bounds, pod_cidrs=objects.networks(map(str.strip, subnets.split(","))))


def gather(
    bounds: Bounds,
    nodes: Iterable[Node],
    advertised: Iterable[IPAddress],
    cni_ranges: Iterable[Iterable[IPNetwork]],
    admitted: Mapping[IPAddress, Admission],
) -> Peers:
    """Combine what was read. Nodes write their own addresses and ranges, so `bounds` limit them."""
    control_planes, addresses = set(advertised), set()
    ranges = {network for held in cni_ranges for network in held}
    for node in nodes:
        own = set(filter(bounds.allows_address, node.addresses))
        addresses |= own
        control_planes |= own if node.control_plane else set()
        ranges.update(node.pod_ranges)
    pod_ranges = {*bounds.pod_cidrs, *filter(bounds.allows_pod_range, ranges)}
    return Peers(frozenset(control_planes), frozenset(addresses), frozenset(pod_ranges), admitted)


def with_lingering(previous: Peers, current: Peers, now: float) -> Peers:
    """`current`, with each control plane that has left since `previous` admitted for an hour."""
    gone = dict.fromkeys(previous.control_planes, Admission(now + LINGER_SECONDS, True))
    admitted = {
        address: admission
        for address, admission in {**previous.admitted, **gone}.items()
        if address not in current.control_planes and admission.until > now
    }
    return replace(current, admitted=admitted)


class ClusterView:
    """Watches the whole cluster. `peers` gives the saved ones until everything has been listed."""

    def __init__(self, api: Api, bounds: Bounds, peers: Peers | None) -> None:
        self._api, self._bounds, self._peers = api, bounds, peers
        self._stale = True
        self._last_advertised = Peers(peers.control_planes if peers else frozenset())
        self._store = PolicyStore([], None, self._changed)
        self._nodes = Informer(api, NODES_PATH, project_node, self._changed)
        self._cni = Informer(api, CILIUM_NODES_PATH, project_cilium_node, self._changed)
        only_ours = {"fieldSelector": "metadata.name=kubernetes"}
        self._endpoints = Informer(api, _ENDPOINTS, _advertised, self._changed, only_ours)
        self._informers: list[Informer[Any]] = [self._nodes, self._cni, self._endpoints]

    def start(self, tasks: Tasks) -> None:
        self._store.start(tasks, self._api)
        for informer in self._informers:
            tasks.spawn(f"watch {informer.path}", informer.run)

    def peers(self) -> Peers | None:
        listed = self._store.synced and all(informer.synced for informer in self._informers)
        # Every cluster has Nodes and Endpoints, so a 404 for either says nothing about them.
        if self._stale and listed and not (self._nodes.absent or self._endpoints.absent):
            self._stale = False
            self._peers = self._gather()
        return self._peers

    def _gather(self) -> Peers:
        # An advertised address that no Node lists must keep etcd while its API server restarts.
        advertised = frozenset(ip for listed in self._endpoints.items.values() for ip in listed)
        nodes, cni_ranges = self._nodes.items.values(), self._cni.items.values()
        current = gather(self._bounds, nodes, advertised, cni_ranges, {})
        lingering = with_lingering(self._last_advertised, current, time.time()).admitted
        self._last_advertised = Peers(advertised, admitted=lingering)
        return replace(current, admitted={**lingering, **self._store.policy.admitted})

    def _changed(self, *_: object) -> None:
        self._stale = True


class NodeView:
    """Polls what a kubelet may read. A failed poll changes nothing."""

    def __init__(self, api: Api, bounds: Bounds, peers: Peers | None, name: str) -> None:
        self._api, self._bounds, self._peers, self._name = api, bounds, peers, name
        self._failing = False
        self._pod_subnet_read = False

    def start(self, tasks: Tasks) -> None:
        tasks.every("read own node", POLL_SECONDS, self._poll)

    def peers(self) -> Peers | None:
        return self._peers

    def _poll(self) -> None:
        try:
            if not self._pod_subnet_read:
                self._bounds, self._pod_subnet_read = with_pod_subnet(self._api, self._bounds), True
            current = read_as_node(self._api, self._bounds, self._name)
        except ApiError as error:
            if not self._failing:
                log.warning("cannot follow the cluster", error=error)
            self._failing = True
        else:
            self._failing = False
            self._peers = with_lingering(self._peers or current, current, time.time())


def to_state(peers: Peers) -> dict[str, object]:
    """The content of the state file."""
    return {
        "control_planes": sorted(map(str, peers.control_planes)),
        "nodes": sorted(map(str, peers.nodes)),
        "pod_ranges": sorted(map(str, peers.pod_ranges)),
        "policy": Policy(admitted=peers.admitted).to_document(),
    }


def from_state(saved: dict[str, Any]) -> Peers:
    """Read what `to_state` wrote, or raise ValueError."""
    control_planes = objects.addresses(objects.items(saved, "control_planes"))
    nodes = objects.addresses(objects.items(saved, "nodes"))
    if not (control_planes or nodes):
        raise ValueError("it lists no machine")  # Applying it would cut this host off.
    pod_ranges = objects.networks(objects.items(saved, "pod_ranges"))
    admitted = Policy.from_document(saved.get("policy")).admitted
    return Peers(frozenset(control_planes), frozenset(nodes), frozenset(pod_ranges), admitted)


def _read_advertised(api: Api) -> tuple[IPAddress, ...]:
    return _advertised(api.get_object(f"{_ENDPOINTS}/kubernetes"))


def _advertised(endpoints: Object) -> tuple[IPAddress, ...]:
    return objects.addresses(member.address.host for member in members_of_endpoints(endpoints))
