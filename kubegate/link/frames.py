"""HTTP/2 framing (RFC 9113, section 4), without I/O.

h2 costs tens of microseconds a frame, and checks a frame's size only once it has buffered it. So
frames are cut here, and the link handles each kind itself.
"""

import struct
from typing import TypeAlias

from h2.errors import ErrorCodes

from kubegate.wire.ends import Bytes

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"

DATA, HEADERS, SETTINGS, PUSH_PROMISE, PING, WINDOW_UPDATE, CONTINUATION = 0, 1, 4, 5, 6, 8, 9
PRIORITY, RST_STREAM, GOAWAY = 2, 3, 7
END_STREAM = ACK = 0x1
END_HEADERS = 0x4
PADDED = 0x8

DEFAULT_WINDOW = 65535
MAX_WINDOW = 2**31 - 1
MAX_DATA_FRAME = 256 << 10
MAX_OTHER_FRAME = 16 << 10

Frame: TypeAlias = tuple[int, int, int, Bytes]
"""Type, flags, stream id and payload."""

HEADER = struct.Struct(">IBI")  # The first word holds the length and the type.
_HEADER_SIZE = HEADER.size
_HEADER_BLOCK_KINDS = (HEADERS, CONTINUATION)
_STREAM_ID_MASK = 2**31 - 1


class ViolationError(Exception):
    """The peer broke the protocol or a limit, which ends its link."""

    def __init__(self, message: str, code: ErrorCodes = ErrorCodes.PROTOCOL_ERROR) -> None:
        super().__init__(message)
        self.code = code


def header(kind: int, flags: int, stream_id: int, length: int) -> bytes:
    return HEADER.pack(length << 8 | kind, flags, stream_id)


def pack(kind: int, flags: int, stream_id: int, payload: Bytes = b"") -> bytes:
    return header(kind, flags, stream_id, len(payload)) + payload


def window_update(stream_id: int, increment: int) -> bytes:
    return pack(WINDOW_UPDATE, 0, stream_id, increment.to_bytes(4))


def increment_of(payload: Bytes) -> int:
    """The credit in a WINDOW_UPDATE."""
    if len(payload) != 4 or not (increment := int.from_bytes(payload) & MAX_WINDOW):
        raise ViolationError("a malformed WINDOW_UPDATE")
    return increment


def without_padding(payload: Bytes) -> Bytes:
    if not payload or payload[0] >= len(payload):
        raise ViolationError("more padding than payload")
    return payload[1 : len(payload) - payload[0]]


class FrameReader:
    """Cuts a byte stream into frames.

    Unpadded DATA is never buffered: it comes out in pieces as it arrives, and only a frame's last
    piece has its flags. Any other frame comes out whole.
    """

    __slots__ = ("_data_left", "_data_of", "_in_headers", "_needed", "_partial", "_preface")

    def __init__(self, *, expect_preface: bool) -> None:
        self._preface = PREFACE if expect_preface else b""
        self._partial = bytearray()
        self._needed = 0  # The size that `_partial` must reach to be worth another look.
        self._data_left = 0
        self._data_of = (0, 0)  # Flags and stream of the DATA frame that is under way.
        self._in_headers = False

    def feed(self, data: Bytes) -> list[Frame]:
        """Parse more bytes into frames, whose payloads may be views of `data`.

        Raises ViolationError.
        """
        if self._preface:
            data = self._skip_preface(data)
        if self._partial:
            self._partial += data
            if len(self._partial) < self._needed:
                return []
            data = bytes(self._partial)
            self._partial.clear()
        view = memoryview(data)
        frames: list[Frame] = []
        at, end = self._continue_data(view, frames) if self._data_left else 0, len(view)
        needed = _HEADER_SIZE
        while end - at >= _HEADER_SIZE:
            word, flags, stream_id = HEADER.unpack_from(view, at)
            kind, length, stream_id = word & 0xFF, word >> 8, stream_id & _STREAM_ID_MASK
            if kind != DATA or self._in_headers or length > MAX_DATA_FRAME:
                self._check(kind, length)
            body = at + _HEADER_SIZE
            if body + length <= end:
                at = body + length
                frames.append((kind, flags, stream_id, view[body:at]))
                if kind in _HEADER_BLOCK_KINDS:
                    self._in_headers = not flags & END_HEADERS
            elif kind == DATA and not flags & PADDED:
                self._data_left, self._data_of = length, (flags, stream_id)
                at = body + self._continue_data(view[body:], frames)
            else:
                needed += length
                break
        if at < end:
            self._partial += view[at:]
            self._needed = needed
        return frames

    def _skip_preface(self, data: Bytes) -> Bytes:
        size = min(len(data), len(self._preface))
        if data[:size] != self._preface[:size]:
            raise ViolationError("something other than HTTP/2")
        self._preface = self._preface[size:]
        return data[size:]

    def _continue_data(self, view: memoryview, frames: list[Frame]) -> int:
        size = min(self._data_left, len(view))
        self._data_left -= size
        if size:
            flags, stream_id = self._data_of
            frames.append((DATA, 0 if self._data_left else flags, stream_id, view[:size]))
        return size

    def _check(self, kind: int, length: int) -> None:
        if length > (MAX_DATA_FRAME if kind == DATA else MAX_OTHER_FRAME):
            raise ViolationError(f"a frame of {length} bytes", ErrorCodes.FRAME_SIZE_ERROR)
        if self._in_headers != (kind == CONTINUATION):
            raise ViolationError("a frame out of place in a header block")
        if kind == PUSH_PROMISE:
            raise ViolationError("a server push")
