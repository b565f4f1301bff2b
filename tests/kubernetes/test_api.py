"""The API client and the copies that it keeps, against a stand-in over real TLS."""

import json
import shutil
from contextlib import closing, suppress
from ipaddress import ip_address as ip
from ipaddress import ip_network as net

import pytest
from hypothesis import given
from hypothesis import strategies as st

from demo import objects
from demo.client import dial
from demo.serving import in_thread
from kubegate.cluster import api as api_module
from kubegate.cluster.api import PAGE_SIZE, Api, ApiError
from kubegate.cluster.connect import connect_control_plane
from kubegate.cluster.events import MAX_EVENT_BYTES, EventParser
from kubegate.cluster.http import HttpConnection, HttpError
from kubegate.cluster.informer import Informer
from kubegate.cluster.member_watcher import MemberWatcher
from kubegate.cluster.topology import Bounds, Topology
from kubegate.cluster.topology_sync import NODES_PATH, TopologySync, project_node
from kubegate.runtime.tasks import MAX_CRASHES
from kubegate.wire.address import HostPort
from tests.support import REPOSITORY, eventually, server

CONFIG_MAPS = "/api/v1/namespaces/kube-system/configmaps"


def test_create_change_and_delete(api):
    created = api.post(CONFIG_MAPS, objects.config_map("one", {"a": "1"}))
    path = f"{CONFIG_MAPS}/one"
    assert api.patch(path, {"data": {"b": "2"}})["data"] == {"a": "1", "b": "2"}
    with pytest.raises(ApiError, match="has been modified") as conflict:
        api.put(path, created)
    assert conflict.value.status == 409
    api.delete(path)
    assert api.request("GET", path).status == 404


def test_a_server_that_is_away_or_frozen_is_status_zero(api, api_server):
    api_server.freeze()
    with pytest.raises(ApiError, match="timed out") as caught:
        Api(api.credentials, api_server.address, timeout=0.2).get("/version")
    assert caught.value.status == 0
    api_server.thaw()
    api_server.stop()
    with pytest.raises(ApiError, match=f"{api_server.address}: connection refused"):
        api.get("/version")


def test_the_kubeconfigs_server_is_checked_by_its_name(kubeconfig):
    assert Api.from_kubeconfig(kubeconfig).get("/version")["major"] == "1"
    change_cluster(kubeconfig, tls_server_name="KUBERNETES")
    assert Api.from_kubeconfig(kubeconfig).get("/version")["major"] == "1"
    change_cluster(kubeconfig, tls_server_name="elsewhere")
    with pytest.raises(ApiError, match="not valid for elsewhere"):
        Api.from_kubeconfig(kubeconfig).get("/version")


def change_cluster(kubeconfig, **settings):
    config = json.loads(kubeconfig.read_text())
    config["clusters"][0]["cluster"] |= {k.replace("_", "-"): v for k, v in settings.items()}
    kubeconfig.write_text(json.dumps(config))
    return kubeconfig


def test_a_server_is_never_taken_on_trust(kubeconfig):
    change_cluster(kubeconfig, certificate_authority_data=None, insecure_skip_tls_verify=True)
    with pytest.raises(ApiError, match="skips TLS verification, which KubeGate never does"):
        Api.from_kubeconfig(kubeconfig).get("/version")


def test_an_http_proxy_is_used_with_its_password(kubeconfig, api_server):
    def pump(source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)

    def proxy(client):
        if b"Basic dTpwQHNz\r\n" not in client.recv(4096):
            client.sendall(b"HTTP/1.1 407 who are you\r\nContent-Length: 0\r\n\r\n")
            return
        with dial(api_server.address) as upstream:
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            in_thread(pump, upstream, client)
            pump(client, upstream)

    with server(proxy) as listening:
        change_cluster(kubeconfig, proxy_url=f"http://u:p%40ss@{listening.address}")
        assert Api.from_kubeconfig(kubeconfig).get("/version")["major"] == "1"
        change_cluster(kubeconfig, proxy_url=f"http://{listening.address}")
        with pytest.raises(ApiError, match="who are you"):
            Api.from_kubeconfig(kubeconfig).get("/version")


def test_one_connection_serves_many_probes(api, api_server):
    tls = connect_control_plane(api_server.address, api.credentials, timeout=30)
    with closing(HttpConnection(tls)) as connection:
        assert connection.request("GET", "/readyz").body == b"ok"
        api_server.ready = False
        assert connection.request("GET", "/readyz").status == 500
        assert (connection.reusable, api_server.accepted) == (True, 1)
        api_server.cut_connections()
        with pytest.raises(ConnectionError):
            connection.request("GET", "/readyz")
        assert not connection.reusable


