"""The machines of a stack: each is a loopback address, with its stand-ins and its daemons."""

from __future__ import annotations

import socket
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from demo import objects
from demo.api_server import ApiServer
from demo.authority import Authority
from demo.client import TIMEOUT, dial_egress
from demo.daemon import DaemonProcess
from demo.kubelet import Kubelet
from demo.serving import Server
from demo.store import Store
from demo.workspace import Workspace
from kubegate.wire.address import HostPort

# The workspace's subnets. Pods take the upper eight, 32 addresses a node.
NODES, PRIVATE, SERVICES, SPARE, PODS = 0, 1, 2, 3, 8
MAX_HOSTS = 64


class Plan:
    """The ports, ranges and keys that all hosts of a stack share."""

    def __init__(
        self,
        workspace: Workspace,
        authority: Authority,
        store: Store,
        parts: Collection[str],
        flags: Mapping[str, Sequence[object]],
    ) -> None:
        self.workspace = workspace
        self.authority = authority
        self.store = store
        self.parts = parts
        self.flags = flags
        # One number on every control plane, as 6443, 9443 and 8180 are in a real cluster.
        self.api_port = workspace.free_port()
        self.probe_port = workspace.free_port()
        self.tunnel_port = workspace.free_port()
        self.balancer = HostPort(workspace.address(NODES, 254), self.api_port)
        self.pod_cidr = f"{workspace.address(PODS, 0)}/21"
        self.service_cidr = f"{workspace.address(SERVICES, 0)}/24"

    @property
    def ranges(self) -> list[object]:
        return ["--pod-cidr", self.pod_cidr, "--service-cidr", self.service_cidr]

    def service_ip(self, number: int) -> str:
        return self.workspace.address(SERVICES, number)

    @cached_property
    def ticket_key(self) -> Path:
        """A signing key, with its public half beside it as NAME.pub."""
        key, pem = Ed25519PrivateKey.generate(), serialization.Encoding.PEM
        path = self.authority.dir / "ticket-key"
        path.touch(mode=0o600)
        path.write_bytes(
            key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        )
        path.with_suffix(".pub").write_bytes(
            key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo)
        )
        return path


class Host:
    """A Node with a kubelet, a pod called `web-NAME`, and an agent."""

    def __init__(self, plan: Plan, name: str, index: int, *, control_plane: bool) -> None:
        if index >= MAX_HOSTS:
            raise ValueError(f"a stack has addresses for {MAX_HOSTS} hosts")
        self.name = name
        self.ip = plan.workspace.address(NODES, index + 1)
        # On this host, and known to nobody: neither to the cluster nor to any daemon.
        self.spare_ip = plan.workspace.address(SPARE, index + 1)
        self.daemons: dict[str, DaemonProcess] = {}
        self._plan = plan
        self._index = index
        self.kubelet = Kubelet(self._new_address(), plan.authority, name)
        self.stand_ins: list[Server] = [self.kubelet]
        self.identity = plan.authority.node(name)
        self.kubeconfig = plan.authority.kubeconfig(
            f"kubelet-{name}", self.identity, f"https://{plan.balancer}"
        )
        self.pod = f"web-{name}"
        self.pod_cidr = f"{self.pod_ip(0)}/27"
        self.node = objects.node(
            name,
            self.ip,
            pod_cidrs=[self.pod_cidr],
            kubelet_port=self.kubelet.address.port,
            control_plane=control_plane,
        )
        plan.store.put(self.node)
        plan.store.put(objects.pod(self.pod, name, address=self.pod_ip(1)))
        self._add(
            "agent",
            *("--kubeconfig", self.kubeconfig, "--tunnel-port", plan.tunnel_port),
            *("--node-ip", self.ip, "--kubelet", self.kubelet.address, *plan.ranges),
        )

    @property
    def agent(self) -> DaemonProcess:
        return self.daemons["agent"]

    def pod_ip(self, number: int) -> str:
        """An address in this node's pod range, 1 to 30. A server that listens on it is a pod."""
        subnet, block = divmod(self._index, 8)
        return self._plan.workspace.address(PODS + subnet, 32 * block + number)

    def state_dir(self, part: str) -> Path:
        return self._plan.workspace.dir / self.name / part

    def start(self) -> None:
        for server in self.stand_ins:
            server.start()
        for daemon in self.daemons.values():
            daemon.start()

    def kill(self) -> None:
        for daemon in self.daemons.values():
            daemon.kill()
        for server in self.stand_ins:
            server.stop()

    def freeze(self) -> None:
        for daemon in self.daemons.values():
            daemon.freeze()
        for server in self.stand_ins:
            server.freeze()

    def thaw(self) -> None:
        for server in self.stand_ins:
            server.thaw()
        for daemon in self.daemons.values():
            daemon.thaw()

    def _new_address(self) -> HostPort:
        return HostPort(self.ip, self._plan.workspace.free_port())

    def _add(self, part: str, *flags: object) -> None:
        plan = self._plan
        if part in plan.parts:
            self.state_dir(part).mkdir(parents=True)
            # On a real host the daemons share a state folder, and find each other there.
            (shared := self.state_dir("status")).mkdir(exist_ok=True)
            (self.state_dir(part) / "status").symlink_to(shared)
            own = [part, *flags, "--state-dir", self.state_dir(part), *plan.flags.get(part, ())]
            name = f"{self.name}-{part}"
            self.daemons[part] = DaemonProcess(plan.workspace, name, own, self._new_address())


