"""A daemon's status, as plain data for the admin app.

Keys of figures and of table rows are snake_case. One that ends in `_at` or `since` is a Unix time,
`_seconds` a duration and `bytes` a size. A row's `state` is a word, and its `ok` a boolean.
"""

import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from kubegate.runtime import log, threads
from kubegate.runtime.problem import with_cure
from kubegate.runtime.tasks import running_greenlets

Value: TypeAlias = str | int | float | bool | None
Row: TypeAlias = Mapping[str, Value]

TIMELINE_LENGTH = 100


@dataclass(frozen=True)
class Check:
    """One condition of readiness."""

    name: str
    ok: bool
    detail: str = ""


@dataclass(frozen=True)
class CertificateInfo:
    """A certificate in use, for the status page and the expiry metrics."""

    name: str
    """What the daemon uses it for: one of a few fixed words, such as "client" or "ca"."""
    subject: str
    not_before: float
    not_after: float


@dataclass(frozen=True)
class Change:
    """One entry of a Timeline."""

    at: float
    text: str


class Timeline:
    """The latest changes that an operator would ask about. Iterates newest first."""

    def __init__(self) -> None:
        self._changes: deque[Change] = deque(maxlen=TIMELINE_LENGTH)

    def add(self, text: str) -> None:
        self._changes.appendleft(Change(time.time(), text))

    def __iter__(self) -> Iterator[Change]:
        return iter(self._changes)


@dataclass(frozen=True, kw_only=True)
class Status:
    """What a daemon shows on its status page, beside its checks."""

    node: str | None = None
    """The name of this host's Node, if the daemon knows it."""
    warnings: Sequence[str] = ()
    """What needs attention although the daemon may be ready. A `Problem` also has its cure."""
    figures: Row = field(default_factory=dict)
    tables: Mapping[str, Sequence[Row]] = field(default_factory=dict)
    certificates: Sequence[CertificateInfo] = ()
    timeline: Sequence[Change] = ()
    workers: Mapping[str, int] = field(default_factory=dict)
    """The ids of the daemon's further processes, each by a name that its replacement inherits."""
    greenlets: int = field(default_factory=running_greenlets)
    """Running tasks and jobs, in all of the daemon's processes."""
    dropped_log_lines: int = field(default_factory=log.dropped_lines)
    """In all of the daemon's processes."""


def process_warnings() -> list[str]:
    """What holds this process up: an unread log, a hung disk, or a name lookup with no answer."""
    stalled = [
        f"{label} has taken more than {threads.STALLED_SECONDS:g} s"
        for label in threads.stalled_calls()
    ]
    return [
        *with_cure([log.drop_warning()], "Check `systemctl status systemd-journald` and its disk."),
        *with_cure(stalled, "Check that disk or the name server. `dmesg` shows a hung disk."),
    ]
