"""How fast a proxy's clients get over the loss of a control plane or of the balancer."""

import os
import select
import signal
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from http.client import HTTPException

from demo.client import TIMEOUT, Client
from demo.polling_client import PollingClient, who_answers
from demo.stack import Stack
from demo.waiting import WaitError, eventually
from demo.workspace import Process
from kubegate.wire.address import HostPort
from loadtest.bench.latency import move_behind_delay
from loadtest.bench.report import Row, Settings, Table, spread, time_until
from loadtest.bench.rigs import listening
from proxy.choice import MOVE_WINDOW

# Two for each of three control planes, since the proxy spreads them.
CLIENTS = 6
# Connections that are closed for one fault are closed this close together.
AFTERMATH_SECONDS = MOVE_WINDOW + 0.3
WATCHED_SECONDS = 10
SLOW_ROUND_TRIP_SECONDS = 0.2
ARRANGEMENTS = {"gates": ["gate", "proxy"], "bare API servers": ["proxy"]}

FAULT_HEADER = [
    *("", "held connections closed, median s", "worst s", f"most closed, of {CLIENTS}"),
    *("slowest new one s", "new ones failed"),
]
CALM_HEADER = ["", "requests", "failed", "longest gap s", "quiet connections closed"]


@dataclass(frozen=True)
class Fault:
    name: str
    begin: Callable[[], object]
    end: Callable[[], object]


@dataclass(frozen=True)
class Scene:
    """A proxy before three control planes. `reset` waits until it uses all three again."""

    name: str
    client: Callable[[], Client]
    reset: Callable[[], object]

    def survive(self, fault: Fault, rounds: int) -> Row:
        times, counts = zip(*(self._close_held(fault) for _ in range(rounds)), strict=True)
        with self._suffering(fault), ThreadPoolExecutor(CLIENTS) as pool:
            new = list(pool.map(lambda _: self._try_once(), range(CLIENTS)))
        slowest, failed = max(filter(None, new), default=None), new.count(None)
        return [f"{self.name}: {fault.name}", *spread(times), max(counts), slowest, failed]

    def keep_calm(self, fault: Fault) -> Row:
        """Counts the damage from a fault that should do none."""
        with ExitStack() as clients:
            quiet = self._hold(clients)
            busy = [clients.enter_context(PollingClient(self.client())) for _ in range(CLIENTS)]
            eventually(lambda: all(traffic.outcomes for traffic in busy), "the first answers")
            since = time.monotonic()
            with self._suffering(fault):
                time.sleep(WATCHED_SECONDS)
                answers = sum(len(traffic.answers(since)) for traffic in busy)
                errors = sum(len(traffic.errors(since)) for traffic in busy)
                gap = max(traffic.longest_gap(since) for traffic in busy)
                closed = len(_closed(quiet, 0))
                clients.close()
        return [f"{self.name}: {fault.name}", answers + errors, errors, gap, closed]

    @contextmanager
    def _suffering(self, fault: Fault) -> Iterator[None]:
        fault.begin()
        yield
        fault.end()
        self.reset()

    def _hold(self, cleanup: ExitStack) -> list[Client]:
        clients = [cleanup.enter_context(self.client()) for _ in range(CLIENTS)]
        for client in clients:
            who_answers(client)
        return clients

    def _close_held(self, fault: Fault) -> tuple[float, int]:
        """When the last was closed, and how many were. They stay quiet, as on a watch."""
        with ExitStack() as cleanup:
            held = self._hold(cleanup)
            began, ended = time.monotonic(), None
            with self._suffering(fault):
                while closed := _closed(held, AFTERMATH_SECONDS if ended else TIMEOUT):
                    ended = time.monotonic()
                    held = [client for client in held if client not in closed]
                for client in held:
                    who_answers(client)
        if ended is None:
            raise WaitError(f"{self.name}: {fault.name}: no connection was closed")
        return ended - began, CLIENTS - len(held)

    def _try_once(self) -> float | None:
        """The seconds that a new connection takes to get an answer, or None if it fails."""
        began = time.monotonic()
        try:
            self.ask()
        except (OSError, HTTPException):
            return None
        return time.monotonic() - began

    def ask(self) -> str:
        with self.client() as client:
            return who_answers(client)


