"""Judges one round by what was observed in it."""

from collections import Counter
from dataclasses import dataclass, field

from tests.chaos import schedule
from tests.chaos.watchers import STARVED_SECONDS

# Starvation may excuse one round, and one more in every so many. More, and the run proves nothing.
ROUNDS_PER_EXCUSE = 20


@dataclass
class Observations:
    """What a round did that depends on timing. A wrong byte or a crash is judged elsewhere."""

    node_findings: list[str] = field(default_factory=list)
    failed_exchanges: Counter = field(default_factory=Counter)  # by flow
    cut_connections: Counter = field(default_factory=Counter)  # by path
    kubelet_restarts: Counter = field(default_factory=Counter)  # by worker
    starved_seconds: float = 0.0


def broken_promises(round_, seen):
    isolated = {fault.isolated_worker for fault in round_.faults}
    found = list(seen.node_findings)
    found += [
        f"repoint restarted the kubelet on {name} {count} times"
        for name, count in seen.kubelet_restarts.items()
        if count > (2 if name in isolated else 0)  # Off the proxy, and back.
    ]
    if round_.consists_of(schedule.HARMLESS):
        found += [f"{n} exchanges failed on {name}" for name, n in seen.failed_exchanges.items()]
    if round_.consists_of(schedule.HARMLESS + schedule.DEGRADING):
        found += [
            f"{n} held connections were cut on {name}" for name, n in seen.cut_connections.items()
        ]
    return found


class Judge:
    """Lets a few starved rounds off, so that a busy machine is not taken for a fault."""

    def __init__(self):
        self.rounds = self.excused = 0

    def judge(self, round_, seen):
        """The round's broken promises, as (violations, excused)."""
        self.rounds += 1
        found = broken_promises(round_, seen)
        if not found or seen.starved_seconds < STARVED_SECONDS:
            return found, []
        self.excused += 1
        if self.excused > 1 + self.rounds // ROUNDS_PER_EXCUSE:
            return [
                *found,
                f"the machine starved {self.excused} rounds: it is too busy to tell",
            ], []
        return [], found
