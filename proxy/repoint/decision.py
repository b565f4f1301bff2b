"""Decides whether to move the kubelet, from which paths work and the time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from proxy.repoint.edit import ServerConfig

# Limits on kubelet restarts within the window, so that a flapping path cannot cause them for ever.
# A kubelet that still works has the lower limit, which keeps the rest for one that is cut off.
RESTART_WINDOW = 3600.0
MAX_ELECTIVE_RESTARTS = 5
MAX_RESTARTS = 10


class RoundOutcome(StrEnum):
    """How a round ended. Each value completes the sentence "The kubelet is"."""

    ON_PROXY = "on the proxy"
    ON_ORIGINAL = "on the original server, because the proxy does not work"
    TO_PROXY = "now on the proxy"
    TO_ORIGINAL = "now back on the original server"
    FINISH = "restarted, to finish an interrupted change"
    BOTH_DOWN = "left as it is, because no path works"
    HELD_BACK = "left as it is, because it has been restarted too often"
    CONTROL_PLANE = "left alone, because this node is a control plane"
    SERVER_BUSY = "left as it is, because the API server is too busy to tell which path works"
    REVERTED = "on the original server, because it sent no heartbeat through the proxy"
    PROXY_LEAVING = "left as it is, because setup is removing the proxy"
    NO_HEARTBEAT = "restarted, but has sent no heartbeat since"

    @property
    def ok(self) -> bool:
        return self not in (
            RoundOutcome.BOTH_DOWN,
            RoundOutcome.HELD_BACK,
            RoundOutcome.SERVER_BUSY,
            RoundOutcome.REVERTED,
            RoundOutcome.NO_HEARTBEAT,
        )


@dataclass(frozen=True)
class KubeletState:
    """What the kubeconfig and the record say at the start of a round."""

    current: ServerConfig
    """What the kubeconfig says."""
    on_proxy: bool
    proxy: ServerConfig
    original: ServerConfig | None
    restart_owed: bool = False
    """The kubeconfig was changed, and the kubelet has not been restarted since."""
    restarts: Sequence[float] = ()
    reverted_at: float | None = None
    """When the kubelet was last taken off the proxy for sending no heartbeat through it."""


@dataclass(frozen=True)
class MoveDecision:
    """What a round is to do."""

    outcome: RoundOutcome
    target: ServerConfig | None = None
    """Where to restart the kubelet; None to leave it running."""


def recent(restarts: Sequence[float], now: float) -> tuple[float, ...]:
    """The restarts that still count. A clock that was set back does not keep them for ever."""
    return tuple(at for at in restarts if abs(now - at) < RESTART_WINDOW)


def decide(
    state: KubeletState, works: Callable[[ServerConfig], bool | None], now: float
) -> MoveDecision:
    """Choose the first path that works, unless the kubelet has been restarted too often.

    `works` is asked only about the paths that matter. If it cannot tell, nothing moves.
    """
    current, reverted_at = state.current, state.reverted_at
    avoid_proxy = reverted_at is not None and bool(recent([reverted_at], now))
    for target in _preferred_paths(state, avoid_proxy):
        if (verdict := works(target)) is not False:
            break
    else:
        return MoveDecision(RoundOutcome.BOTH_DOWN)
    if verdict is None:
        return MoveDecision(RoundOutcome.SERVER_BUSY)
    if target == current and not state.restart_owed:
        on_original = RoundOutcome.REVERTED if avoid_proxy else RoundOutcome.ON_ORIGINAL
        return MoveDecision(RoundOutcome.ON_PROXY if state.on_proxy else on_original)
    restarts = len(recent(state.restarts, now))
    # A dark path takes long to fail, so the current one is asked only if its answer matters.
    if restarts >= MAX_RESTARTS or (
        restarts >= MAX_ELECTIVE_RESTARTS and target != current and works(current) is not False
    ):
        return MoveDecision(RoundOutcome.HELD_BACK)
    if target == current:
        return MoveDecision(RoundOutcome.FINISH, target)
    return MoveDecision(
        RoundOutcome.TO_PROXY if target == state.proxy else RoundOutcome.TO_ORIGINAL, target
    )


def _preferred_paths(state: KubeletState, avoid_proxy: bool) -> list[ServerConfig]:
    paths = [state.proxy]
    if state.original is not None:
        paths.insert(0 if avoid_proxy else 1, state.original)
    # A kubeconfig that spells the proxy's address differently is not worth a restart. One that
    # also names a web proxy is, since that would dial its own loopback.
    if state.on_proxy and state.current.proxy_url is None:
        paths.insert(0, state.current)
    return paths
