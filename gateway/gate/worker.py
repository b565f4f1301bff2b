"""Worker processes, which share port 6443 with the main process, and the pool that runs them.

The main process starts a worker as `python -m gateway.gate.worker` and sends it the Settings. After
that None asks for a ProcessReport, a DrainPlan for a drain, and a frozenset names the peers that
probe. After an upgrade the two may be of different releases, so all of this is a fixed format.
"""

import dataclasses
import io
import os
import pickle
import pkgutil
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import gevent
from gevent import subprocess
from gevent.event import Event
from prometheus_client import CollectorRegistry

from gateway.gate.balancer import Balancers, ProxyProtocol
from gateway.gate.connections import ConnectionEvent
from gateway.gate.report import AuditEntry, ProcessReport, Totals
from gateway.gate.rules import AdmitReason, GateRoute, GateVerdict, RefusalReason
from gateway.gate.server import DrainPlan, GateServer
from gateway.gate.settings import Mode, Settings
from gateway.tickets.ticket import Ticket
from gateway.tickets.verify import Reason
from kubegate.cluster.topology import Bounds
from kubegate.runtime import log
from kubegate.runtime.backoff import Backoff
from kubegate.runtime.daemon import run
from kubegate.runtime.errors import describe
from kubegate.runtime.status import Check, Row, Status, Timeline
from kubegate.runtime.tasks import Greenlet, Tasks
from kubegate.wire.address import HostPort, IPAddress
from kubegate.wire.sockets import Socket, deadline

REPORT_SECONDS = 2.0  # What a killed worker counted since its last report is lost.
FRESH_REPORT_SECONDS = 1.0  # After this a scrape makes do with a worker's last report.
HUNG_SECONDS = 15.0
START_SECONDS = 60.0
REAP_SECONDS = 2.0  # A killed worker that waits for a hung disk cannot exit until the disk answers.
_DRAINING_REPORT_SECONDS = 0.1  # So that the main process soon sees a worker's exit.

# The classes that a message may hold, under the names that release 0.1.0 looks for. A message can
# gain fields that have defaults, but no class: a main process of that release could not load it.
_CLASSES: dict[str, type] = {
    "gateway.gate.engine:Departure": DrainPlan,
    "gateway.gate.ledger:Event": ConnectionEvent,
    "gateway.gate.report:Audited": AuditEntry,
    "gateway.gate.report:Report": ProcessReport,
    "gateway.gate.report:Totals": Totals,
    "gateway.gate.settings:Settings": Settings,
    "gateway.gate.source:Balancers": Balancers,
    "gateway.gate.source:ProxyProtocol": ProxyProtocol,
    "gateway.gate.verdict:Fault": RefusalReason,
    "gateway.gate.verdict:Ground": AdmitReason,
    "gateway.gate.verdict:Mode": Mode,
    "gateway.gate.verdict:Route": GateRoute,
    "gateway.gate.verdict:Verdict": GateVerdict,
    "gateway.tickets.ticket:Ticket": Ticket,
    "gateway.tickets.verify:Reason": Reason,
    "kubegate.cluster.topology:Bounds": Bounds,
    "kubegate.wire.address:HostPort": HostPort,
}
_CLASS_NAMES = {cls: name for name, cls in _CLASSES.items()}


class _MessagePickler(pickle.Pickler):
    """Writes each of _CLASSES as a lookup of its fixed name, which any release can run."""

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, type) and obj in _CLASS_NAMES:
            return pkgutil.resolve_name, (_CLASS_NAMES[obj],)
        if isinstance(obj, Reason | ConnectionEvent):  # An earlier release may lack the member.
            return str, (obj.value,)
        return NotImplemented


