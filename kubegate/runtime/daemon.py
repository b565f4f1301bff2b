"""Runs a daemon: start, serve until a signal, drain, exit."""

import signal
import sys
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, Protocol

import gevent
from gevent.event import Event
from prometheus_client import CollectorRegistry

from kubegate import __version__
from kubegate.runtime import files, log, memory, state
from kubegate.runtime.backoff import Backoff
from kubegate.runtime.status import Check, Status
from kubegate.runtime.systemd import Notifier
from kubegate.runtime.tasks import Tasks, spawn_job

NOTIFY_RETRY_SECONDS = (0.1, 10.0)


class Daemon(Protocol):
    """What `run` and the admin app need from a daemon."""

    @property
    def name(self) -> str: ...

    @property
    def registry(self) -> CollectorRegistry: ...

    def start(self, tasks: Tasks) -> None:
        """Begin serving, without waiting for anything. Raises SettingError."""

    def drain(self) -> None:
        """Take no new work, and return when the open work has ended or its time is up."""

    def checks(self) -> Sequence[Check]:
        """The conditions of readiness. It must be cheap, since every probe calls it."""

    def status(self) -> Status: ...


def run(daemon: Daemon, *also_start: Callable[[Tasks], object]) -> int:
    """Run until SIGTERM or SIGINT, and return the exit code. A second signal cuts the drain short.

    Each of `also_start` is called after the daemon's own `start`, for what runs beside it.
    """
    with log.queued(), state.saving_in_background():
        return _run(daemon, also_start)


def _run(daemon: Daemon, also_start: Sequence[Callable[[Tasks], object]]) -> int:
    tasks, notifier, signalled = Tasks(), Notifier(), Event()
    _prepare_process(tasks)
    for number in (signal.SIGTERM, signal.SIGINT):
        gevent.signal_handler(number, signalled.set).ref = True  # Or an idle loop would end.
    files.poll_files(files.FIRST_POLL_WAIT_SECONDS)
    tasks.every("poll files", files.POLL_SECONDS, files.poll_files)
    for start in (daemon.start, *also_start):
        start(tasks)
    memory.collect_regularly(tasks)
    log.info("started", daemon=daemon.name, version=__version__)
    if not notifier.send("READY=1"):
        tasks.spawn("notify systemd", _keep_announcing_readiness, notifier)
    if notifier.watchdog_seconds:
        tasks.every("watchdog", notifier.watchdog_seconds / 3, lambda: notifier.send("WATCHDOG=1"))

    interruptions: list[Any] = [signalled, tasks.failure]
    gevent.wait(interruptions, count=1)
    if not tasks.failure.ready():
        signalled.clear()
        log.info("draining")
        notifier.send("STOPPING=1")
        gevent.wait([spawn_job("drain", daemon.drain), *interruptions], count=1)
    tasks.stop()
    if tasks.failure.ready():
        log.error("exiting after an unexpected error", task=tasks.failure.get())
        return 1
    log.info("stopped")
    return 0


def _keep_announcing_readiness(notifier: Notifier) -> None:
    """Repeat READY=1 while systemd's queue is full. Without it the unit's start would time out."""
    backoff = Backoff(*NOTIFY_RETRY_SECONDS)
    gevent.sleep(backoff.next())
    while not notifier.send("READY=1"):
        gevent.sleep(backoff.next())


def raise_descriptor_limit() -> None:
    """Raise this process's limit on open descriptors to the hard limit."""
    import resource  # Here, since Windows has none.

    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _prepare_process(tasks: Tasks) -> None:
    if sys.platform == "linux":  # macOS refuses its own hard limit.
        raise_descriptor_limit()
    memory.tune_allocators(tasks)
    gevent.config.track_greenlet_tree = False  # It records a stack for every greenlet spawned.

    def on_stray_error(
        context: object,
        kind: type[BaseException] | None,
        failure: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        # gevent would print it and carry on, with that greenlet or watcher gone for good.
        if failure is not None:
            log.defect("event loop", failure)
        tasks.failure.set("event loop")

    gevent.get_hub().print_exception = on_stray_error  # type: ignore[method-assign,assignment]
