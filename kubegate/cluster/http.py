"""An HTTP/1.1 client connection.

HTTP/1.1 because the API server ends an HTTP/2 connection after an anonymous or refused request.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import h11

from kubegate import __version__
from kubegate.wire.sockets import deadline

REQUEST_TIMEOUT_SECONDS = 10.0
# A page holds 100 objects of at most 1.5 MiB each in etcd; real pages are a few MiB in all.
MAX_BODY_BYTES = 256 * 1024 * 1024
_READ_BYTES = 256 * 1024


class Transport(Protocol):
    """What an HttpConnection needs from a socket."""

    def recv(self, size: int, /) -> bytes: ...
    def sendall(self, data: bytes, /) -> None: ...
    def close(self) -> None: ...


class HttpError(ConnectionError):
    """The peer broke the protocol or hung up."""


@dataclass
class Response:
    """An HTTP response."""

    status: int
    reason: str
    headers: dict[str, str]  # names in lower case
    body: bytes = b""

    def json(self) -> dict[str, Any]:
        return parse_object(self.body)


def parse_object(data: bytes) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise HttpError("the answer is not a JSON object")
    return value


class HttpConnection:
    """An HTTP/1.1 connection for one request at a time. It closes its transport on a failure."""

    def __init__(self, transport: Transport, host: str = "kubernetes") -> None:
        self._transport = transport
        self._host = host
        self._http = h11.Connection(h11.CLIENT)
        self._closed = False

    @property
    def reusable(self) -> bool:
        return not self._closed and self._http.our_state is h11.IDLE

    def request(
        self,
        method: str,
        path: str,
        *,
        token: str | None = None,
        headers: Mapping[str, str] | None = None,
        body: bytes = b"",
        timeout: float = REQUEST_TIMEOUT_SECONDS,
    ) -> Response:
        with deadline(timeout, "the request"):
            response = self.start(method, path, token=token, headers=headers, body=body)
            response.body = self.read_body()
        return response

    def start(
        self,
        method: str,
        path: str,
        *,
        token: str | None = None,
        headers: Mapping[str, str] | None = None,
        body: bytes = b"",
        repeated: Sequence[tuple[str, str]] = (),
    ) -> Response:
        """Send a request and read the head of its answer. The caller sets the deadline.

        `repeated` holds further headers, whose names may repeat.
        """
        sent = {"Host": self._host, "User-Agent": f"kubegate/{__version__}", **(headers or {})}
        if token:
            sent["Authorization"] = f"Bearer {token}"
        if body:
            sent["Content-Length"] = str(len(body))
        with self._closing_on_failure():
            lines = [(key.encode(), text.encode()) for key, text in (*sent.items(), *repeated)]
            request = h11.Request(method=method, target=path, headers=lines)
            events = (request, h11.Data(data=body), h11.EndOfMessage())
            self._transport.sendall(b"".join(self._http.send(event) or b"" for event in events))
            while not isinstance(head := self._next_event(), h11.Response):
                pass
        received = {name.decode(): value.decode("latin-1") for name, value in head.headers}
        return Response(head.status_code, head.reason.decode("latin-1"), received)

    def read_chunk(self) -> bytes:
        """The next piece of the body as it arrives, or nothing at its end."""
        with self._closing_on_failure():
            event = self._next_event()
        if isinstance(event, h11.Data):
            return bytes(event.data)
        if self._http.our_state is h11.DONE and self._http.their_state is h11.DONE:
            self._http.start_next_cycle()
        return b""

    def read_body(self) -> bytes:
        body = bytearray()
        while chunk := self.read_chunk():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                self.close()
                raise HttpError(f"the answer is larger than {MAX_BODY_BYTES >> 20} MiB")
        return bytes(body)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._transport.close()

    def _next_event(self) -> object:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            data = self._transport.recv(_READ_BYTES)
            if not data and self._http.their_state is h11.SEND_RESPONSE:
                raise HttpError("the server closed the connection without an answer")
            self._http.receive_data(data)
        return event

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (h11.LocalProtocolError, UnicodeEncodeError):
            self.close()
            # h11's own text would quote the header, which may be the token.
            raise HttpError("the request cannot be written as HTTP") from None
        except h11.RemoteProtocolError:
            self.close()
            raise HttpError("the answer is cut short or is not HTTP") from None
        except BaseException:
            self.close()
            raise
