"""What a client needs of a ticket's claims: when to replace it. Only a gate verifies them."""

import binascii
import json
import re
from typing import Any

from kubegate.runtime.errors import SettingError

# A ticket is replaced when a third of its life is left, or this long if that is less. That leaves
# time for retries, and for a clock that is behind the gate's.
RENEWAL_MARGIN_SECONDS = 60
_YEAR_9999 = 253_370_764_800


def claims_of(ticket: str) -> dict[str, Any]:
    """The claims of a JWT. They are empty if the text is no JWT."""
    parts = re.fullmatch(r"[\w-]+\.([\w-]+)\.[\w-]+", ticket, re.ASCII)
    if parts is None:
        return {}
    try:
        claims = json.loads(binascii.a2b_base64(parts[1].translate({45: "+", 95: "/"}) + "=="))
    except (ValueError, RecursionError):
        return {}
    return claims if isinstance(claims, dict) else {}


def checked(text: str, origin: str) -> str:
    """The ticket in a text. Mail and chat fold long lines, so all white space is dropped."""
    ticket = "".join(text.split())
    if not ticket:
        raise SettingError(f"{origin} is empty, and should hold a ticket")
    if not claims_of(ticket):
        raise SettingError(f"{origin} holds no ticket: it must be one JWT and nothing else")
    if not expiry(ticket):
        raise SettingError(f"{origin} holds a token with no expiry, which no gate takes")
    return ticket


def expiry(ticket: str) -> float:
    return _time(ticket, "exp")


def renewal_time(ticket: str) -> float:
    """When to ask the source for the next ticket."""
    lifetime = max(0, expiry(ticket) - _time(ticket, "iat"))
    return expiry(ticket) - min(RENEWAL_MARGIN_SECONDS, lifetime / 3)


def last_use_time(ticket: str) -> float:
    """Until when a running client may keep the ticket.

    That is well after `renewal_time`, so that no short command sees its ticket change under it.
    """
    return (renewal_time(ticket) + expiry(ticket)) / 2


def _time(ticket: str, claim: str) -> float:
    value = claims_of(ticket).get(claim)
    return value if isinstance(value, int | float) and 0 < value < _YEAR_9999 else 0