class _MessageUnpickler(pickle.Unpickler):
    """Finds each of _CLASSES by its fixed name, whether written plainly or as a lookup."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("pkgutil", "resolve_name"):
            return _CLASSES.__getitem__
        return _CLASSES.get(f"{module}:{name}") or super().find_class(module, name)


def _add_missing_fields(report: ProcessReport) -> None:
    """Give their defaults to the fields that a worker of an earlier release does not send."""
    parts: list[Any] = [report, report.totals, *report.totals.audit.values()]
    for part in parts:
        for field in dataclasses.fields(part):
            if not hasattr(part, field.name):
                make = field.default_factory
                value = field.default if make is dataclasses.MISSING else make()
                object.__setattr__(part, field.name, value)


class WorkerChannel:
    """One end of the socket pair between the main process and a worker.

    Messages are pickles, which is safe because no other process can reach the pair.
    """

    def __init__(self, descriptor: int) -> None:
        self._sock = Socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, descriptor)
        self._incoming = self._sock.makefile("rb")

    def send(self, message: object) -> None:
        pickled = io.BytesIO()
        _MessagePickler(pickled).dump(message)
        self._sock.sendall(pickled.getvalue())

    def receive(self) -> Any:
        """Wait for the next message. Every failure is an OSError."""
        try:
            message = _MessageUnpickler(self._incoming).load()
        except (EOFError, pickle.UnpicklingError):
            raise ConnectionAbortedError("the other process has gone") from None
        except (ImportError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise ConnectionAbortedError(f"its message cannot be read: {error!r}") from None
        if isinstance(message, ProcessReport):
            _add_missing_fields(message)
        return message

    def close(self) -> None:
        self._incoming.close()
        self._sock.close()


class WorkerProcess:
    """The Daemon that a worker runs. It has no admin port: the main process shows its reports."""

    name = "gate worker"

    def __init__(
        self, settings: Settings, channel: WorkerChannel, sockets: list[socket.socket]
    ) -> None:
        self.registry = CollectorRegistry()
        self._channel, self._sockets = channel, sockets
        self._server = GateServer(settings)
        self._plan: DrainPlan | None = None

    def start(self, tasks: Tasks) -> None:
        self._server.start(tasks)
        tasks.spawn("answer the main process", self._serve)

    def drain(self) -> None:
        self._plan = self._plan or DrainPlan()
        self._server.drain(self._plan)

    def checks(self) -> list[Check]:
        return []

    def status(self) -> Status:
        return Status()

    def _serve(self) -> None:
        """Begin accepting, and then act on the main process's messages."""
        self._server.warm_up()
        while self._sockets:
            self._server.accept_from(self._sockets.pop())
        try:
            while True:
                message = self._channel.receive()
                if isinstance(message, DrainPlan):
                    self._begin_drain(message)
                elif isinstance(message, frozenset):
                    self._server.peers.follow_probers(message, time.time())
                else:
                    self._channel.send(self._server.report())
        except OSError:
            # The main process was killed. The one that takes its place needs the port.
            self._server.stop_accepting()
            self._begin_drain(DrainPlan())

    def _begin_drain(self, plan: DrainPlan) -> None:
        if self._plan is None:
            self._plan = plan
            signal.raise_signal(signal.SIGTERM)


class _WorkerState:
    """What the pool knows of one worker. It outlasts the process, and serves its replacement."""

    def __init__(self) -> None:
        self.pid: int | None = None
        self.since = time.time()
        self.report: ProcessReport | None = None
        self.poll_now = Event()
        self.reported = Event()


