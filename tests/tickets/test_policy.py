"""The policy's stored form, its housekeeping, and the samples that every release must read."""

import json
from ipaddress import ip_address

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from gateway.tickets import configmap
from gateway.tickets.policy import KEEP_SPENT_SECONDS, Admission, Policy, PolicyError
from gateway.tickets.store import SAVED_POLICY, PolicyStore
from gateway.tickets.ticket import MAX_LIFETIME
from gateway.tickets.verify import verify
from tests.support import REPOSITORY
from tests.tickets.test_verify import json_values

SAMPLES = REPOSITORY / "tests" / "samples"
THEN = 1_700_000_000
TEXT = configmap.text_of(yaml.safe_load((SAMPLES / "configmap-v1.yaml").read_text()))
JOINING = ip_address("2001:db8::14")


def test_the_sample_configmap_admits_the_sample_ticket():
    policy = configmap.decode(TEXT)
    token = (SAMPLES / "ticket-v1.jwt").read_text().strip()
    ticket = verify(token, policy, "prod", ip_address("203.0.113.7"), THEN)
    (key,) = policy.keys.values()
    assert (ticket.subject, ticket.lifetime) == ("ci-deploy", 3600)
    assert (key.name, key.max_lifetime, key.subject_prefix) == ("ci", 3600, "ci-")
    assert policy.revoked_tickets == {"5f0c1e9a7b3d4c2e8a6f1b0d": THEN + 3600}
    assert policy.revoked_subjects == {"operator": THEN}
    assert policy.admitted == {JOINING: Admission(THEN + 3600, control_plane=True)}
    assert configmap.encode(policy) == TEXT


def test_the_sample_saved_copy_is_the_same_policy_and_can_mend_the_configmap(tmp_path):
    saved = (SAMPLES / "policy-v1.json").read_text()
    (tmp_path / SAVED_POLICY).write_text(saved)
    assert PolicyStore([], tmp_path).policy == configmap.decode(saved) == configmap.decode(TEXT)


def test_an_admission_ends_on_time():
    policy = configmap.decode(TEXT)
    assert policy.admits(JOINING, THEN + 3599)
    assert not policy.admits(JOINING, THEN + 3600)
    assert not policy.admits(JOINING + 1, THEN)


def test_entries_go_only_once_they_can_no_longer_matter():
    policy = configmap.decode(TEXT)
    assert policy.pruned(THEN + 3599 + KEEP_SPENT_SECONDS) == policy
    later = policy.pruned(THEN + MAX_LIFETIME)
    assert (later.revoked_tickets, later.admitted) == ({}, {})
    assert later.revoked_subjects == policy.revoked_subjects
    assert policy.pruned(THEN + MAX_LIFETIME + KEEP_SPENT_SECONDS) == Policy(keys=policy.keys)


def test_a_second_revocation_never_shortens_the_first():
    policy = Policy().revoke_subject("operator", 200).revoke_ticket("one", 200)
    assert policy.revoke_subject("operator", 100).revoke_ticket("one", 100) == policy


def test_a_full_policy_is_refused_with_a_cure():
    def holding(count):
        return Policy(revoked_tickets={f"{number:024x}": THEN for number in range(count)})

    assert len(configmap.decode(configmap.encode(holding(14_000))).revoked_tickets) == 14_000
    with pytest.raises(PolicyError, match=r"is full.*--ticket-key.*replace the signing key"):
        configmap.encode(holding(20_000))


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('"version": 1', '"version": 2', "version"),
        ("revoked_tickets", "revoked_ticket", "'revoked_tickets' is not a list"),
        ("MCow", "AAAA", r"keys\[0\].*not a public key"),
        ("BEGIN PUBLIC", "BEGIN PRIVATE", "private key"),
        ('seconds": 3600', 'seconds": "1h"', "max_lifetime_seconds"),
        ("2001:db8::14", "2001:db8::/32", r"admitted\[0\]"),
        ("true", '"yes"', "control_plane"),
        (f'"revoked_at": {THEN}', '"revoked_at": NaN', "revoked_at"),
    ],
)
def test_one_bad_entry_rejects_the_whole_and_is_named(old, new, complaint):
    assert old in TEXT
    with pytest.raises(PolicyError, match=complaint):
        configmap.decode(TEXT.replace(old, new))


def test_a_policy_cut_short_at_any_byte_is_rejected():
    for length in range(len(TEXT.rstrip())):
        with pytest.raises(PolicyError):
            configmap.decode(TEXT[:length])


@given(st.data(), json_values)
def test_any_value_in_any_place_is_rejected_or_survives_a_round_trip(data, value):
    document = json.loads(TEXT)
    entries = [document, *(found[0] for found in document.values() if isinstance(found, list))]
    entry = data.draw(st.sampled_from(entries))
    entry[data.draw(st.sampled_from(list(entry)))] = value
    try:
        policy = configmap.decode(json.dumps(document))
    except PolicyError:
        return
    assert configmap.decode(configmap.encode(policy)) == policy
