"""Everything that a real API server sends through the tunnel, in both egress modes.

cp1 speaks HTTPConnect and cp2 GRPC. The worker accepts no inbound connection, so whatever works
here went through its agent.
"""

import base64
import hashlib
import json
import random
import secrets
import stat
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from cli.setup import proof
from kubegate.cluster.api import Api
from kubegate.cluster.identity import Credentials
from kubegate.wire.address import HostPort
from tests.lab import deploy, node, wait_for
from tests.lab.cluster import ApiError
from tests.lab.control_plane import ADMIN_CONF, EGRESS_SOCKET
from tests.lab.webhooks import register_webhook

MODES = {"cp1": "HTTPConnect", "cp2": "GRPC"}
DEFAULT = "/api/v1/namespaces/default"
HELLO = "hello from web\n"
EXTENSION_PORT = 19443
GROUP = "lab.kubegate.test"
HOOKS = {"pod-hook": 8443, "host-hook": 9444}


class Extension(BaseHTTPRequestHandler):
    """A webhook that denies everything, and an aggregated API. Each call is a new connection."""

    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        verdict = {"allowed": False, "status": {"message": "the webhook was here"}}
        self.answer(review | {"response": {"uid": review.pop("request")["uid"], **verdict}})

    def do_GET(self):
        if self.path.startswith(f"/apis/{GROUP}/v1"):
            listing = {"kind": "APIResourceList", "groupVersion": f"{GROUP}/v1", "resources": []}
            self.answer(listing | {"path": self.path})
        else:
            self.send_error(404)

    def answer(self, body):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@contextmanager
