"""A command that is killed before any one of its steps, and then given again."""

import shutil
from copy import deepcopy
from itertools import count

import pytest

from cli.main import main
from cli.setup import changes, commands, identity, services, snapshot, transaction
from cli.setup.api_server import MANIFEST
from cli.setup.control_plane import default_parts
from cli.setup.steps import run_step
from tests.setup.test_transaction import units_of

CONTROL_PLANE = "control-plane --load-balancer=192.0.2.2"
SIGNED_AFRESH = (identity.KUBECONFIG, "/etc/kubernetes/pki/apiserver.crt")


class Killed(BaseException):
    """Like SIGKILL, it starts no rollback."""


@pytest.fixture
def setup(machine, control_plane, api, monkeypatch):
    """Gives a function that applies a command, and says whether it was over within `steps`."""
    monkeypatch.setattr(commands, "Machine", lambda: machine)
    for kind in (changes.NodeChange, changes.ControlPlaneDaemonsChange):
        monkeypatch.setattr(kind, "check", lambda self, steps: ())
    monkeypatch.setattr(changes.NodeChange, "probes", lambda self: {})
    machine.path("/run").mkdir()
    admin = f"--admin-kubeconfig={control_plane()._request.admin_kubeconfig}"

    def apply(command, steps=None):
        taken, credentials = count(), [admin] if "control-plane" in command else []

        def run_or_die(step):
            if next(taken) == steps:
                raise Killed
            run_step(step)

        monkeypatch.setattr(transaction, "run_step", run_or_die)
        try:
            assert main(["setup", *command.split(), "--apply", *credentials]) == 0
        except Killed:
            return False
        return True

    return apply


@pytest.mark.parametrize(
    ("earlier", "command"),
    [
        (None, CONTROL_PLANE),
        (f"{CONTROL_PLANE} --part=agent", CONTROL_PLANE),
        (CONTROL_PLANE, f"{CONTROL_PLANE} --proxy-protocol=required"),
        (CONTROL_PLANE, "control-plane --undo"),
        (CONTROL_PLANE, "control-plane --undo --part=gate"),
        (None, "worker"),
        (None, "worker --separate"),
        ("worker", "worker --separate"),
        ("worker --separate", "worker --combined"),
        ("worker", "worker --undo"),
        ("worker", "worker --undo --part=agent"),
        ("worker", "worker --undo --part=proxy"),
        ("worker --separate", "worker --undo"),
    ],
)
def test_the_second_try_ends_where_an_unbroken_run_does(
    setup, machine, api, tmp_path, earlier, command
):
    if "worker" in command:
        machine.discard(MANIFEST)
    if earlier:
        setup(earlier)
    files = shutil.copytree(machine.root, tmp_path / "before", symlinks=True)
    units, objects = deepcopy(machine.units), deepcopy(api.objects)

    def start_over():
        shutil.rmtree(machine.root)
        shutil.copytree(files, machine.root, symlinks=True)
        machine.units.clear()
        machine.units.update(deepcopy(units))
        api.objects = deepcopy(objects)

    def state():
        now = machine.files()
        signed = {name: name in now for name in SIGNED_AFRESH}
        return now | signed, units_of(machine), sorted(api.objects), api.api_server_settings

    setup(command)
    wanted = state()
    for steps in count():
        start_over()
        if setup(command, steps):
            break
        setup(command)
        assert state() == wanted, f"killed after {steps} steps"
    assert steps > 2


def test_an_undo_leaves_no_part_of_a_killed_installation_for_a_later_run(setup, machine):
    for steps in count():
        assert not setup(CONTROL_PLANE, steps)
        if services.is_installed(machine, "gate"):
            break
        machine.discard(snapshot.FILE)
    setup("control-plane --undo")
    setup(f"{CONTROL_PLANE} --part=gate")
    assert default_parts(machine) == ["gate"]
