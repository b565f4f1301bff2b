"""An operator's slips during a rollout, on kubeadm with stacked etcd. None may cut the cluster off.

The tests are the chapters of one story, so they run in order on one cluster.
"""

import json

import pytest

from cli.setup.snapshot import FILE as SNAPSHOT
from tests.cluster.rollout import (
    HOOK_SERVICE,
    SETUP,
    TICKETS,
    api_server,
    assert_answers,
    assert_healthy,
    assert_only_tickets_get_in,
    await_control_planes,
    configuration,
    give_client_admin_conf,
    put_back,
    refused,
    steady_client,
    strict_handshake,
    webhook,
)
from tests.lab import node, wait_for
from tests.lab.control_plane import PKI, POD_CIDR
from tests.lab.kubeadm import KubeadmCluster

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

BALANCER = "10.77.0.2"
STEP_2 = f"{SETUP} --load-balancer {BALANCER} --pod-cidr {POD_CIDR} --apply"


@pytest.fixture(scope="module")
def cluster():
    with KubeadmCluster(control_planes=2, workers=0, stacked=True) as cluster:
        cluster.init(configuration(("enable-aggregator-routing", "true")))
        cluster.join("cp2")
        give_client_admin_conf(cluster)
        await_control_planes(cluster)
        yield cluster


def gate_status(cluster, cp):
    return json.loads(cluster.shell(cp, "curl --silent 127.0.0.1:8080/status").stdout)


def test_the_tunnel_is_refused_until_every_node_has_an_agent(cluster):
    sentence = refused(cluster, "cp1", f"{STEP_2} --timeout 10s")
    assert "no agent has linked from" in sentence
    assert "cp2" in sentence
    cluster.shell_on_all(cluster.cp_names, f"{SETUP} --part agent --apply")


def test_a_wrong_balancer_address_is_refused_before_there_is_a_gate(cluster):
    wrong = f"{SETUP} --load-balancer 10.77.0.99"
    assert f"pass --load-balancer {BALANCER}" in refused(cluster, "cp1", f"{wrong} --apply")
    assert "--apply would be refused: the balancer connects" in cluster.shell("cp1", wrong).stderr


def test_a_port_that_another_program_holds_is_refused(cluster):
    cp1 = cluster.host("cp1")
    keys = ["-cert", f"{PKI}/apiserver.crt", "-key", f"{PKI}/apiserver.key"]
    cp1.spawn(["openssl", "s_server", "-www", "-accept", "9443", *keys])
    cp1.await_daemon("openssl", lambda: cp1.accepts(9443))
    assert f"openssl listens on {cp1.ip}:9443" in refused(cluster, "cp1", STEP_2)
    cp1.kill("openssl")


def test_the_last_ready_api_server_is_not_restarted(cluster):
    table = "table inet closed { chain input { type filter hook input priority 0; %s; }; }"
    rule = f"ip saddr {cluster.host('cp1').ip} tcp dport 6443 reject with tcp reset"
    cluster.host("cp2").run(["nft", "-f-"], input=table % rule)
    try:
        assert "no other control plane is ready" in refused(cluster, "cp1", STEP_2)
    finally:
        cluster.shell("cp2", "nft delete table inet closed")


def test_a_change_that_breaks_a_webhook_is_put_back_with_the_tunnels_reason(cluster):
    """The API server dials its pod, which is on the host's network and declares no port."""
    cp2 = cluster.host("cp2")
    keys = ["-cert", f"{PKI}/apiserver.crt", "-key", f"{PKI}/apiserver.key"]
    cp2.spawn(["openssl", "s_server", "-www", "-accept", "8443", *keys])
    wait_for("service account", lambda: cluster.get("serviceaccount", "default"), 120)
    pod = node.pod_manifest("hook", "cp2", "sleep 3600", hostNetwork=True)
    ports = [{"port": 443, "targetPort": 8443}]
    service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "hook"}}
    items = [
        pod,
        service | {"spec": {"selector": {"app": "hook"}, "ports": ports}},
        webhook(service=HOOK_SERVICE),
    ]
    manifests = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
    cluster.kubectl("create", "-f-", input=manifests)
    path = "--raw=/api/v1/namespaces/default/services/https:hook:443/proxy/"
    wait_for("webhook", lambda: not cluster.kubectl("get", path, check=False).returncode, 120)

    with steady_client(cluster):
        sentence = put_back(cluster, "cp1", STEP_2)

    assert "the change broke a dial to the webhook default/hook" in sentence
    assert "kubegate: " in sentence.partition("default/hook")[2]
    cluster.kubectl("get", path, f"--server=https://{cluster.host('cp1').ip}:6443")
    cluster.kubectl("delete", "-f-", "--wait=false", input=manifests)


