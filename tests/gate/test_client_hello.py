import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kubegate.wire.client_hello import (
    MAX_HELLO_ENTRIES,
    ClientHello,
    ClientHelloError,
    ClientHelloParser,
)
from tests.gate.wire import client_hello, in_records, proxy_v2

HELLO = client_hello("KUBERNETES", ["h2", "http/1.1"])
EXPECTED = ClientHello(b"KUBERNETES", (b"h2", b"http/1.1"))


def outcome(data, step):
    parser = ClientHelloParser()
    pieces = (data[at : at + step] for at in range(0, len(data), step))
    try:
        return next(filter(None, map(parser.feed, pieces)), None)
    except ClientHelloError:
        return "malformed"


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 600), st.integers(1, 4000))
def test_a_hello_may_be_split_over_records_and_segments(record_size, segment_size):
    assert outcome(in_records(HELLO, record_size), segment_size) == EXPECTED


def test_a_hello_may_name_nothing():
    assert ClientHelloParser().feed(client_hello()) == ClientHello(None, ())


def test_an_unfinished_hello_asks_for_more():
    assert ClientHelloParser().feed(HELLO[:-1]) is None


def test_records_behind_the_hello_are_not_its_business():
    assert ClientHelloParser().feed(HELLO + b"\x14\x03\x03\x00\x01\x01") == EXPECTED


@pytest.mark.parametrize(
    "data",
    [
        b"G",
        b"\x16\x00",
        proxy_v2("10.0.0.1"),
        b"\x16\x03\x01\x00\x00",
        b"\x16\x03\x01\x40\x01",
        b"\x16\x03\x01\x00\x01\x02",
        b"\x16\x03\x01\x00\x04\x01\x01\x00\x00",
        b"\x16\x03\x01\x00\x05\x01\x00\x00\x01\x00",
        in_records(b"\x16\x03\x01..\x01\x00\x40\x00" + bytes(3000), 1),
        client_hello(protocols=["x"] * (MAX_HELLO_ENTRIES + 1)),
    ],
    ids=range(10),
)
def test_anything_else_is_refused(data):
    with pytest.raises(ClientHelloError):
        ClientHelloParser().feed(data)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 260), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_damaged_hello_reads_the_same_whole_and_byte_by_byte(changes):
    data = bytearray(HELLO)
    for at, value in changes:
        data[at] = value
    assert outcome(bytes(data), len(data)) == outcome(bytes(data), 1)
