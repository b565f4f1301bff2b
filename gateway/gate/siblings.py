"""Messages between all gate processes of one host: workers, and a replaced gate that still drains.

Each process has a datagram socket in a folder that only the gate's user can open, and a message
goes to every other socket there. All that touches the folder runs in a thread.
"""

import os
import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import gevent

from kubegate.runtime.errors import describe
from kubegate.runtime.threads import DISK
from kubegate.wire.sockets import Socket

FOLDER = "gate-processes"
MAX_MESSAGE_BYTES = 64 * 1024  # Twice the longest token.
SEND_SECONDS = 0.2  # A process whose queue stays full for this long misses the message.
DISK_SECONDS = 2.0
RETRY_SECONDS = 5.0


class Siblings:
    """This process's socket, and the way to the others'."""

    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir / FOLDER
        self._name = f"{secrets.token_hex(8)}.socket"
        self.problem: str | None = None
        """Why this process gets no messages."""

    def receive(self, on_message: Callable[[bytes], object]) -> None:
        """Pass on each message, for ever."""
        with Socket(fileno=self._open().detach()) as sock:
            while True:
                on_message(sock.recv(MAX_MESSAGE_BYTES))
                gevent.sleep(0)

    def send(self, message: bytes) -> None:
        """Raises OSError if the folder cannot be read."""
        DISK.call(f"reading {self._folder}", self._send_to_all, message, timeout=DISK_SECONDS)

    def _open(self) -> socket.socket:
        while True:
            try:
                sock = DISK.call(f"writing {self._folder}", self._bind, timeout=None)
            except OSError as error:
                self.problem = f"{self._folder}: {describe(OSError(error.errno, error.strerror))}"
                gevent.sleep(RETRY_SECONDS)
            else:
                self.problem = None
                return sock

    def _bind(self) -> socket.socket:
        self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self._send_to_all(None)
        with self._short_path() as folder, _datagram_socket() as sock:
            (folder / self._name).unlink(missing_ok=True)
            sock.bind(str(folder / self._name))
            return sock.dup()

    def _send_to_all(self, message: bytes | None) -> None:
        """It also removes the sockets of processes that have ended, which is all that None does."""
        with self._short_path() as folder:
            for name in set(os.listdir(folder)) - {self._name}:
                with suppress(OSError), _datagram_socket() as sock:
                    sock.settimeout(SEND_SECONDS)
                    try:
                        sock.connect(str(folder / name))
                    except ConnectionRefusedError:
                        (folder / name).unlink()
                    else:
                        if message is not None:
                            sock.send(message)

    @contextmanager
    def _short_path(self) -> Iterator[Path]:
        """The folder by way of a descriptor, since a socket's path may be only 107 bytes long."""
        descriptor = os.open(self._folder, os.O_PATH | os.O_DIRECTORY)
        try:
            yield Path(f"/proc/self/fd/{descriptor}")
        finally:
            os.close(descriptor)


def _datagram_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
