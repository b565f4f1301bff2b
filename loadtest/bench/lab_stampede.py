"""A fleet of proxies and a real kubelet before real API servers. It needs root, as `lab` does."""

import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from http import HTTPStatus
from http.client import HTTPException
from itertools import pairwise
from statistics import median
from typing import Self

from demo.client import TIMEOUT, Client
from demo.waiting import eventually
from loadtest.bench.failover import ARRANGEMENTS, Fault
from loadtest.bench.lab_peers import WORKER
from loadtest.bench.proxies import CONTROL_PLANES, LINKED
from loadtest.bench.report import Row, Settings, Table
from loadtest.bench.stampede import (
    DOWN_SECONDS,
    FAILED_SECONDS,
    FIRST_PORT,
    HEADER,
    PAUSE_SECONDS,
    HeldConnections,
    ProxyFleet,
    Trial,
    run_trials,
)
from tests.lab import Cluster, Deployment, deploy

NODES = 40
LOSS_PERCENT = 10
STRESS_SECONDS = 20
FLOOD_CONNECTIONS = 200
# The kubelet then renews its lease every 2 s, so that a short loss of its connection shows.
KUBELET_SETTINGS = {"nodeLeaseDurationSeconds": 8}
LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"
CONFIG_MAPS = "/api/v1/namespaces/default/configmaps"


class RequestFlood:
    """Connections to one API server that each list a megabyte of ConfigMaps, over and over."""

    def __init__(self, cluster: Cluster, cp: str) -> None:
        self._connect = partial(cluster.host(cp).connect, cluster.bind_address(cp), 6443, TIMEOUT)
        self._context = cluster.ca.client_context(cluster.admin)
        self._stopping = threading.Event()
        self._threads = [threading.Thread(target=self._ask) for _ in range(FLOOD_CONNECTIONS)]
        self.latencies: list[float] = []
        for number in range(10):
            data = {"numbers": " ".join(map(str, range(20_000)))}
            cluster.api(CONFIG_MAPS, {"metadata": {"name": f"bulk-{number}"}, "data": data})

    def begin(self) -> None:
        for thread in self._threads:
            thread.start()

    def end(self) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join()

    def _ask(self) -> None:
        with Client(self._connect, self._context) as client:
            client.headers["Accept-Encoding"] = "gzip"  # Work for the server, and little for us.
            while not self._stopping.is_set():
                began = time.monotonic()
                with suppress(OSError, HTTPException):
                    if client.get(CONFIG_MAPS).status == HTTPStatus.OK:
                        self.latencies.append(time.monotonic() - began)


class KubeletMonitor:
    """Samples the worker's lease and Ready condition from one control plane, in a thread."""

    def __init__(self, cluster: Cluster, cp: str) -> None:
        self._get = partial(cluster.api, on=cp)
        self._renewals: list[float] = []
        self._stayed_ready = True
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._sample)

    def __enter__(self) -> Self:
        self._thread.start()
        eventually(lambda: self._renewals, "the kubelet's lease")
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopping.set()
        self._thread.join()

    def take_figures(self) -> Row:
        """Wait for a renewal. Give the longest gap since the last call, and if it stayed Ready."""
        now = time.time()
        eventually(lambda: self._renewals[-1] > now, "a lease renewal")
        gap = max(later - earlier for earlier, later in pairwise(self._renewals))
        del self._renewals[:-1]
        return [gap, "yes" if self._stayed_ready else "no"]

    def _sample(self) -> None:
        while not self._stopping.wait(0.5):
            with suppress(OSError, HTTPException):
                conditions = self._get(f"/api/v1/nodes/{WORKER}")["status"]["conditions"]
                self._stayed_ready &= ("Ready", "True") in [
                    (c["type"], c["status"]) for c in conditions
                ]
                renewed = self._get(f"{LEASES}/{WORKER}")["spec"]["renewTime"]
                self._renewals.append(datetime.fromisoformat(renewed).timestamp())


