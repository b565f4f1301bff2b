"""The life of a ticket on a real cluster: two gates, whose only keys come from the ConfigMap."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway.tickets.ticket import UnverifiedToken
from tests.cluster.carrying import SERVICE_ACCOUNTS, carrying, service_account_token
from tests.lab import deploy, wait_for
from tests.lab.control_plane import ADMIN_CONF

CONFIGMAP = "/api/v1/namespaces/kube-system/configmaps/kubegate"


class Holder:
    """Someone outside, with kubectl and a ticket."""

    def __init__(self, lab, key, subject):
        self.lab, self.subject = lab, subject
        self.ticket = lab.ticket(subject, f"--key={key}")
        self.kubeconfig = lab.ticket_kubeconfig(self.ticket)

    def answers(self):
        """What kubectl prints through each gate in turn."""
        cluster, said = self.lab.cluster, []
        for gate in self.lab.all("gate"):
            direct = self.kubeconfig.with_suffix(f".{gate.host.name}")
            text = self.kubeconfig.read_text()
            direct.write_text(text.replace(f"{cluster.host('lb').ip}:", f"{gate.host.ip}:"))
            done = cluster.kubectl("get", "--raw=/livez/ping", kubeconfig=direct, check=False)
            said.append(done.stdout + done.stderr)
        return said

    def wait_to_hear(self, words):
        wait_for(f"{words!r} at every gate", lambda: all(words in it for it in self.answers()))

    def wait_to_get_in(self):
        wait_for("way in at every gate", lambda: set(self.answers()) == {"ok"})

    def open_watch(self):
        client, name = self.lab.cluster.host("client"), f"watch-{self.subject}"
        command = ["kubectl", f"--kubeconfig={self.kubeconfig}", "get"]
        process = client.spawn(
            [*command, "--raw=/api/v1/namespaces?watch=1&resourceVersion=0"], name=name
        )
        client.await_daemon(name, lambda: "ADDED" in client.read_log(name))
        return process


@pytest.fixture(scope="module")
def lab():
    with deploy(parts=["gate"], control_planes=2, workers=0) as lab:
        yield lab


def operate(lab, *arguments, **options):
    return lab.kubegate("ticket", *arguments, f"--kubeconfig={ADMIN_CONF}", on="cp2", **options)


def new_key(lab, name):
    lab.kubegate("ticket", "keygen", key := lab.cluster.dir / f"{name}.key")
    return key


@pytest.fixture(scope="module")
def key(lab):
    operate(lab, "trust", f"{(key := new_key(lab, 'main'))}.pub")
    return key


def test_revocations_made_at_once_all_hold_even_with_no_configmap_yet(lab):
    assert "Trusted keys: none" in operate(lab, "list")
    ids = [f"at-once-{number}" for number in range(6)]
    # From outside, so these commands use the ticket door themselves.
    flags = ("ticket", "revoke", f"--kubeconfig={lab.kubeconfig}")
    with ThreadPoolExecutor(len(ids)) as pool:
        list(pool.map(lambda id: lab.kubegate(*flags, f"--id={id}"), ids))
    stored = json.loads(lab.cluster.api(CONFIGMAP)["data"]["policy.json"])
    assert sorted(entry["id"] for entry in stored["revoked_tickets"]) == ids


def test_a_service_accounts_token_is_a_ticket_in_both_forms_of_the_carrier(lab):
    keys = lab.kubectl("get", "--raw=/openid/v1/jwks").stdout
    rule = ("--audience=kubegate", "--claim=sub=system:serviceaccount:default:deployer")
    operate(lab, "trust-issuer", SERVICE_ACCOUNTS, *rule, "--jwks-file=-", input=keys)
    ticket = service_account_token(lab, "deployer", "--audience=kubegate")
    forms = carrying(lab, ticket), carrying(lab, ticket, service_account_token(lab, "user"))

    def whoami(kubeconfig):
        done = lab.cluster.kubectl("auth", "whoami", kubeconfig=kubeconfig, check=False)
        return done.stdout + done.stderr

    wait_for("way in with a certificate", lambda: "operator" in whoami(forms[0]))
    wait_for("way in with a token", lambda: "serviceaccount:default:user" in whoami(forms[1]))
    stranger = carrying(lab, service_account_token(lab, "stranger", "--audience=kubegate"))
    wait_for("refusal", lambda: "lacks the claims" in whoami(stranger))
    operate(lab, "untrust-issuer", SERVICE_ACCOUNTS, "--force")
    wait_for("withdrawal", lambda: "not valid for this cluster" in whoami(forms[0]))


def test_keys_rotate_with_no_restart(lab, key):
    old_key = new_key(lab, "old")
    old, new = Holder(lab, old_key, "old"), Holder(lab, key, "new")
    operate(lab, "trust", f"{old_key}.pub")
    old.wait_to_get_in()
    old_watch, new_watch = old.open_watch(), new.open_watch()

    operate(lab, "untrust", f"{old_key}.pub")
    old_watch.wait(60)
    old.wait_to_hear("the ticket is not valid for this cluster")
    assert new.answers() == ["ok", "ok"]
    assert new_watch.poll() is None


def test_a_revocation_outlasts_a_broken_configmap_and_a_restart_without_an_api_server(lab, key):
    cluster, gate = lab.cluster, lab.daemon("gate", "cp1")
    revoked, spared = Holder(lab, key, "revoked"), Holder(lab, key, "spared")
    revoked.wait_to_get_in()
    watch = revoked.open_watch()
    operate(lab, "revoke", f"--ticket-file={revoked.ticket}")
    watch.wait(60)
    revoked.wait_to_hear("ticket was revoked; ask the cluster's operator for a new one")
    ticket_id = UnverifiedToken.parse(revoked.ticket.read_text().strip()).ticket().id
    saved = gate.host.path("/var/lib/kubegate/policy.json")
    wait_for("saved revocation", lambda: ticket_id in saved.read_text())

    cluster.api(CONFIGMAP, {"data": {"policy.json": "{"}}, method="PATCH")
    for each in lab.all("gate"):
        wait_for("warning", lambda each=each: "is broken" in str(each.status()["warnings"]))
    assert spared.answers() == ["ok", "ok"]
    assert all("revoked" in answer for answer in revoked.answers())

    mend = (
        "kubectl -n kube-system create configmap kubegate --dry-run=client -o yaml"
        " --from-file=/var/lib/kubegate/policy.json | kubectl replace -f -"
    )
    gate.host.run(["sh", "-ec", mend], env={"KUBECONFIG": ADMIN_CONF})
    wait_for("no warning", lambda: "is broken" not in str(gate.status()["warnings"]))
    assert "refused: ticket was revoked" in operate(
        lab, "inspect", "--check", f"--ticket-file={revoked.ticket}", check=False
    )

    gate.host.kill("kube-apiserver")
    gate.restart()
    revoked.wait_to_hear("ticket was revoked")
    cluster.start_apiserver("cp1")

    signatures = [holder.ticket.read_text().strip().split(".")[2] for holder in (revoked, spared)]
    for each in lab.all("gate"):
        shown = each.log() + "".join(each.get(page)[1] for page in ("/", "/status", "/metrics"))
        assert "spared" in shown
        assert not any(signature in shown for signature in signatures)


def test_a_ticket_is_shut_out_and_the_key_replaced_with_the_configmap_full(lab, key):
    holder = Holder(lab, key, "stolen")
    holder.wait_to_get_in()
    policy = json.loads(lab.cluster.api(CONFIGMAP)["data"]["policy.json"])
    policy["revoked_tickets"] = [
        {"id": f"{number:024x}", "expires_at": 9_000_000_000} for number in range(16_000)
    ]
    text = json.dumps(policy)
    assert 970_000 < len(text) < 1_000_000  # Laid out as the commands do, it is over the limit.
    lab.cluster.api(CONFIGMAP, {"data": {"policy.json": text}}, method="PATCH")
    for each in lab.all("gate"):
        wait_for("warning", lambda each=each: "nearly full" in str(each.status()["warnings"]))
    operate(lab, "revoke", f"--ticket-file={holder.ticket}")
    holder.wait_to_hear("ticket was revoked")

    successor = new_key(lab, "successor")
    operate(lab, "trust", f"{successor}.pub", "--replace")
    Holder(lab, successor, "successor").wait_to_get_in()
    assert "Revoked tickets: none" in operate(lab, "list")
