"""A whole cluster on loopback: the real daemons as processes, around stand-ins for the rest.

    with Stack(control_planes=2, workers=1, parts=["tunnel", "agent"]) as stack:
        stack.control_planes[0].tunnel.restart().wait_ready()

Entering starts everything and waits until it is ready. To set the scene first, change the store
or a daemon's `command` before entering; to start daemons by hand, pass `autostart=False`.
"""

from __future__ import annotations

import subprocess
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Self

from demo import objects
from demo.authority import Authority, Identity
from demo.balancer import Backend, Balancer
from demo.client import DOOR_NAME, TIMEOUT, Client, dial, dial_door
from demo.daemon import KUBEGATE, DaemonProcess, ready_control_planes
from demo.hosts import ControlPlane, Host, Plan, Worker
from demo.serving import Server
from demo.store import Store
from demo.waiting import eventually
from demo.workspace import Workspace
from kubegate.wire.address import HostPort

PARTS = ("gate", "tunnel", "agent", "proxy")
# From a range kept for documentation. It appears in PROXY headers only and is never dialled.
OUTSIDER = "203.0.113.7"


class Stack:
    """The hosts, the balancer and the CA of one stand-in cluster.

    Without "gate" among the parts, the API servers listen on the nodes' addresses themselves.
    `flags` adds to a part's command line on every host: {"gate": ["--mode", "audit"]}.
    """

    def __init__(
        self,
        control_planes: int = 3,
        workers: int = 2,
        *,
        parts: Collection[str] = PARTS,
        flags: Mapping[str, Sequence[object]] | None = None,
        autostart: bool = True,
        kubeadm_keys: bool = False,
    ) -> None:
        if unknown := {*parts, *(flags or {})} - set(PARTS):
            raise ValueError(f"no such part: {', '.join(sorted(unknown))}")
        self.workspace = Workspace()
        self.dir = self.workspace.dir
        self.authority = Authority(self.dir / "pki", kubeadm_keys=kubeadm_keys)
        self.store = Store()
        self.plan = Plan(self.workspace, self.authority, self.store, parts, flags or {})
        self.control_planes: list[ControlPlane] = []
        self.workers: list[Worker] = []
        self._autostart = autostart
        self.balancer = Balancer(self.plan.balancer, proxy_protocol="gate" in parts)
        self.store.put(objects.service_cidr("kubernetes", self.plan.service_cidr))
        for _ in range(control_planes):
            self.add_control_plane()
        for _ in range(workers):
            self.add_worker()

    def __enter__(self) -> Self:
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def hosts(self) -> list[Host]:
        return [*self.control_planes, *self.workers]

    @property
    def daemons(self) -> list[DaemonProcess]:
        return [daemon for host in self.hosts for daemon in host.daemons.values()]

    def add_control_plane(self) -> ControlPlane:
        """Register one more. In a running stack, call `start` on the result."""
        host = ControlPlane(self.plan, len(self.control_planes) + 1, len(self.hosts))
        self.control_planes.append(host)
        self.publish_endpoints(self.control_planes)
        self.balancer.add(Backend(host.address, host.probe if "gate" in host.daemons else None))
        return host

    def add_worker(self) -> Worker:
        """Register one more. In a running stack, call `start` on the result."""
        host = Worker(self.plan, len(self.workers) + 1, len(self.hosts))
        self.workers.append(host)
        return host

    def publish_endpoints(self, control_planes: Sequence[ControlPlane]) -> None:
        addresses = [host.ip for host in control_planes]
        self.store.put(objects.endpoints(addresses, self.plan.api_port))

    def reaches_every_node(self, via: ControlPlane) -> bool:
        """True, or the error of the first dial through this tunnel that fails."""
        for host in self.hosts:
            via.dial(host.kubelet.address).close()
        return True

    def wait_linked(self) -> None:
        """Wait until every node reaches every control plane. Readiness needs only one."""
        eventually(self._is_linked, "every node to reach every control plane")

    def _is_linked(self) -> bool:
        for daemon in self.daemons:
            daemon.require_running()
        proxies = [host.proxy for host in self.workers if "proxy" in host.daemons]
        tunnelled = {"tunnel", "agent"} <= set(self.plan.parts)
        return all(
            len(ready_control_planes(proxy.status())) == len(self.control_planes)
            for proxy in proxies
        ) and all(map(self.reaches_every_node, self.control_planes if tunnelled else ()))

    @cached_property
    def operator(self) -> Identity:
        return self.authority.admin()

    @cached_property
    def kubeconfig(self) -> Path:
        """An administrator's, straight to the first API server."""
        server = f"https://{self.control_planes[0].api.address}"
        return self.authority.kubeconfig("operator", self.operator, server)

    def client(
        self, address: HostPort, identity: Identity | None = None, timeout: float = TIMEOUT
    ) -> Client:
        """An API client with no ticket: for an API server, a gate, the balancer or a proxy."""
        context = self.authority.client_context(identity or self.operator)
        return Client(partial(dial, address, timeout), context)

    def ticket_client(self, ticket: str | None, source: str = OUTSIDER) -> Client:
        """An API client that comes from outside, by the balancer and the ticket door."""
        context = self.authority.client_context(self.operator)
        connect = partial(dial_door, self.balancer.address_for(source), context, ticket)
        return Client(connect, context, DOOR_NAME)

    def ticket(self, subject: str = "operator", *flags: object) -> str:
        """A ticket from `kubegate ticket issue`, signed with the key that the gates trust."""
        key = self.plan.ticket_key
        return self.kubegate("ticket", "issue", "--key", key, "--subject", subject, *flags).strip()

    def kubegate(self, *arguments: object) -> str:
        """Run a command that must succeed, and return what it printed."""
        command = [*KUBEGATE, *map(str, arguments)]
        result = subprocess.run(
            command, capture_output=True, text=True, timeout=2 * TIMEOUT, env=self.workspace.env
        )
        if result.returncode:
            raise ChildProcessError(f"kubegate {arguments[0]} failed: {result.stderr.strip()}")
        return result.stdout

    def close(self) -> None:
        self.workspace.close()
        for server in self._stand_ins():
            server.stop()

    def _stand_ins(self) -> list[Server]:
        return [*(server for host in self.hosts for server in host.stand_ins), self.balancer]

    def _start(self) -> None:
        for server in self._stand_ins():
            server.start()
        if not self._autostart:
            return
        for daemon in self.daemons:
            daemon.start()
        for daemon in self.daemons:
            daemon.wait_ready()
        eventually(
            lambda: all(backend.healthy for backend in self.balancer.backends),
            "the balancer to find every control plane ready",
        )
