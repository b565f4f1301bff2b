"""What the proxy believes about one control plane, as a function of reports and a clock."""

from dataclasses import dataclass
from enum import StrEnum

from kubegate.link.messages import Overdue

# A server that fails takes no new clients for a while after it is ready again. The time doubles
# with each further failure, so that one that flaps is left alone for longer and longer.
FIRST_PROBATION, LONGEST_PROBATION = 2.0, 60.0
# Failures further apart than this are not flapping.
FORGIVEN_AFTER = 300.0
# How much of a slow answer is remembered at the next one.
SLOWNESS_KEPT = 0.9


class State(StrEnum):
    """From the most promising place for a client to the least."""

    READY = "ready"
    RECOVERING = "recovering"  # Ready, but on probation after a failure.
    UNVERIFIED = "unverified"  # It answers, but will not tell us whether it is ready.
    STOPPING = "stopping"  # It has announced its shutdown and still serves.
    SLOW = "slow"  # Its /readyz is overdue, but it answers other requests.
    UNREADY = "unready"
    CONNECTING = "connecting"  # Nothing is known yet.
    STANDBY = "standby"  # The balancer, while nothing needs it.
    SILENT = "silent"  # A probe is overdue.
    REFUSED = "refused"  # A gate does not let this node in.
    UNREACHABLE = "unreachable"


SERVING = frozenset({State.READY, State.RECOVERING, State.UNVERIFIED})
ANSWERING = SERVING | {State.STOPPING, State.SLOW, State.UNREADY}
UNKNOWN = frozenset({State.CONNECTING, State.STANDBY})
_FAILURES = frozenset({State.UNREADY, State.REFUSED, State.UNREACHABLE})

OVERDUE = {
    Overdue.SLOW: (State.SLOW, "the API server's /readyz is overdue"),
    Overdue.SILENT: (State.SILENT, "the API server does not answer"),
}


@dataclass
class Health:
    since: float
    state: State = State.CONNECTING
    detail: str = ""
    turned_at: float = float("-inf")
    """When it last stopped serving, or began again."""
    vouched_at: float = float("-inf")
    """When the latest probe that was answered had been sent."""
    slowness: float = 0.0
    """The longest recent round trip, fading."""
    first_probation: float = FIRST_PROBATION
    _failures: int = 0
    _failed_at: float = float("-inf")
    _on_probation: bool = False

    def report(self, state: State, now: float, detail: str = "") -> bool:
        """Take in what was observed, and return whether the state changed."""
        if state in _FAILURES and (self.state in SERVING or self.state is State.SLOW):
            self.distrust(now)
        if state is State.READY and self._on_probation:
            self._on_probation = self.state is not State.RECOVERING or now < self.trusted_at
            state = State.RECOVERING if self._on_probation else State.READY
        self.detail = detail
        if state is self.state:
            return False
        if (state in SERVING) != (self.state in SERVING) and self.state not in UNKNOWN:
            self.turned_at = now
        self.state, self.since = state, now
        return True

    def answered(self, asked_at: float, now: float) -> None:
        self.vouched_at = max(self.vouched_at, asked_at)
        self.slowness = max(now - asked_at, self.slowness * SLOWNESS_KEPT)

    def distrust(self, now: float) -> None:
        """Count a failure. A late answer is not one until it has cost a client its connection."""
        if now - self._failed_at > FORGIVEN_AFTER:
            self._failures = 0
        self._failures = min(self._failures + 1, 16)
        self._failed_at = now
        self._on_probation = True

    @property
    def trusted_at(self) -> float:
        """When a recovering server counts as ready, if it does not fail again."""
        doubled = min(self.first_probation * 2.0 ** (self._failures - 1), LONGEST_PROBATION)
        return self.since + max(self.first_probation, doubled)

    def patience(self, least: float) -> float:
        """How long a probe may go unanswered. A slow path earns up to twice the usual time."""
        return min(max(least, 3 * self.slowness), 2 * least)
