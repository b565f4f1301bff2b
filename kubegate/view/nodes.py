"""Decides the state of each part of each node.

A part's own report comes first. Without one, the links that gates and tunnels hold show an agent or
a proxy, and what most nodes find shows a gate or a tunnel. A control plane that is broken is
reported once, as itself, and not again on each node that misses it.
"""

import time
from collections.abc import Iterator, Mapping
from dataclasses import replace

from kubegate.runtime.problem import restart_cure
from kubegate.view.evidence import Consensus, Evidence, NodeFacts
from kubegate.view.model import Diagnosis, NodeView, Part, PartName, Reach, State, worst
from kubegate.view.reports import (
    API_SERVER,
    BALANCER,
    RELEASES_WITHOUT_REPORTS,
    PartReport,
    Sighting,
)

Parts = dict[PartName, Part]

DOCTOR = "`kubegate doctor` there names the cause"
_OLD = "its release does not report, so `kubegate status` there has the rest"
_STRAY = f"if that address is out of use, take it out of `server` there; otherwise {DOCTOR}"
_WITNESSES = {PartName.GATE: PartName.PROXY, PartName.TUNNEL: PartName.AGENT}
_ABSENT = Part(State.ABSENT)


class Nodes:
    """The NodeView of every host, and each control plane's API server."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        planes = {name: evidence.nodes[name] for name in evidence.control_planes}
        self._has_gates = any(self._shows_gate(facts) for facts in planes.values())
        self._planes = {name: self._parts(facts) for name, facts in planes.items()}
        self.api_servers = {name: self._api_server(facts) for name, facts in planes.items()}
        self._alike: dict[object, tuple[State, Parts, Mapping[str, Reach]]] = {}
        self.views = {name: self._view(facts) for name, facts in evidence.nodes.items()}

    def _view(self, facts: NodeFacts) -> NodeView:
        row, is_plane = facts.row, facts.name in self._planes
        # Thousands of nodes have the same facts, so they share one result.
        key = (
            facts.name
            if is_plane
            else (
                id(facts.report),
                facts.last_parts,
                facts.links,
                facts.proxy_release,
                row and (row.registered, row.release, row.lost, row.lost and int(row.lost_at)),
            )
        )
        if key not in self._alike:
            parts = self._planes[facts.name] if is_plane else self._parts(facts)
            reach = {name: self._reach(facts, parts, name) for name in self._planes}
            parts = self._with_own_trouble(facts, parts, reach)
            beside = [self.api_servers[facts.name].state] if is_plane else []
            state = worst([*(part.state for part in parts.values()), *beside])
            self._alike[key] = state, parts, reach
        addresses = row.addresses if row else self._evidence.control_planes[facts.name]
        return NodeView(facts.name, addresses, is_plane, *self._alike[key])

    # Parts

    def _parts(self, facts: NodeFacts) -> Parts:
        parts = {name: self._part(facts, name) for name in PartName}
        return {name: part for name, part in parts.items() if part.state is not State.ABSENT}

    def _part(self, facts: NodeFacts, name: PartName) -> Part:
        reported, seen = (facts.report or {}).get(name), self._seen(facts, name)
        if reported is not None:
            # An older release leaves no socket, or that of the release which it replaced.
            is_old = seen is not None and seen.state is State.OLD and not reported.version
            return seen if seen and is_old else _as_reported(reported)
        if seen is not None:
            return seen
        if name in facts.last_parts:
            return Part(State.UNKNOWN, note="the agent that would report it has no link")
        return _ABSENT

    def _seen(self, facts: NodeFacts, name: PartName) -> Part | None:
        """What others know of a part, whether or not it reports."""
        if name is PartName.AGENT:
            return self._agent(facts)
        if name is PartName.PROXY:
            return self._proxy(facts)
        if name in _WITNESSES and facts.name in self._evidence.control_planes:
            return self._by_consensus(facts, name)
        return None

    def _agent(self, facts: NodeFacts) -> Part | None:
        row = facts.row
        if row is None:
            return None
        if row.release is not None and not row.registered:
            cure = "stop the agent there, or join the host again"
            problem = Diagnosis("it has a link, but its Node is deleted", cure)
            return Part(State.NOT_READY, row.release, (problem,))
        if row.release is not None:
            return _running(row.release, "it has a link")
        if row.lost:
            since = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(row.lost_at))
            problem = Diagnosis("it has no link to any tunnel that answered", _restart("agent"))
            return Part(State.DOWN, problems=(problem,), note=f"since {since}: {row.lost}")
        if self._evidence.has_relay:
            return None
        text = "none has linked since the tunnels started, so logs and exec fail on this node"
        cure = f"if it is not installed there, `kubegate setup`; otherwise {DOCTOR}"
        return Part(State.UNKNOWN, problems=(Diagnosis(text, cure),))

    def _proxy(self, facts: NodeFacts) -> Part | None:
        if facts.proxy_release is not None:
            return _running(facts.proxy_release, "it has a link to a gate")
        if PartName.PROXY in facts.last_parts and self._evidence.knows_proxies:
            problem = Diagnosis("it has no link to any gate that answered", _restart("proxy"))
            return Part(State.DOWN, problems=(problem,))
        return None

    def _by_consensus(self, facts: NodeFacts, name: PartName) -> Part | None:
        witness = _WITNESSES[name]
        found = self._evidence.consensus(facts.name, witness)
        if found is None:
            return None
        if found.release:
            return _running(found.release, f"{_share(found, witness)} reach it")
        expected = name in facts.last_parts or name is PartName.TUNNEL or self._has_gates
        if found.state is State.DOWN and facts.report is None and expected:
            text = f"{_share(found, witness)} cannot reach it: {found.detail}"
            return Part(State.DOWN, problems=(Diagnosis(text, _restart(name)),))
        return None

    def _shows_gate(self, facts: NodeFacts) -> bool:
        found = self._evidence.consensus(facts.name, PartName.PROXY)
        return PartName.GATE in (facts.report or facts.last_parts) or bool(found and found.release)

    def _api_server(self, facts: NodeFacts) -> Part:
        gate = (facts.report or {}).get(PartName.GATE)
        found: Sighting | Consensus | None = gate.sighting_of(API_SERVER) if gate else None
        if found is None and facts.name in self._evidence.snapshots:
            return Part(State.READY)  # It has carried the request for this view.
        found = found or self._evidence.consensus(facts.name, PartName.PROXY)
        front = self._planes[facts.name].get(PartName.GATE)
        if found is None or (found.state is State.DOWN and front):
            if front and front.state in (State.DOWN, State.UNKNOWN):
                return Part(State.UNKNOWN, note=f"the gate before it is {front.state}")
            return Part(State.ABSENT, note="nothing that reports can see it")
        if found.state in (State.DOWN, State.NOT_READY):
            cure = "read the log of kube-apiserver there, and check etcd"
            return Part(found.state, problems=(Diagnosis(found.detail or "it is not ready", cure),))
        return Part(State.READY)

    # Nodes against control planes

    def _reach(self, facts: NodeFacts, parts: Parts, plane: str) -> Reach:
        report, sightings = facts.report or {}, self._evidence.sightings
        link = sightings(report.get(PartName.AGENT)).get(plane)
        way = sightings(report.get(PartName.PROXY)).get(plane)
        tunnel = self._link_state(facts, parts, plane, link)
        proxy = way.state if way else self._unreported_way(facts, parts, plane)
        details = (s.detail for s, state in ((link, tunnel), (way, proxy)) if s and state.is_wrong)
        return Reach(tunnel, proxy, "; ".join(filter(None, details)))

    def _link_state(
        self, facts: NodeFacts, parts: Parts, plane: str, link: Sighting | None
    ) -> State:
        snapshots = self._evidence.snapshots
        if facts.row is None:
            return State.ABSENT
        if plane in snapshots:
            is_linked = facts.links[list(snapshots).index(plane)]
            # A relay stands in for an agent that is not there, not for one that tries and fails.
            is_relayed = snapshots[plane].has_relay and not (link and link.state.is_fault)
            return State.READY if is_linked or is_relayed else State.DOWN
        tunnel = self._planes[plane].get(PartName.TUNNEL, _ABSENT).state
        agent = parts.get(PartName.AGENT, _ABSENT).state
        if State.DOWN in (tunnel, agent):
            return State.DOWN
        if State.ABSENT in (tunnel, agent):
            return State.ABSENT
        return link.state if link else State.OLD if agent is State.OLD else State.UNKNOWN

    def _unreported_way(self, facts: NodeFacts, parts: Parts, plane: str) -> State:
        proxy = parts.get(PartName.PROXY, _ABSENT).state
        if proxy in (State.ABSENT, State.DOWN):
            return proxy
        if self._planes[plane].get(PartName.GATE, _ABSENT).state is State.DOWN:
            return State.DOWN
        return State.OLD if proxy is State.OLD else State.UNKNOWN

    def _with_own_trouble(
        self, facts: NodeFacts, parts: Parts, reach: Mapping[str, Reach]
    ) -> Parts:
        """Add to the agent and the proxy each control plane that works, and that they miss."""
        changed = dict(parts)
        for name, problem in self._missed(facts, reach):
            part = changed.get(name, _ABSENT)
            if part.state in (State.READY, State.OLD, State.ATTENTION, State.NOT_READY):
                state = worst((part.state, State.ATTENTION))
                changed[name] = replace(part, state=state, problems=(*part.problems, problem))
        return changed

    def _missed(
        self, facts: NodeFacts, reach: Mapping[str, Reach]
    ) -> Iterator[tuple[PartName, Diagnosis]]:
        report, sightings = facts.report or {}, self._evidence.sightings
        links, ways = sightings(report.get(PartName.AGENT)), sightings(report.get(PartName.PROXY))
        if BALANCER in ways and ways[BALANCER].state.is_fault:
            usual = self._evidence.consensus(BALANCER, PartName.PROXY)
            if usual and not usual.state.is_fault:
                text = f"it cannot use the balancer: {ways[BALANCER].detail}"
                yield PartName.PROXY, Diagnosis(text, DOCTOR)
        for name in (PartName.AGENT, PartName.PROXY):
            for stray in self._evidence.stray_faults(report.get(name)):
                yield name, Diagnosis(f"it cannot use {stray.peer}: {stray.detail}", _STRAY)
        for plane, cell in reach.items():
            there = self._planes[plane]
            if cell.tunnel is State.DOWN and _works(there.get(PartName.TUNNEL, _ABSENT)):
                cause = f": {links[plane].detail}" if plane in links and links[plane].detail else ""
                cure = f"check that the node can reach the tunnel's port there; {DOCTOR}"
                yield PartName.AGENT, Diagnosis(f"it has no link to {plane}{cause}", cure)
            front = there.get(PartName.GATE, self.api_servers[plane])
            if plane in ways and cell.proxy.is_fault and _works(front):
                text = f"it cannot use {plane}: {ways[plane].detail}"
                yield PartName.PROXY, Diagnosis(text, DOCTOR)


def _restart(part: str) -> str:
    return f"if the host is up, {restart_cure(part)}"


def _works(part: Part) -> bool:
    return part.state in (State.READY, State.OLD, State.ATTENTION)


def _as_reported(report: PartReport) -> Part:
    problems = tuple(Diagnosis(each.text, each.cure or DOCTOR) for each in report.problems)
    note = _OLD if report.state is State.OLD else ""
    return Part(report.state, report.version, problems, note, has_status=bool(report.version))


def _running(release: str, evidence: str) -> Part:
    """A part that others are in touch with, and that has not reported."""
    if release in RELEASES_WITHOUT_REPORTS:
        return Part(State.OLD, release, note=f"{evidence}; {_OLD}")
    return Part(State.READY, release, note=f"{evidence}; no report of its own has come")


def _share(found: Consensus, witness: PartName) -> str:
    plural = "proxies" if witness is PartName.PROXY else "agents"
    return f"{found.agreeing} of {found.asked} {plural}"
