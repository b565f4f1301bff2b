"""A link's HTTP/2 state: its settings, which streams are open, and their headers and resets.

h2 keeps the settings and the GOAWAY, and with them the sizes of hpack's tables. It never sees a
stream: its state machine for one took a quarter of each dial, and a link needs only a set of ids.
"""

import struct
from collections.abc import Mapping

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.events import Event
from h2.exceptions import H2Error
from h2.settings import SettingCodes, Settings

from kubegate.link import frames
from kubegate.link.frames import ViolationError
from kubegate.link.headers import MAX_HEADER_BYTES, BlockReader, Fields, pack_block
from kubegate.link.sender import Sender
from kubegate.wire.ends import Bytes

HEADER_TABLE_BYTES = 4096

_SETTING = struct.Struct(">HI")
_KNOWN_SETTINGS = frozenset(SettingCodes)
_FRAMES_IN_RETURN = 3  # For each stream the peer may send headers, an end and a reset.
_MAX_STREAM_ID = 2**31 - 1


def _sanitized(settings: Bytes) -> Bytes:
    """Drop unknown settings and cap the header table, which h2 would let a peer grow at will."""
    if len(settings) % _SETTING.size:
        return settings  # For h2 to reject.
    known = {key: value for key, value in _SETTING.iter_unpack(settings) if key in _KNOWN_SETTINGS}
    if known.get(SettingCodes.HEADER_TABLE_SIZE, 0) > HEADER_TABLE_BYTES:
        known[SettingCodes.HEADER_TABLE_SIZE] = HEADER_TABLE_BYTES
    return b"".join(_SETTING.pack(*setting) for setting in known.items())


class H2State:
    """Follows the frames that are neither data nor pings, and queues ours on the sender."""

    def __init__(self, sender: Sender, *, client: bool, max_streams: int) -> None:
        self._sender, self._client, self.own_max_streams = sender, client, max_streams
        self._ended = False
        self.initial_window = frames.DEFAULT_WINDOW
        """What a new stream may send before the peer's first window update."""
        self._open: dict[int, bool] = {}  # For each, whether the peer's first headers have come.
        self._highest_id = -1  # Only the client opens streams, so every id is odd.
        self._h2 = H2Connection(H2Configuration(client_side=client))
        settings = {
            SettingCodes.ENABLE_PUSH: 0,
            SettingCodes.MAX_CONCURRENT_STREAMS: max_streams,
            SettingCodes.MAX_FRAME_SIZE: frames.MAX_DATA_FRAME,
            SettingCodes.MAX_HEADER_LIST_SIZE: MAX_HEADER_BYTES,
        }
        # As initial values the limits hold at once, not only when the peer acknowledges them.
        self._h2.local_settings = Settings(client=client, initial_values=settings)
        self._blocks = BlockReader(self._h2.decoder)
        self._h2.initiate_connection()
        sender.send(self._h2.data_to_send())
        if not client:
            self._h2.receive_data(frames.PREFACE)  # The frame reader checks the real one.

    @property
    def max_streams(self) -> int:
        """How many streams both sides allow."""
        return min(self.own_max_streams, self._h2.remote_settings.max_concurrent_streams)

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
        if kind == frames.PRIORITY:
            return []
        if kind == frames.SETTINGS:
            payload = _sanitized(payload)
        try:
            found = self._h2.receive_data(frames.pack(kind, flags, stream_id, payload))
        except H2Error as error:
            code = getattr(error, "error_code", ErrorCodes.PROTOCOL_ERROR)
            raise ViolationError(f"invalid HTTP/2 ({type(error).__name__})", code) from None
        if answer := self._h2.data_to_send():
            self._sender.send(answer)
        return found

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
        settings, before = self._h2.remote_settings, self.initial_window
        self._sender.set_max_frame(settings.max_frame_size)
        self.initial_window = settings.initial_window_size
        return self.initial_window - before

    def send_headers(self, stream_id: int, headers: Mapping[str, str], *, last: bool) -> None:
        """Open the stream, if its id is new. On one that the peer has reset, do nothing."""
        if stream_id > self._highest_id:
            self._highest_id, self._open[stream_id] = stream_id, False
        if stream_id in self._open:
            self._sender.guard.allow(_FRAMES_IN_RETURN)
            self._send(pack_block(self._h2.encoder, stream_id, headers, last=last))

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
        self._h2.clear_outbound_data_buffer()  # After an error it holds a GOAWAY with no reason.
        last_accepted = 0 if self._client else max(self._highest_id, 0)
        self._h2.close_connection(code, reason.encode(), last_accepted)
        self._send(self._h2.data_to_send())
        self._ended = True

    def _send(self, frame: bytes) -> None:
        if not self._ended:
            self._sender.send(frame)
