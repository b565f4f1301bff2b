"""One place that clients can be sent to: a control plane, or the balancer."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import gevent
from gevent.event import Event

from kubegate.link.connection import Link
from kubegate.wire.address import HostPort
from kubegate.wire.ends import End
from kubegate.wire.socket_end import SocketEnd
from kubegate.wire.sockets import begin_dial, deadline, dial_plain, resolve
from proxy.balancer import is_proxy
from proxy.health import ANSWERING, Health, State
from proxy.settings import Settings

# A gate sends every stream to its own API server, whatever this says.
STREAM_AUTHORITY = "kubernetes:443"
# However many clients fail, probes and redials come no closer together than this.
SHORTEST_PAUSE = 0.1


@dataclass(eq=False)
class Path:
    """How clients reach a backend: as streams of a gate's link, or without one over plain TCP.

    It shares the backend's health until it is retired. From then on it has its own, so the clients
    that remain on an old link are judged by that link and not by its successor.
    """

    backend: "Backend"
    health: Health
    link: Link | None = None

    @property
    def retired(self) -> bool:
        return self.health is not self.backend.health

    def retire(self) -> None:
        if not self.retired:
            self.health = replace(self.health)

    def report(self, state: State, detail: str = "") -> None:
        if self.health.report(state, time.monotonic(), detail):
            if self.health.state is State.RECOVERING:
                self.backend.rouse()
            self.backend.on_change(self)


class Backend:
    def __init__(
        self,
        address: HostPort,
        settings: Settings,
        on_change: Callable[[Path], None],
        *,
        is_balancer: bool = False,
    ) -> None:
        self.address, self.is_balancer = address, is_balancer
        self.settings = settings
        self.name = ""
        self.health = Health(time.monotonic(), first_probation=settings.probation)
        self.plain = Path(self, self.health)
        self.path: Path | None = None
        """The way in for new clients; None while no handshake has shown what is there."""
        self.clients = 0
        self.awaiting = 0
        """Clients that have been offered to it and have no answer yet."""
        self._is_numeric = address.ip is not None
        self.on_change = on_change
        self._resting = False
        self._prompted, self._contacted = Event(), Event()

    def __str__(self) -> str:
        name = "balancer" if self.is_balancer else self.name
        return f"{name} ({self.address})" if name else str(self.address)

    @property
    def load(self) -> int:
        return self.clients + self.awaiting

    # For clients

    def open_at_once(self) -> tuple[End, Path] | None:
        """As `open`, if that can be done on the loop, which saves a greenlet. Raises OSError."""
        if self.path is self.plain and self._is_numeric:
            return SocketEnd(begin_dial(self.address)), self.plain
        return None

    def open(self, timeout: float) -> tuple[End, Path]:
        """A way to the API server for one client. Raises OSError."""
        if self.path is None:
            self.prompt()
            self._contacted.wait(timeout)
        # Where our own handshake failed the client's may not, or will at least be told why.
        path = self.path or self.plain
        if path.link is not None:
            return path.link.open(STREAM_AUTHORITY, timeout), path
        self.ensure_not_ourselves(timeout)
        return SocketEnd(dial_plain(self.address, timeout)), path

    def rouse(self) -> None:
        """Something now depends on the probes, so they may no longer take their time."""
        if self._resting:
            self.prompt()

    def prompt(self) -> None:
        """Ask for a probe or a redial now, rather than at its time."""
        self._prompted.set()

    def ensure_not_ourselves(self, timeout: float) -> None:
        listen = self.settings.listen
        if self.address.port == listen.port:
            with deadline(timeout, "the name lookup"):
                if any(is_proxy(found, listen) for found in resolve(self.address)):
                    raise ConnectionError("it is this proxy's own address")

    # For whoever keeps in contact with it

    def report(self, state: State, detail: str = "") -> None:
        self.plain.report(state, detail)

    @contextmanager
    def expecting_answer(self, round_trips: int) -> Iterator[None]:
        """Report silence if the block takes too long, and let it go on waiting."""
        patience = self.health.patience(self.settings.silence_timeout)
        overdue = gevent.get_hub().loop.timer(round_trips * patience)
        overdue.start(self._report_silence, update=True)
        try:
            yield
        finally:
            overdue.stop()

    def _report_silence(self) -> None:
        if self.health.state in ANSWERING:
            self.report(State.SILENT, "a probe is overdue")

    def contacted(self, path: Path | None) -> None:
        """An attempt to connect has ended, and this is now the way in."""
        self.path = path
        waiting, self._contacted = self._contacted, Event()
        waiting.set()

    def pause(self, seconds: float) -> bool:
        """Sleep, and return whether a prompt cut that short."""
        earliest = time.monotonic() + min(seconds, SHORTEST_PAUSE)
        prompted = self._prompted.wait(seconds)
        if prompted:
            gevent.sleep(max(0.0, earliest - time.monotonic()))
            self._prompted.clear()
        return prompted

    def await_next_probe(self, idle_intervals: int) -> None:
        """Wait one probe interval while anything depends on the answer, and else this many."""
        interval = self.settings.probe_interval
        if self.pause(interval) or self.clients or self.health.state is State.RECOVERING:
            return
        self._resting = True
        try:
            self.pause((idle_intervals - 1) * interval)
        finally:
            self._resting = False
