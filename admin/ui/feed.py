"""Keeps the latest view and the latest remote status, so that browsers add no load to a cluster."""

import time
from typing import Any, Protocol

import gevent
from gevent.event import Event

from admin.ui.cluster_page import ClusterPage
from admin.ui.remote import checked_report
from kubegate.view.model import ClusterView, PartName

# The pause between two views is twice what the last one took, within these bounds.
PAUSE_SECONDS = (2.0, 10.0)
IDLE_SECONDS = 90.0  # With no request for this long, the cluster is left alone until the next.
STATUS_SECONDS = (
    1.5  # Each keystroke of a search is a request. Within this time they share a status.
)


class Reader(Protocol):
    """What the feed needs of a ClusterReader."""

    def view(self) -> ClusterView: ...

    def daemon_status(self, node: str, part: PartName) -> dict[str, Any]: ...


class Feed:
    """Reads the cluster in `run`, for as long as somebody looks. `place` names the cluster."""

    def __init__(self, reader: Reader, place: str) -> None:
        self.place = place
        self.last_seen: ClusterPage | None = None
        """The last view that had any node in it."""
        self._reader = reader
        self._page: ClusterPage | None = None
        self._asked_at = time.monotonic()
        self._asked = Event()
        self._status: tuple[tuple[str, PartName], float, dict[str, Any]] | None = None

    def run(self) -> None:
        shortest, longest = PAUSE_SECONDS
        while True:
            began = time.monotonic()
            self._page = ClusterPage(self._reader.view(), self.place)
            if self._page.nodes:
                self.last_seen = self._page
            gevent.sleep(min(max(2 * (time.monotonic() - began), shortest), longest))
            if time.monotonic() - self._asked_at > IDLE_SECONDS:
                self._asked.clear()
                self._asked.wait()

    def latest(self) -> ClusterPage | None:
        """The last view, however old, or None before the first."""
        self._asked_at = time.monotonic()
        self._asked.set()
        return self._page

    def report_of(self, node: str, part: PartName) -> dict[str, Any]:
        """One daemon's status, fit for its page. Raises ViewError or ValueError."""
        if self._status is not None:
            key, fetched_at, report = self._status
            if key == (node, part) and time.monotonic() - fetched_at < STATUS_SECONDS:
                return report
        report = checked_report(self._reader.daemon_status(node, part), node, part)
        self._status = (node, part), time.monotonic(), report
        return report
