"""One HTTP/2 stream of a link, as an End."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import monotonic

from h2.errors import ErrorCodes

from kubegate.link import frames
from kubegate.link.flow import BufferBudget, ReceiveWindow, WindowBudget
from kubegate.link.frames import ViolationError
from kubegate.link.h2_state import H2State
from kubegate.link.sender import Sender
from kubegate.wire.ends import LARGE_READ, Bytes, End
from kubegate.wire.http_connect import printable

REASON_HEADER = "kubegate-reason"
_NO_HEADERS: Mapping[str, str] = {}


@dataclass(frozen=True, slots=True)
class LinkContext:
    """The parts of a link that its streams use. Each stream enters and leaves `streams` itself."""

    streams: dict[int, "Stream"]
    sender: Sender
    h2_state: H2State
    window_budget: WindowBudget
    buffer_budget: BufferBudget
    on_stream_closed: Callable[[], None]


class Stream(End):
    """One connection carried over a link.

    The side that did not open it answers with `accept` or `refuse`, and then it can be joined. It
    buffers at most its window of what it received, and one write of what it could not send.
    """

    __slots__ = (
        "_credit",
        "_eof_delivered",
        "_eof_pending",
        "_link",
        "_sender",
        "_unread",
        "_unsent",
        "_window",
        "answered",
        "end_received",
        "end_sent",
        "headers",
        "id",
        "may_receive",
        "on_settled",
        "request",
        "trailers",
        "wrote_last",
    )

    def __init__(self, link: LinkContext, stream_id: int) -> None:
        super().__init__()
        self._link, self._sender = link, link.sender
        self._window, self._credit = ReceiveWindow(link.window_budget), link.h2_state.initial_window
        link.streams[stream_id] = self
        self.id = stream_id
        self.headers: Mapping[str, str] = {}
        """The peer's: its request, or its answer to ours."""
        self.request: Mapping[str, str] = _NO_HEADERS
        """The further headers with which this side opened it."""
        self.trailers: Mapping[str, str] | None = None
        """If given to `accept`, `write_eof` ends the stream with these."""
        self.answered = self.may_receive = self.end_received = self.end_sent = False
        self.wrote_last = False
        """Whether its latest bytes were written to it, and not received."""
        self.on_settled: Callable[[], object] | None = None
        self._eof_pending = self._eof_delivered = False
        self._unread = bytearray()
        self._unsent: Bytes = b""

    @property
    def authority(self) -> str:
        """The target that a CONNECT request names. Nothing has checked its syntax."""
        return self.headers.get(":authority", "")

    def when_settled(self, callback: Callable[[], object] | None) -> None:
        """Have `callback` called once, if the peer answers or the stream closes unanswered."""
        self.on_settled = callback

    def accept(
        self, headers: Mapping[str, str] | None = None, trailers: Mapping[str, str] | None = None
    ) -> None:
        """Answer 200. Like every method here, it does nothing on a closed stream."""
        self.trailers = trailers or self.trailers
        self._answer({":status": "200", **(headers or {})}, last=False)

    def refuse(self, status: int, reason: str) -> None:
        """Answer with an error status and a sentence for the user, and close."""
        if not self.answered:
            self._answer({":status": str(status), REASON_HEADER: printable(reason)}, last=True)
            self._link.h2_state.send_reset(self.id, ErrorCodes.NO_ERROR)
            self.end_sent = self.end_received = True
        self.abort(reason)

    def _answer(self, headers: Mapping[str, str], *, last: bool) -> None:
        if not (self.closed or self.answered):
            self.answered, self.on_settled = True, None
            self._link.h2_state.send_headers(self.id, headers, last=last)

    def _settle(self) -> None:
        if self.on_settled is not None:
            on_settled, self.on_settled = self.on_settled, None
            on_settled()

    # From the link to the peer End

    def receive_request(self, headers: Mapping[str, str]) -> None:
        self.headers, self.may_receive = headers, True

    def receive_answer(self, headers: Mapping[str, str]) -> None:
        self.headers, self.answered, self.may_receive = headers, True, True
        self._settle()

    def receive(self, data: Bytes, padding: int = 0) -> None:
        size, self.wrote_last = len(data), False
        if self.paused or self._unread:
            self._window.received(size)
            self._unread += data
            self._link.buffer_budget.add(size)
            size = 0
        update_due = self._window.passed_on(size + padding)
        if size:
            self.received += size
            self.peer.write(data)
        if update_due:
            self._send_credit()

    def receive_end(self) -> None:
        self.end_received, self.may_receive = True, False
        if self.end_sent:
            self._link.h2_state.forget(self.id)
        self._deliver()

    def start(self) -> None:
        self._deliver()

    def resume(self) -> None:
        self.paused = False
        self._deliver()

    def _deliver(self) -> None:
        while self._unread and not self.paused:
            data = bytes(memoryview(self._unread)[:LARGE_READ])
            del self._unread[:LARGE_READ]
            self._link.buffer_budget.add(-len(data))
            self.received += len(data)
            self.peer.write(data)
            if self._window.consumed(len(data)):
                self._send_credit()
        if self.end_received and not (self.paused or self._eof_delivered or self.closed):
            self._eof_delivered = True
            self.peer.write_eof()
            if self.end_sent:
                self._close(None)

    def _send_credit(self) -> None:
        if not (self.end_received or self.closed):
            self._sender.send(frames.window_update(self.id, self._window.credit(monotonic())))

    # From the peer End to the link

    def room(self) -> int:
        return min(self._credit, self._sender.room())

    def write(self, data: Bytes) -> None:
        if self.closed:
            return
        self.wrote_last = True
        sent = 0 if self._unsent else self._sender.send_data(self.id, data, self._credit)
        self._credit -= sent
        if sent < len(data) and not self.closed:
            self._unsent = memoryview(b"".join((self._unsent, data[sent:])))
            self.peer.pause()
            self._wait_for_room()
            self._link.buffer_budget.add(len(data) - sent)

    def write_eof(self) -> None:
        self._eof_pending = True
        if self._unsent or self.end_sent or self.closed:
            return
        self.end_sent = True
        if self.trailers is None:
            self._link.h2_state.send_end(self.id)
        else:
            self._link.h2_state.send_headers(self.id, self.trailers, last=True)
        if self.end_received:
            self._link.h2_state.forget(self.id)
        if self._eof_delivered:
            self._close(None)

    def add_credit(self, increment: int) -> None:
        """Apply a window update, or a change of settings, which may leave the credit negative."""
        self._credit += increment
        if self._credit > frames.MAX_WINDOW:
            raise ViolationError("too large a window", ErrorCodes.FLOW_CONTROL_ERROR)
        if self._unsent:
            self._send_unsent()

    def _wait_for_room(self) -> None:
        if self._credit > 0:  # Otherwise it waits for its own credit, not for the link.
            self._sender.wait_for_room(self._send_unsent)

    def _send_unsent(self) -> None:
        self._sender.stop_waiting(self._send_unsent)
        sent = self._sender.send_data(self.id, self._unsent, self._credit)
        if self.closed:
            return
        self._credit -= sent
        self._unsent = self._unsent[sent:] or b""
        self._link.buffer_budget.add(-sent)
        if self._unsent:
            self._wait_for_room()
            return
        if self._eof_pending:
            self.write_eof()
        self.peer.resume()

    def _release(self, cause: str | None) -> None:
        if buffered := len(self._unread) + len(self._unsent):
            self._unread.clear()
            self._unsent = b""
            self._sender.stop_waiting(self._send_unsent)
            self._link.buffer_budget.add(-buffered)
        self._window.release()
        if not (self.end_sent and self.end_received):
            self._link.h2_state.send_reset(self.id, ErrorCodes.CONNECT_ERROR)
        del self._link.streams[self.id]
        self._link.on_stream_closed()
        self._settle()
