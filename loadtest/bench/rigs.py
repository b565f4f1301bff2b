"""Small stacks with a target in them, and the routes that lead to it."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from demo.client import dial, dial_door, dial_egress
from demo.stack import Stack
from demo.waiting import eventually
from demo.workspace import Process
from kubegate.wire.address import HostPort
from loadtest.bench.channels import Grpc, Plain
from loadtest.bench.peers import start_konnectivity
from loadtest.bench.report import Running
from loadtest.bench.workloads import Route


def helper(stack: Stack, module: str, *arguments: object) -> Process:
    """Start one of this package's modules as a process."""
    command = [sys.executable, "-m", f"loadtest.bench.{module}", *arguments]
    return Process(stack.workspace, f"{module}-{len(stack.workspace.processes)}", command).start()


def listening(stack: Stack, module: str, address: HostPort, *arguments: object) -> Process:
    process = helper(stack, module, address, *arguments)
    eventually(lambda: dial(address), f"the {module} to listen").close()
    return process


@contextmanager
def api_rig(*parts: str, workers: int = 1) -> Iterator[tuple[Stack, HostPort]]:
    """A stack whose one API server's address belongs to a target. A proxy uses its link."""
    flags = {"gate": [f"--workers={workers}"], "proxy": ["--no-plain-relay"]}
    stack = Stack(1, int("proxy" in parts), parts=parts, flags=flags)
    host = stack.control_planes[0]
    api = host.api
    target, api.address = api.address, HostPort(api.address.host, stack.workspace.free_port())
    listening(stack, "target", target, api.address)
    with stack:
        if "gate" in parts:
            eventually(lambda: host.gate.metric("kubegate_gate_workers") == workers, "its workers")
        yield stack, target


@contextmanager
def pod_rig(*, autostart: bool = True) -> Iterator[tuple[Stack, HostPort]]:
    """A tunnel and an agent, with a target as a pod on the agent's node."""
    with Stack(1, 0, parts=["tunnel", "agent"], autostart=autostart) as stack:
        host = stack.control_planes[0]
        target = HostPort(host.pod_ip(1), stack.workspace.free_port())
        listening(stack, "target", target, host.api.address)
        yield stack, target


def tcp_route(name: str, address: HostPort, *processes: Running) -> Route:
    return working(Route(name, lambda: Plain(dial(address)), processes))


def door_route(stack: Stack) -> Route:
    host, ticket = stack.control_planes[0], stack.ticket()
    connect = partial(dial_door, host.address, stack.authority.client_context(), ticket)
    return working(Route("ticket door", lambda: Plain(connect()), [host.gate]))


def egress_route(
    name: str, socket: Path, target: HostPort, processes: Sequence[Running], *, grpc: bool = False
) -> Route:
    if grpc:
        return working(Route(name, partial(Grpc, socket, target), processes))
    return working(Route(name, lambda: Plain(dial_egress(socket, target)), processes))


def tunnel_route(stack: Stack, target: HostPort, *, grpc: bool = False) -> Route:
    socket = stack.control_planes[0].socket
    return egress_route("tunnel and agent", socket, target, stack.daemons, grpc=grpc)


def konnectivity_routes(
    stack: Stack, target: HostPort, programs: Path | None, *, grpc: bool = False
) -> list[Route]:
    """One route, or none if there are no programs."""
    if not programs:
        return []
    socket, processes = start_konnectivity(stack, programs, "grpc" if grpc else "http-connect")
    return [egress_route("konnectivity", socket, target, processes, grpc=grpc)]


def working(route: Route) -> Route:
    eventually(route.open, f"{route.name} to reach the target").close()
    return route
