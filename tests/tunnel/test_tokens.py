"""Agents that log in with a ServiceAccount token, at real tunnels."""

import time

import pytest

from demo.client import dial
from demo.stack import Stack
from gateway.tunnel.token_login import KEYS_PATH
from kubegate.link.connection import ALPN
from kubegate.wire.http_connect import MAX_HEAD_BYTES
from tests.oidc.provider import Signer
from tests.support import assert_echoes, assert_no_defect, echo_server, eventually
from tests.tunnel import hosted
from tests.tunnel.helpers import assert_is_kubelet, await_state, refusal, states
from tests.tunnel.hosted import NAMESPACE, TOKEN_FLAGS, Pods, claims_of
from tests.tunnel.test_finding_tunnels import extra_agent


@pytest.fixture(scope="module")
def pods():
    """cp1 takes tokens, and cp2 does not. Each lists only itself."""
    stack = Stack(control_planes=2, workers=1, parts=["tunnel"])
    stack.control_planes[0].tunnel.command += [*TOKEN_FLAGS, "--accept-relays"]
    for cp in stack.control_planes:
        cp.tunnel.command += ["--lease-namespace", cp.name]
    pods = Pods(stack)
    with stack:
        eventually(lambda: log_in(pods, "").startswith("401"))
        yield pods
        assert_no_defect(*stack.daemons)


def connect(pods, cp=0):
    context = pods.stack.authority.client_context(alpn=[ALPN])
    address = pods.stack.control_planes[cp].tunnel_address
    return context.wrap_socket(dial(address), server_hostname="kubernetes")


def log_in(pods, token, kind="node"):
    return hosted.log_in(connect(pods), token, kind)


def admitted(pods, pod, kind="node"):
    eventually(lambda: log_in(pods, pods.token(pod), kind) == "200 OK")
    return pod


def test_a_daemon_sets_pod_serves_its_node_until_it_is_deleted(pods):
    stack, cp, worker = pods.stack, pods.stack.control_planes[0], pods.stack.workers[0]
    pod = pods.create("agent-1", worker.name)
    agent = pods.run(pod, cp.tunnel_address, "--kubelet", worker.kubelet.address)
    await_state(cp, "linked", worker)
    assert_is_kubelet(stack, cp.dial(worker.kubelet.address), worker)
    assert agent.status()["figures"]["node"] == worker.name
    stack.store.delete("pods", "agent-1", NAMESPACE)
    await_state(cp, "no agent", worker)
    eventually(lambda: "pod agent-1 has ended or been deleted" in agent.log())
    assert log_in(pods, pods.token(pod)).startswith("403")
    agent.kill()
    assert "eyJ" not in agent.log() + cp.tunnel.log()


def test_a_link_outlives_its_token_and_the_next_link_uses_the_new_one(pods):
    cp, worker = pods.stack.control_planes[0], pods.stack.workers[0]
    pod = admitted(pods, pods.create("agent-2", worker.name))
    agent = pods.run(pod, cp.tunnel_address, "--node-ip", worker.ip, token=pods.token(pod, age=999))
    eventually(lambda: "the token is refused: it has expired" in agent.log())

    def links_by_a_brief_token():
        nonlocal expires_at
        if states(cp)[worker.name] == "linked":
            return True
        pods.write_token(pod, pods.token(pod, lifetime=3))
        expires_at = time.time() + 3
        return False

    expires_at = 0
    eventually(links_by_a_brief_token)
    with echo_server(worker.pod_ip(1)) as target, cp.dial(target.address) as connection:
        pods.write_token(pod, pods.token(pod))
        eventually(lambda: time.time() > expires_at + 1.5)
        assert_echoes(connection)
    assert agent.metric("kubegate_agent_link_attempts_total", result="linked") == 1
    assert "may not list its node's pods" in refusal(cp.dial, f"{worker.ip}:1")
    agent.kill()
    await_state(cp, "no agent", worker)


