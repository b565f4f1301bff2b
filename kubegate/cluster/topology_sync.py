"""Keeps a Topology in step with the cluster, and on disk for a start without an API server."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kubegate.cluster import objects
from kubegate.cluster.api import Api
from kubegate.cluster.informer import Informer
from kubegate.cluster.objects import Object
from kubegate.cluster.topology import DEFAULT_KUBELET_PORT, Node, Topology
from kubegate.runtime.problem import Problem
from kubegate.runtime.state import StateFile
from kubegate.runtime.tasks import Tasks
from kubegate.wire.address import IPNetwork

NODES_PATH = "/api/v1/nodes"
CILIUM_NODES_PATH = "/apis/cilium.io/v2/ciliumnodes"
SERVICE_CIDRS_PATH = "/apis/networking.k8s.io/v1/servicecidrs"
SERVICES_PATH = "/api/v1/services"
CONTROL_PLANE_LABELS = ("node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master")

STATE_VERSION = 1
SAVE_INTERVAL_SECONDS = 1.0
# Of addresses, and of ranges. The largest EC2 instances hold 750 addresses.
MAX_CLAIMS_PER_NODE = 1024

Ranges = tuple[IPNetwork, ...]


def project_node(obj: Object) -> Node:
    """The fields of a Node object that KubeGate uses."""
    listed = objects.items(obj, "status", "addresses")[:MAX_CLAIMS_PER_NODE]

    def of_type(*types: str) -> list[str]:
        return [objects.text(a, "address") for t in types for a in listed if _type(a) == t]

    names = of_type("Hostname", "InternalDNS", "ExternalDNS")
    labels = objects.field(obj, "metadata", "labels")
    kubelet = objects.field(obj, "status", "daemonEndpoints", "kubeletEndpoint")
    ranges = objects.items(obj, "spec", "podCIDRs") or [objects.text(obj, "spec", "podCIDR")]
    return Node(
        name=objects.text(obj, "metadata", "name"),
        addresses=objects.addresses(of_type("InternalIP", "ExternalIP") + names),
        hostnames=tuple(
            dict.fromkeys(name.lower().removesuffix(".") for name in names if 0 < len(name) < 255)
        ),
        kubelet_port=objects.port(kubelet, "Port") or DEFAULT_KUBELET_PORT,
        control_plane=any(objects.field(labels, key) is not None for key in CONTROL_PLANE_LABELS),
        pod_ranges=objects.networks(ranges[:MAX_CLAIMS_PER_NODE]),
    )


def project_cilium_node(obj: Object) -> Ranges | None:
    """The pod ranges that Cilium has given a node."""
    ipam = objects.field(obj, "spec", "ipam")
    pools = objects.items(ipam, "pools", "allocated")
    ranges = objects.items(ipam, "podCIDRs") + [c for p in pools for c in objects.items(p, "cidrs")]
    return objects.networks(ranges[:MAX_CLAIMS_PER_NODE]) or None


def project_service_cidr(obj: Object) -> Ranges | None:
    return objects.networks(objects.items(obj, "spec", "cidrs")) or None


def project_service(obj: Object) -> Ranges | None:
    """A Service's cluster IPs. External ones are left out: its creator may name any address."""
    listed = objects.items(obj, "spec", "clusterIPs") or [objects.text(obj, "spec", "clusterIP")]
    return objects.networks(listed) or None


def _type(address: object) -> str:
    return objects.text(address, "type")


@dataclass(frozen=True)
class Snapshot:
    """The content of the state file. Claims are saved unfiltered, so that new bounds apply."""

    nodes: dict[str, Node]
    ranges: dict[str, dict[str, Ranges]]  # by resource, then by object

    def to_json(self) -> dict[str, Any]:
        nodes = [
            {
                "name": node.name,
                "addresses": [str(address) for address in node.addresses],
                "hostnames": node.hostnames,
                "kubelet_port": node.kubelet_port,
                "control_plane": node.control_plane,
                "pod_ranges": [str(network) for network in node.pod_ranges],
            }
            for node in self.nodes.values()
        ]
        ranges = {
            resource: {key: [str(network) for network in value] for key, value in held.items()}
            for resource, held in self.ranges.items()
        }
        return {"nodes": nodes, "ranges": ranges}

    @classmethod
    def parse(cls, saved: dict[str, Any]) -> "Snapshot":
        """Read what `to_json` wrote, or raise ValueError."""
        listed, ranges = saved.get("nodes"), saved.get("ranges")
        if not isinstance(listed, list) or not isinstance(ranges, dict):
            raise ValueError("it lacks nodes or ranges")
        nodes = (
            Node(
                name=objects.text(entry, "name"),
                addresses=objects.addresses(objects.items(entry, "addresses")),
                hostnames=tuple(map(objects.text, objects.items(entry, "hostnames"))),
                kubelet_port=objects.port(entry, "kubelet_port") or DEFAULT_KUBELET_PORT,
                control_plane=objects.field(entry, "control_plane") is True,
                pod_ranges=objects.networks(objects.items(entry, "pod_ranges")),
            )
            for entry in listed
        )
        return cls(
            {node.name: node for node in nodes if node.name},
            {
                resource: {key: objects.networks(objects.items(held, key)) for key in held}
                for resource, held in ranges.items()
                if isinstance(held, dict)
            },
        )


