"""The GRPC egress mode: one call for each dial, which wraps the connection's bytes in packets.

    API server ── gRPC stream ═ _Call ── _TargetEnd ═ link stream ── agent

Each double line is a pair of joined Ends. The pairs close separately, because the mode has no
half-close, and the last bytes of the side that closes first must still reach the other.
"""

from enum import Enum, auto
from itertools import count
from time import monotonic

from gateway.tunnel import failures
from gateway.tunnel.connect_mode import TARGET_LINGER_SECONDS
from gateway.tunnel.dialer import Dialer
from gateway.tunnel.failures import DialError
from gateway.tunnel.packets import Packet, PacketError, PacketParser, PacketType, encode
from kubegate.link.connection import Link
from kubegate.link.stream import Stream
from kubegate.runtime import log
from kubegate.runtime.tasks import Greenlet, spawn_job
from kubegate.runtime.timer import Timer
from kubegate.wire.ends import Bytes, End, join
from kubegate.wire.socket_end import SocketEnd
from kubegate.wire.sockets import Socket
from kubegate.wire.traffic import Traffic

MODE = "grpc"
METHOD = "/ProxyService/Proxy"
IDLE_SECONDS = 4.0  # For a connection with no call, and then for a call with no dial.

_OK, _UNIMPLEMENTED = "0", "12"  # gRPC's status codes.
_connection_ids = count(1)  # The API server drops packets whose id is 0.
_bad_packets = log.RateLimited("bad packet from the API server")


class GrpcServer:
    """Serves the API server's gRPC connections. A Link does the HTTP/2, with no handshake."""

    def __init__(self, dialer: Dialer, traffic: Traffic) -> None:
        self._dialer, self._traffic = dialer, traffic
        self._links: dict[Link, float] = {}  # When each was last seen with a call.
        self._calls: dict[_Call, float] = {}  # When each began, until it has dialled.

    def serve(self, sock: Socket, early: bytes) -> None:
        transport = SocketEnd(sock, early)
        link = Link(transport, opens=False, on_stream=self._answer, on_close=self._links.pop)
        self._links[link] = monotonic()

    def busy(self) -> bool:
        """Whether a call is open. It outlasts its stream while the API server reads the rest."""
        return any(link.stream_count for link in self._links)

    def sweep(self) -> None:
        now = monotonic()
        for link, used_at in list(self._links.items()):
            if link.stream_count:
                self._links[link] = now
            elif now - used_at >= IDLE_SECONDS:
                link.close("it has no call")
        for call, began in list(self._calls.items()):
            if call.state is not _CallState.NEW:
                del self._calls[call]
            elif now - began >= IDLE_SECONDS:
                call.abort("it made no dial")

    def _answer(self, stream: Stream) -> None:
        status = _OK if stream.headers.get(":path") == METHOD else _UNIMPLEMENTED
        stream.accept({"content-type": "application/grpc"}, trailers={"grpc-status": status})
        if status != _OK:
            stream.write_eof()
            stream.abort("unknown method")
            return
        call = _Call(self._dialer, self._traffic)
        join(stream, call)
        if call.state is _CallState.NEW:
            self._calls[call] = monotonic()


class _CallState(Enum):
    """How far a gRPC call has come with the one connection that it carries."""

    NEW = auto()
    DIALLING = auto()
    OPEN = auto()
    ENDED = auto()


