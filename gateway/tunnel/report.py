"""The tables and warnings of the tunnel's status page."""

import time
from collections.abc import Iterator, Sequence

from gateway.tunnel.agent_registry import AgentLink, AgentRegistry
from kubegate.cluster.topology import Topology
from kubegate.runtime.dial_failures import UNROUTED, FailureRun, FailureRuns
from kubegate.runtime.problem import Problem, Severity
from kubegate.runtime.status import Row
from kubegate.runtime.text import short_list

MAX_NAMED_RUNS = 3  # In the warnings. The table has the rest.
_NO_NODE: Row = {"state": "no such Node", "ok": False, "detail": "it is sent no dial"}


def unserved_nodes(topology: Topology, agents: AgentRegistry) -> list[str]:
    """The Nodes whose kubelet neither their own agent nor a relay agent would reach now."""
    if any(relay.usable for relay in agents.relay_agents()):
        return []
    return [name for name in topology.nodes if agents.agent_of(name) is None]


def node_rows(
    topology: Topology, agents: AgentRegistry, runs: FailureRuns | None = None
) -> list[Row]:
    """Every Node and every linked agent, those in trouble first."""
    has_relay_agent = any(relay.usable for relay in agents.relay_agents())
    failing = {run.node: run for run in reversed(_current(runs))}
    rows = []
    for name in {*topology.nodes, *agents.names()}:
        row = dict(_node_row(name, topology, agents, has_relay_agent))
        if row["ok"] and name in failing:
            row.update(ok=False, detail=str(failing[name]))
        addresses = topology.nodes[name].addresses if name in topology.nodes else ()
        rows.append({**row, "addresses": " ".join(map(str, addresses)) or None})
    return sorted(rows, key=lambda row: (row["ok"], row["node"]))


def relay_agent_rows(agents: AgentRegistry) -> list[Row]:
    return [{"relay": relay.name, **_link_cells(relay)} for relay in agents.relay_agents()]


def warnings(
    topology: Topology,
    agents: AgentRegistry,
    runs: FailureRuns | None = None,
    *,
    nodes_known: bool = False,
    namespace: str | None = None,
) -> list[str]:
    """What keeps the API server from a node. It is critical once that holds for every node.

    `namespace` is that of the agents, where they run as pods.
    """
    missing = sorted(unserved_nodes(topology, agents))
    failing = [run for run in _current(runs) if not _is_of_deleted_node(run, topology)]
    cut_off = {*missing, *(run.node for run in failing if run.to_kubelet)}
    severity = Severity.CRITICAL if cut_off >= topology.nodes.keys() else Severity.WARNING
    found: list[str] = []
    if missing:
        found.append(_no_agent(missing, len(topology.nodes), severity, namespace))
    found += _failing_dials(failing, severity)
    if nodes_known and (strays := sorted(agents.names() - topology.nodes.keys())):
        cure = (
            "Restart the kubelet there, which registers the Node again. If the host has left the "
            "cluster, run `systemctl disable --now kubegate-agent` on it."
        )
        found.append(Problem(f"an agent is linked but has no Node: {short_list(strays)}", cure))
    if topology.nodes and not topology.pod_ranges():
        text = "no pod range is known, so dials to pods are refused; set --pod-cidr"
        found.append(Problem(text, "Give it the range from which the CNI takes pods' addresses."))
    return found


def _current(runs: FailureRuns | None) -> list[FailureRun]:
    """Those to kubelets first."""
    current = runs.current(time.monotonic()) if runs else ()
    return sorted(current, key=lambda run: not run.to_kubelet)


def _is_of_deleted_node(run: FailureRun, topology: Topology) -> bool:
    return run.route != UNROUTED and run.node is not None and run.node not in topology.nodes


def _no_agent(
    missing: Sequence[str], nodes: int, severity: Severity, namespace: str | None
) -> Problem:
    look = (
        f"Run `kubectl -n {namespace} get pods -o wide`, and read the log of the agent"
        if namespace
        else "Run `systemctl status kubegate-agent` and `kubegate doctor`"
    )
    cure = (
        f"{look} on {missing[0]}"
        f"{' and the others' * (len(missing) > 1)}. If a host is gone for good, delete its Node."
    )
    if len(missing) == nodes > 1:
        cure = f"Check that this tunnel's port is open to the nodes. {cure}"
    text = f"{len(missing)} of {nodes} nodes have no agent: {short_list(missing)}"
    return Problem(text, cure, severity)


def _failing_dials(runs: Sequence[FailureRun], severity: Severity) -> Iterator[Problem]:
    for run in runs[:MAX_NAMED_RUNS]:
        yield Problem(str(run), run.cure, severity if run.to_kubelet else Severity.WARNING)
    if more := sorted({run.node or "Services" for run in runs[MAX_NAMED_RUNS:]}):
        cure = "The tunnel's tables of nodes and of failed dials have the causes."
        yield Problem(f"dials also keep failing to {short_list(more)}", cure)


def _node_row(name: str, topology: Topology, agents: AgentRegistry, has_relay_agent: bool) -> Row:
    links = agents.links_of(name)
    if links:
        row = {"node": name, **_link_cells(agents.agent_of(name) or links[-1])}
        return row if name in topology.nodes else {**row, **_NO_NODE}
    absence = agents.absence_of(name)
    return {
        "node": name,
        "ok": has_relay_agent,
        "state": "by relay" if has_relay_agent else "no agent",
        "since": absence.since,
        "source": None,
        "round_trip_seconds": None,
        "streams": 0,
        "detail": absence.cause,
    }


def _link_cells(agent: AgentLink) -> Row:
    return {
        "ok": agent.usable,
        "state": "linked" if agent.usable else "draining",
        "since": agent.since,
        "source": str(agent.source),
        "round_trip_seconds": agent.link.round_trip,
        "streams": agent.link.stream_count,
        "detail": f"release {agent.release}",
    }
