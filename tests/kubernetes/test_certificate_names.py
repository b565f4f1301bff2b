"""Certificates that kubeadm writes and Go accepts, however odd their names or serial numbers."""

import subprocess
from datetime import timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from demo import authority as authority_module
from demo.authority import Authority
from demo.daemon import KUBEGATE
from demo.stack import Stack
from kubegate.wire.certificates import is_valid_for
from tests.support import assert_no_defect, eventually

# kubeadm writes a node's name as a DNS name, even where it looks like an address.
ODD_NAMES = ["10.9.0.11", "101", "1.2.3", "*.internal", "*.a.b.c", "UPPER.example", "xn--a.example"]
LONG_NODE_NAME = "gke-production-europe-west4-highmem-pool-0a1b2c3d-x9y8.c.project-123456.internal"


@pytest.fixture
def odd_names(monkeypatch):
    """Give every serving certificate that is issued from now on the odd names too."""
    usual = x509.SubjectAlternativeName

    class Issuing:
        def __getattr__(self, name):
            return getattr(x509, name)

        def SubjectAlternativeName(self, names):  # noqa: N802
            return usual([*map(x509.DNSName, ODD_NAMES), *names])

    monkeypatch.setattr(authority_module, "x509", Issuing())


@pytest.mark.parametrize(
    ("host", "valid"),
    [
        ("kubernetes", True),
        ("KUBERNETES.", True),
        ("101", True),
        ("upper.example", True),
        ("api.internal", True),
        ("10.0.0.1", True),
        ("::ffff:10.0.0.1", True),
        ("fd00:0::1", True),
        ("internal", False),
        (".internal", False),
        ("a.api.internal", False),
        ("10.9.0.11", False),  # An address matches addresses only.
        ("kubernetes.example", False),
        ("", False),
    ],
)
def test_each_name_is_judged_alone(odd_names, authority, host, valid):
    certificate = authority.api_server("cp1", "10.0.0.1", "fd00::1").certificate
    assert is_valid_for(certificate, host) is valid


@pytest.mark.parametrize("pattern", ["*", "*.", "kube*", "*.kubernetes", "kubernetes\0.example"])
def test_no_pattern_stands_for_the_name_of_a_control_plane(authority, pattern):
    certificate = authority.issue("sly", "kubernetes", serves=[pattern]).certificate
    assert not is_valid_for(certificate, "kubernetes")


def test_a_certificate_without_names_is_valid_for_none(authority):
    assert not is_valid_for(authority.issue("plain", "kubernetes").certificate, "kubernetes")


class SerialZeroAuthority(Authority):
    def __init__(self, directory, **options):
        super().__init__(directory, **options)
        again = ["-in", self.cert, "-key", self.key, "-out", self.cert, "-preserve_dates"]
        subprocess.run(["openssl", "x509", *again, "-set_serial", "0"], check=True)

    def node(self, name, lifetime=timedelta(days=365)):
        if name != "worker1":
            return super().node(name, lifetime)
        with pytest.warns(UserWarning, match="length"):
            user = x509.NameAttribute(
                NameOID.COMMON_NAME, f"system:node:{LONG_NODE_NAME}", _validate=False
            )
        subject = x509.Name([x509.NameAttribute(NameOID.ORGANIZATION_NAME, "system:nodes"), user])
        return self._sign("long", subject, ec.generate_private_key(ec.SECP256R1()), lifetime, [])


def test_every_daemon_takes_them_without_a_word(odd_names, monkeypatch):
    monkeypatch.setattr("demo.stack.Authority", SerialZeroAuthority)
    with Stack(control_planes=1, workers=1) as stack:
        host, worker = stack.control_planes[0], stack.workers[0]
        serial = ["openssl", "x509", "-in", stack.authority.cert, "-noout", "-serial"]
        assert subprocess.check_output(serial) == b"serial=00\n"
        with stack.client(worker.proxy_address) as client:
            assert client.get("/version").status == 200
        eventually(lambda: LONG_NODE_NAME in str(host.tunnel.status()), "the long name's link")
        status = subprocess.run(
            [*KUBEGATE, "ticket", "list", "--kubeconfig", stack.kubeconfig], capture_output=True
        )
        assert (status.returncode, status.stderr) == (0, b"")
        for daemon in stack.daemons:
            daemon.status()
            assert daemon.stop() == 0
            assert "Warning" not in daemon.log()
        assert_no_defect(*stack.daemons)
