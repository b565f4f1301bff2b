"""The gate's listening sockets: from systemd, by binding, or by handover from another gate.

A handover lets a restart refuse nobody. The gate that holds a port also listens on a private Unix
socket in the state folder. A gate that finds the port taken connects there, and stands by. When the
holder is told to stop it sends its sockets, and the other answers once it accepts on them.
"""

import os
import signal
import socket
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import gevent
from gevent import subprocess
from gevent.event import Event

from kubegate.runtime import log
from kubegate.runtime.threads import DISK
from kubegate.wire.address import HostPort
from kubegate.wire.binding import IN_USE_OR_ABSENT, RETRY_SECONDS, Binder
from kubegate.wire.sockets import Listener, Socket, deadline, listen_unix

HANDOVER_SECONDS = 5.0
SUCCESSOR_START_SECONDS = 60.0
MAX_SOCKETS = 253  # The most that Linux passes in one message.

FLOATING_RETRY_SECONDS = 1.0  # On a host without IPv6 this goes on for ever.

_SOCKETS, _SERVING = b"S", b"A"
_CREDENTIALS = struct.Struct("iII")
# The successor is started by a shell that exits, so that the service manager becomes its parent.
_DETACHED = ("/bin/sh", "-c", '"$@" & echo $!', "sh")


@contextmanager
def _socket_path(folder: Path, address: HostPort) -> Iterator[Path]:
    """Give the Unix socket's path through a descriptor, since it may be only 107 bytes long."""
    descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield Path(f"/proc/self/fd/{descriptor}/gate-{address}.socket")
    finally:
        os.close(descriptor)


def _listen(folder: Path, address: HostPort) -> socket.socket:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with _socket_path(folder, address) as path:
        return listen_unix(path)


def _connect(folder: Path, address: HostPort) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as sock, _socket_path(folder, address) as path:
        sock.settimeout(HANDOVER_SECONDS)
        sock.connect(str(path))
        return sock.dup()


def _peer_pid(sock: Socket) -> int:
    packed = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(packed)[0])


class Handover:
    """Both sides of a handover: taking another gate's sockets, and later passing them on."""

    def __init__(self, folder: Path, address: HostPort) -> None:
        self._folder, self._address = folder, address
        self._listener: Listener | None = None
        self._standing_by: dict[Socket, int] = {}
        self._arrival, self._serving = Event(), Event()

    def stand_by(self, adopt: Callable[[list[socket.socket]], None]) -> None:
        """If a gate holds the address, wait until it stops, and take its sockets over."""
        with suppress(OSError), Socket(fileno=self._in_thread(_connect).detach()) as sock:
            log.info("standing by for the running gate", pid=_peer_pid(sock))
            _, descriptors, _, _ = socket.recv_fds(sock, 1, MAX_SOCKETS)
            adopt([socket.socket(fileno=descriptor) for descriptor in descriptors])
            sock.sendall(_SERVING)

    def open(self) -> None:
        """Listen on the Unix socket, so that successors can stand by. Raises OSError."""
        if self._listener is None:
            sock = self._in_thread(_listen)
            # A reload that began meanwhile was given the same socket, and may have been first.
            self._listener = self._listener or Listener(sock, self._serve_successor)

    def spawn_successor(self, environment: Mapping[str, str]) -> int:
        """Run this gate's command again, and return its pid once it stands by. Raises OSError."""
        self.open()
        command = [*_DETACHED, sys.executable, *sys.orig_argv[1:]]
        with deadline(SUCCESSOR_START_SECONDS, "its start"):
            shell = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)
            assert shell.stdout is not None
            said = shell.stdout.readline().strip()
        with shell:
            if not said.isdigit():
                raise ChildProcessError("the shell could not start it")
            pid = int(said)
            ended = gevent.spawn(shell.stdout.read)  # It holds the pipe open while it runs.
            try:
                with deadline(SUCCESSOR_START_SECONDS, "its start"):
                    self._await_arrival(pid, ended)
            except (TimeoutError, gevent.GreenletExit):
                os.kill(pid, signal.SIGKILL)
                raise
            finally:
                ended.kill()
        return pid

    def hand_over(self, sockets: Sequence[socket.socket]) -> bool:
        """Send the sockets to a gate that stands by, and return whether one now accepts on them."""
        if self._listener is not None:
            self._listener.close()
        for sock, pid in reversed(list(self._standing_by.items())):
            with suppress(OSError), deadline(HANDOVER_SECONDS):
                socket.send_fds(sock, [_SOCKETS], [held.fileno() for held in sockets])
                self._serving.wait()
                log.info("handed the ports over", pid=pid)
                return True
        return False

    def _in_thread(self, work: Callable[[Path, HostPort], socket.socket]) -> socket.socket:
        """Open the Unix socket off the event loop, since the state folder's disk may hang."""
        label = f"opening the handover socket in {self._folder}"
        return DISK.call(label, work, self._folder, self._address, timeout=HANDOVER_SECONDS)

    def _await_arrival(self, pid: int, ended: Any) -> None:
        while pid not in self._standing_by.values():
            self._arrival.clear()
            gevent.wait([self._arrival, ended], count=1)
            if ended.ready():
                raise ChildProcessError("it exited; its own message is above")

    def _serve_successor(self, sock: Socket, _: object) -> None:
        self._standing_by[sock] = _peer_pid(sock)
        self._arrival.set()
        try:
            if sock.recv(1) == _SERVING:
                self._serving.set()
        finally:
            del self._standing_by[sock]


