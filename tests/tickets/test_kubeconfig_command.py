"""Where `ticket kubeconfig` writes, and what the ticket commands read, given several files."""

import os
import subprocess
import time
from pathlib import Path

import pytest
import yaml

from demo.daemon import KUBEGATE
from gateway.tickets.keys import SigningKey
from gateway.tickets.ticket import issue
from kubegate.cluster.kubeconfig_files import KubeconfigFiles
from kubegate.cluster.web_proxy import proxy_from_environment
from kubegate.runtime.errors import SettingError
from kubegate.wire.address import HostPort

PROD = """\
# Ask Ann before you change this.
current-context: prod
clusters:
- name: prod
  cluster:
    server: https://lb.example:6443  # The balancer.
    certificate-authority: pki/ca.crt
contexts:
- {name: prod, context: {cluster: prod, user: me}}
"""
STAGING = """\
clusters: [{name: staging, cluster: {server: "https://127.0.0.1:1"}}]
users: [{name: me, user: {tokenFile: token}}]
contexts: [{name: staging, context: {cluster: staging, user: me}}]
"""
PUT = ("ticket", "kubeconfig", "--ticket-file=ticket")
REMOVE = ("ticket", "kubeconfig", "--remove")


@pytest.fixture(autouse=True)
def _files(kubegate, monkeypatch):
    Path("ticket").write_text(issue(SigningKey.generate(), "ann", "kubernetes", 3600, time.time()))
    Path("real").mkdir()
    Path("real/prod").write_text(PROD)
    Path("real/prod").chmod(0o644)
    Path("prod").symlink_to("real/prod")
    Path("staging").write_text(STAGING)
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(["missing", "staging", "prod"]))


def mode(name):
    return Path(name).stat().st_mode & 0o777


