"""The `proof` in a proxy's hello, that it holds the key to which its ticket is bound.

It is a JWS that has the public key in its header, and signs a value that only the two ends of this
TLS connection share (RFC 8446, section 7.5). So it is worth nothing on another connection.
"""

from typing import Any

from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from kubegate.wire.tls import TlsSocket

PROOF_TYPE = "kubegate-link-proof"
_LABEL = b"EXPORTER-kubegate-link-proof"
_ECDSA = {"secp256r1": "ES256", "secp384r1": "ES384", "secp521r1": "ES512"}


def proof_claims(tls: TlsSocket) -> dict[str, str]:
    """What a proof on this connection must sign. Ask before the socket becomes an End."""
    return {"exporter": tls.export_secret(_LABEL).hex()}


def signing_algorithm(key: object) -> str | None:
    """The JWS algorithm for a private key, or None if it cannot make a proof."""
    if isinstance(key, ec.EllipticCurvePrivateKey):
        return _ECDSA.get(key.curve.name)
    if isinstance(key, ed25519.Ed25519PrivateKey):
        return "EdDSA"
    return "PS256" if isinstance(key, rsa.RSAPrivateKey) and key.key_size >= 2048 else None


def make_proof(tls: TlsSocket, key: Any) -> str | None:
    """Sign this connection with a private key. Returns None if `key` is none that can."""
    if (algorithm := signing_algorithm(key)) is None:
        return None
    import jwt  # Only a proxy with a bound ticket needs it.

    jwk = jwt.get_algorithm_by_name(algorithm).to_jwk(key.public_key(), as_dict=True)
    return jwt.encode(proof_claims(tls), key, algorithm, {"typ": PROOF_TYPE, "jwk": jwk})
