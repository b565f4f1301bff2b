"""Real loopback connections and links, all on this process's event loop."""

import os
import socket
import struct
import time
from contextlib import ExitStack

import gevent
import gevent.select
import h2.config
import h2.connection

from kubegate.link.connection import Link
from kubegate.wire.address import HostPort
from kubegate.wire.certificates import TlsBundle, client_context, server_context
from kubegate.wire.ends import join
from kubegate.wire.socket_end import SocketEnd
from kubegate.wire.sockets import Socket, dial, listen_tcp
from kubegate.wire.tls import TlsSocket
from tests.support import read_exactly


def until(condition, timeout=30):
    give_up_at = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < give_up_at, "the condition never held"
        gevent.sleep(0.005)
    return result


def reset(sock):
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()


def passes(source, sink, size):
    data = os.urandom(size)
    sender = gevent.spawn(source.sendall, data)
    intact = read_exactly(sink, size) == data
    sender.get()
    return intact


def _gets_room(sock):
    """Many short waits, since a stall of this process would use up a long one in a single turn."""
    return any(gevent.select.select([], [sock], [], 0.015)[1] for _ in range(20))


def fill(sock):
    """Send until everything on the way is full, and return what was sent."""
    sent, block = bytearray(), os.urandom(1 << 16)
    sock.settimeout(0)
    while len(sent) < 1 << 28 and _gets_room(sock):
        sent += block[: sock.send(block)]
    sock.settimeout(None)
    assert len(sent) < 1 << 28, "nothing pushed back"
    return bytes(sent)


def bundle_of(authority, identity=None):
    pair = (identity.cert.read_bytes(), identity.key.read_bytes()) if identity else ()
    return TlsBundle.parse(authority.cert.read_bytes(), *pair)


class Bench(ExitStack):
    def pair(self):
        with listen_tcp(HostPort("127.0.0.1", 0)) as listening:
            near = dial(HostPort(*listening.getsockname()), 5)
            listening.settimeout(5)
            far = Socket(fileno=listening.accept()[0].detach())
        self.callback(near.close)
        self.callback(far.close)
        return near, far

    def tls_pair(self, authority):
        near, far = self.pair()
        serving = server_context(bundle_of(authority, authority.api_server("cp1")))
        client = TlsSocket(near, client_context(bundle_of(authority)), server_side=False)
        server = TlsSocket(far, serving, server_side=True)
        gevent.joinall([gevent.spawn(side.handshake) for side in (client, server)], 10, True)
        return client, server

    def join(self, one, other, **options):
        relay = join(one, other, **options)
        self.callback(relay.abort, "the test is over")
        return relay

    def outside(self, end):
        """A plain socket whose bytes are carried to and from `end`."""
        ours, theirs = self.pair()
        self.join(SocketEnd(theirs), end)
        return ours

    def link(self, end, **options):
        link = Link(end, **options)
        self.callback(end.abort, "the test is over")
        return link

    def acceptor(self, end, **options):
        """A link that accepts every stream. Its `targets` are their far sockets, by authority."""
        targets = {}

        def accept(stream):
            ours, theirs = self.pair()
            targets[stream.authority] = ours
            stream.accept()
            self.join(stream, SocketEnd(theirs))

        link = self.link(end, opens=False, **{"on_stream": accept, **options})
        link.targets = targets
        return link

    def links(self, ends=None, **options):
        near, far = ends or map(SocketEnd, self.pair())
        return self.link(near, opens=True), self.acceptor(far, **options)

    def carried(self, opener, acceptor, authority="target:1"):
        return self.outside(opener.open(authority, 10)), acceptor.targets[authority]

    def warm_up(self):
        client, theirs = self.pair()
        assert passes(client, self.outside(SocketEnd(theirs)), 1 << 18)


class PlainPeer:
    """h2 as it comes, on a socket."""

    def __init__(self, sock, *, client):
        self.sock = sock
        self.h2 = h2.connection.H2Connection(h2.config.H2Configuration(client_side=client))
        self.h2.initiate_connection()
        self.flush()

    def flush(self):
        self.sock.sendall(self.h2.data_to_send())

    def events(self):
        data = self.sock.recv(1 << 20)
        assert data, "the link closed"
        events = self.h2.receive_data(data)
        self.flush()
        return events

    def expect(self, kind):
        while True:
            for event in self.events():
                if isinstance(event, kind):
                    return event

    def request(self, authority="target:1", *headers):
        stream_id = self.h2.get_next_available_stream_id()
        self.h2.send_headers(
            stream_id, [(":method", "CONNECT"), (":authority", authority), *headers]
        )
        self.flush()
        return stream_id
