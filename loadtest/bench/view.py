"""What the cluster view and a scrape of all nodes cost with a simulated fleet."""

import gzip
import json
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection

from demo.hosts import ControlPlane
from demo.stack import Stack
from demo.waiting import eventually
from kubegate.view.host import samples_in
from kubegate.view.merge import merge
from kubegate.view.model import PartName
from kubegate.view.reports import report_to_json
from kubegate.view.snapshot import VIEW_PORT, parse_snapshot
from loadtest.bench.fleet import HOST_FILE, POD_CIDR
from loadtest.bench.report import MB, Row, Settings, Table, cpu_seconds, memory
from loadtest.bench.scale import FLEET_DEADLINE_SECONDS, KB, HealthWatch, simulate, tally_of

HEADER = [
    *("", "nodes", "entries", "KB", "KB sent", "s", "tunnel CPU s", "slowest /healthz s"),
    *("tunnel MB after", "client CPU s"),
]


def view(settings: Settings) -> Iterator[Table]:
    """The cluster view and Prometheus's scrape, from one tunnel that has every node."""
    rows = [row for size in settings.links for row in _rows(size)]
    yield Table("The cluster view", HEADER, rows, "Entries are nodes, or for a scrape series.")


@contextmanager
def reporting_fleet(size: int) -> Iterator[Stack]:
    """A stack whose one tunnel has this many simulated nodes, each with a worker's report."""
    with Stack(1, 1, flags={"tunnel": ["--pod-cidr", POD_CIDR]}) as stack:
        (host,), (worker,) = stack.control_planes, stack.workers
        stack.wait_linked()
        report = eventually(partial(_full_report, host, worker.name), "the worker's report")
        texts = {part: daemon.get("/metrics").body for part, daemon in worker.daemons.items()}
        metrics = {part: samples_in(text) for part, text in texts.items()}
        recorded = json.dumps({"report": report, "metrics": metrics})
        (stack.authority.dir / HOST_FILE).write_text(recorded)
        simulator = simulate(stack, "tunnel", host.tunnel_address, size)

        def all_linked() -> bool:
            assert (tally := tally_of(simulator))["linked"] == size, tally
            return True

        eventually(all_linked, "every link", timeout=2 * FLEET_DEADLINE_SECONDS, interval=1)
        eventually(
            lambda: _full_report(host, *(f"sim-{n}" for n in range(size))),
            "every node's report",
            timeout=FLEET_DEADLINE_SECONDS,
            interval=2,
        )
        yield stack


def _rows(size: int) -> Iterator[Row]:
    with reporting_fleet(size) as stack:
        (host,) = stack.control_planes
        for name, path in (("view", "/cluster"), ("scrape", "/metrics")):
            yield [f"{name} of {size:,}", size, *_measure(host, path)]


def _measure(host: ControlPlane, path: str) -> Row:
    health, cpu, began = HealthWatch(host.tunnel), cpu_seconds([host.tunnel]), time.monotonic()
    with health.watched():
        sent = _get(host, path)
        took, cpu = time.monotonic() - began, cpu_seconds([host.tunnel]) - cpu
    body, client_cpu = gzip.decompress(sent), None
    entries = body.count(b"\n")
    if path == "/cluster":
        began = time.thread_time()
        merged = merge([parse_snapshot(json.loads(body)) for _ in range(3)], time.time())
        entries, client_cpu = len(merged.nodes), time.thread_time() - began
    sizes = len(body) / KB, len(sent) / KB
    return [entries, *sizes, took, cpu, health.slowest, memory([host.tunnel]) / MB, client_cpu]


def _full_report(host: ControlPlane, *nodes: str) -> object:
    """What these nodes all report, once each has reported a proxy."""
    snapshot = parse_snapshot(json.loads(gzip.decompress(_get(host, "/cluster"))))
    places = {snapshot.nodes[name].report if name in snapshot.nodes else None for name in nodes}
    reports = [snapshot.reports[place] if place is not None else {} for place in places]
    return all(PartName.PROXY in each for each in reports) and report_to_json(reports[0])


def _get(host: ControlPlane, path: str) -> bytes:
    forwarded = f"/api/v1/nodes/{host.name}:{VIEW_PORT}/proxy{path}"
    with closing(HTTPConnection(host.ip)) as http:
        http.sock = host.dial(f"{host.ip}:{VIEW_PORT}", FLEET_DEADLINE_SECONDS)
        http.request("GET", path, headers={"X-Forwarded-Uri": forwarded, "Accept-Encoding": "gzip"})
        return http.getresponse().read()
