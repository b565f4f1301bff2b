"""The refusals whose cause is hard to bring about in the lab. Each has a twin that passes."""

import shutil
import socket
import subprocess
import time
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from cli.setup import balancer, live, preflight
from cli.setup.api_server import Pod
from cli.setup.gate import AccessSettings
from kubegate.wire.address import HostPort
from tests.setup.conftest import kubeadm_pod
from tests.support import eventually

NODE = {
    "metadata": {"name": "cp1"},
    "spec": {"podCIDRs": ["10.244.1.0/24"]},
    "status": {"addresses": [{"type": "InternalIP", "address": "192.0.2.11"}]},
}


def mirror(node_name, address):
    pod = kubeadm_pod(address=address)
    pod["spec"]["nodeName"] = node_name
    return Pod(pod)


@pytest.fixture
def node(machine):
    return SimpleNamespace(
        machine=machine,
        pod=Pod(kubeadm_pod()),
        api_servers=[mirror("cp1", "192.0.2.11"), mirror("cp2", "192.0.2.12")],
        nodes=[NODE],
        webhooks=[],
        cluster=Mock(**{"obstacle.return_value": None}),
        objects_at=Mock(return_value=[]),
    )


def refusals(findings):
    return " ".join(finding.text for finding in findings if finding.refuses)


def test_two_control_planes_that_advertise_one_address(node):
    assert not refusals(preflight.manifest_can_change(node))
    node.api_servers[1] = mirror("cp2", "192.0.2.11")
    assert "cp1, cp2 all advertise 192.0.2.11" in refusals(preflight.manifest_can_change(node))


@pytest.mark.parametrize(
    ("key", "words"),
    [("args", ["--bind-address=192.0.2.11"]), ("command", ["--bind-address", "192.0.2.11"])],
)
def test_a_flag_that_setup_would_overlook(node, key, words):
    pod = kubeadm_pod()
    pod["spec"]["containers"][0].setdefault(key, []).extend(words)
    node.pod = Pod(pod)
    assert "does not give --bind-address" in refusals(preflight.manifest_can_change(node))


@pytest.mark.parametrize("kind", ["ClusterIP", "ExternalName"])
def test_a_webhook_behind_a_name_outside_the_cluster(node, kind):
    node.webhooks = [{"service": {"namespace": "policy", "name": "hook"}}]
    node.cluster.api.get.return_value = {"spec": {"type": kind}}
    found = refusals(preflight.tunnel_can_serve(node))
    assert ("ExternalName Service policy/hook" in found) is (kind == "ExternalName")
    node.cluster.api.get.assert_called_once_with("/api/v1/namespaces/policy/services/hook")


@pytest.mark.parametrize(
    ("source", "settings", "refused"),
    [("172.16.0.9", {}, True), ("172.16.0.9", {"pod-cidr": "172.16.0.0/16"}, False)],
)
def test_pods_that_enforce_would_shut_out(node, monkeypatch, source, settings, refused):
    report = {"tables": {"audit": [{"source": source, "last_at": time.time()}]}}
    monkeypatch.setattr(live, "daemon_report", lambda _: report)
    node.objects_at.return_value = [{"status": {"podIP": source}}]
    wanted = AccessSettings.of({"ticket-key": "a.pub"} | settings)
    found = refusals(preflight.enforcing_is_safe(node, wanted))
    assert (f"the pods at {source}" in found) is refused


@pytest.mark.parametrize(
    ("peer", "ranges", "refused"),
    [("192.0.2.11", [], False), ("10.9.0.5", [], True), ("10.9.0.5", ["10.9.0.0/24"], False)],
)
def test_an_etcd_member_that_lockdown_would_cut_off(node, monkeypatch, peer, ranges, refused):
    monkeypatch.setattr(live, "daemon_report", lambda _: None)
    command = ["etcd", f"--initial-advertise-peer-urls=https://{peer}:2380"]
    node.objects_at.return_value = [{"spec": {"containers": [{"command": command}]}}]
    found = refusals(preflight.lockdown_fits(node, {"control-plane-range": ranges}))
    assert (f"the etcd member at {peer}" in found) is refused


def test_another_program_that_uses_the_proxy():
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        listen = HostPort(*proxy.getsockname())
        assert not refusals(preflight.proxy_can_go(listen))
        with socket.create_connection(listen) as client:
            holder = subprocess.Popen([shutil.which("sleep"), "60"], stdin=client)
        try:
            # Popen returns a moment before the kernel shows the new program's arguments.
            said = "sleep reaches the API server"
            eventually(lambda: said in refusals(preflight.proxy_can_go(listen)), "the refusal")
        finally:
            holder.kill()
            holder.wait()


@pytest.mark.parametrize("still_probes", [True, False])
def test_a_balancer_that_still_checks_the_gates_probe_port(monkeypatch, still_probes):
    began = time.time()

    def report(_):
        last = time.time() if still_probes else began - 1
        row = {"address": "192.0.2.2", "balancer": True, "probes": 1000, "last_probe_at": last}
        return {"started_at": began - 100, "tables": {"peers": [row]}}

    monkeypatch.setattr(live, "daemon_report", report)
    found = refusals(balancer.before_removal(balancer.Observation()))
    assert ("the balancer at 192.0.2.2 checks health" in found) is still_probes
