"""The audit log has each client's address, with a kubelet and kube-proxy on the control plane."""

import json
import re
import ssl
from ipaddress import ip_address

import pytest

from gateway.client_ip.addresses import PSEUDO_IPV4
from tests.cluster import audit
from tests.lab import deploy, wait_for
from tests.lab.control_plane import KUBERNETES_SERVICE_IP, POD_CIDR

FALLBACKS = "kubegate_gate_client_ip_fallbacks_total"
WARNING = "audit log shows loopback"
LOSSES = {
    "table": "nft delete table inet kubegate_client_ip",
    "rule": "ip rule delete table 6443",
}


@pytest.fixture(scope="module")
def lab():
    with deploy(
        parts=["gate", "proxy"],
        flags={"gate": ["--preserve-client-ip", "--workers=2"]},
        control_plane_nodes=True,
        kube_proxy="iptables",
        extra_args={"kube-apiserver": [f"--{flag}={value}" for flag, value in audit.FLAGS.items()]},
        files={audit.POLICY: audit.policy()},
    ) as deployed:
        cp1 = deployed.cluster.host("cp1")
        cp1.run(["sysctl", "-w", "net.ipv4.conf.all.rp_filter=1"])
        wait_for(
            "the kubelet's chain", lambda: "! -s 127.0.0.0/8" in cp1.run(["iptables-save"]).stdout
        )
        restore(deployed)
        yield deployed


def warnings(lab):
    return [text for text in lab.daemon("gate", "cp1").status()["warnings"] if WARNING in text]


def restore(lab):
    lab.kubegate("client-ip", "apply", on="cp1")
    wait_for("end of the warning", lambda: not warnings(lab))


def source_of(lab, request):
    return audit.source_of(lab.cluster.host("cp1"), request)


def outsider(lab):
    return source_of(lab, lambda path: lab.kubectl("get", f"--raw={path}"))


def curl(lab, on, server, *flags, prefix=()):
    c = lab.cluster
    command = [*prefix, "curl", "-sfm20", "--cacert", c.ca.cert, *flags]
    return source_of(lab, lambda path: c.host(on).run([*command, f"https://{server}{path}"]))


def test_a_ticket_holder_behind_the_balancer(lab):
    assert outsider(lab) == lab.cluster.host("client").ip


def test_a_kubelet_on_its_proxys_link(lab):
    def renewals():
        events = audit.events(lab.cluster.host("cp1"))
        return [e["sourceIPs"] for e in events if e["user"]["username"] == "system:node:w1"]

    lab.daemon("proxy", "w1").restart()  # Its kubelet connected before the rules were loaded.
    wait_for("the node's address", lambda: renewals()[-1:] == [[lab.cluster.host("w1").ip]])


@pytest.mark.parametrize("node", ["w1", "cp1"])
def test_a_node_that_is_relayed(lab, node):
    c = lab.cluster
    assert curl(lab, node, f"{c.host('lb').ip}:6443") == c.host(node).ip
    assert curl(lab, node, f"{c.host('cp1').ip}:6443") == c.host(node).ip


def test_a_pod_on_a_control_plane_whose_cni_plugin_masquerades(lab):
    c, cp1 = lab.cluster, lab.cluster.host("cp1")
    pod = c.run_pod("web", "cp1")
    rule = f"-t nat -A POSTROUTING -s {POD_CIDR} ! -d {POD_CIDR} -j MASQUERADE"
    cp1.run(["iptables", *rule.split()])
    inside = ["ip", "netns", "exec", cp1.run(["ip", "netns", "list"]).stdout.split()[0]]
    wait_for(
        "kube-proxy's rules", lambda: KUBERNETES_SERVICE_IP in cp1.run(["iptables-save"]).stdout
    )
    assert curl(lab, "cp1", KUBERNETES_SERVICE_IP, prefix=inside) == pod


