import sys
from ipaddress import ip_address
from pathlib import Path

import pytest
import yaml
from cryptography import x509

from cli.main import main
from cli.setup import certificates, commands, identity, replaced, settings, units
from cli.setup.api_server import EGRESS_FILE, MANIFEST, Pod, dump
from cli.setup.replaced import Replaced
from cli.setup.steps import StepError
from kubegate.runtime.errors import SettingError
from tests.setup.conftest import KUBEADM_CONFIG, carry_out, kubeadm_pod
from tests.setup.test_addresses import OWN, OWN6, VIP, found


def pod_of(machine):
    return Pod.parse(machine.read(MANIFEST))


def settings_of(machine):
    return yaml.safe_load(machine.read(settings.FILE))


def test_the_api_server_changes_only_after_its_daemons_run(control_plane, machine, api):
    done = carry_out(control_plane().install())

    assert MANIFEST in done[-2]
    assert "kubeadm-config" in done[-1]
    assert done[-3] == "enable and start kubegate-gate.service"
    assert pod_of(machine).uses() == {"gate", "tunnel"}
    assert pod_of(machine).probe_hosts == ["127.0.0.1"] * 3
    assert api.api_server_settings["certSANs"] == ["127.0.0.1"]
    assert settings_of(machine)["gate"] == {
        "node-ip": "192.0.2.11",
        "load-balancer": ["192.0.2.2/32"],
        "proxy-protocol": "optional",
        "mode": "audit",
    }
    assert machine.path(identity.KUBECONFIG).stat().st_mode & 0o777 == 0o600
    assert machine.path(MANIFEST).stat().st_mode & 0o777 == 0o600
    assert carry_out(control_plane().install()) == []


def test_making_a_plan_changes_nothing(control_plane, machine, api):
    before = machine.files()
    assert list(control_plane().install())
    assert (machine.files(), machine.commands, [*api.objects]) == (before, [], [KUBEADM_CONFIG])


@pytest.mark.parametrize("flags", [(), ("--bind-address=192.0.2.11",), ("--secure-port=8443",)])
def test_undo_restores_all_but_the_added_name(control_plane, machine, api, flags):
    machine.store(MANIFEST, dump(kubeadm_pod(*flags)).encode())
    machine.store(settings.FILE, b"# ours\nlog-format: json\n")
    before = machine.files()
    carry_out(control_plane().install())

    carry_out(control_plane().undo())

    added_name = {certificates.SERVING_CERT: None}
    assert machine.files() | added_name == before | added_name
    assert ([*api.objects], api.api_server_settings) == ([KUBEADM_CONFIG], {})
    assert carry_out(control_plane().undo()) == []


def test_an_unusual_port_reaches_both_daemons(control_plane, machine):
    machine.store(MANIFEST, dump(kubeadm_pod("--secure-port=8443")).encode())
    carry_out(control_plane().install())
    assert settings_of(machine)["gate"]["port"] == 8443
    assert settings_of(machine)["tunnel"]["api-server"] == "127.0.0.1:8443"


@pytest.mark.parametrize(("port", "capabilities"), [(443, b"CAP_NET_BIND_SERVICE"), (8443, b"")])
def test_the_gates_unit_may_bind_a_low_port_only_if_it_has_one(
    control_plane, machine, port, capabilities
):
    machine.store(MANIFEST, dump(kubeadm_pod(f"--secure-port={port}")).encode())
    carry_out(control_plane(parts=["gate", "tunnel", "lockdown"]).install())
    gate, tunnel = (
        machine.read(f"{units.FOLDER}/kubegate-{n}.service") for n in ("gate", "tunnel")
    )
    assert b"\nCapabilityBoundingSet=%s\n" % capabilities in gate
    assert b"\nCapabilityBoundingSet=\n" in tunnel
    assert settings_of(machine)["lockdown"]["gate-port"] == port


def test_lockdown_opens_the_endpoint_and_no_other_address_of_the_host(control_plane, machine):
    reachability = found(assigned=[OWN, OWN6], endpoint=[VIP])
    asked = {"parts": ["gate", "lockdown"], "load_balancers": ("none",)}
    carry_out(control_plane(**asked, reachability=reachability).install())
    assert settings_of(machine)["gate"]["floating-ip"] == [VIP, OWN6]
    assert settings_of(machine)["lockdown"]["floating-ip"] == [VIP]


