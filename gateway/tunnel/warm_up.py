"""The check of --await-agents: a new replica is not ready until the agents have found it."""

from collections.abc import Callable, Collection
from time import monotonic

import gevent

from kubegate.cluster.topology_sync import TopologySync
from kubegate.runtime.status import Check
from kubegate.runtime.text import short_list

STEP_SECONDS = 0.25


class WarmUp:
    """Passes for good once every Node is served, or `seconds` after the API server first answered.

    The time limit keeps a node that is down, or a cluster that has no agents yet, from holding the
    API server's pod back for ever.
    """

    def __init__(
        self, seconds: float, sync: TopologySync, unserved: Callable[[], Collection[str]]
    ) -> None:
        self._seconds, self._sync, self._unserved = seconds, sync, unserved
        self._waits_for: str | None = "the API server"

    def run(self) -> None:
        """Return when the check passes."""
        while not (self._sync.synced or self._sync.refused):
            gevent.sleep(STEP_SECONDS)
        give_up_at = monotonic() + self._seconds
        while monotonic() < give_up_at:
            if missing := self._unserved():
                self._waits_for = f"the agents of {short_list(missing)}"
            elif self._sync.synced:
                break
            gevent.sleep(STEP_SECONDS)
        self._waits_for = None

    def check(self) -> Check:
        detail = f"waiting for {self._waits_for}" if self._waits_for else ""
        return Check("agents", not detail, detail)
