"""Peers with a valid node certificate that break the rules lose their link, and only theirs."""

import json
from contextlib import ExitStack, suppress
from functools import cache

import pytest
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from hyperframe.frame import DataFrame, PingFrame, SettingsFrame

from demo import objects
from demo.client import dial
from demo.serving import in_thread
from demo.stack import Stack
from gateway.tunnel.fleet import MAX_LINKS_PER_NODE
from gateway.tunnel.reception import MAX_GREETINGS
from kubegate.wire.link import ALPN
from tests.support import assert_echoes, echo_server, eventually
from tests.tunnel.helpers import PARTS, assert_is_kubelet, await_links, refusal

CONTROL = 1


@pytest.fixture(scope="module")
def stack():
    flags = {"tunnel": ["--silence=10m", "--agent-wait=0"]}
    with Stack(control_planes=1, workers=0, parts=PARTS, flags=flags) as stack:
        await_links(stack)
        stack.store.put(objects.node("rogue", stack.workspace.address(0, 99)))
        eventually(lambda: stack.hosts[0].tunnel.metric("kubegate_tunnel_nodes") == 2)
        yield stack


@pytest.fixture
def cp(stack):
    """Holds a stream through the honest agent, which must outlive whatever the test does."""
    cp = stack.control_planes[0]
    with echo_server(cp.pod_ip(1)) as pod, cp.dial(pod.address) as bystander:
        yield cp
        assert_echoes(bystander)
    eventually(lambda: links(cp) == 1)
    assert "unexpected" not in cp.tunnel.log()


def links(cp):
    return cp.tunnel.metric("kubegate_tunnel_links")


@cache
def rogue_context(stack):
    return stack.authority.client_context(stack.authority.node("rogue"), [ALPN])


def handshake(stack):
    context = rogue_context(stack)
    return context.wrap_socket(dial(stack.hosts[0].tunnel_address), server_hostname="kubernetes")


class Rogue:
    """An agent on plain h2, honest as far as its hello."""

    def __init__(self, stack):
        self.sock = handshake(stack)
        self.h2 = H2Connection(H2Configuration(client_side=False))
        self.h2.initiate_connection()
        self.h2.send_headers(self.wait_for(events.RequestReceived).stream_id, [(":status", "200")])
        hello = {"type": "hello", "version": 1, "role": "agent", "name": "cp1"}
        self.h2.send_data(CONTROL, json.dumps(hello).encode() + b"\n")
        self.flush()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.sock.close()

    def flush(self):
        self.sock.sendall(self.h2.data_to_send())

    def wait_for(self, kind):
        while True:
            self.flush()
            data = self.sock.recv(1 << 16)
            assert data, "the tunnel closed the connection"
            for event in self.h2.receive_data(data):
                if isinstance(event, kind):
                    return event


@pytest.mark.parametrize(
    "abuse",
    [
        pytest.param(PingFrame(0).serialize() * 50_000, id="pings"),
        pytest.param(SettingsFrame(0).serialize() * 50_000, id="settings"),
        pytest.param(DataFrame(CONTROL).serialize() * 50_000, id="empty frames"),
        pytest.param(b"\xff\xff\xff\0\0\0\0\0\1", id="oversized frame"),
        pytest.param(DataFrame(CONTROL, b"x" * 16000).serialize() * 20, id="endless line"),
        pytest.param(DataFrame(CONTROL, b"not json\n").serialize(), id="bad line"),
        pytest.param(DataFrame(CONTROL, b'{"type":"x"}\n' * 1000).serialize(), id="many lines"),
    ],
)
def test_abuse_ends_the_link(stack, cp, abuse):
    with Rogue(stack) as rogue:
        eventually(lambda: links(cp) == 2)
        with suppress(OSError):
            rogue.sock.sendall(abuse)
        eventually(lambda: links(cp) == 1)


def test_a_hello_does_not_choose_the_name(stack, cp):
    with Rogue(stack):
        eventually(lambda: links(cp) == 2)
        assert_is_kubelet(stack, cp.dial(cp.kubelet.address), cp)


def test_a_refusal_stays_plain_text(stack, cp):
    def refuse(rogue):
        request = rogue.wait_for(events.RequestReceived)
        reason = b"\x1b[2Jgotcha\xff" + b"!" * 3000
        rogue.h2.send_headers(request.stream_id, [(":status", "403"), ("kubegate-reason", reason)])
        rogue.flush()

    with Rogue(stack) as rogue:
        eventually(lambda: links(cp) == 2)
        in_thread(refuse, rogue)
        sentence = refusal(cp.dial, "rogue:10250")
    assert sentence.startswith("403 kubegate: node rogue: ?[2Jgotcha?")
    assert len(sentence) < 700


def test_one_node_holds_few_links(stack, cp):
    opened = cp.tunnel.metric("kubegate_tunnel_links_opened_total")
    with ExitStack() as rogues:
        for _ in range(20):
            rogues.enter_context(Rogue(stack))
        eventually(lambda: cp.tunnel.metric("kubegate_tunnel_links_opened_total") == opened + 20)
        eventually(lambda: links(cp) == 1 + MAX_LINKS_PER_NODE)


def test_one_node_cannot_pile_up_links_that_never_say_hello(stack, cp):
    with ExitStack() as mutes:
        for _ in range(2 * MAX_GREETINGS):
            mutes.enter_context(handshake(stack))
        eventually(
            lambda: cp.tunnel.metric("kubegate_tunnel_links_refused_total", reason="too_many")
        )
