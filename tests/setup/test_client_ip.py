"""Setup's plans for clients' addresses. tests/cluster/test_units.py runs them under systemd."""

import pytest
import yaml

from cli.setup import client_ip, identity, units
from cli.setup.api_server import MANIFEST, PROBE_PATCH
from gateway.client_ip import host_rules
from kubegate.runtime.errors import SettingError
from tests.setup.conftest import carry_out
from tests.setup.test_control_plane import pod_of, settings_of

GATE = f"{units.FOLDER}/kubegate-gate.service"
RULES = f"{units.FOLDER}/kubegate-client-ip.service"


@pytest.mark.parametrize(
    ("asked", "earlier", "obstacle", "preserve", "refuses"),
    [
        (None, None, None, True, []),
        (None, None, "no nft", False, [False]),
        (None, False, None, False, []),
        (None, True, "a passing fault", True, []),
        (False, True, None, False, []),
        (True, False, None, True, []),
        (True, False, "no nft", True, [True]),
    ],
)
def test_the_path_decides_only_what_nobody_has(
    monkeypatch, asked, earlier, obstacle, preserve, refuses
):
    monkeypatch.setattr(host_rules, "find_obstacle", lambda _: obstacle)
    decision = client_ip.decide(asked, earlier, "127.0.0.1", may_try=True)
    assert decision.preserve is preserve
    assert [finding.refuses for finding in decision.findings] == refuses
    assert all(obstacle in finding.text for finding in decision.findings)


def test_the_operators_key_counts_as_the_flag_and_no_flag_overrules_it():
    assert client_ip.asked_for(None, {client_ip.KEY: "no"}) is False
    with pytest.raises(SettingError, match="change it there"):
        client_ip.asked_for(True, {client_ip.KEY: False})


@pytest.mark.parametrize("preserve", [True, False])
def test_the_config_file_gets_no_key_that_the_last_release_would_refuse(
    control_plane, machine, preserve
):
    carry_out(control_plane(preserve_client_ip=preserve).install())
    assert client_ip.recorded(machine) is preserve
    assert client_ip.KEY not in settings_of(machine)["gate"]


def test_only_the_short_lived_unit_may_change_the_hosts_rules(control_plane, machine):
    carry_out(control_plane(preserve_client_ip=True).install())
    assert b"CapabilityBoundingSet=CAP_NET_RAW\n" in machine.read(GATE)
    assert b"CapabilityBoundingSet=CAP_NET_ADMIN\n" in machine.read(RULES)
    assert carry_out(control_plane().install()) == []


def test_the_rules_go_only_after_the_gate_has_restarted_without_them(control_plane, machine):
    carry_out(control_plane(preserve_client_ip=True).install())
    done = carry_out(control_plane(preserve_client_ip=False).install())
    removal = next(at for at, step in enumerate(done) if "rules that preserve" in step)
    assert done.index("restart kubegate-gate.service") < removal
    assert b"CapabilityBoundingSet=\n" in machine.read(GATE)
    assert not [name for name in machine.files() if "client-ip" in name]


def test_the_ipv6_loopback_reaches_all_that_names_the_api_server(control_plane, machine, api):
    manifest = pod_of(machine).document
    carry_out(control_plane(loopback="::1", preserve_client_ip=True).install())

    assert (pod_of(machine).bind, pod_of(machine).probe_hosts) == ("::1", ["::1"] * 3)
    assert {"name": "bind-address", "value": "::1"} in api.api_server_settings["extraArgs"]
    assert {settings_of(machine)[part]["api-server"] for part in ("gate", "tunnel")} == {
        "[::1]:6443"
    }
    assert b"https://[::1]:6443" in machine.read(identity.KUBECONFIG)
    assert b"--api-server=[::1]:6443" in machine.read(RULES)
    assert b"127.0.0.1" not in machine.read(PROBE_PATCH)
    assert carry_out(control_plane().install()) == []

    carry_out(control_plane().undo())
    assert yaml.safe_load(machine.read(MANIFEST)) == manifest


def test_a_machine_keeps_the_ipv6_loopback_until_kubeadm_has_run(control_plane, machine):
    machine.discard(MANIFEST)
    carry_out(control_plane(loopback="::1", node_ip="2001:db8::11").install())
    assert settings_of(machine)["gate"]["api-server"] == "[::1]:6443"
    assert carry_out(control_plane().install()) == []


def test_the_loopback_cannot_change_under_a_running_gate(control_plane):
    carry_out(control_plane().install())
    with pytest.raises(SettingError, match=r"listen on 127\.0\.0\.1; take every gate away"):
        list(control_plane(loopback="::1").install())


def test_a_tunnel_is_not_left_behind_on_the_other_loopback(control_plane):
    carry_out(control_plane(parts=("tunnel",)).install())
    with pytest.raises(SettingError, match="add --part tunnel"):
        list(control_plane(parts=("gate",), loopback="::1").install())
