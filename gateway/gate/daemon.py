"""The gate's main process: its sockets, its workers, the health port, reloads and the status."""

import os
import signal
import socket
import time
from collections.abc import Callable
from functools import partial

import gevent
from prometheus_client import CollectorRegistry

from gateway.gate.balancer import header_problems, is_turned_away
from gateway.gate.listeners import FLOATING_RETRY_SECONDS, Handover, ListeningSockets
from gateway.gate.probe import ProbePort
from gateway.gate.report import combine
from gateway.gate.server import DrainPlan, GateServer
from gateway.gate.settings import Settings, warnings
from gateway.gate.sightings import observe
from gateway.gate.status import MAX_NAMED_PEERS, GateCollector, GateSnapshot, status_of
from gateway.gate.upstream import is_listening
from gateway.gate.worker import WorkerPool
from kubegate.runtime import log
from kubegate.runtime.errors import describe
from kubegate.runtime.problem import with_cure
from kubegate.runtime.status import Check, Status
from kubegate.runtime.systemd import Notifier, inherited_sockets
from kubegate.runtime.tasks import Greenlet, Tasks, spawn_job
from kubegate.view.host import HostDaemons
from kubegate.view.model import PartName
from kubegate.view.reports import Observations
from kubegate.wire.address import HostPort
from kubegate.wire.sockets import Listener


