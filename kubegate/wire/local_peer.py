"""Whether the other end of a loopback TCP connection belongs to this process's user.

Any user of a machine can connect to a loopback port, and TCP carries no word of who did.
"""

import errno
import os
import socket
import struct
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from kubegate.runtime.threads import Threads
from kubegate.wire.address import HostPort
from kubegate.wire.sockets import LINUX, dial_plain, listen_tcp

# For looking through the user's processes. Go's clients give a TLS handshake as long.
SEARCH_SECONDS = 10.0

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, _TCP_ESTABLISHED = 4, 20, 1, 1
_HEADER = struct.Struct("=IHHII")  # Length, type, flags, sequence number, port id.
_REQUEST = struct.Struct("=BBxxI")  # Family, protocol, states.
_SOCKET_ID = struct.Struct("!HH16s16s4x8s")  # Ports and addresses, the socket's own first; cookie.
_ANSWER = struct.Struct("=xB62xI")  # State, user.
_ERROR = struct.Struct("=i")
_ANY_COOKIE = b"\xff" * 8

_searches = Threads()
_recent_holders: deque[Any] = deque(maxlen=2)  # A program seldom connects just once.


def is_own_connection(client: HostPort, server: HostPort) -> bool:
    """Whether `client`, connected to `server` over IPv4, is ours or root's. Raises OSError.

    Root could read this user's files anyway, and a command may well begin with sudo.
    """
    if LINUX and hasattr(socket, "AF_NETLINK"):
        return owner_of(client, server) in (os.geteuid(), 0)
    label = f"looking for the process at {client}"
    return _searches.call(label, is_in_own_process, client, server, timeout=SEARCH_SECONDS)


def can_tell_users_apart() -> bool:
    """Try `is_own_connection` on a connection of our own. Some sandboxes hide the answer."""
    with suppress(OSError), listen_tcp(HostPort("127.0.0.1", 0)) as listener:
        server = HostPort(*listener.getsockname())
        with dial_plain(server, SEARCH_SECONDS) as client:
            return is_own_connection(HostPort(*client.getsockname()), server)
    return False


def owner_of(client: HostPort, server: HostPort) -> int | None:
    """The user of the client's socket, from Linux's sock_diag. None if it is no longer open."""
    addresses = socket.inet_aton(client.host), socket.inet_aton(server.host)
    request = _REQUEST.pack(socket.AF_INET, socket.IPPROTO_TCP, 1 << _TCP_ESTABLISHED)
    request += _SOCKET_ID.pack(client.port, server.port, *addresses, _ANY_COOKIE)
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.setblocking(False)  # It has answered by the time that `send` returns.
        kernel.send(header + request)
        answer = kernel.recv(4096)
    if _HEADER.unpack_from(answer)[1] != _SOCK_DIAG_BY_FAMILY:
        code = -_ERROR.unpack_from(answer, _HEADER.size)[0]
        if code == errno.ENOENT:
            return None
        raise OSError(code, os.strerror(code))
    state, user = _ANSWER.unpack_from(answer, _HEADER.size)
    # What remains of a closed socket is listed as root's, whoever opened it.
    return int(user) if state == _TCP_ESTABLISHED else None


def is_in_own_process(client: HostPort, server: HostPort) -> bool:
    """Whether a process of this user holds the client's socket. It blocks the thread."""
    import psutil  # Installed only on systems that have no sock_diag.

    def endpoint(address: Any) -> HostPort | None:
        return HostPort(address.ip.removeprefix("::ffff:"), address.port) if address else None

    def likeliest_first() -> Iterator[psutil.Process]:
        yield from (*_recent_holders, this)
        yield from this.children(recursive=True)
        yield from this.parents()
        yield from reversed(list(psutil.process_iter()))

    this = psutil.Process()
    user = this.username()
    for process in likeliest_first():
        with suppress(psutil.Error):
            held = process.net_connections("tcp") if process.username() == user else []
            if any((endpoint(c.laddr), endpoint(c.raddr)) == (client, server) for c in held):
                _recent_holders.appendleft(process)
                return True
    return False
