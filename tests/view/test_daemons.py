"""The cluster view of real daemons, from the command line and through the tunnel's own server."""

import json
import os
from collections import defaultdict
from http.client import HTTPConnection
from unittest.mock import patch

import pytest
from prometheus_client.parser import text_string_to_metric_families

from cli.main import main
from demo.query import Query
from demo.stack import Stack
from kubegate.view.client import ViewError
from kubegate.view.model import PartName, State
from tests.support import assert_no_defect, eventually, stopped
from tests.view.scenes import (
    hops,
    laptop_kubeconfig,
    node,
    reader_of,
    released_source,
    states,
    view_when,
)


@pytest.fixture(scope="module")
def verbs():
    """What each user has asked of the API servers' objects, from the start."""
    asked, authorize = defaultdict(set), Query.authorize

    def record(query, user):
        asked[user].add(query.verb)
        authorize(query, user)

    with patch.object(Query, "authorize", record):
        yield asked


@pytest.fixture(scope="module")
def stack(verbs):
    with Stack(control_planes=2, workers=1) as stack:
        stack.wait_linked()
        yield stack
        assert_no_defect(*stack.daemons)


@pytest.fixture(scope="module")
def reader(stack):
    return reader_of(stack)


def run(stack, capsys, *arguments):
    flags = [f"--config={os.devnull}", f"--kubeconfig={laptop_kubeconfig(stack)}", "--timeout=30s"]
    return main([*arguments, *flags]), capsys.readouterr().out


def ask(host, path, forwarded=None, method="GET", **headers):
    """A request as the API server's proxy sends it."""
    http = HTTPConnection(host.ip, 0)
    http.sock = host.dial(f"{host.ip}:0")
    forwarded = f"/api/v1/nodes/{host.name}:0/proxy{path}" if forwarded is None else forwarded
    try:
        http.request(method, path, headers={"X-Forwarded-Uri": forwarded, **headers})
        response = http.getresponse()
        return response.status, response.read().decode()
    finally:
        http.close()


def scraped(host, path="/metrics"):
    families = text_string_to_metric_families(ask(host, path)[1])
    samples = (s for family in families for s in family.samples if s.name == "kubegate_up")
    return {(s.labels["node"], s.labels["daemon"]): s.value for s in samples}


def test_a_healthy_cluster_shows_every_part_and_exits_0(stack, reader, capsys):
    view = view_when(reader, lambda view: view.ok and len(states(view)) == 8)
    assert set(states(view).values()) == {State.READY}
    assert hops(view)["repoint"] is State.ABSENT

    code, text = run(stack, capsys, "status", "--cluster")
    assert (code, text.splitlines()[-1]) == (0, "3 of 3 nodes are well. All is well.")
    code, text = run(stack, capsys, "status", "--cluster", "--json")
    assert json.loads(text)["nodes"][2]["parts"]["proxy"]["state"] == "ready"
    assert "- cp2:0" in run(stack, capsys, "status", "--print-rbac")[1]
    assert main(["status", "--context=a", f"--config={os.devnull}"]) == 2


def test_each_daemons_own_status_can_be_fetched(stack, reader):
    view_when(reader, lambda view: view.ok and len(states(view)) == 8)
    for host in stack.hosts:
        for part, daemon in host.daemons.items():
            fetched = reader.daemon_status(host.name, PartName(part))
            assert fetched["started_at"] == daemon.status()["started_at"]
    with pytest.raises(ViewError, match="the gate on 'worker1' cannot be asked"):
        reader.daemon_status("worker1", PartName.GATE)


def test_only_a_get_by_the_nodes_proxy_is_answered(stack):
    host = stack.control_planes[0]
    assert ask(host, "/cluster")[0] == 200
    assert ask(host, "/cluster", method="POST")[0] == 405
    assert ask(host, "/pods")[0] == 404
    assert ask(host, "/cluster", Connection="keep-alive, Upgrade")[0] == 403
    for forwarded in (
        "",
        "/api/v1/namespaces/a/pods/p:0/proxy/cluster",
        "/api/v1/namespaces/a/services/s:0/proxy/api/v1/nodes/cp1:0/proxy/cluster",
        "/api/v1/nodes/cp1:8181/proxy/cluster",
        "/api/v1/nodes/cp1:0/proxy/metrics",
    ):
        assert ask(host, "/cluster", forwarded)[0] == 403


def test_the_scraped_tunnels_share_the_nodes_and_each_is_scraped_once(stack):
    everything = {(host.name, part): 1 for host in stack.hosts for part in host.daemons}
    first, second = stack.control_planes
    eventually(lambda: scraped(first) == everything, "the only target to have all nodes")

    def are_shared():
        later, earlier = scraped(second), scraped(first)
        return earlier | later == everything and not earlier.keys() & later.keys()

    eventually(are_shared)
    for host in stack.control_planes:
        eventually(lambda host=host: scraped(host, "/metrics/all") == everything)


