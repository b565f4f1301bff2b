"""Kubernetes on the lab's network, started program by program, which takes seconds.

Hosts: client, lb (HAProxy), etcd, cp1..cpN (kube-apiserver) and w1..wM (kubelet, containerd).
Their files lie where kubeadm puts them. The one controller manager and scheduler run on the last
control plane and use its API server directly, so break cp1 when they should keep working.
"""

import base64
import http.client
import json
import secrets
import ssl
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import yaml

from demo.authority import Authority, Identity
from tests.lab import control_plane, node, tools
from tests.lab.balancer import PORT, start_balancer
from tests.lab.control_plane import ADMIN_CONF, KUBERNETES_SERVICE_IP, PKI, POD_CIDR, SERVICE_CIDR
from tests.lab.hosts import Host, Process, wait_for
from tests.lab.image import build_image
from tests.lab.network import Network
from tests.lab.node import KUBELET_CONF, KUBELET_PEM, WEB_SERVER

Bind = Literal["node", "loopback"]
Egress = Literal["GRPC", "HTTPConnect"] | None


class ApiError(OSError):
    """The API server answered with an error status, which is `errno`."""


@dataclass(kw_only=True, eq=False)
class Cluster(Network):
    control_planes: int = 1
    workers: int = 1
    control_plane_nodes: bool = False
    """Run kubelets on the control planes too, as Nodes with the control-plane label."""
    bind: Bind | Mapping[str, Bind] = "node"
    """With "loopback", NODE_IP:6443 is left free for a gate. May differ by control plane."""
    kubeadm_names: bool = False
    """Leave 127.0.0.1 and localhost out of the API servers' certificates, as kubeadm does."""
    egress: Egress | Mapping[str, Egress] = None
    """Send the API servers' "cluster" traffic to EGRESS_SOCKET. May differ likewise."""
    kubelet_server: str | None = None
    """The server URL of the workers' kubelets and kube-proxy. Default: the balancer."""
    autostart_kubelets: bool = True
    """If false, start your own daemons and then call `start_kubelets`."""
    isolate_workers: bool = False
    """Drop every connection that another host opens to a worker or its pods."""
    kube_proxy: Literal["iptables", "nftables"] | None = None
    lb_send_proxy: bool = False
    """Have the balancer send PROXY protocol v2. A bare API server does not understand it."""
    lb_readyz_port: int | None = None
    """Check health with a plain HTTP GET /readyz on this port, not a TCP connect to 6443."""
    extra_args: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """More flags by program, such as {"kube-apiserver": ["-v=4"]}, or by "HOST/PROGRAM"."""
    files: Mapping[str, str] = field(default_factory=dict)
    """Further files for the control planes, by path, for such flags to name."""
    kubelet_config: Mapping[str, Any] = field(default_factory=dict)
    spare_ca_count: int = 0
    """Make this many `spare_cas`, which only the administrator and the controllers trust."""

    # Looking around

    def pod_cidr(self, name: str) -> str:
        return f"10.244.{self.node_names.index(name) + 1}.0/24"

    def bind_address(self, cp: str) -> str:
        return "127.0.0.1" if _on(cp, self.bind) == "loopback" else self.host(cp).ip

    def kubectl(
        self, *args: str, on: str = "client", kubeconfig: Path | None = None, **options: Any
    ) -> subprocess.CompletedProcess[str]:
        """Run as admin: through the balancer, or directly when `on` is a control plane."""
        kubeconfig = kubeconfig or (ADMIN_CONF if on in self.cp_names else self.admin_kubeconfig)
        return self.host(on).run(["kubectl", f"--kubeconfig={kubeconfig}", *args], **options)

    def api(
        self, path: str, body: object = None, *, method: str | None = None, on: str | None = None
    ) -> Any:
        """GET, or POST `body`, as admin on a control plane itself (default: the last one).

        With method="PATCH" the body is a merge patch.
        """
        cp = on or self.cp_names[-1]
        method = method or ("GET" if body is None else "POST")
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        link = http.client.HTTPConnection("kubernetes", PORT)
        try:
            link.sock = self.host(cp).connect(self.bind_address(cp), PORT, timeout=20)
            link.sock = self._tls.wrap_socket(link.sock, server_hostname="kubernetes")
            payload = None if body is None else json.dumps(body)
            link.request(method, path, payload, {"Content-Type": kind})
            response = link.getresponse()
            text = response.read().decode()
        finally:
            link.close()
        if response.status >= 300:
            raise ApiError(response.status, f"{path}: {text}")
        return json.loads(text) if response.headers.get_content_subtype() == "json" else text

    def is_ready(self, path: str) -> bool:
        """Whether the node or pod at this API path has the condition Ready."""
        conditions = self.api(path)["status"].get("conditions", [])
        return any(c["type"] == "Ready" and c["status"] == "True" for c in conditions)

    def node_ready(self, name: str) -> bool:
        return self.is_ready(f"/api/v1/nodes/{name}")

    def lease_renewed(self, name: str) -> str:
        """When a node's kubelet last renewed its lease, in RFC 3339."""
        leases = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"
        return self.api(f"{leases}/{name}")["spec"]["renewTime"]

    def run_pod(self, name: str, on: str | None = None, script: str = WEB_SERVER, **spec) -> str:
        """Run a shell script in a pod labelled app=NAME and return its IP once it is running.

        The default script logs "hello from NAME" and serves the same on port 8080.
        Further arguments go into the pod's spec, as in `hostNetwork=True, ports=[8080]`.
        """
        pods = "/api/v1/namespaces/default/pods"
        self.api(pods, node.pod_manifest(name, on, script, **spec))
        wait_for(f"ready pod {name}", lambda: self.is_ready(f"{pods}/{name}"), timeout=120)
        return str(self.api(f"{pods}/{name}")["status"]["podIP"])

    # Daemons. Each can be started again after it has exited, and reads the fields anew.

    def start_apiserver(self, cp: str, *, wait: bool = True) -> Process:
        host = self.host(cp)
        command = control_plane.api_server(host, self.bind_address(cp), self._etcd_url)
        if egress := _on(cp, self.egress):
            command.append(control_plane.egress_flag(host, egress))
        process = self._spawn(host, command)
        if wait:
            self._await_apiserver(cp)
        return process

    def start_lb(self) -> Process:
        targets = [self.host(cp) for cp in self.cp_names]
        return start_balancer(
            self.host("lb"), targets, send_proxy=self.lb_send_proxy, readyz_port=self.lb_readyz_port
        )

    def start_kubelets(self, *names: str, wait: bool = True) -> None:
        """Start the kubelet, and kube-proxy if wanted, on these nodes (default: all)."""
        nodes = names or self.node_names
        for name in nodes:
            self._start_kubelet(self.host(name))
            if self.kube_proxy and "kube-proxy" not in self.host(name).processes:
                self._start_kube_proxy(self.host(name))
        for name in nodes if wait else ():
            self.host(name).await_daemon("kubelet", partial(self.node_ready, name))
            # The lease can come seconds after Ready.
            self.host(name).await_daemon("kubelet", partial(self.lease_renewed, name))

    # Credentials. Calling one again rotates the certificate, which `issuer` signs.

    def client_context(self, identity: Identity | None = None) -> ssl.SSLContext:
        """A client, by default the administrator, that trusts the spare CAs too."""
        context = self.ca.client_context(identity or self.admin)
        for spare in self.spare_cas:
            context.load_verify_locations(spare.cert)
        return context

    def issue_apiserver_certificate(self, cp: str) -> Identity:
        host, lb = self.host(cp), self.host("lb")
        names = [host.ip, host.ip6, lb.name, lb.ip, lb.ip6, KUBERNETES_SERVICE_IP]
        if not self.kubeadm_names:
            names += ["127.0.0.1", "::1", "localhost"]
        return _install(host, "apiserver", self.issuer.api_server(cp, *names))

    def issue_node_certificate(self, name: str) -> Identity:
        """Store a client certificate as the kubelet does: in a new file, then swap the symlink."""
        host, identity = self.host(name), self.issuer.node(name)
        self.node_identities[name] = identity
        file = Path(KUBELET_PEM).with_name(f"kubelet-client-{secrets.token_hex(4)}.pem")
        host.write(str(file), identity.cert.read_bytes() + identity.key.read_bytes(), 0o600)
        link = host.path(f"{KUBELET_PEM}.new")
        link.symlink_to(file.name)
        link.replace(host.path(KUBELET_PEM))
        return identity

    def write_kubeconfig(self, host: Host, path: str, identity: Identity, server: str) -> str:
        config = json.loads(self.ca.kubeconfig(host.name, identity, server).read_text())
        if self.kubeadm_names and "//127.0.0.1:" in server:
            config["clusters"][0]["cluster"]["tls-server-name"] = "kubernetes"
        return host.write(path, yaml.safe_dump(config), 0o600)

    # Start-up

    def _populate(self) -> None:
        self.cp_names = [f"cp{n + 1}" for n in range(self.control_planes)]
        self.worker_names = [f"w{n + 1}" for n in range(self.workers)]
        self.node_names = self.worker_names + (self.cp_names if self.control_plane_nodes else [])
        self._make_hosts()
        self._make_credentials()
        self._etcd_url = control_plane.start_etcd(self.host("etcd"))
        for cp in self.cp_names:
            for path, text in self.files.items():
                self.host(cp).write(path, text)
            self.start_apiserver(cp, wait=False)
        build_image(tools.BUSYBOX, image := self.dir / "image.tar")
        for name in self.node_names:
            node.start_container_runtime(self.host(name), self.pod_cidr(name), image)
        for cp in self.cp_names:
            self._await_apiserver(cp)
        self.start_lb()
        for name in self.node_names:
            self._register_node(self.host(name))
        last = self.host(self.cp_names[-1])
        for command in control_plane.controllers():
            self._spawn(last, command)
        if self.autostart_kubelets:
            self.start_kubelets()
        for needed in ("serviceaccounts/default", "configmaps/kube-root-ca.crt"):
            path = f"/api/v1/namespaces/default/{needed}"
            last.await_daemon("kube-controller-manager", partial(self.api, path))

    def _make_hosts(self) -> None:
        numbers = {"lb": 2, "etcd": 3, "client": 4}
        numbers |= {name: 11 + n for n, name in enumerate(self.cp_names)}
        numbers |= {name: 101 + n for n, name in enumerate(self.worker_names)}
        for name, number in numbers.items():
            self.add_host(name, number, containers=name in self.node_names)
        for name, host in self.hosts.items():
            others = [self.host(other) for other in self.node_names if other != name]
            routes = [f"{self.pod_cidr(other.name)} via {other.ip}" for other in others]
            if name in self.node_names:  # A connection needs a route before kube-proxy rewrites it.
                routes.append(f"{SERVICE_CIDR} dev eth0")
            host.run(["ip", "-batch", "-"], input="".join(f"route add {r}\n" for r in routes))
        for name in self.worker_names if self.isolate_workers else ():
            self.refuse_inbound(name)
        self.lb_url = f"https://{self.host('lb').ip}:{PORT}"

    def _make_credentials(self) -> None:
        ca = self.ca = self.issuer = Authority(self.dir / "pki")
        spares = (f"spare-{n}" for n in range(self.spare_ca_count))
        self.spare_cas = [Authority(self.dir / name, name) for name in spares]
        bundle = b"".join(authority.cert.read_bytes() for authority in (ca, *self.spare_cas))
        self.admin = ca.admin()
        self.admin_kubeconfig = ca.kubeconfig("admin", self.admin, self.lb_url)
        self._tls = self.client_context()
        shared = {
            "ca": Identity(ca.cert, ca.key),
            "sa": ca.issue("sa", "service-accounts"),
            "apiserver-kubelet-client": ca.admin("kube-apiserver-kubelet-client"),
        }
        for cp in self.cp_names:
            for stem, identity in shared.items():
                _install(self.host(cp), stem, identity)
            self.issue_apiserver_certificate(cp)
            host = self.host(cp)
            self.write_kubeconfig(host, ADMIN_CONF, self.admin, self._server_for(cp))
            host.write(ADMIN_CONF, with_bundle(host.path(ADMIN_CONF).read_bytes(), bundle), 0o600)
        self.node_identities: dict[str, Identity] = {}
        stored = Identity(Path(KUBELET_PEM), Path(KUBELET_PEM))
        for name in self.node_names:
            self.host(name).write(f"{PKI}/ca.crt", ca.cert.read_bytes())
            self.issue_node_certificate(name)
            self.write_kubeconfig(self.host(name), KUBELET_CONF, stored, self._server_for(name))

    def _server_for(self, name: str) -> str:
        if name in self.cp_names:
            return f"https://{self.bind_address(name)}:{PORT}"
        return self.kubelet_server or self.lb_url

    def _register_node(self, host: Host) -> None:
        """Make the Node as a past join would have left it, with the range of the CNI's config."""
        role = {"node-role.kubernetes.io/control-plane": ""} if host.name in self.cp_names else {}
        manifest = {
            "metadata": {"name": host.name, "labels": role},
            "spec": {"podCIDR": self.pod_cidr(host.name)},
            "status": {"addresses": [{"type": "InternalIP", "address": host.ip}]},
        }
        self.api("/api/v1/nodes", manifest)

    def _start_kubelet(self, host: Host) -> None:
        serving = self.ca.kubelet(host.name, host.ip, host.ip6)
        config = {
            **node.KUBELET_SETTINGS,
            "authentication": {"x509": {"clientCAFile": f"{PKI}/ca.crt"}},
            "tlsCertFile": str(serving.cert),
            "tlsPrivateKeyFile": str(serving.key),
            **self.kubelet_config,
        }
        path = host.write("/var/lib/kubelet/config.yaml", json.dumps(config))
        flags = {"config": path, "node-ip": host.ip, "kubeconfig": KUBELET_CONF}
        self._spawn(host, control_plane.command("kubelet", flags))

    def _start_kube_proxy(self, host: Host) -> None:
        identity = self.ca.issue(f"kube-proxy-{host.name}", "system:kube-proxy")
        path = "/var/lib/kube-proxy/kubeconfig.conf"
        flags = {
            "kubeconfig": self.write_kubeconfig(host, path, identity, self._server_for(host.name)),
            "proxy-mode": self.kube_proxy,
            "cluster-cidr": POD_CIDR,
            "conntrack-max-per-core": 0,  # Leave the machine-wide limit alone.
            "oom-score-adj": 0,
        }
        self._spawn(host, control_plane.command("kube-proxy", flags))

    def _spawn(self, host: Host, command: Sequence[str]) -> Process:
        keys = (command[0], f"{host.name}/{command[0]}")
        return host.spawn(
            [*command, *(arg for key in keys for arg in self.extra_args.get(key, ()))]
        )

    def _await_apiserver(self, cp: str) -> None:
        self.host(cp).await_daemon("kube-apiserver", lambda: self.api("/readyz", on=cp), 180)


def with_bundle(kubeconfig: bytes, bundle: bytes) -> str:
    """The kubeconfig, trusting these CAs in place of its own."""
    config = yaml.safe_load(kubeconfig)
    encoded = base64.b64encode(bundle).decode()
    config["clusters"][0]["cluster"]["certificate-authority-data"] = encoded
    return yaml.safe_dump(config)


def _on(cp: str, option: Any) -> Any:
    return option.get(cp) if isinstance(option, Mapping) else option


def _install(host: Host, stem: str, identity: Identity) -> Identity:
    host.write(f"{PKI}/{stem}.key", identity.key.read_bytes(), 0o600)
    host.write(f"{PKI}/{stem}.crt", identity.cert.read_bytes())
    return identity
