"""The main process's further workers: starts them, replaces them and gathers their reports."""

import os
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import gevent
from gevent import subprocess
from gevent.event import Event

from gateway.gate import worker
from gateway.gate.engine import Departure
from gateway.gate.report import Report
from gateway.gate.settings import Settings
from kubegate.runtime import log
from kubegate.runtime.backoff import Backoff
from kubegate.runtime.errors import describe
from kubegate.runtime.status import Row, Timeline
from kubegate.runtime.tasks import Greenlet, Tasks
from kubegate.wire.address import IPAddress
from kubegate.wire.sockets import deadline

REPORT_SECONDS = 2.0  # What a killed worker counted since its last report is lost.
FRESH_REPORT_SECONDS = 1.0  # After this a scrape makes do with a worker's last report.
HUNG_SECONDS = 15.0
START_SECONDS = 60.0


class _Post:
    """One place in the crew, and the process that now fills it."""

    def __init__(self) -> None:
        self.pid: int | None = None
        self.since = time.time()
        self.report: Report | None = None
        self.wanted = Event()
        self.reported = Event()


class Crew:
    def __init__(
        self,
        settings: Settings,
        timeline: Timeline,
        probers: Callable[[], frozenset[IPAddress]] = frozenset,
    ) -> None:
        self._probers = probers
        self._settings, self._timeline = settings, timeline
        self._posts = [_Post() for _ in range(settings.workers - 1)]
        self._keepers: list[Greenlet] = []
        self._departure: Departure | None = None
        self._retired = Report()
        self._since = time.time()
        self.restarts = 0

    def start(self, tasks: Tasks, sockets: Sequence[socket.socket]) -> None:
        for post in self._posts:
            self._keepers.append(tasks.spawn("keep a worker", self._keep, post, sockets))

    def dismiss(self, departure: Departure) -> None:
        self._departure = departure
        for post in self._posts:
            post.wanted.set()

    def wait(self) -> None:
        """Until the dismissed workers have ended. Their drains are bounded, and a hung one dies."""
        gevent.joinall(self._keepers)

    def reports(self) -> list[Report]:
        asked = [post for post in self._posts if post.report is not None]
        for post in asked:
            post.reported.clear()
            post.wanted.set()
        if asked:
            gevent.wait([post.reported for post in asked], timeout=FRESH_REPORT_SECONDS)
        return self.last_reports()

    def last_reports(self) -> list[Report]:
        """Those at hand, which are at most REPORT_SECONDS old."""
        return [self._retired, *(post.report for post in self._posts if post.report)]

    def rows(self, own: Report) -> list[Row]:
        """One for each process, the main one first."""
        posts = [
            (os.getpid(), self._since, own),
            *((p.pid, p.since, p.report) for p in self._posts),
        ]
        return [
            {
                "worker": number,
                "ok": report is not None,
                "state": "serving" if report else "starting",
                "pid": pid,
                "since": since,
                "open_connections": report.open_by_route.total() if report else 0,
            }
            for number, (pid, since, report) in enumerate(posts, start=1)
        ]

    def _keep(self, post: _Post, sockets: Sequence[socket.socket]) -> None:
        backoff = Backoff(0.1, 10)
        while self._departure is None:
            try:
                self._employ(post, sockets)
            except OSError as error:
                cause = describe(error)
            if post.report is not None:
                backoff.reset()
                self._retired.totals.add(post.report.totals)
            pid, post.pid, post.report = post.pid, None, None
            post.reported.set()
            if self._departure is None:
                self.restarts += 1
                log.error("a worker ended, and will be replaced", pid=pid, cause=cause)
                self._timeline.add(f"Worker process {pid} ended: {cause}")
                post.wanted.clear()
                post.wanted.wait(backoff.next())

    def _employ(self, post: _Post, sockets: Sequence[socket.socket]) -> None:
        """Run one process until it has gone or hangs, which raises an OSError."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            descriptors = [sock.fileno() for sock in (theirs, *sockets)]
            command = [sys.executable, "-P", "-m", worker.__name__, *map(str, descriptors)]
            process = subprocess.Popen(command, pass_fds=descriptors)
            channel = worker.Channel(ours.detach())
        post.pid, post.since = process.pid, time.time()
        try:
            channel.send(self._settings)
            self._steer(post, channel)
        finally:
            channel.close()
            with suppress(ProcessLookupError):
                process.kill()
            process.wait()

    def _steer(self, post: _Post, channel: worker.Channel) -> None:
        while True:
            post.wanted.clear()
            with deadline(HUNG_SECONDS if post.report else START_SECONDS, "its report"):
                if self._departure:
                    channel.send(self._departure)
                if post.report and post.report.follows_probers:
                    channel.send(self._probers())
                channel.send(None)
                post.report = channel.receive()
            if not post.wanted.is_set():  # Else this report was made before it was asked for.
                post.reported.set()
            post.wanted.wait(0.1 if self._departure else REPORT_SECONDS)
