"""Where a new client goes, and when a held one is sent away."""

import random
from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

from proxy.health import SERVING, Health, State

# One failed probe moves nobody. This also lets a fault that all servers share, such as an etcd
# election, show on the others before any of them is taken for a better place.
UNREADY_GRACE = 0.7


class Candidate(Protocol):
    @property
    def health(self) -> Health: ...

    @property
    def is_balancer(self) -> bool: ...

    @property
    def load(self) -> int: ...


C = TypeVar("C", bound=Candidate)

_PREFERENCE = {state: rank for rank, state in enumerate(State)}


def choose(candidates: Sequence[C], rng: random.Random) -> C | None:
    """The best place for a new client: the healthiest, then the emptiest, then any.

    The balancer comes after every control plane that serves and before those that do not.
    """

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


def doubted_since(health: Health) -> float | None:
    """From when another server's answer counts against this one; None if it is not in doubt."""
    if health.state in SERVING or health.state is State.CONNECTING:
        return None
    return health.since + (UNREADY_GRACE if health.state is State.UNREADY else 0.0)


def should_leave(health: Health, others: Iterable[Health]) -> bool:
    """Whether this server's clients are better off elsewhere.

    That takes a witness: a server that answered a probe *sent after* this one fell into doubt.
    When the fault is ours (a stalled process, a congested or dead uplink) or everyone's, no witness
    turns up before the suspect's own answer does, and nothing is closed.
    """
    since = doubted_since(health)
    if since is None:
        return False
    # An unready server still answers, so it is left only for one that is known to be better.
    good_enough = {State.READY} if health.state is State.UNREADY else SERVING
    return any(other.state in good_enough and other.vouched_at >= since for other in others)
