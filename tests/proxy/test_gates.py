"""What only happens before gates: tickets, refusals, the balancer's link, and a gate's restart."""

import os
import signal
import time
from datetime import timedelta
from functools import partial

import pytest

from demo.api_server import ApiServer
from kubegate.cluster.http import Response
from proxy.bare import read_readiness
from proxy.health import BackendState
from tests.proxy.scene import LONG_TIMEOUT, scene, setting, works
from tests.support import eventually, frozen

# It appears in PROXY headers only.
ELSEWHERE = "203.0.113.9"


@pytest.fixture
def s():
    with scene("gate", control_planes=2, flags={"gate": ["--shutdown-delay", "0"]}) as s:
        yield s
        assert "unexpected error" not in s.proxy.log()


@pytest.fixture(scope="module")
def hidden_gates():
    with scene("gate", control_planes=2, hidden=True) as s:
        yield s


@pytest.fixture
def far(hidden_gates):
    yield hidden_gates
    hidden_gates.proxy.kill()
    assert "unexpected error" not in hidden_gates.proxy.log()


def boot_outside(s, *flags):
    """Come by the balancer, from an address that the gates do not know."""
    balancer = s.stack.balancer.address_for(ELSEWHERE)
    s.boot(*LONG_TIMEOUT, "--balancer", balancer, "--ca-file", s.stack.authority.cert, *flags)
    return lambda: s.rows()[str(balancer)]


def test_a_node_joins_with_a_ticket_and_stays_in_without_it(far):
    s = far
    kubeconfig, file = s.worker.kubeconfig, s.stack.dir / "ticket"
    joined = kubeconfig.rename(s.stack.dir / "after-the-join")
    balancer = boot_outside(s, "--ticket-file", file)
    eventually(lambda: balancer()["state"] == "refused", "a refusal")
    assert "ticket" in balancer()["detail"]
    with s.stack.client(s.address) as client:
        assert "ticket" in client.get("/version").json()["message"]

    ticket = s.stack.ticket("new-node")
    file.write_text(ticket + "\n")
    eventually(lambda: balancer()["state"] == "ready", "admission")
    early = s.client()

    before = admitted_as_node(s)
    joined.rename(kubeconfig)
    eventually(lambda: admitted_as_node(s) > before, "a link on the certificate")
    assert works(early)
    s.stack.kubegate("ticket", "revoke", "--ticket-file", file, "--kubeconfig", s.stack.kubeconfig)
    eventually(lambda: not works(early), "the end of what the ticket let in")
    assert works(s.client())
    assert ticket not in s.proxy.log() + str(s.proxy.status())


def admitted_as_node(s):
    gates = (host.gate for host in s.stack.control_planes)
    return sum(gate.metric("kubegate_gate_connections_total", reason="node") for gate in gates)


def test_an_expired_certificate_does_not_spoil_a_ticket(far):
    s = far
    s.stack.authority.node(s.worker.name, lifetime=-timedelta(days=1))
    (file := s.stack.dir / "ticket").write_text(s.stack.ticket("old-node"))
    balancer = boot_outside(s, "--ticket-file", file)
    eventually(lambda: balancer()["state"] == "ready", "admission")
    s.stack.authority.node(s.worker.name)


def relayed(s):
    gates = (host.gate for host in s.stack.control_planes)
    return sum(gate.metric("kubegate_gate_connections_total", path="relay") for gate in gates)


@pytest.mark.parametrize(
    ("flag", "route"), [("--plain-relay", "relay"), ("--no-plain-relay", "link")]
)
def test_a_node_inside_goes_beside_the_link_unless_told_not_to(s, flag, route):
    s.boot(*LONG_TIMEOUT, flag)
    s.await_state("ready")
    assert {s.row(host)["route"] for host in s.stack.control_planes} == {route}
    before = relayed(s)
    assert works(s.client())
    # A hedge takes the same route to the second gate.
    assert relayed(s) - before in ((1, 2) if route == "relay" else (0,))


def test_a_gate_of_several_processes_keeps_its_clients_on_the_link_that_is_pinged():
    with scene("gate", control_planes=1, flags={"gate": ["--workers", "2"]}) as s:
        s.boot(*LONG_TIMEOUT)
        s.await_state("ready")
        assert s.row(s.stack.control_planes[0])["route"] == "link"


def test_a_long_silence_timeout_also_holds_for_what_a_gate_reports(far):
    s = far
    balancer = boot_outside(s)
    held = s.client()
    with frozen(held.server.api):
        eventually(lambda: "is silent" in str(held.server.gate.status()["timeline"]), "its word")
        assert balancer()["state"] == "ready"
    assert works(held)


def test_a_link_through_the_balancer_leaves_an_unready_gate(far):
    s = far
    balancer = boot_outside(s)
    held = s.client()
    assert [balancer()[key] for key in ("kind", "route", "connections")] == ["gate", "link", 1]
    with setting(held.server.api, "ready", False):
        s.await_moved("unready")
        assert s.client().server is not held.server


