"""A hosted cluster: a tenant's API server runs as pods of a lab cluster, from the sidecar example.

    ingress   HAProxy on port 443, which routes by server name to the example's two Services;
              a DNS server for those names; an HTTP CONNECT proxy; the tenant's controllers
    t1, t2    the tenant's workers, which accept no connection but from each other

The tenant has its own CA and ranges, and the hosting cluster has no route to its pods.
"""

import base64
import http.client
import json
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import yaml

from demo.authority import Authority
from demo.serving import in_thread
from kubegate.wire.address import HostPort
from tests.lab import control_plane, node, tools
from tests.lab.cluster import ApiError, Cluster
from tests.lab.control_plane import ADMIN_CONF, PKI
from tests.lab.hosts import Host, wait_for
from tests.lab.image import IMAGE
from tests.support import REPOSITORY
from tests.tunnel.hosted import ConnectProxy

CHART = REPOSITORY / "deploy/helm/kubegate"
EXAMPLE = REPOSITORY / "deploy/helm/sidecar/control-plane.yaml"
API_NAME, TUNNEL_NAME = "api.tenant.test", "tunnel.tenant.test"
POD_CIDR, SERVICE_CIDR, KUBERNETES_SERVICE_IP = "10.245.0.0/16", "10.97.0.0/16", "10.97.0.1"
WORKERS = ("t1", "t2")
PROXY_PORT, PROXY_LOGIN = 3128, "agent:secret"
START_SECONDS = 400

_HAPROXY = """\
global
    nbthread 1
defaults
    mode tcp
    timeout connect 10s
    timeout client 1h
    timeout server 1h
frontend tls
    bind :443
    bind :6443
    tcp-request inspect-delay 10s
    tcp-request content accept if {{ req.ssl_hello_type 1 }}
    use_backend tunnel if {{ req.ssl_sni -i {tunnel_name} }}
    use_backend api if {{ req.ssl_sni -i {api_name} }} || {{ dst_port 6443 }}
backend api
    server service {node}:{api}
backend tunnel
    server service {node}:{tunnel}
"""
_NAT = """\
table ip site {{
    chain inbound {{
        type filter hook prerouting priority -150
        iifname "eth0" ip saddr != {{ {site} }} ct state != {{ established, related }} drop
    }}
    chain outbound {{
        type nat hook postrouting priority 100
        ip saddr {pods} ip daddr != {pods} masquerade
    }}
}}
table ip6 site {{
    chain inbound {{
        type filter hook prerouting priority -150
        iifname "eth0" meta l4proto tcp ct state new drop
    }}
}}
"""


def kubegate_image() -> Path:
    """The archive that KUBE_LAB_IMAGE names, or else one of today's source."""
    from tests.packaging.builds import built

    return Path(os.environ.get("KUBE_LAB_IMAGE") or built("oci"))


@dataclass(kw_only=True, eq=False)
class Hosting(Cluster):
    """The hosting cluster. `tenant` is up, with ready workers and no agents yet."""

    kube_proxy: str = "iptables"
    adjust: Callable[["Tenant", list[dict]], None] = lambda tenant, manifests: None
    """Changes the example's manifests before they are applied."""

    def _populate(self) -> None:
        image = kubegate_image()
        super()._populate()
        self.tenant = Tenant(self, image)

    def log_tails(self):
        yield from super().log_tails()
        for host in self.hosts.values() if self._open else ():
            for log in sorted(host.path("/var/log/pods").glob("*/*/*.log")):
                lines = log.read_text(errors="replace").splitlines()
                shown = lines[-6:] if log.parent.name == "kube-apiserver" else lines[-25:]
                title = f"{log.parent.name} of {log.parent.parent.name} on {host.name}"
                yield title, "\n".join(line[:300] for line in shown)


