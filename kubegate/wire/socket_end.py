"""A plain socket as an End, with `splice` for bulk between two of them."""

import errno
import os
import socket
import struct
import sys
from contextlib import suppress
from functools import cache
from time import monotonic
from typing import Any, ClassVar

import gevent

from kubegate.runtime import log
from kubegate.runtime.errors import describe
from kubegate.runtime.timer import Timer
from kubegate.wire.ends import LARGE_READ, SMALL_READ, Bytes, End
from kubegate.wire.sockets import Socket, is_readable, release_watcher

PIPE_SIZE = 1 << 20  # The most that Linux grants by default.

# Once slow receivers have left this much waiting in the process, every read is a small one.
# From then on a connection adds at most SMALL_READ in each direction, or twice that over TLS.
BULK_BACKLOG_LIMIT = 64 << 20

# A peer that has been told of the end of its input must close, or send, within this time.
HALF_CLOSED_SECONDS = 60.0
WATCH_SECONDS = 5.0

_LINGER = tuple(struct.pack("HH" if sys.platform == "win32" else "ii", on, 0) for on in (0, 1))
_CAN_SPLICE = hasattr(os, "splice")
_UNIX = getattr(socket, "AF_UNIX", None)
_READ, _WRITE = 1, 2


@cache
def _shared_pipe() -> tuple[int, int]:
    """The pipe that every splice in this process uses. It is empty between callbacks."""
    import fcntl  # Here, since Windows has none.

    read_end, write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    with suppress(OSError):  # Over the user's quota it keeps its default size.
        fcntl.fcntl(write_end, fcntl.F_SETPIPE_SZ, PIPE_SIZE)
    return read_end, write_end


if _CAN_SPLICE:
    os.register_at_fork(after_in_child=_shared_pipe.cache_clear)


