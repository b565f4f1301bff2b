"""One stream among others, and one stream over a long distance."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from statistics import median, quantiles

from demo.stack import Stack
from demo.workspace import Process
from kubegate.wire.address import HostPort
from loadtest.bench import workloads
from loadtest.bench.report import MB, Row, Settings, Table, memory
from loadtest.bench.rigs import (
    api_rig,
    konnectivity_routes,
    listening,
    pod_rig,
    tcp_route,
    tunnel_route,
)
from loadtest.bench.target import Service
from loadtest.bench.workloads import Route

ROUND_TRIP_SECONDS = 0.05
# A stream that gets no answer for this long is reported as hanging.
HANG_SECONDS = 3.0
# Time enough for an unread stream to fill every buffer on its way.
FILL_SECONDS = 1.0
PERCENTILES = ("p50 ms", "p99 ms", "slowest ms")


def fairness(settings: Settings) -> Iterator[Table]:
    """A small request beside a bulk transfer, and beside a stream that nobody reads."""
    seconds = settings.seconds * settings.rounds
    with pod_rig() as (stack, target), api_rig("gate", "proxy") as (gated, _):
        routes = [
            tcp_route("direct", target),
            *konnectivity_routes(stack, target, settings.konnectivity),
            tunnel_route(stack, target),
            tcp_route("proxy, link and gate", gated.workers[0].proxy_address, *gated.daemons),
        ]
        stack.balancer.stop()
        gated.balancer.stop()
        yield Table(
            "A small request beside a stream that is never read",
            ["", *PERCENTILES, "memory it holds MB"],
            [_beside_unread(route, settings.seconds) for route in routes],
        )
        yield Table(
            "A small request beside a bulk transfer on the same link",
            ["", *PERCENTILES, "the transfer MB/s"],
            [_beside_bulk(route, seconds) for route in routes],
        )


def _beside_bulk(route: Route, seconds: float) -> Row:
    with (
        closing(route.open()) as small,
        closing(route.open(Service.POUR)) as large,
        ThreadPoolExecutor(1) as pool,
    ):
        times = pool.submit(workloads.echoes, small, seconds)
        rate = workloads.drink(large, lambda elapsed: not times.done())
    return [route.name, *_percentiles(times.result()), rate]


def _beside_unread(route: Route, seconds: float) -> Row:
    with closing(route.open()) as small:
        before = memory(route.processes)
        with closing(route.open(Service.POUR)):
            time.sleep(FILL_SECONDS)
            held = max(memory(route.processes) - before, 0) / MB if route.processes else None
            small.sock.settimeout(HANG_SECONDS)
            try:
                return [route.name, *_percentiles(workloads.echoes(small, seconds)), held]
            except TimeoutError:
                return [route.name, f"no answer in {HANG_SECONDS:g} s", None, None, held]


def _percentiles(times: list[float]) -> list[float]:
    p99 = quantiles(times, n=100, method="inclusive")[98] if len(times) > 1 else times[0]
    return [median(times) * 1000, p99 * 1000, max(times) * 1000]


def distance(settings: Settings) -> Iterator[Table]:
    """A single stream over a 50 ms round trip."""
    seconds = settings.seconds * settings.rounds
    with pod_rig(autostart=False) as (stack, target):
        host = stack.control_planes[0]
        line = HostPort(target.host, stack.workspace.free_port())
        listening(stack, "delay", line, target, ROUND_TRIP_SECONDS)
        rows = [_far(tcp_route("the emulated link alone", line), seconds)]
        move_behind_delay(stack, "tunnel", ROUND_TRIP_SECONDS)
        for daemon in stack.daemons:
            daemon.start()
        host.agent.wait_ready()
        rows.append(_far(tunnel_route(stack, target), seconds))
    with api_rig("gate", "proxy") as (stack, _):
        move_behind_delay(stack, "gate", ROUND_TRIP_SECONDS)
        stack.control_planes[0].gate.start().wait_ready()
        stack.workers[0].proxy.restart().wait_ready()
        rows.append(
            _far(tcp_route("proxy, link and gate", stack.workers[0].proxy_address), seconds)
        )
    yield Table("One stream over a long link", ["", "round trip ms", "bulk MB/s"], rows)


def move_behind_delay(stack: Stack, part: str, round_trip: float) -> list[Process]:
    """Stop each gate or tunnel, and give the address that nodes know it by to a delay line."""
    lines = []
    for host in stack.control_planes:
        public = host.address if part == "gate" else host.tunnel_address
        hidden = HostPort(host.spare_ip, public.port)
        host.daemons[part].kill()
        host.daemons[part].command += ["--bind", hidden.host]
        lines.append(listening(stack, "delay", public, hidden, round_trip))
    return lines


def _far(route: Route, seconds: float) -> Row:
    round_trip = workloads.round_trip(route, 4 * ROUND_TRIP_SECONDS) / 1000
    return [route.name, round_trip, workloads.bulk(route, seconds)]
