"""Which addresses the gate and the tunnel get, for each way in which a machine is addressed."""

from ipaddress import ip_address, ip_network

import pytest

from cli import options
from cli.setup import addresses
from cli.setup.addresses import HostAddresses, Reachability
from cli.setup.api_server import Pod
from tests.setup.conftest import kubeadm_pod

OWN, OWN6, VIP, PRIVATE = "192.0.2.11", "2001:db8::11", "192.0.2.50", "10.0.0.11"


def ips(*texts):
    return tuple(map(ip_address, texts))


def found(assigned=(OWN,), routed=(), endpoint=(), named=(), bind=None, gated=False):
    local = tuple(map(ip_network, ("127.0.0.0/8", *assigned, *routed)))
    pod = Pod(kubeadm_pod(*["--bind-address=127.0.0.1"] * gated))
    return Reachability(
        HostAddresses(local, ips(*assigned)), pod, bind, ips(*endpoint), ips(*named)
    )


def settings(reachability, part="gate", node_ips=(), **current):
    current = {key.replace("_", "-"): value for key, value in current.items()}
    return addresses.settings(part, current, ips(*node_ips), (), reachability)


@pytest.mark.parametrize(
    ("reachability", "balancer", "floating"),
    [
        (found(endpoint=[OWN]), "none", None),
        (found(endpoint=[VIP]), "none", [VIP]),
        (found(assigned=[OWN, VIP], endpoint=[VIP]), "none", [VIP]),
        (found(endpoint=[VIP]), "192.0.2.2", None),
        (found(routed=[VIP], endpoint=[VIP]), "198.51.100.0/24", [VIP]),
        (found(assigned=[OWN, OWN6, PRIVATE]), "192.0.2.2", [OWN6, PRIVATE]),
        (found(assigned=[OWN, PRIVATE]), PRIVATE, None),
        (found(endpoint=["127.0.1.1"], named=["127.0.0.1"]), "192.0.2.2", ["127.0.1.1"]),
        (found(assigned=[OWN, OWN6], endpoint=[VIP], bind=OWN), "none", None),
        (found(assigned=[OWN, OWN6, PRIVATE], named=[OWN6], gated=True), "none", [OWN6]),
    ],
)
def test_the_gate_serves_what_the_api_server_did(reachability, balancer, floating):
    assert settings(reachability, load_balancer=balancer).get("floating-ip") == floating


def test_a_second_run_keeps_the_list_and_adds_only_what_is_new():
    both = found(assigned=[OWN, OWN6], endpoint=[VIP])
    assert settings(both, node_ip=OWN, floating_ip=[OWN6, VIP]) == {}
    assert settings(both, node_ip=OWN, floating_ip=PRIVATE) == {"floating-ip": [PRIVATE, VIP, OWN6]}


def test_no_node_ip_displaces_the_advertised_address():
    dual = found(assigned=[OWN, OWN6])
    assert settings(dual, node_ips=[OWN6]) == {"node-ip": [OWN, OWN6]}
    assert settings(dual, "tunnel", node_ips=[OWN6]) == {"node-ip": OWN}
    assert settings(None, node_ips=[OWN, OWN6]) == {"node-ip": [OWN, OWN6]}


@pytest.mark.parametrize("part", ["gate", "tunnel"])
def test_an_address_that_the_cloud_translates_is_not_bound(part, monkeypatch):
    monkeypatch.setattr(options, "default_node_ip", lambda: ip_address(PRIVATE))
    assert settings(found(assigned=[PRIVATE]), part) == {"bind": PRIVATE}
    assert settings(found(assigned=[PRIVATE]), part, bind="10.0.0.12").get("bind") is None


def test_this_hosts_addresses_are_read_from_the_kernel():
    host = HostAddresses.read()
    assert host.holds(ip_address("127.0.1.1"))
    assert all(map(host.holds, host.assigned))
    assert not host.holds(ip_address("203.0.113.99"))
