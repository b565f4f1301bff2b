"""A new cluster behind enforcing gates, as docs/install.md and docs/joining.md describe it.

The tests are the chapters of one story, so they run in order on one cluster.
"""

import time

import jwt
import pytest
import yaml

from tests.lab import wait_for
from tests.lab.control_plane import PKI
from tests.lab.kubeadm import KubeadmCluster
from tests.lab.manual import Manual
from tests.lab.node import KUBELET_CONF

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def cluster():
    with KubeadmCluster(control_planes=2, workers=1) as cluster:
        cluster.balance(gates=True)
        yield cluster


@pytest.fixture(scope="module")
def joining(cluster):
    return Manual(cluster, "joining.md")


def rendered(cluster, on, name):
    return list(yaml.safe_load_all(cluster.host(on).path(f"/run/files/{name}").read_text()))


def answer_to(cluster, machine):
    """What a machine without a ticket gets from the balancer."""
    url = f"https://{cluster.endpoint}/version"
    return cluster.shell(machine, f"curl --silent --cacert ca.crt {url}", check=False).stdout


def test_kubeadm_init_works_behind_a_gate_that_already_enforces(cluster):
    install = Manual(cluster, "install.md")
    install.follow("A new cluster", "1. Start the daemons")
    cluster.init(*rendered(cluster, "cp1", "kubeadm-init.yaml"))
    finished = install.follow("A new cluster", "3. Finish")

    assert "issue /etc/kubernetes/kubegate.conf" in finished
    assert "kube-apiserver.yaml" not in finished
    assert "kubeadm-config" not in finished
    wait_for("ready node", lambda: cluster.is_ready("node", "cp1"))
    ca = cluster.host("cp1").path(f"{PKI}/ca.crt").read_bytes()
    for machine in ("w1", "cp2"):
        cluster.host(machine).write("/run/ca.crt", ca)
        assert "ticket" in answer_to(cluster, machine)


def test_a_worker_joins_with_a_ticket(cluster, joining):
    cluster.copy("/run/signing.key", "cp1", "client")
    joining.follow("A worker", "1. Make a ticket and a token")
    cluster.copy("/run/join.ticket", "client", "w1")
    cluster.copy("/run/join.token", "cp1", "w1")
    joining.follow("A worker", "2. Start the proxy")
    joining.follow("A worker", "3. Join with file discovery")

    wait_for("ready node", lambda: cluster.is_ready("node", "w1"))
    assert "server: https://127.0.0.1:7443" in cluster.host("w1").path(KUBELET_CONF).read_text()
    cluster.refuse_inbound("w1")
    cluster.run_pod("web", "w1")
    assert cluster.logs("web", through="cp1") == "hello from web\n"


def test_a_control_plane_joins_once_admitted(cluster, joining):
    address = cluster.host("cp2").ip
    assert "ticket" in answer_to(cluster, "cp2")
    joining.follow("A control plane", "1. Admit its address", ADDRESS=address)
    joining.follow("A control plane", "2. Start its daemons")
    (configuration,) = rendered(cluster, "cp2", "kubeadm-join.yaml")
    cluster.join("cp2", configuration=configuration)
    finished = joining.follow("A control plane", "4. Finish")

    assert "kube-apiserver.yaml" not in finished
    cluster.shell("cp1", f"kubegate admit {address} --remove")
    cluster.wait_for_heartbeat("cp2")
    assert cluster.logs("web", through="cp2") == "hello from web\n"
    assert cluster.kubectl("get", "--raw=/readyz", on="cp2").stdout == "ok"


def test_the_worker_outlives_its_ticket_and_a_restart(cluster):
    issue = "kubegate ticket issue --key signing.key --subject new-worker --ttl 5s"
    ticket = cluster.shell("client", issue).stdout
    cluster.host("w1").write("/etc/kubegate/join.ticket", ticket, 0o600)
    cluster.shell("w1", "systemctl restart kubegate-proxy")
    expiry = jwt.decode(ticket.strip(), options={"verify_signature": False})["exp"]
    wait_for("expiry", lambda: time.time() > expiry)
    cluster.wait_for_heartbeat("w1")

    cluster.shell("w1", "systemctl restart kubegate-proxy kubelet")

    cluster.wait_for_heartbeat("w1")
    wait_for("ready node", lambda: cluster.is_ready("node", "w1"))
    assert cluster.logs("web", through="cp1") == "hello from web\n"
