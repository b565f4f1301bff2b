"""The serving certificate and the identity, as setup signs and removes them."""

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from OpenSSL import crypto

from cli.setup import certificates, identity
from cli.setup.api_server import MANIFEST, dump
from cli.setup.certificates import CA_CERT, CA_KEY, SERVING_CERT
from demo.authority import Authority
from tests.setup.conftest import carry_out, kubeadm_pod


def without_key_identifier(certificate, ca_key):
    """A certificate as version 0.1.0 signed it."""
    old = x509.load_pem_x509_certificate(certificate.read_bytes())
    extensions = [e for e in old.extensions if e.oid != x509.OID_AUTHORITY_KEY_IDENTIFIER]
    builder = x509.CertificateBuilder(
        old.issuer,
        old.subject,
        old.public_key(),
        old.serial_number,
        old.not_valid_before_utc,
        old.not_valid_after_utc,
        extensions,
    )
    key = serialization.load_pem_private_key(ca_key.read_bytes(), None)
    return builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def verify_strictly(machine):
    store = crypto.X509Store()
    store.load_locations(str(machine.path(CA_CERT)))
    store.set_flags(crypto.X509StoreFlags.X509_STRICT)
    serving = crypto.X509.from_cryptography(certificates.serving_certificate(machine))
    crypto.X509StoreContext(store, serving).verify_certificate()


def test_the_serving_certificate_still_passes_strict_verification(control_plane, machine):
    carry_out(control_plane().install())
    assert certificates.names_loopback(machine)
    verify_strictly(machine)


@pytest.mark.parametrize("parts", [["gate"], ["tunnel"]])
def test_a_certificate_without_its_key_identifier_is_repaired(
    control_plane, machine, authority, parts
):
    carry_out(control_plane(parts=parts).install())
    machine.store(SERVING_CERT, without_key_identifier(machine.path(SERVING_CERT), authority.key))
    with pytest.raises(crypto.X509StoreContextError, match="Authority Key Identifier"):
        verify_strictly(machine)

    done = carry_out(control_plane(parts=parts).install())

    assert done == [f"add the Authority Key Identifier to {SERVING_CERT}"]
    verify_strictly(machine)


def test_a_ca_that_is_being_rotated_in_signs_no_serving_certificate(
    control_plane, machine, tmp_path
):
    successor = Authority(tmp_path / "successor")
    machine.store(CA_CERT, machine.read(CA_CERT) + successor.cert.read_bytes())
    machine.store(CA_KEY, successor.key.read_bytes())
    before = machine.read(SERVING_CERT)
    carry_out(control_plane().install())
    assert machine.read(SERVING_CERT) == before


def test_the_identity_names_the_api_servers_port(control_plane, machine):
    machine.store(MANIFEST, dump(kubeadm_pod("--secure-port=443")).encode())
    carry_out(control_plane().install())
    assert b"server: https://127.0.0.1:443\n" in machine.read(identity.KUBECONFIG)


def test_undo_removes_the_identity_after_kubeadm_reset(control_plane, machine):
    carry_out(control_plane().install())
    for file in (MANIFEST, CA_CERT, CA_KEY, SERVING_CERT):
        machine.discard(file)
    carry_out(control_plane().undo())
    assert machine.files() == {}


def test_undo_keeps_an_identity_from_an_external_ca(control_plane, machine, authority):
    machine.discard(CA_KEY)
    issued = authority.issue("own", "kubegate:cp1", groups=[identity.GROUP])
    kubeconfig = authority.kubeconfig("own", issued, "https://127.0.0.1:6443").read_bytes()
    machine.store(identity.KUBECONFIG, kubeconfig)
    carry_out(control_plane().install())
    carry_out(control_plane().undo())
    assert machine.read(identity.KUBECONFIG) == kubeconfig