class Tenant:
    def __init__(self, hosting: Hosting, image: Path) -> None:
        self.hosting, self.ca = hosting, Authority(hosting.dir / "tenant-pki", "tenant")
        self.admin = self.ca.admin()
        self.kubeconfig = self.ca.kubeconfig("admin", self.admin, f"https://{API_NAME}:443")
        self.ingress = hosting.add_host("ingress", 5)
        self.workers = [
            hosting.add_host(name, 151 + n, containers=True) for n, name in enumerate(WORKERS)
        ]
        for host in (self.ingress, *self.workers):
            names = host.path("/etc/hosts").read_text()
            host.write("/etc/hosts", f"{names}{self.ingress.ip} {API_NAME}\n")
        node.import_image(hosting.host("w1"), image)
        self._create_secrets()
        hosting.adjust(self, manifests := self.manifests())
        self.apply(manifests)
        self._start_ingress()
        for host in self.workers:
            self._prepare_worker(host, image)
        self.await_replicas()
        self._start_controllers()
        for host in self.workers:
            self._join(host)
        for name in WORKERS:
            wait_for(f"node {name}", partial(self.is_ready, f"/api/v1/nodes/{name}"), 180)
        for needed in ("serviceaccounts/default", "configmaps/kube-root-ca.crt"):
            wait_for(needed, partial(self.api, f"/api/v1/namespaces/default/{needed}"), 180)

    # The control plane

    def manifests(self) -> list[dict]:
        """The example, with the lab's own image, etcd and addresses for the API server."""
        documents = list(yaml.safe_load_all(EXAMPLE.read_text()))
        (server,) = pod_spec(documents)["containers"]
        own = {
            "--etcd-servers": f"http://{self.hosting.host('etcd').ip}:2379",
            "--etcd-prefix": "/tenant",
            "--advertise-address": self.ingress.ip,
            "--service-cluster-ip-range": SERVICE_CIDR,
        }
        kept = [flag for flag in server["command"][1:] if flag.partition("=")[0] not in own]
        program = f"{node.PROGRAMS}/{tools.VERSION}/kube-apiserver"
        server |= {"image": IMAGE, "command": control_plane.command(program, {})}
        server["command"] += [*kept, *(f"{flag}={value}" for flag, value in own.items())]
        return documents

    def apply(self, documents: list[dict]) -> None:
        self.hosting.kubectl("apply", "-f", "-", input=yaml.safe_dump_all(documents), timeout=120)

    def replicas(self) -> dict[str, str]:
        """The address of each replica that is not being deleted, by its pod's name."""
        pods = self.hosting.api("/api/v1/namespaces/default/pods")["items"]
        return {
            pod["metadata"]["name"]: pod["status"].get("podIP")
            for pod in pods
            if "deletionTimestamp" not in pod["metadata"]
        }

    def await_replicas(self) -> None:
        """Wait until the Deployment has rolled out, and its old pods are gone."""
        get = self.hosting.api
        path = "/apis/apps/v1/namespaces/default/deployments/kube-apiserver"
        wait_for(
            "two ready replicas",
            slowly(
                lambda: (
                    rolled_out(get(path))
                    and len(get("/api/v1/namespaces/default/pods")["items"]) == 2
                )
            ),
            START_SECONDS,
        )

    def _create_secrets(self) -> None:
        ca = self.ca
        pairs = {
            "apiserver": ca.api_server("tenant", API_NAME, "127.0.0.1", KUBERNETES_SERVICE_IP),
            "apiserver-kubelet-client": ca.admin("kube-apiserver-kubelet-client"),
        }
        signer = ca.issue("sa", "service-accounts")
        files = {"ca.crt": ca.cert, "sa.pub": signer.cert, "sa.key": signer.key}
        for stem, pair in pairs.items():
            files |= {f"{stem}.crt": pair.cert, f"{stem}.key": pair.key}
        own = ca.issue("tunnel", "kubegate-tunnel", groups=["kubegate:tunnels"])
        config = json.loads(ca.kubeconfig("tunnel", own, "https://127.0.0.1:6443").read_text())
        config["users"][0]["user"] = {
            "client-certificate-data": base64.b64encode(own.cert.read_bytes()).decode(),
            "client-key-data": base64.b64encode(own.key.read_bytes()).decode(),
        }
        secrets = {
            "tenant-pki": {name: path.read_text() for name, path in files.items()},
            "kubegate-tunnel": {"kubeconfig": json.dumps(config)},
        }
        for name, data in secrets.items():
            secret = {"metadata": {"name": name}, "stringData": data}
            self.hosting.api("/api/v1/namespaces/default/secrets", secret)

    def _start_controllers(self) -> None:
        host = self.ingress
        host.write(ADMIN_CONF, self.kubeconfig.read_bytes())
        for name in ("ca.crt", "ca.key", "sa.key"):
            host.write(f"{PKI}/{name}", (self.ca.dir / name).read_bytes())
        for command in control_plane.controllers():
            host.spawn(command)

    # The way in

    def _start_ingress(self) -> None:
        def node_port(service: str) -> int:
            found = self.hosting.api(f"/api/v1/namespaces/default/services/{service}")
            return found["spec"]["ports"][0]["nodePort"]

        host, stack = self.ingress, self.hosting._stack
        config = _HAPROXY.format(
            api_name=API_NAME,
            tunnel_name=TUNNEL_NAME,
            node=self.hosting.host("w1").ip,
            api=node_port("kube-apiserver"),
            tunnel=node_port("kubegate-tunnel"),
        )
        host.spawn(["haproxy", "-db", "-f", host.write("/etc/haproxy/haproxy.cfg", config)])
        routes = {f"{TUNNEL_NAME}:443": HostPort(host.ip, 443)}
        login = base64.b64encode(PROXY_LOGIN.encode()).decode()
        self.proxy = ConnectProxy(HostPort(host.ip, PROXY_PORT), routes, login)
        self.proxy.connect = lambda address: host.connect(*address, timeout=30)
        with host.network():
            stack.enter_context(self.proxy)
            dns = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        dns.bind((host.ip, 53))
        dns.settimeout(1)
        in_thread(_answer_dns, dns, TUNNEL_NAME, host.ip)

    # The workers

    def pod_cidr(self, host: Host) -> str:
        return f"10.245.{self.workers.index(host) + 1}.0/24"

    def _prepare_worker(self, host: Host, image: Path) -> None:
        others = [other for other in self.workers if other is not host]
        routes = [f"{self.pod_cidr(other)} via {other.ip}" for other in others]
        script = "".join(f"route add {route}\n" for route in (*routes, f"{SERVICE_CIDR} dev eth0"))
        host.run(["ip", "-batch", "-"], input=script)
        site = ", ".join([POD_CIDR, *(other.ip for other in others)])
        host.run(["nft", "-f", "-"], input=_NAT.format(site=site, pods=POD_CIDR))
        host.write("/etc/resolv.conf", f"nameserver {self.ingress.ip}\n")
        node.start_container_runtime(
            host, self.pod_cidr(host), self.hosting.dir / "image.tar", image
        )

    def _join(self, host: Host) -> None:
        ca, server = self.ca, f"https://{API_NAME}:443"
        manifest = {"metadata": {"name": host.name}, "spec": {"podCIDR": self.pod_cidr(host)}}
        wait_for("the API server", partial(self.api, "/readyz"))
        self.api("/api/v1/nodes", manifest)
        serving = ca.kubelet(host.name, host.ip)
        config = {
            **node.KUBELET_SETTINGS,
            "resolvConf": "/etc/resolv.conf",
            "authentication": {"x509": {"clientCAFile": str(ca.cert)}},
            "tlsCertFile": str(serving.cert),
            "tlsPrivateKeyFile": str(serving.key),
        }
        kubelet = {
            "config": host.write("/var/lib/kubelet/config.yaml", json.dumps(config)),
            "node-ip": host.ip,
            "kubeconfig": ca.kubeconfig(host.name, ca.node(host.name), server),
        }
        identity = ca.issue(f"kube-proxy-{host.name}", "system:kube-proxy")
        kube_proxy = {
            "kubeconfig": ca.kubeconfig(f"kube-proxy-{host.name}", identity, server),
            "masquerade-all": "true",
            "conntrack-max-per-core": 0,
            "oom-score-adj": 0,
        }
        host.spawn(control_plane.command("kubelet", kubelet))
        host.spawn(control_plane.command("kube-proxy", kube_proxy))

    # Clients. `at` is one replica's address; without it they go through the ingress.

    def api(self, path: str, body: object = None, *, method: str = "", at: str = "", token=None):
        """GET, or POST `body`, as the administrator or with a bearer token."""
        method = method or ("GET" if body is None else "POST")
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Content-Type": kind} | ({"Authorization": f"Bearer {token}"} if token else {})
        context = self.ca.client_context(None if token else self.admin)
        link = http.client.HTTPConnection(API_NAME)
        try:
            address = (at, 6443) if at else (self.ingress.ip, 443)
            link.sock = self.hosting.host("client").connect(*address, timeout=60)
            link.sock = context.wrap_socket(link.sock, server_hostname=API_NAME)
            link.request(method, path, None if body is None else json.dumps(body), headers)
            response = link.getresponse()
            text = response.read().decode()
        finally:
            link.close()
        if response.status >= 300:
            raise ApiError(response.status, f"{path}: {text}")
        return json.loads(text) if response.headers.get_content_subtype() == "json" else text

    def is_ready(self, path: str) -> bool:
        conditions = self.api(path)["status"].get("conditions", [])
        return any(c["type"] == "Ready" and c["status"] == "True" for c in conditions)

    def kubectl_command(self, *args: str, at: str) -> list[str]:
        """For the host named client."""
        server = [f"--server=https://{at}:6443", f"--tls-server-name={API_NAME}"]
        return ["kubectl", f"--kubeconfig={self.kubeconfig}", *server, *args]

    def kubectl(self, *args: str, at: str, **options):
        return self.hosting.host("client").run(self.kubectl_command(*args, at=at), **options)

    def helm(self, *args: object) -> str:
        home = str(self.hosting.dir / "helm")
        folders = {f"HELM_{kind}_HOME": home for kind in ("CACHE", "CONFIG", "DATA")}
        command = [tools.HELM, f"--kubeconfig={self.kubeconfig}", "--namespace=kubegate"]
        return self.ingress.run([*command, *map(str, args)], env=folders, timeout=180).stdout


