"""Watching a bare API server: polls of /readyz and the Endpoints, on one kept connection."""

import time
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from http import HTTPStatus

from kubegate.cluster import objects
from kubegate.cluster.http import HttpConnection, HttpError, Response
from kubegate.cluster.identity import Credentials
from kubegate.cluster.members import ENDPOINTS_PATH, members_of_endpoints
from kubegate.cluster.overdue import OverdueWatch
from kubegate.link.messages import Member, Overdue
from kubegate.wire.connect import printable
from kubegate.wire.tls import TlsSocket
from proxy.backend import Backend
from proxy.health import ANSWERING, OVERDUE, SERVING, State

IDLE_INTERVALS = 4
# The API servers renew their entries in the Endpoints as often.
MEMBERS_INTERVAL = 10.0
# The connection is given up after this long. The server counts as silent well before.
REQUEST_TIMEOUT = 10.0
SHOWN_CHECKS = 3
ASKED_ANONYMOUSLY = "it rejects this node's credentials, so /readyz is asked without them"

Learn = Callable[[Iterable[Member]], None]
_REJECTED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


def read_readiness(response: Response) -> tuple[State, str]:
    """What an answer to GET /readyz says about the server."""
    status = response.status
    if status == HTTPStatus.OK:
        return State.READY, ""
    if status in _REJECTED and (message := _message(response)).startswith("kubegate"):
        return State.REFUSED, message
    if status < HTTPStatus.INTERNAL_SERVER_ERROR:
        return State.UNVERIFIED, f"/readyz answers {status}, which says nothing of readiness"
    lines = response.body.decode(errors="replace").splitlines()
    failed = [line[3:].partition(" ")[0] for line in lines if line.startswith("[-]")]
    if failed == ["shutdown"]:
        return State.STOPPING, "the API server is shutting down"
    checks = printable(", ".join(failed[:SHOWN_CHECKS]))
    return State.UNREADY, f"/readyz fails: {checks}" if checks else f"/readyz answers {status}"


def _message(response: Response) -> str:
    try:
        return printable(objects.text(response.json(), "message"))
    except HttpError:
        return ""


class BareSession:
    """Owns the connection. Clients do not use it: each gets a TCP connection of its own."""

    def __init__(
        self, backend: Backend, tls: TlsSocket, credentials: Credentials, learn: Learn
    ) -> None:
        self._backend, self._credentials, self._learn = backend, credentials, learn
        self._connection = HttpConnection(tls)
        self._watch = OverdueWatch(backend.address, credentials, self._report_overdue)
        self._members_due = 0.0
        self.answered = False

    def run(self, carry_on: Callable[[], bool], *, anonymous: bool) -> bool:
        """Poll until told to stop or the server hangs up. Raises OSError.

        Returns True, at once, if our credentials are rejected and asking without is worth a try.
        """
        backend = self._backend
        with closing(self._connection), closing(self._watch):
            while self._connection.reusable and carry_on():
                token = None if anonymous else self._credentials.token()
                asked_at = time.monotonic()
                response = self._get("/readyz", token)
                backend.health.answered(asked_at, time.monotonic())
                state, detail = read_readiness(response)
                if state is State.UNVERIFIED and response.status in _REJECTED and not anonymous:
                    return True
                # Members come first, so that no client takes the balancer for the only way in.
                if state is State.READY and not anonymous and asked_at >= self._members_due:
                    self._fetch_members(token)
                backend.report(state, detail or (ASKED_ANONYMOUSLY if anonymous else ""))
                if not self.answered:
                    self.answered = True
                    backend.contacted(backend.plain)
                backend.await_next_probe(IDLE_INTERVALS)
        return False

    def _fetch_members(self, token: str | None) -> None:
        if self._connection.reusable:
            response = self._get(ENDPOINTS_PATH, token)
            self._members_due = time.monotonic() + MEMBERS_INTERVAL
            if response.status == HTTPStatus.OK:
                with suppress(HttpError):
                    self._learn(members_of_endpoints(response.json()))

    def _get(self, path: str, token: str | None) -> Response:
        patience = self._backend.health.patience(self._backend.settings.silence_timeout)
        with self._watch.expecting_answer(patience):
            return self._connection.request("GET", path, token=token, timeout=REQUEST_TIMEOUT)

    def _report_overdue(self, overdue: Overdue) -> None:
        if self._backend.health.state in (SERVING if overdue is Overdue.SLOW else ANSWERING):
            self._backend.report(*OVERDUE[overdue])
