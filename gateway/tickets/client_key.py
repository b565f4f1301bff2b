"""A client's own key: the one that it proves in a TLS handshake, and that a ticket can name."""

import base64
import hashlib
import json

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from gateway.tickets.keys import BadKeyError

_CURVES = {"secp256r1": "P-256", "secp384r1": "P-384", "secp521r1": "P-521"}


def generate_client_key() -> bytes:
    """A new private key as PEM. It is ECDSA P-256, which every TLS client can sign with."""
    return ec.generate_private_key(ec.SECP256R1()).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def thumbprint(key: object) -> str:
    """A public key's JWK thumbprint (RFC 7638). Raises ValueError for a kind that TLS 1.3 lacks."""
    if isinstance(key, rsa.RSAPublicKey):
        numbers = key.public_numbers()
        members = {"e": _number(numbers.e), "kty": "RSA", "n": _number(numbers.n)}
    elif isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name in _CURVES:
        point, size = key.public_numbers(), (key.curve.key_size + 7) // 8
        x, y = _number(point.x, size), _number(point.y, size)
        members = {"crv": _CURVES[key.curve.name], "kty": "EC", "x": x, "y": y}
    elif isinstance(key, ed25519.Ed25519PublicKey):
        members = {"crv": "Ed25519", "kty": "OKP", "x": _base64url(key.public_bytes_raw())}
    else:
        raise ValueError("the key must be RSA, Ed25519, or ECDSA on P-256, P-384 or P-521")
    return _base64url(hashlib.sha256(json.dumps(members, separators=(",", ":")).encode()).digest())


def certificate_thumbprint(certificate: x509.Certificate | None) -> str | None:
    """The thumbprint of a certificate's key, or None if there is no key that has one."""
    try:
        return None if certificate is None else thumbprint(certificate.public_key())
    except (ValueError, UnsupportedAlgorithm):
        return None


def pem_thumbprint(pem: bytes) -> str:
    """The thumbprint of the key in a certificate, a public or a private key. Raises BadKeyError."""
    key: object
    try:
        if b"CERTIFICATE-----" in pem:
            key = x509.load_pem_x509_certificate(pem).public_key()
        elif b"PRIVATE KEY-----" in pem:
            key = serialization.load_pem_private_key(pem, password=None).public_key()
        else:
            key = serialization.load_pem_public_key(pem)
    except TypeError:
        raise BadKeyError("it is encrypted; give its certificate or its public half") from None
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        raise BadKeyError("it is not a certificate or a key in PEM form") from None
    try:
        return thumbprint(key)
    except ValueError as error:
        raise BadKeyError(str(error)) from None


def _number(value: int, size: int = 0) -> str:
    return _base64url(value.to_bytes(size or (value.bit_length() + 7) // 8))


def _base64url(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()
