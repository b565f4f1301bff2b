"""How much a link's peer may send: windows, memory, and frames that carry nothing. No I/O."""

from collections.abc import Callable
from typing import ClassVar

from h2.errors import ErrorCodes

from kubegate.runtime.backoff import TokenBucket
from kubegate.wire.frames import DEFAULT_WINDOW, ViolationError

# A stream starts with HTTP/2's default window, which doubles while its reader keeps up.
NEAR_WINDOW = 1 << 20  # Fills any short path. More would only delay the other streams.
FAR_WINDOW = 8 << 20  # 160 MB/s over a round trip of 50 ms.
TARGET_RATE = 250e6  # Between the two, the ceiling is this many bytes a second over a round trip.
LINK_GROWTH = 64 << 20  # What all the windows of one link may add to their default size.
BRISK_SECONDS = 0.02

MAX_HELD_BYTES = 512 << 20  # By all streams of a process. Past it, the heaviest link is closed.

# Frames that move no data, beyond those that the link's own traffic calls for.
IDLE_FRAME_BURST = 10_000  # Every stream of a link may be opened and cancelled at once.
IDLE_FRAME_RATE = 200

# All that a peer may send before it has shown who it is. A greeting takes 8 frames and 5 KiB.
TRIAL_FRAMES = 64
TRIAL_BYTES = 16 << 10


class Growth:
    """What the windows of one link have in common."""

    __slots__ = ("left", "round_trip")

    def __init__(self) -> None:
        self.left = LINK_GROWTH
        self.round_trip: float | None = None
        """The shortest yet. A longer one measures a queue, which a larger window makes worse."""

    def measured(self, round_trip: float) -> None:
        self.round_trip = min(round_trip, self.round_trip or round_trip)


class Window:
    """The receiving side of one stream's flow control."""

    __slots__ = ("_credited_at", "_growth", "_owed", "open", "size")

    def __init__(self, growth: Growth) -> None:
        self._growth = growth
        self.size = DEFAULT_WINDOW
        self.open = DEFAULT_WINDOW
        """How much the peer may still send."""
        self._owed = 0
        self._credited_at = 0.0

    def consumed(self, size: int) -> bool:
        """Note that the reader took this much, and return whether credit is due."""
        self._owed += size
        return self._owed >= self.size >> 2

    def credit(self, now: float) -> int:
        """The increment to send. It grows the window if the last quarter went briskly."""
        increment, self._owed = self._owed, 0
        round_trip = self._growth.round_trip or 0.0
        if now - self._credited_at < max(2 * round_trip, BRISK_SECONDS):
            ceiling = min(max(NEAR_WINDOW, int(round_trip * TARGET_RATE)), FAR_WINDOW)
            more = max(0, min(self.size, ceiling - self.size, self._growth.left))
            self._growth.left -= more
            self.size += more
            increment += more
        self._credited_at = now
        self.open += increment
        return increment

    def release(self) -> None:
        self._growth.left += self.size - DEFAULT_WINDOW


class Holding:
    """Bytes that the streams of one link hold for slow readers."""

    __slots__ = ("_evict", "bytes")

    total: ClassVar[int] = 0
    _holders: ClassVar[set["Holding"]] = set()

    def __init__(self, evict: Callable[[str], None]) -> None:
        self.bytes = 0
        self._evict = evict

    def add(self, change: int) -> None:
        self.bytes += change
        Holding.total += change
        if not self.bytes:
            Holding._holders.discard(self)
        elif change > 0:
            Holding._holders.add(self)
            if Holding.total > MAX_HELD_BYTES:
                heaviest = max(Holding._holders, key=lambda holding: holding.bytes)
                heaviest._evict(f"its streams held {heaviest.bytes >> 20} MiB that nobody read")


class Trial:
    """Bounds the work that a stranger can make."""

    __slots__ = ("_bytes", "_frames")

    def __init__(self) -> None:
        self._bytes = self._frames = 0

    def charge(self, size: int, frames: int) -> None:
        self._bytes += size
        self._frames += frames
        if self._bytes > TRIAL_BYTES or self._frames > TRIAL_FRAMES:
            raise ViolationError("more than a greeting", ErrorCodes.ENHANCE_YOUR_CALM)


class FloodGuard:
    """Tells a busy peer from one that only makes work.

    What we send earns the peer the frames with which it must answer. The rest comes out of a
    bucket, so no rate of real traffic trips the guard.
    """

    __slots__ = ("_bucket", "earned")

    def __init__(self) -> None:
        self.earned = 0
        self._bucket = TokenBucket(IDLE_FRAME_RATE, IDLE_FRAME_BURST)

    def charge(self, cost: int, now: float) -> None:
        if self.earned >= cost:
            self.earned = min(self.earned, 2 * IDLE_FRAME_BURST) - cost
        elif not self._bucket.take(now, cost):
            raise ViolationError("a flood of frames with no data", ErrorCodes.ENHANCE_YOUR_CALM)
