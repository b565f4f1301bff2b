"""The data paths between two of the lab's hosts. It needs root and `tests/lab/setup`."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from http import HTTPStatus
from itertools import product

from demo.waiting import eventually
from kubegate.wire.address import HostPort
from loadtest.bench import workloads
from loadtest.bench.lab_peers import (
    WORKER,
    free_address,
    start_haproxy,
    start_konnectivity,
    start_target,
)
from loadtest.bench.race import Race
from loadtest.bench.report import MB, Row, Running, Settings, Table, anonymous_memory, memory
from loadtest.bench.rigs import egress_route, tcp_route
from loadtest.bench.workloads import Route
from tests.lab import Deployment, deploy
from tests.lab.control_plane import EGRESS_SOCKET
from tests.lab.deployment import ADMIN_PORTS, Daemon

CONTROL_PLANE = "cp1"
API_SERVER, PROXY = HostPort("127.0.0.1", 6443), HostPort("127.0.0.1", 7443)
_KONNECTIVITY_SOCKET = "/run/konnectivity.socket"


@contextmanager
def _two_hosts() -> Iterator[Deployment]:
    """A cluster with no daemon and no kubelet yet. The load generator runs on its worker."""
    with (
        deploy([], bind="loopback", autostart_kubelets=False) as lab,
        lab.cluster.host(WORKER).network(),
    ):
        yield lab


def _started(lab: Deployment, part: str, on: str, *flags: str) -> Running:
    daemon = lab.add(part, on, *flags)
    daemon.start()
    daemon.wait_ready()
    process: Running = daemon.process
    return process


def relays(settings: Settings) -> Iterator[Table]:
    """The gate against one HAProxy, and the proxy and gate against two."""
    with _two_hosts() as lab:
        server, worker = lab.cluster.host(CONTROL_PLANE), lab.cluster.host(WORKER)
        target = free_address("127.0.0.1")
        start_target(server, target, API_SERVER)
        start_target(server, exposed := free_address(server.ip), API_SERVER)
        server.run(["kubegate", "client-ip", "apply", f"--api-server={target}"])
        gate = _started(
            lab, "gate", CONTROL_PLANE, f"--api-server={target}", "--preserve-client-ip"
        )
        one_hop, two_hops = [], []
        for name, splice in (("copying", False), ("splice", True)):
            far, near = free_address(server.ip), free_address("127.0.0.1")
            second = start_haproxy(server, far, target, splice=splice)
            first = start_haproxy(worker, near, far, splice=splice)
            one_hop.append(tcp_route(f"HAProxy, {name}", far, second))
            two_hops.append(tcp_route(f"two HAProxy, {name}", near, first, second))
        direct, gate_address = tcp_route("direct", exposed), HostPort(server.ip, 6443)
        alone = tcp_route("gate", gate_address, gate)
        _require_preserved_address(lab, alone, target)
        tables = list(_race(settings, direct, "Gate", one_hop, [alone]))

        proxy = _started(lab, "proxy", WORKER, f"--balancer={gate_address}")
        ours = [tcp_route("proxy and gate", PROXY, proxy, gate)]
        listen = free_address("127.0.0.1")
        flags = [f"--listen={listen}", f"--admin={free_address('127.0.0.1')}", "--no-plain-relay"]
        command = ["kubegate", "proxy", *flags, f"--balancer={gate_address}", "--state-dir=/run/l"]
        ours.append(tcp_route("the same on the link", listen, worker.spawn(command), gate))
        for streams, route in enumerate(ours):
            with closing(route.open()):
                eventually(partial(_has_streams, lab, streams), f"{route.name} to take its route")
        tables += _race(settings, direct, "Proxy and gate", two_hops, ours)
        if lost := lab.daemon("gate", CONTROL_PLANE).metric(
            "kubegate_gate_client_ip_fallbacks_total"
        ):
            raise RuntimeError(f"the gate did not preserve the address of {lost:g} clients")
    yield from tables


def _require_preserved_address(lab: Deployment, route: Route, target: HostPort) -> None:
    client = lab.cluster.host(WORKER).ip
    command = ["ss", "--no-header", "--tcp", "--numeric", "src", str(target), "dst", client]

    def is_seen() -> bool:
        with closing(route.open()):
            return bool(lab.cluster.host(CONTROL_PLANE).run(command).stdout)

    eventually(is_seen, "the target to see the client's address")


def _has_streams(lab: Deployment, count: int) -> bool:
    return lab.daemon("gate", CONTROL_PLANE).metric("kubegate_gate_link_streams") == count


def tunnels(settings: Settings) -> Iterator[Table]:
    """Tunnel and agent against konnectivity, in HTTPConnect mode."""
    with _two_hosts() as lab:
        server, worker = lab.cluster.host(CONTROL_PLANE), lab.cluster.host(WORKER)
        start_target(worker, target := free_address(worker.ip), API_SERVER)
        flags = f"--server={server.ip}:8180", f"--node-port={target.port}"
        ends = [_started(lab, "tunnel", CONTROL_PLANE), _started(lab, "agent", WORKER, *flags)]
        ours, peers = egress_route("tunnel and agent", server.path(EGRESS_SOCKET), target, ends), []
        if programs := settings.konnectivity:
            socket = _KONNECTIVITY_SOCKET
            ends = start_konnectivity(lab.cluster, programs, "http-connect", CONTROL_PLANE, socket)
            peers.append(egress_route("konnectivity", server.path(socket), target, ends))
        with server.network():
            yield from _race(settings, tcp_route("direct", target), "Tunnel", peers, [ours])


def _race(
    settings: Settings, direct: Route, title: str, peers: Sequence[Route], ours: Sequence[Route]
) -> Iterator[Table]:
    return Race(workloads.ALL, settings).run(f"{title}, between hosts", direct, peers, ours)


def worker(settings: Settings) -> Iterator[Table]:
    """The memory of all that a worker runs, in one process and in three, and of its peers."""
    with _two_hosts() as lab:
        server, host = lab.cluster.host(CONTROL_PLANE), lab.cluster.host(WORKER)
        gate_address = HostPort(server.ip, 6443)
        for part in ("gate", "tunnel"):
            _started(lab, part, CONTROL_PLANE)
        lab.cluster.write_kubeconfig(
            host,
            "/etc/kubernetes/kubelet.conf",
            lab.cluster.node_identities[WORKER],
            f"https://{gate_address}",
        )
        admin = f"127.0.0.1:{ADMIN_PORTS['repoint']}"
        repoint = f"{{restart-command: 'true', confirm-within: '0', admin: ['{admin}']}}"
        start_target(host, target := free_address(host.ip), API_SERVER)
        config = f"repoint: {repoint}\nagent: {{node-port: [{target.port}]}}\n"
        host.write("/etc/kubegate/config.yaml", config)
        linked = [lab.add(part, WORKER) for part in ("agent", "proxy")]
        pages = [*linked, lab.add("repoint", WORKER)]

        def at_rest(name: str, processes: Sequence[Running]) -> Row:
            time.sleep(settings.quiet_seconds)
            return [name, anonymous_memory(processes) / MB, memory(processes) / MB]

        rows = []
        for commands in (["worker"], ["agent", "proxy", "repoint"]):
            processes = [host.spawn(["kubegate", each], name=each) for each in commands]
            for daemon in linked:
                eventually(daemon.ready, f"a ready {daemon.part}")
            for daemon, path in product(pages, ("/", "/status", "/metrics")):
                eventually(partial(_serves, daemon, path), f"{path} of the {daemon.part}")
            route = egress_route("the tunnel", server.path(EGRESS_SOCKET), target, processes)
            workloads.bulk(route, settings.seconds)
            rows.append(at_rest(f"kubegate {', '.join(commands)}", processes))
            for each in commands:
                host.kill(each)
        if programs := settings.konnectivity:
            socket = _KONNECTIVITY_SOCKET
            _, agent = start_konnectivity(lab.cluster, programs, "grpc", CONTROL_PLANE, socket)
            haproxy = start_haproxy(host, PROXY, gate_address, splice=False)
            rows.append(at_rest("konnectivity's agent and HAProxy", [agent, haproxy]))
    note = "Each of our admin ports has served its pages, and the agent has carried a download."
    yield Table("A worker at rest", ["", "anonymous MB", "resident MB"], rows, note)


def _serves(daemon: Daemon, path: str) -> bool:
    return daemon.get(path)[0] == HTTPStatus.OK