def test_control_planes_that_start_at_once_take_turns(cluster):
    with steady_client(cluster):
        outputs = [run.stdout for run in cluster.shell_on_all(cluster.cp_names, STEP_2)]
    assert sum("to give up the Lease" in output for output in outputs) == 1
    for cp in cluster.cp_names:
        assert api_server(cluster, cp).uses() == {"gate", "tunnel"}
        assert ("IP Address", "127.0.0.1") in strict_handshake(cluster, cp)["subjectAltName"]
    assert (
        cluster.get("-nkube-system", "leases", "--field-selector=metadata.name=kubegate-setup")[
            "items"
        ]
        == []
    )


def test_requiring_a_header_that_the_balancer_does_not_send(cluster):
    command = f"{SETUP} --proxy-protocol required --apply"
    assert f"{BALANCER} sends no PROXY header yet" in refused(cluster, "cp1", command)

    sentence = put_back(cluster, "cp1", f"{command} --force --timeout 10s")

    assert "the gate's readiness (balancer: " in sentence
    assert gate_status(cluster, "cp1")["figures"]["proxy_protocol"] == "optional"


def test_a_gate_that_turns_its_balancer_away_says_so(cluster):
    forced = f"{SETUP} --proxy-protocol required --force --no-rollback --timeout 5s --apply"
    assert "The changes so far stay" in cluster.shell("cp1", forced, check=False).stderr

    assert gate_status(cluster, "cp1")["verdict"] == "not ready"
    said = cluster.shell("cp1", "kubegate doctor --check daemons", check=False).stdout
    assert BALANCER in said
    assert "--proxy-protocol" in said
    cluster.shell("cp1", f"{SETUP} --proxy-protocol optional --apply")


@pytest.mark.parametrize(
    ("flags", "cure"),
    [
        ("--load-balancer 10.77.0.99", f"pass --load-balancer {BALANCER}"),
        ("--proxy-protocol off", "turn them off there first"),
        ("--load-balancer 10.77.0.0/24 --proxy-protocol required", f"such as {BALANCER}"),
        ("--proxy-protocol required --mode enforce", "run `kubegate ticket trust`"),
        ("--undo", "switch the balancer back first"),
        ("--undo --part agent", "take the tunnels out first"),
    ],
)
def test_a_slip_after_the_balancers_switch_is_refused(cluster, flags, cure):
    if "send-proxy" not in cluster.host("lb").path("/etc/haproxy/haproxy.cfg").read_text():
        cluster.balance(gates=True)
        assert_answers(cluster, "admin.conf")
    assert cure in refused(cluster, "cp1", f"{SETUP} {flags} --apply")


def test_a_run_that_was_killed_is_finished_and_blocks_nobody(cluster):
    cp1, required = cluster.host("cp1"), f"{SETUP} --proxy-protocol required --apply"
    cp1.spawn(required.split(), name="setup")
    cp1.await_daemon("setup", lambda: "reload kubegate-gate" in cp1.read_log("setup"))
    cp1.kill("setup")

    assert "wait for cp1" in cluster.shell("cp2", required).stdout
    assert "finish the run that was interrupted" in cluster.shell("cp1", required).stdout

    assert not cp1.path(SNAPSHOT).exists()
    assert gate_status(cluster, "cp1")["figures"]["proxy_protocol"] == "required"


def test_enforcing_names_the_clients_that_it_will_refuse(cluster):
    cluster.shell("client", TICKETS)
    runs = cluster.shell_on_all(cluster.cp_names, f"{SETUP} --mode enforce --apply")
    assert any(f"such came from {cluster.host('client').ip}" in run.stderr for run in runs)
    assert_only_tickets_get_in(cluster)
    assert_healthy(cluster, "cp1")
