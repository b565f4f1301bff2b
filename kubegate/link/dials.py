"""What a tunnel and an agent agree on: their pings, and the headers and statuses of a dial."""

from enum import IntEnum, StrEnum

from kubegate.link.keepalive import KeepaliveConfig

ROUTE_HEADER = "kubegate-route"


def agent_keepalive(silence: float) -> KeepaliveConfig:
    """Pings that find a silent tunnel within `silence` seconds, streams or none."""
    return KeepaliveConfig(busy=0.2 * silence, idle=0.4 * silence, timeout=0.5 * silence)


def tunnel_keepalive(silence: float) -> KeepaliveConfig:
    """Pings that find a silent agent. An idle agent pings first, so a tunnel need only answer."""
    return KeepaliveConfig(busy=0.2 * silence, idle=silence, timeout=0.5 * silence)


class DialRoute(StrEnum):
    """The kind of target that the tunnel asks for. The agent has its own rules for each."""

    KUBELET = "kubelet"
    NODE = "node"  # Any other port of a node.
    POD = "pod"
    SERVICE = "service"


class Denial(IntEnum):
    """The status with which an agent refuses a stream. Its reason is a clause for the user."""

    FORBIDDEN = 403
    NO_ROUTE = 421
    NOT_LISTENING = 502
    UNAVAILABLE = 503
    TIMED_OUT = 504


class DeniedError(Exception):
    """An agent will not or cannot make a connection."""

    def __init__(self, denial: Denial, reason: str) -> None:
        super().__init__(reason)
        self.denial = denial
