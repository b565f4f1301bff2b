"""One worker's proxy before three control planes, and the questions that tests ask about it."""

import json
import shutil
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPException

from demo import objects
from demo.stack import Stack
from tests.support import eventually

ENDPOINTS_WATCH = "/api/v1/namespaces/default/endpoints?watch=1"
# For tests that promise that nothing is closed, however busy the machine is.
LONG_TIMEOUT = ("--silence-timeout", "30s")
QUICK = ("--probe-interval", "100ms", "--probation", "100ms")


class Scene:
    def __init__(self, stack):
        self.stack = stack
        self.worker = stack.workers[0]
        self.proxy = self.worker.proxy
        self.address = self.worker.proxy_address
        self.state_dir = self.worker.state_dir("proxy")
        self.gated = "gate" in stack.plan.parts
        self._clients = ExitStack()

    def boot(self, *flags):
        """Start the proxy with these flags besides its usual ones."""
        usual = list(self.proxy.command)
        self.proxy.kill()
        self.proxy.command += map(str, (*QUICK, *flags))
        self.proxy.start()
        self.proxy.command = usual
        self.proxy.wait_live()

    def rows(self):
        return {row["address"]: row for row in self.proxy.status()["tables"]["control_planes"]}

    def row(self, host):
        return self.rows().get(str(host.address), {})

    def await_state(self, state, *hosts):
        for host in hosts or self.stack.control_planes:
            eventually(lambda host=host: self.row(host).get("state") == state, f"{state} backend")

    def client(self):
        """A client that has made one request. `server` is the control plane that answered it."""
        client = self._clients.enter_context(self.stack.client(self.address, self.worker.identity))
        name = client.get("/version").json()["server"]
        client.server = next(host for host in self.stack.control_planes if host.name == name)
        return client

    def client_of_first_choice(self):
        """A client on the control plane that the proxy ranked first. Any other may win a hedge."""

        def not_overtaken():
            before = self.proxy.metric("kubegate_proxy_retries_total")
            client = self.client()
            if self.proxy.metric("kubegate_proxy_retries_total") == before:
                return client
            client.close()
            return None

        return eventually(not_overtaken, "the first choice to answer first")

    def client_of(self, host):
        """The emptiest comes first, so a few tries reach every healthy control plane."""
        return eventually(lambda: (c := self.client()).server is host and c, f"{host.name}'s turn")

    def others(self, host):
        return [other for other in self.stack.control_planes if other is not host]

    def await_moved(self, state=None):
        labels = {"state": state} if state else {}
        eventually(
            lambda: self.proxy.metric("kubegate_proxy_moved_clients_total", **labels),
            "the proxy to close a client",
        )

    def saved(self):
        with suppress(ValueError):  # A test may have damaged it.
            document = json.loads((self.state_dir / "proxy-members.json").read_text())
            return {member["address"] for member in document["members"]}
        return set()

    def await_saved(self, *hosts):
        """The proxy uses a member before it has written it down."""
        expected = {str(host.address) for host in hosts or self.stack.control_planes}
        eventually(lambda: self.saved() >= expected, "the saved list")

    def reset(self):
        """Undo what a test broke, and forget what the proxy learned."""
        self._clients.close()
        self.proxy.kill()
        shutil.rmtree(self.state_dir)
        self.state_dir.mkdir()
        self.stack.publish_endpoints(self.stack.control_planes)


@contextmanager
def scene(*parts, control_planes=3, flags=None, hidden=False):
    """The proxy is left for the test to start. `hidden` gates are reached only by the balancer."""
    parts = ["proxy", *parts]
    with Stack(control_planes, 1, parts=parts, flags=flags, autostart=False) as stack:
        if hidden:
            _hide_gates(stack)
        gates = [host.gate.start() for host in stack.control_planes if "gate" in parts]
        for gate in gates:
            gate.wait_ready()
        yield Scene(stack)


def _hide_gates(stack):
    """The cluster knows each control plane by a loopback address on which nothing listens."""
    stack.publish_endpoints([])
    for host in stack.control_planes:
        private = host.pod_ip(30)
        stack.store.put(objects.node(host.name, private, control_plane=True))
        command = host.gate.command
        command[command.index("--node-ip") + 1] = private
        command += ["--bind", host.ip]


@contextmanager
def setting(thing, name, value):
    before = getattr(thing, name)
    setattr(thing, name, value)
    try:
        yield
    finally:
        setattr(thing, name, before)


def works(client):
    """Whether the client's first connection still answers."""
    try:
        return client.get("/version").status == 200 and client.connections == 1
    except TimeoutError:
        raise
    except (OSError, HTTPException):
        return False
