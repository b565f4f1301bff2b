"""Two of our own links, facing each other."""

import os
import socket
import time
from types import SimpleNamespace

import gevent
import pytest

from kubegate.link import flow, frames, lines
from kubegate.link.connection import (
    CONTROL_AUTHORITY,
    MAX_STREAMS,
    Link,
    LinkClosedError,
    StreamRefusedError,
)
from kubegate.link.keepalive import KeepaliveConfig
from kubegate.link.lines import LineChannel
from kubegate.runtime import log
from kubegate.wire.ends import End, join
from kubegate.wire.socket_end import SocketEnd
from tests.link.abuse import request
from tests.support import read_exactly, read_to_end
from tests.wire.bench import fill, passes, until

FAST_PINGS = KeepaliveConfig(busy=0.05, idle=0.05, timeout=0.5)


def test_an_unread_stream_holds_its_window_delays_no_other_and_resumes(bench):
    opener, acceptor = bench.links()
    client, server = bench.carried(opener, acceptor, "stalled:1")
    sent = fill(server)
    assert 0 < opener.buffered <= flow.MAX_STREAM_WINDOW
    assert passes(*reversed(bench.carried(opener, acceptor, "other:1")), 4 << 20)
    assert (read_exactly(client, len(sent)) == sent) is True
    assert opener.buffered == 0


def test_hundreds_of_streams_share_a_link(bench):
    opener, acceptor = bench.links()
    jobs = [
        gevent.spawn(lambda n=n: passes(*bench.carried(opener, acceptor, f"t:{n}"), 200_000))
        for n in range(200)
    ]
    assert all(job.get() for job in jobs)
    assert opener.stream_count == acceptor.stream_count == 200


def test_a_refusal_carries_its_reason_as_plain_text(bench):
    opener, acceptor = bench.links(on_stream=lambda s: s.refuse(403, f"no {s.headers['why']}\r\n!"))
    with pytest.raises(StreamRefusedError) as refusal:
        opener.open("target:1", 10, {"why": "entry"})
    assert (refusal.value.status, refusal.value.reason) == (403, "no entry??!")
    assert opener.stream_count == acceptor.stream_count == 0


def test_more_refusals_than_the_flood_guard_allows_idle_frames_leave_the_link_up(
    bench, monkeypatch
):
    monkeypatch.setattr(flow, "IDLE_FRAME_BURST", 100)
    monkeypatch.setattr(flow, "IDLE_FRAME_RATE", 1)
    opener, acceptor = bench.links(on_stream=lambda stream: stream.refuse(502, "nothing there"))
    for _ in range(300):
        with pytest.raises(StreamRefusedError):
            opener.open("target:1", 10)
    assert not acceptor.closed


def test_a_full_link_refuses_until_a_stream_ends(bench):
    opener, _ = bench.links(max_streams=2)
    first, _ = opener.open("t:1", 10), opener.open("t:2", 10)
    with pytest.raises(StreamRefusedError, match="already carries its 2 streams"):
        opener.open("t:3", 10)
    first.abort("done")
    assert opener.open("t:3", 10).answered


def test_giving_up_on_a_stream_cancels_its_handler(bench):
    cancelled = []

    def hang(stream):
        try:
            gevent.sleep(60)
        finally:
            cancelled.append(stream.authority)

    opener, acceptor = bench.links(on_stream=hang)
    with pytest.raises(TimeoutError):
        opener.open("slow:1", 0.2)
    caller = gevent.spawn(opener.open, "abandoned:1", 60)
    until(lambda: acceptor.stream_count and cancelled)
    gevent.sleep(0.01)
    caller.kill()
    until(lambda: cancelled == ["slow:1", "abandoned:1"])
    assert opener.stream_count == acceptor.stream_count == 0


