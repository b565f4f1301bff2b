"""The four workloads. Each runs for a time on a route and returns one figure."""

import select
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from statistics import median
from time import perf_counter

from demo.client import TIMEOUT
from loadtest.bench.channels import Channel
from loadtest.bench.report import MB, Running
from loadtest.bench.target import Service, greeting

MESSAGE = bytes(256)
MANY = 64


@dataclass(frozen=True)
class Route:
    """One way to reach the target, and the processes whose cost it is."""

    name: str
    connect: Callable[[], Channel]
    processes: Sequence[Running] = ()

    def open(self, service: Service = Service.ECHO) -> Channel:
        channel = self.connect()
        channel.send(greeting(service))
        while not channel.receive():
            pass
        return channel


def echo(channel: Channel) -> float:
    """The seconds that one message takes there and back."""
    start, missing = perf_counter(), len(MESSAGE)
    channel.send(MESSAGE)
    while missing:
        missing -= channel.receive()
    return perf_counter() - start


def echoes(channel: Channel, seconds: float) -> list[float]:
    deadline, times = perf_counter() + seconds, [echo(channel)]
    while perf_counter() < deadline:
        times.append(echo(channel))
    return times


def drink(channel: Channel, carry_on: Callable[[float], bool]) -> float:
    """Megabytes a second from a channel that the target pours into."""
    start, total = perf_counter(), 0
    while carry_on(elapsed := perf_counter() - start) or not total:
        total += channel.skim()
    return total / MB / elapsed


def bulk(route: Route, seconds: float) -> float:
    with closing(route.open(Service.POUR)) as channel:
        return drink(channel, lambda elapsed: elapsed < seconds)


def round_trip(route: Route, seconds: float) -> float:
    with closing(route.open()) as channel:
        return median(echoes(channel, seconds)) * 1e6


def many(route: Route, seconds: float) -> float:
    with ExitStack() as stack:
        poller = stack.enter_context(select.epoll())
        opened = [stack.enter_context(closing(route.open())) for _ in range(MANY)]
        channels = {channel.sock.fileno(): channel for channel in opened}
        missing = dict.fromkeys(channels, len(MESSAGE))
        start, done = perf_counter(), dict.fromkeys(channels, 0)
        for descriptor, channel in channels.items():
            poller.register(descriptor, select.EPOLLIN)
            channel.send(MESSAGE)
        while (elapsed := perf_counter() - start) < seconds or not all(done.values()):
            if elapsed > seconds + TIMEOUT or not (events := poller.poll(TIMEOUT)):
                raise TimeoutError(f"{route.name} stopped answering")
            for descriptor, _ in events:
                channel = channels[descriptor]
                missing[descriptor] -= channel.receive()
                if not missing[descriptor]:
                    done[descriptor] += 1
                    missing[descriptor] = len(MESSAGE)
                    channel.send(MESSAGE)
        return sum(done.values()) / elapsed


def dials(route: Route, seconds: float) -> float:
    start, done = perf_counter(), 0
    while (elapsed := perf_counter() - start) < seconds or not done:
        route.open().close()
        done += 1
    return done / elapsed


@dataclass(frozen=True)
class Workload:
    name: str
    unit: str
    run: Callable[[Route, float], float]
    less_is_better: bool = False

    def ratio(self, ours: float, peers: Sequence[float]) -> float:
        """Against the best of the peers. Above 1, ours is better."""
        return min(peers) / ours if self.less_is_better else ours / max(peers)


BULK = Workload("bulk", "MB/s", bulk)
DIALS = Workload("dials", "/s", dials)
ALL = (
    BULK,
    Workload("round trip", "µs", round_trip, less_is_better=True),
    Workload("many", "/s", many),
    DIALS,
)
