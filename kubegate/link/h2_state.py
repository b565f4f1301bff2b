"""The part of a link that h2 keeps: settings, headers, stream ids and resets.

h2 never sees DATA or a window. Its own windows therefore never move, and stay out of the way. It
hears of a stream's clean end once, when both sides have ended it.
"""

import struct
from collections.abc import Callable, Mapping
from contextlib import suppress

from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.events import Event
from h2.exceptions import H2Error, NoAvailableStreamIDError, StreamClosedError
from h2.settings import SettingCodes, Settings

from kubegate.link import frames
from kubegate.link.frames import ViolationError
from kubegate.link.sender import Sender
from kubegate.wire.ends import Bytes

MAX_HEADER_BYTES = 8192
HEADER_TABLE_BYTES = 4096

_SETTING = struct.Struct(">HI")
_KNOWN_SETTINGS = frozenset(SettingCodes)
_FRAMES_IN_RETURN = 3  # For each stream the peer may send headers, an end and a reset.


class _Connection(H2Connection):
    """An h2 connection that stays fast with thousands of streams.

    h2 scans all its streams whenever one opens, to count them and to drop the closed ones. This
    one scans only when their number has doubled, or when the limit is near. It overrides h2's
    internals, which is why pyproject.toml pins h2's version.
    """

    MAX_CLOSED_STREAMS = 1024  # h2 remembers 65,536, which takes 11 MiB a link.
    _scan_at = 0

    @property
    def open_outbound_streams(self) -> int:
        if len(self.streams) < min(self._scan_at, self.remote_settings.max_concurrent_streams):
            return len(self.streams)
        return self._counted(super().open_outbound_streams)

    @property
    def open_inbound_streams(self) -> int:
        if len(self.streams) < min(self._scan_at, self.local_settings.max_concurrent_streams):
            return len(self.streams)
        return self._counted(super().open_inbound_streams)

    def _counted(self, count: int) -> int:
        self._scan_at = 2 * count + 8
        return count


def _sanitized(settings: Bytes) -> Bytes:
    """Drop unknown settings and cap the header table, which h2 would let a peer grow at will."""
    if len(settings) % _SETTING.size:
        return settings  # For h2 to reject.
    known = {key: value for key, value in _SETTING.iter_unpack(settings) if key in _KNOWN_SETTINGS}
    if known.get(SettingCodes.HEADER_TABLE_SIZE, 0) > HEADER_TABLE_BYTES:
        known[SettingCodes.HEADER_TABLE_SIZE] = HEADER_TABLE_BYTES
    return b"".join(_SETTING.pack(*setting) for setting in known.items())


class H2State:
    """Wraps h2's connection, and queues on the sender whatever h2 wants sent."""

    def __init__(self, sender: Sender, *, client: bool, max_streams: int) -> None:
        self._sender, self.own_max_streams = sender, max_streams
        self._ended = False
        self.initial_window = frames.DEFAULT_WINDOW
        """What a new stream may send before the peer's first window update."""
        config = H2Configuration(
            client_side=client,
            header_encoding="latin-1",
            validate_outbound_headers=False,
            validate_inbound_headers=False,  # None is passed on, and each reader checks its own.
            normalize_outbound_headers=False,
            normalize_inbound_headers=False,
        )
        self._h2 = _Connection(config)
        settings = {
            SettingCodes.ENABLE_PUSH: 0,
            SettingCodes.MAX_CONCURRENT_STREAMS: max_streams,
            SettingCodes.MAX_FRAME_SIZE: frames.MAX_DATA_FRAME,
            SettingCodes.MAX_HEADER_LIST_SIZE: MAX_HEADER_BYTES,
        }
        # As initial values the limits hold at once, not only when the peer acknowledges them.
        self._h2.local_settings = Settings(client=client, initial_values=settings)
        self._h2.decoder.max_header_list_size = MAX_HEADER_BYTES
        self._call_h2(self._h2.initiate_connection)
        if not client:
            self._h2.receive_data(frames.PREFACE)  # The frame reader checks the real one.

    @property
    def max_streams(self) -> int:
        """How many streams both sides allow."""
        return min(self.own_max_streams, self._h2.remote_settings.max_concurrent_streams)

    def next_stream_id(self) -> int | None:
        """The next free id, or None. It is not reserved, so send its headers before yielding."""
        try:
            return self._h2.get_next_available_stream_id()
        except NoAvailableStreamIDError:
            return None

    def has_opened(self, stream_id: int) -> bool:
        """Whether this stream is open now, or was."""
        highest = max(self._h2.highest_inbound_stream_id, self._h2.highest_outbound_stream_id)
        return stream_id % 2 == 1 and stream_id <= highest

    def receive(self, kind: int, flags: int, stream_id: int, payload: Bytes) -> list[Event]:
        """Give h2 one frame, and return its events. Raises ViolationError."""
        if kind == frames.SETTINGS:
            payload = _sanitized(payload)
        try:
            events = self._h2.receive_data(frames.pack(kind, flags, stream_id, payload))
        except H2Error as error:  # Its text may quote headers, so only its kind is passed on.
            code = getattr(error, "error_code", ErrorCodes.PROTOCOL_ERROR)
            raise ViolationError(f"invalid HTTP/2 ({type(error).__name__})", code) from None
        if answer := self._h2.data_to_send():
            self._sender.send(answer)
        return events

    def apply_settings(self) -> int:
        """Take over the peer's settings, and return by how much they change each open window."""
        settings, before = self._h2.remote_settings, self.initial_window
        self._sender.set_max_frame(settings.max_frame_size)
        self.initial_window = settings.initial_window_size
        return self.initial_window - before

    def send_headers(self, stream_id: int, headers: Mapping[str, str], *, last: bool) -> None:
        self._sender.guard.allow(_FRAMES_IN_RETURN)
        self._call_h2(self._h2.send_headers, stream_id, headers.items(), last)

    def send_end(self, stream_id: int) -> None:
        if not self._ended:
            self._sender.send(frames.header(frames.DATA, frames.END_STREAM, stream_id, 0))

    def forget(self, stream_id: int) -> None:
        """Drop a stream that both sides have ended. h2 takes an unknown old id for a closed one."""
        self._h2.streams.pop(stream_id, None)

    def send_reset(self, stream_id: int, code: ErrorCodes) -> None:
        self._call_h2(self._h2.reset_stream, stream_id, code)

    def end(self, code: ErrorCodes, reason: str) -> None:
        """Send GOAWAY. h2 allows nothing after it, so later sends do nothing."""
        self._h2.clear_outbound_data_buffer()  # After an error it holds a GOAWAY with no reason.
        self._call_h2(self._h2.close_connection, code, reason.encode())
        self._ended = True

    def _call_h2(self, action: Callable[..., object], *args: object) -> None:
        if not self._ended:
            with suppress(StreamClosedError):  # The peer's reset came first.
                action(*args)
                self._sender.send(self._h2.data_to_send())
