"""How fast tunnel and agent get over a restart, a silent peer and abandoned dials."""

import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial

from demo.client import dial
from demo.hosts import ControlPlane
from demo.serving import Server, echo
from demo.stack import Stack
from demo.waiting import eventually
from kubegate.wire.address import HostPort
from loadtest.bench.report import Row, Settings, Table, descriptors, spread, time_until
from loadtest.bench.target import BLOCK

# Long enough for every agent's backoff to have reached its ceiling.
LONG_OUTAGE_SECONDS = 20
ABANDONED_DIALS = 2000


def links(settings: Settings) -> Iterator[Table]:
    """Restarts, silence and abandoned dials, for 3 tunnels and 5 agents."""
    with Stack(3, 2, parts=["tunnel", "agent"]) as stack:
        stack.wait_linked()
        times = {
            "a tunnel reaches every node after a restart": _restarts(stack, 0),
            f"the same after {LONG_OUTAGE_SECONDS} s down": _restarts(stack, LONG_OUTAGE_SECONDS),
            "the same with its API server down": _restarts_without_api(stack),
            "a frozen node's stream is ended": [_frozen_agent(stack)],
            "an agent with full buffers gives up on a frozen tunnel": [_frozen_tunnel(stack)],
            f"descriptors and gauges are back after {ABANDONED_DIALS:,} abandoned dials": [
                _abandoned_dials(stack)
            ],
            "a new control plane's tunnel reaches every node": [_new_tunnel(stack)],
        }
    rows: list[Row] = [[name, *spread(seconds)] for name, seconds in times.items()]
    note = "A start is timed from the launch of the process, so it includes Python's own."
    yield Table("Tunnel recovery", ["seconds until", "median", "worst"], rows, note)


def _start_and_reach(stack: Stack, host: ControlPlane) -> float:
    host.tunnel.start()
    return time_until(partial(stack.reaches_every_node, host))


def _restarts(stack: Stack, outage: float) -> list[float]:
    times = []
    for host in stack.control_planes if outage else ():
        host.tunnel.kill()
    time.sleep(outage)
    for host in stack.control_planes:
        host.tunnel.kill()
        times.append(_start_and_reach(stack, host))
    return times


def _restarts_without_api(stack: Stack) -> list[float]:
    for host in stack.control_planes:
        host.api.stop()
    times = _restarts(stack, 0)
    for host in stack.control_planes:
        host.api.start()
    return times


def _new_tunnel(stack: Stack) -> float:
    host = stack.add_control_plane()
    host.start()
    return time_until(partial(stack.reaches_every_node, host))


def _frozen_agent(stack: Stack) -> float:
    worker = stack.workers[0]
    with (
        Server(HostPort(worker.pod_ip(1), 0), echo) as pod,
        stack.control_planes[0].dial(pod.address) as stream,
    ):
        stream.sendall(b"?")
        stream.recv(1)
        worker.agent.freeze()
        seconds = time_until(partial(has_ended, stream))
    worker.agent.thaw()
    stack.wait_linked()
    return seconds


def has_ended(stream: socket.socket) -> bool:
    """Waits for it, as long as the socket's timeout."""
    with suppress(ConnectionResetError):
        return not stream.recv(1)
    return True


def _frozen_tunnel(stack: Stack) -> float:
    host = stack.control_planes[0]

    def pour(connection: socket.socket) -> None:
        while True:
            connection.sendall(BLOCK)

    with (
        Server(HostPort(stack.workers[0].pod_ip(1), 0), pour) as pod,
        host.dial(pod.address) as stream,
    ):
        stream.sendall(b"?")
        for _ in range(200):
            stream.recv(len(BLOCK))
        host.tunnel.freeze()
        seconds = time_until(lambda: not pod.open_connections)
    host.tunnel.thaw()
    stack.wait_linked()
    return seconds


def _abandoned_dials(stack: Stack) -> float:
    host, worker = stack.control_planes[0], stack.workers[1]
    ends = {"tunnel": host.tunnel, "agent": worker.agent}

    def busy(gauges: tuple[str, ...] = ("streams", "pending_dials")) -> float:
        return sum(end.metric(f"kubegate_{part}_{g}") for part, end in ends.items() for g in gauges)

    for end in ends.values():
        end.wait_ready()
    before = descriptors(ends.values())
    with ExitStack() as held:
        # A listener whose queue is full drops every SYN, so dials to it hang.
        pod = held.enter_context(socket.create_server((worker.pod_ip(2), 0), backlog=0))
        target = HostPort(*pod.getsockname())
        held.enter_context(dial(target))
        batch = 100
        for _ in range(ABANDONED_DIALS // batch):
            with ExitStack() as dials:
                for _ in range(batch):
                    sock = dials.enter_context(socket.socket(socket.AF_UNIX))
                    sock.connect(str(host.socket))
                    sock.sendall(f"CONNECT {target} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n".encode())
                eventually(lambda: busy(("pending_dials",)) >= 2 * batch, "the dials to hang")
        return time_until(lambda: not busy() and descriptors(ends.values()) <= before)
