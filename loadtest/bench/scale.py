"""What the daemons cost at rest, and with thousands of links or connections."""

import json
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from http import HTTPStatus
from http.client import HTTPException
from typing import Any

from demo import objects
from demo.client import dial
from demo.daemon import DaemonProcess
from demo.serving import in_thread
from demo.stack import Stack
from demo.waiting import WaitError, eventually
from demo.workspace import Process
from kubegate.wire.address import HostPort
from loadtest.bench import workloads
from loadtest.bench.fleet import POD_CIDR, SimulatedNode
from loadtest.bench.report import MB, Row, Running, Settings, Table, cpu_seconds, memory, time_until
from loadtest.bench.rigs import api_rig, door_route, helper, tcp_route
from loadtest.bench.target import Service, greeting
from loadtest.bench.workloads import Route

FLEET_DEADLINE_SECONDS = 300
KB = 1e3
BURST = 4000
FLEET_HEADER = [
    *("", "links", "first linked s", "KB a link", "idle % of a core", "back after restart s"),
    *(
        "CPU s for that",
        "the simulator's",
        "slowest /healthz s",
        "failed /healthz",
        "links dropped",
    ),
    *("times called silent", "messages for one Node's change"),
]


def fleet(settings: Settings) -> Iterator[Table]:
    """One tunnel and one gate, each holding thousands of links."""
    rows = [_fleet(part, size, settings) for part in ("tunnel", "gate") for size in settings.links]
    note = "The simulator shares the machine with what it loads."
    yield Table("A fleet", FLEET_HEADER, rows, note)


def _fleet(part: str, size: int, settings: Settings) -> Row:
    stack = Stack(1, 0, parts=[part], flags={part: ["--pod-cidr", POD_CIDR]}, kubeadm_keys=True)
    host = stack.control_planes[0]
    daemon, address = host.daemons[part], host.address if part == "gate" else host.tunnel_address
    with stack:
        stack.balancer.stop()
        empty, health = memory([daemon]), HealthWatch(daemon)
        simulator = simulate(stack, part, address, size)
        with health.watched():
            first = time_until(
                lambda: tally_of(simulator)["linked"] == size, FLEET_DEADLINE_SECONDS
            )
            share = _core_share([[daemon]], settings.quiet_seconds)[0]
            cost = (memory([daemon]) - empty) / size / KB
            messages = _messages_for_a_change(stack, simulator, size)
        lost, killed_at = tally_of(simulator)["lost"], time.monotonic()
        simulated = cpu_seconds([simulator])

        def is_back() -> bool:
            tally = tally_of(simulator)
            return bool(tally["lost"] >= lost + size and tally["linked"] == size)

        daemon.restart().wait_live()
        with health.watched():
            time_until(is_back, FLEET_DEADLINE_SECONDS)
            back = [time.monotonic() - killed_at, cpu_seconds([daemon])]
            back.append(cpu_seconds([simulator]) - simulated)
            time.sleep(settings.quiet_seconds)
        tally = tally_of(simulator)
    harm = tally["lost"] - size, tally["silences"] if part == "gate" else None
    return [part, size, first, cost, share, *back, health.slowest, health.failures, *harm, messages]


def simulate(stack: Stack, part: str, address: HostPort, size: int) -> Process:
    for node in map(SimulatedNode, range(size)):
        stack.authority.kubeconfig(node.name, stack.authority.node(node.name), f"https://{address}")
        stack.store.put(objects.node(node.name, node.address, pod_cidrs=[node.pod_cidr]))
    simulator = helper(stack, "fleet", part, address, stack.authority.dir, size)
    eventually(lambda: tally_of(simulator), "the fleet to load", timeout=FLEET_DEADLINE_SECONDS)
    return simulator


def tally_of(simulator: Process) -> Any:
    """The simulator's latest counts, or None before the first."""
    if not simulator.running:
        raise WaitError(f"the simulator has exited:\n{simulator.log()[-2000:]}")
    lines = (line for line in reversed(simulator.log().splitlines()) if line.endswith("}"))
    return json.loads(next(lines, "null"))


def _messages_for_a_change(stack: Stack, simulator: Process, size: int) -> int:
    """A new control plane follows. That must reach every node, which shows that the count works."""
    eventually(lambda: tally_of(simulator)["messages"] >= size, "every node's first list")
    before, node, host = tally_of(simulator)["messages"], SimulatedNode(0), stack.control_planes[0]
    stack.store.put(objects.node(node.name, node.address, host.spare_ip))
    time.sleep(2)
    after = tally_of(simulator)["messages"]
    stack.store.put(objects.node("newcomer", stack.workspace.address(0, 99), control_plane=True))
    eventually(lambda: tally_of(simulator)["messages"] >= after + size, "word of a control plane")
    return int(after - before)


