"""Which faults strike where, and for how long. The seed alone decides."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain

CONTROL_PLANES = ("cp1", "cp2", "cp3")
WORKERS = ("w1", "w2")
# No fault ends the daemons of these hosts, so that a leak has the whole run to show.
NEVER_KILLED = ("cp3", "w2")

HOSTS_BY_PROGRAM = {
    "gate": CONTROL_PLANES,
    "tunnel": CONTROL_PLANES,
    "apiserver": CONTROL_PLANES,
    "agent": WORKERS,
    "proxy": WORKERS,
    "balancer": ("lb",),
    "repoint": WORKERS,
    "lockdown": CONTROL_PLANES,
}
# The programs that have packets of their own to drop.
NETWORKED = ("gate", "tunnel", "apiserver", "agent", "proxy", "balancer")
DAEMONS = ("gate", "tunnel", "agent", "proxy")
FATAL = ("kill", "restart", "fill_state", "protect_state", "reload", "kill_until_rescued")
EVERYWHERE = "everywhere"

# These last until every path has recovered from the round's other faults.
BACKGROUND = ("stall_logs", "stall_disks")
# A round of only these may fail no exchange and cut no connection.
HARMLESS = (*BACKGROUND, "reload", "add_node")
# In a round of these an exchange may fail, but every path must work and no connection be cut.
DEGRADING = ("slow_down", "lose_packets")
SHORTEST_SECONDS = 2.0


@dataclass(frozen=True)
class Fault:
    """One thing that goes wrong, on one host or everywhere."""

    action: str  # a function in `faults`
    host: str
    subject: str = ""  # a program on that host, or another host

    def __str__(self) -> str:
        return " ".join(filter(None, (self.action, self.host, self.subject)))

    @property
    def hosts(self) -> set[str]:
        return {self.host, self.subject} & {*CONTROL_PLANES, *WORKERS, "lb"}

    @property
    def isolated_worker(self) -> str | None:
        """The worker that this leaves with no way to any control plane."""
        return self.host if self.subject == "proxy" else None


@dataclass(frozen=True)
class Round:
    """Faults that strike together, and for how long."""

    faults: tuple[Fault, ...]
    seconds: float

    def __str__(self) -> str:
        return f"{' + '.join(map(str, self.faults))} for {self.seconds:.0f} s"

    def consists_of(self, actions: tuple[str, ...]) -> bool:
        return all(fault.action in actions for fault in self.faults)

    @property
    def healthy_control_plane(self) -> str:
        """A control plane that stays healthy, and within every worker's reach."""
        struck = {host for fault in self.faults for host in fault.hosts}
        return next(cp for cp in reversed(CONTROL_PLANES) if cp not in struck)


def _on_program(chance: random.Random, action: str, program: str) -> Fault:
    hosts = [
        host
        for host in HOSTS_BY_PROGRAM[program]
        if action not in FATAL or host not in NEVER_KILLED
    ]
    return Fault(action, chance.choice(hosts), program)


def _single_faults(chance: random.Random) -> list[Fault]:
    """The faults that may meet any other, each once, on hosts picked by chance, shuffled."""
    on_program = partial(_on_program, chance)
    cp, worker = partial(chance.choice, CONTROL_PLANES), partial(chance.choice, WORKERS)
    faults = [
        *(on_program(a, p) for a in ("kill", "freeze", "restart") for p in HOSTS_BY_PROGRAM),
        *(on_program("blackhole", p) for p in NETWORKED),
        *(on_program(a, p) for a in ("starve", "fill_state", "protect_state") for p in DAEMONS),
        on_program("reload", "gate"),
        Fault("unplug", cp()),
        Fault("slow_down_one", cp()),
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


def _fixed_groups(chance: random.Random) -> list[tuple[Fault, ...]]:
    """The faults whose check needs a round to itself, or a certain companion."""
    on_program = partial(_on_program, chance)
    logs, disks = Fault("stall_logs", EVERYWHERE), Fault("stall_disks", EVERYWHERE)
    add_node = Fault("add_node", EVERYWHERE)
    return [
        (Fault("slow_down", EVERYWHERE),),
        (Fault("lose_packets", chance.choice(WORKERS)),),
        (Fault("lose_packets", chance.choice(CONTROL_PLANES)),),
        *((Fault("reload", cp, "gate"),) for cp in CONTROL_PLANES if cp not in NEVER_KILLED),
        # A stall harms only a daemon that has something to write, so these give it something.
        (logs, add_node),
        (logs, on_program("kill", chance.choice(("gate", "tunnel")))),
        (disks, add_node),
        (disks, on_program("restart", "apiserver")),
        (Fault("rotate_ca", EVERYWHERE),),
        (on_program("kill_until_rescued", "proxy"),),
        (Fault("flush_table", chance.choice(CONTROL_PLANES)),),
    ]


def actions() -> list[str]:
    """Every kind of fault."""
    chance = random.Random(0)
    faults = chain(_single_faults(chance), *_fixed_groups(chance))
    return sorted({fault.action for fault in faults})


def rounds(seed: int, longest: float) -> Iterator[Round]:
    """Endless rounds of one fault or two. Each kind comes up once before any comes up again."""
    chance = random.Random(seed)
    while True:
        faults, groups = _single_faults(chance), _fixed_groups(chance)
        while faults:
            struck = [faults.pop()]
            if faults and chance.random() < 0.7 and not struck[0].hosts & faults[-1].hosts:
                struck.append(faults.pop())
            groups.append(tuple(struck))
        chance.shuffle(groups)
        for group in groups:  # Most rounds are short.
            yield Round(
                group, SHORTEST_SECONDS + (longest - SHORTEST_SECONDS) * chance.random() ** 2
            )
