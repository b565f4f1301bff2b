"""A cluster with no balancer: keepalived moves its endpoint, on port 443, and it is dual-stack.

The tests are the chapters of one story, so they run in order on one cluster.
"""

import json

import pytest
import yaml

from tests.cluster.rollout import (
    SETUP,
    TICKETS,
    assert_answers,
    assert_healthy,
    assert_only_tickets_get_in,
    await_control_planes,
    configuration,
    give_client_admin_conf,
)
from tests.lab import tools, wait_for
from tests.lab.control_plane import POD_CIDR
from tests.lab.kubeadm import KubeadmCluster

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

VIP, PORT = "10.77.0.50", 443
KEEPALIVED = f"""\
vrrp_instance api {{
    interface eth0
    virtual_router_id 51
    priority %d
    advert_int 1
    virtual_ipaddress {{
        {VIP}/32
    }}
}}
"""


@pytest.fixture(scope="module")
def cluster():
    with KubeadmCluster(control_planes=2, workers=0) as cluster:
        cluster.endpoint, cluster.api_port = f"{VIP}:{PORT}", PORT
        start_keepalived(cluster, "cp1", priority=200)
        wait_for("floating address", lambda: holders(cluster) == ["cp1"])
        start_keepalived(cluster, "cp2", priority=100)
        local = {"localAPIEndpoint": {"bindPort": PORT}}
        names = {"certSANs": [cluster.host(cp).ip6 for cp in cluster.cp_names]}
        dual_stack = configuration(("bind-address", "::"), api_server=names)
        cluster.init({"kind": "InitConfiguration"} | local, dual_stack)
        cluster.join("cp2", configuration={"controlPlane": local})
        give_client_admin_conf(cluster)
        await_control_planes(cluster)
        yield cluster


def start_keepalived(cluster, cp, priority):
    host = cluster.host(cp)
    file = host.write("/etc/keepalived/keepalived.conf", KEEPALIVED % priority)
    host.spawn([tools.KEEPALIVED, "--dont-fork", "--log-console", "--vrrp", f"--use-file={file}"])


def holders(cluster):
    return [cp for cp in cluster.cp_names if VIP in cluster.shell(cp, "ip -br address").stdout]


def gate_settings(cluster, cp):
    return yaml.safe_load(cluster.host(cp).path("/etc/kubegate/config.yaml").read_text())["gate"]


def test_setup_finds_the_floating_address_and_keeps_both_families(cluster):
    cluster.shell_on_all(cluster.cp_names, f"{SETUP} --part agent --apply")
    first = f"{SETUP} --load-balancer none --pod-cidr {POD_CIDR} --apply"
    cluster.shell_on_all(cluster.cp_names, first)

    assert holders(cluster) == ["cp1"]
    assert_answers(cluster, "admin.conf")
    for cp in cluster.cp_names:
        host = cluster.host(cp)
        assert gate_settings(cluster, cp)["floating-ip"] == [VIP, host.ip6]
        assert_answers(cluster, "admin.conf", f"--server=https://[{host.ip6}]:{PORT}")
        assert_healthy(cluster, cp)
        assert cluster.shell(cp, SETUP).stdout == "Nothing to change.\n"


def test_a_second_node_ip_is_added_to_the_first(cluster):
    host = cluster.host("cp2")
    cluster.shell("cp2", f"{SETUP} --node-ip {host.ip6} --apply")
    assert gate_settings(cluster, "cp2")["node-ip"] == [host.ip, host.ip6]
    for address in (host.ip, f"[{host.ip6}]"):
        assert_answers(cluster, "admin.conf", f"--server=https://{address}:{PORT}")


def test_tickets_follow_the_address_to_the_other_control_plane(cluster):
    def ticket_subjects(cp):
        report = json.loads(cluster.shell(cp, "curl --silent 127.0.0.1:8080/status").stdout)
        return [row["subject"] for row in report["tables"]["tickets"]]

    cluster.shell("client", TICKETS)
    cluster.shell_on_all(cluster.cp_names, f"{SETUP} --mode enforce --apply")
    assert_only_tickets_get_in(cluster)
    assert (ticket_subjects("cp1"), ticket_subjects("cp2")) == (["operator"], [])

    cluster.host("cp1").processes["keepalived"].terminate()

    wait_for("move", lambda: holders(cluster) == ["cp2"])
    assert_only_tickets_get_in(cluster)
    assert ticket_subjects("cp2") == ["operator"]
    for cp in cluster.cp_names:
        assert_healthy(cluster, cp)


def test_lockdown_takes_the_gates_port_and_lets_the_address_move(cluster):
    cluster.shell_on_all(cluster.cp_names, f"{SETUP} --part lockdown --apply")
    with pytest.raises(TimeoutError):
        cluster.host("client").connect(cluster.host("cp1").ip6, PORT, timeout=1)
    for cp in cluster.cp_names:
        assert "6443" not in cluster.shell(cp, "nft list table inet kubegate").stdout

    start_keepalived(cluster, "cp1", priority=200)

    wait_for("move back", lambda: holders(cluster) == ["cp1"])
    assert_only_tickets_get_in(cluster)
