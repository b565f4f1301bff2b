"""The proxy's decisions: where a new client goes, and when a held one is closed.

A closed client reconnects, and a kubelet then lists everything again. A whole fleet doing that at
once can overload the control planes that are left. So clients are closed at once only when their
backend is down. Otherwise each waits out a grace, and then its own random share of a window.
"""

import math
import random
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple, Protocol, TypeVar

from proxy.health import GRACE, SERVING, SUSPECT, BackendState, Health

# After the grace, a fleet leaves over this long: a third of it each second. With the wait for the
# next probe, all have left within 6 s.
MOVE_WINDOW = 3.0
# After an outage of all, the first to answer again is no alternative until the rest could follow.
REVIVAL_GRACE = 3.0
# A slow backend is left only for one that has answered in time for this long.
STEADY_SECONDS = 10.0
# A connection that was opened just after a move stays until this long after that move. With one
# more window, a kubelet that is unlucky twice still renews its 40 s lease.
HOLD_DOWN = 10.0
# An alternative must have answered a probe that was sent at most this long before the move.
PROBE_FRESHNESS = 0.5
# A backend must stay down this long after an alternative has answered. If our own network was at
# fault and has just come back, both answer in that time.
DOWN_CONFIRMATION = 0.1


class Candidate(Protocol):
    """What `choose` needs to know of a backend."""

    @property
    def health(self) -> Health: ...

    @property
    def is_balancer(self) -> bool: ...

    @property
    def load(self) -> int: ...


class MoveSlot(NamedTuple):
    """One client's place in a move."""

    share: float = 0.0
    """How far into the window it leaves, between 0 and 1."""
    not_before: float = -math.inf
    """When its hold-down ends."""


C = TypeVar("C", bound=Candidate)

_PREFERENCE = {state: rank for rank, state in enumerate(BackendState)}


# New clients


def choose(
    candidates: Sequence[C],
    rng: random.Random,
    awaited: Iterable[Candidate] = (),
    second_tries: Container[Candidate] = (),
) -> C | None:
    """The best backend for a new client: the healthiest, then the emptiest, then any.

    The balancer comes after every control plane that serves and before those that do not.
    `awaited` have been asked and have not answered yet. While one of them is merely slow, the
    client is not offered to a worse backend that might be quicker. Those in `second_tries` have
    failed this client by one route, and come after the others that serve.
    """
    if any(other.health.state in SERVING for other in awaited):
        candidates = [c for c in candidates if c.health.state in SERVING and not c.is_balancer]

    def rank(candidate: C) -> tuple[bool, bool, bool, int, int, float]:
        state = candidate.health.state
        serving = state in SERVING
        last = serving and candidate.is_balancer
        again = candidate in second_tries
        return not serving, last, again, _PREFERENCE[state], candidate.load, rng.random()

    return min(candidates, key=rank, default=None)


def worth_waiting(candidates: Sequence[Candidate]) -> bool:
    """Whether a control plane is about to be known, and none serves meanwhile.

    A client that arrives at boot would otherwise be tied to the balancer for good.
    """
    direct = (c for c in candidates if not c.is_balancer)
    if any(c.health.state in SERVING for c in direct):
        return False
    return any(c.health.state is BackendState.CONNECTING for c in candidates)


# Held clients


def is_suspect(health: Health) -> bool:
    """Whether something is known to be wrong with the backend."""
    return health.state in SUSPECT


def window_start(other: Health, suspect: Health) -> float:
    """When clients may begin to leave `suspect` for `other`. Infinite if `other` is no better."""
    # A slow or unready server still answers, so it is left only for one that is known to be better.
    answers = suspect.state in (BackendState.SLOW, BackendState.UNREADY)
    if not is_suspect(suspect) or other.state not in ({BackendState.READY} if answers else SERVING):
        return math.inf
    if suspect.state is BackendState.STOPPING:
        return max(suspect.failing_since, other.serving_since)
    start = suspect.failing_since + GRACE if suspect.down_since is None else suspect.down_since
    start = max(start, other.serving_since)
    if other.flipped_at > suspect.flipped_at:
        start = max(start, other.flipped_at + REVIVAL_GRACE)
    ready_since = other.since if other.state is BackendState.READY else math.inf
    steady_since = max(ready_since, other.flipped_at + STEADY_SECONDS)
    if suspect.state is BackendState.UNREADY:
        return max(start, ready_since)
    if suspect.state is BackendState.SLOW:
        return max(start, steady_since)
    if suspect.down_since is not None:
        return start
    # If its clients were held while it still answered, their window opens only now. One dated in
    # the past would let a whole fleet go at once.
    return max(start, min(steady_since, suspect.since))


def move_time(suspect: Health, other: Health, slot: MoveSlot, move_within: float) -> float:
    """When the client in `slot` is due to leave `suspect` for `other`."""
    start = window_start(other, suspect)
    if suspect.down_since is not None:
        return start
    if suspect.state is BackendState.STOPPING:
        return start + slot.share * move_within
    return max(start, slot.not_before) + slot.share * MOVE_WINDOW


def probe_needed_from(suspect: Health, due: float) -> float:
    """From when a probe of an alternative counts toward a move that is due at `due`."""
    if suspect.down_since is not None:
        return due
    return max(due - PROBE_FRESHNESS, suspect.failing_since)


def should_move(
    suspect: Health, others: Iterable[Health], slot: MoveSlot, move_within: float, now: float
) -> bool:
    """Whether the client in `slot` is to be closed now.

    Its time must have come, and an alternative must have answered a fresh probe. When the fault is
    ours (a stalled process, a congested or dead uplink) or everyone's, no such answer arrives
    before the suspect's own does, and nothing is closed.
    """

    def is_better(other: Health) -> bool:
        due = move_time(suspect, other, slot, move_within)
        fresh = probe_needed_from(suspect, due)
        if suspect.down_since is not None:
            return other.answered_between(fresh, now - DOWN_CONFIRMATION)
        return due <= now and other.probed_at >= fresh

    return any(map(is_better, others))


def should_probe(
    suspect: Health, other: Health, slot: MoveSlot, move_within: float, now: float
) -> bool:
    """Whether the move of the client in `slot` waits for a fresh probe of `other`."""
    fresh = probe_needed_from(suspect, move_time(suspect, other, slot, move_within))
    return other.probed_at < fresh <= now