def pod_spec(documents: list[dict]) -> dict:
    (workload,) = (each for each in documents if each["kind"] in ("Deployment", "DaemonSet"))
    return workload["spec"]["template"]["spec"]


def rolled_out(workload: dict) -> bool:
    """Whether every pod of a Deployment or DaemonSet is of its latest template, and available."""
    status = workload["status"]
    if workload["kind"] == "Deployment":
        counts = ("replicas", "updatedReplicas", "availableReplicas")
        wanted = workload["spec"]["replicas"]
    else:
        counts = ("updatedNumberScheduled", "numberAvailable")
        wanted = status.get("desiredNumberScheduled") or -1
    is_current = status.get("observedGeneration") == workload["metadata"]["generation"]
    return is_current and all(status.get(count) == wanted for count in counts)


def slowly(probe):
    """A probe for `wait_for` that asks once a second, since each question is a TLS handshake."""
    return lambda: probe() or time.sleep(1)


def _answer_dns(sock: socket.socket, name: str, address: str) -> None:
    """Answer the question for one name's A record, and every other with no record."""
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    record = b"\xc0\x0c\x00\x01\x00\x01\x00\x00\x00\x05\x00\x04" + socket.inet_aton(address)
    while sock.fileno() >= 0:
        with suppress(OSError, ValueError):
            query, client = sock.recvfrom(512)
            question = query[12 : query.index(b"\x00", 12) + 5]
            known = question == labels + b"\x00\x00\x01\x00\x01"
            head = query[:2] + b"\x81\x80\x00\x01\x00" + bytes([known]) + bytes(4)
            sock.sendto(head + question + (record if known else b""), client)
