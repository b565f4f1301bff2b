"""Makes a report for the page from the /status that a node sent, which nothing vouches for.

Only plain values of the expected types come through, each within a bound.
"""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from kubegate.runtime.status import TIMELINE_LENGTH, Row, Value

MAX_TEXT = 1000
MAX_KEYS = 24  # Figures, tables, or the columns of one table.
MAX_ROWS = 10_000  # Twice the largest cluster.
MAX_ITEMS = 50  # Checks, problems or certificates.
MAX_NUMBER = 1e18

_KEY = re.compile("[a-z][a-z0-9_]{0,39}")


def checked_report(document: object, node: str, part: str) -> dict[str, Any]:
    """The report, under the names that were asked for and not those that it gives itself.

    Raises ValueError if the document is no status at all.
    """
    if not isinstance(document, dict) or not isinstance(document.get("ready"), bool):
        raise ValueError("what it sent is not a daemon's status")
    return {
        "daemon": part,
        "node": node,
        "ready": document["ready"],
        **_record(document, host=str, version=str, started_at=float, reported_at=float),
        "checks": _records(document.get("checks"), MAX_ITEMS, name=str, ok=bool, detail=str),
        "problems": _records(document.get("problems"), MAX_ITEMS, text=str, cure=str, severity=str),
        "certificates": _records(
            document.get("certificates"),
            MAX_ITEMS,
            name=str,
            subject=str,
            not_before=float,
            not_after=float,
        ),
        "timeline": _records(document.get("timeline"), TIMELINE_LENGTH, at=float, text=str),
        "figures": {key: _value(value) for key, value in _fields(document.get("figures"))},
        "tables": {name: _rows(rows) for name, rows in _fields(document.get("tables"))},
    }


def _value(value: object) -> Value:
    if isinstance(value, str):
        return value[:MAX_TEXT]
    return value if isinstance(value, int | float) and abs(value) < MAX_NUMBER else None


def _fields(mapping: object) -> Iterator[tuple[str, object]]:
    items = islice(mapping.items(), MAX_KEYS) if isinstance(mapping, dict) else ()
    return ((key, value) for key, value in items if _KEY.fullmatch(key))


def _objects(listed: object, most: int) -> list[dict[str, object]]:
    return [e for e in listed[:most] if isinstance(e, dict)] if isinstance(listed, list) else []


def _rows(listed: object) -> list[Row]:
    rows = _objects(listed, MAX_ROWS)
    columns = {key for key, _ in _fields({key: None for row in rows for key in row})}
    return [{key: _value(value) for key, value in row.items() if key in columns} for row in rows]


def _records(listed: object, most: int, **kinds: type) -> list[Row]:
    return [_record(each, **kinds) for each in _objects(listed, most)]


def _record(fields: dict[str, object], **kinds: type) -> Row:
    """These fields, with an empty value for each that is missing or of another type."""
    record: dict[str, Value] = {}
    for key, kind in kinds.items():
        value = _value(fields.get(key))
        fits = isinstance(value, int | float if kind is float else kind)
        record[key] = value if fits else kind()
    return record
