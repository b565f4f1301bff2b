import sys
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest
import yaml

from cli.main import main
from cli.options import KUBELET_KUBECONFIG, STATE_DIR
from cli.setup import commands, services, settings, units, worker
from cli.setup.snapshot import NodeSnapshot
from cli.setup.steps import StepError
from kubegate.runtime.errors import SettingError
from kubegate.runtime.unit_names import IN_WORKER, WORKER_UNIT
from kubegate.wire.address import HostPort
from proxy.repoint import hold
from tests.setup.conftest import ScratchMachine, carry_out

REQUEST = worker.Request(worker.USUAL_PARTS, "/usr/local/bin/kubegate", prefers_one=True)
SEPARATE = replace(REQUEST, separate=True)
THREE = {"kubegate-agent.service", "kubegate-proxy.service", "kubegate-repoint.service"}
ONE = {WORKER_UNIT}
REPOINT_UNDO = f"{REQUEST.executable} repoint --undo"


def running(machine):
    return {unit for unit, facts in machine.units.items() if facts.get("ActiveState") == "active"}


def commands_of(machine, plan):
    machine.commands.clear()
    carry_out(plan)
    return [command for command in machine.commands if "daemon-reload" not in command]


def install_as_the_release_did(machine):
    carry_out(worker.install(machine, replace(REQUEST, prefers_one=False)))


def point_kubelet(machine, authority, server):
    kubeconfig = authority.kubeconfig("w1", authority.node("w1"), server)
    machine.store(KUBELET_KUBECONFIG, kubeconfig.read_bytes())


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        (SEPARATE, ["stop repoint", "undo", "stop agent", "stop proxy"]),
        (REQUEST, ["undo", "stop rescue", "stop worker"]),
    ],
)
def test_the_kubelet_leaves_the_proxy_before_the_proxy_stops(
    machine, authority, request_, expected
):
    point_kubelet(machine, authority, "https://192.0.2.2:6443")
    carry_out(worker.install(machine, request_))
    assert carry_out(worker.install(machine, REQUEST)) == []

    assert commands_of(machine, worker.undo(machine, REQUEST)) == [
        REPOINT_UNDO
        if step == "undo"
        else f"systemctl disable --now kubegate-{step.split()[1]}.service"
        for step in expected
    ]
    assert [*machine.files()] == [KUBELET_KUBECONFIG]


def test_repoint_is_held_from_before_the_kubelet_leaves(machine, authority, monkeypatch):
    point_kubelet(machine, authority, "https://192.0.2.2:6443")
    carry_out(worker.install(machine, REQUEST))
    (state_dir := machine.path(STATE_DIR)).mkdir(parents=True)
    plan, held, run = list(worker.undo(machine, REQUEST)), [], type(machine).run
    assert not hold.is_taken(state_dir)

    def note_and_run(*command, **options):
        held.append(hold.is_taken(state_dir))
        return run(*command, **options)

    monkeypatch.setattr(type(machine), "run", note_and_run)
    carry_out(plan)
    assert set(held) == {True}


def put_back(machine, before):
    """Returns the commands that it took."""
    machine.commands.clear()
    for step in before.restore(machine, REQUEST.executable):
        step.run()
    return machine.commands


@pytest.mark.parametrize("request_", [SEPARATE, REQUEST])
def test_an_undo_that_is_put_back_lets_the_kubelet_return(machine, authority, request_):
    point_kubelet(machine, authority, "https://192.0.2.2:6443")
    carry_out(worker.install(machine, request_))
    (state_dir := machine.path(STATE_DIR)).mkdir(parents=True)
    before = NodeSnapshot.take(machine)
    carry_out(worker.undo(machine, REQUEST))
    assert hold.is_taken(state_dir)
    put_back(machine, before)
    assert not hold.is_taken(state_dir)


@pytest.mark.parametrize("request_", [SEPARATE, REQUEST])
def test_a_rollback_that_stops_the_proxy_again_takes_the_kubelet_off_it(
    machine, authority, request_
):
    point_kubelet(machine, authority, "https://192.0.2.2:6443")
    carry_out(worker.install(machine, request_))
    for unit in running(machine):
        machine.units[unit]["ActiveState"] = "inactive"
    before = NodeSnapshot.take(machine)
    assert REPOINT_UNDO not in put_back(machine, before)
    carry_out(worker.install(machine, REQUEST))
    assert REPOINT_UNDO in put_back(machine, before)
    assert running(machine) == set()


@pytest.mark.parametrize("has_joined", [True, False])
def test_a_first_install_is_put_back_with_or_without_a_kubelet(machine, authority, has_joined):
    if has_joined:
        point_kubelet(machine, authority, "https://192.0.2.2:6443")
    before, files = NodeSnapshot.take(machine), machine.files()
    carry_out(worker.install(machine, REQUEST))
    assert (REPOINT_UNDO in put_back(machine, before)) == has_joined
    assert machine.files() == files


def test_a_kubeconfig_in_another_place_is_released_too(machine, authority):
    machine.store(settings.FILE, b"kubeconfig: /var/lib/kubelet/kubeconfig\n")
    kubeconfig = authority.kubeconfig("w1", authority.node("w1"), "https://192.0.2.2:6443")
    machine.store("/var/lib/kubelet/kubeconfig", kubeconfig.read_bytes())
    before = NodeSnapshot.take(machine)
    carry_out(worker.install(machine, REQUEST))
    assert REPOINT_UNDO in put_back(machine, before)
    carry_out(worker.install(machine, REQUEST))
    assert REPOINT_UNDO in commands_of(machine, worker.undo(machine, REQUEST))


