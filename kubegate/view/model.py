"""The cluster view as plain data. `ClusterView.to_json` is what `status --cluster --json` prints.

Any text in here may have been written by a node. It is printable and bounded, and never markup.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, is_dataclass
from enum import StrEnum
from typing import Any


class PartName(StrEnum):
    """The daemons that a host can run."""

    GATE = "gate"
    TUNNEL = "tunnel"
    AGENT = "agent"
    PROXY = "proxy"
    REPOINT = "repoint"
    LOCKDOWN = "lockdown"


class State(StrEnum):
    """How a part, a node or a hop stands. The worst comes first."""

    DOWN = "down"
    NOT_READY = "not ready"
    ATTENTION = "needs attention"
    UNKNOWN = "unknown"  # Whatever would report it is down.
    OLD = "older release"  # It runs, but its release does not report.
    READY = "ready"
    ABSENT = "not installed"

    @property
    def rank(self) -> int:
        """The sort key that puts the worst first."""
        return _RANKS[self]

    @property
    def is_wrong(self) -> bool:
        return self.rank < State.OLD.rank

    @property
    def is_fault(self) -> bool:
        """Whether it is known to be wrong."""
        return self.rank < State.UNKNOWN.rank


_RANKS = {state: rank for rank, state in enumerate(State)}


def worst(states: Iterable[State]) -> State:
    return min(states, key=_RANKS.__getitem__, default=State.ABSENT)


@dataclass(frozen=True, slots=True)
class Diagnosis:
    """What is wrong, and what to do about it."""

    text: str
    cure: str = ""


@dataclass(frozen=True, slots=True)
class Part:
    """One daemon on one host, or the load balancer."""

    state: State
    version: str = ""
    problems: tuple[Diagnosis, ...] = ()
    note: str = ""
    """Worth knowing and not wrong, such as who has seen a part that does not report itself."""
    has_status: bool = False
    """Whether `ClusterReader.daemon_status` can be expected to fetch its own status."""


@dataclass(frozen=True, slots=True)
class Reach:
    """One node against one control plane. ABSENT means that one end is not installed."""

    tunnel: State
    """The agent's link, by which this control plane's API server reaches the node."""
    proxy: State
    """The proxy's way to this control plane's API server."""
    detail: str = ""


@dataclass(frozen=True, slots=True)
class NodeView:
    """A Node, or a control plane that is none."""

    name: str
    addresses: tuple[str, ...]
    control_plane: bool
    state: State
    """The worst of its parts."""
    parts: Mapping[PartName, Part]
    """Without those that are not installed."""
    reach: Mapping[str, Reach]
    """By the name of each control plane."""

    @property
    def versions(self) -> list[str]:
        return sorted({part.version for part in self.parts.values()} - {""})

    @property
    def version(self) -> str:
        """Its parts' versions as one text."""
        return ", ".join(self.versions)


@dataclass(frozen=True, slots=True)
class ControlPlane:
    """A column of `NodeView.reach`. Its parts are in the NodeView of the same name."""

    name: str
    address: str
    state: State
    answered: bool
    """Whether its own tunnel gave a part of this view."""


@dataclass(frozen=True, slots=True)
class Finding:
    """One problem, with all the nodes that have it."""

    state: State
    part: str
    """A PartName, or "balancer"."""
    nodes: tuple[str, ...]
    text: str
    cure: str


@dataclass(frozen=True, slots=True)
class Drift:
    """A setting that differs between hosts which should agree on it."""

    setting: str
    values: Mapping[str, tuple[str, ...]]
    """The nodes that have each value. The most common value comes first."""
    text: str
    cure: str


@dataclass(frozen=True, slots=True)
class Hop:
    """One step of a path, over all the hosts that it runs on."""

    name: str
    state: State
    detail: str = ""
    cure: str = ""
    nodes: tuple[str, ...] = ()
    """Where it is wrong."""


@dataclass(frozen=True, slots=True)
class NetworkPath:
    """One of the three paths, with its hops in the order in which a connection takes them.

    clients    balancer, gate, API server
    to-nodes   tunnel, link, agent
    kubelets   repoint, proxy, gate, API server
    """

    name: str
    title: str
    state: State
    hops: tuple[Hop, ...]


@dataclass(frozen=True, slots=True)
class ClusterView:
    """The whole cluster at one moment. Nodes and findings are sorted worst first."""

    taken_at: float
    state: State
    findings: tuple[Finding, ...]
    drift: tuple[Drift, ...]
    unseen: tuple[Diagnosis, ...]
    """What this view cannot show, and why. With no answer at all, it is all that the view has."""
    paths: tuple[NetworkPath, ...]
    balancer: Part
    control_planes: tuple[ControlPlane, ...]
    nodes: tuple[NodeView, ...]

    @property
    def ok(self) -> bool:
        return not self.state.is_wrong

    def to_json(self) -> dict[str, Any]:
        """The fields under their own names, with `ok`."""
        return {"ok": self.ok, **_plain(self, {})}


def _plain(value: Any, done: dict[int, Any]) -> Any:
    """Like `dataclasses.asdict`, but an object that thousands of nodes share is converted once."""
    if isinstance(value, str | float | bool):
        return value
    if id(value) not in done:
        if is_dataclass(value):
            names = value.__dataclass_fields__
            done[id(value)] = {name: _plain(getattr(value, name), done) for name in names}
        elif isinstance(value, Mapping):
            done[id(value)] = {str(key): _plain(each, done) for key, each in value.items()}
        else:
            done[id(value)] = [_plain(each, done) for each in value]
    return done[id(value)]
