"""Credentials follow their files, and only a control plane passes for one."""

import json
import sys
from datetime import timedelta

import pytest

from demo.api_server import ApiServer
from demo.authority import Authority, Identity
from kubegate.cluster.connect import NoCredentialsError, connect_control_plane
from kubegate.cluster.identity import Credentials, node_name, relay_name
from kubegate.runtime.errors import SettingError
from kubegate.wire.address import HostPort
from tests.support import descriptors, eventually


def with_user(path, **user):
    config = json.loads(path.read_text())
    config["users"][0]["user"] = user
    path.write_text(json.dumps(config))
    return path


@pytest.mark.parametrize(
    ("name", "groups", "node", "relay"),
    [
        ("system:node:w1", ["system:nodes"], "w1", None),
        ("system:node:w1", [], None, None),
        ("system:node:", ["system:nodes"], None, None),
        ("w1", ["system:nodes"], None, None),
        ("edge", ["kubegate:relays"], None, "edge"),
        ("system:node:w1", ["system:nodes", "kubegate:relays"], None, "system:node:w1"),
    ],
)
def test_who_a_certificate_belongs_to(authority, name, groups, node, relay):
    certificate = authority.issue("peer", name, groups=groups).certificate
    assert (node_name(certificate), relay_name(certificate)) == (node, relay)


def test_follows_the_kubelet_from_no_files_through_a_symlink_swap(authority):
    current = authority.dir / "kubelet-client-current.pem"
    credentials = Credentials(authority.dir / "kubelet.kubeconfig")
    assert credentials.bundle() is None
    assert "kubelet.kubeconfig does not exist" in credentials.problem

    authority.kubeconfig("kubelet", Identity(current, current), "https://lb:6443")
    assert credentials.bundle().authorities
    assert credentials.certificate() is None
    assert "kubelet-client-current.pem does not exist" in credentials.problem

    for generation in range(2):
        stored = authority.node("w1").combined(authority.dir / f"kubelet-client-{generation}.pem")
        (link := authority.dir / "link").symlink_to(stored.cert.name)
        link.replace(current)
        assert credentials.certificate() == stored.certificate
        assert credentials.problem is None
    assert credentials.bundle() is credentials.bundle()


def test_a_broken_pair_or_kubeconfig_keeps_the_last_good_one(authority):
    serving, other = authority.api_server("cp1"), authority.api_server("cp2")
    path = authority.kubeconfig("gate", authority.admin(), "https://lb")
    credentials = Credentials(path, serving.cert, serving.key)
    good = credentials.certificate()

    for broken, cause in (
        (other.cert.read_bytes()[:200], "not valid PEM"),
        (other.cert.read_bytes(), "does not belong"),
    ):
        serving.cert.write_bytes(broken)
        assert credentials.certificate() == good
        assert cause in credentials.problem

    serving.key.write_bytes(other.key.read_bytes())
    path.write_text("clusters: [")
    assert credentials.certificate() == other.certificate
    assert credentials.bundle().authorities
    assert "not valid YAML" in credentials.problem


def test_a_new_ca_bundle_is_picked_up(authority, tmp_path):
    bundle = tmp_path / "bundle.crt"
    bundle.write_bytes(authority.cert.read_bytes())
    credentials = Credentials(None, ca_file=bundle)
    assert len(credentials.bundle().authorities) == 1
    both = authority.cert.read_text() + Authority(tmp_path / "next").cert.read_text()
    bundle.write_bytes(both.replace("\n", "\r\n").encode("utf-16"))
    assert len(credentials.bundle().authorities) == 2


def test_an_expired_certificate_is_reported_but_not_shown(authority):
    expired = authority.node("w1", lifetime=timedelta(days=-1))
    credentials = Credentials(authority.kubeconfig("kubelet", expired, "https://lb"))
    assert credentials.client_bundle().certificate is None
    shown = {found.name: found.subject for found in credentials.certificates("client")}
    assert shown == {"client": "system:node:w1", "ca": "kubernetes"}


def test_a_token_file_is_read_again(kubeconfig):
    credentials = Credentials(with_user(kubeconfig, tokenFile="token"))
    for token in ("first", "the-second"):
        kubeconfig.with_name("token").write_text(f"{token}\r\n")
        assert credentials.token() == token
    kubeconfig.with_name("token").write_text("a\nX-Header: b")
    assert credentials.token() == "the-second"
    assert "not one word" in credentials.problem


def test_a_command_runs_the_exec_plugin_and_a_daemon_does_not(kubeconfig):
    script = "import json, os; print(json.dumps({'status': {'token': os.environ['WHO']}}))"
    env = [{"name": "WHO", "value": "operator"}]
    with_user(kubeconfig, exec={"command": sys.executable, "args": ["-c", script], "env": env})
    assert Credentials.for_command(kubeconfig).token() == "operator"
    assert Credentials(kubeconfig).token() is None

    with_user(kubeconfig, exec={"command": sys.executable, "args": ["-c", "exit(3)"]})
    with pytest.raises(SettingError, match="exec plugin exited with code 3"):
        Credentials.for_command(kubeconfig)


def test_nothing_is_dialled_without_a_ca(api_server, tmp_path):
    with pytest.raises(NoCredentialsError, match="does not exist"):
        connect_control_plane(api_server.address, Credentials(tmp_path / "absent"))
    assert api_server.accepted == 0


IMPOSTORS = {
    "a node's, not a control plane's": lambda ca: ca.kubelet("w1", "kubernetes"),
    "not valid for the name kubernetes": lambda ca: ca.issue("web", "kubernetes", serves=["web"]),
    "not signed by a trusted CA": lambda ca: Authority(ca.dir / "other").api_server("cp1"),
    "has expired": lambda ca: ca.api_server("old", lifetime=timedelta(days=-1)),
}


@pytest.mark.parametrize("cause", IMPOSTORS)
def test_only_a_control_plane_is_accepted(authority, store, cause):
    credentials = Credentials(authority.kubeconfig("w2", authority.node("w2"), "https://lb"))
    identity = IMPOSTORS[cause](authority)
    with ApiServer(HostPort("127.0.0.1", 0), authority, identity, store) as server:
        before = descriptors()
        with pytest.raises(OSError, match=cause):
            connect_control_plane(server.address, credentials, timeout=30)
        eventually(lambda: descriptors() <= before, "the sockets to close")