class TopologySync:
    """Feeds a Topology from informers, and saves it in a state file.

    With `services=False` it follows Nodes and pod ranges only, which is all that a gate needs.
    """

    def __init__(
        self, api: Api, topology: Topology, state_path: Path | None, services: bool = True
    ) -> None:
        self._topology = topology
        self._state = StateFile(state_path, STATE_VERSION) if state_path else None
        self._restored = False
        self._unsaved = False
        self._nodes = Informer(
            api, NODES_PATH, project_node, self._on_change_call(topology.set_node)
        )
        to_pods = self._on_change_call(topology.set_cni_ranges)
        self._ranges = {
            "ciliumnodes": Informer(api, CILIUM_NODES_PATH, project_cilium_node, to_pods)
        }
        if services:
            to_services = self._on_change_call(topology.set_service_ranges)
            self._ranges |= {
                "servicecidrs": Informer(
                    api, SERVICE_CIDRS_PATH, project_service_cidr, to_services
                ),
                "services": Informer(api, SERVICES_PATH, project_service, to_services),
            }

    @property
    def synced(self) -> bool:
        """Whether the API server has listed the Nodes since this process started."""
        return self._nodes.synced

    @property
    def refused(self) -> bool:
        """Whether the API server answers, but will not list the Nodes for us."""
        return self._nodes.refused

    @property
    def forbidden(self) -> bool:
        """Whether it refuses although it knows who we are."""
        return self._nodes.forbidden

    @property
    def complete(self) -> bool:
        """Whether the Nodes are listed, and each kind of range is listed or is refused to us."""
        cidrs = self._ranges.get("servicecidrs")
        needed = (
            m for kind, m in self._ranges.items() if kind != "services" or (cidrs and cidrs.absent)
        )
        return self.synced and all(informer.synced or informer.refused for informer in needed)

    @property
    def known(self) -> bool:
        """Whether the Nodes are known, from the API server or from disk."""
        return self.synced or self._restored

    def warnings(self) -> list[str]:
        """Sentences for the status page."""
        cure = "Check that the API server is up, and that --kubeconfig may list and watch them."
        found: list[str] = [
            Problem(f"cannot follow {resource}: {informer.problem}", cure)
            for resource, informer in {"nodes": self._nodes, **self._ranges}.items()
            if informer.problem and (informer is self._nodes or not self._nodes.problem)
        ]
        if self._state and self._state.problem:
            found.append(self._state.problem)
        if ignored := self._topology.ignored:
            name = next(iter(ignored))
            text = (
                f"{len(ignored)} nodes claim addresses or ranges that do not count, such as "
                f"{ignored[name][0]} on {name}; see --pod-cidr and --node-cidr"
            )
            found.append(Problem(text, "Add the range to that option, or correct the Node."))
        return found

    def start(self, tasks: Tasks) -> None:
        """Load the saved copy before returning, then follow the cluster."""
        if self._state:
            self._restore(self._state.load(Snapshot.parse))
            tasks.every("save topology", SAVE_INTERVAL_SECONDS, self.save)
        tasks.spawn("watch nodes", self._nodes.run)
        tasks.spawn("watch ciliumnodes", self._ranges["ciliumnodes"].run)
        if "services" in self._ranges:
            tasks.spawn("watch service ranges", self._follow_service_ranges)

    def save(self) -> None:
        """Save the topology if it has changed. In a daemon this does not wait for the disk."""
        if self._state and (self._unsaved or self._state.problem) and self.known:
            ranges = {resource: informer.items for resource, informer in self._ranges.items()}
            self._unsaved = False
            self._state.save_soon(Snapshot(self._nodes.items, ranges).to_json())

    def _restore(self, saved: Snapshot | None) -> None:
        if saved is None:
            return
        self._nodes.replace(saved.nodes)
        for resource, informer in self._ranges.items():
            informer.replace(saved.ranges.get(resource, {}))
        self._restored, self._unsaved = True, False

    def _follow_service_ranges(self) -> None:
        """ServiceCIDRs where the cluster has them (from 1.33), else the Services themselves."""
        cidrs, services = self._ranges["servicecidrs"], self._ranges["services"]
        while True:
            cidrs.follow()
            if cidrs.absent:
                cidrs.problem = None  # A starting API server's 403 would stand for the whole watch.
                services.follow()
            elif cidrs.synced:
                services.replace({})
                services.problem = None

    def _on_change_call(
        self, setter: Callable[[str, Any], None]
    ) -> Callable[[str, Any, Any], None]:
        def changed(key: str, _old: object, new: object) -> None:
            self._unsaved = True
            setter(key, new)

        return changed
