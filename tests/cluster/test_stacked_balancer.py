"""A cluster with a history: HAProxy on the control plane, konnectivity's selector, an old CA with
serial 0, and names that look like addresses.

The tests are the chapters of one story, so they run in order on one cluster.
"""

import json

import pytest

from tests.cluster.rollout import (
    SETUP,
    TICKETS,
    assert_answers,
    assert_only_tickets_get_in,
    configuration,
    give_client_admin_conf,
    refused,
    webhook,
)
from tests.lab import wait_for
from tests.lab.control_plane import EGRESS_SOCKET, PKI, POD_CIDR
from tests.lab.kubeadm import KubeadmCluster
from tests.lab.manual import Manual

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

NAMES = {"cp1": "10.9.0.11", "w1": "101"}
SOURCE = "10.77.0.111"
SELECTOR = "/var/lib/egress.yaml"
HAPROXY = """\
defaults
    mode tcp
    timeout connect 2s
    timeout client 1h
    timeout server 1h
listen api
    bind :8443
    server cp1 10.77.0.11:6443 {}
"""
OLD_CA = f"""\
mkdir -p {PKI}
openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=kubernetes -days 3650 -set_serial 0 \\
    -addext keyUsage=critical,digitalSignature,keyCertSign -keyout {PKI}/ca.key -out {PKI}/ca.crt
"""


@pytest.fixture(scope="module")
def cluster():
    with KubeadmCluster(control_planes=1, workers=1) as cluster:
        cp1 = cluster.host("cp1")
        balance(cluster, "")
        cluster.endpoint = f"{cp1.ip}:8443"
        cluster.shell("cp1", OLD_CA)
        way = {"proxyProtocol": "GRPC", "transport": {"uds": {"udsName": EGRESS_SOCKET}}}
        selector = {
            "apiVersion": "apiserver.k8s.io/v1beta1",
            "kind": "EgressSelectorConfiguration",
            "egressSelections": [
                {"name": n, "connection": way} for n in ("cluster", "controlplane")
            ],
        }
        cp1.write(SELECTOR, json.dumps(selector))
        folder = EGRESS_SOCKET.rpartition("/")[0]
        volumes = [
            {"name": "selector", "hostPath": SELECTOR, "mountPath": SELECTOR, "pathType": "File"},
            {
                "name": "uds",
                "hostPath": folder,
                "mountPath": folder,
                "pathType": "DirectoryOrCreate",
            },
        ]
        server = {"extraVolumes": volumes, "certSANs": ["*.internal"]}
        cluster.init(
            {"kind": "InitConfiguration", "nodeRegistration": {"name": NAMES["cp1"]}},
            configuration(("egress-selector-config-file", SELECTOR), api_server=server),
        )
        cluster.join("w1", configuration={"nodeRegistration": {"name": NAMES["w1"]}})
        give_client_admin_conf(cluster)
        cluster.shell("w1", "kubegate setup worker --apply")
        yield cluster


def balance(cluster, options):
    cp1 = cluster.host("cp1")
    if "haproxy" in cp1.processes:
        cp1.kill("haproxy")
    cp1.spawn(["haproxy", "-db", "-f", cp1.write("/etc/haproxy/api.cfg", HAPROXY.format(options))])
    cp1.await_daemon("haproxy", lambda: cp1.accepts(8443))


def test_a_selector_that_shares_the_socket_is_refused_while_that_traffic_exists(cluster):
    manifest = json.dumps(webhook(url=f"https://{cluster.host('client').ip}:8443/"))
    command = f"{SETUP} --load-balancer none --pod-cidr {POD_CIDR} --apply"
    cluster.kubectl("create", "-f-", input=manifest)
    sentence = refused(cluster, "cp1", command)
    assert "`controlplane` traffic" in sentence
    assert f"the webhook at {cluster.host('client').ip}" in sentence
    cluster.kubectl("delete", "-f-", input=manifest)

    warned = cluster.shell("cp1", command).stderr

    assert f"Warning: {SELECTOR} sends `controlplane` traffic" in warned
    doctor = cluster.shell("cp1", "kubegate doctor --check egress", check=False).stdout
    assert "sends `controlplane` traffic to the tunnel's socket" in doctor


def test_every_daemon_accepts_the_odd_names_and_the_old_ca(cluster):
    for host, name in NAMES.items():
        path = f"--raw=/api/v1/nodes/{name}/proxy/healthz"
        wait_for(name, lambda path=path: cluster.kubectl("get", path, check=False).stdout == "ok")
        status = wait_for(
            f"ready daemons on {host}",
            lambda host=host: (
                (run := cluster.shell(host, "kubegate status", check=False))
                and not run.returncode
                and run
            ),
        )
        assert status.stderr == ""
    proxy_path = cluster.shell("w1", "kubegate doctor --check proxy-path", check=False).stdout
    assert "the control plane at 10.77.0.11:6443 > its TLS > its readiness" in proxy_path


def test_a_balancer_on_the_nodes_own_address_never_reaches_required_or_enforce(cluster):
    cluster.shell("client", TICKETS)
    assert "takes every outsider" in refused(cluster, "cp1", f"{SETUP} --mode enforce --apply")

    own = f"--load-balancer {cluster.host('cp1').ip} --proxy-protocol optional"
    assert (
        "Warning: --load-balancer covers" in cluster.shell("cp1", f"{SETUP} {own} --apply").stderr
    )
    sentence = refused(cluster, "cp1", f"{SETUP} --proxy-protocol required --apply")
    assert "a source address of its own" in sentence


def test_the_recipe_takes_it_to_enforce(cluster):
    manual = Manual(cluster, "install.md")
    manual.variables |= {"SOURCE": SOURCE, "SOURCES": f"{SOURCE}/32", "DEVICE": "eth0"}
    chapter = "A balancer on the control planes"
    manual.follow(chapter, "1. Give it an address of its own")
    balance(cluster, f"source {SOURCE}")
    assert_answers(cluster, "admin.conf")
    manual.follow(chapter, "2. Name that address")
    balance(cluster, f"source {SOURCE} send-proxy-v2")
    assert_answers(cluster, "admin.conf")
    manual.follow("A running cluster", "4. Require the PROXY header")
    manual.follow("A running cluster", "6. Enforce")

    assert_only_tickets_get_in(cluster)
    for user in ("admin", "scheduler", "controller-manager", "kubelet"):
        cluster.shell("cp1", f"kubectl --kubeconfig /etc/kubernetes/{user}.conf get --raw /readyz")
    cluster.wait_for_heartbeat(NAMES["w1"])