def test_the_rescue_stays_until_a_proxy_that_stays_is_back(machine):
    carry_out(worker.install(machine, REQUEST))
    commands = commands_of(machine, worker.undo(machine, replace(REQUEST, parts=["agent"])))
    assert commands[-1] == f"systemctl disable --now {units.RESCUE}"
    assert "systemctl restart kubegate-proxy.service" in commands


@pytest.mark.parametrize("is_separate", [True, False])
def test_undo_clears_a_change_of_form_that_was_killed_at_any_step(tmp_path, is_separate):
    first, second = (replace(REQUEST, separate=each) for each in (is_separate, not is_separate))
    for done in count():
        machine = ScratchMachine(tmp_path / str(done))
        carry_out(worker.install(machine, first))
        plan = list(worker.install(machine, second))
        carry_out(plan[:done])
        carry_out(worker.undo(machine, REQUEST))
        assert [name for name in machine.files() if name.startswith(units.FOLDER)] == [], done
        if done == len(plan):
            break


def test_three_units_become_one_and_the_kubelet_is_left_alone(machine):
    install_as_the_release_did(machine)
    commands = commands_of(machine, worker.install(machine, REQUEST))
    assert running(machine) == ONE
    assert "kubegate-proxy" in commands[-3], "the proxy stops last"
    assert not any("--undo" in command for command in commands)
    assert all(services.is_installed(machine, daemon) for daemon in IN_WORKER)


def test_separate_stays_until_combined_is_asked_for(machine):
    for separate, expected in [(None, ONE), (True, THREE), (None, THREE), (False, ONE)]:
        carry_out(worker.install(machine, replace(REQUEST, separate=separate)))
        assert running(machine) == expected


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        (f"{units.FOLDER}/kubegate-repoint.service.d/proxy.conf", "", "for the repoint alone"),
        (settings.FILE, "agent: {log-level: debug}", "the agent has a log-level of its own"),
    ],
)
def test_what_is_set_for_one_daemon_keeps_them_apart(machine, file, text, cause):
    install_as_the_release_did(machine)
    machine.store(file, text.encode())
    assert carry_out(worker.install(machine, REQUEST)) == []
    with pytest.raises(SettingError, match=cause):
        list(worker.install(machine, replace(REQUEST, separate=False)))


def test_the_workers_own_log_level_parts_nothing(machine):
    machine.store(settings.FILE, b"{log-format: json, worker: {log-level: debug}}")
    carry_out(worker.install(machine, REQUEST))
    assert running(machine) == ONE


def test_a_masked_repoint_is_not_run_inside_the_worker(machine):
    install_as_the_release_did(machine)
    (unit := machine.path(f"{units.FOLDER}/kubegate-repoint.service")).unlink()
    unit.symlink_to("/dev/null")
    with pytest.raises(SettingError, match="is masked"):
        list(worker.install(machine, REQUEST))


def test_parts_come_and_go_one_at_a_time(machine):
    agent, proxy = (replace(REQUEST, parts=[part]) for part in worker.USUAL_PARTS)
    for plan, request, expected in [
        (worker.install, agent, {"kubegate-agent.service"}),
        (worker.install, proxy, ONE),
        (worker.install, agent, ONE),
        (worker.undo, agent, THREE - {"kubegate-agent.service"}),
        (worker.install, agent, ONE),
        (worker.undo, proxy, {"kubegate-agent.service"}),
    ]:
        carry_out(plan(machine, request))
        assert running(machine) == expected


@pytest.mark.parametrize("was_separate", [True, False])
def test_a_change_of_form_is_put_back_without_moving_the_kubelet(machine, authority, was_separate):
    point_kubelet(machine, authority, "https://192.0.2.2:6443")
    carry_out(worker.install(machine, replace(REQUEST, separate=was_separate)))
    before, files, units_before = NodeSnapshot.take(machine), machine.files(), running(machine)
    carry_out(worker.install(machine, replace(REQUEST, separate=not was_separate)))
    assert REPOINT_UNDO not in put_back(machine, before)
    assert (machine.files(), running(machine)) == (files, units_before)


def test_the_proxy_stays_under_a_kubelet_that_knows_nothing_else(machine, authority):
    point_kubelet(machine, authority, "https://127.0.0.1:7443")
    carry_out(worker.install(machine, REQUEST))
    with pytest.raises(StepError, match="the proxy stays"):
        carry_out(worker.undo(machine, REQUEST))
    assert running(machine) == ONE


@pytest.mark.parametrize(("request_", "unit"), [(SEPARATE, "proxy"), (REQUEST, "worker")])
def test_join_settings_restart_the_proxy_alone_and_outlast_a_plain_run(machine, request_, unit):
    carry_out(worker.install(machine, request_))
    machine.store("/etc/ca.crt", b"")
    joining = replace(REQUEST, balancer=HostPort("2001:db8::2", 6443), ca_file=Path("/etc/ca.crt"))
    assert carry_out(worker.install(machine, joining))[1:] == [f"restart kubegate-{unit}.service"]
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
    carry_out(worker.install(machine, SEPARATE))
    opened = [name for name, text in machine.files().items() if b"Paths=-/srv/kubegate\n" in text]
    assert opened == ["/etc/systemd/system/kubegate-proxy.service"]
    carry_out(worker.install(machine, replace(REQUEST, separate=False)))
    assert b"Paths=-/srv/kubegate\n" in machine.read(f"{units.FOLDER}/{WORKER_UNIT}")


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
