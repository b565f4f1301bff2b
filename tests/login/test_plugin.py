"""The exec plugin with each source of tickets and each kind of credential, run as a process."""

import base64
import json
import os
import stat
import time
from datetime import datetime
from urllib.parse import parse_qs, urlsplit

import pytest
from cryptography import x509

from cli.plugin import entry
from demo.serving import RequestHandler
from gateway.tickets.carrier import carried_ticket
from gateway.tickets.client_key import certificate_thumbprint, generate_client_key
from kubegate.wire.certificates import TlsBundle
from tests.login.laptop import finish
from tests.oidc.provider import Signer
from tests.support import server

V1BETA1 = "client.authentication.k8s.io/v1beta1"


def a_ticket(lifetime=3600, **claims):
    return Signer().sign("https://issuer.test", lifetime, **claims)


def chain_of(status):
    pair = status["clientCertificateData"].encode(), status["clientKeyData"].encode()
    return TlsBundle.parse(None, *pair).chain  # It checks that the key is the first certificate's.


def ticket_of(status):
    return carried_ticket(chain_of(status))


def seconds_left(status):
    return datetime.fromisoformat(status["expirationTimestamp"]).timestamp() - time.time()


def data(path):
    return base64.b64encode(path.read_bytes()).decode()


def printing(laptop, status):
    answer = json.dumps({"apiVersion": V1BETA1, "kind": "ExecCredential", "status": status})
    laptop.program(
        "inner", f"env > ~/inner.env; echo \"$@\" > ~/inner.args; cat <<'E'\n{answer}\nE"
    )
    variables = [{"name": "REGION", "value": "north"}]
    return {"exec": {"apiVersion": V1BETA1, "command": "inner", "args": ["a"], "env": variables}}


@pytest.fixture
def ticket_file(laptop):
    path = laptop.home / "my ticket"
    path.write_text(a_ticket())
    laptop.write_kubeconfig({"token": "own-token"})
    return path


@pytest.mark.parametrize("form", ["files", "data", "plugin"])
def test_a_certificate_comes_first_and_the_carrier_after_it(
    laptop, use_plugin, kubegate, ticket_file, authority, form
):
    me = authority.admin()
    pems = {"clientCertificateData": me.cert.read_text(), "clientKeyData": me.key.read_text()}
    user = {
        "files": {"client-certificate": str(me.cert), "client-key": str(me.key)},
        "data": {"client-certificate-data": data(me.cert), "client-key-data": data(me.key)},
        "plugin": printing(laptop, pems),
    }[form] | {"as": "somebody"}
    laptop.write_kubeconfig(user)
    before = laptop.document()
    warned = use_plugin("--ticket-file", ticket_file.name).err
    assert ("kubectl config view" in warned) == (form == "data")
    assert ticket_file.read_text() not in laptop.kubeconfig.read_text()
    assert laptop.document()["users"][0]["user"].keys() == {"as", "exec"}

    status = laptop.credential()
    assert chain_of(status)[0] == me.certificate
    assert ticket_of(status) == ticket_file.read_text()
    assert "token" not in status
    assert not any("PRIVATE KEY" in path.read_text() for path in laptop.cache.iterdir())

    use_plugin("--ticket-env", "OTHER")
    kubegate("ticket", "kubeconfig", "--remove", "--in-place")
    assert laptop.document() == before


def test_a_token_file_is_found_from_any_folder_and_read_each_minute(
    laptop, use_plugin, ticket_file
):
    laptop.write_kubeconfig({"tokenFile": "token", "token": "older"})
    use_plugin("--ticket-file", ticket_file)
    answers = []
    for token in ("first", "second"):
        (laptop.kubeconfig.parent / "token").write_text(f"{token}\n")
        answers.append(laptop.credential())
        assert answers[-1]["token"] == token
        assert seconds_left(answers[-1]) <= 60
    assert chain_of(answers[0]) == chain_of(answers[1])


