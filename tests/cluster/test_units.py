"""What the units of `kubegate setup` promise, under real systemd and with no cluster."""

import pytest

from tests.lab import Network, wait_for

GATE = "kubegate-gate.service"


@pytest.fixture(scope="module")
def host():
    with Network() as network:
        host = network.add_host("cp1", systemd=True)
        settings = ["--part=gate", "--part=agent", f"--node-ip={host.ip}", "--load-balancer=none"]
        host.run(["kubegate", "setup", "control-plane", *settings, "--apply"], timeout=180)
        wait_for("gate", lambda: host.accepts(6443))
        yield host


def show(host, unit, name):
    return host.run(["systemctl", "show", "--value", f"--property={name}", unit]).stdout.strip()


def test_a_daemon_runs_without_roots_powers(host):
    pid = show(host, GATE, "MainPID")
    assert "CapEff:\t0000000000000000" in host.run(["cat", f"/proc/{pid}/status"]).stdout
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
        return show(host, GATE, "SubState") == "running" and show(host, GATE, "MainPID") != old

    wait_for("new gate", replaced, timeout=120)


def test_the_watchdog_replaces_a_frozen_daemon(host):
    agent = "kubegate-agent.service"
    host.write(f"/etc/systemd/system/{agent}.d/quick.conf", "[Service]\nWatchdogSec=5\n")
    host.run(["systemctl", "daemon-reload"])
    host.run(["systemctl", "restart", agent], timeout=120)
    frozen = show(host, agent, "MainPID")

    host.run(["systemctl", "kill", "--signal=STOP", agent])

    wait_for("new agent", lambda: show(host, agent, "MainPID") not in (frozen, "0"))
