"""A gate's session in this process, where the test can see whether a redial was brought forward."""

from unittest.mock import Mock

import gevent
from gevent.event import AsyncResult

from kubegate.link.control import ControlStream
from kubegate.link.messages import Draining, Hello, Readiness, Role
from kubegate.wire.address import HostPort
from proxy.backend import Backend
from proxy.gate import GateSession
from proxy.settings import Settings
from tests.wire.bench import Bench, until


def test_a_draining_gate_that_closes_idle_links_does_not_bring_its_fleet_back_at_once(authority):
    settings = Mock(Settings, probe_interval=60, silence_timeout=30, probation=0)
    backend = Backend(HostPort("127.0.0.1", 1), settings, lambda _: None)
    greeted = AsyncResult()

    def greet(stream):
        control = ControlStream.accept(stream)
        control.receive_hello(30)
        control.send(Hello("cp1", Role.GATE, links=5000))
        control.send(Readiness(True))
        greeted.set(control)

    with gevent.Timeout(60), Bench() as bench:
        near, far = bench.tls_pair(authority)
        gate = bench.link(far.into_end(), opens=False, on_stream=greet)
        session = GateSession(backend, near, lambda _: None)
        running = gevent.spawn(session.run, Hello("worker1", Role.PROXY), lambda: True)
        until(lambda: backend.health.vouched_at > 0)
        greeted.get().send(Draining())
        running.get()
        gate.close("the gate is stopping")
        until(lambda: backend.path is None)
    assert session.fleet == 5000
    assert not backend.pause(0.01), "the pause that spreads the fleet was cut short"