def test_a_masked_unit_is_not_written_through(control_plane, machine):
    (unit := machine.path(f"{units.FOLDER}/kubegate-gate.service")).parent.mkdir(parents=True)
    unit.symlink_to("/dev/null")
    with pytest.raises(SettingError, match="systemctl unmask"):
        list(control_plane().install())


def test_the_timer_deletes_the_identity_of_a_node_that_was_reset(
    control_plane, machine, monkeypatch
):
    carry_out(control_plane().install())
    monkeypatch.setattr(commands, "Machine", lambda: machine)
    for file in (MANIFEST, certificates.CA_CERT, certificates.CA_KEY):
        machine.discard(file)
    assert main(["setup", "renew", "--config=/dev/null"]) == 0
    assert not machine.exists(identity.KUBECONFIG)


def test_the_cluster_keeps_what_another_control_plane_uses(control_plane, api):
    carry_out(control_plane().install())
    api.other_pods = [kubeadm_pod("--bind-address=127.0.0.1", address="192.0.2.12")]

    carry_out(control_plane().undo())

    assert api.api_server_settings == {
        "extraArgs": [{"name": "bind-address", "value": "127.0.0.1"}],
        "certSANs": ["127.0.0.1"],
    }
    assert len(api.objects) == 1 + len(identity.rbac())


def test_undoing_one_part_leaves_the_other_working(control_plane, machine, api):
    carry_out(control_plane().install())
    carry_out(control_plane(parts=["gate"]).undo())
    assert pod_of(machine).uses() == {"tunnel"}
    assert carry_out(control_plane(parts=["tunnel", "agent"]).install()) == []


@pytest.mark.parametrize(
    ("installed", "complete"),
    [
        (["gate"], True),
        (["tunnel", "agent"], True),
        (["gate", "tunnel", "agent", "proxy", "lockdown"], True),
        (["agent"], False),
    ],
)
def test_a_plain_run_keeps_to_the_parts_of_a_node_that_is_set_up(
    control_plane, machine, authority, monkeypatch, capsys, installed, complete
):
    carry_out(control_plane(parts=installed, executable=sys.executable).install())
    monkeypatch.setattr(commands, "Machine", lambda: machine)
    admin = authority.kubeconfig("admin", authority.admin(), "https://192.0.2.2")
    flags = [f"--executable={sys.executable}", f"--admin-kubeconfig={admin}", "--config=/dev/null"]

    assert main(["setup", "control-plane", "--load-balancer=192.0.2.2", *flags]) == 0
    assert (capsys.readouterr().out == "Nothing to change.\n") == complete


def test_undo_starts_while_the_api_server_is_down(control_plane, machine, api):
    carry_out(control_plane().install())
    api.down = True
    plan = list(control_plane().undo())
    api.down = False
    carry_out(plan)
    assert pod_of(machine).uses() == set()
    assert [*api.objects] == [KUBEADM_CONFIG]


def test_an_api_server_that_does_not_return_gets_its_manifest_and_port_back(
    control_plane, machine, api
):
    before, api.stuck = machine.read(MANIFEST), True
    with pytest.raises(StepError, match="previous manifest"):
        carry_out(control_plane(timeout=0.01).install())
    assert machine.read(MANIFEST) == before
    assert machine.commands[-1] == "systemctl disable --now kubegate-gate.service"
    assert api.api_server_settings == {}


def test_a_new_mode_reloads_the_gate_alone_even_after_an_interruption(control_plane, machine):
    carry_out(control_plane().install())
    enforcing = {"load_balancers": (), "proxy_protocol": "required", "mode": "enforce"}
    machine.failing.add("systemctl reload kubegate-gate.service")
    with pytest.raises(StepError):
        carry_out(control_plane(**enforcing).install())
    machine.failing.clear()

    assert carry_out(control_plane(**enforcing).install()) == ["reload kubegate-gate.service"]
    assert carry_out(control_plane().install()) == []
    assert settings_of(machine)["gate"]["mode"] == "enforce"


@pytest.mark.parametrize(
    ("balancer", "mode", "protocol", "complaint"),
    [
        ("192.0.2.0/24", "enforce", "required", "covers --node-ip 192.0.2.11"),
        ("none", None, None, "--proxy-protocol optional needs --load-balancer"),
    ],
)
def test_settings_that_the_gate_would_refuse_at_the_next_boot_are_never_written(
    control_plane, balancer, mode, protocol, complaint
):
    carry_out(control_plane().install())
    asked = control_plane(load_balancers=(balancer,), mode=mode, proxy_protocol=protocol)
    with pytest.raises(SettingError, match=complaint):
        list(asked.install())


