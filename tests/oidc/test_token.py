import base64
import hmac
import json
import time

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from gateway.oidc.jwks import MAX_KEYS, KeySet, KeySetError
from gateway.oidc.token import TokenError, UnknownKeyError, verify
from tests.oidc.provider import Signer

URL = "https://id.example"


def check(token, *jwks):
    return verify(token, KeySet.parse({"keys": list(jwks)}), "kubegate", time.time(), [URL])


def encoded(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


@pytest.mark.parametrize(
    "algorithm", ["RS256", "RS512", "PS256", "ES256", "ES384", "ES512", "EdDSA"]
)
def test_each_public_key_algorithm_verifies(algorithm):
    signer = Signer(algorithm)
    assert check(signer.sign(URL), Signer().jwk(), signer.jwk())["sub"] == "alice"


def test_a_key_that_names_its_algorithm_takes_no_other():
    signer = Signer("PS256")
    with pytest.raises(TokenError, match="signature"):
        check(signer.sign(URL), signer.jwk(alg="RS256"))


@pytest.mark.parametrize("algorithm", ["none", "HS256", None, ["RS256"], {}])
def test_a_token_cannot_choose_an_algorithm_without_a_private_key(algorithm):
    signer = Signer("RS256")
    public = signer.material.public_key().public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    header = encoded(json.dumps({"alg": algorithm, "kid": signer.id}).encode())
    signed = f"{header}.{signer.sign(URL).split('.')[1]}"
    for signature in ("", encoded(hmac.digest(public, signed.encode(), "sha256"))):
        with pytest.raises(TokenError):
            check(f"{signed}.{signature}", signer.jwk())


def test_a_key_in_the_tokens_own_header_counts_for_nothing():
    trusted, other = Signer(), Signer()
    with pytest.raises(UnknownKeyError):
        check(other.sign(URL, header={"jwk": other.jwk()}), trusted.jwk())
    with pytest.raises(TokenError, match="signature"):
        check(other.sign(URL, header={"jwk": other.jwk(), "kid": trusted.id}), trusted.jwk())


def test_a_token_need_not_name_its_key():
    signer = Signer()
    assert check(signer.sign(URL, header={"kid": None}), Signer("EdDSA").jwk(), signer.jwk())


@pytest.mark.parametrize(
    ("claims", "cause"),
    [
        ({"iss": URL + "/"}, "another issuer"),
        ({"aud": "kubegate-2"}, "audience"),
        ({"aud": None}, "audience"),
        ({"age": 301}, "expired"),
        ({"age": -600}, "not valid yet"),
        ({"nbf": 2**40}, "not valid yet"),
        ({"exp": None}, "'exp'"),
        ({"exp": float("nan")}, "'exp'"),
        ({"exp": float("inf")}, "'exp'"),
    ],
)
def test_a_refusal_names_its_cause(claims, cause):
    signer = Signer()
    with pytest.raises(TokenError, match=cause):
        check(signer.sign(**{"iss": URL, **claims}), signer.jwk())


def test_unusable_keys_are_left_out_and_private_members_are_dropped():
    good = Signer()
    unusable = [
        {"kty": "oct", "k": "c2VjcmV0"},
        Signer("RS256", rsa.generate_private_key(65537, 1024)).jwk(),
        Signer().jwk(use="enc"),
        Signer().jwk(alg="HS256"),
        Signer().jwk(x="AAAA"),
        Signer().jwk(kid=7),
        {"kty": "RSA"},
        "key",
    ]
    keys = KeySet.parse(json.dumps({"keys": [*unusable, good.jwk(private=True)]}).encode())
    assert keys.to_document() == {"keys": [good.jwk()]}


@pytest.mark.parametrize(
    "document", [b"<html>", b"[]", b'{"keys": []}', {"keys": [Signer().jwk()] * (MAX_KEYS + 1)}]
)
def test_a_document_without_usable_keys_is_an_error(document):
    with pytest.raises(KeySetError):
        KeySet.parse(document)
