"""The sd_notify protocol, for units with Type=notify and a watchdog."""

import os
import socket
from array import array
from collections.abc import MutableMapping, Sequence

from kubegate.runtime import log
from kubegate.runtime.errors import describe

_FIRST_INHERITED = 3


class Notifier:
    """Sends sd_notify messages, and never waits for systemd.

    It keeps its socket open, so the watchdog is still fed when descriptors run out.
    """

    def __init__(self, environment: MutableMapping[str, str] = os.environ) -> None:
        # Taken out of the environment so that no child process sends notifications.
        address = environment.pop("NOTIFY_SOCKET", "")
        microseconds = environment.pop("WATCHDOG_USEC", "")
        self.watchdog_seconds = int(microseconds) / 1e6 if microseconds.isdecimal() else 0.0
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) if address else None

    @property
    def supervised(self) -> bool:
        return self._socket is not None

    def send(self, state: str, descriptors: Sequence[int] = ()) -> bool:
        """Send a message. Returns False if systemd did not take it."""
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", descriptors))]
        if self._socket is not None:
            try:
                extra = rights if descriptors else []
                self._socket.sendmsg([state.encode()], extra, socket.MSG_DONTWAIT, self._address)
            except OSError as error:
                log.warning("cannot notify systemd", cause=describe(error))
                return False
        return True

    def store_sockets(self, sockets: Sequence[socket.socket]) -> None:
        """Have systemd keep these, and no others, open for the unit's next start."""
        self.release_sockets()
        self.send("FDSTORE=1\nFDNAME=listener", [sock.fileno() for sock in sockets])

    def release_sockets(self) -> None:
        """Have systemd close its copies, so that the ports close when this process's do."""
        self.send("FDSTOREREMOVE=1\nFDNAME=listener")


def inherited_sockets() -> list[socket.socket]:
    """The listening sockets that systemd passed to this process. Only the first call finds them."""
    count, owner = os.environ.pop("LISTEN_FDS", ""), os.environ.pop("LISTEN_PID", "")
    if owner != str(os.getpid()) or not count.isdecimal():
        return []
    return [socket.socket(fileno=_FIRST_INHERITED + index) for index in range(int(count))]
