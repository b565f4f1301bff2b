"""The API server's side of the GRPC egress mode, on plain h2, behind a socket's methods."""

import socket
from collections import deque

from h2 import events
from h2.connection import H2Connection

from demo.client import TIMEOUT
from gateway.tunnel.packets import Packet, PacketParser, PacketType, encode

DIAL_ID = 7


class GrpcChannel:
    def __init__(self, path):
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(TIMEOUT)
        self.sock.connect(str(path))
        self.h2 = H2Connection()
        self.h2.initiate_connection()
        self.h2.increment_flow_control_window(1 << 30)
        self._calls = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.sock.close()

    def call(self, method="/ProxyService/Proxy"):
        number = self.h2.get_next_available_stream_id()
        headers = {":method": "POST", ":scheme": "http", ":path": method, ":authority": "%2Fsock"}
        self.h2.send_headers(number, [*headers.items(), ("content-type", "application/grpc")])
        self.flush()
        call = self._calls[number] = GrpcCall(self, number)
        return call

    def flush(self):
        if data := self.h2.data_to_send():
            self.sock.sendall(data)

    def pump(self):
        if not (data := self.sock.recv(1 << 16)):
            raise ConnectionResetError("the tunnel closed the socket")
        for event in self.h2.receive_data(data):
            if call := self._calls.get(getattr(event, "stream_id", None)):
                call.take(event)
        self.flush()


class GrpcCall:
    """Leaving its `with` block drops the whole channel, as the API server does."""

    def __init__(self, channel, number):
        self.channel, self.number = channel, number
        self.id = self.trailers = self.close_response = None
        self.ended = False
        self.packets = deque()
        self._parser, self._unread = PacketParser(), b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.sock.close()

    def take(self, event):
        if isinstance(event, events.DataReceived):
            self.packets.extend(self._parser.feed(event.data))
            self.channel.h2.acknowledge_received_data(event.flow_controlled_length, self.number)
        elif isinstance(event, events.TrailersReceived):
            self.trailers = dict(event.headers)
        elif isinstance(event, events.StreamEnded | events.StreamReset):
            self.ended = True

    def send_raw(self, data):
        h2 = self.channel.h2
        while data:
            if room := min(h2.local_flow_control_window(self.number), h2.max_outbound_frame_size):
                h2.send_data(self.number, data[:room])
                self.channel.flush()
                data = data[room:]
            else:
                self.channel.pump()

    def next_packet(self):
        """None at the end of the stream."""
        while not (self.packets or self.ended):
            self.channel.pump()
        return self.packets.popleft() if self.packets else None

    def request(self, target, protocol="tcp"):
        self.send_raw(encode(Packet(PacketType.DIAL_REQUEST, protocol, str(target), DIAL_ID)))

    def dial(self, target, protocol="tcp"):
        self.request(target, protocol)
        answer = self.next_packet()
        assert (answer.kind, answer.dial_id) == (PacketType.DIAL_RESPONSE, DIAL_ID)
        if answer.error:
            self.channel.sock.close()
            raise ConnectionError(answer.error)
        assert answer.connection_id
        self.id = answer.connection_id
        return self

    def sendall(self, data):
        for start in range(0, len(data), 32768):
            piece = data[start : start + 32768]
            self.send_raw(encode(Packet(PacketType.DATA, connection_id=self.id, data=piece)))

    def recv(self, size):
        if not (self._unread or self.close_response):
            packet = self.next_packet()
            assert packet.connection_id == self.id
            if packet.kind is PacketType.DATA:
                assert packet.data, "the API server would read an empty packet as the end"
                self._unread = packet.data
            else:
                assert packet.kind is PacketType.CLOSE_RESPONSE
                self.close_response = packet
        data, self._unread = self._unread[:size], self._unread[size:]
        return data

    def request_close(self):
        self.send_raw(encode(Packet(PacketType.CLOSE_REQUEST, connection_id=self.id)))
