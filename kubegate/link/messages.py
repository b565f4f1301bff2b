"""The messages of a link's control stream: one JSON object a line, told apart by `type`.

Unknown types and fields are ignored, so that neighbouring releases work together.
"""

import json
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from kubegate import __version__
from kubegate.wire.address import HostPort

# The protocol that this release speaks, and the oldest one that it still understands.
PROTOCOL_VERSION = 1
OLDEST_PROTOCOL_VERSION = 1
# Clusters run three to seven control planes, and twice that while they are being replaced.
MAX_MEMBERS = 64
# A peer's text ends up in logs and pages.
MAX_TEXT_LENGTH = 512
# How long a gate has waited for /readyz when it first calls the answer overdue.
OVERDUE_SECONDS = 1.0
# What a proxy sends first on a plain relay. A gate that will not relay it closes the connection,
# where it would answer a bare ClientHello from its ticket door.
RELAY_PREAMBLE = b"kubegate.1 relay\n"


class ControlError(ConnectionError):
    """The control stream ended, or the peer broke its rules. The link is of no further use."""


class Role(StrEnum):
    """Which daemon is at one end of a link."""

    GATE = "gate"
    TUNNEL = "tunnel"
    AGENT = "agent"
    PROXY = "proxy"


class Overdue(StrEnum):
    """What is known of an API server whose /readyz has not been answered in time."""

    SLOW = "slow"  # It answers other requests.
    SILENT = "silent"


@dataclass(frozen=True)
class Hello:
    """The first message each way. `name` is for display: only a certificate proves a name."""

    name: str
    role: Role
    address: HostPort | None = None  # of a control plane, as its own member list gives it
    ticket: str | None = field(default=None, repr=False)
    addresses: tuple[HostPort, ...] = ()  # under which other member lists may give it
    links: int = 0  # how many nodes it serves, by which they pace their return after a restart
    release: str = __version__
    proof: str | None = field(default=None, repr=False)  # of the key that a ticket may be bound to
    plain_relay: bool = False  # whether a proxy takes a RelayOffer


@dataclass(frozen=True, slots=True)
class Member:
    """A control plane, as its gate or tunnel is listed."""

    address: HostPort
    name: str = ""  # of its Node, where known

    def to_json(self) -> dict[str, str]:
        return {"address": str(self.address), "name": self.name}


def parse_members(listed: object) -> tuple[Member, ...]:
    """Read a list written by `Member.to_json`, or raise ValueError."""
    if not isinstance(listed, list) or len(listed) > MAX_MEMBERS:
        raise ValueError(f"members must be a list of at most {MAX_MEMBERS}")
    return tuple(
        Member(HostPort.parse(_text(entry, "address")), _text(entry, "name")[:253])
        for entry in listed
    )


@dataclass(frozen=True)
class MemberList:
    """The control planes that the sender knows of, healthy or not."""

    members: tuple[Member, ...]
    indirect: bool = False
    """They are replicas behind the address that was dialled. Their own may be unreachable."""


@dataclass(frozen=True)
class Readiness:
    """The state of a gate's own API server."""

    ready: bool
    detail: str = ""
    stopping: bool = False  # the API server has announced its shutdown, but still serves
    overdue: Overdue | None = None  # `ready` may then be out of date


@dataclass(frozen=True)
class Draining:
    """The sender takes no new streams, and closes the link when its open ones end."""

    replaced: bool | None = None
    """Whether a gate has handed its port to a successor, so that open streams may stay.

    None from a tunnel, an agent and a gate of release 0.1.0, which do not say.
    """
    within: float = 0.0
    """The seconds after which an agent cuts its open streams, or 0 if the sender does not say."""


@dataclass(frozen=True)
class Refusal:
    """Sent in place of a hello, by a control plane that does not admit the link."""

    reason: str


@dataclass(frozen=True)
class Report:
    """What an agent says of its host's daemons. `kubegate.view.reports` reads and bounds it."""

    parts: object


@dataclass(frozen=True)
class Renewal:
    """A proxy's newer ticket, on which the link is to last from now on."""

    ticket: str = field(repr=False)


@dataclass(frozen=True)
class NodeExists:
    """Whether the agent's Node is in the tunnel's list. Until it is told, it assumes so."""

    exists: bool


@dataclass(frozen=True)
class RelayOffer:
    """Whether a gate relays this proxy's clients over plain TCP, beside the link."""

    open: bool


Message = (
    Hello | MemberList | Readiness | Draining | Refusal | Report | Renewal | NodeExists | RelayOffer
)


