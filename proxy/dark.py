"""Telling a dark host from a slow process, while a probe waits for its answer.

A slow or paused server's kernel still acknowledges our bytes, and a dark host's does not. One lost
packet looks dark too, and TCP waits 200 ms and more to resend it. So once bytes stay
unacknowledged, a series of new connections is begun. If any is accepted, the host is there.

A host may also go dark after it has acknowledged the probe. TCP keepalives find that.

All this needs Linux. Elsewhere a dark host counts as a silent one, and is left a little later.
"""

import socket
import struct
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple, Protocol, Self

import gevent

from kubegate.runtime.tasks import spawn_job
from kubegate.runtime.timer import Timer
from kubegate.wire.address import HostPort
from kubegate.wire.sockets import LINUX, begin_dial

# The detector works in steps of this share of --silence-timeout: 20 ms by default.
STEP_SHARE = 0.02
# Steps without an acknowledgement before the first SYN. Linux delays an ACK by up to 40 ms.
QUIET_STEPS = 3
# Unanswered SYNs, one a step, that make a host dark. With a tenth of the packets lost each way,
# all are lost once in 100,000 times, and those that follow must be too before a client is closed.
DARK_SYNS = 7
# Steps without a SYN after one was answered, so that a stuck connection causes no flood.
REST_STEPS = 25

# From Linux's tcp_info: probes, unacked, last_data_recv, last_ack_recv, rtt and notsent_bytes.
_TCP_INFO = struct.Struct("=3xB20xI24xII8xI72xI")
_HAS_TCP_INFO = LINUX and hasattr(socket, "TCP_INFO") and hasattr(socket, "TCP_KEEPIDLE")
_ONE_SECOND = struct.pack("i", 1)  # The shortest that Linux allows.
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class TcpSocket(Protocol):
    """A socket, or an End that holds one."""

    def getsockopt(self, level: int, option: int, size: int, /) -> bytes: ...

    def setsockopt(self, level: int, option: int, value: bytes, /) -> None: ...


class TcpInfo(NamedTuple):
    """What the kernel knows of one connection. Times are in seconds."""

    outstanding: bool
    """Whether some of our bytes, or a keepalive, have not been acknowledged."""
    quiet: float
    """The time since the peer's last data or acknowledgement."""
    round_trip: float

    @classmethod
    def of(cls, sock: TcpSocket) -> Self:
        """Read the socket's TCP_INFO. Raises OSError if it has closed."""
        raw = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        keepalives, unacked, data_ms, ack_ms, rtt_us, unsent = _TCP_INFO.unpack(raw)
        return cls(bool(keepalives or unacked or unsent), min(data_ms, ack_ms) / 1e3, rtt_us / 1e6)


class DarkDetector:
    """Watches one connection to `peer`, and calls `report` when its host goes dark or returns.

    SYNs are sent only while `has_clients`, since only then is there anything to hurry for.
    """

    def __init__(
        self,
        sock: TcpSocket,
        peer: HostPort,
        silence_timeout: float,
        has_clients: Callable[[], bool],
        report: Callable[[bool], None],
    ) -> None:
        self._sock, self._peer = sock, peer
        self._step = silence_timeout * STEP_SHARE
        self._has_clients, self._report = has_clients, report
        self._syns: deque[socket.socket] = deque()
        self._dark = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch while the block sends a probe and waits for its answer."""
        # A timer first, because nearly every probe is answered before a greenlet is needed.
        jobs = []
        timer = Timer()
        if _HAS_TCP_INFO:
            timer.start(self._step, lambda: jobs.append(spawn_job("dark detector", self._watch)))
        try:
            yield
        finally:
            timer.cancel()
            gevent.killall(jobs)
            self._dark = False

    def _watch(self) -> None:
        # Steps are counted and not timed, so that a stall of this process is not held against it.
        quiet_steps = 1
        # An OSError means that the connection has closed, which the probe itself will report.
        with suppress(OSError), self._frequent_keepalives(), ExitStack() as cleanup:
            cleanup.callback(self._close_syns, keep=0)
            while True:
                info = TcpInfo.of(self._sock)
                step = self._step + info.round_trip / 3
                if not info.outstanding:
                    quiet_steps, step = 0, QUIET_STEPS * step
                    self._set_dark(False)
                elif self._syn_was_accepted():
                    quiet_steps = -REST_STEPS
                    self._set_dark(False)
                elif info.quiet < step or not (self._dark or self._has_clients()):
                    quiet_steps = 0
                    self._set_dark(False)
                elif quiet_steps >= QUIET_STEPS + DARK_SYNS:
                    self._set_dark(True)
                if quiet_steps >= QUIET_STEPS and self._has_clients():
                    self._send_syn()
                quiet_steps += 1
                gevent.sleep(step)

    @contextmanager
    def _frequent_keepalives(self) -> Iterator[None]:
        idle = socket.IPPROTO_TCP, socket.TCP_KEEPIDLE
        usual = self._sock.getsockopt(*idle, len(_ONE_SECOND))
        self._sock.setsockopt(*idle, _ONE_SECOND)
        try:
            yield
        finally:
            with suppress(OSError):  # It must not take the place of a kill.
                self._sock.setsockopt(*idle, usual)

    def _set_dark(self, dark: bool) -> None:
        if not dark:
            self._close_syns(keep=0)
        if dark != self._dark:
            self._dark = dark
            self._report(dark)

    def _send_syn(self) -> None:
        self._close_syns(keep=DARK_SYNS)
        with suppress(OSError):  # Without a route the host is as good as dark.
            self._syns.append(begin_dial(self._peer))

    def _syn_was_accepted(self) -> bool:
        return any(map(_is_connected, self._syns))

    def _close_syns(self, keep: int) -> None:
        while len(self._syns) > keep:
            with self._syns.popleft() as sock:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)


def _is_connected(sock: socket.socket) -> bool:
    try:
        sock.getpeername()
    except OSError:
        return False
    return True
