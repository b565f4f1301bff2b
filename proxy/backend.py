"""A backend: a control plane or the balancer, to which clients can be sent."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar

import gevent
from gevent.event import Event

from kubegate.cluster.connect import open_tunnel
from kubegate.link.connection import Link
from kubegate.runtime.timer import Timer
from kubegate.wire.address import HostPort
from kubegate.wire.certificates import TlsBundle
from kubegate.wire.ends import End
from kubegate.wire.socket_end import SocketEnd
from kubegate.wire.sockets import begin_dial, dial_plain
from proxy.balancer import is_proxy
from proxy.health import ANSWERING, BackendState, Health
from proxy.plain_relay import PlainRelays
from proxy.resolver import CachingResolver
from proxy.settings import ProxySettings

T = TypeVar("T")

# A gate sends every stream to its own API server, whatever this says.
STREAM_AUTHORITY = "kubernetes:443"
# However many clients fail, probes and redials come no closer together than this.
SHORTEST_PAUSE = 0.1


@dataclass(eq=False)
class BackendPath:
    """How clients reach a backend: on or beside a gate's link or, with no `link`, over TCP.

    It shares the backend's health until it is detached. From then on it has its own, so the clients
    that remain on an old link are judged by that link and not by its successor.
    """

    backend: "Backend"
    health: Health
    link: Link | None = None
    release: str = ""
    """The gate's, from its hello."""
    relays: PlainRelays | None = None
    """For clients that go beside the `link`, if the gate was reached directly."""

    @property
    def usable_relays(self) -> PlainRelays | None:
        """Where a new client goes in place of the link. Beside an old link is its successor."""
        return self.relays if self.relays and self.relays.usable and not self.detached else None

    @property
    def detached(self) -> bool:
        return self.health is not self.backend.health

    def detach(self) -> None:
        """Stop sharing the backend's health."""
        if not self.detached:
            self.health = self.health.copy()

    def report(
        self, state: BackendState, detail: str = "", *, waited: float = 0.0, down: bool = False
    ) -> None:
        """Pass an observation to `Health.report`, and announce a change."""
        if self.health.report(state, time.monotonic(), detail, waited=waited, down=down):
            if self.health.state is BackendState.RECOVERING:
                self.backend.wake_if_idle()
            self.backend.on_change(self)

    def report_dark(self, dark: bool) -> None:
        """Take a DarkDetector's verdict. A host that returns still owes its probe an answer."""
        detail = "its host acknowledges nothing" if dark else "a probe is overdue"
        self.report(BackendState.SILENT, detail, down=dark)