def test_a_deployments_pod_is_a_relay_and_cannot_pose_as_its_node(pods):
    stack, cp, worker = pods.stack, pods.stack.control_planes[0], pods.stack.workers[0]
    pod = admitted(pods, pods.create("relay-1", worker.name, "ReplicaSet"), "relay")
    assert "only a DaemonSet's pod is a node's agent" in log_in(pods, pods.token(pod))
    flags = ("--node-cidr", f"{worker.ip}/32", "--node-port", worker.kubelet.address.port)
    agent = pods.run(pod, cp.tunnel_address, "--relay", *flags)
    await_state(cp, "by relay", worker)
    assert [row["relay"] for row in cp.tunnel.status()["tables"]["relays"]] == ["relay-1"]
    assert_is_kubelet(stack, cp.dial(worker.kubelet.address), worker)
    agent.kill()
    await_state(cp, "no agent", worker)


def test_no_other_token_gets_a_link_or_costs_a_request(pods):
    cp = pods.stack.control_planes[0]
    pod = admitted(pods, pods.create("agent-3", "w9"))
    forger = Signer()
    forger.id = pods.signer.id
    tokens = {
        "401 the token is refused: it is not a JWT": "nonsense",
        "401 the token is refused: its signature is wrong": pods.token(pod, forger),
        "401 the token is refused: it is not for the audience": pods.token(pod, aud="api"),
        "403 the token's ServiceAccount is not": pods.token(pod, **claims_of(pod, "x", "default")),
        "403 the token's ServiceAccount has been deleted": pods.token(pod, **claims_of(pod, "x")),
        "403 the token is bound to no pod": pods.token(pod, **{"kubernetes.io": {}}),
    }
    for answer, token in tokens.items():
        assert log_in(pods, token).startswith(answer)
    before = cp.api.requests.copy()
    for _ in range(50):
        assert log_in(pods, pods.token(pod)) == "200 OK"
        assert log_in(pods, pods.token(pod, Signer())).startswith("401")
    asked = cp.api.requests - before
    assert sum(count for path, count in asked.items() if "/leases" not in path) < 50
    assert cp.tunnel.metric("kubegate_tunnel_links_refused_total", reason="token") >= 56


def test_a_new_signing_key_is_fetched_and_a_withdrawn_one_forgotten(pods):
    pod, old = admitted(pods, pods.create("agent-4", "w9")), pods.signer
    pods.signer = Signer()
    pods.publish(pods.signer)
    admitted(pods, pod)
    assert log_in(pods, pods.token(pod, old)).startswith("401")
    assert pods.stack.control_planes[0].api.requests[KEYS_PATH] > 1


def test_deleting_the_account_ends_every_token(pods):
    pod = admitted(pods, pods.create("agent-5", "w9"))
    token = pods.token(pod)
    pods.make_account()
    eventually(lambda: "ServiceAccount has been deleted" in log_in(pods, token))


@pytest.mark.parametrize(
    "sent",
    [b"PRI * HTTP/2.0\r\n\r\n", b"GET / HTTP/1.1\r\n\r\n", b"CONNECT ".ljust(MAX_HEAD_BYTES, b"x")],
    ids=["link", "get", "endless"],
)
def test_a_stranger_gets_one_line_and_no_link(pods, sent):
    with connect(pods) as sock:
        sock.sendall(sent)
        assert sock.recv(4096).startswith(b"HTTP/1.1 400 ")
        assert sock.recv(4096) == b""


def test_certificates_work_beside_tokens(pods):
    cp, worker = pods.stack.control_planes[0], pods.stack.workers[0]
    agent = extra_agent(pods.stack, worker.identity, "--server", cp.tunnel_address)
    await_state(cp, "linked", worker)
    agent.kill()
    await_state(cp, "no agent", worker)


def test_without_the_setting_a_tunnel_demands_a_certificate(pods):
    with connect(pods, cp=1) as sock, pytest.raises(OSError, match="certificate required"):
        sock.recv(1)
    agent = pods.run(pods.create("agent-6", "w9"), pods.stack.control_planes[1].tunnel_address)
    eventually(lambda: "start it with --agent-service-account" in agent.log())
    agent.kill()
