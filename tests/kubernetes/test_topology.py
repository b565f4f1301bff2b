"""Who owns an address, when nodes may claim anything."""

from ipaddress import ip_address as ip
from ipaddress import ip_network as net

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubegate.cluster import topology_sync
from kubegate.cluster.topology import Bounds, Node, Topology
from tests.kubernetes.conftest import json_values


def claim(topology, name, *claims, **fields):
    addresses = tuple(ip(text) for text in claims if "/" not in text)
    ranges = tuple(net(text) for text in claims if "/" in text)
    topology.set_node(name, Node(name, addresses, pod_ranges=ranges, **fields))


@pytest.mark.parametrize("stolen", ["10.244.1.0/24", "10.244.1.0/28", "10.244.0.0/16"])
def test_a_range_that_two_claim_is_nobodys_whatever_its_size(stolen):
    topology, pod = Topology(), ip("10.244.1.5")
    claim(topology, "w1", "10.244.1.0/24")
    claim(topology, "thief", stolen)
    assert topology.pod_range(pod).owner is None
    assert topology.pod_range(pod).claimants == {"w1", "thief"}
    topology.set_node("thief", None)
    assert topology.pod_range(pod).owner == "w1"


def test_no_node_owns_a_service_address():
    topology = Topology()
    topology.set_service_ranges("kubernetes", (net("10.96.0.0/12"),))
    claim(topology, "thief", "10.96.0.0/24")
    assert topology.pod_range(ip("10.96.0.10")).owner is None


def test_a_name_beats_a_claimed_hostname():
    topology = Topology()
    claim(topology, "w1")
    claim(topology, "thief", hostnames=("w1", "w1.example.com"))
    assert topology.named("W1.") == {"w1"}
    assert topology.named("w1.example.com") == {"thief"}
    assert not topology.named("w2")


@pytest.mark.parametrize(
    ("pod_cidrs", "claimed", "counts"),
    [
        ([], "10.244.1.0/24", True),
        ([], "100.64.1.0/24", True),
        ([], "fd00:1::/64", True),
        ([], "0.0.0.0/0", False),
        ([], "10.0.0.0/7", False),
        ([], "203.0.113.0/24", False),
        ([], "169.254.0.0/16", False),
        ([], "::ffff:0:0/96", False),
        (["203.0.113.0/24"], "203.0.113.0/25", True),
        (["203.0.113.0/25"], "203.0.113.0/24", False),
        (["203.0.113.0/24"], "10.244.1.0/24", False),
    ],
)
def test_a_pod_range_counts_only_within_bounds(pod_cidrs, claimed, counts):
    topology = Topology(Bounds(pod_cidrs=tuple(map(net, pod_cidrs))))
    claim(topology, "w1", claimed)
    assert (net(claimed) in topology.pod_ranges()) == counts
    assert topology.ignored == ({} if counts else {"w1": (claimed,)})


def test_node_cidr_bounds_addresses_and_pod_cidr_is_inside_by_itself():
    topology = Topology(Bounds((net("10.244.0.0/16"),), (net("192.0.2.0/24"),)))
    claim(topology, "w1", "192.0.2.1", "203.0.113.7")
    assert topology.is_inside(ip("192.0.2.1"))
    assert not topology.is_inside(ip("203.0.113.7"))
    assert topology.is_inside(ip("10.244.9.9"))
    assert topology.pod_range(ip("10.244.9.9")).owner is None


RANGES = ["10.0.0.0/16", "10.0.1.0/24", "10.0.1.0/25", "10.0.2.0/24", "fd00::/64", "fd00::/48"]
ADDRESSES = ["10.0.1.1", "10.0.1.200", "10.0.2.1", "10.0.3.1", "10.1.0.1", "fd00::1", "fd00:1::1"]
CHANGES = st.tuples(
    st.sampled_from("abc"),
    st.sampled_from(["node", "cni"]),
    st.none() | st.lists(st.sampled_from(RANGES + ADDRESSES), max_size=3),
)


@given(st.lists(CHANGES, max_size=12))
def test_the_indexes_agree_with_a_scan_after_any_changes(changes):
    topology, made = Topology(), {}
    for name, source, claims in changes:
        made[name, source] = claims or []
        if source == "cni":
            topology.set_cni_ranges(name, tuple(net(c) for c in claims or () if "/" in c) or None)
        elif claims is None:
            topology.set_node(name, None)
        else:
            claim(topology, name, *claims)
    for text in ADDRESSES:
        around = {cidr for cidr in RANGES if ip(text) in net(cidr)}
        owners = {name for (name, _), claims in made.items() if around.intersection(claims)}
        pools = {name: set(made.get((name, "cni"), ())).intersection(RANGES) for name in owners}
        owners = {name for name, pool in pools.items() if not pool or pool & around} or owners
        holders = {name for name in "abc" if text in made.get((name, "node"), ())}
        found = topology.pod_range(ip(text))
        assert (found.claimants if found else set()) == owners
        assert topology.claimants(ip(text)) == holders
        assert topology.is_inside(ip(text)) == bool(owners or holders)


def test_a_node_is_cut_down_to_its_claims():
    listed = {"Hostname": "W1", "ExternalIP": "::ffff:192.0.2.1", "InternalIP": "10.0.0.1"}
    node = {
        "metadata": {"name": "w1", "labels": {"node-role.kubernetes.io/control-plane": ""}},
        "spec": {"podCIDR": "10.244.1.0/24"},
        "status": {
            "addresses": [{"type": kind, "address": text} for kind, text in listed.items()],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": 0}},
        },
    }
    addresses = (ip("10.0.0.1"), ip("192.0.2.1"))
    expected = Node("w1", addresses, ("w1",), 10250, True, (net("10.244.1.0/24"),))
    assert topology_sync.project_node(node) == expected


def test_other_objects_give_their_ranges():
    ipam = {"podCIDRs": ["10.0.1.0/24"], "pools": {"allocated": [{"cidrs": ["fd00::/120"]}]}}
    found = topology_sync.project_cilium_node({"spec": {"ipam": ipam}})
    assert found == (net("10.0.1.0/24"), net("fd00::/120"))
    spec = {"clusterIP": "None", "externalIPs": ["203.0.113.7"]}
    assert topology_sync.project_service({"spec": spec}) is None


@given(json_values("addresses", "type", "InternalIP", "address", "podCIDRs", "ipam", "10.0.0.0/8"))
def test_an_object_of_any_shape_is_harmless(value):
    topology, obj = Topology(), {"metadata": value, "spec": value, "status": value}
    topology.set_node("w1", topology_sync.project_node(obj))
    topology.set_cni_ranges("w1", topology_sync.project_cilium_node(obj))
    assert not topology.is_inside(ip("203.0.113.7"))
