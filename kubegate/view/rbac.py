"""The ClusterRole that lets a person or a Prometheus read the view, and nothing of the kubelets."""

from collections.abc import Iterable

from kubegate.cluster.objects import Object
from kubegate.view.snapshot import VIEW_PORT

ROLE = "kubegate:view"


def cluster_role(nodes: Iterable[str]) -> Object:
    """The role for a cluster with these Nodes as its control planes.

    RBAC takes the port for a part of the name, so the right ends at VIEW_PORT.
    """
    names = [f"{node}:{VIEW_PORT}" for node in nodes]
    return {
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRole",
        "metadata": {"name": ROLE},
        "rules": [
            {
                "apiGroups": [""],
                "resources": ["nodes/proxy"],
                "resourceNames": names,
                "verbs": ["get"],
            },
            {"apiGroups": [""], "resources": ["nodes"], "verbs": ["list", "watch"]},
            {
                "apiGroups": [""],
                "resources": ["endpoints"],
                "resourceNames": ["kubernetes"],
                "verbs": ["get"],
            },
        ],
    }
