"""Replicas behind one address, which may route by server name or lie beyond a proxy."""

import base64
import json
from http.client import HTTPConnection
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from gevent import GreenletExit

from agent import tunnel_links
from agent.daemon import MEMBERS_FILE
from agent.tunnel_links import DialState, TunnelLink, TunnelLinks
from demo.balancer import Backend, Balancer
from demo.client import TIMEOUT
from demo.stack import Stack
from gateway.tunnel import replicas
from kubegate.cluster.members import Members
from kubegate.link.messages import Hello, Member, Role
from kubegate.wire.address import HostPort
from kubegate.wire.client_hello import ClientHelloParser
from tests.gate.test_upgrade import released  # noqa: F401
from tests.support import assert_no_defect, eventually, server
from tests.tunnel.helpers import await_state
from tests.tunnel.hosted import NAMESPACE, TOKEN_FLAGS, ConnectProxy, Pods
from tests.tunnel.test_finding_tunnels import extra_agent, tunnel_states

NAME = "tenant.example.com"


def probe(address, path):
    http = HTTPConnection(*address, timeout=TIMEOUT)
    try:
        http.request("GET", path)
        response = http.getresponse()
        return response.status, response.read().decode()
    finally:
        http.close()


def test_an_agent_beyond_a_proxy_follows_replicas_that_come_and_go():
    flags = {"tunnel": [*TOKEN_FLAGS, "--lease-namespace", NAMESPACE, "--await-agents", "1h"]}
    with Stack(3, 1, parts=["tunnel"], flags=flags, autostart=False) as stack:
        pods, (worker,), (*first, late) = Pods(stack), stack.workers, stack.control_planes
        stack.publish_endpoints([])
        shared = HostPort(stack.plan.balancer.host, stack.workspace.free_port())
        balancer = Balancer(shared, proxy_protocol=False)
        for cp in stack.control_planes:
            stack.store.delete("nodes", cp.name)
            balancer.add(Backend(cp.tunnel_address))
        for cp in first:
            cp.tunnel.start()
        secret = base64.b64encode(b"me:p@ss").decode()
        proxy = ConnectProxy(HostPort(shared.host, 0), {f"{NAME}:443": shared}, secret)
        with balancer, proxy:
            pod = pods.create("agent", worker.name)
            agent = pods.run(pod, f"{NAME}:443", f"--http-proxy=me:wrong@{proxy.address}")
            refused = f"through the proxy {proxy.address}: Proxy Authentication Required"
            eventually(lambda: refused in agent.log())
            agent.kill()
            agent = pods.run(pod, f"{NAME}:443", f"--http-proxy=me:p%40ss@{proxy.address}")
            for cp in first:
                await_state(cp, "linked", worker)

            probes = HostPort(late.ip, stack.workspace.free_port())
            late.tunnel.command += ["--probe-ip", probes.host, "--probe-port", str(probes.port)]
            agent.freeze()
            late.tunnel.start()
            eventually(lambda: probe(probes, "/readyz") == (503, "failed: agents"))
            assert probe(probes, "/livez") == probe(probes, "/readyz?exclude=agents") == (200, "ok")
            assert {probe(probes, path)[0] for path in ("/", "/status", "/metrics")} == {404}
            agent.thaw()
            eventually(lambda: probe(probes, "/readyz") == (200, "ok"))
            await_state(late, "linked", worker)

            first[0].tunnel.stop()
            expected = {"links": 2, "tunnels_missing": 0}
            eventually(lambda: agent.status()["figures"].items() >= expected.items())
            assert set(proxy.asked) == {f"{NAME}:443"}
            assert late.ip not in (stack.dir / "agent" / MEMBERS_FILE).read_text()
            assert "p%40ss" not in agent.log() + agent.get("/status").body.decode()
            assert_no_defect(agent, *stack.daemons)


def test_agents_with_certificates_of_both_releases_find_every_replica(released):  # noqa: F811
    flags = {"tunnel": [*TOKEN_FLAGS, "--lease-namespace", NAMESPACE]}
    with Stack(2, 2, parts=["tunnel"], flags=flags, autostart=False) as stack:
        shared = HostPort(stack.plan.balancer.host, stack.workspace.free_port())
        balancer = Balancer(shared, proxy_protocol=False)
        for number, cp in enumerate(stack.control_planes, start=1):
            hidden = HostPort(stack.workspace.address(3, number), cp.tunnel_address.port)
            cp.tunnel.command += ["--bind", hidden.host]
            cp.tunnel.start()
            balancer.add(Backend(hidden))
        # What an agent reads in a hosted cluster's Endpoints is no tunnel's address.
        learned = {"version": 1, "members": [{"address": f"{stack.workers[0].spare_ip}:1"}]}
        (folder := stack.dir / stack.workers[0].identity.cert.stem).mkdir()
        (folder / MEMBERS_FILE).write_text(json.dumps(learned))
        with balancer:
            new, old = (extra_agent(stack, w.identity, "--server", shared) for w in stack.workers)
            old.kill()
            old.command[:1] = ["env", f"PYTHONPATH={released}", old.command[0]]
            assert old.start().wait_live().status()["version"] == "0.1.0"
            for cp in stack.control_planes:
                await_state(cp, "linked", *stack.workers)
            eventually(lambda: new.status()["figures"]["tunnels_missing"] == 0)
            assert "retired" in tunnel_states(new).values()