def test_closing_tells_the_peer_why_and_resets_what_is_open(bench):
    closed = []
    opener, acceptor = bench.links(on_close=closed.append)
    client, server = bench.carried(opener, acceptor)
    opener.close("stopping")
    assert opener.wait_closed(10)
    assert until(lambda: closed) == [acceptor]
    assert acceptor.cause == "closed by the peer: stopping"
    for sock in (client, server):
        with pytest.raises(ConnectionResetError):
            sock.recv(1)
    with pytest.raises(LinkClosedError, match="stopping"):
        opener.open("target:1", 10)


def test_a_finished_stream_outlives_its_link_for_a_slow_reader(bench):
    opener, acceptor = bench.links()
    stream, data = opener.open("target:1", 10), os.urandom(50_000)
    stream.write_eof()
    acceptor.targets["target:1"].sendall(data)
    acceptor.targets["target:1"].shutdown(socket.SHUT_WR)
    until(lambda: not acceptor.stream_count)
    acceptor.close("drained")
    assert opener.wait_closed(10)
    assert (read_to_end(bench.outside(stream)) == data) is True


def test_a_quiet_link_and_its_streams_stay_up(bench):
    near, far = map(SocketEnd, bench.pair())
    opener, acceptor = bench.link(near, opens=True, keepalive=FAST_PINGS), bench.acceptor(far)
    client, server = bench.carried(opener, acceptor)
    gevent.sleep(3 * FAST_PINGS.timeout)
    assert passes(client, server, 10)
    assert opener.round_trip > 0


@pytest.mark.parametrize("buffers", ["empty", "full"])
def test_a_silent_peer_is_found_once_the_link_is_busy(bench, buffers):
    near, far = map(SocketEnd, bench.pair())
    opener = bench.link(near, opens=True, keepalive=KeepaliveConfig(busy=0.05, idle=600, timeout=1))
    client, server = bench.carried(opener, bench.acceptor(far))
    assert passes(client, server, 8 << 20)
    far.pause()
    if buffers == "full":
        with pytest.raises(ConnectionError):
            client.sendall(bytes(64 << 20))
    assert opener.wait_closed(30)
    assert opener.cause.startswith("silent for")


def test_our_own_stall_is_not_the_peers_silence(bench):
    near, far = map(SocketEnd, bench.pair())
    opener = bench.link(near, opens=True, keepalive=FAST_PINGS)
    bench.acceptor(far)
    time.sleep(2 * FAST_PINGS.timeout)  # Blocks the loop, as a frozen process does.
    assert opener.ping(10) > 0


def test_when_the_process_holds_too_much_the_link_with_the_most_is_closed(bench, monkeypatch):
    monkeypatch.setattr(flow, "MAX_BUFFERED_BYTES", 150_000)
    light, heavy = bench.links(), bench.links()
    for (opener, acceptor), count in ((light, 1), (heavy, 3)):
        for number in range(count):
            opener.open(f"t:{number}", 10)  # Never joined, so never read.
        for target in acceptor.targets.values():
            target.sendall(bytes(45_000))
    until(lambda: heavy[0].closed)
    assert "nobody read" in heavy[0].cause
    assert (light[0].closed, light[0].buffered) == (False, 45_000)


def test_streams_that_outlive_their_link_can_still_be_evicted(bench, monkeypatch):
    monkeypatch.setattr(flow, "MAX_BUFFERED_BYTES", 70_000)
    openers = []
    for size in (60_000, 20_000):
        opener, acceptor = bench.links()
        stream = opener.open("t:1", 10)
        bench.callback(stream.abort, "the test is over")
        stream.write_eof()
        acceptor.targets["t:1"].sendall(bytes(size))
        acceptor.targets["t:1"].shutdown(socket.SHUT_WR)
        until(lambda acceptor=acceptor: not acceptor.stream_count)
        acceptor.close("drained")
        assert opener.wait_closed(10)
        openers.append(opener)
    assert [opener.buffered for opener in openers] == [0, 20_000]


def test_cancelling_every_stream_of_a_link_at_once_is_no_flood(bench):
    opener, acceptor = bench.links(on_stream=lambda _: gevent.sleep(600))
    callers = [gevent.spawn(opener.open, "slow:1", 600) for _ in range(MAX_STREAMS)]
    until(lambda: acceptor.stream_count == MAX_STREAMS, 100)
    gevent.killall(callers)
    until(lambda: not acceptor.stream_count, 100)
    assert not acceptor.closed


