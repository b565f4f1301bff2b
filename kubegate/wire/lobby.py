"""A bound on connections that have not yet shown who they are."""

import socket
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from ipaddress import IPv6Address
from typing import Protocol

from kubegate.wire.address import IPAddress
from kubegate.wire.sockets import deadline


class Guest(Protocol):
    """A socket, or whatever ends the connection once an End has taken the socket over."""

    def shutdown(self, how: int, /) -> None: ...


def party_of(address: IPAddress) -> Hashable:
    """Who is behind an address. One IPv6 subscriber has a whole /64 to choose from."""
    return (6, int(address) >> 64) if isinstance(address, IPv6Address) else address


class Lobby:
    """Seats for `limit` connections, each for at most `timeout` seconds.

    A newcomer is never turned away. When the lobby is full, the party with the most seats loses
    its oldest, so a flood displaces only itself. So does a party that reaches `per_party`.
    """

    def __init__(
        self,
        limit: int,
        timeout: float,
        *,
        per_party: int | None = None,
        on_evict: Callable[[], object] = lambda: None,
    ) -> None:
        self._limit, self._timeout, self._on_evict = limit, timeout, on_evict
        self._per_party = per_party or limit
        self._seats: dict[Hashable, dict[Guest, None]] = {}  # Each party's, oldest first.
        self._parties_by_size: dict[int, dict[Hashable, None]] = {}
        self._seated = 0

    def __len__(self) -> int:
        return self._seated

    @contextmanager
    def seat(self, party: Hashable, sock: Guest) -> Iterator[None]:
        """Hold a seat. The block gets TimeoutError when time is up, and EOF if it is evicted."""
        if len(self._seats.get(party, ())) >= self._per_party:
            self._evict(party)
        elif self._seated >= self._limit:
            self._evict(next(iter(self._parties_by_size[max(self._parties_by_size)])))
        seats = self._seats.setdefault(party, {})
        seats[sock] = None
        self._count(party, len(seats) - 1, len(seats))
        try:
            with deadline(self._timeout):
                yield
        finally:
            self._vacate(party, sock)

    def _evict(self, party: Hashable) -> None:
        sock = next(iter(self._seats[party]))
        self._vacate(party, sock)
        with suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)
        self._on_evict()

    def _vacate(self, party: Hashable, sock: Guest) -> None:
        seats = self._seats.get(party, {})
        if sock in seats:
            del seats[sock]
            self._count(party, len(seats) + 1, len(seats))
            if not seats:
                del self._seats[party]

    def _count(self, party: Hashable, before: int, after: int) -> None:
        self._seated += after - before
        if before:
            del self._parties_by_size[before][party]
            if not self._parties_by_size[before]:
                del self._parties_by_size[before]
        if after:
            self._parties_by_size.setdefault(after, {})[party] = None
