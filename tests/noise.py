"""What a port on a network meets, and what a daemon must look like afterwards."""

import random
import socket
from contextlib import contextmanager, suppress

from tests.support import assert_no_defect, descriptors, eventually, read_to_end

CONNECTIONS = 2000
MOST_LOG_LINES = 100


def make_noise(connect, openings):
    """Each connection sends one of the openings and garbage. Every other one then just leaves."""
    chance = random.Random(1)
    for number in range(CONNECTIONS):
        with connect() as sock, suppress(ConnectionError):
            sock.sendall(chance.choice(openings) + chance.randbytes(chance.choice([0, 1, 200])))
            if number % 2:
                with suppress(OSError):  # The daemon was quicker.
                    sock.shutdown(socket.SHUT_WR)
                read_to_end(sock)


@contextmanager
def unscathed(daemon, most_log_lines=MOST_LOG_LINES):
    """Afterwards it has leaked no descriptor, and logged a summary at most."""
    held, lines = descriptors(daemon.pid), daemon.log().count("\n")
    yield
    eventually(lambda: descriptors(daemon.pid) <= held, "the descriptors to be given back")
    assert daemon.log().count("\n") - lines < most_log_lines
    assert_no_defect(daemon)
