"""Watching a gate: one link, over which it pushes readiness and members and we send pings."""

import time
from collections.abc import Callable
from contextlib import suppress

import gevent

from kubegate.link.connection import Link
from kubegate.link.control import ControlStream, RefusedError
from kubegate.link.keepalive import KeepaliveConfig
from kubegate.link.messages import (
    OVERDUE_SECONDS,
    Draining,
    Hello,
    MemberList,
    Message,
    Overdue,
    Readiness,
    Refusal,
)
from kubegate.runtime.errors import describe
from kubegate.runtime.tasks import spawn_job
from kubegate.wire.sockets import deadline
from kubegate.wire.tls import TlsSocket
from proxy.backend import Backend, Path
from proxy.bare import Learn
from proxy.health import OVERDUE, State

IDLE_INTERVALS = 10
GREETING_TIMEOUT = 10.0
# A link that is silent this long gets a successor, since TCP is slow to notice a healed path.
REDIAL_AFTER = 10.0
SILENCE_POLL = 0.05
# Closing a link closes its clients, which is for `choice` to decide. This is only the backstop.
PACE = KeepaliveConfig(busy=60, idle=60, timeout=600)


def read_readiness(message: Readiness) -> tuple[State, str]:
    if message.overdue is Overdue.SILENT or (message.overdue and not message.stopping):
        return OVERDUE[message.overdue]
    if message.stopping:
        return State.STOPPING, "the API server is shutting down"
    return State.READY if message.ready else State.UNREADY, message.detail


class GateSession:
    """Owns the link, which outlives `run` for as long as clients are on it."""

    def __init__(self, backend: Backend, tls: TlsSocket, learn: Learn) -> None:
        self._backend, self._learn = backend, learn
        self._link = Link(tls.into_end(), opens=True, keepalive=PACE)
        self._path = Path(backend, backend.health, self._link)
        self._readiness: tuple[State, str] | None = None
        self._overdue: tuple[float, Readiness] | None = None
        """The gate's word of a late answer, and from when it counts by our own patience."""
        self._draining = False
        self._failure: OSError | None = None
        self.fleet = 0
        """How many links the gate said that it had."""

    def run(self, hello: Hello, carry_on: Callable[[], bool]) -> None:
        """Serve as the way in until told to stop or a new link is due. Raises OSError."""
        try:
            self._greet(hello)
        except BaseException:
            self._link.close("not admitted")
            raise
        try:
            while carry_on() and not self._wants_successor() and self._ping():
                self._backend.await_next_probe(IDLE_INTERVALS)
        finally:
            self._path.retire()
            spawn_job("old link", self._linger)
        if self._link.closed and not self._draining:
            raise self._failure or ConnectionError(self._link.cause)

    def _greet(self, hello: Hello) -> None:
        with self._backend.expecting_answer(round_trips=2):
            control = ControlStream.open(self._link, GREETING_TIMEOUT)
            gate = control.greet(hello, GREETING_TIMEOUT)
        self.fleet = gate.links
        with deadline(GREETING_TIMEOUT, "the wait for the gate's readiness"):
            while self._readiness is None:
                self._take(control.receive())
        self._backend.contacted(self._path)
        spawn_job("control stream", self._listen, control)

    def _listen(self, control: ControlStream) -> None:
        try:
            while True:
                self._take(control.receive())
                if self._wants_successor() and not self._path.retired:
                    self._backend.prompt()
        except OSError as error:
            self._failure = error
            self._link.close(describe(error))
        finally:
            self._link.close("its control stream ended")
            if self._backend.path is self._path:
                self._backend.path = None
            # Once retired, a prompt would cut short the pause that spreads a fleet's redials.
            if not self._path.retired:
                self._backend.prompt()

    def _take(self, message: Message) -> None:
        if isinstance(message, Refusal):
            raise RefusedError(message.reason)
        if isinstance(message, MemberList):
            self._learn(message.members)
        elif isinstance(message, Draining):
            self._draining, self._overdue = True, None
            self._readiness = State.STOPPING, "the gate is stopping"
        elif isinstance(message, Readiness) and not self._draining:
            self._take_readiness(message)
        self._report()

    def _take_readiness(self, message: Readiness) -> None:
        if message.overdue is None or self._readiness is None:
            self._readiness, self._overdue = read_readiness(message), None
        else:
            rest = self._backend.settings.silence_timeout - OVERDUE_SECONDS
            due = self._overdue[0] if self._overdue else time.monotonic() + rest
            self._overdue = due, message

    def _report(self) -> None:
        if self._overdue is not None and self._overdue[0] <= time.monotonic():
            self._readiness = read_readiness(self._overdue[1])
        if self._readiness is not None:
            self._path.report(*self._readiness)

    def _wants_successor(self) -> bool:
        """A gate that drains may have been replaced, and a balancer may pick a better one."""
        ready = self._readiness is not None and self._readiness[0] is State.READY
        return self._link.closed or self._draining or (self._backend.is_balancer and not ready)

    def _ping(self) -> bool:
        """Return whether the gate gave a sign of life before a new link fell due."""
        path, link, asked_at = self._path, self._link, time.monotonic()
        patience = path.health.patience(self._backend.settings.silence_timeout)
        with suppress(OSError):
            link.ping(patience)
        while not link.closed and (silence := link.silence()):
            if silence >= patience - SILENCE_POLL:
                path.report(State.SILENT, "a ping is overdue")
            if silence >= REDIAL_AFTER:
                if self._backend.path is path:
                    self._backend.path = None
                return False
            gevent.sleep(SILENCE_POLL)
        if link.closed or self._readiness is None:
            return False
        path.health.answered(asked_at, time.monotonic())
        self._report()
        return True

    def _linger(self) -> None:
        link = self._link
        while not link.closed and (link.stream_count or self._backend.path is self._path):
            self._ping()
            gevent.sleep(self._backend.settings.probe_interval)
        link.close("it is no longer needed")
