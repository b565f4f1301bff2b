"""The PROXY protocol header, versions 1 and 2, with which a balancer names its client."""

import re
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv6Address

from kubegate.wire.address import IPAddress

V1_PREFIX = b"PROXY "
V1_MAX_BYTES = 107  # Fixed by the protocol.
V2_SIGNATURE = b"\r\n\r\n\x00\r\nQUIT\n"
V2_FIXED_BYTES = 16
# The format allows 64 KiB of extensions. AWS sends about 100 bytes, HAProxy a few hundred.
V2_MAX_BYTES = 4096

_V1_NUMBER = rb"(0|[1-9][0-9]{0,4})"
_V1_LINE = re.compile(
    rb"PROXY TCP([46]) ([0-9A-Fa-f:.]+) ([0-9A-Fa-f:.]+) %b %b" % ((_V1_NUMBER,) * 2)
)
_V2_LOCAL, _V2_PROXY = 0x20, 0x21
_V2_TCP_ADDRESS_BYTES = {0x11: 4, 0x21: 16}
_V2_OTHER_FAMILIES = frozenset({0x00, 0x12, 0x22, 0x31, 0x32})


class ProxyHeaderError(ValueError):
    """The bytes are not a PROXY header."""


@dataclass(frozen=True, slots=True)
class ProxyHeader:
    """A parsed PROXY header."""

    size: int
    """How many bytes the header took. What follows is the client's."""
    source: IPAddress | None
    """The client's address, or None for the balancer's own connection, such as a health check."""
    source_port: int | None = field(default=None, compare=False)


def starts_proxy_header(data: bytes) -> bool | None:
    """Whether `data` opens with either signature, or None while it is too short to tell."""
    if data.startswith((V1_PREFIX, V2_SIGNATURE)):
        return True
    if V1_PREFIX.startswith(data) or V2_SIGNATURE.startswith(data):
        return None
    return False


def parse_proxy_header(data: bytes) -> ProxyHeader | None:
    """Parse the one header at the start of `data`, or return None if more bytes are needed."""
    starts = starts_proxy_header(data)
    if starts is None:
        return None
    if not starts:
        raise ProxyHeaderError("the connection does not begin with a PROXY header")
    return _parse_v1(data) if data.startswith(V1_PREFIX) else _parse_v2(data)


def parse_optional_proxy_header(data: bytes) -> tuple[ProxyHeader | None, int] | None:
    """Parse a PROXY header if `data` starts with one.

    Returns the header or None, with the bytes used. Returns None alone if more bytes are needed.
    """
    if starts_proxy_header(data) is False:
        return None, 0
    header = parse_proxy_header(data)
    return None if header is None else (header, header.size)


def _parse_v1(data: bytes) -> ProxyHeader | None:
    end = data.find(b"\r\n", 0, V1_MAX_BYTES)
    if end < 0:
        if len(data) >= V1_MAX_BYTES:
            raise ProxyHeaderError(f"the PROXY line is longer than {V1_MAX_BYTES} bytes")
        return None
    line, size = data[:end], end + 2
    if line.split(b" ")[1] == b"UNKNOWN":
        return ProxyHeader(size, None)
    match = _V1_LINE.fullmatch(line)
    if match is None:
        raise ProxyHeaderError("the PROXY line is malformed")
    version, source, destination, *ports = match.groups()
    if any(int(port) > 65535 for port in ports):
        raise ProxyHeaderError("the PROXY line has a port above 65535")
    _v1_address(version, destination)
    return ProxyHeader(size, _v1_address(version, source), int(ports[0]))


def _v1_address(version: bytes, text: bytes) -> IPAddress:
    try:
        if version == b"4":
            return IPv4Address(text.decode())
        return _unmapped(IPv6Address(text.decode()))
    except ValueError:
        raise ProxyHeaderError("the PROXY line has a malformed address") from None


def _parse_v2(data: bytes) -> ProxyHeader | None:
    if len(data) < V2_FIXED_BYTES:
        return None
    command, family = data[12], data[13]
    size = V2_FIXED_BYTES + int.from_bytes(data[14:16])
    if command not in (_V2_LOCAL, _V2_PROXY):
        raise ProxyHeaderError("the PROXY header has an unknown version or command")
    if family not in _V2_TCP_ADDRESS_BYTES and family not in _V2_OTHER_FAMILIES:
        raise ProxyHeaderError("the PROXY header has an unknown address family")
    if size > V2_MAX_BYTES:
        raise ProxyHeaderError(f"the PROXY header is longer than {V2_MAX_BYTES} bytes")
    if len(data) < size:
        return None
    if command == _V2_LOCAL or family in _V2_OTHER_FAMILIES:
        return ProxyHeader(size, None)
    width = _V2_TCP_ADDRESS_BYTES[family]
    if size < V2_FIXED_BYTES + 2 * width + 4:
        raise ProxyHeaderError("the PROXY header is too short for its addresses")
    packed = data[V2_FIXED_BYTES : V2_FIXED_BYTES + width]
    source = IPv4Address(packed) if width == 4 else _unmapped(IPv6Address(packed))
    port_at = V2_FIXED_BYTES + 2 * width
    return ProxyHeader(size, source, int.from_bytes(data[port_at : port_at + 2]))


def _unmapped(address: IPv6Address) -> IPAddress:
    return address.ipv4_mapped or address
