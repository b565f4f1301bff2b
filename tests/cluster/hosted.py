"""What the tests of a hosted cluster run in the tenant: agents, a web server and a webhook."""

import json
import secrets
import threading
import time
from contextlib import contextmanager
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.lab import node, wait_for
from tests.lab.cluster import ApiError
from tests.lab.tenant import (
    CHART,
    PROXY_LOGIN,
    PROXY_PORT,
    START_SECONDS,
    TUNNEL_NAME,
    Hosting,
    rolled_out,
    slowly,
)
from tests.lab.webhooks import register_webhook
from tests.oidc.provider import Signer

DEFAULT, AGENTS = "/api/v1/namespaces/default", "/api/v1/namespaces/kubegate"
ISSUER, SIGNER = "https://dex.auth.svc", Signer("RS256")
SERVER_PORT = 19443
VERDICT = "the webhook was here"
CALLERS = 2


class Extension(BaseHTTPRequestHandler):
    """A webhook that denies all but Leases, and an OIDC issuer. It keeps connections open."""

    protocol_version, wbufsize = "HTTP/1.1", -1

    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        time.sleep(0.1)  # So that at most moments a call is under way.
        request = review.pop("request")
        verdict = {"uid": request["uid"], "allowed": request["kind"]["kind"] == "Lease"}
        self.answer(review | {"response": verdict | {"status": {"message": VERDICT}}})

    def do_GET(self):
        self.answer({"issuer": ISSUER, "jwks_uri": f"{ISSUER}/keys", "keys": [SIGNER.jwk()]})

    def answer(self, document):
        body = json.dumps(document).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def hosted_tenant(**shape):
    """A tenant with the pod `web` on t2, and a webhook and an issuer on t1."""
    with Hosting(**shape) as hosting, _extension_server(hosting.tenant):
        tenant = hosting.tenant
        # The agents must be fit for the strictest of the Pod Security Standards.
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        tenant.api("/api/v1/namespaces", {"metadata": {"name": "kubegate", "labels": labels}})
        tenant.api("/api/v1/namespaces", {"metadata": {"name": "auth"}})
        url = f"http://{PROXY_LOGIN}@{tenant.ingress.ip}:{PROXY_PORT}"
        tenant.api(f"{AGENTS}/secrets", {"metadata": {"name": "proxy"}, "stringData": {"url": url}})
        wait_for("account", lambda: tenant.api("/api/v1/namespaces/auth/serviceaccounts/default"))
        # The pods hold only busybox, so this one passes its connections to the server on its node.
        script = f"exec nc -ll -p 8443 -e nc {tenant.workers[0].ip} {SERVER_PORT}"
        tenant.api("/api/v1/namespaces/auth/pods", node.pod_manifest("dex", "t1", script))
        tenant.api(f"{DEFAULT}/pods", node.pod_manifest("web", "t2", node.WEB_SERVER))
        spec = {"selector": {"app": "dex"}, "ports": [{"port": 443, "targetPort": 8443}]}
        tenant.api("/api/v1/namespaces/auth/services", {"metadata": {"name": "dex"}, "spec": spec})
        selector = {"matchLabels": {"hook": "yes"}}
        register_webhook(tenant, "auth/dex", "configmaps", objectSelector=selector)
        yield tenant


