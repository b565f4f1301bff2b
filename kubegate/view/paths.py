"""The load balancer as gates, proxies and this client find it, and the hops of the three paths."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from kubegate.runtime.text import short_list
from kubegate.view.evidence import Evidence
from kubegate.view.model import (
    Diagnosis,
    Drift,
    Hop,
    NetworkPath,
    NodeView,
    Part,
    PartName,
    State,
    worst,
)
from kubegate.view.reports import API_SERVER, BALANCER

CHECK_BALANCER = "check the load balancer, and that it has every control plane as a target"
_GATE_SETTINGS = f"{PartName.GATE} "


def judge_balancer(evidence: Evidence, unreachable: str | None) -> Part:
    """`unreachable` says why this client could not connect to the kubeconfig's server, if so."""
    gates: dict[State, list[str]] = {}
    for name in evidence.control_planes:
        gate = (evidence.nodes[name].report or {}).get(PartName.GATE)
        if sighting := gate and gate.sighting_of(BALANCER):
            gates.setdefault(sighting.state, []).append(name)
    served, dropped = gates.get(State.READY, []), gates.get(State.DOWN, [])
    proxies = evidence.consensus(BALANCER, PartName.PROXY)
    down = [unreachable] if unreachable else []
    if proxies and proxies.state is State.DOWN:
        share = f"{proxies.agreeing} of {proxies.asked} proxies"
        down.append(f"{share} cannot reach it: {proxies.detail}")
    stopped = [f"its health checks of {short_list(dropped)} have stopped"] if dropped else []
    if down or (dropped and not served):
        return Part(State.DOWN, problems=(Diagnosis("; ".join(down + stopped), CHECK_BALANCER),))
    if dropped:
        return Part(State.ATTENTION, problems=(Diagnosis(stopped[0], CHECK_BALANCER),))
    if proxies and proxies.state.is_fault:
        text = f"{proxies.agreeing} of {proxies.asked} proxies cannot use it: {proxies.detail}"
        return Part(State.ATTENTION, problems=(Diagnosis(text, CHECK_BALANCER),))
    if served:
        return Part(State.READY, note=f"it checks or uses the gates on {short_list(served)}")
    if proxies:
        return Part(State.READY, note=f"{proxies.agreeing} of {proxies.asked} proxies reach it")
    return Part(State.ABSENT, note="no gate or proxy has heard from one")


def draw_paths(
    nodes: Sequence[NodeView],
    api_servers: Mapping[str, Part],
    balancer: Part,
    drift: Sequence[Drift] = (),
) -> tuple[NetworkPath, ...]:
    hops = {
        part: _hop(part, {node.name: node.parts[part] for node in nodes if part in node.parts})
        for part in PartName
    }
    gates = {
        node.name: _gate_alone(node.parts[PartName.GATE], api_servers[node.name])
        for node in nodes
        if PartName.GATE in node.parts
    }
    gate = _with_drift(_hop(PartName.GATE, gates), drift)
    first = next(iter(balancer.problems), Diagnosis(balancer.note))
    return paths_of(
        {
            **{str(part): hop for part, hop in hops.items()},
            PartName.GATE: gate,
            API_SERVER: _api_servers(api_servers),
            BALANCER: Hop(BALANCER, balancer.state, first.text, first.cure),
            "link": _links(nodes),
        }
    )


def paths_of(hops: Mapping[str, Hop]) -> tuple[NetworkPath, ...]:
    """The three paths. A hop that is not given is unknown."""

    def path(name: str, title: str, *names: str) -> NetworkPath:
        steps = tuple(hops.get(hop) or Hop(hop, State.UNKNOWN) for hop in names)
        return NetworkPath(name, title, worst(step.state for step in steps), steps)

    return (
        path("clients", "Clients to the API server", BALANCER, "gate", API_SERVER),
        path("to-nodes", "The API server to nodes", "tunnel", "link", "agent"),
        path("kubelets", "Kubelets to the API server", "repoint", "proxy", "gate", API_SERVER),
    )


def _api_servers(parts: Mapping[str, Part]) -> Hop:
    """The hop, which also names those that no gate or proxy is there to look at."""
    hop = _hop(API_SERVER, parts)
    hidden = [name for name, part in parts.items() if part.state is State.ABSENT]
    if hidden and hop.state is State.READY:
        return replace(hop, detail=f"{hop.detail}, and not seen on {short_list(hidden)}")
    return hop


def _gate_alone(gate: Part, api_server: Part) -> Part:
    """A gate whose only trouble is its API server is not the hop that is broken."""
    if gate.state is State.NOT_READY and api_server.state.is_wrong and len(gate.problems) == 1:
        return Part(State.READY)
    return gate


def _with_drift(gate: Hop, drift: Iterable[Drift]) -> Hop:
    found = next((each for each in drift if each.setting.startswith(_GATE_SETTINGS)), None)
    if found is None or gate.state.is_wrong:
        return gate
    odd = tuple(node for nodes in list(found.values.values())[1:] for node in nodes)
    return replace(gate, state=State.ATTENTION, detail=found.text, cure=found.cure, nodes=odd)


def _hop(name: str, parts: Mapping[str, Part]) -> Hop:
    state = worst(part.state for part in parts.values())
    having = [node for node, part in parts.items() if part.state is state]
    if not state.is_wrong:
        return Hop(str(name), state, f"{len(having)} of {len(parts)} {state}" if parts else "")
    example = parts[having[0]]
    problem = next(iter(example.problems), Diagnosis(example.note))
    detail = f"{len(having)} of {len(parts)} {state}; on {having[0]}, {problem.text}"
    wrong = tuple(node for node, part in parts.items() if part.state.is_wrong)
    return Hop(str(name), state, detail, problem.cure, wrong)


def _links(nodes: Sequence[NodeView]) -> Hop:
    """The links between the tunnels and the agents that run. The other hops have the rest."""
    tunnels = [node.name for node in nodes if _runs(node, PartName.TUNNEL)]
    agents = [node for node in nodes if _runs(node, PartName.AGENT)]
    cut = [(n.name, cp) for n in agents for cp in tunnels if n.reach[cp].tunnel is State.DOWN]
    if cut:
        detail = f"{len(cut)} of {len(agents) * len(tunnels)} down, as from {' to '.join(cut[0])}"
        cure = "check that these nodes can reach the tunnels' port"
        return Hop("link", State.DOWN, detail, cure, tuple(dict(cut)))
    up = sum(node.reach[cp].tunnel is State.READY for node in agents for cp in tunnels)
    return Hop("link", State.READY, f"{up} up") if up else Hop("link", State.ABSENT)


def _runs(node: NodeView, part: PartName) -> bool:
    return part in node.parts and node.parts[part].state not in (State.DOWN, State.UNKNOWN)
