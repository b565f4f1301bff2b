"""The agents' port. It imports little, so that the command can open it before loading the rest.

Agents redial once a second. With the port open early they spend that pause, and wait in its
queue, while the tunnel is still loading.
"""

import socket
from collections.abc import Callable
from typing import Any

from kubegate.runtime import log
from kubegate.runtime.errors import describe
from kubegate.wire.address import HostPort
from kubegate.wire.sockets import Listener, Socket, listen_tcp


class Port:
    def __init__(self, address: HostPort) -> None:
        self.problem: str | None = None
        self._address = address
        self._sock: socket.socket | None = None
        self._listener: Listener | None = None
        self._bind()

    def keep_serving(self, handler: Callable[[Socket, Any], object]) -> None:
        """Accept from now on, or try again to take a port that was in use."""
        if self._sock is None:
            self._bind()
        if self._sock is not None and self._listener is None:
            self._listener = Listener(self._sock, handler)

    def close(self) -> None:
        if self._listener is not None:
            self._listener.close()

    def _bind(self) -> None:
        try:
            self._sock = listen_tcp(self._address)
        except OSError as error:
            problem = f"cannot listen on {self._address}: {describe(error)}"
            if problem != self.problem:
                log.warning("waiting for the port", error=problem)
            self.problem = problem
        else:
            self.problem = None
            log.info("listening for agents", address=str(self._address))
