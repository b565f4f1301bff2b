"""A long, fat link on loopback, run as a process: a TCP relay that holds every byte for a while.

It ends TCP on both sides, so it shows what a protocol's own windows allow over that distance,
and not what the kernel's congestion control would. SIGUSR1 switches the delay off, and on again.
"""

import signal
import socket
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from queue import Queue

from demo.client import dial
from demo.serving import Server, hang_up, in_thread
from kubegate.wire.address import HostPort

READ_BYTES = 1 << 20
# Reads in flight in one direction: far more than any window that is measured through it.
IN_FLIGHT = 2048


@dataclass
class Delay:
    one_way: float
    on: bool = True

    def switch(self, *_: object) -> None:
        self.on = not self.on

    def due(self) -> float:
        return time.monotonic() + self.on * self.one_way


def carry(source: socket.socket, sink: socket.socket, delay: Delay) -> None:
    line: Queue[tuple[float, bytes]] = Queue(IN_FLIGHT)
    delivery = in_thread(_deliver, line, source, sink)
    with suppress(OSError):
        while data := source.recv(READ_BYTES):
            line.put((delay.due(), data))
    line.put((delay.due(), b""))
    delivery.join()


def _deliver(line: Queue[tuple[float, bytes]], source: socket.socket, sink: socket.socket) -> None:
    while True:
        due, data = line.get()
        if (early := due - time.monotonic()) > 0:
            time.sleep(early)
        if not data:
            hang_up(sink)
            return
        try:
            sink.sendall(data)
        except OSError:
            hang_up(source)


def main(address: HostPort, target: HostPort, round_trip: float) -> None:
    delay = Delay(round_trip / 2)
    signal.signal(signal.SIGUSR1, delay.switch)

    def relay(client: socket.socket) -> None:
        with dial(target) as server:
            server.settimeout(None)
            replies = in_thread(carry, server, client, delay)
            carry(client, server, delay)
            replies.join()

    with Server(address, relay):
        while True:
            signal.pause()


if __name__ == "__main__":
    main(HostPort.parse(sys.argv[1]), HostPort.parse(sys.argv[2]), float(sys.argv[3]))
