"""The gate's main process: its ports, its own share of the traffic, and the one view of it all."""

import os
import signal
import socket
import time
from collections.abc import Callable

import gevent
from prometheus_client import CollectorRegistry

from gateway.gate.crew import Crew
from gateway.gate.engine import Departure, Engine
from gateway.gate.handover import Succession
from gateway.gate.metrics import GateCollector
from gateway.gate.overview import MAX_NAMED_PEERS, Overview, status_of
from gateway.gate.peers import header_problems, is_turned_away
from gateway.gate.ports import FLOATING_RETRY_SECONDS, Ports
from gateway.gate.probe import ProbePort
from gateway.gate.report import combine
from gateway.gate.settings import Settings, warnings
from kubegate.runtime import log
from kubegate.runtime.errors import describe
from kubegate.runtime.status import Check, Status
from kubegate.runtime.systemd import Notifier, inherited_sockets
from kubegate.runtime.tasks import Greenlet, Tasks, spawn_job
from kubegate.wire.address import HostPort
from kubegate.wire.sockets import Listener


class Gate:
    """`on_replaced` runs when a successor has the ports, and must free the admin addresses too."""

    name = "gate"

    def __init__(self, settings: Settings, on_replaced: Callable[[], None]) -> None:
        self._settings, self._on_replaced = settings, on_replaced
        self._engine = Engine(settings)
        self._crew = Crew(settings, self._engine.timeline, lambda: self._engine.peers.probers)
        self._probe = ProbePort(
            self._engine.serving, settings.balancers, self._takes_connections, self._engine.peers
        )
        self._probe_listeners: list[Listener] = []
        self._succession = Succession(settings.state_dir, settings.addresses[0])
        needed = [*settings.addresses, *settings.probe_addresses]
        self._ports = Ports(needed, self._succession, settings.floating_addresses)
        self._ports.adopt(inherited_sockets())
        self._environment = dict(os.environ)  # While it still names the service manager.
        self._notifier = Notifier(dict(os.environ))
        self._opening: Greenlet | None = None
        self._upgrade: Greenlet | None = None
        self._open = self._draining = self._stopping = False
        self.registry = CollectorRegistry()
        self.registry.register(GateCollector(self._overview))

    def start(self, tasks: Tasks) -> None:
        self._ports.bind()
        self._engine.start(tasks)
        self._opening = tasks.spawn("open the ports", self._open_ports, tasks)
        gevent.signal_handler(signal.SIGHUP, self._on_hangup)

    def drain(self) -> None:
        self._draining = True
        gevent.killall([job for job in (self._opening, self._upgrade) if job is not None])
        replaced = self._succession.hand_over(list(self._ports.held.values()))
        self._stopping = not replaced  # A probe that we accepted last still gets the truth.
        if replaced:
            self._close_probe_port()
            self._on_replaced()
        delay = self._settings.shutdown_delay if self._probe.probed_lately else 0.0
        departure = Departure(replaced, delay)
        self._crew.dismiss(departure)
        self._engine.drain(departure)
        self._crew.wait()

    def checks(self) -> list[Check]:
        state = self._engine.monitor.state
        waiting = "; ".join(self._obstacles()) or "starting"
        return [
            Check("listening", self._open, "" if self._open else waiting),
            Check("api-server", state.ready, state.detail),
            self._check_balancer(),
        ]

    def status(self) -> Status:
        return status_of(self._overview())

    def _check_balancer(self) -> Check:
        """The health port ignores this: a balancer that it sent away could never show a cure."""
        engine, others, now = self._engine, self._crew.last_reports(), time.time()
        tables = [engine.peers.rows, *(report.totals.peers for report in others)]
        if not any(is_turned_away(stats, now) for table in tables for stats in table.values()):
            return Check("balancer", True)
        whole = combine([engine.report(), *others])
        found = header_problems(whole.totals.peers, whole.connected, self._settings.balancers, now)
        certain = [problem.explanation for problem in found if problem.certain]
        return Check("balancer", not certain, "; ".join(certain[:MAX_NAMED_PEERS]))

    def _takes_connections(self) -> bool:
        return self._open and not self._stopping and self._engine.monitor.state.ready

    def _open_ports(self, tasks: Tasks) -> None:
        settings = self._settings
        self._engine.warm_up()
        self._ports.serve(settings.addresses, self._accept)
        self._open = True
        sockets = [sock for at, sock in self._ports.held.items() if at.port == settings.port]
        try:
            self._succession.open()
        except OSError as error:
            log.warning("no successor can take the ports over", cause=describe(error))
        self._notifier.store_sockets(sockets)
        self._crew.start(tasks, sockets)
        self._ports.serve(settings.probe_addresses, self._accept)
        self._ports.serve(settings.floating_addresses, self._accept, FLOATING_RETRY_SECONDS)

    def _accept(self, address: HostPort, sock: socket.socket) -> None:
        if address.port == self._settings.port:
            self._engine.accept_from(sock)
        else:
            self._probe_listeners.append(Listener(sock, self._probe.serve))

    def _close_probe_port(self) -> None:
        while self._probe_listeners:
            self._probe_listeners.pop().close()

    def _on_hangup(self) -> None:
        if self._open and not self._draining and self._upgrade is None:
            self._upgrade = spawn_job("upgrade", self._make_way)
        else:
            log.warning("reload ignored: the gate is starting, stopping or already reloading")

    def _make_way(self) -> None:
        log.info("starting a successor")
        try:
            pid = self._succession.summon(self._environment)
        except OSError as error:
            log.error("the successor did not start, so this gate stays", cause=describe(error))
            self._engine.timeline.add(f"A reload failed: {describe(error)}")
            self._upgrade = None
            return
        self._notifier.send(f"MAINPID={pid}")
        signal.raise_signal(signal.SIGTERM)

    def _obstacles(self) -> list[str]:
        obstacles = self._ports.obstacles.items()
        return [f"cannot listen on {address} yet: {cause}" for address, cause in obstacles]

    def _overview(self) -> Overview:
        engine = self._engine
        others = self._crew.reports()
        own = engine.report()
        own.warnings += [*self._obstacles(), *warnings(self._settings)]
        return Overview(
            mode=self._settings.mode,
            balancers=self._settings.balancers,
            report=combine([own, *others]),
            api_server_ready=engine.monitor.state.ready,
            method=engine.monitor.method,
            probes=self._probe.results,
            nodes=len(engine.topology.nodes),
            ticket_keys=len(engine.policies.policy.keys),
            workers=self._crew.rows(own),
            worker_restarts=self._crew.restarts,
            certificates=[
                *engine.serving.certificates("serving"),
                *engine.credential.certificates("client", with_ca=False),
            ],
            timeline=list(engine.timeline),
        )
