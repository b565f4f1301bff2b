"""A real Kubernetes cluster in namespaces on one machine. It needs root and `tests/lab/setup`.

    with deploy(control_planes=3, workers=2) as lab:
        lab.cluster.run_pod("web", "w1")
        lab.cluster.blackhole("lb")
        assert lab.cluster.kubectl("logs", "web", on="cp1").stdout == "hello from web\\n"

`Network` is hosts and faults, `Cluster` puts Kubernetes on them, and `deploy` adds KubeGate.
"""

from tests.lab.cluster import Cluster
from tests.lab.deployment import Daemon, Deployment, deploy
from tests.lab.hosts import Host, LabError, wait_for
from tests.lab.network import Network

__all__ = ["Cluster", "Daemon", "Deployment", "Host", "LabError", "Network", "deploy", "wait_for"]
