"""A backend's state and its transitions, as a function of observations and a clock.

`Health.report` is the only writer. The new state is the observed one, with two exceptions:

    observed   while                             becomes
    READY      on probation after a failure      RECOVERING, until `trusted_at`
    a failure  it was serving, or SLOW           that failure, and a probation begins
"""

import math
from collections import deque
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Self

from kubegate.link.messages import Overdue

# A server that fails takes no new clients for a while after it is ready again. The time doubles
# with each further failure, so that one that flaps is left alone for longer and longer.
FIRST_PROBATION, LONGEST_PROBATION = 2.0, 60.0
# Failures further apart than this are not flapping.
FAILURE_MEMORY = 300.0
# Each answered probe multiplies the remembered round trip by this.
ROUND_TRIP_DECAY = 0.9
# A backend whose host is up keeps its clients this long after a probe that went wrong was sent.
# That covers a pause of 2 s and the backlog that follows it.
GRACE = 2.3
# Probes come at most ten a second, and no decision looks back further than a second.
REMEMBERED_PROBES = 16


class BackendState(StrEnum):
    """What is known of a backend, from the most promising for a new client to the least."""

    READY = "ready"
    RECOVERING = "recovering"  # Ready, but on probation after a failure.
    UNVERIFIED = "unverified"  # It answers, but will not tell us whether it is ready.
    STOPPING = "stopping"  # It has announced its shutdown and still serves.
    SLOW = "slow"  # Its /readyz is overdue, but it answers other requests.
    UNREADY = "unready"
    CONNECTING = "connecting"  # Nothing is known yet.
    STANDBY = "standby"  # The balancer, while nothing needs it.
    SILENT = "silent"  # A probe is overdue, and nothing else is answered either.
    REFUSED = "refused"  # A gate does not let this node in.
    UNREACHABLE = "unreachable"


SERVING = frozenset({BackendState.READY, BackendState.RECOVERING, BackendState.UNVERIFIED})
ANSWERING = SERVING | {BackendState.STOPPING, BackendState.SLOW, BackendState.UNREADY}
UNKNOWN = frozenset({BackendState.CONNECTING, BackendState.STANDBY})
SUSPECT = frozenset(BackendState) - SERVING - UNKNOWN
_FAILURES = frozenset({BackendState.UNREADY, BackendState.REFUSED, BackendState.UNREACHABLE})

OVERDUE = {
    Overdue.SLOW: (BackendState.SLOW, "the API server's /readyz is overdue"),
    Overdue.SILENT: (BackendState.SILENT, "the API server does not answer"),
}


@dataclass
class Health:
    """One backend's state, with the history that decisions need. Times are monotonic."""

    since: float
    """When the state last changed."""
    state: BackendState = BackendState.CONNECTING
    detail: str = ""
    flipped_at: float = -math.inf
    """When it last went from serving to suspect, or back."""
    probed_at: float = -math.inf
    """When the latest probe that was answered had been sent."""
    round_trip: float = 0.0
    """The longest recent round trip of a probe. It decays with each answer."""
    first_probation: float = FIRST_PROBATION
    _failures: int = 0
    _failed_at: float = -math.inf
    _on_probation: bool = False
    failing_since: float = field(init=False)
    """While suspect: when the trouble began, whichever suspect states it has passed through."""
    down_since: float | None = None
    """Since when its host has been dark or its port closed. None if a pause could explain it."""
    serving_since: float = -math.inf
    _answers: deque[tuple[float, float]] = field(
        default_factory=lambda: deque(maxlen=REMEMBERED_PROBES)
    )
    _previous: BackendState = BackendState.CONNECTING

    def __post_init__(self) -> None:
        self.failing_since = self.since

    def copy(self) -> Self:
        twin = replace(self, _answers=self._answers.copy())
        twin.failing_since = self.failing_since
        return twin

    def report(
        self,
        state: BackendState,
        now: float,
        detail: str = "",
        *,
        waited: float = 0.0,
        down: bool = False,
    ) -> bool:
        """Take in an observed state, and return whether the state changed.

        `waited` is the age of the probe that is overdue. `down` is as for `down_since`.
        """
        if state in _FAILURES and (self.state in SERVING or self.state is BackendState.SLOW):
            self.count_failure(now)
        if state is BackendState.READY and self._on_probation:
            if self.state is BackendState.RECOVERING and now >= self.trusted_at:
                self._on_probation = False
            else:
                state = BackendState.RECOVERING
        self.detail = detail
        if not down or self.down_since is None:
            self.down_since = now if down else None
        if state is self.state:
            return False
        if state in SUSPECT and self.state not in SUSPECT and not self._resumes(state, now):
            self.failing_since = now - min(waited, GRACE)
        if state in SERVING and self.state not in SERVING:
            self.serving_since = now
        if (state in SERVING) != (self.state in SERVING) and self.state not in UNKNOWN:
            self.flipped_at = now
        self._previous, self.state, self.since = self.state, state, now
        return True

    def _resumes(self, state: BackendState, now: float) -> bool:
        """Whether the same trouble goes on, after a few answers such as 429 that said nothing."""
        brief = self.state is BackendState.UNVERIFIED and now - self.since < GRACE
        return brief and state is self._previous and state in ANSWERING

    def answered(self, asked_at: float, now: float) -> None:
        """Note that a probe was answered, whatever the answer said."""
        self.probed_at = max(self.probed_at, asked_at)
        self.round_trip = max(now - asked_at, self.round_trip * ROUND_TRIP_DECAY)
        self._answers.append((asked_at, now))

    def answered_between(self, start: float, end: float) -> bool:
        """Whether a recent probe was both sent and answered within these times."""
        return any(start <= asked_at and at <= end for asked_at, at in self._answers)

    def count_failure(self, now: float) -> None:
        """Begin a probation. A late answer counts only once it has cost a client its connection."""
        if now - self._failed_at > FAILURE_MEMORY:
            self._failures = 0
        self._failures = min(self._failures + 1, 16)
        self._failed_at = now
        self._on_probation = True

    @property
    def failure_counted(self) -> bool:
        """Whether the present trouble has already been counted as a failure."""
        return self._failed_at >= self.failing_since

    @property
    def trusted_at(self) -> float:
        """When a recovering server counts as ready, if it does not fail again."""
        doubled = min(self.first_probation * 2.0 ** (self._failures - 1), LONGEST_PROBATION)
        return self.since + max(self.first_probation, doubled)

    def probe_timeout(self, least: float) -> float:
        """How long a probe may go unanswered: `least`, or up to twice that on a slow path."""
        return min(max(least, 3 * self.round_trip), 2 * least)
