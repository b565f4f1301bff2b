"""The .deb under real dpkg and systemd, on a kubeadm cluster that was set up from pipx.

The tests are the chapters of one story, so they run in order on one cluster.
"""

import json
import ssl
import sys
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPSConnection

import pytest

from cli.setup.api_server import MANIFEST
from kubegate import __version__
from tests.cluster.rollout import asking
from tests.lab import packages, wait_for
from tests.lab.balancer import PORT
from tests.lab.control_plane import PKI, POD_CIDR
from tests.lab.kubeadm import KubeadmCluster
from tests.lab.manual import Manual
from tests.lab.node import KUBELET_CONF
from tests.packaging.builds import NEXT_VERSION, built
from tests.packaging.test_install import run
from tests.support import REPOSITORY

pytestmark = pytest.mark.timeout(900)

RELEASED_COMMIT, RELEASED_VERSION = "7d25795", "0.1.0"
PIPX = "pipx==1.18.4"
DAEMONS = {"cp1": ["gate", "tunnel", "agent"], "w1": ["agent", "proxy", "repoint", "lockdown"]}
CONFIG = "/etc/kubegate/config.yaml"


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """The release, its libraries and pipx, since a lab host reaches no package index."""
    source, wheels = tmp_path_factory.mktemp("released"), tmp_path_factory.mktemp("wheels")
    run("git", "archive", f"--output={source}/source.tar", RELEASED_COMMIT, cwd=REPOSITORY)
    run("tar", "xf", "source.tar", cwd=source)
    wanted = ("--constraint=requirements.txt", ".", PIPX, "pip")
    run(sys.executable, "-m", "pip", "wheel", f"--wheel-dir={wheels}", *wanted, cwd=source)
    return wheels


@pytest.fixture(scope="module")
def cluster(wheels):
    with KubeadmCluster(control_planes=1, workers=1) as cluster:
        for name in DAEMONS:
            packages.make_installable(cluster.host(name))
        brisk = {"name": "shutdown-watch-termination-grace-period", "value": "1s"}
        cluster.init({"kind": "ClusterConfiguration", "apiServer": {"extraArgs": [brisk]}})
        cluster.join("w1")
        cluster.run_pod("web", "w1")
        for name in DAEMONS:
            sh(cluster, name, pipx_install(wheels))
        yield cluster


def pipx_install(wheels):
    return f"""
        export PIP_NO_INDEX=1 PIP_FIND_LINKS={wheels}
        export PIPX_HOME=/opt/pipx PIPX_BIN_DIR=/usr/local/bin
        {sys.executable} -m venv --without-pip /opt/pipx-itself
        {sys.executable} -m pip --python /opt/pipx-itself/bin/python install --no-compile {PIPX}
        ln -sf /opt/pipx-itself/bin/pipx /usr/local/bin/pipx
        pipx install {wheels}/kubegate-*.whl
    """


def sh(cluster, name, script, **options):
    return cluster.shell(name, script, env=packages.without_checkout(), **options)


def show(cluster, name, daemon, what):
    return sh(cluster, name, f"systemctl show --value -p{what} kubegate-{daemon}").stdout.strip()


def main_pids(cluster):
    return {
        (name, daemon): show(cluster, name, daemon, "MainPID")
        for name, daemons in DAEMONS.items()
        for daemon in daemons
    }


def assert_runs(cluster, version):
    """Each daemon with a status says that it is this version, and every path works."""

    def is_ready(name):
        result = sh(cluster, name, "kubegate status --json", check=False)
        versions = {report.get("version") for report in json.loads(result.stdout)}
        return result.returncode == 0 and versions == {version}

    for name in DAEMONS:
        wait_for(f"{version} on {name}", lambda name=name: is_ready(name), 120)
    assert cluster.logs("web", through="cp1") == "hello from web\n"
    cluster.wait_for_heartbeat("w1")


def connect(cluster):
    """From outside, straight to the gate, so that no balancer hides a refusal."""
    gate = cluster.host("cp1")
    context = ssl.create_default_context(cafile=gate.path(f"{PKI}/ca.crt"))
    http = HTTPSConnection(gate.ip, PORT, context=context, timeout=90)
    with cluster.host("client").network():
        http.connect()
    http.auto_open = False
    return closing(http)


def ask(http):
    http.request("GET", "/version")
    response = http.getresponse()
    assert (response.status, b"gitVersion" in response.read()) == (200, True)


@contextmanager
def steady_client(cluster):
    """Makes one connection after another, and fails unless each gets its answer."""

    def ask_anew():
        with connect(cluster) as http:
            ask(http)

    with asking(ask_anew, 0.02) as failures:
        yield
    assert failures == []


def test_the_release_sets_the_cluster_up_from_pipx(cluster):
    cluster.host("cp1").write(CONFIG, "gate:\n  workers: 2\n")
    sh(cluster, "w1", "kubegate setup worker --apply")
    settings = f"--load-balancer {cluster.host('lb').ip} --pod-cidr {POD_CIDR}"
    sh(cluster, "cp1", f"kubegate setup control-plane {settings} --apply")
    sh(cluster, "w1", "kubegate setup worker --part lockdown --apply")
    kubelet_conf = cluster.host("w1").path(KUBELET_CONF)
    wait_for("repointing", lambda: "https://127.0.0.1:7443" in kubelet_conf.read_text(), 120)
    assert_runs(cluster, RELEASED_VERSION)


