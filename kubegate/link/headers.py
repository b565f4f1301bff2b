"""HTTP/2 header blocks (RFC 9113, section 4.3): their frames here, their compression by hpack."""

from collections.abc import Mapping
from typing import TypeAlias

from h2.errors import ErrorCodes
from hpack import Decoder, Encoder, HPACKError, OversizedHeaderListError

from kubegate.link import frames
from kubegate.link.frames import ViolationError
from kubegate.wire.ends import Bytes

Fields: TypeAlias = list[tuple[bytes, bytes]]

MAX_HEADER_BYTES = 8192
_MAX_BLOCK_BYTES = 4 * MAX_HEADER_BYTES  # Huffman coding can make a byte nearly four.
_PRIORITY_FLAG, _PRIORITY_BYTES = 0x20, 5


def pack_block(
    encoder: Encoder, stream_id: int, headers: Mapping[str, str], *, last: bool
) -> bytes:
    """A HEADERS frame, and any CONTINUATION frames that the block needs."""
    block, size = encoder.encode(headers.items()), frames.MAX_OTHER_FRAME
    kind, flags, packed = frames.HEADERS, frames.END_STREAM if last else 0, b""
    while len(block) > size:
        packed += frames.pack(kind, flags, stream_id, block[:size])
        kind, flags, block = frames.CONTINUATION, 0, block[size:]
    return packed + frames.pack(kind, flags | frames.END_HEADERS, stream_id, block)


class BlockReader:
    """Gathers a block from its frames. FrameReader has made sure that no others come between."""

    __slots__ = ("_block", "_decoder", "_stream_id", "ends_stream")

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        decoder.max_header_list_size = MAX_HEADER_BYTES
        self._block, self._stream_id = b"", 0
        self.ends_stream = False
        """Whether the latest block is its stream's last frame."""

    def feed(self, kind: int, flags: int, stream_id: int, payload: Bytes) -> Fields | None:
        """The headers, once the block is whole. Raises ViolationError."""
        if kind == frames.HEADERS:
            self._stream_id, self.ends_stream = stream_id, bool(flags & frames.END_STREAM)
            payload = _fragment_of(flags, payload)
        elif stream_id != self._stream_id:
            raise ViolationError("a frame out of place in a header block")
        self._block += payload
        if len(self._block) > _MAX_BLOCK_BYTES:
            raise _too_large()
        if not flags & frames.END_HEADERS:
            return None
        block, self._block = self._block, b""
        try:
            return list(self._decoder.decode(block, raw=True))
        except OversizedHeaderListError:
            raise _too_large() from None
        except (HPACKError, IndexError, TypeError):  # Its text may quote headers.
            raise ViolationError("invalid HTTP/2 (HPACK)", ErrorCodes.COMPRESSION_ERROR) from None


def as_text(fields: Fields) -> dict[str, str]:
    return {str(name, "latin-1"): str(value, "latin-1") for name, value in fields}


def _fragment_of(flags: int, payload: Bytes) -> Bytes:
    if flags & frames.PADDED:
        payload = frames.without_padding(payload)
    if flags & _PRIORITY_FLAG and len(payload) < _PRIORITY_BYTES:
        raise ViolationError("a malformed HEADERS", ErrorCodes.FRAME_SIZE_ERROR)
    return payload[_PRIORITY_BYTES:] if flags & _PRIORITY_FLAG else payload


def _too_large() -> ViolationError:
    return ViolationError("invalid HTTP/2 (DenialOfServiceError)", ErrorCodes.ENHANCE_YOUR_CALM)
