"""The tables and warnings of the tunnel's status page."""

from gateway.tunnel.agent_registry import AgentLink, AgentRegistry
from kubegate.cluster.topology import Topology
from kubegate.runtime.status import Row
from kubegate.runtime.text import short_list


def unserved_nodes(topology: Topology, agents: AgentRegistry) -> list[str]:
    """The Nodes whose kubelet neither their own agent nor a relay agent would reach now."""
    if any(relay.usable for relay in agents.relay_agents()):
        return []
    return [name for name in topology.nodes if agents.agent_of(name) is None]


def node_rows(topology: Topology, agents: AgentRegistry) -> list[Row]:
    """Every Node and every linked agent, those in trouble first."""
    has_relay_agent = any(relay.usable for relay in agents.relay_agents())
    rows = [
        _node_row(name, topology, agents, has_relay_agent)
        for name in {*topology.nodes, *agents.names()}
    ]
    return sorted(rows, key=lambda row: (row["ok"], row["node"]))


def relay_agent_rows(agents: AgentRegistry) -> list[Row]:
    return [{"relay": relay.name, **_link_cells(relay)} for relay in agents.relay_agents()]


def warnings(topology: Topology, agents: AgentRegistry) -> list[str]:
    found = []
    if missing := sorted(unserved_nodes(topology, agents)):
        found.append(
            f"{len(missing)} of {len(topology.nodes)} nodes have no agent: {short_list(missing)}"
        )
    if topology.nodes and not topology.pod_ranges():
        found.append("no pod range is known, so dials to pods are refused; set --pod-cidr")
    return found


def _node_row(name: str, topology: Topology, agents: AgentRegistry, has_relay_agent: bool) -> Row:
    links = agents.links_of(name)
    if links:
        row = {"node": name, **_link_cells(agents.agent_of(name) or links[-1])}
        return row if name in topology.nodes else row | {"state": "no such Node", "ok": False}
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