def test_a_wrapped_plugin_is_run_as_client_go_would_run_it(laptop, use_plugin, ticket_file):
    expiry = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 900))
    laptop.write_kubeconfig(printing(laptop, {"token": "inner", "expirationTimestamp": expiry}))
    use_plugin("--ticket-file", ticket_file)
    status = laptop.credential()
    assert (status["token"], status["expirationTimestamp"]) == ("inner", expiry)
    seen = (laptop.home / "inner.env").read_text()
    assert "REGION=north" in seen
    assert V1BETA1 in seen
    assert "KUBEGATE_WRAPPED_USER" not in seen
    assert (laptop.home / "inner.args").read_text() == "a\n"
    for script, cause in (("exit 3", "exited with code 3"), ("echo {}", "printed no credential")):
        laptop.program("inner", script)
        assert f"the exec plugin inner {cause}" in laptop.refusal()


def test_the_carrier_changes_only_with_the_ticket_and_its_key_never(
    laptop, use_plugin, ticket_file
):
    use_plugin("--ticket-file", ticket_file)
    first = laptop.credential()
    assert laptop.credential() == first
    assert first["token"] == "own-token"
    assert 3000 < seconds_left(first) <= 3570
    ticket_file.write_text(a_ticket(7200))
    second = laptop.credential()
    assert ticket_of(second) == ticket_file.read_text()
    assert second["clientKeyData"] == first["clientKeyData"]


def test_a_cached_ticket_loads_nothing_heavy(laptop, use_plugin, ticket_file):
    use_plugin("--ticket-command", f"cat '{ticket_file}'")
    laptop.credential()
    profile = finish(laptop.start_plugin(env={"PYTHONPROFILEIMPORTTIME": "1"})).stderr
    loaded = {line.split()[-1].split(".")[0] for line in profile.splitlines()}
    assert "json" in loaded
    heavy = {"click", "gevent", "cryptography", "yaml", "filelock", "subprocess", "ssl", "gateway"}
    assert not loaded & (heavy | {"dataclasses", "authlib", "requests"})


def test_the_cache_is_private_and_may_be_damaged(laptop, use_plugin, ticket_file):
    laptop.cache.mkdir(parents=True)
    laptop.cache.chmod(0o755)
    use_plugin("--ticket-command", f"cat '{ticket_file}'")
    laptop.credential()
    assert stat.S_IMODE(laptop.cache.stat().st_mode) == 0o700
    for path in laptop.cache.iterdir():
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        path.write_text('{"tick')
    assert ticket_of(laptop.credential()) == ticket_file.read_text()
    assert "set XDG_CACHE_HOME" in laptop.refusal(env={"XDG_CACHE_HOME": str(ticket_file)})


def test_what_a_job_left_long_ago_is_deleted(laptop, use_plugin, ticket_file):
    laptop.cache.mkdir(parents=True)
    for name, days in (("old.ticket", 91), ("old.lock", 91), ("recent.login", 89)):
        (laptop.cache / name).touch()
        os.utime(laptop.cache / name, (0, time.time() - days * 86400))
    use_plugin("--ticket-file", ticket_file)
    laptop.credential()
    assert not list(laptop.cache.glob("old.*"))
    assert (laptop.cache / "recent.login").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_a_folded_ticket_in_any_encoding_is_read(laptop, use_plugin, ticket_file, encoding):
    ticket = ticket_file.read_text()
    ticket_file.write_text(f" {ticket[:70]}\r\n{ticket[70:]}\r\n", encoding)
    use_plugin("--ticket-file", ticket_file)
    assert ticket_of(laptop.credential()) == ticket


def test_a_bad_ticket_file_is_named_and_not_quoted(laptop, use_plugin, ticket_file):
    ticket_file.unlink()
    assert "does not exist" in use_plugin("--ticket-file", ticket_file).err
    assert f"{ticket_file} does not exist" in laptop.refusal()
    for text, cause in (
        ("\n", "is empty"),
        ("hunter2", "no ticket"),
        (a_ticket(exp=None), "expiry"),
    ):
        ticket_file.write_text(text)
        said = laptop.refusal()
        assert cause in said
        assert text.strip() not in said.split()


