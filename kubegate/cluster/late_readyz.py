"""Tells a slow /readyz from a silent API server, while the answer is still awaited.

/readyz waits for etcd, so one stall of etcd holds up the probes of every server, and leaving one
for another gains nothing. A second connection, on which nothing needs etcd, tells the two apart.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import gevent

from kubegate.cluster.connect import connect_control_plane
from kubegate.cluster.http import HttpConnection
from kubegate.cluster.identity import Credentials
from kubegate.link.messages import Overdue
from kubegate.runtime.tasks import Greenlet, spawn_job
from kubegate.wire.address import HostPort
from kubegate.wire.sockets import deadline

# A handshake costs an overloaded server more than anything else that we ask of it. So one that is
# under way gets this long to finish, and its connection is kept this long after a late answer.
CHECK_SECONDS = 10.0
KEEP_SECONDS = 30.0


class LateReadyzDetector:
    """Reports whether a server with a late /readyz is slow or silent. Owns a second connection."""

    def __init__(
        self,
        address: HostPort,
        credentials: Credentials,
        report: Callable[[Overdue], None],
        proxy_url: str | None = None,
    ) -> None:
        self._address, self._credentials, self._report = address, credentials, report
        self._proxy_url = proxy_url
        self._connection: HttpConnection | None = None
        self._check: Greenlet | None = None
        self._needed_at = self._answered_at = 0.0

    @contextmanager
    def expecting_answer(self, timeout: float) -> Iterator[None]:
        """Report once if the block takes longer than `timeout`. The block is not interrupted."""
        timer = spawn_job("overdue probe", self._report_if_late, timeout / 2)
        try:
            yield
        finally:
            timer.kill()
            if time.monotonic() - self._needed_at > KEEP_SECONDS:
                self.close()

    def close(self) -> None:
        if self._check is not None:
            self._check.kill()
            self._check = None
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _report_if_late(self, half: float) -> None:
        gevent.sleep(half)
        # Counted from now, so that a stall of this process is not held against the server.
        self._needed_at = time.monotonic()
        if self._check is None or self._check.dead:
            self._check = spawn_job("liveness check", self._ask)
        gevent.sleep(half)
        self._report(Overdue.SLOW if self._answered_at >= self._needed_at else Overdue.SILENT)

    def _ask(self) -> None:
        with suppress(OSError), deadline(CHECK_SECONDS):
            if not self._ask_again():
                tls = connect_control_plane(
                    self._address,
                    self._credentials,
                    timeout=CHECK_SECONDS,
                    anonymous=True,
                    proxy_url=self._proxy_url,
                )
                self._connection = HttpConnection(tls)
            self._answered_at = time.monotonic()

    def _ask_again(self) -> bool:
        """Ask on the kept connection. Returns False if there is none, or it has been closed."""
        if self._connection is not None:
            with suppress(ConnectionError):
                if self._connection.reusable:
                    self._connection.request("GET", "/version")
                    return True
            self._connection.close()
        return False
