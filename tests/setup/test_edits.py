"""Editing files that belong to others: the config file and kubeadm's ClusterConfiguration."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cli.setup.api_server import EGRESS_FILE, ClusterConfiguration, Pod, dump
from cli.setup.settings import Config
from kubegate.runtime.errors import SettingError
from tests.setup.conftest import kubeadm_pod

COMMENTED = """\
# Fleet defaults
log-format: json
gate:
    mode: audit  # until the audit list is empty
    load_balancer:
    - 192.0.2.2
    - 192.0.2.3
    # The office
    inside: [198.51.100.0/24]

proxy:
"""


def test_comments_and_layout_stay():
    config = Config(COMMENTED.encode())
    config.update("gate", {"mode": "enforce", "load-balancer": ["none"], "proxy-protocol": "off"})
    config.update("proxy", {"balancer": "api.example:6443"})
    config.update("tunnel", {"node-ip": "2001:db8::1"})
    assert config.text == (
        "# Fleet defaults\n"
        "log-format: json\n"
        "gate:\n"
        "    mode: enforce  # until the audit list is empty\n"
        "    load_balancer: [none]\n"
        "    # The office\n"
        "    inside: [198.51.100.0/24]\n"
        "    proxy-protocol: 'off'\n"
        "\n"
        "proxy:\n"
        "  balancer: api.example:6443\n"
        "tunnel:\n"
        "  node-ip: '2001:db8::1'\n"
    )


@pytest.mark.parametrize(
    "content",
    [
        b'{\n\t"gate": {"workers": 2}\n}',
        b"gate: {workers: 2}",
        b"\xef\xbb\xbfgate:\r\n  workers: 2\r\n",
        b"workers: 2\ngate: null\n",
        b"---\nworkers: 2\n...\n",
        b"tunnel: &both\n  workers: 2\ngate: *both\n",
    ],
)
def test_any_form_of_the_file_keeps_its_meaning(content):
    config = Config(content)
    tunnel = config.effective("tunnel")
    config.update("gate", {"mode": "audit"})
    assert config.effective("gate") == {"workers": 2, "mode": "audit"}
    assert config.effective("tunnel") == tunnel


@given(st.integers(0, len(COMMENTED)), st.integers(0, 12), st.text(" \n:-#[]{}&*'|a", max_size=4))
def test_a_mangled_config_is_edited_correctly_or_refused(at, length, insert):
    config = Config((COMMENTED[:at] + insert + COMMENTED[at + length :]).encode())
    with suppress(SettingError):
        expected = config.effective("gate") | {"mode": "enforce"}
        config.update("gate", {"mode": "enforce"})
        assert config.effective("gate") == expected


@given(st.integers(0, 700), st.integers(0, 30), st.text(" \n:-[]{}a1", max_size=3))
def test_a_mangled_manifest_is_edited_or_refused(at, length, insert):
    text = dump(kubeadm_pod("--secure-port=6443"))
    with suppress(SettingError):
        pod = Pod.parse((text[:at] + insert + text[at + length :]).encode())
        pod.attach(["gate", "tunnel"])
        assert pod.uses() == {"gate", "tunnel"}


@pytest.mark.parametrize(
    ("version", "args"),
    [("v1beta3", {"audit-log-path": "-"}), ("v1beta4", [{"name": "audit-log-path", "value": "-"}])],
)
def test_kubeadms_configuration_is_merged_in_its_own_version(version, args):
    volume = {"name": "audit", "hostPath": "/audit", "mountPath": "/audit"}
    server = {"extraArgs": args, "extraVolumes": [volume]}
    original = {"apiVersion": f"kubeadm.k8s.io/{version}", "apiServer": server}
    configuration = ClusterConfiguration(original)

    configuration.attach(["gate", "tunnel"])

    merged = configuration.document["apiServer"]
    assert type(merged["extraArgs"]) is type(args)
    assert configuration.flag("audit-log-path") == "-"
    assert configuration.flag("egress-selector-config-file") == EGRESS_FILE
    assert len(merged["extraVolumes"]) == 3
    configuration.detach(["gate", "tunnel"], None)
    assert configuration.document == original
