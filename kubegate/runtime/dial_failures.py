"""Counts the dials that have failed in a row, for the tunnel's and the agent's warnings."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

# One or two failures are a pod that restarts. From here on, they are worth a warning.
MIN_FAILURES = 3
# A run that no dial has continued or ended is reported for this long. Pods come and go, whereas a
# kubelet that could not be reached most likely still cannot.
KUBELET_MEMORY_SECONDS = 600.0
MEMORY_SECONDS = 120.0
MAX_RUNS = 20_000  # Three routes to each of 5,000 nodes, and room to spare.

UNROUTED = "unrouted"  # In place of a route. The run is then of one target, and not of a node.

_Key: TypeAlias = tuple[str | None, str]
_TARGETS = {
    "kubelet": "the kubelet of {}",
    "node": "host ports of {}",
    "pod": "pods on {}",
    "service": "Services",
    UNROUTED: "{}",
}
_CURES = {
    "kubelet": "Check `systemctl status kubelet` on {}, and the agent's --kubelet.",
    "node": "Check that the hostNetwork pod on {} runs, and declares the port.",
    "pod": "Check that the pod on {} runs and listens, and that no network policy shuts nodes out.",
    "service": "Check that the Service has ready endpoints, and that kube-proxy runs.",
    UNROUTED: "Correct the Node or range that the cause names, or whatever asks for that target.",
}


@dataclass(frozen=True, slots=True)
class FailureRun:
    """The dials of one route to one node that have failed since the last success."""

    node: str | None
    route: str
    count: int
    error: str
    """The latest one's."""
    last_at: float

    def __str__(self) -> str:
        target = _TARGETS[self.route].format(self.node or "other nodes")
        return f"the last {self.count:,} dials to {target} failed: {self.error}"

    @property
    def cure(self) -> str:
        return _CURES[self.route].format(self.node or "that node")

    @property
    def to_kubelet(self) -> bool:
        return self.route == "kubelet"


class FailureRuns:
    """The current run of each node and route. Times are monotonic."""

    def __init__(self) -> None:
        self._runs: dict[_Key, FailureRun] = {}

    def succeeded(self, node: str | None, route: str) -> None:
        self._runs.pop((node, route), None)

    def failed(self, node: str | None, route: str, error: str, now: float) -> None:
        earlier = self._runs.pop((node, route), None)
        count = earlier.count + 1 if earlier and _is_recent(earlier, now) else 1
        self._runs[node, route] = FailureRun(node, route, count, error, now)
        if len(self._runs) > MAX_RUNS:
            del self._runs[next(iter(self._runs))]

    def current(self, now: float) -> Iterator[FailureRun]:
        """The runs that are long and recent enough to report, the latest first."""
        runs = reversed(self._runs.values())
        return (run for run in runs if run.count >= MIN_FAILURES and _is_recent(run, now))


def _is_recent(run: FailureRun, now: float) -> bool:
    return now - run.last_at < (KUBELET_MEMORY_SECONDS if run.to_kubelet else MEMORY_SECONDS)
