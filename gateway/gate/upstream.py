"""The one place to which the gate carries anything."""

from contextlib import suppress

from gateway.gate.ledger import Event, Ledger
from kubegate.runtime import log
from kubegate.runtime.errors import describe
from kubegate.wire.address import HostPort
from kubegate.wire.socket_end import SocketEnd
from kubegate.wire.sockets import begin_dial, dial_plain

DIAL_SECONDS = 3.0  # It is on this host, so only a full accept queue makes it wait.

# Never "connection refused": kubectl would replace the whole message with a hint of its own.
UNREACHABLE = "the API server on this control plane is not answering; try again"


class Upstream:
    def __init__(self, address: HostPort, ledger: Ledger) -> None:
        self._address, self._ledger = address, ledger
        self._is_local = address.ip is not None and address.ip.is_loopback
        self._failures = log.RateLimited("cannot reach the API server", burst=1)

    def connect_at_once(self) -> SocketEnd | None:
        """Never blocks or fails: on loopback a dial has usually finished when the call returns."""
        if self._is_local:
            with suppress(OSError), begin_dial(self._address) as sock:
                sock.getpeername()
                return SocketEnd(sock)
        return None

    def connect(self) -> SocketEnd | None:
        try:
            return SocketEnd(dial_plain(self._address, DIAL_SECONDS))
        except OSError as error:
            self._ledger.count(Event.DIAL_FAILED)
            self._failures.add(type(error).__name__, address=self._address, cause=describe(error))
            return None
