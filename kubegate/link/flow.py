"""How much a link's peer may send: windows, memory, and frames that carry nothing. No I/O."""

from collections.abc import Callable
from typing import ClassVar

from h2.errors import ErrorCodes

from kubegate.link.frames import DEFAULT_WINDOW, ViolationError
from kubegate.runtime.backoff import TokenBucket

# A stream starts with HTTP/2's default window, which doubles while its reader keeps up.
SHORT_PATH_WINDOW = 1 << 20  # Fills any short path. More would only delay the other streams.
MAX_STREAM_WINDOW = 8 << 20  # 160 MB/s over a round trip of 50 ms.
TARGET_RATE = 250e6  # Between the two, the ceiling is this many bytes a second over a round trip.
LINK_WINDOW_BUDGET = 64 << 20  # What all the windows of one link may add to their default size.
FAST_READER_SECONDS = 0.02  # A reader keeps up if it takes a quarter of its window in this time.

# By all streams of a process. Past it, the link that buffers the most is closed.
MAX_BUFFERED_BYTES = 512 << 20

# Frames that move no data, beyond those that the link's own traffic calls for.
IDLE_FRAME_BURST = 10_000  # Every stream of a link may be opened and cancelled at once.
IDLE_FRAME_RATE = 200

# All that a peer may send before it is authenticated. The handshake takes 8 frames and 5 KiB.
PREAUTH_FRAMES = 64
PREAUTH_BYTES = 48 << 10  # A hello may hold an identity provider's token of 32 KiB.


class WindowBudget:
    """Decides how far the receive windows of one link may grow."""

    __slots__ = ("left", "round_trip")

    def __init__(self) -> None:
        self.left = LINK_WINDOW_BUDGET
        self.round_trip: float | None = None
        """The shortest yet. A longer one measures a queue, which a larger window makes worse."""

    def note_round_trip(self, round_trip: float) -> None:
        self.round_trip = min(round_trip, self.round_trip or round_trip)

    def grant(self, size: int, interval: float) -> int:
        """Return what to add to a window of `size`, a quarter of which was read in `interval`."""
        round_trip = self.round_trip or 0.0
        if interval >= max(2 * round_trip, FAST_READER_SECONDS):
            return 0
        ceiling = min(max(SHORT_PATH_WINDOW, int(round_trip * TARGET_RATE)), MAX_STREAM_WINDOW)
        more = max(0, min(size, ceiling - size, self.left))
        self.left -= more
        return more

    def give_back(self, size: int) -> None:
        self.left += size


class ReceiveWindow:
    """The receiving side of one stream's flow control."""

    __slots__ = ("_budget", "_credited_at", "_owed", "open", "size")

    def __init__(self, budget: WindowBudget) -> None:
        self._budget = budget
        self.size = DEFAULT_WINDOW
        self.open = DEFAULT_WINDOW
        """How much the peer may still send."""
        self._owed = 0
        self._credited_at = 0.0

    def received(self, size: int) -> None:
        """Count bytes from the peer. Raises ViolationError if it had no credit for them."""
        self.open -= size
        if self.open < 0:
            raise _beyond_window()

    def consumed(self, size: int) -> bool:
        """Count bytes that the reader took, and return whether a window update is due."""
        self._owed += size
        return self._owed >= self.size >> 2

    def passed_on(self, size: int) -> bool:
        """`received` and `consumed` in one call, since nearly every frame is both at once."""
        self.open -= size
        if self.open < 0:
            raise _beyond_window()
        self._owed += size
        return self._owed >= self.size >> 2

    def credit(self, now: float) -> int:
        """Return the increment for a window update: what was read, plus any growth."""
        growth = self._budget.grant(self.size, now - self._credited_at)
        increment, self._owed, self._credited_at = self._owed + growth, 0, now
        self.size += growth
        self.open += increment
        return increment

    def release(self) -> None:
        """Return this window's growth to the link's budget."""
        self._budget.give_back(self.size - DEFAULT_WINDOW)


def _beyond_window() -> ViolationError:
    return ViolationError("data beyond its window", ErrorCodes.FLOW_CONTROL_ERROR)


class BufferBudget:
    """Counts the bytes that one link's streams buffer, against a limit for the whole process.

    Past the limit, `evict` of the link with the most is called, and must free them.
    """

    __slots__ = ("_evict", "bytes")

    total: ClassVar[int] = 0
    _in_use: ClassVar[set["BufferBudget"]] = set()

    def __init__(self, evict: Callable[[str], None]) -> None:
        self.bytes = 0
        self._evict = evict

    def add(self, change: int) -> None:
        self.bytes += change
        BufferBudget.total += change
        if not self.bytes:
            BufferBudget._in_use.discard(self)
        elif change > 0:
            BufferBudget._in_use.add(self)
            if BufferBudget.total > MAX_BUFFERED_BYTES:
                largest = max(BufferBudget._in_use, key=lambda budget: budget.bytes)
                largest._evict(f"its streams held {largest.bytes >> 20} MiB that nobody read")


class PreauthLimit:
    """Bounds the bytes and frames that a peer may send before it is authenticated."""

    __slots__ = ("_bytes", "_frames")

    def __init__(self) -> None:
        self._bytes = self._frames = 0

    def charge(self, size: int, frames: int) -> None:
        self._bytes += size
        self._frames += frames
        if self._bytes > PREAUTH_BYTES or self._frames > PREAUTH_FRAMES:
            raise ViolationError("more than a greeting", ErrorCodes.ENHANCE_YOUR_CALM)


class FloodGuard:
    """Limits the rate of frames that carry no data, such as pings and resets.

    What we send earns the peer the frames with which it must answer. Only the rest comes out of a
    token bucket, so no rate of real traffic trips the guard.
    """

    __slots__ = ("_bucket", "earned")

    def __init__(self) -> None:
        self.earned = 0
        self._bucket = TokenBucket(IDLE_FRAME_RATE, IDLE_FRAME_BURST)

    def allow(self, frames: int) -> None:
        """Let the peer send this many more frames for free, in answer to something of ours."""
        self.earned += frames

    def charge(self, cost: int, now: float) -> None:
        """Count a frame that carries no data. Raises ViolationError if it is one too many."""
        if self.earned >= cost:
            self.earned = min(self.earned, 2 * IDLE_FRAME_BURST) - cost
        elif not self._bucket.take(now, cost):
            raise ViolationError("a flood of frames with no data", ErrorCodes.ENHANCE_YOUR_CALM)
