"""The agent's own rules. These are decisions only: no test here opens a connection."""

from ipaddress import ip_address, ip_network

import pytest

from agent.guard import DialRules, HostFacts, permit
from agent.local_address import is_local
from kubegate.link.dials import Denial, DeniedError, DialRoute
from kubegate.wire.address import HostPort

LOCAL = {"10.0.0.1", "192.168.0.1", "2001:db8::1", "10.244.1.1", "10.96.0.1", "127.0.0.1"}
RESERVED = [
    *("127.0.0.1", "127.8.8.8", "[::1]", "[::ffff:127.0.0.1]", "169.254.169.254", "[fe80::1]"),
    *("224.0.0.1", "[ff02::1]", "0.0.0.0", "[::]", "255.255.255.255", "[fd00:ec2::254]"),
]


def networks(*texts):
    return tuple(map(ip_network, texts))


def decide(route, target, *, relay=False, link="192.168.0.1", declared=(), **rules):
    host = HostFacts(relay, ip_address(link), lambda ip: str(ip) in LOCAL, declared.__contains__)
    return str(permit(route, HostPort.parse(target), DialRules(**rules), host))


def refusal(*args, **kwargs):
    with pytest.raises(DeniedError) as refused:
        decide(*args, **kwargs)
    assert refused.value.denial is Denial.FORBIDDEN
    return str(refused.value)


@pytest.mark.parametrize("target", ["10.0.0.1:10250", "[2001:db8::1]:10250"])
def test_the_kubelet_is_dialled_at_the_address_asked_for(target):
    assert decide(DialRoute.KUBELET, target) == target


@pytest.mark.parametrize("host", ["203.0.113.7", "w1", *RESERVED])
def test_a_dial_for_this_node_never_leaves_it(host):
    assert decide(DialRoute.KUBELET, f"{host}:10250") == "192.168.0.1:10250"


def test_flags_say_where_the_node_and_its_kubelet_are():
    assert (
        decide(DialRoute.KUBELET, "w1:10250", node_ip=ip_address("127.0.0.9")) == "127.0.0.9:10250"
    )
    assert decide(DialRoute.KUBELET, "10.0.0.1:10250", kubelet=HostPort("::1", 9)) == "[::1]:9"


def test_a_link_over_loopback_does_not_open_loopback():
    assert "--node-ip" in refusal(DialRoute.KUBELET, "w1:10250", link="127.0.0.1")


def test_a_node_port_needs_a_pod_or_a_flag():
    assert "--node-port 22" in refusal(DialRoute.NODE, "10.0.0.1:22", declared=[9443])
    assert decide(DialRoute.NODE, "10.0.0.1:9443", declared=[9443]) == "10.0.0.1:9443"
    assert decide(DialRoute.NODE, "10.0.0.1:9100", node_ports={9100}) == "10.0.0.1:9100"


def test_the_hosts_address_in_the_pod_range_is_a_node_port():
    assert "--node-port 22" in refusal(DialRoute.POD, "10.244.1.1:22")
    assert decide(DialRoute.POD, "10.244.1.2:22") == "10.244.1.2:22"


def test_a_cluster_ip_that_ipvs_put_on_the_host_is_still_a_service():
    assert decide(DialRoute.SERVICE, "10.96.0.1:443") == "10.96.0.1:443"


@pytest.mark.parametrize(
    ("route", "rule", "flag"),
    [
        (DialRoute.POD, "pod_cidrs", "--pod-cidr"),
        (DialRoute.SERVICE, "service_cidrs", "--service-cidr"),
        (DialRoute.KUBELET, "node_cidrs", "--node-cidr"),
    ],
)
class TestRanges:
    def test_the_agent_keeps_to_its_flag(self, route, rule, flag):
        rules = {rule: networks("10.5.0.0/16", "fd05::/64"), "relay": True}
        for inside in ("10.5.0.1:10250", "[fd05::1]:10250"):
            assert decide(route, inside, **rules) == inside
        for outside in ("10.6.0.1:80", "[fd06::1]:80"):
            assert flag in refusal(route, outside, **rules)

    def test_reserved_addresses_are_refused_even_inside_a_wide_range(self, route, rule, flag):
        for ranges in ((), networks("0.0.0.0/0", "::/0")):
            for host in RESERVED:
                assert f"no {flag}" in refusal(route, f"{host}:80", relay=True, **{rule: ranges})

    def test_a_flag_can_name_a_reserved_range(self, route, rule, flag):
        rules = {rule: networks("127.5.0.0/16"), "relay": True}
        assert decide(route, "127.5.0.1:10250", **rules) == "127.5.0.1:10250"
        assert flag in refusal(route, "127.0.0.1:80", **rules)

    def test_names_are_not_resolved(self, route, rule, flag):
        assert "resolves no names" in refusal(route, "localhost:80", relay=True)


def test_a_service_range_around_the_node_opens_none_of_its_ports():
    assert "--node-port 22" in refusal(DialRoute.SERVICE, "192.168.0.1:22")


def test_a_relay_reaches_other_ports_of_a_node_only_by_flag():
    assert "--node-port 22" in refusal(DialRoute.KUBELET, "10.0.0.2:22", relay=True)
    assert "--node-port 22" in refusal(DialRoute.NODE, "10.0.0.2:22", relay=True, declared=[22])
    assert decide(DialRoute.NODE, "10.0.0.2:22", relay=True, node_ports={22}) == "10.0.0.2:22"


def test_the_kernel_says_which_addresses_are_local():
    assert is_local(ip_address("127.0.0.9"))
    assert not is_local(ip_address("192.0.2.1"))
    assert not is_local(ip_address("2001:db8::1"))
