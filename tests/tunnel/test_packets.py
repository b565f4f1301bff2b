"""The codec of the GRPC egress mode."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.tunnel.egress import parse_first_bytes
from gateway.tunnel.packets import (
    MAX_MESSAGE_BYTES,
    Packet,
    PacketError,
    PacketParser,
    PacketType,
    encode,
)
from kubegate.link.frames import PREFACE
from kubegate.wire.http_connect import HeadError
from kubegate.wire.sockets import Reader

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
ids = st.integers(0, 2**63 - 1)
packets = st.one_of(
    st.builds(
        Packet, st.just(PacketType.DIAL_REQUEST), protocol=st.text(), address=st.text(), dial_id=ids
    ),
    st.builds(
        Packet, st.just(PacketType.DIAL_RESPONSE), error=st.text(), connection_id=ids, dial_id=ids
    ),
    st.builds(Packet, st.just(PacketType.DATA), connection_id=ids, data=st.binary()),
    st.builds(Packet, st.just(PacketType.CLOSE_REQUEST), connection_id=ids),
    st.builds(Packet, st.just(PacketType.CLOSE_RESPONSE), error=st.text(), connection_id=ids),
    st.builds(Packet, st.just(PacketType.DIAL_CANCEL), dial_id=ids),
    st.just(Packet(PacketType.DRAIN)),
)


def framed(message):
    return b"\0" + len(message).to_bytes(4, "big") + message


def parse(pieces):
    parser = PacketParser()
    try:
        return [packet for piece in pieces for packet in parser.feed(piece)]
    except PacketError as error:
        return str(error)


def bytewise(data):
    return [data[index : index + 1] for index in range(len(data))]


@pytest.mark.parametrize(
    ("packet", "wire"),
    [
        (
            Packet(PacketType.DIAL_REQUEST, protocol="tcp", address="a:1", dial_id=7),
            "12 0c 0a 03 74 63 70 12 03 61 3a 31 18 07",
        ),
        (Packet(PacketType.DIAL_RESPONSE, connection_id=1, dial_id=7), "08 01 1a 04 10 01 18 07"),
        (Packet(PacketType.DATA, connection_id=1, data=b"hi"), "08 04 22 06 08 01 1a 02 68 69"),
        (Packet(PacketType.CLOSE_REQUEST, connection_id=1), "08 02 2a 02 08 01"),
        (Packet(PacketType.CLOSE_RESPONSE, connection_id=1), "08 03 32 02 10 01"),
        (Packet(PacketType.DIAL_CANCEL, dial_id=7), "08 05 3a 02 08 07"),
    ],
)
def test_known_bytes(packet, wire):
    assert encode(packet) == framed(bytes.fromhex(wire))
    assert parse([framed(bytes.fromhex(wire))]) == [packet]


@seeded
@given(st.lists(packets, max_size=5))
def test_packets_survive_any_split(sent):
    wire = b"".join(map(encode, sent))
    assert parse([wire]) == parse(bytewise(wire)) == sent


@seeded
@given(st.lists(st.binary(max_size=40).map(framed) | st.binary(max_size=8), max_size=4))
def test_garbage_reads_the_same_whole_and_byte_by_byte(pieces):
    wire = b"".join(pieces)
    assert parse([wire]) == parse(bytewise(wire))


@seeded
@given(st.sampled_from([b"", b"CONNECT ", b"CONNECT a:1 HTTP/1.1\r\n", PREFACE]), st.binary())
def test_the_first_bytes_tell_the_mode_however_they_arrive(start, rest):
    def opening(pieces):
        pieces = iter(pieces)
        try:
            return Reader(lambda _: next(pieces, b"")).take(parse_first_bytes)
        except HeadError:
            return "refused"

    wire = start + rest + b"\r\n\r\n"
    assert opening([wire]) == opening(bytewise(wire))
    assert (opening([wire]) is None) == wire.startswith(b"PRI ")


def test_a_kind_from_a_later_release_is_skipped():
    assert parse([framed(b"\x08\x63"), encode(Packet(PacketType.DRAIN))]) == [
        Packet(PacketType.DRAIN)
    ]


def test_an_oversized_message_is_refused_before_it_is_buffered():
    assert "exceeds" in parse([b"\0" + (MAX_MESSAGE_BYTES + 1).to_bytes(4, "big")])


def test_a_compressed_message_is_refused():
    assert "compressed" in parse([b"\1\0\0\0\0"])
