"""Issuers' tokens, bound tickets and renewals with stock kubectl: `make test-issuers`.

The credential plugin here only prints a file, so that what is shown is the gate's doing.
"""

import json
import subprocess
import sys
import time

import pytest

from gateway.tickets.client_key import generate_client_key, pem_thumbprint
from tests.cluster.carrying import SERVICE_ACCOUNTS, carrying, service_account_token
from tests.lab import deploy, wait_for
from tests.lab.control_plane import ADMIN_CONF
from tests.lab.deployment import PROXY_URL
from tests.oidc.provider import Signer, many_groups

pytestmark = pytest.mark.slow

RENEW = """
import sys
from pathlib import Path
from gateway.tickets.renewal import send_renewal

host, ca, ticket, key = sys.argv[1:]
send_renewal(host, 6443, Path(ca).read_bytes(), Path(ticket).read_text().strip(), key)
"""


@pytest.fixture(scope="module")
def lab():
    with deploy(["gate"], {"gate": ["--workers=2"]}, control_planes=2, workers=1) as lab:
        lab.cluster.run_pod("web", "w1")
        yield lab


def operate(lab, *arguments, **options):
    """Run a ticket command on a control plane, and return all that it said."""
    command = ["kubegate", "ticket", *arguments, f"--kubeconfig={ADMIN_CONF}"]
    done = lab.cluster.host("cp1").run(command, **options)
    return done.stdout + done.stderr


def whoami(lab, kubeconfig):
    name = "-ojsonpath={.status.userInfo.username}"
    done = lab.cluster.kubectl("auth", "whoami", name, kubeconfig=kubeconfig, check=False)
    return done.stdout + done.stderr


def wait_for_issuer(lab, name):
    for gate in lab.all("gate"):
        wait_for(
            f"{name} at {gate}",
            lambda gate=gate: any(
                row["name"] == name and row["ok"] for row in gate.status()["tables"]["issuers"]
            ),
        )


def watch(lab, name, kubeconfig, *flags):
    client = lab.cluster.host("client")
    command = ["kubectl", f"--kubeconfig={kubeconfig}", "get", "configmaps", "--watch", *flags]
    process = client.spawn(command, name=name)
    client.await_daemon(name, lambda: "kube-root-ca.crt" in client.read_log(name))
    return process


def test_gates_fetch_a_clusters_keys_once_it_serves_them_to_anyone(lab):
    c = lab.cluster
    trust = (
        *("trust-issuer", SERVICE_ACCOUNTS, "--name=lab", "--audience=kubegate"),
        "--claim=kubernetes.io/namespace=default",
        *(f"--jwks-url=https://{c.host('cp1').ip}:6443/openid/v1/jwks", f"--ca-file={c.ca.cert}"),
    )
    assert "it answered 403" in operate(lab, *trust, check=False)
    role = "--clusterrole=system:service-account-issuer-discovery"
    lab.kubectl("create", "clusterrolebinding", "keys", role, "--group=system:unauthenticated")
    wait_for("the right", lambda: "Trusted issuer" in operate(lab, *trust, check=False))
    admit = ("admit", c.host("cp2").ip, f"--kubeconfig={ADMIN_CONF}")  # It asks through cp1's gate.
    lab.kubegate(*admit, on="cp1")
    wait_for_issuer(lab, "lab")
    lab.kubegate(*admit, "--remove", on="cp1")

    kubeconfig = carrying(lab, service_account_token(lab, "deployer", "--audience=kubegate"))
    wait_for("way in", lambda: "operator" in whoami(lab, kubeconfig))
    watching = watch(lab, "deployer", kubeconfig)
    operate(lab, "revoke", "--subject=lab#system:serviceaccount:default:deployer")
    watching.wait(60)
    wait_for("refusal", lambda: "ticket was revoked" in whoami(lab, kubeconfig))


@pytest.mark.parametrize("form", ["after a certificate", "beside a token", "in proxy-url"])
def test_kubectl_works_with_a_token_of_590_groups(lab, form):
    signer, c = Signer("RS256"), lab.cluster
    url = f"https://{signer.id}.example"
    trust = ("trust-issuer", url, "--audience=kubegate", "--claim=groups=dev", "--jwks-file=-")
    operate(lab, *trust, input=json.dumps({"keys": [signer.jwk()]}))
    wait_for_issuer(lab, url)
    token = signer.sign(url, groups=many_groups(590), lifetime=3600)
    if form == "in proxy-url":
        (file := c.dir / "large-token").write_text(token)
        kubeconfig = lab.ticket_kubeconfig(file)
    elif form == "beside a token":
        own = service_account_token(lab, "root")
        role = ("--clusterrole=cluster-admin", "--serviceaccount=default:root")
        lab.kubectl("create", "clusterrolebinding", "root", *role)
        kubeconfig = carrying(lab, token, own_token=own)
    else:
        kubeconfig = carrying(lab, token)
    wait_for(
        "way in",
        lambda: not c.kubectl("logs", "web", kubeconfig=kubeconfig, check=False).returncode,
    )
    for websockets in ("true", "false"):
        env = {"KUBECTL_REMOTE_COMMAND_WEBSOCKETS": websockets}
        echoed = c.kubectl(
            "exec", "-i", "web", "--", "cat", kubeconfig=kubeconfig, input="hi", env=env
        )
        assert echoed.stdout == "hi"


