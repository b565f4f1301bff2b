"""Putting a control plane back from odd states, and resuming a run that was killed."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from cli.setup import changes, findings, identity, proof, snapshot, transaction
from cli.setup.api_server import MANIFEST, dump
from cli.setup.cluster import Cluster
from cli.setup.control_plane import PARTS, USUAL_PARTS
from cli.setup.findings import UnsafeChangeError
from cli.setup.proof import Probe
from cli.setup.snapshot import NodeSnapshot
from cli.setup.steps import StepError
from cli.setup.transaction import RunReport, Safety
from kubegate.cluster.api import ApiError
from kubegate.runtime.errors import SettingError
from tests.setup.conftest import KUBEADM_CONFIG, ScratchMachine, carry_out, kubeadm_pod
from tests.setup.test_control_plane import pod_of, settings_of
from tests.setup.test_transaction import units_of

WITH_LOCKDOWN = (*USUAL_PARTS, "lockdown")
REMOVE_TABLE = "/usr/local/bin/kubegate lockdown remove"


class ScratchChange(changes.ControlPlaneChange):
    """The real plan, snapshot and rollback, with the test's findings and paths."""

    found, paths = (), None

    @property
    def node(self):
        cluster = Cluster.on(self.machine, self.request.admin_kubeconfig)
        return SimpleNamespace(cluster=cluster, reachability=None)

    def turn(self):
        return nullcontext()

    def _await_agents(self):
        pass

    def check(self, steps):
        return self.found

    def probes(self):
        def require(works):
            if not works():
                raise OSError("no route")

        return {name: Probe(lambda w=works: require(w)) for name, works in self.paths.items()}


