"""The verdict on a ticket, with bytes and a clock alone."""

import base64
import hmac
import json
from ipaddress import ip_address, ip_network

import jwt
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed448, rsa
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.tickets.keys import BadKeyError, PublicKey, SigningKey
from gateway.tickets.policy import Policy, TrustedKey
from gateway.tickets.ticket import MAX_LIFETIME, issue
from gateway.tickets.verify import CLOCK_LEEWAY_SECONDS, Reason, TicketRefusedError, recheck, verify

NOW = 1_800_000_000
HOUR = 3600
KEY = SigningKey.generate()
OTHER_KEY = SigningKey.generate()
POLICY = Policy().trust(TrustedKey(KEY.public))
SOURCE = ip_address("203.0.113.7")
CLAIMS = {"sub": "operator", "aud": "prod", "iat": NOW, "exp": NOW + HOUR, "jti": "one"}
ABSENT = object()

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=20),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner),
    max_leaves=5,
)


def encode(data):
    data = data if isinstance(data, bytes) else json.dumps(data).encode()
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def sign(payload, key=KEY, **header):
    """As an issuer other than ours would, with no check on what it signs."""
    text = f"{encode({'alg': 'EdDSA', 'kid': KEY.public.id, **header})}.{encode(payload)}"
    return f"{text}.{encode(key.material.sign(text.encode()))}"


def signed(**changes):
    return sign({key: value for key, value in {**CLAIMS, **changes}.items() if value is not ABSENT})


def admitted(token, policy=POLICY, source=SOURCE, now=NOW):
    return verify(token, policy, "prod", source, now)


def refusal(token, **circumstances):
    with pytest.raises(TicketRefusedError) as caught:
        admitted(token, **circumstances)
    sentence = str(caught.value)
    assert sentence.isascii()
    assert sentence.isprintable()
    assert not any(part in sentence for part in token.split(".") if len(part) > 16)
    return caught.value


def private_pem(material, encryption=None):
    return material.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        encryption or serialization.NoEncryption(),
    )


@pytest.mark.parametrize(
    ("algorithm", "material"),
    [
        ("EdDSA", KEY.material),
        ("ES256", ec.generate_private_key(ec.SECP256R1())),
        ("RS256", rsa.generate_private_key(65537, 2048)),
    ],
)
def test_each_kind_of_key_signs_tickets_that_pass(algorithm, material):
    key = SigningKey.parse(private_pem(material))
    token = issue(key, "operator", "prod", HOUR, NOW)
    policy = Policy().trust(TrustedKey(PublicKey.parse(key.public.pem.encode())))
    ticket = admitted(token, policy)
    assert jwt.get_unverified_header(token)["alg"] == algorithm
    assert (ticket.subject, ticket.expires_at) == ("operator", NOW + HOUR)
    assert ticket.key_id == key.public.id


@pytest.mark.parametrize(
    ("pem", "complaint"),
    [
        (private_pem(rsa.generate_private_key(65537, 1024)), "2048 bits"),
        (private_pem(ec.generate_private_key(ec.SECP384R1())), "P-256"),
        (private_pem(ed448.Ed448PrivateKey.generate()), "Ed25519"),
        (private_pem(KEY.material, serialization.BestAvailableEncryption(b"x")), "encrypted"),
        (KEY.public.pem.encode(), "private half"),
        (b"", "PEM"),
    ],
    ids=["short-rsa", "p384", "ed448", "encrypted", "public", "empty"],
)
def test_unusable_signing_keys_are_named(pem, complaint):
    with pytest.raises(BadKeyError, match=complaint):
        SigningKey.parse(pem)


def test_a_private_key_is_never_taken_for_a_public_one():
    with pytest.raises(BadKeyError, match="private key"):
        PublicKey.parse(KEY.private_pem() + KEY.public.pem.encode())


def test_no_ticket_says_that_one_is_needed():
    refused = refusal("")
    assert refused.reason is Reason.MISSING
    assert "a ticket is needed" in str(refused)


