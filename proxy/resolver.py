"""The addresses of a backend that is known by name, without making clients wait for DNS."""

import time

from kubegate.runtime.tasks import Greenlet, spawn_job
from kubegate.wire.address import HostPort
from kubegate.wire.sockets import resolve

# A lookup has this long to improve on the last answer. A healthy resolver needs far less.
FRESH_ANSWER_SECONDS = 0.1


class CachingResolver:
    """Looks one name up at each use, and gives the last answer while the lookup is slow or fails.

    Only one lookup runs at a time, so a resolver that hangs ties up one thread.
    """

    def __init__(self, address: HostPort) -> None:
        self._address = address
        self._known: list[HostPort] = []
        self._failure: OSError | None = None
        self._lookup: Greenlet | None = None
        self._began = 0.0

    def addresses(self, timeout: float) -> list[HostPort]:
        """The numeric addresses. Raises OSError if there has never been an answer."""
        if self._address.ip is not None:
            return [self._address]
        if self._lookup is None or self._lookup.dead:
            self._began, self._failure = time.monotonic(), None
            self._lookup = spawn_job("name lookup", self._look_up)
        if self._known:
            timeout = self._began + FRESH_ANSWER_SECONDS - time.monotonic()
        if timeout > 0:
            self._lookup.join(timeout)
        if not self._known:
            raise self._failure or TimeoutError(f"the name lookup timed out after {timeout:g} s")
        return self._known

    def _look_up(self) -> None:
        try:
            self._known = resolve(self._address)
        except OSError as error:
            self._failure = error
