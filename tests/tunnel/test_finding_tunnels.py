"""How agents find every tunnel, and whom each end refuses."""

from datetime import timedelta

import pytest

from agent.coverage import Coverage, TunnelId
from agent.daemon import MEMBERS_FILE
from demo.balancer import Backend, Balancer
from demo.daemon import DaemonProcess
from demo.stack import Stack
from kubegate.wire.address import HostPort
from tests.support import assert_echoes, echo_server, eventually
from tests.tunnel.helpers import PARTS, assert_is_kubelet, await_state, refusal

A, B, BALANCER = (HostPort(host, 8180) for host in ("10.0.0.1", "10.0.0.2", "lb.example"))
FIRST, SECOND = TunnelId("cp1", A), TunnelId("cp2", B)


def wanted(linked, last_reached):
    coverage = Coverage({tunnel: {tunnel.address} for tunnel in linked}, last_reached)
    return [
        address for address in (A, B, BALANCER) if coverage.should_dial(address, (A, B, BALANCER))
    ]


def test_an_address_is_dialled_until_its_tunnel_is_linked():
    assert wanted([], {}) == [A, B, BALANCER]
    assert wanted([FIRST], {A: FIRST}) == [B, BALANCER]


def test_a_balancer_is_dialled_while_any_tunnel_is_missing():
    assert wanted([FIRST], {BALANCER: FIRST}) == [B, BALANCER]
    assert wanted([FIRST, SECOND], {BALANCER: SECOND}) == []
    assert wanted([SECOND], {BALANCER: FIRST}) == [A, BALANCER]


def extra_agent(stack, identity, *flags):
    """An agent that has no API server to ask."""
    name = identity.cert.stem
    kubeconfig = stack.authority.kubeconfig(name, identity, f"https://{stack.plan.balancer.host}:1")
    arguments = ["agent", "--kubeconfig", kubeconfig, "--state-dir", stack.dir / name, *flags]
    admin = HostPort(stack.hosts[0].ip, stack.workspace.free_port())
    return DaemonProcess(stack.workspace, name, [*arguments, *stack.plan.ranges], admin).start()


def tunnel_states(agent):
    return {row["tunnel"]: row["state"] for row in agent.status()["tables"]["tunnels"]}


def test_a_dead_control_plane_is_reported_until_its_node_is_deleted():
    with Stack(control_planes=2, workers=0, parts=PARTS) as stack:
        kept, gone = stack.control_planes
        agent, address = kept.agent, str(gone.tunnel_address)
        await_state(gone, "linked", kept)
        gone.kill()
        stack.publish_endpoints([kept])
        eventually(lambda: tunnel_states(agent)[address] == "unreachable")
        assert agent.metric("kubegate_agent_tunnels_missing") == 1

        stack.store.delete("nodes", gone.name)
        eventually(lambda: tunnel_states(agent)[address] == "retired")
        eventually(lambda: "retired" in (kept.state_dir("agent") / MEMBERS_FILE).read_text())
        agent.stop()
        earlier = len(agent.log())
        agent.start().wait_ready()
        assert agent.status()["warnings"] == []
        assert agent.metric("kubegate_agent_tunnels_missing") == 0
        assert agent.metric("kubegate_agent_link_attempts_total", result="failed") == 0
        assert address not in agent.log()[earlier:]

        stack.store.put(gone.node)
        eventually(lambda: tunnel_states(agent)[address] == "unreachable")
        gone.start()
        await_state(gone, "linked", kept)


def test_an_agent_follows_its_host_into_another_cluster():
    with (
        Stack(control_planes=1, workers=1, parts=["tunnel"]) as left,
        Stack(control_planes=1, workers=1, parts=["tunnel"]) as joined,
    ):
        old, new = left.control_planes[0], joined.control_planes[0]
        kubeconfig = left.workers[0].kubeconfig
        flags = ["--kubeconfig", kubeconfig, "--server", old.tunnel_address]
        flags += ["--tunnel-port", new.tunnel_address.port]
        agent = extra_agent(left, left.workers[0].identity, *flags)
        await_state(old, "linked", left.workers[0])
        joined.workers[0].kubeconfig.replace(kubeconfig)
        await_state(new, "linked", joined.workers[0])
        await_state(old, "no agent", left.workers[0])
        eventually(lambda: tunnel_states(agent)[str(old.tunnel_address)] == "retired")


def test_a_new_control_plane_is_linked_before_it_is_in_the_endpoints():
    with Stack(control_planes=1, workers=0, parts=PARTS) as stack:
        (first,) = stack.control_planes
        endpoints = stack.store.get("endpoints", "kubernetes", "default")
        stack.publish_endpoints = lambda _: None
        second = stack.add_control_plane()
        second.tunnel.start().wait_live()  # Its API server never starts.
        eventually(lambda: second.dial(f"{first.name}:{first.kubelet.address.port}")).close()
        assert stack.store.get("endpoints", "kubernetes", "default") == endpoints


