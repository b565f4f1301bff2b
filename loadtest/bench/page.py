"""How quickly `kubegate ui` answers a browser, with a simulated fleet behind it."""

import time
from collections.abc import Iterator
from contextlib import closing
from http.client import HTTPConnection
from statistics import median
from urllib.parse import urlsplit

from demo.cluster_page import UiProcess
from demo.waiting import eventually
from loadtest.bench.report import MB, Row, Settings, Table, cpu_seconds, memory
from loadtest.bench.scale import FLEET_DEADLINE_SECONDS, KB
from loadtest.bench.view import reporting_fleet

HEADER = ["", "KB", "median ms", "slowest ms", "CPU ms a request", "MB"]
REQUESTS = 40
PAUSE_SECONDS = 0.2  # So that the requests span several readings of the cluster.
PAGES = {
    "the page": "",
    "a search": "?nodes.find=sim-4",
    "sorted": "?nodes.sort=-node",
    "the tunnel's page": "nodes/cp1/tunnel",
}


def page(settings: Settings) -> Iterator[Table]:
    """The answers of `kubegate ui`, while it goes on reading the cluster."""
    size = max(settings.links)
    with reporting_fleet(size) as stack:
        ui = UiProcess(stack.workspace, stack.kubeconfig, "--timeout=60s").start()
        url = ui.wait_url()
        eventually(lambda: b"sim-" in _get(url), "the page", timeout=FLEET_DEADLINE_SECONDS)
        rows = [[name, *_measure(ui, url + path)] for name, path in PAGES.items()]
    yield Table(f"kubegate ui with {size:,} nodes", HEADER, rows, "CPU includes those readings.")


def _measure(ui: UiProcess, url: str) -> Row:
    cpu, times = cpu_seconds([ui]), []
    for _ in range(REQUESTS):
        began = time.monotonic()
        body = _get(url)
        times.append(1000 * (time.monotonic() - began))
        time.sleep(PAUSE_SECONDS)
    cpu = 1000 * (cpu_seconds([ui]) - cpu) / REQUESTS
    return [len(body) / KB, median(times), max(times), cpu, memory([ui]) / MB]


def _get(url: str) -> bytes:
    parts = urlsplit(url)
    with closing(HTTPConnection(parts.netloc, timeout=FLEET_DEADLINE_SECONDS)) as http:
        http.request("GET", f"{parts.path}?{parts.query}")
        response = http.getresponse()
        if response.status != 200:
            raise ConnectionError(f"kubegate ui answered {response.status}")
        return response.read()
