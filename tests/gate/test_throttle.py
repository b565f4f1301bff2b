"""An outsider that wastes TLS handshakes gets few more, and nobody else suffers for it."""

from functools import partial

from demo.client import dial
from gateway.gate.limits import MAX_THROTTLED_SOURCES, WASTED_BURST, WASTED_PER_SECOND, Throttle
from tests.gate.rig import rig, status
from tests.gate.wire import client_hello, proxy_v2
from tests.support import eventually

NOW = 1000.0
FLOODER = "198.51.100.66"
HELLO = client_hello("KUBERNETES")


def allowed(throttle, source, now, times=2 * WASTED_BURST):
    return sum(throttle.charge(source, now) for _ in range(times))


def test_each_source_has_a_burst_and_then_a_rate():
    throttle = Throttle()
    assert allowed(throttle, "a", NOW) == allowed(throttle, "b", NOW) == WASTED_BURST
    assert allowed(throttle, "a", NOW + 2) == 2 * WASTED_PER_SECOND


def test_admissions_do_not_count():
    throttle = Throttle()
    for _ in range(2 * WASTED_BURST):
        assert throttle.charge("office", NOW)
        throttle.refund("office", NOW)
    assert allowed(throttle, "office", NOW) == WASTED_BURST


def test_only_the_longest_unseen_source_is_forgotten():
    throttle = Throttle()
    for source in ("gone", "persistent"):
        allowed(throttle, source, NOW)
    for newcomer in range(MAX_THROTTLED_SOURCES):
        throttle.charge(newcomer, NOW)
        assert not throttle.charge("persistent", NOW)
    assert throttle.charge("gone", NOW)


def waste_handshakes(connect, count):
    """Whether the gate answered each ClientHello."""
    for _ in range(count):
        with connect() as sock:
            sock.sendall(HELLO)
            yield bool(sock.recv(1))


def test_a_real_gate_throttles_the_flooder_alone():
    with rig() as r:
        assert not all(
            waste_handshakes(partial(r.from_balancer, proxy_v2(FLOODER)), 20 * WASTED_BURST)
        )
        eventually(lambda: r.count(reason="throttled") == 1, "the count")
        assert status(r.holder(r.ticket())) == 200
        assert status(r.client(r.worker.ip)) == 200


def test_everyone_behind_a_balancer_that_names_no_source_is_spared():
    with rig("--proxy-protocol=off", "--cluster-bypasses-balancer") as r:
        assert all(waste_handshakes(r.from_balancer, WASTED_BURST + 200))


def test_the_probe_port_throttles_all_but_the_balancer():
    with rig() as r:
        assert not all(waste_handshakes(partial(dial, r.host.probe), 20 * WASTED_BURST))
        r.await_probe(200)
        balancer = partial(dial, r.host.probe, source=r.stack.plan.balancer.host)
        assert all(waste_handshakes(balancer, WASTED_BURST + 200))