def test_calls_at_once_run_the_command_once_and_get_one_carrier(laptop, use_plugin, ticket_file):
    laptop.program("mint", f"echo >> ~/runs; cat '{ticket_file}'")
    use_plugin("--ticket-command", "bin/mint")
    answers = [finish(each).stdout for each in [laptop.start_plugin() for _ in range(4)]]
    assert len(set(answers)) == 1
    assert (laptop.home / "runs").read_text() == "\n"


def test_a_failing_command_leaves_the_last_ticket_in_use_while_it_lasts(
    laptop, use_plugin, ticket_file, monkeypatch, capsys
):
    laptop.program("mint", f"cat '{ticket_file}'")
    use_plugin("--ticket-command", "mint")
    plugin = entry.plugin_in(laptop.document()["users"][0]["user"])
    first = plugin.ticket()
    expiry = json.loads(base64.urlsafe_b64decode(first.split(".")[1] + "=="))["exp"]
    laptop.program("mint", "exit 7")
    monkeypatch.setattr(time, "time", lambda: expiry - 30)
    assert plugin.ticket() == first
    assert "--ticket-command exited with code 7" in capsys.readouterr().err
    monkeypatch.setattr(time, "time", lambda: expiry + 1)
    with pytest.raises(Exception, match="--ticket-command exited with code 7"):
        plugin.ticket()


def test_a_gitlab_token_is_the_ticket_and_the_token_of_a_user_with_none(laptop, use_plugin):
    laptop.write_kubeconfig({})
    use_plugin("--ticket-env", "JOB_TOKEN")
    token = a_ticket(groups=[f"group-{number:030}" for number in range(400)])
    status = laptop.credential(env={"JOB_TOKEN": token})
    assert ticket_of(status) == status["token"] == token
    assert "list it under `id_tokens`" in laptop.refusal()

    alone = entry.without_carrier(laptop.document()["users"][0]["user"])
    laptop.write_kubeconfig(alone)
    assert laptop.credential(env={"JOB_TOKEN": token}).keys() == {"token", "expirationTimestamp"}


def test_with_no_source_the_users_own_token_is_the_ticket(laptop, use_plugin):
    token = a_ticket()
    laptop.write_kubeconfig(printing(laptop, {"token": token}))
    use_plugin()
    status = laptop.credential()
    assert ticket_of(status) == status["token"] == token


def test_each_github_job_gets_its_own_token_once(laptop, use_plugin, ticket_file):
    asked = []

    def respond(request):
        query, job = parse_qs(urlsplit(request.path).query), request.headers["Authorization"]
        asked.append((query["api-version"], query["audience"], job))
        request.reply(403 if job == "Bearer over" else 200, {"value": a_ticket(sub=job)})

    use_plugin("--ticket-github", "kubegate:prod")
    with server(lambda sock: RequestHandler(sock, respond)) as runner:

        def job(secret):
            return {
                "ACTIONS_ID_TOKEN_REQUEST_URL": f"http://{runner.address}/token?api-version=2",
                "ACTIONS_ID_TOKEN_REQUEST_TOKEN": secret,
            }

        tickets = [ticket_of(laptop.credential(env=job(each))) for each in ("one", "one", "two")]
        assert tickets[0] == tickets[1] != tickets[2]
        assert asked == [(["2"], ["kubegate:prod"], f"Bearer {each}") for each in ("one", "two")]
        assert "GitHub Actions: it answered 403" in laptop.refusal(env=job("over"))
    assert "id-token: write" in laptop.refusal()


def test_a_bound_ticket_needs_its_key(laptop, use_plugin, ticket_file):
    key = laptop.home / "client.key"
    key.write_bytes(generate_client_key())
    use_plugin("--ticket-file", ticket_file, "--ticket-client-key", key.name)
    pem = laptop.credential()["clientCertificateData"].encode()
    thumbprint = certificate_thumbprint(x509.load_pem_x509_certificate(pem))
    ticket_file.write_text(a_ticket(cnf={"jkt": thumbprint}))
    assert laptop.credential()["clientKeyData"] == key.read_text()
    use_plugin("--ticket-file", ticket_file)
    assert "name that private key with --ticket-client-key" in laptop.refusal()


