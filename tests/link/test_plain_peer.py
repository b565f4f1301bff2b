"""A link does its own framing. An unmodified h2, which checks each window and size, must agree."""

import random
import socket

import gevent
import pytest
from h2 import events
from h2.settings import SettingCodes
from hypothesis import given, settings
from hypothesis import strategies as st

from kubegate.wire.socket_end import SocketEnd
from tests.support import read_to_end
from tests.wire.bench import Bench, PlainPeer


class Exchange:
    """The plain peer's side of several streams: it sends `outgoing` and collects the rest."""

    def __init__(self, peer, outgoing, chance):
        self.peer, self.h2, self.chance = peer, peer.h2, chance
        self.outgoing = {stream_id: memoryview(data) for stream_id, data in outgoing.items()}
        self.incoming = dict.fromkeys(outgoing, b"")
        self.open = set(outgoing)
        self.settled = True

    def run(self):
        while True:
            for stream_id in list(self.outgoing):
                self.send(stream_id)
            if self.open and self.settled and self.chance.random() < 0.1:
                self.settled = False
                window = self.h2.local_settings.initial_window_size + 5000
                self.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: window})
            self.peer.flush()
            if not (self.open or self.outgoing):
                return self.incoming
            for event in self.peer.events():
                self.take(event)

    def send(self, stream_id):
        while data := self.outgoing[stream_id]:
            padding = self.chance.choice([None, None, 0, 200])
            room = min(
                self.h2.local_flow_control_window(stream_id), self.h2.max_outbound_frame_size
            )
            size = min(room - 201, self.chance.choice([1, 1000, 1 << 20]))
            if size <= 0:
                return
            self.h2.send_data(stream_id, bytes(data[:size]), pad_length=padding)
            self.outgoing[stream_id] = data[size:]
        self.h2.end_stream(stream_id)
        del self.outgoing[stream_id]

    def take(self, event):
        assert not isinstance(event, events.StreamReset | events.ConnectionTerminated)
        if isinstance(event, events.DataReceived):
            self.incoming[event.stream_id] += event.data
            if size := event.flow_controlled_length:
                self.h2.increment_flow_control_window(size)
                if event.stream_ended is None and not self.h2.streams[event.stream_id].closed:
                    self.h2.increment_flow_control_window(size, event.stream_id)
        elif isinstance(event, events.StreamEnded):
            self.open.remove(event.stream_id)
        elif isinstance(event, events.SettingsAcknowledged):
            self.settled = True


def as_client(bench, count):
    ours, theirs = bench.pair()
    link, peer = bench.acceptor(SocketEnd(ours)), PlainPeer(theirs, client=True)
    sockets = {}
    for number in range(count):
        stream_id = peer.request(f"t:{number}")
        assert peer.expect(events.ResponseReceived).headers == [(b":status", b"200")]
        sockets[stream_id] = link.targets[f"t:{number}"]
    return peer, sockets


def as_server(bench, count):
    ours, theirs = bench.pair()
    link, peer = bench.link(SocketEnd(ours), opens=True), PlainPeer(theirs, client=False)
    sockets = {}
    for _ in range(count):
        opening = gevent.spawn(link.open, "t:1", 10)
        request = peer.expect(events.RequestReceived)
        assert request.headers == [(b":method", b"CONNECT"), (b":authority", b"t:1")]
        peer.h2.send_headers(request.stream_id, [(":status", "200")])
        peer.flush()
        sockets[request.stream_id] = bench.outside(opening.get())
    return peer, sockets


def send_and_end(sock, data):
    sock.sendall(data)
    sock.shutdown(socket.SHUT_WR)


SIZES = st.sampled_from([0, 1, 16384, 65535, 65536]) | st.integers(0, 600_000)


@settings(max_examples=40)
@given(
    role=st.sampled_from([as_client, as_server]),
    sizes=st.lists(st.tuples(SIZES, SIZES), min_size=1, max_size=4),
    frame_size=st.sampled_from([16384, 100_000, 1 << 20]),
    window=st.sampled_from([2000, 65535, 1 << 20]),
    seed=st.integers(),
)
def test_every_stream_delivers_exactly_its_bytes(role, sizes, frame_size, window, seed):
    chance = random.Random(seed)
    with gevent.Timeout(60), Bench() as bench:
        peer, sockets = role(bench, len(sizes))
        peer.h2.ping(bytes(8))  # h2 would take a late ACK of its first settings for the next ones'.
        peer.flush()
        peer.expect(events.PingAckReceived)
        peer.h2.update_settings(
            {SettingCodes.MAX_FRAME_SIZE: frame_size, SettingCodes.INITIAL_WINDOW_SIZE: window}
        )
        peer.flush()
        peer.expect(events.SettingsAcknowledged)
        up = {key: chance.randbytes(size) for key, (size, _) in zip(sockets, sizes, strict=True)}
        down = {key: chance.randbytes(size) for key, (_, size) in zip(sockets, sizes, strict=True)}
        readers = {key: gevent.spawn(read_to_end, sock) for key, sock in sockets.items()}
        for key, sock in sockets.items():
            gevent.spawn(send_and_end, sock, down[key])
        assert (Exchange(peer, up, chance).run() == down) is True
        assert ({key: reader.get() for key, reader in readers.items()} == up) is True


@pytest.mark.parametrize("size", [0, 100])
def test_headers_fit_a_peers_smaller_table(bench, size):
    ours, theirs = bench.pair()
    bench.acceptor(SocketEnd(ours), on_stream=lambda stream: stream.accept({"a": "b" * 200}))
    peer = PlainPeer(theirs, client=True)
    peer.expect(events.SettingsAcknowledged)
    peer.h2.update_settings({SettingCodes.HEADER_TABLE_SIZE: size})
    peer.flush()
    peer.expect(events.SettingsAcknowledged)
    for _ in range(3):
        peer.request()
        assert dict(peer.expect(events.ResponseReceived).headers)[b"a"] == b"b" * 200