def test_no_metric_of_a_real_daemon_is_dropped(stack):
    def names(text):
        return {line.split("{")[0].split()[0] for line in text.splitlines() if line[0] != "#"}

    own = set().union(*(names(d.get("/metrics").body.decode()) for d in stack.daemons))
    eventually(lambda: own <= names(ask(stack.control_planes[0], "/metrics/all")[1]), "all names")


def test_the_view_and_the_scrape_add_no_watch_and_no_write(stack, reader, verbs):
    view_when(reader, lambda view: len(states(view)) == 8)
    eventually(lambda: ("worker1", "proxy") in scraped(stack.control_planes[0], "/metrics/all"))
    assert verbs["operator"] == {"get", "list"}
    assert verbs["system:node:worker1"] <= {"get"}
    assert set().union(*list(verbs.values())) == {"get", "list", "watch"}


def test_a_dead_balancer_is_marked_and_the_control_planes_are_asked_directly(stack):
    reader, other = reader_of(stack, [stack.control_planes[0].api.address]), reader_of(stack)
    with stopped(stack.balancer):
        view = view_when(reader, lambda view: view.balancer.state is State.DOWN)
        alone = other.view()
    assert (view.findings[0].part, len(view.nodes), view.ok) == ("balancer", 3, False)
    assert (hops(alone)["balancer"], alone.nodes) == (State.DOWN, ())
    assert "--server" in alone.unseen[0].cure
    eventually(lambda: all(backend.healthy for backend in stack.balancer.backends))


def test_a_gate_left_in_audit_and_dead_daemons_are_each_named_once(
    stack, reader, capsys, monkeypatch
):
    monkeypatch.setattr("cli.doctor.cluster.SETTLE_SECONDS", 0)
    (cp1, cp2), (worker,) = stack.control_planes, stack.workers
    cp2.gate.command += ["--mode", "audit"]
    cp2.gate.restart().wait_ready()
    drift = [("gate mode", {"audit": ("cp2",), "enforce": ("cp1",)})]
    view = view_when(reader, lambda view: [(d.setting, d.values) for d in view.drift] == drift)
    code, text = run(stack, capsys, "doctor", "--check=drift", f"--admin={cp1.agent.admin}")
    assert (code, view.drift[0].text in text) == (1, True)

    dead = {("cp1", "tunnel"), ("worker1", "proxy")}
    cp1.tunnel.kill()
    worker.proxy.kill()
    view = view_when(reader, lambda v: {k for k, s in states(v).items() if s is State.DOWN} == dead)
    assert [(f.part, f.nodes) for f in view.findings[:2]] == [
        ("tunnel", ("cp1",)),
        ("proxy", ("worker1",)),
    ]
    assert states(view)["worker1", "agent"] is State.READY
    assert node(view, "worker1").reach["cp1"].tunnel is State.DOWN
    assert scraped(cp2)["cp1", "tunnel"] == scraped(cp2)["worker1", "proxy"] == 0
    code, text = run(stack, capsys, "status", "--cluster")
    assert (code, text.split()[:4]) == (1, ["down", "tunnel", "on", "cp1:"])

    cp2.agent.kill()  # The tunnel beside it then speaks for its host.
    view = view_when(reader, lambda view: states(view)["cp2", "agent"] is State.DOWN)
    assert node(view, "cp2").parts[PartName.GATE].has_status
    assert scraped(cp2)["cp2", "gate"] == 1


def test_daemons_of_the_release_show_as_such_and_work_with_new_ones(tmp_path):
    source = str(released_source(tmp_path / "released"))
    stack = Stack(control_planes=2, workers=1)
    (cp1, cp2), (worker,) = stack.control_planes, stack.workers
    old = [cp2.gate, cp2.tunnel, worker.agent, worker.proxy]
    for daemon in old:
        daemon.env = daemon.env | {"PYTHONPATH": source}
    with stack:
        stack.wait_linked()
        expected = {("cp2", "tunnel"), ("worker1", "agent"), ("worker1", "proxy")}

        def is_settled(view):
            older = {key for key, state in states(view).items() if state is State.OLD}
            return older >= expected and not any(s.is_wrong for s in states(view).values())

        view = view_when(reader_of(stack), is_settled)
        assert [drift.setting for drift in view.drift] == ["version"]
        assert {name for name, _ in scraped(cp1)} == {"cp1", "cp2"}
        assert {daemon.status()["version"] for daemon in old} == {"0.1.0"}
        assert stack.reaches_every_node(cp1)
        assert stack.reaches_every_node(cp2)
        assert "link ended" not in cp2.agent.log() + worker.agent.log()

        cp1.kill()
        view = eventually(lambda: hops(v := reader_of(stack).view())["tunnel"] is State.OLD and v)
        assert "older release" in view.unseen[0].text
