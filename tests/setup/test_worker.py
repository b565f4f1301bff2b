import sys
from pathlib import Path

import pytest
import yaml

from cli.main import main
from cli.options import KUBELET_KUBECONFIG
from cli.setup import commands, settings, worker
from cli.setup.steps import StepError
from kubegate.runtime.errors import SettingError
from kubegate.wire.address import HostPort
from tests.setup.conftest import carry_out

REQUEST = worker.Request(worker.USUAL_PARTS, "/usr/local/bin/kubegate")


def point_kubelet(machine, authority, server):
    kubeconfig = authority.kubeconfig("w1", authority.node("w1"), server)
    machine.store(KUBELET_KUBECONFIG, kubeconfig.read_bytes())


def test_the_kubelet_leaves_the_proxy_before_the_proxy_stops(machine, authority):
    point_kubelet(machine, authority, "https://192.0.2.2:6443")
    carry_out(worker.install(machine, REQUEST))
    assert carry_out(worker.install(machine, REQUEST)) == []
    machine.commands.clear()

    carry_out(worker.undo(machine, REQUEST))

    assert [command for command in machine.commands if "daemon-reload" not in command] == [
        "systemctl disable --now kubegate-repoint.service",
        "/usr/local/bin/kubegate repoint --undo",
        "systemctl disable --now kubegate-agent.service",
        "systemctl disable --now kubegate-proxy.service",
    ]
    assert [*machine.files()] == [KUBELET_KUBECONFIG]


def test_the_proxy_stays_under_a_kubelet_that_knows_nothing_else(machine, authority):
    point_kubelet(machine, authority, "https://127.0.0.1:7443")
    carry_out(worker.install(machine, REQUEST))
    with pytest.raises(StepError, match="the proxy stays"):
        carry_out(worker.undo(machine, REQUEST))
    assert machine.units["kubegate-proxy.service"]["ActiveState"] == "active"


def test_join_settings_restart_the_proxy_alone_and_outlast_a_plain_run(machine):
    carry_out(worker.install(machine, REQUEST))
    machine.store("/etc/ca.crt", b"")
    joining = worker.Request(
        REQUEST.parts, REQUEST.executable, HostPort("2001:db8::2", 6443), Path("/etc/ca.crt")
    )
    assert carry_out(worker.install(machine, joining))[1:] == ["restart kubegate-proxy.service"]
    assert carry_out(worker.install(machine, REQUEST)) == []
    assert yaml.safe_load(machine.read(settings.FILE)) == {
        "proxy": {"balancer": "[2001:db8::2]:6443", "ca-file": "/etc/ca.crt"}
    }


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("proxy: {lisen: x}", "did you mean 'listen'"),
        ("repoint: {interval: 15}", "repoint.interval in"),
        ("pod-cidr: 10.244.0.1/16", "host bits"),
    ],
)
def test_a_slip_in_the_config_file_restarts_nothing(machine, monkeypatch, capsys, text, complaint):
    monkeypatch.setattr(commands, "Machine", lambda: machine)
    machine.store(settings.FILE, text.encode())
    arguments = ["setup", "worker", f"--executable={sys.executable}", "--config=/dev/null"]
    assert main(arguments) == 2
    assert complaint in capsys.readouterr().err
    assert main([*arguments, "--undo"]) == 0


@pytest.mark.parametrize(
    ("file", "complaint"), [("/tmp/join.ticket", "cannot see"), ("/etc/join.tikcet", "there is no")]
)
def test_a_ticket_that_the_proxy_could_not_read_is_refused(machine, file, complaint):
    machine.store("/tmp/join.ticket", b"")
    joining = worker.Request(REQUEST.parts, REQUEST.executable, ticket_file=Path(file))
    with pytest.raises(SettingError, match=complaint):
        list(worker.install(machine, joining))


def test_the_sandbox_opens_for_a_state_folder_of_the_operators(machine):
    machine.store(settings.FILE, b"proxy: {state-dir: /srv/kubegate}")
    carry_out(worker.install(machine, REQUEST))
    opened = [name for name, text in machine.files().items() if b"Paths=-/srv/kubegate\n" in text]
    assert opened == ["/etc/systemd/system/kubegate-proxy.service"]


def test_a_node_with_the_agent_alone_gets_no_proxy_unasked(machine):
    assert worker.default_parts(machine) == worker.USUAL_PARTS
    carry_out(worker.install(machine, worker.Request(["agent"], REQUEST.executable)))
    assert worker.default_parts(machine) == ["agent"]


def test_lockdown_gets_the_ranges_that_a_worker_cannot_read(machine):
    ranges = {"pod_cidrs": ("10.244.0.0/16",), "node_ranges": ("192.0.2.0/24",)}
    carry_out(worker.install(machine, worker.Request(["lockdown"], REQUEST.executable, **ranges)))
    assert yaml.safe_load(machine.read(settings.FILE)) == {
        "lockdown": {"pod-cidr": ["10.244.0.0/16"], "node-range": ["192.0.2.0/24"]}
    }


def test_undo_leaves_nothing_on_a_node_that_kubeadm_has_reset(machine):
    carry_out(worker.install(machine, REQUEST))
    machine.store(f"{KUBELET_KUBECONFIG}.kubegate", b"{}")
    carry_out(worker.undo(machine, REQUEST))
    assert machine.files() == {}