def test_tickets_without_a_valid_signature_all_get_one_sentence():
    header, payload, signature = signed(exp=NOW - 1).split(".")
    as_hmac = f"{encode({'alg': 'HS256', 'kid': KEY.public.id})}.{payload}"
    mac = hmac.digest(KEY.public.pem.encode(), as_hmac.encode(), "sha256")
    tokens = {
        f"{encode({'alg': 'none', 'kid': KEY.public.id})}.{payload}.": Reason.BAD_SIGNATURE,
        f"{header}.{payload}.": Reason.BAD_SIGNATURE,
        f"{header}.{encode(CLAIMS)}.{signature}": Reason.BAD_SIGNATURE,
        f"{as_hmac}.{encode(mac)}": Reason.BAD_SIGNATURE,
        sign(CLAIMS, alg="ES256"): Reason.BAD_SIGNATURE,
        sign(CLAIMS, OTHER_KEY): Reason.BAD_SIGNATURE,
        issue(OTHER_KEY, "operator", "prod", HOUR, NOW): Reason.UNKNOWN_KEY,
        sign(CLAIMS, kid=["list"]): Reason.MALFORMED,
        sign(CLAIMS, crit=["unheard-of"]): Reason.MALFORMED,
        f"{header}.{payload}": Reason.MALFORMED,
        f"{encode(b'[' * 2900)}.{payload}.": Reason.MALFORMED,
        signed(padding="x" * 4096): Reason.MALFORMED,
    }
    refusals = [refusal(token) for token in tokens]
    assert [refused.reason for refused in refusals] == list(tokens.values())
    assert len({str(refused) for refused in refusals}) == 1
    assert all(refused.ticket is None for refused in refusals)


@pytest.mark.parametrize(
    ("changes", "reason", "says"),
    [
        ({"iat": NOW - HOUR, "exp": NOW}, Reason.EXPIRED, "expired on 2027-01-15 08:00:00 UTC"),
        ({"exp": ABSENT}, Reason.ENDLESS, "never expires"),
        ({"exp": NOW + MAX_LIFETIME + 1}, Reason.ENDLESS, "longer than 1830d"),
        ({"exp": float("inf")}, Reason.BAD_CLAIMS, "'exp'"),
        ({"exp": float("nan")}, Reason.BAD_CLAIMS, "'exp'"),
        ({"exp": str(NOW + HOUR)}, Reason.BAD_CLAIMS, "'exp'"),
        ({"aud": "staging"}, Reason.WRONG_CLUSTER, "'staging' and this is 'prod'"),
        ({"aud": "production"}, Reason.WRONG_CLUSTER, "--cluster-name prod"),
        ({"aud": "pröd"}, Reason.WRONG_CLUSTER, r"pr\xf6d"),
        ({"aud": "x\r\nHeader: y"}, Reason.BAD_CLAIMS, "'aud'"),
        ({"aud": []}, Reason.BAD_CLAIMS, "'aud'"),
        ({"nbf": NOW + 600}, Reason.NOT_YET_VALID, "not valid before 2027-01-15 08:10:00 UTC"),
        ({"iat": ABSENT}, Reason.BAD_CLAIMS, "'iat'"),
        ({"jti": ABSENT}, Reason.BAD_CLAIMS, "'jti'"),
        ({"sub": ""}, Reason.BAD_CLAIMS, "'sub'"),
        ({"ver": 2}, Reason.BAD_CLAIMS, "version"),
        ({"cidrs": []}, Reason.BAD_CLAIMS, "'cidrs'"),
        ({"cidrs": "203.0.113.0/24"}, Reason.BAD_CLAIMS, "'cidrs'"),
        ({"cidrs": ["2001:db8::/32"]}, Reason.WRONG_SOURCE, "from your address 203.0.113.7"),
    ],
)
def test_a_signed_ticket_is_told_what_is_wrong_and_what_to_do(changes, reason, says):
    refused = refusal(signed(**changes))
    problem, advice = str(refused).split("; ", 1)
    assert refused.reason is reason
    assert says in f"{problem}; {advice}"
    assert "ask" in advice or "wait" in advice


def test_unknown_claims_and_a_list_of_clusters_are_fine():
    assert admitted(signed(aud=["staging", "prod"], iss="ci")).id == "one"


def test_the_issuers_clock_may_run_ahead_by_the_leeway():
    assert admitted(signed(), now=NOW - CLOCK_LEEWAY_SECONDS)
    assert refusal(signed(), now=NOW - CLOCK_LEEWAY_SECONDS - 1).reason is Reason.NOT_YET_VALID


