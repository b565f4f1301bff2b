"""Dials the API server from a client's address, and keeps checking that this still works."""

import socket
import struct
import time
from contextlib import closing, suppress
from pathlib import Path
from weakref import WeakSet

from gateway.client_ip.addresses import seen_as
from kubegate.runtime import log
from kubegate.runtime.backoff import Backoff
from kubegate.runtime.errors import describe
from kubegate.runtime.threads import DISK
from kubegate.wire.address import HostPort, IPAddress, parse_ip
from kubegate.wire.socket_end import SocketEnd
from kubegate.wire.sockets import SocketOption, begin_dial, dial_plain

REPAIR_FILE = "client-ip-repair"
"""Writing this file in the state folder makes systemd load the host's rules again."""

CHECK_SECONDS = 1.0
# A handshake on loopback ends within the call that begins it, unless a packet is dropped.
DIAL_SECONDS = 0.1
REPAIR_SECONDS = (4.0, 300.0)
# While the rules are gone, the kernel closes a connection whose packets go unanswered this long.
UNANSWERED_SECONDS = 10

# Reserved for documentation, so no client has them.
TEST_CLIENTS = {4: parse_ip("192.0.2.1"), 6: parse_ip("2001:db8::1")}

# From linux/in.h. Both hold for IPv6 sockets too.
_IP_TRANSPARENT, _IP_BIND_ADDRESS_NO_PORT = 19, 24
_TCP_QUICKACK = 12  # From linux/tcp.h. `join print` imports this module on any system.
TRANSPARENT: tuple[SocketOption, ...] = (
    (socket.IPPROTO_IP, _IP_TRANSPARENT, 1),
    (socket.IPPROTO_IP, _IP_BIND_ADDRESS_NO_PORT, 1),
)
# A reset takes the place of the handshake's last packet, so the server never accepts the
# connection. It would count each one as a failed TLS handshake.
_HALF_OPEN: tuple[SocketOption, ...] = (
    (socket.IPPROTO_TCP, _TCP_QUICKACK, 0),
    (socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)),
)


class ClientIpDialer:
    """One process's dials from clients' addresses. Call `check` every CHECK_SECONDS."""

    def __init__(self, server: HostPort, state_dir: Path) -> None:
        self._server, self._version = server, parse_ip(server.host).version
        self._repair_file = state_dir / REPAIR_FILE
        self._repairs, self._repair_at = Backoff(*REPAIR_SECONDS), 0.0
        self._open: WeakSet[SocketEnd] = WeakSet()
        self.problem: str | None = None
        """A warning, while dials must come from loopback."""

    def connect_at_once(self, client: IPAddress) -> SocketEnd | None:
        """Connect if that takes no waiting. Otherwise return None."""
        if not self.problem:
            source = self._source(client)
            with suppress(OSError), begin_dial(self._server, source, TRANSPARENT) as sock:
                sock.getpeername()
                return self._track(sock)
        return None

    def connect(self, client: IPAddress) -> SocketEnd | None:
        """Connect within DIAL_SECONDS, or return None."""
        if not self.problem:
            source = self._source(client)
            with suppress(OSError):
                sock = dial_plain(self._server, DIAL_SECONDS, source=source, options=TRANSPARENT)
                return self._track(sock)
        return None

    def check(self) -> None:
        """Try the path, update `problem`, and ask for the rules again if they are gone."""
        failure = self._try(transparent=True)
        if failure is not None:
            if self._try(transparent=False) is not None:
                return  # The API server is away, which says nothing about the path.
            failure = self._try(transparent=True)  # It may have come back in between.
        if failure is None:
            self._recover()
        else:
            self._fall_back(failure)

    def _source(self, client: IPAddress) -> str:
        return str(seen_as(client, self._version))

    def _track(self, sock: socket.socket) -> SocketEnd:
        self._open.add(end := SocketEnd(sock))
        return end

    def _try(self, *, transparent: bool) -> OSError | None:
        source = str(TEST_CLIENTS[self._version]) if transparent else None
        options = (*_HALF_OPEN, *(TRANSPARENT if transparent else ()))
        try:
            with closing(dial_plain(self._server, DIAL_SECONDS, source=source, options=options)):
                return None
        except OSError as error:
            return error

    def _recover(self) -> None:
        if self.problem:
            log.info("the API server sees clients' addresses again")
            self.problem, self._repair_at = None, 0.0
            self._repairs.reset()
            self._limit_silence(0)

    def _fall_back(self, failure: OSError) -> None:
        lacks_capability = isinstance(failure, PermissionError)
        if not self.problem:
            cause = (
                "the gate lacks CAP_NET_RAW; run `kubegate setup control-plane --apply`"
                if lacks_capability
                else f"a dial from a client's address fails ({describe(failure)}); "
                "run `kubegate client-ip apply`, and let the firewall accept all on loopback"
            )
            self.problem = f"the API server's audit log shows loopback for clients: {cause}"
            log.warning("dialling the API server from loopback", cause=cause)
            self._limit_silence(UNANSWERED_SECONDS)
        if not lacks_capability and time.monotonic() >= self._repair_at:
            self._repair_at = time.monotonic() + self._repairs.next()
            with suppress(OSError):  # The warning has the cure.
                write = self._repair_file.write_bytes
                DISK.call(f"writing {self._repair_file}", write, b"", timeout=CHECK_SECONDS)

    def _limit_silence(self, seconds: int) -> None:
        """Without the routing rule, replies are lost, and a client would wait for minutes."""
        for end in list(self._open):
            with suppress(OSError):
                milliseconds = struct.pack("i", seconds * 1000)
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
