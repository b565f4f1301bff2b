"""Real clients through HAProxy and two enforcing gates."""

import json
import sys
from contextlib import contextmanager

import pytest

from cli.setup.identity import KUBECONFIG
from demo.authority import Authority
from tests.lab import deploy, tools, wait_for
from tests.lab.control_plane import ADMIN_CONF, KUBERNETES_SERVICE_IP
from tests.support import REPOSITORY

PYTHON_CLIENT = """
import sys
from kubernetes import client, config

settings = client.Configuration()
config.load_kube_config(sys.argv[1], client_configuration=settings)
settings.proxy = settings.host
settings.proxy_headers = {"Proxy-Authorization": f"Bearer {sys.argv[2]}"}
api = client.CoreV1Api(client.ApiClient(settings))
print(*(node.metadata.name for node in api.list_node().items))
"""


@pytest.fixture(scope="module")
def lab():
    with deploy(parts=["gate"], control_planes=2, workers=1, kube_proxy="iptables") as deployed:
        deployed.cluster.run_pod("web", "w1")
        yield deployed


@contextmanager
def running(lab, name, kubeconfig, *arguments):
    client = lab.cluster.host("client")
    process = client.spawn(["kubectl", f"--kubeconfig={kubeconfig}", *arguments], name=name)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def await_output(lab, name, words):
    wait_for(f"{words!r} from {name}", lambda: words in lab.cluster.host("client").read_log(name))


def refusal(lab, kubeconfig):
    result = lab.cluster.kubectl("get", "nodes", kubeconfig=kubeconfig, check=False)
    return result.stderr if result.returncode else ""


def straight_to(lab, cp, ticket):
    """A ticket holder's kubeconfig for one gate, without the balancer."""
    c = lab.cluster
    plain = c.ca.kubeconfig(f"to-{cp}", c.admin, f"https://{c.host(cp).ip}:6443")
    path = ticket.with_suffix(f".{cp}")
    path.write_text(
        lab.kubegate("ticket", "kubeconfig", f"--ticket-file={ticket}", f"--kubeconfig={plain}")
    )
    return path


def curl(lab, *flags, address=None):
    c = lab.cluster
    url = f"https://{address}:6443" if address else c.lb_url
    tls = ["--cacert", c.ca.cert, "--cert", c.admin.cert, "--key", c.admin.key]
    proxy = ["--proxy", url, "--proxy-cacert", c.ca.cert] if flags else []
    return c.host("client").run(["curl", "-sS", *tls, *proxy, *flags, f"{url}/version"]).stdout


def probe(lab, cp):
    url = f"http://{lab.cluster.host(cp).ip}:9443/readyz"
    return (
        lab.cluster.host("lb")
        .run(["curl", "-sm20", "-o/dev/null", "-w%{http_code}", url], check=False)
        .stdout
    )


def test_kubectl_needs_a_ticket_and_is_told_so(lab):
    assert "kubegate: a ticket is needed" in refusal(lab, lab.cluster.admin_kubeconfig)
    assert lab.kubectl("get", "nodes", "-oname").stdout == "node/w1\n"
    client = lab.cluster.host("client").ip
    wait_for(
        "access log",
        lambda: any(
            f"source={client} path=door subject=operator" in g.log() for g in lab.all("gate")
        ),
    )


def test_kubectl_watches(lab):
    with running(lab, "watch", lab.kubeconfig, "get", "configmaps", "--watch"):
        await_output(lab, "watch", "kube-root-ca.crt")
        lab.kubectl("create", "configmap", "fresh")
        await_output(lab, "watch", "fresh")


@pytest.mark.parametrize(("websockets", "protocol"), [("true", "Sec-Websocket"), ("false", "SPDY")])
def test_kubectl_execs(lab, websockets, protocol):
    env = {"KUBECTL_REMOTE_COMMAND_WEBSOCKETS": websockets}
    result = lab.kubectl("-v=8", "exec", "-i", "web", "--", "cat", input="x" * 300_000, env=env)
    assert result.stdout == "x" * 300_000
    assert protocol.lower() in result.stderr.lower()


@pytest.mark.parametrize("websockets", ["true", "false"])
def test_kubectl_forwards_a_port(lab, websockets):
    client = lab.cluster.host("client")
    command = ["kubectl", f"--kubeconfig={lab.kubeconfig}", "port-forward", "web", "18080:8080"]
    name = f"forward-{websockets}"
    process = client.spawn(command, name=name, env={"KUBECTL_PORT_FORWARD_WEBSOCKETS": websockets})
    await_output(lab, name, "Forwarding from")
    assert client.run(["curl", "-sS", "http://127.0.0.1:18080"]).stdout == "hello from web\n"
    process.kill()
    process.wait()


def test_helm_installs_a_chart(lab):
    chart, client = lab.cluster.dir / "chart", lab.cluster.host("client")
    (chart / "templates").mkdir(parents=True)
    (chart / "Chart.yaml").write_text("{apiVersion: v2, name: chart, version: 1.0.0}")
    manifest = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "from-helm"}}
    (chart / "templates/map.yaml").write_text(json.dumps(manifest))
    install = [tools.HELM, "install", "release", chart, "--kubeconfig"]
    refused = client.run([*install, lab.cluster.admin_kubeconfig], check=False)
    assert "a ticket is needed" in refused.stderr
    client.run([*install, lab.kubeconfig])
    assert lab.cluster.api("/api/v1/namespaces/default/configmaps/from-helm")


