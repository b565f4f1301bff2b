"""Searches, sorts and pages a status table on the server, so that 5,000 rows make a small page."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from admin import formatting
from kubegate.runtime.status import Row, Value

PAGE_ROWS = 25
SEARCHABLE_FROM = 4  # Rows.


@dataclass(frozen=True)
class Column:
    key: str
    numeric: bool


@dataclass(frozen=True)
class Table:
    """One page of a status table, ready for the template."""

    name: str
    columns: Sequence[Column]
    rows: Sequence[Row]
    total: int
    failing: int
    matching: int
    find: str
    sort: str
    """A column's key, after a minus sign for falling order. Without one, trouble comes first."""
    page: int
    pages: int
    page_rows: int = PAGE_ROWS

    @property
    def first_row(self) -> int:
        return (self.page - 1) * self.page_rows + 1

    @property
    def searchable(self) -> bool:
        return bool(self.find) or self.total >= SEARCHABLE_FROM


def arrange(
    name: str, rows: Sequence[Row], query: Mapping[str, str], page_rows: int = PAGE_ROWS
) -> Table:
    """The part of `rows` that the query's NAME.find, NAME.sort and NAME.page ask for."""
    find, sort = query.get(f"{name}.find", "").strip(), query.get(f"{name}.sort", "")
    matching = _exact_first(_sorted(_matching(rows, find), sort), find)
    pages = max(1, math.ceil(len(matching) / page_rows))
    asked = query.get(f"{name}.page", "")
    page = min(max(int(asked), 1), pages) if re.fullmatch("[0-9]{1,9}", asked) else 1
    shown = matching[(page - 1) * page_rows : page * page_rows]
    failing = sum(row.get("ok") is False for row in rows)
    counts = len(rows), failing, len(matching)
    return Table(name, _columns(shown), shown, *counts, find, sort, page, pages, page_rows)


def _columns(rows: Sequence[Row]) -> list[Column]:
    keys = dict.fromkeys(key for row in rows for key in row)
    if "state" in keys:
        keys.pop("ok", None)  # The state's mark shows it.
    # The first column names the row, even with a number.
    return [Column(key, index > 0 and _is_amount(key, rows)) for index, key in enumerate(keys)]


def _is_amount(key: str, rows: Sequence[Row]) -> bool:
    return not formatting.is_moment(key) and any(formatting.is_number(row.get(key)) for row in rows)


def _matching(rows: Sequence[Row], find: str) -> Sequence[Row]:
    terms = find.casefold().split()
    if not terms:
        return rows

    def matches(row: Row) -> bool:
        text = _text(row)
        return all(term in text for term in terms)

    return list(filter(matches, rows))


def _exact_first(rows: list[Row], find: str) -> list[Row]:
    """The row of that name first, then those that have it as a whole word or address."""
    if not find:
        return rows
    wanted = find.casefold()
    whole = re.compile(rf"(?<![\w.-]){re.escape(wanted)}(?![\w.-])")

    def distance(row: Row) -> tuple[bool, bool]:
        name = str(next(iter(row.values()), "")).casefold()
        return name != wanted, not whole.search(_text(row))

    return sorted(rows, key=distance)


def _text(row: Row) -> str:
    """What a search looks through: the words, and the numbers that name something."""
    named = (v for key, v in row.items() if isinstance(v, str) or key.endswith(("port", "pid")))
    return " ".join(str(value) for value in named if value is not None).casefold()


def _sorted(rows: Sequence[Row], sort: str) -> list[Row]:
    if not sort:
        return sorted(rows, key=lambda row: row.get("ok") is not False)
    key = sort.removeprefix("-")
    filled = [row for row in rows if row.get(key) is not None]
    filled.sort(key=lambda row: _rank(row[key]), reverse=sort != key)
    return filled + [row for row in rows if row.get(key) is None]


def _rank(value: Value) -> tuple[float, str]:
    if isinstance(value, int | float):
        return value, ""
    # Padded digits put worker9 before worker10, and 10.0.0.9 before 10.0.0.10.
    return math.inf, re.sub("[0-9]+", lambda digits: digits[0].zfill(12), str(value).casefold())
