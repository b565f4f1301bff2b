"""Which of an issuer's tokens are tickets, and tickets that are bound to a key."""

import time
from dataclasses import replace

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import rsa
from jwt.utils import from_base64url_uint

from gateway.oidc.jwks import KeySet
from gateway.tickets import configmap
from gateway.tickets.carrier import MAX_TOKEN_BYTES, carried_ticket
from gateway.tickets.client_key import thumbprint
from gateway.tickets.issuers import Rule, TrustedIssuer, make_rule
from gateway.tickets.keys import SigningKey
from gateway.tickets.policy import Policy, PolicyError, TrustedKey
from gateway.tickets.ticket import UnverifiedToken, issue
from gateway.tickets.verify import Reason, TicketRefusedError, recheck, verify
from tests.oidc.provider import DEVELOPERS, Signer, many_groups
from tests.support import REPOSITORY

URL, SIGNER, KEY = "https://id.example", Signer(), SigningKey.generate()
PRINT = "k" * 43


def issuer(*rules, signer=SIGNER, name=URL, url=URL, **options):
    keys = KeySet.parse({"keys": [signer.jwk()]})
    return TrustedIssuer(name, url, rules or (DEVELOPERS,), keys=keys, **options)


POLICY = Policy().trust(TrustedKey(KEY.public)).trust_issuer(issuer())


def token(**claims):
    return SIGNER.sign(**{"iss": URL, "groups": ["dev"], **claims})


def check(text, policy=POLICY, **options):
    return verify(text, policy, "kubernetes", None, time.time(), **options)


def refusal(call, *arguments, **options):
    with pytest.raises(TicketRefusedError) as raised:
        call(*arguments, **options)
    return raised.value


@pytest.mark.parametrize(
    ("wanted", "claims", "fits"),
    [
        ("groups=dev", {"groups": "dev"}, True),
        ("groups=dev", {"groups": many_groups(600)}, True),
        ("groups=dev", {"groups": ["developers", "Dev", "dev ", ["dev"], {"dev": 1}]}, False),
        ("groups=dev", {"groups": "ops,dev"}, False),
        ("groups=dev", {"groups": {"dev": True}}, False),
        ("groups=dev", {"groups": None}, False),
        ("groups=dev groups=ops", {"groups": ["ops", "dev"]}, True),
        ("groups=dev ref=main", {"ref": "feature"}, False),
        ("project_id=42 protected=true", {"project_id": 42, "protected": True}, True),
        ("protected=1", {"protected": True}, False),
        ("kubernetes.io/namespace=argocd", {"kubernetes.io": {"namespace": "argocd"}}, True),
        ("https://acme.example/team=a", {"https://acme.example/team": "a"}, True),
        ("email=a@b", {"email": "a@b"}, True),
        ("email=a@b", {"email": "a@b", "email_verified": True}, True),
        ("email=a@b", {"email": "a@b", "email_verified": False}, False),
        ("email=a@b", {"email": "a@b", "email_verified": "false"}, False),
    ],
)
def test_a_claim_matches_exactly_or_as_a_member_of_a_list(wanted, claims, fits):
    rule = make_rule("kubegate", [pair.split("=") for pair in wanted.split()])
    policy = Policy().trust_issuer(issuer(rule))
    if fits:
        assert check(token(**claims), policy).subject == f"{URL}#alice"
    else:
        assert refusal(check, token(**claims), policy).reason is Reason.NOT_ALLOWED


def test_a_token_must_fit_one_rule_whole():
    policy = Policy().trust_issuer(issuer(DEVELOPERS, Rule("ci", (("repo", "app"),))))
    assert check(token(aud=["other", "ci"], repo="app"), policy)
    assert refusal(check, token(aud="ci"), policy).reason is Reason.NOT_ALLOWED


@pytest.mark.parametrize(
    ("claims", "reason"),
    [
        ({"iss": f"{URL}/"}, Reason.UNKNOWN_KEY),
        ({"header": {"kid": "other"}}, Reason.UNKNOWN_KEY),
        ({"aud": "kubernetes"}, Reason.NOT_ALLOWED),
        ({"age": 301}, Reason.EXPIRED),
        ({"age": -600}, Reason.NOT_YET_VALID),
        ({"exp": None}, Reason.BAD_CLAIMS),
        ({"sub": None}, Reason.BAD_CLAIMS),
        ({"cnf": {"x5t#S256": PRINT}}, Reason.BAD_CLAIMS),
        ({"cnf": {"jkt": PRINT}}, Reason.WRONG_CLIENT_KEY),
        ({"pad": "x" * MAX_TOKEN_BYTES}, Reason.MALFORMED),
        # A stranger's token must never count under a reason that raises an alert.
        ({"groups": None, "age": 301}, Reason.NOT_ALLOWED),
        ({"groups": None, "exp": None}, Reason.NOT_ALLOWED),
    ],
)
def test_each_fault_has_its_reason_and_no_sentence_gives_the_rules_away(claims, reason):
    refused = refusal(check, token(**claims))
    assert refused.reason is reason
    assert "dev" not in str(refused)


def test_a_forged_token_names_no_subject():
    forged = Signer().sign(URL, groups=["dev"], header={"kid": SIGNER.id})
    refused = refusal(check, forged)
    assert (refused.reason, refused.ticket) == (Reason.BAD_SIGNATURE, None)


