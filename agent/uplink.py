"""One link to one tunnel."""

import time
from collections.abc import Callable
from typing import cast

from gevent.event import AsyncResult

from agent.coverage import Identity
from agent.guard import Host
from kubegate.link.connection import CONTROL_AUTHORITY, Link
from kubegate.link.control import ControlStream
from kubegate.link.dials import Denial
from kubegate.link.keepalive import KeepaliveConfig
from kubegate.link.messages import ControlError, Hello, Role
from kubegate.link.stream import Stream
from kubegate.wire.address import HostPort
from kubegate.wire.sockets import deadline
from kubegate.wire.tls import TlsSocket

HELLO_SECONDS = 10.0


class Uplink:
    """Takes the connection over, and waits for the tunnel's hello. Raises OSError."""

    def __init__(
        self,
        via: HostPort,
        tls: TlsSocket,
        pace: KeepaliveConfig,
        host: Host,
        serve: Callable[[Stream, Host], None],
    ) -> None:
        self.via = via
        self.since = time.time()
        self.draining = False
        self._host, self._serve = host, serve
        self._opened: AsyncResult[ControlStream] = AsyncResult()
        self.link = Link(
            tls.into_end(),
            opens=False,
            keepalive=pace,
            on_stream=self._answer,
            on_close=self._closed,
        )
        try:
            with deadline(HELLO_SECONDS, "the tunnel's hello"):
                self.control = cast(ControlStream, self._opened.get())
                self.hello: Hello = self.control.receive_hello(HELLO_SECONDS)
            if self.hello.role is not Role.TUNNEL:
                raise ControlError(f"a {self.hello.role} answered, not a tunnel")
        except BaseException:
            self.link.close("no hello")
            raise
        self.identity = Identity(self.hello.name, self.hello.address)
        self.addresses = frozenset(filter(None, (self.hello.address, *self.hello.addresses)))

    def __str__(self) -> str:
        address = self.hello.address or self.via
        return str(address) if address == self.via else f"{address} through {self.via}"

    def _answer(self, stream: Stream) -> None:
        if stream.authority != CONTROL_AUTHORITY:
            self._serve(stream, self._host)
        elif self._opened.ready():
            stream.refuse(Denial.FORBIDDEN.value, "the link already has its control stream")
        else:
            self._opened.set(ControlStream.accept(stream))

    def _closed(self, link: Link) -> None:
        if not self._opened.ready():
            self._opened.set_exception(ControlError(link.cause))
