"""Sockets: deadlines, dialling, binding, accepting, and reading a connection's first bytes."""

import errno
import os
import select
import socket
import stat
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import gevent
import gevent.socket

from kubegate.runtime import log
from kubegate.runtime.errors import describe
from kubegate.runtime.tasks import Tasks, spawn_job
from kubegate.runtime.threads import LOOKUPS, MAX_THREADS
from kubegate.runtime.timer import Timer
from kubegate.wire.address import HostPort

Socket: TypeAlias = gevent.socket.socket
SocketOption: TypeAlias = tuple[int, int, int | bytes]
"""The level, name and value for `setsockopt`."""
T = TypeVar("T")

BACKLOG = 8192  # A whole fleet redials at once after a restart. The kernel caps it at somaxconn.
ACCEPTS_PER_TURN = 16  # Each may cost a TLS handshake, and open connections must not wait long.
ACCEPT_RETRY_SECONDS = 0.1
MAX_LOOKUPS = MAX_THREADS
KEPT_NAME_SECONDS = 5.0  # How long a changed address of a kept name can go unnoticed.

# Daemons run on Linux alone, but a person's commands use this module on macOS and Windows too.
LINUX = sys.platform == "linux"

_TCP_THIN_LINEAR_TIMEOUTS = 16  # From linux/tcp.h.

# The kernel finds a vanished peer of a quiet connection within a minute. The probes also keep
# the connection known to NAT devices and balancers, which forget it after some minutes.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
_TCP_OPTIONS = (
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    *(
        (socket.IPPROTO_TCP, getattr(socket, name), value)
        for name, value in _KEEPALIVE.items()
        if hasattr(socket, name)
    ),
    # A lone packet is resent at a steady pace. With the usual doubling, four losses in a row hold a
    # probe up for 3 s, and a lossy path looks like a frozen peer.
    *([(socket.IPPROTO_TCP, _TCP_THIN_LINEAR_TIMEOUTS, 1)] if LINUX else []),
)
_CONNECTING = (errno.EINPROGRESS, errno.EALREADY, *(() if LINUX else (errno.EWOULDBLOCK,)))

_IP_FREEBIND = 15  # From linux/in.h. It holds for IPv6 sockets too.

_kept_names: dict[str, list[str]] = {}
_accept_failures = log.RateLimited("cannot accept a connection", burst=1)


class _Deadline(gevent.Timeout):  # noqa: TID251
    """Unwinds its block as a BaseException, and becomes a TimeoutError where the block ends."""

    def __init__(self, seconds: float, what: str) -> None:
        super().__init__(seconds)
        self._what = what

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.close()
        if error is self:
            message = f"{self._what} timed out after {self.seconds:g} s"
            raise TimeoutError(message.lstrip()) from None


def deadline(seconds: float, what: str = "") -> _Deadline:
    """Limit how long a `with` block may take. The `with` statement raises TimeoutError, an OSError.

    No `except OSError` or `except Exception` inside the block can catch the expiry, so code inside
    must clean up in `finally`.
    """
    return _Deadline(seconds, what)


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _tcp_socket(
    host: str, source: str | None = None, options: Sequence[SocketOption] = ()
) -> socket.socket:
    sock = socket.socket(_family(host), socket.SOCK_STREAM)
    try:
        sock.setblocking(False)
        for option in (*_TCP_OPTIONS, *options):
            sock.setsockopt(*option)
        if source is not None:
            sock.bind((source, 0))
    except OSError:
        sock.close()
        raise
    return sock


