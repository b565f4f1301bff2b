"""Formatting that the messages of several parts share."""

from collections.abc import Collection


def short_list(names: Collection[object], most: int = 5) -> str:
    """The first `most` names, joined by commas, and how many more there are."""
    shown = ", ".join(map(str, list(names)[:most]))
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown
