"""In-cluster names. Refusals are asked of the routing functions, and nothing is dialled."""

from ipaddress import ip_address, ip_network

import pytest

from gateway.tunnel import service_names
from gateway.tunnel.failures import DialError, DialFailure
from gateway.tunnel.routing import plan_dial
from gateway.tunnel.service_names import ServiceNames
from kubegate.cluster.api import ApiError
from kubegate.cluster.topology import Node, Topology
from kubegate.wire.address import HostPort

PORTS = [{"port": 443}, {"port": 53, "protocol": "UDP"}]
SERVICES = {
    "dex": {"clusterIP": "10.96.0.7", "ports": PORTS, "externalIPs": ["203.0.113.1"]},
    "alias": {"type": "ExternalName", "externalName": "dex.auth.svc.cluster.local."},
    "loop": {"type": "ExternalName", "externalName": "loop.auth.svc"},
    "outside": {"type": "ExternalName", "externalName": "example.com"},
    "numeric": {"type": "ExternalName", "externalName": "10.0.0.1"},
    "set": {"clusterIP": "None"},
    "manual": {"clusterIP": "None"},
}
ENDPOINTS = {
    "set": [
        {"addresses": ["10.244.1.5"], "hostname": "set-0"},
        {"addresses": ["10.244.1.6"], "hostname": "set-1", "conditions": {"ready": False}},
    ],
    "manual": [{"addresses": ["203.0.113.1"]}],
}


class Api:
    def __init__(self):
        self.asked, self.down = 0, False

    def get_object(self, path):
        self.asked += 1
        name = path.removeprefix("/api/v1/namespaces/auth/services/")
        if self.down or name not in SERVICES:
            raise ApiError(0 if self.down else 404, "no answer")
        return {"spec": SERVICES[name]}

    def list(self, path, query):
        return [{"endpoints": ENDPOINTS[query["labelSelector"].partition("=")[2]]}]


def plan(target, domain="cluster.local"):
    topology = Topology()
    pods, claimed = (ip_network("10.244.1.0/24"),), ("dex.auth.svc", "nothing.auth.svc")
    topology.set_node("w1", Node("w1", (ip_address("10.0.0.1"),), claimed, pod_ranges=pods))
    topology.set_service_ranges("main", (ip_network("10.96.0.0/16"),))
    found = plan_dial(ServiceNames(Api(), domain).resolve(HostPort.parse(target)), topology, {})
    return found.route, str(found.target)


@pytest.mark.parametrize(
    "name", ["dex.auth.svc", "DEX.auth.svc.", "dex.auth.svc.cluster.local", "alias.auth.svc"]
)
def test_a_service_goes_by_its_cluster_ip_though_a_node_claims_its_name(name):
    assert plan(f"{name}:443") == ("service", "10.96.0.7:443")


def test_the_cluster_domain_can_be_another():
    assert plan("dex.auth.svc.corp.example:443", "corp.example") == ("service", "10.96.0.7:443")


@pytest.mark.parametrize("name", ["set.auth.svc", "set-0.set.auth.svc"])
def test_a_headless_service_goes_by_a_ready_endpoint(name):
    assert plan(f"{name}:8443") == ("pod", "10.244.1.5:8443")


@pytest.mark.parametrize(
    ("target", "sentence"),
    [
        ("example.com:443", "no Node has that name"),
        ("dex.auth:443", "SERVICE.NAMESPACE.svc"),
        ("dex.auth.svc.example.com:443", "no Node has that name"),
        ("nothing.auth.svc:443", "there is no Service auth/nothing"),
        ("dex.auth.svc:22", "has no TCP port 22"),
        ("dex.auth.svc:53", "has no TCP port 53"),
        ("outside.auth.svc:443", "ExternalName"),
        ("numeric.auth.svc:10250", "ExternalName"),
        ("loop.auth.svc:443", "ExternalName"),
        ("manual.auth.svc:443", "in no pod or Service range"),
        ("set-1.set.auth.svc:443", "has no ready endpoint"),
    ],
)
def test_no_name_leads_out_of_the_cluster(target, sentence):
    with pytest.raises(DialError, match=sentence):
        plan(target)


def test_an_answer_is_kept_briefly_and_longer_while_the_api_server_is_away(monkeypatch):
    now, api, target = [0.0], Api(), HostPort("dex.auth.svc", 443)
    monkeypatch.setattr(service_names, "monotonic", lambda: now[0])
    names = ServiceNames(api, "cluster.local")
    assert names.resolve(target) == names.resolve(target) == ("10.96.0.7", 443)
    assert api.asked == 1
    now[0], api.down = service_names.FRESH_SECONDS, True
    assert names.resolve(target) == ("10.96.0.7", 443)
    assert api.asked == 2
    now[0] = service_names.STALE_SECONDS
    with pytest.raises(DialError, match="cannot look up the Service") as failure:
        names.resolve(target)
    assert failure.value.cause is DialFailure.UNAVAILABLE