def extension_server(cluster):
    """The pods hold only busybox, so they pass their connections to this server on their node."""
    worker = cluster.host("w1")
    identity = cluster.ca.issue("hooks", "hooks", serves=[f"{name}.default.svc" for name in HOOKS])
    with worker.network():
        server = ThreadingHTTPServer((worker.ip, EXTENSION_PORT), Extension)
    server.socket = cluster.ca.server_context(identity).wrap_socket(
        server.socket, server_side=True, do_handshake_on_connect=False
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with server:
        yield
        server.shutdown()


def expose(cluster, name, port, target_port):
    spec = {"selector": {"app": name}, "ports": [{"port": port, "targetPort": target_port}]}
    cluster.api(f"{DEFAULT}/services", {"metadata": {"name": name}, "spec": spec})


def install_extensions(cluster):
    ca = base64.b64encode(cluster.ca.cert.read_bytes()).decode()
    for name, port in HOOKS.items():
        script = f"exec nc -ll -p {port} -e nc {cluster.host('w1').ip} {EXTENSION_PORT}"
        cluster.run_pod(name, "w1", script, ports=[port], hostNetwork=name == "host-hook")
        expose(cluster, name, 443, port)
        selector = {"matchLabels": {"hook": name}}
        register_webhook(cluster, f"default/{name}", "configmaps", objectSelector=selector)
    spec = {"group": GROUP, "version": "v1", "groupPriorityMinimum": 100, "versionPriority": 1}
    spec |= {"service": {"namespace": "default", "name": "pod-hook"}, "caBundle": ca}
    cluster.api(
        "/apis/apiregistration.k8s.io/v1/apiservices",
        {"metadata": {"name": f"v1.{GROUP}"}, "spec": spec},
    )


def restart_api_servers(cluster, *flags):
    cluster.extra_args = {"kube-apiserver": flags}
    for cp in MODES:
        cluster.host(cp).kill("kube-apiserver")
        cluster.start_apiserver(cp)


@pytest.fixture(scope="module")
def lab():
    shape = {"control_planes": 2, "workers": 1, "kube_proxy": "iptables", "egress": MODES}
    flags = {"tunnel": ["--agent-wait=1s"]}
    with deploy(("tunnel", "agent"), flags, **shape) as lab, extension_server(lab.cluster):
        lab.cluster.run_pod("web", "w1")
        expose(lab.cluster, "web", 80, 8080)
        install_extensions(lab.cluster)
        lab.wait_linked()
        yield lab


class ControlPlane:
    def __init__(self, lab, name):
        self.cluster, self.name = lab.cluster, name
        self.host, self.tunnel = lab.cluster.host(name), lab.daemon("tunnel", name)

    def kubectl(self, *args, **options):
        return self.cluster.kubectl(*args, on=self.name, **options)

    def get(self, path):
        return self.cluster.api(path, on=self.name)

    def error_of(self, path):
        return self.kubectl("get", "--raw", path, check=False).stderr

    @contextmanager
    def following(self, *args):
        """Run kubectl in the background, and yield a function that reads its output so far."""
        name = f"kubectl-{secrets.token_hex(4)}"
        process = self.host.spawn(["kubectl", f"--kubeconfig={ADMIN_CONF}", *args], name=name)
        yield lambda: self.host.read_log(name)
        process.kill()

    @contextmanager
    def dialling(self, route):
        """Require that the block makes a dial by this route, in this control plane's mode."""
        labels = {"mode": MODES[self.name].lower(), "route": route, "result": "ok"}
        before = self.tunnel.metric("kubegate_tunnel_dials_total", **labels)
        yield
        assert self.tunnel.metric("kubegate_tunnel_dials_total", **labels) > before

    def webhook_answers(self, name):
        manifest = {"metadata": {"name": "probe", "labels": {"hook": name}}}
        try:
            self.cluster.api(f"{DEFAULT}/configmaps?dryRun=All", manifest, on=self.name)
        except ApiError as error:
            if "the webhook was here" in str(error):
                return True
            raise
        return False


@pytest.fixture(params=MODES, ids=MODES.get)
def cp(lab, request):
    return ControlPlane(lab, request.param)


def test_the_socket_is_private(cp):
    assert stat.S_IMODE(cp.host.path(EGRESS_SOCKET).stat().st_mode) == 0o600


def test_logs(cp):
    assert cp.kubectl("logs", "web").stdout == HELLO


def test_following_logs(cp):
    name = f"follow-{cp.name}"
    cp.cluster.run_pod(name, "w1", "echo first; touch /tmp/log; exec tail -f /tmp/log")
    with cp.following("logs", "-f", name) as output:
        wait_for("first line", lambda: output() == "first\n")
        cp.kubectl("exec", name, "--", "sh", "-c", "echo second >> /tmp/log")
        wait_for("second line", lambda: output() == "first\nsecond\n")


@pytest.mark.parametrize("websockets", ["true", "false"], ids=["websocket", "spdy"])
def test_exec(cp, websockets):
    env = {"KUBECTL_REMOTE_COMMAND_WEBSOCKETS": websockets}
    command = ("exec", "-i", "web", "--", "sh", "-c", "cat; exit 7")
    with cp.dialling("kubelet"):
        done = cp.kubectl(*command, input="ping", env=env, check=False)
    assert (done.stdout, done.returncode) == ("ping", 7)


def test_attach(cp):
    name = f"attach-{cp.name}"
    manifest = node.pod_manifest(name, "w1", 'read -r line; echo "got $line"; sleep 1')
    manifest["spec"]["containers"][0] |= {"stdin": True, "stdinOnce": True}
    cp.cluster.api(f"{DEFAULT}/pods", manifest)
    wait_for("pod", lambda: cp.cluster.is_ready(f"{DEFAULT}/pods/{name}"))
    assert cp.kubectl("attach", "-i", name, input="ping\n").stdout == "got ping\n"


def test_copying_20_mib_each_way(cp):
    content = random.Random(cp.name).randbytes(20 << 20)
    sent, received = cp.host.dir / "sent", cp.host.dir / "received"
    sent.write_bytes(content)
    cp.kubectl("cp", str(sent), "web:/tmp/copy", timeout=120)
    cp.kubectl("cp", "web:/tmp/copy", str(received), timeout=120)
    assert hashlib.sha256(received.read_bytes()).digest() == hashlib.sha256(content).digest()


def test_port_forward(cp):
    with cp.following("port-forward", "web", "18080:8080") as output:
        wait_for("forwarded port", lambda: "Forwarding" in output())
        with cp.host.connect("127.0.0.1", 18080, timeout=30) as client:
            client.sendall(b"GET / HTTP/1.0\r\n\r\n")
            assert client.makefile().read().endswith(HELLO)


@pytest.mark.parametrize("through", ["pods/web:8080", "services/web:80"])
def test_pod_and_service_proxy(cp, through):
    with cp.dialling("pod"):
        assert wait_for("page", lambda: cp.get(f"{DEFAULT}/{through}/proxy/")) == HELLO


def test_node_proxy(cp):
    assert cp.get("/api/v1/nodes/w1/proxy/healthz") == "ok"


@pytest.mark.parametrize("hook", HOOKS)
def test_a_webhook_by_cluster_ip(cp, hook):
    with cp.dialling("service"):
        wait_for("verdict", lambda: cp.webhook_answers(hook))


def test_an_aggregated_api(cp):
    path = f"/apis/{GROUP}/v1/things"
    with cp.dialling("service"):
        assert wait_for("answer", lambda: cp.get(path))["path"] == path


def test_kubectl_explains_a_refused_node_port(cp):
    error = cp.error_of(f"/api/v1/nodes/w1:{EXTENSION_PORT}/proxy/")
    assert f"kubegate: node w1: port {EXTENSION_PORT} is refused" in error
    assert f"--node-port {EXTENSION_PORT}" in error


def test_kubectl_explains_a_closed_port(cp):
    error = cp.error_of(f"{DEFAULT}/pods/web:81/proxy/")
    assert "kubegate: node w1: nothing is listening on 10.244.1." in error


@contextmanager
def without_agent(lab):
    agent = lab.daemon("agent", "w1")
    agent.kill()
    try:
        yield
    finally:
        agent.start()
        for tunnel in lab.all("tunnel"):
            wait_for("link", lambda tunnel=tunnel: tunnel.metric("kubegate_tunnel_links"))


def test_kubectl_explains_a_missing_agent(lab):
    with without_agent(lab):
        for name in MODES:
            done = lab.cluster.kubectl("exec", "web", "--", "true", on=name, check=False)
            assert "kubegate: node w1 has had no agent since 20" in done.stderr


def test_setups_proof_finds_an_aggregated_api_and_fails_without_its_agent(lab):
    cluster, name = lab.cluster, f"the aggregated API {GROUP}/v1"
    credentials = Credentials(cluster.admin_kubeconfig)
    api = Api(credentials, HostPort(cluster.bind_address("cp1"), 6443))
    live = SimpleNamespace(
        nodes=[],
        webhooks=[],
        objects_at=lambda path: cluster.api(path)["items"],
        cluster=SimpleNamespace(api=api),
    )
    probes = wait_for("an available API", lambda: dict(proof._outbound(live)))
    assert list(probes) == [name]
    with cluster.host("cp1").network():
        wait_for("a passing proof", lambda: not proof.failures(probes))
    with without_agent(lab), cluster.host("cp1").network():
        assert "answered 503" in proof.failures(probes)[name]


class TestWithEndpointRoutingAndHostnames:
    @pytest.fixture(scope="class", autouse=True)
    @staticmethod
    def reconfigured(lab):
        flags = ("--enable-aggregator-routing=true", "--kubelet-preferred-address-types=Hostname")
        restart_api_servers(lab.cluster, *flags)

    @pytest.mark.parametrize(("hook", "route"), [("pod-hook", "pod"), ("host-hook", "node")])
    def test_a_webhook(self, cp, hook, route):
        with cp.dialling(route):
            wait_for("verdict", lambda: cp.webhook_answers(hook))

    def test_an_aggregated_api(self, cp):
        path = f"/apis/{GROUP}/v1/things"
        with cp.dialling("pod"):
            assert wait_for("answer", lambda: cp.get(path))["path"] == path

    def test_a_kubelet_by_hostname(self, cp):
        addresses = cp.get("/api/v1/nodes/w1")["status"]["addresses"]
        assert {"type": "Hostname", "address": "w1"} in addresses
        with cp.dialling("kubelet"):
            assert cp.kubectl("exec", "web", "--", "echo", "hi").stdout == "hi\n"
        assert cp.kubectl("logs", "web").stdout == HELLO
        assert cp.get("/api/v1/nodes/w1/proxy/healthz") == "ok"
