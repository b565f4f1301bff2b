"""What the units of `kubegate setup` promise, under real systemd and with no cluster."""

import json
import re
import socket

import pytest

from tests.lab import Network, wait_for

GATE = "kubegate-gate.service"
CAP_NET_RAW = 1 << 13
SETUP = ["kubegate", "setup", "control-plane"]
KUBELETS_CHAIN = """
table ip kubelet {
    chain input {
        type filter hook input priority 0
        ip saddr != 127.0.0.0/8 ip daddr 127.0.0.0/8 ct state new drop
    }
}
"""
STRICT_FIREWALL = """
table ip strict {
    chain input { type filter hook input priority 10; iif lo ip saddr 192.0.2.0/24 drop; }
}
"""


@pytest.fixture(scope="module")
def host():
    with Network() as network:
        host = network.add_host("cp1", systemd=True)
        settings = ["--part=gate", "--part=agent", f"--node-ip={host.ip}", "--load-balancer=none"]
        host.run([*SETUP, *settings, "--apply"], timeout=180)
        wait_for("gate", lambda: is_serving(host))
        yield host


def is_serving(host):
    """The port is open earlier, while the gate ignores a reload and has yet to store its socket."""
    answer = host.run(["curl", "--silent", "--fail", "127.0.0.1:8081/status"], check=False)
    checks = [] if answer.returncode else json.loads(answer.stdout)["checks"]
    return any(check["name"] == "listening" and check["ok"] for check in checks)


def show(host, unit, name):
    return host.run(["systemctl", "show", "--value", f"--property={name}", unit]).stdout.strip()


def test_a_daemon_runs_without_roots_powers(host):
    def capabilities(unit):
        status = host.run(["cat", f"/proc/{show(host, unit, 'MainPID')}/status"]).stdout
        return int(re.search(r"CapEff:\t(\w+)", status)[1], 16)

    assert capabilities("kubegate-agent.service") == 0
    assert capabilities(GATE) == CAP_NET_RAW
    pid = show(host, GATE, "MainPID")
    root = f"/proc/{pid}/root"
    assert "Read-only" in host.run(["touch", f"{root}/etc/kubegate/new"], check=False).stderr
    host.run(["touch", f"{root}/var/lib/kubegate/new"])


@pytest.mark.parametrize("verb", ["reload", "restart"])
def test_the_gate_is_replaced_without_refusing_a_connection(host, verb):
    old = show(host, GATE, "MainPID")
    host.run(["systemctl", "--no-block", verb, GATE])

    def replaced():
        try:
            host.connect(host.ip, 6443, timeout=30).close()
        except ConnectionRefusedError:
            pytest.fail("a connection was refused")
        # In this order, or the state could still be the old gate's.
        is_new = show(host, GATE, "MainPID") not in (old, "0")
        return is_new and show(host, GATE, "SubState") == "running" and is_serving(host)

    wait_for("new gate", replaced, timeout=120)


def test_a_gate_that_is_told_that_none_follows_takes_its_port_from_systemd(host):
    wait_for("stored socket", lambda: show(host, GATE, "NFileDescriptorStore") == "1")
    host.run(["systemctl", "kill", "--kill-who=main", "--signal=WINCH", GATE])
    wait_for("release", lambda: show(host, GATE, "NFileDescriptorStore") == "0")
    assert host.accepts(6443)


def test_the_watchdog_replaces_a_frozen_daemon(host):
    agent = "kubegate-agent.service"
    host.write(f"/etc/systemd/system/{agent}.d/quick.conf", "[Service]\nWatchdogSec=5\n")
    host.run(["systemctl", "daemon-reload"])
    host.run(["systemctl", "restart", agent], timeout=120)
    frozen = show(host, agent, "MainPID")

    host.run(["systemctl", "kill", "--signal=STOP", agent])

    wait_for("new agent", lambda: show(host, agent, "MainPID") not in (frozen, "0"))


@pytest.fixture(scope="module")
def api_server(host):
    """A listener in the API server's place, which has only to complete handshakes."""
    with host.network():
        listener = socket.create_server(("127.0.0.1", 6443), backlog=4096)
    with listener:
        yield


def rules(host):
    listing = "nft list tables | grep kubegate; (ip rule; ip route show table 0) | grep ' 644[34]'"
    return host.run(["sh", "-c", listing], check=False).stdout


def has_rules(host):
    return "kubegate_client_ip\n" in (found := rules(host)) and "lookup 6443" in found


@pytest.mark.usefixtures("api_server")
@pytest.mark.parametrize("loss", ["nft flush ruleset", "ip rule delete table 6443"])
def test_the_rules_for_clients_addresses_come_back_by_themselves(host, loss):
    assert has_rules(host)
    host.run(loss.split())
    host.run(["nft", "-f-"], input=KUBELETS_CHAIN)  # The kubelet puts it back too.
    wait_for("rules", lambda: has_rules(host))


def test_an_undo_that_fails_at_its_last_step_is_put_back_with_every_trigger(host):
    config = "/etc/kubegate/config.yaml"
    host.run(["mount", "--bind", config, config])  # A mount point cannot be removed.
    undone = host.run([*SETUP, "--undo", "--apply"], check=False, timeout=240)
    host.run(["umount", config])
    assert undone.stderr.endswith("Everything was put back\n"), undone.stderr
    for unit in (GATE, "kubegate-renew.timer", "kubegate-client-ip.path"):
        assert show(host, unit, "ActiveState") == "active"
    assert has_rules(host)


def test_preserving_addresses_can_be_turned_off_and_stays_so(host):
    host.run([*SETUP, "--no-preserve-client-ip", "--apply"], timeout=180)
    assert rules(host) == ""
    assert not list(host.path("/etc/systemd/system").glob("**/kubegate-client-ip*"))
    assert host.run([*SETUP, "--apply"]).stdout.startswith("Nothing to change.")


def test_setup_says_so_and_leaves_it_off_where_a_firewall_blocks_the_path(host):
    host.run(["nft", "-f-"], input=STRICT_FIREWALL)
    asked = host.run([*SETUP, "--preserve-client-ip", "--apply"], check=False, timeout=180)
    assert asked.returncode == 2
    assert "--preserve-client-ip cannot work here: a dial to loopback" in asked.stderr

    host.run(["sed", "-i", "/PRESERVE_CLIENT_IP/d", f"/etc/systemd/system/{GATE}"])
    by_default = host.run([*SETUP, "--apply"], timeout=180)
    assert "audit log will show 127.0.0.1 for every client" in by_default.stderr
    assert "PRESERVE_CLIENT_IP=false" in show(host, GATE, "Environment")
    assert rules(host) == ""