def test_rbac_that_has_drifted_is_put_right(control_plane, api):
    carry_out(control_plane().install())
    role = api.objects[f"/apis/rbac.authorization.k8s.io/v1/clusterroles/{identity.GROUP}"]
    role["rules"] = []
    assert carry_out(control_plane().install()) == [f"update ClusterRole {identity.GROUP}"]
    assert role["rules"]


def konnectivity(machine, transport):
    pod = kubeadm_pod("--egress-selector-config-file=/inside/egress.yaml")
    pod["spec"]["containers"][0]["volumeMounts"].append({"name": "k", "mountPath": "/inside"})
    pod["spec"]["volumes"].append({"name": "k", "hostPath": {"path": "/srv/konnectivity"}})
    selection = {"name": "cluster", "connection": {"proxyProtocol": "GRPC", "transport": transport}}
    machine.store("/srv/konnectivity/egress.yaml", dump({"egressSelections": [selection]}).encode())
    machine.store(MANIFEST, dump(pod).encode())


def test_the_tunnel_takes_over_konnectivitys_socket(control_plane, machine, api):
    konnectivity(machine, {"uds": {"udsName": "/inside/server.sock"}})
    before = machine.read(MANIFEST)

    carry_out(control_plane(parts=["tunnel"]).install())

    assert machine.read(MANIFEST) == before
    assert api.api_server_settings == {}
    assert not machine.exists(EGRESS_FILE)
    assert settings_of(machine)["tunnel"]["socket"] == "/srv/konnectivity/server.sock"
    unit = machine.read("/etc/systemd/system/kubegate-tunnel.service")
    assert b"ReadWritePaths=-/srv/konnectivity\n" in unit


@pytest.mark.parametrize(
    ("prepare", "asked", "complaint"),
    [
        (lambda m: None, {"load_balancers": ()}, "pass --load-balancer"),
        (lambda m: None, {"mode": "enforce"}, "use --proxy-protocol required"),
        (lambda m: None, {"proxy_protocol": "required"}, "sends no PROXY header yet"),
        (lambda m: m.store(settings.FILE, b"mode: strict"), {}, "'strict' is not"),
        (lambda m: None, {"parts": ["lockdown"]}, "identity of the gate or the tunnel"),
        (lambda m: None, {"executable": "/opt/a b/kubegate"}, "cannot stand in a systemd unit"),
        (lambda m: m.discard(certificates.CA_KEY), {}, "have your CA issue"),
        (lambda m: m.store(certificates.CA_KEY, b"junk"), {}, "not an unencrypted PEM key"),
        (lambda m: m.discard(certificates.SERVING_CERT), {}, "holds no certificate"),
        (lambda m: m.store(MANIFEST, b"spec: ["), {}, "not a kube-apiserver pod"),
        (lambda m: m.store(settings.FILE, b"gate: 3"), {}, "must hold `key: value`"),
        (lambda m: konnectivity(m, {"tcp": {"url": "https://a:1"}}), {}, "to a Unix socket"),
    ],
)
def test_a_problem_is_named_while_planning(control_plane, machine, prepare, asked, complaint):
    prepare(machine)
    with pytest.raises(SettingError, match=complaint):
        list(control_plane(**asked).install())


def test_the_serving_certificate_gains_one_name_and_keeps_the_rest(
    control_plane, machine, authority
):
    def serving():
        certificate = x509.load_pem_x509_certificate(machine.read(certificates.SERVING_CERT))
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName)
        return certificate, list(names.value)

    old, old_names = serving()
    carry_out(control_plane().install())
    new, new_names = serving()

    new.verify_directly_issued_by(x509.load_pem_x509_certificate(authority.cert.read_bytes()))
    assert new_names == [*old_names, x509.IPAddress(ip_address("127.0.0.1"))]
    assert (new.public_key(), new.not_valid_after_utc) == (
        old.public_key(),
        old.not_valid_after_utc,
    )


def test_the_first_version_of_the_undo_record_is_read(machine):
    sample = Path(__file__).parents[1] / "samples/setup-replaced-v1.json"
    machine.store(replaced.FILE, sample.read_bytes())
    assert Replaced.load(machine) == Replaced("192.0.2.11", None, True)
    machine.store(replaced.FILE, b'{"version": 1}')
    with pytest.raises(SettingError, match="is damaged"):
        Replaced.load(machine)
