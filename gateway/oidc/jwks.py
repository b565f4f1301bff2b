"""An issuer's public keys, as a JSON Web Key Set (RFC 7517). This module does no I/O."""

import json
from dataclasses import dataclass, field
from typing import Any, Self

import jwt
from cryptography.exceptions import UnsupportedAlgorithm

# Microsoft Entra publishes about ten keys, and most issuers two or three.
MAX_KEYS = 64
# RFC 7518 section 3.3 sets the least. The most bounds what a stranger's token costs to refuse.
MIN_RSA_BITS, MAX_RSA_BITS = 2048, 8192

# By key type and curve. No symmetric algorithm is here, so a public key is never taken as a secret.
_ALGORITHMS: dict[tuple[str, str | None], tuple[str, ...]] = {
    ("RSA", None): ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512"),
    ("EC", "P-256"): ("ES256",),
    ("EC", "P-384"): ("ES384",),
    ("EC", "P-521"): ("ES512",),
    ("OKP", "Ed25519"): ("EdDSA",),
}
_PUBLIC_MEMBERS = ("kty", "kid", "alg", "crv", "n", "e", "x", "y")


class KeySetError(ValueError):
    """The document is not a key set, or holds no key that can check a token."""


@dataclass(frozen=True)
class VerifyingKey:
    """One public key, and the algorithms with which it may have signed."""

    jwk: dict[str, str] = field(repr=False)
    """Its public members alone, whatever else was published with them."""
    algorithms: tuple[str, ...]
    material: Any = field(repr=False, compare=False)

    @property
    def id(self) -> str | None:
        return self.jwk.get("kid")

    @classmethod
    def parse(cls, entry: object) -> Self | None:
        """Read a JWK. Returns None for one that is damaged, weak, or not meant for signatures."""
        if not isinstance(entry, dict) or entry.get("use", "sig") != "sig":
            return None
        jwk = {name: entry[name] for name in _PUBLIC_MEMBERS if name in entry}
        if not all(isinstance(value, str) for value in jwk.values()):
            return None
        possible = _ALGORITHMS.get((jwk.get("kty", ""), jwk.get("crv")), ())
        algorithms = tuple(name for name in possible if jwk.get("alg", name) == name)
        if not algorithms:
            return None
        try:
            material = jwt.PyJWK(jwk, algorithms[0]).key
        except (jwt.PyJWTError, ValueError, UnsupportedAlgorithm):
            return None
        if jwk["kty"] == "RSA" and not MIN_RSA_BITS <= material.key_size <= MAX_RSA_BITS:
            return None
        return cls(jwk, algorithms, material)


@dataclass(frozen=True)
class KeySet:
    """The keys with which one issuer signs."""

    keys: tuple[VerifyingKey, ...] = ()

    def __len__(self) -> int:
        return len(self.keys)

    @classmethod
    def parse(cls, document: object) -> Self:
        """Read a JWKS, as bytes or decoded. Unusable keys are left out. Raises KeySetError."""
        if isinstance(document, bytes):
            try:
                document = json.loads(document)
            except (ValueError, RecursionError):
                raise KeySetError("it is not JSON") from None
        entries = document.get("keys") if isinstance(document, dict) else None
        if not isinstance(entries, list):
            raise KeySetError("it is not a JSON Web Key Set, which has a list named 'keys'")
        if len(entries) > MAX_KEYS:
            raise KeySetError(f"it has more than {MAX_KEYS} keys")
        if keys := tuple(filter(None, map(VerifyingKey.parse, entries))):
            return cls(keys)
        raise KeySetError(
            f"it has no signing key that is ECDSA, Ed25519, or RSA of {MIN_RSA_BITS} bits or more"
        )

    def to_document(self) -> dict[str, Any]:
        return {"keys": [key.jwk for key in self.keys]}

    def named(self, key_id: str | None) -> list[VerifyingKey]:
        """The keys that a token's `kid` may mean. A token or a key without an id matches any."""
        return [key for key in self.keys if key_id is None or key.id in (key_id, None)]
