"""The parsers that an outsider reaches at the door and in a link's hello, as functions of bytes.

Signed input is signed here, so that the fuzzer gets past the signature. Anyone can do the same with
an issuer such as GitHub.
"""

import json
from contextlib import suppress

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding
from jwt.utils import base64url_encode

from gateway.gate.door import parse_door_head, ticket_in
from gateway.gate.renewals import DoorRenewal
from gateway.oidc.jwks import KeySet
from gateway.tickets import configmap
from gateway.tickets.carrier import carried_ticket, make_carrier
from gateway.tickets.client_key import certificate_thumbprint
from gateway.tickets.issuers import TrustedIssuer, make_rule
from gateway.tickets.link_proof import proven_key
from gateway.tickets.policy import Policy
from gateway.tickets.renewal import CLIENT_KEY_HEADER, SOURCE_HEADER
from gateway.tickets.verify import verify
from kubegate.link.proof import PROOF_TYPE
from tests.oidc.provider import Signer

_URL, _NOW = "https://id.example", 1_800_000_000
_SIGNER = Signer("EdDSA", Ed25519PrivateKey.from_private_bytes(bytes(32)))
_SIGNER.id = "key"
_JWKS = {"keys": [_SIGNER.jwk(), Signer("ES256").jwk(alg="ES256"), Signer("RS256").jwk(use="sig")]}
_RULES = (make_rule("gate", [("groups", "dev"), ("k8s.io/namespace", "ci")]), make_rule("all", []))
_ISSUER = TrustedIssuer(_URL, _URL, _RULES, subject_claim="email", keys=KeySet.parse(_JWKS))
_POLICY = Policy().trust_issuer(_ISSUER).revoke_subject(f"{_URL}#ada", 1)
_THUMBPRINT = "k" * 43
_PROVEN = {"exporter": "00"}

HEADER = json.dumps(
    {"alg": "EdDSA", "kid": "key", "typ": PROOF_TYPE, "jwk": _SIGNER.jwk()}
).encode()
CLAIMS = json.dumps(
    {
        "iss": _URL,
        "aud": ["gate"],
        "email": "ada",
        "email_verified": True,
        "iat": _NOW,
        "nbf": _NOW,
        "auth_time": _NOW,
        "exp": _NOW + 300,
        "groups": ["dev"],
        "k8s.io": {"namespace": "ci"},
        "cnf": {"jkt": _THUMBPRINT},
    }
).encode()
JWKS = json.dumps(_JWKS).encode()
ISSUERS = json.dumps(configmap.issuers_document(_POLICY.issuers)).encode()
CARRIER = x509.load_pem_x509_certificate(make_carrier("a.b.c")).public_bytes(Encoding.DER)
RENEWAL = (
    "POST /kubegate/renewal HTTP/1.1\r\nProxy-Authorization: Basic dDphLmIuYw==\r\n"
    f"{CLIENT_KEY_HEADER}: {_THUMBPRINT}\r\n{SOURCE_HEADER}: 2001:db8::1\r\n\r\n"
).encode()


def signed(header, claims):
    body = base64url_encode(header) + b"." + base64url_encode(claims)
    return body + b"." + base64url_encode(_SIGNER.material.sign(body))


def token(data):
    """What is admitted must be fit for a log, and for a revocation that every release reads."""
    ticket = verify(data.decode("latin-1"), _POLICY, "c", None, _NOW, client_key=_THUMBPRINT)
    assert ticket.subject.startswith(f"{_URL}#")
    return configmap.decode(configmap.encode(Policy().revoke_subject(ticket.subject, _NOW)))


def token_claims(data):
    return token(signed(HEADER, data))


def token_header(data):
    return token(signed(data, CLAIMS))


def link_proof(data):
    return proven_key(signed(data, json.dumps(_PROVEN).encode()).decode(), _PROVEN)


def carrier(data):
    """The door takes a certificate that `cryptography` cannot load as not shown."""
    certificate = None
    with suppress(ValueError, x509.InvalidVersion):
        certificate = x509.load_der_x509_certificate(data)
    return certificate and (certificate_thumbprint(certificate), carried_ticket([certificate]))


def renewal(data):
    if parsed := parse_door_head(data):
        head, _ = parsed
        key, source = (head.headers.get(name, "") for name in (CLIENT_KEY_HEADER, SOURCE_HEADER))
        taken = DoorRenewal.parse(ticket_in(head), key, source)
        assert DoorRenewal.parse(taken.token, taken.client_key, taken.address_text) == taken
    return parsed
