"""Where a new client goes, and when a held one is sent away."""

import math
import random
from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

from proxy.health import SERVING, UNKNOWN, Health, State

# One failed or slow probe moves nobody. This also lets a fault that all servers share, such as an
# etcd election, show on the others before any of them is taken for a better place.
UNREADY_GRACE = 0.7
# After an outage of all, the first to answer again is no witness until the rest had time to follow.
REVIVAL_GRACE = 3.0


class Candidate(Protocol):
    @property
    def health(self) -> Health: ...

    @property
    def is_balancer(self) -> bool: ...

    @property
    def load(self) -> int: ...


C = TypeVar("C", bound=Candidate)

_PREFERENCE = {state: rank for rank, state in enumerate(State)}


def choose(
    candidates: Sequence[C], rng: random.Random, awaited: Iterable[Candidate] = ()
) -> C | None:
    """The best place for a new client: the healthiest, then the emptiest, then any.

    The balancer comes after every control plane that serves and before those that do not.
    `awaited` have been asked and have not answered yet. While one of them is merely slow, the
    client is not offered to a worse place that might be quicker.
    """
    if any(other.health.state in SERVING for other in awaited):
        candidates = [c for c in candidates if c.health.state in SERVING and not c.is_balancer]

    def rank(candidate: C) -> tuple[bool, bool, int, int, float]:
        state = candidate.health.state
        serving = state in SERVING
        last = serving and candidate.is_balancer
        return not serving, last, _PREFERENCE[state], candidate.load, rng.random()

    return min(candidates, key=rank, default=None)


def worth_waiting(candidates: Sequence[Candidate]) -> bool:
    """Whether a control plane is about to be known, and none serves meanwhile.

    A client that arrives at boot would otherwise be tied to the balancer for good.
    """
    direct = (c for c in candidates if not c.is_balancer)
    if any(c.health.state in SERVING for c in direct):
        return False
    return any(c.health.state is State.CONNECTING for c in candidates)


def doubted(health: Health) -> bool:
    return health.state not in SERVING and health.state not in UNKNOWN


def should_leave(health: Health, others: Iterable[Health]) -> bool:
    """Whether this server's clients are better off elsewhere.

    That takes a witness: a server that answered a probe *sent after* this one fell into doubt.
    When the fault is ours (a stalled process, a congested or dead uplink) or everyone's, no witness
    turns up before the suspect's own answer does, and nothing is closed.
    """
    return any(other.vouched_at >= witness_from(other, health) for other in others)


def witness_from(other: Health, suspect: Health) -> float:
    """From when a probe of `other` counts against `suspect`. Infinite if none can."""
    # A slow or unready server still answers, so it is left only for one that is known to be better.
    unready = suspect.state in (State.SLOW, State.UNREADY)
    if not doubted(suspect) or other.state not in ({State.READY} if unready else SERVING):
        return math.inf
    since = suspect.since + (UNREADY_GRACE if unready else 0.0)
    if other.turned_at > suspect.turned_at and suspect.state is not State.STOPPING:
        return max(since, other.turned_at + REVIVAL_GRACE)
    return since


def leaves_at(health: Health, turn: float, move_within: float) -> float:
    """When a client whose `turn` is between 0 and 1 goes. Only a shutdown leaves time to queue."""
    return health.since + (turn * move_within if health.state is State.STOPPING else 0.0)