def test_an_ipv6_client_gets_the_address_that_translate_prints(lab):
    c, w1 = lab.cluster, lab.cluster.host("w1")
    gate, ip6 = lab.daemon("gate", "cp1"), lab.cluster.host("cp1").ip6
    gate.flags += [f"--node-ip={ip6}", f"--inside={w1.ip6}/128"]
    gate.restart()
    gate.wait_ready()
    seen = curl(lab, "w1", "kubernetes:6443", "--resolve", f"kubernetes:6443:[{ip6}]")
    assert seen == lab.kubegate("client-ip", "translate", w1.ip6).strip()
    assert ip_address(seen) in PSEUDO_IPV4
    wait_for("way in", lambda: lab.kubectl("get", "--raw=/readyz", check=False).returncode == 0)
    assert c.node_ready("w1")


def test_under_lockdown(lab):
    c = lab.cluster
    balancer = f"--load-balancer={c.host('lb').ip}"
    lab.kubegate("lockdown", "apply", "--default-deny", balancer, on="cp1")
    assert outsider(lab) == c.host("client").ip
    lab.kubegate("lockdown", "remove", on="cp1")


def test_the_gates_checks_are_no_failed_handshakes_to_the_api_server(lab):
    def failed_handshakes():
        metrics = lab.kubectl("get", "--raw=/metrics").stdout
        return int(re.search(r"(?m)^apiserver_tls_handshake_errors_total (\d+)", metrics)[1])

    def checks():
        counters = lab.cluster.host("cp1").run(["nft", "-j", "list", "counters"]).stdout
        return json.loads(counters)["nftables"][-1]["counter"]["packets"]

    table = """table inet count { counter checks {}; chain out { type filter hook output priority 5;
        ip saddr 192.0.2.1 tcp flags syn counter name checks; }; }"""
    lab.cluster.host("cp1").run(["nft", "-f-"], input=table + "\n")
    before = failed_handshakes()
    wait_for("ten checks", lambda: checks() >= 10)
    assert failed_handshakes() - before < 5


@pytest.mark.parametrize("loss", LOSSES)
def test_losing_the_rules_costs_no_connection(lab, loss):
    c, gate, name = lab.cluster, lab.daemon("gate", "cp1"), f"watch-{loss}"
    watch = ["kubectl", f"--kubeconfig={lab.kubeconfig}", "get", "configmaps", "--watch"]
    client, fallbacks = c.host("client"), gate.metric(FALLBACKS)
    process = client.spawn(watch, name=name)
    wait_for("the watch", lambda: "kube-root-ca.crt" in client.read_log(name))

    c.host("cp1").run(LOSSES[loss].split())
    assert outsider(lab) == "127.0.0.1"
    assert "kubegate client-ip apply" in wait_for("a warning", lambda: warnings(lab))[0]
    restore(lab)

    assert gate.metric(FALLBACKS) > fallbacks
    assert outsider(lab) == client.ip
    lab.kubectl("create", "configmap", f"after-{loss}")
    wait_for("an event on the old watch", lambda: f"after-{loss}" in client.read_log(name))
    process.kill()


def test_a_connection_whose_replies_are_lost_for_good_is_closed(lab):
    c = lab.cluster
    sock, context = c.host("w1").connect(c.host("cp1").ip, 6443, timeout=90), c.client_context()
    with context.wrap_socket(sock, server_hostname="kubernetes", suppress_ragged_eofs=False) as tls:
        lab.kubegate("client-ip", "remove", on="cp1")
        wait_for("a warning", lambda: warnings(lab))
        tls.sendall(b"GET /version HTTP/1.1\r\nHost: kubernetes\r\n\r\n")
        with pytest.raises((ConnectionResetError, ssl.SSLEOFError)):
            tls.recv(1)
    assert "kubegate" not in c.host("cp1").run(["nft", "list", "tables"]).stdout
    assert "6443" not in c.host("cp1").run(["ip", "rule"]).stdout
