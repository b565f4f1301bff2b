"""Real kubelets and kube-proxy in the middle of a rollout: cp1 has a gate, the others are bare."""

import signal
import time
from datetime import datetime
from itertools import pairwise

import pytest

from tests.cluster.failover import SERVICES, Worker
from tests.lab import deploy, wait_for

# Longer than the 50 s after which a node without heartbeats is NotReady.
OUTAGE_SECONDS = 60
MOVE_WITHIN = 5  # The default, within which the clients of a stopping gate are closed.
HOMES = {"w1": "cp1", "w2": "cp2"}


@pytest.fixture(scope="module")
def lab():
    with deploy(
        ["gate", "proxy"],
        flags={"gate": ["--mode=audit"]},
        control_planes=3,
        workers=2,
        bind={"cp1": "loopback", "cp2": "node", "cp3": "node"},
        lb_send_proxy=False,
        lb_readyz_port=None,
        kubeadm_names=True,
        kube_proxy="iptables",
        autostart_kubelets=False,
    ) as lab:
        settle(lab)
        lab.cluster.run_pod("web", "w1")
        yield lab


def settle(lab):
    """Start each worker's clients while only its home can be reached."""
    cluster, workers = lab.cluster, {name: Worker(lab, name) for name in HOMES}
    for name, worker in workers.items():
        worker.await_state("ready")
        for other in {"lb", *cluster.cp_names} - {HOMES[name]}:
            cluster.partition(name, other)
    cluster.start_kubelets()
    for name in workers:
        wait_for("rules", lambda name=name: "10.96.0.1/" in rules(cluster, name))
    cluster.heal()
    for name, worker in workers.items():
        worker.await_state("ready")
        assert worker.row(HOMES[name])["connections"] >= 2
    assert [workers["w1"].row(cp)["kind"] for cp in HOMES.values()] == ["gate", "API server"]


def rules(cluster, name):
    return cluster.host(name).run(["iptables-save"]).stdout


def test_a_reload_of_the_gate_cuts_no_exec_no_watch_and_no_kubelet(lab):
    cluster, worker, gate = lab.cluster, Worker(lab, "w1"), lab.daemon("gate", "cp1")
    for other in ("lb", "cp2", "cp3"):  # So that the streams go through the gate.
        cluster.partition("w1", other)
    with worker.quiet_streams("web"):
        cluster.heal()
        worker.await_state("ready")
        held = worker.row("cp1")["connections"]
        gate.process.send_signal(signal.SIGHUP)
        wait_for("the handover", lambda: "handed the ports over" in gate.log())
        time.sleep(MOVE_WITHIN + 1)
        assert worker.row("cp1")["connections"] >= held >= 4
        worker.connect_to("cp1").close()
    assert not worker.proxy.metric("kubegate_proxy_moved_clients_total")


def test_nodes_outlast_the_balancer_and_the_control_plane_they_were_using(lab):
    cluster = lab.cluster
    renewals = {name: {cluster.lease_renewed(name)} for name in HOMES}
    for name in ("lb", *HOMES.values()):
        cluster.blackhole(name)
    service = {"metadata": {"name": "new"}, "spec": {"ports": [{"port": 80}]}}
    address = cluster.api(SERVICES, service)["spec"]["clusterIP"]

    until = time.monotonic() + OUTAGE_SECONDS
    with Worker(lab, "w1").quiet_streams("web"):
        while time.monotonic() < until:
            for name in HOMES:
                assert cluster.node_ready(name)
                renewals[name].add(cluster.lease_renewed(name))
            time.sleep(1)

    for name, seen in renewals.items():
        times = sorted(map(datetime.fromisoformat, seen))
        gaps = [round((later - earlier).total_seconds(), 1) for earlier, later in pairwise(times)]
        print(f"{name}: seconds between lease renewals: {gaps}")
        # A kubelet left on its dead connection manages one or two in this time.
        assert len(gaps) >= 4
        wait_for("the new Service", lambda name=name: f"{address}/" in rules(cluster, name))
