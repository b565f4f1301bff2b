"""Faults, before bare API servers and before gates. The proxy is a real process."""

import time
from collections import Counter

import pytest

from tests.proxy.scene import ENDPOINTS_WATCH, LONG_TIMEOUT, scene, setting, works
from tests.support import eventually, frozen, stopped


@pytest.fixture(scope="module", params=[(), ("gate",)], ids=["bare", "gates"])
def stage(request):
    with scene(*request.param) as stage:
        yield stage


@pytest.fixture
def s(stage):
    yield stage
    log = stage.proxy.log()
    stage.reset()
    assert "unexpected error" not in log


def boot(s, *flags):
    s.boot(*flags)
    s.await_state("ready")


def test_clients_spread_out_and_do_not_notice_the_balancer_fail(s):
    boot(s, *LONG_TIMEOUT)
    assert {s.row(host)["kind"] for host in s.stack.control_planes} == {
        "gate" if s.gated else "API server"
    }
    clients = [s.client() for _ in range(9)]
    counts = Counter(client.server for client in clients)
    overtaken = s.proxy.metric("kubegate_proxy_retries_total")
    assert all(abs(counts[host] - 3) <= overtaken for host in s.stack.control_planes)

    s.await_state("standby", s.stack.balancer)
    for fault in (frozen, stopped):
        with fault(s.stack.balancer):
            assert all(map(works, [*clients, s.client()]))


def test_a_frozen_control_plane_loses_its_clients_and_new_ones_do_not_notice(s):
    boot(s)
    held = s.client()
    with frozen(held.server):
        # Some of these are offered to the frozen one first.
        assert all(s.client().server is not held.server for _ in range(5))
        assert not works(held)
    s.await_state("ready", held.server)
    assert works(s.client_of(held.server))


def test_a_short_pause_sends_new_clients_elsewhere_and_closes_none(s):
    boot(s, "--silence-timeout", "300ms")
    held = s.client()
    with frozen(held.server):
        s.await_state("silent", held.server)
        assert s.client().server is not held.server
    s.await_state("ready", held.server)
    assert works(held)


def test_an_api_server_that_freezes_alone_loses_its_clients(s):
    boot(s)
    held = s.client()
    with frozen(held.server.api):
        s.await_state("silent", held.server)
        assert not works(held)
        assert works(s.client())


def test_a_hanging_readyz_is_told_from_silence_and_costs_the_server_its_clients(s):
    boot(s)
    held = s.client()
    with setting(held.server.api, "readyz_delay", 4):
        s.await_state("slow", held.server)
        eventually(lambda: not works(held), "the proxy to close the client")


def test_an_answer_that_says_nothing_leaves_a_server_unready(s):
    boot(s, *LONG_TIMEOUT)
    host = s.stack.control_planes[0]
    with setting(host.api, "ready", False):
        s.await_state("unready", host)
        with setting(host.api, "readyz_throttles", 1000):
            eventually(lambda: host.api.readyz_throttles < 997)
            assert s.row(host)["state"] == "unready"


def test_a_dead_api_server_fails_no_new_client(s):
    boot(s, "--probe-interval", "1m")
    with stopped(s.stack.control_planes[0].api):
        assert all(works(s.client()) for _ in range(6))


def test_an_unready_server_loses_its_clients_and_then_waits_out_a_probation(s):
    boot(s, *LONG_TIMEOUT)
    held = s.client()
    bystander = s.client_of(s.others(held.server)[0])
    with setting(held.server.api, "ready", False):
        s.await_moved("unready")
        # The search for a bystander may have left others there, and each has its own time to go.
        eventually(lambda: not works(held), "the proxy to close the client")
        assert all(s.client().server is not held.server for _ in range(4))
    s.await_state("ready", held.server)
    assert s.proxy.metric("kubegate_proxy_state_changes_total", state="recovering")
    assert works(bystander)


def test_a_flapping_server_costs_its_clients_one_move(s):
    boot(s, *LONG_TIMEOUT, "--probation", "1m")
    first = s.client()
    flapping, clients = first.server, []
    for _ in range(2):
        with setting(flapping.api, "ready", False):
            s.await_state("unready", flapping)
            s.await_moved("unready")
        s.await_state("recovering", flapping)
        clients += [s.client_of_first_choice() for _ in range(4)]
    assert flapping not in {client.server for client in clients}
    assert all(map(works, clients))
    assert s.proxy.metric("kubegate_proxy_moved_clients_total") == 1


def test_a_server_that_announces_its_shutdown_loses_its_clients_one_by_one(s):
    boot(s, *LONG_TIMEOUT, "--move-within", "15s")
    victim = s.stack.control_planes[0]
    clients = [client for client in (s.client() for _ in range(45)) if client.server is victim]
    with setting(victim.api, "stopping", True):
        s.await_moved("stopping")
        assert 0 < sum(map(works, clients)) < len(clients)
        assert s.client().server is not victim


def test_when_all_are_unready_none_is_closed_and_new_clients_are_served(s):
    first, second, third = s.stack.control_planes
    boot(s, *LONG_TIMEOUT)
    held = s.client_of(third)
    with setting(first.api, "ready", False), setting(second.api, "ready", False):
        s.await_state("unready", first, second)
        with setting(third.api, "ready", False):
            s.await_state("unready")
            eventually(lambda: s.proxy.get("/readyz").status != 200, "an unready proxy")
            time.sleep(1)
            assert works(held)
            assert works(s.client())


def test_when_all_are_silent_none_is_closed(s):
    boot(s, "--silence-timeout", "300ms")
    # The client's server is the last to go and the first to return.
    last, *others = s.stack.control_planes
    with frozen(*others, s.stack.balancer):
        s.await_state("silent", *others)
        held = s.client()
        with frozen(last):
            s.await_state("silent", last)
            time.sleep(0.5)
        assert works(held)


def test_a_quiet_watch_outlives_a_stall_of_the_proxy_itself(s):
    boot(s, "--silence-timeout", "2s")
    watch = s.stack.client(s.address).open("GET", ENDPOINTS_WATCH)
    with watch:
        assert b"ADDED" in watch.readline()
        with frozen(s.proxy):
            time.sleep(2.2)
        s.await_state("ready")
        s.stack.publish_endpoints(s.stack.control_planes[:2])
        assert b"MODIFIED" in watch.readline()


def test_a_first_boot_serves_its_first_client_and_the_next_needs_only_the_saved_list(s):
    s.boot()
    assert works(s.client())
    s.await_state("ready")
    s.await_saved()
    dark, *rest = s.stack.control_planes
    with frozen(s.stack.balancer, dark):
        s.boot()
        assert s.client().server in rest
