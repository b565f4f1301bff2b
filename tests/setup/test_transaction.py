"""Checking, proving and putting back, on a scratch root. tests/cluster has the real paths."""

import itertools
import json
import os
import signal
import time

import click
import pytest

from cli.main import main
from cli.setup import certificates, findings, proof, run, settings, snapshot, transaction
from cli.setup.findings import UnsafeChangeError
from cli.setup.proof import Probe
from cli.setup.snapshot import NodeSnapshot
from cli.setup.steps import Step, StepError
from cli.setup.transaction import RunReport, Safety, SetupChange
from kubegate.cluster.api import ApiError
from tests.setup.conftest import carry_out

QUICK = Safety(timeout=0.01)


@pytest.fixture(autouse=True)
def _no_waiting_and_no_daemons(monkeypatch):
    monkeypatch.setattr(proof, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(transaction, "SECOND_LOOK_SECONDS", 0)
    monkeypatch.setattr(transaction, "_problems", lambda machine: [("gate", "it is unwell")])


def apply(change, safety):
    transaction.apply(change, safety, RunReport())


class Edit(SetupChange):
    """Writes the config file. Its path works while the file does not say "broken"."""

    def __init__(self, machine, text, found=(), then=()):
        super().__init__(machine, "/usr/local/bin/kubegate")
        self.text, self.found, self.then = text, found, then

    def plan(self):
        yield from self.machine.write(settings.FILE, self.text)
        yield from self.then

    def check(self, steps):
        return self.found

    def probes(self):
        def fail_if(broken):
            if broken:
                raise OSError("no route")

        return {
            "the path": Probe(lambda: fail_if(b"broken" in self.machine.read(settings.FILE))),
            "a dead path": Probe(lambda: fail_if(True)),
        }


@pytest.fixture
def before(machine):
    machine.store(settings.FILE, b"\xef\xbb\xbf# ours\r\n", 0o640)
    return machine.files()


def test_a_path_that_never_worked_holds_nothing_up(machine, before):
    apply(Edit(machine, "# new\n"), QUICK)
    assert machine.files() == {settings.FILE: b"# new\n"}


def test_a_refusal_changes_nothing_unless_it_is_overruled(machine, before, capsys):
    change = Edit(machine, "# new\n", [findings.refusal("it is \x1b[2Junsafe")])
    with pytest.raises(UnsafeChangeError, match=r"unsafe \(--force overrules this\)") as refusal:
        apply(change, QUICK)
    assert machine.files() == before

    apply(change, Safety(force=True))

    assert machine.read(settings.FILE) == b"# new\n"
    said = capsys.readouterr().err
    assert said.startswith("Overruled: it is")
    assert "\x1b" not in said + str(refusal.value)


def test_a_broken_path_puts_every_byte_back_even_when_forced(machine, before):
    with pytest.raises(StepError) as failure:
        apply(Edit(machine, "# broken\n"), Safety(force=True, timeout=0.01))
    assert str(failure.value) == (
        "the change broke the path (no route); the gate says: it is unwell. Everything was put back"
    )
    assert machine.files() == before


def test_no_rollback_keeps_the_change_and_still_fails(machine, before):
    with pytest.raises(StepError, match="The changes so far stay"):
        apply(Edit(machine, "# broken\n"), Safety(rollback=False, timeout=0.01))
    assert machine.files() == {settings.FILE: b"# broken\n"}


def test_a_failed_step_puts_back_those_before_it(machine, before):
    with pytest.raises(StepError, match=r"cannot read a folder: .* Everything was put back"):
        apply(
            Edit(machine, "# new\n", then=[Step("read a folder", machine.root.read_bytes)]), QUICK
        )
    assert machine.files() == before


def killed(change):
    """Leave a node as a run does that dies after its last step."""
    taken = change.snapshot()
    taken.working = proof.working(change.probes())
    taken.save(change.machine)
    carry_out(change.plan())


def test_the_next_run_puts_back_what_a_killed_one_broke(machine, before):
    killed(Edit(machine, "# broken\n"))
    assert machine.path(snapshot.FILE).stat().st_mode & 0o777 == 0o600
    transaction.preview(Edit(machine, "# broken\n"), QUICK, previewed := RunReport())
    assert previewed.changed

    with pytest.raises(StepError, match="Everything was put back"):
        apply(Edit(machine, "# broken\n"), QUICK)
    assert machine.files() == before


def test_it_does_so_although_the_killed_one_left_the_api_server_down(machine, before):
    def unreachable():
        raise ApiError(0, "cannot reach the API server")
        yield

    killed(Edit(machine, "# new\n"))
    with pytest.raises(StepError, match=r"^cannot reach the API server.* Everything was put back"):
        apply(Edit(machine, "# new\n", then=unreachable()), QUICK)
    assert machine.files() == before


def test_a_snapshot_from_before_kubeadm_renewed_the_key_is_ignored(machine, before):
    killed(Edit(machine, "# new\n"))
    machine.store(certificates.SERVING_KEY, b"renewed")
    os.utime(machine.path(certificates.SERVING_KEY), (time.time() + 1,) * 2)
    assert NodeSnapshot.of_interrupted_run(machine) is None


def test_an_interrupt_puts_everything_back(machine, before):
    def interrupt():
        signal.raise_signal(signal.SIGTERM)

    with pytest.raises(StepError, match=r"was interrupted\. Everything was put back"):
        apply(Edit(machine, "# new\n", then=[Step("wait", interrupt)]), QUICK)
    assert machine.files() == before


def test_a_dropped_terminal_stops_neither_the_proof_nor_the_rollback(machine, before, monkeypatch):
    def hang_up():
        signal.raise_signal(signal.SIGHUP)
        monkeypatch.setattr(click, "echo", lambda line: os.write(-1, b""))

    with pytest.raises(StepError, match=r"broke the path.* Everything was put back"):
        apply(Edit(machine, "# broken\n", then=[Step("wait", hang_up)]), QUICK)
    assert machine.files() == before


def test_a_path_that_fails_now_and_then_is_not_held_against_a_change():
    turns = itertools.count()

    def hairpin():
        if next(turns) % 3 == 2:
            raise TimeoutError

    assert proof.working({"it": Probe(hairpin, via_balancer=True)}) == []


def test_a_second_run_on_one_host_waits_and_then_gives_up(machine):
    machine.path("/run").mkdir(parents=True)
    with transaction.exclusive(machine, 1), pytest.raises(StepError, match="still runs on this"):
        transaction.exclusive(machine, 0.01).__enter__()
    with transaction.exclusive(machine, 0.01):
        pass


def test_a_tool_learns_from_json_and_the_exit_code_what_changes(machine, before, capsys):
    def carry_out(text, **how):
        machine.path("/run").mkdir(exist_ok=True)
        with run.reporting(as_json=True) as outcome:
            run.carry_out(machine, lambda: Edit(machine, text), QUICK, outcome, **how)

    def said():
        return json.loads(capsys.readouterr().out)

    with pytest.raises(click.exceptions.Exit) as would_change:
        carry_out("# new\n", apply=False, check=True)
    assert (would_change.value.exit_code, machine.files()) == (3, before)
    assert "+# new" in said()["steps"][0]["diff"]

    with pytest.raises(StepError):
        carry_out("# broken\n", apply=True)
    failed = said()
    assert (failed["changed"], "broke the path" in failed["error"]) == (False, True)

    carry_out("# new\n", apply=True)
    assert said().items() >= {"changed": True, "proved": ["the path"], "error": None}.items()
    carry_out("# new\n", apply=False, check=True)
    assert said()["changed"] is False


def units_of(machine):
    return {
        name: unit["ActiveState"] for name, unit in machine.units.items() if "ActiveState" in unit
    }


def restore(taken, machine):
    for step in taken.restore(machine, "/usr/local/bin/kubegate"):
        step.run()


def test_a_first_installation_is_taken_away_whole(control_plane, machine):
    files, taken = (
        machine.files(),
        NodeSnapshot.take(machine, ["/etc/kubernetes/pki/apiserver.crt"]),
    )
    carry_out(control_plane(parts=["gate", "tunnel", "agent", "lockdown"]).install())

    restore(taken, machine)

    assert (machine.files(), units_of(machine)) == (files, {})
    assert "/usr/local/bin/kubegate lockdown remove" in machine.commands


def test_an_undo_is_taken_back_whole(control_plane, machine):
    carry_out(control_plane().install())
    files, units, taken = machine.files(), units_of(machine), NodeSnapshot.take(machine)
    carry_out(control_plane().undo())

    restore(taken, machine)

    assert (machine.files(), units_of(machine)) == (files, units)
    assert machine.path("/etc/kubernetes/kubegate.conf").stat().st_mode & 0o777 == 0o600


def test_new_gate_settings_are_taken_back_by_a_reload_alone(control_plane, machine):
    carry_out(control_plane().install())
    files, taken = machine.files(), NodeSnapshot.take(machine)
    carry_out(control_plane(proxy_protocol="required").install())
    machine.commands.clear()

    restore(taken, machine)

    assert machine.files() == files
    disruptive = [c for c in machine.commands if c.split()[1] in ("restart", "reload", "disable")]
    assert [c for c in disruptive if "renew.service" not in c] == [
        "systemctl reload kubegate-gate.service"
    ]


def test_a_slip_in_the_flags_is_reported_as_json_too(capsys):
    assert main(["setup", "worker", "--json", "--part=agent", "--pod-cidr=10.0.0.0/8"]) == 2
    assert "add --part lockdown" in json.loads(capsys.readouterr().out)["error"]
