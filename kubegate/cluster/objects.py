"""Reading fields of API objects, which may be absent, null, or written by a hostile node."""

import ipaddress
from collections.abc import Iterable
from typing import Any

from kubegate.wire.address import IPAddress, IPNetwork, parse_ip

Object = dict[str, Any]


def field(value: object, *path: str) -> object:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def text(value: object, *path: str) -> str:
    found = field(value, *path)
    return found if isinstance(found, str) else ""


def items(value: object, *path: str) -> list[Any]:
    found = field(value, *path)
    return found if isinstance(found, list) else []


def port(value: object, *path: str) -> int | None:
    found = field(value, *path)
    return found if type(found) is int and 0 < found < 65536 else None


def addresses(values: Iterable[object]) -> tuple[IPAddress, ...]:
    """The values that are IP addresses, each once, in order."""
    found: dict[IPAddress, None] = {}
    for value in values:
        try:
            found[parse_ip(text(value))] = None
        except ValueError:
            continue
    return tuple(found)


def networks(values: Iterable[object]) -> tuple[IPNetwork, ...]:
    """The values that are CIDR ranges, each once, in order."""
    found: dict[IPNetwork, None] = {}
    for value in values:
        try:
            found[ipaddress.ip_network(text(value), strict=False)] = None
        except ValueError:
            continue
    return tuple(found)
