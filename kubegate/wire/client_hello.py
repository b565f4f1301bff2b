"""Reads the server name and the protocols offered in a TLS ClientHello (RFC 8446, 4.1.2)."""

from dataclasses import dataclass

# With post-quantum key shares and a session ticket, a real hello stays under 4 KiB.
MAX_HELLO_BYTES = 32 * 1024
# A hello may be cut into records anywhere. The bound keeps reading them linear in practice.
MAX_HELLO_RECORDS = 2048
# Of extensions, and of protocols. A real hello has about twenty and two, and each costs a step.
MAX_HELLO_ENTRIES = 128

_HANDSHAKE_RECORD = 22
_TLS_MAJOR_VERSION = 3
_RECORD_HEADER_BYTES = 5
_MAX_RECORD_BYTES = 1 << 14
_CLIENT_HELLO = 1
_MESSAGE_HEADER_BYTES = 4
_VERSION_AND_RANDOM_BYTES = 34
_SERVER_NAME_EXTENSION = b"\x00\x00"
_ALPN_EXTENSION = b"\x00\x10"
_HOST_NAME = 0


class ClientHelloError(ValueError):
    """The bytes are not a TLS ClientHello."""


@dataclass(frozen=True, slots=True)
class ClientHello:
    """The two fields of a ClientHello that the gate routes by."""

    server_name: bytes | None = None
    """Exactly as sent, capitals included."""
    protocols: tuple[bytes, ...] = ()


class ClientHelloParser:
    """Parses a ClientHello from a connection's first bytes, fed in pieces of any size."""

    __slots__ = ("_message", "_pending", "_records")

    def __init__(self) -> None:
        self._pending = bytearray()
        self._message = bytearray()
        self._records = 0

    def feed(self, data: bytes) -> ClientHello | None:
        """Return the hello once it is whole. Bytes beyond it are ignored."""
        self._pending += data
        while self._take_record():
            message = self._message
            if message[0] != _CLIENT_HELLO:
                raise ClientHelloError("the first TLS message is not a ClientHello")
            if len(message) < _MESSAGE_HEADER_BYTES:
                continue
            end = _MESSAGE_HEADER_BYTES + int.from_bytes(message[1:_MESSAGE_HEADER_BYTES])
            if end > MAX_HELLO_BYTES:
                raise ClientHelloError(f"the ClientHello is longer than {MAX_HELLO_BYTES} bytes")
            if len(message) >= end:
                return _parse_body(bytes(message[_MESSAGE_HEADER_BYTES:end]))
        return None

    def _take_record(self) -> bool:
        pending = self._pending
        if (pending and pending[0] != _HANDSHAKE_RECORD) or (
            len(pending) > 1 and pending[1] != _TLS_MAJOR_VERSION
        ):
            raise ClientHelloError("the connection does not begin with a TLS handshake")
        if len(pending) < _RECORD_HEADER_BYTES:
            return False
        size = pending[3] << 8 | pending[4]
        if not 0 < size <= _MAX_RECORD_BYTES:
            raise ClientHelloError("a TLS record is empty or too long")
        end = _RECORD_HEADER_BYTES + size
        if len(pending) < end:
            return False
        self._records += 1
        if self._records > MAX_HELLO_RECORDS:
            raise ClientHelloError(f"the ClientHello has more than {MAX_HELLO_RECORDS} records")
        self._message += pending[_RECORD_HEADER_BYTES:end]
        del pending[:end]
        return True


def _parse_body(body: bytes) -> ClientHello:
    _session_id, at = _vector(body, _VERSION_AND_RANDOM_BYTES, 1)
    _cipher_suites, at = _vector(body, at, 2)
    _compression_methods, at = _vector(body, at, 1)
    if at == len(body):
        return ClientHello()  # Before TLS 1.3 the extensions may be left out.
    extensions, _ = _vector(body, at, 2)
    values = dict(_entries(extensions, 2, 2))
    name, protocols = values.get(_SERVER_NAME_EXTENSION), values.get(_ALPN_EXTENSION)
    return ClientHello(
        None if name is None else _server_name(name),
        () if protocols is None else _protocols(protocols),
    )


def _server_name(extension: bytes) -> bytes | None:
    names, _ = _vector(extension, 0, 2)
    name, _ = _vector(names, 1, 2)
    return name if names[0] == _HOST_NAME else None


def _protocols(extension: bytes) -> tuple[bytes, ...]:
    names, _ = _vector(extension, 0, 2)
    return tuple(name for _, name in _entries(names, 0, 1))


def _entries(data: bytes, kind_width: int, length_width: int) -> list[tuple[bytes, bytes]]:
    """The kinds and values of a list in which each entry is a kind, a length and a value."""
    entries: list[tuple[bytes, bytes]] = []
    at = 0
    while at < len(data):
        if len(entries) == MAX_HELLO_ENTRIES:
            raise ClientHelloError(f"the ClientHello lists more than {MAX_HELLO_ENTRIES} entries")
        kind = data[at : at + kind_width]
        value, at = _vector(data, at + kind_width, length_width)
        entries.append((kind, value))
    return entries


def _vector(data: bytes, at: int, width: int) -> tuple[bytes, int]:
    """The value whose length stands in `width` bytes at `at`, and the offset after it."""
    start = at + width
    end = start + int.from_bytes(data[at:start])
    if end > len(data):
        raise ClientHelloError("the ClientHello is malformed")
    return data[start:end], end
