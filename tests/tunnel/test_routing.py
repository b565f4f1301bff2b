"""The routing table, and what a node gains by false claims: nothing."""

from ipaddress import ip_address, ip_network

import pytest

from gateway.tunnel import failures
from gateway.tunnel.failures import DialError, DialFailure
from gateway.tunnel.routing import DialPlan, plan_by_links, plan_dial
from kubegate.cluster.topology import Bounds, Node, Topology
from kubegate.link.dials import DialRoute
from kubegate.wire.address import HostPort


def add(topology, name, *addresses, pods=(), **more):
    node = Node(
        name, tuple(map(ip_address, addresses)), pod_ranges=tuple(map(ip_network, pods)), **more
    )
    topology.set_node(name, node)


@pytest.fixture
def topology():
    topology = Topology()
    pods = ("10.244.1.0/24", "fd00:244:1::/64")
    add(topology, "w1", "10.0.0.1", "2001:db8::1", pods=pods, hostnames=("w1.example",))
    add(topology, "w2", "10.0.0.2", pods=["10.244.2.0/24"], kubelet_port=11250)
    topology.set_service_ranges("main", (ip_network("10.96.0.0/16"), ip_network("fd00:96::/108")))
    return topology


def plan(topology, target, **sources):
    origins = {name: ip_address(source) for name, source in sources.items()}
    return plan_dial(HostPort.parse(target), topology, origins)


def refusal(topology, target, **sources):
    with pytest.raises(DialError) as refused:
        plan(topology, target, **sources)
    return refused.value


@pytest.mark.parametrize(
    ("target", "route", "node"),
    [
        ("10.0.0.1:10250", DialRoute.KUBELET, "w1"),
        ("[2001:db8::1]:10250", DialRoute.KUBELET, "w1"),
        ("[::ffff:10.0.0.1]:10250", DialRoute.KUBELET, "w1"),
        ("w1:10250", DialRoute.KUBELET, "w1"),
        ("W1.Example.:10250", DialRoute.KUBELET, "w1"),
        ("w2:11250", DialRoute.KUBELET, "w2"),
        ("w2:10250", DialRoute.NODE, "w2"),
        ("10.0.0.1:22", DialRoute.NODE, "w1"),
        ("10.244.2.9:80", DialRoute.POD, "w2"),
        ("[fd00:244:1::9]:80", DialRoute.POD, "w1"),
        ("10.96.3.4:443", DialRoute.SERVICE, None),
        ("[fd00:96::a]:443", DialRoute.SERVICE, None),
    ],
)
def test_the_table(topology, target, route, node):
    planned = plan(topology, target)
    assert (planned.route, planned.node, planned.excluded) == (route, node, set())


def test_the_cnis_ranges_outrank_the_unused_ones_in_the_nodes(topology):
    topology.set_cni_ranges("w1", (ip_network("10.244.2.0/24"),))
    assert plan(topology, "10.244.2.9:80").node is None
    topology.set_cni_ranges("w2", (ip_network("10.244.1.0/24"),))
    assert plan(topology, "10.244.2.9:80").node == "w1"
    assert plan(topology, "10.244.1.9:80").node == "w2"


def test_a_name_becomes_the_nodes_first_address(topology):
    assert plan(topology, "w1:10250") == DialPlan(
        DialRoute.KUBELET, HostPort("10.0.0.1", 10250), "w1"
    )


@pytest.mark.parametrize(
    "host", ["127.0.0.1", "[::1]", "169.254.169.254", "0.0.0.0", "10.0.0.3", "10.244.3.1"]
)
def test_any_other_address_is_refused_with_the_flags_that_would_change_it(topology, host):
    refused = refusal(topology, f"{host}:80")
    assert (refused.cause, refused.status) == (DialFailure.NOT_ROUTED, 403)
    assert f"{host}:80" in str(refused)
    assert "--pod-cidr" in str(refused)


@pytest.mark.parametrize("host", ["localhost", "example.com", "web.default.svc"])
def test_any_other_name_is_refused(topology, host):
    assert "no Node has that name" in str(refusal(topology, f"{host}:443"))