def test_a_variable_that_the_user_gave_the_plugin_outlasts_a_change(
    laptop, use_plugin, ticket_file
):
    use_plugin("--ticket-file", ticket_file)
    user, ticket = laptop.document()["users"][0]["user"], a_ticket()
    user["exec"]["env"].append({"name": "MINE", "value": ticket})
    laptop.write_kubeconfig(user)
    use_plugin("--ticket-env=MINE")
    status = laptop.credential()
    assert (ticket_of(status), status["token"]) == (ticket, "own-token")


def test_a_user_who_serves_another_cluster_too_is_copied(laptop, use_plugin, ticket_file):
    document = laptop.document()
    document["clusters"].append({"name": "other", "cluster": {"server": "https://127.0.0.1:2"}})
    document["contexts"].append({"name": "other", "context": {"cluster": "other", "user": "me"}})
    laptop.kubeconfig.write_text(json.dumps(document))
    for _ in range(2):
        use_plugin("--ticket-file", ticket_file)
    after = laptop.document()
    assert [each["context"]["user"] for each in after["contexts"]] == ["me@prod", "me"]
    assert after["users"][0] == document["users"][0]
    assert laptop.credential()["token"] == "own-token"


def test_every_context_of_the_cluster_gets_the_plugin_or_a_warning(
    laptop, use_plugin, kubegate, ticket_file
):
    document = laptop.document()
    for name, user in (("viewer", {"token": "other"}), ("old", {"auth-provider": {"name": "a"}})):
        document["users"].append({"name": name, "user": user})
        document["contexts"].append({"name": name, "context": {"cluster": "prod", "user": name}})
    laptop.kubeconfig.write_text(json.dumps(document))
    warned = use_plugin("--ticket-file", ticket_file).err
    wrapped = [entry.runs_plugin(each["user"]) for each in laptop.document()["users"]]
    assert wrapped == [True, True, False]
    assert "context 'old' of this cluster gets no ticket" in warned
    kubegate("ticket", "kubeconfig", "--remove", "--in-place")
    assert laptop.document() == document


def test_a_wrapped_plugin_that_asks_for_the_cluster_is_told_of_it(laptop, use_plugin):
    user = printing(laptop, {"token": a_ticket()})
    user["exec"]["provideClusterInfo"] = True
    laptop.write_kubeconfig(user)
    use_plugin()
    laptop.start("kubegate", "ticket", "inspect").communicate(timeout=60)
    assert '"server": "https://127.0.0.1:1"' in (laptop.home / "inner.env").read_text()


@pytest.mark.parametrize(
    ("user", "flags", "cause"),
    [
        ({}, [], "name where tickets come from"),
        ({}, ["--ticket-file=-"], "it cannot be -"),
        ({}, ["--ticket-file", "TICKET"], "not its content"),
        ({}, ["--ticket-env", "TICKET"], "takes a variable's name"),
        ({}, ["--ticket-file=a", "--ticket-env=B"], "drop --ticket-file or --ticket-env"),
        ({}, ["--ticket-command", "mint 'it"], "no closing quotation"),
        ({}, ["--ticket-command", " "], "--ticket-command is empty"),
        ({}, ["--client-id=a"], "--client-id needs --issuer"),
        ({}, ["--issuer=https://issuer.test"], "--issuer needs --client-id"),
        ({}, ["--issuer=http://issuer.test", "--client-id=a"], "must be a URL like https://"),
        ({"exec": "kubelogin"}, ["--ticket-env=A"], "exec needs a command"),
        ({"exec": {"command": "a", "env": {"B": "c"}}}, ["--ticket-env=A"], "lists as its args"),
        ({"auth-provider": {"name": "oidc"}}, ["--ticket-env=A"], "a user's auth-provider"),
    ],
)
def test_a_slip_is_named_and_changes_nothing(laptop, use_plugin, user, flags, cause):
    laptop.write_kubeconfig(user)
    before, ticket = laptop.kubeconfig.read_text(), a_ticket()
    said = use_plugin(*(ticket if flag == "TICKET" else flag for flag in flags), code=2).err
    assert cause in said
    assert ticket[-20:] not in said
    assert laptop.kubeconfig.read_text() == before