@pytest.mark.parametrize("broken", ["keepalive", "transport", "on_close"])
def test_a_defect_in_a_loop_callback_ends_only_its_own_link(bench, monkeypatch, broken):
    def crash(*_):
        raise TypeError(broken)

    defects = []
    monkeypatch.setattr(log, "defect", lambda where, failure: defects.append(str(failure)))
    near, far = map(SocketEnd, bench.pair())
    on_close = crash if broken == "on_close" else None
    link = bench.link(near, opens=True, keepalive=FAST_PINGS, on_close=on_close)
    acceptor = bench.acceptor(far)
    link.ping(10)
    if broken == "keepalive":
        monkeypatch.setattr(link._keepalive, "ping", crash)
    elif broken == "transport":
        monkeypatch.setattr(
            link._sender, "_transport", SimpleNamespace(write=crash, abort=near.abort)
        )
    else:
        acceptor.close("the test is over")
    until(lambda: defects and link.closed)
    assert defects[0] == broken
    assert passes(*bench.carried(*bench.links()), 10)


@pytest.fixture
def control(bench):
    accepted = []
    opener, acceptor = bench.links(
        on_stream=lambda s: (s.accept(), accepted.append(LineChannel(s)))
    )
    ours = LineChannel(opener.open(CONTROL_AUTHORITY, 10))
    assert opener.stream_count == acceptor.stream_count == 0
    return opener, ours, accepted[0]


def test_last_lines_are_read_after_the_link_has_closed(control):
    link, ours, theirs = control
    ours.send_line(b"one")
    ours.send_line(b"two")
    link.close("refused")
    assert link.wait_closed(10)
    assert [theirs.read_line(10), theirs.read_line(10)] == [b"one", b"two"]
    with pytest.raises(ConnectionError, match="refused"):
        theirs.read_line(10)


def test_waiting_for_a_line_times_out_and_loses_nothing(control):
    _, ours, theirs = control
    ours.peer.write(b"hal")
    with pytest.raises(TimeoutError):
        theirs.read_line(0.05)
    ours.send_line(b"f")
    assert theirs.read_line(10) == b"half"


def test_the_longest_line_passes_and_an_endless_one_ends_the_stream(control):
    _, ours, theirs = control
    ours.send_line(b"x" * lines.MAX_LINE_BYTES)
    assert len(theirs.read_line(10)) == lines.MAX_LINE_BYTES
    ours.send_line(b"x" * 3 * lines.MAX_LINE_BYTES)
    with pytest.raises(ConnectionError, match="longer than"):
        theirs.read_line(10)


def test_a_flood_of_lines_ends_the_stream(control):
    _, ours, theirs = control
    ours.send_line(b"\n" * 50_000)
    with pytest.raises(ConnectionError, match="flood"):
        list(iter(lambda: theirs.read_line(10), None))


def test_lines_that_are_never_read_do_not_pile_up(control):
    _, ours, _ = control
    for _ in range(2000):
        ours.send_line(b"x" * 1000)
    assert "does not read" in ours.cause


def test_a_failing_transports_last_input_overtakes_no_frame(bench):
    transport, delivered = End(), []

    class Target(End):
        def write(self, data):
            delivered.append(bytes(data))
            if delivered == [b"1"]:  # As a socket does when a write fails.
                transport.peer.write(frames.pack(frames.DATA, 0, 1, b"3"))

    def accept(stream):
        stream.accept()
        join(stream, Target())

    link = Link(transport, opens=False, on_stream=accept)
    transport.peer.write(frames.PREFACE + request(1))
    until(lambda: link.streams()[0].answered)
    transport.peer.write(b"".join(frames.pack(frames.DATA, 0, 1, each) for each in (b"1", b"2")))
    transport.abort("reset")
    assert delivered == [b"1", b"2"]
