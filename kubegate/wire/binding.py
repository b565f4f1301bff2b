"""Listening on a TCP address that may not be free yet."""

import errno
import socket
from collections.abc import Callable, Container

import gevent

from kubegate.runtime.errors import SettingError, describe
from kubegate.wire.address import HostPort
from kubegate.wire.sockets import listen_tcp

RETRY_SECONDS = 0.1
IN_USE = (errno.EADDRINUSE,)
# The network may not have given the host its address yet.
IN_USE_OR_ABSENT = (errno.EADDRINUSE, errno.EADDRNOTAVAIL)


class Binder:
    """Tries to listen on one address, as often as it is asked, and knows why it cannot.

    `on_blocked(cause)` is called once for each new cause. A first failure whose errno is not in
    `wait_for` raises SettingError, since waiting would not help. With None, none does.
    """

    def __init__(
        self,
        address: HostPort,
        on_blocked: Callable[[str], object],
        *,
        wait_for: Container[int | None] | None = IN_USE_OR_ABSENT,
        freebind: bool = False,
    ) -> None:
        self.address = address
        self.cause: str | None = None
        """Why the last attempt failed."""
        self._on_blocked, self._wait_for, self._freebind = on_blocked, wait_for, freebind

    def attempt(self) -> socket.socket | None:
        """The listening socket, which the caller then owns, or None for now."""
        try:
            sock = listen_tcp(self.address, freebind=self._freebind)
        except OSError as error:
            earlier, self.cause = self.cause, describe(error)
            if not (earlier or self._wait_for is None or error.errno in self._wait_for):
                raise SettingError(f"cannot listen on {self.address}: {self.cause}") from None
            if self.cause != earlier:
                self._on_blocked(self.cause)
            return None
        self.cause = None
        return sock

    def wait(self) -> socket.socket:
        """Try until it works. For a task, which its owner kills to give up."""
        while (sock := self.attempt()) is None:
            gevent.sleep(RETRY_SECONDS)
        return sock
