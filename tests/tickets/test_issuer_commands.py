"""`ticket trust-issuer` and the commands around it, also beside those of release 0.1.0."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from gateway.tickets import configmap
from gateway.tickets.client_key import generate_client_key, pem_thumbprint
from gateway.tickets.store import PolicyStore
from kubegate.cluster.api import Api
from kubegate.runtime.tasks import Tasks
from tests.gate.test_upgrade import released  # noqa: F401
from tests.oidc.provider import many_groups, provider
from tests.support import eventually, stopped

DEV = ("--audience", "kubegate", "--claim", "groups=dev")


@pytest.fixture
def idp(tmp_path):
    with provider(tmp_path / "provider") as made:
        yield made


@pytest.fixture
def api(stack):
    return Api.from_kubeconfig(stack.kubeconfig)


@pytest.fixture
def ticket(kubegate, stack, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(stack.kubeconfig))
    return lambda *arguments, **options: kubegate("ticket", *arguments, **options)


@pytest.fixture
def trust(ticket, idp):
    def run(*flags, code=0):
        return ticket("trust-issuer", idp.url, "--ca-file", idp.authority.cert, *flags, code=code)

    return run


def inspect(ticket, token, code=0):
    Path("token").write_text(token + "\r\n")
    return json.loads(ticket("inspect", "--ticket-file=token", "--check", "--json", code=code).out)


def test_the_life_of_an_issuer(ticket, trust, idp):
    assert "is not trusted" in inspect(ticket, idp.token(), code=1)["refusal"]
    trust(*DEV, "--session=8h", "--subject-claim=email")
    trust("--audience=ci", "--claim=repo=acme/app")
    listed = ticket("list").out
    for expected in (idp.url, "sessions of 8h", "groups=dev", "audience ci, repo=acme/app"):
        assert expected in listed

    ada = idp.token(email="ada@example.com", groups=many_groups(600), age=5)
    assert inspect(ticket, ada)["subject"] == f"{idp.url}#ada@example.com"
    assert "groups=dev" in inspect(ticket, idp.token(groups=[]), code=1)["refusal"]
    assert "ends no token" in ticket("revoke", "--subject=ada@example.com").err
    ticket("revoke", f"--subject={idp.url}#ada@example.com")
    assert "revoked" in inspect(ticket, ada, code=1)["refusal"]
    inspect(ticket, bob := idp.token(email="bob@example.com"))
    ticket("revoke", "--ticket-file=token")
    assert "revoked" in inspect(ticket, bob, code=1)["refusal"]

    assert "no such rule" in ticket("untrust-issuer", idp.url, "--claim=repo=x", code=1).err
    left = ticket("untrust-issuer", idp.url, "--claim=repo=acme/app").out
    assert ("groups=dev" in left, "acme/app" in left) == (True, False)
    assert "untrust-issuer" in ticket("untrust", idp.url, code=2).err
    assert "--force" in ticket("untrust-issuer", idp.url, code=1).err
    ticket("untrust-issuer", f"{idp.url}/", "--force")
    assert "Trusted issuers: none" in ticket("list").out


def test_admitting_everyone_takes_a_flag_and_narrowing_takes_replace(trust, api, idp, monkeypatch):
    assert "--any-subject" in trust("--audience=kubegate", code=2).err
    with monkeypatch.context() as patch:
        patch.setenv("KUBEGATE_ANY_SUBJECT", "true")
        trust("--audience=kubegate", code=2)
    trust("--audience=kubegate", "--any-subject")
    assert "--replace" in trust(*DEV).err
    assert trust(*DEV, "--replace").err == ""
    assert configmap.read(api).issuers == {idp.url: idp.trusted()}


def test_a_slip_changes_nothing_and_is_named(ticket, trust, idp, api):
    Path("junk").write_text("junk")
    ca = ("--ca-file", idp.authority.cert)
    for arguments, code, cause in [
        ((f"{idp.url}/", *DEV, *ca), 1, f"the issuer is {idp.url},"),
        ((f"{idp.url}/.well-known/openid-configuration", *DEV), 2, f"itself: {idp.url}\n"),
        ((idp.url.replace("https", "http"), *DEV), 2, "https://HOST"),
        ((idp.url, "--audience=a", "--claim=groups"), 2, "NAME=VALUE"),
        ((idp.url, "--audience=a", "--claim=repo="), 2, "NAME=VALUE"),
        ((idp.url, *DEV, "--any-subject"), 2, "not both"),
        ((idp.url, *DEV, "--session=90d"), 2, "a session must last"),
        ((idp.url, *DEV, "--ca-file=junk"), 2, "not valid PEM"),
        ((idp.url, *DEV, "--jwks-file=junk"), 2, "not JSON"),
    ]:
        assert cause in ticket("trust-issuer", *arguments, code=code).err
    with stopped(idp.server):
        assert "--skip-check" in trust(*DEV, code=1).err
        assert not configmap.read(api).issuers
        trust(*DEV, "--skip-check")


def test_what_would_match_nothing_gets_a_warning(ticket, trust):
    for claims in (["sub=repo:acme/*"], ["groups=dev,ops"], ["ref=a", "ref=b"]):
        assert "add a rule each" in trust("--audience=a", *(f"--claim={c}" for c in claims)).err
    assert "not its jti" in ticket("revoke", "--id=0b5e1c1e-7c1b-4d0a-9c55-3d6c1f0a9e11").err
    assert ticket("revoke", f"--id=oidc-{'0' * 24}").err == ""


def test_only_public_material_reaches_the_configmap(ticket, idp, stack):
    Path("both.pem").write_bytes(idp.authority.key.read_bytes() + idp.authority.cert.read_bytes())
    private = idp.signer.jwk(private=True)
    Path("jwks").write_text(json.dumps({"keys": [private]}), encoding="utf-16")
    ticket("trust-issuer", idp.url, *DEV, "--ca-file=both.pem")
    ticket("trust-issuer", "kubernetes/serviceaccount", *DEV, "--jwks-file=jwks", "--name=mgmt")
    stored = ticket("list", "--json").out
    assert ("PRIVATE" in stored, private["d"] in stored) == (False, False)
    assert len(configmap.decode(stored).issuers) == 2
    token = idp.signer.sign("kubernetes/serviceaccount", groups="dev")
    assert inspect(ticket, token)["subject"] == "mgmt#alice"


def test_a_ticket_is_bound_to_a_certificate_or_a_key(ticket, stack):
    Path("own.key").write_bytes(key := generate_client_key())
    issue = ("issue", "--key", stack.plan.ticket_key, "--subject=ada", "--client-key")
    ticket("trust", stack.plan.ticket_key.with_suffix(".pub"))
    assert inspect(ticket, ticket(*issue, "own.key").out)["client_key"] == pem_thumbprint(key)
    by_certificate = inspect(ticket, ticket(*issue, stack.operator.cert).out)
    assert by_certificate["client_key"] == pem_thumbprint(stack.operator.key.read_bytes())
    assert "is the signing key" in ticket(*issue, stack.plan.ticket_key, code=2).err
    assert "not a certificate or a key" in ticket(*issue, "token", code=2).err


def test_broken_issuers_hold_up_no_revocation(stack, api, trust, idp, tmp_path):
    trust(*DEV)
    tasks, store = Tasks(), PolicyStore([], tmp_path)
    store.start(tasks, api)
    try:
        eventually(lambda: PolicyStore([], tmp_path).policy.issuers, "the saved copy")
        revoked = configmap.encode(configmap.Policy().revoke_ticket("stolen", 2**33))
        data = {"issuers.json": "{", "policy.json": revoked}
        stack.store.patch("configmaps", "kubegate", {"data": data}, "kube-system")
        eventually(lambda: "stolen" in store.policy.revoked_tickets, "the revocation")
        assert list(store.policy.issuers) == [idp.url]
        assert "issuers.json is not JSON" in store.warnings()[0]
    finally:
        tasks.stop()


def test_the_release_keeps_the_issuers_and_refuses_a_bound_ticket(
    released,  # noqa: F811
    ticket,
    trust,
    idp,
    stack,
    api,
):
    def old(*arguments):
        program = (
            "import sys, cli.main as m; assert m.__file__.startswith(sys.argv.pop(1));"
            "sys.exit(m.main(sys.argv[1:]))"
        )
        command = [sys.executable, "-c", program, released, "ticket", *map(str, arguments)]
        return subprocess.run(command, cwd=released, capture_output=True, text=True)

    assert old("trust", stack.plan.ticket_key.with_suffix(".pub")).returncode == 0
    trust(*DEV)
    ticket("revoke", f"--subject={idp.url}#alice")
    assert old("revoke", "--id=stolen").returncode == 0
    policy = configmap.read(api)
    assert policy.issuers == {idp.url: idp.trusted()}
    assert (len(policy.keys), [*policy.revoked_tickets]) == (1, ["stolen"])
    assert [*policy.revoked_subjects] == [f"{idp.url}#alice"]

    issue = ("issue", "--key", stack.plan.ticket_key, "--subject=ada")
    Path("bound").write_text(ticket(*issue, "--client-key", stack.operator.cert).out)
    refused = old("inspect", "--check", "--ticket-file", Path("bound").absolute())
    assert "its version is not 1" in refused.stderr
