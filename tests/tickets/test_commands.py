"""`kubegate ticket` and `kubegate admit`, as an operator types them."""

import io
import json
import stat
import time
from pathlib import Path

import jwt
import pytest
import yaml

from demo import objects
from gateway.tickets import configmap
from gateway.tickets.keys import SigningKey
from gateway.tickets.ticket import issue

KUBECONFIG = """\
apiVersion: v1
kind: Config
current-context: prod
clusters:
- name: prod
  cluster: &shared {server: "https://lb.example:6443", certificate-authority: pki/ca.crt}
- name: twin
  cluster: *shared
- name: six
  cluster: {server: "https://[2001:db8::2]", insecure-skip-tls-verify: true}
- name: proxied
  cluster: {server: "https://lb.example:6443", proxy-url: "socks5://user:hidden@localhost:1080"}
contexts:
- {name: prod, context: {cluster: prod, user: operator, namespace: web}}
- {name: six, context: {cluster: six, user: operator}}
- {name: proxied, context: {cluster: proxied, user: operator}}
users:
- name: operator
  user: {exec: {command: login, args: [--fast]}}
"""


@pytest.fixture
def ticket(kubegate):
    """Makes signing.key, and gives a function that issues a ticket into a file."""
    kubegate("ticket", "keygen", "signing.key")

    def issue_to_file(subject="operator", *flags, key="signing.key"):
        path = Path(f"{len(list(Path().glob('*.ticket')))}.ticket")
        path.write_text(kubegate("ticket", "issue", "--key", key, "--subject", subject, *flags).out)
        return path

    return issue_to_file


@pytest.fixture
def cluster(stack, kubegate, ticket, monkeypatch):
    """A cluster that trusts signing.key."""
    monkeypatch.setenv("KUBECONFIG", f"missing:{stack.kubeconfig}")
    kubegate("ticket", "trust", "signing.key.pub", "--name", "main")
    return stack


@pytest.fixture
def refusal(kubegate, cluster):
    def judge(path, code=1):
        shown = kubegate("ticket", "inspect", "--ticket-file", path, "--check", "--json", code=code)
        return json.loads(shown.out)["refusal"]

    return judge


def claims_of(path):
    return jwt.decode(path.read_text().strip(), options={"verify_signature": False})


def stored(kubegate):
    return json.loads(kubegate("ticket", "list", "--json").out)


def test_keygen_keeps_the_key_private_and_overwrites_nothing(kubegate, ticket):
    key = Path("signing.key")
    before = key.read_bytes()
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    assert SigningKey.parse(before).public.pem == Path("signing.key.pub").read_text()
    assert "exists already" in kubegate("ticket", "keygen", key, code=2).err
    assert key.read_bytes() == before

    Path("other.pub").touch()
    assert "other.pub exists" in kubegate("ticket", "keygen", "other", code=2).err
    assert not Path("other").exists()
    assert "no such file" in kubegate("ticket", "keygen", "nowhere/key", code=2).err


def test_a_ticket_is_a_standard_jwt(ticket):
    path = ticket("ci-deploy", "--ttl=90m", "--cluster-name=prod", "--source-cidr=192.0.2.0/24")
    public = Path("signing.key.pub").read_text()
    claims = jwt.decode(path.read_text().strip(), public, ["EdDSA"], audience="prod")
    assert (claims["sub"], claims["cidrs"]) == ("ci-deploy", ["192.0.2.0/24"])
    assert claims["exp"] - claims["iat"] == 5400
    usual = claims_of(ticket())
    assert (usual["aud"], usual["exp"] - usual["iat"]) == ("kubernetes", 12 * 3600)
    assert usual["jti"] != claims["jti"]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--ttl=0"], "--ttl"),
        (["--ttl=500ms"], "from 1s"),
        (["--ttl=9999d"], "1830d"),
        (["--subject=two\nlines"], "--subject"),
        (["--key=signing.key.pub"], "private half"),
        (["--key=absent"], "absent does not exist"),
        ([f"--source-cidr=10.0.{n}.0/24" for n in range(256)], "fewer ranges"),
    ],
)
def test_issue_refuses_what_no_gate_would_take(kubegate, ticket, flags, complaint):
    outcome = kubegate("ticket", "issue", "--key=signing.key", "--subject=x", *flags, code=2)
    assert complaint in outcome.err
    assert (outcome.out, outcome.err.count("\n")) == ("", 1)


