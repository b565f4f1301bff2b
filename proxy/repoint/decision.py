"""Whether to move the kubelet, as a function of what works and a clock."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from proxy.repoint.edit import Endpoint

# A path that keeps flapping must not keep restarting the kubelet. Moving a kubelet that works
# stops first, which leaves restarts in hand for one that is cut off.
RESTART_WINDOW = 3600.0
MAX_ELECTIVE_RESTARTS = 5
MAX_RESTARTS = 10


class Outcome(StrEnum):
    """Each completes the sentence "The kubelet is"."""

    ON_PROXY = "on the proxy"
    ON_ORIGINAL = "on the original server, because the proxy does not work"
    TO_PROXY = "now on the proxy"
    TO_ORIGINAL = "now back on the original server"
    FINISH = "restarted, to finish an interrupted change"
    BOTH_DOWN = "left as it is, because no path works"
    HELD_BACK = "left as it is, because it has been restarted too often"
    CONTROL_PLANE = "left alone, because this node is a control plane"

    @property
    def ok(self) -> bool:
        return self not in (Outcome.BOTH_DOWN, Outcome.HELD_BACK)


@dataclass(frozen=True)
class Situation:
    current: Endpoint
    """What the kubeconfig says."""
    on_proxy: bool
    proxy: Endpoint
    original: Endpoint | None
    restart_owed: bool = False
    """The kubeconfig was changed, and the kubelet has not been restarted since."""
    restarts: Sequence[float] = ()


@dataclass(frozen=True)
class Decision:
    outcome: Outcome
    target: Endpoint | None = None
    """Where to restart the kubelet; None to leave it running."""


def recent(restarts: Sequence[float], now: float) -> tuple[float, ...]:
    """The restarts that still count. A clock that was set back does not keep them for ever."""
    return tuple(at for at in restarts if abs(now - at) < RESTART_WINDOW)


def decide(situation: Situation, works: Callable[[Endpoint], bool], now: float) -> Decision:
    """`works` is asked only about the paths that matter."""
    current = situation.current
    target = _best_path(situation, works)
    if target is None:
        return Decision(Outcome.BOTH_DOWN)
    if target == current and not situation.restart_owed:
        return Decision(Outcome.ON_PROXY if situation.on_proxy else Outcome.ON_ORIGINAL)
    restarts = len(recent(situation.restarts, now))
    # A dark path takes long to fail, so the current one is asked only if its answer matters.
    if restarts >= MAX_RESTARTS or (
        restarts >= MAX_ELECTIVE_RESTARTS and target != current and works(current)
    ):
        return Decision(Outcome.HELD_BACK)
    if target == current:
        return Decision(Outcome.FINISH, target)
    return Decision(Outcome.TO_PROXY if target == situation.proxy else Outcome.TO_ORIGINAL, target)


def _best_path(situation: Situation, works: Callable[[Endpoint], bool]) -> Endpoint | None:
    # A kubeconfig that reaches the proxy in its own words is not worth a restart.
    as_written = situation.current if situation.on_proxy else None
    paths = (as_written, situation.proxy, situation.original)
    return next((path for path in paths if path is not None and works(path)), None)
