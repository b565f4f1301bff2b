"""`join` delivers every byte once and in order, whichever two Ends it is given."""

import itertools
import os
import random
import socket
from contextlib import suppress

import gevent
import pytest

from kubegate.wire.ends import End, join
from kubegate.wire.socket_end import SocketEnd
from kubegate.wire.sockets import Socket
from tests.wire.bench import reset, until

SEEDS = range(8)
SPLICED = {"tcp", "unix"}  # Between two of these, bulk data takes a path of its own.
SPLICE_SEEDS = range(40)
SIZES = (0, 1, 700, 16384, 16385, 70_000, 300_000)
SEND_BUFFERS = (4096, 4096, 30_000, 1 << 20)


class Ends:
    """Each method makes an End, and the plain socket of the program at its far side.

    The End begins with `early`, as bytes that were read before it was made.
    """

    def __init__(self, bench, authority, rng):
        self.bench, self.authority, self.rng = bench, authority, rng

    def tcp(self, early):
        ours, theirs = self.bench.pair()
        return SocketEnd(self._narrowed(ours), early), theirs

    def unix(self, early):
        ours, theirs = socket.socketpair()
        end = SocketEnd(ours, early)
        self._narrowed(end._sock)
        return end, self.bench.enter_context(Socket(fileno=theirs.detach()))

    def tls(self, early):
        ours, theirs = self.bench.tls_pair(self.authority)
        self._narrowed(ours.sock)
        return ours.into_end(early), self.bench.outside(theirs.into_end())

    def opened_stream(self, early):
        return self._stream(*self._stream_pair(), early)

    def accepted_stream(self, early):
        return self._stream(*reversed(self._stream_pair()), early)

    def _stream_pair(self):
        near, far = (SocketEnd(self._narrowed(sock)) for sock in self.bench.pair())
        accepted = []

        def accept(stream):
            stream.accept()
            accepted.append(stream)

        self.bench.link(far, opens=False, on_stream=accept)
        return self.bench.link(near, opens=True).open("target:1", 30), accepted[0]

    def _stream(self, ours, theirs, early):
        program, relayed = self.bench.pair()
        self.bench.join(SocketEnd(relayed, early), theirs)
        gevent.sleep(0.001)  # For the early bytes to reach the stream before it is joined.
        return ours, program

    def _narrowed(self, sock):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, self.rng.choice(SEND_BUFFERS))
        return sock


KINDS = [name for name in vars(Ends) if not name.startswith("_")]


class Collector(End):
    """An End's first peer, as while the proxy looks for a server. It keeps up to `limit` bytes."""

    def __init__(self, limit):
        super().__init__()
        self.data, self._limit = b"", limit

    def write(self, data):
        self.data += bytes(data)
        if len(self.data) >= self._limit:
            self.peer.pause()


def send(sock, data, rng, joined):
    while data:
        size = rng.choice(SIZES[1:])
        sock.sendall(data[:size])
        data = data[size:]
        if rng.random() < 0.3:
            gevent.sleep(0.0005)
    until(lambda: joined)  # Whoever joins an End twice passes on an end of input that it has seen.
    sock.shutdown(socket.SHUT_WR)


def receive(sock, rng):
    pieces = []
    while piece := sock.recv(rng.choice(SIZES[2:])):
        pieces.append(piece)
        if rng.random() < 0.2:
            gevent.sleep(0.0005)
    return b"".join(pieces)


@pytest.mark.parametrize(("client_kind", "server_kind"), list(itertools.product(KINDS, repeat=2)))
def test_bytes_arrive_whole_and_in_order(bench, authority, client_kind, server_kind):
    for seed in SEEDS if {client_kind, server_kind} - SPLICED else SPLICE_SEEDS:
        rng = random.Random(f"{client_kind} {server_kind} {seed}")
        outcome = exchange(Ends(bench, authority, rng), client_kind, server_kind, rng, seed % 3 > 0)
        assert outcome == {"up": True, "down": True, "cause": None}, f"seed {seed}"


def exchange(ends, client_kind, server_kind, rng, twice):
    early_up, early_down, up, down, reply = (rng.randbytes(rng.choice(SIZES)) for _ in range(5))
    client, client_program = getattr(ends, client_kind)(early_up)
    server, server_program = getattr(ends, server_kind)(early_down)
    joined = []
    senders = [
        gevent.spawn(send, sock, data, random.Random(rng.random()), joined)
        for sock, data in ((client_program, up), (server_program, down))
    ]
    first_up = first_down = b""
    if twice:
        # What each End read in its first join is written to the other, and may still be queued.
        from_client, from_server = Collector(rng.choice(SIZES)), Collector(rng.choice(SIZES))
        join(client, from_client)
        gevent.sleep(0.002)
        client.pause()
        join(server, from_server, reply=from_client.data)
        gevent.sleep(rng.choice((0, 0.002)))
        first_down = from_server.data
        # Room for newer bytes to overtake, which the End learns of only in the next turn.
        with suppress(BlockingIOError):
            first_up = os.read(server_program.fileno(), 1 << 20)
    joined.append(ends.bench.join(client, server, reply=reply + first_down))
    at_server, at_client = (
        gevent.spawn(receive, sock, random.Random(rng.random()))
        for sock in (server_program, client_program)
    )
    gevent.joinall([*senders, at_server, at_client], raise_error=True)
    until(lambda: joined[0].closed)
    return {
        "up": first_up + at_server.value == early_up + up,
        "down": at_client.value == reply + early_down + down,
        "cause": joined[0].cause,
    }


@pytest.mark.parametrize("kind", ["tcp", "tls"])
def test_a_failed_reply_leaves_no_gap_in_what_the_client_sent(bench, authority, kind):
    if kind == "tls":
        ours, theirs = bench.tls_pair(authority)
        client, sock = ours.into_end(b"early "), theirs.sock
    else:
        ours, theirs = bench.pair()
        client, sock = SocketEnd(ours, b"early "), theirs
    theirs.sendall(b"late")
    reset(sock)
    server = Collector(99)
    assert join(client, server, reply=b"hello").closed
    assert server.data == b"early late"
