"""The programs that `tests/lab/setup` installs, and whether this machine can run them."""

import os
import subprocess
import sys
from pathlib import Path

from tests.lab.hosts import CONTROLLERS, UNIFIED, own_cgroups

_USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
CACHE = Path(os.environ.get("KUBE_LAB_CACHE") or _USER_CACHE / "kube-lab").absolute()
DEFAULT_VERSION = "1.34.3"
VERSION = os.environ.get("KUBE_LAB_KUBERNETES") or DEFAULT_VERSION
MINOR = int(VERSION.split(".")[1])
# The programs of the lab's Kubernetes, and of the one to which it can be upgraded.
RELEASES = {VERSION: CACHE / f"kubernetes-{VERSION}/bin"}
RELEASES[DEFAULT_VERSION] = CACHE / "kubernetes/bin"
KUBERNETES = RELEASES[VERSION]
HELM = CACHE / "helm/bin/helm"
BUSYBOX = CACHE / "debian/bin/busybox"
PROMETHEUS = CACHE / "monitoring/usr/bin/prometheus"
PROMETHEUS_WITH_DISCOVERY = CACHE / "prometheus/bin/prometheus"
PROMTOOL = CACHE / "monitoring/usr/bin/promtool"
KEEPALIVED = CACHE / "vrrp/usr/sbin/keepalived"
ETCD = CACHE / "debian/usr/bin/etcd"
CNI_PLUGINS = CACHE / "debian/usr/lib/cni"


def environment() -> dict[str, str]:
    """What programs on a lab host run with: our `kubegate`, the lab's tools and no web proxy."""
    ours = Path(sys.executable).parent
    folders = [ours, KUBERNETES, CACHE / "debian/usr/bin", CACHE / "debian/usr/sbin"]
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.lower().endswith("_proxy") and not name.startswith(("KUBEGATE_", "KUBECONFIG"))
    }
    path = ":".join([*map(str, folders), os.environ["PATH"], "/usr/sbin", "/sbin"])
    return inherited | {"PATH": path}


def obstacle() -> str | None:
    """Why the lab cannot run here, if it cannot."""
    if sys.platform != "linux":
        return "it is made of Linux namespaces"
    if os.geteuid() != 0:
        return "it needs root"
    if not (BUSYBOX.exists() and (KUBERNETES / "kubelet").exists()):
        return f"its programs are not in {CACHE}: run tests/lab/setup"
    if not (own_cgroups().keys() >= set(CONTROLLERS) and UNIFIED.is_dir()):
        return (
            "its nodes need hybrid cgroups: a v1 hierarchy for each controller, and a unified one"
        )
    trial = ["unshare", "--net", "--mount", "--pid", "--fork", "true"]
    result = subprocess.run(trial, capture_output=True, text=True)
    if result.returncode:
        return f"namespaces cannot be made: {result.stderr.strip()}"
    return None
