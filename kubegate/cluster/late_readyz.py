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
from kubegate.runtime.tasks import spawn_job
from kubegate.wire.address import HostPort
from kubegate.wire.sockets import deadline


class LateReadyzDetector:
    """Reports a late /readyz answer as SLOW or SILENT, by trying a second connection.

    That connection is kept only for as long as answers are late.
    """

    def __init__(
        self, address: HostPort, credentials: Credentials, report: Callable[[Overdue], None]
    ) -> None:
        self._address, self._credentials, self._report = address, credentials, report
        self._connection: HttpConnection | None = None

    @contextmanager
    def expecting_answer(self, timeout: float) -> Iterator[None]:
        """Report once if the block takes longer than `timeout`. The block is not interrupted."""
        half, began = timeout / 2, time.monotonic()
        timer = spawn_job("overdue probe", self._report_if_late, half)
        try:
            yield
        finally:
            timer.kill()
            if time.monotonic() - began < half:
                self.close()

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _report_if_late(self, half: float) -> None:
        gevent.sleep(half)
        # Counted from now, so that a stall of this process is not held against the server.
        due = time.monotonic() + half
        alive = self._server_answers(half)
        gevent.sleep(max(0.0, due - time.monotonic()))
        self._report(Overdue.SLOW if alive else Overdue.SILENT)

    def _server_answers(self, timeout: float) -> bool:
        with suppress(OSError), deadline(timeout):
            with suppress(ConnectionError):  # The server closes idle connections.
                if self._connection and self._connection.reusable:
                    self._connection.request("GET", "/version")
                    return True
            self.close()
            tls = connect_control_plane(self._address, self._credentials, anonymous=True)
            self._connection = HttpConnection(tls)
            return True
        return False
