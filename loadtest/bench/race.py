"""Runs routes against each other, interleaved, so that a noisy moment hits them all alike."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median

from loadtest.bench.report import MB, Row, Settings, Table, cpu_seconds, memory
from loadtest.bench.workloads import BULK, DIALS, Route, Workload

WARM_UP_SECONDS = 0.1
# Lets a route finish closing the last workload's connections on its own time.
SETTLE_SECONDS = 0.05


class Race:
    def __init__(self, workloads: Sequence[Workload], settings: Settings) -> None:
        self._workloads = workloads
        self._settings = settings
        self._figures: dict[tuple[str, str], list[float]] = defaultdict(list)
        # Milliseconds for each unit of a workload: a megabyte, or a dial.
        self._cpu: dict[tuple[str, str], list[float]] = defaultdict(list)
        self._generator_share: dict[str, float] = defaultdict(float)

    def run(
        self, title: str, direct: Route, peers: Sequence[Route], ours: Sequence[Route]
    ) -> Iterator[Table]:
        routes = [direct, *peers, *ours]
        for route in routes:
            BULK.run(route, WARM_UP_SECONDS)
        for turn in range(self._settings.rounds):
            first = turn % len(routes)
            for workload in self._workloads:
                for route in routes[first:] + routes[:first]:
                    self._measure(route, workload)
        yield self._medians(title, routes)
        if peers:
            yield self._ratios(title, peers, ours)

    def _measure(self, route: Route, workload: Workload) -> None:
        time.sleep(SETTLE_SECONDS)
        seconds = self._settings.seconds
        theirs, own, began = cpu_seconds(route.processes), time.process_time(), time.monotonic()
        figure = workload.run(route, seconds)
        share = (time.process_time() - own) / (time.monotonic() - began)
        self._figures[route.name, workload.name].append(figure)
        self._generator_share[route.name] = max(self._generator_share[route.name], share)
        spent = cpu_seconds(route.processes) - theirs
        if workload in (BULK, DIALS):
            self._cpu[route.name, workload.name].append(1000 * spent / (figure * seconds))

    def _median(self, route: Route, workload: Workload) -> float:
        return median(self._figures[route.name, workload.name])

    def _medians(self, title: str, routes: Sequence[Route]) -> Table:
        names = [f"{workload.name} {workload.unit}" for workload in self._workloads]
        rows: list[Row] = [
            [
                route.name,
                *(self._median(route, workload) for workload in self._workloads),
                *self._costs(route),
                round(100 * self._generator_share[route.name]),
            ]
            for route in routes
        ]
        costs = ["CPU s/GB", "CPU ms/dial", "memory MB", "generator % of a core"]
        return Table(title, ["", *names, *costs], rows)

    def _costs(self, route: Route) -> Sequence[float | None]:
        if not route.processes:
            return [None] * 3
        cpu = [median(self._cpu[route.name, workload.name]) for workload in (BULK, DIALS)]
        return [*cpu, memory(route.processes) / MB]

    def _ratios(self, title: str, peers: Sequence[Route], ours: Sequence[Route]) -> Table:
        def ratio(route: Route, workload: Workload) -> float:
            theirs = [self._median(peer, workload) for peer in peers]
            return workload.ratio(self._median(route, workload), theirs)

        rows: list[Row] = [
            [route.name, *(ratio(route, workload) for workload in self._workloads)]
            for route in ours
        ]
        against = peers[0].name if len(peers) == 1 else "the better peer in each column"
        header = ["", *(workload.name for workload in self._workloads)]
        return Table(f"{title}: ratios", header, rows, f"Against {against}. Above 1 is better.")
