"""A link: many connections as streams of one HTTP/2 connection.

Payload goes from the `receiver` to a `stream`, and from a stream to the `sender`, without passing
here. This file opens streams, handles the other frames, and closes the link.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from time import monotonic
from typing import Any

import gevent
from gevent.event import Event
from h2 import events
from h2.errors import ErrorCodes

from kubegate.link import frames
from kubegate.link.flow import BufferBudget, WindowBudget
from kubegate.link.frames import FrameReader, ViolationError
from kubegate.link.h2_state import H2State
from kubegate.link.headers import as_text
from kubegate.link.keepalive import Keepalive, KeepaliveConfig
from kubegate.link.receiver import Receiver
from kubegate.link.sender import Sender
from kubegate.link.stream import REASON_HEADER, LinkContext, Stream
from kubegate.runtime import log
from kubegate.runtime.tasks import spawn_job
from kubegate.runtime.timer import Timer
from kubegate.wire.ends import Bytes, End, Relay, join
from kubegate.wire.http_connect import printable

ALPN = "kubegate.1"
CONTROL_AUTHORITY = "control:1"

MAX_STREAMS = 4096  # One relay agent may carry every log, exec and webhook of a control plane.
LINGER_SECONDS = 2.0  # For the peer to read our last frames and close.

_SETTINGS_COST = 25  # New settings are applied to every stream.
_REFUSAL_STATUS = re.compile("[45][0-9][0-9]")


class LinkClosedError(ConnectionError):
    """The link ended, or the stream was reset, before the peer answered."""


class StreamRefusedError(ConnectionError):
    """A stream was refused, with an HTTP status and a sentence for the user."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status, self.reason = status, reason


