"""A limit on connections that have not yet authenticated or sent their request."""

import socket
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from ipaddress import IPv6Address
from typing import Protocol

from kubegate.wire.address import IPAddress
from kubegate.wire.sockets import deadline


class Evictable(Protocol):
    """A socket, or whatever ends the connection once an End has taken the socket over."""

    def shutdown(self, how: int, /) -> None: ...


def source_key(address: IPAddress) -> Hashable:
    """What an address is counted under: itself, or for IPv6 its /64, which one subscriber owns."""
    return (6, int(address) >> 64) if isinstance(address, IPv6Address) else address


class PendingLimiter:
    """Allows `limit` pending connections, each for at most `timeout` seconds.

    A new connection always gets a slot. At the limit, the source with the most slots loses its
    oldest, so a flood evicts only itself. So does a source that reaches `per_source`.
    """

    def __init__(
        self,
        limit: int,
        timeout: float,
        *,
        per_source: int | None = None,
        on_evict: Callable[[], object] = lambda: None,
    ) -> None:
        self._limit, self._timeout, self._on_evict = limit, timeout, on_evict
        self._per_source = per_source or limit
        self._slots: dict[Hashable, dict[Evictable, None]] = {}  # Each source's, oldest first.
        self._sources_by_count: dict[int, dict[Hashable, None]] = {}
        self._total = 0

    def __len__(self) -> int:
        return self._total

    @contextmanager
    def slot(self, source: Hashable, sock: Evictable) -> Iterator[None]:
        """Hold a slot for the block, under a `deadline`. An evicted socket reads EOF."""
        if len(self._slots.get(source, ())) >= self._per_source:
            self._evict(source)
        elif self._total >= self._limit:
            self._evict(next(iter(self._sources_by_count[max(self._sources_by_count)])))
        slots = self._slots.setdefault(source, {})
        slots[sock] = None
        self._count(source, len(slots) - 1, len(slots))
        try:
            with deadline(self._timeout):
                yield
        finally:
            self._release(source, sock)

    def _evict(self, source: Hashable) -> None:
        sock = next(iter(self._slots[source]))
        self._release(source, sock)
        with suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)
        self._on_evict()

    def _release(self, source: Hashable, sock: Evictable) -> None:
        slots = self._slots.get(source, {})
        if sock in slots:
            del slots[sock]
            self._count(source, len(slots) + 1, len(slots))
            if not slots:
                del self._slots[source]

    def _count(self, source: Hashable, before: int, after: int) -> None:
        self._total += after - before
        if before:
            del self._sources_by_count[before][source]
            if not self._sources_by_count[before]:
                del self._sources_by_count[before]
        if after:
            self._sources_by_count.setdefault(after, {})[source] = None
