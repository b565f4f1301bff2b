"""Certificates and keys, and the TLS contexts made from them."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from OpenSSL import SSL, crypto

from kubegate.wire.address import HostPort, parse_ip

# Kubernetes issues and accepts both of these, and cryptography would warn of them on every use:
# a CA with serial number 0 (kubeadm up to 1.27.3), and a node's common name beyond 64 characters.
warnings.filterwarnings("ignore", "Parsed a serial number which wasn't positive")
warnings.filterwarnings("ignore", "Attribute's length must be")

# AES-128 first: it is the fastest where the processor has AES instructions.
_TLS13_SUITES = b"TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256"
_TLS12_SUITES = b"ECDHE+AESGCM:ECDHE+CHACHA20"
_MODE_ENABLE_PARTIAL_WRITE = 0x1  # From OpenSSL's ssl.h: pyOpenSSL sets it but does not name it.
_MODE_NO_AUTO_CHAIN = 0x8
_VERIFY_MODES = {
    "none": SSL.VERIFY_NONE,
    "optional": SSL.VERIFY_PEER,
    "required": SSL.VERIFY_PEER | SSL.VERIFY_FAIL_IF_NO_PEER_CERT,
    "any": SSL.VERIFY_PEER,
}


@dataclass(frozen=True, eq=False)
class TlsBundle:
    """The trusted CAs, certificate chain and key of one side of a handshake. It is immutable."""

    authorities: Sequence[x509.Certificate] = ()
    chain: Sequence[x509.Certificate] = ()
    """Our own certificate, then its intermediates. Empty for an anonymous client."""
    key: Any = field(default=None, repr=False)

    @classmethod
    def parse(cls, ca: bytes | None, cert: bytes | None = None, key: bytes | None = None) -> Self:
        """Read PEM. One text may hold both certificate and key. Raises ValueError."""
        authorities = () if ca is None else load_certificates(ca, "CA bundle")
        if cert is None:
            return cls(authorities)
        chain = load_certificates(cert, "certificate")
        try:
            private = load_pem_private_key(cert if key is None else key, password=None)
            matches = private.public_key() == chain[0].public_key()
        except (ValueError, TypeError, UnsupportedAlgorithm):
            raise ValueError("the key is not a whole, unencrypted PEM private key") from None
        if not matches:
            raise ValueError("the key does not belong to the certificate")
        return cls(authorities, chain, private)

    @property
    def certificate(self) -> x509.Certificate | None:
        return self.chain[0] if self.chain else None


def load_certificates(pem: bytes, what: str = "certificate") -> list[x509.Certificate]:
    """Parse every certificate in a PEM text. Raises ValueError, which calls the text `what`."""
    try:
        certificates = x509.load_pem_x509_certificates(pem)
    except (ValueError, x509.InvalidVersion):
        raise ValueError(f"the {what} is not valid PEM") from None
    if len(certificates) != pem.count(b"-----BEGIN CERTIFICATE-----"):
        raise ValueError(f"the {what} is cut short")
    return certificates


def is_valid_for(certificate: x509.Certificate, host: str) -> bool:
    """Whether a subject alternative name matches the host, by the rules of Go's crypto/x509.

    Each name is judged alone, so one that RFC 6125 frowns on, such as `101`, spoils no other.
    """
    try:
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except (
        ValueError,
        x509.DuplicateExtension,
        x509.ExtensionNotFound,
        x509.UnsupportedGeneralNameType,
    ):
        return False
    if (address := HostPort(host, 0).ip) is not None:
        listed = (str(each) for each in names.get_values_for_type(x509.IPAddress))
        return any("/" not in each and parse_ip(each) == address for each in listed)
    name = host.lower().removesuffix(".")
    first_label, _, parent = name.partition(".")
    patterns = {name, f"*.{parent}"} if parent else {name}
    listed = (each.lower() for each in names.get_values_for_type(x509.DNSName) if each.isascii())
    return bool(first_label) and not patterns.isdisjoint(listed)


@lru_cache(maxsize=16)  # A context is frozen once used, and costly enough to keep.
def server_context(
    bundle: TlsBundle,
    alpn: tuple[str, ...] = (),
    *,
    client_certificate: Literal["none", "optional", "required", "any"] = "none",
    allow_tls12: bool = False,
) -> SSL.Context:
    """A TLS server context. It selects the first of `alpn` that the client offers, or none.

    With "any", a client may show any certificate or none, and proves only that it has the key.
    Such a stranger is also shown the CA, which it may know only by its hash.
    """
    context = _context(bundle, _VERIFY_MODES[client_certificate], allow_tls12)
    if client_certificate == "any":
        context.clear_mode(_MODE_NO_AUTO_CHAIN)
        context.set_verify(SSL.VERIFY_PEER, lambda *_: True)
        context.set_verify_depth(0)  # Or a stranger's long chain would cost a signature check each.
        context.set_tlsext_servername_callback(_ask_under_tls13_only)
    ours = [name.encode() for name in alpn]

    def select(_: SSL.Connection, offered: list[bytes]) -> Any:
        return next((name for name in ours if name in offered), SSL.NO_OVERLAPPING_PROTOCOLS)

    context.set_alpn_select_callback(select)
    return context


@lru_cache(maxsize=16)
def client_context(
    bundle: TlsBundle, alpn: tuple[str, ...] = (), *, allow_tls12: bool = False
) -> SSL.Context:
    """A TLS client context. It verifies the server's chain; the caller must check its name."""
    context = _context(bundle, SSL.VERIFY_PEER, allow_tls12)
    if alpn:
        context.set_alpn_protos([name.encode() for name in alpn])
    return context