def encode(message: Message) -> bytes:
    """The message as a line, without its newline."""
    fields = {key: value for key, value in _fields(message).items() if value is not None}
    return json.dumps(fields, separators=(",", ":")).encode()


def decode(line: bytes) -> Message | None:
    """The message on a line, or None for a type that this release does not know."""
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        raise ControlError("a control message is not JSON") from None
    try:
        return _message(fields)
    except ValueError as error:
        raise ControlError(f"bad control message: {_short_line(str(error))}") from None


def _fields(message: Message) -> dict[str, Any]:
    match message:
        case Hello():
            return {
                "type": "hello",
                "version": PROTOCOL_VERSION,
                "oldest": OLDEST_PROTOCOL_VERSION,
                "release": message.release,
                "name": message.name,
                "role": message.role,
                "address": message.address and str(message.address),
                "addresses": [str(address) for address in message.addresses] or None,
                "links": message.links or None,
                "ticket": message.ticket,
                "proof": message.proof,
                "plain_relay": message.plain_relay or None,
            }
        case MemberList(members, indirect):
            listed = [member.to_json() for member in members]
            return {"type": "members", "members": listed, "indirect": indirect or None}
        case Readiness(ready, detail, stopping, overdue):
            return {
                "type": "readiness",
                "ready": ready,
                "detail": detail,
                "stopping": stopping,
                "overdue": overdue,
            }
        case Draining(replaced, within):
            milliseconds = round(within * 1000) or None
            return {"type": "draining", "replaced": replaced, "within_ms": milliseconds}
        case Renewal(ticket):
            return {"type": "renewal", "ticket": ticket}
        case NodeExists(exists):
            return {"type": "node", "exists": exists}
        case RelayOffer(is_open):
            return {"type": "relay", "open": is_open}
        case Refusal(reason):
            return {"type": "refusal", "reason": reason}
        case Report(parts):
            return {"type": "report", "parts": parts}


def _message(fields: object) -> Message | None:
    match _text(fields, "type"):
        case "":
            raise ValueError("it has no type")
        case "hello":
            return _hello(fields)
        case "members":
            members = parse_members(_field(fields, "members"))
            return MemberList(members, _field(fields, "indirect") is True)
        case "readiness":
            ready = _field(fields, "ready")
            if not isinstance(ready, bool):
                raise ValueError("ready must be true or false")
            stopping = _field(fields, "stopping") is True
            said = _field(fields, "overdue")
            overdue = next((kind for kind in Overdue if kind == said), None)
            return Readiness(ready, _printable(fields, "detail"), stopping, overdue)
        case "draining":
            replaced = _field(fields, "replaced")
            within = _count(fields, "within_ms") / 1000
            return Draining(replaced if isinstance(replaced, bool) else None, within)
        case "renewal":
            return Renewal(_text(fields, "ticket"))
        case "node":
            return NodeExists(_field(fields, "exists") is not False)
        case "relay":
            return RelayOffer(_field(fields, "open") is True)
        case "refusal":
            return Refusal(_printable(fields, "reason"))
        case "report":
            return Report(_field(fields, "parts"))
    return None


def _hello(fields: object) -> Hello:
    version = _count(fields, "version")
    oldest = _count(fields, "oldest") or version
    if version < OLDEST_PROTOCOL_VERSION or oldest > PROTOCOL_VERSION:
        raise ValueError(
            f"the peer speaks link versions {oldest} to {version} and this release "
            f"{OLDEST_PROTOCOL_VERSION} to {PROTOCOL_VERSION}; upgrade the older one"
        )
    address = _text(fields, "address")
    listed = _field(fields, "addresses")
    aliases = listed[:MAX_MEMBERS] if isinstance(listed, list) else []
    return Hello(
        name=_printable(fields, "name"),
        role=Role(_printable(fields, "role")),
        address=HostPort.parse(address) if address else None,
        ticket=_text(fields, "ticket") or None,
        proof=_text(fields, "proof") or None,
        addresses=tuple(HostPort.parse(_as_text(alias)) for alias in aliases),
        links=_count(fields, "links"),
        release=_printable(fields, "release"),
        plain_relay=_field(fields, "plain_relay") is True,
    )


def _field(fields: object, key: str) -> object:
    return fields.get(key) if isinstance(fields, dict) else None


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else ""


def _text(fields: object, key: str) -> str:
    return _as_text(_field(fields, key))


def _count(fields: object, key: str) -> int:
    value = _field(fields, key)
    return value if type(value) is int and 0 <= value < 2**31 else 0


def _printable(fields: object, key: str) -> str:
    return _short_line(_text(fields, key))


def _short_line(text: str) -> str:
    text = text[:MAX_TEXT_LENGTH]
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)
