"""A further process on the gate's port, and the channel on which the main process steers it.

The main process sends the Settings first. After that None asks for a Report, a Departure for a
drain, and a set names the peers that probe.
Both ends are ours and the socket pair has no name, so the messages are pickles.
"""

import pickle
import signal
import socket
import sys
import time
from typing import Any

from prometheus_client import CollectorRegistry

from gateway.gate.engine import Departure, Engine
from gateway.gate.settings import Settings
from kubegate.runtime import log
from kubegate.runtime.daemon import run
from kubegate.runtime.status import Check, Status
from kubegate.runtime.tasks import Tasks
from kubegate.wire.sockets import Socket


class Channel:
    def __init__(self, descriptor: int) -> None:
        self._sock = Socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, descriptor)
        self._incoming = self._sock.makefile("rb")

    def send(self, message: object) -> None:
        self._sock.sendall(pickle.dumps(message))

    def receive(self) -> Any:
        try:
            return pickle.load(self._incoming)
        except (EOFError, pickle.UnpicklingError):
            raise ConnectionAbortedError("the other process has gone") from None

    def close(self) -> None:
        self._incoming.close()
        self._sock.close()


class Worker:
    """A Daemon with no admin port: the main process shows its reports."""

    name = "gate worker"

    def __init__(self, settings: Settings, channel: Channel, sockets: list[socket.socket]) -> None:
        self.registry = CollectorRegistry()
        self._channel, self._sockets = channel, sockets
        self._engine = Engine(settings)
        self._departure: Departure | None = None

    def start(self, tasks: Tasks) -> None:
        self._engine.start(tasks)
        tasks.spawn("obey the main process", self._obey)

    def drain(self) -> None:
        self._departure = self._departure or Departure()
        self._engine.drain(self._departure)

    def checks(self) -> list[Check]:
        return []

    def status(self) -> Status:
        return Status()

    def _obey(self) -> None:
        self._engine.warm_up()
        while self._sockets:
            self._engine.accept_from(self._sockets.pop())
        try:
            while True:
                message = self._channel.receive()
                if isinstance(message, Departure):
                    self._depart(message)
                elif isinstance(message, frozenset):
                    self._engine.peers.follow_probers(message, time.time())
                else:
                    self._channel.send(self._engine.report())
        except OSError:
            # The main process was killed. The one that takes its place needs the port.
            self._engine.stop_accepting()
            self._depart(Departure())

    def _depart(self, departure: Departure) -> None:
        if self._departure is None:
            self._departure = departure
            signal.raise_signal(signal.SIGTERM)


def main() -> int:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    control, *listening = map(int, sys.argv[1:])
    channel = Channel(control)
    settings: Settings = channel.receive()
    log.configure(settings.log_format, settings.log_level)
    with log.queued():
        return run(Worker(settings, channel, [socket.socket(fileno=fd) for fd in listening]))


if __name__ == "__main__":
    sys.exit(main())
