"""Released functions of the proxy that no rename can serve."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from kubegate.compat import warn
from proxy.backend import Backend
from proxy.choice import REVIVAL_GRACE, window_start
from proxy.health import BackendState, Health

# What the released functions gave a slow or unready backend. Any other had no grace.
UNREADY_GRACE = 0.7


def witness_from(other: Health, suspect: Health) -> float:
    """From when a probe of `other` counted against `suspect` in release 0.1.0."""
    if window_start(other, suspect) == math.inf:
        return math.inf
    answers = suspect.state in (BackendState.SLOW, BackendState.UNREADY)
    since = suspect.since + (UNREADY_GRACE if answers else 0.0)
    if other.flipped_at > suspect.flipped_at and suspect.state is not BackendState.STOPPING:
        return max(since, other.flipped_at + REVIVAL_GRACE)
    return since


def should_leave(health: Health, others: Iterable[Health]) -> bool:
    return any(other.probed_at >= witness_from(other, health) for other in others)


def leaves_at(health: Health, turn: float, move_within: float) -> float:
    return health.since + (turn * move_within if health.state is BackendState.STOPPING else 0.0)


def ensure_not_ourselves(self: Backend, timeout: float) -> None:
    if self.address.port == self.settings.listen.port:
        self.resolve(timeout)


class _ReleasedOwner:
    """Wraps an owner that has `opening_ended` in the place of `connect_ended`."""

    def __init__(self, owner: Any) -> None:
        self._owner, self.connect_ended = owner, owner.opening_ended

    def __getattr__(self, name: str) -> Any:
        return getattr(self._owner, name)


def make_hedged_connect(
    init: Callable[..., None], self: object, owner: Any, *rest: Any, **named: Any
) -> None:
    definers = (vars(each) for each in (owner, *type(owner).__mro__) if hasattr(each, "__dict__"))
    nearest = next((d for d in definers if "connect_ended" in d or "opening_ended" in d), None)
    if nearest is not None and "connect_ended" not in nearest:
        warn("Owner.opening_ended", "connect_ended")
        owner = _ReleasedOwner(owner)
    init(self, owner, *rest, **named)