def test_a_new_pod_is_not_ready_until_it_holds_every_replica():
    flags = {"tunnel": [*TOKEN_FLAGS, "--lease-namespace", NAMESPACE]}
    with Stack(2, 1, parts=["tunnel"], flags=flags, autostart=False) as stack:
        pods, (reached, hidden) = Pods(stack), stack.control_planes
        for cp in stack.control_planes:
            cp.tunnel.start().wait_ready()
        eventually(lambda: str(hidden.tunnel_address) in str(reached.tunnel.status()["timeline"]))
        shared = HostPort(stack.plan.balancer.host, stack.workspace.free_port())
        balancer = Balancer(shared, proxy_protocol=False)
        balancer.add(Backend(reached.tunnel_address))
        with balancer:
            agent = pods.run(pods.create("agent", stack.workers[0].name), shared)
            eventually(lambda: b"every replica" in agent.get("/readyz?verbose").body)
            balancer.add(Backend(hidden.tunnel_address))
            agent.wait_ready()


def test_the_server_name_is_the_flags_or_else_the_one_dialled():
    names = set()

    def note_name(sock):
        if hello := ClientHelloParser().feed(sock.recv(1 << 16)):
            names.add(hello.server_name.decode())

    with Stack(1, 0, parts=[]) as stack, server(note_name) as ingress:
        ways = {
            NAME: ["--server", ingress.address, "--server-name", NAME],
            "localhost": ["--server", f"localhost:{ingress.address.port}"],
        }
        for number, flags in enumerate(ways.values()):
            extra_agent(stack, stack.authority.node(f"w{number}"), *flags)
        eventually(lambda: names >= ways.keys())


class Leases:
    """The API, for a `Replicas` whose watch is played by hand."""

    def __init__(self):
        self.deleted = []

    def patch(self, path, lease):
        self.own = lease

    def delete(self, path):
        self.deleted.append(path.rpartition("/")[2])


def test_a_replica_that_dies_is_dropped_and_its_lease_deleted(monkeypatch):
    now, api, told = [1000.0], Leases(), []
    monkeypatch.setattr(replicas, "monotonic", lambda: now[0])
    own, other = HostPort("10.0.0.1", 8180), HostPort("10.0.0.2", 8180)
    found = replicas.Replicas(api, NAMESPACE, own, told.append)
    metadata = {"name": "other", "annotations": {replicas.ADDRESS_ANNOTATION: str(other)}}
    found._leases._apply("ADDED", {"metadata": metadata, "spec": {"renewTime": "any clock"}})
    found._leases._apply("ADDED", {"metadata": {"name": "no address"}})
    assert [member.address for member in found.members] == [own, other]
    for _ in range(6):
        assert not api.deleted
        now[0] += replicas.RENEW_SECONDS
        found._renew_if_due()
        found._leases._apply("MODIFIED", api.own)
    assert [[member.address for member in members] for members in told] == [[own, other], [own]]
    assert api.deleted == ["other"]


@pytest.mark.parametrize(("fleet", "pause"), [(200, 2), (1000, 10), (5000, 20)])
def test_the_search_for_a_replica_is_paced_by_the_fleets_size(monkeypatch, tmp_path, fleet, pause):
    """Every dial leads to the replica that the agent holds. Only its waits move the clock."""
    shared, own, other = (HostPort(f"10.0.0.{number}", 8180) for number in (1, 2, 3))
    peer = Mock(hello=Hello("cp1", Role.TUNNEL, own, links=fleet), link=Mock(closed=False))
    held, now, steps = TunnelLink(shared, peer, None), [0.0], []

    def connect(address):
        steps.append("dial")
        if steps.count("dial") == 3:
            raise GreenletExit
        return TunnelLink(address, peer, None), None

    def sleep(seconds):
        steps.append(seconds)
        now[0] += seconds

    def hear_of_a_replica(timeout):
        steps.append("news")
        now[0] += 60
        held.replicas = (Member(own), Member(other))
        return True

    chance = SimpleNamespace(random=lambda: 0.25, uniform=lambda low, high: (low + high) / 2)
    monkeypatch.setattr(tunnel_links, "random", chance)
    monkeypatch.setattr(tunnel_links, "monotonic", lambda: now[0])
    monkeypatch.setattr(tunnel_links, "gevent", SimpleNamespace(sleep=sleep))
    members = Members(tmp_path / MEMBERS_FILE, [shared])
    links = TunnelLinks(None, members, None, serve=None, declares_port=None, connector=Mock())
    monkeypatch.setattr(links, "_connect", connect)
    links.open.add(held)
    with pytest.raises(GreenletExit):
        links._keep_dialling(shared, DialState(wake=Mock(wait=hear_of_a_replica)))
    assert steps == ["dial", pause, "news", 0.25 * pause, "dial", pause, "dial"]
