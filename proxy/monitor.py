"""The loop that keeps one connection to a backend, be it a gate or a bare API server."""

import errno
import random
import time
from collections.abc import Callable
from dataclasses import replace

from kubegate.cluster.connect import NoCredentialsError, connect_control_plane
from kubegate.link.connection import ALPN
from kubegate.link.control import RefusedError
from kubegate.runtime.backoff import Backoff
from kubegate.runtime.errors import describe
from kubegate.wire.address import HostPort
from kubegate.wire.tls import TlsSocket
from proxy.backend import Backend
from proxy.bare import BareSession, OnMembers
from proxy.credentials import ProxyCredentials
from proxy.gate import GateSession
from proxy.health import BackendState

DIAL_TIMEOUT = 3.0
# A gate that a whole fleet redials at once takes its time, and giving up would waste its work.
HANDSHAKE_TIMEOUT = 20.0
FIRST_REDIAL, LONGEST_REDIAL = 0.1, 2.0
# A refusal lasts until a ticket or a Node changes. A new ticket or a client cuts the wait short.
AFTER_REFUSAL = 10.0
# A fleet spreads its return to a gate so that about this many arrive a second.
ARRIVALS_PER_SECOND = 500
LONGEST_SPREAD = 15.0
# A connection that lasted this long was a success, and the next one is dialled without delay.
STEADY_AFTER = 5.0
# A gate that had no certificate yet passed for a bare API server. A new handshake finds it.
BARE_LIFETIME = 300.0
# An API server that is starting rejects everyone for a moment, so our credentials are tried again.
ANONYMOUS_LIFETIME = 10.0
# A retired control plane is still dialled, in case the list that retired it was wrong.
RETIRED_MEMBER_REDIAL = 10.0
STANDBY_PAUSE = 60.0

# No overload causes these, as it may cause a timeout or a reset.
_DOWN_ERRORS = (errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.ENETUNREACH)


class BackendMonitor:
    """Dials a backend, runs the session that the handshake calls for, and dials again.

    While `wanted` is false it holds no connection.
    """

    def __init__(
        self,
        backend: Backend,
        credentials: ProxyCredentials,
        on_members: OnMembers,
        wanted: Callable[[], bool],
    ) -> None:
        self.backend = backend
        self._credentials, self._on_members, self._wanted = credentials, on_members, wanted
        self._reconnect = False
        self._anonymous_until = 0.0
        self._members_postponed_until = 0.0
        self._fleet_size = 0
        self._last_gate: GateSession | None = None

    @property
    def fleet_size(self) -> int:
        """How many proxies the gate last said that it serves."""
        return (self._last_gate.fleet_size if self._last_gate else 0) or self._fleet_size

    def reconnect(self) -> None:
        """Connect again with new credentials. Clients on the old link stay there."""
        self._reconnect, self._anonymous_until = True, 0.0
        self.backend.probe_now()

    def run(self) -> None:
        backoff = Backoff(FIRST_REDIAL, LONGEST_REDIAL)
        try:
            while True:
                self._wait_until_wanted()
                began = time.monotonic()
                self._run_session()
                if time.monotonic() - began > STEADY_AFTER:
                    backoff.reset()
                refused = self.backend.health.state is BackendState.REFUSED
                spread = min(self._fleet_size / ARRIVALS_PER_SECOND, LONGEST_SPREAD)
                pause = AFTER_REFUSAL if refused else backoff.next()
                if self.backend.retired:
                    pause = RETIRED_MEMBER_REDIAL
                self.backend.sleep(pause + random.uniform(0, spread))
        except Exception:
            self.backend.report(BackendState.UNREACHABLE, "internal error")
            raise
        finally:
            self.backend.set_path(None)

    def _wait_until_wanted(self) -> None:
        if not self._wanted():
            self.backend.withdraw_path(self.backend.path)
            self.backend.report(BackendState.STANDBY)
            while not self._wanted():
                self.backend.sleep(STANDBY_PAUSE)
            self.backend.report(BackendState.CONNECTING)

    def _keep_going(self) -> bool:
        return self._wanted() and not self._reconnect

    def _run_session(self) -> None:
        backend, self._reconnect = self.backend, False
        anonymous = time.monotonic() < self._anonymous_until
        previous, self._last_gate = self._last_gate, None
        try:
            tls = self._connect(anonymous)
            if tls.alpn == ALPN:
                self._run_gate_session(tls, anonymous, previous)
            else:
                if previous is not None:
                    previous.no_successor()
                self._run_bare_session(tls, anonymous)
        except NoCredentialsError as error:
            # Clients check certificates themselves, so they are relayed even without a probe.
            backend.report(BackendState.UNREACHABLE, f"it cannot be probed: {describe(error)}")
            backend.set_path(backend.tcp_path)
        except OSError as error:
            refused = isinstance(error, RefusedError)
            state = BackendState.REFUSED if refused else BackendState.UNREACHABLE
            backend.report(state, describe(error), down=error.errno in _DOWN_ERRORS)
            # An old link may still take clients: a stopping gate's does, to the last.
            old = backend.path
            backend.set_path(old if old and old.link and not old.link.closed else None)
        finally:
            if previous is not None:
                previous.no_successor()

    def _connect(self, anonymous: bool) -> TlsSocket:
        def handshake(address: HostPort, timeout: float) -> TlsSocket:
            with self.backend.expecting_answer(round_trips=2):
                return connect_control_plane(
                    address,
                    self._credentials.node,
                    (ALPN, "http/1.1"),
                    timeout=timeout,
                    handshake_timeout=HANDSHAKE_TIMEOUT,
                    anonymous=anonymous,
                    proxy_url=self.backend.settings.proxy_url,
                )

        return self.backend.dial(handshake, DIAL_TIMEOUT)

    def _run_gate_session(
        self, tls: TlsSocket, anonymous: bool, previous: GateSession | None
    ) -> None:
        with tls:
            if anonymous:  # That was meant for the API server that was here before.
                self._anonymous_until = 0.0
                return
            plain_relay, ticket = self.backend.settings.plain_relay, self._credentials.ticket
            hello = replace(self._credentials.hello(tls), plain_relay=plain_relay)
            session = self._last_gate = GateSession(self.backend, tls, self._on_members, ticket)
        try:
            session.run(hello, self._keep_going, previous)
        finally:
            self._fleet_size = session.fleet_size or self._fleet_size

    def _run_bare_session(self, tls: TlsSocket, anonymous: bool) -> None:
        until = self._anonymous_until if anonymous else time.monotonic() + BARE_LIFETIME
        with tls:
            session = BareSession(self.backend, tls, self._credentials.node, self._on_members)
            session.members_postponed_until = self._members_postponed_until
            try:
                if session.run(
                    lambda: self._keep_going() and time.monotonic() < until, anonymous=anonymous
                ):
                    self._anonymous_until = time.monotonic() + ANONYMOUS_LIFETIME
            except OSError:
                # Servers and balancers drop a connection now and then. The next dial will tell.
                if not session.answered:
                    raise
            finally:
                self._members_postponed_until = session.members_postponed_until
