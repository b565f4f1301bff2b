"""The tables and warnings of the tunnel's status page."""

from gateway.tunnel.fleet import Agent, Fleet
from kubegate.cluster.topology import Topology
from kubegate.runtime.status import Row
from kubegate.runtime.words import some


def unserved_nodes(topology: Topology, fleet: Fleet) -> list[str]:
    """The Nodes whose kubelet no agent or relay would reach now."""
    if any(relay.usable for relay in fleet.relays()):
        return []
    return [name for name in topology.nodes if fleet.agent_of(name) is None]


def node_rows(topology: Topology, fleet: Fleet) -> list[Row]:
    """Every Node and every linked agent, those in trouble first."""
    relayed = any(relay.usable for relay in fleet.relays())
    rows = [_node_row(name, topology, fleet, relayed) for name in {*topology.nodes, *fleet.names()}]
    return sorted(rows, key=lambda row: (row["ok"], row["node"]))


def relay_rows(fleet: Fleet) -> list[Row]:
    return [{"relay": relay.name, **_link_cells(relay)} for relay in fleet.relays()]


def warnings(topology: Topology, fleet: Fleet) -> list[str]:
    found = []
    if missing := sorted(unserved_nodes(topology, fleet)):
        found.append(
            f"{len(missing)} of {len(topology.nodes)} nodes have no agent: {some(missing)}"
        )
    if topology.nodes and not topology.pod_ranges():
        found.append("no pod range is known, so dials to pods are refused; set --pod-cidr")
    return found


def _node_row(name: str, topology: Topology, fleet: Fleet, relayed: bool) -> Row:
    links = fleet.links_of(name)
    if links:
        row = {"node": name, **_link_cells(fleet.agent_of(name) or links[-1])}
        return row if name in topology.nodes else row | {"state": "no such Node", "ok": False}
    absence = fleet.absence_of(name)
    return {
        "node": name,
        "ok": relayed,
        "state": "by relay" if relayed else "no agent",
        "since": absence.since,
        "source": None,
        "round_trip_seconds": None,
        "streams": 0,
        "detail": absence.cause,
    }


def _link_cells(agent: Agent) -> Row:
    return {
        "ok": agent.usable,
        "state": "linked" if agent.usable else "draining",
        "since": agent.since,
        "source": str(agent.source),
        "round_trip_seconds": agent.link.round_trip,
        "streams": agent.link.stream_count,
        "detail": f"release {agent.release}",
    }