def _closed(clients: list[Client], wait: float) -> list[Client]:
    """A quiet connection becomes readable only by ending."""
    return select.select(clients, [], [], wait)[0] if clients else []


def _scene(name: str, stack: Stack) -> Scene:
    worker = stack.workers[0]

    def reset() -> None:
        # A new proxy has no memory of failures, which would keep clients off a control plane.
        worker.proxy.restart().wait_ready()
        stack.wait_linked()

    stack.wait_linked()
    return Scene(name, partial(stack.client, worker.proxy_address, worker.identity), reset)


def failover(settings: Settings) -> Iterator[Table]:
    """A control plane frozen, killed or unready; a boot in the dark."""
    rows: list[Row] = []
    boots: list[Row] = []
    for name, parts in ARRANGEMENTS.items():
        with Stack(3, 1, parts=parts) as stack:
            scene, host = _scene(name, stack), stack.control_planes[0]
            readiness = partial(setattr, host.api, "ready")
            faults = [
                Fault("a control plane frozen", host.freeze, host.thaw),
                Fault("killed", host.kill, host.start),
                Fault("unready", partial(readiness, False), partial(readiness, True)),
            ]
            if "gate" in parts:
                faults.append(Fault("only its API server frozen", host.api.freeze, host.api.thaw))
            rows += [scene.survive(fault, settings.rounds) for fault in faults]
            stack.balancer.freeze()
            host.freeze()
            boots.append([name, *spread([_boot(stack, scene) for _ in range(settings.rounds)])])
    yield Table("Failover", FAULT_HEADER, rows)
    title = "A proxy boots with the balancer and one control plane dark"
    yield Table(title, ["seconds from its launch to an answer", "median", "worst"], boots)


def _boot(stack: Stack, scene: Scene) -> float:
    stack.workers[0].proxy.restart()
    return time_until(scene.ask)


def calm(settings: Settings) -> Iterator[Table]:
    """No harm from a dead balancer, and no false alarm under CPU load or delay."""
    rows: list[Row] = []
    for name, parts in ARRANGEMENTS.items():
        with Stack(3, 1, parts=parts) as stack:
            scene, balancer = _scene(name, stack), stack.balancer
            rows += [
                scene.keep_calm(Fault("the balancer killed", balancer.stop, balancer.start)),
                scene.keep_calm(_cpu_load(stack)),
            ]
            delay = _sudden_delay(stack)
            scene.reset()
            rows.append(scene.keep_calm(delay))
    yield Table(f"What should do no harm, for {WATCHED_SECONDS} s each", CALM_HEADER, rows)


def _cpu_load(stack: Stack) -> Fault:
    spin = [sys.executable, "-c", "while True: pass"]
    count = 4 * len(os.sched_getaffinity(0))
    spinners = [Process(stack.workspace, f"spinner-{number}", spin) for number in range(count)]

    def on_each(action: Callable[[Process], object]) -> Callable[[], object]:
        return lambda: list(map(action, spinners))

    return Fault("four busy processes a core", on_each(Process.start), on_each(Process.kill))


def _sudden_delay(stack: Stack) -> Fault:
    """It sets in under a proxy that is used to a short path, when a false alarm is likeliest."""
    lines = _insert_delay_lines(stack)

    def switch() -> None:
        for line in lines:
            line.signal(signal.SIGUSR1)

    switch()
    return Fault(f"a sudden {SLOW_ROUND_TRIP_SECONDS * 1000:g} ms round trip", switch, switch)


def _insert_delay_lines(stack: Stack) -> list[Process]:
    if "gate" in stack.plan.parts:
        lines = move_behind_delay(stack, "gate", SLOW_ROUND_TRIP_SECONDS)
        for host in stack.control_planes:
            host.gate.start()
        return lines
    lines = []
    for host in stack.control_planes:
        host.api.stop()
        host.api.address = HostPort(host.spare_ip, host.address.port)
        hidden = host.api.start().address
        lines.append(listening(stack, "delay", host.address, hidden, SLOW_ROUND_TRIP_SECONDS))
    return lines