def stress(settings: Settings) -> Iterator[Table]:
    """40 proxies and a kubelet: packet loss, overload, a pause, a freeze, a blackhole."""
    header = [*HEADER, "kubelet's longest lease gap s", "Ready so far"]
    for name, parts in ARRANGEMENTS.items():
        with deploy(parts, control_planes=CONTROL_PLANES, kubelet_config=KUBELET_SETTINGS) as lab:
            victim = _kubelets_control_plane(lab)
            flood = RequestFlood(lab.cluster, victim)
            rows = list(_run(lab, victim, _trials(lab, victim, flood)))
        note = (
            f"The overloaded API server answered {len(flood.latencies):,} lists, in a median of"
            f" {median(flood.latencies):.1f} s. The kubelet renews its lease every 2 s."
        )
        yield Table(f"{NODES} proxies and a real kubelet before real {name}", header, rows, note)


def _trials(lab: Deployment, victim: str, flood: RequestFlood) -> list[Trial]:
    cluster = lab.cluster
    lose = partial(cluster.lose_packets, WORKER)
    loss = Fault(f"{LOSS_PERCENT}% of packets lost", partial(lose, LOSS_PERCENT), partial(lose, 0))
    send = cluster.host(victim).processes["kube-apiserver"].send_signal
    stop, resume = partial(send, signal.SIGSTOP), partial(send, signal.SIGCONT)
    return [
        Trial(loss, STRESS_SECONDS),
        Trial(Fault(f"API server paused for {PAUSE_SECONDS} s", stop, resume), PAUSE_SECONDS),
        Trial(Fault("overloaded by requests", flood.begin, flood.end), STRESS_SECONDS),
        Trial(Fault("API server frozen for good", stop, resume), FAILED_SECONDS),
        Trial(Fault("dark", partial(cluster.blackhole, victim), cluster.heal), DOWN_SECONDS),
    ]


def _run(lab: Deployment, victim: str, trials: list[Trial]) -> Iterator[Row]:
    source = next(cp for cp in lab.cluster.cp_names if cp != victim)
    with KubeletMonitor(lab.cluster, source) as kubelet:
        for row in run_trials(partial(_fleet, lab, victim), trials, victim):
            yield [*row, *kubelet.take_figures()]


def _kubelets_control_plane(lab: Deployment) -> str:
    """The control plane that carries most of the connections of the worker's own proxy."""
    rows = lab.daemon("proxy", WORKER).status()["tables"]["control_planes"]
    return _name_of(lab.cluster, max(rows, key=lambda row: row["connections"])["address"])


def _name_of(cluster: Cluster, address: str) -> str:
    return str(next(host.name for host in cluster.hosts.values() if f"{host.ip}:6443" == address))


def _put_kubelet_on(lab: Deployment, cp: str) -> None:
    """Restart the worker's own proxy while it can reach no other control plane."""
    cluster, proxy = lab.cluster, lab.daemon("proxy", WORKER)
    if _kubelets_control_plane(lab) == cp:
        return
    for other in {"lb", *cluster.cp_names} - {cp}:
        cluster.partition(WORKER, other)
    proxy.restart()
    eventually(lambda: proxy.status()["figures"]["clients_served"], "the kubelet")
    cluster.heal()
    eventually(lambda: proxy.status()["figures"]["serving"] == CONTROL_PLANES, "the others")


@contextmanager
def _fleet(lab: Deployment, victim: str) -> Iterator[ProxyFleet]:
    cluster, host = lab.cluster, lab.cluster.host(WORKER)
    context = cluster.ca.client_context(cluster.node_identities[WORKER])
    command = [sys.executable, "-m", "loadtest.bench.proxies", "/etc/kubernetes/kubelet.conf"]
    command += [f"{cluster.host('lb').ip}:6443", f"127.0.0.1:{FIRST_PORT}", "/run/proxies"]

    def client_of(node: int) -> Client:
        return Client(partial(host.connect, "127.0.0.1", FIRST_PORT + node, TIMEOUT), context)

    def ask(client: Client) -> str:
        reply = client.get("/api")
        if reply.status != HTTPStatus.OK:
            raise HTTPException(f"status {reply.status}")
        return _name_of(cluster, reply.json()["serverAddressByClientCIDRs"][0]["serverAddress"])

    _put_kubelet_on(lab, victim)
    host.log("proxies").unlink(missing_ok=True)
    host.spawn([*command, str(NODES)], name="proxies")
    try:
        host.await_daemon("proxies", lambda: LINKED in host.read_log("proxies"))
        with HeldConnections(NODES, client_of, ask) as held:
            yield ProxyFleet(held, partial(host.read_log, "proxies"))
    finally:
        host.kill("proxies")
