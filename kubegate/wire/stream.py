"""One HTTP/2 stream of a link, as an End."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import monotonic

from h2.errors import ErrorCodes

from kubegate.wire import frames
from kubegate.wire.connect import printable
from kubegate.wire.ends import LARGE_READ, Bytes, End
from kubegate.wire.flow import Growth, Holding, Window
from kubegate.wire.frames import ViolationError
from kubegate.wire.outlet import Outlet
from kubegate.wire.session import Session

REASON_HEADER = "kubegate-reason"


@dataclass(frozen=True, slots=True)
class Shared:
    """What the streams of one link have in common."""

    streams: dict[int, "Stream"]
    outlet: Outlet
    session: Session
    growth: Growth
    holding: Holding
    on_stream_closed: Callable[[], None]


class Stream(End):
    """The side that did not open it answers with `accept` or `refuse`. Then it can be joined.

    It holds at most its window of what it received, and one write of what it could not send.
    """

    __slots__ = (
        "_credit",
        "_eof_owed",
        "_eof_passed",
        "_inbox",
        "_link",
        "_outbox",
        "_outlet",
        "_window",
        "answered",
        "end_received",
        "end_sent",
        "headers",
        "id",
        "may_receive",
        "on_settled",
        "trailers",
    )

    def __init__(self, link: Shared, stream_id: int) -> None:
        super().__init__()
        self._link, self._outlet = link, link.outlet
        self._window, self._credit = Window(link.growth), link.session.first_credit
        link.streams[stream_id] = self
        self.id = stream_id
        self.headers: Mapping[str, str] = {}
        """The peer's: its request, or its answer to ours."""
        self.trailers: Mapping[str, str] | None = None
        """If set, `write_eof` ends the stream with these."""
        self.answered = self.may_receive = self.end_received = self.end_sent = False
        self.on_settled: Callable[[], object] | None = None
        """Called once, if the peer answers or the stream closes before any answer."""
        self._eof_owed = self._eof_passed = False
        self._inbox = bytearray()
        self._outbox: Bytes = b""

    @property
    def authority(self) -> str:
        """The target that a CONNECT request names. Nothing has checked its syntax."""
        return self.headers.get(":authority", "")

    def accept(self, headers: Mapping[str, str] | None = None) -> None:
        """Answer 200. Like every method here, it does nothing on a closed stream."""
        self._answer({":status": "200", **(headers or {})}, last=False)

    def refuse(self, status: int, reason: str) -> None:
        if not self.answered:
            self._answer({":status": str(status), REASON_HEADER: printable(reason)}, last=True)
            self._link.session.send_reset(self.id, ErrorCodes.NO_ERROR)
            self.end_sent = self.end_received = True
        self.abort(reason)

    def _answer(self, headers: Mapping[str, str], *, last: bool) -> None:
        if not (self.closed or self.answered):
            self.answered, self.on_settled = True, None
            self._link.session.send_headers(self.id, headers, last=last)

    def _settle(self) -> None:
        if self.on_settled is not None:
            on_settled, self.on_settled = self.on_settled, None
            on_settled()

    # From the link to the peer End

    def receive_answer(self, headers: Mapping[str, str]) -> None:
        self.headers, self.answered, self.may_receive = headers, True, True
        self._settle()

    def receive(self, data: Bytes, padding: int = 0) -> None:
        size, window = len(data), self._window
        window.open -= size + padding
        if window.open < 0:
            raise ViolationError("data beyond its window", ErrorCodes.FLOW_CONTROL_ERROR)
        if self.paused or self._inbox:
            self._inbox += data
            self._link.holding.add(size)
            size = 0
        elif size:
            self.received += size
            self.peer.write(data)
        if window.consumed(size + padding):
            self._send_credit()

    def receive_end(self) -> None:
        self.end_received, self.may_receive = True, False
        if self.end_sent:
            self._link.session.forget(self.id)
        self._pass_inbox()

    def start(self) -> None:
        self._pass_inbox()

    def resume(self) -> None:
        self.paused = False
        self._pass_inbox()

    def _pass_inbox(self) -> None:
        while self._inbox and not self.paused:
            data = bytes(memoryview(self._inbox)[:LARGE_READ])
            del self._inbox[:LARGE_READ]
            self._link.holding.add(-len(data))
            self.received += len(data)
            self.peer.write(data)
            if self._window.consumed(len(data)):
                self._send_credit()
        if self.end_received and not (self.paused or self._eof_passed or self.closed):
            self._eof_passed = True
            self.peer.write_eof()
            if self.end_sent:
                self._close(None)

    def _send_credit(self) -> None:
        if not (self.end_received or self.closed):
            self._outlet.send(frames.window_update(self.id, self._window.credit(monotonic())))

    # From the peer End to the link

    def room(self) -> int:
        return min(self._credit, self._outlet.room())

    def write(self, data: Bytes) -> None:
        if self.closed:
            return
        sent = 0 if self._outbox else self._outlet.send_data(self.id, data, self._credit)
        self._credit -= sent
        if sent < len(data) and not self.closed:
            self._outbox = memoryview(b"".join((self._outbox, data[sent:])))
            self.peer.pause()
            self._queue_up()
            self._link.holding.add(len(data) - sent)

    def write_eof(self) -> None:
        self._eof_owed = True
        if self._outbox or self.end_sent or self.closed:
            return
        self.end_sent = True
        if self.trailers is None:
            self._link.session.send_end(self.id)
        else:
            self._link.session.send_headers(self.id, self.trailers, last=True)
        if self.end_received:
            self._link.session.forget(self.id)
        if self._eof_passed:
            self._close(None)

    def add_credit(self, increment: int) -> None:
        """A change of settings can make the increment, and the credit, negative."""
        self._credit += increment
        if self._credit > frames.MAX_WINDOW:
            raise ViolationError("too large a window", ErrorCodes.FLOW_CONTROL_ERROR)
        if self._outbox:
            self._send_outbox()

    def _queue_up(self) -> None:
        if self._credit > 0:  # Otherwise it waits for its own credit, not for the link.
            self._outlet.wait_for_room(self._send_outbox)

    def _send_outbox(self) -> None:
        self._outlet.forget(self._send_outbox)
        sent = self._outlet.send_data(self.id, self._outbox, self._credit)
        if self.closed:
            return
        self._credit -= sent
        self._outbox = self._outbox[sent:] or b""
        self._link.holding.add(-sent)
        if self._outbox:
            self._queue_up()
            return
        if self._eof_owed:
            self.write_eof()
        self.peer.resume()

    def _release(self, cause: str | None) -> None:
        if held := len(self._inbox) + len(self._outbox):
            self._inbox.clear()
            self._outbox = b""
            self._outlet.forget(self._send_outbox)
            self._link.holding.add(-held)
        self._window.release()
        if not (self.end_sent and self.end_received):
            self._link.session.send_reset(self.id, ErrorCodes.CONNECT_ERROR)
        del self._link.streams[self.id]
        self._link.on_stream_closed()
        self._settle()