def test_a_bound_ticket_needs_a_known_source_in_its_ranges():
    ranges = [ip_network("203.0.113.0/24"), ip_network("2001:db8::/32")]
    token = issue(KEY, "operator", "prod", HOUR, NOW, ranges)
    assert admitted(token)
    assert admitted(token, source=ip_address("2001:db8::1"))
    assert refusal(token, source=ip_address("203.0.114.7")).reason is Reason.WRONG_SOURCE
    assert "load balancer" in str(refusal(token, source=None))
    assert admitted(signed(), source=None)


def test_a_limited_key_signs_only_within_its_limits():
    policy = Policy().trust(TrustedKey(KEY.public, max_lifetime=HOUR, subject_prefix="ci-"))
    assert admitted(signed(sub="ci-deploy"), policy)
    assert "start with 'ci-'" in str(refusal(signed(), policy=policy))
    assert "1h at most" in str(refusal(signed(sub="ci-deploy", exp=NOW + HOUR + 1), policy=policy))
    postdated = signed(sub="ci-deploy", iat=NOW + 99 * HOUR, exp=NOW + 100 * HOUR, nbf=NOW)
    assert refusal(postdated, policy=policy).reason is Reason.NOT_YET_VALID


def test_a_key_file_does_not_lift_the_clusters_limits():
    policy = Policy().trust(TrustedKey(KEY.public, subject_prefix="ci-"))
    assert refusal(signed(), policy=policy.with_own_keys([KEY.public])).reason is Reason.KEY_LIMIT


def test_revoking_a_ticket_spares_the_subjects_others():
    policy = POLICY.revoke_ticket("one", NOW + HOUR)
    assert refusal(signed(), policy=policy).reason is Reason.REVOKED
    assert admitted(signed(jti="two"), policy)


def test_revoking_a_subject_takes_what_it_holds_so_far():
    policy = POLICY.revoke_subject("operator", NOW)
    assert refusal(signed(), policy=policy).reason is Reason.REVOKED
    assert admitted(signed(iat=NOW + 1), policy)
    assert admitted(signed(sub="operator-2"), policy)


@pytest.mark.parametrize(
    ("policy", "now", "reason"),
    [
        (POLICY, NOW + HOUR, Reason.EXPIRED),
        (POLICY.revoke_ticket("one", NOW + HOUR), NOW, Reason.REVOKED),
        (POLICY.untrust(KEY.public.id, force=True), NOW, Reason.UNKNOWN_KEY),
        (POLICY.trust(TrustedKey(KEY.public, max_lifetime=60)), NOW, Reason.KEY_LIMIT),
    ],
)
def test_an_admitted_ticket_can_lose_its_standing(policy, now, reason):
    ticket = admitted(signed())
    recheck(ticket, POLICY, NOW + HOUR - 1)
    with pytest.raises(TicketRefusedError) as caught:
        recheck(ticket, policy, now)
    assert (caught.value.reason, caught.value.ticket) == (reason, ticket)


@settings(derandomize=True, deadline=None)
@given(st.text() | st.lists(st.binary(max_size=30).map(encode), max_size=4).map(".".join))
def test_any_text_is_refused(token):
    assert refusal(token).ticket is None


@settings(derandomize=True, deadline=None)
@given(st.dictionaries(st.sampled_from(["alg", "kid", "crit", "b64", "typ", "jwk"]), json_values))
def test_any_header_under_a_strangers_signature_is_refused(header):
    assert refusal(sign(CLAIMS, OTHER_KEY, **header)).ticket is None


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.sampled_from([*CLAIMS, "nbf", "cidrs", "ver"]), json_values)
def test_any_signed_claim_gives_a_ticket_or_a_refusal(claim, value):
    try:
        ticket = admitted(signed(**{claim: value}))
    except TicketRefusedError:
        return
    assert ticket.issued_at <= NOW + CLOCK_LEEWAY_SECONDS
    assert NOW < ticket.expires_at <= ticket.issued_at + MAX_LIFETIME
    assert (ticket.subject + ticket.id).isprintable()


def test_a_ticket_cut_short_at_any_byte_is_refused():
    token = signed()
    assert all(refusal(token[:length]).ticket is None for length in range(len(token)))
