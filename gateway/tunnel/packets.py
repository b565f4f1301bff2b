"""The packets of the API server's GRPC egress mode, and the gRPC framing around them.

The schema is described to the protobuf library at import, so no generated code is kept.
Nothing here does I/O.
"""

import struct
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

# gRPC's customary limit. The API server sends one packet per write, of 32 KiB or so.
MAX_MESSAGE_BYTES = 4 << 20

_PREFIX = struct.Struct(">BI")  # Whether the message is compressed, and its length.


class PacketError(ValueError):
    """The peer sent something that is not a packet."""


class PacketType(IntEnum):
    """The packet types of the API server's gRPC egress protocol, by their number on the wire."""

    DIAL_REQUEST = 0
    DIAL_RESPONSE = 1
    CLOSE_REQUEST = 2
    CLOSE_RESPONSE = 3
    DATA = 4
    DIAL_CANCEL = 5
    DRAIN = 6


@dataclass(slots=True)
class Packet:
    """One packet of any kind. Fields that its kind lacks keep their defaults."""

    kind: PacketType
    protocol: str = ""
    address: str = ""
    dial_id: int = 0
    connection_id: int = 0
    error: str = ""
    data: bytes = b""


_Field = descriptor_pb2.FieldDescriptorProto
_FIELD_TYPES = {
    "protocol": _Field.TYPE_STRING,
    "address": _Field.TYPE_STRING,
    "dial_id": _Field.TYPE_INT64,
    "connection_id": _Field.TYPE_INT64,
    "error": _Field.TYPE_STRING,
    "data": _Field.TYPE_BYTES,
}
# For each kind: the number of its payload in the envelope, and the payload's fields from 1 up.
_PAYLOADS = {
    PacketType.DIAL_REQUEST: (2, ("protocol", "address", "dial_id")),
    PacketType.DIAL_RESPONSE: (3, ("error", "connection_id", "dial_id")),
    PacketType.DATA: (4, ("connection_id", "error", "data")),
    PacketType.CLOSE_REQUEST: (5, ("connection_id",)),
    PacketType.CLOSE_RESPONSE: (6, ("error", "connection_id")),
    PacketType.DIAL_CANCEL: (7, ("dial_id",)),
    PacketType.DRAIN: (8, ()),
}
_LAYOUTS = {kind.value: (kind, kind.name.lower(), names) for kind, (_, names) in _PAYLOADS.items()}


def _build_envelope() -> Any:
    schema = descriptor_pb2.FileDescriptorProto(name="egress.proto", syntax="proto3")
    envelope = schema.message_type.add(name="Envelope")
    envelope.field.add(name="kind", number=1, type=_Field.TYPE_INT32)
    envelope.oneof_decl.add(name="payload")
    for kind, (number, names) in _PAYLOADS.items():
        payload = schema.message_type.add(name=kind.name)
        for position, name in enumerate(names, start=1):
            payload.field.add(name=name, number=position, type=_FIELD_TYPES[name])
        envelope.field.add(
            name=kind.name.lower(),
            number=number,
            type=_Field.TYPE_MESSAGE,
            type_name=f".{kind.name}",
            oneof_index=0,
        )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Envelope"))


_Envelope = _build_envelope()


def encode(packet: Packet) -> bytes:
    """The packet as one length-prefixed gRPC message."""
    kind, payload, names = _LAYOUTS[packet.kind]
    fields = {name: getattr(packet, name) for name in names}
    message: bytes = _Envelope(kind=kind.value, **{payload: fields}).SerializeToString()
    return _PREFIX.pack(0, len(message)) + message


def _decode(message: bytes) -> Packet | None:
    try:
        envelope = _Envelope.FromString(message)
    except DecodeError as error:
        raise PacketError("a gRPC message is not an egress packet") from error
    if envelope.kind not in _LAYOUTS:
        return None  # A kind from a later Kubernetes release.
    kind, payload, names = _LAYOUTS[envelope.kind]
    fields = getattr(envelope, payload)
    return Packet(kind, **{name: getattr(fields, name) for name in names})


class PacketParser:
    """Turns the bytes of one gRPC stream into packets."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes | memoryview) -> list[Packet]:
        """The packets that `data` completes. After a `PacketError` the stream is beyond repair."""
        self._buffer += data
        packets = []
        while (message := self._next_message()) is not None:
            if packet := _decode(message):
                packets.append(packet)
        return packets

    def _next_message(self) -> bytes | None:
        if len(self._buffer) < _PREFIX.size:
            return None
        compressed, length = _PREFIX.unpack_from(self._buffer)
        if compressed:
            raise PacketError("compressed gRPC messages are not supported")
        if length > MAX_MESSAGE_BYTES:
            raise PacketError(f"a gRPC message of {length} bytes exceeds {MAX_MESSAGE_BYTES}")
        end = _PREFIX.size + length
        if len(self._buffer) < end:
            return None
        message = bytes(self._buffer[_PREFIX.size : end])
        del self._buffer[:end]
        return message
