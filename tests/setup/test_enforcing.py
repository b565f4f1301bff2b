"""Whether `setup` lets a gate enforce, by who could then get in."""

from types import SimpleNamespace

import pytest

from cli.setup import live, preflight
from gateway.tickets import configmap
from gateway.tickets.policy import Policy
from tests.tickets.test_issued import POLICY

ONLY_ISSUERS = Policy(issuers=POLICY.issuers)


@pytest.mark.parametrize(
    ("policy", "tables", "refusal"),
    [
        (Policy(), {}, "no ticket key is trusted"),
        (POLICY, {"issuers": [{"keys": 0}]}, None),
        (ONLY_ISSUERS, {"issuers": [{"keys": 0}, {"keys": 2}]}, None),
        (ONLY_ISSUERS, {"issuers": [{"keys": 0}]}, "has the keys of none"),
        (ONLY_ISSUERS, {"audit": []}, "has the keys of none"),  # A gate of release 0.1.0.
    ],
)
def test_enforcing_needs_a_key_or_an_issuer_whose_keys_the_gate_has(
    monkeypatch, policy, tables, refusal
):
    monkeypatch.setattr(configmap, "read", lambda _: policy)
    monkeypatch.setattr(live, "daemon_report", lambda _: {"tables": tables})
    node = SimpleNamespace(cluster=SimpleNamespace(api=None), nodes=[])
    findings = list(preflight.enforcing_is_safe(node, SimpleNamespace(has_own_keys=False)))
    assert [refusal in str(finding) for finding in findings] == [True] * bool(refusal)
