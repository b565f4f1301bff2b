"""`kubegate proxy` as a daemon: its parts wired together, and what it says about itself."""

import time
from collections import Counter

from prometheus_client import CollectorRegistry

from kubegate.cluster.identity import node_name
from kubegate.runtime import log
from kubegate.runtime.errors import SettingError, describe
from kubegate.runtime.problem import Problem
from kubegate.runtime.status import Check, Row, Status, Timeline
from kubegate.runtime.tasks import Tasks
from kubegate.view.host import HostDaemons
from kubegate.view.model import PartName
from kubegate.wire.sockets import Acceptor, listen_tcp
from proxy.backend import Backend, BackendPath
from proxy.balancer_check import BalancerCheck
from proxy.choice import is_suspect
from proxy.clients import ClientTable
from proxy.credentials import ProxyCredentials
from proxy.health import SERVING, BackendState
from proxy.metrics import ProxyCollector
from proxy.pool import BackendPool
from proxy.settings import ProxySettings
from proxy.sightings import observe

_BALANCER_CURE = (
    "Restore the load balancer, which outsiders and joining nodes need. If it has moved, give the "
    "proxy --balancer."
)
_CURES = {
    BackendState.UNVERIFIED: "Check that this node's certificate is valid, and the server's load.",
    BackendState.REFUSED: "Check that this Node exists, or give the proxy a --ticket-file.",
    BackendState.STOPPING: "Wait for it to restart.",
}


class ProxyDaemon:
    """Listens for clients, starts the backends' monitors, and reports status and metrics."""

    name = "proxy"

    def __init__(self, settings: ProxySettings) -> None:
        self._settings = settings
        self._timeline = Timeline()
        self._changes: Counter[BackendState] = Counter()
        self._credentials = ProxyCredentials(settings)
        self._pool = BackendPool(settings, self._credentials, self._on_change)
        self._clients = ClientTable(self._pool, settings.move_within, self._timeline)
        self._balancer_check = BalancerCheck(self._pool, self._timeline)
        self._listener: Acceptor | None = None
        self.host = HostDaemons(
            settings.state_dir,
            PartName.PROXY,
            lambda: observe(self._pool.backends, self._balancer_check),
        )
        self.registry = CollectorRegistry()
        self.registry.register(ProxyCollector(self._clients, self._changes))

    def start(self, tasks: Tasks) -> None:
        listen = self._settings.listen
        try:
            self._listener = Acceptor(listen_tcp(listen), self._clients.accept)
        except OSError as error:
            raise SettingError(f"cannot listen on --listen {listen}: {describe(error)}") from error
        log.info("listening", address=listen)
        self._pool.start(tasks)
        tasks.spawn("sweep", self._clients.keep_sweeping)
        tasks.spawn_for_peer("check the balancer", self._balancer_check.run)

    def drain(self) -> None:
        if self._listener is not None:
            self._listener.close()
        self._clients.drain(self._settings.drain_timeout)

    def checks(self) -> list[Check]:
        backends = [backend for backend in self._pool.backends if not backend.retired]
        if serving := [str(backend) for backend in backends if backend.health.state in SERVING]:
            return [Check("control-plane", True, f"serving: {', '.join(serving)}")]
        why = "; ".join(map(_describe_state, backends)) or self._why_none_is_known()
        return [Check("control-plane", False, why)]

    def status(self) -> Status:
        clients = self._clients
        backends = sorted(self._pool.backends, key=lambda b: (b.is_balancer, b.address))
        direct = [backend for backend in backends if not (backend.is_balancer or backend.retired)]
        return Status(
            node=node_name(self._credentials.node.certificate()),
            warnings=self._warnings(direct),
            figures={
                "listening_on": str(self._settings.listen),
                "control_planes": len(direct),
                "serving": sum(backend.health.state in SERVING for backend in direct),
                "connections": len(clients),
                "clients_served": clients.outcomes["served"],
                "clients_moved": clients.moved.total(),
                "relayed_bytes": clients.bytes_up + clients.bytes_down,
            },
            tables={"control_planes": [_row(b, self._balancer_check) for b in backends]},
            certificates=self._credentials.node.certificates("client"),
            timeline=list(self._timeline),
        )

    def _on_change(self, path: BackendPath) -> None:
        self._clients.sweep_soon()
        if not (path.detached or path.backend.retired):
            health = path.health
            self._changes[health.state] += 1
            self._timeline.add(_describe_state(path.backend))
            (log.warning if is_suspect(health) else log.info)(
                "control plane changed",
                control_plane=path.backend,
                state=health.state,
                detail=health.detail or None,
            )

    def _why_none_is_known(self) -> str:
        settings, credentials = self._settings, self._credentials.node
        if credentials.kubeconfig() is None:
            return f"{credentials.problem}; before a join, give --balancer and --ca-file"
        return f"{settings.kubeconfig} names only this proxy; give --balancer or --server"

    def _warnings(self, direct: list[Backend]) -> list[str]:
        credentials = self._credentials.node
        # Before a join --ca-file stands in, and a missing kubeconfig is no fault.
        stood_in = self._settings.ca_file and credentials.kubeconfig_missing
        problems = [None if stood_in else credentials.problem, self._credentials.ticket_problem]
        unwell = [
            b for b in direct if is_suspect(b.health) or b.health.state is BackendState.UNVERIFIED
        ]
        warnings = [*filter(None, problems), *self._pool.problems, *map(_unwell, unwell)]
        if [b.is_balancer for b in self._pool.backends if b.health.state in SERVING] == [True]:
            text = "Only the balancer serves, so this node would not outlast its failure"
            warnings.append(Problem(text, "Open each control plane's own address to this node."))
        for balancer in (backend for backend in self._pool.backends if backend.is_balancer):
            health = balancer.health
            failure = self._balancer_check.failure_of(balancer)
            if failure or is_suspect(health):
                state = f"unreachable: {failure}" if failure else f"{health.state}: {health.detail}"
                text = f"the balancer ({balancer.address}) is {state}"
                warnings.append(Problem(text, _BALANCER_CURE))
        return warnings


