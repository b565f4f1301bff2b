"""What the tests of `kubegate setup` on kubeadm clusters share."""

import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from http.client import HTTPException

import yaml

from cli.setup.api_server import MANIFEST, Pod
from tests.lab import wait_for
from tests.lab.control_plane import ADMIN_CONF, PKI
from tests.lab.image import IMAGE
from tests.lab.kubeadm import BRISK

MAX_REQUESTS = 20_000
SETUP = "kubegate setup control-plane"
HOOK_SERVICE = {"namespace": "default", "name": "hook"}
TICKETS = """\
kubegate ticket keygen signing.key
kubegate ticket trust signing.key.pub --kubeconfig admin.conf
kubegate ticket issue --key signing.key --subject operator --ttl 12h > operator.ticket
kubegate ticket kubeconfig --ticket-file operator.ticket --kubeconfig admin.conf > gated.conf
"""


def configuration(*arguments, api_server=None, **more):
    """A ClusterConfiguration whose API server restarts quickly, with these (name, value) flags."""
    flags = [BRISK, *({"name": name, "value": value} for name, value in arguments)]
    server = {"extraArgs": flags} | (api_server or {})
    return {"kind": "ClusterConfiguration", "apiServer": server} | more


def webhook(**client_config):
    """An admission webhook with no rules. Setup finds it, and no request waits for it."""
    hook = {"name": "hook.example.test", "sideEffects": "None", "admissionReviewVersions": ["v1"]}
    return {
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "ValidatingWebhookConfiguration",
        "metadata": {"name": "hook"},
        "webhooks": [hook | {"clientConfig": client_config}],
    }


def give_client_admin_conf(cluster):
    cluster.host("client").write(
        "/run/admin.conf", cluster.host("cp1").path(ADMIN_CONF).read_text()
    )


def await_control_planes(cluster):
    """kubeadm may end before the kubelet reports an API server's pod, and setup refuses so long."""
    for cp in cluster.cp_names:
        mirror_pod = "-nkube-system", "pod", f"kube-apiserver-{cp}"
        wait_for("ready node", partial(cluster.is_ready, "node", cp))
        wait_for("API server", partial(cluster.is_ready, *mirror_pod), 120)


def await_scheduler(cluster):
    """`kubeadm upgrade` gives a Job 15 s, and a scheduler that was cut off takes longer."""
    cluster.kubectl("create", "job", "first", f"--image={IMAGE}", "--", "true")
    wait_for("a Job", lambda: cluster.get("job", "first")["status"].get("succeeded"), 180)


def api_server(cluster, cp):
    return Pod.parse(cluster.host(cp).path(MANIFEST).read_bytes())


def outside(cluster, kubeconfig, *args):
    """Run kubectl on the machine that is no node."""
    command = ["kubectl", f"--kubeconfig=/run/{kubeconfig}", "--request-timeout=20s", *args]
    return cluster.host("client").run(command, check=False)


def assert_answers(cluster, kubeconfig, *flags):
    wait_for("answer", lambda: outside(cluster, kubeconfig, *flags, "get", "nodes").returncode == 0)


def assert_only_tickets_get_in(cluster):
    assert_answers(cluster, "gated.conf")
    wait_for("refusal", lambda: "ticket" in outside(cluster, "admin.conf", "get", "nodes").stderr)


def assert_healthy(cluster, on):
    """`doctor` finds nothing, once the links are up."""

    def clean():
        result = cluster.shell(on, "kubegate doctor", check=False)
        if result.returncode:
            raise OSError("\n".join(x for x in result.stdout.splitlines() if x[:2] != "ok"))
        return True

    wait_for(f"clean doctor on {on}", clean, 120)


def state_of(cluster, cp):
    """All that setup may change on a control plane and in its cluster."""
    config = cluster.get("-nkube-system", "configmap", "kubeadm-config")["data"]
    roles = cluster.get("-A", "clusterroles,clusterrolebindings,roles,rolebindings")["items"]
    files = "find /etc/kubernetes /etc/kubegate /etc/systemd/system -type f -o -type l"
    units = "systemctl list-units --no-legend --plain --state=active 'kubegate-*' | cut -d' ' -f1"
    return {
        "kubeadm-config": yaml.safe_load(config["ClusterConfiguration"]),
        "roles": [
            (r["kind"], r.get("rules")) for r in roles if "kubegate" in r["metadata"]["name"]
        ],
        "files": cluster.shell(cp, f"{files} | sort | xargs sha256sum").stdout.splitlines(),
        "units": cluster.shell(cp, units).stdout.split(),
    }


def refused(cluster, on, command):
    """The sentence with which a command is refused. It must leave everything as it was."""
    before = state_of(cluster, on)
    result = cluster.shell(on, command, check=False)
    assert result.returncode == 2, result.stdout + result.stderr
    assert state_of(cluster, on) == before
    sentence = result.stderr.splitlines()[-1]
    assert sentence.endswith("(--force overrules this)")
    return sentence


def put_back(cluster, on, command):
    """The sentence with which a command fails its proof. It must leave everything as it was."""
    before = state_of(cluster, on)
    result = cluster.shell(on, command, check=False)
    assert result.returncode == 1, result.stdout + result.stderr
    assert result.stderr.endswith("Everything was put back\n"), result.stderr
    assert state_of(cluster, on) == before
    return result.stderr.splitlines()[-1]


def strict_handshake(cluster, cp, ca=f"{PKI}/ca.crt"):
    """Connect as Python 3.13 does, and return the server's certificate."""
    host = cluster.host(cp)
    context = ssl.create_default_context(cafile=host.path(ca))
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    with context.wrap_socket(
        host.connect(host.ip, cluster.api_port), server_hostname="kubernetes"
    ) as tls:
        return tls.getpeercert()


@contextmanager
def steady_client(cluster):
    """Keep connections going through the balancer, and fail if it ever had no server for one."""
    lb = cluster.host("lb")
    start = len(lb.read_log("haproxy"))
    with asking(lambda: cluster.host("client").connect(lb.ip, 6443).close(), 0.2):
        yield
    log = lb.read_log("haproxy")[start:]
    assert "api/cp" in log
    assert "no server available" not in log


@contextmanager
def asking(ask, pause):
    """Call `ask` again and again, in a thread. Gives the list of its failures, as it grows."""
    done, failures = threading.Event(), []

    def keep_asking():
        for count in range(1, MAX_REQUESTS):
            try:
                ask()
            except (OSError, HTTPException, AssertionError) as error:
                failures.append((count, time.strftime("%T"), error))
            if done.wait(pause):
                return count
        raise AssertionError("the client stopped before the step did")

    with ThreadPoolExecutor(1) as pool:
        traffic = pool.submit(keep_asking)
        try:
            yield failures
        finally:
            done.set()
    print(f"{traffic.result()} requests, of which these failed: {failures}")