class _Call(End):
    """One gRPC call: acts on its packets. Once it has ended, it reads until its stream closes."""

    __slots__ = ("_connection", "_dialer", "_dialling", "_parser", "_traffic", "state")

    def __init__(self, dialer: Dialer, traffic: Traffic) -> None:
        super().__init__()
        self.state = _CallState.NEW
        self._dialer, self._traffic = dialer, traffic
        self._parser = PacketParser()
        self._dialling: Greenlet | None = None
        self._connection: _TargetEnd | None = None

    def write(self, data: Bytes) -> None:
        try:
            packets = self._parser.feed(data)
        except PacketError as error:
            _bad_packets.add("malformed", error=str(error))
            self.abort(str(error))
            return
        for packet in packets:
            self._on_packet(packet)

    def write_eof(self) -> None:
        self._close_from_client()
        self._close(None)

    def pause(self) -> None:
        self.paused = True
        if self._connection is not None:
            self._connection.peer.pause()

    def resume(self) -> None:
        self.paused = False
        if self._connection is not None:
            self._connection.resume_target()

    def end(self, last: Packet | None) -> None:
        """Send a last packet, if any, and the trailers. Safe to repeat."""
        if self.state is not _CallState.ENDED:
            self._mark_ended()
            if last is not None:
                self.peer.write(encode(last))
            self.peer.write_eof()
            self.peer.resume()  # Only to see the API server's end of the stream.

    def _on_packet(self, packet: Packet) -> None:
        connection = self._connection
        if connection is not None and packet.connection_id == connection.id:
            if packet.kind is PacketType.DATA:
                connection.forward(packet.data)
            elif packet.kind is PacketType.CLOSE_REQUEST:
                self._close_from_client()
        elif packet.kind is PacketType.DIAL_REQUEST and self.state is _CallState.NEW:
            self.state = _CallState.DIALLING
            self._dialling = spawn_job("dial", self._dial, packet)
        elif packet.kind is PacketType.DIAL_CANCEL:
            self._close_from_client()

    def _dial(self, request: Packet) -> None:
        answer = Packet(PacketType.DIAL_RESPONSE, dial_id=request.dial_id)
        try:
            if request.protocol != "tcp":
                raise failures.malformed("the tunnel carries only tcp")
            stream = self._dialer.dial(request.address, MODE)
        except DialError as error:
            answer.error, self._dialling = str(error), None
            self.end(answer)
            return
        connection = _TargetEnd(self, next(_connection_ids))
        if self.state is _CallState.DIALLING:
            answer.connection_id, self._dialling = connection.id, None
            self.peer.write(encode(answer))  # This may pause the call, or end it.
        if self.state is not _CallState.DIALLING:
            stream.abort("the dial was cancelled")
            return
        self.state, self._connection = _CallState.OPEN, connection
        self._traffic.carry(connection, stream)
        if stream.closed:
            connection.abort("closed while connecting")

    def _close_from_client(self) -> None:
        connection = self._connection
        if connection is None:
            self.end(None)
        else:
            self.end(Packet(PacketType.CLOSE_RESPONSE, connection_id=connection.id))
            connection.finish()

    def _mark_ended(self) -> None:
        if self._dialling is not None:
            self._dialling.kill(block=False)
        self.state, self._dialling, self._connection = _CallState.ENDED, None, None

    def _release(self, cause: str | None) -> None:
        connection = self._connection
        self._mark_ended()
        if connection is not None:
            connection.abort(cause or "the call ended")


class _TargetEnd(End):
    """The End joined to the agent's stream, which wraps the target's bytes in packets.

    It holds the first of them until the API server has sent some, since the API server loses data
    that comes right behind the answer to its dial.
    """

    __slots__ = ("_call", "_finished", "_held", "_linger", "_target_ended", "id")

    def __init__(self, call: _Call, connection_id: int) -> None:
        super().__init__()
        self.id = connection_id
        self._call = call
        self._held: Bytes = b""
        self._finished = self._target_ended = False
        self._linger = Timer()

    def forward(self, data: bytes) -> None:
        """Pass the API server's bytes to the target, and release any that were held back."""
        if not data:
            return
        self.received += len(data)
        self.peer.write(data)
        if held := self._held:
            self._held = b""
            self.write(held)
            if not self._call.paused:
                self.peer.resume()

    def resume_target(self) -> None:
        """Read from the target again, unless its first bytes are still held back."""
        if not self._held:
            self.peer.resume()

    def finish(self) -> None:
        """Pass the end of input on, and give the target a moment to take the rest and close."""
        if not (self._finished or self.closed):
            self._finished = True
            self._linger.start(
                TARGET_LINGER_SECONDS, self.abort, "the API server closed the connection"
            )
            self.peer.write_eof()
            self.peer.resume()

    def write(self, data: Bytes) -> None:
        if self._finished:
            self.abort("the API server closed the connection")
        elif self.received:
            self._call.peer.write(
                encode(Packet(PacketType.DATA, connection_id=self.id, data=bytes(data)))
            )
        else:
            self._held = data
            self.peer.pause()

    def write_eof(self) -> None:
        self._call.end(Packet(PacketType.CLOSE_RESPONSE, connection_id=self.id))
        self._target_ended = True
        self.finish()
        if not self.paused:
            self._close(None)

    def pause(self) -> None:
        self.paused = True
        if not self._finished:
            self._call.peer.pause()

    def resume(self) -> None:
        self.paused = False
        if self._target_ended:
            self._close(None)
        else:
            self._call.peer.resume()

    def _release(self, cause: str | None) -> None:
        self._linger.cancel()
        error = f"kubegate: {cause}" if cause else ""
        self._call.end(Packet(PacketType.CLOSE_RESPONSE, connection_id=self.id, error=error))
