"""How fast tunnel and agent get over a restart, a silent peer and abandoned dials."""

import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from demo.client import TIMEOUT, dial
from demo.hosts import ControlPlane, Worker
from demo.serving import Server, echo
from demo.stack import Stack
from demo.waiting import WaitError, eventually
from kubegate.wire.address import HostPort
from loadtest.bench.report import Row, Settings, Table, descriptors, spread, time_until
from loadtest.bench.target import BLOCK

# Long enough for every agent's backoff to have reached its ceiling.
LONG_OUTAGE_SECONDS = 20
ABANDONED_DIALS = 2000
HANGING_DIALS = 100


def links(settings: Settings) -> Iterator[Table]:
    """Restarts, silence, and hanging and abandoned dials, for 3 tunnels and 5 agents."""
    rounds = range(settings.rounds)
    with Stack(3, 2, parts=["tunnel", "agent"]) as stack:
        stack.wait_linked()
        beside, ended = zip(*(_hanging_dials(stack) for _ in rounds), strict=True)
        times: dict[str, Sequence[float]] = {
            "a tunnel reaches every node after a restart": _restarts(stack, 0),
            f"the same after {LONG_OUTAGE_SECONDS} s down": _restarts(stack, LONG_OUTAGE_SECONDS),
            "the same with its API server down": _restarts_without_api(stack),
            "a frozen node's stream is ended": [_frozen_agent(stack) for _ in rounds],
            "an agent with full buffers gives up on a frozen tunnel": [
                _frozen_tunnel(stack) for _ in rounds
            ],
            f"a dial beside {HANGING_DIALS} hanging ones is answered": beside,
            "a hanging dial is ended": ended,
            f"descriptors and gauges are back after {ABANDONED_DIALS:,} abandoned dials": [
                _abandoned_dials(stack) for _ in rounds
            ],
            "a new control plane's tunnel reaches every node": [_new_tunnel(stack) for _ in rounds],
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


@contextmanager
def _deaf_pod(worker: Worker) -> Iterator[HostPort]:
    """A listener whose queue is full drops every SYN, so dials to it hang."""
    with socket.create_server((worker.pod_ip(2), 0), backlog=0) as pod:
        address = HostPort(*pod.getsockname())
        with dial(address):
            yield address


@contextmanager
def _hanging(host: ControlPlane, worker: Worker, pod: HostPort) -> Iterator[list[socket.socket]]:
    """A batch of dials, once the agent is at work on each. Leaving abandons them."""
    with ExitStack() as held:
        dials = [held.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(HANGING_DIALS)]
        for sock in dials:
            sock.connect(str(host.socket))
            sock.settimeout(TIMEOUT)
            sock.sendall(f"CONNECT {pod} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n".encode())
        pending = partial(worker.agent.metric, "kubegate_agent_pending_dials")
        eventually(lambda: pending() >= HANGING_DIALS, "the dials to hang")
        yield dials


def _hanging_dials(stack: Stack) -> tuple[float, float]:
    """How long another dial to the same node takes meanwhile, and how long they hang."""
    host, worker, began = stack.control_planes[0], stack.workers[1], time.monotonic()
    with _deaf_pod(worker) as pod, _hanging(host, worker, pod) as dials:
        asked = time.monotonic()
        host.dial(worker.kubelet.address).close()
        beside = time.monotonic() - asked
        if not all(b"timed out" in sock.recv(1024) for sock in dials):
            raise WaitError("a hanging dial ended with something other than a timeout")
        return beside, time.monotonic() - began


def _abandoned_dials(stack: Stack) -> float:
    host, worker = stack.control_planes[0], stack.workers[1]
    ends = {"tunnel": host.tunnel, "agent": worker.agent}

    def busy() -> bool:
        return any(
            end.metric(f"kubegate_{part}_{gauge}")
            for part, end in ends.items()
            for gauge in ("streams", "pending_dials")
        )

    for end in ends.values():
        end.wait_ready()
    before = descriptors(ends.values())
    with _deaf_pod(worker) as pod:
        for _ in range(ABANDONED_DIALS // HANGING_DIALS):
            with _hanging(host, worker, pod):
                pass
        return time_until(lambda: not busy() and descriptors(ends.values()) <= before)
