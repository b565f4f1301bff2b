"""All three paths on one cluster: gates behind HAProxy, and workers that accept no connection."""

import hashlib
import http.client
import random
import socket
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.lab import deploy, tools, wait_for
from tests.lab.control_plane import EGRESS_SOCKET

CONTROL_PLANES = ["cp1", "cp2", "cp3"]
# Shorter than Kubernetes' 50 s, so that the test can outlast it. Leases are renewed every 3 s.
NODE_GRACE = timedelta(seconds=20)


@pytest.fixture(scope="module")
def lab():
    with deploy(
        control_planes=3,
        workers=2,
        kubeadm_names=True,
        kubelet_config={"nodeLeaseDurationSeconds": 12},
        extra_args={
            "kube-controller-manager": [
                f"--node-monitor-grace-period={NODE_GRACE.seconds}s",
                "--node-monitor-period=1s",
            ]
        },
    ) as lab:
        lab.wait_linked()
        for worker in lab.cluster.worker_names:
            lab.cluster.run_pod(f"web-{worker}", worker)
        yield lab


def test_a_ticket_holder_gets_through_the_balancer_and_the_gate(lab):
    nodes = lab.kubectl("get", "nodes", "-oname").stdout
    assert nodes.split() == ["node/w1", "node/w2"]
    echo = partial(lab.kubectl, "exec", "-i", "web-w1", "--", "cat", input="echo")
    if tools.VERSION == "1.30.3":  # Its WebSockets know no https proxy, and it does not fall back.
        assert "proxy: unknown scheme: https" in echo(check=False).stderr
        echo = partial(echo, env={"KUBECTL_REMOTE_COMMAND_WEBSOCKETS": "false"})
    assert echo().stdout == "echo"


def test_an_administrator_without_a_ticket_is_told_that_one_is_needed(lab):
    result = lab.cluster.kubectl("get", "nodes", check=False)
    assert result.returncode != 0
    assert result.stdout == ""
    assert "ticket" in result.stderr.splitlines()[-1]


def test_the_gate_and_tunnel_identity_reads_what_it_needs_and_no_more(lab):
    def may(*what):
        kubeconfig = "/etc/kubernetes/kubegate.conf"
        asked = lab.cluster.kubectl(
            "auth", "can-i", *what, on="cp1", kubeconfig=kubeconfig, check=False
        )
        return {"yes": True, "no": False}[asked.stdout.strip()]

    assert may("watch", "nodes")
    assert may("watch", "configmaps/kubegate", "-nkube-system")
    assert not may("update", "configmaps/kubegate", "-nkube-system")
    assert not may("get", "configmaps/kubeadm-config", "-nkube-system")
    assert not may("list", "secrets", "-A")
    assert not may("get", "nodes", "--subresource=proxy")


def test_no_control_plane_can_dial_a_kubelet_itself(lab):
    with pytest.raises(TimeoutError):
        lab.cluster.host("cp1").connect(lab.cluster.host("w1").ip, 10250, timeout=1)


@pytest.mark.parametrize("cp", CONTROL_PLANES)
def test_logs_exec_and_pod_proxy_reach_every_worker(lab, cp):
    for pod in ("web-w1", "web-w2"):
        hello = f"hello from {pod}\n"
        assert lab.cluster.kubectl("logs", pod, on=cp).stdout == hello
        assert lab.cluster.kubectl("exec", pod, "--", "hostname", on=cp).stdout == f"{pod}\n"
        path = f"/api/v1/namespaces/default/pods/{pod}:8080/proxy/"
        assert lab.cluster.api(path, on=cp) == hello


@pytest.mark.parametrize("cp", CONTROL_PLANES)
def test_cp_carries_20_mib_each_way(lab, cp, tmp_path):
    sent, received = tmp_path / "sent", tmp_path / "received"
    sent.write_bytes(random.Random(cp).randbytes(20 << 20))
    digest = hashlib.sha256(sent.read_bytes()).hexdigest()

    lab.cluster.kubectl("cp", str(sent), "web-w1:/tmp/copy", on=cp)
    in_pod = lab.cluster.kubectl("exec", "web-w1", "--", "sha256sum", "/tmp/copy", on=cp)
    lab.cluster.kubectl("cp", "web-w1:/tmp/copy", str(received), on=cp)

    assert in_pod.stdout.split()[0] == digest
    assert hashlib.sha256(received.read_bytes()).hexdigest() == digest


@pytest.mark.parametrize("cp", CONTROL_PLANES)
def test_port_forward(lab, cp):
    host = lab.cluster.host(cp)
    kubeconfig = "--kubeconfig=/etc/kubernetes/admin.conf"
    host.spawn(["kubectl", kubeconfig, "port-forward", "web-w2", "18080:8080"])
    host.await_daemon("kubectl", lambda: "Forwarding from" in host.read_log("kubectl"))
    page = host.run(["curl", "--silent", "--show-error", "http://127.0.0.1:18080/"])
    host.kill("kubectl")
    assert page.stdout == "hello from web-w2\n"


@pytest.mark.parametrize("cp", CONTROL_PLANES)
def test_a_target_outside_the_routing_table_is_refused_and_sees_no_connection(lab, cp):
    outsider = lab.cluster.host("client")
    with outsider.network(), socket.create_server((outsider.ip, 0)) as listener:
        target = f"{outsider.ip}:{listener.getsockname()[1]}"
        with socket.socket(socket.AF_UNIX) as egress:
            egress.settimeout(30)
            egress.connect(str(lab.cluster.host(cp).path(EGRESS_SOCKET)))
            egress.sendall(f"CONNECT {target} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n".encode())
            with http.client.HTTPResponse(egress) as reply:
                reply.begin()
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert reply.status == 403
    assert outsider.ip in reply.reason


def test_every_daemon_serves_health_and_metrics(lab):
    assert len(lab.daemons) == 10
    for daemon in lab.daemons.values():
        assert daemon.get("/healthz")[0] == 200, daemon
        daemon.wait_ready()
        names = [
            family.name for family in text_string_to_metric_families(daemon.get("/metrics")[1])
        ]
        assert any(name.startswith(f"kubegate_{daemon.part}_") for name in names), daemon


def test_workers_stay_ready_and_reachable_with_the_balancer_dark(lab):
    cluster = lab.cluster

    def ready_since(worker):
        conditions = cluster.api(f"/api/v1/nodes/{worker}")["status"]["conditions"]
        ready = next(condition for condition in conditions if condition["type"] == "Ready")
        assert ready["status"] == "True"
        return ready["lastTransitionTime"]

    def renewed_after(moment):
        renewals = map(cluster.lease_renewed, cluster.worker_names)
        return min(map(datetime.fromisoformat, renewals)) > moment

    before = [ready_since(worker) for worker in cluster.worker_names]
    cluster.blackhole("lb")
    try:
        past_the_grace = datetime.now(UTC) + NODE_GRACE + timedelta(seconds=2)
        assert lab.kubectl("get", "--raw=/readyz", "--request-timeout=2s", check=False).returncode
        wait_for("renewed leases", lambda: renewed_after(past_the_grace), timeout=90)
        assert [ready_since(worker) for worker in cluster.worker_names] == before
        for cp in CONTROL_PLANES:
            assert cluster.kubectl("exec", "web-w2", "--", "hostname", on=cp).stdout == "web-w2\n"
    finally:
        cluster.heal("lb")
