"""A stack whose agents are pods: they have tokens, and the store has their Pods and account."""

import socket
import uuid
from contextlib import suppress

from demo import objects
from demo.daemon import DaemonProcess
from demo.serving import Server, in_thread, pump
from gateway.tunnel.token_login import KEYS_PATH
from kubegate.wire.address import HostPort
from tests.oidc.provider import Signer

NAMESPACE, ACCOUNT = "kubegate", "kubegate-agent"
TOKEN_FLAGS = ("--agent-service-account", f"{NAMESPACE}/{ACCOUNT}")


def agent_pod(name, node, owner="DaemonSet"):
    pod = objects.pod(name, node, namespace=NAMESPACE)
    pod["spec"]["serviceAccountName"] = ACCOUNT
    reference = {"apiVersion": "apps/v1", "kind": owner, "controller": True}
    pod["metadata"] |= {"uid": str(uuid.uuid4()), "ownerReferences": [reference]}
    return pod


def claims_of(pod, account_uid, account=ACCOUNT):
    bound = {
        "namespace": NAMESPACE,
        "serviceaccount": {"name": account, "uid": account_uid},
        "pod": {key: pod["metadata"][key] for key in ("name", "uid")},
        "node": {"name": pod["spec"]["nodeName"]},
    }
    return {"sub": f"system:serviceaccount:{NAMESPACE}:{account}", "kubernetes.io": bound}


class Pods:
    """Plays the controllers and the kubelets: makes the agents' Pods, tokens and processes."""

    def __init__(self, stack):
        self.stack, self.signer = stack, Signer("RS256")
        self.publish(self.signer)
        self.make_account()

    def publish(self, *signers):
        for cp in self.stack.control_planes:
            cp.api.documents[KEYS_PATH] = {"keys": [signer.jwk() for signer in signers]}

    def make_account(self):
        self.account_uid = str(uuid.uuid4())
        metadata = {"name": ACCOUNT, "namespace": NAMESPACE, "uid": self.account_uid}
        self.stack.store.put({"kind": "ServiceAccount", "metadata": metadata})

    def create(self, name, node, owner="DaemonSet"):
        return self.stack.store.put(agent_pod(name, node, owner))

    def token(self, pod, signer=None, **changes):
        claims = claims_of(pod, self.account_uid) | changes
        return (signer or self.signer).sign("https://kubernetes.default.svc", **claims)

    def write_token(self, pod, token):
        path = self.stack.dir / f"{pod['metadata']['name']}.token"
        path.with_suffix(".new").write_text(token)
        return path.with_suffix(".new").replace(path)

    def run(self, pod, server, *flags, token=None):
        stack, name = self.stack, pod["metadata"]["name"]
        arguments = ["agent", "--server", server, "--ca-file", stack.authority.cert]
        arguments += ["--token-file", self.write_token(pod, token or self.token(pod))]
        arguments += ["--state-dir", stack.dir / name, *stack.plan.ranges, *flags]
        admin = HostPort(stack.hosts[0].ip, stack.workspace.free_port())
        return DaemonProcess(stack.workspace, name, arguments, admin).start()


class ConnectProxy(Server):
    """An HTTP CONNECT proxy that knows only the names in `routes`, and notes each request."""

    def __init__(self, address, routes, authorization=None):
        super().__init__(address, self._carry)
        self.routes, self.authorization, self.asked = routes, authorization, []

    def connect(self, address):
        return socket.create_connection(address, 10)

    def _carry(self, client):
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            if not (byte := client.recv(1)):
                return  # A client that was killed before it asked has made no request.
            head += byte
        target = head.decode().partition(" ")[2].partition(" ")[0]
        self.asked.append(target)
        if self.authorization and f"Basic {self.authorization}\r\n" not in head.decode():
            client.sendall(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n")
        elif target not in self.routes:
            client.sendall(b"HTTP/1.1 403 Forbidden\r\n\r\n")
        else:
            with suppress(OSError), self.connect(self.routes[target]) as server:
                server.settimeout(None)
                client.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
                replies = in_thread(pump, server, client, self.wait_awake)
                pump(client, server, self.wait_awake)
                replies.join()


def log_in(sock, token, kind="node"):
    """Send a login on a TLS connection, and return the status and reason of the answer."""
    head = f"CONNECT tunnel:1 HTTP/1.1\r\nAuthorization: Bearer {token}\r\nKubegate-Agent: {kind}"
    with sock:
        sock.sendall(f"{head}\r\n\r\n".encode())
        return sock.recv(4096).decode().partition("\r\n")[0].removeprefix("HTTP/1.1 ")
