"""Supervised greenlets: every crash is logged, and a long-lived task is restarted."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias, TypeVarTuple

import gevent
from gevent.event import AsyncResult

from kubegate.runtime import log
from kubegate.runtime.backoff import Backoff, TokenBucket

Arguments = TypeVarTuple("Arguments")
Greenlet: TypeAlias = "gevent.Greenlet[..., Any]"

# A task may crash this often in a minute. Past that, the daemon exits and is restarted.
MAX_CRASHES = 5
# The first and the longest pause before a crashed task runs again.
RESTART_SECONDS = (0.05, 1.0)
PEER_RESTART_SECONDS = (0.05, 10.0)
STOP_TIMEOUT = 2.0
_POLL_SECONDS = 0.02

_running_greenlets = 0


def spawn_job(name: str, work: Callable[[*Arguments], object], *args: *Arguments) -> Greenlet:
    """Run something short, such as one connection's set-up. A crash is logged, and ends only it."""
    job = gevent.spawn(_run_once, name, partial(work, *args))
    job.name = name
    return job


def _run_once(name: str, work: Callable[[], object]) -> bool:
    """Run the work, log a crash, and return whether it ended without one."""
    global _running_greenlets
    _running_greenlets += 1
    try:
        work()
    except (Exception, gevent.Timeout) as failure:  # noqa: TID251
        log.defect(name, failure)
        return False
    finally:
        _running_greenlets -= 1
    return True


def _restart_for_ever(name: str, work: Callable[[], object]) -> None:
    backoff = Backoff(*PEER_RESTART_SECONDS)
    while not _run_once(name, work):
        gevent.sleep(backoff.next())


def running_greenlets() -> int:
    """How many tasks and jobs are running. A count that only grows is a leak."""
    return _running_greenlets


def wait_until(condition: Callable[[], object], timeout: float) -> None:
    """Let the other greenlets run until the condition holds, or the time is up."""
    give_up_at = time.monotonic() + timeout
    while not condition() and time.monotonic() < give_up_at:
        gevent.sleep(_POLL_SECONDS)


class Tasks:
    """A daemon's long-lived greenlets. One that crashes is restarted, up to MAX_CRASHES."""

    def __init__(self) -> None:
        self.failure: AsyncResult[str] = AsyncResult()
        """Set to the name of a task that keeps crashing. The daemon must then exit."""
        self._running: set[Greenlet] = set()

    def spawn(self, name: str, work: Callable[[*Arguments], object], *args: *Arguments) -> Greenlet:
        """Run `work` until it returns, or until the greenlet is killed."""
        return self._track(name, gevent.spawn(self._supervise, name, partial(work, *args)))

    def spawn_for_peer(
        self, name: str, work: Callable[[*Arguments], object], *args: *Arguments
    ) -> Greenlet:
        """As `spawn`, for a task that serves one remote peer. Its crashes never end the daemon.

        The peer may be what provokes them, and a new process would only meet the same peer.
        """
        return self._track(name, gevent.spawn(_restart_for_ever, name, partial(work, *args)))

    def every(self, name: str, seconds: float, step: Callable[[], object]) -> Greenlet:
        """Run `step` now, and again `seconds` after each time that it ends."""

        def repeat() -> None:
            while True:
                step()
                gevent.sleep(seconds)

        return self.spawn(name, repeat)

    def stop(self) -> None:
        """Kill every task, and wait up to STOP_TIMEOUT for them to end."""
        running = list(self._running)
        gevent.killall(running, block=False)
        gevent.joinall(running, timeout=STOP_TIMEOUT)

    def _track(self, name: str, task: Greenlet) -> Greenlet:
        task.name = name
        self._running.add(task)
        task.rawlink(self._running.discard)
        return task

    def _supervise(self, name: str, work: Callable[[], object]) -> None:
        crashes = TokenBucket(rate=MAX_CRASHES / 60, burst=MAX_CRASHES)
        backoff = Backoff(*RESTART_SECONDS)
        while not _run_once(name, work):
            if not crashes.take(time.monotonic()):
                self.failure.set(name)
                return
            gevent.sleep(backoff.next())