class SocketEnd(End):
    """A plain socket as an End, which owns it. `early` was read already, and is passed on first."""

    __slots__ = (
        "__weakref__",
        "_backlog",
        "_bulk",
        "_early",
        "_eof_pending",
        "_eof_read",
        "_eof_sent",
        "_fd",
        "_idle_timer",
        "_readable",
        "_sock",
        "_writable",
    )

    _FIRST_READ: ClassVar[int] = SMALL_READ
    _PRIORITY: ClassVar[int] = 0
    backlogged: ClassVar[int] = 0
    """Bytes that wait for slow receivers, over all sockets of the process."""

    def __init__(self, sock: Socket | socket.socket, early: bytes = b"") -> None:
        super().__init__()
        family, self._fd = sock.family, sock.detach()
        self._sock = socket.SocketType(family, socket.SOCK_STREAM, 0, self._fd)
        self._sock.setblocking(False)
        if family == _UNIX:  # Unlike TCP's, its buffer does not grow by itself.
            self._sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, LARGE_READ)
        else:
            self._reset_on_close(True)  # Our crash must not look like a clean end to the peer.
        self._early = early
        self._backlog: Bytes = b""
        self._bulk = self._eof_read = self._eof_pending = self._eof_sent = False
        self._readable = gevent.get_hub().loop.io(self._fd, _READ, priority=self._PRIORITY)
        self._writable: Any = None
        self._idle_timer = Timer()

    def getsockopt(self, level: int, option: int, size: int) -> bytes:
        """Read a socket option, such as TCP_INFO. Raises OSError once the End has closed."""
        return self._sock.getsockopt(level, option, size)

    def setsockopt(self, level: int, option: int, value: bytes) -> None:
        """Set a socket option. Raises OSError once the End has closed."""
        self._sock.setsockopt(level, option, value)

    # Reading

    def start(self) -> None:
        self._deliver_early()
        if not self.paused:
            self.resume()

    def _deliver_early(self) -> None:
        early, self._early = self._early, b""
        if early:
            self._deliver(early)

    def pause(self) -> None:
        self.paused = True
        self._readable.stop()
        self._start_idle_checks()

    def resume(self) -> None:
        self.paused = False
        if not (self.closed or self._eof_read):
            self._readable.start(self._on_readable)

    def has_input(self) -> bool:
        return not self.closed and is_readable(self._fd)

    def _on_readable(self) -> None:
        try:
            if self._bulk:
                self._read_bulk()
            elif data := self._sock.recv(self._FIRST_READ):
                self._bulk = len(data) == self._FIRST_READ
                self._deliver(data)
            else:
                self._on_eof()
        except BlockingIOError:
            pass
        except OSError as error:
            self.abort(describe(error))
        except Exception as failure:
            log.defect("relay", failure)
            self.abort("internal error")

    def _read_bulk(self) -> None:
        peer = self.peer
        below_limit = SocketEnd.backlogged < BULK_BACKLOG_LIMIT
        # A second `join` unpauses us whatever the peer still holds, and splice would overtake that.
        if (
            _CAN_SPLICE
            and below_limit
            and type(self) is SocketEnd
            and type(peer) is SocketEnd
            and not peer._backlog
        ):
            size = self._splice_to(peer)
        elif data := self._sock.recv(max(peer.room(), SMALL_READ) if below_limit else SMALL_READ):
            size = len(data)
            self._deliver(data)
        else:
            size = 0
        self._bulk = size >= SMALL_READ  # After the end of input, the next small read sees it.

    def _splice_to(self, peer: "SocketEnd") -> int:
        """Move what has arrived without copying it, and return how much that was."""
        try:
            read_end, write_end = _shared_pipe()
        except OSError:  # No descriptors left for a pipe.
            return 0
        size = left = os.splice(self._fd, write_end, PIPE_SIZE, flags=os.SPLICE_F_NONBLOCK)
        self.received += size
        try:
            while left:
                left -= os.splice(read_end, peer._fd, left, flags=os.SPLICE_F_NONBLOCK)
        except OSError as error:
            rest = os.read(read_end, left)  # The next user of the pipe must never see these bytes.
            if isinstance(error, BlockingIOError):
                peer._queue(rest)
            else:
                peer._write_failed(error)
        return size

    def _deliver(self, data: bytes) -> None:
        self.received += len(data)
        self.peer.write(data)

    def _on_eof(self) -> None:
        self._eof_read = True
        self._readable.stop()
        self.peer.write_eof()
        if self._eof_sent:
            self._close(None)

    # Writing

    def write(self, data: Bytes) -> None:
        try:
            sent = 0 if self._backlog else self._sock.send(data)
        except BlockingIOError:
            sent = 0
        except OSError as error:
            self._write_failed(error)
            return
        if sent < len(data):
            self._queue(data[sent:])

    def write_eof(self) -> None:
        self._eof_pending = True
        if not (self._backlog or self._eof_sent or self.closed):
            self._send_eof()

    def _queue(self, data: Bytes) -> None:
        SocketEnd.backlogged += len(data)
        self._backlog = memoryview(b"".join((self._backlog, data)))
        self._writable = self._writable or gevent.get_hub().loop.io(self._fd, _WRITE)
        self._writable.start(self._on_writable)
        self.peer.pause()

    def _on_writable(self) -> None:
        try:
            sent = self._sock.send(self._backlog)
            SocketEnd.backlogged -= sent
            self._backlog = self._backlog[sent:] or b""
            if not self._backlog:
                self._writable.stop()
                if self._eof_pending:
                    self._send_eof()
                self.peer.resume()
        except BlockingIOError:
            pass
        except OSError as error:
            self._write_failed(error)
        except Exception as failure:
            log.defect("relay", failure)
            self.abort("internal error")

    def _send_eof(self) -> None:
        self._eof_sent = True
        self._reset_on_close(False)
        if self._eof_read:
            self._close(None)
            return
        with suppress(OSError):  # If it was reset, the next read says so.
            self._sock.shutdown(socket.SHUT_WR)
        self._start_idle_checks()

    # Ending

    def _write_failed(self, error: OSError) -> None:
        """Abort, after passing on any answer that the other side sent before it closed.

        A server that refuses an upload does that.
        """
        if not (self.paused or self.closed):
            self._deliver_early()
        if not (self.paused or self._eof_read or self.closed):
            self._eof_read = True
            with suppress(OSError):
                if answer := self._sock.recv(LARGE_READ):
                    self._deliver(answer)
        self.abort(describe(error))

    def _start_idle_checks(self) -> None:
        """Check a paused or half-closed socket regularly, since no event shows its death."""
        if not (self._idle_timer.pending or self.closed):
            self._idle_timer.start(WATCH_SECONDS, self._on_idle_timer, self.received, monotonic())

    def _on_idle_timer(self, received: int, quiet_since: float) -> None:
        try:
            self._check_idle(received, quiet_since)
        except Exception as failure:  # On the loop it would end the process.
            log.defect("relay", failure)
            self.abort("internal error")

    def _check_idle(self, received: int, quiet_since: float) -> None:
        if self._eof_read or not (self.paused or self._eof_sent):
            return
        if self.paused or self.received > received:
            quiet_since = monotonic()
        self._idle_timer.start(WATCH_SECONDS, self._on_idle_timer, self.received, quiet_since)
        # EPIPE only says that the other side has gone after a clean end, which is yet to be read.
        error = self._sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if error and error != errno.EPIPE:
            self.abort(os.strerror(error).lower())
        elif monotonic() - quiet_since >= HALF_CLOSED_SECONDS:
            self._sock.close()  # No reset: the kernel may still hold bytes for a slow reader.
            self.abort(f"half-closed and silent for {HALF_CLOSED_SECONDS:g} s")

    def _reset_on_close(self, reset: bool) -> None:
        try:  # noqa: SIM105 (`suppress` is slower, and every connection comes here twice)
            self._sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _LINGER[reset])
        except OSError:  # It is closed. On macOS, a reset by the peer is enough.
            pass

    def _release(self, cause: str | None) -> None:
        release_watcher(self._readable)
        if self._writable is not None:
            release_watcher(self._writable)
        self._idle_timer.cancel()
        SocketEnd.backlogged -= len(self._backlog)
        self._backlog = b""
        if cause is not None and self._eof_sent:
            self._reset_on_close(True)
        self._sock.close()