def test_routes_follow_the_cluster(topology):
    add(topology, "w3", "10.0.0.3", pods=["10.244.3.0/24"])
    assert plan(topology, "10.244.3.1:80").node == "w3"
    topology.set_node("w3", None)
    assert refusal(topology, "10.244.3.1:80").cause is DialFailure.NOT_ROUTED
    assert refusal(topology, "w3:10250", w3="10.0.0.3").cause is DialFailure.NOT_ROUTED


def test_a_range_that_outlives_its_node_is_kept_from_that_nodes_agent(topology):
    topology.set_cni_ranges("deleted", (ip_network("10.244.7.0/24"),))
    planned = plan(topology, "10.244.7.1:80")
    assert (planned.node, planned.excluded) == (None, {"deleted"})


def test_links_alone_route_to_nodes_and_nowhere_else():
    sources = {"w1": ip_address("10.0.0.1")}
    for host in ("w1", "10.0.0.1"):
        assert plan_by_links(HostPort(host, 10250), sources).node == "w1"
    with pytest.raises(DialError, match="has no route yet"):
        plan_by_links(HostPort("10.244.1.1", 80), sources)


def test_a_range_given_by_flag_goes_to_any_agent():
    topology = Topology(Bounds(pod_cidrs=(ip_network("172.20.0.0/16"),)))
    assert plan(topology, "172.20.1.1:80") == DialPlan(DialRoute.POD, HostPort("172.20.1.1", 80))


def test_claiming_a_nodes_name_takes_nothing(topology):
    add(topology, "liar", "10.0.0.9", hostnames=("w1", "w1.example"))
    assert plan(topology, "w1:10250").node == "w1"
    assert "liar, w1 claim the same hostname" in str(refusal(topology, "w1.example:10250"))


def test_a_shared_address_belongs_to_the_node_whose_link_comes_from_it(topology):
    add(topology, "liar", "10.0.0.1")
    assert plan(topology, "10.0.0.1:10250", w1="10.0.0.1", liar="10.0.0.9").node == "w1"


@pytest.mark.parametrize(
    "sources",
    [
        {"liar": "10.0.0.9"},
        {"liar": "10.0.0.9", "w1": "192.0.2.1"},
        {"liar": "10.0.0.1", "w1": "10.0.0.1"},
    ],
)
def test_a_shared_address_is_nobodys_without_that_proof(topology, sources):
    add(topology, "liar", "10.0.0.1")
    assert refusal(topology, "10.0.0.1:10250", **sources).cause is DialFailure.DISPUTED


@pytest.mark.parametrize(
    ("address", "route", "node"),
    [("10.244.1.5", DialRoute.POD, "w1"), ("10.96.0.9", "service", None)],
)
def test_claiming_a_pods_or_a_services_address_takes_nothing(topology, address, route, node):
    add(topology, "liar", address)
    planned = plan(topology, f"{address}:443", liar="10.0.0.9")
    assert (planned.route, planned.node, planned.excluded) == (route, node, {"liar"})


@pytest.mark.parametrize("claim", ["10.244.1.0/24", "10.244.1.0/28", "10.244.0.0/16"])
def test_claiming_a_pods_range_takes_nothing(topology, claim):
    add(topology, "liar", "10.0.0.9", pods=[claim])
    planned = plan(topology, "10.244.1.5:80")
    assert planned.node is None
    assert "liar" in planned.excluded


def test_putting_a_range_around_a_kubelet_takes_nothing(topology):
    add(topology, "liar", "10.0.9.9", pods=["10.0.0.0/24"])
    assert plan(topology, "10.0.0.1:10250", w1="10.0.0.1").node == "w1"
    behind_nat = plan(topology, "10.0.0.1:10250", w1="192.0.2.1")
    assert behind_nat.node is None
    assert "liar" in behind_nat.excluded


def test_no_agent_says_since_when_and_why():
    sentence = str(failures.no_agent("w1", since=86400, cause="it went silent", now=86400 + 300))
    assert "node w1 has had no agent since 1970-01-02T00:00:00Z, 5 min ago" in sentence
    assert "(it went silent)" in sentence


def test_a_long_list_of_claimants_is_cut_short():
    names = {f"n{number}" for number in range(500)}
    assert "and 497 more" in str(failures.disputed_address(HostPort("10.0.0.1", 1), names))
