"""Puts agents' arrivals and departures on the timeline, and tells agents of their Nodes."""

from gateway.tunnel.agent_registry import AgentLink, AgentRegistry
from kubegate.cluster.topology import Topology
from kubegate.cluster.topology_sync import TopologySync
from kubegate.link.messages import NodeExists
from kubegate.runtime.status import Timeline
from kubegate.runtime.text import short_list

# Events of one kind within this time make one entry, so a fleet's return leaves room for others.
PUBLISH_SECONDS = 1.0


class NodeEvents:
    """Follows the registry and the Nodes. Call `publish` every PUBLISH_SECONDS."""

    def __init__(
        self, topology: Topology, sync: TopologySync, agents: AgentRegistry, timeline: Timeline
    ) -> None:
        self._topology, self._sync, self._agents, self._timeline = topology, sync, agents, timeline
        self._events: dict[str, dict[str, None]] = {}
        """The names of the agents, by what happened to them."""
        self._without_node: set[AgentLink] = set()
        agents.on_change = self._agent_changed

    def publish(self) -> None:
        if self._sync.synced:
            self._follow_nodes()
        events, self._events = self._events, {}
        for event, names in events.items():
            self._timeline.add(f"{short_list(names)}: {event}")

    def _agent_changed(self, agent: AgentLink, cause: str | None) -> None:
        if cause is None:
            returned = self._agents.absence_of(agent.name).cause is not None
            self._note(agent, "agent is back" if returned else "agent linked")
        elif agent.is_relay_agent or self._agents.agent_of(agent.name) is None:
            self._note(agent, f"agent left ({cause})")

    def _follow_nodes(self) -> None:
        names = self._agents.names() - self._topology.nodes.keys()
        without_node = {agent for name in names for agent in self._agents.links_of(name)}
        for agent in without_node ^ self._without_node:
            if not agent.link.closed:
                exists = agent not in without_node
                agent.control.send(NodeExists(exists))
                self._note(agent, "Node registered" if exists else "agent has no Node")
        self._without_node = without_node

    def _note(self, agent: AgentLink, event: str) -> None:
        name = str(agent) if agent.is_relay_agent else agent.name
        self._events.setdefault(event, {})[name] = None
