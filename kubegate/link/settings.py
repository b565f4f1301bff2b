"""HTTP/2 settings (RFC 9113, section 6.5): the frame with ours, and the peer's values."""

import struct
from dataclasses import dataclass

from h2.errors import ErrorCodes
from h2.settings import SettingCodes

from kubegate.link import frames
from kubegate.link.frames import ViolationError
from kubegate.link.headers import MAX_HEADER_BYTES
from kubegate.wire.ends import Bytes

HEADER_TABLE_BYTES = 4096
ACK_FRAME = frames.pack(frames.SETTINGS, frames.ACK, 0)

_SETTING = struct.Struct(">HI")
_FRAME_SIZES = range(frames.MAX_OTHER_FRAME, 1 << 24)


def own_frame(max_streams: int) -> bytes:
    """Our settings, where they differ from the defaults. They hold without an acknowledgement."""
    settings = (
        (SettingCodes.ENABLE_PUSH, 0),
        (SettingCodes.MAX_CONCURRENT_STREAMS, max_streams),
        (SettingCodes.MAX_FRAME_SIZE, frames.MAX_DATA_FRAME),
        (SettingCodes.MAX_HEADER_LIST_SIZE, MAX_HEADER_BYTES),
    )
    return frames.pack(frames.SETTINGS, 0, 0, b"".join(_SETTING.pack(*each) for each in settings))


@dataclass(slots=True)
class PeerSettings:
    """Those of the peer's settings that bind a link. They begin at HTTP/2's defaults."""

    header_table_size: int = HEADER_TABLE_BYTES
    """The smallest so far. A sender may use less than it is allowed, so this never grows."""
    initial_window: int = frames.DEFAULT_WINDOW
    max_frame: int = frames.MAX_OTHER_FRAME
    max_streams: int = 2**32

    def update(self, payload: Bytes) -> None:
        """Take the values in a SETTINGS frame, and skip unknown ones. Raises ViolationError."""
        if len(payload) % _SETTING.size:
            raise ViolationError("invalid HTTP/2 (a cut-off setting)", ErrorCodes.FRAME_SIZE_ERROR)
        for key, value in _SETTING.iter_unpack(payload):
            match key:
                case SettingCodes.HEADER_TABLE_SIZE:
                    self.header_table_size = min(self.header_table_size, value)
                case SettingCodes.MAX_CONCURRENT_STREAMS:
                    self.max_streams = value
                case SettingCodes.INITIAL_WINDOW_SIZE if value <= frames.MAX_WINDOW:
                    self.initial_window = value
                case SettingCodes.INITIAL_WINDOW_SIZE:
                    raise ViolationError("too large a window", ErrorCodes.FLOW_CONTROL_ERROR)
                case SettingCodes.MAX_FRAME_SIZE if value in _FRAME_SIZES:
                    self.max_frame = value
                case SettingCodes.MAX_FRAME_SIZE:
                    raise ViolationError(f"invalid HTTP/2 (a frame size of {value})")
                case SettingCodes.ENABLE_PUSH if value > 1:
                    raise ViolationError(f"invalid HTTP/2 (ENABLE_PUSH set to {value})")