def _look_up(host: str) -> list[str]:
    found = socket.getaddrinfo(host.encode(), None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


def keep_resolved(tasks: Tasks, address: HostPort) -> None:
    """Look a name up in the background from now on, so that no dial to it waits for a lookup.

    While lookups fail or hang, the last answer holds.
    """

    def refresh() -> None:
        with suppress(OSError):
            _kept_names[address.host] = _look_up_in_thread(address.host)

    if address.ip is None:
        tasks.every(f"look up {address.host}", KEPT_NAME_SECONDS, refresh)


def _look_up_in_thread(host: str) -> list[str]:
    return LOOKUPS.call(f"looking up {host}", _look_up, host, timeout=None)


def resolve(address: HostPort) -> list[HostPort]:
    """The numeric forms of an address, looked up afresh unless `keep_resolved` has them.

    The caller sets the deadline.
    """
    if address.ip is not None:
        return [address]
    found = _kept_names.get(address.host) or _look_up_in_thread(address.host)
    return [HostPort(host, address.port) for host in found]


def dial(address: HostPort, timeout: float, *, source: str | None = None) -> Socket:
    """Connect within `timeout`, name lookup included. Raises OSError.

    A name's addresses share the time, so that a dark one leaves the next its turn.
    """
    sock = dial_plain(address, timeout, source=source)
    return Socket(sock.family, socket.SOCK_STREAM, 0, sock.detach())


def dial_plain(
    address: HostPort,
    timeout: float,
    *,
    source: str | None = None,
    options: Sequence[SocketOption] = (),
) -> socket.socket:
    """As `dial`, but returns a standard socket, which is cheaper and is all a SocketEnd needs."""
    if address.ip is not None:
        return _connect(address, timeout, source, options)
    give_up_at = time.monotonic() + timeout
    with deadline(timeout, "name lookup"):
        *others, last = resolve(address)
    share = (give_up_at - time.monotonic()) / (len(others) + 1)
    for candidate in others:
        with suppress(OSError):
            return _connect(candidate, share, source, options)
    return _connect(last, round(give_up_at - time.monotonic(), 1), source, options)


def _connect(
    address: HostPort, timeout: float, source: str | None, options: Sequence[SocketOption]
) -> socket.socket:
    # gevent's own connect would send even a numeric address through the resolver's threads.
    sock = _tcp_socket(address.host, source, options)
    try:
        result = sock.connect_ex(address)
        if result == errno.EINPROGRESS and LINUX:  # Other systems refuse a second call.
            result = sock.connect_ex(address)  # On loopback it has already finished.
        if result in _CONNECTING:
            expired = TimeoutError(errno.ETIMEDOUT, f"timed out after {timeout:g} s")
            gevent.socket.wait_write(sock.fileno(), max(timeout, 0), expired)
            result = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if result:
            raise OSError(result, os.strerror(result))
    except BaseException:
        sock.close()
        raise
    return sock


def begin_dial(
    address: HostPort, source: str | None = None, options: Sequence[SocketOption] = ()
) -> socket.socket:
    """Start connecting to a numeric address, and return at once. The caller sets the deadline.

    A SocketEnd can take the socket as it is: writes wait, and a failure to connect aborts it.
    """
    sock = _tcp_socket(address.host, source, options)
    if (result := sock.connect_ex(address)) not in (0, *_CONNECTING):
        sock.close()
        raise OSError(result, os.strerror(result))
    return sock


def listen_tcp(address: HostPort, *, shared: bool = False, freebind: bool = False) -> socket.socket:
    """Bind and listen. With `shared`, other processes of this user may do so too.

    With `freebind`, the host need not hold the address.
    """
    sock = _tcp_socket(address.host)  # Accepted sockets inherit its options.
    try:
        if sys.platform != "win32":  # There it would let another program take the port over.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if shared:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        if freebind:
            sock.setsockopt(socket.IPPROTO_IP, _IP_FREEBIND, 1)
        sock.bind(address)
        sock.listen(BACKLOG)
    except OSError:
        sock.close()
        raise
    return sock


def listen_unix(path: Path) -> socket.socket:
    """Listen on a socket that only its owner can open.

    It takes the place of any socket at that path in one step, so no client finds the path empty.
    """
    if path.exists() and not stat.S_ISSOCK(path.stat().st_mode):
        raise FileExistsError(errno.EEXIST, "Exists and is not a socket", str(path))
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    scratch = path.with_name(f".{os.getpid()}")
    scratch.unlink(missing_ok=True)
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        sock.bind(str(scratch))
        scratch.chmod(0o600)
        sock.listen(BACKLOG)
        scratch.replace(path)
    except OSError:
        sock.close()
        scratch.unlink(missing_ok=True)
        raise
    return sock


class Acceptor:
    """Accepts from a listening socket, which it owns, until `close`.

    `take(sock, peer)` runs on the loop, so it must not block. It owns the socket.
    """

    def __init__(self, sock: socket.socket, take: Callable[[socket.socket, Any], object]) -> None:
        self._sock, self._take = sock, take
        sock.setblocking(False)
        self._loop = gevent.get_hub().loop
        self._readable = self._loop.io(sock.fileno(), 1)
        self._retry = Timer()
        self._resume()

    def close(self) -> None:
        """Stop listening. Connections already accepted carry on."""
        self._retry.cancel()
        release_watcher(self._readable)
        self._sock.close()

    def _resume(self) -> None:
        if self._sock.fileno() != -1:
            self._readable.start(self._on_readable)

    def _on_readable(self) -> None:
        self._readable.stop()
        try:
            self._accept_some()
        except OSError as error:  # Out of descriptors or memory: it would fail again at once.
            _accept_failures.add(describe(error))
            self._retry.start(ACCEPT_RETRY_SECONDS, self._resume)
        else:
            # Accept again only after the callbacks that are already queued. A flood then waits in
            # the kernel's backlog, where it delays no open connection.
            self._loop.run_callback(self._resume)

    def _accept_some(self) -> None:
        for _ in range(ACCEPTS_PER_TURN):
            try:
                sock, peer = self._sock.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            try:
                self._take(sock, peer)
            except Exception as failure:
                log.defect("connection", failure)


class Listener(Acceptor):
    """An Acceptor whose `handler(sock, peer)` runs in a greenlet of its own.

    The socket is closed when the handler returns, unless an End has taken it over. An OSError from
    the handler is the peer's doing, and routine.
    """

    def __init__(self, sock: socket.socket, handler: Callable[[Socket, Any], object]) -> None:
        super().__init__(sock, self._spawn)
        self._family, self._handler = sock.family, handler

    def _spawn(self, sock: socket.socket, peer: object) -> None:
        client = Socket(self._family, socket.SOCK_STREAM, 0, sock.detach())
        spawn_job("connection", self._serve, client, peer)

    def _serve(self, sock: Socket, peer: object) -> None:
        try:
            self._handler(sock, peer)
        except OSError as error:
            log.debug("connection dropped", cause=describe(error))
        finally:
            sock.close()


def has_event(descriptor: int, event: int) -> bool:
    """Whether poll reports that event, a hang-up or an error just now.

    It asks about one descriptor, because poll fails on more than the process may open.
    """
    poller = select.poll()
    poller.register(descriptor, event)
    return bool(poller.poll(0))


def is_readable(descriptor: int) -> bool:
    """Whether a read would not block just now."""
    if hasattr(select, "poll"):
        return has_event(descriptor, select.POLLIN)
    return bool(select.select([descriptor], [], [], 0)[0])


def release_watcher(watcher: Any) -> None:
    """Stop a watcher for good. On Windows, gevent's loop keeps one that only stops."""
    watcher.stop()
    watcher.close()


def recv_within(sock: Socket, seconds: float) -> Callable[[int], bytes]:
    """A `recv` whose calls share one deadline. Bytes that are already there cost no timer."""
    give_up_at = time.monotonic() + seconds

    def recv(size: int) -> bytes:
        if (left := give_up_at - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        sock.settimeout(left)
        return sock.recv(size)

    return recv


class Reader:
    """Reads a connection's first messages. Bytes beyond them are left in `buffered`."""

    def __init__(self, recv: Callable[[int], bytes], buffered: bytes = b"") -> None:
        self._recv = recv
        self.buffered = buffered

    def take(self, parse: Callable[[bytes], tuple[T, int] | None]) -> T:
        """Read until `parse` returns a value and the number of bytes that it used.

        `parse` returns None for more, and must raise ValueError rather than ask without bound.
        The caller sets the deadline.
        """
        while not self.buffered or (parsed := parse(self.buffered)) is None:
            if not (more := self._recv(16384)):
                raise ConnectionAbortedError("the peer closed the connection")
            self.buffered += more
        value, used = parsed
        self.buffered = self.buffered[used:]
        return value
