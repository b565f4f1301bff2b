"""Which node ports pods open, and how seldom the agent asks."""

import gevent
import pytest
from gevent.event import Event

from agent import node_ports
from agent.node_ports import NodePorts, declared_ports
from demo import objects
from kubegate.cluster.api import ApiError
from kubegate.link.dials import DeniedError


def host_pod(*ports):
    return objects.pod("hook", "w1", ports=ports, host_network=True)


class Pods:
    """In the place of the API server."""

    def __init__(self, *pods):
        self.pods, self.asked, self.status = list(pods), 0, 200
        self.answering = Event()
        self.answering.set()

    def list(self, path, query):
        assert (path, query) == ("/api/v1/pods", {"fieldSelector": "spec.nodeName=w1"})
        self.asked += 1
        gevent.sleep(0.001)
        self.answering.wait()
        if self.status != 200:
            raise ApiError(self.status, "it is down")
        return self.pods


@pytest.fixture(autouse=True)
def _quick_and_patient(monkeypatch):
    monkeypatch.setattr(node_ports, "MIN_LIST_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(node_ports, "LIST_TIMEOUT_SECONDS", 600)


def test_only_tcp_ports_of_living_host_network_pods_count():
    finished, udp, sidecar = host_pod(2), host_pod(3), host_pod(4)
    finished["status"]["phase"] = "Succeeded"
    udp["spec"]["containers"][0]["ports"][0]["protocol"] = "UDP"
    sidecar["spec"]["initContainers"] = sidecar["spec"].pop("containers")
    plain = objects.pod("web", "w1", ports=[5])
    assert declared_ports([host_pod(1), finished, udp, sidecar, plain, {"spec": 7}]) == {1, 4}


def test_a_burst_of_dials_shares_its_requests():
    api = Pods(host_pod(1))
    ports = NodePorts(api, lambda: "w1")
    dials = [gevent.spawn(ports.declares, number % 2) for number in range(100)]
    assert [dial.get() for dial in dials] == [False, True] * 50
    assert api.asked <= 2


def test_a_new_pod_counts_at_once_and_a_gone_one_when_the_answer_is_old(monkeypatch):
    api = Pods()
    ports = NodePorts(api, lambda: "w1")
    assert not ports.declares(1)
    api.pods.append(host_pod(1))
    assert ports.declares(1)
    api.pods.clear()
    monkeypatch.setattr(node_ports, "FRESH_SECONDS", 0)
    monkeypatch.setattr(node_ports, "RECHECK_SECONDS", 30)
    assert not ports.declares(1)


def test_a_dial_to_a_known_port_does_not_wait_for_a_busy_api_server(monkeypatch):
    monkeypatch.setattr(node_ports, "FRESH_SECONDS", 0)
    api = Pods(host_pod(1))
    ports = NodePorts(api, lambda: "w1")
    assert ports.declares(1)
    api.answering.clear()
    api.pods.clear()
    assert ports.declares(1)
    api.answering.set()
    monkeypatch.setattr(node_ports, "RECHECK_SECONDS", 30)
    assert not ports.declares(1)


@pytest.mark.parametrize("status", [0, 429, 503])
def test_without_an_answer_known_ports_stay_open_for_a_while(monkeypatch, status):
    api = Pods(host_pod(1))
    ports = NodePorts(api, lambda: "w1")
    assert ports.declares(1)
    api.status = status
    with pytest.raises(DeniedError, match=r"cannot list the node's pods \(it is down\)"):
        ports.declares(2)
    assert ports.declares(1)
    monkeypatch.setattr(node_ports, "STALE_SECONDS", 0)
    with pytest.raises(DeniedError):
        ports.declares(1)