def _context(bundle: TlsBundle, verify: int, allow_tls12: bool) -> SSL.Context:
    context = SSL.Context(SSL.TLS_METHOD)
    context.set_min_proto_version(SSL.TLS1_2_VERSION if allow_tls12 else SSL.TLS1_3_VERSION)
    context.set_tls13_ciphersuites(_TLS13_SUITES)
    context.set_cipher_list(_TLS12_SUITES)
    # A resumed session would skip verification. It takes both settings to rule that out.
    context.set_options(SSL.OP_NO_TICKET | SSL.OP_NO_RENEGOTIATION)
    context.set_session_cache_mode(SSL.SESS_CACHE_OFF)
    # A memory BIO takes everything, so one call can encrypt many records.
    context.clear_mode(_MODE_ENABLE_PARTIAL_WRITE)
    context.set_mode(SSL.MODE_RELEASE_BUFFERS)
    # OpenSSL adds our CAs to the chain, at a fifth of a handshake's cost. A root helps no peer.
    if bundle.chain and all(map(_is_root, bundle.authorities)):
        context.set_mode(_MODE_NO_AUTO_CHAIN)
    context.set_verify(verify, _note_failure)
    store = context.get_cert_store()
    assert store is not None
    store.set_flags(crypto.X509StoreFlags.PARTIAL_CHAIN)  # A cluster's CA may be an intermediate.
    for authority in bundle.authorities:
        store.add_cert(crypto.X509.from_cryptography(authority))
    if bundle.chain:
        context.use_certificate(bundle.chain[0])
        for intermediate in bundle.chain[1:]:
            context.add_extra_chain_cert(intermediate)
        context.use_privatekey(bundle.key)
    return context


def _is_root(authority: x509.Certificate) -> bool:
    """Whether it signs itself. A CA's successor may have its name, and be signed by it."""
    try:
        authority.verify_directly_issued_by(authority)
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm):
        return False
    return True


def _ask_under_tls13_only(connection: SSL.Connection) -> None:
    """Ask no TLS 1.2 client for a certificate, which it would send in the clear.

    OpenSSL makes this call for every ClientHello, once it has chosen the version.
    """
    if connection.get_protocol_version() < SSL.TLS1_3_VERSION:
        connection.set_verify(SSL.VERIFY_NONE)


def _note_failure(connection: SSL.Connection, _: object, code: int, depth: int, ok: int) -> bool:
    """A verify callback that keeps OpenSSL's verdict and records its reason, which errors lack."""
    if not ok:
        connection.set_app_data(code)
    return bool(ok)
