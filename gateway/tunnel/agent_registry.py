"""The agents that are linked to this tunnel, and the choice among them."""

import time
from bisect import insort
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from gateway.tunnel import failures
from gateway.tunnel.routing import DialPlan
from kubegate.cluster.topology import Topology
from kubegate.cluster.topology_sync import TopologySync
from kubegate.link.connection import Link
from kubegate.link.control import ControlStream
from kubegate.wire.address import IPAddress

# Beside its newest link a node may have a draining one, or dead ones that are not yet noticed.
MAX_LINKS_PER_NODE = 4
MAX_LINKS_PER_RELAY = 64  # Replicas may share one certificate.
CANDIDATES = 8  # How many agents are compared, where any of thousands would do.
SUSPECT_SECONDS = 1.0  # A link with a ping unanswered for this long is chosen last.


@dataclass(eq=False, slots=True)
class AgentLink:
    """One link to an agent. A relay agent serves nodes other than its own host."""

    name: str
    is_relay_agent: bool
    source: IPAddress
    link: Link
    control: ControlStream
    release: str
    since: float = field(default_factory=time.time)
    draining: bool = False
    issued_at: float = 0.0
    """When its certificate became valid, or its pod was made."""
    report: str | None = None
    """The latest report of its host, as JSON."""

    def __str__(self) -> str:
        return f"{'relay' if self.is_relay_agent else 'node'} {self.name}"

    @property
    def usable(self) -> bool:
        return not (self.draining or self.link.closed)


@dataclass(frozen=True, slots=True)
class Absence:
    """Since when, and why, a node has had no usable link."""

    since: float
    cause: str | None = None
    """None if the node has had no link since this tunnel started."""


