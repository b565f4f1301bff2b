"""An answer that says nothing, such as 429 or 503, changes nothing that we know of the cluster."""

import itertools
import json
import time
from ipaddress import ip_address

import gevent
import pytest

from demo import objects
from demo.store import StatusError
from kubegate.cluster.api import PAGE_SIZE, Api, ApiError
from kubegate.cluster.informer import Informer
from kubegate.cluster.topology import Topology
from kubegate.cluster.topology_sync import NODES_PATH, TopologySync, project_node
from tests.support import eventually, server

CONFIG_MAPS = "/api/v1/namespaces/kube-system/configmaps"


def refuse(api_server, code, when=lambda target: True):
    """Answer `code` to the requests that `when` picks. Returns the growing list of them."""
    refused = []

    def before_request(target):
        if when(target):
            refused.append(target)
            raise StatusError(code, "Busy", "try again later")

    api_server.before_request = before_request
    return refused


def every_other():
    turns = itertools.cycle([True, False])
    return lambda target: next(turns)


@pytest.mark.parametrize("code", [429, 503])
def test_a_long_list_ends_although_every_other_request_is_refused(
    api, api_server, store, tasks, code
):
    for number in range(3 * PAGE_SIZE):
        store.put(objects.node(f"w{number}", "10.0.0.1"))
    refuse(api_server, code, every_other())
    nodes = Informer(api, NODES_PATH, project_node)
    tasks.spawn("nodes", nodes.run)
    eventually(lambda: len(nodes.items) == 3 * PAGE_SIZE, "the whole list")


@pytest.mark.parametrize("code", [200, 404, 429, 500, 503])
def test_the_topology_stays_as_it_was(api, api_server, store, tasks, code):
    store.put(objects.node("w1", "10.0.0.1"))
    topology = Topology()
    impatient = Api(api.credentials, api_server.address, timeout=1)
    sync = TopologySync(impatient, topology, None, services=False)
    sync.start(tasks)
    eventually(lambda: sync.complete, "the lists")
    store.put(objects.node("w2", "10.0.0.2"))
    eventually(lambda: "w2" in topology.nodes, "an open watch, for the cut to end")
    changes = []
    topology.subscribe(changes.append)
    refused = refuse(api_server, code, lambda target: target.startswith(NODES_PATH))
    api_server.cut_connections()
    eventually(lambda: len(refused) >= 2 and sync.warnings(), "a warning")
    assert (changes, topology.claimants(ip_address("10.0.0.1"))) == ([], {"w1"})


@pytest.mark.parametrize(("code", "complete"), [(429, False), (503, False), (403, True)])
def test_ranges_that_the_server_was_too_busy_to_list_are_not_taken_for_none(
    api, api_server, tasks, code, complete
):
    refuse(api_server, code, lambda target: "ciliumnodes" in target)
    impatient = Api(api.credentials, api_server.address, timeout=1)
    sync = TopologySync(impatient, Topology(), None, services=False)
    sync.start(tasks)
    eventually(lambda: sync.synced and f"answered {code}" in str(sync.warnings()), "a warning")
    assert sync.complete is complete


def test_a_403_for_service_cidrs_that_the_cluster_lacks_leaves_no_warning(api, api_server, tasks):
    def is_for_cidrs(target):
        return "servicecidrs" in target

    refuse(api_server, 404, is_for_cidrs)
    sync = TopologySync(api, Topology(), None)
    sync.start(tasks)
    eventually(lambda: sync.complete, "the lists")
    refused = refuse(api_server, 403, is_for_cidrs)
    eventually(lambda: refused or api_server.cut_connections(), "the 403", interval=0.5)
    gevent.sleep(0.5)
    eventually(lambda: not sync.warnings(), "the warnings to clear", timeout=20)


def test_a_write_is_repeated_after_a_429_and_not_after_a_503(api, api_server):
    refuse(api_server, 429, every_other())
    assert api.post(CONFIG_MAPS, objects.config_map("one", {}))["metadata"]["name"] == "one"
    refused = refuse(api_server, 503)
    with pytest.raises(ApiError, match="answered 503"):
        api.post(CONFIG_MAPS, objects.config_map("two", {}))
    assert len(refused) == 1


@pytest.fixture
def scripted(api, authority):
    """Makes an Api whose server gives these raw answers in turn, and notes when it was asked."""
    context = authority.server_context(authority.api_server("scripted"))
    answers, asked_at = [], []

    def answer(sock):
        with context.wrap_socket(sock.dup(), server_side=True) as tls:
            tls.recv(65536)
            asked_at.append(time.monotonic())
            tls.sendall(answers.pop(0))

    def script(*given):
        answers.extend(given)
        return Api(api.credentials, listening.address), asked_at

    with server(answer) as listening:
        yield script


def response(status, body, *headers):
    data = json.dumps(body) + "\n"
    lines = [f"HTTP/1.1 {status} X", f"Content-Length: {len(data)}", *headers, "", data]
    return "\r\n".join(lines).encode()


def test_a_watch_that_is_answered_with_one_unended_line_is_no_clean_end(scripted):
    api, _ = scripted(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")
    with pytest.raises(ApiError):
        list(api.watch(NODES_PATH, "1"))


def test_retry_after_is_obeyed(scripted):
    api, asked_at = scripted(response(429, {}, "Retry-After: 1"), response(200, {"a": 1}))
    assert api.get("/version") == {"a": 1}
    assert asked_at[1] - asked_at[0] >= 1


def test_a_wait_beyond_the_timeout_is_left_to_the_caller(scripted):
    api, _ = scripted(response(503, {}, "Retry-After: 86400"))
    with pytest.raises(ApiError) as caught:
        api.get("/version")
    assert (caught.value.is_busy, caught.value.retry_after) == (True, 30)


def test_an_error_in_a_watch_carries_its_wait(scripted):
    status = {"code": 429, "details": {"retryAfterSeconds": 7}}
    api, _ = scripted(response(200, {"type": "ERROR", "object": status}))
    with pytest.raises(ApiError) as caught:
        list(api.watch(NODES_PATH, "1"))
    assert caught.value.retry_after == 7
