"""What setup asks of the running cluster and daemons. Nothing here changes anything."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from cryptography import x509
from gevent import socket

from cli import config, options, status
from cli.setup import certificates
from cli.setup.addresses import HostAddresses, Reachability
from cli.setup.api_server import Object, Pod
from cli.setup.cluster import Cluster
from cli.setup.replaced import Replaced
from cli.setup.steps import Machine
from kubegate.cluster import objects
from kubegate.cluster.api import Api, ApiError
from kubegate.cluster.identity import Credentials, node_name
from kubegate.cluster.topology_sync import NODES_PATH
from kubegate.wire.address import HostPort, IPAddress, parse_ip
from kubegate.wire.sockets import deadline

ANSWER_SECONDS = 5.0

_WEBHOOK_PATHS = [
    f"/apis/admissionregistration.k8s.io/v1/{kind}webhookconfigurations"
    for kind in ("validating", "mutating")
]


def daemon_report(daemon: str) -> status.Report | None:
    """A daemon's /status, or None if it does not answer."""
    for address in config.settings_of(daemon).get("admin") or ():
        report = status.ask(daemon, address, ANSWER_SECONDS)
        if "error" not in report and report["daemon"] == daemon:
            return report
    return None


def table(report: status.Report | None, name: str) -> list[dict[str, Any]]:
    return list(report.get("tables", {}).get(name, ())) if report else []


def resolve(host: str) -> list[IPAddress]:
    """A name's addresses in both families. Raises OSError."""
    with deadline(ANSWER_SECONDS, f"the lookup of {host}"):
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(parse_ip(str(entry[4][0])) for entry in found))


def name_of(obj: Object) -> str:
    return objects.text(obj, "metadata", "name")


def has_condition(obj: Object, kind: str) -> bool:
    conditions = objects.items(obj, "status", "conditions")
    return any(each.get("type") == kind and each.get("status") == "True" for each in conditions)


def addresses_of(node: Object) -> tuple[IPAddress, ...]:
    listed = objects.items(node, "status", "addresses")
    return objects.addresses(objects.field(entry, "address") for entry in listed)


def own_node(kubeconfig: Path) -> Object | None:
    """The Node that a kubelet's kubeconfig belongs to, if it exists and can be read."""
    credentials = Credentials(kubeconfig)
    with suppress(ApiError):
        if name := node_name(credentials.certificate()):
            return Api(credentials, timeout=ANSWER_SECONDS).get(f"{NODES_PATH}/{name}")
    return None


class LiveControlPlane:
    """A control plane and its cluster as they were when first asked.

    If the API server cannot list the Nodes or its peers, that raises ApiError. With `best_effort`
    the lists are empty instead, since `--undo` must work while it is down.
    """

    def __init__(
        self, machine: Machine, pod: Pod, admin_kubeconfig: Path, *, best_effort: bool = True
    ) -> None:
        self.machine, self.pod = machine, pod
        self._tolerated = (ApiError,) if best_effort else ()
        self.cluster = Cluster.on(machine, admin_kubeconfig)
        self.host = HostAddresses.read()

    @property
    def credentials(self) -> Credentials:
        return self.cluster.credentials

    @cached_property
    def nodes(self) -> list[Object]:
        with suppress(*self._tolerated):
            return list(self.cluster.api.list(NODES_PATH))
        return []

    @cached_property
    def api_servers(self) -> list[Pod]:
        """Every control plane's, this one's included."""
        with suppress(*self._tolerated):
            return self.cluster.pods()
        return []

    @cached_property
    def others(self) -> list[HostPort]:
        """Where the other control planes' API servers, or their gates, listen."""
        found = (pod.public_address for pod in self.api_servers)
        return [address for address in dict.fromkeys(found) if address != self.pod.public_address]

    @cached_property
    def node_name(self) -> str | None:
        own = (pod for pod in self.api_servers if pod.public_address == self.pod.public_address)
        return next((pod.node_name for pod in own), None)

    @cached_property
    def endpoints(self) -> list[HostPort]:
        """The cluster's `controlPlaneEndpoint`, and the server in admin.conf if that differs."""
        found = []
        with suppress(ApiError, ValueError):
            if text := objects.text(self.cluster.configuration().document, "controlPlaneEndpoint"):
                found.append(HostPort.parse(text, self.pod.address.port))
        if (kubeconfig := self.credentials.kubeconfig()) and not kubeconfig.proxy_url:
            found.append(kubeconfig.address)
        return list(dict.fromkeys(found))

    @cached_property
    def webhooks(self) -> list[Object]:
        """The `clientConfig` of each admission webhook."""
        return [
            hook["clientConfig"]
            for path in _WEBHOOK_PATHS
            for configuration in self.objects_at(path)
            for hook in objects.items(configuration, "webhooks")
        ]

    @cached_property
    def serving_certificate(self) -> x509.Certificate:
        return certificates.serving_certificate(self.machine)

    def is_own(self, certificate: x509.Certificate | None) -> bool:
        """Whether a handshake was with this control plane. Setup never changes the key."""
        own = self.serving_certificate.public_key()
        return certificate is not None and certificate.public_key() == own

    @cached_property
    def reachability(self) -> Reachability:
        pod = self.pod
        bind = Replaced.load(self.machine).bind_address if "gate" in pod.uses() else pod.bind
        on_our_port = (each.host for each in self._servers() if each.port == pod.address.port)
        endpoint = []
        for host in on_our_port:
            with suppress(OSError):
                endpoint += resolve(host)
        names = certificates.alternative_names(self.serving_certificate)
        named = [parse_ip(str(name.value)) for name in names if isinstance(name, x509.IPAddress)]
        services = objects.networks((pod.flag("service-cluster-ip-range") or "").split(","))
        # Under IPVS every node holds the address of the Service `kubernetes`.
        named = [ip for ip in named if not any(ip in network for network in services)]
        named += [
            ip
            for node in self.nodes
            if name_of(node) == self.node_name
            for ip in addresses_of(node)
        ]
        return Reachability(self.host, pod, bind, endpoint, named)

    def _servers(self) -> Iterator[HostPort]:
        yield from self.endpoints
        for path in kubeconfigs(self.machine):
            if kubeconfig := Credentials(path).kubeconfig():
                server = kubeconfig.address
                if not server.ip or self.host.holds(server.ip):
                    yield server

    def objects_at(self, path: str, query: dict[str, str] | None = None) -> list[Object]:
        try:
            return list(self.cluster.api.list(path, query))
        except ApiError:
            return []


def kubeconfigs(machine: Machine) -> list[Path]:
    """Those that kubeadm wrote on this node."""
    names = ("admin", "super-admin", "controller-manager", "scheduler")
    paths = [*(f"/etc/kubernetes/{name}.conf" for name in names), options.KUBELET_KUBECONFIG]
    return [machine.path(path) for path in paths if machine.exists(path)]