@pytest.fixture
def nodes(api, tasks):
    changes = []
    informer = Informer(api, NODES_PATH, project_node, lambda key, old, new: changes.append(key))
    informer.changes = changes
    tasks.spawn("nodes", informer.run)
    return informer


def test_an_informer_reads_every_page_and_tells_only_of_changes_that_matter(
    store, api_server, nodes
):
    count = 2 * PAGE_SIZE + 1
    for number in range(count):
        store.put(objects.node(f"w{number}", "10.0.0.1"))
    eventually(lambda: nodes.synced, "the list")
    assert len(nodes.items) == count

    nodes.changes.clear()
    store.patch("nodes", "w1", {"metadata": {"annotations": {"heartbeat": "1"}}})
    store.put(objects.node("w2", "10.0.0.2"))
    store.delete("nodes", "w3")
    eventually(lambda: "w3" not in nodes.items, "the deletion")
    assert nodes.changes == ["w2", "w3"]
    assert api_server.requests[NODES_PATH] == 4


def test_an_object_that_crashes_the_projection_stops_no_other(api, store, tasks):
    def project(node):
        return 1 / len(node["status"]["addresses"])

    informer = Informer(api, NODES_PATH, project)
    store.put(objects.node("listed", "10.0.0.1") | {"status": None})
    store.put(objects.node("w1", "10.0.0.2"))
    tasks.spawn("nodes", informer.run)
    eventually(lambda: informer.synced, "the list")
    store.put(objects.node("w1", "10.0.0.2") | {"status": None})
    store.put(objects.node("w2", "10.0.0.3"))
    eventually(lambda: set(informer.items) == {"w1", "w2"}, "the later object")


def test_an_object_that_crashes_a_subscriber_does_not_end_the_watch(api, store, tasks):
    def changed(key, old, new):
        raise KeyError(key)

    informer = Informer(api, NODES_PATH, project_node, changed)
    tasks.spawn("nodes", informer.run)
    for number in range(2 * MAX_CRASHES):
        store.put(objects.node(f"w{number}", "10.0.0.1"))
    eventually(lambda: len(informer.items) == 2 * MAX_CRASHES, "every object")


def test_an_informer_lists_again_when_its_version_is_too_old(store, api_server, nodes):
    store.put(objects.node("old"))
    eventually(lambda: api_server.requests[NODES_PATH] == 2, "the watch")
    api_server.freeze()
    store.delete("nodes", "old")
    store.put(objects.node("new"))
    store.compact()
    api_server.thaw()
    eventually(lambda: list(nodes.items) == ["new"], "a fresh list")
    assert nodes.problem is None


def test_an_informer_keeps_its_copy_through_an_outage(store, api_server, nodes):
    store.put(objects.node("w1"))
    eventually(lambda: nodes.synced, "the list")
    api_server.stop()
    eventually(lambda: nodes.problem, "a problem")
    assert list(nodes.items) == ["w1"]
    store.put(objects.node("w2"))
    api_server.start()
    eventually(lambda: "w2" in nodes.items and not nodes.problem, "recovery")


def test_a_watch_resumes_after_its_end_and_gives_up_on_silence(api_server, nodes, monkeypatch):
    monkeypatch.setattr(api_module, "WATCH_SECONDS", (1, 1))
    lists = []
    monkeypatch.setattr(nodes, "_on_synced", lambda: lists.append(1))
    eventually(lambda: api_server.requests[NODES_PATH] >= 3, "a second watch")
    assert len(lists) == 1
    monkeypatch.setattr(api_module, "WATCH_GRACE_SECONDS", -0.9)
    eventually(lambda: len(lists) > 1, "a fresh list after a watch that outstayed its time")


