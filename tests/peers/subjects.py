"""A real gate, tunnel, agent and proxy, each as a peer with a valid certificate meets it.

`link` gives a peer on plain h2 that has been honest so far. `carry` opens stream 3 on it, and gives
the socket at that stream's far end. `bystander` holds a stream on another link of the same daemon,
and gives a function that checks it.
"""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import Queue

from h2 import events

from demo.client import TIMEOUT, dial
from demo.serving import echo
from demo.stack import OUTSIDER
from kubegate.link.connection import ALPN, CONTROL_AUTHORITY
from kubegate.link.dials import ROUTE_HEADER, DialRoute
from kubegate.link.messages import Hello, Readiness, Role, encode
from tests.gate.wire import proxy_v2
from tests.proxy.scene import works
from tests.support import assert_echoes, echo_server, eventually, server
from tests.wire.bench import PlainPeer

CONTROL, CARRIED = 1, 3
NODE = "rogue"


class RawPeer(PlainPeer):
    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.sock.close()

    def send(self, stream_id, data):
        self.h2.send_data(stream_id, data)
        self.flush()

    def open(self, authority, *headers):
        stream_id = self.request(authority, *headers)
        assert dict(self.expect(events.ResponseReceived).headers)[b":status"] == b"200"
        return stream_id

    def answer(self, status="200", *headers):
        stream_id = self.expect(events.RequestReceived).stream_id
        self.h2.send_headers(stream_id, [(":status", status), *headers])
        self.flush()

    def say(self, message):
        self.send(CONTROL, encode(message) + b"\n")

    def hear(self, stream_id):
        while True:
            for event in self.events():  # One read may hold the data of several streams.
                if isinstance(event, events.DataReceived) and event.stream_id == stream_id:
                    return event.data


class Subject:
    part = ""

    def __init__(self, stack):
        self.stack, self.cp = stack, stack.control_planes[0]
        self.daemon = self.cp.daemons[self.part]
        self._as_node = stack.authority.client_context(stack.authority.node(NODE), [ALPN])

    def await_links(self, count):
        metric = f"kubegate_{self.part}_links"
        eventually(lambda: self.daemon.metric(metric) == count, f"{count} {metric}")

    @contextmanager
    def bystander(self):
        with echo_server(self.cp.pod_ip(1)) as pod, self.cp.dial(pod.address) as connection:
            yield lambda: assert_echoes(connection)


class TunnelSubject(Subject):
    part = "tunnel"

    def handshake(self):
        return self._as_node.wrap_socket(dial(self.cp.tunnel_address), server_hostname="kubernetes")

    def link(self):
        peer = RawPeer(self.handshake(), client=False)
        peer.answer()
        peer.say(Hello(self.cp.name, Role.AGENT))  # Not its own name.
        return peer

    def carry(self, peer):
        with ThreadPoolExecutor() as pool:
            dialling = pool.submit(self.cp.dial, f"{NODE}:10250")
            peer.answer()
            return dialling.result()


def accept_as_control_plane(stack, listener, *, client):
    context = stack.authority.server_context(stack.control_planes[0].serving)
    context.set_alpn_protocols([ALPN])

    def accept():
        sock, _ = listener.accept()
        sock.settimeout(TIMEOUT)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return RawPeer(context.wrap_socket(sock, server_side=True), client=client)

    return eventually(accept, "a dial that the node has not given up")


class ProxySubject:
    """It dials `listener`, which it takes for a gate, again and again. It is sent no client."""

    def __init__(self, scene, listener):
        self._scene, self._listener, self.daemon = scene, listener, scene.proxy
        scene.boot("--silence-timeout=10m", "--server", "{}:{}".format(*listener.getsockname()))
        scene.await_state("ready")

    def await_links(self, count):
        def linked():
            rows = self._scene.rows().values()
            return sum(row["state"] in ("ready", "unready") for row in rows)

        eventually(lambda: linked() == count, f"{count} links")

    def link(self):
        peer = accept_as_control_plane(self._scene.stack, self._listener, client=False)
        peer.answer()
        peer.say(Hello(NODE, Role.GATE))
        peer.say(Readiness(ready=False))
        return peer

    @contextmanager
    def bystander(self):
        def check():
            assert works(client)

        client = self._scene.client()
        yield check


class AgentSubject(Subject):
    """It dials `listener`, which it takes for a tunnel, again and again."""

    part = "agent"

    def __init__(self, stack, listener):
        super().__init__(stack)
        self._listener = listener

    def link(self):
        peer = accept_as_control_plane(self.stack, self._listener, client=True)
        peer.open(CONTROL_AUTHORITY)
        peer.say(Hello(NODE, Role.TUNNEL))
        return peer

    def carry(self, peer):
        with socket.create_server((self.cp.pod_ip(2), 0)) as pod:
            peer.open("{}:{}".format(*pod.getsockname()), (ROUTE_HEADER, DialRoute.POD))
            return pod.accept()[0]


class GateSubject(Subject):
    """It carries streams to its API server only, so `upstream` takes that one's place."""

    part = "gate"

    def __init__(self, stack):
        super().__init__(stack)
        self._far_ends = Queue()
        self.upstream = server(self._serve, *self.cp.api.address)

    def _serve(self, connection):
        match connection.recv(1):  # Anything else is a daemon that looks for the API server.
            case b"=":
                echo(connection)
            case b"?":
                self._far_ends.put(connection.dup())

    def link(self):
        sock = dial(self.cp.address, source=self.stack.plan.balancer.host)
        sock.sendall(proxy_v2(OUTSIDER))
        peer = RawPeer(self._as_node.wrap_socket(sock, server_hostname="kubernetes"), client=True)
        peer.open(CONTROL_AUTHORITY)
        peer.say(Hello(NODE, Role.PROXY))
        peer.hear(CONTROL)
        return peer

    def carry(self, peer):
        peer.send(peer.open("kubernetes:443"), b"?")
        return self._far_ends.get(timeout=TIMEOUT)

    @contextmanager
    def bystander(self):
        def check():
            honest.send(CARRIED, b"!")
            assert honest.hear(CARRIED) == b"!"

        with self.link() as honest:
            honest.send(honest.open("kubernetes:443"), b"=")
            yield check
