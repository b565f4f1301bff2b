"""docs/install.md, followed on a cluster that kubeadm made: there, through an upgrade, and back.

The tests are the chapters of one story, so they run in order on one cluster.
"""

import json
import re

import pytest
import yaml

from cli.setup.api_server import ClusterConfiguration
from tests.cluster.rollout import (
    api_server,
    await_scheduler,
    configuration,
    give_client_admin_conf,
    outside,
)
from tests.lab import LabError, wait_for
from tests.lab.control_plane import ADMIN_CONF, POD_CIDR
from tests.lab.kubeadm import KubeadmCluster
from tests.lab.manual import Manual
from tests.lab.node import KUBELET_CONF

pytestmark = pytest.mark.timeout(900)

NODES = ["cp1", "cp2", "w1"]
RESCUE_STATE = "systemctl show --value -pActiveState kubegate-rescue"


@pytest.fixture(scope="module")
def cluster():
    with KubeadmCluster(control_planes=2, workers=1) as cluster:
        cluster.init(configuration())
        cluster.join("cp2", "w1")
        cluster.run_pod("web", "w1")
        give_client_admin_conf(cluster)
        yield cluster


@pytest.fixture(scope="module")
def manual(cluster):
    return Manual(cluster, "install.md")


@pytest.fixture(scope="module")
def original(cluster):
    return snapshot(cluster)


@pytest.fixture(scope="module", autouse=True)
def balancer_log(cluster, original):
    """Reads what the balancer has logged since the cluster was made."""
    start = len(cluster.host("lb").read_log("haproxy"))
    return lambda: cluster.host("lb").read_log("haproxy")[start:]


def snapshot(cluster):
    """All that setup may change."""
    config = cluster.get("-nkube-system", "configmap", "kubeadm-config")["data"]
    roles = cluster.get("-A", "clusterroles,clusterrolebindings,roles,rolebindings")["items"]
    return {
        "kubeadm-config": yaml.safe_load(config["ClusterConfiguration"]),
        "roles": [role["metadata"] for role in roles if "kubegate" in role["metadata"]["name"]],
        "manifests": [api_server(cluster, cp).document for cp in cluster.cp_names],
        "kubelet.conf": cluster.host("w1").path(KUBELET_CONF).read_text(),
        "files": [cluster.shell(name, "find /etc -name '*kubegate*'").stdout for name in NODES],
    }


def with_goaway(document, chance):
    settings = ClusterConfiguration(document)
    settings.set_flag("goaway-chance", chance)
    return settings.document


def assert_serves(cluster, kubeconfig):
    """A client gets through the balancer, and each API server reaches the worker's kubelet."""
    hello = "hello from web\n"
    wait_for("logs", lambda: outside(cluster, kubeconfig, "logs", "web").stdout == hello)
    for cp in cluster.cp_names:
        assert cluster.logs("web", through=cp) == hello


def await_in_view(cluster, *texts):
    def shown():
        said = cluster.shell(
            "cp1", "kubegate status --cluster --kubeconfig " + ADMIN_CONF, check=False
        )
        if not all(text in said.stdout for text in texts):
            raise OSError(said.stdout + said.stderr)
        return True

    wait_for("the cluster view", shown)


def test_a_dry_run_shows_the_changes_and_makes_none(cluster, original):
    shown = cluster.shell("cp1", "kubegate setup control-plane --load-balancer 10.77.0.2").stdout
    assert "+    - --bind-address=127.0.0.1" in shown
    assert "update ConfigMap kube-system/kubeadm-config" in shown
    assert "client-key-data" not in shown
    assert snapshot(cluster) == original


def test_the_worker_moves_to_its_proxy_before_bare_api_servers(cluster, manual):
    manual.follow("A running cluster", "1. Start the node daemons")
    kubelet_conf = cluster.host("w1").path(KUBELET_CONF)
    wait_for("repointing", lambda: "https://127.0.0.1:7443" in kubelet_conf.read_text())
    cluster.wait_for_heartbeat("w1")
    assert_serves(cluster, "admin.conf")


