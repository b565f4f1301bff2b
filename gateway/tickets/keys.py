"""The keys that sign tickets. A key's type fixes its algorithm; a ticket never chooses it."""

import hashlib
from dataclasses import dataclass, field
from typing import Self

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

# RFC 7518 section 3.3.
MIN_RSA_BITS = 2048

_Public = ed25519.Ed25519PublicKey | ec.EllipticCurvePublicKey | rsa.RSAPublicKey
_Private = ed25519.Ed25519PrivateKey | ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey
_SPKI = serialization.PublicFormat.SubjectPublicKeyInfo
_BEGIN = b"-----BEGIN"
_UNSUPPORTED = "the key must be Ed25519, ECDSA P-256 or RSA"


class BadKeyError(ValueError):
    """The key cannot sign or check tickets. The message never quotes the key."""


@dataclass(frozen=True)
class PublicKey:
    """The public half of a signing key, which gates use to check tickets."""

    id: str
    """A ticket's `kid`: the first 16 hex digits of the SHA-256 of the key's DER form."""
    algorithm: str
    pem: str = field(repr=False)
    material: _Public = field(repr=False, compare=False)

    @classmethod
    def parse(cls, pem: bytes) -> Self:
        first, *others = cls.parse_all(pem)
        if others:
            raise BadKeyError("it holds more than one key")
        return first

    @classmethod
    def parse_all(cls, pem: bytes) -> list[Self]:
        """Read every key in a PEM file. Raises BadKeyError, also if there is none."""
        if b"PRIVATE KEY" in pem:
            raise BadKeyError("it is a private key, and gates take only the public half (.pub)")
        blocks = pem.split(_BEGIN)[1:] or [b""]
        return [cls._parse_block(_BEGIN + block) for block in blocks]

    @classmethod
    def _parse_block(cls, pem: bytes) -> Self:
        try:
            material = serialization.load_pem_public_key(pem)
        except (ValueError, UnsupportedAlgorithm):
            raise BadKeyError("it is not a public key in PEM form") from None
        if not isinstance(material, _Public):
            raise BadKeyError(_UNSUPPORTED)
        return cls.of(material)

    @classmethod
    def of(cls, material: _Public) -> Self:
        der = material.public_bytes(serialization.Encoding.DER, _SPKI)
        pem = material.public_bytes(serialization.Encoding.PEM, _SPKI).decode()
        return cls(hashlib.sha256(der).hexdigest()[:16], _algorithm(material), pem, material)


@dataclass(frozen=True)
class SigningKey:
    """A private key that signs tickets."""

    public: PublicKey
    material: _Private = field(repr=False)

    @classmethod
    def generate(cls) -> Self:
        material = ed25519.Ed25519PrivateKey.generate()
        return cls(PublicKey.of(material.public_key()), material)

    @classmethod
    def parse(cls, pem: bytes) -> Self:
        if b"PUBLIC KEY" in pem and b"PRIVATE KEY" not in pem:
            raise BadKeyError("it is a public key, and signing takes the private half")
        try:
            material = serialization.load_pem_private_key(pem, password=None)
        except TypeError:
            raise BadKeyError("it is encrypted; pass the decrypted key through a pipe") from None
        except (ValueError, UnsupportedAlgorithm):
            raise BadKeyError("it is not a private key in PEM form") from None
        if not isinstance(material, _Private):
            raise BadKeyError(_UNSUPPORTED)
        return cls(PublicKey.of(material.public_key()), material)

    def private_pem(self) -> bytes:
        return self.material.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )


def _algorithm(material: _Public) -> str:
    if isinstance(material, ed25519.Ed25519PublicKey):
        return "EdDSA"
    if isinstance(material, rsa.RSAPublicKey):
        if material.key_size < MIN_RSA_BITS:
            raise BadKeyError(f"an RSA key needs {MIN_RSA_BITS} bits or more")
        return "RS256"
    if isinstance(material.curve, ec.SECP256R1):
        return "ES256"
    raise BadKeyError(_UNSUPPORTED)