def test_a_secret_in_the_wrong_place_is_not_echoed(kubegate, ticket, cluster):
    token, key = ticket().read_text().strip(), Path("signing.key").read_text()
    Path("cut").write_text(token[: token.rindex(".")])
    for arguments in (
        ["inspect", "--ticket-file", token],
        ["inspect", "--ticket-file", "cut"],
        ["inspect", "--ticket-file", "signing.key"],
        ["revoke", "--id", token],
        ["issue", "--subject=x", f"--key={key}"],
        ["trust", "signing.key"],
        ["untrust", token],
    ):
        error = kubegate("ticket", *arguments, code=2).err
        assert token.split(".")[1][:20] not in error
        assert key.splitlines()[1][-20:] not in error


def test_kubeconfig_changes_two_fields_of_one_cluster(kubegate, ticket, tmp_path):
    Path("kubeconfig").write_text(KUBECONFIG)
    path = ticket()
    printed = yaml.safe_load(kubegate("ticket", "kubeconfig", "--ticket-file", path).out)

    expected = yaml.safe_load(KUBECONFIG)
    prod = expected["clusters"][0]
    prod["cluster"]["certificate-authority"] = str(tmp_path / "pki/ca.crt")
    prod["cluster"] = prod["cluster"] | {
        "proxy-url": f"https://ticket:{path.read_text().strip()}@lb.example:6443",
        "tls-server-name": "KUBERNETES",
    }
    assert printed == expected
    assert Path("kubeconfig").read_text() == KUBECONFIG


def test_kubeconfig_replaces_a_ticket_but_not_another_proxy(kubegate, ticket):
    Path("kubeconfig").write_text(KUBECONFIG)
    for subject in ("first", "second"):
        outcome = kubegate(
            "ticket", "kubeconfig", "--ticket-file", ticket(subject), "--context=six"
        )
        Path("kubeconfig").write_text(outcome.out)
    assert "@[2001:db8::2]:443\n" in outcome.out
    assert "insecure-skip-tls-verify" in outcome.err
    assert "Subject:    second" in kubegate("ticket", "inspect", "--context=six").out
    assert "holds no ticket" in kubegate("ticket", "inspect", code=2).err

    flags = ["--ticket-file", ticket(), "--context=proxied"]
    error = kubegate("ticket", "kubeconfig", *flags, code=2).err
    assert "proxy-url of its own" in error
    assert "hidden" not in error


def test_an_expired_ticket_is_pointed_out(kubegate, ticket):
    key = SigningKey.parse(Path("signing.key").read_bytes())
    Path("old").write_text(issue(key, "operator", "kubernetes", 60, time.time() - 120))
    Path("kubeconfig").write_text(KUBECONFIG)
    assert "expired on" in kubegate("ticket", "kubeconfig", "--ticket-file=old").err
    flags = ["--ticket-file=old", "--ticket-key=signing.key.pub"]
    assert "refused: ticket expired on" in kubegate("ticket", "inspect", *flags, code=1).out


def test_inspect_reads_a_folded_ticket_from_a_pipe_and_never_prints_it(
    kubegate, ticket, monkeypatch
):
    token = ticket().read_text().strip()
    folded = f"{token[:76]}\r\n{token[76:]}\r\n".encode("utf-16")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(folded)))
    shown = kubegate("ticket", "inspect", "--ticket-file=-").out
    assert "Subject:    operator" in shown
    assert "Verdict:    not checked" in shown
    assert token.split(".")[2] not in shown


