"""Relaying a connection: two Ends, joined so that each writes what the other reads.

Everything here runs on the event loop's callbacks and never blocks. A carried connection holds no
greenlet, and an idle one no buffer. The rules between two joined Ends:

- An End passes what it reads to `peer.write`, and the end of its input to `peer.write_eof`.
- An End that cannot pass on all that it was given keeps the rest and calls `peer.pause`. It calls
  `peer.resume` when it has caught up. A paused End writes nothing more.
- An End closes by itself when both directions have finished. If it fails it aborts its peer, so a
  reset never turns into a clean end.
"""

import time
from collections.abc import Callable
from typing import TypeAlias

from kubegate.runtime import log

Bytes: TypeAlias = bytes | memoryview

SMALL_READ = 16 << 10
LARGE_READ = 256 << 10


class End:
    """One side of a relayed connection, such as a socket. The base class discards its input."""

    __slots__ = ("_relay", "cause", "closed", "paused", "peer", "received")

    def __init__(self) -> None:
        self.peer: End = self
        self.paused = True
        self.received = 0
        """Bytes read and passed to the peer."""
        self.closed = False
        self.cause: str | None = None
        """Why it was reset, or None while it is open and after a clean end."""
        self._relay: Relay | None = None

    def start(self) -> None:
        """Begin reading, unless paused. `join` calls this once the peer is set."""

    def write(self, data: Bytes) -> None:
        """Take all of `data`, which is never empty and never changes afterwards."""

    def write_eof(self) -> None:
        """Half-close, after everything written so far."""

    def flush(self) -> None:
        """Write to the peer now what would else wait for the end of this turn of the loop."""

    def room(self) -> int:
        """How many bytes a bulk sender should offer in one write."""
        return LARGE_READ

    def pause(self) -> None:
        """Stop reading."""
        self.paused = True

    def resume(self) -> None:
        """Read again."""
        self.paused = False

    def has_input(self) -> bool:
        """Whether bytes have arrived that the loop has not yet had time to read."""
        return False

    def abort(self, cause: str) -> None:
        """Reset both Ends. Safe to repeat: the first cause is kept."""
        self._close(cause)

    def _release(self, cause: str | None) -> None:
        """Give back what this End holds. Called once; `cause` is None after a clean end."""

    def _close(self, cause: str | None) -> None:
        if self.closed:
            return
        self.closed, self.cause = True, cause
        self._release(cause)
        peer, relay = self.peer, self._relay
        self.peer, self._relay = NOWHERE, None  # No cycle is left for the collector.
        if relay is not None:
            relay.end_closed(cause)
        if cause is not None:
            peer.abort(cause)


NOWHERE = End()  # The peer of every closed End.
NOWHERE.closed = True


class Relay:
    """Two joined Ends: their byte counts, why they closed, and a way to abort both."""

    __slots__ = ("_on_close", "_open_ends", "cause", "client", "server", "started")

    def __init__(self, client: End, server: End, on_close: "OnClose | None") -> None:
        self.client, self.server = client, server
        self.started = time.monotonic()
        self.cause: str | None = None
        """Why it was reset, or None while it is open and after a clean end."""
        self._on_close = on_close
        self._open_ends = 2

    @property
    def closed(self) -> bool:
        return not self._open_ends

    @property
    def bytes_up(self) -> int:
        return self.client.received

    @property
    def bytes_down(self) -> int:
        return self.server.received

    def abort(self, cause: str) -> None:
        self.client.abort(cause)
        self.server.abort(cause)

    def end_closed(self, cause: str | None) -> None:
        self.cause = self.cause or cause
        self._open_ends -= 1
        if not self._open_ends and self._on_close is not None:
            on_close, self._on_close = self._on_close, None
            try:
                on_close(self)
            except (
                Exception
            ) as failure:  # The caller may be closing other Ends too, and must go on.
                log.defect("relay", failure)


OnClose: TypeAlias = Callable[[Relay], object]


def join(client: End, server: End, on_close: OnClose | None = None, *, reply: bytes = b"") -> Relay:
    """Carry bytes both ways until both Ends have closed, then call `on_close` once.

    The relay owns the Ends from here on, also one that was joined before. `reply` goes to the
    client ahead of the server's bytes. `on_close` must not block. If the connection is already
    dead it is called before `join` returns, so check `closed` before keeping the relay.
    """
    relay = Relay(client, server, on_close)
    for end, peer in ((client, server), (server, client)):
        if end.closed:
            relay.end_closed(end.cause or "closed while connecting")
        else:
            end.peer, end._relay, end.paused = peer, relay, False
    if relay.cause is not None:
        relay.abort(relay.cause)
    elif reply:
        client.write(reply)
    for end in (client, server):
        if not end.closed:
            end.start()
    return relay
