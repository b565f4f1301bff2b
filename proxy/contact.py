"""Staying connected to one backend, whichever kind it turns out to be this time."""

import random
import time
from collections.abc import Callable

from kubegate.cluster.connect import NoCredentialsError, connect_control_plane
from kubegate.link.connection import ALPN
from kubegate.link.control import RefusedError
from kubegate.runtime.backoff import Backoff
from kubegate.runtime.errors import describe
from kubegate.wire.tls import TlsSocket
from proxy.backend import Backend
from proxy.bare import BareSession, Learn
from proxy.gate import GateSession
from proxy.health import State
from proxy.passport import Passport

DIAL_TIMEOUT = 3.0
# A gate that a whole fleet redials at once takes its time, and giving up would waste its work.
HANDSHAKE_TIMEOUT = 20.0
FIRST_REDIAL, LONGEST_REDIAL = 0.1, 2.0
# A refusal lasts until a ticket or a Node changes. A new ticket or a client cuts the wait short.
AFTER_REFUSAL = 10.0
# A fleet spreads its return to a gate so that about this many arrive a second.
ARRIVALS_PER_SECOND = 400
LONGEST_SPREAD = 15.0
# A connection that lasted this long was a success, and the next one is dialled without delay.
STEADY_AFTER = 5.0
# A gate that had no certificate yet passed for a bare API server. A new handshake finds it.
BARE_LIFETIME = 300.0
# An API server that is starting rejects everyone for a moment, so our credentials are tried again.
ANONYMOUS_LIFETIME = 10.0
STANDBY_PAUSE = 60.0


class Contact:
    def __init__(
        self, backend: Backend, passport: Passport, learn: Learn, wanted: Callable[[], bool]
    ) -> None:
        self.backend = backend
        self._passport, self._learn, self._wanted = passport, learn, wanted
        self._renew = False
        self._anonymous_until = 0.0
        self._fleet = 0

    def renew(self) -> None:
        """Connect again with new credentials. Clients on the old link stay there."""
        self._renew, self._anonymous_until = True, 0.0
        self.backend.prompt()

    def run(self) -> None:
        backoff = Backoff(FIRST_REDIAL, LONGEST_REDIAL)
        try:
            while True:
                self._stand_by()
                began = time.monotonic()
                self._session()
                if time.monotonic() - began > STEADY_AFTER:
                    backoff.reset()
                refused = self.backend.health.state is State.REFUSED
                spread = min(self._fleet / ARRIVALS_PER_SECOND, LONGEST_SPREAD)
                pause = AFTER_REFUSAL if refused else backoff.next()
                self.backend.pause(pause + random.uniform(0, spread))
        finally:
            self.backend.contacted(None)

    def _stand_by(self) -> None:
        if not self._wanted():
            self.backend.path = None
            self.backend.report(State.STANDBY)
            while not self._wanted():
                self.backend.pause(STANDBY_PAUSE)
            self.backend.report(State.CONNECTING)

    def _carry_on(self) -> bool:
        return self._wanted() and not self._renew

    def _session(self) -> None:
        backend, self._renew = self.backend, False
        anonymous = time.monotonic() < self._anonymous_until
        try:
            backend.ensure_not_ourselves(DIAL_TIMEOUT)
            with backend.expecting_answer(round_trips=2):
                tls = connect_control_plane(
                    backend.address,
                    self._passport.credentials,
                    (ALPN, "http/1.1"),
                    timeout=DIAL_TIMEOUT,
                    handshake_timeout=HANDSHAKE_TIMEOUT,
                    anonymous=anonymous,
                )
            if tls.alpn == ALPN:
                self._hold_link(tls, anonymous)
            else:
                self._poll(tls, anonymous)
        except NoCredentialsError as error:
            # Clients check certificates themselves, so they are relayed even without a probe.
            backend.report(State.UNREACHABLE, f"it cannot be probed: {describe(error)}")
            backend.contacted(backend.plain)
        except OSError as error:
            refused = isinstance(error, RefusedError)
            backend.report(State.REFUSED if refused else State.UNREACHABLE, describe(error))
            # An old link may still take clients: a stopping gate's does, to the last.
            old = backend.path
            backend.contacted(old if old and old.link and not old.link.closed else None)

    def _hold_link(self, tls: TlsSocket, anonymous: bool) -> None:
        if anonymous:  # That was meant for the API server that was here before.
            self._anonymous_until = 0.0
            tls.close()
            return
        session = GateSession(self.backend, tls, self._learn)
        try:
            session.run(self._passport.hello(), self._carry_on)
        finally:
            self._fleet = session.fleet or self._fleet

    def _poll(self, tls: TlsSocket, anonymous: bool) -> None:
        until = self._anonymous_until if anonymous else time.monotonic() + BARE_LIFETIME
        session = BareSession(self.backend, tls, self._passport.credentials, self._learn)
        try:
            if session.run(
                lambda: self._carry_on() and time.monotonic() < until, anonymous=anonymous
            ):
                self._anonymous_until = time.monotonic() + ANONYMOUS_LIFETIME
        except OSError:
            # Servers and balancers drop a connection now and then. The next dial will tell.
            if not session.answered:
                raise
