"""The proxy's clients: accepting them, counting them, and closing those of a bad backend."""

import logging
import math
import random
import socket
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import gevent
from gevent.event import Event

from kubegate.runtime import log
from kubegate.runtime.status import Timeline
from kubegate.runtime.tasks import wait_until
from kubegate.wire.ends import End, Relay, join
from kubegate.wire.socket_end import SocketEnd
from kubegate.wire.traffic import RelaySet
from proxy.backend import Backend, BackendPath
from proxy.choice import HOLD_DOWN, MoveSlot, is_suspect, should_move, should_probe
from proxy.health import BackendState
from proxy.hedge import HedgedConnect
from proxy.pool import BackendPool

# A node's clients hold a handful of connections. This bounds a runaway one.
MAX_CLIENTS = 10_000
# How often held clients are looked at while their backend is suspect.
SWEEP_INTERVAL = 0.05

FAILURES = ("unreachable", "timeout", "silent", "abandoned", "overloaded")


class _HeldClient(NamedTuple):
    """The path that a connected client uses, and its place in the order of a move."""

    path: BackendPath
    slot: MoveSlot


class ClientTable:
    """Every client connection, from its accept to its close."""

    def __init__(
        self,
        pool: BackendPool,
        move_within: float,
        timeline: Timeline,
        boot_wait: float | None = None,
    ) -> None:
        self._boot_wait = boot_wait
        self._pool, self._move_within, self._timeline = pool, move_within, timeline
        self._held: dict[Relay, _HeldClient] = {}
        self._connecting = 0
        self._moved_at = -math.inf
        self._sweep_needed = Event()
        self._failure_log = log.RateLimited("client not served")
        self._retry_log = log.RateLimited("control plane passed over", level=logging.INFO)
        self._relays = RelaySet()
        self.outcomes: Counter[str] = Counter()
        self.retries: Counter[str] = Counter()
        self.moved: Counter[BackendState] = Counter()

    def __len__(self) -> int:
        return len(self._held) + self._connecting

    @property
    def backends(self) -> Sequence[Backend]:
        return self._pool.backends

    @property
    def bytes_up(self) -> int:
        return self._relays.bytes_up

    @property
    def bytes_down(self) -> int:
        return self._relays.bytes_down

    # New clients

    def accept(self, sock: socket.socket, _: object) -> None:
        if len(self) >= MAX_CLIENTS:
            self._count("overloaded", f"the proxy already holds {MAX_CLIENTS} connections")
            sock.close()
            return
        self._connecting += 1
        HedgedConnect(self, self._boot_wait).begin(SocketEnd(sock))

    def place(self, client: End, server: End, path: BackendPath, answer: bytes) -> None:
        path.backend.clients += 1
        path.backend.wake_if_idle()
        relay = join(client, server, partial(self._closed, path), reply=answer)
        self._relays.add(relay)
        if not relay.closed:
            slot = MoveSlot(random.random(), not_before=self._moved_at + HOLD_DOWN)
            self._held[relay] = _HeldClient(path, slot)
            if is_suspect(path.health):
                self.sweep_soon()

    def passed_over(self, backend: Backend, cause: str | None) -> None:
        kind = "slow" if cause is None else "failed"
        self.retries[kind] += 1
        self._retry_log.add(kind, control_plane=backend, cause=cause)
        backend.probe_now()

    def connect_ended(self, failure: str | None, cause: str = "") -> None:
        self._connecting -= 1
        self._count(failure, cause)

    def _count(self, failure: str | None, cause: str) -> None:
        self.outcomes[failure or "served"] += 1
        if failure not in (None, "abandoned"):
            self._failure_log.add(str(failure), cause=cause)

    def _closed(self, path: BackendPath, relay: Relay) -> None:
        self._held.pop(relay, None)
        path.backend.clients -= 1
        self._relays.remove(relay)

    # Moving clients

    def sweep_soon(self) -> None:
        """Have the held clients looked at, since some backend's health has changed."""
        self._sweep_needed.set()

    def keep_sweeping(self) -> None:
        """Close the clients of suspect backends as their times come. Never returns."""
        while self._sweep_needed.wait():
            self._sweep_needed.clear()
            while suspects := self._clients_of_suspects():
                for path, slots in suspects.items():
                    self._sweep(path, slots, time.monotonic())
                gevent.sleep(SWEEP_INTERVAL)

    def _clients_of_suspects(self) -> dict[BackendPath, dict[Relay, MoveSlot]]:
        found: dict[BackendPath, dict[Relay, MoveSlot]] = defaultdict(dict)
        for relay, (path, slot) in self._held.items():
            if is_suspect(path.health):
                found[path][relay] = slot
        return found

    def _sweep(self, path: BackendPath, slots: dict[Relay, MoveSlot], now: float) -> None:
        health, within = path.health, self._move_within
        alternatives = [b for b in self.backends if not is_suspect(b.health)]
        others = [backend.health for backend in alternatives]
        due = [r for r, slot in slots.items() if should_move(health, others, slot, within, now)]
        staying = [slots[relay] for relay in slots.keys() - due]
        for backend in alternatives:
            if any(should_probe(health, backend.health, slot, within, now) for slot in staying):
                backend.probe_now()
        if due:
            self._move(path, due, now)

    def _move(self, path: BackendPath, relays: list[Relay], now: float) -> None:
        health, state, count = path.health, path.health.state, len(relays)
        if state in (BackendState.SLOW, BackendState.SILENT) and not health.failure_counted:
            health.count_failure(now)
        self._moved_at = now
        self.moved[state] += count
        log.info("clients moved", control_plane=path.backend, state=state, count=count)
        self._timeline.add(f"{path.backend} is {state}: closed {count} of its clients")
        for relay in relays:
            relay.abort(f"its control plane is {state}")

    def drain(self, timeout: float) -> None:
        """Wait for the clients to finish, and close those that remain."""
        wait_until(lambda: not len(self), timeout)
        self._relays.abort("the proxy is stopping")