def _binder(address: HostPort, *, floating: bool) -> Binder:
    """Make a Binder that waits for a busy or absent address, and for a floating one always."""

    def warn(cause: str) -> None:
        log.warning("waiting for an address", address=address, cause=cause)

    return Binder(address, warn, wait_for=None if floating else IN_USE_OR_ABSENT, freebind=floating)


class ListeningSockets:
    """Obtains a socket for each address, and keeps trying for those that it lacks.

    The `floating` addresses are bound whether or not the host holds them, and none is required.
    An address that had to be waited for is taken only once `upstream_listens` returns True.
    """

    def __init__(
        self,
        wanted: Sequence[HostPort],
        handover: Handover,
        floating: Sequence[HostPort] = (),
        upstream_listens: Callable[[], bool] = lambda: True,
    ) -> None:
        self._upstream_listens, self._awaits_upstream = upstream_listens, False
        self._first, self._handover = next(iter(wanted), None), handover
        self._binders = {
            address: _binder(address, floating=address in floating)
            for address in (*wanted, *floating)
        }
        self.held: dict[HostPort, socket.socket] = {}
        self._served: set[HostPort] = set()

    @property
    def problems(self) -> dict[HostPort, str]:
        """Why each address that is not held cannot be bound yet."""
        return {
            address: binder.cause
            for address, binder in self._binders.items()
            if binder.cause and address not in self.held
        }

    def adopt(self, sockets: Iterable[socket.socket]) -> None:
        """Keep the inherited sockets that listen on a wanted address, and close the rest."""
        for sock in sockets:
            is_tcp = sock.family in (socket.AF_INET, socket.AF_INET6)
            address = HostPort(*sock.getsockname()[:2]) if is_tcp else None
            if address and address in self._binders and address not in self.held:
                sock.set_inheritable(False)
                self.held[address] = sock
            else:
                sock.close()

    def bind(self) -> None:
        """Bind each address that is free. Raises SettingError where waiting would not help."""
        for address, binder in self._binders.items():
            if address not in self.held and (sock := binder.attempt()):
                self.held[address] = sock

    def serve(
        self,
        addresses: Sequence[HostPort],
        accept: Callable[[HostPort, socket.socket], None],
        retry_seconds: float = RETRY_SECONDS,
    ) -> None:
        """Pass each socket to `accept` as it comes, until all of `addresses` are served."""

        def take_over(sockets: list[socket.socket]) -> None:
            self.adopt(sockets)
            self._serve_new(accept)

        self._serve_new(accept)
        while not self._served.issuperset(addresses):
            if self._first not in self.held:
                self._handover.stand_by(take_over)
            self._bind_late()
            self._serve_new(accept)
            if not self._served.issuperset(addresses):
                gevent.sleep(retry_seconds)

    def _bind_late(self) -> None:
        """Bind what has become free, unless the API server that freed it is still restarting.

        A balancer tries another server when a connection is refused, but not when the gate accepts
        it and then has nowhere to send it.
        """
        if self._awaits_upstream and not self._upstream_listens():
            return
        earlier = set(self.held)
        self.bind()
        is_new = self._first in self.held.keys() - earlier
        self._awaits_upstream = is_new and not self._upstream_listens()
        for address in self.held.keys() - earlier if self._awaits_upstream else ():
            self.held.pop(address).close()

    def _serve_new(self, accept: Callable[[HostPort, socket.socket], None]) -> None:
        for address, sock in self.held.items():
            if address not in self._served:
                self._served.add(address)
                accept(address, sock)
                log.info("listening", address=address)
