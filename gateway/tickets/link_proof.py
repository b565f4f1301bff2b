"""Checks the proof in a proxy's hello, which `kubegate.link.proof` describes and makes."""

from gateway.oidc.jwks import VerifyingKey
from gateway.oidc.token import Token, TokenError
from gateway.tickets.client_key import thumbprint
from kubegate.link.proof import PROOF_TYPE


def proven_key(proof: str | None, expected_claims: dict[str, str]) -> str | None:
    """The thumbprint of the key that signed this connection's claims, or None if none did."""
    if not proof:
        return None
    try:
        token = Token.parse(proof)
    except TokenError:
        return None
    if token.header.get("typ") != PROOF_TYPE or token.claims != expected_claims:
        return None
    key = VerifyingKey.parse(token.header.get("jwk"))
    return thumbprint(key.material) if key and token.signed_by(key) else None
