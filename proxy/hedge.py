"""The hedged connect, which finds a backend that answers a new client.

An open port proves little: a frozen server's kernel accepts too, and so does a balancer with
nothing behind it. So the client's first bytes, which are a ClientHello and ask for nothing, are
kept and repeated to one control plane after another. The first to answer gets the client.

A gate whose plain relay fails gets a second try, on its link.
"""

import random
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from kubegate.link.messages import RELAY_PREAMBLE
from kubegate.runtime import log
from kubegate.runtime.errors import describe
from kubegate.runtime.tasks import Greenlet, spawn_job
from kubegate.runtime.timer import Timer
from kubegate.wire.ends import Bytes, End, join
from proxy.backend import Backend, BackendPath
from proxy.choice import choose, worth_waiting
from proxy.plain_relay import PlainRelays, is_unacknowledged

# How long one control plane has to itself, beyond its usual round trips (as in RFC 8305).
HEDGE_DELAY = 0.25
# Go clients give a TLS handshake 10 s, and a silent client must be gone by then too.
CONNECT_TIMEOUT = 9.0
# How long a client that arrives at boot waits to learn of a control plane that serves.
BOOT_WAIT = 1.5
BOOT_POLL = 0.05
# A ClientHello takes under 2 KiB. A client that sends more unanswered stays where it is.
MAX_REPEATED_BYTES = 16 << 10

_rng = random.Random()


class ConnectOwner(Protocol):
    """Supplies a HedgedConnect's backends, and is told how it goes."""

    @property
    def backends(self) -> Sequence[Backend]: ...

    def place(self, client: End, server: End, path: BackendPath, answer: bytes) -> None:
        """Join the two Ends. `answer` has been read from the server."""

    def passed_over(self, backend: Backend, cause: str | None) -> None:
        """A control plane failed a client for this cause, or without one was too slow for it."""

    def connect_ended(self, failure: str | None, cause: str = "") -> None:
        """Called once for each HedgedConnect. `failure` is one of a few fixed words."""


class _Attempt(End):
    """One try at one backend. It is joined to the server's End in the client's place."""

    __slots__ = ("_connect", "backend", "dial", "path", "relays")

    def __init__(self, connect: "HedgedConnect", backend: Backend) -> None:
        super().__init__()
        self._connect, self.backend = connect, backend
        self.dial: Greenlet | None = None
        self.path: BackendPath | None = None
        """Set once there is an End for the server, which is then `peer`."""
        self.relays: PlainRelays | None = None
        """Set if this is a plain relay to a gate."""

    def opening(self, data: bytes) -> bytes:
        """What the server is sent for the client's first bytes."""
        return RELAY_PREAMBLE + data if data and self.relays else data

    def write(self, data: Bytes) -> None:
        if not self.closed:
            self._connect.commit(self, data)

    def write_eof(self) -> None:
        self.abort("it closed the connection without an answer")

    def detach(self) -> None:
        """Close, and leave the server's End open."""
        self._close(None)

    def _release(self, cause: str | None) -> None:
        self.backend.pending -= 1
        if self.dial is not None:
            self.dial.kill(block=False)
        self._connect.attempt_closed(self, cause)


