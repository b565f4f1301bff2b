"""Checks an issuer's signed JWT. This module does no I/O, and no error in it quotes a token."""

import json
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

import jwt

from gateway.oidc.jwks import KeySet, VerifyingKey

# How far the issuer's clock may run ahead of ours. Expiry gets no such grace.
CLOCK_LEEWAY_SECONDS = 60
# A token names its key unless the issuer has only one. This leaves room for a rotation.
MAX_KEYS_TRIED = 4

_JWS = jwt.PyJWS()


class TokenError(ValueError):
    """The token is refused."""


class UnknownKeyError(TokenError):
    """The key set lacks the token's key. A fresher one may have it."""


@dataclass(frozen=True, repr=False)
class Token:
    """A JWT that has been taken apart. Believe nothing in it before `check_signature`."""

    text: str
    header: dict[str, Any]
    claims: dict[str, Any]

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises TokenError. The caller bounds the length."""
        try:
            parts = _JWS.decode_complete(text, options={"verify_signature": False})
            claims = json.loads(parts["payload"])
        except (jwt.PyJWTError, ValueError, RecursionError):
            raise TokenError("it is not a JWT") from None
        if not isinstance(claims, dict):
            raise TokenError("its claims are not a JSON object")
        return cls(text, parts["header"], claims)

    @property
    def key_id(self) -> str | None:
        return self.header.get("kid")  # PyJWT has seen to it that this is a string.

    @property
    def issuer(self) -> str | None:
        issuer = self.claims.get("iss")
        return issuer if isinstance(issuer, str) else None

    @property
    def audiences(self) -> list[str]:
        """RFC 7519 allows one name or a list."""
        audience = self.claims.get("aud")
        names = audience if isinstance(audience, list) else [audience]
        return [name for name in names if isinstance(name, str)]

    def signed_by(self, key: VerifyingKey) -> bool:
        """Only the key says which algorithms count. Keys and URLs in the header are never used."""
        try:
            _JWS.decode_complete(self.text, key.material, algorithms=key.algorithms)
        except (jwt.PyJWTError, TypeError):
            return False
        return True

    def check_signature(self, keys: KeySet) -> None:
        """Raises UnknownKeyError, or another TokenError."""
        named = keys.named(self.key_id)
        if not named:
            raise UnknownKeyError("it is not signed by a key that its issuer publishes")
        if not any(map(self.signed_by, named[:MAX_KEYS_TRIED])):
            raise TokenError("its signature is wrong")


def verify(
    text: str, keys: KeySet, audience: str, now: float, issuers: Collection[str] | None = None
) -> dict[str, Any]:
    """Check a token's signature, audience and times, and return its claims. Raises TokenError.

    With `issuers`, its `iss` must be one of them.
    """
    token = Token.parse(text)
    token.check_signature(keys)
    if issuers is not None and token.issuer not in tuple(issuers):
        raise TokenError("it is another issuer's")
    if audience not in token.audiences:
        raise TokenError(f"it is not for the audience {audience}")
    if now >= _time(token, "exp"):
        raise TokenError("it has expired")
    starts = [_time(token, name) for name in ("iat", "nbf") if name in token.claims]
    if max(starts, default=0) > now + CLOCK_LEEWAY_SECONDS:
        raise TokenError("it is not valid yet; check the clocks")
    return token.claims


def _time(token: Token, name: str) -> float:
    value = token.claims.get(name)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise TokenError(f"its claim '{name}' is missing or is not a time")
    return value
