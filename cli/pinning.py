"""Learning a cluster's CA from a gate's handshake, given the hash of that CA's key."""

import hashlib
import re
from collections.abc import Sequence

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from OpenSSL import SSL

from gateway.tickets.kubeconfig import DOOR_NAME
from kubegate.cluster.connect import CONNECT_TIMEOUT_SECONDS
from kubegate.wire.address import HostPort
from kubegate.wire.sockets import deadline, dial
from kubegate.wire.tls import TlsSocket


def pin_of(certificate: x509.Certificate) -> str:
    """The hash that kubeadm calls --discovery-token-ca-cert-hash."""
    key = certificate.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    return f"sha256:{hashlib.sha256(key).hexdigest()}"


def parse_pin(text: str) -> str:
    if not re.fullmatch(r"sha256:[0-9a-f]{64}", text.lower()):
        raise ValueError(
            "it is not sha256: and 64 hex digits, so the line is cut short or damaged; "
            "copy the whole of it again"
        )
    return text.lower()


def shown_by(endpoint: HostPort) -> list[x509.Certificate]:
    """The certificates in a handshake that verifies nothing, and after which nothing is sent."""
    sock, unverified = dial(endpoint, CONNECT_TIMEOUT_SECONDS), SSL.Context(SSL.TLS_METHOD)
    with (
        TlsSocket(sock, unverified, server_side=False, server_name=DOOR_NAME) as tls,
        deadline(CONNECT_TIMEOUT_SECONDS, "the TLS handshake"),
    ):
        tls.handshake()
        return tls.peer_chain


def mismatch(source: str, shown: Sequence[x509.Certificate]) -> str:
    """The sentence for certificates of which none matches a pin."""
    if len(shown) == 1 and shown[0].issuer != shown[0].subject:
        return (
            f"{source} no CA, so it is no gate, or one with a --cert from another CA; "
            "name the cluster's CA with --ca-file. Nothing secret was sent"
        )
    return (
        f"{source} the CA {pin_of(shown[-1])}, which does not match --ca-cert-hash: it is another "
        "cluster, or someone poses as this one. Nothing secret was sent"
    )
