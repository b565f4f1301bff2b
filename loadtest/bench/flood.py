"""A gate while one outsider asks it for more TLS handshakes than it can answer.

Run as a process, this module is that outsider: python -m loadtest.bench.flood GATE BALANCER SECONDS
"""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from http.client import HTTPException
from statistics import median

from demo.client import Client, dial
from demo.polling_client import who_answers
from demo.stack import OUTSIDER, Stack
from demo.waiting import eventually
from kubegate.wire.address import HostPort
from loadtest.bench.report import Row, Settings, Table
from loadtest.bench.rigs import helper
from loadtest.bench.target import Service, greeting

PER_SECOND = 1500  # About three times the handshakes that one core can answer.
WATCHED_SECONDS = 10
# From a range kept for documentation, like OUTSIDER. It appears in PROXY headers only.
TICKET_HOLDER = "198.51.100.7"
CONNECTIONS = "kubegate_gate_connections_total"


def flood(settings: Settings) -> Iterator[Table]:
    """New connections to a gate that one outsider floods with ClientHellos."""
    with Stack(1, 0, parts=["gate"]) as stack:
        host, ticket = stack.control_planes[0], stack.ticket()
        clients = {
            "from inside": lambda: stack.client(host.address),
            "with a ticket": lambda: stack.ticket_client(ticket, TICKET_HOLDER),
        }
        helper(stack, "flood", host.address, stack.plan.balancer.host, 3 * WATCHED_SECONDS)
        eventually(
            lambda: host.gate.metric(CONNECTIONS, verdict="refused") > PER_SECOND, "the flood"
        )
        rows: list[Row] = [[name, *_connect_often(client)] for name, client in clients.items()]
    title = f"New connections while one outsider sends {PER_SECOND:,} ClientHellos a second"
    yield Table(title, ["", "median ms", "slowest ms", "failed"], rows)


def _connect_often(connect: Callable[[], Client]) -> tuple[float, float, int]:
    times, failed, deadline = [], 0, time.monotonic() + WATCHED_SECONDS
    while (began := time.monotonic()) < deadline:
        try:
            with connect() as client:
                who_answers(client)
        except (OSError, HTTPException):
            failed += 1
        times.append(1000 * (time.monotonic() - began))
        time.sleep(0.05)
    return median(times), max(times), failed


def main(gate: HostPort, balancer: str, seconds: int) -> None:
    header = f"PROXY TCP4 {OUTSIDER} {gate.host} 50000 {gate.port}\r\n".encode()
    opening, began = header + greeting(Service.ECHO), time.monotonic()
    for count in range(PER_SECOND * seconds):
        time.sleep(max(0.0, began + count / PER_SECOND - time.monotonic()))
        with suppress(OSError), dial(gate, timeout=1, source=balancer) as sock:
            sock.sendall(opening)


if __name__ == "__main__":
    main(HostPort.parse(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
