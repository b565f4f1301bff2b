"""The proxy's clients: taking them in, counting them, and sending them away from a bad server."""

import logging
import random
import socket
import time
from collections import Counter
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
from proxy.backend import Backend, Path
from proxy.choice import doubted, leaves_at, should_leave, witness_from
from proxy.health import State
from proxy.opening import Opening
from proxy.pool import Pool

# A node's clients hold a handful of connections. This bounds a runaway one.
MAX_CLIENTS = 10_000
# How often held clients are looked at while their server is in doubt.
SWEEP_INTERVAL = 0.05

FAILURES = ("unreachable", "timeout", "silent", "abandoned", "overloaded")


class _Client(NamedTuple):
    path: Path
    turn: float
    """Its place, between 0 and 1, in the queue that leaves a stopping server."""


class Clients:
    def __init__(self, pool: Pool, move_within: float, timeline: Timeline) -> None:
        self._pool, self._move_within, self._timeline = pool, move_within, timeline
        self._held: dict[Relay, _Client] = {}
        self._opening = 0
        self._in_doubt = Event()
        self._failures = log.Summary("client not served")
        self._detours = log.Summary("control plane passed over", level=logging.INFO)
        self._closed_up = self._closed_down = 0
        self.outcomes: Counter[str] = Counter()
        self.passed: Counter[str] = Counter()
        self.moved: Counter[State] = Counter()

    def __len__(self) -> int:
        return len(self._held) + self._opening

    @property
    def backends(self) -> Sequence[Backend]:
        return self._pool.backends

    @property
    def bytes_up(self) -> int:
        return self._closed_up + sum(relay.bytes_up for relay in self._held)

    @property
    def bytes_down(self) -> int:
        return self._closed_down + sum(relay.bytes_down for relay in self._held)

    # Arriving

    def accept(self, sock: socket.socket, _: object) -> None:
        if len(self) >= MAX_CLIENTS:
            self._count("overloaded", f"the proxy already holds {MAX_CLIENTS} connections")
            sock.close()
            return
        self._opening += 1
        Opening(self).begin(SocketEnd(sock))

    def place(self, client: End, server: End, path: Path, answer: bytes) -> None:
        path.backend.clients += 1
        path.backend.rouse()
        relay = join(client, server, partial(self._closed, path), reply=answer)
        if not relay.closed:
            self._held[relay] = _Client(path, random.random())
            if doubted(path.health):
                self.look_again()

    def passed_over(self, backend: Backend, cause: str | None) -> None:
        kind = "slow" if cause is None else "failed"
        self.passed[kind] += 1
        self._detours.add(kind, control_plane=backend, cause=cause)
        backend.prompt()

    def opening_ended(self, failure: str | None, cause: str = "") -> None:
        self._opening -= 1
        self._count(failure, cause)

    def _count(self, failure: str | None, cause: str) -> None:
        self.outcomes[failure or "served"] += 1
        if failure not in (None, "abandoned"):
            self._failures.add(str(failure), cause=cause)

    def _closed(self, path: Path, relay: Relay) -> None:
        self._held.pop(relay, None)
        path.backend.clients -= 1
        self._closed_up += relay.bytes_up
        self._closed_down += relay.bytes_down

    # Leaving

    def look_again(self) -> None:
        """Some health has changed."""
        self._in_doubt.set()

    def keep_sweeping(self) -> None:
        while self._in_doubt.wait():
            self._in_doubt.clear()
            while suspects := {c.path for c in self._held.values() if doubted(c.path.health)}:
                for path in suspects:
                    self._sweep(path, time.monotonic())
                gevent.sleep(SWEEP_INTERVAL)

    def _sweep(self, path: Path, now: float) -> None:
        health = path.health
        if not should_leave(health, (backend.health for backend in self.backends)):
            for backend in self.backends:
                if witness_from(backend.health, health) <= now:
                    backend.prompt()
            return
        due = [
            relay
            for relay, client in self._held.items()
            if client.path is path and leaves_at(health, client.turn, self._move_within) <= now
        ]
        if not due:
            return
        if health.state in (State.SLOW, State.SILENT):
            health.distrust(now)
        self.moved[health.state] += len(due)
        log.info("clients moved", control_plane=path.backend, state=health.state, count=len(due))
        self._timeline.add(f"{path.backend} is {health.state}: closed {len(due)} of its clients")
        for relay in due:
            relay.abort(f"its control plane is {health.state}")

    def drain(self, timeout: float) -> None:
        wait_until(lambda: not len(self), timeout)
        for relay in list(self._held):
            relay.abort("the proxy is stopping")
