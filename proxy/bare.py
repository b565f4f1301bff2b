"""A session with a bare API server: polls of /readyz and the Endpoints, on one kept connection."""

import time
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from http import HTTPStatus

from kubegate.cluster import objects
from kubegate.cluster.http import HttpConnection, HttpError, Response
from kubegate.cluster.identity import Credentials
from kubegate.cluster.late_readyz import LateReadyzDetector
from kubegate.cluster.members import ENDPOINTS_PATH, members_of_endpoints
from kubegate.cluster.readyz import ReadyzState, read_readyz
from kubegate.link.messages import Member, Overdue
from kubegate.wire.address import HostPort
from kubegate.wire.http_connect import printable
from kubegate.wire.tls import TlsSocket
from proxy.backend import Backend
from proxy.dark import DarkDetector
from proxy.health import ANSWERING, GRACE, OVERDUE, SERVING, BackendState

# A server without clients is probed once in this many probe intervals.
IDLE_INTERVALS = 4
# The API servers renew their entries in the Endpoints as often.
MEMBERS_INTERVAL = 10.0
# /readyz is not asked while the Endpoints are awaited, so with clients at stake they get only this
# many probe timeouts. Giving up costs a new handshake, so they are then left alone for a while.
MEMBERS_TIMEOUTS, MEMBERS_POSTPONED = 2, 30.0
# The connection is given up after this long. The server counts as silent well before.
REQUEST_TIMEOUT = 10.0
ASKED_ANONYMOUSLY = "it rejects this node's credentials, so /readyz is asked without them"

OnMembers = Callable[[Iterable[Member]], None]

_STATES = {
    ReadyzState.READY: BackendState.READY,
    ReadyzState.STOPPING: BackendState.STOPPING,
    ReadyzState.UNREADY: BackendState.UNREADY,
    ReadyzState.REJECTED: BackendState.UNVERIFIED,
    ReadyzState.INCONCLUSIVE: BackendState.UNVERIFIED,
}


def read_readiness(response: Response) -> tuple[BackendState, str]:
    """The state and the detail that an answer to GET /readyz stands for."""
    state, detail = read_readyz(response)
    if state is ReadyzState.REJECTED and (message := _message(response)).startswith("kubegate"):
        return BackendState.REFUSED, message  # A gate answered in the API server's place.
    return _STATES[state], detail


def _message(response: Response) -> str:
    try:
        return printable(objects.text(response.json(), "message"))
    except HttpError:
        return ""


class BareSession:
    """One connection for probes, which it owns. Each client gets a TCP connection of its own."""

    def __init__(
        self, backend: Backend, tls: TlsSocket, credentials: Credentials, on_members: OnMembers
    ) -> None:
        self._backend, self._credentials, self._on_members = backend, credentials, on_members
        peer = HostPort(*tls.sock.getpeername()[:2])
        self._connection, proxy_url = HttpConnection(tls), backend.settings.proxy_url
        self._overdue_watch = LateReadyzDetector(
            backend.address if proxy_url else peer, credentials, self._report_overdue, proxy_url
        )
        self._dark_detector = DarkDetector(
            tls.sock,
            peer,
            backend.settings.silence_timeout,
            lambda: backend.clients > 0,
            backend.tcp_path.report_dark,
        )
        self._path_asked, self._asked_at = "", 0.0
        self._members_due = 0.0
        self._concluded: tuple[BackendState, str] | None = None
        self.members_postponed_until = 0.0
        """Set when the Endpoints took too long. The next session should begin with this value."""
        self.answered = False

    def run(self, keep_going: Callable[[], bool], *, anonymous: bool) -> bool:
        """Poll until told to stop or the server hangs up. Raises OSError.

        Returns True, at once, if our credentials are rejected and asking without is worth a try.
        """
        backend = self._backend
        with closing(self._connection), closing(self._overdue_watch):
            while self._connection.reusable and keep_going():
                token = None if anonymous else self._credentials.token()
                response = self._get("/readyz", token, REQUEST_TIMEOUT)
                backend.health.answered(self._asked_at, time.monotonic())
                state, detail = self._judge(response)
                rejected = read_readyz(response).state is ReadyzState.REJECTED
                if rejected and state is BackendState.UNVERIFIED and not anonymous:
                    return True
                detail = detail or (ASKED_ANONYMOUSLY if anonymous else "")
                # The first report waits for the members, so that no client takes the balancer for
                # the only backend.
                if self.answered:
                    backend.report(state, detail)
                serves = response.status == HTTPStatus.OK
                if serves and not anonymous and not self._fetch_members(token):
                    break
                backend.report(state, detail)
                if not self.answered:
                    self.answered = True
                    backend.set_path(backend.tcp_path)
                backend.await_next_probe(IDLE_INTERVALS)
        return False

    def _judge(self, response: Response) -> tuple[BackendState, str]:
        """The state that an answer stands for, given the earlier ones, as a gate would judge it."""
        if read_readyz(response).state is not ReadyzState.INCONCLUSIVE:
            self._concluded = read_readiness(response)
        state, detail = self._concluded or read_readiness(response)
        # Otherwise each late answer would begin a new grace, and its clients would never leave.
        is_late = time.monotonic() - self._asked_at > GRACE
        return OVERDUE[Overdue.SLOW] if is_late and state is BackendState.READY else (state, detail)

    def _fetch_members(self, token: str | None) -> bool:
        """Fetch them if it is time to. Returns False if that timed out and cost the connection."""
        backend, due = self._backend, max(self._members_due, self.members_postponed_until)
        if time.monotonic() < due or not self._connection.reusable:
            return True
        timeout = MEMBERS_TIMEOUTS * self._probe_timeout() if backend.clients else REQUEST_TIMEOUT
        try:
            response = self._get(ENDPOINTS_PATH, token, min(timeout, REQUEST_TIMEOUT))
        except TimeoutError:
            self.members_postponed_until = time.monotonic() + MEMBERS_POSTPONED
            return False
        self._members_due = time.monotonic() + MEMBERS_INTERVAL
        if response.status == HTTPStatus.OK:
            with suppress(HttpError):
                self._on_members(members_of_endpoints(response.json()))
        return True

    def _probe_timeout(self) -> float:
        return self._backend.health.probe_timeout(self._backend.settings.silence_timeout)

    def _get(self, path: str, token: str | None, timeout: float) -> Response:
        self._path_asked, self._asked_at = path, time.monotonic()
        overdue = self._overdue_watch.expecting_answer(self._probe_timeout())
        with overdue, self._dark_detector.watching():
            return self._connection.request("GET", path, token=token, timeout=timeout)

    def _report_overdue(self, overdue: Overdue) -> None:
        state = self._backend.health.state
        if overdue is Overdue.SLOW:
            # The Endpoints may queue behind other requests on a server that is ready.
            counts = state in SERVING and self._path_asked != ENDPOINTS_PATH
        else:
            counts = state in ANSWERING
        if counts:
            waited = time.monotonic() - self._asked_at
            self._backend.tcp_path.report(*OVERDUE[overdue], waited=waited)