def test_a_topology_sync_follows_ranges_and_a_restart_needs_no_api(
    api, api_server, store, tasks, tmp_path
):
    store.served.add("ciliumnodes")
    store.put(objects.node("w1", "192.0.2.1", pod_cidrs=["10.244.1.0/24", "203.0.113.0/24"]))
    store.put(objects.cilium_node("w1", "10.8.1.0/24"))
    store.put(objects.service_cidr("kubernetes", "10.96.0.0/12"))
    path, topology = tmp_path / "topology.json", Topology()
    sync = TopologySync(api, topology, path)
    sync.start(tasks)
    eventually(lambda: all(t in path.read_text() for t in ("10.8.", "10.96.", "192.")), "the file")
    assert topology.pod_range(ip("10.8.1.1")).owner == "w1"
    assert "203.0.113.0/24 on w1; see --pod-cidr" in sync.warnings()[0]
    assert api_server.requests["/api/v1/services"] == 0

    tasks.stop()
    api_server.stop()
    again = Topology(Bounds(pod_cidrs=(net("203.0.113.0/24"),)))
    sync = TopologySync(api, again, path)
    sync.start(tasks)
    assert (sync.known, sync.synced) == (True, False)
    assert again.pod_range(ip("203.0.113.1")).owner == "w1"
    assert again.is_service(ip("10.96.0.1"))

    store.delete("nodes", "w1")
    api_server.start()
    eventually(lambda: sync.synced, "the list")
    assert not again.claimants(ip("192.0.2.1"))


def test_services_stand_in_for_service_cidrs(api, store, tasks):
    store.served.remove("servicecidrs")
    topology = Topology()
    sync = TopologySync(api, topology, None)
    store.put(objects.service("db", "10.96.0.6"))
    sync.start(tasks)
    eventually(lambda: sync.complete, "every list")
    assert topology.is_service(ip("10.96.0.6"))
    store.delete("services", "db", "default")
    store.put(objects.service("web", "10.96.0.7"))
    eventually(lambda: topology.is_service(ip("10.96.0.7")), "the Service")
    assert not topology.is_service(ip("10.96.0.8"))
    store.delete("services", "web", "default")
    eventually(lambda: not topology.service_ranges(), "its removal")
    assert sync.warnings() == []


def test_reads_the_topology_of_version_1(api, tasks, tmp_path):
    path, topology = tmp_path / "topology.json", Topology()
    shutil.copy(REPOSITORY / "tests/samples/topology-v1.json", path)
    TopologySync(api, topology, path).start(tasks)
    assert topology.control_planes == topology.named("cp1.example.com") == {"cp1"}
    assert topology.claimants(ip("fd00::1")) == {"cp1"}
    assert topology.pod_ranges() == [net("10.244.1.0/24"), net("10.8.1.0/24")]
    assert topology.service_ranges() == [net("10.96.0.0/12")]


def test_the_member_list_changes_with_control_planes_only(api, store, tasks):
    topology, pushed = Topology(), []
    watcher = MemberWatcher(api, topology, HostPort("10.0.0.1", 8180), 8180, pushed.append)
    watcher.start(tasks)
    TopologySync(api, topology, None, services=False).start(tasks)

    def listed():
        return [str(member.address) for member in watcher.members]

    store.put(objects.endpoints(["10.0.0.2"], 6443))
    store.put(objects.node("cp1", "10.0.0.1", "fd00::1", control_plane=True))
    store.put(objects.node("cp3", "10.0.0.3", control_plane=True))
    eventually(lambda: listed() == [f"10.0.0.{n}:8180" for n in (1, 2, 3)], "three members")
    assert watcher.own_addresses() == (("10.0.0.1", 8180), ("fd00::1", 8180))

    pushed.clear()
    store.put(objects.node("w1", "10.0.1.1"))
    store.put(objects.node("cp3", "10.0.0.3", pod_cidrs=["10.244.3.0/24"], control_plane=True))
    store.delete("nodes", "cp3")
    eventually(lambda: len(listed()) == 2, "the removal")
    assert pushed == [watcher.members]


EVENT = b'{"type": "ADDED", "object": {"metadata": {"name": "w\xc3\xbc"}}}\n'


def outcome(chunks):
    parser = EventParser()
    try:
        return [event for chunk in chunks for event in parser.feed(chunk)]
    except HttpError as error:
        return str(error)


@given(st.lists(st.sampled_from([EVENT, EVENT, b"\r\n", b"{}\n"]) | st.binary(max_size=4)))
def test_events_read_the_same_whole_and_byte_by_byte(pieces):
    data = b"".join(pieces)
    assert outcome([data]) == outcome(data[at : at + 1] for at in range(len(data)))


def test_an_endless_event_is_refused():
    assert len(outcome([EVENT * 2 + EVENT[:9]])) == 2
    assert "larger than" in outcome([b" " * MAX_EVENT_BYTES, b" "])