class Gate:
    """The Daemon that `kubegate gate` runs. It serves a share of the traffic itself.

    `on_replaced` runs when a successor has the ports, and must free the admin addresses too.
    """

    name = "gate"

    def __init__(self, settings: Settings, on_replaced: Callable[[], None]) -> None:
        self._settings, self._on_replaced = settings, on_replaced
        self._server = GateServer(settings)
        self._pool = WorkerPool(settings, self._server.timeline, lambda: self._server.peers.probers)
        self._probe = ProbePort(
            self._server.serving, settings.balancers, self._is_ready_for_traffic, self._server.peers
        )
        self._probe_listeners: list[Listener] = []
        self._handover = Handover(settings.state_dir, settings.addresses[0])
        needed = [*settings.addresses, *settings.probe_addresses]
        self._sockets = ListeningSockets(
            needed,
            self._handover,
            settings.floating_addresses,
            partial(is_listening, settings.api_server),
        )
        self._sockets.adopt(inherited_sockets())
        self._environment = dict(os.environ)  # For a successor, before NOTIFY_SOCKET is removed.
        self._notifier = Notifier(dict(os.environ))
        self._opening: Greenlet | None = None
        self._reloading: Greenlet | None = None
        self._open = self._draining = self._stopping = False
        self.host = HostDaemons(settings.state_dir, PartName.GATE, self._observe)
        self.registry = CollectorRegistry()
        self.registry.register(GateCollector(self._snapshot))

    def start(self, tasks: Tasks) -> None:
        self._sockets.bind()
        self._server.start(tasks)
        self._opening = tasks.spawn("open the ports", self._open_ports, tasks)
        gevent.signal_handler(signal.SIGHUP, self._on_sighup)
        gevent.signal_handler(signal.SIGWINCH, self._notifier.release_sockets)

    def drain(self) -> None:
        """Hand the sockets to a successor if one stands by, and drain every process."""
        self._draining = True
        gevent.killall([job for job in (self._opening, self._reloading) if job is not None])
        replaced = self._handover.hand_over(list(self._sockets.held.values()))
        self._stopping = not replaced  # After a handover, a last probe must not get 503.
        if replaced:
            self._close_probe_port()
            self._on_replaced()
        delay = self._settings.shutdown_delay if self._probe.probed_lately else 0.0
        plan = DrainPlan(replaced, delay)
        self._pool.drain(plan)
        self._server.drain(plan)
        self._pool.wait()

    def checks(self) -> list[Check]:
        state = self._server.monitor.state
        waiting = "; ".join(self._bind_problems()) or "starting"
        return [
            Check("listening", self._open, "" if self._open else waiting),
            Check("api-server", state.ready, state.detail),
            self._check_balancer(),
        ]

    def status(self) -> Status:
        return status_of(self._snapshot())

    def _check_balancer(self) -> Check:
        """Fail while the balancer's connections are all turned away.

        The health port ignores this check. Otherwise no connection would come to clear it.
        """
        server, others, now = self._server, self._pool.last_reports(), time.time()
        tables = [server.peers.rows, *(report.totals.peers for report in others)]
        if not any(is_turned_away(stats, now) for table in tables for stats in table.values()):
            return Check("balancer", True)
        whole = combine([server.report(), *others])
        found = header_problems(whole.totals.peers, whole.connected, self._settings.balancers, now)
        certain = [problem.explanation for problem in found if problem.certain]
        return Check("balancer", not certain, "; ".join(certain[:MAX_NAMED_PEERS]))

    def _is_ready_for_traffic(self) -> bool:
        """The health port's answer."""
        return self._open and not self._stopping and self._server.monitor.state.ready

    def _open_ports(self, tasks: Tasks) -> None:
        """Serve each address as it becomes free, and start the workers once the gate listens."""
        settings = self._settings
        self._server.warm_up()
        self._sockets.serve(settings.addresses, self._accept)
        self._open = True
        sockets = [sock for at, sock in self._sockets.held.items() if at.port == settings.port]
        self._notifier.store_sockets(sockets)
        self._pool.start(tasks, sockets)
        try:
            self._handover.open()
        except OSError as error:
            log.warning("no successor can take the ports over", cause=describe(error))
        self._sockets.serve(settings.probe_addresses, self._accept)
        self._sockets.serve(settings.floating_addresses, self._accept, FLOATING_RETRY_SECONDS)

    def _accept(self, address: HostPort, sock: socket.socket) -> None:
        if address.port == self._settings.port:
            self._server.accept_from(sock)
        else:
            self._probe_listeners.append(Listener(sock, self._probe.serve))

    def _close_probe_port(self) -> None:
        while self._probe_listeners:
            self._probe_listeners.pop().close()

    def _on_sighup(self) -> None:
        if self._open and not self._draining and self._reloading is None:
            self._reloading = spawn_job("upgrade", self._reload)
        else:
            log.warning("reload ignored: the gate is starting, stopping or already reloading")

    def _reload(self) -> None:
        """Start a successor, and stop once it stands by. If it fails, this gate carries on."""
        log.info("starting a successor")
        try:
            pid = self._handover.spawn_successor(self._environment)
        except OSError as error:
            log.error("the successor did not start, so this gate stays", cause=describe(error))
            self._server.timeline.add(f"A reload failed: {describe(error)}")
            self._reloading = None
            return
        self._notifier.send(f"MAINPID={pid}")
        signal.raise_signal(signal.SIGTERM)

    def _bind_problems(self) -> list[str]:
        problems = self._sockets.problems.items()
        return [f"cannot listen on {address} yet: {cause}" for address, cause in problems]

    def _observe(self) -> Observations:
        server = self._server
        whole = combine([server.report(), *self._pool.last_reports()])
        policy, api_server = server.policies.policy, server.monitor.state
        return observe(self._settings, policy, api_server, whole, time.time())

    def _snapshot(self) -> GateSnapshot:
        server = self._server
        others = self._pool.reports()
        own = server.report()
        own.warnings += with_cure(self._bind_problems(), "`ss -ltnp` shows what holds the port.")
        own.warnings += with_cure(warnings(self._settings), "Correct --load-balancer.")
        return GateSnapshot(
            node=server.node,
            mode=self._settings.mode,
            balancers=self._settings.balancers,
            report=combine([own, *others]),
            api_server_ready=server.monitor.state.ready,
            method=server.monitor.method,
            probes=self._probe.results,
            nodes=len(server.topology.nodes),
            ticket_keys=len(server.policies.policy.keys),
            workers=self._pool.rows(own),
            worker_restarts=self._pool.restarts,
            certificates=[
                *server.serving.certificates("serving"),
                *server.credential.certificates("client", with_ca=False),
            ],
            timeline=list(server.timeline),
        )
