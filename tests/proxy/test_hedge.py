"""The hedged connect, on real sockets in this process."""

import socket
from unittest.mock import Mock

import pytest

from kubegate.link.messages import RELAY_PREAMBLE
from kubegate.wire.address import HostPort
from kubegate.wire.socket_end import SocketEnd
from kubegate.wire.sockets import Socket, deadline
from proxy.backend import Backend
from proxy.health import BackendState
from proxy.hedge import MAX_REPEATED_BYTES, HedgedConnect
from proxy.plain_relay import PlainRelays
from proxy.settings import ProxySettings
from tests.support import read_exactly
from tests.wire.bench import Bench, reset, until

HELLO = b"a ClientHello"


class Scene(Bench):
    """A client and two listening servers, of which the first is preferred. It owns the connect."""

    def __init__(self):
        super().__init__()
        self.passed, self.ended, self.placed = [], [], []
        self.listeners = [self.enter_context(Socket()) for _ in range(2)]
        self.backends = [self._backend(sock, load) for load, sock in enumerate(self.listeners)]

    def _backend(self, sock, load):
        sock.bind(("127.0.0.1", 0))
        sock.listen()
        settings = Mock(ProxySettings, probation=0, proxy_url=None)
        backend = Backend(HostPort(*sock.getsockname()), settings, lambda _: None)
        backend.report(BackendState.READY)
        backend.set_path(backend.tcp_path)
        backend.clients = load
        return backend

    def connect(self, first=HELLO):
        client, ours = self.pair()
        HedgedConnect(self).begin(SocketEnd(ours))
        client.sendall(first)
        return client

    def accept(self, number, expected=HELLO):
        server = self.enter_context(self.listeners[number].accept()[0])
        assert read_exactly(server, len(expected)) == expected
        return server

    def offer_relays(self, number, at=None):
        """Its listener stands for the gate's link too, whose streams have no preamble."""
        relays = self.backends[number].path.relays = PlainRelays(
            at or self.backends[number].address
        )
        relays.offered = True
        return relays

    def place(self, client, server, path, answer):
        self.placed.append(self.backends.index(path.backend))
        self.join(client, server, reply=answer)

    def passed_over(self, backend, cause):
        self.passed.append((self.backends.index(backend), "failed" if cause else "slow"))

    def connect_ended(self, failure, cause=""):
        self.ended.append(failure)


@pytest.fixture
def s():
    with deadline(60), Scene() as scene:
        yield scene
        assert len(scene.ended) == 1
        assert [backend.pending for backend in scene.backends] == [0, 0]


def assert_reset(sock):
    with pytest.raises(ConnectionResetError):
        sock.recv(1)


@pytest.mark.parametrize(("winner", "passed"), [(0, []), (1, [(0, "slow")])])
def test_a_slow_start_is_repeated_and_the_first_answer_wins(s, winner, passed):
    client = s.connect()
    servers = [s.accept(0), s.accept(1)]
    servers[winner].sendall(b"answer")
    assert client.recv(9) == b"answer"
    client.sendall(b"more")
    assert servers[winner].recv(9) == b"more"
    assert_reset(servers[1 - winner])
    assert (s.placed, s.passed, s.ended) == ([winner], passed, [None])


@pytest.mark.parametrize("end", [reset, Socket.close])
def test_a_server_that_hangs_up_without_an_answer_costs_the_client_nothing(s, end):
    client = s.connect()
    end(s.accept(0))
    until(lambda: s.passed)
    s.accept(1).sendall(b"answer")
    assert client.recv(9) == b"answer"
    assert s.passed == [(0, "failed")]


def test_a_client_is_reset_when_every_backend_refuses(s):
    for listener in s.listeners:
        listener.close()
    assert_reset(s.connect(b""))
    assert s.ended == ["unreachable"]


@pytest.mark.parametrize(("first", "failure"), [(HELLO, "timeout"), (b"", "silent")])
def test_a_connect_has_a_deadline(s, monkeypatch, first, failure):
    client = s.connect(first)
    s.accept(0, first)  # A deadline that passed before the bytes were read would find it silent.
    monkeypatch.setattr("proxy.hedge.CONNECT_TIMEOUT", 0.1)
    assert_reset(client)
    assert s.ended == [failure]


def test_a_client_that_leaves_takes_its_attempts_along(s):
    client = s.connect()
    server = s.accept(0)
    reset(client)
    assert_reset(server)
    assert s.ended == ["abandoned"]


def test_too_much_to_repeat_stays_with_the_first_server(s):
    data = bytes(range(256)) * (MAX_REPEATED_BYTES // 256 + 1)
    s.connect(data)
    s.accept(0, data)
    assert s.placed == [0]


def test_a_half_close_reaches_the_server_which_can_still_answer(s):
    client = s.connect()
    client.shutdown(socket.SHUT_WR)
    server = s.accept(0)
    assert server.recv(1) == b""
    server.sendall(b"answer")
    assert client.recv(9) == b"answer"


def test_a_defect_in_a_timer_ends_one_client_and_not_the_loop(s):
    s.backends[0].probe_now = Mock(side_effect=RuntimeError)
    assert_reset(s.connect())
    assert s.ended == ["unreachable"]


@pytest.mark.parametrize("early", [True, False])
def test_a_plain_relay_begins_with_its_preamble_and_only_once(s, early):
    relays = s.offer_relays(0)
    client = s.connect(HELLO if early else b"")
    server = s.accept(0, RELAY_PREAMBLE + HELLO if early else b"")
    client.sendall(b"more")
    expected = b"more" if early else RELAY_PREAMBLE + b"more"
    assert read_exactly(server, len(expected)) == expected
    server.sendall(b"answer")
    assert client.recv(9) == b"answer"
    assert relays.usable
    assert relays.in_use


def test_a_gate_that_refuses_a_plain_relay_is_tried_on_its_link_after_the_others(s, monkeypatch):
    monkeypatch.setattr("proxy.hedge.HEDGE_DELAY", 600)  # Only a failure begins the next attempt.
    relays, client = s.offer_relays(0), s.connect()
    s.accept(0, RELAY_PREAMBLE + HELLO).close()
    s.accept(1).close()
    s.accept(0).sendall(b"answer")
    assert client.recv(9) == b"answer"
    assert s.passed == [(0, "failed"), (1, "failed")]
    assert not relays.usable


def test_a_plain_relay_whose_packets_are_dropped_gives_way_to_the_link(s):
    full = s.enter_context(Socket())
    full.bind(("127.0.0.1", 0))
    full.listen(0)
    s.enter_context(Socket()).connect(full.getsockname())  # Linux now drops every further SYN.
    relays = s.offer_relays(0, at=HostPort(*full.getsockname()))
    s.listeners[1].close()
    client = s.connect()
    s.accept(0).sendall(b"answer")
    assert client.recv(9) == b"answer"
    assert not relays.usable


def test_a_slow_api_server_is_not_held_against_the_plain_relay(s):
    relays, client = s.offer_relays(0), s.connect()
    s.accept(0, RELAY_PREAMBLE + HELLO)
    s.accept(1).sendall(b"answer")
    assert client.recv(9) == b"answer"
    assert relays.usable
