"""The hello handshake, between two ends of a real link."""

import gevent
import gevent.socket
import pytest

from kubegate.link.connection import Link, StreamRefusedError
from kubegate.link.control import ControlStream, RefusedError
from kubegate.link.flow import PREAUTH_BYTES
from kubegate.link.handshake import PeerLeftError, await_hello, send_hello, send_refusal
from kubegate.link.keepalive import KeepaliveConfig
from kubegate.link.messages import ControlError, Draining, Hello, Role
from kubegate.link.stream import Stream
from kubegate.wire.socket_end import SocketEnd
from tests.wire.bench import until

TIMEOUT = 30
PROXY, GATE = Hello("w1", Role.PROXY), Hello("cp1", Role.GATE)
USUAL = {"keepalive": KeepaliveConfig(), "timeout": TIMEOUT}


@pytest.fixture
def ends():
    pair = [SocketEnd(sock) for sock in gevent.socket.socketpair()]
    yield pair
    for end in pair:
        end.abort("the test is over")


def outcome(function, *args, **kwargs):
    """Run one side in the background. The greenlet's value is its result or its OSError."""

    def run():
        try:
            return function(*args, **kwargs)
        except OSError as error:
            return error

    return gevent.spawn(run)


@pytest.fixture
def waiting(ends):
    """A proxy in the midst of `send_hello`, and the gate's view of it."""
    proxy = outcome(send_hello, ends[0], PROXY, expect=Role.GATE, **USUAL)
    return proxy, await_hello(ends[1], expect=Role.PROXY, **USUAL)


def test_an_admitted_peer_may_open_streams_and_send_without_limit(waiting):
    proxy, at_gate = waiting
    accepted = []
    at_gate.admit(GATE, lambda stream: (stream.accept(), accepted.append(stream)))
    at_proxy = proxy.get()
    assert (at_gate.hello, at_proxy.hello) == (PROXY, GATE)
    at_proxy.link.open("api:1", TIMEOUT).write(bytes(PREAUTH_BYTES + 1))
    until(lambda: at_gate.link.buffered == PREAUTH_BYTES + 1)
    assert [stream.authority for stream in accepted] == ["api:1"]


def test_a_stream_before_admission_is_refused(ends):
    link = Link(ends[0], opens=True)
    gate = outcome(await_hello, ends[1], expect=Role.PROXY, **USUAL)
    ControlStream.open(link, TIMEOUT).send(PROXY)
    assert gate.get().hello == PROXY
    with pytest.raises(StreamRefusedError, match="not been admitted"):
        link.open("api:1", TIMEOUT)


def test_the_answering_side_refuses_with_a_reason(waiting):
    proxy, at_gate = waiting
    at_gate.refuse("a ticket is needed")
    assert repr(proxy.get()) == repr(RefusedError("a ticket is needed"))


def test_the_opening_side_refuses_with_a_reason(ends):
    outcome(send_refusal, ends[0], "no relays", timeout=TIMEOUT)
    with pytest.raises(RefusedError, match="no relays"):
        await_hello(ends[1], expect=Role.TUNNEL, **USUAL)


def test_a_peer_that_hears_our_hello_and_closes_has_left(waiting):
    proxy, at_gate = waiting
    at_gate.link.close("a duplicate")
    assert repr(proxy.get()) == repr(PeerLeftError("closed by the peer: a duplicate"))


def test_a_peer_in_another_role_is_an_error(ends):
    outcome(send_hello, ends[0], PROXY, expect=Role.GATE, **USUAL)
    with pytest.raises(ControlError, match="role is proxy, not tunnel"):
        await_hello(ends[1], expect=Role.TUNNEL, **USUAL)


@pytest.mark.parametrize("opens", [True, False])
def test_a_peer_that_never_says_hello_loses_its_link(ends, opens):
    mute = Link(ends[1], opens=not opens, on_stream=Stream.accept)
    start = (send_hello, ends[0], PROXY) if opens else (await_hello, ends[0])
    error = outcome(*start, expect=Role.GATE, keepalive=None, timeout=0.1).get()
    assert isinstance(error, TimeoutError)
    assert mute.wait_closed(TIMEOUT)


def test_receiving_ends_with_the_link_and_keeps_its_cause(waiting):
    proxy, at_gate = waiting
    at_gate.admit(GATE, Stream.accept)
    at_proxy, heard = proxy.get(), []
    at_gate.control.send(Draining())
    at_gate.link.close("stopping")
    error = at_proxy.receive_until_closed(heard.append)
    assert heard == [Draining()]
    assert str(error) == at_proxy.link.cause == "closed by the peer: stopping"
