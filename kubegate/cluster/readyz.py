"""What an API server's answer to GET /readyz says about it."""

from enum import Enum, auto
from http import HTTPStatus
from typing import NamedTuple

from kubegate.cluster.http import Response
from kubegate.wire.http_connect import printable

SHOWN_CHECKS = 3  # A starting API server fails dozens.


class ReadyzState(Enum):
    """The kinds of answer."""

    READY = auto()
    STOPPING = auto()
    """It has announced its shutdown and nothing else fails, so open connections still work."""
    UNREADY = auto()
    """A check fails, whether or not it is also shutting down."""
    REJECTED = auto()
    """401 or 403: this says nothing of readiness, and other credentials may get an answer."""
    INCONCLUSIVE = auto()
    """Any other status below 500, such as 429 under overload. Nothing should move for it."""


class Readyz(NamedTuple):
    """The kind of an answer, and a short account of it for a status page."""

    state: ReadyzState
    detail: str = ""


def failed_checks(response: Response) -> list[str]:
    """The answer's lines for the checks that fail, such as `[-]etcd failed: reason withheld`."""
    lines = response.body.decode(errors="replace").splitlines()
    return [line for line in lines if line.startswith("[-]")]


def read_readyz(response: Response) -> Readyz:
    """Classify an answer by its status and its failed checks."""
    status = response.status
    if status == HTTPStatus.OK:
        return Readyz(ReadyzState.READY)
    if status < HTTPStatus.INTERNAL_SERVER_ERROR:
        rejected = status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
        state = ReadyzState.REJECTED if rejected else ReadyzState.INCONCLUSIVE
        return Readyz(state, f"/readyz answers {status}, which says nothing of readiness")
    failed = [line[3:].partition(" ")[0] for line in failed_checks(response)]
    if failed == ["shutdown"]:
        return Readyz(ReadyzState.STOPPING, "the API server is shutting down")
    checks = printable(", ".join(failed[:SHOWN_CHECKS]))
    detail = f"/readyz fails: {checks}" if checks else f"/readyz answers {status}"
    return Readyz(ReadyzState.UNREADY, detail)
