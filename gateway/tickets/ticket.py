"""The ticket's format: a JWT, and the claims inside it. No error here quotes a ticket."""

import json
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from ipaddress import ip_network
from typing import Any, Self

import jwt

from gateway.tickets import fields
from gateway.tickets.keys import PublicKey, SigningKey
from kubegate.runtime.durations import flag_duration
from kubegate.wire.address import IPNetwork

VERSION = 1
"""The claim `ver`. A ticket without it is version 1, so any JWT library can issue one."""
BOUND_VERSION = 2
"""The `ver` of a ticket with `cnf`. Release 0.1.0 ignores that claim, and refuses this version."""

ISSUED_ID_PREFIX = "oidc-"
"""Starts the id of an identity provider's token."""

# Room for an RSA-4096 signature and over fifty IPv4 ranges, yet fits a request head in base64.
MAX_TICKET_BYTES = 4096

# A far-off expiry is no expiry. This is also how long a revocation must be remembered.
MAX_LIFETIME = 5 * 366 * 86400

_JWS = jwt.PyJWS()
_THUMBPRINT = re.compile(r"[A-Za-z0-9_-]{43}")


class BadTicketError(ValueError):
    """The text is not a ticket, or its claims are unusable."""


class EndlessTicketError(BadTicketError):
    """The ticket has no expiry, or one too far off to count."""


@dataclass(frozen=True)
class Ticket:
    """The claims of a ticket. It holds no signature, so it is safe to log and show."""

    id: str
    subject: str
    clusters: tuple[str, ...]
    key_id: str
    issued_at: float
    starts_at: float
    expires_at: float
    cidrs: tuple[IPNetwork, ...]
    """Where it may be used from. Empty means anywhere."""
    client_key: str | None = None
    """The thumbprint of the key that its holder must prove, if it is bound to one."""
    issuer: str | None = None
    """For an identity provider's token, that issuer's name."""
    rules: tuple[str, ...] = ()
    """The ids of the issuer's rules that the token fits."""
    signed_in_at: float | None = None
    """When its holder signed in at the issuer, if the token says."""

    @property
    def lifetime(self) -> float:
        return self.expires_at - self.issued_at


@dataclass(frozen=True, repr=False)
class UnverifiedToken:
    """A ticket's JWT, parsed but with its signature and claims not yet checked."""

    token: str
    key_id: str
    payload: bytes

    @classmethod
    def parse(cls, token: str) -> Self:
        """Take a token apart. Raises BadTicketError."""
        if len(token) > MAX_TICKET_BYTES:
            raise BadTicketError(f"it is longer than {MAX_TICKET_BYTES} bytes")
        try:
            parts = _JWS.decode_complete(token, options={"verify_signature": False})
            key_id = fields.name(parts["header"], "kid")
        except (jwt.PyJWTError, ValueError, RecursionError):
            raise BadTicketError("it is not a JWT with a key id") from None
        return cls(token, key_id, parts["payload"])

    def signed_by(self, key: PublicKey) -> bool:
        try:
            _JWS.decode_complete(self.token, key.material, algorithms=[key.algorithm])
        except jwt.PyJWTError:
            return False
        return True

    def ticket(self) -> Ticket:
        """Read the claims, without checking the signature. Raises BadTicketError."""
        try:
            claims = json.loads(self.payload)
        except (ValueError, RecursionError):
            claims = None
        if not isinstance(claims, dict):
            raise BadTicketError("its claims are not a JSON object")
        return _read_claims(claims, self.key_id)


def issue(
    key: SigningKey,
    subject: str,
    cluster_name: str,
    lifetime: float,
    now: float,
    cidrs: Iterable[IPNetwork] = (),
    client_key: str | None = None,
) -> str:
    """Sign a new ticket. Raises ValueError rather than make one that no gate would take.

    `client_key` is the thumbprint of a key to bind it to.
    """
    if not 1 <= lifetime <= MAX_LIFETIME:
        raise ValueError(f"a ticket must last from 1s to {flag_duration(MAX_LIFETIME)}")
    claims: dict[str, Any] = {
        "ver": VERSION,
        "jti": secrets.token_hex(12),
        "sub": fields.check_name(subject, "the subject"),
        "aud": fields.check_name(cluster_name, "the cluster name"),
        "iat": int(now),
        "exp": int(now) + int(lifetime),
    }
    if ranges := [str(cidr) for cidr in cidrs]:
        claims["cidrs"] = ranges
    if client_key is not None:
        claims |= {"ver": BOUND_VERSION, "cnf": {"jkt": client_key}}
        read_client_key(claims)
    token = jwt.encode(claims, key.material, key.public.algorithm, {"kid": key.public.id})
    if len(token) > MAX_TICKET_BYTES:
        raise ValueError(f"the ticket would be over {MAX_TICKET_BYTES} bytes; name fewer ranges")
    return token


def is_thumbprint(text: str) -> bool:
    return _THUMBPRINT.fullmatch(text) is not None


def read_client_key(claims: fields.Fields) -> str:
    """The key's thumbprint in the claim `cnf` (RFC 7800, RFC 9449). Raises ValueError."""
    confirmation = claims.get("cnf")
    thumbprint = confirmation.get("jkt") if isinstance(confirmation, dict) else None
    if isinstance(thumbprint, str) and is_thumbprint(thumbprint):
        return thumbprint
    raise ValueError("'cnf' must hold a key's SHA-256 thumbprint as 'jkt'")


def _read_claims(claims: fields.Fields, key_id: str) -> Ticket:
    version = claims.get("ver", VERSION)
    if version != VERSION and not (version == BOUND_VERSION and "cnf" in claims):
        raise BadTicketError(f"its version is not {VERSION}, or {BOUND_VERSION} with 'cnf'")
    if claims.get("exp") is None:
        raise EndlessTicketError("it never expires")
    try:
        issued_at = fields.seconds(claims, "iat")
        ticket = Ticket(
            id=fields.name(claims, "jti"),
            subject=fields.name(claims, "sub"),
            clusters=_read_audience(claims),
            key_id=key_id,
            issued_at=issued_at,
            starts_at=max(issued_at, fields.seconds(claims, "nbf") if "nbf" in claims else 0),
            expires_at=fields.seconds(claims, "exp"),
            cidrs=_read_cidrs(claims),
            client_key=read_client_key(claims) if "cnf" in claims else None,
        )
    except ValueError as error:
        raise BadTicketError(f"its claim {error}") from None
    if ticket.lifetime > MAX_LIFETIME:
        raise EndlessTicketError(f"it lasts longer than {flag_duration(MAX_LIFETIME)}")
    return ticket


def _read_audience(claims: fields.Fields) -> tuple[str, ...]:
    """RFC 7519 allows one name or a list."""
    audience = claims.get("aud")
    names = audience if isinstance(audience, list) and audience else [audience]
    return tuple(fields.check_name(name, "'aud'") for name in names)


def _read_cidrs(claims: fields.Fields) -> tuple[IPNetwork, ...]:
    if "cidrs" not in claims:
        return ()
    try:
        cidrs = tuple(ip_network(text) for text in fields.strings(claims, "cidrs"))
    except ValueError:
        cidrs = ()
    if not cidrs:  # An issuer that meant to bind the ticket must not get an unbound one.
        raise ValueError("'cidrs' must be a list of one or more address ranges")
    return cidrs