def test_a_hung_worker_is_replaced_and_one_that_cannot_start_has_its_kubelet_moved_back(cluster):
    kubelet_conf, host = cluster.host("w1").path(KUBELET_CONF), cluster.host("w1")

    def pid():
        return cluster.shell("w1", "systemctl show --value -pMainPID kubegate-proxy").stdout.strip()

    cluster.shell("w1", "kubegate repoint --once")  # It waits for repoint to finish its move.
    cluster.shell("w1", f"kill -STOP {(hung := pid())}")
    wait_for("a new worker", lambda: pid() not in (hung, "0"))
    assert cluster.is_ready("node", "w1")

    host.write("/etc/kubegate/config.yaml", "proxy: [a slip\n")
    cluster.shell("w1", "systemctl restart kubegate-agent", check=False)
    wait_for("the rescue", lambda: ":7443" not in kubelet_conf.read_text())
    cluster.wait_for_heartbeat("w1")
    cluster.shell("w1", "rm -r /etc/kubegate")
    wait_for("repointing", lambda: ":7443" in kubelet_conf.read_text())
    cluster.wait_for_heartbeat("w1")
    wait_for("the rescue's end", lambda: cluster.shell("w1", RESCUE_STATE).stdout == "inactive\n")
    # A later test requires that no unit has restarted by itself.
    cluster.shell("w1", "kubegate repoint --once; systemctl reset-failed kubegate-worker")


def test_the_worker_takes_either_form_without_a_restart_of_its_kubelet(cluster):
    def pids(*names):
        return set(
            cluster.shell(
                "w1", f"systemctl show --value -pMainPID {' '.join(names)}"
            ).stdout.split()
        )

    cluster.wait_for_heartbeat("w1")
    kubelet = pids("kubelet")
    for flag, count in (("--separate", 3), ("--combined", 1)):
        cluster.shell("w1", f"kubegate setup worker {flag} --apply")
        assert len(pids("kubegate-agent", "kubegate-proxy", "kubegate-repoint") - {"0"}) == count
        assert cluster.shell("w1", "kubegate setup worker").stdout == "Nothing to change.\n"
    assert pids("kubelet") == kubelet


def test_the_proxy_stays_when_the_agent_leaves_the_shared_process(cluster):
    def running():
        listed = cluster.shell("w1", "systemctl list-units --plain --state=running 'kubegate-*'")
        return set(re.findall(r"kubegate-(\w+)\.service", listed.stdout))

    cluster.shell("w1", "kubegate setup worker --undo --part agent --apply")
    assert running() == {"proxy", "repoint"}
    cluster.wait_for_heartbeat("w1")
    cluster.shell("w1", "kubegate setup worker --part agent --apply")
    assert running() == {"worker"}


def test_the_api_servers_move_behind_gate_and_tunnel(cluster, manual):
    manual.follow("A running cluster", "2. Put each API server behind its gate and tunnel")
    cluster.refuse_inbound("w1")
    assert_serves(cluster, "admin.conf")
    for cp in cluster.cp_names:
        listening = cluster.shell(cp, "ss -Hltnp src 127.0.0.1:6443").stdout
        assert "kube-apiserver" in listening
        again = cluster.shell(cp, "kubegate setup control-plane --apply").stdout
        assert again == "Nothing to change.\n"


def test_the_gates_come_to_enforce(cluster, manual):
    cluster.balance(gates=True)
    assert_serves(cluster, "admin.conf")
    manual.follow("A running cluster", "4. Require the PROXY header")
    assert_serves(cluster, "admin.conf")
    assert "w1" in manual.follow("A running cluster", "5. Hand out tickets")
    manual.follow("A running cluster", "6. Enforce")

    assert_serves(cluster, "gated.conf")
    refused = outside(cluster, "admin.conf", "get", "nodes")
    assert refused.returncode != 0
    assert "ticket" in refused.stderr

    def check():  # It changes nothing, and the gates have only just been replaced.
        try:
            return manual.follow("A running cluster", "7. Check")
        except LabError as error:
            raise OSError(error) from None

    wait_for("clean check", check, 120)


def test_a_stopped_gate_leaves_the_api_servers_probes_passing(cluster):
    cluster.shell("cp2", "systemctl stop kubegate-gate")
    try:
        container = api_server(cluster, "cp2").document["spec"]["containers"][0]
        for kind in ("startupProbe", "livenessProbe", "readinessProbe"):
            probe = container[kind]["httpGet"]
            url = f"https://{probe['host']}:6443{probe['path']}"
            trusting = "--cacert /etc/kubernetes/pki/ca.crt"
            assert cluster.shell("cp2", f"curl --silent {trusting} {url}").stdout == "ok"
        await_in_view(cluster, "gate on cp2: it is not running", "systemctl restart kubegate-gate")
    finally:
        cluster.shell("cp2", "systemctl start kubegate-gate")


