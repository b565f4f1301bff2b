"""The snapshots of several tunnels, indexed by what they say of each node and control plane."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from kubegate.view.model import PartName, State
from kubegate.view.reports import BALANCER, CONTROL_PLANE_PARTS, HostReport, PartReport, Sighting
from kubegate.view.snapshot import NodeRow, Snapshot


@dataclass(frozen=True, slots=True)
class NodeFacts:
    """All that is known of one host."""

    name: str
    row: NodeRow | None
    """From a tunnel that has its link, if one does. None for a control plane that is no Node."""
    report: HostReport | None
    """What its daemons say now."""
    last_parts: tuple[PartName, ...]
    """What it ran when it last reported."""
    links: tuple[bool, ...]
    """For each snapshot, whether that tunnel has its agent's link."""
    proxy_release: str | None
    """Of its proxy, if a gate has that one's link."""


@dataclass(frozen=True, slots=True)
class Consensus:
    """What most of the nodes that have looked find of one thing."""

    state: State
    detail: str
    release: str
    agreeing: int
    asked: int


class Evidence:
    """Answers questions about the cluster from at most one snapshot of each control plane."""

    def __init__(self, snapshots: Sequence[Snapshot]) -> None:
        self.snapshots = {snapshot.control_plane: snapshot for snapshot in snapshots}
        found: dict[str, tuple[str, ...]] = {}
        for snapshot in snapshots:
            for name, hosts in snapshot.control_planes.items():
                found[name] = tuple(dict.fromkeys((*found.get(name, ()), *hosts)))
        # A tunnel that has not listed the Nodes knows a control plane by its address alone.
        named = {host for name, hosts in found.items() if name not in hosts for host in hosts}
        self.control_planes = {
            name: found[name]
            for name in sorted(found)
            if name not in named or name in self.snapshots
        }
        self._by_host = {
            host: name for name, hosts in self.control_planes.items() for host in hosts
        }
        self.has_relay = any(snapshot.has_relay for snapshot in snapshots)
        self.knows_proxies = any(snapshot.proxies is not None for snapshot in snapshots)

    @cached_property
    def nodes(self) -> Mapping[str, NodeFacts]:
        names = set(self.control_planes).union(*(each.nodes for each in self.snapshots.values()))
        return {name: self._facts(name) for name in sorted(names)}

    def sightings(self, report: PartReport | None) -> dict[str, Sighting]:
        """A daemon's sightings by control plane, or BALANCER. Of several addresses, the best."""
        listed = sorted(report.sightings if report else (), key=lambda each: each.state.rank)
        named = ((self._named(sighting.peer), sighting) for sighting in listed)
        return {name: sighting for name, sighting in named if name}

    def stray_faults(self, report: PartReport | None) -> Iterator[Sighting]:
        """A daemon's failing addresses for which `sightings` shows no fault.

        Either no tunnel lists them, or another address of the same control plane works.
        """
        best = self.sightings(report)
        for sighting in report.sightings if report else ():
            if sighting.state.is_fault:
                name = self._named(sighting.peer)
                if not name or not best[name].state.is_fault:
                    yield sighting

    def consensus(self, of: str, by: PartName) -> Consensus | None:
        """How the agents or the proxies find a control plane or the balancer.

        Each node has one vote, and a tie counts as working, so that no node can call another dead.
        """
        votes = self._votes.get((of, by))
        if not votes:
            return None
        states: Counter[State] = Counter()
        for sighting, count in votes.items():
            states[sighting.state] += count
        state = max(states, key=lambda each: (states[each], each.rank))
        usual = next(sighting for sighting, _ in votes.most_common() if sighting.state is state)
        return Consensus(state, usual.detail, usual.release, states[state], states.total())

    @cached_property
    def _votes(self) -> Mapping[tuple[str, PartName], Counter[Sighting]]:
        reports = {id(facts.report): facts.report for facts in self.nodes.values()}
        votes: dict[tuple[str, PartName], Counter[Sighting]] = {}
        for key, count in Counter(id(facts.report) for facts in self.nodes.values()).items():
            for part in (PartName.AGENT, PartName.PROXY):
                for name, sighting in self.sightings((reports[key] or {}).get(part)).items():
                    if sighting.state is not State.UNKNOWN:
                        votes.setdefault((name, part), Counter())[sighting] += count
        return votes

    def _named(self, peer: str) -> str | None:
        host = peer.rpartition(":")[0].strip("[]")
        return peer if peer == BALANCER else self._by_host.get(host)

    def _rows(self, name: str) -> Iterator[tuple[Snapshot, NodeRow]]:
        return ((each, each.nodes[name]) for each in self.snapshots.values() if name in each.nodes)

    def _facts(self, name: str) -> NodeFacts:
        rows = list(self._rows(name))
        linked = [(snapshot, row) for snapshot, row in rows if row.release is not None]
        # The certificate of a deleted Node stays valid, but what it reports must not count.
        reports = (s.reports[r.report] for s, r in linked if r.report is not None and r.registered)
        own = self.snapshots.get(name)
        report = own.host if own else next(reports, None)
        stale = (s.reports[r.report] for s, r in rows if r.report is not None and r.registered)
        last = tuple(next(stale, ())) if report is None else ()
        if name not in self.control_planes:
            last = tuple(part for part in last if part not in CONTROL_PLANE_PARTS)
            if report and not report.keys().isdisjoint(CONTROL_PLANE_PARTS):
                report = {k: v for k, v in report.items() if k not in CONTROL_PLANE_PARTS}
        latest = max(rows, key=lambda each: (bool(each[1].lost), each[1].lost_at), default=None)
        chosen, snapshots = linked[0] if linked else latest, self.snapshots.values()
        return NodeFacts(
            name,
            chosen[1] if chosen else None,
            report,
            last,
            tuple(name in s.nodes and s.nodes[name].release is not None for s in snapshots),
            next((s.proxies[name] for s in snapshots if s.proxies and name in s.proxies), None),
        )
