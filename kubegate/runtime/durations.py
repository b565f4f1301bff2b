"""Durations as text: the form that flags take, and the form that people read."""

import re

DAY = 86400
_UNITS = {"d": DAY, "h": 3600, "m": 60, "s": 1}
_SECONDS = {**_UNITS, "ms": 0.001}
_READABLE_UNITS = {"m": "min"}
_PART = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)(ms|s|m|h|d)")


def parse_duration(text: str) -> float:
    """Seconds, from `500ms`, `15s`, `1h30m` or `7d`. Only zero needs no unit."""
    if text != "0" and (not text or _PART.sub("", text)):
        raise ValueError(f"{text!r} is not a duration such as 500ms, 15s, 1h30m or 7d")
    return float(sum(float(count) * _SECONDS[unit] for count, unit in _PART.findall(text)))


def flag_duration(seconds: float) -> str:
    """Whole seconds, exactly and as a flag takes them: `1h30m`."""
    return "".join(f"{count}{unit}" for count, unit in _split(seconds) if count) or "0s"


def readable_duration(seconds: float) -> str:
    """A duration at a glance, in its two largest units: `3 d 4 h`, `2.5 s` or `12 ms`."""
    if seconds < 10:
        count, unit = (seconds * 1000, "ms") if seconds < 0.9995 else (seconds, "s")
        return f"{count:,.0f} {unit}" if abs(count) >= 10 else f"{count:.2g} {unit}"
    parts = _split(seconds)[:2]
    return " ".join(f"{count} {_READABLE_UNITS.get(unit, unit)}" for count, unit in parts if count)


def _split(seconds: float) -> list[tuple[int, str]]:
    """The count of each unit, from the largest that is not zero."""
    rest = int(seconds)
    parts: list[tuple[int, str]] = []
    for unit, length in _UNITS.items():
        count, rest = divmod(rest, length)
        if count or parts:
            parts.append((count, unit))
    return parts
