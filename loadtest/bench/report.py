"""What a section is given, and the Markdown tables that it gives back."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Protocol

import psutil

from demo.waiting import DEADLINE_SECONDS, eventually

MB = 1e6

Row = list[str | float | None]


class Running(Protocol):
    """A process of a stack, or of a host in the lab."""

    @property
    def pid(self) -> int: ...


@dataclass(frozen=True)
class Settings:
    seconds: float
    rounds: int
    links: Sequence[int]
    connections: int
    konnectivity: Path | None

    @property
    def quiet_seconds(self) -> float:
        """How long to watch what is at rest. By default that spans several pings on every link."""
        return 20 * self.seconds


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str | float | None]]
    note: str = ""

    def __str__(self) -> str:
        rule = ["---", *["---:"] * (len(self.header) - 1)]
        lines = [self.header, rule, *([cell(value) for value in row] for row in self.rows)]
        body = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return "\n\n".join(filter(None, (f"### {self.title}", body, self.note))) + "\n"


def cell(value: str | float | None) -> str:
    """Fractions get no more digits than a run can be trusted for."""
    if value is None or isinstance(value, str):
        return value or ""
    places = 0 if isinstance(value, int) or value >= 100 else 1 if value >= 10 else 2
    return f"{value:,.{places}f}"


def spread(times: Sequence[float]) -> tuple[float, float]:
    """The median and the worst."""
    return median(times), max(times)


def time_until(check: Callable[[], object], timeout: float = DEADLINE_SECONDS) -> float:
    began = time.monotonic()
    eventually(check, timeout=timeout, interval=0.02)
    return time.monotonic() - began


def cpu_seconds(processes: Iterable[Running]) -> float:
    """User and system time so far, workers included."""
    return sum(sum(member.cpu_times()[:2]) for member in _members(processes))


def memory(processes: Iterable[Running]) -> int:
    """Resident bytes, workers included."""
    return sum(member.memory_info().rss for member in _members(processes))


def anonymous_memory(processes: Iterable[Running]) -> int:
    """The resident bytes that no file backs, and that no other process therefore shares."""
    return sum(each.rss - each.shared for each in (m.memory_info() for m in _members(processes)))


def descriptors(processes: Iterable[Running]) -> int:
    return sum(member.num_fds() for member in _members(processes))


def _members(processes: Iterable[Running]) -> list[psutil.Process]:
    mains = [psutil.Process(process.pid) for process in processes]
    for main in mains:
        if main.status() == psutil.STATUS_ZOMBIE:  # It would count as using nothing.
            raise RuntimeError(f"{main.name()} has exited during the measurement")
    return [member for main in mains for member in (main, *main.children(recursive=True))]