def test_keys_rotate_and_the_last_one_stays_unless_forced(kubegate, ticket, refusal):
    kubegate("ticket", "keygen", "next.key")
    old, new = ticket(), ticket(key="next.key")
    assert "is not trusted" in refusal(new)
    assert "--force" in kubegate("ticket", "untrust", "main", code=1).err
    assert refusal(old, code=0) is None

    key_id = kubegate("ticket", "trust", "next.key.pub").out.split()[2]
    kubegate("ticket", "untrust", "signing.key.pub")
    assert "is not trusted" in refusal(old)
    assert refusal(new, code=0) is None
    assert "is not trusted" in kubegate("ticket", "untrust", "signing.key.pub", code=1).err
    assert "no trusted key" in kubegate("ticket", "untrust", "main", code=2).err

    kubegate("ticket", "untrust", key_id, "--force")
    assert "Trusted keys: none" in kubegate("ticket", "list").out


def test_trusting_a_key_again_keeps_its_limits(kubegate, ticket, refusal):
    kubegate("ticket", "trust", "signing.key.pub", "--max-ttl=1h", "--subject-prefix=ci-")
    kubegate("ticket", "trust", "signing.key.pub")
    assert "main  EdDSA      up to 1h, subjects ci-*" in kubegate("ticket", "list").out
    assert refusal(ticket("ci-deploy", "--ttl=1h"), code=0) is None
    assert "1h at most" in refusal(ticket("ci-deploy"))
    assert "'ci-'" in refusal(ticket("operator", "--ttl=1h"))


def test_revoke_by_file_and_by_id(kubegate, ticket, refusal):
    first, second, third = ticket(), ticket(), ticket()
    kubegate("ticket", "revoke", "--ticket-file", first)
    kubegate("ticket", "revoke", "--id", claims_of(second)["jti"])
    assert "revoked" in refusal(first)
    assert "revoked" in refusal(second)
    assert refusal(third, code=0) is None
    assert stored(kubegate)["revoked_tickets"][0]["expires_at"] == claims_of(first)["exp"]
    assert claims_of(second)["jti"] in kubegate("ticket", "list").out


def test_a_doctored_copy_cannot_shorten_a_revocation(kubegate, ticket, cluster):
    real = ticket()
    claims, header = claims_of(real), jwt.get_unverified_header(real.read_text().strip())
    stranger = SigningKey.generate().material
    Path("copy").write_text(jwt.encode(claims | {"exp": 1}, stranger, "EdDSA", header))
    kubegate("ticket", "revoke", "--ticket-file=copy")
    assert stored(kubegate)["revoked_tickets"][0]["expires_at"] >= claims["exp"]


def test_a_subject_can_have_a_new_ticket_straight_after_losing_all(kubegate, ticket, refusal):
    other, held = ticket("other"), ticket()
    kubegate("ticket", "revoke", "--subject=operator")
    assert refusal(ticket(), code=0) is None
    assert "revoked" in refusal(held)
    assert refusal(other, code=0) is None


def test_revoke_takes_its_target_only_from_a_flag(kubegate, ticket, refusal, monkeypatch):
    own = ticket()
    monkeypatch.setenv("KUBEGATE_TICKET_FILE", str(own))
    assert "exactly one" in kubegate("ticket", "revoke", code=2).err
    assert "exactly one" in kubegate("ticket", "revoke", "--id=a", "--subject=b", code=2).err
    kubegate("ticket", "revoke", "--id=another")
    assert refusal(own, code=0) is None


