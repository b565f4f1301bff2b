"""Our reading and writing of kubeconfigs, compared with real kubectl's. It needs no lab cluster."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml

from cli.main import main
from demo.stack import Stack
from kubegate.cluster.api import Api, ApiError
from kubegate.cluster.identity import Credentials
from kubegate.cluster.kubeconfig_files import KubeconfigFiles, load_kubeconfig
from kubegate.runtime.errors import SettingError
from tests.lab import tools
from tests.proxies import SocksProxy, WebProxy

FILES = {
    "staging": """
        clusters:
        - {name: staging, cluster: {server: "https://staging", certificate-authority: ca.crt}}
        - {name: shared, cluster: {server: "https://first"}}
        users: [{name: me, user: {client-certificate: ../me.crt, client-key: keys/me.key}}]
        contexts: [{name: staging, context: {cluster: staging, user: me}}]
    """,
    "sub/prod": """
        current-context: prod
        clusters:
        - {name: prod, cluster: {server: "https://prod", certificate-authority: ../ca.crt}}
        - {name: shared, cluster: {server: "https://second", tls-server-name: second}}
        users:
        - {name: me, user: {tokenFile: token}}
        - name: robot
          user:
            exec:
              apiVersion: client.authentication.k8s.io/v1
              command: ./login
              interactiveMode: Never
              provideClusterInfo: yes
              args: ["012345678901", "y", "1e3", "0o17", "1_000", "on", "1:2", "2026-01-01"]
        contexts:
        - {name: prod, context: {cluster: prod, user: me}}
        - {name: shared, context: {cluster: shared, user: robot}}
    """,
    "current": "current-context: shared",
    "empty": "",
}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KUBEGATE_CONFIG", os.devnull)
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.chdir(lay_out(tmp_path / "files"))


def lay_out(folder):
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (folder / "link").symlink_to("sub/prod")
    (folder / "dangling").symlink_to("sub/target")
    (folder / "sub/again").symlink_to(".")
    return folder


def kubectl(*arguments, check=True):
    words = [tools.KUBERNETES / "kubectl", *arguments]
    result = subprocess.run(words, capture_output=True, text=True, timeout=120)
    assert not (check and result.returncode), result.stderr
    return result


def view(*flags):
    return json.loads(kubectl("config", "view", "--raw", "-ojson", *flags).stdout)


LISTS = [
    "staging:sub/prod",
    "sub/prod:staging",
    "missing::empty:staging:staging:sub/prod:",
    "current:staging:sub/prod",
    "staging:sub/prod:current",
    "link:staging",
    "sub/again/prod",
]


@pytest.mark.parametrize("listed", LISTS)
def test_the_same_entries_win(listed, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", listed)
    theirs, ours = view("--minify"), load_kubeconfig(None)
    assert ours.context_name == theirs["current-context"]
    for body, kind in ((ours.cluster, "cluster"), (ours.user, "user")):
        assert body.keys() == theirs[f"{kind}s"][0][kind].keys()
    assert ours.server == theirs["clusters"][0]["cluster"]["server"]


@pytest.mark.parametrize("listed", [listed for listed in LISTS if not listed.startswith("current")])
def test_relative_names_lead_to_the_same_files(listed, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", listed)
    ours = load_kubeconfig(None)
    for name in filter(None, (ours.ca, ours.certificate, ours.key, ours.token)):
        assert f"open {name}: no such file" in kubectl("get", "--raw=/", check=False).stderr
        name.parent.mkdir(exist_ok=True)
        name.touch()


def test_kubectl_reads_what_we_write_as_it_read_the_original(monkeypatch, tmp_path):
    monkeypatch.setenv("KUBECONFIG", "sub/prod:staging")
    KubeconfigFiles.find().save_as(copy := tmp_path / "elsewhere")
    expected = view("--minify", "--context=shared")
    expected["users"][0]["user"]["exec"]["command"] = os.path.abspath("sub/login")
    assert view("--minify", "--context=shared", f"--kubeconfig={copy}") == expected


def summary(folder):
    """For each name in the folder: whether it is a link, and what a kubeconfig there says."""
    found = {}
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        document = yaml.safe_load(path.read_text()) or {}
        servers = {
            each["name"]: each["cluster"]["server"] for each in document.get("clusters") or []
        }
        current = document.get("current-context") or None
        found[str(path.relative_to(folder))] = path.is_symlink(), servers, current
    return found


@pytest.mark.parametrize(
    "listed",
    [
        "staging:sub/prod",
        "missing:empty:link:staging",
        "missing:new/folder/config",
        "dangling",
        "",
    ],
)
def test_a_change_goes_to_the_same_file(listed, monkeypatch, tmp_path):
    monkeypatch.setenv("KUBECONFIG", listed)
    monkeypatch.setattr("kubegate.cluster.kubeconfig_files.ADMIN_KUBECONFIG", Path("absent"))

    def move_to(name):
        monkeypatch.chdir(folder := lay_out(tmp_path / name))
        monkeypatch.setenv("HOME", str(folder))
        return folder

    theirs = move_to("theirs")
    for name in ("shared", "prod", "new"):
        kubectl("config", "set-cluster", name, "--server=https://changed")
    kubectl("config", "set", "current-context", "staging")

    ours, files = move_to("ours"), KubeconfigFiles.find()
    for name in ("shared", "prod", "new"):
        files.put(
            "cluster", name, (files.entry("cluster", name) or {}) | {"server": "https://changed"}
        )
    files.use_context("staging")
    files.save()
    assert summary(ours) == summary(theirs)


def test_each_respects_the_others_lock(monkeypatch):
    monkeypatch.setenv("KUBECONFIG", "staging")
    monkeypatch.setattr("kubegate.cluster.kubeconfig_writer.LOCK_SECONDS", 0.1)
    Path("staging.lock").touch()
    assert "staging.lock" in kubectl("config", "use-context", "staging", check=False).stderr
    files = KubeconfigFiles.find()
    files.use_context("staging")
    with pytest.raises(SettingError, match=r"staging\.lock exists"):
        files.save()


@pytest.fixture(scope="module")
def stack():
    with Stack(control_planes=1, workers=0, parts=[]) as stack:
        yield stack


def use(stack, monkeypatch, cluster=(), user=None):
    document = json.loads(stack.kubeconfig.read_text())
    document["clusters"][0]["cluster"].update(cluster)
    if user is not None:
        document["users"][0]["user"] = user
    Path("config").write_text(json.dumps(document))
    monkeypatch.setenv("KUBECONFIG", "config")


def both_get_version():
    """Whether kubectl gets an answer, and whether we do."""
    theirs = kubectl("get", "--raw=/version", "--request-timeout=60s", check=False).returncode == 0
    try:
        return theirs, "major" in Api(Credentials.of(load_kubeconfig(None))).get("/version")
    except (ApiError, SettingError):
        return theirs, False


@pytest.mark.parametrize(
    ("login", "written", "works"),
    [
        (None, "", True),
        (("me", "p@:ss"), "me:p%40:ss@", True),
        (("me", "right"), "me:wrong@", False),
    ],
)
def test_a_socks_proxy_is_asked_for_the_same(stack, monkeypatch, login, written, works):
    with SocksProxy({"lb.invalid:6443": stack.control_planes[0].api.address}, login) as proxy:
        url = f"socks5://{written}{proxy.address}"
        cluster = {"server": "https://lb.invalid:6443", "tls-server-name": "kubernetes"}
        use(stack, monkeypatch, cluster | {"proxy-url": url})
        assert both_get_version() == (works, works)
        assert set(proxy.asked) == ({"lb.invalid:6443"} if works else set())
        assert (main(["ticket", "list"]) == 0) == works


@pytest.mark.parametrize(
    "no_proxy", ["", "other.example, ,10.0.0.0/8", "lb.invalid:443", "b.invalid", ".lb.invalid"]
)
def test_https_proxy_is_used_alike(stack, monkeypatch, no_proxy):
    with WebProxy({"lb.invalid:6443": stack.control_planes[0].api.address}) as proxy:
        cluster = {"server": "https://lb.invalid:6443", "tls-server-name": "kubernetes"}
        use(stack, monkeypatch, cluster)
        monkeypatch.setenv("HTTPS_PROXY", str(proxy.address))
        monkeypatch.setenv("NO_PROXY", no_proxy)
        assert both_get_version() == (True, True)
        use(stack, monkeypatch)  # A server on loopback is never reached through it.
        assert both_get_version() == (True, True)
        assert proxy.asked == ["lb.invalid:6443"] * 2


def test_a_plugin_is_told_the_same_and_loses_to_a_token_alike(stack, monkeypatch):
    Path("plugin").write_text(
        '#!/bin/sh\necho "$KUBERNETES_EXEC_INFO" >>told\n'
        'echo \'{"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential",'
        '"status": {"token": "secret"}}\'\n'
    )
    Path("plugin").chmod(0o755)
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": "./plugin"}
    plugin |= {"interactiveMode": "Never", "provideClusterInfo": True}
    extension = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "a"}}
    cluster = {"tls-server-name": "kubernetes", "extensions": [extension]}

    use(stack, monkeypatch, cluster, {"exec": plugin, "token": "static"})
    assert both_get_version() == (True, True)
    assert not Path("told").exists()

    use(stack, monkeypatch, cluster, {"exec": plugin})
    assert both_get_version() == (True, True)
    theirs, ours = map(json.loads, Path("told").read_text().split("\n\n"))
    assert ours == theirs


def test_the_same_user_is_impersonated(stack, monkeypatch):
    user = {"token": "t", "as": "ann", "as-uid": "7", "as-groups": ["a", "b"]}
    use(stack, monkeypatch, user=user | {"as-user-extra": {"acme.com/project": ["x", "y"]}})
    api, seen = stack.control_planes[0].api, []

    def record(request, respond=api._respond):
        named = [(name.lower(), value) for name, value in request.headers.items()]
        seen.append(sorted(pair for pair in named if pair[0].startswith("impersonate-")))
        respond(request)

    monkeypatch.setattr(api, "_respond", record)
    assert both_get_version() == (True, True)
    assert seen[0] == seen[1]
    assert len(seen[0]) == 6
