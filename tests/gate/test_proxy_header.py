from ipaddress import ip_address

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kubegate.wire.proxy_header import ProxyHeader, ProxyHeaderError, parse_proxy_header
from tests.gate.wire import HAPROXY_CHECK, NLB_CHECK, V2, proxy_nlb, proxy_v1, proxy_v2

SENDERS = [proxy_v1, proxy_v2, proxy_nlb]


def outcome(prefixes):
    try:
        return next(filter(None, map(parse_proxy_header, prefixes)), None)
    except ProxyHeaderError:
        return "malformed"


def bytewise(data):
    return outcome(data[:end] for end in range(len(data) + 1))


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(SENDERS), st.ip_addresses(), st.binary(max_size=20))
def test_the_source_is_read_and_the_clients_bytes_are_left(sender, source, rest):
    header = sender(str(source))
    expected = ProxyHeader(len(header), getattr(source, "ipv4_mapped", None) or source)
    assert parse_proxy_header(header + rest) == bytewise(header + rest) == expected


@pytest.mark.parametrize("sender", SENDERS)
def test_a_mapped_source_is_ipv4(sender):
    assert parse_proxy_header(sender("::ffff:10.0.0.7")).source == ip_address("10.0.0.7")


@pytest.mark.parametrize(
    "header", [HAPROXY_CHECK, NLB_CHECK, b"PROXY UNKNOWN\r\n", b"PROXY UNKNOWN ::1 ::1 1 2\r\n"]
)
def test_a_health_check_names_nobody(header):
    assert parse_proxy_header(header + b"GET") == ProxyHeader(len(header), None)


def test_only_the_first_header_is_read():
    first = proxy_v2("203.0.113.9")
    parsed = parse_proxy_header(first + proxy_v2("10.0.0.1"))
    assert parsed == ProxyHeader(len(first), ip_address("203.0.113.9"))


@pytest.mark.parametrize(
    "data",
    [
        b"\x16\x03\x01",
        b"PROXY \r\n",
        b"PROXY TCP4 010.0.0.1 10.0.0.2 1 2\r\n",
        b"PROXY TCP4 10.0.0.1 10.0.0.2 01 2\r\n",
        b"PROXY TCP4 10.0.0.1 10.0.0.2 1 65536\r\n",
        b"PROXY TCP4  10.0.0.1 10.0.0.2 1 2\r\n",
        b"PROXY TCP4 ::1 ::1 1 2\r\n",
        b"PROXY TCP6 fe80::1%eth0 ::1 1 2\r\n",
        b"PROXY UNKNOWN " + b"x" * 92 + b"\r\n",
        V2 + b"\x31\x11\x00\x0c" + bytes(12),
        V2 + b"\x22\x11\x00\x0c" + bytes(12),
        V2 + b"\x21\x41\x00\x0c" + bytes(12),
        V2 + b"\x21\x21\x00\x0c" + bytes(12),
        V2 + b"\x21\x11\xff\xff",
    ],
)
def test_malformed_headers_are_refused(data):
    with pytest.raises(ProxyHeaderError):
        parse_proxy_header(data)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.sampled_from(SENDERS), st.integers(0, 60), st.binary(max_size=8), st.integers(0, 8))
def test_damaged_headers_read_the_same_whole_and_byte_by_byte(sender, at, insert, cut):
    header = sender("198.51.100.7")
    data = header[:at] + insert + header[at + cut :]
    assert outcome([data]) == bytewise(data)
