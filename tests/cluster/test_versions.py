"""What depends on the version of Kubernetes. `make test-versions` runs this on each."""

import re
from functools import partial

import pytest

from tests.cluster.rollout import (
    api_server,
    assert_healthy,
    assert_only_tickets_get_in,
    await_control_planes,
    await_scheduler,
    configuration,
    give_client_admin_conf,
    outside,
    steady_client,
)
from tests.lab import Network, tools, wait_for
from tests.lab.kubeadm import API, KubeadmCluster
from tests.lab.manual import Manual

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

NEW = tools.DEFAULT_VERSION


def test_kubeadm_accepts_the_rendered_files():
    with Network() as network:
        host = network.add_host("cp1", 11)
        host.run(["ip", "route", "add", "default", "dev", "eth0"])
        flags = ["--load-balancer=none", f"--kubeadm-api={API}", "--render=/run/files"]
        host.run(["kubegate", "setup", "control-plane", *flags])
        discovery = "discovery: {file: {kubeConfigPath: /run/discovery.conf}}\n"
        join = host.path("/run/files/kubeadm-join.yaml")
        join.write_text(join.read_text() + discovery)
        host.write("/run/discovery.conf", "")
        for verb in ("init", "join"):
            config = f"--config=/run/files/kubeadm-{verb}.yaml"
            assert host.run(["kubeadm", "config", "validate", config]).stdout == "ok\n"


def upgrade_kubelet(cluster, name):
    """The new kubelet restarts the static pods, soon after its first heartbeat."""
    cluster.upgrade_program(name, "kubelet", NEW)
    cluster.shell(name, "systemctl restart kubelet")
    for _ in range(3):
        cluster.wait_for_heartbeat(name)
    if name in cluster.cp_names:
        states = partial(re.findall, rf"Server api/{name} is (UP|DOWN)")
        log = partial(cluster.host("lb").read_log, "haproxy")
        wait_for(f"{name} in the balancer", lambda: states(log())[-1:] != ["DOWN"], 120)


@pytest.fixture
def enforcing():
    with KubeadmCluster(control_planes=2, workers=1) as cluster:
        cluster.init(configuration())
        cluster.join("cp2", "w1")
        cluster.run_pod("web", "w1")
        give_client_admin_conf(cluster)
        await_control_planes(cluster)
        manual = Manual(cluster, "install.md")
        manual.follow("A running cluster", "1. Start the node daemons")
        manual.follow("A running cluster", "2. Put each API server behind its gate and tunnel")
        cluster.balance(gates=True)
        for step in ("4. Require the PROXY header", "5. Hand out tickets", "6. Enforce"):
            manual.follow("A running cluster", step)
        cluster.refuse_inbound("w1")
        yield cluster


@pytest.mark.skipif(
    int(NEW.split(".")[1]) != tools.MINOR + 1, reason=f"kubeadm cannot go from here to {NEW}"
)
def test_kubeadm_upgrades_to_the_next_version_behind_enforcing_gates(enforcing):
    cluster, manual = enforcing, Manual(enforcing, "install.md")
    nodes = [*cluster.cp_names, "w1"]
    cluster.load_images(NEW)
    for name in nodes:
        cluster.upgrade_program(name, "kubeadm", NEW)
    await_scheduler(cluster)

    with steady_client(cluster):
        manual.follow("Upgrading", "Kubernetes", VERSION=f"v{NEW}")
        cluster.shell("w1", "kubeadm upgrade node")
        for name in nodes:
            upgrade_kubelet(cluster, name)

    def kubelets():
        return {n["status"]["nodeInfo"]["kubeletVersion"] for n in cluster.get("nodes")["items"]}

    wait_for("new kubelets", lambda: kubelets() == {f"v{NEW}"})
    for cp in cluster.cp_names:
        version = cluster.kubectl("--server=https://127.0.0.1:6443", "get", "--raw=/version", on=cp)
        assert f'"v{NEW}"' in version.stdout
        assert api_server(cluster, cp).uses() == {"gate", "tunnel"}
        assert cluster.shell(cp, "kubegate setup control-plane").stdout == "Nothing to change.\n"
        assert cluster.logs("web", through=cp) == "hello from web\n"
    assert_only_tickets_get_in(cluster)
    assert outside(cluster, "gated.conf", "exec", "web", "--", "hostname").stdout == "web\n"
    for name in nodes:
        assert_healthy(cluster, name)
