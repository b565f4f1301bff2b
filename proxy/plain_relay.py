"""Plain relays: clients that reach a gate over TCP of their own, beside the node's link.

A gate relays whatever comes from inside the cluster, so the link's second layer of TLS does nothing
for such a node's clients. The link stays for readiness and members, and to fall back on.
"""

import time
from contextlib import suppress
from weakref import WeakSet

from kubegate.runtime import log
from kubegate.runtime.backoff import Backoff
from kubegate.wire.address import HostPort
from kubegate.wire.ends import End
from kubegate.wire.socket_end import SocketEnd
from kubegate.wire.sockets import begin_dial
from proxy.dark import TcpInfo

# How long clients use the link after a plain relay has failed. Each further failure doubles it.
SUSPENSION_SECONDS = (10.0, 300.0)


class PlainRelays:
    """The plain relays beside one link, to the address at which that link found its gate."""

    def __init__(self, gate: HostPort) -> None:
        self.offered = False
        """Whether the gate has said that it relays for this node."""
        self._gate = gate
        self._ends: WeakSet[SocketEnd] = WeakSet()
        self._suspensions = Backoff(*SUSPENSION_SECONDS)
        self._suspended_until = 0.0

    @property
    def usable(self) -> bool:
        return self.offered and time.monotonic() >= self._suspended_until

    @property
    def in_use(self) -> bool:
        return any(not end.closed for end in self._ends)

    def dial(self) -> SocketEnd:
        """Begin a connection, whose first bytes must be RELAY_PREAMBLE. Raises OSError."""
        self._ends.add(end := SocketEnd(begin_dial(self._gate)))
        return end

    def succeeded(self) -> None:
        self._suspensions.reset()

    def failed(self, cause: str) -> None:
        """Send new clients over the link for a while."""
        if self.usable:
            seconds = self._suspensions.next()
            self._suspended_until = time.monotonic() + seconds
            log.info("plain relay suspended", gate=self._gate, seconds=round(seconds), cause=cause)

    def close(self, cause: str) -> None:
        """End them all with their link, without which nothing would notice their gate's failure."""
        self.offered = False
        for end in list(self._ends):
            end.abort(cause)


def is_unacknowledged(server: End) -> bool:
    """Whether the gate's host has yet to acknowledge a dial, or the bytes that followed it."""
    with suppress(OSError):
        return isinstance(server, SocketEnd) and TcpInfo.of(server).outstanding
    return False
