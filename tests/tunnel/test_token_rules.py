"""Whom a verified ServiceAccount token makes an agent, and for how long."""

from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from gevent import GreenletExit

from gateway.tunnel import token_login
from gateway.tunnel.token_login import (
    MAX_KEYS_AGE_SECONDS,
    MAX_UNWATCHED_SECONDS,
    TokenAgent,
    TokenLogin,
)
from gateway.tunnel.token_rules import (
    Account,
    LoginError,
    check_role,
    holder_of,
    project_pod,
    revocation,
)
from kubegate.cluster.api import ApiError
from kubegate.wire.http_connect import Head
from tests.oidc.provider import Signer
from tests.tunnel.hosted import ACCOUNT, NAMESPACE, agent_pod, claims_of

OURS = Account(NAMESPACE, ACCOUNT)
NOON = 1_700_000_000
AT_NOON = "2023-11-14T22:13:20Z"


def holder(pod):
    return holder_of(claims_of(pod, "uid"), OURS)


@pytest.mark.parametrize("text", ["agent", "a/b/c", "system:serviceaccount:a:b", "A/b", "a/", ""])
def test_an_account_is_written_with_its_namespace(text):
    with pytest.raises(ValueError, match="is not NAMESPACE/NAME"):
        Account.parse(text)


def test_another_workloads_token_is_refused():
    claims = claims_of(agent_pod("a", "w1"), "uid")
    for other in (Account(NAMESPACE, "default"), Account("default", ACCOUNT)):
        with pytest.raises(LoginError, match="not the tunnel's --agent-service-account"):
            holder_of(claims, other)


@pytest.mark.parametrize("bound", [None, "text", {}, {"serviceaccount": {"uid": "uid"}}])
def test_a_token_that_is_bound_to_no_pod_is_refused(bound):
    claims = claims_of(agent_pod("a", "w1"), "uid") | {"kubernetes.io": bound}
    with pytest.raises(LoginError, match="bound to no pod"):
        holder_of(claims, OURS)


@pytest.mark.parametrize("owner", ["ReplicaSet", "Job", "StatefulSet"])
def test_only_a_daemon_sets_pod_is_a_node_though_every_token_names_one(owner):
    pod = agent_pod("a", "w1", owner)
    check_role(holder(pod), project_pod(pod), as_relay=True)
    with pytest.raises(LoginError, match="start this one with --relay"):
        check_role(holder(pod), project_pod(pod), as_relay=False)


@pytest.mark.parametrize("change", [{"controller": False}, {"apiVersion": "example.com/v1"}])
def test_a_look_alike_owner_is_no_daemon_set(change):
    pod = agent_pod("a", "w1")
    pod["metadata"]["ownerReferences"][0] |= change
    assert not project_pod(pod).of_daemon_set


def test_a_nodes_agent_cannot_become_a_relay_or_another_node():
    pod = agent_pod("a", "w1")
    check_role(holder(pod), project_pod(pod), as_relay=False)
    with pytest.raises(LoginError, match="without --relay"):
        check_role(holder(pod), project_pod(pod), as_relay=True)
    for node in ("w2", ""):
        claimed = holder({**pod, "spec": {"nodeName": node}})
        with pytest.raises(LoginError, match="does not name its pod's node"):
            check_role(claimed, project_pod(pod), as_relay=False)


def test_a_token_lasts_as_long_as_its_pod_and_account():
    pod = agent_pod("a", "w1")
    assert revocation(holder(pod), "uid", project_pod(pod), NOON) is None
    for account in (None, "made again"):
        assert "ServiceAccount" in revocation(holder(pod), account, project_pod(pod), NOON)
    finished = project_pod(pod | {"status": {"phase": "Failed"}})
    for record in (None, finished, project_pod(agent_pod("a", "w1"))):
        assert "pod a has ended" in revocation(holder(pod), "uid", record, NOON)


def test_a_terminating_pod_counts_until_its_grace_period_ends():
    pod = agent_pod("a", "w1")
    pod["metadata"]["deletionTimestamp"] = AT_NOON
    assert revocation(holder(pod), "uid", project_pod(pod), NOON - 1) is None
    assert revocation(holder(pod), "uid", project_pod(pod), NOON + 1)


def test_no_token_counts_once_the_watches_have_long_been_broken(monkeypatch):
    now, pod = [0.0], agent_pod("a", "w1")
    monkeypatch.setattr(token_login, "monotonic", lambda: now[0])
    login, agents = TokenLogin(None, OURS, "kubegate"), {"a": TokenAgent(holder(pod), False, 0)}
    login._pods._complete({f"{NAMESPACE}/a": project_pod(pod)})
    login._accounts._complete({str(OURS): "uid"})
    assert login.revoked(agents) == []
    login._pods.problem, now[0] = "the API server answered 403", MAX_UNWATCHED_SECONDS - 1
    assert login.revoked(agents) == []
    now[0] += 1
    assert login.revoked(agents) == [("a", "the tunnel has lost track of the agents' pods")]


def test_no_token_is_admitted_while_the_keys_are_too_old(monkeypatch):
    now, pod, signer, api = [1000.0], agent_pod("a", "w1"), Signer(), Mock()
    monkeypatch.setattr(token_login, "monotonic", lambda: now[0])
    monkeypatch.setattr(
        token_login, "gevent", SimpleNamespace(sleep=Mock(side_effect=GreenletExit))
    )
    login, keys = TokenLogin(api, OURS, "kubegate"), {"keys": [signer.jwk()]}
    login._pods._complete({f"{NAMESPACE}/a": project_pod(pod)})
    login._accounts._complete({str(OURS): "uid"})
    token = signer.sign("https://kubernetes.default.svc", **claims_of(pod, "uid"))
    request = Head("CONNECT", "tunnel:1", {"authorization": f"Bearer {token}"})

    def fetch_once(answer):
        api.get.side_effect = [answer]
        with suppress(GreenletExit):  # At the pause that follows each fetch.
            login._keep_fetching_keys()

    fetch_once(keys)
    now[0] += MAX_KEYS_AGE_SECONDS
    fetch_once(ApiError(503, "it is down"))
    assert login._check(request).name == "w1"
    now[0] += 1
    with pytest.raises(LoginError, match="cannot check tokens") as refusal:
        login._check(request)
    assert refusal.value.status == 503
    assert "it is down" in login.problem
    fetch_once(keys)
    assert (login._check(request).name, login.problem) == ("w1", None)
