"""A GateSession on a real link in this process, with the test in the gate's role."""

import time
from unittest.mock import Mock

import gevent
import pytest
from gevent.event import AsyncResult

from kubegate.link.control import ControlStream
from kubegate.link.messages import Draining, Hello, Overdue, Readiness, Role
from kubegate.wire.address import HostPort
from kubegate.wire.sockets import deadline
from proxy.backend import Backend
from proxy.gate import TRANSITIONS, GateSession, SessionState
from proxy.health import BackendState
from proxy.settings import ProxySettings
from tests.wire.bench import Bench, until

ADDRESS = HostPort("127.0.0.1", 1)
READY = Readiness(True)


class Linked:
    """A session and its gate, which sends `greeting` after its hello."""

    def __init__(self, bench, authority, backend, *greeting, previous=None, address=ADDRESS):
        self._control, self._backend, self.failure = AsyncResult(), backend, None
        self._greeting = [Hello("cp1", Role.GATE, address, links=5000), *greeting]
        near, far = bench.tls_pair(authority)
        self.gate = bench.link(far.into_end(), opens=False, on_stream=self._on_stream)
        self.session = GateSession(backend, near, lambda _: None)
        self.running = gevent.spawn(self._run, previous and previous.session)
        bench.callback(self.running.kill)
        until(lambda: self.session.state is not SessionState.GREETING)
        self.path = backend.path

    def _run(self, previous):
        try:
            self.session.run(Hello("worker1", Role.PROXY), lambda: True, previous)
        except OSError as error:
            self.failure = error

    def _on_stream(self, stream):
        if self._control.ready():
            stream.accept()
            return
        control = ControlStream.accept(stream)
        control.receive_hello(30)
        for message in self._greeting:
            control.send(message)
        self._control.set(control)

    def send(self, message):
        self._control.get().send(message)

    def await_state(self, state):
        until(lambda: self.session.state is state)


@pytest.fixture
def backend():
    settings = Mock(ProxySettings, probe_interval=60, silence_timeout=30, probation=0)
    return Backend(ADDRESS, settings, lambda _: None)


@pytest.fixture
def link(authority, backend):
    with deadline(60), Bench() as bench:
        yield lambda *greeting, **options: Linked(bench, authority, backend, *greeting, **options)


def test_every_state_can_be_reached_and_none_leads_back_to_active():
    assert set(TRANSITIONS.values()) == set(SessionState) - {SessionState.GREETING}
    into_active = [old for (old, _), new in TRANSITIONS.items() if new is SessionState.ACTIVE]
    assert into_active == [SessionState.GREETING]


def test_an_active_session_speaks_for_its_backend(link, backend):
    linked = link(READY)
    assert (linked.session.state, backend.health.state) == (SessionState.ACTIVE, "ready")
    linked.send(Readiness(False, "etcd"))
    until(lambda: backend.health.state is BackendState.UNREADY)
    assert backend.health.detail == "etcd"


def test_the_greeting_counts_as_the_first_probe(link, backend):
    began = time.monotonic()
    link(READY)
    assert backend.health.probed_at >= began


@pytest.mark.parametrize(("pushes", "pauses"), [(False, [60]), (True, [60, 100])])
def test_a_gate_without_clients_is_probed_only_at_the_end_of_its_probation(
    backend, monkeypatch, pushes, pauses
):
    slept = []
    monkeypatch.setattr(backend, "sleep", slept.append)
    backend.health.first_probation = 100
    for state in (BackendState.READY, BackendState.UNREACHABLE, BackendState.READY):
        backend.report(state)
    backend.await_next_probe(10, pushes_readiness=pushes)
    assert slept == pytest.approx(pauses, abs=30)


def test_an_overdue_answer_counts_only_after_our_own_timeout(link, backend):
    linked = link(READY)
    linked.send(Readiness(True, overdue=Overdue.SLOW))
    linked.path.link.ping(30)
    gevent.idle()
    assert backend.health.state is BackendState.READY
    backend.settings.silence_timeout = 1
    backend.probe_now()
    until(lambda: backend.health.state is BackendState.SLOW)


def test_a_lost_link_is_a_failure(link, backend):
    linked = link(READY)
    linked.gate.close("gone")
    linked.running.join()
    assert (linked.session.state, backend.path) == (SessionState.CLOSED, None)
    assert "gone" in str(linked.failure)


def test_a_gate_that_greets_and_says_no_more_is_a_failure(link, backend, monkeypatch):
    monkeypatch.setattr("proxy.gate.HELLO_TIMEOUT", 1)
    linked = link()
    assert isinstance(linked.failure, TimeoutError)
    assert (linked.session.state, backend.path) == (SessionState.CLOSED, None)
    until(lambda: linked.gate.closed)


def test_a_replaced_gate_keeps_its_clients_until_its_last_notice(link, backend):
    old = link(READY)
    stream = old.path.link.open("kubernetes:443", 30)
    old.send(Draining(replaced=True))
    old.await_state(SessionState.SUPERSEDED)
    assert (old.path.health.state, backend.health.state) == ("ready", "ready")

    assert link(READY, previous=old).path is not old.path
    old.send(Draining(replaced=False))
    old.await_state(SessionState.DRAINING)
    assert (old.path.health.state, backend.health.state) == ("stopping", "ready")
    assert not stream.closed


def test_a_stopping_gate_is_stopping_whatever_its_api_server_says(link, backend):
    linked = link(READY)
    linked.send(Draining(replaced=False))
    linked.send(READY)
    linked.running.join()
    assert (linked.path.health.state, backend.health.state) == ("stopping", "stopping")
    assert linked.failure is None


@pytest.mark.parametrize(
    ("greeting", "address", "state", "health"),
    [
        ([READY], ADDRESS, SessionState.SUPERSEDED, "ready"),
        ([Draining(), READY], ADDRESS, SessionState.DRAINING, "stopping"),
        ([READY], HostPort("127.0.0.2", 1), SessionState.DRAINING, "stopping"),
        (None, None, SessionState.DRAINING, "stopping"),
    ],
    ids=["a successor", "the same gate", "another control plane", "nothing"],
)
def test_the_next_link_shows_why_a_released_gate_drains(link, greeting, address, state, health):
    old = link(READY)
    old.send(Draining())
    old.running.join()
    assert (old.session.state, old.path.health.state) == (SessionState.UNDECIDED, "ready")
    if greeting is None:
        old.session.no_successor()
    else:
        link(*greeting, previous=old, address=address)
    old.await_state(state)
    assert old.path.health.state == health


@pytest.mark.parametrize("replaced", [True, False, None])
def test_a_draining_gate_does_not_bring_its_fleet_back_at_once(link, backend, replaced):
    linked = link(READY)
    linked.send(Draining(replaced))
    linked.running.join()
    linked.gate.close("the gate is stopping")
    until(lambda: backend.path is None)
    assert linked.session.fleet_size == 5000
    assert not backend.sleep(0.01), "the pause that spreads the fleet was cut short"
