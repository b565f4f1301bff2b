"""`kubegate doctor` with no flags on real nodes, where it must find everything by itself."""

import pytest

from cli.setup.identity import KUBECONFIG
from tests.lab import deploy, wait_for


@pytest.fixture(scope="module")
def lab():
    with deploy(control_planes=1, workers=1) as lab:
        lab.cluster.run_pod("web", "w1")
        yield lab


def doctor(lab, on, *flags):
    result = lab.cluster.host(on).run(["kubegate", "doctor", *flags], check=False, timeout=120)
    assert result.returncode == ("\nNo problems found." not in result.stdout), result.stderr
    return result.stdout


def healthy(lab, on, *flags):
    def passes():
        if "\nNo problems found." not in (said := doctor(lab, on, "--timeout=30s", *flags)):
            raise OSError(said)
        return said

    return wait_for(f"clean bill of health on {on}", passes)


def test_a_healthy_cluster_has_no_problem_from_anywhere(lab):
    said = healthy(lab, "cp1")
    assert "this host > the API server > w1's kubelet" in said
    assert "the API server sends the cluster's traffic to" in said
    assert "the gate may read all that it needs" in said
    assert "the tunnel knows a range for each of the 1 pod addresses" in said
    assert "skipped" not in said

    assert "this host > the proxy at 127.0.0.1:7443 > a control plane" in healthy(lab, "w1")
    lab.kubeconfig.chmod(0o600)
    assert "> the ticket door >" in healthy(lab, "client", f"--kubeconfig={lab.kubeconfig}")


def test_the_cluster_view_comes_by_the_nodes_proxy_and_by_no_other(lab):
    command = ["kubegate", "status", "--cluster", f"--kubeconfig={lab.kubeconfig}"]
    client = lab.cluster.host("client")
    wait_for("a clean view", lambda: client.run(command, check=False).returncode == 0)
    by_pod = "--raw=/api/v1/namespaces/default/pods/web:0/proxy/cluster"
    assert "served only as nodes/" in lab.kubectl("get", by_pod, check=False).stderr


def test_a_dark_balancer_is_the_only_broken_hop(lab):
    lab.cluster.blackhole("lb")
    try:
        broken = [
            line for line in doctor(lab, "w1", "--timeout=10s").splitlines() if "BROKEN" in line
        ]
    finally:
        lab.cluster.heal()
    assert len(broken) == 1
    assert f"at the balancer at {lab.cluster.host('lb').ip}:6443: timed out" in broken[0]


def test_a_missing_role_and_an_open_admin_port(lab):
    lab.cluster.kubectl("delete", "rolebinding", "kubegate:control-planes", on="cp1")
    ask = ["kubectl", f"--kubeconfig={KUBECONFIG}", "auth", "can-i", "list", "endpoints/kubernetes"]
    cp1 = lab.cluster.host("cp1")
    wait_for("loss of the role", lambda: cp1.run(ask, check=False).stdout.startswith("no"))
    tunnel = lab.daemon("tunnel", "cp1")
    tunnel.flags.append("--admin=0.0.0.0:8181")
    tunnel.restart()
    said = doctor(lab, "cp1", "--timeout=30s")
    assert "the gate may not list endpoints" in said
    assert "the tunnel's admin port is open on 0.0.0.0:8181" in said
