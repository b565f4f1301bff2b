"""How long a dial waits, and whom it tries next, with links that answer as they are told."""

from ipaddress import ip_address, ip_network
from types import SimpleNamespace

import gevent
import pytest

from gateway.tunnel import dialer as dialling
from gateway.tunnel.agent_registry import AgentLink, AgentRegistry
from gateway.tunnel.dialer import MAX_ATTEMPTS, MAX_PENDING_DIALS, Dialer
from gateway.tunnel.failures import DialError, DialFailure
from gateway.tunnel.metrics import Metrics
from kubegate.cluster.topology import Node, Topology
from kubegate.link.connection import StreamRefusedError
from kubegate.link.dials import Denial

KUBELET, POD, SERVICE = "w1:10250", "10.244.1.5:80", "10.96.0.9:443"
TIMEOUT = 20


class ScriptedLink:
    """Its "stream" is the name of its node."""

    closed, stream_count, round_trip = False, 0, 0.0

    def __init__(self, name, denial):
        self.name, self.denial, self.asked = name, denial, 0

    def silence(self):
        return 0.0

    def open(self, authority, timeout, headers):
        self.asked += 1
        if self.denial:
            raise StreamRefusedError(self.denial, self.denial.name)
        return self.name


class Tunnel:
    def __init__(self, agent_wait):
        self.topology = Topology()
        for number in range(1, 7):
            pods = (ip_network(f"10.244.{number}.0/24"),)
            self.topology.set_node(f"w{number}", Node(f"w{number}", pod_ranges=pods))
        self.topology.set_service_ranges("main", (ip_network("10.96.0.0/16"),))
        self.sync = SimpleNamespace(known=True, synced=True, complete=True)
        self.agents = AgentRegistry(self.topology, self.sync)
        self.dialer = Dialer(self.topology, self.sync, self.agents, Metrics(), agent_wait)

    def link(self, name, denial=None, source="10.0.0.1", **fields):
        link = ScriptedLink(name, denial)
        agent = AgentLink(name, False, ip_address(source), link, None, "", **fields)
        self.agents.add(agent)
        return agent

    def dial(self, target):
        """The node that carries it, or the cause of its failure."""
        try:
            with gevent.Timeout(TIMEOUT):
                return self.dialer.dial(target, "grpc")
        except DialError as error:
            return error.cause


def test_no_route_moves_a_dial_on_to_the_next_agent():
    tunnel = Tunnel(agent_wait=0)
    lost = tunnel.link("w2", Denial.NO_ROUTE)
    tunnel.link("w3")
    assert tunnel.dial(SERVICE) == "w3"
    assert lost.link.asked == 1


def test_no_route_is_tried_on_a_few_agents_only():
    tunnel = Tunnel(agent_wait=0)
    agents = [tunnel.link(name, Denial.NO_ROUTE) for name in tunnel.topology.nodes]
    assert tunnel.dial(SERVICE) is DialFailure.NO_ROUTE
    assert sum(agent.link.asked for agent in agents) == MAX_ATTEMPTS < len(agents)


@pytest.mark.parametrize(
    ("target", "denial"),
    [(POD, Denial.NO_ROUTE), (SERVICE, Denial.NOT_LISTENING), (SERVICE, Denial.FORBIDDEN)],
)
def test_an_answer_about_the_target_is_final(target, denial):
    tunnel = Tunnel(agent_wait=0)
    tunnel.link("w1", denial)
    tunnel.link("w2")
    assert tunnel.dial(target) is DialFailure[denial.name]


@pytest.mark.parametrize("target", [KUBELET, SERVICE])
def test_a_dial_waits_longer_for_an_agent_that_announced_its_stop(target):
    tunnel = Tunnel(agent_wait=0.05)
    old = tunnel.link("w1")
    tunnel.agents.withdraw(old, "stopped")
    dial = gevent.spawn(tunnel.dial, target)
    gevent.sleep(0.5)
    tunnel.agents.remove(old, "stopped")
    tunnel.link("w1")
    assert (dial.get(), old.link.asked) == ("w1", 0)


def test_the_old_machine_of_a_node_that_was_registered_again_gets_no_dial():
    tunnel = Tunnel(agent_wait=0)
    new = tunnel.link("w1", source="10.0.0.2", issued_at=200)
    old = tunnel.link("w1", source="10.0.0.1", issued_at=100)
    assert tunnel.dial(KUBELET) == "w1"
    assert (new.link.asked, old.link.asked, tunnel.agents.sources["w1"]) == (1, 0, new.source)
    tunnel.agents.remove(new, "it was switched off")
    assert tunnel.agents.sources["w1"] == old.source


def test_a_stop_that_never_ends_is_not_waited_for_forever(monkeypatch):
    monkeypatch.setattr(dialling, "RESTART_WAIT_SECONDS", 0.2)
    tunnel = Tunnel(agent_wait=0.05)
    tunnel.agents.withdraw(tunnel.link("w1"), "stopped")
    assert tunnel.dial(KUBELET) is DialFailure.NO_AGENT


def test_a_dial_waits_for_ranges_that_are_listed_after_the_nodes():
    tunnel = Tunnel(agent_wait=TIMEOUT)
    tunnel.link("w1")
    tunnel.sync.complete = False
    dial = gevent.spawn(tunnel.dial, "10.97.0.9:443")
    gevent.sleep(0)
    tunnel.topology.set_service_ranges("late", (ip_network("10.97.0.0/16"),))
    assert dial.get() == "w1"


def test_dials_beyond_the_cap_are_refused_until_others_end():
    tunnel = Tunnel(agent_wait=600)
    tunnel.link("w2")
    waiting = [gevent.spawn(tunnel.dialer.dial, KUBELET, "grpc") for _ in range(MAX_PENDING_DIALS)]
    try:
        while tunnel.dialer.pending < MAX_PENDING_DIALS:
            gevent.sleep(0)
        with pytest.raises(DialError, match=f"already has {MAX_PENDING_DIALS} dials"):
            tunnel.dialer.dial(SERVICE, "grpc")
    finally:
        gevent.killall(waiting)
    assert (tunnel.dialer.pending, tunnel.dial(SERVICE)) == (0, "w2")
