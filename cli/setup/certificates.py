"""The two certificates that setup signs with the cluster's CA."""

import socket
from datetime import UTC, datetime
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from cli.setup import identity
from cli.setup.api_server import LOOPBACK
from cli.setup.identity import Signer
from cli.setup.steps import Machine, Step, Steps
from kubegate.runtime.errors import SettingError

CA_CERT = "/etc/kubernetes/pki/ca.crt"
CA_KEY = "/etc/kubernetes/pki/ca.key"
SERVING_CERT = "/etc/kubernetes/pki/apiserver.crt"

_LOOPBACK_NAME = x509.IPAddress(ip_address(LOOPBACK))


def load_signer(machine: Machine) -> Signer | None:
    """None before `kubeadm init`, and where the CA's key is kept elsewhere."""
    bundle, key = machine.read(CA_CERT), machine.read(CA_KEY)
    try:
        return Signer.parse(bundle, key) if bundle and key else None
    except ValueError as error:
        raise SettingError(f"cannot sign with {CA_CERT} and {CA_KEY}: {error}") from None


def renew_identity(machine: Machine, signer: Signer) -> Steps:
    now = datetime.now(UTC)

    def run() -> None:
        kubeconfig = identity.issue(signer, socket.gethostname().lower(), now)
        machine.store(identity.KUBECONFIG, kubeconfig, 0o600)

    if not identity.is_fresh(machine.read(identity.KUBECONFIG) or b"", signer, now):
        days = identity.LIFETIME.days
        yield Step(f"issue {identity.KUBECONFIG} for {identity.GROUP}, valid {days} days", run)


def names_loopback(machine: Machine) -> bool:
    return _LOOPBACK_NAME in _names(_serving_chain(machine)[0])


def name_loopback(machine: Machine, signer: Signer) -> Steps:
    """Add 127.0.0.1 to the serving certificate, for kubelets that join through their proxy.

    Its key and dates stay, so one file changes, and the API server takes it up unprompted.
    """

    def run() -> None:
        old, *issuers = _serving_chain(machine)
        chain = [_with_loopback(old, signer), *issuers]
        pem = b"".join(each.public_bytes(serialization.Encoding.PEM) for each in chain)
        machine.store(SERVING_CERT, pem)

    is_ours = _serving_chain(machine)[0].issuer == signer.certificate.subject
    if is_ours and not names_loopback(machine):
        yield Step(f"add the name {LOOPBACK} to {SERVING_CERT}", run)


def _serving_chain(machine: Machine) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(machine.read(SERVING_CERT) or b"")
    except ValueError:
        raise SettingError(f"{SERVING_CERT} is missing or holds no certificate") from None


def _names(certificate: x509.Certificate) -> list[x509.GeneralName]:
    values = (extension.value for extension in certificate.extensions)
    return [n for value in values if isinstance(value, x509.SubjectAlternativeName) for n in value]


def _with_loopback(old: x509.Certificate, signer: Signer) -> x509.Certificate:
    builder = x509.CertificateBuilder(
        issuer_name=old.issuer,
        subject_name=old.subject,
        public_key=old.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=old.not_valid_before_utc,
        not_valid_after=old.not_valid_after_utc,
    ).add_extension(x509.SubjectAlternativeName([*_names(old), _LOOPBACK_NAME]), critical=False)
    for extension in old.extensions:
        # The key identifier would name the old signer, which a rotation may have replaced.
        if not isinstance(
            extension.value, x509.SubjectAlternativeName | x509.AuthorityKeyIdentifier
        ):
            builder = builder.add_extension(extension.value, extension.critical)
    return builder.sign(signer.key, hashes.SHA256())
