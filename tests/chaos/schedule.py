"""Which faults strike where, and for how long. The seed alone decides."""

import random
from collections.abc import Iterator
from dataclasses import dataclass

CONTROL_PLANES = ("cp1", "cp2", "cp3")
WORKERS = ("w1", "w2")
# Their daemons suffer everything but death, so that a leak has the whole run to show.
WITNESSES = ("cp3", "w2")

HOMES = {
    "gate": CONTROL_PLANES,
    "tunnel": CONTROL_PLANES,
    "apiserver": CONTROL_PLANES,
    "agent": WORKERS,
    "proxy": WORKERS,
    "balancer": ("lb",),
}
DAEMONS = ("gate", "tunnel", "agent", "proxy")
FATAL = ("kill", "restart", "fill_state", "protect_state")
SHORTEST_SECONDS = 2.0


@dataclass(frozen=True)
class Fault:
    action: str  # a function in `faults`
    host: str
    subject: str = ""  # a program on that host, or another host

    def __str__(self) -> str:
        return " ".join(filter(None, (self.action, self.host, self.subject)))

    @property
    def hosts(self) -> set[str]:
        return {self.host, self.subject} & {*CONTROL_PLANES, *WORKERS, "lb"}

    @property
    def strands(self) -> str | None:
        """The worker that this leaves with no way to any control plane."""
        return self.host if self.subject == "proxy" else None


@dataclass(frozen=True)
class Round:
    faults: tuple[Fault, ...]
    seconds: float

    def __str__(self) -> str:
        return f"{' + '.join(map(str, self.faults))} for {self.seconds:.0f} s"

    @property
    def spared(self) -> str:
        """A control plane that stays healthy, and within every worker's reach."""
        struck = {host for fault in self.faults for host in fault.hosts}
        return next(cp for cp in reversed(CONTROL_PLANES) if cp not in struck)


def deck(chance: random.Random) -> list[Fault]:
    """Every kind of fault once, each on hosts picked by chance, shuffled."""

    def on_program(action: str, program: str) -> Fault:
        homes = [host for host in HOMES[program] if action not in FATAL or host not in WITNESSES]
        return Fault(action, chance.choice(homes), program)

    def cp() -> str:
        return chance.choice(CONTROL_PLANES)

    def worker() -> str:
        return chance.choice(WORKERS)

    faults = [
        *(on_program(a, p) for a in ("kill", "freeze", "restart", "blackhole") for p in HOMES),
        *(on_program(a, p) for a in ("starve", "fill_state", "protect_state") for p in DAEMONS),
        Fault("unplug", cp()),
        Fault("partition", worker(), cp()),
        Fault("partition", cp(), "lb"),
        Fault("partition", cp(), "etcd"),
        Fault("mute", worker(), cp()),
        Fault("mute", cp(), worker()),
        Fault("mute", cp(), "lb"),
        Fault("rotate_node_certificate", worker()),
        Fault("rotate_serving_certificate", cp()),
        Fault("rotate_identity", cp()),
        Fault("rotate_ticket_key", cp()),
    ]
    chance.shuffle(faults)
    return faults


def rounds(seed: int, longest: float) -> Iterator[Round]:
    """Endless rounds of one fault, or of two on different hosts. Most are short."""
    chance = random.Random(seed)
    while True:
        faults = deck(chance)
        while faults:
            struck = [faults.pop()]
            if faults and chance.random() < 0.7 and not struck[0].hosts & faults[-1].hosts:
                struck.append(faults.pop())
            seconds = SHORTEST_SECONDS + (longest - SHORTEST_SECONDS) * chance.random() ** 2
            yield Round(tuple(struck), seconds)
