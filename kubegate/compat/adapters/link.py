"""Adapters for the link, the tunnel and the agent."""

from collections.abc import Callable

from agent.connector import Registration
from agent.guard import HostFacts
from agent.tunnel_links import HELLO_SECONDS, LinkState, TunnelLink
from kubegate.link.handshake import await_hello
from kubegate.link.keepalive import KeepaliveConfig
from kubegate.link.messages import Role
from kubegate.link.stream import Stream
from kubegate.wire.address import HostPort
from kubegate.wire.tls import TlsSocket


class Uplink(TunnelLink):
    """A TunnelLink that makes its own handshake. It serves streams, and its owner says hello."""

    def __init__(
        self,
        via: HostPort,
        tls: TlsSocket,
        pace: KeepaliveConfig,
        host: HostFacts,
        serve: Callable[[Stream, HostFacts], None],
    ) -> None:
        end = tls.into_end()
        peer = await_hello(end, expect=Role.TUNNEL, keepalive=pace, timeout=HELLO_SECONDS)
        peer._streams.handler = lambda stream: serve(stream, host)
        peer.link.lift_preauth_limit()
        super().__init__(via, peer, Registration("", frozenset()))


def _set_draining(link: TunnelLink, draining: bool) -> None:
    link.state = LinkState.DRAINING if draining else LinkState.LINKED


draining = property(lambda link: link.state is not LinkState.LINKED, _set_draining)