class AgentRegistry:
    """The links by name. Each name's are sorted by certificate, then by arrival, newest last."""

    def __init__(self, topology: Topology, sync: TopologySync) -> None:
        self.sources: dict[str, IPAddress] = {}
        """Where each node's link comes from, or came from while it is away."""
        self.on_change: Callable[[AgentLink, str | None], None] = lambda agent, cause: None
        """Called when a link is added, and with the cause when it is withdrawn."""
        self._topology, self._sync = topology, sync
        self._nodes: dict[str, list[AgentLink]] = {}
        self._relay_agents: dict[str, list[AgentLink]] = {}
        self._count = 0
        self._stopping: set[AgentLink] = set()
        self._absences: dict[str, Absence] = {}
        self._never = Absence(time.time())
        topology.subscribe(self._forget_if_gone)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[AgentLink]:
        groups = (*self._nodes.values(), *self._relay_agents.values())
        return iter([agent for agents in groups for agent in agents])

    def names(self) -> Collection[str]:
        """The nodes that have a link, whether or not their Nodes exist."""
        return self._nodes.keys()

    def relay_agents(self) -> list[AgentLink]:
        return [agent for agents in self._relay_agents.values() for agent in agents]

    def links_of(self, node: str) -> list[AgentLink]:
        return self._nodes.get(node, [])

    def agent_of(self, node: str) -> AgentLink | None:
        """The node's usable link with the newest certificate.

        When a node is registered again on another machine, the old one's certificate stays valid,
        and its agent may go on linking under the same name.
        """
        return next((agent for agent in reversed(self.links_of(node)) if agent.usable), None)

    def absence_of(self, node: str) -> Absence:
        return self._absences.get(node, self._never)

    def add(self, agent: AgentLink) -> None:
        agents = self._group(agent).setdefault(agent.name, [])
        insort(agents, agent, key=lambda each: each.issued_at)
        self._count += 1
        limit = MAX_LINKS_PER_RELAY if agent.is_relay_agent else MAX_LINKS_PER_NODE
        for oldest in agents[:-limit]:
            oldest.link.close(f"{agent} has more than {limit} links")
        if not agent.is_relay_agent:
            self._note_source(agents[-1])
        self.on_change(agent, None)

    def withdraw(self, agent: AgentLink, cause: str) -> None:
        """Give the agent no more dials. Its open streams carry on."""
        if not (agent.draining or agent.is_relay_agent):
            self._absences[agent.name] = Absence(time.time(), cause)
        was_draining, agent.draining = agent.draining, True
        self._stopping.add(agent)
        if not was_draining:
            self.on_change(agent, cause)

    def remove(self, agent: AgentLink, cause: str) -> None:
        self.withdraw(agent, cause)
        self._stopping.remove(agent)
        group = self._group(agent)
        group[agent.name].remove(agent)
        self._count -= 1
        if not group[agent.name]:
            del group[agent.name]
            self._forget_if_gone(agent.name)
        elif not agent.is_relay_agent:
            self._note_source(group[agent.name][-1])

    def choose(self, plan: DialPlan, tried: Collection[AgentLink]) -> AgentLink:
        """The best agent for a dial that it has not failed yet. Raises DialError."""
        own = self.agent_of(plan.node) if plan.node else None
        if own is not None and own not in tried:
            return own
        last_resort = None
        for tier in self._fallbacks(plan):
            fit = (agent for agent in tier if agent.usable and agent not in tried)
            best = min(islice(fit, CANDIDATES), key=_load, default=None)
            if best is not None and best.link.silence() < SUSPECT_SECONDS:
                return best
            last_resort = last_resort or best
        if last_resort is None:
            raise self._no_agent_error(plan)
        return last_resort

    def expects_successor(self, plan: DialPlan) -> bool:
        """Whether an agent that could carry the dial is stopping, and so may soon be back."""
        if plan.any_agent:
            return bool(self._stopping)
        return any(
            agent.draining for agent in (*self.links_of(plan.node or ""), *self.relay_agents())
        )

    def _fallbacks(self, plan: DialPlan) -> Iterator[Iterable[AgentLink]]:
        """Who may carry a dial besides the target's own node, the most trusted first."""
        if plan.any_agent:
            yield self._agents_of(self._topology.control_planes, plan)
        yield self.relay_agents()
        if plan.any_agent:
            yield self._agents_of(self._nodes, plan)

    def _agents_of(self, nodes: Iterable[str], plan: DialPlan) -> Iterator[AgentLink]:
        for name in nodes:
            # A deleted Node's certificate stays valid, but must carry nothing.
            exists = name in self._topology.nodes or not self._sync.known
            if exists and name not in plan.excluded and (agent := self.agent_of(name)):
                yield agent

    def _no_agent_error(self, plan: DialPlan) -> failures.DialError:
        if plan.node is not None:
            absence = self.absence_of(plan.node)
            return failures.no_agent(plan.node, absence.since, absence.cause, time.time())
        if any(name in self._nodes for name in plan.excluded):
            return failures.only_claimants_linked(plan.target, plan.excluded)
        return failures.no_agent_at_all(plan.target)

    def _group(self, agent: AgentLink) -> dict[str, list[AgentLink]]:
        return self._relay_agents if agent.is_relay_agent else self._nodes

    def _note_source(self, agent: AgentLink) -> None:
        # Clouds reuse addresses, so forget that a node with no link once came from this one.
        for rival in self._topology.claimants(agent.source):
            if rival not in self._nodes and self.sources.get(rival) == agent.source:
                del self.sources[rival]
        self.sources[agent.name] = agent.source

    def _forget_if_gone(self, node: str | None) -> None:
        if node is not None and node not in self._nodes and node not in self._topology.nodes:
            self.sources.pop(node, None)
            self._absences.pop(node, None)


def _load(agent: AgentLink) -> tuple[bool, int, float]:
    """The sort key of equal agents: responsive first, then the fewest streams, then nearest."""
    link = agent.link
    return link.silence() >= SUSPECT_SECONDS, link.stream_count, link.round_trip or 0.0
