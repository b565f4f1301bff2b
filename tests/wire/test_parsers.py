"""Link frames, CONNECT heads, addresses and windows, with bytes and numbers alone."""

from ipaddress import IPv4Network, ip_address, ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubegate.link import flow, frames
from kubegate.link.frames import DATA, PADDED, FrameReader, ViolationError
from kubegate.wire import http_connect
from kubegate.wire.address import HostPort, NetworkMap, parse_ip
from kubegate.wire.http_connect import HeadError, parse_head

FRAMES = st.lists(
    st.tuples(
        st.sampled_from([DATA, DATA, 2, 3, 4, 6, 8, 0x77]),
        st.sampled_from([0, 1, PADDED]),
        st.integers(0, 2**31 - 1),
        st.binary(max_size=40),
    )
)


def read(pieces):
    """What a reader makes of the pieces, with unpadded DATA taken apart into single bytes."""
    reader, result = FrameReader(expect_preface=True), []
    try:
        for piece in pieces:
            result += spelled_out(reader.feed(piece))
    except ViolationError as violation:
        return str(violation)
    return result


def spelled_out(found):
    for kind, flags, stream_id, payload in found:
        if kind == DATA and not flags & PADDED:
            yield from ((DATA, 0, stream_id, bytes([byte])) for byte in payload[:-1])
            payload = payload[-1:]
        yield kind, flags, stream_id, bytes(payload)


def cut(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


@given(FRAMES, st.integers(1, 50))
def test_frames_come_out_as_they_went_in_however_they_are_cut(sent, size):
    data = frames.PREFACE + b"".join(frames.pack(*frame) for frame in sent)
    assert read([data]) == read(cut(data, 1)) == read(cut(data, size)) == list(spelled_out(sent))


@given(st.lists(st.sampled_from([b"\0", b"\0\0", b"\1", b"\4", b"\x09"]) | st.binary(max_size=3)))
def test_any_bytes_give_the_same_frames_or_violation_whole_and_bytewise(parts):
    data = frames.PREFACE + b"".join(parts)
    assert read([data]) == read(cut(data, 1))


def first_answer(data, step):
    for end in range(step, len(data) + step, step):
        try:
            if parsed := parse_head(data[:end]):
                return parsed
        except HeadError:
            return HeadError
    return None


WORDS = [b"CONNECT a:1 HTTP/1.1", b"\r\n", b"\r\n\r\n", b"Host: x", b":", b" ", b"\n", b"GET"]


@given(st.lists(st.sampled_from(WORDS) | st.binary(min_size=1, max_size=4), min_size=1))
def test_any_head_gives_the_same_answer_whole_and_bytewise(parts):
    data = b"".join(parts)
    assert first_answer(data, len(data)) == first_answer(data, 1)


def test_a_head_ends_where_the_client_data_begins():
    data = b"CONNECT [::1]:443 HTTP/1.0\r\nX-A:  one \r\nx-a: two\r\n\r\n\x16\x03"
    head, used = parse_head(data)
    assert (head.method, head.target, head.headers) == ("CONNECT", "[::1]:443", {"x-a": "one, two"})
    assert data[used:] == b"\x16\x03"
    assert "one" not in repr(head)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\x16\x03\x01", "not an HTTP request"),
        (b"CONNECT a:1 HTTP/2.0\r\n\r\n", "request line"),
        (b"CONNECT a:1 HTTP/1.1\r\n folded: x\r\n\r\n", "header"),
        (b"CONNECT a:1 HTTP/1.1\r\nA: b\nC: d\r\n\r\n", "header"),
        (b"CONNECT " + b"a" * http_connect.MAX_HEAD_BYTES, "longer than"),
    ],
    ids=range(5),
)
def test_a_bad_head_names_its_fault(data, cause):
    with pytest.raises(HeadError, match=cause):
        parse_head(data)


@given(st.text())
def test_a_reason_cannot_leave_its_status_line(reason):
    status, *rest = http_connect.reply(403, reason).splitlines()
    assert len(status) > len("HTTP/1.1 403 ")
    assert rest == [b"Content-Length: 0", b"Connection: close", b""]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("node-1.example:10250", "node-1.example:10250"),
        ("10.0.0.1", "10.0.0.1:6443"),
        ("[FD00:0::1]:1", "[fd00::1]:1"),
        ("fd00::1", "[fd00::1]:6443"),
        ("[::ffff:10.0.0.1]:1", "10.0.0.1:1"),
    ],
)
def test_addresses_are_read_into_one_form(text, expected):
    assert str(HostPort.parse(text, 6443)) == expected


@pytest.mark.parametrize(
    "text", ["", "a", ":1", "a:65536", "a:-1", "a b:1", "a:1\n", "[1.2.3.4]:1"]
)
def test_bad_addresses_are_refused(text):
    with pytest.raises(ValueError, match=r"not|needs a port"):
        HostPort.parse(text)


def test_mapped_and_zoned_addresses_lose_their_disguise():
    assert parse_ip("::ffff:127.0.0.1") == ip_address("127.0.0.1")
    assert parse_ip("fe80::1%eth0") == ip_address("fe80::1")


NETWORKS = st.builds(
    lambda number, bits: IPv4Network((number << 26, bits), strict=False),
    st.integers(0, 63),
    st.integers(0, 7),
)


@given(st.lists(NETWORKS), st.lists(NETWORKS), st.ip_addresses(v=4))
def test_the_range_map_agrees_with_a_plain_search(added, removed, address):
    ranges = NetworkMap()
    ranges[ip_network("::/0")] = "the other family"
    for network in added:
        ranges[network] = network
    for network in removed:
        ranges.discard(network)
    holding = [network for network in {*added} - {*removed} if address in network]
    assert ranges.lookup(address) == max(holding, key=lambda n: n.prefixlen, default=None)
    assert (address in ranges) == bool(holding)


def window_after_reading(growth, seconds_a_quarter):
    window = flow.ReceiveWindow(growth)
    for turn in range(1, 50):
        assert window.consumed(window.size // 4)
        window.credit(turn * seconds_a_quarter)
    return window


@pytest.mark.parametrize(
    ("round_trip", "pause", "size"),
    [
        (0.0001, 0.001, flow.SHORT_PATH_WINDOW),
        (0.05, 0.05, flow.MAX_STREAM_WINDOW),
        (0.05, 1, 65535),
    ],
)
def test_a_window_grows_to_suit_the_path_and_the_reader(round_trip, pause, size):
    growth = flow.WindowBudget()
    growth.note_round_trip(round_trip)
    growth.note_round_trip(round_trip + 5)
    assert window_after_reading(growth, pause).size == size


def test_the_windows_of_a_link_share_a_bound_and_give_it_back():
    growth = flow.WindowBudget()
    windows = [window_after_reading(growth, 0.001) for _ in range(100)]
    assert sum(window.size - 65535 for window in windows) == flow.LINK_WINDOW_BUDGET
    for window in windows:
        window.release()
    assert growth.left == flow.LINK_WINDOW_BUDGET