class Link:
    """One end of a link. It owns the transport, and without `keepalive` it sends no pings.

    The side that `opens` streams is the HTTP/2 client, whichever side dialled. On the other,
    `on_stream` runs in a greenlet for each new stream and must answer it. That greenlet is killed
    if the stream is reset first, which cancels a dial. `on_close` is called once, from the loop,
    and must not block. With `preauth` the peer may send no more than the handshake needs, until
    `lift_preauth_limit`.
    """

    def __init__(
        self,
        transport: End,
        *,
        opens: bool,
        keepalive: KeepaliveConfig | None = None,
        on_stream: Callable[[Stream], object] | None = None,
        on_close: Callable[["Link"], object] | None = None,
        max_streams: int = MAX_STREAMS,
        preauth: bool = False,
    ) -> None:
        self.cause: str | None = None
        """Why the link closed, or None while it is open."""
        self._transport, self._on_stream, self._on_close = transport, on_stream, on_close
        streams: dict[int, Stream] = {}
        self._streams: Mapping[int, Stream] = streams
        self._control_id = 0
        self._pong, self._finished = Event(), Event()
        self._linger = Timer()
        self._sender = sender = Sender(transport)
        self._h2_state = h2_state = H2State(sender, client=opens, max_streams=max_streams)
        reader = FrameReader(expect_preface=not opens)
        self._receiver = Receiver(self._streams, sender, reader, self._on_frame, self._end, preauth)
        self._keepalive = Keepalive(
            keepalive or KeepaliveConfig(), self._receiver, sender, self._end
        )
        self._context = LinkContext(
            streams,
            sender,
            h2_state,
            WindowBudget(),
            BufferBudget(self._evict),
            self._on_stream_closed,
        )
        if keepalive is not None:
            self._keepalive.start()
        join(self._receiver, transport, self._on_transport_closed)

    @property
    def closed(self) -> bool:
        return self.cause is not None

    @property
    def stream_count(self) -> int:
        """Open streams, not counting the control stream."""
        return len(self._streams) - (self._control_id in self._streams)

    @property
    def buffered(self) -> int:
        """Bytes that its streams buffer for slow readers."""
        return self._context.buffer_budget.bytes

    @property
    def round_trip(self) -> float | None:
        """The round trip of the last ping that was answered, in seconds."""
        return self._keepalive.round_trip

    def streams(self) -> list[Stream]:
        return list(self._streams.values())

    def lift_preauth_limit(self) -> None:
        self._receiver.lift_preauth_limit()

    def silence(self) -> float:
        """For how long a ping has gone without any byte in return."""
        return self._keepalive.silence()

    def ping(self, timeout: float) -> float:
        """Ping now, and return the round trip. Raises TimeoutError or LinkClosedError."""
        if not self.closed:
            self._pong.clear()
            self._keepalive.ping()
            if not self._pong.wait(timeout):
                raise TimeoutError(f"no answer to a ping within {timeout:g} s")
        if self.closed or self.round_trip is None:
            raise LinkClosedError(self.cause)
        return self.round_trip

    def open(
        self, authority: str, timeout: float, headers: Mapping[str, str] | None = None
    ) -> Stream:
        """Send CONNECT and wait for the answer. Killing the caller resets the stream.

        Raises StreamRefusedError, LinkClosedError or TimeoutError.
        """
        stream, settled = self._request(authority, headers or {}), Event()
        stream.when_settled(settled.set)
        try:
            if not settled.wait(timeout):
                raise TimeoutError(f"no answer within {timeout:g} s")
            if not stream.answered:
                raise LinkClosedError(stream.cause)
            if (status := stream.headers.get(":status", "")) != "200":
                reason = printable(stream.headers.get(REASON_HEADER, "")) or "refused"
                raise StreamRefusedError(
                    int(status) if _REFUSAL_STATUS.fullmatch(status) else 502, reason
                )
        except BaseException:
            stream.abort("not opened")
            raise
        return stream

    def close(self, cause: str) -> None:
        """Reset the open streams and send GOAWAY, after what is already queued. Safe to repeat."""
        self._end(cause, ErrorCodes.NO_ERROR)

    def wait_closed(self, timeout: float | None = None) -> bool:
        """Wait until the transport has closed too, and return whether it has."""
        return self._finished.wait(timeout)

    # Streams

    def _request(self, authority: str, headers: Mapping[str, str]) -> Stream:
        stream_id = self._h2_state.next_stream_id()
        if stream_id is None:
            self.close("its stream ids are used up")
        if stream_id is None or self.closed:
            raise LinkClosedError(self.cause)
        if len(self._streams) >= (limit := self._h2_state.max_streams):
            raise StreamRefusedError(503, f"the link already carries its {limit} streams")
        request = {":method": "CONNECT", ":authority": authority, **headers}
        self._h2_state.send_headers(stream_id, request, last=False)
        stream = self._add_stream(stream_id, authority)
        stream.request = headers
        return stream

    def _add_stream(self, stream_id: int, authority: str | None) -> Stream:
        stream = Stream(self._context, stream_id)
        if stream_id == 1 and authority == CONTROL_AUTHORITY:
            self._control_id = stream_id
        elif self.stream_count == 1:
            self._keepalive.set_busy(True)
        return stream

    def _on_stream_closed(self) -> None:
        if not self.stream_count:
            self._keepalive.set_busy(False)

    def _on_request(self, stream_id: int, headers: dict[str, str]) -> None:
        if self._on_stream is None:
            raise ViolationError("a stream to a side that takes none")
        stream = self._add_stream(stream_id, headers.get(":authority"))
        stream.receive_request(headers)
        if len(self._streams) > self._h2_state.own_max_streams:
            # A stream that both sides have ended counts no longer, but it may still hold bytes.
            stream.refuse(503, "too many streams are waiting for slow readers")
        else:
            job = spawn_job("stream", _serve, self._on_stream, stream)
            stream.when_settled(partial(job.kill, block=False))

    # Frames other than plain payload

    def _on_frame(self, kind: int, flags: int, stream_id: int, payload: Bytes) -> None:
        self._sender.check_peer_reads()
        if kind == frames.DATA:
            self._on_data(flags, stream_id, payload)
            return
        self._sender.guard.charge(_SETTINGS_COST if kind == frames.SETTINGS else 1, monotonic())
        if kind == frames.WINDOW_UPDATE:
            increment = frames.increment_of(payload)
            if not stream_id:
                self._sender.add_credit(increment)
            elif stream := self._streams.get(stream_id):
                stream.add_credit(increment)
        elif kind == frames.PING:
            self._on_ping(flags, stream_id, bytes(payload))
        else:
            for event in self._h2_state.receive(kind, flags, stream_id, payload):
                self._on_event(event)

    def _on_data(self, flags: int, stream_id: int, payload: Bytes) -> None:
        data = frames.without_padding(payload) if flags & frames.PADDED else payload
        stream = self._streams.get(stream_id)
        if not data:
            self._sender.guard.charge(1, monotonic())
        if stream is None and self._h2_state.has_opened(stream_id):
            return  # The peer sent it before our reset reached it.
        if stream is None or not stream.may_receive:
            raise ViolationError("data on a stream that is not open")
        stream.receive(data, len(payload) - len(data))
        if flags & frames.END_STREAM and not stream.closed:
            stream.receive_end()

    def _on_ping(self, flags: int, stream_id: int, token: bytes) -> None:
        if stream_id or len(token) != 8:
            raise ViolationError("a malformed PING")
        if not flags & frames.ACK:
            self._sender.send(frames.pack(frames.PING, frames.ACK, 0, token))
        elif (round_trip := self._keepalive.receive_pong(token)) is not None:
            self._context.window_budget.note_round_trip(round_trip)
            self._pong.set()

    def _on_event(self, event: Any) -> None:
        if isinstance(event, events.RequestReceived):
            self._on_request(event.stream_id, as_text(event.headers))
        elif isinstance(event, events.RemoteSettingsChanged):
            if change := self._h2_state.apply_settings():
                for each in list(self._streams.values()):
                    each.add_credit(change)
        elif isinstance(event, events.ConnectionTerminated):
            reason = printable((event.additional_data or b"").decode("latin-1"))
            self._end(f"closed by the peer: {reason}" if reason else "closed by the peer")
        elif stream := self._streams.get(getattr(event, "stream_id", 0)):
            if isinstance(event, events.ResponseReceived):
                stream.receive_answer(as_text(event.headers))
            elif isinstance(event, events.StreamEnded):
                stream.receive_end()
            elif isinstance(event, events.StreamReset):
                stream.abort("reset at the other end of the link")

    # Ending

    def _end(self, cause: str, code: ErrorCodes | None = None) -> None:
        """Close the link. With a `code` the peer is told why; without, the transport is reset."""
        if self.cause is None:
            self.cause = cause
            self._receiver.discard_input()
            self._keepalive.stop()
            self._pong.set()
            self._h2_state.end(ErrorCodes.CANCEL if code is None else code, printable(cause))
            if code is not None:
                self._half_close(keep_reading=code == ErrorCodes.NO_ERROR)
            for stream in list(self._streams.values()):
                # A stream that both sides have ended keeps its last bytes for its reader.
                if not (stream.end_sent and stream.end_received):
                    stream.abort(cause)
            if self._on_close is not None:
                gevent.get_hub().loop.run_callback(_contained, self._on_close, self)
        if code is None:
            self._receiver.abort(cause)

    def _evict(self, cause: str) -> None:
        """Close the link and free every buffer, those of finished streams too."""
        self._end(cause)
        for stream in list(self._streams.values()):
            stream.abort(cause)

    def _half_close(self, *, keep_reading: bool) -> None:
        # Closing at once, with input unread, would make the kernel drop what we just wrote.
        self._linger.start(
            LINGER_SECONDS, _contained, self._receiver.abort, "the peer did not close"
        )
        self._sender.flush()
        self._transport.write_eof()
        if not keep_reading:
            self._transport.pause()

    def _on_transport_closed(self, relay: Relay) -> None:
        self._linger.cancel()
        self._end(relay.cause or "the connection closed")
        self._finished.set()


def close_links(links: Iterable[Link], cause: str) -> None:
    """Close all these links, and wait LINGER_SECONDS in all for their peers to close too."""
    closing = list(links)
    for link in closing:
        link.close(cause)
    give_up_at = monotonic() + LINGER_SECONDS
    for link in closing:
        link.wait_closed(max(0, give_up_at - monotonic()))


def _contained(callback: Callable[[Any], object], argument: object) -> None:
    """Run a loop callback for one link. Left to the loop, its exception would end the process."""
    try:
        callback(argument)
    except Exception as failure:
        log.defect("link", failure)


def _serve(on_stream: Callable[[Stream], object], stream: Stream) -> None:
    try:
        on_stream(stream)
    except BaseException:
        stream.when_settled(None)
        stream.abort("internal error")
        raise
    if not stream.answered:
        stream.refuse(500, "the stream was not handled")
