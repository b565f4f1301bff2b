"""One real gate before a stand-in API server, and ways to reach it from any source."""

import json
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from importlib import import_module

from cryptography.hazmat.primitives.serialization import load_pem_private_key

from demo.client import DOOR_NAME, Client, dial, dial_door
from demo.stack import OUTSIDER, Stack
from gateway.tickets import configmap
from gateway.tickets.carrier import make_carrier
from gateway.tickets.keys import SigningKey
from gateway.tickets.ticket import UnverifiedToken, issue
from kubegate.cluster.api import Api
from tests.gate.wire import proxy_v2
from tests.support import assert_no_defect, eventually

CONNECTIONS = "kubegate_gate_connections_total"

# Values for `rig(constants=...)`.
# A gate that stays ready, however long the stand-in takes to answer /readyz.
PATIENT = {"gateway.gate.upstream:ANSWER_SECONDS": 30, "gateway.gate.server:WARM_UP_SECONDS": 30}
# For counting descriptors: any late answer to /readyz otherwise holds one for another 30 s.
BRIEF_SECOND_CONNECTION = {"kubegate.cluster.late_readyz:KEEP_SECONDS": 1}


class Rig:
    def __init__(self, stack):
        self.stack = stack
        self.host = stack.control_planes[0]
        self.gate, self.api = self.host.gate, self.host.api
        self.worker = stack.workers[0]
        self.context = stack.authority.client_context(stack.operator)
        self._key = SigningKey.parse(stack.plan.ticket_key.read_bytes())

    def from_balancer(self, first=b""):
        sock = dial(self.host.address, source=self.stack.plan.balancer.host)
        sock.sendall(first)
        return sock

    def client(self, source, header=proxy_v2):
        """With no ticket, announced by the balancer as `source`."""
        return Client(lambda: self.from_balancer(header(source)), self.context)

    def direct(self, source=""):
        return Client(partial(dial, self.host.address, source=source), self.context)

    def outside(self, source=OUTSIDER):
        return dial(self.stack.balancer.address_for(source))

    def door(self, ticket, source=OUTSIDER, shows=None):
        return dial_door(self.stack.balancer.address_for(source), shows or self.context, ticket)

    def holder(self, ticket, source=OUTSIDER, shows=None):
        return Client(partial(self.door, ticket, source, shows), self.context, DOOR_NAME)

    def carrying(self, ticket, key=None):
        """A client context whose carrier has this key, or follows the operator's certificate."""
        if key is None:
            operator = self.stack.operator
            pem = operator.cert.read_bytes() + make_carrier(ticket) + operator.key.read_bytes()
        else:
            pem = make_carrier(ticket, load_pem_private_key(key, None).public_key()) + key
        context = self.stack.authority.client_context()
        with tempfile.NamedTemporaryFile() as file:
            file.write(pem)
            file.flush()
            context.load_cert_chain(file.name)
        return context

    def ticket(self, subject="operator", lifetime=3600, age=0, cidrs=(), client_key=None):
        now = time.time() - age
        return issue(self._key, subject, "kubernetes", lifetime, now, cidrs, client_key)

    def change_policy(self, change):
        configmap.update(Api.from_kubeconfig(self.stack.kubeconfig), change)

    def revoke(self, subject):
        self.change_policy(lambda policy: policy.revoke_subject(subject, time.time()))

    def count(self, **labels):
        return self.gate.metric(CONNECTIONS, **labels)

    def table(self, name):
        return self.gate.status()["tables"][name]

    def events(self, event, **fields):
        lines = [json.loads(line) for line in self.gate.log().split("\n")[:-1] if line[0] == "{"]
        return [line for line in lines if (fields | {"event": event}).items() <= line.items()]

    def probe(self, request=b"GET /readyz HTTP/1.0\r\n\r\n"):
        with dial(self.host.probe) as sock, sock.makefile("rb") as reply:
            sock.sendall(request)
            return reply.read()

    def await_probe(self, status):
        eventually(lambda: self.probe().split()[1] == b"%d" % status, f"{status} on the probe port")


def set_constants(stack, constants):
    """Give each "MODULE:NAME" its value in every process of the gates, from their next start."""
    (folder := stack.dir / "constants").mkdir()
    with (folder / "sitecustomize.py").open("w") as file:
        for place, value in constants.items():
            module, name = place.split(":")
            assert hasattr(import_module(module), name), place
            print(f"import {module}; {module}.{name} = {value!r}", file=file)
    for host in stack.control_planes:
        host.gate.env["PYTHONPATH"] = str(folder)


@contextmanager
def rig(*flags, autostart=True, parts=("gate",), control_planes=1, constants=None):
    flags = {"gate": ["--log-format=json", "--shutdown-delay=0", *flags]}
    stack = Stack(control_planes, 1, parts=parts, flags=flags, autostart=autostart)
    if constants:
        set_constants(stack, constants)
    with stack:
        made = Rig(stack)
        yield made
        assert_no_defect(made.gate)


def status(client):
    with client:
        return client.get("/version").status


def ticket_id(token):
    return UnverifiedToken.parse(token).ticket().id