def test_installing_and_removing_beside_pipx_change_nothing(cluster):
    def state():
        files = "find /etc/kube* /etc/systemd/system -type f -exec md5sum {} +"
        return main_pids(cluster), [sh(cluster, name, files).stdout for name in DAEMONS]

    before = state()
    sh(cluster, "w1", f"dpkg -i {built('deb')}; dpkg -r kubegate")
    for name in DAEMONS:
        said = sh(cluster, name, f"dpkg -i {built('deb')}").stdout
        assert "kubegate-agent.service runs /usr/local/bin/kubegate, and is left alone" in said
    assert state() == before


def test_setup_moves_the_daemons_from_pipx_to_the_package(cluster):
    manual = Manual(cluster, "packages.md")
    manual.variables |= packages.without_checkout()
    manifest = cluster.host("cp1").path(MANIFEST).read_text()
    with steady_client(cluster):
        manual.follow("Upgrading", "From pipx")
        assert_runs(cluster, __version__)
    assert cluster.host("cp1").path(MANIFEST).read_text() == manifest
    for (name, _), pid in main_pids(cluster).items():
        program = cluster.host(name).path(f"/proc/{pid}/cmdline").read_text().split("\0")[0]
        assert program == "/opt/kubegate/libexec/kubegate"
    sh(cluster, "cp1", "systemctl start kubegate-renew")
    for name in DAEMONS:
        assert not cluster.host(name).path("/opt/pipx/venvs/kubegate").exists()
        results = json.loads(sh(cluster, name, "kubegate doctor --json", check=False).stdout)
        problems = {each["text"] for each in results if each["verdict"] == "problem"}
        assert problems <= {"lockdown differs: installed on w1; missing on cp1"}


def test_a_slip_in_the_config_stops_an_upgrade_before_any_daemon(cluster):
    host, before = cluster.host("w1"), main_pids(cluster)
    good = host.path(CONFIG).read_text() if host.path(CONFIG).exists() else ""
    host.write(CONFIG, "proxy:\n  drain-timeout: soon\n")
    try:
        result = sh(cluster, "w1", f"dpkg -i {built('deb')}", check=False)
    finally:
        host.write(CONFIG, good)
    assert result.returncode == 1
    assert "drain-timeout" in result.stderr
    assert main_pids(cluster) == before
    assert "restarted kubegate-worker" in sh(cluster, "w1", "dpkg --configure kubegate").stdout


def test_an_upgrade_reaches_every_daemon_and_the_gate_drops_nobody(cluster):
    package, before = built("deb", NEXT_VERSION), main_pids(cluster)
    with steady_client(cluster), connect(cluster) as held:
        ask(held)
        assert "reloaded kubegate-gate" in sh(cluster, "cp1", f"dpkg -i {package}").stdout
        ask(held)
        sh(cluster, "w1", f"dpkg -i {package}")
        ask(held)
        assert_runs(cluster, NEXT_VERSION)
    for (name, daemon), pid in main_pids(cluster).items():
        assert pid not in ("0", before[name, daemon])
        assert show(cluster, name, daemon, "NRestarts") == "0"
    assert "kubegate" in sh(cluster, "w1", "nft list tables").stdout
    assert sh(cluster, "cp1", "kubegate setup control-plane").stdout == "Nothing to change.\n"


@pytest.mark.parametrize(("name", "role"), [("cp1", "control-plane"), ("w1", "worker")])
def test_removal_is_refused_with_the_cure(cluster, name, role):
    before = main_pids(cluster)
    result = sh(cluster, name, "dpkg --purge kubegate", check=False)
    assert result.returncode == 1
    assert f"kubegate setup {role} --undo --apply" in result.stderr
    assert sh(cluster, name, "dpkg --verify kubegate").stdout == ""
    assert main_pids(cluster) == before


def hurry_repoint(cluster):
    """Have a round fall within any step of setup. Returns the length of the log once it rests."""
    sh(cluster, "w1", f"mkdir -p /etc/kubegate; echo 'repoint: {{interval: 300ms}}' >>{CONFIG}")
    log = partial(cluster.host("w1").read_log, "kubegate-worker")
    sh(cluster, "w1", "systemctl stop kubegate-worker")
    since = len(log())
    sh(cluster, "w1", "systemctl start kubegate-worker")
    wait_for("kubelet on the proxy", lambda: 'state="on the proxy"' in log()[since:], 120)
    return len(log())


def test_after_the_cure_it_is_removed_and_the_cluster_serves(cluster):
    sh(cluster, "w1", "kubegate setup worker --part lockdown --undo --apply")
    sh(cluster, "cp1", "kubegate setup control-plane --undo --apply")
    since = hurry_repoint(cluster)
    sh(cluster, "w1", "kubegate setup worker --undo --apply")
    assert "restarting the kubelet" not in cluster.host("w1").read_log("kubegate-worker")[since:]
    for name in DAEMONS:
        sh(cluster, name, "dpkg --purge kubegate; test ! -e /opt/kubegate; ! type kubegate")
    assert cluster.logs("web", through="cp1") == "hello from web\n"
    cluster.wait_for_heartbeat("w1")
    assert cluster.get("pod", "web")["status"]["containerStatuses"][0]["restartCount"] == 0