class ControlPlane(Host):
    """A Host with an API server, a gate and a tunnel. `address` is the gate's, if there is one."""

    def __init__(self, plan: Plan, number: int, index: int) -> None:
        super().__init__(plan, f"cp{number}", index, control_plane=True)
        self.address = HostPort(self.ip, plan.api_port)
        self.probe = HostPort(self.ip, plan.probe_port)
        self.tunnel_address = HostPort(self.ip, plan.tunnel_port)
        self.socket = plan.workspace.dir / f"{self.name}.socket"
        # Stands for 127.0.0.1 on a machine of its own.
        private = HostPort(plan.workspace.address(PRIVATE, index + 1), plan.api_port)
        self.serving = plan.authority.api_server(
            self.name, self.ip, private.host, plan.balancer.host
        )
        self.api = ApiServer(
            private if "gate" in plan.parts else self.address,
            plan.authority,
            self.serving,
            plan.store,
            name=self.name,
            egress_socket=self.socket,
        )
        self.stand_ins.append(self.api)
        self.credential = plan.authority.issue(f"kubegate-{self.name}", "kubegate")
        kubeconfig = plan.authority.kubeconfig(
            f"kubegate-{self.name}", self.credential, f"https://{self.api.address}"
        )
        shared = (
            *("--node-ip", self.ip, "--api-server", self.api.address, "--kubeconfig", kubeconfig),
            *("--cert", self.serving.cert, "--key", self.serving.key),
        )
        self._add(
            "gate",
            *(*shared, "--port", plan.api_port, "--probe-port", plan.probe_port),
            *("--load-balancer", f"{plan.balancer.host}/32", "--proxy-protocol", "required"),
            *("--ticket-key", plan.ticket_key.with_suffix(".pub"), "--pod-cidr", plan.pod_cidr),
        )
        self._add(
            "tunnel", *shared, "--port", plan.tunnel_port, "--socket", self.socket, *plan.ranges
        )

    @property
    def gate(self) -> DaemonProcess:
        return self.daemons["gate"]

    @property
    def tunnel(self) -> DaemonProcess:
        return self.daemons["tunnel"]

    def dial(self, target: HostPort | str, timeout: float = TIMEOUT) -> socket.socket:
        """Reach a target through the tunnel, as this host's API server would."""
        return dial_egress(self.socket, target, timeout)


class Worker(Host):
    """A Host with a proxy, which listens on `proxy_address`."""

    def __init__(self, plan: Plan, number: int, index: int) -> None:
        super().__init__(plan, f"worker{number}", index, control_plane=False)
        self.proxy_address = self._new_address()
        self._add("proxy", "--kubeconfig", self.kubeconfig, "--listen", self.proxy_address)

    @property
    def proxy(self) -> DaemonProcess:
        return self.daemons["proxy"]
