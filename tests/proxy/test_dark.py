"""Dark and slow peers, on real TCP. A socket filter makes the kernel drop a socket's packets."""

import ctypes
import socket
import struct

import gevent
import pytest

from kubegate.wire.address import HostPort
from kubegate.wire.sockets import Socket, deadline, dial
from proxy.dark import DarkDetector, TcpInfo
from tests.wire.bench import Bench, until

SO_ATTACH_FILTER, SO_DETACH_FILTER = 26, 27
DROP_ALL = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))  # BPF: return 0
# Several times what the detector needs for a verdict.
LONG_ENOUGH = 0.7


def drop_packets(*sockets):
    for sock in sockets:
        program = struct.pack("HP", 1, ctypes.addressof(DROP_ALL))
        sock.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, program)


class Peer(Bench):
    def __init__(self):
        super().__init__()
        self.listener = self.enter_context(Socket())
        self.listener.bind(("127.0.0.1", 0))
        self.listener.listen()
        address = HostPort(*self.listener.getsockname())
        self.ours = self.enter_context(dial(address, 30))
        self.theirs = self.enter_context(self.listener.accept()[0])
        self.reports, self.has_clients = [], True
        self._detector = DarkDetector(
            self.ours, address, 1, lambda: self.has_clients, self.reports.append
        )

    def probe(self):
        self.enter_context(self._detector.watching())
        self.ours.sendall(b"ping")


@pytest.fixture
def peer():
    with deadline(60), Peer() as peer:
        yield peer


def test_a_process_that_reads_nothing_is_not_dark_and_gets_no_new_connection(peer):
    peer.probe()
    gevent.sleep(LONG_ENOUGH)
    assert not TcpInfo.of(peer.ours).outstanding
    assert peer.reports == []
    peer.listener.setblocking(False)
    with pytest.raises(BlockingIOError):
        peer.listener.accept()


def test_a_host_that_acknowledges_nothing_is_dark_until_it_accepts_a_connection(peer):
    drop_packets(peer.theirs, peer.listener)
    peer.probe()
    assert until(lambda: peer.reports) == [True]
    peer.listener.setsockopt(socket.SOL_SOCKET, SO_DETACH_FILTER, 0)
    until(lambda: peer.reports == [True, False])


def test_a_host_that_goes_dark_after_it_acknowledged_the_probe_is_found_too(peer):
    peer.probe()
    until(lambda: not TcpInfo.of(peer.ours).outstanding)
    drop_packets(peer.theirs, peer.listener)
    assert until(lambda: peer.reports, timeout=20) == [True]  # The usual keepalive takes 30 s.


def test_lost_packets_of_one_connection_do_not_make_a_host_dark(peer):
    drop_packets(peer.theirs)
    peer.probe()
    gevent.sleep(LONG_ENOUGH)
    assert TcpInfo.of(peer.ours).outstanding
    assert peer.reports == []


def test_without_clients_there_is_no_hurry(peer):
    peer.has_clients = False
    drop_packets(peer.theirs, peer.listener)
    peer.probe()
    gevent.sleep(LONG_ENOUGH)
    assert peer.reports == []
    peer.has_clients = True
    assert until(lambda: peer.reports) == [True]
