"""What a tunnel and an agent agree on: where they meet, and how they speak of a dial."""

from enum import IntEnum, StrEnum

from kubegate.wire.liveness import Pace

ROUTE_HEADER = "kubegate-route"


def agent_pace(silence: float) -> Pace:
    """Pings that find a silent tunnel within `silence` seconds, streams or none."""
    return Pace(busy=0.2 * silence, idle=0.4 * silence, timeout=0.5 * silence)


def tunnel_pace(silence: float) -> Pace:
    """An idle agent pings sooner than this, so a tunnel only has to answer its thousands."""
    return Pace(busy=0.2 * silence, idle=silence, timeout=0.5 * silence)


class Route(StrEnum):
    """What the tunnel takes a target for. The agent holds each to rules of its own."""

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
