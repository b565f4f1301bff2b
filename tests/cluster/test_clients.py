"""Real clients through an enforcing gate, with and without `kubegate run`: docs/clients.md's table.

`make test-clients` installs them and runs this.
"""

import json
import re
import time
from contextlib import suppress
from functools import partial
from http.client import HTTPException

import pytest

from tests.lab import deploy, tools, wait_for
from tests.repeating import Repeating
from tests.support import REPOSITORY

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

INSTALLED, SCRIPTS = tools.CACHE / "clients", REPOSITORY / "tests/clients"
PYTHON_CLIENTS = ("kubernetes", "kubernetes_asyncio", "kr8s", "lightkube")
CLIENTS = (*PYTHON_CLIENTS, "kubernetes.core", "@kubernetes/client-node")
EXPECTED = {"list": ["web"], "watch": "MODIFIED", "logs": "hello from web", "exec": "from exec"}
# Nothing listens there, on the lab's own client host.
DEAD_PROXY = dict.fromkeys(("HTTPS_PROXY", "https_proxy"), "http://127.0.0.1:9")


@pytest.fixture(scope="module")
def lab():
    assert (INSTALLED / ".stamp").exists(), "run tests/clients/setup"
    with deploy(["gate"], control_planes=1, workers=1) as lab:
        lab.cluster.run_pod("web", "w1")
        with Repeating(partial(change_pod, lab.cluster), 1):
            yield lab


def change_pod(cluster):
    patch = {"metadata": {"annotations": {"changed": str(time.time())}}}
    with suppress(OSError, HTTPException):
        cluster.api("/api/v1/namespaces/default/pods/web", patch, method="PATCH")


def variables(lab, kubeconfig=None):
    return {"KUBECONFIG": str(kubeconfig or lab.kubeconfig), "HOME": str(lab.cluster.dir)} | {
        "XDG_CACHE_HOME": str(lab.cluster.dir / "cache"),
        "NODE_PATH": str(INSTALLED / "node_modules"),
        "LC_ALL": "C.UTF-8",
    }


def results_of(lab, client, *before, verbs=tuple(EXPECTED), kubeconfig=None, env=None):
    """What each verb gave, with the words `before` in front of the client's command."""
    file = lab.cluster.dir / "results.json"
    file.unlink(missing_ok=True)
    if client in PYTHON_CLIENTS:
        words = [INSTALLED / "python/bin/python", SCRIPTS / "python_clients.py", client, *verbs]
    elif client == "kubernetes.core":
        playbook = (SCRIPTS / "playbook.yml", f"--extra-vars=results_file={file}")
        words = [INSTALLED / "python/bin/ansible-playbook", *playbook]
    else:
        words = [INSTALLED / "node/bin/node", SCRIPTS / "node_client.cjs", *verbs]
    env = variables(lab, kubeconfig) | (env or {})
    printed = lab.cluster.host("client").run([*before, *words], env=env, timeout=400).stdout
    results = json.loads(file.read_text() if file.exists() else printed)
    print(client, *before, results)
    return results


def verbs_of(client):
    return [verb for verb in EXPECTED if (client, verb) != ("kubernetes.core", "watch")]


def documented(client):
    """The verbs that docs/clients.md says work: without `run`, and with it."""
    rows = (REPOSITORY / "docs/clients.md").read_text().splitlines()
    cells = next(row for row in rows if row.startswith("|") and f"`{client}`" in row).split("|")
    return [re.findall("|".join(EXPECTED), cell) for cell in cells[3:5]]


@pytest.mark.parametrize("client", CLIENTS)
def test_every_verb_works_under_run(lab, client):
    results = results_of(lab, client, "kubegate", "run", "--", env=DEAD_PROXY)
    assert results == {verb: EXPECTED[verb] for verb in verbs_of(client)}
    assert documented(client)[1] == verbs_of(client)


@pytest.mark.parametrize("client", CLIENTS)
def test_without_run_it_does_what_the_table_says(lab, client):
    results = results_of(lab, client)
    assert [verb for verb in results if results[verb] == EXPECTED[verb]] == documented(client)[0]
    if client == "kubernetes":
        assert "407" in results["list"]["error"]
        assert "kubegate run" in results["list"]["error"]


@pytest.mark.parametrize("client", ["kubernetes", "@kubernetes/client-node"])
def test_a_plugins_kubeconfig_works_under_run(lab, client):
    path = lab.cluster.dir / "plugin.kubeconfig"
    bound = lab.ticket("operator", f"--client-key={lab.cluster.admin.cert}")
    flags = (f"--ticket-file={bound}", f"--kubeconfig={lab.cluster.admin_kubeconfig}")
    lab.kubegate("ticket", "kubeconfig", "--plugin", *flags, f"--output={path}", env=variables(lab))
    assert results_of(lab, client, "kubegate", "run", "--", kubeconfig=path) == EXPECTED


def test_kubectl_gets_through_while_the_balancer_is_down(lab):
    def kubectl(*arguments, **options):
        return lab.kubegate("run", "--", "kubectl", *arguments, env=variables(lab), **options)

    assert kubectl("get", "pods", "-oname") == "pod/web\n"
    lab.cluster.host("lb").kill("haproxy")
    try:
        assert "refused" in lab.kubectl("get", "pods", check=False).stderr
        assert kubectl("get", "pods", "-oname") == "pod/web\n"
        assert kubectl("logs", "web") == "hello from web\n"
        assert kubectl("exec", "-i", "web", "--", "cat", input="echo") == "echo"
    finally:
        lab.cluster.start_lb()
    wait_for("way in", lambda: lab.kubectl("get", "pods", check=False).returncode == 0)


def test_two_clients_need_the_loopback_name_in_the_certificate(lab):
    """`kubegate setup` adds that name. Last, since the certificate stays without it."""
    lab.cluster.kubeadm_names = True
    lab.cluster.issue_apiserver_certificate("cp1")
    run = ("kubegate", "run", "--")

    def lightkube_fails():
        return "127.0.0.1" in str(results_of(lab, "lightkube", *run, verbs=["list"]))

    wait_for("new certificate", lightkube_fails, timeout=120)
    failing = [
        (client, verb)
        for client in CLIENTS
        if client != "lightkube"
        for verb, result in results_of(lab, client, *run).items()
        if result != EXPECTED[verb]
    ]
    assert failing == [("kubernetes_asyncio", "exec")]