def test_curl_over_both_families(lab):
    c, ticket = lab.cluster, lab.ticket().read_text().strip()
    for address in (None, f"[{c.host('lb').ip6}]"):
        assert "a ticket is needed" in curl(lab, address=address)
        assert "gitVersion" in curl(lab, "--proxy-user", f"ticket:{ticket}", address=address)
    source = f"source={c.host('client').ip6} path=door subject=operator"
    wait_for("access log", lambda: any(source in gate.log() for gate in lab.all("gate")))


def test_the_python_client(lab):
    command = [sys.executable, "-c", PYTHON_CLIENT, lab.cluster.admin_kubeconfig]
    client = lab.cluster.host("client")
    assert client.run([*command, lab.ticket().read_text().strip()]).stdout == "w1\n"
    assert "the ticket is not valid" in client.run([*command, "spoilt"], check=False).stderr


def test_a_pod_reaches_the_kubernetes_service_without_a_ticket(lab):
    c = lab.cluster
    pod = c.api("/api/v1/namespaces/default/pods/web")["status"]["podIP"]
    sandbox = c.host("w1").run(["ip", "netns", "list"]).stdout.split()[0]
    url = f"https://{KUBERNETES_SERVICE_IP}/version"
    fetch = ["ip", "netns", "exec", sandbox, "curl", "-sm5", "--cacert", c.ca.cert, url]
    wait_for("answer", lambda: "gitVersion" in c.host("w1").run(fetch, check=False).stdout)
    line = f"reason=inside verdict=admitted source={pod} path=relay"
    wait_for("access log", lambda: any(line in gate.log() for gate in lab.all("gate")))


def test_a_revocation_cuts_at_every_gate_and_holds_with_the_api_server_down(lab):
    c, ticket = lab.cluster, lab.ticket("leaver")
    one, other = (straight_to(lab, cp, ticket) for cp in c.cp_names)
    follow = ("exec", "web", "--", "sh", "-c", "echo attached; sleep 600")
    with (
        running(lab, "one", one, *follow) as first,
        running(lab, "other", other, *follow) as second,
    ):
        await_output(lab, "one", "attached")
        await_output(lab, "other", "attached")
        lab.kubegate(
            "ticket", "revoke", f"--ticket-file={ticket}", f"--kubeconfig={lab.kubeconfig}"
        )
        first.wait(30)
        second.wait(30)
    assert all(gate.metric("kubegate_gate_cut_connections_total") for gate in lab.all("gate"))
    assert "kubegate: ticket was revoked" in refusal(lab, other)

    saved = c.host("cp1").path("/var/lib/kubegate/policy.json")
    wait_for("saved revocation", lambda: json.loads(saved.read_text())["revoked_tickets"])
    api_server = c.host("cp1").processes["kube-apiserver"]
    api_server.kill()
    api_server.wait()
    lab.daemon("gate", "cp1").restart()
    assert "kubegate: ticket was revoked" in refusal(lab, one)
    assert probe(lab, "cp1") == "503"
    c.start_apiserver("cp1")
    wait_for("passing probe", lambda: probe(lab, "cp1") == "200")


def test_the_probe_falls_back_when_its_credential_is_refused(lab):
    c, gate = lab.cluster, lab.daemon("gate", "cp1")
    host = c.host("cp1")

    def await_method(method):
        wait_for(method, lambda: gate.metric("kubegate_gate_probe_method", method=method))
        wait_for("passing probe", lambda: probe(lab, "cp1") == "200")

    good = host.path(KUBECONFIG).read_bytes()
    foreign = Authority(c.dir / "foreign").admin()
    c.write_kubeconfig(host, KUBECONFIG, foreign, "https://127.0.0.1:6443")
    gate.restart()
    await_method("anonymous")

    host.processes["kube-apiserver"].kill()
    host.processes["kube-apiserver"].wait()
    c.extra_args = {"kube-apiserver": ["--anonymous-auth=false"]}
    c.start_apiserver("cp1")
    await_method("tcp")
    assert any("only checks the port" in warning for warning in gate.status()["warnings"])

    host.write(KUBECONFIG, good, 0o600)
    await_method("credential")


def test_the_way_back_in_with_the_key_lost_and_the_balancer_dark(lab):
    c, shell = lab.cluster, lab.cluster.host("cp2")
    c.write_kubeconfig(shell, ADMIN_CONF, c.admin, c.lb_url)  # As kubeadm writes it.
    lab.ticket_key.unlink()
    c.blackhole("lb")
    work = c.dir / "recovery"
    work.mkdir()
    manual = (REPOSITORY / "docs/gate.md").read_text().split("## Getting back in")[1]
    steps = "".join(manual.split("```sh")[n].split("```")[0] for n in (1, 2))
    assert "w1" in shell.run(["sh", "-ec", f"cd {work}\n{steps}"]).stdout
    for cp in c.cp_names:
        kubeconfig = straight_to(lab, cp, work / "ticket")
        wait_for(f"way in at {cp}", lambda kubeconfig=kubeconfig: not refusal(lab, kubeconfig))
