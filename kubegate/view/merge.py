"""Makes one ClusterView of the snapshots that the tunnels gave. No I/O."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from kubegate.runtime.text import short_list
from kubegate.view.drift import find_drift
from kubegate.view.evidence import Evidence
from kubegate.view.model import (
    ClusterView,
    ControlPlane,
    Diagnosis,
    Finding,
    Hop,
    NodeView,
    Part,
    PartName,
    State,
    worst,
)
from kubegate.view.nodes import Nodes
from kubegate.view.paths import draw_paths, judge_balancer, paths_of
from kubegate.view.reports import API_SERVER, BALANCER, RELEASES_WITHOUT_REPORTS
from kubegate.view.snapshot import Snapshot

_PART_ORDER = {str(name): place for place, name in enumerate((BALANCER, API_SERVER, *PartName))}


def merge(snapshots: Sequence[Snapshot], now: float, unreachable: str | None = None) -> ClusterView:
    """`unreachable` says why this client could not connect to the kubeconfig's server, if so."""
    evidence = Evidence(snapshots)
    judged = Nodes(evidence)
    nodes = sorted(judged.views.values(), key=lambda n: (n.state.rank, not n.control_plane, n.name))
    balancer = judge_balancer(evidence, unreachable)
    drift, unseen = find_drift(evidence, judged.views), tuple(_unseen(evidence, judged.views))
    states = [balancer.state, *(node.state for node in nodes[:1])]
    states += [State.ATTENTION] * bool(drift) + [State.UNKNOWN] * bool(unseen)
    return ClusterView(
        taken_at=now,
        state=worst(states),
        findings=_findings(nodes, judged.api_servers, balancer),
        drift=drift,
        unseen=unseen,
        paths=draw_paths(nodes, judged.api_servers, balancer, drift),
        balancer=balancer,
        control_planes=tuple(
            ControlPlane(
                name, "".join(hosts[:1]), judged.views[name].state, name in evidence.snapshots
            )
            for name, hosts in evidence.control_planes.items()
        ),
        nodes=tuple(nodes),
    )


def unanswered(problems: Sequence[Diagnosis], now: float, hop: Hop | None = None) -> ClusterView:
    """The view when no tunnel has answered. `hop` is the one that is known to be the cause."""
    is_balancer = hop is not None and hop.name == BALANCER
    return ClusterView(
        taken_at=now,
        state=worst([State.UNKNOWN, *([hop.state] if hop else [])]),
        findings=(),
        drift=(),
        unseen=tuple(problems),
        paths=paths_of({hop.name: hop} if hop else {}),
        balancer=Part(State.DOWN, problems=tuple(problems[:1]))
        if is_balancer
        else Part(State.UNKNOWN),
        control_planes=(),
        nodes=(),
    )


def _findings(
    nodes: Iterable[NodeView], api_servers: Mapping[str, Part], balancer: Part
) -> tuple[Finding, ...]:
    having: dict[tuple[State, str, Diagnosis], list[str]] = {}
    parts = [(node.name, str(name), part) for node in nodes for name, part in node.parts.items()]
    parts += [(node, API_SERVER, part) for node, part in api_servers.items()]
    for node, name, part in parts:
        for problem in part.problems:
            having.setdefault((part.state, name, problem), []).append(node)
    having |= {(balancer.state, BALANCER, problem): [] for problem in balancer.problems}
    ordered = sorted(having, key=lambda key: (key[0].rank, _PART_ORDER[key[1]]))
    return tuple(
        Finding(state, name, tuple(having[state, name, problem]), problem.text, problem.cure)
        for state, name, problem in ordered
    )


def _unseen(evidence: Evidence, nodes: Mapping[str, NodeView]) -> Iterator[Diagnosis]:
    """What no report covers. Of an older release that is expected, and its state says so."""
    silent = [
        node
        for node in nodes.values()
        if evidence.nodes[node.name].report is None and _hides_something(evidence, node)
    ]
    for node in silent:
        if node.control_plane:
            yield Diagnosis(
                f"nothing reports from {node.name}, so its settings are not compared, and its parts"
                " show only as other nodes find them",
                "bring its agent or its tunnel back; `kubegate status` there shows its daemons",
            )
    if workers := [node.name for node in silent if not node.control_plane]:
        yield Diagnosis(
            f"no report has come from {short_list(workers)}, so any repoint and lockdown there"
            " are not shown",
            "bring the agent there back; `kubegate status` there shows the daemons",
        )


def _hides_something(evidence: Evidence, node: NodeView) -> bool:
    agent, row = node.parts.get(PartName.AGENT), evidence.nodes[node.name].row
    if agent is None:  # A relay serves it, or it is a control plane that is no Node.
        return node.control_plane and (
            PartName.GATE in node.parts or node.state.is_wrong or not node.parts
        )
    is_old = agent.version in RELEASES_WITHOUT_REPORTS
    return not is_old and row is not None and row.registered
