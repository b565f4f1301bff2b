"""A link's HTTP/2 state: its settings, which streams are open, and their headers and resets.

h2's connection object is not used: it took a quarter of each dial and a seventh of a link's start,
and a link needs only a set of ids and four settings. hpack compresses the headers.
"""

import struct
from collections.abc import Mapping

from h2 import events
from h2.errors import ErrorCodes
from h2.events import Event
from hpack import Decoder, Encoder

from kubegate.link import frames, settings
from kubegate.link.frames import ViolationError
from kubegate.link.headers import BlockReader, Fields, pack_block
from kubegate.link.sender import Sender
from kubegate.wire.ends import Bytes

_GOAWAY = struct.Struct(">II")  # The last stream that was accepted, and the error code.
_FRAMES_IN_RETURN = 3  # For each stream the peer may send headers, an end and a reset.
_MAX_STREAM_ID = 2**31 - 1


class H2State:
    """Follows the frames that are neither data nor pings, and queues ours on the sender."""

    def __init__(self, sender: Sender, *, client: bool, max_streams: int) -> None:
        self._sender, self._client, self.own_max_streams = sender, client, max_streams
        self._ended = False
        self.initial_window = frames.DEFAULT_WINDOW
        """What a new stream may send before the peer's first window update."""
        self._open: dict[int, bool] = {}  # For each, whether the peer's first headers have come.
        self._highest_id = -1  # Only the client opens streams, so every id is odd.
        self._peer = settings.PeerSettings()
        self._encoder, self._blocks = Encoder(), BlockReader(Decoder())
        sender.send((frames.PREFACE if client else b"") + settings.own_frame(max_streams))

    @property
    def max_streams(self) -> int:
        """How many streams both sides allow."""
        return min(self.own_max_streams, self._peer.max_streams)

    def next_stream_id(self) -> int | None:
        """The next free id, or None. It is not reserved, so send its headers before yielding."""
        return self._highest_id + 2 if self._highest_id < _MAX_STREAM_ID else None

    def has_opened(self, stream_id: int) -> bool:
        """Whether this stream is open now, or was."""
        return stream_id % 2 == 1 and stream_id <= self._highest_id

    def receive(self, kind: int, flags: int, stream_id: int, payload: Bytes) -> list[Event]:
        """Take one frame, and return its events. Raises ViolationError."""
        if kind in (frames.HEADERS, frames.CONTINUATION):
            headers = self._blocks.feed(kind, flags, stream_id, payload)
            return [] if headers is None else self._on_headers(stream_id, headers)
        if kind == frames.RST_STREAM:
            return self._on_reset(stream_id, payload)
        if kind in (frames.SETTINGS, frames.GOAWAY) and stream_id:
            raise ViolationError("invalid HTTP/2 (a frame for the whole link, on a stream)")
        if kind == frames.SETTINGS:
            return self._on_settings(flags, payload)
        return [_termination(payload)] if kind == frames.GOAWAY else []

    def _on_settings(self, flags: int, payload: Bytes) -> list[Event]:
        if not flags & frames.ACK:
            self._peer.update(payload)
            self._send(settings.ACK_FRAME)
            return [events.RemoteSettingsChanged()]
        if payload:
            raise ViolationError("invalid HTTP/2 (settings in an ACK)", ErrorCodes.FRAME_SIZE_ERROR)
        return []

    def _on_headers(self, stream_id: int, headers: Fields) -> list[Event]:
        ended: list[Event] = []
        if self._blocks.ends_stream:
            ended.append(events.StreamEnded(stream_id=stream_id))
        if not self.has_opened(stream_id):
            self._open_for_peer(stream_id)
            return [events.RequestReceived(stream_id=stream_id, headers=headers), *ended]
        if stream_id not in self._open:
            return []  # The peer sent them before our reset reached it.
        if self._open[stream_id]:
            if not ended:
                raise ViolationError("invalid HTTP/2 (trailers that do not end their stream)")
            return ended
        if dict(headers).get(b":status", b"").startswith(b"1") and not ended:
            return []  # An interim answer.
        self._open[stream_id] = True
        return [events.ResponseReceived(stream_id=stream_id, headers=headers), *ended]

    def _open_for_peer(self, stream_id: int) -> None:
        if self._client:
            raise ViolationError("a stream to the side that opens them")
        if stream_id % 2 == 0:
            raise ViolationError("invalid HTTP/2 (a stream that it may not open)")
        if len(self._open) >= self.own_max_streams:
            raise ViolationError("invalid HTTP/2 (TooManyStreamsError)")
        self._highest_id, self._open[stream_id] = stream_id, True

    def _on_reset(self, stream_id: int, payload: Bytes) -> list[Event]:
        if not stream_id or len(payload) != 4:
            raise ViolationError("invalid HTTP/2 (a malformed RST_STREAM)")
        if self._open.pop(stream_id, None) is None:
            return []
        return [events.StreamReset(stream_id=stream_id, error_code=int.from_bytes(payload))]

    def apply_settings(self) -> int:
        """Take over the peer's settings, and return by how much they change each open window."""
        peer, before = self._peer, self.initial_window
        if peer.header_table_size < self._encoder.header_table_size:
            self._encoder.header_table_size = peer.header_table_size
        self._sender.set_max_frame(peer.max_frame)
        self.initial_window = peer.initial_window
        return self.initial_window - before

    def send_headers(self, stream_id: int, headers: Mapping[str, str], *, last: bool) -> None:
        """Open the stream, if its id is new. On one that the peer has reset, do nothing."""
        if stream_id > self._highest_id:
            self._highest_id, self._open[stream_id] = stream_id, False
        if stream_id in self._open:
            self._sender.guard.allow(_FRAMES_IN_RETURN)
            self._send(pack_block(self._encoder, stream_id, headers, last=last))

    def send_end(self, stream_id: int) -> None:
        self._send(frames.header(frames.DATA, frames.END_STREAM, stream_id, 0))

    def forget(self, stream_id: int) -> None:
        """Drop a stream that both sides have ended."""
        self._open.pop(stream_id, None)

    def send_reset(self, stream_id: int, code: ErrorCodes) -> None:
        if self._open.pop(stream_id, None) is not None:
            self._send(frames.pack(frames.RST_STREAM, 0, stream_id, code.to_bytes(4)))

    def end(self, code: ErrorCodes, reason: str) -> None:
        """Send GOAWAY. A peer on h2 allows nothing after it, so later sends do nothing."""
        last_accepted = 0 if self._client else max(self._highest_id, 0)
        payload = _GOAWAY.pack(last_accepted, code) + reason.encode()
        self._send(frames.pack(frames.GOAWAY, 0, 0, payload))
        self._ended = True

    def _send(self, frame: bytes) -> None:
        if not self._ended:
            self._sender.send(frame)


def _termination(goaway: Bytes) -> Event:
    if len(goaway) < _GOAWAY.size:
        raise ViolationError("invalid HTTP/2 (a cut-off GOAWAY)", ErrorCodes.FRAME_SIZE_ERROR)
    event = events.ConnectionTerminated()
    event.last_stream_id, event.error_code = _GOAWAY.unpack_from(goaway)
    event.additional_data = bytes(goaway[_GOAWAY.size :])
    return event
