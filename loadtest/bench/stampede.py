"""What a fleet of proxies does to its held connections when one control plane is in trouble."""

import random
import select
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from http.client import HTTPException
from typing import Self

from demo.client import Client, dial
from demo.hosts import ControlPlane
from demo.polling_client import who_answers
from demo.stack import Stack
from demo.waiting import eventually
from demo.workspace import Process
from kubegate.wire.address import HostPort
from loadtest.bench.failover import ARRANGEMENTS, Fault
from loadtest.bench.proxies import CONTROL_PLANES, LINKED
from loadtest.bench.report import Row, Settings, Table

NODES = 60
FIRST_PORT = 10_000
OPEN_INTERVAL = 0.01
PAUSE_SECONDS = 2
# Longer than the 6 s in which every connection to a failed control plane should be closed.
FAILED_SECONDS = 6.5
DOWN_SECONDS = 2
SLOW_SECONDS = 40
READYZ_DELAYS = (0.1, 0.5, 1.5, 2.1)
# Closes are still counted for this long after a fault has ended.
SETTLE_SECONDS = 1

HEADER = [
    *("", "held on it", "closed", "on the others", "first s", "median s", "last s"),
    *("most in one second", "times suspected"),
]


@dataclass(frozen=True)
class Trial:
    """A fault, and how long it lasts."""

    fault: Fault
    seconds: float


class HeldConnections:
    """Quiet connections that are each opened again when closed, as a kubelet's is.

    Each node holds as many as there are control planes, and its proxy puts one on each.
    """

    def __init__(
        self, nodes: int, client_of: Callable[[int], Client], ask: Callable[[Client], str]
    ) -> None:
        self._nodes, self._client_of, self._ask = nodes, client_of, ask
        self.servers: dict[int, str] = {}
        """Which control plane holds each open connection, by the connection's number."""
        self.closes: list[tuple[float, str]] = []
        """When each connection was closed, and which control plane held it."""
        self._stopping = threading.Event()
        self._threads: list[threading.Thread] = []

    def __enter__(self) -> Self:
        """Open one connection of every node at a time, so that each proxy counts the last one."""
        try:
            for _ in range(CONTROL_PLANES):
                for _ in range(self._nodes):
                    number = len(self._threads)
                    self._threads.append(threading.Thread(target=self._hold, args=(number,)))
                    self._threads[-1].start()
                    time.sleep(OPEN_INTERVAL)
                eventually(lambda: len(self.servers) == len(self._threads), "held connections")
        except BaseException:
            self.__exit__()
            raise
        self.closes.clear()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join()

    def _hold(self, number: int) -> None:
        while not self._stopping.wait(OPEN_INTERVAL):
            with self._client_of(number % self._nodes) as client, suppress(OSError, HTTPException):
                self.servers[number] = self._ask(client)
                ended = select.poll()  # A quiet connection becomes readable only by ending.
                ended.register(client.fileno(), select.POLLIN)
                while not ended.poll(250):
                    if self._stopping.is_set():
                        return
                self.closes.append((time.monotonic(), self.servers.pop(number)))


@dataclass(frozen=True)
class ProxyFleet:
    """Running proxies with their held connections."""

    held: HeldConnections
    log: Callable[[], str]

    def undergo(self, trial: Trial, victim: str) -> Row:
        """Run a trial against the control plane of that name, and give the cells of HEADER."""
        on_victim = list(self.held.servers.values()).count(victim)
        earlier, suspected = len(self.held.closes), self._suspicions()
        began = time.monotonic()
        trial.fault.begin()
        time.sleep(max(0.0, began + trial.seconds - time.monotonic()))
        trial.fault.end()
        time.sleep(SETTLE_SECONDS)
        closes = self.held.closes[earlier:]
        counts = [on_victim, len(closes), sum(server != victim for _, server in closes)]
        times = summarise(sorted(at - began for at, _ in closes))
        return [trial.fault.name, *counts, *times, self._suspicions() - suspected]

    def _suspicions(self) -> int:
        return self.log().count("control plane changed")


def summarise(times: Sequence[float]) -> Row:
    """The first, median and last of sorted times, and the most that fall in any one second."""
    if not times:
        return [None, None, None, 0]
    busiest = max(sum(start <= at < start + 1 for at in times) for start in times)
    return [times[0], times[len(times) // 2], times[-1], busiest]


def run_trials(
    start_fleet: Callable[[], AbstractContextManager[ProxyFleet]],
    trials: Sequence[Trial],
    victim: str,
) -> Iterator[Row]:
    """A row for each trial. A fleet that has moved is replaced, since it is slow to move again."""
    left = list(trials)
    while left:
        with start_fleet() as fleet:
            yield fleet.undergo(left.pop(0), victim)
            while left and not fleet.held.closes:
                yield fleet.undergo(left.pop(0), victim)


def stampede(settings: Settings) -> Iterator[Table]:
    """60 proxies, with a control plane paused, frozen, unready or killed, or all slow."""
    for name, parts in ARRANGEMENTS.items():
        with Stack(CONTROL_PLANES, 1, parts=[part for part in parts if part != "proxy"]) as stack:
            host = stack.control_planes[0]
            rows = list(run_trials(partial(_fleet, stack), _trials(stack, host), host.name))
        yield Table(f"{NODES} proxies before {name}", HEADER, rows)


def _trials(stack: Stack, host: ControlPlane) -> list[Trial]:
    readiness = partial(setattr, host.api, "ready")
    unready = Fault("unready for good", partial(readiness, False), partial(readiness, True))
    all_slow = f"every `/readyz` slow for {SLOW_SECONDS} s"
    return [
        Trial(Fault(f"paused for {PAUSE_SECONDS} s", host.freeze, host.thaw), PAUSE_SECONDS),
        Trial(Fault(all_slow, partial(_vary_delays, stack), partial(_end_delays, stack)), 0),
        Trial(Fault("frozen for good", host.freeze, host.thaw), FAILED_SECONDS),
        Trial(unready, FAILED_SECONDS),
        Trial(Fault("killed", host.kill, host.start), DOWN_SECONDS),
    ]


def _vary_delays(stack: Stack) -> None:
    rng = random.Random(3)
    for _ in range(SLOW_SECONDS // 2):
        for host in stack.control_planes:
            host.api.readyz_delay = rng.choice(READYZ_DELAYS)
        time.sleep(2)


def _end_delays(stack: Stack) -> None:
    for host in stack.control_planes:
        host.api.readyz_delay = 0
    time.sleep(max(READYZ_DELAYS))


@contextmanager
def _fleet(stack: Stack) -> Iterator[ProxyFleet]:
    worker = stack.workers[0]
    first = HostPort(worker.ip, FIRST_PORT)
    arguments = [worker.kubeconfig, stack.balancer.address, first, stack.dir / "proxies", NODES]
    command = [sys.executable, "-m", "loadtest.bench.proxies", *arguments]
    process = Process(stack.workspace, "proxies", command)
    context = stack.authority.client_context(worker.identity)
    process.log_path.unlink(missing_ok=True)

    def client_of(node: int) -> Client:
        return Client(partial(dial, HostPort(first.host, first.port + node)), context)

    try:
        process.start()
        eventually(lambda: LINKED in process.log(), "the proxies")
        with HeldConnections(NODES, client_of, who_answers) as held:
            yield ProxyFleet(held, process.log)
    finally:
        process.kill()
