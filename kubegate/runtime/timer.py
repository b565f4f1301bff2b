"""A timer on the event loop, for code that runs in callbacks and has no greenlet to sleep in."""

from collections.abc import Callable
from typing import Any, TypeVarTuple

import gevent

Arguments = TypeVarTuple("Arguments")


class Timer:
    """Holds at most one pending call.

    Use this and not `loop.timer`. On libuv, which is gevent's loop on Windows, a watcher that is
    dropped without `close` stays in the loop's list after it is freed, and corrupts memory.
    """

    __slots__ = ("_watcher",)

    def __init__(self) -> None:
        self._watcher: Any = None

    @property
    def pending(self) -> bool:
        return self._watcher is not None

    def start(
        self, seconds: float, callback: Callable[[*Arguments], object], *args: *Arguments
    ) -> None:
        """Call `callback(*args)` on the loop, `seconds` from now, in place of any pending call."""
        self.cancel()
        self._watcher = gevent.get_hub().loop.timer(seconds)
        self._watcher.start(self._fire, callback, args, update=True)

    def cancel(self) -> None:
        if self._watcher is not None:
            self._watcher.close()
            self._watcher = None

    def _fire(self, callback: Callable[..., object], args: tuple[object, ...]) -> None:
        self.cancel()
        callback(*args)