def _describe_state(backend: Backend) -> str:
    health = backend.health
    return f"{backend} is {health.state}" + (f": {health.detail}" if health.detail else "")


def _unwell(backend: Backend) -> Problem:
    where = backend.name or backend.address.host
    usual = f"Run `kubegate doctor` on {where}. If it is gone for good, delete its Node."
    return Problem(_describe_state(backend), _CURES.get(backend.health.state, usual))


def _row(backend: Backend, check: BalancerCheck) -> Row:
    checked = check.has_checked(backend)
    row = {**_health_row(backend), "checked_at": check.checked_at if checked else None}
    if failure := check.failure_of(backend):
        state = BackendState.UNREACHABLE
        return {**row, "ok": False, "state": state, "since": check.changed_at, "detail": failure}
    if backend.health.state is BackendState.STANDBY:
        return {**row, "detail": "it accepts connections" if checked else "not checked yet"}
    return row


def _health_row(backend: Backend) -> Row:
    health, path = backend.health, backend.path
    well = not is_suspect(health) and health.state is not BackendState.CONNECTING
    return {
        "name": "balancer" if backend.is_balancer else backend.name or backend.address.host,
        "ok": well or backend.retired,
        "state": "retired" if backend.retired else str(health.state),
        "since": time.time() - (time.monotonic() - health.since),
        "address": str(backend.address),
        "kind": None if path is None else "gate" if path.link else "API server",
        "route": _route(path),
        "connections": backend.clients,
        "probe_seconds": health.round_trip if path else None,
        "detail": health.detail,
    }


def _route(path: BackendPath | None) -> str | None:
    """The way that a new client takes to a gate."""
    if path is None or path.link is None:
        return None
    return "relay" if path.usable_relays else "link"