@contextmanager
def _extension_server(tenant):
    worker, identity = tenant.workers[0], tenant.ca.issue("dex", "dex", serves=["dex.auth.svc"])
    with worker.network():
        server = ThreadingHTTPServer((worker.ip, SERVER_PORT), Extension)
    server.handle_error = lambda *_: None  # The API server resets the connections that it drops.
    server.socket = tenant.ca.server_context(identity).wrap_socket(
        server.socket, server_side=True, do_handshake_on_connect=False
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with server:
        yield
        server.shutdown()


def install_agents(tenant, kind, *settings):
    """By Helm. A DaemonSet looks the ingress up in DNS, and relay agents go through the proxy."""
    values = [f"agent.kind={kind}", f"agent.servers={{{TUNNEL_NAME}:443}}", *settings]
    if kind == "Deployment":
        values.append("agent.proxy.secretName=proxy")
    flags = [f"--set={value}" for value in values]
    tenant.helm("upgrade", "--install", "--reset-values", "kubegate", CHART, *flags)
    await_agents(tenant, kind)


def agents_path(kind):
    return f"/apis/apps/v1/namespaces/kubegate/{kind.lower()}s/kubegate-agent"


def agent_pods(tenant):
    return {pod["metadata"]["name"]: pod for pod in tenant.api(f"{AGENTS}/pods")["items"]}


def await_agents(tenant, kind):
    """Wait until they have rolled out, and the old pods are gone."""

    def done():
        return rolled_out(tenant.api(agents_path(kind))) and len(agent_pods(tenant)) == 2

    wait_for(f"ready agents of the {kind}", slowly(done), START_SECONDS)


def restart(api, path):
    """What `kubectl rollout restart` does."""
    stamp = {"kubectl.kubernetes.io/restartedAt": datetime.now(UTC).isoformat()}
    api(path, {"spec": {"template": {"metadata": {"annotations": stamp}}}}, method="PATCH")


def call_webhook(tenant, at=""):
    """True if the webhook gave its verdict. Any other outcome is an OSError."""
    manifest = {"metadata": {"name": "probe", "labels": {"hook": "yes"}}}
    try:
        tenant.api(f"{DEFAULT}/configmaps?dryRun=All", manifest, at=at)
    except ApiError as error:
        if VERDICT in str(error):
            return True
        raise
    raise OSError("the webhook was not called")


@contextmanager
def no_webhook_call_fails(tenant):
    """Call the webhook through the ingress, back to back, until the block ends."""
    done, outcomes = threading.Event(), []

    def keep_calling():
        while not done.is_set():
            try:
                outcomes.append(call_webhook(tenant))
            except Exception as error:
                outcomes.append(f"{datetime.now(UTC):%T.%f} {error!r}")
                done.wait(0.1)

    callers = [threading.Thread(target=keep_calling) for _ in range(CALLERS)]
    for caller in callers:
        caller.start()
    try:
        yield
    finally:
        done.set()
        for caller in callers:
            caller.join()
    failures = [outcome for outcome in outcomes if outcome is not True]
    print(f"{len(outcomes)} webhook calls, of which {len(failures)} failed")
    assert not failures, "\n".join(failures)
    assert len(outcomes) > 20


def assert_everything_works(tenant):
    """Logs, exec, port-forward and the webhook, from each of the two replicas."""
    replicas = tenant.replicas().values()
    assert len(set(replicas)) == 2
    wait_for("pod web", lambda: tenant.is_ready(f"{DEFAULT}/pods/web"), 120)
    for at in replicas:
        assert tenant.kubectl("logs", "web", at=at).stdout == "hello from web\n"
        assert (
            tenant.kubectl("exec", "-i", "web", "--", "cat", input="ping", at=at).stdout == "ping"
        )
        page = forwarded_page(tenant, tenant.kubectl_command(at=at), "web", 8080)
        assert page.endswith("hello from web\n")
        assert call_webhook(tenant, at)


def forwarded_page(tenant, kubectl, pod, port, path="/"):
    client, name = tenant.hosting.host("client"), f"port-forward-{secrets.token_hex(4)}"
    client.spawn([*kubectl, "port-forward", pod, f"18080:{port}"], name=name)
    try:
        client.await_daemon(name, lambda: "Forwarding" in client.read_log(name))
        with client.connect("127.0.0.1", 18080, timeout=60) as connection:
            connection.sendall(f"GET {path} HTTP/1.0\r\n\r\n".encode())
            return connection.makefile().read()
    finally:
        client.kill(name)


def tunnel_status(tenant, replica):
    """By the image's own command, since the admin port is on the pod's loopback."""
    command = ("exec", replica, "-c", "tunnel", "--", "kubegate", "status", "--json")
    reports = json.loads(tenant.hosting.kubectl(*command, "--timeout=30s").stdout)
    return next(report for report in reports if report["daemon"] == "tunnel")
