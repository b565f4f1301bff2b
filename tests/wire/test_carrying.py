"""What every way of carrying a connection promises: plain, out of TLS, and over a link."""

import os
import socket
import subprocess
import sys

import gevent
import pytest

from kubegate.wire import socket_end
from kubegate.wire.socket_end import SocketEnd
from tests.support import read_exactly, read_to_end
from tests.wire.bench import fill, passes, reset, until


@pytest.fixture(params=["plain", "tls", "link", "link over tls"])
def carried(request, bench, authority):
    """Two sockets, with the product between them."""
    if "tls" in request.param:
        ends = [side.into_end() for side in bench.tls_pair(authority)]
    else:
        ends = [SocketEnd(sock) for sock in bench.pair()]
    if "link" in request.param:
        return bench.carried(*bench.links(ends))
    return [bench.outside(end) for end in ends]


@pytest.mark.parametrize("size", [1, 16384, 65536, 12 << 20])
def test_bytes_arrive_intact_both_ways_at_once(carried, size):
    client, server = carried
    jobs = [gevent.spawn(passes, *way, size) for way in ((client, server), (server, client))]
    assert [job.get() for job in jobs] == [True, True]


def test_a_half_close_leaves_the_reply_open(carried):
    client, server = carried
    client.sendall(b"question")
    client.shutdown(socket.SHUT_WR)
    assert read_to_end(server) == b"question"
    assert passes(server, client, 1 << 20)
    server.close()
    assert read_to_end(client) == b""


def test_a_stalled_reader_gets_everything_and_then_the_end(carried):
    client, server = carried
    sent = fill(server)
    server.close()
    assert (read_to_end(client) == sent) is True


@pytest.mark.parametrize("side", [0, 1])
def test_a_reset_stays_a_reset(carried, side):
    assert passes(*carried, 10)
    reset(carried[side])
    with pytest.raises(ConnectionResetError):
        read_to_end(carried[1 - side])


def test_a_reset_reaches_a_sender_that_is_blocked(carried):
    client, server = carried
    fill(server)
    reset(client)
    with pytest.raises(ConnectionError):
        server.sendall(bytes(64 << 20))


def test_a_reset_is_noticed_while_its_socket_is_paused(bench, monkeypatch):
    monkeypatch.setattr(socket_end, "WATCH_SECONDS", 0.05)
    (client, near), (far, _) = bench.pair(), bench.pair()
    relay = bench.join(SocketEnd(near), SocketEnd(far))
    fill(client)
    reset(client)
    until(lambda: relay.closed)
    assert relay.cause == "connection reset by peer"


def test_an_answer_survives_the_upload_that_it_refuses(bench):
    (client, near), (far, server) = bench.pair(), bench.pair()
    server.sendall(b"413 too large")
    reset(server)
    bench.join(SocketEnd(near, b"the upload"), SocketEnd(far))
    assert client.recv(99) == b"413 too large"


def test_the_death_of_the_process_is_a_reset_too(bench):
    client, near = bench.pair()
    program = (
        "import os, socket; from kubegate.wire.socket_end import SocketEnd;"
        "end = SocketEnd(socket.socket(fileno=0)); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", program], stdin=near.fileno(), check=True, timeout=60)
    near.close()
    with pytest.raises(ConnectionResetError):
        client.recv(1)


def test_a_peer_that_never_closes_its_half_is_let_go(carried, monkeypatch):
    monkeypatch.setattr(socket_end, "HALF_CLOSED_SECONDS", 0.1)
    monkeypatch.setattr(socket_end, "WATCH_SECONDS", 0.05)
    client, server = carried
    client.sendall(b"last words")
    client.shutdown(socket.SHUT_WR)
    with pytest.raises(ConnectionResetError):
        read_to_end(client)
    assert read_exactly(server, 10) == b"last words"


def test_early_bytes_and_the_reply_come_first_and_the_relay_counts(bench):
    (client, near), (far, server), ended = bench.pair(), bench.pair(), []
    server.sendall(b"answer")
    bench.join(SocketEnd(near, b"early "), SocketEnd(far), on_close=ended.append, reply=b"ok ")
    client.sendall(b"late")
    for sock in (client, server):
        sock.shutdown(socket.SHUT_WR)
    assert (read_to_end(server), read_to_end(client)) == (b"early late", b"ok answer")
    (relay,) = until(lambda: ended)
    assert (relay.bytes_up, relay.bytes_down, relay.cause) == (10, 6, None)


def test_joining_a_dead_end_resets_the_live_one(bench):
    (client, near), ended = bench.pair(), []
    dead = SocketEnd(bench.pair()[0])
    dead.abort("gone")
    assert bench.join(SocketEnd(near), dead, on_close=ended.append).closed
    assert len(ended) == 1
    with pytest.raises(ConnectionResetError):
        client.recv(1)


def test_bytes_left_in_the_shared_pipe_never_reach_another_connection(bench):
    def relayed():
        client, near = bench.pair()
        return client, bench.outside(SocketEnd(near))

    for _ in range(5):
        client, server = relayed()
        client.sendall(os.urandom(1 << 17))
        read_exactly(server, 1 << 17)
        client.send(os.urandom(1 << 19))
        reset(server)
        assert passes(*relayed(), 1 << 20)


def test_slow_receivers_together_hold_a_bounded_amount(bench, monkeypatch):
    monkeypatch.setattr(socket_end, "BULK_BACKLOG_LIMIT", 0)
    senders = []
    for _ in range(8):
        client, near = bench.pair()
        bench.outside(SocketEnd(near))
        senders.append(gevent.spawn(fill, client))
    gevent.joinall(senders, raise_error=True)
    assert 0 < SocketEnd.backlogged <= 8 * socket_end.SMALL_READ
