"""The control stream over a real link."""

import gevent
import gevent.socket
import pytest
from gevent.queue import Queue

from kubegate.link.connection import Link
from kubegate.link.control import ControlStream, RefusedError
from kubegate.link.lines import LineChannel
from kubegate.link.messages import ControlError, Draining, Hello, Refusal, Role, encode
from kubegate.wire.socket_end import SocketEnd

TIMEOUT = 30
OURS, THEIRS = Hello("w1", Role.PROXY), Hello("cp1", Role.GATE)


@pytest.fixture
def ends():
    """A ControlStream, and the raw stream at its far end."""
    near, far = gevent.socket.socketpair()
    accepted = Queue()

    def accept(stream):
        stream.accept()
        accepted.put(LineChannel(stream).peer)

    links = Link(SocketEnd(near), opens=True), Link(SocketEnd(far), opens=False, on_stream=accept)
    yield ControlStream.open(links[0], TIMEOUT), accepted.get(timeout=TIMEOUT)
    for link in links:
        link.close("the test is over")
    assert all(link.wait_closed(TIMEOUT) for link in links)


def test_messages_arrive_byte_by_byte_and_unknown_ones_are_skipped(ends):
    control, stream = ends
    for byte in b"\n".join([b'{"type":"weather"}', encode(THEIRS), encode(Draining()), b""]):
        stream.write(bytes([byte]))
        gevent.sleep(0)
    assert control.greet(OURS, TIMEOUT) == THEIRS
    assert control.receive(TIMEOUT) == Draining()
    with pytest.raises(TimeoutError):
        control.receive(0.01)


@pytest.mark.parametrize(
    ("sent", "error", "cause"),
    [
        (encode(Refusal("a ticket is needed")) + b"\n", RefusedError, "a ticket is needed"),
        (encode(Draining()) + b"\n", ControlError, "did not begin with a hello"),
        (b"hello\n", ControlError, "not JSON"),
        (b'{"type":', ControlError, "ended the control stream"),
    ],
)
def test_anything_but_a_hello_ends_the_greeting(ends, sent, error, cause):
    control, stream = ends
    stream.write(sent)
    stream.write_eof()
    with pytest.raises(error, match=cause):
        control.greet(OURS, TIMEOUT)
