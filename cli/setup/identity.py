"""Who the gate and the tunnel are to the API server, and the little that they may do there."""

import base64
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, TypeVar

import yaml
from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from kubegate.cluster.identity import common_name
from kubegate.wire.certificates import load_certificates

KUBECONFIG = "/etc/kubernetes/kubegate.conf"
GROUP = "kubegate:control-planes"

# Kubernetes cannot revoke a certificate, so this one is short. Renewing it early leaves two
# months in which to notice a timer that has stopped.
LIFETIME = timedelta(days=90)
RENEW_WITH = timedelta(days=60)
CLOCK_SKEW = timedelta(minutes=5)

_SERVER = "https://127.0.0.1:6443"
_USER_PREFIX = "kubegate:"
_PEM = serialization.Encoding.PEM
_RBAC = "rbac.authorization.k8s.io"
_Extension = TypeVar("_Extension", bound=x509.ExtensionType)


@dataclass(frozen=True)
class Signer:
    """The cluster's certificate authority."""

    bundle: bytes
    certificate: x509.Certificate
    key: rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey

    @classmethod
    def parse(cls, bundle: bytes, key_pem: bytes) -> "Signer":
        """Raise ValueError unless the key belongs to a certificate in the bundle."""
        try:
            key = serialization.load_pem_private_key(key_pem, None)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            raise ValueError("the key is not an unencrypted PEM key") from None
        if not isinstance(key, rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey):
            raise ValueError("the key is neither RSA nor ECDSA")
        for certificate in load_certificates(bundle, "CA bundle"):
            if certificate.public_key() == key.public_key():
                return cls(bundle, certificate, key)
        raise ValueError("the key belongs to none of the certificates")

    def key_identifier(self) -> x509.AuthorityKeyIdentifier:
        """The extension by which a certificate names this CA. Strict verification requires it."""
        own = extension_of(self.certificate, x509.SubjectKeyIdentifier)
        if own is None:
            return x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())
        return x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(own)

    def has_signed(self, certificate: x509.Certificate) -> bool:
        try:
            certificate.verify_directly_issued_by(self.certificate)
        except (ValueError, TypeError, InvalidSignature):
            return False
        return True


def extension_of(certificate: x509.Certificate, kind: type[_Extension]) -> _Extension | None:
    values = (extension.value for extension in certificate.extensions)
    return next((value for value in values if isinstance(value, kind)), None)


def issue(signer: Signer, node_name: str, now: datetime, server: str = _SERVER) -> bytes:
    """A kubeconfig with a new key. All is in one file, so a renewal is a single rename."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = [
        x509.NameAttribute(NameOID.ORGANIZATION_NAME, GROUP),
        x509.NameAttribute(NameOID.COMMON_NAME, f"{_USER_PREFIX}{node_name}"[:64]),  # RFC 5280
    ]
    certificate = (
        x509.CertificateBuilder(
            issuer_name=signer.certificate.subject,
            subject_name=x509.Name(subject),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - CLOCK_SKEW,
            not_valid_after=now + LIFETIME,
        )
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH]), critical=False)
        .add_extension(signer.key_identifier(), critical=False)
        .sign(signer.key, hashes.SHA256())
    )
    key_pem = key.private_bytes(
        _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    cluster = {
        "server": server,
        "tls-server-name": "kubernetes",
        "certificate-authority-data": _encode(signer.bundle),
    }
    user = {
        "client-certificate-data": _encode(certificate.public_bytes(_PEM)),
        "client-key-data": _encode(key_pem),
    }
    context = {"cluster": "kubernetes", "user": "kubegate"}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "kubernetes", "cluster": cluster}],
        "users": [{"name": "kubegate", "user": user}],
        "contexts": [{"name": "kubegate", "context": context}],
        "current-context": "kubegate",
    }
    return yaml.safe_dump(config, sort_keys=False).encode()


def is_fresh(kubeconfig: bytes, signer: Signer, now: datetime, server: str = _SERVER) -> bool:
    """Whether `issue` made this kubeconfig under today's authority, and not too long ago."""
    try:
        cluster, certificate = _parse(kubeconfig)
    except ValueError:
        return False
    current = {"server": server, "certificate-authority-data": _encode(signer.bundle)}
    return (
        signer.has_signed(certificate)
        and all(cluster.get(key) == value for key, value in current.items())
        and certificate.not_valid_before_utc <= now < certificate.not_valid_after_utc - RENEW_WITH
    )


def was_issued_by_setup(kubeconfig: bytes) -> bool:
    """Whether `issue` made this kubeconfig, as opposed to the operator of an external CA.

    It needs no CA, since `kubeadm reset` deletes that.
    """
    try:
        _, certificate = _parse(kubeconfig)
    except ValueError:
        return False
    lifetime = certificate.not_valid_after_utc - certificate.not_valid_before_utc
    return lifetime == LIFETIME + CLOCK_SKEW and common_name(certificate).startswith(_USER_PREFIX)


def _parse(kubeconfig: bytes) -> tuple[dict[str, Any], x509.Certificate]:
    """The cluster entry and the certificate of a kubeconfig in the form that `issue` writes."""
    try:
        config = yaml.safe_load(kubeconfig)
        pem = base64.b64decode(config["users"][0]["user"]["client-certificate-data"])
        return dict(config["clusters"][0]["cluster"]), load_certificates(pem, "certificate")[0]
    except (yaml.YAMLError, LookupError, TypeError) as error:
        raise ValueError("not a kubeconfig with an embedded certificate") from error


def rbac() -> list[dict[str, Any]]:
    """Roles and bindings for GROUP: it reads the cluster's shape, and writes nothing."""
    return [
        *_grant(
            None,
            _read("", "nodes", "services"),
            _read("networking.k8s.io", "servicecidrs"),
            _read("cilium.io", "ciliumnodes"),
        ),
        *_grant("default", _read("", "endpoints") | {"resourceNames": ["kubernetes"]}),
        *_grant("kube-system", _read("", "configmaps") | {"resourceNames": ["kubegate"]}),
    ]


def _read(api_group: str, *resources: str) -> dict[str, list[str]]:
    verbs = ["get", "list", "watch"]
    return {"apiGroups": [api_group], "resources": list(resources), "verbs": verbs}


def _grant(namespace: str | None, *rules: dict[str, list[str]]) -> list[dict[str, Any]]:
    kind, scope = ("Role", {"namespace": namespace}) if namespace else ("ClusterRole", {})

    def head(kind: str) -> dict[str, Any]:
        return {"apiVersion": f"{_RBAC}/v1", "kind": kind, "metadata": {"name": GROUP, **scope}}

    binding = {
        "roleRef": {"apiGroup": _RBAC, "kind": kind, "name": GROUP},
        "subjects": [{"apiGroup": _RBAC, "kind": "Group", "name": GROUP}],
    }
    return [head(kind) | {"rules": list(rules)}, head(f"{kind}Binding") | binding]


def _encode(data: bytes) -> str:
    return base64.b64encode(data).decode()
