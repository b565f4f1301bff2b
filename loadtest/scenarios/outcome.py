"""The journal of a run, and what it comes to in one stretch of time."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

# How long a user holds a watch, which is a gap in its answers even when all is well.
WATCH_SECONDS = 2


class Outcome(NamedTuple):
    at: float
    """On the monotonic clock, which Linux shares between processes."""
    user: int
    ok: bool

    def line(self) -> str:
        return f"{self.at:.4f} {self.user} {self.ok:d}\n"


def read_journal(path: Path) -> list[Outcome]:
    fields = map(str.split, path.read_text().split("\n")[:-1])  # The last may be half written.
    return [Outcome(float(at), int(user), ok == "1") for at, user, ok in fields]


@dataclass(frozen=True)
class Phase:
    """A stretch of a run, with its budget. An infinite bound is the run's own, and makes no gap."""

    name: str
    start: float
    end: float
    failures_per_user: int = 0
    gap_allowed: float | None = None


@dataclass(frozen=True)
class LoadResult:
    phase: Phase
    requests: int
    failed: int
    worst_user: int
    """The most requests that any one user lost."""
    longest_gap: float
    """The longest that any one user went without a good answer."""

    @property
    def breach(self) -> str | None:
        if self.requests == self.failed:
            return "no request succeeded"
        if self.worst_user > self.phase.failures_per_user:
            return f"a user lost more than {self.phase.failures_per_user}"
        if self.phase.gap_allowed is not None and self.longest_gap > self.phase.gap_allowed:
            return f"a gap of more than {self.phase.gap_allowed:g} s"
        return None


def judge(journal: Sequence[Outcome], phase: Phase) -> LoadResult:
    within = [outcome for outcome in journal if phase.start <= outcome.at < phase.end]
    answers: dict[int, list[float]] = defaultdict(list)
    for outcome in within:
        if outcome.ok:
            answers[outcome.user].append(outcome.at)
    # Everyone who ever took part: a user that hangs through the whole phase is its worst case.
    gaps = [
        later - earlier
        for user in {outcome.user for outcome in journal}
        for earlier, later in pairwise([phase.start, *answers[user], phase.end])
        if math.isfinite(later - earlier)
    ]
    failures = Counter(outcome.user for outcome in within if not outcome.ok)
    return LoadResult(
        phase,
        requests=len(within),
        failed=failures.total(),
        worst_user=max(failures.values(), default=0),
        longest_gap=max(gaps, default=0),
    )
