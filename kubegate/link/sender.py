"""The sending half of a link: one writer, shared fairly between the streams."""

from collections.abc import Callable
from time import monotonic

import gevent
from h2.errors import ErrorCodes

from kubegate.link import frames
from kubegate.link.flow import FloodGuard
from kubegate.link.frames import DATA, HEADER, ViolationError
from kubegate.runtime import log
from kubegate.wire.ends import LARGE_READ, Bytes, End

# DATA stops when the transport is full, but answers to the peer's frames do not. A peer that
# lets this much of them pile up has stopped reading.
MAX_UNREAD_CONTROL = 1 << 20
# A longer batch of small writes would leave the far end idle while this end gathers it.
BATCH_WRITES = 32


class Sender:
    """Collects the frames of one turn of the loop, and writes them in one call."""

    def __init__(self, transport: End) -> None:
        self._transport = transport
        self.guard = FloodGuard()
        self._soon = gevent.get_hub().loop.run_callback
        self.max_frame = 16384  # HTTP/2's default, until the peer's settings arrive.
        self.sent_at = 0.0
        self._credit = frames.DEFAULT_WINDOW
        self._queue: list[Bytes] = []
        self._queued = self._writes = 0  # The bytes of DATA in the queue, and how many writes.
        self.congested_at = 0.0
        """Since when the transport has been full, or zero."""
        self._unread = 0
        self._waiting: dict[Callable[[], None], None] = {}  # Blocked streams, oldest first.

    def set_max_frame(self, size: int) -> None:
        self.max_frame = min(size, frames.MAX_DATA_FRAME)

    def room(self) -> int:
        """How many bytes of DATA the link would take in one write now."""
        return 0 if self.congested_at else min(self._credit, LARGE_READ)

    def send(self, frame: bytes) -> None:
        """Queue frames that flow control does not cover."""
        if not self._queue:
            self._soon(self.flush)
        self._queue.append(frame)
        if self.congested_at:
            self._unread += len(frame)

    def send_data(self, stream_id: int, data: Bytes, credit: int) -> int:
        """Queue what the stream's `credit` and the link allow, and return how much that is."""
        size = whole = len(data)
        if size > credit or size > self._credit:
            size = min(credit, self._credit)
        if size <= 0 or self.congested_at:
            return 0
        queue = self._queue
        if not queue:
            self._soon(self.flush)
        if size == whole <= self.max_frame:
            queue += (HEADER.pack(size << 8 | DATA, 0, stream_id), data)
        else:
            view = memoryview(data)[:size]
            for at in range(0, size, self.max_frame):
                piece = view[at : at + self.max_frame]
                queue += (frames.header(DATA, 0, stream_id, len(piece)), piece)
        self._credit -= size
        self._queued += size
        self._writes += 1
        if self._queued >= LARGE_READ or self._writes >= BATCH_WRITES:
            self.flush()
        return size

    def flush(self) -> None:
        """Write the queued frames to the transport."""
        if self._queue:
            data = b"".join(self._queue)
            self._queue.clear()
            # DATA is answered with window updates, and by a gRPC peer with pings.
            self.guard.allow(4 * self._writes + (self._queued >> 12))
            self._queued, self._writes, self.sent_at = 0, 0, monotonic()
            try:
                self._transport.write(data)
            except Exception as failure:  # On the loop it would end the process, not this link.
                log.defect("link", failure)
                self._transport.abort("internal error")

    def check_peer_reads(self) -> None:
        """Raise ViolationError if too many of our answers have piled up unsent."""
        if self._unread > MAX_UNREAD_CONTROL:
            raise ViolationError("frames while it read none", ErrorCodes.ENHANCE_YOUR_CALM)

    def wait_for_room(self, turn: Callable[[], None]) -> None:
        """Call `turn` once, when the link can take DATA again."""
        self._waiting[turn] = None

    def stop_waiting(self, turn: Callable[[], None]) -> None:
        self._waiting.pop(turn, None)

    def add_credit(self, increment: int) -> None:
        """Apply the peer's update of the connection's window."""
        self._credit += increment
        if self._credit > frames.MAX_WINDOW:
            raise ViolationError("too large a window", ErrorCodes.FLOW_CONTROL_ERROR)
        self._serve_waiting()

    def set_congested(self, congested: bool) -> None:
        self.congested_at = (self.congested_at or monotonic()) if congested else 0.0
        if not congested:
            self._unread = 0
            self._serve_waiting()

    def _serve_waiting(self) -> None:
        while self._waiting and self.room():
            turn = next(iter(self._waiting))
            del self._waiting[turn]
            turn()