def test_a_bound_ticket_works_in_proxy_url_only_with_its_certificate(lab):
    c = lab.cluster
    own = lab.ticket_kubeconfig(lab.ticket("own", f"--client-key={c.admin.cert}"))
    assert "operator" in whoami(lab, own)
    (key := c.dir / "other.key").write_bytes(generate_client_key())
    stolen = lab.ticket_kubeconfig(lab.ticket("stolen", f"--client-key={key}"))
    assert "ticket is bound to a client key" in whoami(lab, stolen)


def test_watches_and_an_exec_outlast_a_renewed_ticket_and_a_thiefs_watch_does_not(lab):
    c, client = lab.cluster, lab.cluster.host("client")
    own = service_account_token(lab, "watcher")
    role = ("--clusterrole=view", "--serviceaccount=default:watcher")
    lab.kubectl("create", "clusterrolebinding", "watcher", *role)
    second = lab.ticket("ada")
    first = lab.ticket("ada", "--ttl=60s").read_text().strip()
    expired_at = time.time() + 60

    kubeconfig = carrying(lab, first)
    watches = [watch(lab, f"watch-{number}", kubeconfig) for number in range(4)]
    thief = watch(lab, "thief", carrying(lab, first, own_token=own))
    wait = "until [ -e /tmp/go ]; do sleep 1; done; echo finished"
    command = ["kubectl", f"--kubeconfig={kubeconfig}", "exec", "web", "--", "sh", "-c"]
    session = client.spawn([*command, f"echo started; {wait}"], name="exec")
    client.await_daemon("exec", lambda: "started" in client.read_log("exec"))
    lab.daemon("gate", "cp2").reload()  # Its connections stay with the replaced processes.

    key = pem_thumbprint(c.admin.cert.read_bytes())
    client.run([sys.executable, "-c", RENEW, c.host("lb").ip, c.ca.cert, second, key])
    assert time.time() < expired_at, "the machine is too slow for this test"
    wait_for("renewals", lambda: all("connection renewed" in it.log() for it in lab.all("gate")))
    thief.wait(120)
    with pytest.raises(subprocess.TimeoutExpired):
        session.wait(3)  # Each process reviews its connections once a second.

    lab.kubectl("create", "configmap", "after-the-expiry")
    for number in range(len(watches)):
        wait_for("event", lambda n=number: "after-the-expiry" in client.read_log(f"watch-{n}"))
    lab.kubectl("exec", "web", "--", "touch", "/tmp/go")
    assert session.wait(60) == 0
    assert "finished" in client.read_log("exec")
    operate(lab, "revoke", f"--ticket-file={second}")
    for process in watches:
        process.wait(60)


def test_a_watch_through_the_local_proxy_outlasts_a_renewed_ticket(lab):
    c, client = lab.cluster, lab.cluster.host("client")
    bound = f"--client-key={c.admin.cert}"
    second, file = lab.ticket("bob", bound), lab.ticket("bob", bound, "--ttl=45s")
    unrenewed = watch(lab, "unrenewed", lab.ticket_kubeconfig(file))
    flags = [f"--kubeconfig={c.admin_kubeconfig}", f"--ticket-file={file}"]
    proxy = lab.add("proxy", "client", *flags, f"--state-dir={c.dir / 'proxy'}")
    proxy.start()
    proxy.wait_ready()
    kubeconfig = c.ca.kubeconfig("by-proxy", c.admin, PROXY_URL)
    watching = watch(lab, "by-proxy", kubeconfig, "--tls-server-name=kubernetes")

    file.write_text(second.read_text())
    unrenewed.wait(120)
    with pytest.raises(subprocess.TimeoutExpired):
        watching.wait(3)
    lab.kubectl("create", "configmap", "after-the-proxys-expiry")
    wait_for("event", lambda: "after-the-proxys-expiry" in client.read_log("by-proxy"))