def test_an_announced_tunnel_is_linked_though_the_cluster_does_not_list_it():
    with Stack(control_planes=2, workers=0, parts=["tunnel"], autostart=False) as stack:
        listed, unlisted = stack.control_planes
        stack.publish_endpoints([listed])
        stack.store.delete("nodes", unlisted.name)
        node = stack.add_worker()
        listed.tunnel.command += ["--announce", str(unlisted.tunnel_address)]
        for cp in stack.control_planes:
            cp.tunnel.start()
        extra_agent(stack, node.identity, "--server", listed.tunnel_address)
        await_state(unlisted, "linked", node)


def test_an_agent_redials_one_balancer_until_it_holds_every_tunnel():
    with Stack(control_planes=3, workers=0, parts=["tunnel"], autostart=False) as stack:
        address = HostPort(stack.plan.balancer.host, stack.workspace.free_port())
        balancer = Balancer(address, proxy_protocol=False)
        for number, cp in enumerate(stack.control_planes, start=1):
            hidden = HostPort(stack.workspace.address(3, number), cp.tunnel_address.port)
            cp.tunnel.command += ["--bind", hidden.host]
            cp.tunnel.start()
            balancer.add(Backend(hidden, None))
        node = stack.add_worker()
        with balancer:
            agent = extra_agent(stack, node.identity, "--server", address)
            for cp in stack.control_planes:
                await_state(cp, "linked", node)
            stack.control_planes[1].tunnel.restart()
            await_state(stack.control_planes[1], "linked", node)
            eventually(lambda: agent.status()["figures"]["tunnels_missing"] == 0)
            assert [cp.tunnel.metric("kubegate_tunnel_links") for cp in stack.control_planes] == [
                1
            ] * 3


@pytest.fixture(scope="module")
def agentless():
    """cp1 takes relays and cp2 does not."""
    stack = Stack(control_planes=2, workers=1, parts=["tunnel"])
    stack.control_planes[0].tunnel.command.append("--accept-relays")
    with stack:
        yield stack


def test_two_relays_carry_a_cluster_without_agents(agentless):
    stack, (cp, strict), (worker,) = agentless, agentless.control_planes, agentless.workers
    flags = ("--server", cp.tunnel_address, "--node-cidr", f"{stack.workspace.address(0, 0)}/24")
    flags += ("--node-port", worker.kubelet.address.port)
    relays = [
        extra_agent(stack, stack.authority.issue(stem, "relay", groups=["kubegate:relays"]), *flags)
        for stem in ("relay-a", "relay-b")
    ]
    eventually(lambda: len(cp.tunnel.status()["tables"]["relays"]) == 2)
    await_state(cp, "by relay", worker)
    eventually(lambda: "--accept-relays" in relays[0].log())
    assert strict.tunnel.metric("kubegate_tunnel_links") == 0
    with echo_server(worker.pod_ip(1)) as pod, echo_server(worker.ip) as host_port:
        for relay in relays:
            assert_is_kubelet(
                stack, cp.dial(f"{worker.name}:{worker.kubelet.address.port}"), worker
            )
            with cp.dial(pod.address) as connection:
                assert_echoes(connection)
            assert "a relay reaches nodes only on 10250" in refusal(cp.dial, host_port.address)
            relay.kill()
        assert host_port.accepted == 0


def test_certificates_that_get_no_link(agentless, authority):
    stack, cp = agentless, agentless.control_planes[0]
    identities = {
        "neither a kubelet's": stack.authority.admin(),
        "has expired": stack.authority.node("old", timedelta(days=-1)),
        "unknown ca": authority.node("stranger"),
    }
    agents = {
        complaint: extra_agent(stack, identity, "--server", cp.tunnel_address)
        for complaint, identity in identities.items()
    }
    for complaint, agent in agents.items():
        eventually(lambda c=complaint, a=agent: c in a.log(), complaint)
        assert agent.wait_live().get("/readyz").status == 503
        agent.kill()
    assert cp.tunnel.metric("kubegate_tunnel_links") == 0
    for reason in ("identity", "handshake"):
        assert cp.tunnel.metric("kubegate_tunnel_links_refused_total", reason=reason)


def test_a_kubelet_cannot_pose_as_a_tunnel(agentless):
    stack, (worker,) = agentless, agentless.workers
    agent = extra_agent(stack, worker.identity, "--server", worker.kubelet.address)
    eventually(lambda: "not valid for the name kubernetes" in agent.log())
    agent.kill()
