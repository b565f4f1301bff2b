"""Typed reads of the JSON in tickets and in the policy. Each failure is a ValueError."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

Fields = Mapping[str, Any]

# Subjects, ids and cluster names go into logs and pages. 253 fits any DNS name or mail address.
MAX_NAME_LENGTH = 253

_LAST_MOMENT = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


def check_name(value: object, what: str) -> str:
    if isinstance(value, str) and 0 < len(value) <= MAX_NAME_LENGTH and value.isprintable():
        return value
    raise ValueError(f"{what} must be 1 to {MAX_NAME_LENGTH} printable characters")


def name(fields: Fields, key: str) -> str:
    return check_name(fields.get(key), f"'{key}'")


def seconds(fields: Fields, key: str) -> float:
    """A Unix time or a duration. The range check also keeps out NaN and the infinities."""
    value = fields.get(key)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError(f"'{key}' must be a number of seconds")
    if not 0 <= value <= _LAST_MOMENT:
        raise ValueError(f"'{key}' is out of range")
    return value


def strings(fields: Fields, key: str) -> list[str]:
    values = fields.get(key, [])
    if isinstance(values, list) and all(isinstance(value, str) for value in values):
        return values
    raise ValueError(f"'{key}' must be a list of strings")


def show_time(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
