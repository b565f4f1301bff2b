"""Repointing a real kubelet, before API servers whose certificates have only kubeadm's names."""

import json
import os
import socket
import ssl
from contextlib import ExitStack, contextmanager, suppress

import pytest
import yaml

from demo.serving import Server, in_thread
from kubegate.wire.address import HostPort
from tests.cluster.failover import Worker
from tests.lab import deploy, wait_for

KUBECONFIG = "/etc/kubernetes/kubelet.conf"
RESTART_WANTED = "/run/restart-wanted"


@pytest.fixture(scope="module")
def lab():
    shape = {"kubeadm_names": True, "kubelet_server": None}
    heartbeats = {"nodeLeaseDurationSeconds": 4}  # One a second.
    with deploy(["proxy"], control_planes=1, workers=1, kubelet_config=heartbeats, **shape) as lab:
        yield lab


def run_repoint(lab, *flags):
    """Run it, and restart the kubelet when it asks, as systemd would. Returns output, restarts."""
    host, restarts = lab.cluster.host("w1"), 0
    restart = f"touch {RESTART_WANTED}; while [ -e {RESTART_WANTED} ]; do sleep 0.1; done"
    command = ["kubegate", "repoint", *flags, "--interval=1s", f"--restart-command={restart}"]
    host.log("kubegate-repoint").unlink(missing_ok=True)
    process = host.spawn(command, name="kubegate-repoint")
    while True:
        wait_for("repoint", lambda: process.poll() is not None or wanted(host), 150)
        if not wanted(host):
            return host.read_log("kubegate-repoint"), restarts
        host.kill("kubelet")
        lab.cluster.start_kubelets("w1", wait=False)
        host.path(RESTART_WANTED).unlink()
        restarts += 1


def wanted(host):
    return host.path(RESTART_WANTED).exists()


def await_heartbeat(lab):
    before = lab.cluster.lease_renewed("w1")
    wait_for("heartbeat", lambda: lab.cluster.lease_renewed("w1") != before)


def repoint(lab, flag):
    """Run it, and see that the kubelet works afterwards. Returns whether it was restarted."""
    output, restarts = run_repoint(lab, flag)
    assert lab.cluster.host("w1").processes["kubegate-repoint"].returncode == 0, output
    await_heartbeat(lab)
    return restarts > 0


