"""Dialling through the tunnel's socket, as the API server does."""

import socket
from contextlib import closing
from http import HTTPStatus
from pathlib import Path

from kubegate.cluster.http import HttpConnection, HttpError
from kubegate.wire.address import HostPort
from kubegate.wire.sockets import Socket, deadline


def open_unix(path: Path) -> Socket:
    sock = Socket(socket.AF_UNIX)
    try:
        sock.connect(str(path))
    except OSError:
        sock.close()
        raise
    return sock


def dial_through(path: Path, target: HostPort, timeout: float) -> None:
    """Have the tunnel at `path` connect to `target`. Raises OSError with the tunnel's reason."""
    with closing(HttpConnection(open_unix(path), "127.0.0.1")) as egress, deadline(timeout):
        answer = egress.start("CONNECT", str(target))
    if answer.status != HTTPStatus.OK:
        raise HttpError(answer.reason)
