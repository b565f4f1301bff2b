"""The local API server, the gate's one destination: dialling it, and polling its readiness."""

import ssl
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from enum import StrEnum
from functools import cache

from gateway.client_ip.dialer import ClientIpDialer
from gateway.gate.balancer import ClientSource
from gateway.gate.connections import ConnectionEvent, ConnectionTable
from kubegate.cluster.connect import NoCredentialsError, connect_control_plane
from kubegate.cluster.http import HttpConnection, Response
from kubegate.cluster.identity import Credentials
from kubegate.cluster.late_readyz import LateReadyzDetector
from kubegate.cluster.readyz import ReadyzState, read_readyz
from kubegate.link.messages import OVERDUE_SECONDS, Overdue, Readiness
from kubegate.runtime import log
from kubegate.runtime.errors import describe
from kubegate.wire.address import HostPort, IPAddress
from kubegate.wire.socket_end import SocketEnd
from kubegate.wire.sockets import begin_dial, deadline, dial, dial_plain
from kubegate.wire.tls import TlsError

DIAL_SECONDS = 3.0  # It is on this host, so only a full accept queue makes it wait.

POLL_SECONDS = 0.25
# More than the 2 s that the API server gives etcd. Proxies hear of a late answer well before.
ANSWER_SECONDS = 2.25
# After a fallback, how often the better methods are tried again.
RETRY_BETTER_SECONDS = 2.0
# A starting API server answers 403 until it has read its RBAC rules.
FORBIDDEN_WHILE_STARTING_SECONDS = 10.0

# Never "connection refused": kubectl would replace the whole message with a hint of its own.
UNREACHABLE = "the API server on this control plane is not answering; try again"


class Upstream:
    """Dials the API server for admitted connections, and counts the failures.

    With a `preserving` dialer it dials from the client's address, and failing that from loopback.
    """

    def __init__(
        self, address: HostPort, table: ConnectionTable, preserving: ClientIpDialer | None = None
    ) -> None:
        self._address, self._table, self._preserving = address, table, preserving
        self._is_local = address.ip is not None and address.ip.is_loopback
        self._failures = log.RateLimited("cannot reach the API server", burst=1)

    def connect_at_once(self, source: ClientSource | None = None) -> SocketEnd | None:
        """Connect if that takes no waiting, as is usual on loopback. Otherwise return None."""
        if self._preserving and (client := _address_to_preserve(source)):
            return self._preserving.connect_at_once(client)
        if self._is_local:
            with suppress(OSError), begin_dial(self._address) as sock:
                sock.getpeername()
                return SocketEnd(sock)
        return None

    def connect(self, source: ClientSource | None = None) -> SocketEnd | None:
        """Connect within DIAL_SECONDS, or log the failure and return None."""
        client = _address_to_preserve(source) if self._preserving else None
        if self._preserving and client and (server := self._preserving.connect(client)):
            return server
        try:
            server = SocketEnd(dial_plain(self._address, DIAL_SECONDS))
        except OSError as error:
            self._table.count(ConnectionEvent.DIAL_FAILED)
            self._failures.add(type(error).__name__, address=self._address, cause=describe(error))
            return None
        if client:
            self._table.count(ConnectionEvent.CLIENT_IP_LOST)
        return server


def _address_to_preserve(source: ClientSource | None) -> IPAddress | None:
    """Only what is proven: behind a balancer that does not vouch for the client, the balancer."""
    address = source and (source.address or source.peer)
    return address if address and not address.is_loopback else None


def is_listening(address: HostPort) -> bool:
    """Whether the API server accepts a connection, ready or not."""
    with suppress(OSError), closing(dial_plain(address, DIAL_SECONDS)):
        return True
    return False


class ReadinessMethod(StrEnum):
    """The ways to find out whether the API server is ready, best first."""

    CREDENTIAL = "credential"
    ANONYMOUS = "anonymous"
    TCP = "tcp"


class _MethodRefusedError(Exception):
    """The API server refuses this way of asking for its readiness. It may still be ready."""


def readiness_of(response: Response) -> Readiness:
    """Turn an answer to /readyz into the message that proxies are sent."""
    state, detail = read_readyz(response)
    if state is ReadyzState.READY:
        return Readiness(True)
    if state is ReadyzState.STOPPING:
        return Readiness(False, detail, stopping=True)
    return Readiness(False, f"the API server's {detail}")


