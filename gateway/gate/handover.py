"""Passing the listening sockets to another gate process, so that a restart refuses nobody.

The gate that holds a port also listens on a private Unix socket in the state folder. A gate that
finds the port taken connects there, and stands by. When the holder is told to stop it sends its
sockets, and the other answers once it accepts on them.
"""

import os
import signal
import socket
import struct
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import gevent
from gevent import subprocess
from gevent.event import Event

from kubegate.runtime import log
from kubegate.wire.address import HostPort
from kubegate.wire.sockets import Listener, Socket, deadline, listen_unix

HANDOVER_SECONDS = 5.0
SUCCESSOR_START_SECONDS = 60.0
MAX_SOCKETS = 253  # The most that Linux passes in one message.

_SOCKETS, _SERVING = b"S", b"A"
_CREDENTIALS = struct.Struct("iII")
# By way of a shell that exits, so that the service manager inherits the successor and sees it end.
_DETACHED = ("/bin/sh", "-c", '"$@" & echo $!', "sh")


@contextmanager
def _meeting_place(folder: Path, address: HostPort) -> Iterator[Path]:
    """By way of a descriptor, since the path of a Unix socket may be only 107 bytes long."""
    descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield Path(f"/proc/self/fd/{descriptor}/gate-{address}.socket")
    finally:
        os.close(descriptor)


def _peer_process(sock: Socket) -> int:
    packed = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(packed)[0])


class Succession:
    """Both sides of a handover: a gate first succeeds another, and is later succeeded."""

    def __init__(self, folder: Path, address: HostPort) -> None:
        self._folder, self._address = folder, address
        self._listener: Listener | None = None
        self._standing_by: dict[Socket, int] = {}
        self._arrival, self._serving = Event(), Event()

    def stand_by(self, adopt: Callable[[list[socket.socket]], None]) -> None:
        """If a gate holds the address, wait until it stops, and take its sockets over."""
        with suppress(OSError), Socket(socket.AF_UNIX) as sock:
            with _meeting_place(self._folder, self._address) as path, deadline(HANDOVER_SECONDS):
                sock.connect(str(path))
            log.info("standing by for the running gate", pid=_peer_process(sock))
            _, descriptors, _, _ = socket.recv_fds(sock, 1, MAX_SOCKETS)
            adopt([socket.socket(fileno=descriptor) for descriptor in descriptors])
            sock.sendall(_SERVING)

    def open(self) -> None:
        """Let successors stand by. Raises OSError."""
        if self._listener is None:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with _meeting_place(self._folder, self._address) as path:
                self._listener = Listener(listen_unix(path), self._attend)

    def summon(self, environment: Mapping[str, str]) -> int:
        """Run our own command again, and return its id once it stands by. Raises OSError."""
        self.open()
        command = [*_DETACHED, sys.executable, *sys.orig_argv[1:]]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as shell:
            assert shell.stdout is not None
            pid = int(shell.stdout.readline())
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
        """Return whether a gate that stood by now accepts on the sockets."""
        if self._listener is not None:
            self._listener.close()
        for sock, pid in reversed(list(self._standing_by.items())):
            with suppress(OSError), deadline(HANDOVER_SECONDS):
                socket.send_fds(sock, [_SOCKETS], [held.fileno() for held in sockets])
                self._serving.wait()
                log.info("handed the ports over", pid=pid)
                return True
        return False

    def _await_arrival(self, pid: int, ended: Any) -> None:
        while pid not in self._standing_by.values():
            self._arrival.clear()
            gevent.wait([self._arrival, ended], count=1)
            if ended.ready():
                raise ChildProcessError("it exited; its own message is above")

    def _attend(self, sock: Socket, _: object) -> None:
        self._standing_by[sock] = _peer_process(sock)
        self._arrival.set()
        try:
            if sock.recv(1) == _SERVING:
                self._serving.set()
        finally:
            del self._standing_by[sock]
