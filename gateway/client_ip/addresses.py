"""The address under which a client appears to the API server."""

import zlib
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network

from kubegate.wire.address import IPAddress

# The API server listens on one loopback address, and so hears from one address family.
IPV4_IN_IPV6 = IPv6Network("64:ff9b::/96")  # RFC 6052
PSEUDO_IPV4 = IPv4Network("240.0.0.0/5")  # Reserved, so no real client has one.


def seen_as(client: IPAddress, version: int) -> IPAddress:
    """The client's address in the family of this IP version.

    An IPv6 address does not fit into IPv4, and gets a checksum of itself.
    """
    if client.version == version:
        return client
    if version == 6:
        return IPv6Address(int(IPV4_IN_IPV6.network_address) | int(client))
    checksum = zlib.crc32(client.packed) & int(PSEUDO_IPV4.hostmask)
    return IPv4Address(int(PSEUDO_IPV4.network_address) | checksum)
