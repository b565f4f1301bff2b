"""A small client for the Kubernetes API: get, write, list and watch."""

import json
import random
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Self
from urllib.parse import urlencode

import gevent

from kubegate.cluster import objects
from kubegate.cluster.connect import (
    connect_control_plane,
    connect_named,
    connect_server,
    require_bundle,
)
from kubegate.cluster.events import EventParser, WatchEvent
from kubegate.cluster.http import (
    REQUEST_TIMEOUT_SECONDS,
    HttpConnection,
    HttpError,
    Response,
)
from kubegate.cluster.identity import Credentials
from kubegate.cluster.objects import Object
from kubegate.runtime.backoff import Backoff
from kubegate.runtime.errors import describe
from kubegate.wire.address import HostPort
from kubegate.wire.http_connect import printable
from kubegate.wire.sockets import deadline
from kubegate.wire.tls import TlsSocket

# A page is parsed in one piece, which for 100 Nodes stops the event loop for about 10 ms.
PAGE_SIZE = 100
PAGE_TIMEOUT_SECONDS = 60.0
# Watches are short, since a server that has gone silent shows only when one should have ended.
WATCH_SECONDS = (60, 120)
WATCH_GRACE_SECONDS = 10
MAX_RETRY_AFTER_SECONDS = 30
BUSY_RETRY_SECONDS = (0.1, 2.0)  # The first and the longest pause, where the server names none.
_BUSY = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)

Query = Mapping[str, str] | None


