"""Detects a silent peer with pings. Any byte from the peer counts as an answer."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

from kubegate.link import frames
from kubegate.link.receiver import Receiver
from kubegate.link.sender import Sender
from kubegate.runtime import log
from kubegate.runtime.timer import Timer

REMEASURE_SECONDS = 60.0  # A link that is never quiet still gets a fresh round trip this often.
UNREAD_SECONDS = 60.0  # A peer that still sends, but reads nothing for this long, loses the link.
LATE_SECONDS = 0.25  # A timer this late means that we were stalled, not the peer.


@dataclass(frozen=True)
class KeepaliveConfig:
    """When to ping, in seconds. A silent peer is found within `busy` or `idle`, plus `timeout`."""

    busy: float = 2.0
    """Quiet time before a ping, on a link that carries streams."""
    idle: float = 20.0
    """The same on a link that carries none."""
    timeout: float = 6.0
    """How long a ping may go unanswered."""


class Keepalive:
    """Sends one link's pings, and calls `on_silent` with a cause when the peer is to be dropped."""

    def __init__(
        self,
        config: KeepaliveConfig,
        receiver: Receiver,
        sender: Sender,
        on_silent: Callable[[str], None],
    ) -> None:
        self._config, self._receiver, self._sender, self._on_silent = (
            config,
            receiver,
            sender,
            on_silent,
        )
        self.round_trip: float | None = None
        self._interval = config.idle
        self._token = b""
        self._pinged_at = 0.0  # The latest ping.
        self._asked_at = 0.0  # The first ping since the peer was last heard.
        self._due = 0.0
        self._timer = Timer()

    def start(self) -> None:
        self.ping()
        self._tick_in(min(self._interval, self._config.timeout))

    def stop(self) -> None:
        self._timer.cancel()
        self._due = 0.0

    def set_busy(self, busy: bool) -> None:
        """Switch between the intervals for a link with streams and one without."""
        self._interval = self._config.busy if busy else self._config.idle
        if self._due > self._receiver.received_at + self._interval + LATE_SECONDS:
            self._tick_in(self._receiver.received_at + self._interval - monotonic())

    def ping(self) -> None:
        self._token, self._pinged_at = os.urandom(8), monotonic()
        if self._asked_at <= self._receiver.received_at:
            self._asked_at = self._pinged_at
        self._sender.guard.allow(1)
        self._sender.send(frames.pack(frames.PING, 0, 0, self._token))

    def receive_pong(self, token: bytes) -> float | None:
        """Take a ping's answer, and return the round trip if it is to the latest one."""
        if token != self._token:
            return None
        self._token, self.round_trip = b"", monotonic() - self._pinged_at
        return self.round_trip

    def silence(self) -> float:
        """For how long a ping has gone without any byte in return."""
        if self._asked_at <= self._receiver.received_at or self._receiver.has_input():
            return 0.0
        return monotonic() - self._asked_at

    def _tick(self) -> None:
        try:
            self._check()
        except Exception as failure:  # On the loop it would end the process, not this link.
            log.defect("link", failure)
            self._on_silent("internal error")

    def _check(self) -> None:
        now, config = monotonic(), self._config
        if self._asked_at > self._receiver.received_at and now - self._due > LATE_SECONDS:
            # We were stalled, and that time does not count against the peer.
            self._asked_at = min(now, self._asked_at + now - self._due)
        quiet = now - self._receiver.received_at
        if now - (self._sender.congested_at or now) > max(UNREAD_SECONDS, config.timeout):
            self._on_silent("the peer has stopped reading")
        elif self._asked_at > self._receiver.received_at:
            silence = self.silence()
            if silence >= config.timeout:
                self._on_silent(f"silent for {quiet:.0f} s")
            else:
                self._tick_in(min(self._interval, config.timeout - silence))
        elif quiet >= self._interval or now - self._pinged_at >= REMEASURE_SECONDS:
            self._tick_in(min(self._interval, config.timeout))
            self.ping()
        else:
            self._tick_in(self._interval - quiet)

    def _tick_in(self, seconds: float) -> None:
        seconds = max(seconds, 0.01)
        self._due = monotonic() + seconds
        self._timer.start(seconds, self._tick)
