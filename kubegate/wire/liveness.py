"""Finding a silent peer with pings. Any byte from it counts as life."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

import gevent

from kubegate.wire import frames
from kubegate.wire.inlet import Inlet
from kubegate.wire.outlet import Outlet

REMEASURE_SECONDS = 60.0  # A link that is never quiet still gets a fresh round trip this often.
UNREAD_SECONDS = 60.0  # A peer that talks must also take what waits for it, at most 1 MiB.
LATE_SECONDS = 0.25  # A timer this late means that we were stalled, not the peer.


@dataclass(frozen=True)
class Pace:
    """A silent peer loses its link after at most `busy` or `idle`, plus `timeout`, seconds."""

    busy: float = 2.0
    """Quiet time before a ping, on a link that carries streams."""
    idle: float = 20.0
    """The same on a link that carries none."""
    timeout: float = 6.0


class Liveness:
    """One link's pings, on one timer."""

    def __init__(
        self, pace: Pace, inlet: Inlet, outlet: Outlet, on_silent: Callable[[str], None]
    ) -> None:
        self._pace, self._inlet, self._outlet, self._on_silent = pace, inlet, outlet, on_silent
        self.round_trip: float | None = None
        self._interval = pace.idle
        self._token = b""
        self._pinged_at = 0.0  # The latest ping.
        self._asked_at = 0.0  # The first ping since the peer was last heard.
        self._due = 0.0
        self._timer = gevent.get_hub().loop.timer(0)

    def start(self) -> None:
        self.ping()
        self._tick_in(min(self._interval, self._pace.timeout))

    def stop(self) -> None:
        self._timer.stop()
        self._due = 0.0

    def set_busy(self, busy: bool) -> None:
        self._interval = self._pace.busy if busy else self._pace.idle
        if self._due > self._inlet.heard_at + self._interval + LATE_SECONDS:
            self._tick_in(self._inlet.heard_at + self._interval - monotonic())

    def ping(self) -> None:
        self._token, self._pinged_at = os.urandom(8), monotonic()
        if self._asked_at <= self._inlet.heard_at:
            self._asked_at = self._pinged_at
        self._outlet.guard.earned += 1
        self._outlet.send(frames.pack(frames.PING, 0, 0, self._token))

    def answered(self, token: bytes) -> float | None:
        """Take a ping's answer, and return the round trip if it is to the latest one."""
        if token != self._token:
            return None
        self._token, self.round_trip = b"", monotonic() - self._pinged_at
        return self.round_trip

    def silence(self) -> float:
        """For how long a ping has gone without any byte in return."""
        if self._asked_at <= self._inlet.heard_at or self._inlet.has_input():
            return 0.0
        return monotonic() - self._asked_at

    def _tick(self) -> None:
        now, pace = monotonic(), self._pace
        if self._asked_at > self._inlet.heard_at and now - self._due > LATE_SECONDS:
            self._asked_at = min(now, self._asked_at + now - self._due)
        quiet = now - self._inlet.heard_at
        if now - (self._outlet.congested_at or now) > max(UNREAD_SECONDS, pace.timeout):
            self._on_silent("the peer has stopped reading")
        elif self._asked_at > self._inlet.heard_at:
            silence = self.silence()
            if silence >= pace.timeout:
                self._on_silent(f"silent for {quiet:.0f} s")
            else:
                self._tick_in(min(self._interval, pace.timeout - silence))
        elif quiet >= self._interval or now - self._pinged_at >= REMEASURE_SECONDS:
            self._tick_in(min(self._interval, pace.timeout))
            self.ping()
        else:
            self._tick_in(self._interval - quiet)

    def _tick_in(self, seconds: float) -> None:
        seconds = max(seconds, 0.01)
        self._timer.stop()
        self._due = monotonic() + seconds
        self._timer = gevent.get_hub().loop.timer(seconds)
        self._timer.start(self._tick, update=True)
