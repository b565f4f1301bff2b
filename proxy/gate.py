"""A session with a gate: one link, on which it pushes readiness and members and we send pings."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto

import gevent

from kubegate.link.connection import Link
from kubegate.link.control import ControlStream, RefusedError
from kubegate.link.handshake import Peer, send_hello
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
    RelayOffer,
    Renewal,
    Role,
)
from kubegate.runtime.tasks import spawn_job
from kubegate.wire.address import HostPort
from kubegate.wire.sockets import deadline
from kubegate.wire.tls import TlsSocket
from proxy.backend import Backend, BackendPath
from proxy.bare import OnMembers
from proxy.dark import DarkDetector
from proxy.health import OVERDUE, BackendState
from proxy.plain_relay import PlainRelays

# A gate without clients is pinged once in this many probe intervals.
IDLE_INTERVALS = 10
HELLO_TIMEOUT = 10.0
# A link that is silent this long gets a successor, since TCP is slow to notice a healed path.
REDIAL_AFTER = 10.0
SILENCE_POLL = 0.05
# A gate does not answer a renewal, and may have lacked its key for a moment. So it is repeated.
REPEAT_RENEWAL_AFTER = 10.0
# Closing a link closes its clients, which is for `choice` to decide. This is only the backstop.
KEEPALIVE = KeepaliveConfig(busy=60, idle=60, timeout=600)

_STOPPING = BackendState.STOPPING, "the gate is stopping"


class SessionState(Enum):
    """Where a link is in its life.

    From SUPERSEDED on, it no longer speaks for the backend and the next link is dialled. It keeps
    its clients, and takes new ones until that link is up.
    """

    GREETING = auto()  # Waiting for the gate's hello and first readiness.
    ACTIVE = auto()  # The backend's current link.
    SUPERSEDED = auto()  # Its clients stay for as long as it is healthy.
    UNDECIDED = auto()  # A gate of release 0.1.0 drains. The next link shows if it was replaced.
    DRAINING = auto()  # The gate will exit soon, so its clients leave.
    CLOSED = auto()


class SessionEvent(Enum):
    """What can happen to a session."""

    ADMITTED = auto()
    REDIAL_DUE = auto()  # We want a new link: for new credentials, or as this one is silent.
    REPLACED = auto()  # The gate has handed its port to a successor.
    STOPPING = auto()  # The gate will exit soon.
    DRAINING = auto()  # One of the last two, and the gate does not say which.
    SUCCESSOR_FOUND = auto()
    NO_SUCCESSOR = auto()
    LINK_CLOSED = auto()


_S, _E = SessionState, SessionEvent
# An event that is not listed for a state changes nothing. LINK_CLOSED leads to CLOSED from any.
TRANSITIONS = {
    (_S.GREETING, _E.ADMITTED): _S.ACTIVE,
    (_S.GREETING, _E.REPLACED): _S.SUPERSEDED,
    (_S.GREETING, _E.STOPPING): _S.DRAINING,
    (_S.GREETING, _E.DRAINING): _S.DRAINING,  # Had it been replaced, it would not have accepted.
    (_S.ACTIVE, _E.REDIAL_DUE): _S.SUPERSEDED,
    (_S.ACTIVE, _E.REPLACED): _S.SUPERSEDED,
    (_S.ACTIVE, _E.STOPPING): _S.DRAINING,
    (_S.ACTIVE, _E.DRAINING): _S.UNDECIDED,
    (_S.SUPERSEDED, _E.STOPPING): _S.DRAINING,
    (_S.SUPERSEDED, _E.DRAINING): _S.DRAINING,
    (_S.UNDECIDED, _E.SUCCESSOR_FOUND): _S.SUPERSEDED,
    (_S.UNDECIDED, _E.NO_SUCCESSOR): _S.DRAINING,
    **{(state, _E.LINK_CLOSED): _S.CLOSED for state in SessionState},
}
_DRAINING_EVENTS = {True: _E.REPLACED, False: _E.STOPPING, None: _E.DRAINING}


def read_readiness(message: Readiness) -> tuple[BackendState, str]:
    """The state and the detail that a gate's word on its API server stands for."""
    if message.overdue is Overdue.SILENT or (message.overdue and not message.stopping):
        return OVERDUE[message.overdue]
    if message.stopping:
        return BackendState.STOPPING, "the API server is shutting down"
    return BackendState.READY if message.ready else BackendState.UNREADY, message.detail


