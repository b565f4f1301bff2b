"""What balancers and TLS clients put on the wire first."""

import contextlib
import ssl
import struct
from ipaddress import ip_address

V2 = b"\r\n\r\n\x00\r\nQUIT\n"
HAPROXY_CHECK = V2 + b"\x20\x00\x00\x00"
NLB_CHECK = V2 + b"\x20\x11\x00\x54" + bytes(84)


def proxy_v1(source):
    family, destination = ("TCP6", "2001:db8::1") if ":" in source else ("TCP4", "192.0.2.1")
    return f"PROXY {family} {source} {destination} 50000 6443\r\n".encode()


def proxy_v2(source, extensions=b""):
    packed = ip_address(source).packed
    rest = packed + bytes(len(packed)) + struct.pack("!HH", 50000, 6443) + extensions
    return V2 + struct.pack("!BBH", 0x21, 0x11 if len(packed) == 4 else 0x21, len(rest)) + rest


def proxy_nlb(source):
    """A checksum, a PrivateLink endpoint and padding follow the addresses."""
    endpoint = b"\x01vpce-0123456789abcdef0"
    extensions = b"\x03\x00\x04abcd" + b"\xea" + struct.pack("!H", len(endpoint)) + endpoint
    return proxy_v2(source, extensions + b"\x04\x00\x24" + bytes(36))


def client_hello(server_name=None, protocols=()):
    """The first flight of a real TLS client."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    if protocols:
        context.set_alpn_protocols(protocols)
    outgoing = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=server_name).do_handshake()
    return outgoing.read()


def in_records(hello, size):
    """The same handshake message, cut into records of `size` bytes."""
    message = hello[5:]
    parts = (message[at : at + size] for at in range(0, len(message), size))
    return b"".join(hello[:3] + struct.pack("!H", len(part)) + part for part in parts)