def test_clients_leave_a_stopping_gate_and_return_to_its_successor(s):
    s.boot(*LONG_TIMEOUT, "--move-within", "500ms")
    s.await_state("ready")
    held = s.client()
    held.server.gate.terminate()
    s.await_moved("stopping")
    assert s.client().server is not held.server
    assert held.server.gate.wait() == 0
    held.server.gate.start()
    assert works(s.client_of(held.server))


def test_a_reload_moves_no_client_until_the_old_gate_is_about_to_exit(s):
    gate = s.stack.control_planes[0].gate
    gate.command += ["--handover-timeout", "8s"]
    gate.restart().wait_ready()
    s.boot(*LONG_TIMEOUT, "--move-within", "0")
    s.await_state("ready")
    held = s.client_of(s.stack.control_planes[0])
    os.kill(gate.pid, signal.SIGHUP)
    eventually(lambda: "handed the ports over" in gate.log(), "the handover")
    time.sleep(0.5)
    assert works(held)

    def uses_the_successor():
        counted = partial(gate.metric, "kubegate_gate_connections_total")
        # Only the old gate has relayed a client, and an old link has no plain relays beside it.
        linked = not counted(path="relay") and counted(path="link")
        return linked and s.row(held.server)["route"] == "relay"

    eventually(uses_the_successor, "a link to the new gate")
    later = s.client_of(held.server)

    s.await_moved("stopping")
    assert not works(held)
    assert works(later)
    assert not s.proxy.metric("kubegate_proxy_state_changes_total", state="stopping")
    assert not s.proxy.metric("kubegate_proxy_clients_total", outcome="unreachable")


def test_the_last_gate_keeps_its_clients_while_it_drains(s):
    only, other = s.stack.control_planes
    other.kill()
    s.boot(*LONG_TIMEOUT, "--move-within", "0")
    s.await_state("ready", only)
    held = s.client()
    only.gate.terminate()
    eventually(lambda: s.proxy.metric("kubegate_proxy_state_changes_total", state="stopping"))
    time.sleep(0.5)
    assert works(held)
    assert works(s.client())


def test_a_retired_control_plane_causes_no_warning_and_is_still_dialled(s):
    gone = s.stack.control_planes[1]
    s.boot()
    s.await_state("ready")
    gone.kill()
    s.stack.publish_endpoints(s.others(gone))
    eventually(lambda: "is unreachable" in str(s.proxy.status()["warnings"]), "a warning")
    assert s.proxy.metric("kubegate_proxy_control_planes") == 2

    s.stack.store.delete("nodes", gone.name)
    for _ in range(2):
        s.await_state("retired", gone)
        assert s.row(gone)["ok"]
        # At boot the balancer may serve before the other control plane does, which is a warning.
        s.await_state("ready", *s.others(gone))
        eventually(lambda: s.proxy.status()["warnings"] == [], "no warning")
        assert s.proxy.metric("kubegate_proxy_control_planes") == 1
        eventually(lambda: '"retired"' in (s.state_dir / "proxy-members.json").read_text())
        s.boot()
    gone.start()
    s.await_state("ready", gone)


def test_a_mix_of_gates_and_bare_servers_follows_a_rollout(s):
    s.boot(*LONG_TIMEOUT)
    s.await_state("ready")
    host, other = s.stack.control_planes
    host.gate.kill()
    with ApiServer(host.address, s.stack.authority, host.serving, s.stack.store, name=host.name):
        assert works(s.client_of(host))
        # A client may get there before the proxy's own handshake has.
        eventually(lambda: s.row(host)["kind"] == "API server", "the bare API server")
        assert s.row(other)["kind"] == "gate"
    host.gate.start()
    eventually(lambda: s.row(host)["kind"] == "gate", "a link")


@pytest.mark.parametrize(
    ("status", "body", "state", "words"),
    [
        (200, b"ok", BackendState.READY, ""),
        (403, b'{"message": "kubegate: a ticket is needed"}', BackendState.REFUSED, "ticket"),
        (403, b'{"message": "forbidden"}', BackendState.UNVERIFIED, "403"),
        (401, b"\xff", BackendState.UNVERIFIED, "401"),
        (429, b"", BackendState.UNVERIFIED, "429"),
        (
            500,
            b"[+]ping ok\n[-]shutdown failed: reason withheld\n",
            BackendState.STOPPING,
            "shutting",
        ),
        (
            500,
            b"[-]etcd failed: x\n[-]shutdown failed: x\n",
            BackendState.UNREADY,
            "etcd, shutdown",
        ),
        (503, b"\xff", BackendState.UNREADY, "503"),
    ],
)
def test_what_an_answer_to_readyz_means(status, body, state, words):
    found, detail = read_readiness(Response(status, "", {}, body))
    assert found is state
    assert words in detail
