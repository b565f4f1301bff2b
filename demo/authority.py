"""A throwaway certificate authority, and the identities and kubeconfigs of a cluster."""

from __future__ import annotations

import base64
import ipaddress
import json
import os
import ssl
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

# Long enough that no status page warns of an expiry unless a test asks for one.
YEAR = timedelta(days=365)
API_SERVER_NAMES = ("kubernetes", "kubernetes.default", "kubernetes.default.svc")

PrivateKey = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey


@dataclass(frozen=True)
class Identity:
    """The files of a certificate and its key. They may be one file, as a kubelet's are."""

    cert: Path
    key: Path

    @property
    def certificate(self) -> x509.Certificate:
        return x509.load_pem_x509_certificate(self.cert.read_bytes())

    def combined(self, path: Path) -> Identity:
        """Write certificate and key to one file and swap it in, as the kubelet stores them."""
        _write(path, self.cert.read_bytes() + self.key.read_bytes())
        return Identity(path, path)


class Authority:
    """A certificate authority that keeps its files, and those it issues, in one folder.

    Issuing again under the same stem replaces the files, which is how a test rotates them.

    Keys are P-256, which are quick to make. With `kubeadm_keys` its own and the servers' are
    RSA-2048, as kubeadm's are. A kubelet makes its own client key, which is P-256 there too.
    """

    def __init__(
        self, directory: Path, name: str = "kubernetes", *, kubeadm_keys: bool = False
    ) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.dir = directory
        self._name = _subject(name)
        self._new_server_key = _new_rsa_key if kubeadm_keys else _new_p256_key
        self._key = self._new_server_key()
        extensions = [x509.BasicConstraints(ca=True, path_length=None)]
        own = self._sign("ca", self._name, self._key, 10 * YEAR, extensions)
        self.cert, self.key = own.cert, own.key

    def issue(
        self,
        stem: str,
        common_name: str,
        *,
        groups: Sequence[str] = (),
        serves: Sequence[str] = (),
        lifetime: timedelta = YEAR,
    ) -> Identity:
        """Write STEM.crt and STEM.key: for a server if `serves` has names or IPs, else a client.

        A negative lifetime gives a certificate that has expired.
        """
        usage = ExtendedKeyUsageOID.SERVER_AUTH if serves else ExtendedKeyUsageOID.CLIENT_AUTH
        extensions: list[x509.ExtensionType] = [x509.ExtendedKeyUsage([usage])]
        if serves:
            extensions.append(x509.SubjectAlternativeName(map(_alt_name, serves)))
        key = self._new_server_key() if serves else _new_p256_key()
        return self._sign(stem, _subject(common_name, groups), key, lifetime, extensions)

    def node(self, name: str, lifetime: timedelta = YEAR) -> Identity:
        """The client certificate of a kubelet."""
        return self.issue(
            f"node-{name}", f"system:node:{name}", groups=["system:nodes"], lifetime=lifetime
        )

    def kubelet(self, name: str, *addresses: str) -> Identity:
        """The serving certificate of a kubelet."""
        return self.issue(
            f"kubelet-{name}",
            f"system:node:{name}",
            groups=["system:nodes"],
            serves=[name, *addresses],
        )

    def api_server(self, name: str, *addresses: str, lifetime: timedelta = YEAR) -> Identity:
        """A serving certificate with kubeadm's names, which lack 127.0.0.1 unless it is given."""
        names = [name, *API_SERVER_NAMES, *addresses]
        return self.issue(f"apiserver-{name}", "kube-apiserver", serves=names, lifetime=lifetime)

    def admin(self, name: str = "operator") -> Identity:
        return self.issue(name, name, groups=["system:masters"])

    def kubeconfig(self, stem: str, identity: Identity, server: str) -> Path:
        """Write STEM.kubeconfig. The CA is embedded; the identity is referred to by path."""
        ca = base64.b64encode(self.cert.read_bytes()).decode()
        cluster = {"server": server, "certificate-authority-data": ca}
        user = {"client-certificate": str(identity.cert), "client-key": str(identity.key)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "kubernetes", "cluster": cluster}],
            "users": [{"name": stem, "user": user}],
            "contexts": [{"name": "default", "context": {"cluster": "kubernetes", "user": stem}}],
            "current-context": "default",
        }
        path = self.dir / f"{stem}.kubeconfig"
        _write(path, json.dumps(config, indent=2).encode())
        return path

    def client_context(
        self, identity: Identity | None = None, alpn: Sequence[str] = ()
    ) -> ssl.SSLContext:
        """A standard-library client that trusts this authority alone."""
        context = ssl.create_default_context(cafile=self.cert)
        if identity:
            context.load_cert_chain(identity.cert, identity.key)
        if alpn:
            context.set_alpn_protocols(alpn)
        return context

    def server_context(self, identity: Identity) -> ssl.SSLContext:
        """A standard-library server that, like Kubernetes, asks for an optional certificate."""
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=self.cert)
        context.load_cert_chain(identity.cert, identity.key)
        context.verify_mode = ssl.CERT_OPTIONAL
        context.set_alpn_protocols(["http/1.1"])
        context.num_tickets = 0
        return context

    def _sign(
        self,
        stem: str,
        subject: x509.Name,
        key: PrivateKey,
        lifetime: timedelta,
        extensions: Sequence[x509.ExtensionType],
    ) -> Identity:
        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            issuer_name=self._name,
            subject_name=subject,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=min(now, now + lifetime) - timedelta(hours=1),
            not_valid_after=now + lifetime,
        )
        for extension in (
            *extensions,
            _key_usage(signs_certificates=key is self._key),
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        ):
            critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
            builder = builder.add_extension(extension, critical)
        pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
        identity = Identity(self.dir / f"{stem}.crt", self.dir / f"{stem}.key")
        _write(identity.key, key.private_bytes(pem, pkcs8, serialization.NoEncryption()))
        _write(identity.cert, builder.sign(self._key, hashes.SHA256()).public_bytes(pem))
        return identity


def _new_p256_key() -> PrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def _new_rsa_key() -> PrivateKey:
    return rsa.generate_private_key(public_exponent=65537, key_size=2048)


def _write(path: Path, data: bytes) -> None:
    """Replace a private file in one step. Nothing here is worth an fsync."""
    draft = path.with_name(f".{path.name}.new")
    draft.touch(mode=0o600)
    draft.write_bytes(data)
    os.replace(draft, path)


def _subject(common_name: str, groups: Sequence[str] = ()) -> x509.Name:
    parts = [x509.NameAttribute(NameOID.ORGANIZATION_NAME, group) for group in groups]
    return x509.Name([*parts, x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _alt_name(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name)


def _key_usage(*, signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=signs_certificates,
        crl_sign=signs_certificates,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