class GateSession:
    """One link to a gate, which it owns. The link outlives `run` while clients are on it.

    One greenlet reads the control stream. Another pings: first the caller of `run`, and then one
    of its own. `_handle` is the only writer of `state`. `ticket` returns the current ticket, which
    the link is moved onto whenever it changes.
    """

    def __init__(
        self,
        backend: Backend,
        tls: TlsSocket,
        on_members: OnMembers,
        ticket: Callable[[], str | None] = lambda: None,
    ) -> None:
        self._ticket = ticket
        self._shown_ticket: str | None = None
        self._repeat_renewal_at = math.inf
        self._control: ControlStream  # Set by the handshake.
        self._backend, self._on_members = backend, on_members
        peer = self._peer = HostPort(*tls.sock.getpeername()[:2])
        self._transport = tls.into_end()
        self._link: Link  # Set by the handshake.
        self._path = BackendPath(backend, backend.health)
        self._dark_detector = DarkDetector(
            self._transport,
            peer,
            backend.settings.silence_timeout,
            self._has_clients,
            self._path.report_dark,
        )
        self.state = SessionState.GREETING
        self.fleet_size = 0
        """How many links the gate said that it had."""
        self._gate_address: HostPort | None = None
        self._readiness: Readiness | None = None
        self._overdue_since: float | None = None
        """When the gate asked the /readyz that it calls overdue."""
        self._verdict: tuple[BackendState, str] | None = None
        """The last readiness that counted. An overdue one counts after our own timeout."""
        self._failure: OSError | None = None
        """Why the link was lost while it was the backend's current one."""

    def run(
        self, hello: Hello, keep_going: Callable[[], bool], previous: "GateSession | None" = None
    ) -> None:
        """Be the backend's link until told to stop or a new one is due. Raises OSError.

        `previous` is the session before this one, which learns whether its gate was replaced.
        """
        try:
            self._greet(hello)
        except BaseException:
            self._handle(SessionEvent.LINK_CLOSED)
            raise
        if previous is not None:
            # Through the balancer, this link may have reached another control plane.
            same_host = previous._gate_address == self._gate_address
            found = same_host and self.state is not SessionState.DRAINING
            previous._handle(SessionEvent.SUCCESSOR_FOUND if found else SessionEvent.NO_SUCCESSOR)

        def is_wanted() -> bool:
            return keep_going() and self._should_stay_active()

        try:
            while is_wanted():
                self._backend.await_next_probe(IDLE_INTERVALS, pushes_readiness=True)
                if not (is_wanted() and self._ping()):
                    break
        finally:
            self._handle(SessionEvent.REDIAL_DUE)
            # A request that is left over would cut short the pause that spreads a fleet's redials.
            self._backend.cancel_probe_now()
            spawn_job("old link", self._serve_remaining_clients)
        if self._failure is not None:
            raise self._failure

    def no_successor(self) -> None:
        """Note that the attempt to connect after this link did not find a new gate."""
        self._handle(SessionEvent.NO_SUCCESSOR)

    # State

    def _handle(self, event: SessionEvent) -> None:
        before = self.state
        self.state = state = TRANSITIONS.get((before, event), before)
        if state is before:
            return
        if state is not SessionState.ACTIVE and not self._path.detached:
            self._path.detach()
            if state in (SessionState.UNDECIDED, SessionState.DRAINING):
                self._backend.report(*_STOPPING)
            if before is SessionState.ACTIVE:
                self._backend.probe_now()  # Wakes `run`.
        if state is SessionState.CLOSED:
            self._backend.withdraw_path(self._path)
            if self._path.relays is not None:
                self._path.relays.close(self._link.cause or "the link has closed")
        elif state is SessionState.DRAINING:
            self._report()

    def _has_clients(self) -> bool:
        relays = self._path.relays
        return self._link.stream_count > 0 or (relays is not None and relays.in_use)

    def _should_stay_active(self) -> bool:
        """Whether to keep this link as the backend's current one.

        Through the balancer an unready gate is left, since a new link may reach a better one.
        """
        ready = self._verdict is not None and self._verdict[0] is BackendState.READY
        return self.state is SessionState.ACTIVE and (ready or not self._backend.is_balancer)

    def _report(self) -> None:
        """Report what the gate has said, now that it has been heard from."""
        waited = 0.0 if self._overdue_since is None else time.monotonic() - self._overdue_since
        timeout = self._backend.settings.silence_timeout
        said = self._readiness
        if said is not None and (not said.overdue or waited >= timeout or self._verdict is None):
            self._verdict = read_readiness(said)
        if self.state is SessionState.DRAINING:
            self._path.report(*_STOPPING)
        elif self._verdict is not None:
            self._path.report(*self._verdict, waited=waited)

    # The control stream

    def _greet(self, hello: Hello) -> None:
        asked_at = time.monotonic()
        with self._backend.expecting_answer(round_trips=2):
            gate = send_hello(
                self._transport, hello, expect=Role.GATE, keepalive=KEEPALIVE, timeout=HELLO_TIMEOUT
            )
        self._link = self._path.link = gate.link
        self._control, self._shown_ticket = gate.control, hello.ticket
        self._path.release = gate.hello.release
        self.fleet_size, self._gate_address = gate.hello.links, gate.hello.address
        # Behind any other address a new connection might reach another control plane.
        if (
            hello.plain_relay
            and self._peer in gate.hello.addresses
            and not self._backend.is_balancer
        ):
            self._path.relays = PlainRelays(self._peer)
        try:
            with deadline(HELLO_TIMEOUT, "the wait for the gate's readiness"):
                while self._readiness is None:
                    self._on_message(gate.control.receive())
        except BaseException:
            gate.link.close("not admitted")
            raise
        # The greeting is the first probe. The ping that opens every link has timed it.
        self._path.health.answered(asked_at, asked_at + (gate.link.round_trip or 0.0))
        self._handle(SessionEvent.ADMITTED)
        self._backend.set_path(self._path)
        spawn_job("control stream", self._read_messages, gate)

    def _read_messages(self, gate: Peer) -> None:
        failure: OSError = ConnectionError("internal error")
        try:
            failure = gate.receive_until_closed(self._on_message)
        finally:
            if self.state is SessionState.ACTIVE:
                self._failure = failure
            self._handle(SessionEvent.LINK_CLOSED)

    def _on_message(self, message: Message) -> None:
        match message:
            case Refusal(reason):
                raise RefusedError(reason)
            case MemberList(members):
                self._on_members(members)
            case RelayOffer(is_open) if self._path.relays is not None:
                self._path.relays.offered = is_open
            case Draining(replaced):
                self._handle(_DRAINING_EVENTS[replaced])
            case Readiness():
                self._readiness = message
                if message.overdue is None:
                    self._overdue_since = None
                elif self._overdue_since is None:
                    self._overdue_since = time.monotonic() - OVERDUE_SECONDS
        self._report()
        if self.state is SessionState.ACTIVE and not self._should_stay_active():
            self._backend.probe_now()  # Wakes `run`.

    def _renew_ticket(self) -> None:
        ticket, now = self._ticket(), time.monotonic()
        if ticket and (ticket != self._shown_ticket or now >= self._repeat_renewal_at):
            self._shown_ticket, self._repeat_renewal_at = ticket, now + REPEAT_RENEWAL_AFTER
            self._control.send(Renewal(ticket))

    # Pings

    def _ping(self) -> bool:
        """Ping, and return False if the gate stayed silent until a new link fell due."""
        self._renew_ticket()
        path, link, asked_at = self._path, self._link, time.monotonic()
        timeout = path.health.probe_timeout(self._backend.settings.silence_timeout)
        with self._dark_detector.watching():
            with suppress(OSError):
                link.ping(timeout)
            while not link.closed and (silence := link.silence()):
                if silence >= timeout - SILENCE_POLL and path.health.down_since is None:
                    path.report(BackendState.SILENT, "a ping is overdue", waited=silence)
                if silence >= REDIAL_AFTER:
                    self._backend.withdraw_path(path)
                    return False
                gevent.sleep(SILENCE_POLL)
        if not link.closed:
            path.health.answered(asked_at, time.monotonic())
            self._report()
        return True

    def _serve_remaining_clients(self) -> None:
        try:
            while not self._link.closed and (self._has_clients() or self._takes_new_clients()):
                self._ping()
                gevent.sleep(self._backend.settings.probe_interval)
        finally:
            self._link.close("it is no longer needed")

    def _takes_new_clients(self) -> bool:
        """Whether to keep an old link that has no clients. A stopping gate waits for its end."""
        return self._backend.path is self._path and self.state is not SessionState.DRAINING
