"""Calls that can block for ever, run in threads so that the event loop never waits for them.

A thread that hangs in the kernel cannot be interrupted. So each call has a label that names its
file or host, and one label never takes more than one thread: a hung file holds up no other.
"""

import errno
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from time import monotonic
from typing import Any, TypeVar, TypeVarTuple, cast

from gevent.event import Event
from gevent.threadpool import ThreadPool

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# More than the files that any daemon uses, and as many as the control planes that a node knows.
MAX_THREADS = 64
IDLE_THREAD_SECONDS = 10.0
# A busy disk can take a second or two for an fsync. A call that takes this long is reported.
STALLED_SECONDS = 5.0


@dataclass
class _Call:
    work: Callable[..., object]
    args: tuple[object, ...]
    started_at: float = field(default_factory=monotonic)
    done: Event = field(default_factory=Event)
    result: object = None
    error: Exception | None = None

    def run(self) -> None:
        try:
            self.result = self.work(*self.args)
        except Exception as error:  # gevent would report it as a crash of the pool.
            self.error = error


class Threads(threading.local):
    """A pool for one kind of blocking call. Each thread that runs an event loop has its own."""

    def __init__(self) -> None:
        self._calls: dict[str, _Call] = {}

    def call(
        self, label: str, work: Callable[[*Arguments], T], *args: *Arguments, timeout: float | None
    ) -> T:
        """Run `work(*args)` in a thread, and return or raise what it does. Only the caller waits.

        `label` says what the call does to what, as in "reading /etc/hosts". Calls with one label
        take turns, and equal ones share one run. After `timeout` this raises TimeoutError while the
        work goes on; pass None under a deadline of the caller's. `work` must not use gevent.
        """
        began = monotonic()

        def wait_for(call: _Call) -> None:
            left = None if timeout is None else max(0.0, began + timeout - monotonic())
            if not call.done.wait(left):
                raise TimeoutError(errno.ETIMEDOUT, f"no answer within {timeout:g} s")

        while True:
            call = self._calls.get(label)
            if call is None and len(self._calls) < MAX_THREADS:
                call = self._start(label, _Call(work, args))
            if call is not None and (call.work, call.args) == (work, args):
                break
            wait_for(call or next(reversed(self._calls.values())))  # The newest is least stuck.
        wait_for(call)
        if call.error is not None:
            raise call.error
        return cast(T, call.result)

    def is_busy(self, label: str) -> bool:
        return label in self._calls

    def stalled(self) -> list[str]:
        """The labels of the calls that have been running for STALLED_SECONDS."""
        since = monotonic() - STALLED_SECONDS
        return [label for label, call in self._calls.items() if call.started_at <= since]

    @cached_property
    def _pool(self) -> ThreadPool:
        # Twice the bound, so that `spawn` never waits for a thread that is about to be free.
        return ThreadPool(2 * MAX_THREADS, idle_task_timeout=IDLE_THREAD_SECONDS)  # type: ignore[arg-type]

    def _start(self, label: str, call: _Call) -> _Call:
        def finish(_: Any) -> None:
            del self._calls[label]
            call.done.set()

        self._pool.spawn(call.run).rawlink(finish)
        self._calls[label] = call
        return call


DISK = Threads()
LOOKUPS = Threads()


def stalled_calls() -> list[str]:
    return [*DISK.stalled(), *LOOKUPS.stalled()]
