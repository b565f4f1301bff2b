"""The sd_notify protocol, for units with Type=notify and a watchdog."""

import os
import socket

from kubegate.runtime import log
from kubegate.runtime.errors import describe


class Notifier:
    """Holds its socket open, so that running out of descriptors does not starve the watchdog."""

    def __init__(self) -> None:
        # Taken out of the environment so that no child process speaks for us.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        microseconds = os.environ.pop("WATCHDOG_USEC", "")
        self.watchdog_seconds = int(microseconds) / 1e6 if microseconds.isdecimal() else 0.0
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) if address else None

    def send(self, state: str) -> None:
        if self._socket is not None:
            try:
                self._socket.sendto(state.encode(), socket.MSG_DONTWAIT, self._address)
            except OSError as error:
                log.warning("cannot notify systemd", cause=describe(error))
