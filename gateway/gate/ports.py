"""Getting the gate's listening sockets: from systemd, by binding, or from the gate before it."""

import errno
import socket
from collections.abc import Callable, Iterable, Sequence

import gevent

from gateway.gate.handover import Succession
from kubegate.runtime import log
from kubegate.runtime.errors import SettingError, describe
from kubegate.wire.address import HostPort
from kubegate.wire.sockets import listen_tcp

RETRY_SECONDS = 0.1
FLOATING_RETRY_SECONDS = 1.0  # On a host without IPv6 this goes on for ever.
# The API server may still hold the port, or the network may not have given us the address yet.
_PASSING = (errno.EADDRINUSE, errno.EADDRNOTAVAIL)


class Ports:
    """The `floating` addresses are bound whether or not the host holds them, and none is needed."""

    def __init__(
        self, wanted: Sequence[HostPort], succession: Succession, floating: Sequence[HostPort] = ()
    ) -> None:
        self._wanted, self._succession = [*wanted, *floating], succession
        self._floating = floating
        self.held: dict[HostPort, socket.socket] = {}
        self.obstacles: dict[HostPort, str] = {}
        self._served: set[HostPort] = set()

    def adopt(self, sockets: Iterable[socket.socket]) -> None:
        """Keep those that listen where we want to, and close the rest."""
        for sock in sockets:
            is_tcp = sock.family in (socket.AF_INET, socket.AF_INET6)
            address = HostPort(*sock.getsockname()[:2]) if is_tcp else None
            if address and address in self._wanted and address not in self.held:
                sock.set_inheritable(False)
                self._hold(address, sock)
            else:
                sock.close()

    def bind(self) -> None:
        """Bind what is free. Raises SettingError where waiting would not help."""
        for address in self._wanted:
            floats = address in self._floating
            try:
                if address not in self.held:
                    self._hold(address, listen_tcp(address, freebind=floats))
            except OSError as error:
                if address not in self.obstacles:
                    if error.errno not in _PASSING and not floats:
                        raise SettingError(
                            f"cannot listen on {address}: {describe(error)}"
                        ) from None
                    log.warning("waiting for an address", address=address, cause=describe(error))
                self.obstacles[address] = describe(error)

    def serve(
        self,
        addresses: Sequence[HostPort],
        accept: Callable[[HostPort, socket.socket], None],
        retry_seconds: float = RETRY_SECONDS,
    ) -> None:
        """Pass each socket to `accept` as it comes, until all of `addresses` are served."""

        def take_over(sockets: list[socket.socket]) -> None:
            self.adopt(sockets)
            self._offer(accept)

        self._offer(accept)
        while not self._served.issuperset(addresses):
            if self._wanted[0] not in self.held:
                self._succession.stand_by(take_over)
            self.bind()
            self._offer(accept)
            if not self._served.issuperset(addresses):
                gevent.sleep(retry_seconds)

    def _hold(self, address: HostPort, sock: socket.socket) -> None:
        self.held[address] = sock
        self.obstacles.pop(address, None)

    def _offer(self, accept: Callable[[HostPort, socket.socket], None]) -> None:
        for address, sock in self.held.items():
            if address not in self._served:
                self._served.add(address)
                accept(address, sock)
                log.info("listening", address=address)
