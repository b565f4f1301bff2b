"""Kubernetes objects with just the fields that KubeGate reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from demo.store import Object

CONTROL_PLANE_LABEL = "node-role.kubernetes.io/control-plane"


def node(
    name: str,
    *addresses: str,
    pod_cidrs: Sequence[str] = (),
    kubelet_port: int = 10250,
    control_plane: bool = False,
) -> Object:
    listed = [{"type": "InternalIP", "address": address} for address in addresses]
    status = {
        "addresses": [*listed, {"type": "Hostname", "address": name}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet_port}},
        "conditions": [{"type": "Ready", "status": "True"}],
    }
    item = _object("v1", "Node", name, spec={"podCIDRs": list(pod_cidrs)}, status=status)
    item["metadata"]["labels"] = {CONTROL_PLANE_LABEL: ""} if control_plane else {}
    return item


def pod(
    name: str,
    node_name: str,
    *,
    address: str = "",
    ports: Sequence[int] = (),
    host_network: bool = False,
    namespace: str = "default",
) -> Object:
    declared = [
        {"containerPort": port, "protocol": "TCP", **({"hostPort": port} if host_network else {})}
        for port in ports
    ]
    spec = {
        "nodeName": node_name,
        "hostNetwork": host_network,
        "containers": [{"name": "main", "ports": declared}],
    }
    status: Object = {"phase": "Running"}
    if address:
        status |= {"podIP": address, "podIPs": [{"ip": address}]}
    return _object("v1", "Pod", name, namespace, spec=spec, status=status)


def endpoints(addresses: Sequence[str], port: int) -> Object:
    """The Endpoints default/kubernetes. An empty list has no subsets, as in the real one."""
    item = _object("v1", "Endpoints", "kubernetes", "default")
    if addresses:
        ports = [{"name": "https", "port": port, "protocol": "TCP"}]
        item["subsets"] = [{"addresses": [{"ip": ip} for ip in addresses], "ports": ports}]
    return item


def service(name: str, *cluster_ips: str, namespace: str = "default") -> Object:
    spec = {"clusterIP": cluster_ips[0], "clusterIPs": list(cluster_ips)}
    return _object("v1", "Service", name, namespace, spec=spec)


def service_cidr(name: str, *cidrs: str) -> Object:
    return _object("networking.k8s.io/v1", "ServiceCIDR", name, spec={"cidrs": list(cidrs)})


def cilium_node(name: str, *pod_cidrs: str) -> Object:
    """Served only after `store.served.add("ciliumnodes")`."""
    spec = {"ipam": {"podCIDRs": list(pod_cidrs)}}
    return _object("cilium.io/v2", "CiliumNode", name, spec=spec)


def config_map(name: str, data: Mapping[str, str], namespace: str = "kube-system") -> Object:
    return _object("v1", "ConfigMap", name, namespace, data=dict(data))


def _object(version: str, kind: str, name: str, namespace: str = "", **fields: Any) -> Object:
    metadata = {"name": name, "creationTimestamp": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"}
    if namespace:
        metadata["namespace"] = namespace
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}
