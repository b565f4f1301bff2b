"""Bounds on what connections may cost before they are admitted: memory, time and processor time."""

import resource
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager

from gateway.gate.balancer import ClientSource
from gateway.gate.connections import Connection
from gateway.gate.rules import RefusalReason, not_admitted
from kubegate.runtime.backoff import TokenBucket
from kubegate.wire.address import IPAddress
from kubegate.wire.pending import PendingLimiter, source_key
from kubegate.wire.sockets import Socket

# A connection that falls silent at any step is closed within 10 s.
HEADER_SECONDS = 4.0
ADMISSION_SECONDS = 6.0

# Slots for pending connections, in each process. Each kind of source has its own slots, so that no
# flood from outside, however wide, can displace the cluster.
MAX_PENDING_INSIDE = 8192  # Every node of the largest cluster at once.
MAX_PENDING_UNKNOWN = 4096  # All that a balancer brings, until it has said whose they are.
MAX_PENDING_OUTSIDE = 2048
MAX_PENDING_PER_OUTSIDER = 256  # An office or a CI farm behind one address.
# Under a low descriptor limit the four kinds of slot shrink, and together leave half of it free.
DESCRIPTORS_PER_SLOT = 8

# One outsider's attempts that do not end in admission. The burst is twice its slots.
WASTED_BURST = 512
WASTED_PER_SECOND = 20
MAX_THROTTLED_SOURCES = 4096  # Beyond this the longest unseen is forgotten, and so starts afresh.


class Throttle:
    """A rate limit on each source's failed attempts.

    A TLS handshake costs the gate some milliseconds and a client one packet. Without this limit,
    a flood of them would leave no processor time to accept anybody else.
    """

    def __init__(self) -> None:
        self._buckets: dict[Hashable, TokenBucket] = {}  # The longest unseen first.

    def charge(self, source: Hashable, now: float) -> bool:
        """Count an attempt, and return whether this source may make it."""
        bucket = self._buckets.pop(source, None) or TokenBucket(WASTED_PER_SECOND, WASTED_BURST)
        self._buckets[source] = bucket
        if len(self._buckets) > MAX_THROTTLED_SOURCES:
            del self._buckets[next(iter(self._buckets))]
        return bucket.take(now)

    def refund(self, source: Hashable, now: float) -> None:
        """Take back the count of an attempt that ended in admission."""
        if bucket := self._buckets.get(source):
            bucket.take(now, -1)


class _PendingConnection:
    """What an eviction closes: the socket, or the link that has taken the socket over."""

    __slots__ = ("_connection", "_sock")

    def __init__(self, connection: Connection, sock: Socket) -> None:
        self._connection, self._sock = connection, sock

    def shutdown(self, how: int) -> None:
        if self._connection.link is None:
            self._sock.shutdown(how)
        else:
            self._connection.link.close("too many connections are waiting to be admitted")


class PendingLimits:
    """The slots and the throttle of port 6443. Each method gives a context manager for one step."""

    def __init__(self, on_evict: Callable[[], None]) -> None:
        _, descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)

        def slots(count: int, seconds: float, per_source: int | None = None) -> PendingLimiter:
            count = min(count, descriptors // DESCRIPTORS_PER_SLOT)
            return PendingLimiter(count, seconds, per_source=per_source, on_evict=on_evict)

        self._awaiting_header = slots(MAX_PENDING_UNKNOWN, HEADER_SECONDS)
        self._unknown = slots(MAX_PENDING_UNKNOWN, ADMISSION_SECONDS)
        self._inside = slots(MAX_PENDING_INSIDE, ADMISSION_SECONDS)
        self._outside = slots(MAX_PENDING_OUTSIDE, ADMISSION_SECONDS, MAX_PENDING_PER_OUTSIDER)
        self._throttle = Throttle()

    @property
    def pending(self) -> int:
        """How many slots are held."""
        return sum(map(len, (self._awaiting_header, self._unknown, self._inside, self._outside)))

    def header_slot(self, peer: IPAddress, sock: Socket) -> AbstractContextManager[None]:
        """Hold a slot, with its deadline, while a balancer's PROXY header is read."""
        return self._awaiting_header.slot(peer, sock)

    def admission_slot(
        self, connection: Connection, sock: Socket, *, inside: bool
    ) -> AbstractContextManager[None]:
        """Hold a slot, with its deadline, from when the source is known until the decision."""
        source, pending = connection.source, _PendingConnection(connection, sock)
        if source.address is None:
            return self._unknown.slot(source_key(source.claimed or source.peer), pending)
        if inside:
            return self._inside.slot(source.address, pending)
        return self._outside.slot(source_key(source.address), pending)

    @contextmanager
    def throttled(self, outsider: ClientSource) -> Iterator[None]:
        """Count the block against an outsider if it raises, or refuse one that is over its limit.

        An unknown source is never throttled, because it stands for everyone behind a balancer.
        """
        key = None if outsider.address is None else source_key(outsider.address)
        if key is not None and not self._throttle.charge(key, time.monotonic()):
            explanation = "too many of this source's connections were refused"
            raise not_admitted(RefusalReason.THROTTLED, explanation)
        yield
        if key is not None:
            self._throttle.refund(key, time.monotonic())
