"""What makes a host a node: containerd, a pod network and the kubelet's settings."""

import json
from pathlib import Path

from tests.lab import tools
from tests.lab.hosts import Host
from tests.lab.image import IMAGE, PROGRAMS

CRI_SOCKET = "/run/containerd/containerd.sock"
KUBELET_CONF = "/etc/kubernetes/kubelet.conf"
KUBELET_PEM = "/var/lib/kubelet/pki/kubelet-client-current.pem"
WEB_SERVER = "echo hello from $POD | tee /tmp/index.html; exec httpd -f -p 8080 -h /tmp"

KUBELET_SETTINGS = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": f"unix://{CRI_SOCKET}",
    "cgroupDriver": "cgroupfs",
    **({"failCgroupV1": False} if tools.MINOR > 30 else {}),
    "failSwapOn": False,
    "oomScoreAdj": 0,
    "resolvConf": "",
    "volumePluginDir": "/var/lib/kubelet/volume-plugins",
    "evictionHard": {"memory.available": "1Mi"},
    "imageGCHighThresholdPercent": 100,  # An image could never be pulled again.
}

_CONTAINERD = f"""\
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{IMAGE}"
# Without CAP_SYS_RESOURCE, runc cannot give a sandbox its usual negative OOM score.
restrict_oom_score_adj = true
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "{tools.CNI_PLUGINS}"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "/etc/containerd/base.json"
"""


def start_container_runtime(host: Host, pod_cidr: str, *images: Path) -> None:
    ipam = {"type": "host-local", "subnet": pod_cidr, "routes": [{"dst": "0.0.0.0/0"}]}
    bridge = {"type": "bridge", "bridge": "cni0", "isGateway": True, "hairpinMode": True}
    network = {"cniVersion": "1.0.0", "name": "lab", "plugins": [{**bridge, "ipam": ipam}]}
    host.write("/etc/cni/net.d/10-lab.conflist", json.dumps(network))
    host.write("/etc/containerd/base.json", json.dumps(_base_spec(host)))
    host.spawn(["containerd", "--config", host.write("/etc/containerd/config.toml", _CONTAINERD)])
    host.await_daemon("containerd", host.path(CRI_SOCKET).exists)
    for image in images:
        import_image(host, image)


def import_image(host: Host, archive: Path) -> None:
    host.run(["ctr", "--namespace=k8s.io", "images", "import", archive], timeout=120)


def _base_spec(host: Host) -> dict:
    """Every container finds Kubernetes' programs mounted, which keeps them out of the images."""
    spec = json.loads(host.run(["ctr", "oci", "spec"]).stdout)
    del spec["process"]["rlimits"]
    for version, folder in tools.RELEASES.items():
        mount = {"type": "bind", "source": str(folder), "options": ["rbind", "ro"]}
        spec["mounts"].append(mount | {"destination": f"{PROGRAMS}/{version}"})
    return spec


def pod_manifest(name: str, node: str | None, script: str, **spec: object) -> dict:
    """A pod labelled app=NAME that runs a shell script. `ports` become its container's."""
    container = {
        "name": "main",
        "image": IMAGE,
        "imagePullPolicy": "Never",
        "command": ["sh", "-c", script],
        "env": [{"name": "POD", "value": name}],
        "ports": [{"containerPort": port} for port in spec.pop("ports", ())],
    }
    spec |= {"nodeName": node, "terminationGracePeriodSeconds": 1, "containers": [container]}
    metadata = {"name": name, "labels": {"app": name}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