class Backend:
    """One backend's address, health and load, and the pace of its probes.

    Clients open connections through it. Its BackendMonitor reports to it and sleeps in it.
    """

    def __init__(
        self,
        address: HostPort,
        settings: ProxySettings,
        on_change: Callable[[BackendPath], None],
        *,
        is_balancer: bool = False,
    ) -> None:
        self.address, self.is_balancer = address, is_balancer
        self.settings = settings
        self.name = ""
        self.health = Health(time.monotonic(), first_probation=settings.probation)
        self.tcp_path = BackendPath(self, self.health)
        self.path: BackendPath | None = None
        """For new clients. None while no handshake has shown what is there. See `set_path`."""
        self.unlisted = False
        """Whether the cluster's Nodes no longer include it, as the pool last found."""
        self.clients = 0
        self.pending = 0
        """Clients that have been offered to it and have no answer yet."""
        self.on_change = on_change
        self._dials_at_once = address.ip is not None and settings.proxy_url is None
        self._resolver = CachingResolver(address)
        self._idle = False
        self._probe_requested, self._path_set = Event(), Event()

    def __str__(self) -> str:
        name = "balancer" if self.is_balancer else self.name
        return f"{name} ({self.address})" if name else str(self.address)

    @property
    def load(self) -> int:
        return self.clients + self.pending

    @property
    def retired(self) -> bool:
        """Whether it has left the cluster, so that its absence is nothing to report."""
        return self.unlisted and self.health.state not in ANSWERING

    # Connecting

    def open_nowait(self) -> tuple[End, BackendPath] | None:
        """As `open`, if that can be done on the loop, which saves a greenlet. Raises OSError."""
        if self.path is self.tcp_path and self._dials_at_once:
            return SocketEnd(begin_dial(self.address)), self.tcp_path
        return None

    def open(self, timeout: float) -> tuple[End, BackendPath]:
        """Open a connection to the API server for one client. Raises OSError."""
        if self.path is None:
            self.probe_now()
            self._path_set.wait(timeout)
        # Where our own handshake failed the client's may not, or will at least be told why.
        path = self.path or self.tcp_path
        if path.link is not None:
            return path.link.open(STREAM_AUTHORITY, timeout), path
        if url := self.settings.proxy_url:
            return SocketEnd(open_tunnel(url, self.address, None, TlsBundle(), timeout)), path
        return SocketEnd(self.dial(dial_plain, timeout)), path

    def dial(self, connect: Callable[[HostPort, float], T], timeout: float) -> T:
        """Call `connect` on each address, with its share of the time, until one raises nothing."""
        if self.settings.proxy_url:  # That proxy looks the name up.
            return connect(self.address, timeout)
        *others, last = addresses = self.resolve(timeout)
        share = timeout / len(addresses)
        for address in others:
            with suppress(OSError):
                return connect(address, share)
        return connect(last, share)

    def resolve(self, timeout: float) -> list[HostPort]:
        """Its numeric addresses. Raises OSError, also if one of them is the proxy's own."""
        addresses = self._resolver.addresses(timeout)
        if any(is_proxy(address, self.settings.listen) for address in addresses):
            raise ConnectionError("it is this proxy's own address")
        return addresses

    def set_path(self, path: BackendPath | None) -> None:
        """Send new clients this way, and wake those that wait for an attempt to connect."""
        self.path = path
        waiting, self._path_set = self._path_set, Event()
        waiting.set()

    def withdraw_path(self, path: BackendPath | None) -> None:
        """Send no more clients this way. They wait for the next attempt to connect."""
        if self.path is path:
            self.path = None

    # Health

    def report(self, state: BackendState, detail: str = "", *, down: bool = False) -> None:
        """Record an observation of the backend itself, and not of an old link to it."""
        self.tcp_path.report(state, detail, down=down)

    @contextmanager
    def expecting_answer(self, round_trips: int) -> Iterator[None]:
        """Report silence if the block takes too long, and let it go on waiting."""
        timeout = round_trips * self.health.probe_timeout(self.settings.silence_timeout)
        overdue = Timer()
        overdue.start(timeout, self._report_silence, timeout)
        try:
            yield
        finally:
            overdue.cancel()

    def _report_silence(self, waited: float) -> None:
        if self.health.state in ANSWERING:
            self.tcp_path.report(BackendState.SILENT, "a probe is overdue", waited=waited)

    # The pace of probes

    def probe_now(self) -> None:
        """Ask for a probe or a redial now, rather than at its time."""
        self._probe_requested.set()

    def cancel_probe_now(self) -> None:
        """Drop a request that has not been served yet."""
        self._probe_requested.clear()

    def wake_if_idle(self) -> None:
        """End the longer wait of a backend without clients, since its probes matter again."""
        if self._idle:
            self.probe_now()

    def sleep(self, seconds: float) -> bool:
        """Sleep, and return whether `probe_now` cut that short."""
        earliest = time.monotonic() + min(seconds, SHORTEST_PAUSE)
        requested = self._probe_requested.wait(seconds)
        if requested:
            gevent.sleep(max(0.0, earliest - time.monotonic()))
            self._probe_requested.clear()
        return requested

    def await_next_probe(self, idle_intervals: int, *, pushes_readiness: bool = False) -> None:
        """Wait one probe interval while anything depends on the answer, and else this many.

        A backend that pushes its readiness needs no probes on probation, except one at its end.
        """
        interval = self.settings.probe_interval
        if self.sleep(interval) or self.clients:
            return
        pause = (idle_intervals - 1) * interval
        if self.health.state is BackendState.RECOVERING:
            if not pushes_readiness:
                return
            pause = min(pause, max(0.0, self.health.trusted_at - time.monotonic()))
        self._idle = True
        try:
            self.sleep(pause)
        finally:
            self._idle = False
