"""The agents' port. It imports little, so that the command can open it before loading the rest.

Agents redial once a second. With the port open early, that second passes while the tunnel is still
loading, and the agents are waiting in its queue by the time it accepts.
"""

import socket
from collections.abc import Callable
from typing import Any

from kubegate.runtime import log
from kubegate.wire.address import HostPort
from kubegate.wire.binding import Binder
from kubegate.wire.sockets import Listener, Socket


class AgentPort:
    """The socket on which agents connect. While another process has the port, `problem` says so."""

    def __init__(self, address: HostPort) -> None:
        self.problem: str | None = None
        self._binder = Binder(address, self._on_blocked, wait_for=None)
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
        self._sock = self._binder.attempt()
        if self._sock is not None:
            self.problem = None
            log.info("listening for agents", address=str(self._binder.address))

    def _on_blocked(self, cause: str) -> None:
        self.problem = f"cannot listen on {self._binder.address}: {cause}"
        log.warning("waiting for the port", error=self.problem)
