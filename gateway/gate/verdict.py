"""The words in which the gate decides, and its choice of a path."""

from dataclasses import dataclass
from enum import StrEnum

from gateway.tickets.kubeconfig import DOOR_NAME
from gateway.tickets.ticket import Ticket
from kubegate.link.connection import ALPN
from kubegate.wire.client_hello import ClientHello


class Mode(StrEnum):
    ENFORCE = "enforce"
    AUDIT = "audit"


class Route(StrEnum):
    NONE = "none"  # The connection ended before it had said enough.
    RELAY = "relay"
    DOOR = "door"
    LINK = "link"


class Verdict(StrEnum):
    ADMITTED = "admitted"
    AUDITED = "audited"  # Let in, though `enforce` would have refused it.
    REFUSED = "refused"


class Ground(StrEnum):
    """Why a connection is admitted."""

    INSIDE = "inside"
    ADMISSION = "admission"  # Inside for a while, by `kubegate admit`.
    NODE = "node"
    TICKET = "ticket"


class Fault(StrEnum):
    """Why a connection is refused, when it is not for its ticket."""

    ABANDONED = "abandoned"
    BAD_PROXY_HEADER = "bad_proxy_header"
    BAD_REQUEST = "bad_request"
    NO_CERTIFICATE = "no_serving_certificate"
    NOT_TLS = "not_tls"
    SOURCE = "source_not_allowed"
    THROTTLED = "throttled"
    TIMEOUT = "timeout"
    TLS_FAILED = "tls_failed"
    UNEXPECTED_PROXY_HEADER = "unexpected_proxy_header"
    UNKNOWN_NODE = "unknown_node"


@dataclass(frozen=True, slots=True)
class Decision:
    verdict: Verdict
    reason: str
    """A Ground, a Fault, or the ticket's Reason: a fixed set, fit for a metric's label."""
    explanation: str = ""
    """For a refused client, and for the log. It holds no secret."""
    ticket: Ticket | None = None
    """Only one that a trusted key signed."""

    @property
    def lets_in(self) -> bool:
        return self.verdict is not Verdict.REFUSED


def choose_route(hello: ClientHello, *, inside: bool, mode: Mode) -> Route:
    if ALPN.encode() in hello.protocols:
        return Route.LINK
    if hello.server_name == DOOR_NAME.encode():
        return Route.DOOR
    return Route.RELAY if inside or mode is Mode.AUDIT else Route.DOOR
