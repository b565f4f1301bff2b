"""Lines of text over a stream, for a greenlet to wait on."""

from time import monotonic

from gevent.event import Event

from kubegate.runtime.backoff import TokenBucket
from kubegate.wire.ends import Bytes, End, join

MAX_LINE_BYTES = 64 << 10  # The longest real one, a list of members, is under 4 KiB.
MAX_UNSENT_BYTES = 256 << 10
LINE_BURST, LINE_RATE = 500, 20  # Lines announce changes, and changes are rare.


class LineChannel(End):
    """Sends and reads lines on the stream that it joins. One greenlet may read; any may send."""

    def __init__(self, stream: End) -> None:
        super().__init__()
        self._buffer = bytearray()
        self._arrived = Event()
        self._unsent = 0
        self._allowance = TokenBucket(LINE_RATE, LINE_BURST)
        join(self, stream)

    def send_line(self, line: bytes) -> None:
        """Send a line without blocking. A peer that has stopped reading loses the stream."""
        self._unsent = self._unsent + len(line) + 1 if self.paused else 0
        if self._unsent > MAX_UNSENT_BYTES:
            self.abort("the peer does not read its control stream")
        self.peer.write(line + b"\n")

    def read_line(self, timeout: float | None = None) -> bytes:
        """The next line, without its newline. Raises TimeoutError or ConnectionError.

        Lines that arrived before the stream ended can still be read after it.
        """
        give_up_at = None if timeout is None else monotonic() + timeout
        while (length := self._buffer.find(b"\n", 0, MAX_LINE_BYTES + 1)) < 0:
            if len(self._buffer) > MAX_LINE_BYTES:
                raise self._reject(f"the peer sent a line longer than {MAX_LINE_BYTES} bytes")
            if self.cause is not None:
                raise ConnectionError(self.cause)
            self._arrived.clear()
            held = len(self._buffer)
            self.peer.resume()
            left = None if give_up_at is None else max(0.0, give_up_at - monotonic())
            if len(self._buffer) == held and not self._arrived.wait(left):
                raise TimeoutError(f"no message within {timeout:g} s")
        if not self._allowance.take(monotonic()):
            raise self._reject("the peer sent a flood of control lines")
        line = bytes(self._buffer[:length])
        del self._buffer[: length + 1]
        return line

    def _reject(self, cause: str) -> ConnectionError:
        self._buffer.clear()
        self.abort(cause)
        return ConnectionError(cause)

    def write(self, data: Bytes) -> None:
        self._buffer += data
        if len(self._buffer) > MAX_LINE_BYTES:
            self.peer.pause()
        self._arrived.set()

    def write_eof(self) -> None:
        self.abort("the peer ended the control stream")

    def _release(self, cause: str | None) -> None:
        self._arrived.set()
