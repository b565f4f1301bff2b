"""The two certificates that setup signs with the cluster's CA."""

import posixpath
import socket
from dataclasses import dataclass
from datetime import UTC, datetime
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from cli.setup import identity
from cli.setup.api_server import DEFAULT_ADDRESS, LOOPBACK, Pod, read_pod
from cli.setup.identity import Signer, extension_of
from cli.setup.steps import Machine, Step, Steps
from kubegate.runtime.errors import SettingError
from kubegate.wire.address import HostPort
from kubegate.wire.certificates import load_certificates

CA_CERT = "/etc/kubernetes/pki/ca.crt"
CA_KEY = "/etc/kubernetes/pki/ca.key"
SERVING_CERT = "/etc/kubernetes/pki/apiserver.crt"
SERVING_KEY = "/etc/kubernetes/pki/apiserver.key"

_LOOPBACK_NAME = x509.IPAddress(ip_address(LOOPBACK))


@dataclass(frozen=True)
class PkiFiles:
    """Where kubeadm keeps the CA and the serving pair. Its `certificatesDir` moves them."""

    ca_cert: str = CA_CERT
    ca_key: str = CA_KEY
    serving_cert: str = SERVING_CERT
    serving_key: str = SERVING_KEY

    @classmethod
    def of(cls, pod: Pod | None) -> "PkiFiles":
        cert = pod.flag("tls-cert-file") if pod else None
        key = pod.flag("tls-private-key-file") if pod else None
        if pod is None or cert is None or key is None:
            return cls()
        cert, key = pod.host_path(cert), pod.host_path(key)
        folder = posixpath.dirname(cert)
        return cls(f"{folder}/ca.crt", f"{folder}/ca.key", cert, key)


def load_signer(machine: Machine) -> Signer | None:
    """The cluster's CA. None before `kubeadm init`, and where its key is kept elsewhere."""
    files = PkiFiles.of(read_pod(machine))
    bundle, key = machine.read(files.ca_cert), machine.read(files.ca_key)
    try:
        return Signer.parse(bundle, key) if bundle and key else None
    except ValueError as error:
        raise SettingError(
            f"cannot sign with {files.ca_cert} and {files.ca_key}: {error}"
        ) from None


def renew_identity(machine: Machine, signer: Signer, pod: Pod | None = None) -> Steps:
    """Plan to issue kubegate.conf if it is due. `pod` is the API server as it is about to be."""
    now, pod = datetime.now(UTC), pod or read_pod(machine)
    address = HostPort(pod.loopback or LOOPBACK, pod.address.port) if pod else DEFAULT_ADDRESS
    server = f"https://{address}"

    def run() -> None:
        kubeconfig = identity.issue(signer, socket.gethostname().lower(), now, server)
        machine.store(identity.KUBECONFIG, kubeconfig, 0o600)

    if not identity.is_fresh(machine.read(identity.KUBECONFIG) or b"", signer, now, server):
        days = identity.LIFETIME.days
        yield Step(f"issue {identity.KUBECONFIG} for {identity.GROUP}, valid {days} days", run)


def remove_identity(machine: Machine) -> Steps:
    """Remove kubegate.conf, unless it came from an external CA and so could not be made again."""
    content = machine.read(identity.KUBECONFIG) or b""
    if identity.was_issued_by_setup(content) or machine.exists(
        PkiFiles.of(read_pod(machine)).ca_key
    ):
        yield from machine.remove(identity.KUBECONFIG)


def serving_certificate(machine: Machine) -> x509.Certificate:
    return _serving_chain(machine)[0]


def alternative_names(certificate: x509.Certificate) -> list[x509.GeneralName]:
    return list(extension_of(certificate, x509.SubjectAlternativeName) or ())


def names_loopback(machine: Machine) -> bool:
    return _LOOPBACK_NAME in alternative_names(serving_certificate(machine))


def lacks_key_identifier(certificate: x509.Certificate, authority: x509.Certificate) -> bool:
    """Whether a certificate lacks the Authority Key Identifier that kubeadm would have given it."""
    return (
        extension_of(certificate, x509.AuthorityKeyIdentifier) is None
        and extension_of(authority, x509.SubjectKeyIdentifier) is not None
    )


def name_loopback(machine: Machine, signer: Signer) -> Steps:
    """Add 127.0.0.1 to the serving certificate, for kubelets that join through their proxy."""
    return _sign_again(machine, signer, [] if names_loopback(machine) else [_LOOPBACK_NAME])


def restore_key_identifier(machine: Machine, signer: Signer) -> Steps:
    """Repair a serving certificate that strict clients, such as Python 3.13, refuse."""
    return _sign_again(machine, signer, [])


def _sign_again(machine: Machine, signer: Signer, added: list[x509.GeneralName]) -> Steps:
    """Plan to sign the serving certificate again, if it lacks a name or the key identifier.

    The key and dates stay, so one file changes, and the API server reloads it by itself.
    """
    path = PkiFiles.of(read_pod(machine)).serving_cert

    def run() -> None:
        old, *issuers = _serving_chain(machine)
        chain = [_copy(old, added, signer), *issuers]
        pem = b"".join(each.public_bytes(serialization.Encoding.PEM) for each in chain)
        machine.store(path, pem)

    # Halfway through a CA rotation the new CA has the old one's name, and not all clients trust it.
    if not signer.has_signed(present := serving_certificate(machine)):
        return
    if added:
        yield Step(f"add the name {LOOPBACK} to {path}", run)
    elif lacks_key_identifier(present, signer.certificate):
        yield Step(f"add the Authority Key Identifier to {path}", run)


def _serving_chain(machine: Machine) -> list[x509.Certificate]:
    path = PkiFiles.of(read_pod(machine)).serving_cert
    try:
        return load_certificates(machine.read(path) or b"", "certificate")
    except ValueError:
        raise SettingError(f"{path} is missing or holds no certificate") from None


def _copy(old: x509.Certificate, added: list[x509.GeneralName], signer: Signer) -> x509.Certificate:
    builder = x509.CertificateBuilder(
        issuer_name=old.issuer,
        subject_name=old.subject,
        public_key=old.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=old.not_valid_before_utc,
        not_valid_after=old.not_valid_after_utc,
    ).add_extension(signer.key_identifier(), critical=False)
    for extension in old.extensions:
        value = extension.value
        if isinstance(value, x509.SubjectAlternativeName):
            value = x509.SubjectAlternativeName([*value, *added])
        if not isinstance(value, x509.AuthorityKeyIdentifier):
            builder = builder.add_extension(value, extension.critical)
    return builder.sign(signer.key, hashes.SHA256())