class HealthWatch:
    """What a daemon's /healthz did while it was watched."""

    def __init__(self, daemon: DaemonProcess) -> None:
        self._daemon = daemon
        self.slowest, self.failures = 0.0, 0

    @contextmanager
    def watched(self) -> Iterator[None]:
        stopped = threading.Event()
        watcher = in_thread(self._watch, stopped)
        try:
            yield
        finally:
            stopped.set()
            watcher.join()

    def _watch(self, stopped: threading.Event) -> None:
        while not stopped.wait(0.2):
            began = time.monotonic()
            try:
                self.failures += self._daemon.get("/healthz").status != HTTPStatus.OK
            except (OSError, HTTPException):
                self.failures += 1
            self.slowest = max(self.slowest, time.monotonic() - began)


def _core_share(groups: Sequence[Sequence[Running]], seconds: float) -> list[float]:
    """The percentage of a core that each group uses over the coming seconds."""
    before = [cpu_seconds(group) for group in groups]
    time.sleep(seconds)
    return [100 * (cpu_seconds(g) - then) / seconds for g, then in zip(groups, before, strict=True)]


def idle(settings: Settings) -> Iterator[Table]:
    """A gate holding thousands of idle connections."""

    def inside(stack: Stack) -> Route:
        host = stack.control_planes[0]
        return tcp_route("inside traffic", host.address, host.gate)

    rows = [_idle(route_in, settings) for route_in in (inside, door_route)]
    header = ["", "connections", "KB each", "% of a core"]
    note = "The kernel's socket buffers are not counted."
    yield Table("Idle connections at a gate", header, rows, note)


def _idle(route_in: Callable[[Stack], Route], settings: Settings) -> Row:
    count = settings.connections
    with api_rig("gate") as (stack, _), ExitStack() as held:
        stack.balancer.stop()
        route = route_in(stack)
        empty = memory(route.processes)
        channels = [held.enter_context(closing(route.open())) for _ in range(count)]
        share = _core_share([route.processes], settings.quiet_seconds / 4)[0]
        for channel in channels:
            workloads.echo(channel)
        return [route.name, count, (memory(route.processes) - empty) / count / KB, share]


def burst(settings: Settings) -> Iterator[Table]:
    """A tunnel's memory through a burst of handshakes that never finish."""
    with Stack(1, 0, parts=["tunnel"]) as stack:
        host, rows = stack.control_planes[0], list[Row]()
        for name, first in (("nothing", b""), ("a ClientHello", greeting(Service.ECHO))):
            host.tunnel.restart().wait_live()
            before = memory([host.tunnel])
            with ExitStack() as held:
                for _ in range(BURST):
                    held.enter_context(dial(host.tunnel_address)).sendall(first)
                time.sleep(2 * settings.seconds)
                during = memory([host.tunnel])
            time.sleep(settings.quiet_seconds)
            rows.append([name, before / MB, during / MB, memory([host.tunnel]) / MB])
    header = ["each sends", "before MB", "during MB", "after MB"]
    yield Table(f"{BURST:,} silent connections to a tunnel", header, rows)


def rest(settings: Settings) -> Iterator[Table]:
    """Each daemon at rest, in a cluster of 3 control planes and 2 workers."""
    with ExitStack() as held:
        stack = held.enter_context(Stack(3, 2))
        bare = held.enter_context(Stack(3, 1, parts=["proxy"]))
        for cluster in (stack, bare):
            cluster.wait_linked()
            worker = cluster.workers[0]
            held.enter_context(cluster.client(worker.proxy_address)).get("/version")
        stack.balancer.stop()
        daemons = {
            "agent": stack.workers[0].agent,
            "proxy before gates, one quiet client": stack.workers[0].proxy,
            "proxy before bare API servers, one quiet client": bare.workers[0].proxy,
            "gate": stack.control_planes[0].gate,
            "tunnel": stack.control_planes[0].tunnel,
        }
        shares = _core_share([[daemon] for daemon in daemons.values()], settings.quiet_seconds)
        rows: list[Row] = [
            [name, memory([daemon]) / MB, share]
            for (name, daemon), share in zip(daemons.items(), shares, strict=True)
        ]
    yield Table("At rest", ["", "memory MB", "% of a core"], rows)
