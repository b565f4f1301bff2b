"""Repointing a real kubelet, before API servers whose certificates have only kubeadm's names."""

import os
import ssl

import pytest
import yaml

from tests.cluster.failover import Worker
from tests.lab import deploy, wait_for

KUBECONFIG = "/etc/kubernetes/kubelet.conf"
RESTART_WANTED = "/run/restart-wanted"


@pytest.fixture(scope="module")
def lab():
    with deploy(
        ["proxy"], control_planes=1, workers=1, kubeadm_names=True, kubelet_server=None
    ) as lab:
        yield lab


def repoint(lab, flag):
    """Run it, and stand in for systemd. Returns whether the kubelet was restarted."""
    host = lab.cluster.host("w1")
    restart = f"--restart-command=touch {RESTART_WANTED}"
    lab.kubegate("repoint", flag, "--interval=1s", restart, on="w1")
    if not host.path(RESTART_WANTED).exists():
        return False
    host.path(RESTART_WANTED).unlink()
    host.kill("kubelet")
    before = lab.cluster.lease_renewed("w1")
    lab.cluster.start_kubelets("w1")
    wait_for("heartbeat", lambda: lab.cluster.lease_renewed("w1") != before)
    return True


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

    cluster.blackhole("lb")
    assert repoint(lab, "--once")
    assert not repoint(lab, "--once")
    expected = yaml.safe_load(original)
    changes = {"server": "https://127.0.0.1:7443", "tls-server-name": "kubernetes"}
    expected["clusters"][0]["cluster"] |= changes
    assert yaml.safe_load(file.read_text()) == expected
    facts = file.stat()
    assert (facts.st_uid, facts.st_gid, facts.st_mode & 0o777) == (12, 34, 0o600)

    cluster.heal()
    wait_for("balancer", lambda: not lab.kubectl("get", "--raw=/readyz", check=False).returncode)
    worker.proxy.kill()
    assert repoint(lab, "--once")
    assert file.read_text() == original

    worker.proxy.start()
    assert repoint(lab, "--once")
    assert repoint(lab, "--undo")
    assert file.read_text() == original
