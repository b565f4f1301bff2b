"""Formats the values of a status for people. The ending of a key says what kind its value is."""

import math
from datetime import UTC, datetime

from kubegate.runtime.durations import DAY, readable_duration
from kubegate.runtime.status import Value

NOTHING = "\N{EN DASH}"
_SPELLINGS = {"api": "API", "id": "ID", "ip": "IP", "cidr": "CIDR", "pid": "PID", "ca": "CA"}


def heading(key: str) -> str:
    """A key as a column heading: `round_trip_seconds` is "Round trip"."""
    parts = key.removesuffix("_seconds").removesuffix("_at").split("_")
    text = " ".join(_SPELLINGS.get(part, part) for part in parts)
    return text[:1].upper() + text[1:]


def is_moment(key: str) -> bool:
    """Whether the key's value is a Unix time."""
    return key.endswith(("_at", "since"))


def is_number(value: Value) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def show(key: str, value: Value, now: float) -> str:
    """A value as text, in the form that its key calls for."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if value is None or value == "":
        return NOTHING
    if not isinstance(value, int | float) or not math.isfinite(value):
        return escaped(str(value))
    if is_moment(key):
        return relative(value, now)
    if key.endswith("_seconds"):
        return readable_duration(value)
    if "bytes" in key.split("_"):
        return size(value)
    return str(value) if key.endswith(("port", "pid")) else number(value)


def escaped(text: str) -> str:
    """Escape what could drive a terminal, or reorder the text around it."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 10 or value == int(value) else f"{value:.2g}"


def relative(moment: float, now: float) -> str:
    """A Unix time as "3 min ago" or "in 3 min"."""
    seconds = round(abs(now - moment))
    if not seconds:
        return "now"
    return (
        f"{readable_duration(seconds)} ago" if moment < now else f"in {readable_duration(seconds)}"
    )


def time_left(seconds: float) -> str:
    if seconds <= 0:
        return "expired"
    return (
        f"{int(seconds / DAY):,} days left"
        if seconds >= 2 * DAY
        else f"{readable_duration(seconds)} left"
    )


def absolute(moment: float) -> str:
    try:
        return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M:%S} UTC"
    except (OverflowError, OSError, ValueError):  # A ticket may name any year it likes.
        return NOTHING


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{number(count)} {unit}"
        count /= 1000
    return f"{number(count)} TB"
