"""The latest refusals, as plain data that any release can load from a worker's report."""

from collections.abc import Iterable
from typing import TypedDict

# For each of two kinds: those with a validly signed ticket, and the rest. Scanners cause only the
# second kind, and so cannot push out a refusal that somebody is asking about.
MAX_RECENT_REFUSALS = 100


class RefusalRow(TypedDict):
    """One source's refusals for one reason and subject. The details are the latest's."""

    at: float
    first_at: float
    count: int
    source: str
    source_port: int | None
    path: str
    reason: str
    explanation: str
    subject: str | None
    ticket_id: str | None


RecentRefusals = dict[bool, dict[tuple[str, str, str | None], RefusalRow]]
"""By whether a ticket was signed, then by source, reason and subject. The oldest is first."""


def note_refusal(recent: RecentRefusals, row: RefusalRow) -> None:
    """Add a refusal that is no older than those in `recent`."""
    rows = recent.setdefault(row["ticket_id"] is not None, {})
    key = row["source"], row["reason"], row["subject"]
    if earlier := rows.pop(key, None):
        row = row.copy()
        row["count"] += earlier["count"]
        row["first_at"] = min(row["first_at"], earlier["first_at"])
    rows[key] = row
    if len(rows) > MAX_RECENT_REFUSALS:
        del rows[next(iter(rows))]


def oldest_first(parts: Iterable[RecentRefusals]) -> list[RefusalRow]:
    rows = (row for part in parts for kind in part.values() for row in kind.values())
    return sorted(rows, key=lambda row: row["at"])


def merge_refusals(parts: Iterable[RecentRefusals]) -> RecentRefusals:
    merged: RecentRefusals = {}
    for row in oldest_first(parts):
        note_refusal(merged, row)
    return merged
