"""While the disk and name lookups hang, every daemon keeps its traffic and its health going."""

from contextlib import contextmanager
from pathlib import Path

import pytest

from demo import objects
from demo.client import ConnectRefusedError
from demo.daemon import ready_control_planes
from demo.stack import Stack
from tests.admin.monitored import repoint_daemon
from tests.support import assert_no_defect, eventually

ROUTES = dict.fromkeys(["/", "/status", "/metrics", "/livez", "/static/page.css"], 200) | {
    "/x": 404
}


def hooks(flag):
    return {"PYTHONPATH": str(Path(__file__).parent / "hooks"), "HANG_WHILE": str(flag)}


@contextmanager
def hung(flag):
    flag.touch()
    try:
        yield
    finally:
        flag.unlink()


@pytest.fixture
def cluster():
    with Stack(control_planes=2, workers=1, autostart=False) as stack:
        worker, flag = stack.workers[0], stack.dir / "hang"
        stack.control_planes[0].gate.command += ["--workers", "2"]
        worker.proxy.command += ["--server", f"localhost:{stack.workspace.free_port()}"]
        repoint = repoint_daemon(stack, "--interval", "1s")
        for daemon in (*stack.daemons, repoint):
            daemon.env = daemon.env | hooks(flag)
            daemon.start()
        stack.wait_linked()
        repoint.wait_ready()
        gate = stack.control_planes[0].gate
        eventually(lambda: gate.metric("kubegate_gate_workers") == 2, "the second worker")
        eventually(lambda: all(backend.healthy for backend in stack.balancer.backends))
        yield stack, [*stack.daemons, repoint], flag


def use_every_path(stack, ticket):
    worker = stack.workers[0]
    with stack.ticket_client(ticket) as client:
        assert client.get(f"/api/v1/namespaces/default/pods/{worker.pod}/log").status == 200
    with pytest.raises(ConnectRefusedError):
        stack.ticket_client("not.a.ticket").get("/version")
    with stack.client(worker.proxy_address) as client:
        assert client.get("/version").status == 200


def test_no_daemon_waits_for_the_disk_or_a_lookup(cluster):
    stack, daemons, flag = cluster
    worker, ticket = stack.workers[0], stack.ticket()
    newcomer = stack.workspace.address(0, 99)
    with hung(flag):
        use_every_path(stack, ticket)
        # A new control plane and a new Node give each daemon something to save.
        addresses = [*(host.ip for host in stack.control_planes), newcomer]
        stack.store.put(objects.endpoints(addresses, stack.plan.api_port))
        stack.store.put(objects.node("late", newcomer))
        eventually(lambda: newcomer in worker.proxy.log(), "the proxy to learn of it")

        for host in stack.control_planes:
            host.api.ready = False
            eventually(lambda: len(ready_control_planes(worker.proxy.status())) == 1, "its exit")
            host.api.ready = True
            stack.wait_linked()
        for daemon in daemons:
            assert {route: daemon.get(route).status for route in ROUTES} == ROUTES
            eventually(lambda d=daemon: d.metric("kubegate_stalled_calls", kind="disk"), "a stall")
            assert any("has taken more than" in text for text in daemon.status()["warnings"])
        use_every_path(stack, ticket)

    lines = {line for each in daemons for line in each.log().splitlines() if "LOOP WAITS" in line}
    assert not lines, "\n".join(sorted(lines))
    assert_no_defect(*daemons)
    for part in ("proxy", "agent"):
        folder = worker.state_dir(part)  # Even its first save may have been held up.
        saved = eventually(lambda f=folder: next(f.glob("*members.json"), None), "a saved list")
        eventually(lambda saved=saved: newcomer in saved.read_text(), f"the {part}'s late save")
    eventually(lambda: not worker.proxy.metric("kubegate_stalled_calls"), "the stall to end")


def test_an_agent_links_again_by_name_while_lookups_hang():
    with Stack(control_planes=1, workers=0, parts=["tunnel", "agent"], autostart=False) as stack:
        (host,), flag = stack.control_planes, stack.dir / "hang"
        host.tunnel.command += ["--bind", "127.0.0.1"]
        host.agent.command += ["--server", f"localhost:{host.tunnel_address.port}"]
        host.agent.env = host.agent.env | hooks(flag)
        host.tunnel.start()
        host.agent.start().wait_ready()
        with hung(flag):
            host.tunnel.restart()
            eventually(lambda: stack.reaches_every_node(host))


def test_a_daemon_with_unsaved_state_still_stops():
    with Stack(control_planes=1, workers=1, parts=["proxy"], autostart=False) as stack:
        proxy, flag = stack.workers[0].proxy, stack.dir / "hang"
        proxy.env = proxy.env | hooks(flag)
        proxy.start().wait_ready()
        with hung(flag):
            newcomer = stack.workspace.address(0, 99)
            addresses = [stack.control_planes[0].ip, newcomer]
            stack.store.put(objects.endpoints(addresses, stack.plan.api_port))
            eventually(lambda: newcomer in proxy.log(), "the proxy to learn of it")
            assert proxy.stop() == 0