def test_a_change_keeps_the_rest_of_the_configmap_and_never_overwrites_a_broken_one(
    kubegate, cluster
):
    place = ("configmaps", "kubegate")
    extra = {"metadata": {"labels": {"team": "platform"}}, "data": {"note": "ours"}}
    cluster.store.patch(*place, extra, "kube-system")
    kubegate("ticket", "revoke", "--id=one")
    found = cluster.store.get(*place, "kube-system")
    assert (found["metadata"]["labels"], found["data"]["note"]) == ({"team": "platform"}, "ours")

    broken = cluster.store.patch(*place, {"data": {"policy.json": "[]"}}, "kube-system")
    assert "is broken" in kubegate("ticket", "revoke", "--id=two", code=1).err
    assert cluster.store.get(*place, "kube-system") == broken


def test_an_unreachable_cluster_is_one_sentence(kubegate, cluster):
    cluster.control_planes[0].api.stop()
    error = kubegate("ticket", "revoke", "--id=one", code=1).err
    assert "cannot reach the API server" in error
    assert error.count("\n") == 1


def test_admit_and_remove(kubegate, cluster):
    before = time.time()
    kubegate("admit", "::ffff:192.0.2.14", "--control-plane")
    kubegate("admit", "2001:db8::14", "--ttl=20m")
    first, second = stored(kubegate)["admitted"]
    assert (first["address"], first["control_plane"]) == ("192.0.2.14", True)
    assert (second["address"], second["control_plane"]) == ("2001:db8::14", False)
    assert before + 3600 <= first["expires_at"] <= time.time() + 3601

    kubegate("admit", "192.0.2.14", "--remove")
    listed = kubegate("ticket", "list").out
    assert "2001:db8::14" in listed
    assert "192.0.2.14" not in listed
    assert "not admitted" in kubegate("admit", "192.0.2.14", "--remove", code=1).err


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["192.0.2.0/24"], "not an IP address"),
        (["0.0.0.0"], "not the address of a machine"),
        (["192.0.2.14", "--ttl=31d"], "--inside"),
    ],
)
def test_admit_refuses_more_than_one_machine_for_a_while(kubegate, arguments, complaint):
    assert complaint in kubegate("admit", *arguments, code=2).err


def test_a_stolen_ticket_can_be_shut_out_of_a_full_configmap(kubegate, cluster, ticket, refusal):
    policy, first, second = stored(kubegate), ticket("first"), ticket("second")

    def fill(size, **layout):
        """With as many revocations as fit in `size` bytes."""
        entry = {"id": "0" * 24, "expires_at": int(time.time()) + 10**7}
        each = len(json.dumps([entry] * 2, **layout)) - len(json.dumps([entry], **layout))
        count = (size - len(json.dumps(policy, **layout))) // each
        entries = [entry | {"id": f"{number:024x}"} for number in range(count)]
        text = json.dumps(policy | {"revoked_tickets": entries}, **layout)
        cluster.store.put(objects.config_map("kubegate", {"policy.json": text}))

    fill(configmap.MAX_POLICY_BYTES)  # As the first release left it.
    kubegate("ticket", "revoke", "--ticket-file", first)
    assert "revoked" in refusal(first)

    fill(configmap.MAX_POLICY_BYTES, separators=(",", ":"))
    assert "--replace" in kubegate("ticket", "revoke", "--subject", "second" * 10, code=1).err
    for name in ("spare", "next"):
        kubegate("ticket", "keygen", f"{name}.key")
    kubegate("admit", "192.0.2.9")
    kubegate("ticket", "trust", "spare.key.pub")
    kubegate("ticket", "untrust", "main")
    assert refusal(second)

    assert "already" in kubegate("ticket", "trust", "spare.key.pub", "--replace", code=1).err
    kubegate("ticket", "trust", "next.key.pub", "--replace")
    left = stored(kubegate)
    assert [len(left[name]) for name in ("keys", "revoked_tickets", "admitted")] == [1, 0, 1]
    assert refusal(ticket("third", key="next.key"), code=0) is None
    kubegate("ticket", "revoke", "--subject", "third")
