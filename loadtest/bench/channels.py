"""The load generator's connections, kept lean so that it is not what a run measures."""

import socket
import ssl
import struct
from pathlib import Path
from typing import Protocol

import hpack

from demo.client import TIMEOUT
from gateway.tunnel.packets import Packet, PacketParser, PacketType, encode
from kubegate.wire.address import HostPort

_SCRATCH = memoryview(bytearray(1 << 20))
_TIMEVAL = struct.pack("ll", int(TIMEOUT), 0)


class Channel(Protocol):
    sock: socket.socket

    def send(self, data: bytes) -> None: ...

    def receive(self) -> int:
        """Read once and count the payload, which may be none. The end of input is an error."""

    def skim(self) -> int:
        """The same for a bulk transfer, where a few bytes of framing may count as payload."""

    def close(self) -> None: ...


class Plain:
    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        if not isinstance(sock, ssl.SSLSocket):
            # Python's own timeout costs a poll before each read; the kernel's costs nothing.
            sock.settimeout(None)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _TIMEVAL)

    def send(self, data: bytes) -> None:
        self.sock.sendall(data)

    def receive(self) -> int:
        if count := self.sock.recv_into(_SCRATCH):
            return count
        raise ConnectionError("the connection ended in the middle of a measurement")

    skim = receive

    def close(self) -> None:
        self.sock.close()


_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _GOAWAY, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
_ACK, _END_HEADERS, _INITIAL_WINDOW_SIZE = 1, 4, 4
# The most that grpc-go, and so kube-apiserver, grows its windows to.
_WINDOW = 16 << 20
_FRAME = struct.Struct(">IBI")  # Length and type, flags, stream.


def _frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return _FRAME.pack(len(payload) << 8 | kind, flags, stream) + payload


_REQUEST = [
    (":method", "POST"),
    (":scheme", "http"),
    (":path", "/ProxyService/Proxy"),
    (":authority", "localhost"),
    ("content-type", "application/grpc"),
    ("te", "trailers"),
]
_OPENING = (
    b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
    + _frame(_SETTINGS, 0, 0, struct.pack(">HI", _INITIAL_WINDOW_SIZE, _WINDOW))
    + _frame(_WINDOW_UPDATE, 0, 0, (_WINDOW - 65535).to_bytes(4))
    + _frame(_HEADERS, _END_HEADERS, 1, hpack.Encoder().encode(_REQUEST))
)


class Grpc:
    """One dial in the GRPC egress mode: one connection with one stream, as kube-apiserver makes.

    It frames HTTP/2 by hand, because h2 would cost more than the servers it measures. It keeps
    no count of its send window, since no workload has more than one small message in flight.
    """

    def __init__(self, path: Path, target: HostPort) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _TIMEVAL)
        self.sock.connect(str(path))
        self._parser = PacketParser()
        self._unparsed = b""
        self._uncredited = 0
        self._id = 0
        request = Packet(
            PacketType.DIAL_REQUEST, protocol="tcp", address=str(target), dial_id=id(self)
        )
        self.sock.sendall(_OPENING + _frame(_DATA, 0, 1, encode(request)))
        while not self._id:
            self.receive()

    def send(self, data: bytes) -> None:
        self._send(Packet(PacketType.DATA, connection_id=self._id, data=data))

    def receive(self) -> int:
        count = 0
        for packet in self._parser.feed(self._read_stream()):
            if packet.error or packet.kind is PacketType.CLOSE_RESPONSE:
                raise ConnectionError(packet.error or "the target closed the connection")
            self._id = packet.connection_id
            count += len(packet.data)
        return count

    def skim(self) -> int:
        """Decoding each packet here would count against the server that sends smaller ones."""
        return len(self._read_stream())

    def close(self) -> None:
        with self.sock:
            self._send(Packet(PacketType.CLOSE_REQUEST, connection_id=self._id))

    def _send(self, packet: Packet) -> None:
        self.sock.sendall(_frame(_DATA, 0, 1, encode(packet)))

    def _read_stream(self) -> bytes:
        size = self.sock.recv_into(_SCRATCH)
        if not size:
            raise ConnectionError("the connection ended in the middle of a measurement")
        data, start, pieces = self._unparsed + _SCRATCH[:size], 0, []
        while start + _FRAME.size <= len(data):
            word, flags, _ = _FRAME.unpack_from(data, start)
            end = start + _FRAME.size + (word >> 8)
            if end > len(data):
                break
            payload, start = data[start + _FRAME.size : end], end
            if word & 0xFF == _DATA:
                pieces.append(payload)
            else:
                self._answer(word & 0xFF, flags, payload)
        self._unparsed = data[start:]
        stream = b"".join(pieces)
        self._credit(len(stream))
        return stream

    def _answer(self, kind: int, flags: int, payload: bytes) -> None:
        if kind in (_RESET, _GOAWAY):
            raise ConnectionError("the server ended the gRPC stream")
        if kind in (_SETTINGS, _PING) and not flags & _ACK:
            self.sock.sendall(_frame(kind, _ACK, 0, payload if kind == _PING else b""))

    def _credit(self, count: int) -> None:
        self._uncredited += count
        if self._uncredited >= _WINDOW // 4:
            amount, self._uncredited = self._uncredited.to_bytes(4), 0
            self.sock.sendall(b"".join(_frame(_WINDOW_UPDATE, 0, s, amount) for s in (0, 1)))
