"""A long, fat link on loopback, run as a process: a TCP relay that holds every byte for a while.

It ends TCP on both sides, so it shows what a protocol's own windows allow over that distance,
and not what the kernel's congestion control would.
"""

import signal
import socket
import sys
import time
from contextlib import suppress
from queue import Queue

from demo.client import dial
from demo.serving import Server, hang_up, in_thread
from kubegate.wire.address import HostPort

READ_BYTES = 1 << 20
# Reads in flight in one direction: far more than any window that is measured through it.
IN_FLIGHT = 2048


def carry(source: socket.socket, sink: socket.socket, delay: float) -> None:
    line: Queue[tuple[float, bytes]] = Queue(IN_FLIGHT)
    delivery = in_thread(_deliver, line, source, sink)
    with suppress(OSError):
        while data := source.recv(READ_BYTES):
            line.put((time.monotonic() + delay, data))
    line.put((time.monotonic() + delay, b""))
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
    def relay(client: socket.socket) -> None:
        with dial(target) as server:
            server.settimeout(None)
            replies = in_thread(carry, server, client, round_trip / 2)
            carry(client, server, round_trip / 2)
            replies.join()

    with Server(address, relay):
        signal.pause()


if __name__ == "__main__":
    main(HostPort.parse(sys.argv[1]), HostPort.parse(sys.argv[2]), float(sys.argv[3]))
