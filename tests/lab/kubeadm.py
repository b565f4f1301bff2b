"""A cluster that real kubeadm makes, on hosts that run real systemd.

Hosts: client, lb, etcd (unless it is stacked), and the nodes. The control plane runs as static
pods and the kubelet as a unit. There is no DNS and no kube-proxy.
"""

import json
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from tests.lab import control_plane, node, tools
from tests.lab.balancer import PORT, start_balancer
from tests.lab.control_plane import ADMIN_CONF, SERVICE_CIDR
from tests.lab.hosts import Host, wait_for
from tests.lab.image import build_image, build_kubernetes_image
from tests.lab.network import Network

# The preflight checks of what the lab lacks.
IGNORED = [
    "SystemVerification",
    "Swap",
    "NumCPU",
    "ExternalEtcdVersion",
    "CoreDNSUnsupportedPlugins",
    "CoreDNSMigration",
    "FileContent--proc-sys-net-bridge-bridge-nf-call-iptables",
    *(["CRI"] if tools.MINOR == 30 else []),  # It would ask crictl.
]
API = "v1beta3" if tools.MINOR == 30 else "v1beta4"
_API_VERSION = {"apiVersion": f"kubeadm.k8s.io/{API}"}
_KUBEADM_SECONDS = 400
_SHARED_BY_CONTROL_PLANES = [
    "ca.crt",
    "ca.key",
    "front-proxy-ca.crt",
    "front-proxy-ca.key",
    "sa.key",
    "sa.pub",
]

PATCHES = "/etc/kubernetes/patches"
# Debian's etcd is older than the health paths that kubeadm probes.
_ETCD_TAG = "3.4.23-0"
_ETCD_PROBES = {
    f"{kind}Probe": {"httpGet": {"path": "/health"}}
    for kind in ("startup", "liveness", "readiness")
}
_ETCD_PATCH = {"spec": {"containers": [{"name": "etcd", **_ETCD_PROBES}]}}
# Without this flag, open watches hold up each restart of an API server for half a minute.
BRISK = {"name": "shutdown-watch-termination-grace-period", "value": "1s"}

# Without cgroups for the classes, 1.30 wants this list empty. kubeadm drops an empty one.
_OLD_KUBELET_FLAGS = "--enforce-node-allocatable=" if tools.MINOR < 33 else ""
_KUBELET_UNIT = f"""\
[Unit]
ConditionPathExists=/var/lib/kubelet/config.yaml
StartLimitIntervalSec=0
[Service]
Environment=PATH={tools.environment()["PATH"]}
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
ExecStart={tools.KUBERNETES}/kubelet --config=/var/lib/kubelet/config.yaml \\
    --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf \\
    --kubeconfig=/etc/kubernetes/kubelet.conf {_OLD_KUBELET_FLAGS} $KUBELET_KUBEADM_ARGS
Restart=always
RestartSec=1
[Install]
WantedBy=multi-user.target
"""


