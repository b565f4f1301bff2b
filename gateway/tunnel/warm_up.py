"""The check of --await-agents: a new replica is not ready until the agents have found it."""

from collections.abc import Callable, Collection, Sized
from time import monotonic

import gevent

from kubegate.cluster.topology_sync import TopologySync
from kubegate.runtime.status import Check
from kubegate.runtime.text import short_list

STEP_SECONDS = 0.25
# With no link at all every webhook call would fail, and agents find a replica that cannot write
# its Lease only by chance. So it waits this many times as long.
WITHOUT_LINKS_FACTOR = 4


class WarmUp:
    """Passes for good once every Node is served, or `seconds` after the API server first answered.

    The time limit keeps a node that is down, or a cluster that has no agents yet, from holding the
    API server's pod back for ever. An API server that rejects our credential has not answered.
    """

    def __init__(
        self,
        seconds: float,
        sync: TopologySync,
        unserved: Callable[[], Collection[str]],
        links: Sized,
    ) -> None:
        self._seconds, self._sync, self._unserved, self._links = seconds, sync, unserved, links
        self._waits_for: str | None = "the API server"

    def run(self) -> None:
        """Return when the check passes."""
        while not (self._sync.synced or self._sync.forbidden):
            gevent.sleep(STEP_SECONDS)
        began = monotonic()
        while monotonic() - began < self._limit():
            if missing := self._unserved():
                self._waits_for = f"the agents of {short_list(missing)}"
            elif self._sync.synced:
                break
            gevent.sleep(STEP_SECONDS)
        self._waits_for = None

    def _limit(self) -> float:
        is_alone = self._sync.synced and not len(self._links)
        return self._seconds * (WITHOUT_LINKS_FACTOR if is_alone else 1)

    def check(self) -> Check:
        detail = f"waiting for {self._waits_for}" if self._waits_for else ""
        return Check("agents", not detail, detail)
