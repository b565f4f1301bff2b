"""The hello handshake, with which all four daemons turn a TLS connection into a link.

The side that opens streams (a tunnel, a proxy) calls `send_hello`. The other side (an agent, a
gate) calls `await_hello`, decides from the peer's hello, and then admits or refuses the peer:

    send_hello  ── CONNECT control:1 ──►  await_hello
                ── hello ──────────────►
                ◄── hello, or refusal ──  Peer.admit, or Peer.refuse

A tunnel decides from the certificate alone, so it calls `send_refusal` in place of `send_hello`.
Each function takes the transport over, and closes it if the handshake fails or is interrupted.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gevent.event import Event

from kubegate.link.connection import CONTROL_AUTHORITY, Link, LinkClosedError
from kubegate.link.control import ControlStream
from kubegate.link.keepalive import KeepaliveConfig
from kubegate.link.messages import ControlError, Hello, Message, Refusal, Role
from kubegate.link.stream import Stream
from kubegate.runtime.errors import describe
from kubegate.wire.ends import End
from kubegate.wire.sockets import deadline

_NOT_ADMITTED = "the link was not admitted"


class PeerLeftError(ControlError):
    """The peer answered our ping, and then closed the link without a hello or a refusal."""


@dataclass(eq=False, slots=True)
class Peer:
    """The other end of a link, once its hello has arrived."""

    link: Link
    control: ControlStream
    hello: Hello

    def receive_until_closed(self, on_message: Callable[[Message], object]) -> OSError:
        """Pass on each control message, and return the error that ended them.

        `on_message` may raise an OSError to end the link. However this call ends, the link is
        closed afterwards, and `link.cause` says why.
        """
        try:
            while True:
                on_message(self.control.receive())
        except OSError as error:
            self.link.close(describe(error))
            return error
        finally:
            self.link.close("internal error")


class WaitingPeer(Peer):
    """A peer that has sent its hello and awaits ours. Admit it, refuse it, or close its link."""

    __slots__ = ("_streams",)

    def __init__(
        self, link: Link, control: ControlStream, hello: Hello, streams: "_IncomingStreams"
    ) -> None:
        super().__init__(link, control, hello)
        self._streams = streams

    def admit(self, hello: Hello, on_stream: Callable[[Stream], object]) -> None:
        """Answer with our hello. From now on `on_stream` gets each stream that the peer opens."""
        self._streams.handler = on_stream
        self.link.lift_preauth_limit()
        self.control.send(hello)

    def refuse(self, reason: str) -> None:
        """Tell the peer why it is not admitted, and close the link."""
        self.control.send(Refusal(reason))
        self.link.close(_NOT_ADMITTED)


def send_hello(
    transport: End, hello: Hello, *, expect: Role, keepalive: KeepaliveConfig | None, timeout: float
) -> Peer:
    """Start a link as the side that opens streams, and wait for the peer's hello.

    Raises RefusedError with the peer's reason, PeerLeftError, or another OSError.
    """
    link = Link(transport, opens=True, keepalive=keepalive)
    with _handshake(link, expect, timeout):
        try:
            control = ControlStream.open(link, timeout)
            return Peer(link, control, _checked(control.greet(hello, timeout), expect))
        except (ControlError, LinkClosedError) as error:
            if str(error) == link.cause and link.round_trip is not None:
                raise PeerLeftError(link.cause) from None
            raise


def send_refusal(transport: End, reason: str, *, timeout: float) -> None:
    """Start a link only to tell the peer why it is not admitted. Raises OSError."""
    link = Link(transport, opens=True)
    try:
        ControlStream.open(link, timeout).send(Refusal(reason))
    finally:
        link.close(_NOT_ADMITTED)


def await_hello(
    transport: End,
    *,
    expect: Role,
    keepalive: KeepaliveConfig | None,
    timeout: float,
    on_link: Callable[[Link], object] = lambda _: None,
) -> WaitingPeer:
    """Start a link as the side that accepts streams, and wait for the peer's hello.

    Until the peer is admitted its streams are refused, and what it may send is limited. `on_link`
    gets the link at once, so that the caller can close it meanwhile. Raises RefusedError with the
    peer's reason, or another OSError.
    """
    streams = _IncomingStreams()
    link = Link(
        transport,
        opens=False,
        keepalive=keepalive,
        on_stream=streams.dispatch,
        on_close=lambda _: streams.control_or_close.set(),
        preauth=True,
    )
    with _handshake(link, expect, timeout):
        on_link(link)
        streams.control_or_close.wait()
        if streams.control is None:
            raise LinkClosedError(link.cause)
        hello = _checked(streams.control.receive_hello(timeout), expect)
        return WaitingPeer(link, streams.control, hello, streams)


@contextmanager
def _handshake(link: Link, peer: Role, timeout: float) -> Iterator[None]:
    """Put the block under one deadline, and close the link unless the block succeeds."""
    try:
        with deadline(timeout, f"the {peer}'s hello"):
            yield
    except BaseException:
        link.close(_NOT_ADMITTED)
        raise


def _checked(hello: Hello, expect: Role) -> Hello:
    if hello.role is not expect:
        raise ControlError(f"the peer's role is {hello.role}, not {expect}")
    return hello


class _IncomingStreams:
    """Accepts a link's control stream, and gives the others to the handler once it is set."""

    __slots__ = ("control", "control_or_close", "handler")

    def __init__(self) -> None:
        self.control: ControlStream | None = None
        self.control_or_close = Event()
        self.handler: Callable[[Stream], object] | None = None

    def dispatch(self, stream: Stream) -> None:
        if stream.authority == CONTROL_AUTHORITY and self.control is None:
            self.control = ControlStream.accept(stream)
            self.control_or_close.set()
        elif self.handler is None:
            stream.refuse(403, "the link has not been admitted")
        else:
            self.handler(stream)
