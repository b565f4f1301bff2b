"""The identity providers whose tokens count as tickets, and which of their tokens do."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from gateway.oidc.jwks import KeySet
from gateway.oidc.token import Token
from gateway.oidc.urls import https_address
from gateway.tickets import fields
from gateway.tickets.ticket import ISSUED_ID_PREFIX, BadTicketError, Ticket, read_client_key
from kubegate.runtime.durations import flag_duration

# Each gate process fetches each issuer's keys, and tries its rules one by one.
MAX_ISSUERS = 32
MAX_RULES = 256
DEFAULT_SESSION = 12 * 3600  # A working day, like a ticket's default lifetime.
MAX_SESSION = 30 * 86400
MAX_ISSUER_LENGTH = 200  # With a digest of the holder's name, it still fits a subject.

SUBJECT_SEPARATOR = "#"  # As in Kubernetes' own user names. No issuer's name may hold it.


@dataclass(frozen=True)
class Rule:
    """An audience, and the claims that a token for it must all have."""

    audience: str
    claims: tuple[tuple[str, str], ...] = ()
    """Names and values, sorted. With none, every token for the audience is admitted."""

    def __str__(self) -> str:
        wanted = " and ".join(f"{name}={value}" for name, value in self.claims)
        return f"audience {self.audience}, {wanted or 'any subject'}"

    def admits(self, token: Token) -> bool:
        return self.audience in token.audiences and all(
            value in claim_values(token, name) for name, value in self.claims
        )


@dataclass(frozen=True)
class TrustedIssuer:
    """An issuer of OpenID Connect tokens, where its keys are, and the rules for its tokens."""

    name: str
    """What its subjects start with. It is the URL, unless the operator chose another."""
    url: str
    """Its tokens' `iss`."""
    rules: tuple[Rule, ...]
    """A token must fit one of them."""
    session: float = DEFAULT_SESSION
    """How long a connection lasts from when it showed its token."""
    subject_claim: str = "sub"
    ca: str = field(default="", repr=False)
    """The CAs of its HTTPS server as PEM, in place of the gate host's."""
    jwks_url: str = ""
    """Where its keys are, in place of discovery."""
    keys: KeySet | None = None
    """Its keys themselves, in which case nothing is fetched."""

    def __post_init__(self) -> None:
        """Raises ValueError."""
        for what, text in (("URL", self.url), ("name", self.name)):
            if len(text) > MAX_ISSUER_LENGTH or SUBJECT_SEPARATOR in text:
                raise ValueError(
                    f"an issuer's {what} may have {MAX_ISSUER_LENGTH} characters at most, and no #"
                )
        if not 1 <= self.session <= MAX_SESSION:
            raise ValueError(f"a session must last from 1s to {flag_duration(MAX_SESSION)}")
        if not 1 <= len(self.rules) <= MAX_RULES:
            raise ValueError(f"an issuer must have 1 to {MAX_RULES} rules")
        if self.keys is None:
            try:
                https_address(self.jwks_url or self.url)
            except ValueError as error:
                what = "the key set" if self.jwks_url else "the issuer"
                raise ValueError(f"{what} cannot be asked: {error}") from None

    @cached_property
    def digest(self) -> str:
        """A short text that differs whenever anything in this entry does."""
        return _digest(json.dumps(self.to_document()))[:16]

    @cached_property
    def rule_ids(self) -> dict[str, Rule]:
        """The rules, by a name that an open connection can keep in place of its token."""
        return {
            _digest(json.dumps([self.url, self.subject_claim, rule.audience, rule.claims])): rule
            for rule in self.rules
        }

    def ticket_of(self, token: Token) -> Ticket:
        """Read a token of this issuer, without checking it. Raises BadTicketError."""
        fitting = tuple(id for id, rule in self.rule_ids.items() if rule.admits(token))
        return read_token(token, self.name, self.subject_claim, fitting)

    def to_document(self) -> dict[str, Any]:
        entry = {
            "name": self.name,
            "url": self.url,
            "rules": [
                {"audience": rule.audience, "claims": [list(pair) for pair in rule.claims]}
                for rule in self.rules
            ],
            "session_seconds": float(self.session),
            "subject_claim": self.subject_claim,
            "ca": self.ca,
            "jwks_url": self.jwks_url,
            "jwks": self.keys and self.keys.to_document(),
        }
        return {key: value for key, value in entry.items() if value}

    @classmethod
    def from_document(cls, entry: fields.Fields) -> Self:
        """Raises ValueError."""
        rules, ca, jwks_url = entry.get("rules"), entry.get("ca", ""), entry.get("jwks_url", "")
        if not isinstance(rules, list):
            raise ValueError("'rules' must be a list")
        if not (isinstance(ca, str) and isinstance(jwks_url, str)):
            raise ValueError("'ca' and 'jwks_url' must be strings")
        return cls(
            name=fields.name(entry, "name"),
            url=fields.name(entry, "url"),
            rules=tuple(map(_read_rule, rules)),
            session=fields.seconds(entry, "session_seconds"),
            subject_claim=fields.name(entry, "subject_claim"),
            ca=ca,
            jwks_url=jwks_url,
            keys=KeySet.parse(entry["jwks"]) if "jwks" in entry else None,
        )