class ReadinessMonitor:
    """Polls the API server's /readyz, at a rate that no probe or proxy can change.

    Call `poll` every POLL_SECONDS. `on_change` runs when `state` or `method` has changed.
    """

    def __init__(
        self, address: HostPort, credentials: Credentials, on_change: Callable[[], None]
    ) -> None:
        self._address, self._credentials, self._on_change = address, credentials, on_change
        self.state = Readiness(False, "the API server has not been asked yet")
        self.method = ReadinessMethod.CREDENTIAL
        self.polled = False
        self.inconclusive: str | None = None
        """A warning, while the API server's answers say nothing of its readiness."""
        # What holds meanwhile. At the start, any answer at all shows that the server serves.
        self._last_known = Readiness(True)
        self._why_fallen_back = ""
        self._tried_best_at = 0.0
        self._forbidden_since: float | None = None
        self._connections: dict[ReadinessMethod, HttpConnection] = {}
        self._watch = LateReadyzDetector(address, credentials, self._report_overdue)

    @property
    def alarm(self) -> str | None:
        """A warning, while the gate cannot ask with its own credential."""
        if self.method is ReadinessMethod.CREDENTIAL:
            return None
        how = (
            "asks anonymously"
            if self.method is ReadinessMethod.ANONYMOUS
            else "only checks the port"
        )
        return (
            f"the gate cannot ask /readyz with its credential ({self._why_fallen_back}), so it "
            f"{how}; renew the file that --kubeconfig names"
        )

    def poll(self) -> None:
        """Ask once, and update `state` and `method`."""
        try:
            with self._watch.expecting_answer(OVERDUE_SECONDS), deadline(ANSWER_SECONDS):
                method, state = self._ask_in_turn()
        except OSError as error:
            self._forbidden_since = self.inconclusive = None
            method = self.method
            detail = f"the API server does not answer: {describe(error)}"
            overdue = self.state.overdue if isinstance(error, TimeoutError) else None
            state = Readiness(False, detail, overdue=overdue)
            if not isinstance(error, TimeoutError):
                self._last_known = state
        else:
            self._last_known = state
        self.polled = True
        if (method, state) != (self.method, self.state):
            self._change_to(method, state)

    def _report_overdue(self, overdue: Overdue) -> None:
        state = self.state
        known_to_fail = not (state.ready or state.stopping or state.overdue)
        if overdue is not state.overdue and not known_to_fail:
            self._change_to(self.method, replace(state, overdue=overdue))

    def _change_to(self, method: ReadinessMethod, state: Readiness) -> None:
        if (state.ready, state.detail) != (self.state.ready, self.state.detail):
            report = log.info if state.ready else log.warning
            report("API server readiness changed", ready=state.ready, cause=state.detail or None)
        if method is ReadinessMethod.CREDENTIAL and self.alarm:
            log.info("the readiness check has its credential again")
        elif method is not self.method:
            log.error("the readiness check fell back", method=method, cause=self._why_fallen_back)
        for unused in self._connections.keys() - {method}:
            self._connections.pop(unused).close()
        self.method, self.state = method, state
        self._on_change()

    def _ask_in_turn(self) -> tuple[ReadinessMethod, Readiness]:
        """Use the best method that the API server accepts."""
        methods, now = list(ReadinessMethod), time.monotonic()
        if now - self._tried_best_at < RETRY_BETTER_SECONDS:
            del methods[: methods.index(self.method)]
        else:
            self._tried_best_at = now
        for method in methods[:-1]:
            try:
                return method, self._ask(method)
            except _MethodRefusedError as refusal:
                if method is ReadinessMethod.CREDENTIAL:
                    self._why_fallen_back = str(refusal)
        self.inconclusive = None
        return ReadinessMethod.TCP, self._check_port()

    def _ask(self, method: ReadinessMethod) -> Readiness:
        try:
            response = self._get(method)
        except (TlsError, NoCredentialsError) as error:
            raise _MethodRefusedError(describe(error)) from None
        if response.status == 403 and self._may_be_starting():
            return Readiness(False, "the API server's /readyz answers 403")
        state, detail = read_readyz(response)
        if state is ReadyzState.REJECTED:
            raise _MethodRefusedError(f"the API server answers {response.status}")
        self._forbidden_since = None
        if state is ReadyzState.INCONCLUSIVE:
            self.inconclusive = f"the API server's {detail}, so its last known state holds"
            return self._last_known
        self.inconclusive = None
        return readiness_of(response)

    def _may_be_starting(self) -> bool:
        """Whether a 403 may still come from an API server that has not read its RBAC rules."""
        if self.state.ready or self.method is ReadinessMethod.ANONYMOUS:
            return False
        self._forbidden_since = self._forbidden_since or time.monotonic()
        return time.monotonic() - self._forbidden_since < FORBIDDEN_WHILE_STARTING_SECONDS

    def _get(self, method: ReadinessMethod) -> Response:
        anonymous = method is ReadinessMethod.ANONYMOUS
        token = None if anonymous else self._credentials.token()
        if not anonymous and not token and not self._has_certificate():
            raise NoCredentialsError(self._credentials.problem or "it is missing or has expired")
        # A kept connection may have been closed since, or hold a certificate since replaced.
        if kept := self._connections.pop(method, None):
            with suppress(ConnectionError):
                if (response := self._request(method, kept, token)).status != 401:
                    return response
        tls = connect_control_plane(self._address, self._credentials, anonymous=anonymous)
        return self._request(method, HttpConnection(tls), token)

    def _request(
        self, method: ReadinessMethod, connection: HttpConnection, token: str | None
    ) -> Response:
        response = connection.request("GET", "/readyz", token=token)
        if connection.reusable and response.status not in (401, 403):
            self._connections[method] = connection
        else:
            connection.close()
        return response

    def _has_certificate(self) -> bool:
        bundle = self._credentials.client_bundle()
        return bundle is not None and bundle.certificate is not None

    def _check_port(self) -> Readiness:
        """Send a ClientHello and wait for any reply, since a frozen process still accepts."""
        with closing(dial(self._address, ANSWER_SECONDS)) as sock:
            sock.sendall(_client_hello())
            if not sock.recv(1):
                raise ConnectionAbortedError("it closed the connection")
        return Readiness(True)


@cache
def _client_hello() -> bytes:
    outgoing = ssl.MemoryBIO()
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(
        ssl.MemoryBIO(), outgoing, False, "kubernetes"
    )
    with suppress(ssl.SSLWantReadError):
        tls.do_handshake()
    return outgoing.read()