class HedgedConnect(End):
    """One client's connect. It is joined to the client's End until a backend answers.

    It closes once the client has been placed, has left, or has been given up on.
    """

    __slots__ = (
        "_attempts",
        "_began",
        "_boot_wait",
        "_cause",
        "_eof",
        "_failure",
        "_owner",
        "_second_tries",
        "_sent",
        "_timer",
        "_tried",
    )

    def __init__(self, owner: ConnectOwner, boot_wait: float | None = None) -> None:
        super().__init__()
        self._owner = owner
        self._boot_wait = BOOT_WAIT if boot_wait is None else boot_wait
        self._began = time.monotonic()
        self._sent, self._eof = b"", False
        self._attempts: list[_Attempt] = []
        self._tried: list[Backend] = []
        self._second_tries: list[Backend] = []
        self._failure, self._cause = "abandoned", "no control plane is known"
        self._timer = Timer()

    def begin(self, client: End) -> None:
        """Take the client over, and offer it to the first backend."""
        join(client, self)
        self._try_another()

    # From the client

    def write(self, data: Bytes) -> None:
        is_first = not self._sent
        self._sent += bytes(data)
        for attempt in list(self._attempts):
            if attempt.path is not None:
                attempt.peer.write(attempt.opening(self._sent) if is_first else data)
        self._commit_if_unrepeatable()

    def write_eof(self) -> None:
        self._eof = True
        if self._sent:
            self._commit_if_unrepeatable()
        else:
            self.abort("the client left")

    def _commit_if_unrepeatable(self) -> None:
        if self.closed or not (self._eof or len(self._sent) > MAX_REPEATED_BYTES):
            return
        if connected := next((a for a in self._attempts if a.path is not None), None):
            self.commit(connected, b"")
        else:
            self.peer.pause()

    # From the servers

    def commit(self, attempt: _Attempt, answer: Bytes) -> None:
        """Give the client to this attempt's server, and drop the other attempts."""
        assert attempt.path
        client, server = self.peer, attempt.peer
        for overtaken in self._attempts[: self._attempts.index(attempt)]:
            self._owner.passed_over(overtaken.backend, None)
        self._attempts.remove(attempt)
        if attempt.relays and answer:
            attempt.relays.succeeded()
        attempt.detach()
        self._close(None)
        self._owner.place(client, server, attempt.path, bytes(answer))
        if self._eof:
            server.write_eof()

    def attempt_closed(self, attempt: _Attempt, cause: str | None) -> None:
        """Note that an attempt has closed, and if it failed try the next backend."""
        if cause is None or self.closed:
            return
        self._attempts.remove(attempt)
        self._cause = f"{attempt.backend}: {cause}"
        self._owner.passed_over(attempt.backend, cause)
        self._fall_back_on_link(attempt, cause)
        self._try_another()

    def _fall_back_on_link(self, attempt: _Attempt, cause: str) -> None:
        if attempt.relays and attempt.backend not in self._second_tries:
            attempt.relays.failed(cause)
            self._second_tries.append(attempt.backend)
            self._tried.remove(attempt.backend)

    # Dialling

    def _next_attempt(self) -> _Attempt | None:
        """Pick the next control plane, if it is time for one, and set when to look again."""
        backends = self._owner.backends
        unknown = not backends or worth_waiting(backends)
        if unknown and time.monotonic() < self._began + self._boot_wait:
            self._after(BOOT_POLL, self._try_another)
            return None
        untried = [backend for backend in backends if backend not in self._tried]
        awaited = [attempt.backend for attempt in self._attempts]
        backend = choose(untried, _rng, awaited, self._second_tries)
        if backend is None:
            if self._attempts:
                self._after(HEDGE_DELAY, self._on_slow)
            else:
                self._give_up("unreachable", self._cause)
            return None
        attempt = _Attempt(self, backend)
        backend.pending += 1
        self._tried.append(backend)
        self._attempts.append(attempt)
        self._after(HEDGE_DELAY + 3 * min(backend.health.round_trip, 0.5), self._on_slow)
        return attempt

    def _try_another(self) -> None:
        if (attempt := self._next_attempt()) is None:
            return
        try:
            opened = self._open_nowait(attempt)
        except OSError as error:
            attempt.abort(describe(error))
            return
        if opened:
            self._offer(attempt, *opened)
        else:
            attempt.dial = spawn_job("dial", self._dial, attempt)

    def _open_nowait(self, attempt: _Attempt) -> tuple[End, BackendPath] | None:
        backend, path = attempt.backend, attempt.backend.path
        if path and backend not in self._second_tries and (relays := path.usable_relays):
            attempt.relays = relays
            return relays.dial(), path
        return backend.open_nowait()

    def _dial(self, attempt: _Attempt) -> None:
        try:
            opened = attempt.backend.open(CONNECT_TIMEOUT)
        except OSError as error:
            attempt.dial = None
            attempt.abort(describe(error))
        else:
            attempt.dial = None
            self._offer(attempt, *opened)

    def _offer(self, attempt: _Attempt, server: End, path: BackendPath) -> None:
        attempt.path = path
        # `reply` is written to the first End, here the server: this sends it the ClientHello.
        join(server, attempt, reply=attempt.opening(self._sent))
        self._commit_if_unrepeatable()

    def _on_slow(self) -> None:
        waits_for_client = not self._sent and any(a.path is not None for a in self._attempts)
        if time.monotonic() > self._began + CONNECT_TIMEOUT:
            if waits_for_client:
                self._give_up("silent", "the client sent nothing")
            else:
                self._give_up("timeout", f"no control plane answered in {CONNECT_TIMEOUT:g} s")
        elif waits_for_client:
            self._after(HEDGE_DELAY, self._on_slow)
        else:
            for attempt in self._attempts:
                attempt.backend.probe_now()
                if attempt.relays and is_unacknowledged(attempt.peer):
                    self._fall_back_on_link(attempt, "its host did not acknowledge a connection")
            self._try_another()

    def _after(self, seconds: float, step: Callable[[], None]) -> None:
        self._timer.start(seconds, self._run_step, step)

    def _run_step(self, step: Callable[[], None]) -> None:
        """Run a timer's step. An exception on the loop would end the process, not this client."""
        try:
            step()
        except Exception as failure:
            log.defect("hedged connect", failure)
            self._give_up("unreachable", "internal error")

    # Ending

    def _give_up(self, failure: str, cause: str) -> None:
        self._failure = failure
        self.abort(cause)

    def _release(self, cause: str | None) -> None:
        self._timer.cancel()
        attempts, self._attempts = self._attempts, []
        for attempt in attempts:
            attempt.abort(cause or "another control plane answered first")
        self._owner.connect_ended(cause and self._failure, cause or "")
