"""Ends a stopping agent's streams between two requests, before the agent has to cut them.

The API server keeps its connections to webhooks open and busy, and does not repeat a call that is
cut. The bytes are encrypted, but their direction shows when a call is over: the target has spoken
last, and then fallen silent. The last piece of that answer is delivered together with the end of
the connection, so that the API server's next call dials again, through another agent.
"""

import socket
from contextlib import suppress
from time import monotonic

import gevent

from gateway.tunnel.connect_mode import ApiServerEnd
from kubegate.link.connection import Link
from kubegate.link.dials import ROUTE_HEADER, DialRoute
from kubegate.link.stream import Stream
from kubegate.wire.ends import Bytes, End
from kubegate.wire.tls import TlsEnd

ANSWER_GAP_SECONDS = 0.25  # After this much silence an answer counts as complete.
IDLE_SECONDS = 1.0  # A connection that is used more often is ended with an answer instead.
STEP_SECONDS = 0.05

# Logs and exec do not come as requests and answers, and get the whole drain.
_ROUTES = (DialRoute.POD, DialRoute.SERVICE, DialRoute.NODE)


def wind_down(link: Link, drain_seconds: float) -> None:
    """Run until the link has closed, which its agent will do within `drain_seconds`."""
    closes_at = monotonic() + drain_seconds
    begins_at = closes_at - drain_seconds / 2
    while not link.closed and (now := monotonic()) < closes_at:
        for stream in link.streams():
            if isinstance(stream.peer, _Tap):
                stream.peer.step(now, may_end=now >= begins_at)
            elif stream.request.get(ROUTE_HEADER) in _ROUTES and _client_has_spoken(stream):
                stream.peer = _Tap(stream)
        gevent.sleep(STEP_SECONDS)


def _client_has_spoken(stream: Stream) -> bool:
    return stream.peer is not stream and stream.peer.received > 0


class _Tap(End):
    """Stands between a stream and the API server's End, in the direction of the answers."""

    def __init__(self, stream: Stream) -> None:
        super().__init__()
        self._stream, self._client = stream, stream.peer
        self._holding = self._ended = False
        self._held = b""
        self._spoke_at = monotonic()

    def step(self, now: float, *, may_end: bool) -> None:
        self._holding, client = may_end, self._client
        if self._ended or not may_end:
            return
        if self._stream.wrote_last or client.has_input() or self._stream.paused:
            self._flush()
        elif now - self._spoke_at >= (ANSWER_GAP_SECONDS if self._held else IDLE_SECONDS):
            _shut_out_next_request(client)
            self.write_eof()

    def write(self, data: Bytes) -> None:
        if self._ended:
            return
        self._spoke_at = monotonic()
        self._flush()
        if self._holding:
            self._held = bytes(data)
        else:
            self._client.write(data)

    def write_eof(self) -> None:
        if not self._ended:
            self._ended = True
            self._flush()
            self._client.write_eof()

    def room(self) -> int:
        return self._client.room()

    def pause(self) -> None:
        self._client.pause()

    def resume(self) -> None:
        self._client.resume()

    def abort(self, cause: str) -> None:
        self._flush()
        self._client.abort(cause)

    def _flush(self) -> None:
        held, self._held = self._held, b""
        if held and not self._client.closed:
            self._client.write(held)


def _shut_out_next_request(client: End) -> None:
    """Leave the API server no moment between the answer and the end in which to send again.

    In the GRPC mode both are packets that leave in one write anyway.
    """
    with suppress(OSError):
        if isinstance(client, ApiServerEnd):
            client.refuse_input()
        elif isinstance(client, TlsEnd):
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, (1).to_bytes(4, "little"))
