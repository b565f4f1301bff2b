"""The peers and the target, started on the lab's hosts."""

import sys
from itertools import count
from pathlib import Path

from kubegate.wire.address import HostPort
from loadtest.bench.peers import haproxy_config, konnectivity_commands
from loadtest.bench.report import Running
from tests.lab import Cluster
from tests.lab.hosts import Host

WORKER = "w1"
# Each host has its own ports, and nothing in the lab uses these.
_ports = count(17000)


def free_address(ip: str) -> HostPort:
    return HostPort(ip, next(_ports))


def start_target(host: Host, address: HostPort, api_server: HostPort) -> None:
    command = [sys.executable, "-m", "loadtest.bench.target", str(address), str(api_server)]
    _start_listener(host, command, address)


def start_haproxy(host: Host, address: HostPort, target: HostPort, *, splice: bool) -> Running:
    config = host.write(f"/run/{address.port}.cfg", haproxy_config(address, target, splice=splice))
    return _start_listener(host, ["haproxy", "-db", "-f", config], address)


def start_konnectivity(
    cluster: Cluster, programs: Path, mode: str, cp: str, socket: str
) -> list[Running]:
    """A server with this socket on a control plane, and its agent on the worker."""
    server, worker = cluster.host(cp), cluster.host(WORKER)
    server.path(socket).parent.mkdir(parents=True, exist_ok=True)
    commands = konnectivity_commands(
        programs,
        mode,
        Path(socket),
        cluster.ca.cert,
        (server.ip, cluster.ca.api_server(f"konnectivity-{mode}", server.ip)),
        (worker.ip, cluster.node_identities[WORKER]),
        _ports.__next__,
    )
    return [
        host.spawn(command, name=f"konnectivity-{mode}")
        for host, command in zip((server, worker), commands, strict=True)
    ]


def _start_listener(host: Host, command: list[str], address: HostPort) -> Running:
    def accepts() -> bool:
        with host.connect(*address):
            return True

    process: Running = host.spawn(command, name=(name := f"listener-{address.port}"))
    host.await_daemon(name, accepts)
    return process