def test_a_command_changes_the_cluster_that_kubectl_would_use(kubegate, stack, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", f"staging:{stack.kubeconfig}")
    kubegate("ticket", "revoke", "--id=0123456789abcdef")
    assert "0123456789abcdef" in kubegate("ticket", "list", "--kubeconfig", stack.kubeconfig).out


def test_in_place_changes_two_lines_of_one_file_and_remove_undoes_it(kubegate):
    before = sorted(Path().rglob("*"))
    assert kubegate(*PUT, "--in-place").out == "Changed prod.\n"
    added = set(Path("prod").read_text().splitlines()) - set(PROD.splitlines())
    assert sorted(line.split(":")[0].strip() for line in added) == ["proxy-url", "tls-server-name"]
    assert (Path("prod").is_symlink(), mode("prod")) == (True, 0o600)
    assert "Subject:    ann" in kubegate("ticket", "inspect").out

    kubegate(*REMOVE, "--in-place")
    assert (Path("prod").read_text(), Path("staging").read_text()) == (PROD, STAGING)
    assert sorted(Path().rglob("*")) == before
    assert "holds no ticket" in kubegate(*REMOVE, "--in-place").err


def test_remove_brings_back_the_users_own_server_name(kubegate):
    Path("prod").write_text(PROD.replace("    cert", "    tls-server-name: api.example\n    cert"))
    before = yaml.safe_load(Path("prod").read_text())
    for arguments in (PUT, PUT, REMOVE):
        kubegate(*arguments, "--in-place")
    assert yaml.safe_load(Path("prod").read_text()) == before


def test_a_cluster_that_shares_its_entry_by_an_anchor_gets_no_ticket(kubegate):
    twins = "clusters: [{name: prod, cluster: &a {server: lb}}, {name: twin, cluster: *a}]\n"
    Path("prod").write_text(twins + PROD[PROD.index("contexts") :] + "current-context: prod")
    kubegate(*PUT, "--in-place")
    prod, twin = yaml.safe_load(Path("prod").read_text())["clusters"]
    assert ("proxy-url" in prod["cluster"], twin["cluster"]) == (True, {"server": "lb"})


def test_output_is_private_and_works_from_another_folder(kubegate, tmp_path):
    Path("real/out").write_text(STAGING)
    Path("real/out").chmod(0o644)
    kubegate(*PUT, "--output=real/out")
    config = KubeconfigFiles.find(Path("real/out")).select()
    assert (config.ca, config.token) == (tmp_path / "pki/ca.crt", tmp_path / "token")
    assert (mode("real/out"), Path("prod").read_text()) == (0o600, PROD)


def test_a_redirect_to_a_file_that_others_can_read_is_pointed_out():
    for permissions, warned in ((0o644, True), (0o600, False)):
        with Path("out").open("w") as out:
            os.fchmod(out.fileno(), permissions)
            result = subprocess.run([*KUBEGATE, *PUT], stdout=out, stderr=-1, timeout=60)
        assert (result.returncode, b"--output" in result.stderr) == (0, warned)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can write another user's file")
def test_under_sudo_the_file_keeps_its_owner(kubegate):
    os.chown("prod", 1234, 5678)
    kubegate(*PUT, "--in-place")
    assert (Path("prod").stat().st_uid, Path("prod").stat().st_gid) == (1234, 5678)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((*PUT, "--output=out", "--in-place"), "not both"),
        ((*PUT, "--remove"), "not both"),
        (PUT[:2], "--ticket-file"),
        ((*PUT, "--output=staging"), "is one of the files of KUBECONFIG"),
        ((*PUT, "--output=pipe"), "not a regular file"),
        ((*PUT, "--output=ticket"), "is no kubeconfig"),
        ((*PUT, "--output=ticket/out"), "cannot write ticket/out"),
        ((*PUT, "--in-place"), "read-only"),
        ((*PUT, "--kubeconfig=missing"), "missing does not exist"),
    ],
)
def test_a_slip_is_named_and_changes_nothing(kubegate, arguments, cause):
    os.mkfifo("pipe")
    Path("prod").chmod(0o444)
    before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
    assert cause in kubegate(*arguments, code=2).err
    assert {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")} == before


@pytest.mark.parametrize(
    "theirs",
    [
        STAGING.replace("staging", "other"),
        STAGING.replace("name: me", "name: other"),
        PROD.replace("lb.example", "other").replace("pki/", "/other/"),
    ],
)
def test_output_replaces_its_own_earlier_copy_but_no_other_kubeconfig(kubegate, theirs):
    for _ in range(2):
        kubegate(*PUT, "--output=out")
    Path("out").write_text(theirs)
    assert "would be lost" in kubegate(*PUT, "--output=out", code=2).err
    assert Path("out").read_text() == theirs


def test_kubeadms_own_kubeconfig_gets_no_ticket_but_can_lose_one(kubegate, monkeypatch):
    kubegate(*PUT, "--in-place")
    held = Path("prod").read_text()
    monkeypatch.setattr("cli.ticket.kubeconfig.ADMIN_KUBECONFIG", Path("real/prod"))
    for flags in (["--in-place"], ["--plugin", "--in-place"], ["--output=prod"]):
        assert "cluster-info" in kubegate(*PUT, *flags, code=2).err
    assert Path("prod").read_text() == held
    kubegate(*PUT, "--output=out")
    kubegate(*REMOVE, "--in-place")
    assert Path("prod").read_text() == PROD


def test_a_damaged_file_of_the_list_is_named(kubegate):
    Path("staging").write_text("clusters: {")
    assert "staging is not valid YAML" in kubegate(*PUT, code=2).err


def test_another_programs_change_is_not_overwritten():
    files = KubeconfigFiles.find()
    files.put("cluster", "prod", {"server": "https://ours"})
    Path("prod").write_text(theirs := PROD.replace("lb.example", "theirs"))
    with pytest.raises(SettingError, match="has just changed prod"):
        files.save()
    assert Path("prod").read_text() == theirs


@pytest.mark.parametrize(
    ("no_proxy", "server"),
    [
        ("*", "lb.example:6443"),
        ("EXAMPLE", "lb.example:6443"),
        ("other, .example", "lb.example:6443"),
        ("*.example:6443", "lb.example:6443"),
        ("192.0.2.0/24", "192.0.2.1:6443"),
        ("192.0.2.1", "192.0.2.1:6443"),
        ("2001:db8::1", "[2001:db8::1]:6443"),
        ("[2001:db8::1]:6443", "[2001:db8::1]:6443"),
    ],
)
def test_no_proxy_takes_the_forms_that_go_takes(monkeypatch, no_proxy, server):
    monkeypatch.setenv("HTTPS_PROXY", "proxy:3128")
    monkeypatch.setenv("NO_PROXY", "unrelated")
    assert proxy_from_environment(HostPort.parse(server)) == "http://proxy:3128"
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert proxy_from_environment(HostPort.parse(server)) is None