class KubeadmCluster(Network):
    """Machines that are ready for `init` and `join`, behind a balancer."""

    def __init__(self, control_planes: int = 1, workers: int = 1, *, stacked: bool = False) -> None:
        self._stacked, self.api_port = stacked, PORT
        self.cp_names = [f"cp{n + 1}" for n in range(control_planes)]
        self.worker_names = [f"w{n + 1}" for n in range(workers)]

    def _populate(self) -> None:
        self.endpoint = f"{self.add_host('lb', 2).ip}:{PORT}"
        self._etcd: dict[str, Any] = {"local": {"imageTag": _ETCD_TAG}}
        if not self._stacked:
            url = control_plane.start_etcd(self.add_host("etcd", 3))
            self._etcd = {"external": {"endpoints": [url]}}
        self.add_host("client", 4)
        self.version = f"v{tools.VERSION}"
        images = [self.dir / "busybox.tar", self._build_images(tools.VERSION)]
        build_image(tools.BUSYBOX, images[0])
        for number, name in enumerate([*self.cp_names, *self.worker_names], start=11):
            self._prepare(
                self.add_host(name, number, systemd=True), f"10.244.{number}.0/24", images
            )
        self.balance(gates=False)

    def _build_images(self, version: str) -> Path:
        kubeadm = tools.RELEASES[version] / "kubeadm"
        listing = [kubeadm, "config", "images", "list", "--image-repository=localhost"]
        tags = self.host("client").run([*listing, f"--kubernetes-version={version}"]).stdout.split()
        tags.append(f"localhost/etcd:{_ETCD_TAG}")
        archive = self.dir / f"kubernetes-{version}.tar"
        build_kubernetes_image(tools.BUSYBOX, version, tags, archive, *[tools.ETCD] * self._stacked)
        return archive

    def load_images(self, version: str) -> None:
        """Give every node the images of the version to which it is to be upgraded."""
        archive = self._build_images(version)
        for name in [*self.cp_names, *self.worker_names]:
            node.import_image(self.host(name), archive)

    def upgrade_program(self, on: str, program: str, version: str) -> None:
        """Replace kubeadm or the kubelet on one host, as its package manager would."""
        new, old = tools.RELEASES[version] / program, tools.KUBERNETES / program
        self.host(on).run(["mount", "--bind", new, old])

    def _prepare(self, host: Host, pod_cidr: str, images: Sequence[Path]) -> None:
        host.write("/etc/systemd/system/kubelet.service", _KUBELET_UNIT)
        # kubeadm and the kubelet find a node's address by its default route. It leads nowhere.
        host.run(["ip", "route", "add", "default", "dev", "eth0"])
        node.start_container_runtime(host, pod_cidr, *images)
        host.run(["systemctl", "enable", "kubelet"])
        if self._stacked:
            host.write(f"{PATCHES}/etcd.yaml", yaml.safe_dump(_ETCD_PATCH))

    def balance(self, *, gates: bool, source: str = "") -> None:
        """Restart the balancer: with PROXY headers and probes for gates, or as for bare servers."""
        targets = [self.host(cp) for cp in self.cp_names]
        port = 9443 if gates else PORT
        start_balancer(self.host("lb"), targets, send_proxy=gates, readyz_port=port, source=source)

    def init(self, *given: dict[str, Any]) -> None:
        """Run `kubeadm init` on cp1, with the lab's settings added to the given documents."""
        by_kind = {document["kind"]: document for document in given}
        cluster = {
            "kind": "ClusterConfiguration",
            "kubernetesVersion": self.version,
            "controlPlaneEndpoint": self.endpoint,
            "imageRepository": "localhost",
            "etcd": self._etcd,
            "networking": {"serviceSubnet": SERVICE_CIDR},
            "dns": {"disabled": True},
            "proxy": {"disabled": True},
            "encryptionAlgorithm": "ECDSA-P256",
        } | by_kind.get("ClusterConfiguration", {})
        init = self._for_lab(by_kind.get("InitConfiguration", {"kind": "InitConfiguration"}))
        if API == "v1beta3":
            _to_v1beta3(init, cluster)
        # systemd would sweep away the cgroups of the classes that have no pod yet.
        kubelet = node.KUBELET_SETTINGS | {
            "cgroupsPerQOS": False,
            "enforceNodeAllocatable": ["none"],
        }
        self._kubeadm("cp1", "init", init, _API_VERSION | cluster, kubelet)

    def join(self, *names: str, configuration: dict[str, Any] | None = None) -> None:
        """Run `kubeadm join` with token discovery on these hosts, all at once."""
        with ThreadPoolExecutor() as pool:
            list(pool.map(partial(self._join, configuration or {}), names))

    def _join(self, given: dict[str, Any], name: str) -> None:
        token = self.host("cp1").run(["kubeadm", "token", "create"]).stdout.strip()
        source = {"apiServerEndpoint": self.endpoint, "unsafeSkipCAVerification": True}
        discovery = {"bootstrapToken": source | {"token": token}}
        join = {"kind": "JoinConfiguration", "discovery": discovery}
        if name in self.cp_names:
            join["controlPlane"] = {}
            for file in _SHARED_BY_CONTROL_PLANES + ["etcd/ca.crt", "etcd/ca.key"] * self._stacked:
                self.copy(f"{control_plane.PKI}/{file}", "cp1", name)
        self._kubeadm(name, "join", self._for_lab(join | given))

    def copy(self, path: str, source: str, target: str) -> str:
        return self.host(target).write(path, self.host(source).path(path).read_bytes(), 0o600)

    def shell(self, on: str, script: str, **options: Any) -> subprocess.CompletedProcess[str]:
        """Run commands as root would in a login shell, stopping at the first that fails."""
        options.setdefault("timeout", _KUBEADM_SECONDS)
        return self.host(on).run(["bash", "-euc", f"cd /run\n{script}"], **options)

    def shell_on_all(
        self, names: Sequence[str], script: str, **options: Any
    ) -> list[subprocess.CompletedProcess[str]]:
        """Start the same commands on several hosts at once, as a configuration tool would."""
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda name: self.shell(name, script, **options), names))

    def kubectl(self, *args: str, on: str = "cp1", **options: Any) -> subprocess.CompletedProcess:
        """Run with a control plane's admin.conf, which names the balancer."""
        return self.host(on).run(["kubectl", f"--kubeconfig={ADMIN_CONF}", *args], **options)

    def get(self, *args: str) -> Any:
        """An object or list. Raises OSError, so that `wait_for` rides out a restart."""
        result = self.kubectl("get", "-ojson", "--request-timeout=20s", *args, check=False)
        if result.returncode:
            raise OSError(result.stderr)
        return json.loads(result.stdout)

    def is_ready(self, *what: str) -> bool:
        conditions = self.get(*what)["status"].get("conditions", [])
        return any(c["type"] == "Ready" and c["status"] == "True" for c in conditions)

    def wait_for_heartbeat(self, name: str) -> None:
        """Wait until a node's kubelet next renews its lease."""
        now = datetime.now(UTC)

        def renewed() -> datetime:
            lease = self.get("-nkube-node-lease", "lease", name)
            return datetime.fromisoformat(lease["spec"]["renewTime"])

        wait_for(f"heartbeat of {name}", lambda: renewed() > now, 120)

    def logs(self, pod: str, *, through: str) -> str:
        """A pod's log by way of one control plane. It waits for a kubelet that is restarting."""

        def attempt() -> str:
            server = f"--server=https://{self.host(through).ip}:{self.api_port}"
            result = self.kubectl(server, "logs", pod, on=through, check=False)
            if result.returncode:
                raise OSError(result.stderr)
            return result.stdout

        return wait_for(f"log of {pod} through {through}", attempt)

    def run_pod(self, name: str, on: str) -> None:
        """Start a pod that logs "hello from NAME"."""
        wait_for("service account", lambda: self.get("serviceaccount", "default"), 120)
        manifest = node.pod_manifest(name, on, node.WEB_SERVER, automountServiceAccountToken=False)
        self.kubectl("create", "-f-", input=json.dumps(manifest))
        wait_for(f"ready pod {name}", lambda: self.is_ready("pod", name), 120)

    def _kubeadm(self, on: str, verb: str, *documents: dict[str, Any]) -> None:
        host = self.host(on)
        config = host.write("/run/kubeadm.yaml", yaml.safe_dump_all(documents))
        process = host.spawn(["kubeadm", verb, f"--config={config}"])
        assert process.wait(_KUBEADM_SECONDS) == 0, host.read_log("kubeadm")[-3000:]

    def _for_lab(self, document: dict[str, Any]) -> dict[str, Any]:
        given = document.get("nodeRegistration", {})
        ignored = [*given.get("ignorePreflightErrors", []), *IGNORED]
        registration = given | {"imagePullPolicy": "Never", "ignorePreflightErrors": ignored}
        patches = {"patches": {"directory": PATCHES}} if self._stacked else {}
        return _API_VERSION | patches | document | {"nodeRegistration": registration}


def _to_v1beta3(init: dict[str, Any], cluster: dict[str, Any]) -> None:
    """Rewrite the lab's settings for kubeadm 1.30."""
    del cluster["dns"], cluster["proxy"]
    init["skipPhases"] = ["addon"]
    if cluster.pop("encryptionAlgorithm") == "ECDSA-P256":
        cluster["featureGates"] = cluster.get("featureGates", {}) | {"PublicKeysECDSA": True}
    server = cluster.get("apiServer", {})
    if isinstance(server.get("extraArgs"), list):
        flags = {flag["name"]: flag["value"] for flag in server["extraArgs"]}
        cluster["apiServer"] = server | {"extraArgs": flags}
