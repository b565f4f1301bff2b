"""The stand-ins behave as the daemons' tests assume."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from demo import objects
from demo.balancer import Backend, Balancer
from demo.client import dial
from demo.stack import Stack
from kubegate.wire.address import HostPort
from tests.support import echo_server, eventually, gone, read_exactly

CONFIG_MAPS = "/api/v1/namespaces/kube-system/configmaps"


@pytest.fixture
def stack():
    with Stack(2, 1, parts=[]) as stack:
        yield stack


@pytest.fixture
def client(stack):
    with stack.client(stack.control_planes[0].address) as client:
        yield client


def test_readiness_can_be_switched(stack, client):
    assert client.get("/readyz").status == 200
    stack.control_planes[0].api.ready = False
    assert client.get("/readyz").status == 500
    assert client.get("/livez").status == 200
    assert client.connections == 1


def test_a_list_comes_in_pages(client):
    first = client.get("/api/v1/nodes?limit=2").json()
    rest = client.get(f"/api/v1/nodes?limit=2&continue={first['metadata']['continue']}").json()
    names = [node["metadata"]["name"] for node in first["items"] + rest["items"]]
    assert names == ["cp1", "cp2", "worker1"]
    assert "continue" not in rest["metadata"]


def test_a_watch_follows_changes_until_the_history_is_compacted(stack, client):
    watch = client.open("GET", f"/api/v1/nodes?watch=1&resourceVersion={stack.store.version}")
    stack.store.put(objects.config_map("unrelated", {}))
    stack.store.delete("nodes", "cp2")
    event = json.loads(watch.readline())
    assert (event["type"], event["object"]["metadata"]["name"]) == ("DELETED", "cp2")
    stack.store.compact()
    assert json.loads(watch.readline())["object"]["code"] == 410


def test_the_second_of_two_writers_gets_a_conflict(client):
    created = client.request("POST", CONFIG_MAPS, objects.config_map("a", {"k": "1"})).json()
    assert client.request("PUT", f"{CONFIG_MAPS}/a", created).status == 200
    assert client.request("PUT", f"{CONFIG_MAPS}/a", created).status == 409
    patched = client.request("PATCH", f"{CONFIG_MAPS}/a", {"data": {"k": None, "n": "2"}})
    assert patched.json()["data"] == {"n": "2"}


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/api/v1/namespaces/default/endpoints/kubernetes", 200),
        ("/api/v1/namespaces/default/endpoints", 403),
        ("/api/v1/nodes/worker1", 200),
        ("/api/v1/nodes", 403),
        ("/api/v1/pods?fieldSelector=spec.nodeName%3Dworker1", 200),
        ("/api/v1/pods", 403),
    ],
)
def test_a_node_may_do_only_what_kubernetes_allows(stack, path, status):
    with stack.client(stack.balancer.address, stack.workers[0].identity) as node:
        assert node.get(path).status == status


def test_a_frozen_server_answers_nothing_and_a_stopped_one_can_start_again(stack):
    api = stack.control_planes[0].api
    api.freeze()
    with stack.client(api.address, timeout=0.2) as impatient, pytest.raises(TimeoutError):
        impatient.get("/version")
    api.stop()
    with stack.client(api.address) as client:
        with pytest.raises(ConnectionRefusedError):
            client.get("/version")
        api.start()
        assert client.get("/version").json()["server"] == "cp1"


def test_the_balancer_announces_an_entrance_s_source():
    with echo_server() as backend, Balancer(HostPort("127.0.0.1", 0)) as balancer:
        balancer.add(Backend(backend.address))
        with dial(balancer.address_for("203.0.113.7")) as sock:
            header = read_exactly(sock, 28)
    assert header[:16] == b"\r\n\r\n\x00\r\nQUIT\n\x21\x11\x00\x0c"
    assert socket.inet_ntoa(header[16:20]) == "203.0.113.7"


OWNER = """
import time
from demo.workspace import Process, Workspace
workspace = Workspace()
child = Process(workspace, "child", ["sleep", "600"]).start()
print(workspace.dir, child.pid, flush=True)
time.sleep(600)
"""


def test_nothing_outlives_an_owner_that_is_killed():
    with subprocess.Popen(
        [sys.executable, "-c", OWNER], stdout=subprocess.PIPE, text=True
    ) as owner:
        directory, child = owner.stdout.readline().split()
        assert Path(directory).exists()
        assert not gone(int(child))
        owner.kill()
    eventually(lambda: gone(int(child)) and not Path(directory).exists())


def test_a_process_lets_the_stand_ins_threads_end_before_it_exits():
    program = """
import time
from demo.serving import in_thread
in_thread(lambda: (time.sleep(0.3), print("ended")))
"""
    assert subprocess.check_output([sys.executable, "-c", program], timeout=30) == b"ended\n"
