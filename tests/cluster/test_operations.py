"""The runbooks of docs/operations.md, followed on a cluster with stacked etcd and enforcing gates.

The tests are the chapters of one story, so they run in order on one cluster.
"""

import json

import pytest

from tests.cluster.rollout import (
    SETUP,
    TICKETS,
    assert_answers,
    assert_healthy,
    assert_only_tickets_get_in,
    configuration,
    give_client_admin_conf,
    refused,
    strict_handshake,
)
from tests.lab import wait_for
from tests.lab.control_plane import ADMIN_CONF, PKI, POD_CIDR
from tests.lab.kubeadm import KubeadmCluster
from tests.lab.manual import Manual

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

NEW_BALANCER = "10.77.0.5"


@pytest.fixture(scope="module")
def cluster():
    with KubeadmCluster(control_planes=2, workers=1, stacked=True) as cluster:
        cluster.init(configuration())
        cluster.join("cp2", "w1")
        give_client_admin_conf(cluster)
        install = Manual(cluster, "install.md")
        install.follow("A running cluster", "1. Start the node daemons")
        first = f"{SETUP} --load-balancer {cluster.host('lb').ip} --pod-cidr {POD_CIDR} --apply"
        cluster.shell_on_all(cluster.cp_names, first)
        cluster.balance(gates=True)
        assert_answers(cluster, "admin.conf")
        cluster.shell("client", TICKETS)
        last = f"{SETUP} --proxy-protocol required --mode enforce --apply"
        cluster.shell_on_all(cluster.cp_names, last)
        yield cluster


@pytest.fixture(scope="module")
def runbooks(cluster):
    manual = Manual(cluster, "operations.md")
    manual.variables |= {"KUBECONFIG": ADMIN_CONF, "NEW_BALANCER": NEW_BALANCER}
    return manual


def statuses(cluster, on):
    listed = json.loads(cluster.shell(on, "kubegate status --json", check=False).stdout)
    return {report["daemon"]: report for report in listed}


def assert_kubelet_is_reached(cluster, name):
    path = f"--raw=/api/v1/nodes/{name}/proxy/healthz"
    wait_for(f"{name}'s kubelet", lambda: cluster.kubectl("get", path, check=False).stdout == "ok")


def test_renewed_certificates_are_served_without_a_restart(cluster, runbooks):
    def served():
        return strict_handshake(cluster, "cp1")

    def expiry(daemon):
        listed = statuses(cluster, "cp1")[daemon]["certificates"]
        return next(each["not_after"] for each in listed if each["name"] == "serving")

    old, expiries = served(), {daemon: expiry(daemon) for daemon in ("gate", "tunnel")}
    runbooks.follow("Renew certificates", "1. Renew with kubeadm")

    wait_for("new certificate", lambda: served()["serialNumber"] != old["serialNumber"], 120)
    assert ("IP Address", "127.0.0.1") in served()["subjectAltName"]
    wait_for("reload", lambda: all(expiry(daemon) > at for daemon, at in expiries.items()))
    assert_only_tickets_get_in(cluster)
    assert cluster.shell("cp1", SETUP).stdout == "Nothing to change.\n"


def test_the_balancer_is_changed(cluster, runbooks):
    runbooks.follow("Change the balancer", "1. Name both")
    early = f"{SETUP} --load-balancer {NEW_BALANCER} --apply"
    assert f"the balancer connects from {cluster.host('lb').ip}" in refused(cluster, "cp1", early)
    cluster.shell("lb", f"ip address add {NEW_BALANCER}/24 dev eth0")
    cluster.balance(gates=True, source=NEW_BALANCER)
    assert_answers(cluster, "gated.conf")

    runbooks.follow("Change the balancer", "3. Drop the old one")

    assert statuses(cluster, "cp2")["gate"]["figures"]["load_balancer"] == NEW_BALANCER
    assert_only_tickets_get_in(cluster)


def test_a_deleted_node_registers_again(cluster, runbooks):
    cluster.kubectl("delete", "node", "w1")
    wait_for("refusal", lambda: "no Node named w1" in json.dumps(statuses(cluster, "w1")["proxy"]))

    address = cluster.host("w1").ip
    runbooks.follow("Remove a worker", "2. Or register a deleted Node again", ADDRESS=address)

    wait_for("ready node", lambda: cluster.is_ready("node", "w1"), 120)
    cluster.shell("cp1", f"kubegate admit {address} --remove")
    assert_kubelet_is_reached(cluster, "w1")


def test_a_control_plane_is_retired(cluster, runbooks):
    cluster.cp_names, everyone = ["cp1"], cluster.cp_names
    cluster.balance(gates=True, source=NEW_BALANCER)
    cluster.cp_names = everyone
    assert_answers(cluster, "gated.conf")
    for step in ("1. Take it out of service", "2. Reset it", "3. Delete its Node"):
        runbooks.follow("Retire a control plane", step, NODE="cp2")

    assert cluster.shell("cp2", "find /etc -name '*kubegate*'").stdout == ""
    for name in ("cp1", "w1"):
        assert_healthy(cluster, name)
    assert {report["verdict"] for report in statuses(cluster, "w1").values()} == {"ready"}
    assert_only_tickets_get_in(cluster)


def test_a_worker_is_removed_and_joins_again(cluster, runbooks):
    runbooks.follow("Remove a worker", "1. Reset it and delete its Node", NODE="w1")
    assert cluster.shell("w1", "find /etc -name '*kubegate*'").stdout == ""

    joining = Manual(cluster, "joining.md")
    joining.follow("A worker, by hand", "1. Make a ticket and a token")
    cluster.copy("/run/join.ticket", "client", "w1")
    cluster.copy("/run/join.token", "cp1", "w1")
    cluster.host("w1").write("/run/ca.crt", cluster.host("cp1").path(f"{PKI}/ca.crt").read_bytes())
    joining.follow("A worker, by hand", "2. Start the proxy")
    joining.follow("A worker, by hand", "3. Join with file discovery")

    wait_for("ready node", lambda: cluster.is_ready("node", "w1"))
    assert_kubelet_is_reached(cluster, "w1")