@pytest.fixture
def change(control_plane, machine, monkeypatch):
    monkeypatch.setattr(proof, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(transaction, "SECOND_LOOK_SECONDS", 0)
    monkeypatch.setattr(transaction, "_problems", lambda machine: [])

    def make(undo=False, works=lambda: True, found=(), paths=None, **request):
        planner = control_plane(**{"parts": PARTS if undo else USUAL_PARTS} | request)
        made = ScratchChange(machine, planner._request, undo, planner.pod)
        made.found, made.paths = found, {"the path": works, **(paths or {})}
        return made

    return make


def apply(change):
    transaction.apply(change, Safety(timeout=0.01), RunReport())


def assert_put_back(change):
    with pytest.raises(StepError, match="Everything was put back"):
        apply(change)


def kill_before_the_proof(change):
    steps = list(change.plan())
    transaction._save_snapshot(change, proof.working(change.probes()))
    carry_out(steps)


def shared(api):
    return sorted(api.objects), api.api_server_settings


@pytest.mark.parametrize("undo", [False, True])
def test_a_resumed_run_puts_the_shared_objects_back_too(change, machine, api, undo):
    if undo:
        apply(change())
    before, used = shared(api), pod_of(machine).uses()

    def make():
        return change(undo, works=lambda: pod_of(machine).uses() == used)

    kill_before_the_proof(make())
    assert shared(api) != before
    assert_put_back(make())
    assert shared(api) == before


def test_it_leaves_them_to_a_control_plane_that_has_come_to_use_them(change, machine, api):
    def make():
        return change(works=lambda: not pod_of(machine).uses())

    kill_before_the_proof(make())
    api.other_pods = [kubeadm_pod("--bind-address=127.0.0.1", address="192.0.2.12")]
    in_use = shared(api)
    assert_put_back(make())
    assert shared(api) == in_use


@pytest.mark.parametrize(
    ("slip", "error"),
    [
        ({"found": [findings.refusal("it is unsafe")]}, UnsafeChangeError),
        ({"mode": "enforce"}, SettingError),
    ],
)
def test_a_slip_does_not_take_back_a_killed_run_that_works(change, machine, slip, error):
    kill_before_the_proof(change())
    files = machine.files()
    with pytest.raises(error):
        apply(change(**slip))
    assert machine.files() == files
    assert snapshot.FILE in files


def test_a_refused_run_still_takes_back_a_killed_one_that_broke_a_path(change, machine):
    def make(found=()):
        return change(works=lambda: not pod_of(machine).uses(), found=found)

    kill_before_the_proof(make())
    with pytest.raises(StepError, match=r"was interrupted broke the path.* was put back"):
        apply(make([findings.refusal("it is unsafe")]))
    assert not pod_of(machine).uses()


def test_a_run_for_the_agent_alone_proves_a_killed_run_of_the_gate(
    change, control_plane, machine, monkeypatch
):
    monkeypatch.setattr(ScratchMachine, "is_this_host", True)

    def kind():
        request = control_plane(parts=["agent"])._request
        return type(changes.for_control_plane(machine, request, undo=False))

    assert kind() is changes.ControlPlaneDaemonsChange
    kill_before_the_proof(change())
    assert kind() is changes.ControlPlaneChange


def test_a_full_run_after_a_killed_one_for_the_agent_is_proved_and_put_back(change, machine, api):
    before = machine.files(), shared(api)
    NodeSnapshot.take(machine).save(machine)
    carry_out(change(parts=["agent"]).plan())
    assert_put_back(change(works=lambda: not pod_of(machine).uses()))
    assert (machine.files(), shared(api)) == before


def test_a_snapshot_from_before_kubeadm_reset_is_ignored(change, machine):
    kill_before_the_proof(change())
    assert NodeSnapshot.of_interrupted_run(machine)
    machine.discard(MANIFEST)
    assert NodeSnapshot.of_interrupted_run(machine) is None


@pytest.mark.parametrize("part", ["agent", "lockdown"])
def test_a_daemon_that_keeps_crashing_holds_no_rollback_up(change, machine, api, part):
    apply(change(parts=WITH_LOCKDOWN))
    before, unit = shared(api), f"kubegate-{part}.service"
    machine.units[unit]["ActiveState"] = "activating"
    machine.failing.add(f"systemctl restart {unit}")
    assert_put_back(change(undo=True, works=lambda: pod_of(machine).uses()))
    assert (units_of(machine)["kubegate-gate.service"], shared(api)) == ("active", before)
    assert f"systemctl restart --no-block {unit}" in machine.commands


def test_the_gate_is_back_although_another_daemon_does_not_start(change, machine):
    apply(change())
    machine.failing.add("systemctl restart kubegate-agent.service")
    with pytest.raises(StepError, match="Putting it back failed"):
        apply(change(undo=True, works=lambda: pod_of(machine).uses()))
    assert units_of(machine)["kubegate-gate.service"] == "active"


@pytest.mark.parametrize("was_loaded", [True, False])
def test_a_stopped_lockdown_gets_its_table_back_as_it_was(change, machine, was_loaded):
    apply(change(parts=WITH_LOCKDOWN))
    (unit := machine.units["kubegate-lockdown.service"]).clear()
    table = {proof.LOCKDOWN_TABLE: lambda: was_loaded or unit}
    assert_put_back(change(parts=WITH_LOCKDOWN, works=lambda: not unit, paths=table))
    assert (REMOVE_TABLE in machine.commands) != was_loaded


def test_an_identity_that_the_timer_writes_during_a_rollback_is_removed(change, machine):
    kill_before_the_proof(installing := change())
    for step in installing.restore(NodeSnapshot.of_interrupted_run(machine)):
        if "kubegate-renew.timer" in units_of(machine):
            machine.store(identity.KUBECONFIG, b"renewed")
        step.run()
    assert not machine.exists(identity.KUBECONFIG)


def test_an_empty_answer_is_never_kept_as_kubeadms_configuration(change, api):
    cluster = change().node.cluster
    api.objects[KUBEADM_CONFIG] = {}
    with pytest.raises(ApiError, match="holds no ClusterConfiguration"):
        cluster.snapshot()


def test_a_tunnel_that_stays_follows_the_api_server_back_to_its_own_address(change, machine):
    machine.store(MANIFEST, dump(kubeadm_pod("--bind-address=192.0.2.11")).encode())
    apply(change())
    apply(change(undo=True, parts=["gate"]))
    assert settings_of(machine)["tunnel"]["api-server"] == "192.0.2.11:6443"
    assert "gate" not in settings_of(machine)
    assert machine.commands[-1] == "systemctl restart kubegate-tunnel.service"
    assert list(change(parts=["tunnel", "agent"]).plan()) == []