def test_no_issuer_and_no_key_can_pose_as_another_issuers_subject():
    other = Signer()
    policy = POLICY.trust_issuer(issuer(signer=other, name="staging"))
    assert check(other.sign(URL, groups=["dev"]), policy).subject == "staging#alice"
    assert check(token(sub="staging#alice"), policy).subject == f"{URL}#staging#alice"
    posing = issue(KEY, f"{URL}#alice", "kubernetes", 60, time.time())
    assert refusal(check, posing, policy).reason is Reason.KEY_LIMIT
    with pytest.raises(ValueError, match="no #"):
        issuer(name=f"{URL}#a")
    with pytest.raises(PolicyError, match="trusted already"):
        policy.trust_issuer(issuer(name="twin"))


@pytest.mark.parametrize("holder", ["a" * 400, "line\nbreak", "\ud800"])
def test_any_subject_stays_distinct_and_can_be_revoked(holder):
    subject = check(token(sub=holder)).subject
    assert subject != check(token(sub=holder + "x")).subject
    stored = configmap.decode(configmap.encode(POLICY.revoke_subject(subject, time.time())))
    assert refusal(check, token(sub=holder, age=5), stored).reason is Reason.REVOKED


def test_a_refresh_does_not_undo_a_revocation_and_a_new_sign_in_does():
    now = time.time()
    policy = POLICY.revoke_subject(f"{URL}#alice", now - 10)
    assert refusal(check, token(auth_time=now - 60), policy).reason is Reason.REVOKED
    assert check(token(auth_time=now), policy)


def test_a_token_signed_again_is_still_the_revoked_one():
    first, second = (token(iat=1, exp=2**33) for _ in range(2))
    assert first != second
    policy = POLICY.revoke_ticket(check(first).id, 2**33)
    assert refusal(check, second, policy).reason is Reason.REVOKED


def test_a_connection_lasts_for_the_session_whatever_the_token_does():
    now, policy = time.time(), Policy().trust_issuer(issuer(session=3600))
    brief, long = check(token(), policy), check(token(lifetime=86400), policy)
    recheck(brief, policy, now + 3599, shown_at=now)
    recheck(brief, Policy().trust_issuer(issuer(signer=Signer())), now, shown_at=now)
    assert refusal(recheck, long, policy, now + 3600, shown_at=now).reason is Reason.EXPIRED
    narrowed = Policy().trust_issuer(issuer(Rule("kubegate", (("groups", "ops"),))))
    assert refusal(recheck, brief, narrowed, now, now).reason is Reason.NOT_ALLOWED
    assert refusal(recheck, brief, Policy(), now, now).reason is Reason.UNKNOWN_KEY


def test_replacing_the_keys_forgives_no_issuers_subject():
    revoked = check(text := token(age=5))
    for policy in (
        POLICY.revoke_subject(revoked.subject, time.time()),
        POLICY.revoke_ticket(revoked.id, 2**33),
    ):
        replaced = policy.replace_keys(TrustedKey(SigningKey.generate().public))
        assert refusal(check, text, replaced).reason is Reason.REVOKED


def test_a_stored_rule_without_its_claims_is_an_error_and_not_a_rule_for_everyone():
    document = POLICY.to_document()
    assert Policy.from_document(document) == POLICY
    rule = document["issuers"][0]["rules"][0]
    rule["claim"] = rule.pop("claims")
    with pytest.raises(PolicyError, match="'claims'"):
        Policy.from_document(document)


def test_a_bound_ticket_needs_its_key():
    bound = issue(KEY, "ada", "kubernetes", 60, time.time(), client_key=PRINT)
    assert check(bound, client_key=PRINT).client_key == PRINT
    for proven in (None, "j" * 43):
        assert refusal(check, bound, client_key=proven).reason is Reason.WRONG_CLIENT_KEY
    assert check(bound, replace(POLICY, issuers={}), client_key=PRINT)


def test_the_thumbprint_is_that_of_the_example_in_rfc_7638():
    modulus = from_base64url_uint(
        "0vx7agoebGcQSuuPiLJXZptN9nndrQmbXEps2aiAFbWhM78LhWx4cbbfAAtVT86zwu1RK7aPFFxuhDR1L6tSoc_BJE"
        "CPebWKRXjBZCiFV4n3oknjhMstn64tZ_2W-5JsGY4Hc5n9yBXArwl93lqt7_RN5w6Cf0h4QyQ5v-65YGjQR0_FDW2Q"
        "vzqY368QQMicAtaSqzs8KJZgnYb9c7d0zgdAZHzu6qMQvRL5hajrn1n91CbOpbISD08qNLyrdkt-bFTWhAI4vMQFh6"
        "WeZu0fM4lFd2NcRwr3XPksINHaQ-G_xBniIqbw0Ls1jF44-csFCur-kEgU8awapJzKnqDKgw"
    )
    key = rsa.RSAPublicNumbers(65537, modulus).public_key()
    assert thumbprint(key) == "NzbLsXh8uDCcd-6MNwXF4W_7noWXFZAfHkxZsRGC9Xs"


def test_the_samples_of_these_formats_are_read():
    samples = REPOSITORY / "tests/samples"
    people, cluster = configmap.decode_issuers((samples / "issuers-v1.json").read_text()).values()
    assert (people.session, people.subject_claim) == (8 * 3600, "email")
    assert people.rules == (Rule("kubernetes", (("groups", "dev"),)),)
    assert (cluster.name, len(cluster.keys), cluster.rules) == ("management", 1, (Rule("prod"),))
    chain = x509.load_pem_x509_certificates((samples / "carrier-of-ticket-v2.pem").read_bytes())
    bound = UnverifiedToken.parse(carried_ticket(chain)).ticket()
    assert (bound.subject, bound.client_key[:8]) == ("ada", "NzbLsXh8")
