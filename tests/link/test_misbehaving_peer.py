"""A peer that breaks the protocol or floods it loses its own link, and no other suffers."""

import socket

import gevent
import pytest
from h2 import events

from kubegate.link import flow, keepalive
from kubegate.link.frames import (
    CONTINUATION,
    DATA,
    END_HEADERS,
    HEADERS,
    PADDED,
    PING,
    SETTINGS,
    pack,
    window_update,
)
from kubegate.wire.socket_end import SocketEnd
from tests.link.abuse import CASES, CONNECT, MANY, request, send_until_cut
from tests.wire.bench import PlainPeer, passes, until


def victim(bench):
    ours, theirs = bench.pair()
    end = SocketEnd(ours)
    link = bench.acceptor(end, on_stream=lambda stream: stream.accept(), max_streams=200)
    peer = PlainPeer(theirs, client=True)
    peer.request()
    peer.expect(events.ResponseReceived)
    return link, end, theirs


@pytest.mark.parametrize("case", CASES)
def test_it_ends_that_one_link(bench, case):
    frames, cause = CASES[case]
    client, server = bench.carried(*bench.links())
    link, _, sock = victim(bench)
    sender = gevent.spawn(send_until_cut, sock, frames)
    assert passes(client, server, 1 << 20)
    until(lambda: link.closed)
    sender.kill()
    assert cause in link.cause
    assert (link.stream_count, link.buffered) == (0, 0)
    assert passes(server, client, 10)


def test_answers_to_a_peer_that_never_reads_do_not_pile_up(bench, monkeypatch):
    monkeypatch.setattr(flow, "IDLE_FRAME_BURST", 10**9)  # As if it kept below the rate for days.
    link, end, sock = victim(bench)
    end._sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    sender = gevent.spawn(send_until_cut, sock, pack(PING, 0, 0, bytes(8)) * 1000, 2000)
    until(lambda: link.closed, 60)
    assert "read none" in link.cause
    assert link.wait_closed(30)
    sender.kill()


def test_a_peer_that_talks_and_takes_nothing_loses_the_link(bench, monkeypatch):
    monkeypatch.setattr(keepalive, "UNREAD_SECONDS", 0)
    ours, theirs = bench.pair()
    link = bench.acceptor(
        SocketEnd(ours), keepalive=keepalive.KeepaliveConfig(busy=0.05, timeout=2)
    )
    peer = PlainPeer(theirs, client=True)
    peer.request()
    peer.expect(events.ResponseReceived)
    theirs.sendall(window_update(0, 1 << 30) + window_update(1, 1 << 30))
    gevent.spawn(send_until_cut, link.targets["target:1"], bytes(1 << 20), 100)
    until(lambda: send_until_cut(theirs, pack(DATA, 0, 1, b"x")) or link.closed)
    assert link.cause == "the peer has stopped reading"


def test_data_that_crossed_our_reset_is_no_flood(bench):
    ours, theirs = bench.pair()
    link = bench.acceptor(SocketEnd(ours), on_stream=lambda stream: stream.refuse(403, "no"))
    peer = PlainPeer(theirs, client=True)
    peer.request()
    peer.expect(events.ResponseReceived)
    theirs.sendall(pack(DATA, 0, 1, b"x") * MANY)
    peer.h2.ping(bytes(8))
    peer.flush()
    peer.expect(events.PingAckReceived)
    assert not link.closed


def test_extension_frames_are_ignored(bench):
    ours, theirs = bench.pair()
    link, peer = bench.acceptor(SocketEnd(ours)), PlainPeer(theirs, client=True)
    theirs.sendall(b"".join(pack(kind, 0, 0) for kind in range(CONTINUATION + 1, 256)))
    peer.request()
    peer.expect(events.ResponseReceived)
    assert not link.closed


def test_a_request_may_have_padding_a_priority_and_a_continuation(bench):
    ours, theirs = bench.pair()
    link = bench.acceptor(SocketEnd(ours))
    PlainPeer(theirs, client=True).flush()
    first = b"\x02" + bytes(5) + CONNECT[:3] + bytes(2)
    rest = pack(CONTINUATION, END_HEADERS, 1, CONNECT[3:])
    theirs.sendall(pack(HEADERS, PADDED | 0x20, 1, first) + rest)
    until(lambda: "t:1" in link.targets)


def test_settings_cannot_make_us_keep_more(bench):
    ours, theirs = bench.pair()
    link, peer = bench.acceptor(SocketEnd(ours)), PlainPeer(theirs, client=True)
    settings = [key.to_bytes(2) + b"\xff" * 4 for key in (1, *range(100, 2000))]
    theirs.sendall(pack(SETTINGS, 0, 0, b"".join(settings)))
    peer.request()
    until(lambda: link.targets)
    assert link._h2_state._encoder.header_table_size == 4096


def test_the_peer_is_told_what_it_did(bench):
    ours, theirs = bench.pair()
    bench.acceptor(SocketEnd(ours))
    peer = PlainPeer(theirs, client=True)
    theirs.sendall(pack(PING, 0, 0, b"x"))
    goodbye = peer.expect(events.ConnectionTerminated)
    assert goodbye.additional_data == b"the peer sent a malformed PING"


def test_a_stream_towards_the_side_that_opens_them_ends_the_link(bench):
    ours, theirs = bench.pair()
    link = bench.link(SocketEnd(ours), opens=True)
    theirs.sendall(pack(SETTINGS, 0, 0) + request(2))
    until(lambda: link.closed)
    assert "side that opens them" in link.cause


def test_something_other_than_http2_ends_the_link(bench):
    ours, theirs = bench.pair()
    link = bench.acceptor(SocketEnd(ours))
    theirs.sendall(b"GET / HTTP/1.1\r\n")
    until(lambda: link.closed)
    assert "other than HTTP/2" in link.cause