def make_rule(audience: object, claims: Iterable[tuple[object, object]]) -> Rule:
    """Raises ValueError."""
    pairs = {
        (fields.check_name(name, "a claim's name"), fields.check_name(value, "a claim's value"))
        for name, value in claims
    }
    return Rule(fields.check_name(audience, "the audience"), tuple(sorted(pairs)))


def claim_values(token: Token, name: str) -> list[str]:
    """A claim's value, or the members of its list, as text.

    A name that the token lacks is read as a path, such as `kubernetes.io/namespace`. A mail
    address that the token itself calls unverified counts as absent.
    """
    if name == "email" and token.claims.get("email_verified", True) not in (True, "true"):
        return []
    value: object = token.claims
    for step in [name] if name in token.claims else name.split("/"):
        value = value.get(step) if isinstance(value, dict) else None
    members = value if isinstance(value, list) else [value]
    return [
        member if isinstance(member, str) else json.dumps(member)
        for member in members
        if isinstance(member, str | int)
    ]


def read_token(
    token: Token, issuer: str, subject_claim: str = "sub", rules: tuple[str, ...] = ()
) -> Ticket:
    """An issuer's token as a ticket, without checking it. Raises BadTicketError."""
    claims, holders = token.claims, claim_values(token, subject_claim)
    if len(holders) != 1 or not holders[0]:
        raise BadTicketError(f"its claim '{subject_claim}' is missing, or is not verified")
    try:
        issued_at = fields.seconds(claims, "iat")
        return Ticket(
            id=token_id(token.text),
            subject=_subject(issuer, holders[0]),
            clusters=tuple(map(_shortened, token.audiences[:8])),
            key_id=_shortened(token.key_id or ""),
            issued_at=issued_at,
            starts_at=max(issued_at, fields.seconds(claims, "nbf") if "nbf" in claims else 0),
            expires_at=fields.seconds(claims, "exp"),
            cidrs=(),
            client_key=read_client_key(claims) if "cnf" in claims else None,
            issuer=issuer,
            rules=rules,
            signed_in_at=fields.seconds(claims, "auth_time") if "auth_time" in claims else None,
        )
    except ValueError as error:
        raise BadTicketError(f"its claim {error}") from None


def token_id(text: str) -> str:
    """The id of an issuer's token, many of which have no `jti`.

    It leaves the signature out, because a holder can write the same signature in other ways.
    """
    return ISSUED_ID_PREFIX + _digest(text.rpartition(".")[0])[:24]


def _subject(issuer: str, holder: str) -> str:
    return _shortened(f"{issuer}{SUBJECT_SEPARATOR}{holder}")


def _shortened(text: str) -> str:
    """Text that is fit for a log and a revocation. If it had to change, it ends in a digest."""
    if len(text) <= fields.MAX_NAME_LENGTH and text.isprintable():
        return text
    ending = f"~{_digest(text)[:32]}"
    start = text[: fields.MAX_NAME_LENGTH - len(ending)]
    return "".join(c if c.isprintable() else "?" for c in start) + ending


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def _read_rule(entry: object) -> Rule:
    # 'claims' is required, so that a misspelt list does not admit everybody.
    claims = entry.get("claims") if isinstance(entry, dict) else None
    if not isinstance(entry, dict) or not isinstance(claims, list):
        raise ValueError("each rule must be an object with a list named 'claims'")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in claims):
        raise ValueError("each claim must be a list of a name and a value")
    return make_rule(entry.get("audience"), claims)
