"""A real gate that trusts an identity provider."""

import time
from contextlib import suppress
from dataclasses import replace

import pytest

from demo.client import ConnectRefusedError
from gateway.oidc.jwks import KeySet
from gateway.tickets.client_key import generate_client_key
from gateway.tickets.issuer_keys import FETCH_BURST, SAVED_KEYS, SECONDS_PER_FETCH
from kubegate.link.control import RefusedError
from tests.gate.rig import rig, status
from tests.gate.test_links import connect, greet, reaches_api_server  # noqa: F401
from tests.oidc.provider import Signer, many_groups, provider
from tests.support import eventually, is_closed, stopped


@pytest.fixture(scope="module")
def r():
    with rig() as made:
        yield made


def issuers(r):
    return {row["name"]: row["state"] for row in r.table("issuers")}


@pytest.fixture
def idp(r, tmp_path):
    with provider(tmp_path) as made:
        url = made.url
        r.change_policy(lambda policy: policy.trust_issuer(made.trusted()))
        eventually(lambda: issuers(r).get(url) == "current", "the issuer's keys")
        yield made
        r.change_policy(lambda policy: policy.untrust_issuer(url, force=True))


def opened(r, token):
    """A connection through the door, or None while the gate refuses."""
    with suppress(ConnectRefusedError):
        return r.door(token)


def test_hundreds_of_groups_pass_by_header_by_carrier_and_on_a_link(r, idp, connect):  # noqa: F811
    token = idp.token(groups=many_groups(600))
    assert len(token) > 31_000
    assert status(r.holder(token)) == 200
    assert status(r.holder(None, shows=r.carrying(token))) == 200
    assert status(r.holder(None, shows=r.carrying(token, generate_client_key()))) == 200
    greet(link := connect(), token)
    assert reaches_api_server(link)
    with pytest.raises(RefusedError, match="lacks the claims"):
        greet(connect(), idp.token(groups=["guests"]))
    assert token.split(".")[2] not in r.gate.log()


def test_the_gate_follows_a_rotation_and_open_connections_stay(r, idp):
    earlier = idp.token()
    with r.holder(earlier) as client:
        assert client.get("/version").status == 200
        idp.rotate()
        eventually(lambda: opened(r, idp.token()), "the new key").close()
        assert opened(r, earlier) is None
        assert (client.get("/version").status, client.connections) == (200, 1)


def test_no_token_steers_or_multiplies_the_fetches(r, idp, tmp_path):
    began, stranger = time.monotonic(), Signer()
    with provider(tmp_path / "other") as other:
        assert opened(r, other.token()) is None
        pointers = {"jku": f"{other.url}/keys", "x5u": f"{other.url}/keys"}
        for _ in range(FETCH_BURST + 1):
            assert opened(r, stranger.sign(idp.url, groups="dev", header=pointers)) is None
        assert other.server.accepted == 0
    allowed = FETCH_BURST + (time.monotonic() - began + 2) / SECONDS_PER_FETCH
    assert 1 < idp.asked.count("/keys") <= allowed + 1


def test_a_token_of_an_issuer_with_fixed_keys_causes_no_fetch_from_its_namesake(r, idp):
    signer = Signer()
    twin = replace(idp.trusted(), name="twin", keys=KeySet.parse({"keys": [signer.jwk()]}))
    r.change_policy(lambda policy: policy.trust_issuer(twin))
    eventually(lambda: "twin" in issuers(r), "the second issuer")
    asked = len(idp.asked)
    assert status(r.holder(signer.sign(idp.url, groups="dev"))) == 200
    assert len(idp.asked) == asked
    r.change_policy(lambda policy: policy.untrust_issuer("twin"))


def test_the_saved_keys_serve_a_gate_that_starts_while_the_issuer_is_down(r, idp):
    folder = r.host.state_dir("gate") / SAVED_KEYS
    key_id, url, token = idp.signer.id, idp.url, idp.token()

    def saved():
        with suppress(FileNotFoundError):
            return any(key_id in file.read_text() for file in folder.glob("[!.]*.json"))

    eventually(saved, "the saved keys")
    with stopped(idp.server):
        r.gate.restart().wait_ready()
        eventually(lambda: issuers(r).get(url) == "unreachable", "the failed fetch")
        assert status(r.holder(token)) == 200
        assert "the last ones stay in use" in str(r.gate.status()["warnings"])
        assert r.gate.metric("kubegate_gate_issuers_failing") == 1
    r.change_policy(lambda policy: policy.untrust_issuer(url, force=True))
    eventually(lambda: saved() is False, "a withdrawn issuer's keys to be deleted")


def test_a_connection_outlasts_its_token_and_ends_with_its_session(r, idp):
    def briefly():
        token = idp.token(lifetime=2)
        return (sock := opened(r, token)) and (token, sock)

    token, sock = eventually(briefly, "a token that is used in time")
    eventually(lambda: (late := opened(r, token)) is None or late.close(), "its expiry")
    cut = r.gate.metric("kubegate_gate_cut_connections_total")
    r.revoke("nobody")  # Any change makes the gate review its connections.
    eventually(lambda: r.events("ticket policy changed", revocations=1), "the review")
    assert r.gate.metric("kubegate_gate_cut_connections_total") == cut
    r.change_policy(lambda policy: policy.trust_issuer(idp.trusted(session=1)))
    assert is_closed(sock)


def test_revoking_a_subject_and_withdrawing_the_issuer_end_connections(r, idp):
    url = idp.url
    ada, bob = r.door(idp.token(sub="ada", age=5)), r.holder(idp.token(sub="bob"))
    assert bob.get("/version").status == 200
    r.revoke(f"{url}#ada")
    assert is_closed(ada)
    assert (bob.get("/version").status, bob.connections) == (200, 1)
    bob.close()
    bob = r.door(idp.token(sub="bob"))
    r.change_policy(lambda policy: policy.untrust_issuer(url, force=True))
    assert is_closed(bob)
    assert opened(r, idp.token(sub="bob")) is None
