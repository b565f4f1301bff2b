"""Checks the balancer while it is on standby, when no client or probe would find it dead."""

import random
import time
from contextlib import suppress

import gevent

from kubegate.runtime.errors import describe
from kubegate.runtime.status import Timeline
from kubegate.wire.address import HostPort
from kubegate.wire.sockets import dial
from proxy.backend import Backend
from proxy.health import BackendState
from proxy.pool import BackendPool

CHECK_SECONDS = 5.0
RECHECK_SECONDS = 1.0  # After a failure, so that the warning soon follows a repair.
FLEET_CHECKS_PER_SECOND = 20  # A large fleet checks less often, so that it stays below this.
DIAL_SECONDS = 3.0
# A balancer with no healthy backend accepts a connection, and closes it within this time.
HOLD_SECONDS = 0.5
# A failure counts once it repeats after this pause, in which a balancer can drop a dead backend.
CONFIRM_SECONDS = 2.0
ATTEMPTS = 3


class BalancerCheck:
    """Opens a TCP connection to the balancer now and then. No client is routed by the result."""

    def __init__(self, pool: BackendPool, timeline: Timeline) -> None:
        self._pool, self._timeline = pool, timeline
        self._checked: Backend | None = None
        self._failure: str | None = None
        self.changed_at = self.checked_at = time.time()

    def failure_of(self, backend: Backend) -> str | None:
        """Why the last check of this backend failed, if it is on standby."""
        return self._failure if backend is self._checked and _on_standby(backend) else None

    def has_checked(self, backend: Backend) -> bool:
        return backend is self._checked and _on_standby(backend)

    def run(self) -> None:
        while True:
            least = RECHECK_SECONDS if self._failure else CHECK_SECONDS
            pause = max(least, self._pool.fleet_size / FLEET_CHECKS_PER_SECOND)
            gevent.sleep(pause * random.uniform(0.5, 1.5))
            if balancer := next(filter(_on_standby, self._pool.backends), None):
                self._note(balancer, _check(balancer))
            else:
                self._checked = self._failure = None

    def _note(self, balancer: Backend, failure: str | None) -> None:
        if bool(failure) != bool(self._failure):
            self.changed_at = time.time()
            news = f"is unreachable: {failure}" if failure else "accepts connections again"
            self._timeline.add(f"{balancer} {news}")
        self._checked, self._failure, self.checked_at = balancer, failure, time.time()


def _on_standby(backend: Backend) -> bool:
    return backend.health.state is BackendState.STANDBY


def _check(balancer: Backend) -> str | None:
    """Why the balancer failed each of ATTEMPTS connections, or None."""
    failure = None
    for attempt in range(ATTEMPTS):
        gevent.sleep(CONFIRM_SECONDS if attempt else 0)
        try:
            balancer.dial(_connect, DIAL_SECONDS)
        except OSError as error:
            failure = describe(error)
        else:
            return None
    return failure


def _connect(address: HostPort, timeout: float) -> None:
    with dial(address, timeout) as sock:
        sock.settimeout(HOLD_SECONDS)
        with suppress(TimeoutError):
            if not sock.recv(1):
                raise ConnectionError("it closes each connection, as with no healthy backend")