class WorkerPool:
    """Starts the workers, replaces one that dies or hangs, and gathers their reports.

    `probers` returns the peers that probe the health port, which only the main process serves.
    """

    def __init__(
        self,
        settings: Settings,
        timeline: Timeline,
        probers: Callable[[], frozenset[IPAddress]] = frozenset,
    ) -> None:
        self._settings, self._timeline, self._probers = settings, timeline, probers
        self._workers = [_WorkerState() for _ in range(settings.workers - 1)]
        self._supervisors: list[Greenlet] = []
        self._plan: DrainPlan | None = None
        self._ended = ProcessReport()  # The totals of workers that have been replaced.
        self._since = time.time()
        self.restarts = 0

    def start(self, tasks: Tasks, sockets: Sequence[socket.socket]) -> None:
        """Start the workers, each of which accepts on all of `sockets`."""
        self._supervisors += [
            tasks.spawn("supervise a worker", self._supervise, worker, sockets)
            for worker in self._workers
        ]

    def drain(self, plan: DrainPlan) -> None:
        """Tell every worker to drain and exit, without waiting for it."""
        self._plan = plan
        for worker in self._workers:
            worker.poll_now.set()

    def wait(self) -> None:
        """Wait for the workers to exit. Each drain is bounded, and a hung worker is killed."""
        gevent.joinall(self._supervisors)

    def reports(self) -> list[ProcessReport]:
        """Ask every worker for a fresh report, and wait a moment for the answers."""
        asked = [worker for worker in self._workers if worker.report is not None]
        for worker in asked:
            worker.reported.clear()
            worker.poll_now.set()
        if asked:
            gevent.wait([worker.reported for worker in asked], timeout=FRESH_REPORT_SECONDS)
        return self.last_reports()

    def last_reports(self) -> list[ProcessReport]:
        """The reports at hand, which are asked for every REPORT_SECONDS."""
        return [self._ended, *(worker.report for worker in self._workers if worker.report)]

    def rows(self, own: ProcessReport) -> list[Row]:
        """The status table of processes. The first row is the main one, whose report is `own`."""
        processes = [
            (os.getpid(), self._since, own),
            *((worker.pid, worker.since, worker.report) for worker in self._workers),
        ]
        return [
            {
                "worker": number,
                "ok": report is not None,
                "state": "serving" if report else "starting",
                "pid": pid,
                "since": since,
                "open_connections": report.open_by_route.total() if report else 0,
            }
            for number, (pid, since, report) in enumerate(processes, start=1)
        ]

    def _supervise(self, worker: _WorkerState, sockets: Sequence[socket.socket]) -> None:
        """Run one process after another until the pool drains."""
        backoff = Backoff(0.1, 10)
        while self._plan is None:
            try:
                self._run_process(worker, sockets)
            except OSError as error:
                cause = describe(error)
            if worker.report is not None:
                backoff.reset()
                self._ended.totals.add(worker.report.totals)
            pid, worker.pid, worker.report = worker.pid, None, None
            worker.reported.set()
            if self._plan is None:
                self.restarts += 1
                log.error("a worker ended, and will be replaced", pid=pid, cause=cause)
                self._timeline.add(f"Worker process {pid} ended: {cause}")
                worker.poll_now.clear()
                worker.poll_now.wait(backoff.next())

    def _run_process(self, worker: _WorkerState, sockets: Sequence[socket.socket]) -> None:
        """Start a process, and poll it until it exits or hangs. Always ends with an OSError."""
        ours, theirs = socket.socketpair()
        with ours, theirs, deadline(START_SECONDS, "its start"):
            descriptors = [sock.fileno() for sock in (theirs, *sockets)]
            command = [sys.executable, "-P", "-m", __name__, *map(str, descriptors)]
            process = subprocess.Popen(command, pass_fds=descriptors)
            channel = WorkerChannel(ours.detach())
        worker.pid, worker.since = process.pid, time.time()
        try:
            channel.send(self._settings)
            self._poll(worker, channel)
        finally:
            channel.close()
            with suppress(ProcessLookupError):
                process.kill()
            with suppress(subprocess.TimeoutExpired):
                process.wait(REAP_SECONDS)

    def _poll(self, worker: _WorkerState, channel: WorkerChannel) -> None:
        while True:
            worker.poll_now.clear()
            with deadline(HUNG_SECONDS if worker.report else START_SECONDS, "its report"):
                if self._plan:
                    channel.send(self._plan)
                if worker.report and worker.report.follows_probers:
                    channel.send(self._probers())
                channel.send(None)
                worker.report = channel.receive()
            if not worker.poll_now.is_set():  # Else this report was made before it was asked for.
                worker.reported.set()
            worker.poll_now.wait(_DRAINING_REPORT_SECONDS if self._plan else REPORT_SECONDS)


def main() -> int:
    """Run a worker. The arguments are descriptors: the channel's, then the listening sockets'."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    control, *listening = map(int, sys.argv[1:])
    channel = WorkerChannel(control)
    settings: Settings = channel.receive()
    log.configure(settings.log_format, settings.log_level)
    with log.queued():
        return run(WorkerProcess(settings, channel, [socket.socket(fileno=fd) for fd in listening]))


if __name__ == "__main__":
    sys.exit(main())