class ApiError(Exception):
    """A failed API call. `status` is the HTTP status, or 0 when the server gave none."""

    def __init__(self, status: int, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after

    @property
    def is_busy(self) -> bool:
        """Whether the server only asks to be tried later, which says nothing about the object."""
        return self.status in _BUSY


class Api:
    """A Kubernetes API client. Each call has its own connection, so greenlets may share one.

    A call that the server is too busy for is repeated within `timeout`, as Retry-After allows. Only
    `request` and `watch` ask just once.

    With an `address`, that server is dialled directly and must be a control plane. Without one,
    the kubeconfig's server is reached as kubectl would reach it. With a `server_name` too, the
    certificate at `address` must be valid for that name instead.
    """

    def __init__(
        self,
        credentials: Credentials,
        address: HostPort | None = None,
        *,
        server_name: str | None = None,
        timeout: float = REQUEST_TIMEOUT_SECONDS,
    ) -> None:
        self.credentials = credentials
        self._address = address
        self._server_name = server_name
        self._timeout = timeout

    @classmethod
    def from_kubeconfig(cls, path: Path, context: str | None = None) -> Self:
        """A client for a command that a person runs. An unusable file raises SettingError."""
        return cls(Credentials.for_command(path, context))

    def get(self, path: str, query: Query = None) -> Object:
        return self._call("GET", _target(path, query))

    def get_object(self, path: str) -> Object:
        """The object that the path names. Any other JSON would read as one with nothing in it."""
        obj = self.get(path)
        if objects.text(obj, "metadata", "name") != path.rpartition("/")[2]:
            raise ApiError(0, f"GET {path}: the answer is not that object")
        return obj

    def post(self, path: str, body: Object) -> Object:
        return self._call("POST", path, body)

    def put(self, path: str, body: Object) -> Object:
        return self._call("PUT", path, body)

    def patch(self, path: str, body: Object) -> Object:
        """Apply a JSON merge patch."""
        return self._call("PATCH", path, body)

    def delete(self, path: str) -> Object:
        return self._call("DELETE", path)

    def request(self, method: str, path: str, body: Object | None = None) -> Response:
        """Make one request, and return the response whatever its status."""
        with self._connected() as connection, deadline(self._timeout, "the request"):
            response = self._start(connection, method, path, body)
            response.body = connection.read_body()
            return response

    def list(self, path: str, query: Query = None) -> Iterator[Object]:
        for page in self.pages(path, query):
            yield from (obj for obj in objects.items(page, "items") if isinstance(obj, dict))

    def pages(self, path: str, query: Query = None) -> Iterator[Object]:
        """The pages of a list. A short one is not the last: only an empty `continue` ends it."""
        paging = {"limit": str(PAGE_SIZE), **(query or {})}
        while True:
            # Giving up on a later page would waste all earlier ones, so it gets more time.
            timeout = PAGE_TIMEOUT_SECONDS if "continue" in paging else self._timeout
            page = _retry_while_busy("GET", partial(self._page, _target(path, paging)), timeout)
            yield page
            paging["continue"] = objects.text(page, "metadata", "continue")
            if not paging["continue"]:
                return

    def watch(
        self, path: str, version: str, query: Query = None
    ) -> Generator[WatchEvent, None, None]:
        """Events after `version` until the server ends the watch. ERROR events are raised.

        The first is a BOOKMARK for `version` itself, which says that the watch is open.
        """
        seconds = random.randint(*WATCH_SECONDS)
        watching = {"watch": "1", "allowWatchBookmarks": "true", "resourceVersion": version}
        target = _target(path, {**(query or {}), **watching, "timeoutSeconds": str(seconds)})
        with self._connected() as connection:
            with deadline(self._timeout, "the request"):
                response = self._start(connection, "GET", target)
                if response.status != HTTPStatus.OK:
                    response.body = connection.read_body()
                    raise _refusal(response)
            yield WatchEvent("BOOKMARK", {"metadata": {"resourceVersion": version}})
            yield from _events(connection, seconds + WATCH_GRACE_SECONDS)

    def _page(self, target: str) -> Object:
        with self._connected() as connection, deadline(PAGE_TIMEOUT_SECONDS, "the list"):
            response = self._start(connection, "GET", target)
            response.body = connection.read_body()
            page = _accepted(response).json()
            if "items" not in page:  # Or any other JSON would read as "everything was deleted".
                raise HttpError("the answer is not a list")
            return page

    def _call(self, method: str, path: str, body: Object | None = None) -> Object:
        return _retry_while_busy(method, lambda: self._call_once(method, path, body), self._timeout)

    def _call_once(self, method: str, path: str, body: Object | None) -> Object:
        response = _accepted(self.request(method, path, body))
        try:
            return response.json()
        except HttpError as error:
            raise ApiError(0, f"{method} {path}: {error}") from None

    def _start(
        self, connection: HttpConnection, method: str, path: str, body: Object | None = None
    ) -> Response:
        headers = {"Accept": "application/json, */*"}
        if body is not None:
            kind = "merge-patch+json" if method == "PATCH" else "json"
            headers["Content-Type"] = f"application/{kind}"
        if self._address is None and (kubeconfig := self.credentials.kubeconfig()):
            path = kubeconfig.path_prefix + path
        data = b"" if body is None else json.dumps(body).encode()
        token, as_user = self.credentials.token(), self.credentials.impersonation
        return connection.start(
            method, path, token=token, headers=headers, body=data, repeated=as_user
        )

    @contextmanager
    def _connected(self) -> Iterator[HttpConnection]:
        kubeconfig = self.credentials.kubeconfig()
        address = self._address or (kubeconfig.address if kubeconfig else None)
        try:
            with closing(HttpConnection(self._connect(), str(address))) as connection:
                yield connection
        except OSError as error:
            where = f"the API server at {address}" if address else "the API server"
            raise ApiError(0, f"cannot reach {where}: {describe(error)}") from error

    def _connect(self) -> TlsSocket:
        if self._address is None:
            return connect_server(self.credentials, self._timeout)
        if self._server_name is None:
            return connect_control_plane(self._address, self.credentials, timeout=self._timeout)
        bundle = require_bundle(self.credentials)
        return connect_named(self._address, self._server_name, bundle, self._timeout)


def _target(path: str, query: Query) -> str:
    return f"{path}?{urlencode(query)}" if query else path


def _retry_while_busy(method: str, attempt: Callable[[], Object], timeout: float) -> Object:
    """Call `attempt` until the server is not busy, or the time is up.

    A write is repeated only after a 429: behind a 503 it may have been carried out.
    """
    give_up_at, backoff = time.monotonic() + timeout, Backoff(*BUSY_RETRY_SECONDS)
    while True:
        try:
            return attempt()
        except ApiError as error:
            pause = error.retry_after + backoff.next()
            safe = method == "GET" or error.status == HTTPStatus.TOO_MANY_REQUESTS
            if not (error.is_busy and safe) or time.monotonic() + pause > give_up_at:
                raise
        gevent.sleep(pause)


def _events(connection: HttpConnection, timeout: float) -> Iterator[WatchEvent]:
    parser = EventParser()
    while True:
        with deadline(timeout, "the watch"):
            chunk = connection.read_chunk()
        for event in parser.feed(chunk or b"\n"):  # The body's end also ends its last line.
            if event.kind == "ERROR":
                code = event.object.get("code")
                raise _status_error(code if type(code) is int else 0, event.object, "watch failed")
            yield event
        if not chunk:
            return


def _accepted(response: Response) -> Response:
    if not HTTPStatus.OK <= response.status < HTTPStatus.MULTIPLE_CHOICES:
        raise _refusal(response)
    return response


def _refusal(response: Response) -> ApiError:
    try:
        status = response.json()
    except HttpError:
        is_text = response.headers.get("content-type", "").startswith("text/plain")
        status = {"message": response.body.decode(errors="replace")} if is_text else {}
    error = _status_error(response.status, status, response.reason)
    wait = response.headers.get("retry-after", "")
    if wait.isascii() and wait.isdecimal():
        error.retry_after = min(float(wait), MAX_RETRY_AFTER_SECONDS)
    return error


def _status_error(code: int, status: Object, fallback: str) -> ApiError:
    message = printable(" ".join((objects.text(status, "message") or fallback).split()))
    wait = objects.field(status, "details", "retryAfterSeconds")  # All that a watch's error has.
    retry_after = min(max(wait, 0), MAX_RETRY_AFTER_SECONDS) if type(wait) is int else 0
    return ApiError(code, f"the API server answered {code}: {message}", retry_after)
