"""Whether an address belongs to this host, as the kernel's routing table sees it.

Trying to bind the address would not do: `ip_nonlocal_bind`, usual beside keepalived, lets any
bind succeed.
"""

import socket
import struct

from kubegate.wire.address import IPAddress

# From linux/netlink.h and linux/rtnetlink.h.
_HEADER = struct.Struct("=IHHII")
_ROUTE = struct.Struct("=BBBBBBBBI")
_ATTRIBUTE = struct.Struct("=HH")
_RTM_NEWROUTE = 24
_RTM_GETROUTE = 26
_NLM_F_REQUEST = 1
_RTA_DST = 1
_RTN_LOCAL = 2
_RTN_ANYCAST = 4


def is_local(address: IPAddress) -> bool:
    """Ask what `ip route get` asks. The kernel answers within the call, so this never waits."""
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    body = (
        _ROUTE.pack(family, address.max_prefixlen, 0, 0, 0, 0, 0, 0, 0)
        + _ATTRIBUTE.pack(_ATTRIBUTE.size + len(address.packed), _RTA_DST)
        + address.packed
    )
    request = _HEADER.pack(_HEADER.size + len(body), _RTM_GETROUTE, _NLM_F_REQUEST, 0, 0) + body
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(request)
        answer = kernel.recv(4096, socket.MSG_DONTWAIT)
    _, answer_type, *_ = _HEADER.unpack_from(answer)
    if answer_type != _RTM_NEWROUTE:
        return False  # There is no route to it at all.
    *_, route_type, _ = _ROUTE.unpack_from(answer, _HEADER.size)
    return route_type in (_RTN_LOCAL, _RTN_ANYCAST)
