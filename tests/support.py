"""Helpers that tests of every area share."""

import gc
import os
import socket
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from demo.serving import Server, echo, in_thread
from demo.waiting import eventually
from kubegate.wire.address import HostPort

__all__ = [
    "REPOSITORY",
    "assert_echoes",
    "assert_no_defect",
    "descriptors",
    "echo_server",
    "eventually",
    "free_port",
    "frozen",
    "gone",
    "is_closed",
    "read_exactly",
    "read_to_end",
    "server",
    "stopped",
]

REPOSITORY = Path(__file__).parent.parent


def server(handler, host="127.0.0.1", port=0):
    """A context manager that runs `handler(socket)` in a thread for each connection."""
    return Server(HostPort(host, port), handler)


def echo_server(host="127.0.0.1", port=0):
    """Its `accepted` and `open_connections` tell whether anything reached it."""
    return server(echo, host, port)


@contextmanager
def frozen(*things):
    for thing in things:
        thing.freeze()
    try:
        yield
    finally:
        for thing in things:
            thing.thaw()


@contextmanager
def stopped(stand_in):
    stand_in.stop()
    try:
        yield
    finally:
        stand_in.start()


def free_port(host="127.0.0.1"):
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as sock:
        sock.bind((host, 0))
        return sock.getsockname()[1]


def read_exactly(sock, count):
    data = bytearray()
    while len(data) < count:
        chunk = sock.recv(min(count - len(data), 1 << 20))
        assert chunk, f"the input ended after {len(data)} of {count} bytes"
        data += chunk
    return bytes(data)


def read_to_end(sock):
    return b"".join(iter(lambda: sock.recv(1 << 20), b""))


def is_closed(sock):
    """Wait for the peer to end the connection, and tell whether it did so without a word."""
    with sock:
        try:
            return sock.recv(1) == b""
        except ConnectionResetError:
            return True


def assert_echoes(sock, size=64):
    """Random bytes come back intact. Beyond 16 KiB a thread writes, so use a plain socket."""
    data = os.urandom(size)
    if size <= 16 * 1024:
        sock.sendall(data)
    else:
        in_thread(_send_quietly, sock, data)
    intact = read_exactly(sock, size) == data
    assert intact, "the echo differs from what was sent"


def _send_quietly(sock, data):
    with suppress(OSError):  # The reader reports what went wrong.
        sock.sendall(data)


def assert_no_defect(*daemons):
    for daemon in daemons:
        assert "unexpected error" not in daemon.log()
        assert "Traceback" not in daemon.log()


def descriptors(pid=None):
    """How many descriptors a process and its children hold; without a pid, this process alone."""
    if pid is None:
        gc.collect()
        return psutil.Process().num_fds()
    process = psutil.Process(pid)
    return sum(member.num_fds() for member in (process, *process.children(recursive=True)))


def gone(pid):
    """Whether a process has ended. An orphan that nobody has reaped yet counts as ended."""
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