@contextmanager
def web_proxy(lab):
    """An HTTP CONNECT proxy on another host, and the worker's only way to the balancer."""
    cluster, host = lab.cluster, lab.cluster.host("client")

    def carry(source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def serve(caller):
        target = HostPort.parse(caller.recv(4096).split()[1].decode())
        with host.connect(target.host, target.port, timeout=300) as server:
            caller.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            in_thread(carry, server, caller)
            carry(caller, server)

    unreachable = ["unreachable", cluster.host("lb").ip]
    with ExitStack() as stack:
        with host.network():
            stack.enter_context(Server(HostPort(host.ip, 3128), serve))
        cluster.host("w1").run(["ip", "route", "add", *unreachable])
        try:
            yield f"http://user:secret@{host.ip}:3128"
        finally:
            cluster.host("w1").run(["ip", "route", "del", *unreachable])


def with_cluster_settings(text, settings):
    config = yaml.safe_load(text)
    config["clusters"][0]["cluster"] |= settings
    return yaml.safe_dump(config)


@pytest.fixture
def kubeconfig(lab):
    """The worker's kubeconfig, which goes back to what it was with no record beside it."""
    file = lab.cluster.host("w1").path(KUBECONFIG)
    original = file.read_text()
    if (proxy := lab.daemon("proxy", "w1")).process.poll() is not None:
        proxy.start()
    Worker(lab, "w1").await_state("ready")
    yield file
    file.write_text(original)
    file.with_name("kubelet.conf.kubegate").unlink(missing_ok=True)


def test_a_kubelet_follows_the_path_that_works(lab):
    cluster, worker = lab.cluster, Worker(lab, "w1")
    file = cluster.host("w1").path(KUBECONFIG)
    original = file.read_text()
    os.chown(file, 12, 34)
    worker.await_state("ready")
    with (
        cluster.host("w1").connect("127.0.0.1", 7443) as sock,
        pytest.raises(ssl.SSLCertVerificationError, match="IP address mismatch"),
    ):
        cluster.ca.client_context().wrap_socket(sock, server_hostname="127.0.0.1")

    cluster.partition("w1", "lb")
    assert repoint(lab, "--once")
    assert not repoint(lab, "--once")
    expected = yaml.safe_load(original)
    changes = {"server": "https://127.0.0.1:7443", "tls-server-name": "kubernetes"}
    expected["clusters"][0]["cluster"] |= changes
    assert yaml.safe_load(file.read_text()) == expected
    facts = file.stat()
    assert (facts.st_uid, facts.st_gid, facts.st_mode & 0o777) == (12, 34, 0o600)

    cluster.heal()
    worker.proxy.kill()
    assert repoint(lab, "--once")
    assert file.read_text() == original

    worker.proxy.start()
    assert repoint(lab, "--once")
    assert repoint(lab, "--undo")
    assert file.read_text() == original


def test_a_web_proxy_is_left_behind_on_the_way_to_the_proxy_and_restored_after(lab, kubeconfig):
    proxy = lab.daemon("proxy", "w1")
    with web_proxy(lab) as url:
        settings = {"proxy-url": url, "tls-server-name": "lb"}
        original = with_cluster_settings(kubeconfig.read_text(), settings)
        kubeconfig.write_text(original)
        assert repoint(lab, "--once")
        assert "proxy-url" not in kubeconfig.read_text()
        proxy.kill()
        output, restarts = run_repoint(lab, "--once")
        assert (restarts, "back on the original" in output, "secret" in output) == (1, True, False)
        assert yaml.safe_load(kubeconfig.read_text()) == yaml.safe_load(original)


def test_a_kubelet_that_the_first_release_cut_off_is_mended_and_can_be_undone(lab, kubeconfig):
    with web_proxy(lab) as url:
        original = with_cluster_settings(kubeconfig.read_text(), {"proxy-url": url})
        moved = {"server": "https://127.0.0.1:7443", "tls-server-name": "kubernetes"}
        kubeconfig.write_text(with_cluster_settings(original, moved))
        record = {"version": 1, "original": {"server": lab.cluster.lb_url, "server_name": None}}
        record |= {"proxy": moved["server"], "pending": None, "restarts": []}
        kubeconfig.with_name("kubelet.conf.kubegate").write_text(json.dumps(record))
        assert repoint(lab, "--once")
        assert "proxy-url" not in kubeconfig.read_text()
        assert repoint(lab, "--undo")
        assert yaml.safe_load(kubeconfig.read_text()) == yaml.safe_load(original)


def test_a_kubelet_with_https_proxy_moves_to_the_proxy_and_back(lab, kubeconfig, monkeypatch):
    original, proxy = kubeconfig.read_text(), lab.daemon("proxy", "w1")
    with web_proxy(lab) as url:
        monkeypatch.setitem(lab.cluster.host("w1")._env, "HTTPS_PROXY", url)
        assert repoint(lab, "--once")
        proxy.kill()
        assert repoint(lab, "--once")
        assert kubeconfig.read_text() == original


def test_a_kubelet_that_cannot_use_a_path_that_works_for_repoint_is_put_back(lab, kubeconfig):
    cluster, original = lab.cluster, kubeconfig.read_text()
    start_kubelets = cluster.start_kubelets

    def start_unless_moved(*names, **options):
        moved = "127.0.0.1" in kubeconfig.read_text()
        cluster.extra_args = {"kubelet": ["--kubeconfig=/missing"] if moved else []}
        start_kubelets(*names, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cluster, "start_kubelets", start_unless_moved)
        output, restarts = run_repoint(lab, "--once", "--confirm-within=3s")
    assert (restarts, "no heartbeat through the proxy" in output) == (2, True)
    assert kubeconfig.read_text() == original
    await_heartbeat(lab)
