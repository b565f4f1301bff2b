"""Real daemons in real trouble: each page says so, with a cure, and says when it is over."""

import re

import jwt
import pytest

from demo import objects
from demo.client import ConnectRefusedError
from demo.serving import Server, echo
from demo.stack import Stack
from kubegate.wire.address import HostPort
from tests.admin.monitored import repoint_daemon
from tests.admin.reading import shown
from tests.support import eventually, free_port


@pytest.fixture(scope="module")
def stack():
    with Stack(control_planes=1, workers=1, flags={"tunnel": ["--agent-wait", "100ms"]}) as stack:
        stack.wait_linked()
        yield stack


@pytest.fixture
def cp(stack):
    return stack.control_planes[0]


@pytest.fixture
def worker(stack):
    return stack.workers[0]


def await_verdict(daemon, headline, *phrases):
    def says():
        text = shown(daemon)
        assert text.startswith(headline), text
        assert all(phrase in text for phrase in phrases), text
        return True

    eventually(says, f"{daemon.name} to say {headline}")


def fail_dials(cp, target, times):
    for _ in range(times):
        with pytest.raises(ConnectRefusedError):
            cp.dial(target)


def test_tunnel_and_agent_tell_that_every_dial_to_a_kubelet_fails(cp, worker):
    worker.kubelet.stop()
    fail_dials(cp, worker.kubelet.address, 60)
    said = "the last 60 dials to the kubelet of"
    await_verdict(cp.tunnel, "Needs attention", f"{said} worker1", "systemctl status kubelet")
    await_verdict(worker.agent, "Failing", f"{said} this node", "nothing is listening")
    assert "1 failing" in shown(cp.tunnel, "table-nodes")
    assert "latest 50 of 60" in shown(cp.tunnel, "table-failed_dials")
    assert worker.agent.get("/readyz").status == 200

    worker.kubelet.start()
    cp.dial(worker.kubelet.address).close()
    await_verdict(cp.tunnel, "Ready")
    await_verdict(worker.agent, "Ready")


def test_they_tell_of_dials_to_pods_although_the_kubelet_answers(cp, worker):
    pod = HostPort(worker.pod_ip(1), free_port(worker.pod_ip(1)))
    fail_dials(cp, pod, 3)
    cp.dial(worker.kubelet.address).close()
    await_verdict(cp.tunnel, "Needs attention", "the last 3 dials to pods on worker1")
    await_verdict(worker.agent, "Needs attention", "the last 3 dials to pods on this node")
    with Server(pod, echo):
        cp.dial(pod).close()
    await_verdict(cp.tunnel, "Ready")


def test_the_tunnel_tells_of_dials_that_it_cannot_route(stack, cp, worker):
    """Another Node claims the worker's address, so no agent is even asked."""
    stack.store.put(objects.node("twin", worker.ip))
    eventually(lambda: cp.tunnel.status()["figures"]["nodes"] == 3, "the second claim")
    fail_dials(cp, worker.kubelet.address, 3)
    await_verdict(cp.tunnel, "Needs attention", f"3 dials to {worker.kubelet.address} failed")
    stack.store.delete("nodes", "twin")
    eventually(lambda: cp.dial(worker.kubelet.address)).close()
    await_verdict(cp.tunnel, "Ready")


def test_they_tell_that_the_node_is_deleted(stack, cp, worker):
    stack.store.delete("nodes", worker.name)
    await_verdict(cp.tunnel, "Needs attention", "has no Node: worker1", "Restart the kubelet")
    await_verdict(worker.agent, "Failing", "the cluster has no Node worker1")
    stack.store.put(worker.node)
    await_verdict(cp.tunnel, "Ready")
    await_verdict(worker.agent, "Ready")


def test_a_tunnel_without_any_agent_is_red_and_its_timeline_has_them_leave_and_return(cp, worker):
    worker.agent.kill()
    cure = "systemctl status kubegate-agent"
    await_verdict(cp.tunnel, "Needs attention", "1 of 2 nodes have no agent: worker1", cure)
    found = shown(cp.tunnel, "table-nodes", f"?nodes.find={worker.ip}")
    assert "worker1" in found
    assert "cp1" not in found
    cp.agent.kill()
    await_verdict(cp.tunnel, "Failing", "2 of 2 nodes have no agent")
    assert cp.tunnel.get("/readyz").status == 200

    worker.agent.start().wait_ready()
    eventually(lambda: "worker1: agent is back" in shown(cp.tunnel, "timeline"), "the timeline")
    assert "agent left (its link ended" in shown(cp.tunnel, "timeline")
    cp.agent.start()
    await_verdict(cp.tunnel, "Ready")


def test_an_agent_names_its_tunnels_by_their_nodes(cp, worker):
    def names():
        return [row["control_plane"] for row in worker.agent.status()["tables"]["tunnels"]]

    eventually(lambda: names() == ["cp1"], "the linked tunnel's name")
    cp.tunnel.kill()
    await_verdict(worker.agent, "Not ready", "(cp1)", "systemctl status kubegate-tunnel on cp1")
    assert names() == ["cp1"]
    cp.tunnel.start()


def test_a_proxy_finds_a_dead_balancer_that_it_does_not_use(stack, worker):
    def balancer():
        return worker.proxy.status()["tables"]["control_planes"][-1]

    stack.balancer.stop()
    await_verdict(worker.proxy, "Needs attention", "the balancer (", "Restore the load balancer")
    assert (balancer()["ok"], balancer()["state"]) == (False, "unreachable")
    stack.balancer.start()
    await_verdict(worker.proxy, "Ready")
    assert (balancer()["ok"], balancer()["state"]) == (True, "standby")


def test_repoint_is_not_green_while_the_kubelet_is_off_the_proxy(stack, worker):
    worker.proxy.kill()
    repoint = repoint_daemon(stack).start().wait_ready()
    await_verdict(repoint, "Needs attention", "the proxy does not work", "kubegate-proxy")
    repoint.kill()


def test_the_gate_shows_who_was_refused_and_whose_connections_are_open(stack, cp):
    good, elsewhere = stack.ticket("alice"), stack.ticket("bob", "--source-cidr", "192.0.2.0/24")
    for ticket, source in [(elsewhere, "203.0.113.8"), *[(None, "203.0.113.9")] * 3]:
        with pytest.raises(ConnectRefusedError):
            stack.ticket_client(ticket, source).get("/version")
    with stack.ticket_client(good, "203.0.113.10") as client:
        client.get("/version")
        ticket_id = jwt.decode(good, options={"verify_signature": False})["jti"]
        assert f"alice {ticket_id} 203.0.113.10" in shown(cp.gate, "table-ticket_connections")
    rows = cp.gate.status()["tables"]["recent_refusals"]
    assert [(row["source"], row["subject"], row["connections"]) for row in rows] == [
        ("203.0.113.9", None, 3),
        ("203.0.113.8", "bob", 1),
    ]
    assert re.search(r"203.0.113.9 (now|.* ago) no_ticket", shown(cp.gate, "table-recent_refusals"))
    assert "Refusals 4 connections" in shown(cp.gate, "table-refusals")


def test_a_gate_in_audit_is_not_green(cp):
    await_verdict(cp.gate, "Ready")
    cp.gate.command += ["--mode", "audit"]
    cp.gate.restart().wait_ready()
    await_verdict(cp.gate, "Needs attention", "anyone gets in without a ticket", "--mode enforce")
