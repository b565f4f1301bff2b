"""What only real packets and a real kubelet can show. It needs root and `tests/lab/setup`."""

import time
from collections.abc import Iterator
from datetime import datetime
from functools import partial
from itertools import pairwise

from demo.client import TIMEOUT, Client, dial_egress
from demo.daemon import ready_control_planes
from demo.waiting import eventually
from loadtest.bench.failover import ARRANGEMENTS, CALM_HEADER, FAULT_HEADER, Fault, Scene
from loadtest.bench.lab_peers import WORKER
from loadtest.bench.links import has_ended
from loadtest.bench.report import Row, Settings, Table, time_until
from tests.lab import Deployment, deploy
from tests.lab.control_plane import EGRESS_SOCKET

OUTAGE_SECONDS = 60
PROXY_PORT = 7443
KUBELET_PORT = 10250


def blackhole(settings: Settings) -> Iterator[Table]:
    """Dropped packets: a control plane's, its etcd's, the balancer's and a node's."""
    faults: list[Row] = []
    calm: list[Row] = []
    for name, parts in ARRANGEMENTS.items():
        with deploy(parts, control_planes=3, workers=1, autostart_kubelets=False) as lab:
            scene = _scene(name, lab)
            cut_off = partial(lab.cluster.partition, "cp1", "etcd")
            for fault in (
                _dark(lab, "cp1", "a control plane"),
                Fault("its way to etcd", cut_off, lab.cluster.heal),
            ):
                faults.append(scene.survive(fault, settings.rounds))
            calm.append(scene.keep_calm(_dark(lab, "lb", "the balancer")))
    yield Table("Failover from a blackhole", FAULT_HEADER, faults)
    yield Table("The balancer in a blackhole", CALM_HEADER, calm)
    with deploy(["tunnel", "agent"]) as lab:
        socket = lab.cluster.host("cp1").path(EGRESS_SOCKET)
        kubelet = f"{lab.cluster.host(WORKER).ip}:{KUBELET_PORT}"
        with eventually(partial(dial_egress, socket, kubelet), "the tunnel") as plain:
            context = lab.cluster.ca.client_context()
            with context.wrap_socket(plain, server_hostname=WORKER) as stream:
                lab.cluster.blackhole(WORKER)
                seconds = time_until(partial(has_ended, stream))
    yield Table("A node in a blackhole", ["seconds until", ""], [["its stream is ended", seconds]])


def _dark(lab: Deployment, host: str, description: str) -> Fault:
    return Fault(description, partial(lab.cluster.blackhole, host), lab.cluster.heal)


def _scene(name: str, lab: Deployment) -> Scene:
    cluster, proxy = lab.cluster, lab.daemon("proxy", WORKER)
    connect = partial(cluster.host(WORKER).connect, "127.0.0.1", PROXY_PORT, TIMEOUT)

    def reset() -> None:
        proxy.restart()
        eventually(lambda: len(ready_control_planes(proxy.status())) == 3, "three control planes")

    reset()
    return Scene(name, partial(Client, connect, cluster.ca.client_context(cluster.admin)), reset)


def kubelet(settings: Settings) -> Iterator[Table]:
    """A real kubelet, for 60 s without the balancer and its control plane."""
    rows: list[Row] = []
    for name, parts in ARRANGEMENTS.items():
        with deploy(parts, control_planes=3, workers=1) as lab:
            rows.append([name, *_outage(lab)])
    header = ["", "longest time between lease renewals, s", "times seen NotReady"]
    title = f"A real kubelet, {OUTAGE_SECONDS} s without the balancer and its control plane"
    yield Table(title, header, rows, "The kubelet renews its lease every 10 s.")


def _outage(lab: Deployment) -> tuple[float, int]:
    """The cut comes just before a renewal is due, which is the worst moment for it."""
    cluster = lab.cluster
    renewed = partial(cluster.lease_renewed, WORKER)
    first = eventually(renewed, "a lease")
    renewals = {eventually(lambda: (latest := renewed()) != first and latest, "a renewal")}
    time.sleep(9.5)
    rows = ready_control_planes(lab.daemon("proxy", WORKER).status())
    used = max(rows, key=lambda row: row["connections"])
    victim = next(cp for cp in cluster.cp_names if f"{cluster.host(cp).ip}:" in used["address"])
    # Partitions and not blackholes, so that the controllers keep judging the node.
    cluster.partition(WORKER, "lb")
    cluster.partition(WORKER, victim)
    deadline, not_ready = time.monotonic() + OUTAGE_SECONDS, 0
    while time.monotonic() < deadline:
        renewals.add(renewed())
        not_ready += not cluster.node_ready(WORKER)
        time.sleep(0.5)
    times = [*sorted(datetime.fromisoformat(str(at)).timestamp() for at in renewals), time.time()]
    return max(later - earlier for earlier, later in pairwise(times)), not_ready
