"""The slips that `kubegate join` names before it touches a machine or a cluster."""

import io
import shlex
import signal
from pathlib import Path

import click
import pytest
import yaml

import cli.main
from cli.join import carried, node
from cli.join.grant import CUT_SHORT, Grant
from cli.join.kubeadm import Arguments, ControlPlane
from cli.join.node import NewWorker
from cli.setup.steps import Machine
from kubegate.runtime.errors import SettingError
from kubegate.wire.address import HostPort

GRANT = Grant("abcdef.0123456789abcdef", 1800000000, ["agent", "proxy"], "a.b.c")
LINE = f"join run --ca-cert-hash sha256:{'5a' * 32} 127.0.0.1:6443 <<< {GRANT.pack()}"
ROLE = ControlPlane("0f" * 32, 443, "/patches")


@pytest.fixture
def paste(kubegate, monkeypatch):
    """Runs a line as a user who is not root, so that it can change nothing."""
    monkeypatch.setattr("os.geteuid", lambda: 1000)

    def run(line):
        words, _, secret = line.partition("<<<")
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(secret.encode())))
        return kubegate(*shlex.split(words), code=2).err

    return run


def test_a_grant_survives_packing_and_shows_no_secret():
    assert Grant.unpack(GRANT.pack()) == GRANT
    assert "0123456789abcdef" not in repr(GRANT)


def test_a_line_that_is_cut_anywhere_after_its_hash_begins_says_so(paste):
    for end in range(LINE.index("sha256") + 1, len(LINE)):
        if not LINE[:end].endswith(("<", ":")):  # The shell and the address's parser name those.
            assert CUT_SHORT in paste(LINE[:end]), LINE[:end]


def test_a_changed_character_is_noticed():
    word = GRANT.pack()
    for at in range(len("kubegate1."), len(word) - 1):
        with pytest.raises(SettingError, match="damaged"):
            Grant.unpack(word[:at] + ("A" if word[at] != "A" else "g") + word[at + 1 :])


def test_a_line_from_a_later_release_is_named():
    with pytest.raises(SettingError, match="newer KubeGate"):
        Grant.unpack("kubegate2.abc")


def test_a_whole_line_needs_root(paste):
    assert "put sudo before the line" in paste(LINE)


def test_a_secret_in_the_wrong_place_is_not_repeated(paste):
    assert GRANT.pack() not in paste(f"join run --ca-cert-hash {GRANT.pack()}")


@pytest.mark.parametrize("flag", ["--token=x", "--discovery-file x", "--dry-run"])
def test_flags_that_the_line_cannot_honour_are_refused(paste, flag):
    assert "leave out --" in paste(LINE.replace("<<<", f"{flag} <<<"))


def test_further_flags_come_last_and_so_prevail(tmp_path):
    given = ["--patches", "/mine", "--apiserver-advertise-address=192.0.2.9"]
    arguments = Arguments(["--", *given])
    words = arguments.complete(tmp_path, Path("/found"), ["Port-443"], ROLE)
    assert words[-3:] == given
    assert {"--control-plane", "--apiserver-bind-port=443", "--discovery-file=/found"} < set(words)
    assert arguments.advertise_address == "192.0.2.9"


def test_no_single_check_is_ignored_beside_all(tmp_path):
    words = Arguments(["--ignore-preflight-errors=all"]).complete(tmp_path, Path("/f"), ["A"], None)
    assert words == ["--discovery-file=/f", "--ignore-preflight-errors=all"]


def test_a_configuration_file_is_completed_in_a_copy(tmp_path):
    text = "kind: JoinConfiguration\nnodeRegistration: {name: cp4}\n"
    (own := tmp_path / "own.yaml").write_text(text)
    words = Arguments(["--config", str(own)]).complete(tmp_path, Path("/found"), [], ROLE)

    assert own.read_text() == text
    assert yaml.safe_load(Path(words[-1].removeprefix("--config=")).read_text()) == {
        "kind": "JoinConfiguration",
        "nodeRegistration": {"name": "cp4"},
        "discovery": {"file": {"kubeConfigPath": "/found"}},
        "controlPlane": {"localAPIEndpoint": {"bindPort": 443}, "certificateKey": "0f" * 32},
        "patches": {"directory": "/patches"},
    }


@pytest.mark.parametrize("text", ["", "[", "- 1", "kind: InitConfiguration"])
def test_a_file_that_is_no_join_configuration_is_named(tmp_path, text):
    (own := tmp_path / "own.yaml").write_text(text)
    with pytest.raises(SettingError, match="one JoinConfiguration"):
        Arguments([f"--config={own}"])


@pytest.mark.parametrize(
    ("flags", "code", "cause"),
    [
        ("", 2, "pass --key"),
        ("--key signing.key --ttl 2h", 2, "its key may sign for 1h at most"),
        ("--key signing.key", 1, "cannot use kubeadm's kube-public/cluster-info"),
        ("--key signing.key --no-upload-certs", 2, "goes with --control-plane"),
        ("--control-plane 192.0.2.9 --cloud-init", 2, "are for workers"),
        ("--control-plane 192.0.2.9 --ttl 3h", 2, "2h at most"),
        ("--control-plane 0.0.0.0", 2, "not the address of a machine"),
    ],
)
def test_no_line_is_printed_that_could_not_work(kubegate, stack, monkeypatch, flags, code, cause):
    monkeypatch.setenv("KUBECONFIG", str(stack.kubeconfig))
    kubegate("ticket", "keygen", "signing.key")
    kubegate("ticket", "trust", "signing.key.pub", "--max-ttl=1h")
    outcome = kubegate("join", "print", *flags.split(), code=code)
    assert cause in outcome.err
    assert outcome.out == ""


def test_a_new_control_plane_takes_over_no_address_of_the_old_one():
    values = {"api-server": "[::1]:6443", "node-ip": "10.0.0.11"}
    with click.Context(cli.main.kubegate):
        shared = carried._shared("tunnel", values | {"admin": ["127.0.0.1:8181", "10.0.0.11:8181"]})
    assert shared == {"api-server": "[::1]:6443", "admin": ["127.0.0.1:8181"]}


def test_a_join_that_is_terminated_cleans_up(tmp_path):
    class Terminated(NewWorker):
        def set_up(self, *_):
            assert self.machine.exists(node.TICKET_FILE)
            signal.raise_signal(signal.SIGHUP)
            signal.raise_signal(signal.SIGTERM)

    machine = Machine(tmp_path)
    machine.path("/run").mkdir()
    worker = Terminated(machine, HostPort("127.0.0.1", 6443), GRANT, Arguments([]), 1)
    with pytest.raises(KeyboardInterrupt):
        worker.join(lambda: b"a CA")
    assert not machine.exists(node.TICKET_FILE)