def test_the_timers_service_replaces_a_lost_identity(cluster):
    assert "kubegate-renew.timer" in cluster.shell("cp1", "systemctl list-timers").stdout
    cluster.shell("cp1", "rm /etc/kubernetes/kubegate.conf; systemctl start kubegate-renew")
    asked = "kubectl --kubeconfig /etc/kubernetes/kubegate.conf auth whoami -ojson"
    user = json.loads(cluster.shell("cp1", asked).stdout)["status"]["userInfo"]
    assert "kubegate:control-planes" in user["groups"]


def test_lockdown_runs_as_a_unit(cluster):
    cluster.shell("cp1", "kubegate setup control-plane --part lockdown --apply")
    cluster.shell("w1", f"kubegate setup worker --part lockdown --pod-cidr {POD_CIDR} --apply")
    wait_for("table", lambda: "kubegate" in cluster.shell("cp1", "nft list tables").stdout)
    wait_for("pod range", lambda: POD_CIDR in cluster.shell("w1", "nft list ruleset").stdout)
    with pytest.raises(TimeoutError):
        cluster.host("client").connect(cluster.host("cp1").ip, 6443, timeout=1)
    await_in_view(cluster, "lockdown differs: installed on cp1, w1; missing on cp2")


def test_kubeadm_upgrade_keeps_what_setup_did(cluster, manual):
    # An upgrade to the same version would find nothing to do, so the manifest is made to differ.
    config = cluster.get("-nkube-system", "configmap", "kubeadm-config")
    settings = with_goaway(yaml.safe_load(config["data"]["ClusterConfiguration"]), "0.001")
    config["data"]["ClusterConfiguration"] = yaml.safe_dump(settings)
    cluster.kubectl("replace", "-f-", input=json.dumps(config))

    await_scheduler(cluster)  # The gate that was stopped may have cut it off.

    manual.follow("Upgrading", "Kubernetes")

    for cp in cluster.cp_names:
        assert api_server(cluster, cp).flag("goaway-chance") == "0.001"
        assert cluster.shell(cp, "kubegate setup control-plane").stdout == "Nothing to change.\n"
    assert_serves(cluster, "gated.conf")


def test_the_daemons_restart_for_an_upgrade_of_their_own(cluster, manual):
    main_pid = "systemctl show --value --property=MainPID kubegate-gate"
    before = cluster.shell("cp1", main_pid).stdout
    lockdown_pid = main_pid.replace("-gate", "-lockdown")
    lockdown = cluster.shell("cp1", lockdown_pid).stdout
    manual.follow("Upgrading", "KubeGate")
    wait_for("new gate", lambda: cluster.shell("cp1", main_pid).stdout not in (before, "0\n"))
    assert cluster.shell("cp1", lockdown_pid).stdout not in (lockdown, "0\n")
    assert_serves(cluster, "gated.conf")
    for name in NODES:
        restarts = cluster.shell(name, "systemctl show --value -pNRestarts 'kubegate-*.service'")
        assert set(restarts.stdout.split()) == {"0"}


def test_undoing_is_refused_while_the_balancer_sends_proxy_headers(cluster):
    result = cluster.shell("cp1", "kubegate setup control-plane --undo --apply", check=False)
    assert result.returncode == 2
    assert "switch the balancer back first" in result.stderr


def test_removing_restores_the_cluster(cluster, manual, original):
    manual.follow("Removing", "1. Open the gates")
    cluster.balance(gates=False)
    assert_serves(cluster, "admin.conf")
    cluster.shell("w1", "nft delete table inet no_inbound")
    manual.follow("Removing", "3. Take the API servers out")
    manual.follow("Removing", "4. Stop the node daemons")

    cluster.wait_for_heartbeat("w1")
    assert_serves(cluster, "admin.conf")
    now = snapshot(cluster)
    now["kubeadm-config"] = with_goaway(now["kubeadm-config"], None)
    for manifest in now["manifests"]:
        manifest["spec"]["containers"][0]["command"].remove("--goaway-chance=0.001")
    assert now == original
    assert "kubegate" not in cluster.shell("cp1", "nft list tables").stdout


def test_the_cluster_was_never_cut_off(cluster, balancer_log):
    assert "no server available" not in balancer_log()
    events = cluster.get("events", "-A", "--field-selector=reason=NodeNotReady")["items"]
    assert [event for event in events if event["source"]["component"] == "node-controller"] == []
    assert cluster.get("pod", "web")["status"]["containerStatuses"][0]["restartCount"] == 0
